"""HAC covariances in chunks of periods match their definition."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies


@pytest.mark.parametrize("lags", [0, 1, 5, 30, None])
def test_chunked_hac_matches_single_chunk(lags, blocks):
    data = make_sample_data(400).assign(
        t=np.random.default_rng(0).permutation(np.arange(400) + np.arange(400) // 9 * 4)
    )
    expected = ci.ols("y ~ x", data, vcov="HAC", time="t", lags=lags)
    with force_strategies(period_chunk_elements=16):
        assert_close(ci.ols("y ~ x", data, vcov="HAC", time="t", lags=lags).covariance, expected.covariance, 1e-12)


@pytest.mark.parametrize("lags", [0, 3, 70])
@pytest.mark.parametrize("scale", [1.0, 1e-7])
def test_chunked_grouped_hac_with_irregular_periods_matches_pairwise_sum(lags, scale, blocks):
    """With scale=1e-7, one term has near-zero variance and keeps its precision only if summed separately."""
    rng = np.random.default_rng(lags)
    data = make_sample_data(600).assign(
        t=rng.integers(260, size=600), part=rng.integers(2, size=600), on=np.arange(600) % 2
    )
    data["y"] = rng.normal(size=600) * np.where(data.on, 1.0, scale)
    with force_strategies(period_chunk_elements=16, max_cluster_sum_elements=0), suppress_inference_warnings():
        fit = ci.ols("y ~ on", data, vcov="HAC", time="t", lags=lags, by="part")
    for group, rows in data.groupby("part"):
        x = np.c_[np.ones(len(rows)), rows.on]
        t = rows.t.to_numpy()
        influence = np.linalg.pinv(x) * (rows.y - rows.groupby("on").y.transform("mean")).to_numpy()
        weights = np.maximum(1 - np.abs(t[:, None] - t) / (lags + 1), 0)
        assert_close(fit[group].std_error, np.sqrt(np.diag(influence @ weights @ influence.T)), 1e-6)


@pytest.mark.parametrize("lags", [0, 1, 40, 600, 3000])
@pytest.mark.parametrize("shuffled", [False, True])
def test_chunked_hac_matches_convolution(lags, shuffled):
    rng = np.random.default_rng(lags)
    row_count = 9_000
    steps = np.where(
        np.arange(row_count) < row_count / 2, 1, rng.choice([1, 2, 50], row_count, p=[0.8, 0.19, 0.01])
    ).cumsum()
    data = pd.DataFrame({"t": steps, "y": rng.normal(size=row_count)})
    filled = np.zeros(steps[-1] + 1)
    filled[steps] = data.y - data.y.mean()
    expected = np.square(np.convolve(filled, np.ones(lags + 1))).sum() / (lags + 1) / row_count**2
    for chunk_size in (700, 1_500, 4_000):
        with force_strategies(period_chunk_elements=chunk_size), suppress_inference_warnings():
            actual = ci.mean(
                "y", data.sample(frac=1, random_state=0) if shuffled else data, vcov="HAC", time="t", lags=lags
            )
        assert_close(actual.std_error**2, expected)
