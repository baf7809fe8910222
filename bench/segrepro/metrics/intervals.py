"""95% intervals, by resampling images and summing their counts again.

Counts are (images, 3, C), or (seeds, images, 3, C) for the mean over seeds. The resamples depend only on
the number of images, so two evaluations of one split are paired, and an interval is the same on every run.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from segrepro.errors import NotComparableError
from segrepro.metrics.counts import Counts, SparseCounts
from segrepro.metrics.scores import CLASS_SCORES, METRICS, by_seed, class_iou, measure
from segrepro.protocols import MeanRule

RESAMPLES = 1000

Metric = str | int
"""A key of METRICS, or a class index for that class's IoU."""

_SEED = 0
_BLOCK_VALUES = 2**22


def interval(counts: Counts, metric: Metric, average: MeanRule) -> tuple[float, float]:
    _, low, high = _bounds(_one_metric(counts, metric, average))[0].tolist()
    return low, high


def paired_difference(
    counts_a: Counts, counts_b: Counts, metric: Metric, average: MeanRule
) -> tuple[float, float, float]:
    """a − b, and its interval."""
    _check_paired(counts_a, counts_b)
    differences = _one_metric(counts_a, metric, average) - _one_metric(counts_b, metric, average)
    difference, low, high = _bounds(differences)[0].tolist()
    return difference, low, high


def all_intervals(
    counts: Counts, average: MeanRule, metrics: Iterable[str] = METRICS, by_class: str = "iou"
) -> np.ndarray:
    """(metrics + C, 3): the value, low and high of each of `metrics`, then of each class's score."""
    return _bounds(_every_metric(counts, average, metrics, by_class))


def all_differences(
    counts_a: Counts, counts_b: Counts, average: MeanRule, ratio: float = 1, metrics: Iterable[str] = METRICS
) -> np.ndarray:
    """`all_intervals` of a − ratio × b."""
    _check_paired(counts_a, counts_b)
    return _bounds(
        _every_metric(counts_a, average, metrics) - ratio * _every_metric(counts_b, average, metrics)
    )


def share_interval(parts: np.ndarray, wholes: np.ndarray) -> tuple[float, float]:
    """Of the percentage Σ parts / Σ wholes, from (seeds, images) values, as the mean over seeds."""
    weights = _weights(parts.shape[1]).astype(np.float64)
    with np.errstate(invalid="ignore"):
        shares = 100 * (weights @ parts.T) / (weights @ wholes.T)
    _, low, high = _bounds(shares.mean(axis=1, keepdims=True))[0].tolist()
    return low, high


def _check_paired(counts_a: Counts, counts_b: Counts) -> None:
    if counts_a.shape[-3:] != counts_b.shape[-3:]:
        raise NotComparableError(
            f"Cannot pair {counts_a.shape[-3]} images of {counts_a.shape[-1]} classes "
            f"with {counts_b.shape[-3]} images of {counts_b.shape[-1]}."
        )


def _one_metric(counts: Counts, metric: Metric, average: MeanRule) -> np.ndarray:
    if not isinstance(metric, str):
        alone = average[0] if isinstance(average, tuple) else average
        return _replicates(counts[..., [metric]], lambda totals: class_iou(totals, alone))
    if metric == "pacc":
        counts = counts.sum(axis=-1, keepdims=True)
    return _replicates(counts, lambda totals: measure(totals, metric, average)[:, None])


def _every_metric(
    counts: Counts, average: MeanRule, metrics: Iterable[str], by_class: str = "iou"
) -> np.ndarray:
    def columns(totals: np.ndarray) -> np.ndarray:
        overall = [measure(totals, metric, average) for metric in metrics]
        return np.column_stack([*overall, CLASS_SCORES[by_class](totals, average)])

    return _replicates(counts, columns)


def _replicates(counts: Counts, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """(1 + RESAMPLES, columns): the statistic of the images themselves, then of each resample."""
    images, _, classes = counts.shape[-3:]
    seeds, weights = [counts] if counts.ndim == 3 else by_seed(np.asarray(counts)), _weights(images)
    step = max(1, _BLOCK_VALUES // max(images, 3 * classes))
    flats = [_flat(seed) for seed in seeds]
    blocks = (weights[start : start + step].astype(np.float64) for start in range(0, len(weights), step))
    return np.concatenate(
        [
            np.mean([statistic((block @ flat).reshape(-1, 3, classes)) for flat in flats], axis=0)
            for block in blocks
        ]
    )


def _flat(counts: Counts) -> Any:
    """(images, 3 × C). Sums of whole numbers are exact in float64, so any machine gives one product."""
    images, _, classes = counts.shape
    if not isinstance(counts, SparseCounts):
        return counts.reshape(images, 3 * classes).astype(np.float64)
    from scipy.sparse import csr_array

    places = counts.entries[:, 0].repeat(3), (counts.entries[:, [1]] + classes * np.arange(3)).ravel()
    return csr_array((counts.entries[:, 2:].ravel(), places), (images, 3 * classes), np.float64)


@lru_cache(maxsize=8)
def _weights(images: int) -> np.ndarray:
    """How often each image is drawn in each resample, below a first row of ones."""
    generator = np.random.default_rng(_SEED)
    weights = np.ones((1 + RESAMPLES, images), np.uint8)
    for row in weights[1:]:
        row[:] = np.bincount(generator.integers(images, size=images), minlength=images)
    return weights


def _bounds(replicates: np.ndarray) -> np.ndarray:
    """(columns, 3): value, low and high, over the resamples in which the statistic exists."""
    value, ordered = replicates[0], np.sort(replicates[1:], axis=0)
    defined = np.isfinite(ordered).sum(axis=0)
    tail, columns = defined // 40, np.arange(len(value))
    # Rare classes drop out of resamples, which can push every one of them to one side of the value.
    low = np.minimum(ordered[tail, columns], value)
    high = np.maximum(ordered[defined - 1 - tail, columns], value)
    return np.column_stack([value, low, high])
