"""Made-up data, and comparisons."""

import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd

import confint as ci

FIELDS = ("estimate", "std_error", "df", "lower", "upper")


def make_sample_data(n=60, clusters=9, seed=0):
    """Skewed regressors, uneven clusters, unequal variance, and a column of every kind."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.lognormal(size=n), "z": rng.normal(size=n)})
    data["g"] = np.r_[np.arange(clusters), (clusters * rng.random(n - clusters) ** 2).astype(int)]
    data["c"] = rng.permutation(np.array(["north", "south", "east"])[np.arange(n) % 3])
    data["arm"] = rng.permutation(np.array(["new", "old"])[np.arange(n) % 2])
    data["y"] = (
        1 + 0.5 * data.x - data.z + rng.normal(size=clusters)[data.g] + rng.normal(size=n) * (0.5 + np.abs(data.z))
    )
    data["b"] = (rng.random(n) < 1 / (1 + np.exp(-0.5 * data.z))) * 1
    data["w"] = rng.uniform(0.2, 3, n)
    data["k"] = rng.integers(1, 4, n)
    return data


def assert_close(actual, expected, rtol=1e-8, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False)


def assert_results_equal(a, b, rtol=1e-7):
    """Two results agree, NaN for NaN."""
    for field in FIELDS:
        np.testing.assert_allclose(getattr(a, field), getattr(b, field), rtol=rtol, atol=1e-12, err_msg=field)


@contextmanager
def suppress_inference_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ci.InferenceWarning)
        yield


def make_uneven_data(n=600):
    """For reading in pieces: levels and groups that come late, gaps, and one large cluster among many small."""
    data, rng = make_sample_data(n, 12), np.random.default_rng(1)
    data["user"] = np.where(rng.random(n) < 0.3, "big", [f"u{i}" for i in rng.integers(150, size=n)])
    data["era"] = np.where(np.arange(n) < 0.55 * n, "then", "now")
    data["word"], data["visits"] = np.where(data.b == 1, "yes", "no"), rng.negative_binomial(2, 0.4, n)
    data.loc[(data.index > 0.8 * n) & (data.c == "east"), "c"] = "west"
    data.loc[130:259, "y"] = np.nan
    data.loc[[5, 400], "c"], data.loc[[7, 500], "w"], data.loc[450, "z"] = None, 0.0, np.nan
    return data
