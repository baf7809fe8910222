"""The holistic branch of Hu et al.: the filter (4.2), and the patch network's targets and loss (4.3)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.errors import InputError
from segrepro.networks.grids import cell_count
from segrepro.protocols import VOID

CERTAIN = 1e4
"""Stands for an infinite logit, which would give NaN gradients and NaN after upsampling."""


def holistic_filter(pixel_logits: Tensor, label_logits: Tensor) -> Tensor:
    """Suppress the classes that the image is unlikely to hold: logit(σ(pixel) σ(label)).

    pixel_logits: (N, C, h, w). label_logits: (N, C). The result is float32, or float64 from float64.
    """
    if pixel_logits.dim() != 4 or label_logits.shape != pixel_logits.shape[:2]:
        raise InputError(
            "holistic_filter takes (N, C, h, w) pixel logits and (N, C) label logits, "
            f"but was given {tuple(pixel_logits.shape)} and {tuple(label_logits.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(pixel_logits.dtype, label_logits.dtype), torch.float32)
    a, b = pixel_logits.to(dtype), label_logits.to(dtype)[..., None, None]
    # The literal form overflows at a = b = 17. This is −log(e^−a + e^−b + e^−a−b), with the first and
    # last terms gathered so that the whole map takes one logaddexp.
    return torch.logaddexp(-F.logsigmoid(b) - a, -b).neg_()


def certain_logits(present: Tensor) -> Tensor:
    """The label logits of an oracle that knows the (N, C) booleans."""
    return torch.where(present, CERTAIN, -CERTAIN)


def classes_in_cells(labels: Tensor, classes: int, cell_size: Sequence[int]) -> Tensor:
    """(N, h, w, C) booleans: whether each cell of the (N, H, W) labels holds a pixel of each class."""
    rows, columns = (
        torch.arange(pixels, device=labels.device) // side
        for pixels, side in zip(labels.shape[1:], cell_size, strict=True)
    )
    height, width = map(cell_count, labels.shape[1:], cell_size)
    # Void takes a slot of its own, since leaving its pixels out would wait for the device.
    slots = classes + 1
    indices = ((rows[:, None] * width + columns) * slots - VOID) + labels
    seen = torch.zeros(len(labels), height * width * slots, dtype=torch.bool, device=labels.device)
    return seen.scatter_(1, indices.flatten(1), True).view(-1, height, width, slots)[..., 1:]


def patch_targets(labels: Tensor, classes: int, stride: int, patch_size: int) -> Tensor:
    """(N, C, h, w) booleans: whether the patch around each cell holds a pixel of each class.

    A patch is a whole number of cells. It slides inward at the top and left, and is cut at the bottom
    and right, like the `LabelContextAggregator` layer in the first author's Caffe fork
    (github.com/Hexiang-Hu/caffe). No network definition was released, so the paper may not have used it.
    """
    window = max(1, round(patch_size / stride))
    held = classes_in_cells(labels, classes, (stride, stride))
    for axis in (1, 2):
        count = held.shape[axis]
        first = (torch.arange(count, device=labels.device) - window // 2).clamp(min=0)
        last = (first + window - 1).clamp(max=count - 1)
        totals = held.cumsum(axis, dtype=torch.int32)
        between = totals.index_select(axis, last) > totals.index_select(axis, first)
        held = between | held.index_select(axis, first)
    return held.permute(0, 3, 1, 2)


def patch_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy, averaged over the classes and over the patches that hold a labelled pixel."""
    labelled = targets.any(1)
    losses = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    return (losses.mean(1) * labelled).sum() / labelled.sum().clamp(min=1)
