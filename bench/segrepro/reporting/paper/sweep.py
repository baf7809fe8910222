"""The label sweep of the holistic paper's Figure 2, and what is read off it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segrepro.metrics.scores import measure, summarise
from segrepro.store.results import Evaluation


@dataclass(frozen=True)
class Sweep:
    removed: np.ndarray
    """(R,) true classes taken from each image's list, rising from 0."""
    added: np.ndarray
    """(A,) false classes put into it, likewise."""
    precision: np.ndarray
    """(R, A) fractions, NaN where every list is empty."""
    recall: np.ndarray
    miou: np.ndarray
    baseline: float
    """The mIU with no filter."""

    @classmethod
    def of(cls, seeds: Sequence[Evaluation]) -> "Sweep":
        """The mean over seeds."""
        average = seeds[0].protocol.rule

        def stacked(name: str) -> np.ndarray:
            return np.stack([seed.arrays[f"sweep/{name}"] for seed in seeds])

        return cls(
            removed=stacked("removed")[0],
            added=stacked("added")[0],
            precision=stacked("precision").mean(axis=0) / 100,
            recall=stacked("recall").mean(axis=0) / 100,
            miou=measure(stacked("counts"), "miou", average).mean(axis=0),
            baseline=summarise(np.stack([seed.counts["plain"] for seed in seeds]), average).miou,
        )

    def break_even_recall(self) -> float | None:
        """The recall, with no false classes, at which the filter stops helping. None if it never helps."""
        gains, recalls = self.miou[:, 0] - self.baseline, self.recall[:, 0]
        if not gains[0] > 0:
            return None
        crossing = _first_fall_to(0, gains, recalls)
        return float(recalls[-1]) if crossing is None else crossing

    def miou_at_recall(self, recall: float) -> float | None:
        """The mIU at a label recall, with no false classes. None if the sweep stops short of it."""
        return _first_fall_to(recall, self.recall[:, 0], self.miou[:, 0])

    def miou_at_precision(self, precision: float) -> float | None:
        """The mIU at a label precision, with every true class. None if the sweep stops short of it."""
        return _first_fall_to(precision, self.precision[0], self.miou[0])


def _first_fall_to(level: float, falling: np.ndarray, other: np.ndarray) -> float | None:
    """`other`, interpolated to where `falling`, which starts above `level`, first meets it."""
    below = np.flatnonzero(falling <= level)
    if not below.size:
        return None
    ends = [below[0], below[0] - 1]
    return float(np.interp(level, falling[ends], other[ends]))
