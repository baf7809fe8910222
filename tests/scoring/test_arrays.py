import numpy as np
import pytest
import torch
from hypothesis import given

import segrepro
from segrepro import InputError
from segrepro.protocols import MAX_CLASSES
from slow_scores import blocks, mask_pairs, slow_counts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

THREE = np.arange(36, dtype=np.uint8).reshape(6, 6) % 3


@pytest.mark.parametrize(("average", "miou"), [("union", 50), ("truth", 75), ("all", 37.5)])
def test_the_averaging_rule_is_part_of_the_protocol(average, miou):
    scores = segrepro.score([[0, 0, 1, 2]], [[0, 0, 1, 1]], classes=4, average=average)
    assert scores.miou == miou
    assert f"average={average}" in repr(scores)


@pytest.mark.parametrize(
    "present",
    [
        list,
        iter,
        lambda masks: masks[::-1],
        lambda masks: [masks],
        lambda masks: [torch.tensor(masks)[:, None]],
        lambda masks: torch.tensor(masks, dtype=torch.bfloat16, requires_grad=True),
        lambda masks: masks.astype(bool)[..., None],
        lambda masks: masks.astype(">u2"),
    ],
)
def test_counts_are_summed_over_the_set_however_it_is_given(present):
    truths, predictions = np.array([[0, 0, 0, 1], [1, 1, 1, 1]]), np.array([[0, 0, 0, 0], [1, 1, 1, 1]])
    given = [masks.reshape(2, 2, 2) for masks in (predictions, truths)]
    scores = segrepro.score(*(present(masks) for masks in given), classes=2)
    assert (scores.miou, scores.images) == (77.5, 2)


def test_one_mask_is_one_image():
    assert segrepro.score(np.eye(3), np.eye(3)).images == 1


@pytest.mark.parametrize("average", ["union", "truth"])
def test_a_perfect_prediction_that_lacks_a_class_scores_100(average):
    scores = segrepro.score([[0, 2]], [[0, 2]], classes=["a", "b", "c"], average=average)
    assert [(row.name, row.iou) for row in scores.per_class] == [("a", 100), ("b", None), ("c", 100)]
    assert (scores.miou, scores.classes_averaged, scores.intervals["miou"]) == (100, 2, (100, 100))


def test_only_the_truth_decides_what_is_void():
    scores = segrepro.score([[0, 255, 1, 0]], [[0, 0, 1, 255]], classes=2)
    assert (scores.pacc, scores.miou) == (pytest.approx(200 / 3), 75)
    assert "33% of the labelled pixels" in scores.hints[0]


def test_a_swap_is_one_lookup_that_leaves_the_arrays_alone():
    prediction, truth = np.array([[0, 0, 1, 1]], np.uint8), np.array([[0, 0, 0, 1]], np.uint8)
    scores = segrepro.score([prediction], [truth], classes=2, mapping={0: 1, 1: 0})
    assert [row.true_pixels for row in scores.per_class] == [1, 3]
    assert (prediction.tolist(), truth.tolist()) == ([[0, 0, 1, 1]], [[0, 0, 0, 1]])


@given(mask_pairs().filter(lambda masks: masks[0].max() >= 0))
def test_any_void_gives_the_obvious_counts(masks):
    for void in (-100, 5, 255):
        truth, prediction = (np.where(mask < 0, void, mask) for mask in masks)
        counts = segrepro.score([prediction], [truth], classes=5, void=void).evaluation.counts["plain"]
        assert np.array_equal(counts[0], slow_counts(*masks, 5))


@pytest.mark.parametrize(("classes", "dtype", "void"), [(200, np.uint8, 255), (5000, np.uint16, 65535)])
def test_many_classes_in_narrow_integers(classes, dtype, void):
    truth, prediction = np.random.default_rng(0).integers(classes, size=(2, 90, 90)).astype(dtype)
    truth[0], prediction[:30] = void, truth[:30]
    scores = segrepro.score([prediction], [truth], classes, void)
    assert sum(row.true_pixels for row in scores.per_class) == 89 * 90
    assert scores.pacc == pytest.approx(100 * (truth == prediction)[1:].mean())


def test_a_void_among_the_classes_is_in_no_mean():
    scores = segrepro.score([[1, 1, 0, 2]], [[0, 1, 2, 2]], classes=4, void=0, average="all")
    assert [row.iou for row in scores.per_class] == [None, 100, 50, 0]
    assert (scores.miou, scores.classes_averaged) == (50, 3)
    assert np.isnan(scores.class_intervals[0]).all()


@pytest.mark.parametrize("error", [-1, 1])
def test_ids_that_are_off_by_one_score_badly_with_a_hint_that_works(error):
    truth = blocks(np.random.default_rng(0), (16, 16), [1, 2, 3])
    with pytest.warns(UserWarning, match=f"--shift {-error}"):
        assert segrepro.score([truth + error], [truth], classes=5).miou == 0
    fixed = segrepro.score([truth + error], [truth], classes=5, shift=-error)
    assert (fixed.miou, fixed.hints, fixed.protocol.options["shift"]) == (100, (), -error)


def test_a_shift_past_the_last_class_is_refused_with_the_same_hint():
    with pytest.raises(InputError, match=r"prediction 0 holds the id 3.*--shift -1"):
        segrepro.score([[1, 2, 3]], [[0, 1, 2]], classes=3)


def test_a_shift_leaves_void_alone_unless_it_is_among_the_classes():
    assert segrepro.score([[1, 2, 255]], [[0, 1, 255]], classes=3, shift=-1).miou == 100
    assert segrepro.score([[0, 1, 1]], [[1, 2, 0]], classes=3, void=0, shift=1).miou == 100


def test_masks_of_0_and_255_are_ambiguous_until_255_is_explained():
    nothing, truth = [[0, 0, 0, 0]], [[0, 0, 255, 255]]
    with pytest.raises(InputError, match="--map 255=1"):
        segrepro.score(nothing, truth, classes=2)
    assert segrepro.score(nothing, truth, classes=2, mapping={255: 1}).miou == 25
    assert "only the class" in segrepro.score(nothing, truth, classes=2, mapping={255: 255}).hints[0]


def test_a_small_object_predicted_as_255_is_pointed_out():
    scores = segrepro.score([[0] * 99 + [255]], [[0] * 99 + [1]], classes=2)
    assert scores.miou == 50 and "--map 255=1" in scores.hints[0]


def test_classes_out_of_order_score_badly_with_a_hint():
    scores = segrepro.score([np.array([1, 0, 2])[THREE]], [THREE], classes=["a", "b", "c"])
    assert scores.miou == pytest.approx(100 / 3) and '100% of "a" is predicted as "b"' in scores.hints[0]
    for merely_poor in (np.zeros_like(THREE), THREE.clip(max=1), THREE.T):
        assert not segrepro.score([merely_poor], [THREE], classes=3).hints


def test_grey_stored_as_rgb_is_one_image():
    scores = segrepro.score([np.dstack([THREE] * 3)], [THREE], classes=3)
    assert (scores.images, scores.miou) == (1, 100)


def test_a_class_lost_to_the_default_void_is_pointed_out():
    assert "--void none" in segrepro.score([[1, 2, 255]], [[1, 2, 255]], classes=300).hints[0]


@pytest.mark.parametrize(
    ("predictions", "truths", "options", "message"),
    [
        ([np.zeros((2, 3))], [np.zeros((3, 2))], {}, "prediction 0 is 3×2, but truth 0 is 2×3"),
        ([[0], [0]], [[0]], {}, "1 truths, and more predictions"),
        ([[0.5]], [[0]], {}, "0.5, which is not a class id"),
        ([[np.nan]], [[0]], {}, "nan, which is not a class id"),
        ([[0]], [[21]], {}, "truth 0 holds the id 21"),
        ([[0]], [[-1]], {}, "--void -1"),
        ([[0]], [[1]], {"mapping": {1: 40}}, r"1 \(mapped to 40\)"),
        ([np.zeros((1, 21, 2, 2))], [np.zeros((1, 2, 2))], {}, "one id a pixel"),
        ([[0]], [[255]], {}, "nothing to score"),
        ("pred", "truth", {}, "Give either TRUTH and --classes"),
        ([np.eye(3)[THREE]], [np.eye(3)[THREE]], {"classes": 3}, "one-hot"),
        ([np.eye(3)[THREE].T], [np.eye(3)[THREE].T], {"classes": 3}, "one-hot"),
        ([[0]], [[0]], {"classes": 2.5}, "Give their number"),
        ([[0]], [[0]], {"void": "none"}, "Give an id, or None"),
        ([[0]], [[0]], {"void": 10**20}, "too large"),
        ([], [], {}, "nothing to score"),
        ([[0]], [[0]], {"classes": 0}, "Cannot score 0 classes"),
        ([[0]], [[0]], {"classes": MAX_CLASSES + 1}, "Cannot score 16,385"),
        ([[0]], [[0]], {"average": "macro"}, "unknown average"),
        ([np.broadcast_to(0, (20_000, 20_000))], [[0]], {}, "limit"),
    ],
)
def test_bad_input_is_refused_with_its_cause(predictions, truths, options, message):
    with pytest.raises(InputError, match=message):
        segrepro.score(predictions, truths, **options)
