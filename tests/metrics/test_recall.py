import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrepro.errors import InputError
from segrepro.metrics.recall import box_iou, count_found, recall

boxes = st.lists(st.tuples(*[st.integers(0, 6)] * 4), max_size=5).map(lambda b: np.array(b).reshape(-1, 4))


def pixels(box):
    return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}


@given(boxes, boxes)
def test_iou_equals_counting_pixels(first, second):
    expected = [[len(a & b) / max(1, len(a | b)) for b in map(pixels, second)] for a in map(pixels, first)]
    np.testing.assert_allclose(box_iou(first, second), np.reshape(expected, (len(first), len(second))))


def test_an_object_is_found_once_from_an_iou_of_exactly_a_half():
    objects = np.array([[0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]])
    proposals = np.array([[0, 0, 10, 4.9], [0, 0, 10, 5], [0, 0, 10, 10], [20, 0, 30, 10]])
    assert count_found(proposals, objects, 5).tolist() == [0, 1, 1, 2, 2]
    assert count_found(proposals, objects, 2).tolist() == [0, 1]


def test_no_proposals_or_no_objects_find_nothing():
    box, none = np.array([[0, 0, 4, 4]]), np.empty((0, 4))
    assert count_found(none, box, 2).tolist() == count_found(box, none, 2).tolist() == [0, 0]


def test_recall_pools_objects_over_images():
    found, objects = np.array([[1, 1], [0, 2], [0, 0]]), np.array([1, 4, 0])
    assert [recall(found, objects, top) for top in (1, 2, 20)] == [20, 60, 60]
    assert math.isnan(recall(found[2:], objects[2:]))
    with pytest.raises(InputError, match="top is 0"):
        recall(found, objects, 0)
