"""Estimators on the columns of `make_uneven_data`, and the comparison of streamed with in-memory fits."""

import jax.numpy as jnp
import numpy as np
from scipy import stats
from support import suppress_inference_warnings

import confint as ci
from confint._src.blocks.streaming.streamed_frame import StreamedModelFrame
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE


def compute_log_cosh_loss(theta, row):
    return jnp.log(jnp.cosh(row["y"] - theta["a"] - theta["b"] * row["z"]))


def compute_moment_conditions(theta, row):
    return row["x"] - theta["m"], (row["x"] - theta["m"]) ** 2 - theta["v"]


ESTIMATORS = {
    "mean": lambda data, **options: ci.mean("log(x)", data, **options),
    "proportion": lambda data, **options: ci.proportion("word", data, **options),
    "ratio": lambda data, **options: ci.ratio("x", "y", data, **options),
    "ols": lambda data, **options: ci.ols("y ~ x + z * c", data, **options),
    "learned": lambda data, **options: ci.ols("y ~ scale(x) + poly(z, 3) + C(k) + C(x > 1)", data, **options),
    "logit": lambda data, **options: ci.logit("b ~ z + c", data, **options),
    "poisson": lambda data, **options: ci.glm("visits ~ z", data, "poisson", exposure="x", **options),
    "negbin": lambda data, **options: ci.glm("visits ~ z", data, "negbin", **options),
    "trials": lambda data, **options: ci.glm("b ~ z", data, "binomial", "probit", trials="k", **options),
    "nls": lambda data, **options: ci.nls("y ~ a + exp(-r * z)", data, {"a": 1, "r": 0.5}, **options),
    "mle": lambda data, **options: ci.mle(stats.gamma, "x", data, fixed={"loc": 0}, **options),
    "minimize": lambda data, **options: ci.minimize(compute_log_cosh_loss, data, {"a": 0, "b": 0}, **options),
    "solve": lambda data, **options: ci.solve(compute_moment_conditions, data, {"m": 1, "v": 1}, **options),
}


def assert_results_close(actual, expected):
    """Compare two results. The error in 1/df depends on the chunking and is bounded by INVERSE_DF_TOLERANCE."""
    for field in ("estimate", "std_error"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), 2e-6, 1e-12, err_msg=field)
    np.testing.assert_allclose(
        1 / np.array(actual.df), 1 / np.array(expected.df), 2e-6, INVERSE_DF_TOLERANCE, err_msg="df"
    )


def assert_streamed_fit_matches(fit_model, frame, source):
    with suppress_inference_warnings():
        expected = fit_model(frame)
        actual = fit_model(source)
    assert isinstance(actual._table.model.frame, StreamedModelFrame)
    assert_results_close(actual, expected)
    assert (actual.n, actual.notes, actual.method) == (expected.n, expected.notes, expected.method)
    assert actual._table.metadata == expected._table.metadata
    return actual, expected
