"""Convergence of user-defined losses and equations from poor starting values, and the detection of divergence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_results_equal, make_sample_data
from user_losses import LINEAR_START, compute_logistic_loss, compute_squared_loss, evaluate_normal_equations

import confint as ci


@pytest.mark.parametrize(
    ("x_scale", "y_scale", "x_offset"), [(1e-9, 1e9, 0), (1e12, 1e-12, 0), (60, 1, 1.7e9), (1, 1, 1e5)]
)
@pytest.mark.parametrize("start", [0, 1, -1e6])
def test_fit_is_invariant_to_scale_and_start(sample_data, x_scale, y_scale, x_offset, start):
    sample_data = sample_data.assign(x=x_offset + sample_data.x * x_scale, y=sample_data.y * y_scale)
    expected = ci.ols("y ~ x", sample_data)
    assert_close(ci.minimize(compute_squared_loss, sample_data, {"a": start, "b": start}).upper, expected.upper, 1e-5)
    assert_close(ci.nls("y ~ a + b * x", sample_data[["y", "x"]], {"a": start, "b": start}).upper, expected.upper, 1e-5)
    if x_offset < 1e9:
        assert_close(
            ci.solve(evaluate_normal_equations, sample_data, {"a": start, "b": start}).estimate, expected.estimate, 1e-6
        )


@pytest.mark.parametrize("start", [(30, -30), (-800, 5), (0, 1e4)])
def test_minimize_converges_from_zero_curvature_start(sample_data, start):
    assert_results_equal(
        ci.minimize(compute_logistic_loss, sample_data, dict(zip("ab", start, strict=True))),
        ci.logit("b ~ z", sample_data),
        1e-5,
    )


@pytest.mark.parametrize("start", [(0, 0), (4, -4), (-12, 1)])
def test_solve_converges_from_distant_start(sample_data, start):
    def compute_score(theta, row):
        return (row["b"] - jax.nn.sigmoid(theta["a"] + theta["b"] * row["z"])) * jnp.array([1, row["z"]])

    assert_results_equal(
        ci.solve(compute_score, sample_data, dict(zip("ab", start, strict=True)), vcov="HC3"),
        ci.logit("b ~ z", sample_data, vcov="HC3"),
        1e-6,
    )


@pytest.mark.parametrize("has_rare_regressor", [False, True])
def test_minimize_handles_unrepresentative_warm_start_subsample(has_rare_regressor):
    data = make_sample_data(40_000)
    data["z"] = (data.index % 4000 == 20) * 1.0 if has_rare_regressor else data.z
    actual = ci.minimize(compute_logistic_loss, data, LINEAR_START)
    expected = ci.logit("b ~ z", data)
    assert_close([actual.estimate, actual.std_error], [expected.estimate, expected.std_error], 1e-6)
    assert_close(
        [actual.lower, actual.upper],
        [expected.lower, expected.upper],
        0,
        1e-6 * (expected.upper - expected.lower).min(),
    )


@pytest.mark.parametrize("has_rare_regressor", [False, True])
def test_solve_handles_unrepresentative_warm_start_subsample(has_rare_regressor):
    def compute_scores(theta, row):
        return (row["b"] - jax.nn.sigmoid(theta["a"] + theta["b"] * row["z"])) * jnp.array([1, row["z"]])

    data = make_sample_data(40_000)
    data["z"] = (data.index % 4000 == 20) * 1.0 if has_rare_regressor else data.z
    actual = ci.solve(compute_scores, data, LINEAR_START, vcov="HC3")
    expected = ci.logit("b ~ z", data, vcov="HC3")
    assert_close([actual.estimate, actual.std_error], [expected.estimate, expected.std_error], 1e-7)


def test_minimize_converges_from_saddle_point(sample_data):
    fit = ci.minimize(lambda theta, row: (row["x"] - theta["root"] ** 2) ** 2, sample_data, {"root": 0.0})
    assert_close(fit.estimate**2, sample_data.x.mean())


def compute_overflowing_loss(theta, row):
    eta = theta["a"] + theta["b"] * row["d"] + theta["c"] * row["z"]
    return jnp.log1p(jnp.exp(eta)) - row["y"] * eta + 0 * theta["a"] * theta["b"] * theta["c"]


def compute_stable_loss(theta, row):
    eta = theta["a"] + theta["b"] * row["d"] + theta["c"] * row["z"]
    return jnp.logaddexp(0, eta) - row["y"] * eta


def evaluate_saturating_equations(theta, row):
    residual = row["y"] - 1 / (1 + jnp.exp(-theta["a"] - theta["b"] * row["d"] - theta["c"] * row["z"]))
    return residual, residual * row["d"], residual * row["z"]


@pytest.mark.parametrize(
    ("estimator", "loss"),
    [
        (ci.minimize, compute_overflowing_loss),
        (ci.minimize, compute_stable_loss),
        (ci.solve, evaluate_saturating_equations),
    ],
)
def test_divergent_parameter_is_rejected(estimator, loss):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        row_count = rng.choice([30, 200, 3000])
        z = rng.normal(size=row_count)
        dummy = rng.random(row_count) < 0.3
        data = {"z": z, "d": dummy, "y": np.where(dummy, seed % 2, rng.random(row_count) < 0.5)}
        with pytest.raises(ci.InferenceError, match=r"along .*'b'|No solution"):
            estimator(loss, data, dict.fromkeys("abc", 0.0))


def test_near_zero_estimate_is_not_divergent(sample_data):
    y = sample_data.y - sample_data.y.mean() + 1e-7
    assert_results_equal(ci.minimize(lambda theta, y: jnp.square(y - theta["m"]), y, {"m": 1.0})["m"], ci.mean(y))


def test_start_at_minimum_is_retained_at_small_scale():
    def compute_loss(theta, y):
        z = abs(y - theta["m"]) / theta["s"]
        return jnp.log(theta["s"]) + jnp.where(z < 3, z * z / 2, 3 * z - 4.5)

    y = np.random.default_rng(0).normal(size=100) * 1e-10
    assert_close(ci.minimize(compute_loss, y, {"m": y.mean(), "s": y.std()}).estimate, [y.mean(), y.std()])


def test_minimize_converges_from_removable_nondifferentiable_start():
    def compute_stable_logistic_loss(theta, row):
        z = theta["a"] + theta["b"] * row["x"]
        return jnp.maximum(z, 0) - z * row["y"] + jnp.log1p(jnp.exp(-jnp.abs(z)))

    rng = np.random.default_rng(0)
    data = {"x": rng.normal(size=2000), "y": 1.0 * (rng.random(2000) < 0.1)}
    assert_close(
        ci.minimize(compute_stable_logistic_loss, data, {"a": 0.0, "b": 0.0}).lower, ci.logit("y ~ x", data).lower, 1e-6
    )


@pytest.mark.parametrize("estimator", [ci.solve, ci.minimize])
def test_divergent_parameter_is_rejected_when_another_converges(estimator):
    def evaluate_objective(theta, row):
        if estimator is ci.solve:
            return jnp.exp(theta["a"]) - row["x"], jnp.exp(theta["b"]) - row["y"]
        return jnp.exp(theta["a"]) - row["x"] * theta["a"] + jnp.exp(theta["b"]) - row["y"] * theta["b"]

    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    with pytest.raises(ci.InferenceError, match="'a'"):
        estimator(evaluate_objective, {"x": x - x.mean(), "y": y + 3}, {"a": 1.0, "b": 1.0})


def test_solve_handles_identity_between_disparate_scales():
    def evaluate_equations(theta, row):
        return row["y"] - theta["a"], row["x"] - theta["b"], theta["c"] - theta["a"] + theta["b"]

    for seed in range(10):
        y, x = np.random.default_rng(seed).normal(1, 1, (2, 2000)) * [[1e12], [1]]
        assert_close(ci.solve(evaluate_equations, {"y": y, "x": x}, dict.fromkeys("abc", 1.0))["b"].estimate, x.mean())
