"""The rule's error rates, by simulation. With `-s` it prints the figures that docs/verdicts.md gives."""

import numpy as np
import pytest

from segrepro.metrics.effects import Effect
from segrepro.metrics.intervals import paired_difference
from segrepro.reporting.paper.claims import decide
from segrepro.reporting.paper.comparisons import POINTS, Comparison

SEED_SD, IMAGE_SD = 0.45, 0.43
"""Of a paired difference in mIU. The second is that of FCN+'s pair on NYUDv2's 654 test images."""
TRIALS = 4000


def simulated(random, effect, seeds, seed_sd=SEED_SD, image_sd=IMAGE_SD, **fields):
    differences = effect + random.normal(0, image_sd) + random.normal(0, seed_sd, seeds)
    found = Effect(differences.mean(), 1.96 * image_sd, 1.96 * image_sd, tuple(differences), 654)
    return [Comparison("", POINTS, None, found, **fields)]


def share(finding, trials):
    return np.mean([found in finding for trial in trials for found, _ in trial])


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("seed_sd", [SEED_SD, 1.5])
def test_a_true_null_is_decided_at_most_once_in_twenty(seeds, seed_sd):
    random = np.random.default_rng(0)
    trials = [decide([simulated(random, 0, seeds, seed_sd)]) for _ in range(TRIALS)]
    print(rate := share(("supported", "contradicted"), trials))
    assert 0 < rate <= 0.05


def test_a_family_of_nulls_has_any_verdict_at_most_once_in_twenty():
    random = np.random.default_rng(0)
    trials = [decide([simulated(random, 0, 5) for _ in range(10)]) for _ in range(TRIALS // 8)]
    print(rate := np.mean([any(found != "inconclusive" for found, _ in trial) for trial in trials]))
    assert rate <= 0.05


def test_a_proxy_seldom_denies_an_effect_as_large_as_the_papers():
    random = np.random.default_rng(0)
    trials = [
        decide([simulated(random, 1.57, 3, proxy=True, refuted_below=1.57)]) for _ in range(TRIALS // 4)
    ]
    assert share(("not seen in a proxy",), trials) <= 0.025


@pytest.mark.parametrize(
    ("effect", "seeds", "claims", "least"),
    [(1.57, 3, 1, 0.55), (1.57, 5, 1, 0.85), (1.57, 5, 10, 0.65), (2.49, 3, 1, 0.9), (2.49, 5, 10, 0.95)],
)
def test_power_at_the_papers_effects(effect, seeds, claims, least):
    random = np.random.default_rng(0)
    families = (
        [simulated(random, effect, seeds) for _ in range(claims)] for _ in range(TRIALS // 4 // claims)
    )
    print(power := share(("supported",), map(decide, families)))
    assert power >= least


def test_equal_models_differ_over_images_alone_but_not_over_seeds_too():
    """From pixel counts, through the real bootstrap. Each training has its own luck in each class."""
    random, alone, together = np.random.default_rng(0), [], []
    for _ in range(150):
        true = random.integers(200, 2000, (60, 8)) * (random.random((60, 8)) < 0.5)
        logits = random.normal(0.5, 1, (60, 8)) + random.normal(0, 0.2, (2, 1, 60, 8))
        logits = logits + random.normal(0, 0.15, (2, 3, 1, 8))
        correct = np.rint(true / (1 + np.exp(-logits)))
        a, b = np.stack(np.broadcast_arrays(correct, true, true), axis=-2)
        seeds = tuple(paired_difference(*pair, "miou", "truth") for pair in zip(a, b, strict=True))
        alone.append(seeds[0][1] > 0 or seeds[0][2] < 0)
        value, low, high = paired_difference(a, b, "miou", "truth")
        effect = Effect(value, value - low, high - value, tuple(seed[0] for seed in seeds), 60)
        together.append(decide([[Comparison("", POINTS, None, effect)]])[0][0] != "inconclusive")
    print(np.mean(alone), np.mean(together))
    assert np.mean(alone) > 0.25
    assert np.mean(together) <= 0.05
