"""An evaluation's scores: as an object for Python, as JSON, and as text."""

import math
from collections.abc import Sequence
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
from segrepro.store.run_result import RunResult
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
    """Scores in percent, unrounded, as means over the seeds. They are NaN for a split without labels."""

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
    evaluations: tuple[Evaluation, ...]
    """The counts behind the scores, for each seed."""
    run: RunResult | None = None
    """Where the store keeps them, if it does."""

    @property
    def evaluation(self) -> Evaluation:
        """The first seed's."""
        return self.evaluations[0]

    @cached_property
    def seeds(self) -> tuple["Result", ...]:
        """Each seed's own scores."""
        return tuple(map(result, self.evaluations))

    @property
    def reused(self) -> bool:
        return bool(self.run and self.run.reused)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of pacc, macc, miou and fwiou, and of boundary_iou if it was measured."""
        found = {
            metric: (low, high)
            for metric, (_, low, high) in zip(METRICS, self._bounds.tolist(), strict=False)
        }
        if self.boundary_iou is not None:
            bounds = all_intervals(seed_counts(self.evaluations, "boundary"), self.protocol.average)
            _, low, high = bounds[list(METRICS).index("miou")].tolist()
            found["boundary_iou"] = low, high
        return found

    @cached_property
    def class_intervals(self) -> np.ndarray:
        """(C, 2): the 95% interval of each class's IoU."""
        return by_class(self.evaluation, self._bounds[len(METRICS) :, 1:])

    @cached_property
    def _bounds(self) -> np.ndarray:
        return all_intervals(seed_counts(self.evaluations), self.protocol.average)

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints. A score that does not exist is null."""
        intervals = self.intervals if self.per_class else {}
        return {
            **{metric: nan_to_none(getattr(self, metric)) for metric in METRICS | intervals},
            "intervals": {metric: [*map(nan_to_none, bounds)] for metric, bounds in intervals.items()},
            "images": self.images,
            "classes_averaged": self.classes_averaged,
            "per_class": [
                vars(row)
                | dict(zip(("low", "high"), map(nan_to_none, self.class_intervals[row.index]), strict=True))
                for row in self.per_class
            ],
            "protocol": self.protocol.model_dump(mode="json"),
            "hints": list(self.hints),
            "seeds": [
                {metric: nan_to_none(getattr(seed, metric)) for metric in METRICS} for seed in self.seeds
            ],
            **(self.run.origin() if self.run else {}),
        }

    def describe(self) -> str:
        """For a terminal: the classes first, so that the scores are still on the screen at the end."""
        if not self.per_class:
            return f"{self.protocol}\nThis split has no labels, so only its evaluation server can score it."
        shown = self.per_class
        classes = f"--json and --out give the scores of all {len(shown):,} classes."
        if len(shown) <= MOST_PRINTED_CLASSES:
            rows = [(row.name, percent(row.iou), percent(row.accuracy)) for row in shown]
            classes = Table(("Class", "IoU", "Accuracy"), rows).text()
        return "\n\n".join(
            [classes, overall_table(self), conditions(self), *(f"Hint: {hint}" for hint in self.hints)]
        )

    def __repr__(self) -> str:
        scores = ", ".join(f"{metric}={getattr(self, metric):.2f}" for metric in METRICS)
        return f"Result({scores}; {self.protocol})"


def result(*evaluations: Evaluation) -> Result:
    """Of one evaluation, or of one for each seed."""
    evaluation, average = evaluations[0], evaluations[0].protocol.average

    def by_seed(scorer: str) -> np.ndarray:
        """(seeds, 1 image, 3, classes): the totals."""
        return np.stack([scored_counts(each, scorer).sum(axis=0)[None] for each in evaluations])

    counts = by_seed("plain")
    scores = summarise(counts, average)
    iou, accuracy = (by_class(evaluation, values).tolist() for values in (scores.iou, scores.accuracy))
    totals = by_class(evaluation, counts.sum(axis=(0, 1)).T // len(evaluations), fill=0).tolist()
    labelled, bounded = "plain" in evaluation.counts, "boundary" in evaluation.counts
    return Result(
        **{metric: getattr(scores, metric) if labelled else math.nan for metric in METRICS},
        boundary_iou=summarise(by_seed("boundary"), average).miou if bounded else None,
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
        evaluations=evaluations,
        run=None,
    )


def overall_table(scores: Result) -> str:
    names = METRICS | {"boundary_iou": "Boundary IoU"}
    rows = [
        (names[metric], percent(getattr(scores, metric)), span(*bounds))
        for metric, bounds in scores.intervals.items()
    ]
    return Table(("Metric", "Score", "95% interval"), rows).markdown()


def conditions(scores: Result) -> str:
    each = [percent(seed.miou) for seed in scores.seeds] if len(scores.evaluations) > 1 else []
    seeds = f" Scores are means over {len(each)} seeds, whose mIUs are {', '.join(each)}." if each else ""
    return f"Protocol: {scores.protocol}. mIU averages {scores.classes_averaged} classes.{seeds}"


def scored_counts(evaluation: Evaluation, scorer: str = "plain") -> Counts:
    """(images, 3, classes scored): without the class whose id is void, if there is one."""
    counts = evaluation.counts.get(scorer, np.zeros((1, 3, len(evaluation.classes)), np.int64))
    if VOID_CLASS not in evaluation.arrays:
        return counts
    entries = entries_of(counts).copy()
    entries[:, 1] -= entries[:, 1] > evaluation.arrays[VOID_CLASS]
    return from_entries(entries, counts.shape[0], counts.shape[2] - 1)


def seed_counts(evaluations: Sequence[Evaluation], scorer: str = "plain") -> Counts:
    """`scored_counts` of one evaluation, or (seeds, images, 3, classes scored) of several."""
    counts = [scored_counts(evaluation, scorer) for evaluation in evaluations]
    return counts[0] if len(counts) == 1 else np.stack([np.asarray(each) for each in counts])


def by_class(evaluation: Evaluation, rows: np.ndarray, fill: float = math.nan) -> np.ndarray:
    """Rows for the classes scored, as rows for every class."""
    return np.insert(rows, evaluation.arrays.get(VOID_CLASS, np.zeros(0, int)), fill, axis=0)
