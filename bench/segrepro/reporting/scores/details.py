"""Where an evaluation's errors are: by class, by pair of classes and by image."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np

from segrepro.errors import InputError
from segrepro.formatting import nan_to_none, percent, span
from segrepro.markup import escape_markdown
from segrepro.metrics.scores import by_image
from segrepro.outputs import Outputs, read_ledger
from segrepro.scoring.result import Result, conditions, overall_table, result
from segrepro.store.results import Evaluation
from segrepro.table import Table

if TYPE_CHECKING:
    from segrepro.readers.source import Source

LISTED = 10

_SEEDS = "other-seeds/"
_DETAILS = ("details.md", "classes.csv", "images.csv", "confusion.png")
_NAMES = ("summary.json", "evaluation.json", "evaluation.npz", *_DETAILS)
_CLASS_COLUMNS = ("index", "name", "iou", "low", "high", "accuracy", "true_pixels", "predicted_pixels")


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
    Outputs(folder, _NAMES, inputs)


def write_details(evaluation: Evaluation, out: Path, other_seeds: Sequence[Evaluation] = ()) -> None:
    """Write the evaluation, summary.json and, for a labelled split, the tables and pictures of its errors.

    Scores are means over the seeds. The confusions and the worst images are the first seed's.
    """
    scores = result(evaluation, *other_seeds)
    facts = scores.as_json()
    files = dict.fromkeys([*_DETAILS, *(name for name in read_ledger(out) if name.startswith(_SEEDS))])
    files |= _details(scores, facts) if facts["per_class"] else {}
    files["summary.json"] = json.dumps(facts, indent=2, allow_nan=False) + "\n"
    for number, seed in enumerate(other_seeds, 1):
        files |= {f"{_SEEDS}{number}/{name}": content for name, content in seed.files().items()}
    Outputs(out).write(files if _is_a_job(out) else files | evaluation.files())


def read_details(folder: Path) -> list[Evaluation]:
    """Each seed's evaluation, from a folder that `write_details` wrote."""
    others = sorted(folder.glob(f"{_SEEDS}*/evaluation.json"), key=lambda path: (len(str(path)), path))
    try:
        return [Evaluation.load(each) for each in (folder, *(path.parent for path in others))]
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"The evaluation in {folder} is damaged. Score or evaluate it again.") from error


def _is_a_job(folder: Path) -> bool:
    return folder.resolve().parent.name == "jobs" and (folder / "done.json").exists()


def _details(scores: Result, facts: dict[str, Any]) -> dict[str, str | bytes | None]:
    classes = ([row[column] for column in _CLASS_COLUMNS] for row in facts["per_class"])
    images, (picture, confusions) = _worst_first(scores.evaluation), _confusions(scores)
    class_rows = (
        (
            row["name"],
            percent(row["iou"]),
            span(row["low"], row["high"]),
            percent(row["accuracy"]),
            row["true_pixels"],
        )
        for row in facts["per_class"]
    )
    image_rows = (
        (image_id, percent(miou), percent(pacc), wrong) for image_id, miou, pacc, wrong in images[:LISTED]
    )
    sections = [
        "# Evaluation",
        escape_markdown(conditions(scores)),
        overall_table(scores),
        *(escape_markdown(f"Hint: {hint}") for hint in scores.hints),
        "## Classes",
        Table(("Class", "IoU", "95% interval", "Accuracy", "True pixels"), class_rows).markdown(),
        *confusions,
        "## Worst images",
        "By the mean IoU of the classes in each image's truth or prediction. `images.csv` lists them all.",
        Table(("Image", "mIU", "pAcc", "Wrong pixels"), image_rows).markdown(),
    ]
    return {
        "details.md": "\n\n".join(sections) + "\n",
        "classes.csv": Table(_CLASS_COLUMNS, classes).csv(),
        "images.csv": Table(("id", "miou", "pacc", "wrong_pixels"), images).csv(),
        "confusion.png": picture,
    }


def _worst_first(evaluation: Evaluation) -> list[tuple[str, float | None, float | None, int]]:
    miou, pacc, wrong = by_image(evaluation.counts["plain"]).values()
    order = np.argsort(miou, kind="stable")
    return [(evaluation.ids[i], nan_to_none(miou[i]), nan_to_none(pacc[i]), int(wrong[i])) for i in order]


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
