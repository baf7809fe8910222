"""Where pixels fall among score cells, as in `F.interpolate(mode="bilinear", align_corners=False)`.

A *block* is the pixels that mix the same four cells. It takes its index from its top left cell.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segrepro.errors import InputError
from segrepro.kernels._lanes import LANES
from segrepro.protocols import MAX_CLASSES, MAX_PIXELS

HUGE = 1e30
"""Stands in for infinity, which a weight of 0 would turn into NaN."""

IMPOSSIBLE = -1e20
"""A logit below this had a share of −inf mixed into it."""

NAN_SCORES = "The model's scores hold NaN, so no class is the best. Check its weights and its precision."


def check_scores(scores: Tensor, size: tuple[int, ...]) -> None:
    if scores.dim() != 4 or 0 in scores.shape[1:] or not scores.is_floating_point():
        raise InputError(
            f"Scores must be floats of shape (images, classes, height, width), "
            f"not {scores.dtype} of shape {tuple(scores.shape)}."
        )
    if scores.shape[1] > MAX_CLASSES:
        raise InputError(f"The scores have {scores.shape[1]:,} classes. The limit is {MAX_CLASSES:,}.")
    if len(size) != 2 or min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"Cannot resize scores to {size}: give a height and width of 1 to {MAX_PIXELS:,} pixels."
        )


class Axis(NamedTuple):
    """Which cells each pixel mixes along one axis, by block, for the CPU kernels."""

    starts: np.ndarray
    """(cells + 1,) each block's first pixel, then the number of pixels."""
    after: np.ndarray
    """(cells,) the cell on each block's far side."""
    shares: np.ndarray
    """(pixels,) that cell's share, then zeros so that a vector can be read from any pixel."""


@lru_cache(maxsize=256)
def axis(cells: int, pixels: int) -> Axis:
    index = torch.arange(pixels, dtype=torch.float32, device="cpu")
    position = index if cells == pixels else ((index + 0.5) * (cells / pixels) - 0.5).clamp(0, cells - 1)
    before = torch.arange(pixels, device="cpu") if cells == pixels else position.long()
    shares = position - before
    return Axis(
        np.searchsorted(before.numpy(), np.arange(cells + 1)),
        np.minimum(np.arange(cells) + (cells != pixels), cells - 1),
        np.pad(shares.numpy(), (0, LANES)),
    )
