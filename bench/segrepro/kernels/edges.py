"""Moves the boundaries of coarse scores onto the image's edges, with nothing to learn."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from segrepro.kernels._lanes import (
    LANES,
    exp2,
    kernel,
    largest,
    load,
    multiply_add,
    padded,
    splat,
    store,
    total,
)
from segrepro.kernels._threads import parallel_map

_REACHES = (1, 2)
_NEIGHBOURS = [(y * reach, x * reach) for reach in _REACHES for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
"""Sixteen, so that a pixel's weights fill the lanes."""
_COLOUR_SCALE = 4.0
"""A neighbour's say falls by a factor of e for each this many grey levels that it differs by."""
_LEAST_PROBABILITY = 1e-30


def follow_edges(scores: Tensor, images: Tensor, steps: int) -> Tensor:
    """(N, C, H, W) log-probabilities, from (N, C, h, w) logits and (N, K, H, W) images from 0 to 255.

    At each step every pixel takes the mean probabilities of its neighbours, weighted by likeness of colour.
    """
    logits = F.interpolate(scores.float(), images.shape[-2:], mode="bilinear")
    plain = not scores.is_cpu or logits.requires_grad or torch.compiler.is_compiling()
    spread = _spread_in_torch if plain else _spread_on_cpu
    return spread(logits, images.float(), steps).clamp(min=_LEAST_PROBABILITY).log()


def _spread_in_torch(logits: Tensor, images: Tensor, steps: int) -> Tensor:
    unlikeness = torch.stack([(each - images).abs().mean(1, keepdim=True) for each in _neighbours(images)])
    weights, probabilities = (-unlikeness / _COLOUR_SCALE).softmax(0), logits.softmax(1)
    for _ in range(steps):
        neighbours, probabilities = _neighbours(probabilities), torch.zeros_like(probabilities)
        for neighbour, weight in zip(neighbours, weights, strict=True):
            probabilities.addcmul_(neighbour, weight)
    return probabilities


def _neighbours(pixels: Tensor) -> list[Tensor]:
    (height, width), margin = pixels.shape[-2:], max(_REACHES)
    framed = F.pad(pixels, (margin,) * 4, mode="replicate")
    return [framed.narrow(2, margin + y, height).narrow(3, margin + x, width) for y, x in _NEIGHBOURS]


def _spread_on_cpu(logits: Tensor, images: Tensor, steps: int) -> Tensor:
    """One image at a time, which stays in the processor's cache through every step."""
    count, classes, height, width = logits.shape
    neighbours = _neighbour_numbers(height, width)
    cells = logits.new_full((count, height, width, padded(classes)), -torch.inf)
    cells[..., :classes] = logits.permute(0, 2, 3, 1)
    colours = images.permute(0, 2, 3, 1).flatten(1, 2).contiguous().numpy()

    def spread(image: int) -> None:
        own, weights = cells[image].flatten(0, 1).numpy(), np.empty(neighbours.shape, np.float32)
        _weigh(colours[image], neighbours, weights)
        # The steps go back and forth between two arrays, and the last must end in `own`.
        source, target = (np.empty_like(own), own)[:: 1 if steps % 2 else -1]
        _softmax(own, source)
        for _ in range(steps):
            _mix(source, neighbours, weights, target)
            source, target = target, source

    parallel_map(spread, range(count))
    return cells[..., :classes].permute(0, 3, 1, 2)


@lru_cache(maxsize=4)
def _neighbour_numbers(height: int, width: int) -> np.ndarray:
    """(pixels, neighbours), with the pixels numbered row by row."""
    rows, columns = np.divmod(np.arange(height * width)[:, None], width)
    down, across = np.array(_NEIGHBOURS).T
    return ((rows + down).clip(0, height - 1) * width + (columns + across).clip(0, width - 1)).astype(
        np.uint32
    )


@kernel
def _softmax(logits: np.ndarray, probabilities: np.ndarray) -> None:
    """Of each row of whole lanes. The two arrays may be one."""
    for row in range(len(logits)):
        peak, sums = -np.inf, splat(0)
        for c in range(0, logits.shape[1], LANES):
            peak = max(peak, largest(load(logits, (row, c))))
        for c in range(0, logits.shape[1], LANES):
            powers = exp2((load(logits, (row, c)) - splat(peak)) * splat(np.log2(np.e)))
            store(probabilities, (row, c), powers)
            sums += powers
        scale = splat(1 / total(sums))
        for c in range(0, logits.shape[1], LANES):
            store(probabilities, (row, c), load(probabilities, (row, c)) * scale)


@kernel
def _weigh(colours: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> None:
    scale = np.float32(-1 / (_COLOUR_SCALE * colours.shape[1]))
    for pixel in range(len(colours)):
        for side in range(LANES):
            unlikeness = np.float32(0)
            for band in range(colours.shape[1]):
                unlikeness += abs(colours[neighbours[pixel, side], band] - colours[pixel, band])
            weights[pixel, side] = scale * unlikeness
    _softmax(weights, weights)


@kernel
def _mix(source: np.ndarray, neighbours: np.ndarray, weights: np.ndarray, target: np.ndarray) -> None:
    for pixel in range(len(source)):
        for c in range(0, source.shape[1], LANES):
            mixed = splat(0)
            for side in range(LANES):
                near = load(source, (neighbours[pixel, side], c))
                mixed = multiply_add(near, splat(weights[pixel, side]), mixed)
            store(target, (pixel, c), mixed)
