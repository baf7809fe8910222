"""A few rows of one image's scores at a time, whatever their dtype and layout, with classes innermost."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from segrepro.kernels._lanes import LANES, kernel, lane_numbers, load, splat, store, transpose, where


class Span(NamedTuple):
    """One task: the blocks of rows `start` to `stop` of an image."""

    image: int
    start: int
    stop: int


class Slab(NamedTuple):
    """The float32 scores that a span reads: its own rows and the next."""

    values: np.ndarray
    start: int
    stop: int
    classes: int
    width: int
    class_step: int
    row_step: int
    column_step: int


def spans(images: int, height: int, most_rows: int) -> list[Span]:
    parts = -(-height // max(1, most_rows))
    edges = [height * part // parts for part in range(parts + 1)]
    return [Span(image, start, stop) for image in range(images) for start, stop in pairwise(edges)]


def slab(scores: Tensor, span: Span) -> Slab:
    """A view of float32 scores, and a copy of others."""
    rows = scores[span.image, :, span.start : span.stop + 1].float()
    extent = 1 + sum((size - 1) * step for size, step in zip(rows.shape, rows.stride(), strict=True))
    values = rows.as_strided((extent,), (1,)).numpy()
    return Slab(values, span.start, span.stop, rows.shape[0], rows.shape[2], *rows.stride())


@kernel
def read_row(scores: Slab, row: int, cells: np.ndarray, offset: int) -> None:
    """Fill `cells[offset + column]` with each cell's scores, then −inf. `cells` has room for whole lanes."""
    values, classes = scores.values, scores.classes
    class_step, column_step = scores.class_step, scores.column_step
    room = cells.shape[1]
    real = lane_numbers() < splat(classes - room + LANES)
    for left in range(0, scores.width, LANES):
        origin = (row - scores.start) * scores.row_step + left * column_step
        planar = column_step == 1 and origin + (classes - 1) * class_step + LANES <= len(values)
        if planar:
            for c in range(0, room, LANES):
                transpose(values, origin + c * class_step, class_step, classes - c, cells, (offset + left, c))
        for column in range(min(LANES, scores.width - left)):
            cell, source = offset + left + column, origin + column * column_step
            if not planar and class_step == 1 and source + room <= len(values):
                for c in range(0, room, LANES):
                    store(cells, (cell, c), load(values, source + c))
            elif not planar:
                for c in range(classes):
                    cells[cell, c] = values[source + c * class_step]
            tail = cell, room - LANES
            store(cells, tail, where(real, load(cells, tail), splat(-np.inf)))
