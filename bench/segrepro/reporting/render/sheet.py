"""A grid of photos and painted masks, with the legend of its colours."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from segrepro.protocols import VOID
from segrepro.readers.io.palette import VOID_COLOUR
from segrepro.reporting.render.figure import as_png, class_label, styled

Key = list[tuple[str, Sequence[int]]]
"""A legend's names and colours."""

_MOST_IN_A_LEGEND = 256
_COLUMN_INCHES, _NAME_INCHES, _LINE_INCHES = 2.0, 1.6, 0.18


def painted(labels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8, from class indices or VOID."""
    return np.vstack([colours, VOID_COLOUR]).astype(np.uint8)[labels]


def class_key(masks: Iterable[np.ndarray], names: Sequence[str], colours: np.ndarray, most: int = 60) -> Key:
    """Of the classes that the masks hold; the largest, where there are too many to name."""
    pixels = np.bincount(np.concatenate([mask.ravel() for mask in masks]) - VOID, minlength=len(names) + 1)
    present = np.flatnonzero(pixels[1:])
    named = sorted(present[np.argsort(-pixels[1:][present], kind="stable")[:most]])
    key: Key = [(class_label(index, names[index]), colours[index]) for index in named]
    key += [(f"and {len(present) - len(named)} more", (255, 255, 255))] if len(named) < len(present) else []
    return key + ([("void", VOID_COLOUR)] if pixels[0] else [])


def _inches(rows: Sequence[tuple[str, Sequence[np.ndarray]]], key: Key) -> tuple[float, float]:
    width = max(7.0, _COLUMN_INCHES * len(rows[0][1]) + 0.4)
    return width, sum(_heights(rows)) + 0.5 + _LINE_INCHES * math.ceil(len(key) / (width // _NAME_INCHES))


def draw_grid(
    area: Figure | SubFigure,
    headings: Sequence[str],
    rows: Sequence[tuple[str, Sequence[np.ndarray]]],
    key: Key,
) -> None:
    """Each row is a caption and a picture for each heading."""
    grid = area.subplots(len(rows), len(headings), squeeze=False, height_ratios=_heights(rows))
    for line, (caption, pictures) in zip(grid, rows, strict=True):
        for axes, picture in zip(line, pictures, strict=True):
            axes.imshow(picture, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set(visible=True, color="lightgrey")
        line[0].set_ylabel(caption, fontsize=7)
    for axes, heading in zip(grid[0], headings, strict=True):
        axes.set_title(textwrap.fill(heading, 24, break_on_hyphens=False), fontsize=9)
    add_legend(area, key)


@styled
def draw_sheet(
    title: str, headings: Sequence[str], rows: Sequence[tuple[str, Sequence[np.ndarray]]], key: Key
) -> bytes:
    width, height = _inches(rows, key)
    figure = Figure((width, height + 0.3), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    draw_grid(figure, headings, rows, key)
    return as_png(figure)


@styled
def draw_legend(names: Sequence[str], colours: np.ndarray) -> bytes:
    key = class_key([np.arange(len(names))], names, colours, most=_MOST_IN_A_LEGEND)
    columns = min(len(key), 4)
    figure = Figure((_NAME_INCHES * columns + 0.3, _LINE_INCHES * math.ceil(len(key) / columns) + 0.2))
    add_legend(figure, key, "center")
    return as_png(figure)


def add_legend(area: Figure | SubFigure, key: Key, place: Any = "outside lower center") -> None:
    patches = [Patch(facecolor=tuple(np.divide(colour, 255)), edgecolor="grey") for _, colour in key]
    # matplotlib leaves out a label that starts with an underscore.
    names = [f" {name}" for name, _ in key]
    columns = int(area.bbox.width / area.dpi // _NAME_INCHES)
    area.legend(patches, names, loc=place, ncols=columns, frameon=False, fontsize=8)


def _heights(rows: Sequence[tuple[str, Sequence[np.ndarray]]]) -> list[float]:
    shapes = (pictures[0].shape for _, pictures in rows)
    return [_COLUMN_INCHES * min(max(shape[0] / shape[1], 0.6), 1.0) for shape in shapes]
