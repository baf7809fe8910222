"""Tests of a difference between models, over training seeds and test images together.

The error of a mean difference is the sum of two Student variables: one from the spread of the paired seeds,
and one from resampling the images (the Behrens–Fisher distribution). Unlike Welch's approximation to it,
this keeps its level with as few as three seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

TAIL = 0.025
"""The error rate in each direction, which makes 5% in all."""

_Z = NormalDist().inv_cdf(1 - TAIL)
_MANY = 10_000
_BISECTIONS = 40


@dataclass(frozen=True)
class Effect:
    """A difference, as the mean over paired seeds."""

    value: float
    below: float = 0.0
    above: float = 0.0
    """How far its 95% interval over images alone reaches each way. A count has 0, an open end infinity."""
    seeds: tuple[float, ...] = ()
    """The difference under each seed."""
    images: int = _MANY

    @cached_property
    def interval(self) -> tuple[float, float]:
        """95%, over seeds and images. With one seed, it is the interval over images."""
        return self.value - self._reach(self.below), self.value + self._reach(self.above)

    def p_above(self, level: float = 0.0) -> float:
        """The one-sided p-value for the true effect's being above `level`."""
        return self._tail(self.value - level, self.below)

    def p_below(self, level: float = 0.0) -> float:
        return self._tail(level - self.value, self.above)

    @cached_property
    def _seed_variance(self) -> float:
        return float(np.var(self.seeds, ddof=1)) / len(self.seeds) if len(set(self.seeds)) > 1 else 0.0

    def _tail(self, distance: float, margin: float) -> float:
        """The chance of an error beyond `distance`."""
        if not margin and not self._seed_variance:
            return float(distance <= 0)
        from scipy.special import ndtr

        # The bootstrap's variance divides by n where the unbiased one divides by n − 1.
        image_variance = (margin / _Z) ** 2 * self.images / max(1, self.images - 1)
        seed_scales, seed_weights = _student_mixture(len(self.seeds) - 1)
        image_scales, image_weights = _student_mixture(self.images - 1)
        variances = self._seed_variance * seed_scales[:, None] + image_variance * image_scales
        return float(seed_weights @ ndtr(-distance / np.sqrt(variances)) @ image_weights)

    def _reach(self, margin: float) -> float:
        if not self._seed_variance or math.isinf(margin):
            return margin
        # With one degree of freedom, the widest case, Student's quantile is 12.7.
        near, far = 0.0, 13 * (margin + math.sqrt(self._seed_variance))
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            near, far = (middle, far) if self._tail(middle, margin) > TAIL else (near, middle)
        return far


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values: a threshold on them bounds the chance of even one false rejection."""
    adjusted, worst = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values, kind="stable")):
        worst = max(worst, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, worst)
    return adjusted


@cache
def _student_mixture(freedom: int) -> tuple[np.ndarray, np.ndarray]:
    """Student's distribution as a mixture of normal ones: their variances, n / χ², and their weights."""
    freedom = max(1, freedom)
    # Evenly spaced in log(χ² / n), where the density is smooth enough for a plain sum to integrate it.
    logs = math.sqrt(2 / freedom) * np.arange(-22, 6.25, 0.5)
    weights = np.exp(freedom / 2 * (1 + logs - np.exp(logs)))
    kept = weights > 1e-12
    return np.exp(-logs[kept]), weights[kept] / weights[kept].sum()
