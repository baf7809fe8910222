"""The kernels in plain torch, for a GPU that Triton cannot serve.

They are stock torch's operators, on as many rows at a time as `STRIP_SCORES` allows, and hold two full-size
tensors where autograd holds three. Nothing here waits for the device, so a CUDA graph can capture it.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.kernels._bilinear import HUGE, IMPOSSIBLE
from segrepro.protocols import VOID

STRIP_SCORES = 2**28


def best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    scores = _planar(scores).clamp(-HUGE, HUGE)
    if allowed is not None:
        scores.masked_fill_(~allowed[:, :, None, None], -2 * HUGE)
    labels = scores.new_empty((len(scores), *size), dtype=torch.int16)
    for rows, source, strip_size in _strips(scores, size):
        labels[:, rows] = _resized(source, strip_size).argmax(1)
    return labels


def summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    # From the label before VOID to the one after the last class: a stray label weighs NaN, and VOID 0.
    table = F.pad(weights, (2, 1), value=math.nan)
    table[1].zero_()
    labels = labels[:, None].long()
    weight = table[labels.clamp(VOID - 1, len(weights)).sub_(VOID - 1)]
    truth, void = labels.clamp(0, len(weights) - 1), labels == VOID
    chosen, partial_gradients = [], []
    for rows, source, strip_size in _strips(_planar(scores).clamp(min=-HUGE), labels.shape[2:]):
        logs = _resized(source, strip_size).log_softmax(1)
        chosen.append(logs.gather(1, truth[:, :, rows]))
        if gradient is not None:
            errors = logs.exp_().scatter_(1, truth[:, :, rows], chosen[-1].expm1()).mul_(weight[:, :, rows])
            partial_gradients.append(_resized_back(errors, source.shape))
            del errors
        del logs
    if gradient is not None:
        gradient.copy_(_resized_back(_joined(partial_gradients), scores.shape).permute(0, 2, 3, 1))
    logs = F.threshold(_joined(chosen), IMPOSSIBLE, -math.inf).masked_fill_(void, 0)
    return torch.stack([logs.mul_(weight).neg_(), weight]).flatten(1).sum(1)


def _planar(scores: Tensor) -> Tensor:
    """A softmax over classes would copy any other layout, at full size."""
    return scores.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _strips(scores: Tensor, size: tuple[int, ...]) -> Iterator[tuple[slice, Tensor, tuple[int, int]]]:
    """Rows of the result, the scores to resize for them, and the size to resize those to."""
    height, width = size
    count = math.ceil(scores.shape[0] * scores.shape[1] * height * width / STRIP_SCORES)
    if count == 1:
        yield slice(None), scores, (height, width)
        return
    # Once the height is right, each row needs no other.
    tall, step = _resized(scores, (height, scores.shape[3])), math.ceil(height / count)
    for start in range(0, height, step):
        yield slice(start, start + step), tall[:, :, start : start + step], (min(step, height - start), width)


def _resized(scores: Tensor, size: tuple[int, int]) -> Tensor:
    return scores if scores.shape[2:] == size else F.interpolate(scores, size, mode="bilinear")


def _resized_back(errors: Tensor, shape: torch.Size) -> Tensor:
    """The transpose of `_resized`."""
    if errors.shape == shape:
        return errors
    return torch.ops.aten.upsample_bilinear2d_backward(errors, errors.shape[2:], shape, False)


def _joined(strips: list[Tensor]) -> Tensor:
    return strips[0] if len(strips) == 1 else torch.cat(strips, 2)
