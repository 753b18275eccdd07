"""`minimize` and `solve` match built-in estimators and definitions, and reject invalid input."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_results_equal
from user_losses import LINEAR_START, compute_logistic_loss, compute_squared_loss, evaluate_normal_equations

import confint as ci
from confint._src.base.strategies import force_strategies


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"counts": "k"}, {"cluster": "g", "vcov": "CR2"}, {"by": "arm", "cluster": "g"}]
)
def test_squared_loss_matches_ols(sample_data, options, use_cache, blocks):
    sample_data.loc[0, "y"] = np.nan
    sample_data.loc[1, "z"] = np.nan  # The loss does not read column z.
    strategies = {"caches_cluster_factors": use_cache, "score_cache_capacity": 10**6 * use_cache}
    with force_strategies(**(strategies if "cluster" in options else {})):
        actual = ci.minimize(compute_squared_loss, sample_data, LINEAR_START, **options)
    expected = ci.ols("y ~ x", sample_data, **options)
    assert_results_equal(actual, expected, 1e-5)
    assert_close(actual.covariance, expected.covariance, 1e-6)
    assert actual.n == expected.n


def test_minimize_accepts_vector_parameters_and_arrays(sample_data):
    data = {
        "y": sample_data.y,
        "X": np.c_[np.ones(60), sample_data.x, sample_data.z],
        "unused": np.full((60, 2), np.nan),
    }
    fit = ci.minimize(lambda theta, row: (row["y"] - row["X"] @ theta["beta"]) ** 2, data, {"beta": np.zeros(3)})
    assert fit.terms == ("beta[0]", "beta[1]", "beta[2]")
    assert_results_equal(fit, ci.ols("y ~ x + z", sample_data), 1e-6)
    assert_results_equal(
        ci.minimize(lambda theta, x: (x - theta["m"]) ** 2, sample_data.y, {"m": 0})["m"], ci.mean(sample_data.y), 1e-6
    )


@pytest.mark.parametrize("cluster", [None, "g"])
def test_solve_covariance_matches_one_step_jackknife(sample_data, cluster):
    def evaluate_instrumented_equations(theta, row):
        return (row["y"] - theta["a"] - theta["b"] * row["x"]) * jnp.array([1, jnp.sqrt(row["x"])])

    def compute_iv_estimate(rows):
        z = np.c_[np.ones(len(rows)), np.sqrt(rows.x)]
        return np.linalg.solve(z.T @ np.c_[np.ones(len(rows)), rows.x], z.T @ rows.y)

    unit_ids = sample_data.g if cluster else sample_data.index
    jackknife_differences = np.array(
        [
            compute_iv_estimate(sample_data[unit_ids != unit_id]) - compute_iv_estimate(sample_data)
            for unit_id in unit_ids.unique()
        ]
    )
    unit_count = unit_ids.nunique()
    fit = ci.solve(evaluate_instrumented_equations, sample_data, LINEAR_START, cluster=cluster)
    assert_close(fit.covariance, jackknife_differences.T @ jackknife_differences * (unit_count - 1) / unit_count, 1e-7)
    assert (fit.df == unit_count - 1).all()
    bread = np.linalg.inv(fit.hessian)
    assert_close(bread @ fit.score_covariance @ bread.T, fit.with_vcov("CR0" if cluster else "HC0").covariance, 1e-7)


@pytest.mark.parametrize("vcov", ["calibrated", "HC0"])
def test_unit_leverage_parameter_has_nan_std_error(sample_data, vcov):
    def compute_residual(theta, row):
        return row["y"] - theta["a"] - theta["b"] * row["solo"]

    sample_data["solo"] = sample_data.index == 3
    for estimator, function in [
        (ci.minimize, lambda *arguments: compute_residual(*arguments) ** 2),
        (ci.solve, lambda theta, row: [compute_residual(theta, row), compute_residual(theta, row) * row["solo"]]),
    ]:
        with pytest.warns(ci.InferenceWarning, match="'b': a single row"):
            fit = estimator(function, sample_data, LINEAR_START, vcov=vcov)
        assert np.isnan(fit.std_error).tolist() == [False, True]


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda theta, row: (row["y"] - theta["a"] * theta["b"] * row["x"]) ** 2, "flat along 'a', 'b'"),
        (lambda theta, row: (row["y"] - (theta["a"] + theta["b"]) * row["x"]) ** 2, "flat along 'a', 'b'"),
        (lambda theta, row: (row["y"] - theta["a"]) ** 2 + 0 * theta["b"], "flat along 'b'"),
        (lambda theta, row: (row["y"] - theta["a"]) ** 2 + theta["b"] ** 4, "flat along 'b'"),
        (lambda theta, row: (row["y"] - theta["a"]) ** 2 + theta["b"] * row["x"], "flat|No minimum"),
        (lambda theta, row: -((row["y"] - theta["a"] - theta["b"] * row["x"]) ** 2), "flat|No minimum"),
        (lambda theta, row: compute_logistic_loss(theta, {"z": row["z"], "b": row["z"] > 0}), "flat|No minimum"),
        (
            lambda theta, row: compute_logistic_loss(
                theta, {"z": row["z"] > 1, "b": jnp.maximum(row["b"], row["z"] > 1)}
            ),
            "flat along .*'b'",
        ),
        (lambda theta, row: jnp.abs(row["y"] - theta["a"] - theta["b"] * row["x"]), "non-differentiable"),
        (lambda theta, row: compute_squared_loss(theta, row) + jnp.abs(row["y"] - theta["a"]), "non-differentiable"),
        (lambda theta, row: jnp.log(theta["a"] - 5) + compute_squared_loss(theta, row), "not finite"),
        (lambda theta, row: np.exp(compute_squared_loss(theta, row)), "jnp.exp"),
        (lambda theta, row: math.exp(compute_squared_loss(theta, row)), "jnp.exp"),
        (lambda theta, row: compute_squared_loss(theta, row) if row["y"] > 0 else 0, "jnp.where"),
        (lambda theta, row: compute_squared_loss(theta, row) + row.z, r"Write \['z'\]"),
        (lambda theta, row: compute_squared_loss(theta, row) + row["Z"], "Did you mean 'z'"),
        (lambda theta, row: compute_squared_loss(theta, row) + row["c"], "holds labels"),
        (lambda theta, row: compute_squared_loss(theta, row) + theta["c"], "no parameter 'c'"),
        (lambda theta, row: (row["y"] - theta["a"]) ** 2, "never reads 'b'"),
        (lambda theta, row: [compute_squared_loss(theta, row), 1], "2 numbers"),
    ],
)
def test_minimize_rejects_invalid_loss(sample_data, loss, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.minimize(loss, sample_data, {"a": 1.0, "b": 0.5})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.solve(lambda theta, row: [0.5 - (row["y"] <= theta["a"])], data, {"a": 0}), "step functions"),
        (
            lambda data: ci.solve(
                lambda theta, row: [row["y"] - theta["a"], (row["y"] <= theta["a"]) - theta["b"]], data, LINEAR_START
            ),
            "step functions",
        ),
        (
            lambda data: ci.solve(lambda theta, row: [row["y"] - theta["a"] - theta["b"]] * 2, data, LINEAR_START),
            "along 'a', 'b'",
        ),
        (
            lambda data: ci.solve(lambda theta, row: [row["x"] + theta["a"] ** 2], data, {"a": 1}),
            "No solution|barely change",
        ),
        (
            lambda data: ci.solve(lambda theta, row: [row["y"] - theta["a"] - theta["b"]], data, LINEAR_START),
            "1 equations for 2",
        ),
        (lambda data: ci.solve(evaluate_normal_equations, data, LINEAR_START, vcov="HC2"), "HC2"),
        (lambda data: ci.solve(evaluate_normal_equations, data, LINEAR_START, df="satterthwaite"), "satterthwaite"),
        (lambda data: ci.minimize(compute_squared_loss, data, LINEAR_START, vcov="classical"), "classical"),
        (lambda data: ci.minimize(compute_squared_loss, data, LINEAR_START).with_vcov("HC4"), "HC4"),
        (lambda data: ci.minimize(compute_squared_loss, data, LINEAR_START).predict(data), "predict"),
        (lambda data: ci.minimize(compute_squared_loss, data, [0, 0]), "must name"),
        (lambda data: ci.minimize(compute_squared_loss, data[:2], LINEAR_START), "2 rows cannot"),
        (lambda data: ci.mle(stats.gamma, data.x), r"moves with 'loc'.*fixed=\{'loc': 0\}"),
        (lambda data: ci.mle(stats.uniform, data.x), "moves with 'loc', 'scale'"),
        (lambda data: ci.mle(stats.gamma, data.z, fixed={"loc": 0}), "support"),
        (lambda data: ci.mle(stats.poisson, data.x), "whole"),
        (lambda data: ci.mle(stats.laplace, data.x), "corner|flat|edge"),
        (lambda data: ci.mle(stats.norm, [1.0] * 9), "Every value"),
        (lambda data: ci.mle(stats.norm(), data.x), "family itself"),
        (lambda data: ci.mle(stats.norm, data.x, fixed={"location": 0}), "no parameter"),
        (
            lambda data: ci.mle(
                lambda theta, x: jnp.where(x < theta["top"], -jnp.log(theta["top"]), -jnp.inf),
                data.x,
                start={"top": 99},
            ),
            "edge|non-differentiable",
        ),
        (lambda data: ci.nls("y ~ a * x + e", data, {"a": 1}), "'e' is neither"),
        (lambda data: ci.nls("y ~ a + b * x", data, LINEAR_START), "both a parameter and a column"),
    ],
)
def test_general_estimators_reject_invalid_input(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)
