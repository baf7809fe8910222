"""Draws figures. matplotlib is slow to import, so this module loads only when a figure has changed."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import SubFigure
from PIL import Image

from segrepro.protocols import VOID
from segrepro.readers.io.lookup import default_void
from segrepro.readers.io.palette import BOX_COLOURS, palette
from segrepro.reporting.paper.cells import Block
from segrepro.reporting.paper.panels import Gallery, Panel, Sheet, Surface
from segrepro.reporting.render.figure import as_png, styled, titled
from segrepro.reporting.render.sheet import add_legend, class_key, draw_grid, painted

_BLUE, _ORANGE, _PLANE = "#1f6fb4", "#d9730d", "#d4b300"
_THUMBNAIL = 400
_SHEET_COLUMNS = 4


@styled
def draw(title: str, panels: Sequence[Panel], stamp: str) -> bytes:
    sizes = [_inches(panel) for panel in panels]
    widths, heights = zip(*sizes, strict=True)
    shape: dict[str, Any]
    if isinstance(panels[0], Surface):
        size, shape = (max(6.0, sum(widths)), heights[0]), {"ncols": len(panels)}
    else:
        size, shape = (max(widths), sum(heights)), {"nrows": len(panels), "height_ratios": heights}
    figure = titled(title, *size)
    for area, panel in zip(figure.subfigures(squeeze=False, **shape).flat, panels, strict=True):
        match panel:
            case Surface():
                _surface(area, panel)
            case Block():
                _bars(area, panel)
            case Gallery():
                _gallery(area, panel)
            case Sheet():
                _sheet(area, panel)
    return as_png(figure, stamp)


def _inches(panel: Panel) -> tuple[float, float]:
    match panel:
        case Surface():
            return 4.2, 6.8
        case Block():
            return max(7.0, 2.5 + 3 * len(panel.columns)), 0.9 + 0.36 * len(panel.lines)
        case Gallery():
            rows = sum(_row_inches(example.image) for example in panel.examples)
            return max(7.0, 2.0 * (1 + len(panel.headings))), rows + 1.4
        case Sheet():
            return 2.5 * _SHEET_COLUMNS, 2.1 * math.ceil(len(panel.pictures) / _SHEET_COLUMNS) + 0.6


def _row_inches(photo: Path) -> float:
    """A wide photo takes a lower row, which still has room for its name."""
    with Image.open(photo) as image:
        return min(max(2.3 * image.height / image.width, 0.7), 1.7)


def _surface(area: SubFigure, panel: Surface) -> None:
    sweep = panel.sweep
    grid = area.add_gridspec(2, 1, height_ratios=[5, 3])
    axes: Any = area.add_subplot(grid[0], projection="3d", computed_zorder=False)
    # Where every list is empty there is no precision, and so no place on the surface.
    defined = np.isfinite(sweep.precision)
    plane = np.meshgrid([0, 1], [0, 1])
    # matplotlib cannot cut one surface with another: draw what is below the plane, the plane, then the rest.
    top = max(np.nanmax(sweep.miou), sweep.baseline)
    surface = {"cmap": "viridis", "vmin": 0, "vmax": top, "edgecolor": "#ffffff60", "linewidth": 0.3}
    axes.plot_surface(
        sweep.precision, sweep.recall, np.where(defined, sweep.miou, np.nan), zorder=1, **surface
    )
    axes.plot_surface(
        *plane, np.full((2, 2), sweep.baseline), color=_PLANE, alpha=0.35, shade=False, zorder=2
    )
    above = np.where(defined & (sweep.miou >= sweep.baseline), sweep.miou, np.nan)
    axes.plot_surface(sweep.precision, sweep.recall, above, zorder=3, **surface)
    axes.set(xlabel="Precision", ylabel="Recall", zlabel="mIU", xlim=(0, 1), ylim=(0, 1), zlim=(0, top or 1))
    axes.set_title(panel.title)
    axes.view_init(elev=22, azim=-128)
    axes.set_box_aspect(None, zoom=0.88)

    edges = area.add_subplot(grid[1])
    edges.plot(sweep.precision[0], sweep.miou[0], ".-", color=_ORANGE, label="Precision, at full recall")
    edges.plot(sweep.recall[:, 0], sweep.miou[:, 0], ".-", color=_BLUE, label="Recall, at full precision")
    edges.axhline(sweep.baseline, color=_PLANE, label=f"No filter (the plane): {sweep.baseline:.2f}")
    if (recall := sweep.break_even_recall()) is not None:
        edges.axvline(recall, color="grey", linestyle=":", label=f"Break-even recall: {recall:.2f}")
    edges.set(xlabel="Precision or recall", ylabel="mIU", xlim=(0, 1.02), ylim=(0, 1.08 * top or 1))
    edges.legend(loc="lower right", fontsize=7.5, framealpha=0.85)


def _bars(area: SubFigure, block: Block) -> None:
    runs = [line.finished for line in block.lines if line.finished]
    area.suptitle(_data_name(block, runs[0].evaluations[0].protocol.dataset) if runs else block.dataset)
    every = area.subplots(1, len(block.columns), sharey=True, squeeze=False)[0]
    for axes, column in zip(every, block.columns, strict=True):
        for place, line in enumerate(block.lines):
            reading = line.cells[column].reading if column in line.cells else None
            if line.outcome is None and column in line.cells and (quoted := line.cells[column].published):
                axes.barh(place, float(quoted), color="silver", height=0.7)
                axes.text(float(quoted), place, f" {quoted} (quoted)", va="center")
                continue
            if reading is None or reading.value is None:
                axes.text(0, place, " no result", va="center", color="grey")
                continue
            low, high = reading.interval or (reading.value, reading.value)
            axes.barh(place, reading.value, color=_ORANGE if reading.oracle else _BLUE, height=0.7)
            axes.plot([low, high], [place, place], color="black", linewidth=1.2)
            axes.text(high, place, f" {reading.value:{reading.spec}}", va="center")
        axes.margins(x=0.2)
        axes.set(xlabel=column, xlim=(0, None), ylim=(len(block.lines) - 0.5, -0.5))
        axes.set_yticks(range(len(block.lines)), [line.label for line in block.lines])


def _data_name(block: Block, scored: str) -> str:
    same = block.dataset.replace("_", "-").startswith(scored)
    return scored if same else f"{scored}, for {block.dataset}"


def _gallery(area: SubFigure, gallery: Gallery) -> None:
    colours, void = palette(gallery.classes), default_void(len(gallery.classes))
    with Image.open(gallery.examples[0].masks[-1]) as truth:
        if own := truth.getpalette():  # The dataset's, which the masks were saved with.
            colours = np.reshape(own, (-1, 3))[: len(colours)]
    rows, shown = [], []
    for example in gallery.examples:
        ids = [_thumbnail(path, Image.Resampling.NEAREST).astype(int) for path in example.masks]
        shown += (masks := [np.where(mask == void, VOID, mask) for mask in ids])
        photo = _thumbnail(example.image, Image.Resampling.BILINEAR)
        rows.append((example.name[-24:], [photo, *(painted(mask, colours) for mask in masks)]))
    draw_grid(area, ["Image", *gallery.headings], rows, class_key(shown, gallery.classes, colours))


def _sheet(area: SubFigure, sheet: Sheet) -> None:
    area.suptitle(sheet.title)
    rows = math.ceil(len(sheet.pictures) / _SHEET_COLUMNS)
    for place, path in enumerate(sheet.pictures, 1):
        axes = area.add_subplot(rows, _SHEET_COLUMNS, place)
        axes.imshow(_thumbnail(path, Image.Resampling.LANCZOS))
        axes.set_axis_off()
    add_legend(area, list(BOX_COLOURS.items()))


def _thumbnail(path: Path, resample: Image.Resampling) -> np.ndarray:
    with Image.open(path) as image:
        scale = min(1, _THUMBNAIL / max(image.size))
        return np.asarray(
            image.resize((math.ceil(scale * image.width), math.ceil(scale * image.height)), resample)
        )
