"""The derivatives of traced losses, and their decomposition into linear predictors."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_results_equal
from user_losses import LINEAR_START, compute_squared_loss

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.losses.derivatives import DenseDerivatives
from confint._src.losses.traced import JaxLoss


def test_column_indexes_parameter_vector(sample_data):
    def compute_loss(theta, row):
        return (row["y"] - theta["m"][row["k"].astype(int) - 1]) ** 2

    assert_results_equal(
        ci.minimize(compute_loss, sample_data, {"m": np.zeros(3)}), ci.mean("y", sample_data, by="k"), 1e-6
    )
    with pytest.raises(ci.InferenceError, match="past the end"):
        ci.minimize(compute_loss, sample_data, {"m": np.zeros(2)})


def test_peak_memory_is_bounded_by_block_size():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=100_000), "X": rng.normal(size=(100_000, 16))}
    tracemalloc.start()
    try:
        ci.minimize(lambda theta, row: (row["y"] - row["X"] @ theta["beta"]) ** 2, data, {"beta": np.zeros(16)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100_000 * 16 * 16 * 8 / 4


def compute_vector_logistic_loss(theta, row):
    eta = row["X"] @ theta["b"] + theta["a"]
    return jnp.logaddexp(0, eta) - (row["y"] > 0) * eta


def compute_student_loss(theta, row):
    return jnp.log1p((row["y"] - jnp.sum(row["X"] * theta["b"]) - theta["a"]) ** 2 / 5)


def compute_location_scale_loss(theta, row):
    residual = (row["y"] - jnp.dot(theta["b"], row["X"])) * jnp.exp(-theta["a"])
    return theta["a"] + residual**2 / 2


def compute_indexed_loss(theta, row):
    eta = theta["b"][(row["g"] % 4).astype(int)] + jnp.where(row["g"] > 9, theta["a"] * row["X"][0], 0.0)
    return jnp.exp(eta / 2) - jnp.abs(row["y"]) * eta


def compute_product_loss(theta, row):
    return (row["y"] - row["X"] @ (theta["b"] * theta["a"])) ** 2 + theta["a"] ** 2 - 2 * theta["a"]


@pytest.mark.parametrize("options", [{}, {"weights": "w", "counts": "k"}, {"cluster": "g"}, {"vcov": "HC2"}])
@pytest.mark.parametrize(
    ("loss", "predictor_count"),
    [
        (compute_vector_logistic_loss, 1),
        (compute_student_loss, 1),
        (compute_location_scale_loss, 2),
        (compute_indexed_loss, 1),
        (compute_product_loss, None),
    ],
)
def test_predictor_decomposition_matches_dense_derivatives(loss, predictor_count, options, blocks):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(300, 4)), "y": rng.standard_t(3, 300), "g": np.arange(300) % 20}
    data |= {"w": rng.uniform(1, 2, 300), "k": rng.integers(1, 4, 300)}
    start = {"b": np.zeros(4), "a": 0.5}
    with force_strategies(traced_derivatives="dense"):
        expected = ci.minimize(loss, data, start, **options)
    assert_results_equal(ci.minimize(loss, data, start, **options), expected)
    assert count_predictors(loss, "loss", start, data) == predictor_count


def count_predictors(function, kind, start, data):
    """Count the linear predictors that `function` is decomposed by, or return None if its derivatives are dense."""
    loss = JaxLoss(function, kind, start, {name: column.shape[1:] for name, column in data.items()})
    values = np.vstack([data[name][:2].T for name in loss.columns])
    derivatives = loss.evaluate_derivatives(loss.start, loss.basis, values)
    return None if isinstance(derivatives, DenseDerivatives) else len(derivatives.predictor_jacobians)


def compute_multinomial_loss(theta, row):
    eta = jnp.append(0, theta["b"].reshape(5, 2) @ row["X"][:2])
    return jax.nn.logsumexp(eta) - eta[(row["g"] % 6).astype(int)]


def evaluate_iv_equations(theta, row):
    return (row["y"] - jnp.exp(row["X"] @ theta["b"] / 9)) * (row["X"] + jnp.roll(row["X"], 1) / 3)


def evaluate_stacked_equations(theta, row):
    probability = jax.nn.sigmoid(row["X"] @ theta["b"][:4])
    return ((row["g"] < 9) - probability) * row["X"], (row["g"] < 9) * row["y"] / probability - theta["b"][4]


@pytest.mark.parametrize("options", [{}, {"weights": "w", "counts": "k"}, {"cluster": "g"}, {"vcov": "HC0"}])
@pytest.mark.parametrize(
    ("estimator", "function", "parameter_count", "predictor_count"),
    [
        (ci.minimize, compute_multinomial_loss, 10, 5),
        (ci.solve, evaluate_iv_equations, 4, 1),
        (ci.solve, evaluate_stacked_equations, 5, 2),
    ],
)
def test_predictor_decomposition_handles_equations_and_multiple_predictors(
    estimator, function, parameter_count, predictor_count, options
):
    rng = np.random.default_rng(0)
    data = {"X": rng.normal(size=(300, 4)), "y": rng.gamma(4, 0.25, 300), "g": np.arange(300) % 20}
    data |= {"w": rng.uniform(1, 2, 300), "k": rng.integers(1, 4, 300)}
    data["X"][0] *= 6
    start = {"b": np.zeros(parameter_count)}
    with force_strategies(traced_derivatives="dense"):
        expected = estimator(function, data, start, **options)
    assert_results_equal(estimator(function, data, start, **options), expected)
    assert count_predictors(function, "equations" if estimator is ci.solve else "loss", start, data) == predictor_count


def test_jax_transforms_accept_parameters_and_reject_row(sample_data):
    predict_linear = jax.jit(lambda theta, x: theta["a"] + theta["b"] * x)
    assert_results_equal(
        ci.minimize(lambda theta, row: (row["y"] - predict_linear(theta, row["x"])) ** 2, sample_data, LINEAR_START),
        ci.ols("y ~ x", sample_data),
    )
    assert_results_equal(
        ci.solve(
            lambda theta, row: jax.grad(lambda theta: compute_squared_loss(theta, row))(theta),
            sample_data,
            LINEAR_START,
            vcov="HC0",
        ),
        ci.minimize(compute_squared_loss, sample_data, LINEAR_START, vcov="HC0"),
    )
    with pytest.raises(ci.InferenceError, match=r"Leave out jax\.jit"):
        ci.minimize(jax.jit(compute_squared_loss), sample_data, LINEAR_START)
