"""The fused upsample and cross-entropy: each block's loss and gradient, while its corners are in cache."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segrepro.kernels._bilinear import HUGE, IMPOSSIBLE, Axis, axis
from segrepro.kernels._lanes import (
    LANES,
    exp2,
    first,
    kernel,
    lane_numbers,
    largest,
    load,
    maximum,
    multiply_add,
    padded,
    scratch,
    splat,
    store,
    subroutine,
    total,
    where,
)
from segrepro.kernels._slabs import Slab, Span, read_row, slab, spans
from segrepro.kernels._threads import parallel_map

TASK_SCORES = 2**21
LEAST_TASK_ROWS = 4
QUEUE = 32
"""Pixels whose softmax is kept, so that their gradients reach the corners together."""

LOG2_E = math.log2(math.e)
FAINT = 2.0**-20
"""A softmax denominator below this may have lost terms to underflow."""

Corners = tuple[int, int, int, int]


class Buffers(NamedTuple):
    cells: np.ndarray
    """An even row and an odd row of base-2 logits, each cell's largest being 0."""
    gradients: np.ndarray
    """The gradient so far of each of those cells."""
    errors: np.ndarray
    """For each queued pixel, its softmax minus its one-hot label, times the softmax's denominator."""
    factors: np.ndarray
    """For each queued pixel, what its errors are worth at each corner."""


def summed_loss(scores: Tensor, labels: Tensor, weights: Tensor, gradient: Tensor | None) -> Tensor:
    """The weighted sum of the pixels' losses and the sum of their weights. Fills (N, h, w, C) `gradient`."""
    images, classes, height, width = scores.shape
    down, across = axis(height, labels.shape[1]), axis(width, labels.shape[2])
    truth, class_weights = labels.to(torch.int16).contiguous().numpy(), weights.numpy()
    shape = images, height, 0 if gradient is None else width * classes
    output = (torch.empty(shape, dtype=torch.float32) if gradient is None else gradient.view(shape)).numpy()
    half = padded(width)

    def add_up(span: Span) -> tuple[float, float, np.ndarray]:
        cells, gradients, errors = (scratch(rows, classes) for rows in (2 * half, 2 * half, QUEUE))
        work = Buffers(cells, gradients, errors, scratch(QUEUE, 4))
        work.gradients.fill(0)
        image = span.image
        rows = slab(scores, span)
        loss, weight = _add_up(rows, truth[image], class_weights, down, across, output[image], work)
        return loss, weight, work.gradients[span.stop % 2 * half :][:width, :classes].flatten()

    # The tasks depend on the shapes alone, so sums are taken in one order however many threads there are.
    row_scores = padded(classes) * max(width, labels.shape[1] * labels.shape[2] // height)
    tasks = spans(images, height, max(LEAST_TASK_ROWS, TASK_SCORES // row_scores))
    loss = weight = 0.0
    for span, (span_loss, span_weight, spill) in zip(tasks, parallel_map(add_up, tasks), strict=True):
        loss += span_loss
        weight += span_weight
        if gradient is not None and span.stop < height:
            output[span.image, span.stop] += spill
    return torch.tensor([loss, weight], dtype=torch.float32)


@subroutine
def _normalise(cells: np.ndarray, cell: int) -> None:
    """A shift of all of a cell's logits shifts all of a pixel's alike, which no softmax notices."""
    peaks = splat(-np.inf)
    for c in range(0, cells.shape[1], LANES):
        peaks = maximum(peaks, load(cells, (cell, c)))
    peak = splat(largest(peaks))
    for c in range(0, cells.shape[1], LANES):
        store(cells, (cell, c), maximum((load(cells, (cell, c)) - peak) * splat(LOG2_E), splat(-HUGE)))


@subroutine
def _logits(cells: np.ndarray, corners: Corners, shares: Any, c: int) -> Any:
    logits = load(cells, (corners[0], c)) * splat(shares[0])
    logits = multiply_add(load(cells, (corners[1], c)), splat(shares[1]), logits)
    logits = multiply_add(load(cells, (corners[2], c)), splat(shares[2]), logits)
    return multiply_add(load(cells, (corners[3], c)), splat(shares[3]), logits)


@subroutine
def _pass_back(work: Buffers, corners: Corners, queued: int) -> None:
    gradients, factors = work.gradients, work.factors
    for c in range(0, gradients.shape[1], LANES):
        top_left = top_right = bottom_left = bottom_right = splat(0)
        for pixel in range(queued):
            errors = load(work.errors, (pixel, c))
            top_left = multiply_add(errors, splat(factors[pixel, 0]), top_left)
            top_right = multiply_add(errors, splat(factors[pixel, 1]), top_right)
            bottom_left = multiply_add(errors, splat(factors[pixel, 2]), bottom_left)
            bottom_right = multiply_add(errors, splat(factors[pixel, 3]), bottom_right)
        store(gradients, (corners[0], c), load(gradients, (corners[0], c)) + top_left)
        store(gradients, (corners[1], c), load(gradients, (corners[1], c)) + top_right)
        store(gradients, (corners[2], c), load(gradients, (corners[2], c)) + bottom_left)
        store(gradients, (corners[3], c), load(gradients, (corners[3], c)) + bottom_right)


@subroutine
def _write_row(gradients: np.ndarray, offset: int, classes: int, output: np.ndarray, row: int) -> None:
    """Move a finished row out. Each cell's padding is overwritten by the next cell."""
    room = gradients.shape[1]
    for column in range(output.shape[1] // classes):
        cell, target = offset + column, column * classes
        if target + room <= output.shape[1]:
            for c in range(0, room, LANES):
                store(output, (row, target + c), load(gradients, (cell, c)))
        else:
            for c in range(classes):
                output[row, target + c] = gradients[cell, c]
        for c in range(0, room, LANES):
            store(gradients, (cell, c), splat(0))


@subroutine
def _exponentiate(work: Buffers, corners: Corners, shares: Any, shift: float, queued: int) -> float:
    """Queue a pixel's softmax numerators, and return their sum."""
    sums = splat(0)
    for c in range(0, work.cells.shape[1], LANES):
        powers = exp2(_logits(work.cells, corners, shares, c) - splat(shift))
        store(work.errors, (queued, c), powers)
        sums += powers
    return total(sums)


@subroutine
def _surprise(logit: float, shift: float, denominator: float) -> float:
    """One pixel's loss, in bits."""
    return np.log2(denominator) + (np.float32(np.inf) if logit < IMPOSSIBLE else shift - logit)


@subroutine
def _add_up_block(
    work: Buffers,
    corners: Corners,
    labels: np.ndarray,
    souths: np.ndarray,
    easts: np.ndarray,
    class_weights: np.ndarray,
    wanted: bool,
) -> tuple[float, float]:
    cells, factors = work.cells, work.factors
    loss_sum = weight_sum = 0.0
    x = y = 0
    while y < len(souths):
        queued = 0
        while y < len(souths) and queued < QUEUE:
            label, east, south = labels[y, x], easts[x], souths[y]
            x += 1
            if x == len(easts):
                x, y = 0, y + 1
            if label < 0:
                continue
            west, north = np.float32(1) - east, np.float32(1) - south
            shares = north * west, north * east, south * west, south * east
            # No logit is above 0, so the usual pass for the largest is needed only where confident
            # corners disagree and every class ends up far below it.
            shift = np.float32(0)
            denominator = _exponentiate(work, corners, shares, shift, queued)
            if denominator < FAINT:
                peaks = splat(-np.inf)
                for c in range(0, cells.shape[1], LANES):
                    peaks = maximum(peaks, _logits(cells, corners, shares, c))
                shift = largest(peaks)
                denominator = _exponentiate(work, corners, shares, shift, queued)
            weight = class_weights[label]
            work.errors[queued, label] -= denominator
            for corner in range(4):
                factors[queued, corner] = shares[corner] * (weight / denominator)
            loss_sum += weight * _surprise(first(_logits(cells, corners, shares, label)), shift, denominator)
            weight_sum += weight
            queued += 1
        if wanted and queued:
            _pass_back(work, corners, queued)
    return loss_sum, weight_sum


@subroutine
def _add_up_cell(work: Buffers, cell: int, label: int, weight: float) -> float:
    """The loss of a pixel that is a cell, which needs no mixing and no queue."""
    cells, gradients = work.cells, work.gradients
    sums = splat(0)
    for c in range(0, cells.shape[1], LANES):
        powers = exp2(load(cells, (cell, c)))
        store(gradients, (cell, c), powers)
        sums += powers
    denominator = total(sums)
    for c in range(0, cells.shape[1], LANES):
        one_hot = where(lane_numbers() == splat(label - c), splat(denominator), splat(0))
        store(gradients, (cell, c), (load(gradients, (cell, c)) - one_hot) * splat(weight / denominator))
    return weight * _surprise(cells[cell, label], np.float32(0), denominator)


@kernel
def _add_up(
    scores: Slab,
    labels: np.ndarray,
    class_weights: np.ndarray,
    down: Axis,
    across: Axis,
    output: np.ndarray,
    work: Buffers,
) -> tuple[float, float]:
    """A span's summed loss and weight. Its part of the next row's gradient stays in `work`."""
    half = len(work.cells) // 2
    same_size = labels.shape[0] == len(down.after) and labels.shape[1] == scores.width
    loss_sum = weight_sum = 0.0
    unread = scores.start
    for row in range(scores.start, scores.stop):
        while unread <= down.after[row]:
            offset = unread % 2 * half
            read_row(scores, unread, work.cells, offset)
            for cell in range(offset, offset + scores.width):
                _normalise(work.cells, cell)
            unread += 1
        top, bottom = row % 2 * half, down.after[row] % 2 * half
        ys = slice(down.starts[row], down.starts[row + 1])
        for column in range(scores.width):
            if same_size:
                label = labels[row, column]
                if label >= 0:
                    loss_sum += _add_up_cell(work, top + column, label, class_weights[label])
                    weight_sum += class_weights[label]
            elif across.starts[column] < across.starts[column + 1]:
                xs, right = slice(across.starts[column], across.starts[column + 1]), across.after[column]
                corners = top + column, top + right, bottom + column, bottom + right
                loss, weight = _add_up_block(
                    work,
                    corners,
                    labels[ys, xs],
                    down.shares[ys],
                    across.shares[xs],
                    class_weights,
                    output.shape[1] > 0,
                )
                loss_sum += loss
                weight_sum += weight
        _write_row(work.gradients, top, scores.classes, output, row)
    return loss_sum / LOG2_E, weight_sum
