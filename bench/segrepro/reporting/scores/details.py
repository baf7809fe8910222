"""Where an evaluation's errors are: by class, by pair of classes and by image."""

import json
from pathlib import Path

import numpy as np

from segrepro.files import write_text
from segrepro.markup import csv_text, escape_markdown, markdown_table
from segrepro.metrics.scores import CORRECT, TRUE, measure
from segrepro.scoring.result import (
    Result,
    conditions,
    known,
    overall_table,
    percent,
    result,
    scored_counts,
    span,
    summary,
)
from segrepro.store.results import Evaluation

LISTED = 10

_CLASS_COLUMNS = ("index", "name", "iou", "low", "high", "accuracy", "true_pixels", "predicted_pixels")


def write_details(evaluation: Evaluation, out: Path) -> None:
    """Write summary.json and, for a labelled split, details.md, classes.csv, images.csv and confusion.png."""
    facts = summary(evaluation)
    write_text(out / "summary.json", json.dumps(facts, indent=2, allow_nan=False) + "\n")
    if not facts["per_class"]:
        return
    classes = ([row[column] for column in _CLASS_COLUMNS] for row in facts["per_class"])
    write_text(out / "classes.csv", csv_text(_CLASS_COLUMNS, classes))
    images = _worst_first(evaluation)
    write_text(out / "images.csv", csv_text(("id", "miou", "pacc", "wrong_pixels"), images))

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
        markdown_table(("Class", "IoU", "95% interval", "Accuracy", "True pixels"), class_rows),
        *_confusions(scores, out),
        "## Worst images",
        "By the mean IoU of the classes in each image's truth or prediction. `images.csv` lists them all.",
        markdown_table(("Image", "mIU", "pAcc", "Wrong pixels"), image_rows),
    ]
    write_text(out / "details.md", "\n\n".join(sections) + "\n")


def _worst_first(evaluation: Evaluation) -> list[tuple[str, float | None, float | None, int]]:
    counts = scored_counts(evaluation)
    miou, pacc = measure(counts, "miou", "union"), measure(counts, "pacc", "union")
    wrong = (counts[:, TRUE] - counts[:, CORRECT]).sum(axis=1)
    order = np.argsort(miou, kind="stable")
    return [(evaluation.ids[i], known(miou[i]), known(pacc[i]), int(wrong[i])) for i in order]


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
        [markdown_table(("Truth", "Predicted as", "Pixels", "% of the truth"), mistakes)] if mistakes else []
    )
    return ["## Confusions", "![The confusion matrix](confusion.png)", *table]
