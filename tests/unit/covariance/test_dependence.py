"""Multiway clustering and serial dependence."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from estimator_cases import ESTIMATORS
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(240, 12).assign(
    h=lambda data: np.random.default_rng(1).integers(0, 9, len(data)), t=np.arange(240)
)


@pytest.mark.parametrize("vcov", ["CR0", "CR1", "CR2", "CR3"])
@pytest.mark.parametrize("dimensions", [["g", "h"], ["g", "t"], ["g", "h", "c"]])
def test_multiway_covariance_matches_inclusion_exclusion(vcov, dimensions, blocks):
    fit = ci.ols("y ~ x + z", DATA, cluster=dimensions, vcov=vcov, weights="w")
    expected = 0
    for mask in range(1, 2 ** len(dimensions)):
        selected = [dimension for index, dimension in enumerate(dimensions) if mask >> index & 1]
        component = ci.ols("y ~ x + z", DATA, cluster=DATA.groupby(selected).ngroup(), vcov=vcov, weights="w")
        expected = expected - (-1) ** len(selected) * component.covariance
    assert_close(fit.covariance, expected, 1e-6)
    x = np.c_[[1, 1], DATA[["x", "z"]][:2]]
    assert_close(fit.predict(DATA[:2]).std_error ** 2, np.diag(x @ expected @ x.T), 1e-6)
    assert vcov == "CR2" or (fit.df == DATA[dimensions].nunique().min() - 1).all()


@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_multiway_default_is_at_least_as_wide_as_one_way(estimator):
    with suppress_inference_warnings():
        two_way = estimator(DATA, cluster=["g", "h"])
        for dimension in "gh":
            one_way = estimator(DATA, cluster=dimension)
            assert np.all(two_way.upper - two_way.lower >= (one_way.upper - one_way.lower) * (1 - 1e-9))
            assert_results_equal(one_way.with_vcov(cluster=[DATA.g, DATA.h]), two_way)


def test_mean_reports_hac_lags():
    assert "4 lags" in ci.mean("y", DATA, time="t", vcov="HAC", lags=4).method


def test_nested_cluster_dimension_is_redundant():
    assert_results_equal(
        ci.ols("y ~ x", DATA.assign(i=DATA.g * 9 + DATA.h), cluster=["g", "i"]), ci.ols("y ~ x", DATA, cluster="g")
    )


def test_negative_variance_gives_nan():
    data = pd.DataFrame({"a": np.arange(36) // 6, "b": np.arange(36) % 6})
    data["y"] = (-1.0) ** (data.a + data.b) + 0.01 * data.a
    with pytest.warns(ci.InferenceWarning, match="negative"):
        assert np.isnan(ci.mean("y", data, cluster=["a", "b"], vcov="CR1").std_error)
    assert_close(ci.mean("y", data, cluster=["a", "b"]).std_error, ci.mean("y", data, cluster="a").std_error)


def compute_bartlett_covariance(fit, data, steps, lags):
    x = np.c_[np.ones(len(data)), data.x]
    scores = x * fit.residuals()[:, None]
    bread = np.linalg.inv(x.T @ x)
    weights = np.maximum(1 - np.abs(np.subtract.outer(steps, steps)) / (lags + 1), 0)
    return bread @ scores.T @ weights @ scores @ bread


@pytest.mark.parametrize("lags", [0, 3, 500])
@pytest.mark.parametrize("periods", [50, 1000])
def test_hac_matches_definition_with_gaps_ties_and_unsorted_rows(periods, lags, blocks):
    data = DATA.assign(t=np.random.default_rng(0).integers(0, periods, len(DATA)))
    with suppress_inference_warnings():
        fit = ci.ols("y ~ x", data, vcov="HAC", time="t", lags=lags)
    assert any("towards zero" in note for note in fit.notes) == (lags >= periods / 2)
    assert any("add cluster=" in note for note in fit.notes) == (periods == 50)
    expected = compute_bartlett_covariance(fit, data, data.t.to_numpy(), lags)
    assert_close(fit.covariance, expected)
    assert_close(fit.derive("x + Intercept").std_error ** 2, expected.sum())
    assert_close(pickle.loads(pickle.dumps(fit)).predict({"x": [1]}).std_error ** 2, expected.sum())
    assert (fit.df == data.t.nunique() - 1).all()


STEPS = np.delete(np.arange(243), [50, 51, 170])
MONTHS = pd.date_range("2001-01-31", periods=243, freq="ME")[STEPS]
WEEKDAYS = pd.bdate_range("2020-01-01", periods=243)[STEPS]
TIMES = {
    "5": 1000 + 5 * STEPS,
    "0.0833": (1950 + STEPS / 12).round(3),
    "1 month": MONTHS,
    "1 month ": MONTHS.strftime("%Y%m").astype(int),
    "1 month  ": MONTHS.strftime("%b %Y"),
    "3 months": pd.period_range("1950Q1", periods=243, freq="Q")[STEPS],
    "3 months ": pd.period_range("1950Q1", periods=243, freq="Q")[STEPS].astype(str),
    "3 months  ": pd.period_range("1950Q1", periods=243, freq="Q")[STEPS].strftime("Q%q %Y"),
    "1 weekday   ": WEEKDAYS.tz_localize("Asia/Tokyo").astype(str),
    "1 weekday    ": WEEKDAYS.strftime("%d%b%Y"),
    "1 weekday": WEEKDAYS,
    "1 weekday ": WEEKDAYS.strftime("%d/%m/%Y"),
    "1 weekday  ": WEEKDAYS.date,
    "1 week": pd.date_range("2020-01-01", periods=243, freq="W")[STEPS],
    "1 day": pd.date_range("2020-01-01", periods=243, tz="Europe/Paris")[STEPS],
    "3600 seconds": pd.date_range("2020-03-25", periods=243, freq="h", tz="Europe/Paris")[STEPS],
}


@pytest.mark.parametrize("unit", TIMES)
def test_time_representations_match_integer_steps(unit):
    data = DATA.assign(when=TIMES[unit], step=STEPS).sample(frac=1, random_state=0)
    for options in ({"vcov": "HAC", "lags": 4}, {"vcov": "HAC"}, {}):
        fit = ci.ols("y ~ x", data, time="when", **options)
        assert_results_equal(fit, ci.ols("y ~ x", data, time="step", **options))
        assert not options or fit.method.endswith(f"steps of {unit.strip()}")


def test_polars_dates_match_integer_steps():
    data = pl.from_pandas(DATA.assign(when=WEEKDAYS)).with_columns(pl.col("when").cast(pl.Date))
    assert_results_equal(
        ci.mean("y", data, time="when", vcov="HAC", lags=3), ci.mean("y", DATA, time=STEPS, vcov="HAC", lags=3)
    )


def test_default_time_covariance_matches_block_jackknife():
    assert_results_equal(ci.ols("y ~ x", DATA, time="t"), ci.ols("y ~ x", DATA, cluster=DATA.t * 9 // 240))
    assert_results_equal(
        ci.ols("y ~ x", DATA, time="t", cluster="g"), ci.ols("y ~ x", DATA, cluster=[DATA.g, DATA.t * 9 // 240])
    )
    assert_results_equal(
        ci.ols("y ~ x", DATA, time="t", by="arm")["old"], ci.ols("y ~ x", DATA[DATA.arm == "old"], time="t")
    )


def test_automatic_bandwidth_adapts_to_autocorrelation():
    noise = np.random.default_rng(0).normal(size=2000)
    autocorrelated = np.convolve(noise, 0.8 ** np.arange(50))[:2000]
    fits = [ci.mean(y, time=np.arange(2000), vcov="HAC") for y in (noise, autocorrelated)]
    assert_close([fit.std_error for fit in fits], np.array([1, 5]) / 2000**0.5, 0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"time": "t", "vcov": "HAC", "lags": 5},
        {"time": "t"},
        {"cluster": ["g", "h"]},
        {"cluster": ["g", "h"], "vcov": "CR0"},
    ],
)
def test_group_comparison_matches_joint_regression(options):
    actual = ci.mean("y", DATA, by="arm", **options).compare()["old"]
    joint = ci.ols("y ~ arm", DATA, **options)["arm[T.old]"]
    assert_close(actual.std_error, joint.std_error, 1e-6)


@pytest.mark.parametrize("vcov", ["CR0", "CR3"])
def test_grouped_covariance_matches_joint_regression(vcov):
    data = make_sample_data(2400, 40).assign(h=np.arange(2400) % 37)
    actual = ci.ols("y ~ x", data, by="arm", cluster=["g", "h"], vcov=vcov)
    joint = ci.ols("y ~ 0 + arm + arm:x", data, cluster=["g", "h"], vcov=vcov)
    assert_close(actual.covariance, joint.covariance[np.ix_([0, 2, 1, 3], [0, 2, 1, 3])], 1e-6)
    terms = [f"`{term}`" for term in joint.terms]
    expected = joint.test(f"{terms[0]} = {terms[1]}", f"{terms[2]} = {terms[3]}")
    assert_close(actual.compare().test("Intercept", "x").statistic, expected.statistic, 1e-6)


def test_consecutive_groups_use_separate_time_blocks():
    data = DATA.assign(era=DATA.t // 20, when=DATA.t // 2, side=DATA.t % 2)
    actual = ci.mean("y", data, by="era", time="t")
    assert_close(actual.compare().std_error, np.hypot(actual.std_error[1:], actual.std_error[0]))
    assert_results_equal(pickle.loads(pickle.dumps(actual)).compare(), actual.compare())
    assert actual[3].n_clusters == 8
    within = ci.mean("y", data, by=["era", "side"], time="when").compare(reference={"side": 0})
    subset_comparison = ci.mean("y", data[data.era == 0], by="side", time="when").compare()
    assert_close([within.std_error[0], within.df[0]], [subset_comparison.std_error[0], subset_comparison.df[0]])


def test_block_bootstrap_resamples_consecutive_periods():
    data = DATA.sample(frac=1, random_state=0)
    actual = ci.mean("y", data, time="t").bootstrap(method="percentile", resamples=199, seed=1, block=7)
    expected = ci.bootstrap(np.mean, DATA.y.to_numpy(), "percentile", 199, seed=1, block=7)
    assert_close([actual.lower, actual.upper], [expected.lower, expected.upper])
    assert "studentized" in ci.ols("y ~ x", data, time="t").bootstrap(resamples=99, seed=1).method


def test_two_way_bootstrap_resamples_both_dimensions():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.arange(900) // 30, "b": np.arange(900) % 30})
    row_effects = rng.normal(size=30)
    column_effects = rng.normal(size=30)
    data["y"] = row_effects[data.a] + column_effects[data.b]
    fit = ci.mean("y", data, cluster=["a", "b"])
    for method in ("bca", "studentized"):
        assert_close(
            fit.bootstrap(method=method, resamples=499, seed=1).std_error,
            ((row_effects.var() + column_effects.var()) / 30) ** 0.5,
            0.1,
        )
    with suppress_inference_warnings():
        simulation = fit.simulate(10, 300, seed=1)
    assert_close(simulation.std_error, simulation.sd, 0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vcov": "HAC"}, "needs time="),
        ({"time": "t", "lags": 3}, "without vcov='HAC'"),
        ({"time": "t", "vcov": "HC1"}, "cannot be used with time="),
        ({"time": "t", "vcov": "HAC", "lags": 1.5}, "whole number"),
        ({"time": ["t", "g"]}, "takes one column"),
        ({"time": "c"}, "not all dates"),
        ({"time": "x", "vcov": "HAC"}, "not evenly spaced"),
        ({"time": [f"0{1 + index % 9}/1{index % 3}/2020" for index in range(240)]}, "day or the month"),
        ({"time": np.zeros(240)}, "single cluster"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols("y ~ x", DATA, **options)


def test_short_blocks_and_ambiguous_gaps_add_notes():
    assert any("under 8 periods" in note for note in ci.mean("y", DATA[:24], time="t").notes)
    assert not any("under 8 periods" in note for note in ci.mean("y", DATA, time="t").notes)
    quarters = 19001 + DATA.t // 4 * 10 + DATA.t % 4
    assert any("count as gaps" in note for note in ci.mean("y", DATA, time=quarters, vcov="HAC", lags=4).notes)


def test_two_way_collinear_term_emits_only_collinearity_warning():
    with pytest.warns(ci.InferenceWarning, match="collinear"):
        fit = ci.ols("y ~ x + I(2 * x)", DATA, cluster=["g", "h"], by="arm")
    assert_close(fit.covariance[1, 1], fit.std_error[1] ** 2)
