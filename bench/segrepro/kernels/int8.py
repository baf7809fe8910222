"""The precision `int8`: a frozen linear layer multiplies bytes, and all else stays in float32.

Weights have a scale for each output. Inputs have a range for each token, found as they pass, so nothing is
calibrated and an image's result does not depend on its batch.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from segrepro.kernels._lanes import LANES, kernel, largest, load, maximum, splat, total
from segrepro.kernels._operands import suit_forward_kernel
from segrepro.kernels._threads import parallel_map

_LARGEST_WEIGHT = 63
"""Without VNNI, a processor adds two products in 16 bits, which weights of 8 bits would overflow."""
_TASK_TOKENS = 256


class _Packed(NamedTuple):
    version: tuple[int, int, float]
    weight: Tensor
    scales: Tensor
    zero_points: Tensor
    sums: np.ndarray
    """Of each output's rounded weights."""


_packed = WeakTensorKeyDictionary()


class Int8(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = int8_linear(*args, **kwargs or {}) if func is F.linear else None
        return func(*args, **kwargs or {}) if result is None else result


def int8_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """`F.linear`, or None unless the layer is frozen and no gradient passes through it."""
    frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.dim() == 2
    if not (frozen and suit_forward_kernel(input, weight, bias) and input.numel()):
        return None
    if not LANES <= weight.shape[1] == input.shape[-1] or (
        bias is not None and bias.shape != weight.shape[:1]
    ):
        return None
    packed, tokens = _pack(weight), input.detach().reshape(-1, input.shape[-1]).contiguous().numpy()
    levels, ranges = np.empty(tokens.shape, np.uint8), np.empty((len(tokens), 2), np.float32)
    parts = [slice(start, start + _TASK_TOKENS) for start in range(0, len(tokens), _TASK_TOKENS)]
    parallel_map(lambda part: _quantise(tokens[part], levels[part], ranges[part]), parts)
    # The operator that torchao's own models are lowered to on a CPU.
    operands = torch.from_numpy(levels), 1.0, 0, packed.weight, packed.scales, packed.zero_points
    result = torch.ops.onednn.qlinear_pointwise(*operands, None, 1.0, 0, torch.float32, "none", [], "")
    products = result.numpy()
    biases = np.zeros_like(packed.sums) if bias is None else bias.detach().contiguous().numpy()
    parallel_map(lambda part: _restore(products[part], ranges[part], packed.sums, biases), parts)
    return result.view(*input.shape[:-1], -1)


def _pack(weight: Tensor) -> _Packed:
    """Once, and again if the weight is loaded anew."""
    # An edit through `.data` leaves the version as it was, but not the first row.
    version = weight.data_ptr(), 0 if weight.is_inference() else weight._version, float(weight[0].sum())
    if weight not in _packed or _packed[weight].version != version:
        scales = weight.abs().amax(1).clamp(min=1e-30) / _LARGEST_WEIGHT
        levels = (weight / scales[:, None]).round_()
        arranged = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        zero_points = torch.zeros(len(weight), dtype=torch.int64)
        _packed[weight] = _Packed(version, arranged, scales, zero_points, (levels.sum(1) * scales).numpy())
    return _packed[weight]


@kernel
def _quantise(tokens: np.ndarray, levels: np.ndarray, ranges: np.ndarray) -> None:
    """Round each token to 256 levels, and note its lowest value and its step. Both are NaN if a value is."""
    channels = tokens.shape[1]
    for token in range(len(tokens)):
        highs = lows = splat(-np.inf)
        sums = splat(0)
        for c in range(0, channels, LANES):
            values = load(tokens, (token, min(c, channels - LANES)))
            highs, lows, sums = maximum(highs, values), maximum(lows, splat(0) - values), sums + values
        low = -largest(lows) + np.float32(0) * total(sums)
        step = (largest(highs) - low) / np.float32(255)
        ranges[token, 0], ranges[token, 1] = low, step
        scale = np.float32(1) / step if step > 1e-30 else np.float32(0)
        for c in range(channels):
            levels[token, c] = np.int32((tokens[token, c] - low) * scale + np.float32(0.5))


@kernel
def _restore(products: np.ndarray, ranges: np.ndarray, sums: np.ndarray, biases: np.ndarray) -> None:
    for token in range(len(products)):
        low, step = ranges[token, 0], ranges[token, 1]
        for c in range(products.shape[1]):
            products[token, c] = products[token, c] * step + (low * sums[c] + biases[c])
