"""The kernels in plain torch, a strip of rows at a time, for a device that has no faster form.

Nothing here waits for the device, so a CUDA graph can capture it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from segrepro.kernels._bilinear import HUGE, IMPOSSIBLE, neighbours
from segrepro.protocols import VOID

STRIP_SCORES = 2**22

Neighbours = tuple[Tensor, ...]


def best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    labels = scores.new_empty((len(scores), *size), dtype=torch.int16)
    for rows, down, across in _strips(scores, size):
        strip = _resize(_resize(scores, 2, down, HUGE), 3, across, HUGE)
        if allowed is not None:
            strip.masked_fill_(~allowed[:, :, None, None], -torch.inf)
        labels[:, rows] = strip.argmax(1)
    return labels


def summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    sums = weights.new_zeros(2)
    if gradient is not None:
        gradient = gradient.zero_().permute(0, 3, 1, 2)
    for rows, down, across in _strips(scores, labels.shape[1:]):
        logs = _resize(_resize(scores, 2, down), 3, across).log_softmax(1)
        truth = labels[:, None, rows].long()
        void, valid = truth == VOID, truth.clamp(0, len(weights) - 1)
        weight = torch.where(truth == valid, weights[valid], torch.nan).masked_fill(void, 0)
        chosen = logs.gather(1, valid)
        losses = (-chosen).masked_fill(chosen < IMPOSSIBLE, torch.inf).masked_fill(void, 0)
        sums += torch.stack([(losses * weight).sum(), weight.sum()])
        if gradient is not None:
            errors = logs.exp_().scatter_(1, valid, chosen.exp() - 1).mul_(weight).masked_fill_(void, 0)
            narrow = errors.new_zeros((*errors.shape[:3], scores.shape[3]))
            _spread(errors, 3, across, narrow)
            _spread(narrow, 2, down, gradient)
    return sums


def _strips(scores: Tensor, size: tuple[int, ...]) -> Iterator[tuple[slice, Neighbours, Neighbours]]:
    images, classes, height, width = scores.shape
    down, across = neighbours(height, size[0], scores.device), neighbours(width, size[1], scores.device)
    step = max(1, STRIP_SCORES // (images * classes * max(width, size[1])))
    for start in range(0, size[0], step):
        rows = slice(start, start + step)
        yield rows, tuple(part[rows] for part in down), across


def _resize(scores: Tensor, dim: int, cells: Neighbours, ceiling: float | None = None) -> Tensor:
    before, after = (scores.index_select(dim, index).float().clamp_(-HUGE, ceiling) for index in cells[:2])
    share = cells[2][:, None] if dim == 2 else cells[2]
    return before.mul_(1 - share).addcmul_(after, share)


def _spread(errors: Tensor, dim: int, cells: Neighbours, target: Tensor) -> None:
    """Add the transpose of `_resize` to `target`."""
    share = cells[2][:, None] if dim == 2 else cells[2]
    target.index_add_(dim, cells[0], errors * (1 - share)).index_add_(dim, cells[1], errors * share)
