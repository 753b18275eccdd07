"""The sort and selection kernels match NumPy."""

import numpy as np
import pytest

from confint._src.columns.ranks import OrderStatistics
from confint._src.kernels.ordering import sort_segments

PATTERNS = {
    "random": lambda rng, n: rng.normal(size=n),
    "ascending": lambda rng, n: np.arange(n, dtype=float),
    "descending": lambda rng, n: -np.arange(n, dtype=float),
    "constant": lambda rng, n: np.ones(n),
    "ties": lambda rng, n: rng.integers(4, size=n) * 1.0,
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("n", [1, 13, 5000])
def test_segment_sort_and_partial_selection_match_numpy(pattern, n):
    rng = np.random.default_rng(n)
    original = PATTERNS[pattern](rng, n)
    edges = np.array([0, n // 3, n // 3, n])
    values = original.copy()
    payload = np.arange(n, dtype=float)
    sort_segments(values, payload, edges)
    assert np.array_equal(values, np.concatenate([np.sort(segment) for segment in np.split(original, edges[1:-1])]))
    assert np.array_equal(original[payload.astype(int)], values)
    for rank_count in (1, 4, 20):
        ranks = rng.integers(1, n + 1, size=rank_count) * 1.0
        order_statistics = OrderStatistics.from_values(original, None, None, np.array([n * 1.0]), ranks)
        assert np.array_equal(order_statistics.get_values_at_ranks(ranks), np.sort(original)[ranks.astype(int) - 1])


def test_sort_terminates_with_nan():
    values = np.where(np.random.default_rng(0).random(500) < 0.7, np.nan, 1.0)
    sorted_values = values.copy()
    sort_segments(sorted_values, np.zeros(0), np.array([0, 500]))
    assert np.isnan(sorted_values).sum() == np.isnan(values).sum()
