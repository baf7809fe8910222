import math

import numpy as np
import pytest

from segrepro.gate.paired import FEWEST_PAIRS, compare_pairs, median_interval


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
