"""Where an evaluation's errors are: by class, by pair of classes and by image."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from segrepro.errors import InputError
from segrepro.formatting import percent, span
from segrepro.markup import escape_markdown
from segrepro.outputs import Outputs, read_ledger
from segrepro.reporting.scores.errors import error_sheet
from segrepro.scoring.result import Result, conditions, result
from segrepro.scoring.thumbnails import THUMBNAILS
from segrepro.store.results import Evaluation
from segrepro.store.run_result import RunResult
from segrepro.table import Table

if TYPE_CHECKING:
    from segrepro.readers.source import Source

LISTED = 10

_SEEDS = "other-seeds/"
_DETAILS = ("details.md", "classes.csv", "images.csv", "confusion.png", "worst.png")
_NAMES = ("summary.json", "evaluation.json", "evaluation.npz", THUMBNAILS, *_DETAILS)


def guard_details(
    out: str | PathLike[str] | None,
    inputs: Iterable[Path | None] = (),
    dataset: Source | None = None,
) -> None:
    """Refuse, before any work, a folder that `write_details` must not write in."""
    if not out:
        return
    if _is_a_job(folder := Path(out)):
        raise InputError(
            f"{out} is a job's folder in a store, whose result this would replace. Choose another --out."
        )
    if dataset and not dataset.reader.generated and folder.resolve() == dataset.reader.root.resolve():
        raise InputError(
            f"{out} is the dataset's folder, where classes.csv is a class list. Choose another --out."
        )
    listed = dataset and dataset.definition.options.get("class_list")
    Outputs(folder, _NAMES, [*inputs, dataset.reader.root / listed if dataset and listed else None])


def write_details(scores: Result, out: Path) -> None:
    """Write the evaluation, summary.json and, for a labelled split, the tables and pictures of its errors.

    Scores are means over the seeds. The confusions and the pictures are the first seed's.
    """
    files = dict.fromkeys([*_DETAILS, *(name for name in read_ledger(out) if name.startswith(_SEEDS))])
    files |= _details(scores) if scores.per_class else {}
    origin = scores.run.origin() if scores.run else {}
    facts = {name: value for name, value in scores.as_json().items() if name not in origin}
    files["summary.json"] = json.dumps(facts, indent=2, allow_nan=False) + "\n"
    for number, seed in enumerate(scores.evaluations[1:], 1):
        files |= {f"{_SEEDS}{number}/{name}": content for name, content in seed.files().items()}
    if not _is_a_job(out):
        files |= {THUMBNAILS: None} | scores.evaluation.files()
    Outputs(out).write(files)


def read_details(folder: Path) -> list[Evaluation]:
    """Each seed's evaluation, from a folder that `write_details` wrote."""
    others = sorted(folder.glob(f"{_SEEDS}*/evaluation.json"), key=lambda path: (len(str(path)), path))
    try:
        return [
            with_thumbnails(Evaluation.load(folder), folder),
            *(Evaluation.load(path.parent) for path in others),
        ]
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"The evaluation in {folder} is damaged. Score or evaluate it again.") from error


def stored_scores(run: RunResult) -> Result:
    """With the first seed's thumbnails."""
    first, *others = run.evaluations
    return replace(result(with_thumbnails(first, run.folders[0]), *others), run=run)


def with_thumbnails(evaluation: Evaluation, folder: Path) -> Evaluation:
    path = folder / THUMBNAILS
    return replace(evaluation, attachments={THUMBNAILS: path.read_bytes()}) if path.is_file() else evaluation


def _is_a_job(folder: Path) -> bool:
    return folder.resolve().parent.name == "jobs" and (folder / "done.json").exists()


def _details(scores: Result) -> dict[str, str | bytes | None]:
    images, (picture, confusions) = _worst_first(scores), _confusions(scores.seeds[0])
    classes = scores.class_table()
    classes.header += ["95% interval of IoU", "True pixels"]
    for row, record in zip(classes.rows, scores.class_records, strict=True):
        row += [span(record["low"], record["high"]), record["true_pixels"]]
    first_seed = _worst_first(scores.seeds[0])
    captions = {n: f"mIU {row['miou']:.1f}" for n, row in first_seed.items() if row["wrong_pixels"]}
    sheet = error_sheet("The images with the lowest mIU", {"Prediction": scores.evaluation}, captions)
    worst = [
        (row["id"], percent(row["miou"]), percent(row["pacc"]), row["wrong_pixels"])
        for row in islice(images.values(), LISTED)
    ]
    sections = [
        "# Evaluation",
        escape_markdown(conditions(scores)),
        scores.overall_table().markdown(),
        *(escape_markdown(f"Hint: {hint}") for hint in scores.hints),
        "## Classes",
        classes.markdown(),
        *confusions,
        "## Worst images",
        "By the mean IoU of the classes in each image's truth or prediction. `images.csv` lists them all.",
        *(["![The worst images, with their errors](worst.png)"] if sheet else []),
        Table(("Image", "mIU", "pAcc", "Wrong pixels"), worst).markdown(),
    ]
    return {
        "details.md": "\n\n".join(sections) + "\n",
        "classes.csv": _csv(scores.class_records),
        "images.csv": _csv(list(images.values())),
        "confusion.png": picture,
        "worst.png": sheet,
    }


def _csv(records: list[dict[str, Any]]) -> str:
    return Table(records[0], (record.values() for record in records)).csv()


def _worst_first(scores: Result) -> dict[int, dict[str, Any]]:
    """Each image's scores, by its position. One with no labelled pixel comes last."""
    return dict(
        sorted(enumerate(scores.per_image), key=lambda each: (each[1]["miou"] is None, each[1]["miou"]))
    )


def _confusions(scores: Result) -> tuple[bytes | None, list[str]]:
    confusion = scores.evaluation.arrays.get("confusion")
    if confusion is None:
        return None, []
    from segrepro.reporting.scores.confusion import draw_confusion

    names, true = scores.evaluation.classes, np.array([row.true_pixels for row in scores.per_class])
    rows, columns = confusion.nonzero()
    rows, columns = rows[rows != columns], columns[rows != columns]
    largest = np.argsort(-confusion[rows, columns], kind="stable")[:LISTED]
    mistakes = [
        (names[row], names[column], confusion[row, column], percent(100 * confusion[row, column] / true[row]))
        for row, column in zip(rows[largest], columns[largest], strict=True)
    ]
    table = (
        [Table(("Truth", "Predicted as", "Pixels", "% of the truth"), mistakes).markdown()]
        if mistakes
        else []
    )
    return draw_confusion(confusion, true, names), [
        "## Confusions",
        "![The confusion matrix](confusion.png)",
        *table,
    ]
