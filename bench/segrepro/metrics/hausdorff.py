"""HD95: the 95th-percentile Hausdorff distance between each class's true and predicted outlines."""

import math

import numpy as np
from scipy.spatial import KDTree

from segrepro.protocols import VOID

PERCENTILE = 95


def hd95_by_class(truth: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    """(n, 2): each class that either (H, W) label map holds, and its distance in pixels.

    As in MONAI, it is the larger of the two directions' percentiles. A class that only one map holds gets
    the image's diagonal, so that missing it never beats finding it.
    """
    # Void ends both outlines alike, so what a model says there cannot change its score.
    true, predicted = _outlines(truth), _outlines(np.where(truth == VOID, truth, prediction))
    distances = dict.fromkeys(sorted(true.keys() | predicted.keys()), math.hypot(*truth.shape))
    for label in true.keys() & predicted.keys():
        both = true[label], predicted[label]
        distances[label] = max(_directed(*both, truth.shape), _directed(*both[::-1], truth.shape))
    return np.array(list(distances.items()), np.float64).reshape(-1, 2)


def _outlines(labels: np.ndarray) -> dict[int, np.ndarray]:
    """Each class's pixels that share a side with another label or the image's edge, as flat indices."""
    edge, inner = np.ones(labels.shape, bool), labels[1:-1, 1:-1]
    edge[1:-1, 1:-1] = (inner != labels[:-2, 1:-1]) | (inner != labels[2:, 1:-1])
    edge[1:-1, 1:-1] |= (inner != labels[1:-1, :-2]) | (inner != labels[1:-1, 2:])
    pixels = np.flatnonzero(edge & (labels != VOID))
    pixels = pixels[np.argsort(labels.flat[pixels], kind="stable")]
    classes, starts = np.unique(labels.flat[pixels], return_index=True)
    return dict(zip(classes.tolist(), np.split(pixels, starts[1:]), strict=False))


def _directed(sources: np.ndarray, targets: np.ndarray, shape: tuple[int, ...]) -> float:
    """Outlines are thin, so a tree of their pixels is far quicker than a distance map of the image."""
    distances = np.zeros(len(sources))
    apart = ~np.isin(sources, targets, assume_unique=True)
    points = [np.column_stack(np.unravel_index(each, shape)) for each in (sources[apart], targets)]
    distances[apart], _ = KDTree(points[1], leafsize=32, balanced_tree=False).query(points[0])
    return float(np.percentile(distances, PERCENTILE))
