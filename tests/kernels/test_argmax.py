from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings

from plain_kernels import LAYOUTS, assert_best, scores_and_sizes, threads, upsample
from segrepro.errors import InputError
from segrepro.kernels import _argmax_cpu
from segrepro.kernels.argmax import upsample_argmax
from segrepro.protocols import MAX_CLASSES, VOID

INF = torch.inf


def row(*classes):
    return torch.tensor(classes, dtype=torch.float32)[None, :, None]


@settings(max_examples=150)
@given(scores_and_sizes())
def test_agrees_with_torch(case):
    scores, size = case
    before = scores.clone()
    assert_best(upsample_argmax(scores, size), scores, size)
    allowed = torch.rand(scores.shape[:2]) < 0.4
    allowed[:, -1] |= ~allowed.any(1)
    assert_best(upsample_argmax(scores, size, allowed), scores, size, allowed)
    assert torch.equal(scores, before)


def test_a_class_that_wins_at_no_cell_can_win_between_them():
    assert upsample_argmax(row([4, 0], [0, 4], [3, 3]), (1, 6)).tolist() == [[[0, 0, 2, 2, 1, 1]]]


def test_a_forbidden_class_prunes_nothing():
    allowed = torch.tensor([[False, True, True]])
    assert upsample_argmax(row([9, 9], [1, 0], [0, 1]), (1, 4), allowed).tolist() == [[[1, 1, 2, 2]]]


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_ties_go_to_the_lowest_class(factor):
    scores = torch.randint(0, 3, (2, 40, 5, 18), generator=torch.Generator().manual_seed(0)).float()
    size = 5 * factor, 18 * factor
    assert torch.equal(upsample_argmax(scores, size), upsample(scores, size).argmax(1))
    assert not upsample_argmax(torch.zeros(1, 1, 1, 1).expand_as(scores), size).any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_float_dtype_with_large_scores(dtype, layout):
    torch.manual_seed(0)
    scores = LAYOUTS[layout]((1e4 * torch.randn(2, 21, 4, 19)).to(dtype)).requires_grad_()
    assert_best(upsample_argmax(scores, (13, 50)), scores, (13, 50))


@pytest.mark.parametrize(
    ("scores", "labels"),
    [
        (row([-INF, 5], [0, 0]), [1, 1, 1, 0]),
        (row([0, 0], [-5, INF]), [0, 1, 1, 1]),
        (row([-INF, 0], [0, -INF]), [1, 1, 0, 0]),
        (row([-INF, -INF], [-INF, -INF]), [0, 0, 0, 0]),
        (row([0, 0], [INF, INF], [INF, INF]), [1, 1, 1, 1]),
    ],
)
def test_an_infinity_reaches_only_the_pixels_that_share_in_it(scores, labels):
    assert upsample_argmax(scores, (1, 4)).tolist() == [[labels]]


def test_an_allowed_class_wins_even_at_minus_infinity():
    labels = upsample_argmax(row([1, 1], [-INF, -INF]), (2, 3), torch.tensor([[False, True]]))
    assert (labels == 1).all()


def test_an_image_with_no_allowed_class_is_void():
    allowed = torch.tensor([[False, False], [False, True]])
    labels = upsample_argmax(torch.randn(2, 2, 3, 3), (5, 5), allowed)
    assert (labels[0] == VOID).all() and (labels[1] == 1).all()


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (20, 20)])
@pytest.mark.parametrize("place", [(0, 0, 0, 0), (1, 19, 6, 4), (1, 3, 2, 1)])
def test_nan_is_refused_wherever_it_is(size, place):
    scores = torch.zeros(2, 20, 7, 5)
    scores[place] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        upsample_argmax(scores, size)


def test_dtypes_and_the_highest_class():
    scores = torch.arange(MAX_CLASSES).float().view(1, -1, 1, 1)
    assert upsample_argmax(scores, (2, 3)).dtype == torch.int64
    labels = upsample_argmax(scores, (2, 3), dtype=torch.int16)
    assert labels.dtype == torch.int16 and labels.is_contiguous() and (labels == MAX_CLASSES - 1).all()
    assert upsample_argmax(scores[:0], (2, 3)).shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": torch.zeros(3, 4, 4)}, r"\(3, 4, 4\)"),
        ({"scores": torch.zeros(1, 0, 4, 4)}, r"\(1, 0, 4, 4\)"),
        ({"scores": torch.zeros(1, 3, 4, 4, dtype=torch.int64)}, "floats"),
        ({"scores": torch.zeros(1, MAX_CLASSES + 1, 1, 1)}, "limit"),
        ({"size": (0, 4)}, "height and width"),
        ({"size": (2**15, 2**15)}, "height and width"),
        ({"allowed": torch.ones(3, dtype=torch.bool)}, r"shape \(1, 3\)"),
        ({"allowed": torch.ones(1, 3)}, "booleans"),
        ({"dtype": torch.uint8}, "int16"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        upsample_argmax(**{"scores": torch.zeros(1, 3, 4, 4), "size": (8, 8), **arguments})


def test_slabs_threads_and_concurrent_callers_change_nothing(monkeypatch):
    torch.manual_seed(0)
    scores = torch.randn(2, 20, 9, 18).bfloat16()
    whole = upsample_argmax(scores, (40, 61))
    monkeypatch.setattr(_argmax_cpu, "MOST_SLAB_SCORES", 2 * 20 * 18)

    @torch.inference_mode()
    def label(_):
        return upsample_argmax(scores.clone(), (40, 61))

    with threads(2), ThreadPoolExecutor(3) as callers:
        assert all(torch.equal(labels, whole) for labels in callers.map(label, range(6)))
