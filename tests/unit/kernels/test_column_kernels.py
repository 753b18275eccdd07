"""The kernels that gather and scan columns match NumPy."""

import numpy as np
import pytest
from support import assert_close

from confint._src.kernels.columns import (
    ALL_ROWS_INDEX,
    build_column_descriptors,
    gather_column_rows,
    scan_column_values,
)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "i4", "i2", "i1", "u1", "?"])
def test_column_kernels_support_all_dtypes_strides_and_orders(dtype, order):
    rng = np.random.default_rng(0)
    matrix = np.asarray((200 * rng.random((1203, 11)) - 100 * (dtype != "u1")).astype(dtype), order=order)
    columns = [rng.normal(size=1203), *matrix.T, matrix[::-1, 2], np.broadcast_to(2.5, 1203)]
    descriptors = build_column_descriptors(columns, range(len(columns)), 1203)
    dense = np.array(columns, float)
    for index in (ALL_ROWS_INDEX, rng.permutation(1203), np.flatnonzero(rng.random(1203) < 0.9)):
        for start, stop in ((0, 1), (3, 1000), (8, 72)):
            origins = np.arange(len(columns) - 1) + 1.0
            output = np.empty((len(columns), stop - start))
            remaining_origins = origins.copy()
            gather_column_rows(descriptors, index, start, stop, output, remaining_origins)
            output[:-1] -= remaining_origins[:, None]
            expected = dense[:, index[start:stop] if len(index) else slice(start, stop)]
            assert np.array_equal(output, expected - np.r_[origins, 0.0][:, None])
    nan_column_index = 0 if matrix.dtype.kind != "f" else 5
    columns[nan_column_index][[0, 700]] = np.nan
    dense[nan_column_index, [0, 700]] = np.nan
    is_missing = np.zeros(1203, bool)
    summary = scan_column_values(descriptors, 0, 1203, is_missing)
    assert np.flatnonzero(is_missing).tolist() == [0, 700]
    assert_close(summary[:, 1:], np.c_[np.nansum(np.abs(dense), axis=1), np.isnan(dense).sum(axis=1)])
