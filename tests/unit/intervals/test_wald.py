"""The critical values of Wald intervals."""

import numpy as np
import pytest
from scipy import stats

from confint._src.intervals.wald import compute_t_critical_value


@pytest.mark.parametrize("tail", [0.9, 0.5, 0.4, 0.025, 1e-8])
@pytest.mark.parametrize(("min_df", "max_df"), [(1, 1e9), (2.5, 18), (1e4, 1e5), (7, 7), (-3, -1)])
def test_vectorized_t_critical_values_match_scipy(tail, min_df, max_df):
    df = np.r_[np.geomspace(min_df, max_df, 20_000), np.nan, np.inf if max_df == 1e9 else max_df]
    np.testing.assert_allclose(compute_t_critical_value(tail, df), stats.t.isf(tail, df), rtol=1e-11, atol=1e-15)
