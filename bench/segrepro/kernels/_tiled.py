"""The kernels in plain torch, for a GPU that Triton cannot serve.

They are stock torch's operators, on as many rows at a time as `STRIP_SCORES` allows, and hold two full-size
tensors where autograd holds three. Nothing here waits for the device, so a CUDA graph can capture it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.kernels._bilinear import HUGE, IMPOSSIBLE
from segrepro.protocols import VOID

STRIP_SCORES = 2**28


def best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    def prepared(part: Tensor) -> Tensor:
        part = _planar(part).clamp_(-HUGE, HUGE)
        return part if allowed is None else part.masked_fill_(~allowed[:, :, None, None], -2 * HUGE)

    labels = scores.new_empty((len(scores), *size), dtype=torch.int16)
    for rows, logits in _Strips(scores, size, prepared):
        labels[:, rows] = logits().argmax(1)
    return labels


def summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    # From the label before VOID to the one after the last class: a stray label weighs NaN, and VOID 0.
    table = F.pad(weights, (2, 1), value=math.nan)
    table[1].zero_()
    labels = labels[:, None].long()
    weight = table[labels.clamp(VOID - 1, len(weights)).sub_(VOID - 1)]
    truth, chosen = labels.clamp(0, len(weights) - 1), torch.empty_like(weight)
    strips = _Strips(scores, labels.shape[2:], lambda part: _planar(part).clamp_(min=-HUGE))
    target = None if gradient is None else gradient.permute(0, 3, 1, 2)
    gathered = weights.new_empty(strips.source.shape) if strips.stretched and target is not None else target
    for rows, logits in strips:
        logs = logits().log_softmax(1)
        chosen[:, :, rows] = own = logs.gather(1, truth[:, :, rows])
        if gathered is not None:
            logs.exp_().scatter_(1, truth[:, :, rows], own.expm1()).mul_(weight[:, :, rows])
            _resize_back(logs, gathered[:, :, rows])
        del logs
    if strips.stretched and gathered is not None and target is not None:
        _resize_back(gathered, target)
    losses = (
        torch.threshold_(chosen, IMPOSSIBLE, -math.inf).masked_fill_(labels == VOID, 0).mul_(weight).neg_()
    )
    return torch.stack([losses, weight]).flatten(1).sum(1)


class _Strips:
    """Each strip's rows, and a function that gives the scores there at full size."""

    def __init__(self, scores: Tensor, size: Sequence[int], prepared: Callable[[Tensor], Tensor]) -> None:
        self._height, self._width = size
        self._count = math.ceil(scores.shape[0] * scores.shape[1] * math.prod(size) / STRIP_SCORES)
        self._prepared = prepared
        # Once the height is right, each row needs no other.
        self.stretched = self._count > 1 and scores.shape[2] != self._height
        self.source = (
            _resized(prepared(scores), (self._height, scores.shape[3])) if self.stretched else scores
        )

    def __iter__(self) -> Iterator[tuple[slice, Callable[[], Tensor]]]:
        step = math.ceil(self._height / self._count)
        for start in range(0, self._height, step):
            rows = slice(start, start + step) if self._count > 1 else slice(None)
            yield rows, partial(self._logits, rows, min(step, self._height - start))

    def _logits(self, rows: slice, height: int) -> Tensor:
        part = self.source[:, :, rows]
        return _resized(part if self.stretched else self._prepared(part), (height, self._width))


def _planar(scores: Tensor) -> Tensor:
    """A float32 copy. A softmax over classes would copy any other layout, at full size."""
    return scores.new_empty(scores.shape, dtype=torch.float32).copy_(scores)


def _resized(scores: Tensor, size: tuple[int, int]) -> Tensor:
    return scores if scores.shape[2:] == size else F.interpolate(scores, size, mode="bilinear")


def _resize_back(errors: Tensor, target: Tensor) -> None:
    """Write the transpose of `_resized` into `target`."""
    if errors.shape != target.shape:
        errors = torch.ops.aten.upsample_bilinear2d_backward(errors, errors.shape[2:], target.shape, False)
    target.copy_(errors)
