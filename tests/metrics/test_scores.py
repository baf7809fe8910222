import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.classification import MulticlassAccuracy, MulticlassJaccardIndex

from segrepro.errors import InputError
from segrepro.metrics.labels import label_precision_recall
from segrepro.metrics.scores import METRICS, summarise
from slow_scores import blocks, mask_pairs, slow_counts

AVERAGES = ["union", "truth", "all"]


@pytest.mark.parametrize(
    ("average", "miou", "macc", "averaged", "iou"),
    [
        ("union", 50, 75, 3, [100, 50, 0, np.nan]),
        ("truth", 75, 75, 2, [100, 50, np.nan, np.nan]),
        ("all", 37.5, 37.5, 4, [100, 50, 0, 0]),
    ],
)
def test_each_averaging_rule_by_hand(average, miou, macc, averaged, iou):
    scores = summarise(slow_counts([0, 0, 1, 1], [0, 0, 1, 2], 4), average)
    assert (scores.pacc, scores.macc, scores.miou, scores.fwiou) == (75, macc, miou, 75)
    assert scores.classes_averaged == averaged
    np.testing.assert_array_equal(scores.iou, iou)


def test_scores_agree_with_torchmetrics():
    generator = np.random.default_rng(0)
    truths = np.stack([blocks(generator, (20, 30), [-1, 0, 1, 2, 4]) for _ in range(5)])
    guesses = np.stack([blocks(generator, (20, 30), [0, 1, 2, 3], side=3) for _ in range(5)])
    predictions = np.where((generator.random(truths.shape) < 0.6) & (truths >= 0), truths, guesses)
    counts = np.stack([slow_counts(*pair, 6) for pair in zip(truths, predictions, strict=True)])

    def peer(kind, average):
        return (
            100
            * kind(6, average=average, ignore_index=-1)(
                torch.tensor(predictions), torch.tensor(truths)
            ).numpy()
        )

    scores = summarise(counts, "union")
    assert scores.miou == pytest.approx(peer(MulticlassJaccardIndex, "macro"))
    assert scores.fwiou == pytest.approx(peer(MulticlassJaccardIndex, "weighted"))
    assert scores.iou[:5] == pytest.approx(peer(MulticlassJaccardIndex, "none")[:5])
    assert scores.pacc == pytest.approx(peer(MulticlassAccuracy, "micro"))
    assert scores.macc == pytest.approx(peer(MulticlassAccuracy, "none")[[0, 1, 2, 4]].mean())


@given(mask_pairs(), st.permutations(range(5)), st.sampled_from(AVERAGES))
def test_renumbering_classes_changes_no_metric(masks, order, average):
    renumbered = (np.array([*order, -1])[mask] for mask in masks)
    before, after = (
        summarise(slow_counts(*masks, 5), average),
        summarise(slow_counts(*renumbered, 5), average),
    )
    for metric in METRICS:
        assert getattr(after, metric) == pytest.approx(getattr(before, metric), nan_ok=True)


@given(mask_pairs().filter(lambda masks: masks[0].max() >= 0))
def test_the_metrics_and_rules_keep_their_order(masks):
    union, truth, every = (summarise(slow_counts(*masks, 5), average) for average in AVERAGES)
    assert np.diff([0, every.miou, union.miou, truth.miou, truth.macc, 100]).min() > -1e-9
    assert union.fwiou <= union.pacc + 1e-9


def test_seeds_are_scored_apart_and_then_averaged():
    seeds = np.array([[slow_counts([0, 1], [0, 1], 2)], [slow_counts([0, 1], [0, 0], 2)]])
    assert summarise(seeds, "union").miou == (100 + 25) / 2


def test_a_mistyped_rule_is_refused():
    with pytest.raises(InputError, match='Did you mean "union"'):
        summarise(np.ones((3, 2), int), "onion")


def test_label_precision_and_recall_are_means_over_the_images_that_have_them():
    counts = np.stack([slow_counts(truth, truth, 3) for truth in ([0, 1], [2, 2], [-1, -1])])
    logits = np.array([[1, -1, -1], [0, -1, -1], [1, 1, -1]])
    assert label_precision_recall(logits, counts) == ((100 + 0) / 2, (50 + 0) / 2)
