"""Chains of post-estimation methods and pickling preserve the options and the intervals of a result."""

import pickle

import numpy as np
import pytest
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(300, 25)


def pickle_round_trip(result):
    return pickle.loads(pickle.dumps(result))


def test_transform_applies_simultaneous_adjustment_once():
    fit = ci.logit("b ~ x + z", DATA, by="c")
    simultaneous = fit.confint(simultaneous=True)
    assert_close(simultaneous.exp().upper, np.exp(simultaneous.upper))
    assert_results_equal(simultaneous["east"]["x"].exp(), simultaneous.exp()["east"]["x"])
    assert_results_equal(simultaneous.exp().confint(simultaneous=True), simultaneous.exp(), 1e-3)
    assert_results_equal(simultaneous.exp().confint(simultaneous=False), fit.exp())
    assert_results_equal(simultaneous.exp().compare(), fit.exp().compare())
    assert "95% simultaneous interval" in str(ci.table([simultaneous.exp()]))


def test_pickle_preserves_simultaneous_intervals():
    simultaneous = ci.logit("b ~ x", DATA).confint(method="profile", simultaneous=True)
    assert_results_equal(pickle_round_trip(simultaneous), simultaneous)
    assert "95% simultaneous interval" in str(ci.table([pickle_round_trip(simultaneous)]))
    with pytest.raises(ci.InferenceError, match="pickle"):
        pickle_round_trip(simultaneous).confint(simultaneous=False)


@pytest.mark.parametrize(("interval", "size"), [("observation", 3), ("mean", 6000)])
def test_transformed_band_supports_simultaneous_intervals(interval, size):
    band = ci.ols("y ~ z", DATA).predict({"z": np.linspace(-1, 1, size)}, interval)
    assert_close(band.exp().confint(simultaneous=True).upper, np.exp(band.confint(simultaneous=True).upper))


def test_derive_from_separated_odds_ratio_is_nan():
    with suppress_inference_warnings():
        actual = ci.logit("b ~ x + s", DATA.assign(s=((DATA.b == 0) & (DATA.z > 1)) * 1)).exp().derive("x - s")
    assert np.isnan([actual.std_error, actual.lower, actual.upper]).all()


def test_ratios_reject_test_and_exp():
    odds_ratios = ci.logit("b ~ x", DATA).exp()
    for call, message in [(lambda: odds_ratios.test("x"), "log scale"), (odds_ratios.exp, "ratios already")]:
        with pytest.raises(ci.InferenceError, match=message):
            call()


def test_derive_from_ratio_reports_sample_size_and_method():
    lift = ci.mean("x", DATA, by="arm").compare("ratio").derive("old - 1")
    assert lift.n == len(DATA)
    assert "delta method" in lift.method
    assert "transform() keep their method" in lift.notes[-1]


@pytest.mark.parametrize("cluster", [None, "g"])
def test_explicit_df_is_preserved(cluster):
    assert_close(ci.ols("y ~ x", DATA, by="arm", cluster=cluster, df=5).compare().df, 5)
    assert_close(ci.ols("y ~ x * z", DATA, cluster=cluster, df=5).marginal_effects().df, 5)
    assert np.isinf(ci.mean("y", DATA, "z", by="arm", cluster=cluster).compare().df).all()


def test_pickled_means_support_joint_test():
    means = ci.mean("y", DATA, by="c")
    assert_close(
        pickle_round_trip(means).test("east = north = south").p_value, means.test("east = north = south").p_value
    )
    assert_close(pickle_round_trip(means).compare().covariance, means.compare().covariance)
