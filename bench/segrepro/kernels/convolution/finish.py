"""What often follows a convolution: frozen batch normalisation, a residual sum and ReLU, in one pass."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels._lanes import (
    LANES,
    Lanes,
    kernel,
    load,
    maximum,
    multiply_add,
    splat,
    store,
    subroutine,
)
from segrepro.kernels._threads import even_ranges, parallel_map
from segrepro.kernels.convolution.calls import as_cells

Packed = tuple[np.ndarray, np.ndarray, float]
"""Each channel's bias, scale and shift; the (N, H, W, C) residual, or an empty one; the lowest value."""

_NO_RESIDUAL = np.empty((0, 0, 0, 0), np.float32)


class Finish(NamedTuple):
    """The steps, in their order."""

    scale_and_shift: tuple[np.ndarray, np.ndarray] | None = None
    residual: Tensor | None = None
    relu: bool = False

    def packed(self, channels: int, bias: Tensor | None = None) -> Packed:
        terms = np.empty((3, channels), np.float32)
        terms[0] = 0 if bias is None else bias.numpy(force=True)
        terms[1], terms[2] = self.scale_and_shift or (1, 0)
        residual = _NO_RESIDUAL if self.residual is None else as_cells(self.residual)
        return terms, residual, 0.0 if self.relu else -np.inf

    def apply(self, maps: Tensor, result: Tensor | None = None) -> Tensor:
        """Into the channels-last `result`, or else in place. The channels must be a multiple of LANES."""
        if self is NO_FINISH:
            return maps
        if result is None:
            result = maps = maps.contiguous(memory_format=torch.channels_last)
        arguments = as_cells(maps), self.packed(maps.shape[1]), as_cells(result)
        rows = even_ranges(len(maps) * maps.shape[2], torch.get_num_threads())
        parallel_map(lambda own: _finish_rows(*arguments, *own), rows)
        return result


NO_FINISH = Finish()


@subroutine
def finished(value: Lanes, finish: Packed, index: tuple[int, int, int, int]) -> Lanes:
    terms, residual, floor = finish
    channel = index[3]
    value = multiply_add(
        value + load(terms, (0, channel)), load(terms, (1, channel)), load(terms, (2, channel))
    )
    if len(residual):
        value += load(residual, index)
    return maximum(value, splat(floor))


@kernel
def _finish_rows(maps: np.ndarray, finish: Packed, result: np.ndarray, first: int, end: int) -> None:
    _, height, width, channels = maps.shape
    for row in range(first, end):
        image, y = divmod(row, height)
        for x in range(width):
            for channel in range(0, channels, LANES):
                index = image, y, x, channel
                store(result, index, finished(load(maps, index), finish, index))
