"""Moves the boundaries of coarse scores onto the image's edges, with nothing to learn."""

import torch
from torch import Tensor
from torch.nn import functional as F

_REACHES = (1, 2)
_NEIGHBOURS = [(y * reach, x * reach) for reach in _REACHES for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_COLOUR_SCALE = 4.0
"""A neighbour's say falls by a factor of e for each this many grey levels that it differs by."""


def follow_edges(scores: Tensor, images: Tensor, steps: int) -> Tensor:
    """(N, C, H, W) log-probabilities, from (N, C, h, w) logits and (N, K, H, W) images from 0 to 255.

    At each step every pixel takes the mean probabilities of its neighbours, weighted by likeness of colour.
    """
    images = images.float()
    unlikeness = torch.stack([(each - images).abs().mean(1, keepdim=True) for each in _neighbours(images)])
    weights = (-unlikeness / _COLOUR_SCALE).softmax(0)
    probabilities = F.interpolate(scores.float(), images.shape[-2:], mode="bilinear").softmax(1)
    for _ in range(steps):
        neighbours, probabilities = _neighbours(probabilities), torch.zeros_like(probabilities)
        for neighbour, weight in zip(neighbours, weights, strict=True):
            probabilities.addcmul_(neighbour, weight)
    return probabilities.clamp(min=1e-30).log()


def _neighbours(pixels: Tensor) -> list[Tensor]:
    (height, width), margin = pixels.shape[-2:], max(_REACHES)
    padded = F.pad(pixels, (margin,) * 4, mode="replicate")
    return [padded.narrow(2, margin + y, height).narrow(3, margin + x, width) for y, x in _NEIGHBOURS]
