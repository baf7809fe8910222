import numpy as np
import pytest
from hypothesis import given
from scipy import ndimage

from segrepro.metrics.hausdorff import hd95_by_class
from slow_scores import mask_pairs


def by_distance_maps(truth, prediction):
    """MONAI's definition, with scipy's erosion and distance transform."""
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in (truth, prediction)]
    return max(np.percentile(ndimage.distance_transform_edt(~b)[a], 95) for a, b in (edges, edges[::-1]))


@given(mask_pairs())
def test_distances_equal_those_of_distance_maps(masks):
    truth, prediction = masks
    seen = np.where(truth < 0, truth, prediction)
    expected = {
        label: by_distance_maps(truth == label, seen == label)
        if label in truth and label in seen
        else np.hypot(*truth.shape)
        for label in np.union1d(truth, seen)
        if label >= 0
    }
    assert dict(hd95_by_class(truth, prediction).tolist()) == pytest.approx(expected)


def test_worked_by_hand():
    truth, prediction = np.full((2, 30, 40), 0, np.int16)
    truth[10, 10], prediction[13, 14], prediction[20, 20] = 1, 1, 2
    assert hd95_by_class(truth, prediction)[1:].tolist() == [[1, 5], [2, 50]]
