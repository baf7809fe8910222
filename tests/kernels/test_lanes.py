import numpy as np
from numba import njit

from segrepro.kernels._lanes import LANES, exp2, load, store


@njit
def exponentiate(values):
    for i in range(0, len(values), LANES):
        store(values, i, exp2(load(values, i)))


def test_exp2_is_accurate_and_flushes_to_zero():
    powers = np.linspace(-72, 127, 2**16, dtype=np.float32)
    values = powers.copy()
    exponentiate(values)
    np.testing.assert_allclose(values, np.exp2(powers.astype(np.float64)), rtol=3 * 2**-23)

    values = np.resize(np.float32([0, -73, -1e30, -np.inf, np.nan]), LANES)
    exponentiate(values)
    np.testing.assert_array_equal(values[:5], [1, 0, 0, 0, np.nan])
