"""Recall of object proposals: the share of objects that an image's best boxes overlap well."""

import math
from collections.abc import Sequence

import numpy as np

from segrepro.errors import InputError

MIN_IOU = 0.5


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(A, B) intersection over union of (A, 4) and (B, 4) x0, y0, x1, y1 boxes. An empty box has 0."""
    a = np.asarray(first, np.float64).reshape(-1, 1, 4)
    b = np.asarray(second, np.float64).reshape(1, -1, 4)
    shared = _area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def best_anchor_iou(
    boxes: np.ndarray, sizes: Sequence[float], ratios: Sequence[float], stride: int
) -> np.ndarray:
    """(M,) how well the best anchor overlaps each box. Anchors are centred on a grid's cells."""
    corners = np.asarray(boxes, np.float64).reshape(-1, 1, 2, 2)
    sides = corners[:, :, 1] - corners[:, :, 0]
    anchors = np.array([(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios])
    # Of each shape, the anchor whose centre is nearest overlaps most.
    offsets = abs(corners.mean(axis=2) % stride - stride / 2)
    shared = np.minimum(np.minimum(sides, anchors), (sides + anchors) / 2 - offsets).clip(min=0).prod(axis=-1)
    return np.asarray((shared / (sides.prod(axis=-1) + anchors.prod(axis=-1) - shared)).max(axis=1))


def count_found(proposals: np.ndarray, objects: np.ndarray, most: int) -> np.ndarray:
    """(most,) int64: how many of one image's objects its top 1, 2, … `most` proposals find.

    As is usual for proposals, one box may find several objects.
    """
    hits = box_iou(proposals[:most], objects) >= MIN_IOU
    first_hits = hits.argmax(axis=0)[hits.any(axis=0)] if hits.size else np.empty(0, np.int64)
    return np.bincount(first_hits, minlength=most).cumsum()


def recall(found: np.ndarray, objects: np.ndarray, top: int = 20) -> float:
    """Percent of all objects that each image's `top` proposals find. NaN where there are no objects.

    found: (images, n), from `count_found`. objects: (images,) counts.
    """
    if top < 1:
        raise InputError(f"Recall needs at least one proposal an image, and top is {top}.")
    total = objects.sum()
    return float(100 * found[:, :top][:, -1].sum() / total) if total else math.nan


def _area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(min=0).prod(axis=-1)
