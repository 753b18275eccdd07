"""Simultaneous intervals and bands."""

import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci


@pytest.mark.parametrize("side", ["both", "upper"])
def test_max_t_matches_multivariate_t_quantile(sample_data, side):
    fit = ci.ols("y ~ x + z + c", sample_data[:20], vcov="classical", side=side)
    actual = fit.confint(simultaneous=True)
    limits = (actual.upper - fit.estimate) / fit.std_error
    correlation = fit.covariance / np.outer(fit.std_error, fit.std_error)
    lower_limits = -limits if side == "both" else np.full(5, -np.inf)
    assert_close(
        stats.multivariate_t(shape=correlation, df=15, seed=1).cdf(limits, lower_limit=lower_limits), 0.95, 1e-3
    )
    boundary_interval = actual.confint(1 - actual["z"].p_value)["z"]
    assert_close(boundary_interval.upper, 0, 0, 1e-7)
    assert_results_equal(actual.confint(simultaneous=False), fit)


def test_independent_groups_use_sidak_correction(sample_data):
    proportions = ci.proportion("b", sample_data, by="c")
    assert_results_equal(proportions.confint(simultaneous=True), proportions.confint(0.95 ** (1 / 3)))


@pytest.mark.parametrize("point_count", [500, 6000])
def test_simultaneous_band_matches_working_hotelling(point_count):
    fit = ci.ols("y ~ z", make_sample_data(3000), vcov="classical")
    band = fit.predict({"z": np.tan(np.linspace(-1.57, 1.57, point_count))}).confint(simultaneous=True)
    assert_close((band.upper - band.estimate) / band.std_error, (2 * stats.f.ppf(0.95, 2, 2998)) ** 0.5, 1e-4)
