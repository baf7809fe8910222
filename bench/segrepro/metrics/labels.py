"""How well a set of image-level labels matches the classes that each image holds (Hu et al., 5.5)."""

import numpy as np

from segrepro.metrics.counts import Counts
from segrepro.metrics.scores import TRUE


def label_precision_recall(label_logits: np.ndarray, counts: Counts) -> tuple[float, float]:
    """Percent, for the labels whose (images, C) logits are above 0, against (images, 3, C) counts."""
    right, *wholes = label_counts(label_logits, counts)
    precision, recall = (float(mean_share(right, whole)) for whole in wholes)
    return precision, recall


def label_counts(label_logits: np.ndarray, counts: Counts) -> np.ndarray:
    """(3, images): how many of each image's labels are right, how many are chosen, and how many are true."""
    chosen, present = label_logits > 0, counts[:, TRUE] > 0
    return np.array([(chosen & present).sum(axis=1), chosen.sum(axis=1), present.sum(axis=1)])


def mean_share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The mean of part / whole in percent over the last axis, which is images.

    An image whose whole is 0 has no share: an empty label set has no precision. NaN if no image has one.
    """
    with np.errstate(invalid="ignore"):
        return 100 * (part / np.maximum(whole, 1)).sum(axis=-1) / (whole > 0).sum(axis=-1)
