"""A network as one graph for any image size, in a file that needs only torch or ONNX Runtime."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as symbolic_shapes

from segrepro.errors import InputError

Runner = Callable[[Tensor], Tensor]

_ONNX_OPSET = 18


def trace(network: nn.Module, example: Tensor, *, any_size: bool) -> ExportedProgram:
    free = dict.fromkeys((0, 2, 3) if any_size else (0,), Dim.DYNAMIC)
    with (
        _quiet(),
        torch.no_grad(),
        # Otherwise the graph would assume that no side, of the batch or of any map, is ever 1.
        symbolic_shapes.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        # These choose kernels by size, and each choice would become a condition on the input.
        torch.backends.mkldnn.flags(enabled=False),
        torch.backends.nnpack.flags(enabled=False),
    ):
        program = torch.export.export(network, (example,), dynamic_shapes=(free,), strict=False)
    # Some operators ask whether a side is 1, only to choose a memory layout.
    program._guards_code = [guard for guard in program._guards_code if not guard.endswith((" > 1", " != 1"))]
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it holds this machine's paths
    return program


def save_pt2(program: ExportedProgram, path: Path, metadata: Mapping[str, Any]) -> Runner:
    """Write the file, and return what it computes when it is read back."""
    with _quiet(), path.open("w+b") as file:
        torch.export.save(
            program, file, extra_files={key: json.dumps(value) for key, value in metadata.items()}
        )
        file.seek(0)
        return torch.export.load(file).module()


def save_onnx(program: ExportedProgram, path: Path, metadata: Mapping[str, Any]) -> Runner:
    """Write the file, and return what it computes when it is read back."""
    with _quiet():
        exported = torch.onnx.export(
            program, input_names=["images"], output_names=["logits"], opset_version=_ONNX_OPSET, verbose=False
        )
        assert exported is not None
        model = exported.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]
    for value in *model.graph.input, *model.graph.output:
        for side, name in zip(
            value.type.tensor_type.shape.dim, ("batch", "", "height", "width"), strict=True
        ):
            if side.dim_param:
                side.dim_param = name
    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    path.write_bytes(model.SerializeToString())
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def require_onnx() -> None:
    try:
        for module in "onnx", "onnxscript", "onnxruntime":
            import_module(module)
    except ImportError as error:
        raise InputError(
            f"ONNX files need {module}. Install it with: pip install 'segrepro[onnx]'"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals. The file is tested instead."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
