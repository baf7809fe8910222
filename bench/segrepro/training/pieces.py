"""Takes a batch that does not fit in memory piece by piece, where that gives the whole batch's gradient."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from segrepro.evaluation.predictor import evaluating
from segrepro.hardware import Hardware
from segrepro.kernels.fast_path import forward_pass
from segrepro.protocols import VOID, Batch

_ROUNDING = 1e-3


def pixel_weight(batch: Batch) -> Tensor:
    """What divides the batch's summed pixel loss."""
    labelled = batch.labels != VOID
    if batch.class_weights is None:
        return labelled.sum().float()
    return (batch.class_weights[batch.labels.clamp(min=0).int()] * labelled).sum()


def pieces_of(batch: Batch, images: int) -> Iterator[Batch]:
    """Pieces of at most so many images, each with the whole batch's divisor."""
    whole = replace(batch, pixel_divisor=pixel_weight(batch))
    return (_part(whole, slice(start, start + images)) for start in range(0, len(batch.images), images))


def adds_up(model: Any, objective: Callable[[Batch], Tensor], batch: Batch, hardware: Hardware) -> bool:
    """Whether the loss of two images is the sum of their losses as pieces, with dropout off.

    It is not for a loss that couples the images, or that takes a mean of its own.
    """
    pair = _part(batch, slice(2))
    with evaluating(model, hardware), forward_pass(hardware):
        whole, each = objective(pair), torch.stack([objective(one) for one in pieces_of(pair, 1)])
    # Beside an image with no loss, as when it is all void, any loss would seem to add up.
    return bool(each.all() and (whole - each.sum()).abs() < _ROUNDING * whole.abs())


def _part(batch: Batch, images: slice) -> Batch:
    return replace(
        batch,
        images=batch.images[images],
        labels=batch.labels[images],
        boxes=batch.boxes and batch.boxes[images],
        host_boxes=batch.host_boxes and batch.host_boxes[images],
        features=batch.features and [maps[images] for maps in batch.features],
    )
