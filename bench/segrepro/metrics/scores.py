"""pAcc, mAcc, mIU, fwIU (Long et al., 2015), Dice and precision, from counts of pixels."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from segrepro.errors import unknown_name
from segrepro.metrics.counts import Counts, SparseCounts, entries_of
from segrepro.protocols import Average, MeanRule

METRICS = {"pacc": "pAcc", "macc": "mAcc", "miou": "mIU", "fwiou": "fwIU"}
"""Each metric's key, and its name in a table."""
WITH_DICE = (*METRICS, "mdice")

CORRECT, PREDICTED, TRUE = range(3)


@dataclass(frozen=True, eq=False)
class Scores:
    """Overall and per-class scores in percent. With no labelled pixel, a score is NaN."""

    pacc: float
    macc: float
    miou: float
    fwiou: float
    classes_averaged: int
    """How many classes mIU averages."""
    iou: np.ndarray
    """(C,), NaN for a class that the mean leaves out."""
    accuracy: np.ndarray
    """(C,), likewise."""


def summarise(counts: Counts, average: MeanRule) -> Scores:
    """Score (3, C) or (images, 3, C) counts, or give the mean over seeds of (seeds, images, 3, C)."""
    totals = by_seed(counts.sum(axis=0) if isinstance(counts, SparseCounts) else counts).sum(
        axis=1, dtype=np.int64
    )
    iou = mean_of_known(class_iou(totals, average), axis=0)
    return Scores(
        **{metric: float(measure(totals, metric, average).mean()) for metric in METRICS},
        classes_averaged=int(np.isfinite(iou).sum()),
        iou=iou,
        accuracy=mean_of_known(class_accuracy(totals, average), axis=0),
    )


def by_image(counts: Counts) -> dict[str, np.ndarray]:
    """Each image's scores. Its miou and mdice are over the classes in its truth or prediction."""
    image, _, correct, predicted, true = entries_of(counts).T

    def total(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(image, values, counts.shape[0])

    return {
        "miou": _ratio(total(100.0 * correct / (predicted + true - correct)), total(None)),
        "pacc": _ratio(100.0 * total(correct), total(true)),
        "wrong_pixels": total(true - correct).astype(np.int64),
        "mdice": _ratio(total(200.0 * correct / (predicted + true)), total(None)),
    }


def by_seed(counts: np.ndarray) -> np.ndarray:
    """The counts as (seeds, images, 3, C)."""
    counts = np.asarray(counts)
    return counts.reshape((1,) * (4 - counts.ndim) + counts.shape)


def measure(totals: np.ndarray, metric: str, average: MeanRule) -> np.ndarray:
    """One metric for each set of (..., 3, C) totals."""
    correct, _, true = np.moveaxis(totals, -2, 0)
    match metric:
        case "pacc":
            return _ratio(100.0 * correct.sum(axis=-1), true.sum(axis=-1))
        case "macc":
            return mean_of_known(class_accuracy(totals, average), axis=-1)
        case "miou":
            return mean_of_known(class_iou(totals, average), axis=-1)
        case "mdice":
            return mean_of_known(class_dice(totals, average), axis=-1)
        case "fwiou":
            return _ratio((class_iou(totals, "all") * true).sum(axis=-1), true.sum(axis=-1))
    raise unknown_name("metric", metric, WITH_DICE)


def class_iou(totals: np.ndarray, average: MeanRule) -> np.ndarray:
    """(..., C) from (..., 3, C) totals; NaN where `average` leaves the class out."""
    average, kept = _parts(average, totals)
    correct, predicted, true = np.moveaxis(totals, -2, 0)
    union = predicted + true - correct
    if average == "all":
        union = np.maximum(union, 1)
    elif average == "truth":
        union = union * (true > 0)
    return _ratio(100.0 * correct, union) * kept


def class_accuracy(totals: np.ndarray, average: MeanRule) -> np.ndarray:
    """A class with no true pixel has no accuracy, even if it was predicted. Only `all` counts it, as 0."""
    average, kept = _parts(average, totals)
    correct, _, true = np.moveaxis(totals, -2, 0)
    return _ratio(100.0 * correct, np.maximum(true, 1) if average == "all" else true) * kept


def class_dice(totals: np.ndarray, average: MeanRule) -> np.ndarray:
    """Also called F1. It exists wherever the IoU does."""
    iou = class_iou(totals, average)
    return 200 * iou / (100 + iou)


def class_precision(totals: np.ndarray, average: MeanRule) -> np.ndarray:
    """A class that is never predicted has no precision. Only `all` counts it, as 0."""
    average, kept = _parts(average, totals)
    correct, predicted, true = np.moveaxis(totals, -2, 0)
    whole = np.maximum(predicted, 1) if average == "all" else predicted
    return _ratio(100.0 * correct, whole * (true > 0) if average == "truth" else whole) * kept


CLASS_SCORES = {
    "iou": class_iou,
    "accuracy": class_accuracy,
    "dice": class_dice,
    "precision": class_precision,
}


def mean_distances(distances: np.ndarray, axis: int, length: int) -> np.ndarray:
    """The mean HD95 of each image (axis 0) or class (axis 1), from rows of image, class and distance."""
    groups = distances[:, axis].astype(np.int64)
    return _ratio(np.bincount(groups, distances[:, 2], length), np.bincount(groups, minlength=length))


def _parts(rule: MeanRule, totals: np.ndarray) -> tuple[Average, np.ndarray]:
    """The rule's `Average`, and (C,) factors that are NaN for the classes it excludes and otherwise 1."""
    average, excluded = rule if isinstance(rule, tuple) else (rule, ())
    if average not in get_args(Average):
        raise unknown_name("average", average, get_args(Average))
    kept = np.ones(totals.shape[-1])
    kept[list(excluded)] = np.nan
    return average, kept


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return part / whole


def mean_of_known(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    """`np.nanmean` of non-negative scores, without its warning for an empty mean."""
    return _ratio(np.fmax(scores, 0).sum(axis=axis), np.isfinite(scores).sum(axis=axis))
