"""Gathers what each figure plots, and redraws it only when that has changed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segrepro.catalog.papers import Figure
from segrepro.files import file_digest
from segrepro.metrics.scores import measure
from segrepro.reporting.paper.cells import Block, Exhibit, Line, cells_csv
from segrepro.reporting.paper.panels import Example, Gallery, Panel, Sheet, Surface
from segrepro.reporting.paper.sweep import Sweep
from segrepro.reporting.render.document import Picture
from segrepro.reporting.render.folder import ReportFolder
from segrepro.store.run_result import RunResult
from segrepro.table import Table


@dataclass(frozen=True)
class _Plotted:
    panels: Sequence[Panel]
    csv: str
    files: tuple[Path, ...] = ()


def write_figure(exhibit: Exhibit, figure: Figure, folder: ReportFolder) -> Picture | None:
    """Write its PNG, and the plotted values as CSV. With nothing to plot, there is no PNG."""
    gather = {"sweep": _surfaces, "bars": _bars, "gallery": _galleries, "proposals": _sheets}
    plotted = gather[figure.kind](exhibit)
    folder.write(f"{exhibit.path}.csv", plotted.csv)
    name, heading = f"{exhibit.path}.png", exhibit.layout.heading
    if not plotted.panels:
        folder.write(name, None)
        return None
    title = f"{heading} ({_remark(exhibit)})"
    inputs = title, plotted.csv, [file_digest(path) for path in plotted.files]
    png = folder.draw(name, inputs, "paper.plots:draw", title, plotted.panels, private=bool(plotted.files))
    return Picture(f"{exhibit.layout.name}.png", heading, png)


def _remark(exhibit: Exhibit) -> str:
    bindings = [line.finished.binding for line in exhibit.lines() if line.finished]
    if any(binding.generated for binding in bindings):
        return "stand-in, on generated data"
    kind = "a proxy study" if exhibit.layout.paper.proxy else f"{exhibit.profile} profile"
    return f"{'stand-in, ' if any(binding.stand_in for binding in bindings) else ''}{kind}"


def _status(run: RunResult) -> str:
    return "stand-in" if run.binding.stand_in else "measured"


def _surfaces(exhibit: Exhibit) -> _Plotted:
    surfaces, rows = [], []
    for line in exhibit.lines():
        run = line.finished
        swept = "sweep" in exhibit.layout.table.scorers(line.slot.row)
        if not run or not swept or "sweep/counts" not in run.evaluations[0].arrays:
            continue
        sweep, dataset = Sweep.of(run.evaluations), run.evaluations[0].protocol.dataset
        surfaces.append(Surface(f"{line.label}\non {dataset}", sweep))
        for place in np.ndindex(sweep.miou.shape):
            numbers = [sweep.removed[place[0]], sweep.added[place[1]]]
            numbers += [sweep.precision[place], sweep.recall[place], sweep.miou[place], sweep.baseline]
            rows.append([dataset, line.label, *map(_number, numbers), _status(run)])
    header = ["dataset", "row", "removed", "added", "precision", "recall", "mIU", "baseline_mIU", "status"]
    return _Plotted(surfaces, Table(header, rows).csv())


def _bars(exhibit: Exhibit) -> _Plotted:
    blocks = [
        block
        for block in exhibit.blocks
        if any(isinstance(cell.measured, float) for line in block.lines for cell in line.cells.values())
    ]
    return _Plotted(blocks, cells_csv(exhibit.cells()))


def _galleries(exhibit: Exhibit) -> _Plotted:
    galleries, rows, files = [], [], []
    for block in exhibit.blocks:
        shown = _with_pictures(block)
        if not shown:
            continue
        first, folder = shown[0][1].evaluations[0], shown[0][1].folders[0] / "gallery"
        numbers = _numbers_of(folder, "image")
        examples = []
        for number in numbers:
            masks = [run.folders[0] / "gallery" / f"{number}-prediction.png" for _, run in shown]
            masks.append(folder / f"{number}-truth.png")
            if not all(path.exists() for path in masks):
                continue
            examples.append(Example(first.ids[number], folder / f"{number}-image.png", masks))
            files += [examples[-1].image, *masks]
            for line, run in shown:
                accuracy = measure(run.evaluations[0].counts["plain"][number], "pacc", "truth")
                rows.append(
                    [first.protocol.dataset, first.ids[number], line.label, _number(accuracy), _status(run)]
                )
        if examples:
            galleries.append(Gallery([*(line.label for line, _ in shown), "Truth"], first.classes, examples))
            files.append(shown[0][1].folders[0] / "evaluation.json")
    return _Plotted(galleries, Table(["dataset", "image", "row", "pAcc", "status"], rows).csv(), tuple(files))


def _sheets(exhibit: Exhibit) -> _Plotted:
    sheets, rows = [], []
    for line in exhibit.lines():
        if not (run := line.finished):
            continue
        first, folder = run.evaluations[0], run.folders[0] / "gallery"
        if numbers := _numbers_of(folder, "proposals"):
            sheets.append(Sheet(line.label, [folder / f"{number}-proposals.png" for number in numbers]))
            rows += [
                [first.protocol.dataset, first.ids[number], line.label, _status(run)] for number in numbers
            ]
    files = tuple(picture for sheet in sheets for picture in sheet.pictures)
    return _Plotted(sheets, Table(["dataset", "image", "row", "status"], rows).csv(), files)


def _numbers_of(folder: Path, kind: str) -> list[int]:
    return sorted(int(path.name.partition("-")[0]) for path in folder.glob(f"[0-9]*-{kind}.png"))


def _with_pictures(block: Block) -> list[tuple[Line, RunResult]]:
    """The rows that kept pictures of the same images as the first such row."""
    kept = [
        (line, run)
        for line in block.lines
        if (run := line.finished) and (run.folders[0] / "gallery").is_dir()
    ]
    return [
        (line, run)
        for line, run in kept
        if run.evaluations[0].protocol.comparable(kept[0][1].evaluations[0].protocol)
    ]


def _number(value: float | np.ndarray) -> str:
    return f"{float(value):.6g}" if np.isfinite(value) else ""
