"""The encoding and grouping of columns match NumPy and pandas."""

import numpy as np
import pandas as pd
import pytest

from confint._src.columns import layout
from confint._src.columns.vectors import encode_categorical, encode_identifiers, factorize_sorted_values


@pytest.mark.parametrize(("dtype", "bound"), [("i2", 2**15), ("i4", 2**31), ("i8", 2**49), ("i8", 2**63), ("f8", 10)])
def test_factorize_sorted_values_matches_numpy_unique(dtype, bound):
    rng = np.random.default_rng(0)
    values = rng.choice(np.r_[rng.integers(-bound, bound, 900), -bound, bound - 1], 5000).astype(dtype)
    codes, actual = factorize_sorted_values(values)
    expected, inverse = np.unique(values, return_inverse=True)
    assert (actual.dtype, actual.tolist(), codes.tolist()) == (values.dtype, expected.tolist(), inverse.tolist())


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "large_string[pyarrow]"])
def test_chunked_string_encoding_matches_object_encoding(dtype):
    rng = np.random.default_rng(0)
    values = np.array([f"v{index}" for index in range(300)] + [None], object)[rng.integers(301, size=600_001)]
    values[[300_000, -1]] = "late", "last"
    arrow_series = pd.Series(values, dtype=dtype)
    object_series = pd.Series(values, dtype=object)
    assert np.array_equal(encode_identifiers(arrow_series, "c"), encode_identifiers(object_series, "c"))
    actual = encode_categorical(arrow_series, "c")
    assert actual.levels == sorted(object_series.dropna().unique())
    assert np.array_equal(np.array([*actual.levels, None], object)[actual.codes], values)


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.float64])
def test_chunked_integer_encoding_matches_numpy_unique(dtype):
    values = np.random.default_rng(0).integers(-50, 50, 600_001).astype(dtype)
    values[[300_000, -1]] = -128, 127
    actual = encode_categorical(values, "c")
    levels, codes = np.unique(values, return_inverse=True)
    assert actual.levels == levels.tolist()
    assert np.array_equal(actual.codes, codes)


@pytest.mark.parametrize(("n", "key_count"), [(0, 3), (7, 3), (900_001, 5), (900_001, 100_000)])
def test_chunked_sort_rows_by_key_matches_stable_argsort(n, key_count):
    keys = np.random.default_rng(0).integers(key_count, size=n)
    index = 2 * np.arange(n)
    order, sizes = layout.sort_rows_by_key(index, keys, key_count)
    assert np.array_equal(order, index[np.argsort(keys, kind="stable")])
    assert np.array_equal(sizes, np.bincount(keys, minlength=key_count))
