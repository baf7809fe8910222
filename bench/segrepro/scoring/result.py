"""An evaluation's scores: as an object for Python, as JSON, and as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from segrepro.display import as_html, as_text, data_frame
from segrepro.errors import unknown_name
from segrepro.formatting import nan_to_none, percent, span
from segrepro.metrics.counts import HD95, Counts, entries_of, from_entries
from segrepro.metrics.intervals import all_intervals, interval
from segrepro.metrics.scores import (
    CLASS_SCORES,
    METRICS,
    PREDICTED,
    TRUE,
    WITH_DICE,
    by_image,
    class_iou,
    mean_distances,
    mean_of_known,
    measure,
)
from segrepro.scoring.diagnostics import VOID_CLASS, hints
from segrepro.store.results import Evaluation, Protocol
from segrepro.store.run_result import RunResult
from segrepro.table import Table

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_PRINTED_CLASSES = 200


_OVERALL = METRICS | {"mdice": "mDice", "boundary_iou": "Boundary IoU", HD95: "HD95, pixels"}
_BY_CLASS = {"iou": "IoU", "accuracy": "Accuracy", "dice": "Dice", "precision": "Precision"}
_ON_REQUEST = ("boundary_iou", HD95)


@dataclass(frozen=True)
class ClassScore:
    """In percent, but for `hd95`. None where the score does not exist, or was not asked for."""

    index: int
    name: str
    iou: float | None
    accuracy: float | None
    true_pixels: int
    predicted_pixels: int
    dice: float | None
    precision: float | None
    boundary_iou: float | None = None
    hd95: float | None = None


@dataclass(frozen=True, repr=False)
class Result:
    """Scores in percent, unrounded, as means over the seeds. They are NaN for a split without labels."""

    pacc: float
    macc: float
    miou: float
    fwiou: float
    mdice: float
    boundary_iou: float | None
    hd95: float | None
    """In pixels."""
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
        return tuple(map(result, self.evaluations)) if len(self.evaluations) > 1 else (self,)

    @property
    def reused(self) -> bool:
        return bool(self.run and self.run.reused)

    @cached_property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each score in percent that was measured."""
        found = {
            metric: (low, high)
            for metric, (_, low, high) in zip(WITH_DICE, self._bounds.tolist(), strict=False)
        }
        if self.boundary_iou is not None:
            found["boundary_iou"] = interval(
                seed_counts(self.evaluations, "boundary"), "miou", self.protocol.rule
            )
        return found

    @cached_property
    def class_intervals(self) -> np.ndarray:
        """(C, 2): the 95% interval of each class's IoU."""
        return by_class(self.evaluation, self._bounds[len(WITH_DICE) :, 1:])

    @cached_property
    def _bounds(self) -> np.ndarray:
        return all_intervals(seed_counts(self.evaluations), self.protocol.rule, WITH_DICE)

    @cached_property
    def per_image(self) -> list[dict[str, Any]]:
        """Each image's id, miou, pacc, wrong_pixels and mdice, and its hd95 if that was measured."""
        if not self.per_class:
            return []
        seeds = [by_image(each.counts["plain"]) for each in self.evaluations]
        for scores, each in zip(seeds, self.evaluations, strict=True):
            scores |= {HD95: mean_distances(each.arrays[HD95], 0, self.images)} if HD95 in each.arrays else {}
        means = {name: mean_of_known(np.array([seed[name] for seed in seeds])).tolist() for name in seeds[0]}
        return [
            {"id": image_id}
            | {name: nan_to_none(values[n]) for name, values in means.items()}
            | {"wrong_pixels": round(means["wrong_pixels"][n])}
            for n, image_id in enumerate(self.evaluation.ids)
        ]

    @cached_property
    def class_records(self) -> list[dict[str, Any]]:
        """`per_class`, with the interval of each IoU and without the scores that were not asked for."""
        records = []
        for row in self.per_class:
            low, high = map(nan_to_none, self.class_intervals[row.index])
            record = {"index": row.index, "name": row.name, "iou": row.iou, "low": low, "high": high} | vars(
                row
            )
            records.append({name: value for name, value in record.items() if name not in self._unmeasured})
        return records

    @cached_property
    def _unmeasured(self) -> list[str]:
        return [name for name in _ON_REQUEST if getattr(self, name) is None]

    def to_frame(self, by: Literal["class", "image"] = "class") -> "DataFrame":
        """A row for each class, or for each image."""
        if by not in ("class", "image"):
            raise unknown_name("kind of row", by, ["class", "image"], "to_frame")
        return data_frame(self.class_records if by == "class" else self.per_image)

    def overall_table(self) -> Table:
        rows = [
            (title, percent(getattr(self, name)), span(*self.intervals.get(name, (None, None))))
            for name, title in _OVERALL.items()
            if name not in self._unmeasured
        ]
        return Table(("Metric", "Score", "95% interval"), rows)

    def class_table(self) -> Table:
        titles = _BY_CLASS | {name: _OVERALL[name] for name in _ON_REQUEST if name not in self._unmeasured}
        rows = ([row.name, *(percent(getattr(row, name)) for name in titles)] for row in self.per_class)
        return Table(("Class", *titles.values()), rows, labels=1)

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints. A score that does not exist is null."""
        intervals = self.intervals if self.per_class else {}
        return {
            **{name: nan_to_none(getattr(self, name)) for name in _OVERALL if name not in self._unmeasured},
            "intervals": {metric: [*map(nan_to_none, bounds)] for metric, bounds in intervals.items()},
            "images": self.images,
            "classes_averaged": self.classes_averaged,
            "per_class": self.class_records,
            "protocol": self.protocol.model_dump(mode="json"),
            "hints": list(self.hints),
            "seeds": [
                {metric: nan_to_none(getattr(seed, metric)) for metric in METRICS} for seed in self.seeds
            ],
            **(self.run.origin() if self.run else {}),
        }

    def describe(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())

    def _parts(self) -> list[Table | str]:
        """The classes come first, so that the scores are still on the screen at the end."""
        if not self.per_class:
            return [f"{self.protocol}\nThis split has no labels, so only its evaluation server can score it."]
        too_many = f"--json and --out give the scores of all {len(self.per_class):,} classes."
        classes = self.class_table() if len(self.per_class) <= MOST_PRINTED_CLASSES else too_many
        return [classes, self.overall_table(), conditions(self), *(f"Hint: {hint}" for hint in self.hints)]

    def __repr__(self) -> str:
        scores = ", ".join(f"{metric}={getattr(self, metric):.2f}" for metric in METRICS)
        return f"Result({scores}; {self.protocol})"


def result(*evaluations: Evaluation) -> Result:
    """The scores of one evaluation, or their means over one for each seed."""
    evaluation, average = evaluations[0], evaluations[0].protocol.rule

    def totals(scorer: str) -> np.ndarray:
        """(seeds, 3, classes scored)."""
        return np.stack([scored_counts(each, scorer).sum(axis=0) for each in evaluations])

    def of_classes(scores: np.ndarray) -> np.ndarray:
        return by_class(evaluation, mean_of_known(scores))

    counts, labelled = totals("plain"), "plain" in evaluation.counts
    overall: dict[str, Any] = dict.fromkeys(_ON_REQUEST) | {
        name: float(measure(counts, name, average).mean()) if labelled else math.nan for name in WITH_DICE
    }
    columns = {name: of_classes(score(counts, average)) for name, score in CLASS_SCORES.items()}
    if "boundary" in evaluation.counts:
        columns["boundary_iou"] = of_classes(class_iou(totals("boundary"), average))
        overall["boundary_iou"] = float(measure(totals("boundary"), "miou", average).mean())
    if HD95 in evaluation.arrays:
        distances = np.array([class_distances(each) for each in evaluations])
        columns[HD95], overall[HD95] = mean_of_known(distances), float(mean_of_known(distances, 1).mean())
    pixels = by_class(evaluation, counts.sum(axis=0).T // len(evaluations), fill=0).tolist()
    return Result(
        **overall,
        images=len(evaluation.ids),
        classes_averaged=int(np.isfinite(columns["iou"]).sum()) if labelled else 0,
        per_class=tuple(
            ClassScore(
                index,
                name,
                true_pixels=pixels[index][TRUE],
                predicted_pixels=pixels[index][PREDICTED],
                **{score: nan_to_none(values[index]) for score, values in columns.items()},
            )
            for index, name in enumerate(evaluation.classes if labelled else ())
        ),
        protocol=evaluation.protocol,
        hints=tuple(hints(evaluation)),
        evaluations=evaluations,
        run=None,
    )


def class_distances(evaluation: Evaluation) -> np.ndarray:
    """(C,): each class's HD95, as a mean over the images that hold it. NaN for one that mIU leaves out."""
    iou = class_iou(evaluation.counts["plain"].sum(axis=0), evaluation.protocol.rule)
    return np.where(np.isnan(iou), np.nan, mean_distances(evaluation.arrays[HD95], 1, len(iou)))


def conditions(scores: Result) -> str:
    each = [percent(seed.miou) for seed in scores.seeds] if len(scores.evaluations) > 1 else []
    seeds = f" Scores are means over {len(each)} seeds, whose mIUs are {', '.join(each)}." if each else ""
    count = scores.protocol.duplicates
    repeated = f" The benchmark's own training split also holds {count:,} of the photos." if count else ""
    return f"Protocol: {scores.protocol}. mIU averages {scores.classes_averaged} classes.{seeds}{repeated}"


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
