"""Reads what a user's network returns, and stops where that allows two readings."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from segrepro.errors import InputError

_USUAL_NAMES = ("logits", "out")
_CERTAINTY = 8.0
"""The logit of a class that a network names outright. Its softmax is near 1, and it stays finite."""
_STRIDES = (*(odd * 2**halvings for odd in (1, 3, 5, 7) for halvings in range(10)), 1.75, 3.5)
"""Those that networks have: 9 or 11 is 8 with a margin. The last two upsample a ViT's 14-pixel patches."""


def pick_output(outputs: Mapping[Any, Tensor], classes: int, *, first_if_several: bool = False) -> Any:
    """The key of the one output that holds class scores, or else labels. Tensors are channels-first."""
    maps = {key: each for key, each in outputs.items() if each.ndim == 4 and each.is_floating_point()}
    named = [key for key in _USUAL_NAMES if key in outputs][:1]
    scores = [key for key, each in maps.items() if each.shape[1] == classes]
    binary = [key for key, each in maps.items() if each.shape[1] == 1 and classes == 2]
    labels = [key for key, each in outputs.items() if each.ndim > 2 and not each.is_floating_point()]
    fitting = named or scores + binary or labels or list(outputs)
    if len(fitting) > 1 and not first_if_several:
        readings = [f"output = {key!r} takes the one of shape {tuple(outputs[key].shape)}" for key in fitting]
        raise InputError(
            f"The network gives {len(fitting)} outputs that could be its answer, as one with auxiliary heads "
            f"does: {'; '.join(readings)}. Give one in the model's [parameters], or with --set."
        )
    return fitting[0]


def is_labels(output: Tensor, classes: int) -> bool:
    """Whether a network's output is one class index a pixel. Some exporters cast those to floats."""
    if not (output.ndim == 3 or (output.ndim == 4 and output.shape[1] == 1)):
        return False
    return not output.is_floating_point() or (classes > 2 and bool((output == output.round()).all()))


def as_scores(labels: Tensor, classes: int, where: str) -> Tensor:
    """(N, C, H, W) logits whose argmax is `labels`, so that resizing and test-time views take a vote."""
    labels = labels.long().reshape(len(labels), 1, *labels.shape[-2:])
    if labels.min() < 0 or labels.max() >= classes:
        raise InputError(
            f"{where} gives the labels {labels.min()} to {labels.max()}, and {classes} classes are asked "
            "for. Use the classes that it was built for."
        )
    return torch.zeros(len(labels), classes, *labels.shape[2:]).scatter_(1, labels, _CERTAINTY)


def refuse_margin(pixels: tuple[int, ...], cells: tuple[int, ...]) -> None:
    """Scores that no stride explains may cover only the input's centre, as after unpadded convolutions."""
    if all(map(_spans, pixels, cells)):
        return
    stride = 2 ** int(math.log2(max(1, min(side / count for side, count in zip(pixels, cells, strict=True)))))
    margin = max(math.ceil((side - stride * count) / 2) for side, count in zip(pixels, cells, strict=True))
    raise InputError(
        f"The network gives {cells[1]}×{cells[0]} scores for {pixels[1]}×{pixels[0]} pixels. If they cover "
        f"only the centre, as after unpadded convolutions, set margin = {margin}. If they span the whole "
        "image, set margin = 0. If it drops only what its stride leaves over, set size_multiple (often 32). "
        "Give one in the model's [parameters], or with --set."
    )


def _spans(side: int, cells: int) -> bool:
    rounded = any(abs(cells - side / stride) < 1 for stride in _STRIDES)
    # Pooling that rounds up can add a cell to what padding gives.
    overhangs = any(0 <= cells - side / 2**halvings < 2 for halvings in range(7))
    return cells >= side or rounded or overhangs
