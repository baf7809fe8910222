"""Boundary IoU (Cheng et al., 2021): IoU over the pixels of each class that lie near its own outline."""

import math

import numpy as np
from scipy import ndimage

from segrepro.metrics.counts import histogram, pair_up
from segrepro.protocols import VOID

WIDTH_PER_DIAGONAL = 0.02

_OUTSIDE = VOID - 1


def boundary_counts(truth: np.ndarray, prediction: np.ndarray, classes: int) -> np.ndarray:
    """(3, C) correct, predicted and true boundary pixels, of two (H, W) int16 label maps."""
    width = max(1, round(WIDTH_PER_DIAGONAL * math.hypot(*truth.shape)))
    # Void ends both outlines alike, so what a model says there cannot change its score.
    prediction = np.where(truth == VOID, truth, prediction)
    true, predicted, pixels = pair_up(_band(truth, width), _band(prediction, width))
    return np.stack(
        [
            histogram(true, pixels * (true == predicted), classes),
            histogram(predicted, pixels, classes),
            histogram(true, pixels, classes),
        ]
    )


def _band(labels: np.ndarray, width: int) -> np.ndarray:
    """The labels within `width` rows and columns of another label or the image's edge; VOID elsewhere.

    This equals eroding each class's mask `width` times by a 3×3 square. Eroding the ids themselves, as
    some tools do, would find only the side of an edge that has the higher id.
    """
    lowest = ndimage.minimum_filter(labels, 2 * width + 1, mode="constant", cval=_OUTSIDE)
    highest = ndimage.maximum_filter(labels, 2 * width + 1, mode="constant", cval=_OUTSIDE)
    return np.where(lowest != highest, labels, np.int16(VOID))
