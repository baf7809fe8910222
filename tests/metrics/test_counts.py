import numpy as np
import pytest
from hypothesis import given

from segrepro.metrics.counts import MAX_CONFUSION_CLASSES, Tally, pair_up
from slow_scores import mask_pairs, slow_counts


@given(mask_pairs())
def test_counts_and_confusion_equal_the_obvious_ones(masks):
    truth, prediction = masks
    tally = Tally(5)
    tally.add(0, pair_up(truth, prediction))
    assert tally.counts()["plain"].dtype == np.int64
    assert np.array_equal(tally.counts()["plain"][0], slow_counts(truth, prediction, 5))
    expected = [[((truth == t) & (prediction == p)).sum() for p in range(5)] for t in range(5)]
    assert tally.confusion.tolist() == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint64, np.int64])
def test_ids_at_the_ends_of_their_type_do_not_overflow(dtype):
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
    pairs = pair_up(np.array([low, high, high, high], dtype), np.array([high, low, high, low], dtype))
    assert list(zip(*(part.tolist() for part in pairs), strict=True)) == [
        (low, high, 1),
        (high, low, 2),
        (high, high, 1),
    ]


def test_counts_stay_exact_past_the_reach_of_float32():
    truth = np.zeros(2**24 + 3, np.uint8)
    prediction = truth.copy()
    prediction[2**20 - 1 : 2**20 + 1] = 1
    assert pair_up(truth, prediction).counts(2).tolist() == [[2**24 + 1, 0], [2**24 + 1, 2], [2**24 + 3, 0]]


def test_images_may_be_added_in_any_order():
    tally = Tally(2)
    tally.add(5, pair_up(np.array([1]), np.array([1])))
    tally.add(2, pair_up(np.array([0]), np.array([0])))
    assert tally.counts()["plain"][:, 0].tolist() == [[1, 0], [0, 1]]


def test_no_confusion_matrix_is_kept_for_very_many_classes():
    assert Tally(MAX_CONFUSION_CLASSES + 1).confusion is None
