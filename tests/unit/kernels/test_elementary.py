"""The SIMD exp and log1p kernels, compared with high-precision decimal arithmetic."""

from decimal import Decimal, localcontext

import numba
import numpy as np
import pytest

from confint._src.kernels.elementary import simd_exp, simd_log1p

RNG = np.random.default_rng(0)


def apply_elementwise(function, x):
    return numba.njit(lambda x: np.array([function(value) for value in x]))(x)


@pytest.mark.parametrize(
    ("function", "exact", "x"),
    [
        (simd_exp, Decimal.exp, np.r_[RNG.uniform(-745, 709.78, 1000), RNG.normal(size=1000), 709.78, -745, 0]),
        (simd_log1p, lambda x: (1 + x).ln(), np.r_[RNG.random(1000), 10 ** RNG.uniform(-40, 0, 1000), 0, 1]),
    ],
)
def test_error_is_at_most_one_ulp(function, exact, x):
    with localcontext(prec=80):
        expected = np.array([float(exact(Decimal(value))) for value in x])
    assert (np.abs(apply_elementwise(function, x) - expected) <= np.spacing(expected)).all()


def test_exp_handles_overflow_underflow_and_nan():
    actual = apply_elementwise(simd_exp, np.array([np.nan, np.inf, 1e300, 709.79, -745.2, -1e300, -np.inf]))
    np.testing.assert_array_equal(actual, [np.nan, np.inf, np.inf, np.inf, 0, 0, 0])
