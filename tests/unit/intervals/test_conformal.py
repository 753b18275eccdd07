"""Conformal prediction intervals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(300, 25)


def test_conformal_mean_interval_uses_leave_one_out_errors():
    y = np.random.default_rng(0).lognormal(size=79)
    band = ci.ols("y ~ 1", {"y": y}).predict({"y": [0.0]}, "observation")
    errors = (y - y.mean()) * 79 / 78
    leave_one_out_scales = (np.abs(errors).sum() - np.abs(errors)) / 78
    # The factors account for the leverage of a training row and of a new row.
    scale = np.abs(errors).mean() * np.sqrt((1 - 1 / 79) * (1 + 1 / 79))
    assert_close([band.lower[0], band.upper[0]], y.mean() + scale * np.sort(errors / leave_one_out_scales)[[1, -2]])


def test_conformal_extrapolation_includes_estimation_error():
    rng = np.random.default_rng(0)
    new_data = {"year": [2000, 2050, 2100]}
    for _ in range(10):
        fit = ci.ols("t ~ poly(year, 2)", {"year": np.arange(1975, 2025), "t": rng.normal(size=50)})
        band, normal_band = (fit.predict(new_data, "observation", method=method) for method in ("conformal", "normal"))
        assert (band.upper - band.lower > 0.6 * (normal_band.upper - normal_band.lower)).all()
    assert "include 2 beyond" in band.notes[0]


def test_conformal_interval_covers_rare_counts_per_row():
    rng = np.random.default_rng(0)
    new_data = {"x": np.linspace(-2, 3, 11)}
    x = rng.normal(size=2000)
    band = ci.glm("k ~ x", {"x": x, "k": rng.poisson(0.1 * np.exp(0.7 * x))}, "poisson").predict(
        new_data, "observation"
    )
    true_distribution = stats.poisson(0.1 * np.exp(0.7 * new_data["x"]))
    assert (true_distribution.cdf(band.upper) - true_distribution.cdf(band.lower - 1) > 0.95).all()


def make_heteroskedastic_data(rng, row_count):
    x = rng.uniform(0, 3, row_count)
    z = rng.normal(size=row_count)
    counts = rng.poisson(np.exp(1 + x) * rng.gamma(5, 0.2, row_count))
    return pd.DataFrame({"x": x, "z": z, "y": 2 * x + (0.3 + x) * rng.exponential(size=row_count), "k": counts})


@pytest.mark.parametrize(
    ("outcome", "fit_model"),
    [
        ("y", lambda data: ci.ols("y ~ x + z", data)),
        ("y", lambda data: ci.huber("y ~ x + z", data)),
        ("y", lambda data: ci.quantreg("y ~ x + z", data)),
        ("y", lambda data: ci.nls("y ~ a + b * x", data, {"a": 0, "b": 1})),
        ("y", lambda data: ci.glm("y ~ log(x + 0.1)", data, "gamma")),
        ("k", lambda data: ci.glm("k ~ x + z", data, "poisson")),
    ],
)
def test_conformal_interval_adapts_to_heteroskedasticity(outcome, fit_model):
    rng = np.random.default_rng(1)
    fit = fit_model(make_heteroskedastic_data(rng, 9000))
    new_data = make_heteroskedastic_data(rng, 20_000)
    band = fit.predict(new_data, "observation", level=0.9)
    is_below = new_data[outcome] < band.lower
    is_above = new_data[outcome] > band.upper
    assert_close([is_below.mean(), is_above.mean()], 0.05, 0, 0.01)
    assert 0.84 < 1 - (is_below | is_above)[new_data.x > 2.5].mean() < 0.99
    assert_results_equal(pickle.loads(pickle.dumps(fit)).predict(new_data, "observation", level=0.9), band)


def test_conformal_supports_counts_groups_and_row_order(blocks):
    data = make_sample_data(200)
    new_data = data[:7]
    repeated = data.loc[data.index.repeat(data.k)].sample(frac=1, random_state=0)
    assert_results_equal(
        *(
            fit.predict(new_data, "observation")
            for fit in (ci.ols("y ~ z", data, counts="k"), ci.ols("y ~ z", repeated))
        )
    )
    old_arm_data = data[data.arm == "old"]
    assert_close(
        ci.ols("y ~ z", data, by="arm").predict(data, "observation").upper[old_arm_data.index],
        ci.ols("y ~ z", old_arm_data).predict(old_arm_data, "observation").upper,
    )


def test_conformal_rejects_small_sample_and_binary_outcome(sample_data):
    with pytest.raises(ci.InferenceError, match=r"needs 39 rows.*method='normal'"):
        ci.ols("y ~ x", sample_data[:38]).predict(sample_data, "observation")
    with suppress_inference_warnings(), pytest.raises(ci.InferenceError, match="event or not"):
        ci.logit("b ~ x", sample_data).predict(sample_data, "observation")


def test_conformal_covariance_raises():
    with pytest.raises(ci.InferenceError, match="Conformal intervals have no covariance"):
        _ = ci.ols("y ~ z", DATA).predict(DATA[:3], "observation").covariance
