"""Merges the (R, C, h, w) scores of an image's R regions into one (1, C, height, width) map."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Size = tuple[int, int]

MAX_CELLS = 2**20
MAX_SCORES = 2**25


class Box(NamedTuple):
    """Whole pixels, without row y1 and column x1."""

    x0: int
    y0: int
    x1: int
    y1: int

    def of(self, maps: Tensor) -> Tensor:
        return maps[..., self.y0 : self.y1, self.x0 : self.x1]


def merge_size(height: int, width: int, classes: int) -> Size:
    """The image's own size, or as much of it as fits in 128 MiB of scores and a megapixel."""
    scale = min(1.0, math.sqrt(min(MAX_CELLS, MAX_SCORES / classes) / (height * width)))
    return max(1, int(height * scale)), max(1, int(width * scale))


def merge_mean(scores: Tensor, regions: list[Box], image: Size, size: Size) -> Tensor:
    """Log of the mean probability over the regions that cover each pixel. Some region must cover each."""
    total = _zeros(scores, size)
    coverage = total.new_zeros(size)
    for box, probabilities in _placed(scores.float().softmax(dim=1), regions, image, size):
        box.of(total).add_(probabilities)
        box.of(coverage).add_(1)
    return total.div_(coverage).clamp_(min=torch.finfo(torch.float32).tiny).log_()


def merge_max(scores: Tensor, regions: list[Box], image: Size, size: Size) -> Tensor:
    """The highest raw score at each pixel, floored at 0, which leaves uncovered pixels to class 0."""
    highest = _zeros(scores, size)
    for box, region_scores in _placed(scores, regions, image, size):
        box.of(highest).clamp_(min=region_scores)
    return highest


MERGE_RULES = {"mean": merge_mean, "max": merge_max}


def _zeros(scores: Tensor, size: Size) -> Tensor:
    return torch.zeros(1, *size, scores.shape[1], device=scores.device).permute(0, 3, 1, 2)


def _placed(scores: Tensor, regions: list[Box], image: Size, size: Size) -> Iterator[tuple[Box, Tensor]]:
    """Each region's cells in a map of `size`, and its scores resized to them."""
    down, across = size[0] / image[0], size[1] / image[1]
    for region, own in zip(regions, scores.split(1), strict=True):
        box = Box(*(round(edge * scale) for edge, scale in zip(region, (across, down) * 2, strict=True)))
        shape = (box.y1 - box.y0, box.x1 - box.x0)
        if min(shape) > 0:
            own = own.to(torch.float32, memory_format=torch.channels_last)
            yield box, F.interpolate(own, shape, mode="bilinear")
