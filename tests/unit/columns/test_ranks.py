"""Order statistics by selection match those of a full sort."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_results_equal

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.columns.ranks import OrderStatistics


@pytest.mark.parametrize("q", [0.001, 0.5, 0.93])
def test_quantile_selection_matches_full_sort(q):
    x = np.random.default_rng(0).lognormal(size=60_001)
    actual = ci.quantile(x, q=q)
    assert_close(actual.estimate, np.quantile(x, q), 1e-14)
    with force_strategies(order_statistics="sort"):
        for level in (0.5, 0.95, 1 - 1e-12):
            assert_results_equal(actual.confint(level), ci.quantile(x, q=q, level=level), 1e-14)


def test_grouped_order_statistics_match_pandas_with_and_without_counts():
    rng = np.random.default_rng(0)
    values = rng.normal(size=9000)
    groups = np.arange(9000) % 1500
    counts = rng.integers(1, 4, 9000)
    for frequencies in (None, counts):
        rows = np.arange(9000).repeat(1 if frequencies is None else frequencies)
        order_statistics = OrderStatistics.from_values(
            values, None if frequencies is None else frequencies * 1.0, groups, np.bincount(groups[rows]) * 1.0
        )
        assert_close(
            order_statistics.compute_quantile(0.3), pd.Series(values[rows]).groupby(groups[rows]).quantile(0.3), 1e-12
        )
