"""The pruned upsample and argmax.

Within a block a score is a convex mix of four corners, so a class that is below another at all four
cannot win any pixel. Most blocks are left with one class, and are filled without interpolating.
"""

import numpy as np
import torch
from torch import Tensor

from segrepro.errors import InputError
from segrepro.kernels._bilinear import HUGE, NAN_SCORES, Axis, axis
from segrepro.kernels._lanes import (
    LANES,
    bits,
    kernel,
    lane_numbers,
    largest,
    load,
    lowest_bit,
    maximum,
    mix,
    padded,
    scratch,
    splat,
    store,
    subroutine,
    where,
)
from segrepro.kernels._slabs import Slab, Span, read_row, slab, spans
from segrepro.kernels._threads import parallel_map

MOST_SLAB_SCORES = 2**22
LEAST_TASK_WORK = 2**17
"""In scores read and pixels written. A smaller task costs more to hand over than it saves."""


def best_classes(scores: Tensor, size: tuple[int, int], allowed: Tensor | None) -> Tensor:
    """Upsample scores and take the argmax. Each image must allow a class with finite scores."""
    images, classes, height, width = scores.shape
    down, across = axis(height, size[0]), axis(width, size[1])
    # A block writes whole lanes, and the next block overwrites the excess. The last needs a margin.
    labels = np.empty((images, size[0], size[1] + LANES), np.int16)
    ceilings = np.full((images, padded(classes)), -np.inf, np.float32)
    ceilings[:, :classes] = HUGE if allowed is None else np.where(allowed.numpy(), HUGE, -np.inf)

    def label(span: Span) -> bool:
        cells = scratch(2 * padded(width), classes)
        work = cells, np.empty(len(cells), np.int64), np.empty(classes, np.int64), scratch(classes, 2 * LANES)
        return _label(slab(scores, span), ceilings[span.image], down, across, labels[span.image], *work)

    row_scores = classes * width
    fair_rows = -(-images * height // torch.get_num_threads())
    least_rows = LEAST_TASK_WORK // (row_scores + size[0] * size[1] // height)
    rows = min(max(fair_rows, least_rows), MOST_SLAB_SCORES // row_scores)
    if not all(parallel_map(label, spans(images, height, rows))):
        raise InputError(NAN_SCORES)
    return torch.from_numpy(labels[:, :, : size[1]])


@subroutine
def _rank(cells: np.ndarray, cell: int, ceiling: np.ndarray) -> int:
    """Make a cell's scores finite, or −inf if forbidden. Returns its best class, or −1 if one is NaN."""
    best, winners, numbers = splat(-np.inf), splat(0), lane_numbers()
    broken = best != best
    for c in range(0, cells.shape[1], LANES):
        values, limit = maximum(load(cells, (cell, c)), splat(-HUGE)), load(ceiling, c)
        broken = broken | (values != values)
        values = where(values < limit, values, limit)
        store(cells, (cell, c), values)
        winners = where(best < values, numbers, winners)
        best = maximum(best, values)
        numbers += splat(LANES)
    if bits(broken):
        return -1
    return int(-largest(where(best == splat(largest(best)), splat(0) - winners, splat(-np.inf))))


@subroutine
def _reaching(cells: np.ndarray, corners: tuple[int, int, int, int], c: int, rival: int) -> int:
    """A bit for each class from `c` onwards that is at least `rival` at some corner."""
    a, b, d, e = corners
    return bits(
        (load(cells, (a, c)) >= splat(cells[a, rival]))
        | (load(cells, (b, c)) >= splat(cells[b, rival]))
        | (load(cells, (d, c)) >= splat(cells[d, rival]))
        | (load(cells, (e, c)) >= splat(cells[e, rival]))
    )


@kernel
def _label(
    scores: Slab,
    ceiling: np.ndarray,
    down: Axis,
    across: Axis,
    labels: np.ndarray,
    cells: np.ndarray,
    winners: np.ndarray,
    contenders: np.ndarray,
    edges: np.ndarray,
) -> bool:
    """Label a span's pixels, or return false on NaN. `cells` holds an even row of scores and an odd one."""
    half = len(cells) // 2
    unread = scores.start
    for row in range(scores.start, scores.stop):
        while unread <= down.after[row]:
            offset = unread % 2 * half
            read_row(scores, unread, cells, offset)
            for cell in range(offset, offset + scores.width):
                winners[cell] = _rank(cells, cell, ceiling)
                if winners[cell] < 0:
                    return False
            unread += 1
        top, bottom = row % 2 * half, down.after[row] % 2 * half
        y_start, y_stop = down.starts[row], down.starts[row + 1]
        for column in range(scores.width):
            x_start, x_stop = across.starts[column], across.starts[column + 1]
            if y_start == y_stop or x_start == x_stop:
                continue
            right = across.after[column]
            corners = top + column, top + right, bottom + column, bottom + right
            winner, opposite = winners[corners[0]], winners[corners[3]]
            count = 0
            if corners[0] != corners[3]:
                for c in range(0, cells.shape[1], LANES):
                    alive = _reaching(cells, corners, c, winner)
                    if opposite != winner:
                        alive &= _reaching(cells, corners, c, opposite)
                    while alive:
                        contenders[count] = c + lowest_bit(alive)
                        count += 1
                        alive &= alive - 1
            if count == 1:
                winner = contenders[0]
            for x in range(x_start, x_stop, LANES):
                if count <= 1:
                    for y in range(y_start, y_stop):
                        store(labels, (y, x), splat(winner))
                    continue
                share = load(across.shares, x)
                for k in range(count):
                    c = contenders[k]
                    upper = mix(splat(cells[corners[0], c]), splat(cells[corners[1], c]), share)
                    lower = mix(splat(cells[corners[2], c]), splat(cells[corners[3], c]), share)
                    store(edges, (k, 0), upper)
                    store(edges, (k, LANES), lower)
                for y in range(y_start, y_stop):
                    share = splat(down.shares[y])
                    best, chosen = splat(-np.inf), splat(0)
                    for k in range(count):
                        values = mix(load(edges, (k, 0)), load(edges, (k, LANES)), share)
                        chosen = where(best < values, splat(contenders[k]), chosen)
                        best = maximum(best, values)
                    store(labels, (y, x), chosen)
    return True
