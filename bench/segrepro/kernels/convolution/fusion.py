"""Folds frozen batch normalisation, a residual sum and ReLU into the convolution before them.

A model shows its structure only by running. So one forward pass notes which steps came straight after each
convolution, and whether anything else kept their inputs. The next pass puts that convolution off, hands out
a placeholder, and computes it together with those steps. If the model does anything else first, or has kept
a placeholder, that is filled in before any torch function can read it. Both passes give the same bits.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.kernels._lanes import LANES
from segrepro.kernels.convolution.calls import Call, are_float32, empty_maps, need_gradients
from segrepro.kernels.convolution.choice import WINOGRAD, Method
from segrepro.kernels.convolution.finish import NO_FINISH, Finish

_LEAST_WINOGRAD_VALUES, _LEAST_VALUES = 2**19, 2**21
"""Of the result. Separate passes over fewer take less time than keeping track of them.

After torch's convolution, the fused steps are still one pass of their own."""

_NORMALISE, _ADD, _RELU = 1, 2, 3
_IN_PLACE = {Tensor.add_, Tensor.__iadd__, Tensor.relu_, torch.relu_}
_STEPS: dict[Any, int] = {
    F.batch_norm: _NORMALISE,
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.add_, Tensor.__iadd__), _ADD),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, Tensor.relu_, torch.relu_), _RELU),
}
_READ_NO_VALUES = {Tensor.dim, Tensor.size, torch._assert} | {
    getattr(Tensor, name).__get__ for name in ("ndim", "shape", "dtype", "device")
}

_last_steps: dict[int, int] = {}
"""For each living weight's id, the last step that its convolution could have taken in on the latest pass."""


@dataclass
class _Stage:
    """A tensor that the model was given: the convolution's result after the steps up to `step`."""

    tensor: weakref.ref[Tensor]
    step: int
    finish: Finish | None
    """What is still to be computed, or None if the tensor holds its values."""


def is_worth_fusing(call: Call, method: Method) -> bool:
    outputs = call.output_shape[1]
    least = _LEAST_WINOGRAD_VALUES if method is WINOGRAD else _LEAST_VALUES
    return outputs % LANES == 0 and outputs * call.cells >= least and not need_gradients(*call[:3])


class Fusion:
    """Follows the latest convolution of one forward pass."""

    _call: Call
    _method: Method

    def __init__(self) -> None:
        self._stages: list[_Stage] = []
        self._last_step = 0
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def start(self, call: Call, method: Method) -> Tensor:
        if _is_in_custom_function():
            return method(call)
        self._call, self._method, self._last_step = call, method, _last_steps.get(id(call.weight), 0)
        return self._advance(0, NO_FINISH, None)

    def follow(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, if this is a further step. Otherwise None, and the function is safe to call."""
        if not self._stages or func in _READ_NO_VALUES:
            return None
        stage, step = self._stages[-1], _STEPS.get(func, 0)
        current, in_place = stage.tensor(), func in _IN_PLACE or kwargs.get("inplace", False)
        finish = None
        if step > stage.step and args and current is not None and not _is_in_custom_function():
            finish = self._extended(stage.finish or NO_FINISH, current, step, in_place, args, kwargs)
        if finish is None:
            self._settle()
            return None
        if in_place:
            self._stages.pop()
        if stage.finish is not None:
            return self._advance(step, finish, current if in_place else None)
        # torch's normalisation rounds differently.
        result = (
            finish.apply(args[0], empty_maps(args[0].shape)) if step == _NORMALISE else func(*args, **kwargs)
        )
        self._stages.append(_Stage(weakref.ref(result), step, None))
        return result

    def close(self) -> None:
        self._settle()
        # TorchScript reads tensors unseen, so where any has run it might be given a placeholder.
        if self._seen and torch.jit.last_executed_optimized_graph() is not None:
            self._seen = {key: (reference, 0) for key, (reference, _) in self._seen.items()}
        for key, (reference, step) in self._seen.items():
            if (weight := reference()) is not None and (step or key in _last_steps):
                if key not in _last_steps:
                    weakref.finalize(weight, _last_steps.pop, key, None)
                _last_steps[key] = step

    def _extended(
        self, finish: Finish, current: Tensor, step: int, in_place: bool, args: Any, kwargs: dict[str, Any]
    ) -> Finish | None:
        if step == _ADD:
            if kwargs or len(args) != 2 or not (args[0] is current or (args[1] is current and not in_place)):
                return None
            other = args[1] if args[0] is current else args[0]
            fits = (
                other is not None
                and are_float32(other)
                and other.shape == current.shape
                and other.is_contiguous(memory_format=torch.channels_last)
                and not need_gradients(other)
                and not any(stage.tensor() is other for stage in self._stages)
            )
            return finish._replace(residual=other) if fits else None
        if args[0] is not current:
            return None
        if step == _RELU:
            return finish._replace(relu=True)
        terms = _scale_and_shift(*args, **kwargs)
        return terms and finish._replace(scale_and_shift=terms)

    def _advance(self, step: int, finish: Finish, target: Tensor | None) -> Tensor:
        """The tensor after `step`: its values if no more steps are expected, or else a placeholder."""
        is_last = step >= self._last_step
        if is_last:
            values = self._late(self._call, finish) if step else self._method.forward(self._call, finish)
            target = values if target is None else _filled(target, values)
        elif target is None:
            # Code that goes round torch's Python functions must not mistake it for values.
            target = self._call.weight.new_full((1,), torch.nan)
            target.as_strided_(self._call.output_shape, (0, 0, 0, 0))
        self._stages.append(_Stage(weakref.ref(target), step, None if is_last else finish))
        return target

    def _late(self, call: Call, finish: Finish) -> Tensor:
        """The model may have turned gradients or autocast on since it called the convolution."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._method.forward(call, finish)

    def _settle(self) -> None:
        if not self._stages:
            return
        stages, self._stages, call = self._stages, [], self._call
        del self._call
        kept = [(stage, tensor) for stage in stages if (tensor := stage.tensor()) is not None]
        for stage, tensor in kept:
            if stage.finish is not None:
                _filled(tensor, self._late(call, stage.finish))
        step = kept[0][0].step if kept else 0
        _, earlier = self._seen.get(id(call.weight), (None, step))  # A shared layer takes the least.
        self._seen[id(call.weight)] = weakref.ref(call.weight), min(step, earlier)


def _is_in_custom_function() -> bool:
    """In an autograd Function's `forward`, whose results seem to need no gradient until it returns."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _filled(placeholder: Tensor, values: Tensor) -> Tensor:
    with torch.inference_mode(placeholder.is_inference()):
        return placeholder.set_(
            values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
        )


def _scale_and_shift(
    maps: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Takes the arguments of `F.batch_norm`. None unless they are frozen."""
    given = running_mean, running_var, weight, bias
    if training or running_mean is None or running_var is None or not are_float32(*given):
        return None
    if need_gradients(*given) or any(each is not None and each.shape != maps.shape[1:2] for each in given):
        return None
    mean, variance, gain, offset = (
        absent if each is None else each.numpy(force=True)
        for each, absent in zip(given, (0, 1, 1, 0), strict=True)
    )
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + np.float32(eps))
        return scale, offset - mean * scale
