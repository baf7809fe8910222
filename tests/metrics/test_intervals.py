import numpy as np
import pytest
from scipy import stats

from segrepro.errors import NotComparableError
from segrepro.metrics.intervals import all_differences, all_intervals, interval, paired_difference
from segrepro.metrics.scores import METRICS, summarise


def made_up(seed, images=60, classes=4):
    generator = np.random.default_rng(seed)
    correct, extra, missed = generator.integers(0, 1000, (3, images, classes))
    return np.stack([correct, correct + extra, correct + missed], axis=1)


def test_the_interval_agrees_with_scipys_bootstrap():
    counts = made_up(0)

    def miou(drawn, axis):
        correct, predicted, true = np.moveaxis(counts[drawn].sum(axis=-3), -2, 0)
        return 100 * (correct / (predicted + true - correct)).mean(axis=-1)

    peer = stats.bootstrap([np.arange(60)], miou, n_resamples=5000, method="percentile", random_state=1)
    low, high = peer.confidence_interval
    assert interval(counts, "miou", "union") == pytest.approx((low, high), abs=0.08 * (high - low))


def test_pairing_finds_a_gain_far_smaller_than_either_interval():
    before = made_up(1)
    after = before.copy()
    after[:, 0] += np.minimum(5, before[:, 1:].min(axis=1) - before[:, 0])
    difference, low, high = paired_difference(after, before, "miou", "union")
    assert difference == pytest.approx(summarise(after, "union").miou - summarise(before, "union").miou)
    assert 0 < low < difference < high < np.ptp(interval(before, "miou", "union")) / 4
    assert paired_difference(before, after, "miou", "union") == pytest.approx((-difference, -high, -low))
    assert paired_difference(before, before, "miou", "union") == (0, 0, 0)


@pytest.mark.parametrize("average", ["union", "truth", "all"])
def test_all_at_once_equals_one_at_a_time(average):
    a, b = made_up(2), made_up(3)
    metrics = [*METRICS, *range(4)]
    assert all_intervals(a, average)[:, 1:] == pytest.approx(
        np.array([interval(a, m, average) for m in metrics])
    )
    assert all_differences(a, b, average) == pytest.approx(
        np.array([paired_difference(a, b, m, average) for m in metrics])
    )


def test_seeds_share_their_resamples():
    a, b = made_up(4), made_up(5)
    halved = np.array(paired_difference(a, b, "miou", "union")) / 2
    assert paired_difference(np.stack([a, b]), b, "miou", "union") == pytest.approx(halved)


def test_a_rare_class_has_an_interval_and_an_absent_one_has_none():
    counts = made_up(6)
    counts[1:, :, 2] = counts[:, :, 3] = 0
    assert interval(counts, 2, "union") == pytest.approx([summarise(counts, "union").iou[2]] * 2)
    assert np.isnan(interval(counts, 3, "union")).all()


def test_the_interval_holds_the_score_when_every_class_is_rare():
    counts = np.repeat(np.eye(30, dtype=np.int64)[:, None], 3, axis=1)
    low, high = interval(counts, "miou", "all")
    assert low < high == 100


def test_different_numbers_of_images_cannot_be_paired():
    with pytest.raises(NotComparableError, match="60 images"):
        paired_difference(made_up(0), made_up(0, images=59), "miou", "union")
