"""Profile likelihood intervals."""

import pickle

import numpy as np
import pytest
from scipy import optimize, stats
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci


@pytest.mark.parametrize(("outcome", "family"), [("b", "binomial"), ("k", "poisson")])
def test_profile_limits_match_likelihood_ratio_threshold(sample_data, outcome, family, blocks):
    fit = ci.glm(f"{outcome} ~ x + z", sample_data, family, vcov="classical")
    actual = fit.confint(method="profile")["x"]

    def compute_likelihood_ratio(value):
        return 2 * (
            fit.log_likelihood
            - ci.glm(f"{outcome} ~ z", sample_data, family, offset=value * sample_data.x).log_likelihood
        )

    assert_close(
        [compute_likelihood_ratio(actual.lower), compute_likelihood_ratio(actual.upper)],
        [stats.chi2.ppf(0.95, 1)] * 2,
        1e-7,
    )
    assert_close(actual.p_value, stats.chi2.sf(compute_likelihood_ratio(0.0), 1), 1e-6)


@pytest.mark.parametrize("options", [{"vcov": "classical"}, {}, {"cluster": "g", "side": "lower"}, {"by": "arm"}])
def test_ols_profile_interval_matches_wald(sample_data, options):
    fit = ci.ols("y ~ x + z", sample_data, **options)
    actual = fit.confint(method="profile")
    assert_results_equal(actual, fit, 1e-6)
    assert_close(actual.p_value, fit.p_value, 1e-6)
    assert_results_equal(pickle.loads(pickle.dumps(actual)), actual)


def test_exponential_scale_profile_matches_definition():
    x = np.random.default_rng(1).exponential(3, 6)
    actual = ci.mle(stats.expon, x, fixed={"loc": 0}, vcov="classical").confint(method="profile")["scale"]

    def compute_excess_deviance(scale):
        return 12 * (np.log(scale / x.mean()) + x.mean() / scale - 1) - stats.chi2.ppf(0.95, 1)

    assert_close(
        [actual.lower, actual.upper],
        [optimize.brentq(compute_excess_deviance, *bracket) for bracket in ((0.01, x.mean()), (x.mean(), 99))],
        1e-6,
    )
    with pytest.raises(ci.InferenceError, match="needs a likelihood"):
        ci.huber("y ~ x", make_sample_data()).confint(method="profile")
