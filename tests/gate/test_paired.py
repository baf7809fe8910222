import math

import numpy as np
import pytest

from segrepro.gate.paired import FEWEST_PAIRS, PairedTiming, compare_pairs, median_interval, settled


def test_the_interval_is_the_sign_tests():
    # Of 20 fair coins, at most 2 are heads with a chance of 211 / 2**20, and at most 3 with 1351 / 2**20.
    assert median_interval(range(20)) == (2, 17)
    assert median_interval(range(FEWEST_PAIRS)) == (0, FEWEST_PAIRS - 1)
    assert median_interval([1] * (FEWEST_PAIRS - 1)) == (0, math.inf)


@pytest.mark.parametrize(("slowdown", "grade"), [(1, "passed"), (1.15, "regression"), (1.1, "inconclusive")])
def test_a_machine_whose_speed_swings_threefold_cancels(slowdown, grade):
    random = np.random.default_rng(0)
    machine = random.uniform(1, 3, 200)
    new, old = machine * random.lognormal(0, 0.05, (2, 200)) * (1 + 4 * (random.random((2, 200)) < 0.1))
    assert compare_pairs(slowdown * new, old, 10)["grade"] == grade


@pytest.mark.parametrize(
    ("slowdowns", "grade"),
    [
        ([0], "passed"),
        ([15], "regression"),
        ([8, 7], "passed"),
        ([8, 14, 13, 15], "regression"),
        ([10, 12, 13], "regression"),
        ([10, 10, 10], "inconclusive"),
        ([8, 12, 8, 12], "inconclusive"),
    ],
)
def test_near_the_tolerance_no_one_pair_of_processes_decides(slowdowns, grade):
    noise = np.linspace(0.99, 1.01, 21)
    attempts = [
        PairedTiming(
            "forward", 1, "8x8", "float32", "eager", **compare_pairs(noise + each / 100, noise**0, 10)
        )
        for each in slowdowns
    ]
    assert not any(settled(attempts[:count], 10) for count in range(1, len(attempts)))
    found = settled(attempts, 10)
    assert (found.grade, found.pairs) == (grade, 21 * len(slowdowns))
    assert found.slower_by == pytest.approx(np.median(slowdowns))
