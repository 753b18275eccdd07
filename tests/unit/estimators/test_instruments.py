"""Two-stage least squares matches its definition, and Anderson-Rubin intervals invert their test."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from definitions import robust
from scipy import stats
from support import assert_close, assert_results_equal, suppress_inference_warnings

import confint as ci


def make_iv_data(strength, row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(row_count, 5)), columns=["a", "b", "c", "x", "v"])
    data["g"] = rng.integers(0, 20, row_count)
    data["w"] = rng.uniform(0.5, 2, row_count)
    data["t"] = np.arange(row_count)
    data["arm"] = np.arange(row_count) % 2
    data["p"] = 3 + strength * (data.a + data.b) + data.x + data.v
    data["q"] = data.c - data.a + rng.normal(size=row_count)
    return data.assign(
        y=1 + 2 * data.p - data.x + 0.8 * data.v + 0.6 * rng.normal(size=row_count) * (0.5 + np.abs(data.a))
    )


@pytest.mark.parametrize("vcov", ["calibrated", "HC0", "HC1", "HC3", "CR1", "CR2", "classical"])
def test_two_stage_least_squares_matches_definition(vcov, blocks):
    data = make_iv_data(1.0)
    is_clustered = vcov.startswith("CR")
    fit = ci.iv("y ~ x + [p + q ~ a + b + c]", data, vcov=vcov, weights="w", cluster="g" if is_clustered else None)
    x = np.c_[np.ones(200), data[["x", "p", "q"]]]
    z = np.c_[np.ones(200), data[["x", "a", "b", "c"]]]
    w = data.w.to_numpy()
    fitted = z @ np.linalg.solve(z.T * w @ z, z.T * w @ x)
    beta = np.linalg.solve(fitted.T * w @ x, fitted.T * w @ data.y)
    residuals = data.y.to_numpy() - x @ beta
    if vcov == "classical":
        expected = w @ residuals**2 / 196 * np.linalg.inv(fitted.T * w @ fitted)
    else:
        expected = robust(vcov, fitted, -w * residuals, w, data.g if is_clustered else None, weights=w)[0]
    assert_close(fit.estimate, beta)
    assert_close(fit.residuals(), residuals)
    assert_close(fit.covariance, expected, 1e-6)
    assert_close(fit.predict(data).estimate, x @ beta)


@pytest.mark.parametrize(
    "options",
    [{"vcov": "classical"}, {"vcov": "HC1"}, {"vcov": "CR1", "cluster": "g"}, {"vcov": "HAC", "time": "t", "lags": 3}],
)
@pytest.mark.parametrize("instruments", [["a"], ["a", "b"]])
def test_anderson_rubin_interval_inverts_test(instruments, options):
    data = make_iv_data(0.35)
    instrument_terms = " + ".join(instruments)
    fit = ci.iv(f"y ~ x + [p ~ {instrument_terms}]", data, method="anderson-rubin", null=1.5, **options)

    def run_instrument_test(outcome):
        return ci.ols(f"u ~ x + {instrument_terms}", data.assign(u=outcome), **options).test(*instruments)

    assert_close(
        [run_instrument_test(data.y - value * data.p).p_value for value in (fit["p"].lower, fit["p"].upper)], 0.05, 1e-6
    )
    assert_close(fit["p"].p_value, run_instrument_test(data.y - 1.5 * data.p).p_value, 1e-5)
    assert_close(fit.first_stage_f, run_instrument_test(data.p).statistic)
    assert_results_equal(pickle.loads(pickle.dumps(fit)).confint(0.9), fit.confint(0.9))


def test_default_interval_contains_wald_and_anderson_rubin_unless_strong():
    fit = ci.iv("y ~ x + [p ~ a]", make_iv_data(0.25))
    with suppress_inference_warnings():
        intervals = [fit.confint(method=method)["p"] for method in ("wald", "anderson-rubin")]
    assert_close(
        [fit["p"].lower, fit["p"].upper],
        [min(interval.lower for interval in intervals), max(interval.upper for interval in intervals)],
    )
    assert_results_equal(fit.derive("x + 0"), fit["x"], 1e-5)
    strong_fit = ci.iv("y ~ x + [p ~ a + b]", make_iv_data(2.0))
    assert_results_equal(strong_fit, strong_fit.confint(method="wald"))


def test_irrelevant_instruments_give_unbounded_interval():
    fit = ci.iv("y ~ x + [p ~ c]", make_iv_data(0.0))
    assert (fit["p"].lower, fit["p"].upper) == (-np.inf, np.inf)
    assert fit.derive("2 * p").upper == fit.marginal_effects()["p"].upper == np.inf
    for operation in (lambda: fit.test("p"), lambda: fit.predict(make_iv_data(0.0)), fit.bootstrap):
        with pytest.raises(ci.InferenceError, match="falsely precise"):
            operation()
    with pytest.warns(ci.InferenceWarning, match="weak"):
        fit.with_vcov("HC1")


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"cluster": ["g", "arm"]}, {"vcov": "HC1", "counts": "k"}])
def test_absorbed_factors_and_groups_match_explicit_fits(options):
    data = make_iv_data(0.5).assign(k=lambda data: data.t % 3 + 1, half=lambda data: data.t // 100)
    with suppress_inference_warnings():
        actual, expected = (ci.iv(f"y ~ x + [p ~ a + b] {suffix}", data, **options) for suffix in ("| g", "+ C(g)"))
        assert_results_equal(actual["p"], expected["p"], 1e-5)
        assert_close(actual.first_stage_f, expected.first_stage_f, 1e-6)
        assert_results_equal(
            ci.iv("y ~ x + [p ~ a]", data, by="half", **options)[1],
            ci.iv("y ~ x + [p ~ a]", data[100:], **options),
            1e-6,
        )


def test_bootstrap_refits_both_stages():
    data = make_iv_data(1.0)
    actual = ci.iv("y ~ [p ~ a]", data)["p"].bootstrap(method="percentile", resamples=99, seed=1)
    expected = ci.bootstrap(
        lambda resample: resample.y.cov(resample.a) / resample.p.cov(resample.a), data, "percentile", 99, seed=1
    )
    assert_close([actual.lower, actual.upper], [expected.lower, expected.upper])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + p", "names no instruments"),
        ("y ~ x + [p + q ~ a]", "an instrument for each"),
        ("y ~ p + [p ~ a]", "is endogenous"),
        ("y ~ [p ~ a] + [q ~ b]", "one part in square brackets"),
        ("y ~ x * [p ~ a]", "one part in square brackets"),
        ("y ~ x + [p ~ x]", "an instrument for each"),
    ],
)
def test_iv_rejects_invalid_formula(formula, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.iv(formula, make_iv_data(1.0))
    with pytest.raises(ci.InferenceError, match="for iv"):
        ci.ols("y ~ [p ~ a]", make_iv_data(1.0))


def test_multiple_endogenous_regressors_use_conditional_tests():
    data = make_iv_data(0.3)
    fit = ci.iv("y ~ x + [p + q ~ a + b + c]", data, vcov="classical", method="guarded")
    exogenous = np.c_[np.ones(200), data.x]
    y, p, q, *z = (
        column - exogenous @ np.linalg.lstsq(exogenous, column)[0]
        for column in data[["y", "p", "q", *"abc"]].to_numpy().T
    )
    basis = np.linalg.qr(np.array(z).T)[0]

    def compute_f_statistic(outcome):
        residuals = outcome - q * np.linalg.lstsq(basis.T @ q[:, None], basis.T @ outcome)[0]
        explained = np.sum((basis.T @ residuals) ** 2)
        return explained / 2 / ((residuals @ residuals - explained) / 195)

    assert_close(fit.first_stage_f, compute_f_statistic(p))
    assert_close(stats.f.sf(compute_f_statistic(y - fit["p"].lower * p), 2, 195), 0.05, 1e-5)
    assert_results_equal(fit.derive("q + 0"), fit["q"], 1e-5)
    with suppress_inference_warnings():
        assert_results_equal(
            ci.iv("y ~ x + [p + I(2 * p) ~ a + b]", data)["p"], ci.iv("y ~ x + [p ~ a + b]", data)["p"], 1e-6
        )
    assert_results_equal(
        ci.iv("y ~ [p + q ~ a + b + c]", data, by="arm")[1], ci.iv("y ~ [p + q ~ a + b + c]", data[1::2]), 1e-6
    )
    assert ci.iv("y ~ x + [p + q ~ b + c]", make_iv_data(0.0))["p"].upper == np.inf


def test_weak_group_gives_unbounded_derived_interval():
    data = pd.concat([make_iv_data(0.0).assign(arm=0), make_iv_data(2.0, seed=1).assign(arm=1)])
    assert (ci.iv("y ~ x + [p ~ a]", data, by="arm").compare().derive("2 * p").upper == np.inf).all()


def make_many_instrument_model(instrument_count, strength, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(instrument_count, 200))
    v = rng.normal(size=200)
    data = {f"z{index}": column for index, column in enumerate(z)}
    formula = f"y ~ [x ~ {' + '.join(data)}]"
    return formula, data | {
        "x": strength * z.sum(axis=0) + v,
        "y": 0.9 * v + 0.44 * rng.normal(size=200),
        "t": np.arange(200),
    }


@pytest.mark.parametrize(("instrument_count", "strength"), [(7, 0.07), (8, 0.07), (11, 1.0)])
def test_first_stage_f_is_stable_with_few_time_blocks(instrument_count, strength):
    for seed in range(3):
        fit = ci.iv(*make_many_instrument_model(instrument_count, strength, seed), time="t")
        assert (
            0.5
            < fit.first_stage_f / ci.iv(*make_many_instrument_model(instrument_count, strength, seed)).first_stage_f
            < 2
        )


def test_note_names_absorbed_instrument():
    assert any("instrument 'g'" in note for note in ci.iv("y ~ [p ~ a + g] | g", make_iv_data(1.0)).notes)


def test_cluster_level_instruments_use_unclustered_first_stage_f():
    data = make_iv_data(0.0, 2000).assign(p=lambda data: data.p + data.g % 5)
    fit = ci.iv("y ~ x + [p ~ C(g)]", data, cluster="g")
    assert_close(fit.first_stage_f, ci.iv("y ~ x + [p ~ C(g)]", data).first_stage_f)
    assert np.isfinite(fit["p"].upper)
    assert any("as if rows were independent" in note for note in fit.notes)


@pytest.mark.parametrize("iv_terms", ["p + p:arm ~ a + a:arm", "p:C(arm) ~ a:C(arm)", "p:C(arm) ~ (a + b):C(arm)"])
@pytest.mark.parametrize("vcov", ["calibrated", "HC1"])
def test_interacted_endogenous_regressor_has_finite_interval(iv_terms, vcov):
    data = make_iv_data(1.0, 1000)
    formula = f"y ~ arm + x + [{iv_terms}]"
    fit = ci.iv(formula, data, vcov=vcov)
    assert 0.3 < fit.first_stage_f / ci.iv(formula, data, vcov="classical").first_stage_f < 3
    assert np.isfinite(fit.upper).all()


def make_weak_instrument_data():
    generator = np.random.default_rng(3)
    z, w, control, error = generator.normal(size=(4, 200))
    x = 0.08 * z + error + 0.3 * generator.normal(size=200)
    return pd.DataFrame(
        {"y": x + 0.6 * z + 2 * error, "x": x, "z": z, "w": w, "control": control, "g": np.arange(200) % 40}
    )


@pytest.mark.parametrize("instruments", ["z", "z + w"])
@pytest.mark.parametrize("options", [{"vcov": "classical"}, {"vcov": "CR0", "cluster": "g"}])
def test_anderson_rubin_p_value_is_reduced_form_test(instruments, options):
    data = make_weak_instrument_data()
    for null in (0, 3):
        with suppress_inference_warnings():
            fit = ci.iv(f"y ~ control + [x ~ {instruments}]", data, method="anderson-rubin", null=null, **options)
        reduced_form = ci.ols(f"I(y - {null} * x) ~ control + {instruments}", data, **options)
        assert_close(fit["x"].p_value, reduced_form.test(*instruments.split(" + ")).p_value, 1e-6)


def test_note_gives_both_rays_of_anderson_rubin_set():
    data = make_weak_instrument_data()
    fit = ci.iv("y ~ [x ~ z]", data, method="anderson-rubin", vcov="HC1").confint(0.99)
    assert (fit["x"].lower, fit["x"].upper) == (-np.inf, np.inf)
    for limit in re.search(r"set is -inf to (\S+) and (\S+) to inf", " ".join(fit.notes)).groups():
        assert_close(ci.ols(f"I(y - {limit} * x) ~ z", data, vcov="HC1")["z"].p_value, 0.01, 0.01)


@pytest.mark.parametrize("method", ["guarded", "anderson-rubin"])
def test_single_term_test_matches_coefficient_p_value(method):
    data = make_weak_instrument_data()
    data = data.assign(x=data.x + 0.25 * data.z + data.control)
    fit = ci.iv("y ~ control + [x ~ z]", data, method=method)
    assert 10 < fit.first_stage_f < 100
    for term in ("control", "x"):
        assert_close(fit.test(term).p_value, fit[term].p_value, 1e-6)
