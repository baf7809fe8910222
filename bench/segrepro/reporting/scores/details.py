"""Where an evaluation's errors are: by class, by pair of classes and by image."""

import json
from pathlib import Path

import numpy as np

from segrepro.files import write_text
from segrepro.formatting import nan_to_none, percent, span
from segrepro.markup import escape_markdown
from segrepro.metrics.scores import CORRECT, TRUE, measure
from segrepro.scoring.result import Result, conditions, overall_table, result, scored_counts, summary
from segrepro.store.results import Evaluation
from segrepro.table import Table

LISTED = 10

_CLASS_COLUMNS = ("index", "name", "iou", "low", "high", "accuracy", "true_pixels", "predicted_pixels")


def write_details(evaluation: Evaluation, out: Path) -> None:
    """Write summary.json and, for a labelled split, details.md, classes.csv, images.csv and confusion.png."""
    facts = summary(evaluation)
    write_text(out / "summary.json", json.dumps(facts, indent=2, allow_nan=False) + "\n")
    if not facts["per_class"]:
        return
    classes = ([row[column] for column in _CLASS_COLUMNS] for row in facts["per_class"])
    write_text(out / "classes.csv", Table(_CLASS_COLUMNS, classes).csv())
    images = _worst_first(evaluation)
    write_text(out / "images.csv", Table(("id", "miou", "pacc", "wrong_pixels"), images).csv())

    scores = result(evaluation)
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
        *_confusions(scores, out),
        "## Worst images",
        "By the mean IoU of the classes in each image's truth or prediction. `images.csv` lists them all.",
        Table(("Image", "mIU", "pAcc", "Wrong pixels"), image_rows).markdown(),
    ]
    write_text(out / "details.md", "\n\n".join(sections) + "\n")


def _worst_first(evaluation: Evaluation) -> list[tuple[str, float | None, float | None, int]]:
    counts = scored_counts(evaluation)
    miou, pacc = measure(counts, "miou", "union"), measure(counts, "pacc", "union")
    wrong = (counts[:, TRUE] - counts[:, CORRECT]).sum(axis=1)
    order = np.argsort(miou, kind="stable")
    return [(evaluation.ids[i], nan_to_none(miou[i]), nan_to_none(pacc[i]), int(wrong[i])) for i in order]


def _confusions(scores: Result, out: Path) -> list[str]:
    confusion = scores.evaluation.arrays.get("confusion")
    if confusion is None:
        return []
    from segrepro.reporting.scores.confusion import draw_confusion

    names, true = scores.evaluation.classes, np.array([row.true_pixels for row in scores.per_class])
    draw_confusion(confusion, true, names, out / "confusion.png")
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
    return ["## Confusions", "![The confusion matrix](confusion.png)", *table]
