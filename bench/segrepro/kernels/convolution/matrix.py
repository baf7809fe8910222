"""A convolution as one matrix product of its windows (im2col). It is neither grouped nor transposed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.kernels.convolution.calls import Call


def convolve(call: Call) -> Tensor:
    """In any precision, and autograd can follow it."""
    return F.linear(_windows(call), _rows(call.weight), call.bias).permute(0, 3, 1, 2)


def input_gradient(call: Call, upstream: Tensor) -> Tensor:
    (images, channels, height, width), (down, across) = call.features.shape, call.padding
    windows = upstream.permute(0, 2, 3, 1) @ _rows(call.weight)
    if (call.kernel, call.stride, down, across) == (1, 1, 0, 0):
        return windows.permute(0, 3, 1, 2)
    padded = windows.new_zeros(images, height + 2 * down, width + 2 * across, channels)
    for cells, tap in zip(_taps(call, padded), windows.split(channels, -1), strict=True):
        cells += tap
    return padded[:, down : down + height, across : across + width].contiguous().permute(0, 3, 1, 2)


def weight_gradient(call: Call, upstream: Tensor) -> Tensor:
    rows = upstream.permute(0, 2, 3, 1).flatten(0, 2).T @ _windows(call).flatten(0, 2)
    if call.kernel == 1:  # DistributedDataParallel compares the strides even of sides of 1.
        return rows.as_strided(call.weight.shape, (rows.shape[1], 1, *call.weight.stride()[2:]))
    return rows.view(len(rows), call.kernel, call.kernel, -1).permute(0, 3, 1, 2)


def padded_features(call: Call) -> Tensor:
    down, across = call.padding
    return F.pad(call.features, (across, across, down, down)) if down or across else call.features


def _rows(weight: Tensor) -> Tensor:
    return weight.permute(0, 2, 3, 1).flatten(1)


def _windows(call: Call) -> Tensor:
    taps = _taps(call, padded_features(call).permute(0, 2, 3, 1))
    return torch.cat(taps, -1) if len(taps) > 1 else taps[0].contiguous()


def _taps(call: Call, padded: Tensor) -> list[Tensor]:
    """The cells that each tap of the kernel meets."""
    if call.kernel == call.stride == 1:
        return [padded]
    height, width, stride = padded.shape[1] - call.reach, padded.shape[2] - call.reach, call.stride
    offsets = range(0, call.reach + 1, call.dilation)
    return [padded[:, y : y + height : stride, x : x + width : stride] for y in offsets for x in offsets]
