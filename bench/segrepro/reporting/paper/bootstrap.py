"""Intervals for runs, remembered between reports: resampling is the slow part of writing one."""

from functools import cache
from pathlib import Path

import numpy as np

from segrepro.files import digest, file_digest
from segrepro.metrics import intervals, scores
from segrepro.protocols import Average
from segrepro.reporting.render.folder import ReportFolder
from segrepro.store.run_result import RunResult

Estimate = tuple[float, float, float]
"""Value, low, high."""

Counted = tuple[RunResult, str]
"""A run, and the name of one of its counts."""


class Bootstrap:
    def __init__(self, folder: ReportFolder) -> None:
        self._folder = folder
        self._file_digest = cache(file_digest)

    def estimates(self, counted: Counted, average: Average) -> list[Estimate]:
        """Of each of METRICS, then of each class's IoU."""
        return self._folder.memoised(
            self._key(average, counted), lambda: intervals.all_intervals(stacked(counted), average).tolist()
        )

    def differences(self, first: Counted, second: Counted, average: Average) -> list[Estimate]:
        """Of each of METRICS, paired by image."""

        def compute() -> list[Estimate]:
            found = intervals.all_differences(stacked(first), stacked(second), average)
            return found[: len(scores.METRICS)].tolist()

        return self._folder.memoised(self._key(average, first, second), compute)

    def _key(self, average: Average, *sides: Counted) -> str:
        code = [self._file_digest(Path(str(module.__file__))) for module in (intervals, scores)]
        inputs = [
            [name, *(self._file_digest(folder / "evaluation.npz") for folder in outcome.folders)]
            for outcome, name in sides
        ]
        return digest([code, average, inputs])


def stacked(counted: Counted) -> np.ndarray:
    """(seeds, images, 3, C)."""
    outcome, name = counted
    return np.stack([evaluation.counts[name] for evaluation in outcome.evaluations])
