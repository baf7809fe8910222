import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plain_kernels import plain_sweep, scores_and_sizes, threads
from segrepro.errors import InputError
from segrepro.kernels.argmax import upsample_argmax
from segrepro.kernels.sweep import sweep_counts
from segrepro.protocols import VOID


def random_truth(classes, size, seed):
    """Some of the classes and some void, with the true and the absent classes in random orders."""
    random = np.random.default_rng(seed)
    truth = random.choice([VOID, *random.choice(classes, random.integers(1, 7))], size).astype(np.int16)
    order = random.permutation(classes)
    return truth, order[np.isin(order, truth)], order[~np.isin(order, truth)]


@settings(max_examples=80)
@given(scores_and_sizes(), st.sampled_from([1, 2, 4]), st.integers(0, 4), st.integers(0, 999))
def test_equals_brute_force(case, factor, most, seed):
    # Whole scores and these factors round nowhere, and tie often.
    scores = case[0][0].round()
    truth, removals, additions = random_truth(len(scores), [factor * n for n in scores.shape[1:]], seed)
    arguments = scores, truth, removals[: seed % 7], additions[: seed % 5], most
    np.testing.assert_array_equal(sweep_counts(*arguments), plain_sweep(*arguments), strict=True)


@given(scores_and_sizes(), st.integers(0, 999))
def test_the_first_cell_is_the_ground_truth_filter(case, seed):
    scores, size = case[0][0], case[1]
    truth, removals, additions = random_truth(len(scores), size, seed)
    allowed = torch.from_numpy(np.isin(np.arange(len(scores)), truth))
    labels = upsample_argmax(scores[None], size, allowed[None])[0].numpy()[truth != VOID]
    answers = truth[truth != VOID]
    expected = [np.bincount(x, minlength=len(scores)) for x in (labels[labels == answers], labels, answers)]
    np.testing.assert_array_equal(sweep_counts(scores, truth, removals, additions)[0, 0], expected)


def test_a_case_worked_by_hand():
    scores = torch.tensor([[[3.0, 0, 0]], [[0, 3, 1]], [[1, 1, 2]]])
    counts = sweep_counts(scores, np.array([[0, 1, 1]], np.int16), [1, 0], [2], most=3)
    assert counts[0, 0].tolist() == [[1, 2, 0], [1, 2, 0], [1, 2, 0]]
    assert counts[0, 1].tolist() == [[1, 1, 0], [1, 1, 1], [1, 2, 0]]
    assert counts[1, 0].tolist() == [[1, 0, 0], [3, 0, 0], [1, 2, 0]]
    assert counts[2, 0].tolist() == [[0, 0, 0], [0, 0, 0], [1, 2, 0]]
    assert counts[2, 1].tolist() == counts[3, 3].tolist() == [[0, 0, 0], [0, 0, 3], [1, 2, 0]]


@pytest.mark.parametrize("count", [1, 3])
def test_the_whole_grid_at_an_uneven_size_with_orders_that_overlap_and_repeat(count):
    torch.manual_seed(0)
    scores = torch.randn(20, 5, 7)
    truth = np.random.default_rng(0).integers(VOID, 9, (4, 6)).repeat(6, 0).repeat(9, 1)
    orders = [3, 15, 3, 0, 1, 2, 4, 5, 6, 7, 8], [12, 3, 12, 19, 8, 9, 10, 11, 13, 14, 15]
    with threads(count):
        counts = sweep_counts(scores, truth, *orders)
    np.testing.assert_array_equal(counts, plain_sweep(scores, truth, *orders, 10))


def test_an_added_class_at_minus_infinity_is_predicted_when_alone():
    scores = torch.tensor([0, -torch.inf], dtype=torch.bfloat16).view(2, 1, 1)
    counts = sweep_counts(scores, np.zeros((2, 2), np.uint8), [0], [1], most=1)
    assert counts[:, 1, 1].tolist() == [[4, 0], [0, 4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": torch.full((3, 2, 2), torch.nan)}, "NaN"),
        ({"truth": np.full((4, 4), 255)}, "class 255"),
        ({"truth": np.full((4, 4), -2)}, "class -2"),
        ({"addition_order": [3]}, "class 3"),
        ({"removal_order": [VOID]}, "class -1"),
        ({"most": -1}, "0 or more"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    good = {"scores": torch.zeros(3, 2, 2), "truth": np.zeros((4, 4), np.int16)}
    with pytest.raises(InputError, match=message):
        sweep_counts(**{**good, "removal_order": [], "addition_order": [], **arguments})
