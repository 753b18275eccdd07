"""Numerical precision, rank deficiency and separation."""

import pickle
from fractions import Fraction
from functools import partial

import definitions
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies


def solve_exact_least_squares(x, y):
    """Compute the coefficients and classical standard errors in rational arithmetic."""
    x = np.vectorize(Fraction, otypes=[object])(x)
    y = np.vectorize(Fraction, otypes=[object])(y)
    n, p = x.shape
    augmented = np.hstack([x.T @ x, np.eye(p, dtype=int).astype(object)])
    for j in range(p):
        augmented[j] /= augmented[j, j]
        augmented -= np.outer(augmented[:, j] * (np.arange(p) != j), augmented[j])
    beta = augmented[:, p:] @ (x.T @ y)
    variance = ((y - x @ beta) ** 2).sum() / (n - p)
    return beta.astype(float), np.sqrt((variance * augmented[:, p:].diagonal()).astype(float))


@pytest.mark.parametrize(
    ("start", "degree", "noise"), [(0, 5, 1e-9), (0, 5, 1e7), (-9, 9, 1e-3), (1990, 3, 1), (1.7e9, 1, 1)]
)
def test_polynomial_fit_matches_rational_arithmetic(start, degree, noise, blocks):
    rng = np.random.default_rng(degree)
    x = np.vander(start + rng.uniform(0, 7 if start == -9 else 20, 50), degree + 1, increasing=True)
    y = x @ np.abs(x).max(axis=0) ** -0.5 + noise * rng.normal(size=50)
    fit = ci.ols(y, x[:, 1:], vcov="classical")
    beta, expected_errors = solve_exact_least_squares(x, y)
    assert_close(fit.estimate, beta, 1e-10)
    assert_close(fit.std_error, expected_errors, 1e-7)


def test_exact_fit_warns_and_has_zero_standard_errors():
    with pytest.warns(ci.InferenceWarning, match="exact"):
        fit = ci.ols("I(0.1 + 0.3 * x) ~ x", make_sample_data())
    assert_close(fit.estimate, [0.1, 0.3], 1e-14)
    assert (fit.std_error == 0).all()
    assert np.isnan(fit.p_value).all()


@pytest.mark.parametrize(("model", "outcome"), [(ci.ols, "y"), (ci.logit, "b")])
@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("expression", ["2 * x", "0.1 * x - w / 3 + 1e6", "0 * x", "0 * x + 7", "(x + 0.3) - x"])
def test_collinear_column_is_dropped_and_named_in_warning(sample_data, model, outcome, cluster, expression, blocks):
    with pytest.warns(ci.InferenceWarning, match="'extra': collinear"):
        fit = model(
            f"{outcome} ~ x + w + extra + z", sample_data.assign(extra=sample_data.eval(expression)), cluster=cluster
        )
    expected = model(f"{outcome} ~ x + w + z", sample_data, cluster=cluster)
    assert np.isnan(fit["extra"].estimate)
    assert fit.df_residual == 56
    for term in expected.terms:
        assert_results_equal(fit[term], expected[term], 1e-5)


def test_nearly_collinear_columns_are_kept(sample_data):
    nearly_collinear = ci.logit("b ~ x + I(x + 1e-7 * z)", sample_data)
    reference = ci.logit("b ~ x + z", sample_data)
    assert_close(
        [nearly_collinear.estimate[2], nearly_collinear.std_error[2]],
        [1e7 * reference.estimate[2], 1e7 * reference.std_error[2]],
        1e-6,
    )


def test_warm_start_matches_cold_start():
    data = make_sample_data(9000)
    expected = ci.logit("b ~ x + z", data)
    with force_strategies(newton_start="subsample"):
        assert_results_equal(ci.logit("b ~ x + z", data), expected)


@pytest.mark.parametrize("seed", range(60))
def test_separation_matches_full_linear_program(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(14), rng.normal(size=14), rng.integers(0, 2, (14, 2))]
    y = rng.permutation(14) < 5
    signed_design = x * np.where(y, 1, -1)[:, None]
    # Maximize and minimize each coefficient over directions that decrease no row's likelihood.
    can_increase, can_decrease = (
        np.array(
            [
                -linprog(-sign * unit_vector, -signed_design, np.zeros(14), bounds=(-1, 1)).fun > 1e-7
                for unit_vector in np.eye(4)
            ]
        )
        for sign in (1, -1)
    )
    with suppress_inference_warnings():
        fit = ci.logit(y, x[:, 1:])
    assert (np.isposinf(fit.estimate) == (can_increase & ~can_decrease)).all()
    assert (np.isneginf(fit.estimate) == (can_decrease & ~can_increase)).all()
    assert (np.isnan(fit.estimate) == (can_increase & can_decrease)).all()


@pytest.mark.parametrize("options", [{}, {"vcov": "classical"}, {"vcov": "HC0"}, {"cluster": "g"}])
def test_finite_terms_match_fit_on_non_separated_rows(options, blocks):
    data = make_sample_data(150)
    data.loc[data.c == "south", "b"] = 0
    with pytest.warns(ci.InferenceWarning, match=r"Separation.*'c\[T.south\]'"):
        fit = ci.logit("b ~ z + c", data, **options)
    expected = ci.logit("b ~ z + c", data[data.c != "south"], **options)
    assert fit["c[T.south]"].estimate == -np.inf
    assert fit.n == 150
    assert_close(fit.log_likelihood, expected.log_likelihood)
    for term in expected.terms:
        assert_results_equal(fit[term], expected[term], 1e-6)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"vcov": "classical"}])
def test_complete_separation_gives_infinite_estimates(sample_data, options):
    with pytest.warns(ci.InferenceWarning, match="Separation"):
        fit = ci.logit("I(x > 1) ~ x", sample_data, **options)
    assert fit.estimate.tolist() == [-np.inf, np.inf]
    assert np.isnan(fit.lower).all()


@pytest.mark.parametrize("overlap", [1e-2, 1e-4, 1e-6])
def test_small_overlap_is_not_separation(overlap):
    x = np.r_[np.linspace(-2, -0.1, 20), overlap, -overlap, np.linspace(0.1, 2, 20)]
    y = np.arange(42) > 20
    fit = ci.logit(y, x, vcov="classical")
    assert_close(fit.estimate[1], definitions.fit(np.c_[np.ones(42), x], y, np.ones(42), True)[0][1], 1e-7)


@pytest.mark.parametrize("value", [1e8, 3e9, 9999999999, 1e12])
def test_extreme_outlier_is_not_separation(sample_data, value):
    with_outlier = pd.concat([sample_data, sample_data.head(1).assign(z=value, b=1)], ignore_index=True)
    assert_results_equal(
        ci.logit("b ~ z", with_outlier, vcov="HC0", df=9), ci.logit("b ~ z", sample_data, vcov="HC0", df=9), 1e-6
    )


def test_separation_preserves_cluster_count(sample_data):
    with suppress_inference_warnings():
        fit = ci.logit(
            "e ~ I(g > 0)", sample_data.assign(e=(sample_data.g > 0) | (sample_data.index % 2 == 0)), cluster="g"
        )
        grouped = ci.logit("I(z > 0) ~ z", sample_data, by="arm", cluster="g")
    assert (fit.estimate[1], fit.n_clusters) == (np.inf, 9)
    assert np.isnan(pickle.loads(pickle.dumps(grouped)).covariance).all()


def test_invalid_value_in_any_group_raises(sample_data):
    with pytest.raises(ci.InferenceError, match="is nan"):
        ci.ols("y ~ log(v) + scale(x)", sample_data.assign(v=sample_data.w.mask(sample_data.index == 0, -1)), by="arm")


def test_failures_are_isolated_per_group():
    data = make_sample_data(400).assign(part=np.arange(400) // 80, v=lambda data: data.w)
    data.loc[data.part == 1, "b"] = (data.z > 0) * 1
    data.loc[data.part == 2, "v"] = 3.0
    data.loc[data.part == 3, "b"] = 1
    data.loc[399, "part"] = 5
    with suppress_inference_warnings():
        fit = ci.logit("b ~ z + v", data, by="part")
        for group in (0, 1, 2, 4):
            assert_results_equal(fit[group], ci.logit("b ~ z + v", data[data.part == group]), 1e-6)
    assert np.isnan(fit[3].estimate).all()
    assert "same value" in fit[3].notes[0]
    assert "1 row cannot" in fit[5].notes[0]
    assert fit[0].notes == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.ols("y ~ x", data.head(0)), "no rows"),
        (lambda data: ci.ols("y ~ x", data.head(1)), "1 row cannot give 2 estimates"),
        (lambda data: ci.ols("y ~ x + z", data.head(3)), "At least 4"),
        (lambda data: ci.ols("y ~ id", data.assign(id=data.index.astype(str))), "identifier"),
        (lambda data: ci.ols("y ~ x", data.assign(y=0.1)), "same value"),
        (lambda data: ci.logit("b ~ x", data.assign(b=0)), "same value"),
        (lambda data: ci.logit("k ~ x", data), "must be 0 or 1"),
        (lambda data: ci.logit("c ~ x", data), "3 values"),
        (lambda data: ci.ols("y ~ x", data.assign(x=data.x * 1e200)), "Change its units"),
        (lambda data: ci.ols("y ~ x", data.assign(y=data.y * 1e-200)), "Change its units"),
        (lambda data: ci.ols("y ~ x:z", data.assign(x=data.x * 1e90, z=data.z * 1e90)), "too large"),
        (lambda data: ci.ols("y ~ x", data.assign(g=1), cluster="g"), "single cluster"),
        (lambda data: ci.ols("y ~ x", data, by=data.index), "1 row cannot"),
    ],
)
def test_regression_rejects_invalid_data(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)


def make_weighted_linear_data(seed, n):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return {"x": x, "y": x + rng.standard_t(2, n), "w": rng.lognormal(size=n)}


def test_huber_with_oscillating_weighted_scale_converges_to_minimum():
    data = make_weighted_linear_data(142, 20)
    fit = ci.huber("y ~ x", data, weights="w")
    clipped = np.clip(data["y"] - fit.estimate[0] - fit.estimate[1] * data["x"], -1.345 * fit.sigma, 1.345 * fit.sigma)
    assert_close([data["w"] @ clipped, data["w"] * data["x"] @ clipped], 0, atol=1e-7)
    reversed_fit = ci.huber("y ~ x", {name: values[::-1] for name, values in data.items()}, weights="w")
    assert_close(reversed_fit.sigma, fit.sigma, 1e-6)


def test_huber_reports_collapsed_scale():
    with pytest.raises(ci.InferenceError, match="no scale"):
        ci.huber("y ~ x", make_weighted_linear_data(23, 10), weights="w")


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_warm_start_with_corrected_step_matches_cold_start(family):
    data = make_sample_data(60_000)
    warm_start_fit = ci.glm("b ~ x + z", data, family, weights="w")
    with force_strategies(newton_start="constant"):
        assert_results_equal(warm_start_fit, ci.glm("b ~ x + z", data, family, weights="w"), 1e-8)


@pytest.mark.parametrize("fit_model", [partial(ci.huber, "y ~ z"), partial(ci.glm, "count ~ z", family="negbin")])
def test_slowly_converging_groups_match_separate_fits(fit_model):
    data = make_sample_data(3000).assign(part=np.arange(3000) % 150, count=lambda data: np.floor(np.abs(data.y) ** 1.5))
    data.loc[::7, "z"] = np.nan
    with suppress_inference_warnings():
        grouped_fit = fit_model(data, by="part")
        for group in range(0, 150, 3):
            assert_results_equal(grouped_fit[group], fit_model(data[data.part == group]), 1e-5)
