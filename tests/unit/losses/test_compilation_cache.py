"""The cache of compiled losses detects every change to a function or its constants."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data
from user_losses import LINEAR_START

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.losses import programs


def test_compilation_cache_tracks_closure_constants(sample_data):
    power = [2.0]

    def compute_loss(theta, row):
        return (row["x"] ** power[0] - theta["m"]) ** 2

    first_fit = ci.minimize(compute_loss, sample_data, {"m": 0})
    miss_count = programs.compile_derivatives.cache_info().misses
    ci.minimize(compute_loss, make_sample_data(5000), {"m": 1})
    assert programs.compile_derivatives.cache_info().misses == miss_count
    power[0] = 0.5
    assert_close(ci.minimize(compute_loss, sample_data, {"m": 0}).estimate, np.sqrt(sample_data.x).mean())
    assert_close(first_fit.with_vcov("HC1").std_error, stats.sem(sample_data.x**2))
    assert str(pickle.loads(pickle.dumps(first_fit))) == str(first_fit)
    assert jnp.zeros(1).dtype == np.float32


def test_long_blocks_preserve_fit_and_constant_snapshot():
    data = make_sample_data(30_000)
    power = [2.0]

    def compute_loss(theta, row):
        return (row["x"] ** power[0] - theta["a"] - theta["b"] * row["z"]) ** 2

    default_fit = ci.minimize(compute_loss, data, {"a": 0, "b": 0})
    with force_strategies(traced_block_length="long"):
        long_block_fit = ci.minimize(compute_loss, data, {"a": 0, "b": 0})
    expected = default_fit.simulate(50, 4, seed=1).estimates
    power[0] = 0.5
    assert_results_equal(long_block_fit, default_fit)
    assert_close(long_block_fit.simulate(50, 4, seed=1).estimates, expected)
    assert str(pickle.loads(pickle.dumps(long_block_fit))) == str(long_block_fit)


def test_compilation_cache_tracks_mutated_arrays_and_derivative_rules(sample_data):
    shift = np.array([1.0, 2.0])
    fit = ci.minimize(
        lambda theta, row: (row["y"] - jnp.array([row["x"], row["z"]]) @ shift - theta["m"]) ** 2,
        sample_data,
        {"m": 0},
        vcov="HC0",
    )
    shift[:] = 50
    assert_results_equal(fit.with_vcov("calibrated")["m"], ci.mean("y - x - 2 * z", sample_data), 1e-6)
    for rule, multiple in ((jax.lax.stop_gradient, 3), (jnp.asarray, 4)):
        fit = ci.solve(
            lambda theta, row, rule=rule: [row["y"] - theta["a"], rule(theta["a"]) + 3 * row["y"] - theta["b"]],
            sample_data,
            LINEAR_START,
            vcov="HC0",
        )
        assert_close(fit.std_error[1], multiple * fit.std_error[0])


@pytest.mark.parametrize("location", ["outside", "under jit", "under cond", "a key"])
def test_compilation_cache_detects_small_constant_change(sample_data, location):
    def fit_model(perturbation):
        table = np.r_[np.zeros(1500), 1 + perturbation * 1e-15, np.zeros(1500)]
        shift = {
            "outside": lambda x: (jnp.maximum(table, 0 * x).sum() - 1) * 1e15,
            "under jit": jax.jit(lambda x: (jnp.maximum(table, 0 * x).sum() - 1) * 1e15),
            "under cond": lambda x: jax.lax.cond(x > 0, lambda: table[1500] * jnp.sign(x) * 1e15 - 1e15, lambda: x),
            "a key": lambda x, key=jax.random.key(perturbation): jax.random.normal(key),  # noqa: B008
        }[location]
        return ci.minimize(
            lambda theta, row: (row["y"] + shift(row["x"]) - theta["m"]) ** 2, sample_data, {"m": 0}
        ).estimate[0]

    assert abs(fit_model(0) - fit_model(4)) > 0.01


def test_compilation_cache_distinguishes_custom_jvp_and_callback(sample_data):
    def make_custom_jvp_equation(slope):
        function = jax.custom_jvp(jnp.positive)
        function.defjvps(lambda tangent, *_: slope * tangent)
        return lambda theta, y: [y - function(theta["m"])]

    def make_callback_loss(factor):
        shape = jax.ShapeDtypeStruct((), np.float64)
        scaled = partial(jax.pure_callback, lambda y: np.asarray(y) * factor, shape, vmap_method="expand_dims")
        return lambda theta, y: (scaled(y) - theta["m"]) ** 2

    for multiplier in (1.2, 1.0):
        assert_close(
            ci.solve(make_custom_jvp_equation(multiplier), sample_data.y, {"m": 0}, vcov="HC1").std_error,
            stats.sem(sample_data.y) / multiplier,
        )
        assert_close(
            ci.minimize(make_callback_loss(multiplier), sample_data.y, {"m": 0}).estimate,
            multiplier * sample_data.y.mean(),
            1e-6,
        )


def test_compilation_cache_distinguishes_tangent_solvers(sample_data):
    def compute_std_error(multiplier):
        def evaluate_equation(theta, row):
            root = jax.lax.custom_root(
                lambda u: u - theta["m"], 0.0, lambda f, u: u - f(u), lambda g, v: multiplier * v / g(1.0)
            )
            return [row["y"] - root]

        return ci.solve(evaluate_equation, sample_data, {"m": 0.0}, vcov="HC0").std_error

    assert_close(compute_std_error(1.0), 1.25 * compute_std_error(1.25))
