"""`export`: a trained model as a file that works without segrepro."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.adapters.regions import RegionAdapter
from segrepro.adapters.support import graphs
from segrepro.adapters.support.weights import own_state, save_plain
from segrepro.errors import InputError, first_line
from segrepro.outputs import Outputs
from segrepro.progress import say
from segrepro.protocols import Segmenter, channels_of
from segrepro.readers.io.opening import check_size
from segrepro.workflows.load import Network, build_trained
from segrepro.workflows.models import ModelOrRun, resolve_model
from segrepro.workflows.request import Location, Request

_GRAPHS = {".onnx": graphs.save_onnx, ".pt2": graphs.save_pt2}
_STATE_DICT = ".safetensors"
_TRACED_SIZE = (100, 139)
_TESTED_SIZES = ((128, 96), (77, 270))
"""One that every stride divides, and one that none does."""
_TOLERANCE = 0.01
"""Of the mean error of a file's logits, as a share of their spread."""


def export(model: ModelOrRun, to: Location, *, size: tuple[int, int] | None = None, **options: Any) -> Path:
    """Write a model as `.onnx`, `.pt2` or `.safetensors`, and return the file's path.

    A graph takes images of any size, or only of `size`, a height and a width. It is kept only if it gives
    the model's logits when it is read back. `options` are the command's.
    """
    path, kind = Path(to), Path(to).suffix.lower()
    if kind not in (*_GRAPHS, _STATE_DICT):
        raise InputError(f"--to {path}: end the name in .onnx, .pt2 or .safetensors.")
    if size and (kind == _STATE_DICT or np.shape(size) != (2,) or min(size) < 1):
        raise InputError("--size takes a height and a width in pixels, and is for .onnx and .pt2 files.")
    check_size(*size or _TRACED_SIZE, "--size")
    if kind == ".onnx":
        graphs.require_onnx()
    found = resolve_model(Request.parse(**options), model, accepted=frozenset()).first_seed()
    outputs = Outputs(path.parent, [path.name], [found.weights, found.spec.weights])
    adapter, classes = build_trained(found)
    if not isinstance(adapter, nn.Module):
        raise InputError(f"{found.name} is no torch model, so there is nothing to export.")
    metadata: dict[str, Any] = {"class_names": classes}
    if pixel_range := getattr(adapter, "pixel_range", None):
        metadata["pixel_range"] = pixel_range
    with outputs.replacing(path.name) as draft:
        if kind == _STATE_DICT:
            described = {key: json.dumps(value) for key, value in metadata.items()}
            save_plain(own_state(adapter), draft, described | {"format": "pt"})
        else:
            # With these, `segrepro evaluate FILE.onnx` leaves the pixels as the graph takes them.
            metadata |= {"mean": [0], "std": [1]}
            network = Network(_one_graph(adapter, found.name), classes).eval()
            channels = channels_of(found.spec.modality, pixel_range)
            _write_graph(
                network, found.name, channels, size, lambda graph: _GRAPHS[kind](graph, draft, metadata)
            )
    outputs.close()
    return path


def _one_graph(adapter: nn.Module, name: str) -> Segmenter:
    if isinstance(adapter, RegionAdapter):
        raise InputError(
            f"{name} cuts out each of an image's proposals and segments it, so it cannot be one graph. "
            "Export its segmenter's run, or its weights as .safetensors."
        )
    if not isinstance(adapter, Segmenter):
        raise InputError(f"{name} gives no scores for pixels. Export its weights as .safetensors.")
    return adapter


@torch.no_grad()
def _write_graph(
    network: Network,
    name: str,
    channels: int,
    size: tuple[int, int] | None,
    save: Callable[[Any], graphs.Runner],
) -> None:
    tests = [_test_images(count, channels, size or each) for count, each in enumerate(_TESTED_SIZES, start=1)]
    expected = [network.logits(images) for images in tests]
    fix = "Export it for one size with --size HEIGHT WIDTH, or" if not size else "Export"
    fix += " its weights as .safetensors."
    say(f"Tracing {name}.")
    try:
        example = _test_images(2, channels, size or _TRACED_SIZE) / 255
        run = save(graphs.trace(network, example, any_size=not size))
        given = [run(images / 255) for images in tests]
    except OSError:
        raise
    except Exception as error:  # Tracing runs the model's own code, and each exporter has its own errors.
        raise InputError(f"{name} cannot be made one graph ({first_line(error)}). {fix}") from error
    for ours, theirs in zip(expected, given, strict=True):
        if ours.shape != theirs.shape or not (ours - theirs).abs().mean() <= _TOLERANCE * ours.std():
            raise InputError(
                f"As a graph, {name} gives other logits on {ours.shape[3]}×{ours.shape[2]} pixels. Its code "
                f"may choose what to do by an image's size or contents. {fix}"
            )


def _test_images(count: int, channels: int, size: tuple[int, int]) -> Tensor:
    coarse = torch.rand(count, channels, 9, 9, generator=torch.Generator().manual_seed(count))
    return (255 * F.interpolate(coarse, size, mode="bilinear")).to(torch.uint8)
