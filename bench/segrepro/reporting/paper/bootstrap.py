"""Intervals for runs, remembered between reports: resampling is the slow part of writing one."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segrepro.files import digest, file_digest
from segrepro.metrics import intervals, scores
from segrepro.protocols import MeanRule
from segrepro.reporting.render.folder import ReportFolder
from segrepro.store.run_result import RunResult

Estimate = tuple[float, float, float]
"""Value, low, high."""


class Counted(NamedTuple):
    """One of a run's counts, by name, and the classes to keep of it."""

    run: RunResult
    name: str
    classes: tuple[int, ...] | None = None

    @property
    def columns(self) -> list[int] | slice:
        return slice(None) if self.classes is None else list(self.classes)

    def stacked(self) -> np.ndarray:
        """(seeds, images, 3, C)."""
        return np.stack(
            [np.asarray(seed.counts[self.name])[..., self.columns] for seed in self.run.evaluations]
        )


class Bootstrap:
    def __init__(self, folder: ReportFolder) -> None:
        self._folder = folder
        self._file_digest = cache(file_digest)

    def estimates(self, counted: Counted, average: MeanRule, by_class: str = "iou") -> list[Estimate]:
        """A run's value and interval for each of METRICS, then for each class's IoU."""
        return self._folder.memoised(
            f"{self._key(average, counted)}/{by_class}",
            lambda: intervals.all_intervals(counted.stacked(), average, scores.WITH_DICE, by_class).tolist(),
        )

    def differences(self, first: Counted, second: Counted, average: MeanRule, ratio: float) -> list[Estimate]:
        """first − ratio × second in each of WITH_DICE, paired by image."""

        def compute() -> list[Estimate]:
            found = intervals.all_differences(
                first.stacked(), second.stacked(), average, ratio, scores.WITH_DICE
            )
            return found[: len(scores.WITH_DICE)].tolist()

        return self._folder.memoised(f"{self._key(average, first, second)}/{ratio}", compute)

    def _key(self, average: MeanRule, *sides: Counted) -> str:
        code = [self._file_digest(Path(str(module.__file__))) for module in (intervals, scores)]
        inputs = [
            [name, classes, *(self._file_digest(folder / "evaluation.npz") for folder in outcome.folders)]
            for outcome, name, classes in sides
        ]
        return digest([code, average, inputs])
