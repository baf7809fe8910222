"""Reads a call of torch's convolutions, and chooses a quicker form by its shapes and the processor."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from segrepro.kernels.convolution import Geometry, expected_gain

_SUITABLE_PROCESSOR = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_LEAST_GAIN = 1.3
_LEAST_PRODUCTS, _LEAST_NARROW_PRODUCTS, _NARROW_CHANNELS = 2**24, 2**27, 64
"""Below these multiply-adds, a call gains too little to repay compiling the kernels."""
_MANY_WEIGHTS = 2**20
_FEW_CELLS = 512


class Call(NamedTuple):
    """A square, ungrouped convolution of stride 1, of which torch too would make a channels-last result."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry

    def suits_winograd(self) -> bool:
        features, weight, _, geometry = self
        least = _LEAST_PRODUCTS if max(weight.shape[:2]) > _NARROW_CHANNELS else _LEAST_NARROW_PRODUCTS
        return (
            _SUITABLE_PROCESSOR
            and weight.shape[2] == 3
            and 9 * features.shape[1] * prod(geometry.output_shape(features, weight)) >= least
            and all(each is None or each.dtype == torch.float32 for each in self[:3])
            and not torch.is_autocast_enabled("cpu")
            and expected_gain(features, weight, geometry) >= _LEAST_GAIN
        )

    def detour(self) -> Tensor | None:
        """The result by torch's other operators, in any precision, where oneDNN has a slow path."""
        features, weight, bias, geometry = self
        (down, across), step, kernel = geometry.padding, geometry.dilation, weight.shape[2]
        reach, margins = step * (kernel - 1), (across, across, down, down)
        height, width = features.shape[2] + 2 * down - reach, features.shape[3] + 2 * across - reach
        if geometry.transposed or min(height, width) < 1:
            return None
        if weight.numel() >= _MANY_WEIGHTS and len(features) * height * width <= _FEW_CELLS:
            # oneDNN reorders the weights on every call, which here costs more than the arithmetic.
            cells, taps = F.pad(features, margins).permute(0, 2, 3, 1), range(0, reach + 1, step)
            windows = torch.cat([cells[:, y : y + height, x : x + width] for y in taps for x in taps], -1)
            return F.linear(windows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
        if kernel > 3 and reach > min(features.shape[2:]):
            # Left to pad a map narrower than the kernel, its backward pass can be 500 times slower.
            return F.conv2d(F.pad(features, margins), weight, bias, dilation=step)
        return None


def _read_plain(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    transposed: bool = False,
) -> Call | None:
    if groups != 1 or _pair(stride) != (1, 1) or not _are_usual(input, weight, bias, transposed):
        return None
    (kernel, kernel_width), (step, step_across) = weight.shape[2:], _pair(dilation)
    if padding == "same" and kernel % 2 and not transposed:
        padding = step * (kernel // 2)
    padding = _pair(padding)
    if kernel != kernel_width or step != step_across or step < 1 or min(padding) < 0:
        return None
    return Call(input, weight, bias, Geometry(padding, step, transposed))


def _read_transposed(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Call | None:
    if _pair(output_padding) != (0, 0):
        return None
    return _read_plain(input, weight, bias, stride, padding, dilation, groups, transposed=True)


READERS: dict[Any, Any] = {torch.conv2d: _read_plain, torch.conv_transpose2d: _read_transposed}
"""Each takes its function's arguments. None stands for any other call, which torch computes or refuses."""


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


def _pair(value: Any) -> tuple[int, int]:
    """(−1, −1) for whatever is not one or two integers."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    fits = len(values) in (1, 2) and type(values[0]) is type(values[-1]) is int
    return (values[0], values[-1]) if fits else (-1, -1)


def _are_usual(features: Any, weight: Any, bias: Any, transposed: bool) -> bool:
    return (
        is_plain(features)
        and is_plain(weight)
        and features.dim() == weight.dim() == 4
        and features.shape[1] == weight.shape[not transposed]
        and (bias is None or (is_plain(bias) and bias.shape == (weight.shape[transposed],)))
        and (_is_channels_last(features) or _is_channels_last(weight))
    )


def _is_channels_last(tensor: Tensor) -> bool:
    images, channels, rows, columns = tensor.stride()
    return channels < columns <= rows <= images
