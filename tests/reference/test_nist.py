"""Nonlinear least squares matches the certified values of NIST's Statistical Reference Datasets."""

from support import assert_close

import confint as ci


def test_nls_matches_nist_misra1a_certified_values():
    """Use Misra1a from NIST's Statistical Reference Datasets, with the distant starting values."""
    y = [10.07, 14.73, 17.94, 23.93, 29.61, 35.18, 40.02, 44.82, 50.76, 55.05, 61.01, 66.40, 75.47, 81.78]
    x = [77.6, 114.9, 141.1, 190.8, 239.9, 289.0, 332.8, 378.4, 434.8, 477.3, 536.8, 593.1, 689.1, 760.0]
    fit = ci.nls("y ~ b1 * (1 - exp(-b2 * x))", {"y": y, "x": x}, {"b1": 500, "b2": 1e-4}, vcov="classical")
    assert_close(
        [*fit.estimate, *fit.std_error], [2.3894212918e2, 5.5015643181e-4, 2.7070075241, 7.2668688436e-6], 1e-8
    )
    assert_close([fit.sigma, fit.df_residual], [1.0187876330e-1, 12])
