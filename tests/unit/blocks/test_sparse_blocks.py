"""Sparse blocks give the same results as dense blocks."""

import numpy as np
from support import assert_close, make_sample_data

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE


def test_sparse_and_dense_products_give_same_df(monkeypatch):
    data = make_sample_data(3000).assign(level=np.arange(3000) % 80)
    actual = ci.ols("y ~ x + C(level)", data, weights="w", counts="k")
    assert actual._table.model.batches[0].solution.design_matrix.is_sparse
    with force_strategies(block_format="dense"):
        assert_close(
            1 / actual.df, 1 / ci.ols("y ~ x + C(level)", data, weights="w", counts="k").df, 0, INVERSE_DF_TOLERANCE
        )


def test_sparse_path_keeps_precision_with_outlier():
    x, noise, y = np.random.default_rng(0).normal(size=(3, 1500))
    data = {"x": x, "near": x + noise, "y": y, "g": np.arange(1500) % 100}
    data["x"][7] = 1e4
    data["near"][7] = 1e4
    actual = ci.ols("y ~ x + near + C(g)", data, vcov="HC4").std_error
    with force_strategies(block_format="dense"):
        assert_close(actual, ci.ols("y ~ x + near + C(g)", data, vcov="HC4").std_error, 1e-6)  # 1 − leverage is 1e-5
