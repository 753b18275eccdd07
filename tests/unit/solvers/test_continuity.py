"""The detection of losses that are not differentiable at the estimate."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize
from support import assert_close

import confint as ci


@pytest.mark.parametrize(
    "absolute_value",
    [
        lambda residual: jnp.sqrt(residual**2),
        lambda residual: (residual**2) ** 0.5,
        lambda residual: jnp.linalg.norm(residual[None]),
    ],
)
def test_nondifferentiable_loss_is_rejected_in_any_form(absolute_value):
    y = np.random.default_rng(0).normal(size=2000)
    with pytest.raises(ci.InferenceError, match="non-differentiable"):
        ci.minimize(lambda theta, y: absolute_value(y - theta["m"]) + 0.1 * (y - theta["m"]) ** 2, y, {"m": 0.1})


@pytest.mark.parametrize("seed", range(20))
def test_differentiability_check_continues_past_pole(seed):
    x = np.geomspace(0.05, 4, 12)
    data = {"x": x, "y": x / (0.1 + x) + 0.25 * np.random.default_rng(seed).normal(size=12)}
    start = {"a": 1.0, "b": 0.1}
    expected, _ = optimize.curve_fit(lambda x, a, b: a * x / (b + x), x, data["y"], [1, 0.1], xtol=1e-14, ftol=1e-14)
    assert_close(ci.nls("y ~ a * x / (b + x)", data, start=start).estimate, expected, 1e-5)

    def compute_nonsmooth_loss(theta, row):
        residual = row["y"] - theta["a"] * row["x"] / (theta["b"] + row["x"])
        return residual**2 + 0.1 * jnp.abs(residual)

    with pytest.raises(ci.InferenceError, match=r"non-differentiable|No minimum"):
        ci.minimize(compute_nonsmooth_loss, data, start)


@pytest.mark.parametrize("row_count", [12, 200])
def test_small_gradient_discontinuity_in_huber_loss_is_rejected(row_count):
    def compute_huber_loss(theta, row, l1_weight=0.0):
        absolute_residual = jnp.abs(row["y"] - theta["a"] - theta["b"] * row["x"])
        return (
            jnp.where(absolute_residual < 1, absolute_residual**2 / 2, absolute_residual - 0.5)
            + l1_weight * absolute_residual
        )

    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=row_count)
        data = {"x": x, "y": x + rng.standard_t(4, row_count)}
        start = {"a": 0.1, "b": 0.8}
        assert np.isfinite(ci.minimize(compute_huber_loss, data, start).std_error).all()
        with pytest.raises(ci.InferenceError, match="non-differentiable"):
            ci.minimize(lambda theta, row: compute_huber_loss(theta, row, 0.02), data, start)


@pytest.mark.parametrize("row_count", [60, 1000])
def test_nondifferentiable_breakpoint_parameter_is_rejected(row_count):
    def compute_segmented_loss(theta, row):
        return (row["y"] - theta["a"] - theta["b"] * jnp.maximum(row["x"] - theta["k"], 0)) ** 2

    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 10, row_count)
        data = {"x": x, "y": 1 + np.maximum(x - 5, 0) + rng.normal(0, 0.5, row_count)}
        with pytest.raises(ci.InferenceError, match="non-differentiable"):
            ci.minimize(compute_segmented_loss, data, {"a": 0.0, "b": 0.5, "k": 4.0})


@pytest.mark.parametrize(("seed", "division"), [(11, "/ c"), (1, "/ c"), (1, "* c**-1")])
def test_sigmoid_with_uncertain_width_is_accepted(seed, division):
    x = np.linspace(0.1, 5, 12)
    data = {"x": x, "y": 1 / (1 + (2 / x) ** 6) + 0.15 * np.random.default_rng(seed).normal(size=12)}
    expected, _ = optimize.curve_fit(lambda x, a, b, c: a / (1 + np.exp((b - x) / c)), x, data["y"], [1, 2, 0.4])
    fit = ci.nls(f"y ~ a / (1 + exp((b - x) {division}))", data, start={"a": 1.0, "b": 2.0, "c": 0.4})
    assert_close(fit.estimate, expected, 1e-3)


def test_discontinuity_shared_by_all_rows_is_rejected():
    y = np.random.default_rng(0).normal(5.6, 3, 100)
    with pytest.raises(ci.InferenceError, match="non-differentiable"):
        ci.minimize(lambda theta, y: (y - theta["q"]) ** 2 / 2 + jnp.ceil(theta["q"]) / 4, y, {"q": 5.5})


def test_nondifferentiable_loss_is_rejected_at_large_offset():
    y = 1.7e12 + np.random.default_rng(0).normal(size=2000)
    with pytest.raises(ci.InferenceError, match="non-differentiable"):
        ci.minimize(lambda theta, y: (y - theta["m"]) ** 2 + 2 * jnp.abs(y - theta["m"]), y, {"m": 1.7e12})


@pytest.mark.parametrize("noise", [1e-13, 1e-12, 1e-11, 1e-10, 1e-9, 1e-8])
def test_rounding_error_passes_differentiability_check(noise):
    x = np.linspace(0.1, 3, 40)
    y = 2 * np.exp(-x) + x**1.5 + noise * np.random.default_rng(0).normal(size=40)
    fit = ci.nls("y ~ a * exp(-b * x) + x**c", {"x": x, "y": y}, {"a": 1, "b": 2, "c": 1}, vcov="classical")
    assert_close(fit.estimate, [2, 1, 1.5], 1e-7)
    minimize_fit = ci.minimize(
        lambda theta, row: (row["y"] - 2 * jnp.exp(-row["x"]) - row["x"] ** theta["c"]) ** 2, {"x": x, "y": y}, {"c": 1}
    )
    assert_close(minimize_fit.estimate, 1.5, 1e-7)


def test_angle_wraparound_is_rejected_as_discontinuity():
    y = np.random.default_rng(0).normal(size=100)

    def compute_loss(theta, y):
        return (y - theta["m"] - 0.2 * (jnp.arctan(jnp.tan(theta["m"] + np.pi / 2 - 0.08)) - np.pi / 2 + 0.08)) ** 2

    with pytest.raises(ci.InferenceError, match="non-differentiable"):
        ci.minimize(compute_loss, y - y.mean(), {"m": 0.0})


@pytest.mark.parametrize(
    ("estimator", "function"),
    [
        (ci.minimize, lambda theta, y: jnp.sqrt((y - theta["m"]) ** 2 + 1e-6)),
        (ci.solve, lambda theta, y: [(y - theta["m"]) / jnp.sqrt((y - theta["m"]) ** 2 + 1e-6)]),
    ],
)
def test_loss_smoothed_far_below_standard_error_is_rejected(estimator, function):
    with pytest.raises(ci.InferenceError, match="almost non-differentiable"):
        estimator(function, np.random.default_rng(0).normal(size=101), {"m": 0.0})


def test_loss_smoothed_over_standard_error_is_accepted():
    for seed in range(20):
        values = np.random.default_rng(seed).normal(size=101)
        fit = ci.minimize(lambda theta, y: jnp.sqrt((y - theta["m"]) ** 2 + 0.04), values, {"m": 0.0})
        assert 0.07 < fit["m"].std_error < 0.2
