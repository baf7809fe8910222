"""An evaluation's scores: as an object for Python, as JSON, and as text."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from segrepro.formatting import nan_to_none, percent, span
from segrepro.metrics.counts import Counts, entries_of, from_entries
from segrepro.metrics.intervals import all_intervals
from segrepro.metrics.scores import METRICS, PREDICTED, TRUE, summarise
from segrepro.scoring.diagnostics import VOID_CLASS, hints
from segrepro.store.results import Evaluation, Protocol
from segrepro.table import Table

MOST_PRINTED_CLASSES = 200


@dataclass(frozen=True)
class ClassScore:
    """In percent. None where the class is left out of the mean."""

    index: int
    name: str
    iou: float | None
    accuracy: float | None
    true_pixels: int
    predicted_pixels: int


@dataclass(frozen=True, repr=False)
class Result:
    """Scores in percent, unrounded. They are NaN for a split without labels."""

    pacc: float
    macc: float
    miou: float
    fwiou: float
    boundary_iou: float | None
    images: int
    classes_averaged: int
    per_class: tuple[ClassScore, ...]
    protocol: Protocol
    hints: tuple[str, ...]
    evaluation: Evaluation
    """The counts behind the scores."""

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of pacc, macc, miou and fwiou, and of boundary_iou if it was measured."""
        found = {
            metric: (low, high)
            for metric, (_, low, high) in zip(METRICS, self._bounds.tolist(), strict=False)
        }
        if self.boundary_iou is not None:
            bounds = all_intervals(scored_counts(self.evaluation, "boundary"), self.protocol.average)
            _, low, high = bounds[list(METRICS).index("miou")].tolist()
            found["boundary_iou"] = low, high
        return found

    @cached_property
    def class_intervals(self) -> np.ndarray:
        """(C, 2): the 95% interval of each class's IoU."""
        return by_class(self.evaluation, self._bounds[len(METRICS) :, 1:])

    @cached_property
    def _bounds(self) -> np.ndarray:
        return all_intervals(scored_counts(self.evaluation), self.protocol.average)

    def __repr__(self) -> str:
        scores = ", ".join(f"{metric}={getattr(self, metric):.2f}" for metric in METRICS)
        return f"Result({scores}; {self.protocol})"


def result(evaluation: Evaluation) -> Result:
    average, counts = evaluation.protocol.average, scored_counts(evaluation).sum(axis=0)
    scores = summarise(counts, average)
    iou, accuracy = (by_class(evaluation, values).tolist() for values in (scores.iou, scores.accuracy))
    totals = by_class(evaluation, counts.T, fill=0).tolist()
    labelled, bounded = "plain" in evaluation.counts, "boundary" in evaluation.counts
    return Result(
        **{metric: getattr(scores, metric) if labelled else math.nan for metric in METRICS},
        boundary_iou=summarise(scored_counts(evaluation, "boundary").sum(axis=0), average).miou
        if bounded
        else None,
        images=len(evaluation.ids),
        classes_averaged=scores.classes_averaged if labelled else 0,
        per_class=tuple(
            ClassScore(
                index,
                name,
                nan_to_none(iou[index]),
                nan_to_none(accuracy[index]),
                totals[index][TRUE],
                totals[index][PREDICTED],
            )
            for index, name in enumerate(evaluation.classes if labelled else ())
        ),
        protocol=evaluation.protocol,
        hints=tuple(hints(evaluation)),
        evaluation=evaluation,
    )


def summary(evaluation: Evaluation) -> dict[str, Any]:
    """What `--json` prints. A score that does not exist is null."""
    scores = result(evaluation)
    intervals = scores.intervals if scores.per_class else {}
    return {
        **{metric: nan_to_none(getattr(scores, metric)) for metric in METRICS | intervals},
        "intervals": {metric: [*map(nan_to_none, bounds)] for metric, bounds in intervals.items()},
        "images": scores.images,
        "classes_averaged": scores.classes_averaged,
        "per_class": [
            vars(row)
            | dict(zip(("low", "high"), map(nan_to_none, scores.class_intervals[row.index]), strict=True))
            for row in scores.per_class
        ],
        "protocol": scores.protocol.model_dump(mode="json"),
        "hints": list(scores.hints),
    }


def describe(evaluation: Evaluation) -> str:
    """For a terminal: the classes first, so that the scores are still on the screen at the end."""
    scores = result(evaluation)
    if not scores.per_class:
        return f"{scores.protocol}\nThis split has no labels, so only its evaluation server can score it."
    shown = scores.per_class
    classes = f"--json and --out give the scores of all {len(shown):,} classes."
    if len(shown) <= MOST_PRINTED_CLASSES:
        rows = [(row.name, percent(row.iou), percent(row.accuracy)) for row in shown]
        classes = Table(("Class", "IoU", "Accuracy"), rows).text()
    return "\n\n".join(
        [classes, overall_table(scores), conditions(scores), *(f"Hint: {hint}" for hint in scores.hints)]
    )


def overall_table(scores: Result) -> str:
    names = METRICS | {"boundary_iou": "Boundary IoU"}
    rows = [
        (names[metric], percent(getattr(scores, metric)), span(*bounds))
        for metric, bounds in scores.intervals.items()
    ]
    return Table(("Metric", "Score", "95% interval"), rows).markdown()


def conditions(scores: Result) -> str:
    return f"Protocol: {scores.protocol}. mIU averages {scores.classes_averaged} classes."


def scored_counts(evaluation: Evaluation, scorer: str = "plain") -> Counts:
    """(images, 3, classes scored): without the class whose id is void, if there is one."""
    counts = evaluation.counts.get(scorer, np.zeros((1, 3, len(evaluation.classes)), np.int64))
    if VOID_CLASS not in evaluation.arrays:
        return counts
    entries = entries_of(counts).copy()
    entries[:, 1] -= entries[:, 1] > evaluation.arrays[VOID_CLASS]
    return from_entries(entries, counts.shape[0], counts.shape[2] - 1)


def by_class(evaluation: Evaluation, rows: np.ndarray, fill: float = math.nan) -> np.ndarray:
    """Rows for the classes scored, as rows for every class."""
    return np.insert(rows, evaluation.arrays.get(VOID_CLASS, np.zeros(0, int)), fill, axis=0)
