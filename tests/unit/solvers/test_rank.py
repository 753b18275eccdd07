"""Collinearity and separation detection match slower reference algorithms."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from support import assert_close

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore::confint.InferenceWarning")


def make_nested_data(n=900, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=n), "z": 1e3 + rng.normal(size=n), "c": rng.integers(70, size=n)})
    data["region"] = data.c // 10
    data["sum"] = 0.1 * data.x - 7 * data.z
    data["one"] = 3.3
    data["g"] = rng.integers(3, size=n)
    data["local"] = data.x * (data.g > 0) + data.z * (data.g == 2)
    data["w"] = rng.uniform(0.5, 2, n)
    data["y"] = data.x + rng.normal(size=n)
    data["count"] = rng.poisson(3 * np.exp(0.3 * data.x))
    return data


COLLINEAR_MODELS = {
    "a sum": lambda data: ci.ols("y ~ x + z + sum + one + g", data, weights="w"),
    "nested levels": lambda data: ci.ols("y ~ C(region) + C(c) + x", data),
    "clusters": lambda data: ci.ols("y ~ C(c) + region + x", data, cluster="g", vcov="CR2"),
    "no intercept": lambda data: ci.glm("count ~ 0 + one + C(g) + x", data, "poisson"),
    "by group": lambda data: ci.ols("y ~ x + local + one", data, by="g"),
    "absorbed": lambda data: ci.ols("y ~ region + x + z + sum | c", data, cluster="c"),
    "Huber": lambda data: ci.huber("y ~ x + z + sum + g", data),
    "quantile": lambda data: ci.quantreg("y ~ x + z + sum + g", data, q=0.4),
    "instruments": lambda data: ci.iv("y ~ z + one + [x ~ local + count]", data),
    "prediction": lambda data: ci.glm("count ~ x + z + sum", data, "negbin").predict(
        data.assign(x=data.x + (data.g == 0))
    ),
    "bootstrap": lambda data: ci.ols("y ~ x + z + sum + g", data).bootstrap(resamples=199, seed=1),
}


@pytest.mark.parametrize("name", COLLINEAR_MODELS)
def test_exact_collinearity_detection_skips_qr_and_matches_it(name):
    with force_strategies(rank_detection="cross_products"):
        actual = COLLINEAR_MODELS[name](make_nested_data())
    with force_strategies(rank_detection="qr"):
        expected = COLLINEAR_MODELS[name](make_nested_data())
    assert np.isnan(expected.estimate).any()
    np.testing.assert_allclose(
        [actual.estimate, actual.std_error], [expected.estimate, expected.std_error], 1e-8, 1e-12
    )
    np.testing.assert_allclose(1 / actual.df, 1 / expected.df, 0, INVERSE_DF_TOLERANCE)
    assert actual.notes == expected.notes


@pytest.mark.parametrize("perturbation", [1e-4, 1e-6, 1e-8, 1e-10])
def test_nearly_collinear_column_below_gram_precision_is_kept(perturbation):
    data = make_nested_data().assign(twin=lambda data: data.x + perturbation * data.w)
    fit = ci.ols("y ~ x + one + twin", data)
    reference = ci.ols("y ~ x + w", data)
    assert np.isnan(fit.estimate).tolist() == [False, False, True, False]
    assert_close(fit["twin"].estimate * perturbation, reference["w"].estimate, 1e-3)


def compute_limits_by_linprog(x, y):
    """Compute each coefficient's limit over the separating directions: +inf, -inf, NaN if both, or 0."""
    signed_design = x * (2 * y - 1)[:, None]
    can_increase, can_decrease = (
        np.array(
            [
                linprog(-sign * unit_vector, -signed_design, np.zeros(len(y)), bounds=(-1, 1)).fun < -1e-6
                for unit_vector in np.eye(x.shape[1])
            ]
        )
        for sign in (1, -1)
    )
    return np.select([can_increase & can_decrease, can_increase, can_decrease], [np.nan, np.inf, -np.inf], 0.0)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("has_near_duplicate", [False, True])
def test_separation_limits_match_linear_programs(seed, has_near_duplicate):
    rng = np.random.default_rng(seed)
    level = np.arange(120) % 8
    u, v = rng.normal(size=(2, 120))
    y = np.select([level == 2, level == seed % 8, level == 5], [0, u > 0.3, 1], rng.random(120) < 0.3) * 1.0
    dummies = np.eye(8)[level][:, 1:]
    x = np.c_[u, v, dummies, dummies * u[:, None]]
    expected = compute_limits_by_linprog(np.c_[np.ones(120), x], y)
    if has_near_duplicate:  # a nearly collinear column requires a change of basis
        x = np.c_[x, v + 1e-5 * rng.normal(size=120)]
        expected = compute_limits_by_linprog(np.c_[np.ones(120), x[:, :-1], 1e5 * (x[:, -1] - v)], y)
        expected[2] = -expected[-1] if expected[-1] else expected[2]
    actual = ci.logit(y, x).estimate
    np.testing.assert_array_equal(np.where(np.isfinite(actual), 0.0, actual), expected)


@pytest.mark.parametrize("perturbation", [1e-6, 1e-7, 1e-8, 1e-9])
def test_separation_is_detected_with_nearly_collinear_columns(perturbation):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        data = pd.DataFrame(
            {name: rng.integers(level_count, size=200) for name, level_count in (("u", 3), ("g", 5), ("y", 2))}
        )
        data["z"] = data.u + perturbation * rng.normal(size=200)
        data["y"] = data.y * (data.g < 4)
        estimates = ci.logit("y ~ 0 + z + u + C(g)", data).estimate
        assert estimates[-1] == -np.inf
        assert np.isfinite(estimates[:-1]).all()
