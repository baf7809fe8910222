"""An ONNX file from images to scores or labels, run by ONNX Runtime."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from segrepro.adapters.base import IMAGENET_MEAN, IMAGENET_STD
from segrepro.adapters.support.outputs import as_scores, is_labels, pick_output
from segrepro.adapters.support.parameters import checked
from segrepro.adapters.support.wrapped import Deviations, Fitted, Means
from segrepro.catalog.libraries import first_line, require
from segrepro.errors import InputError, unknown_name
from segrepro.protocols import CHANNELS, Prediction

OPTIONS = ("mean", "std", "input_size", "size_multiple", "output", "probabilities", "margin")
"""The parameters that a file's metadata may also give, as JSON."""

_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_CUDA = "CUDAExecutionProvider"


class Onnx:
    """The graph's input gives its layout, type and any fixed size. A uint8 input gets plain pixels.

    data_path: the file of weights beside a graph that keeps them apart. Naming it puts it in jobs' keys.
    """

    @checked
    def __init__(
        self,
        classes: int,
        pretrained: bool,
        *,
        path: str,
        data_path: str = "",
        mean: Any = None,
        std: Any = None,
        input_size: Any = None,
        size_multiple: Any = None,
        output: Any = None,
        probabilities: Any = None,
        margin: Any = None,
    ) -> None:
        if not Path(path).is_file():
            raise InputError(f"No ONNX file at {path}. Check the path.")
        if not data_path and (data := data_file(Path(path))):
            raise InputError(
                f'{path} keeps its weights apart. Add data_path = "{data.name}" to its parameters.'
            )
        graph = _Graph(path, classes)
        values = mean, std, input_size, size_multiple, output, probabilities, margin
        given = dict(zip(OPTIONS, values, strict=True))
        self.settings = {name: graph.metadata(name) for name in OPTIONS if graph.metadata(name) is not None}
        self.settings |= {name: value for name, value in given.items() if value is not None}
        self._fitted = _FittedGraph(graph, classes, **self.settings)
        names = graph.metadata("class_names") or []
        if not isinstance(names, list):
            raise InputError(f'{path}: write class_names in its metadata as a list, such as ["sky", "road"].')
        self.class_names = tuple(map(str, names))

    def predict(self, images: Tensor) -> Prediction:
        return self._fitted.to(images.device).predict(images)


def data_file(graph: Path) -> Path | None:
    """Where torch's and Optimum's exporters put the weights."""
    beside = (graph.with_name(graph.name + ending) for ending in (".data", "_data"))
    return next(filter(Path.is_file, beside), None)


class _Graph(nn.Module):
    """Takes and gives (N, K, H, W) tensors, whatever the file's own layout and batch size."""

    def __init__(self, path: str, classes: int) -> None:
        super().__init__()
        self.path, self._classes = path, classes
        self._runtime = require(__name__)
        self._sessions: dict[torch.device, Any] = {}
        self._described = self._session(torch.device("cpu"))
        inputs = self._described.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type not in _INPUT_TYPES:
            found = "; ".join(f"{each.name}, a {each.type} of shape {each.shape}" for each in inputs)
            raise InputError(f"{path} takes {found}. Export it with one input: a batch of images.")
        self._input, self.dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self._batch, *sides = (side if isinstance(side, int) else None for side in inputs[0].shape)
        usual = (1, *CHANNELS.values())
        self._channels_last = sides[2] in usual and sides[0] not in usual
        self.in_channels = sides[2 if self._channels_last else 0]
        self.sides = sides[:2] if self._channels_last else sides[1:]
        self.outputs = [each.name for each in self._described.get_outputs()]
        self.output: str | None = None

    def metadata(self, name: str) -> Any:
        text = self._described.get_modelmeta().custom_metadata_map.get(name, "null")
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.path}: {name} in its metadata is {text!r}. Write it as JSON.") from error

    def forward(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 2, 3, 1) if self._channels_last else pixels
        images = images.round() if self.dtype is np.uint8 else images
        batches = images.split(self._batch or len(images))
        scores = torch.cat([self._run(batch) for batch in batches])
        if is_labels(scores, self._classes):
            scores = as_scores(scores, self._classes, self.path)
        elif scores.ndim == 3 and self._classes == 2:
            scores = scores[:, None]
        return scores.to(pixels.device, torch.float32 if scores.is_floating_point() else None)

    def _run(self, images: Tensor) -> Tensor:
        array = np.ascontiguousarray(images.cpu().numpy(), self.dtype)
        if self._batch:
            array = np.resize(array, (self._batch, *array.shape[1:]))
        session, names = self._session(images.device), [self.output] if self.output else self.outputs
        try:
            returned = session.run(names, {self._input: array})
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise InputError(
                f"{self.path} fails on an input of shape {array.shape} ({first_line(error)}). "
                "If it takes only some sizes, set size_multiple (often 32) or input_size."
            ) from error
        outputs = {
            name: self._channels_first(torch.from_numpy(each))
            for name, each in zip(names, returned, strict=True)
            if isinstance(each, np.ndarray) and each.dtype.kind in "biuf"
        }
        self.output = pick_output(outputs, self._classes)
        return outputs[self.output][: len(images)]

    def _channels_first(self, output: Tensor) -> Tensor:
        """A graph may take one layout and give the other, so the class count decides where it can."""
        if output.ndim != 4:
            return output
        first, last = (output.shape[axis] in (self._classes, 1) for axis in (1, 3))
        return output.permute(0, 3, 1, 2) if (last if first != last else self._channels_last) else output

    def _session(self, device: torch.device) -> Any:
        on_gpu = [(_CUDA, {"device_id": device.index or 0})] if device.type == "cuda" else []
        if device.type != "cpu" and not (on_gpu and _CUDA in self._runtime.get_available_providers()):
            raise self._no_gpu(device)
        providers = [*on_gpu, "CPUExecutionProvider"]
        if device not in self._sessions:
            options = self._runtime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            options.log_severity_level = 4  # its errors are raised too
            # Threads that spin between runs would slow the decoding and scoring around them.
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            try:
                self._sessions[device] = self._runtime.InferenceSession(self.path, options, providers)
            except Exception as error:
                raise InputError(
                    f"Cannot load {self.path} ({first_line(error)}). Export it again."
                ) from error
        if on_gpu and _CUDA not in self._sessions[device].get_providers():  # it falls back in silence
            raise self._no_gpu(device)
        return self._sessions[device]

    def _no_gpu(self, device: torch.device) -> InputError:
        """Its CPU's timings would otherwise carry the GPU's name."""
        install = ", or install an onnxruntime-gpu that suits your CUDA in place of onnxruntime"
        fix = f"Use --device cpu{install if device.type == 'cuda' else ''}."
        return InputError(f"ONNX Runtime cannot run {self.path} on {device}. {fix}")


class _FittedGraph(Fitted):
    @checked
    def __init__(
        self,
        graph: Any,
        classes: int,
        *,
        mean: Means | None = None,
        std: Deviations | None = None,
        input_size: tuple[PositiveInt, PositiveInt] | None = None,
        size_multiple: PositiveInt = 1,
        output: str | None = None,
        probabilities: bool | None = None,
        margin: NonNegativeInt | None = None,
    ) -> None:
        if output and output not in graph.outputs:
            raise unknown_name("output", output, graph.outputs, graph.path)
        graph.output = output
        if graph.dtype is np.uint8:
            if mean or std:
                raise InputError(f"{graph.path} takes uint8 pixels as they are. Leave mean and std out.")
            mean, std = (0,), (1 / 255,)
        super().__init__(
            graph,
            classes,
            mean=mean or IMAGENET_MEAN,
            std=std or IMAGENET_STD,
            input_size=input_size or (tuple(graph.sides) if all(graph.sides) else None),
            size_multiple=size_multiple,
            probabilities=probabilities,
        )
        self.margin = margin
