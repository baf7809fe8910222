import numpy as np
import pytest
from scipy import stats

from segrepro.metrics.effects import Effect, holm


@pytest.mark.parametrize("count", [2, 3, 5, 30])
def test_with_no_image_noise_it_is_students_test(count):
    seeds = np.random.default_rng(count).normal(1, 1, count)
    effect = Effect(seeds.mean(), seeds=tuple(seeds))
    assert effect.interval == pytest.approx(
        tuple(stats.ttest_1samp(seeds, 0).confidence_interval()), rel=1e-4
    )
    assert effect.p_above() == pytest.approx(
        stats.ttest_1samp(seeds, 0, alternative="greater").pvalue, rel=1e-4
    )
    assert effect.p_below(2) == pytest.approx(
        stats.ttest_1samp(seeds, 2, alternative="less").pvalue, rel=1e-4
    )


def test_the_errors_of_seeds_and_images_add():
    effect = Effect(2.0, below=1.96 * 0.5, above=1.96 * 0.2, seeds=(1.0, 2.0, 3.0))
    random = np.random.default_rng(0)
    over_seeds, over_images = random.standard_t(2, 10**6) / 3**0.5, random.normal(size=10**6)
    low, high = (
        np.quantile(over_seeds + scale * over_images, q) for scale, q in [(0.5, 0.025), (0.2, 0.975)]
    )
    assert effect.interval == pytest.approx((2 + low, 2 + high), abs=0.03)


def test_a_count_is_exact_and_an_open_end_shows_nothing():
    assert (Effect(1).p_above(), Effect(1).p_below(), Effect(0).p_above(), Effect(0).p_below()) == (
        0,
        1,
        1,
        1,
    )
    assert Effect(5, below=np.inf, seeds=(4, 5, 6)).p_above() == pytest.approx(0.5)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([]) == []
