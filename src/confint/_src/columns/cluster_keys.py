"""Keys for the clusters of streamed data, which must agree between chunks that are encoded independently."""

from decimal import Decimal
from typing import Any

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.columns.vectors import (
    HASH_MULTIPLIER,
    convert_column,
    encode_categorical,
    encode_ordered_levels,
    is_library_instance,
)

_DATE_TYPES = ("datetime64", "datetime", "date")  # as pandas infers them
_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")


def compute_cluster_keys(vector: Any, name: str) -> IntArray:
    """Compute a key of 63 bits for each value of a pandas or Polars Series, or -1 where it is missing.

    A key depends on the value alone, and not on the dtype, which can differ between the partitions of a Dask frame.
    A non-negative integer is used as the key, and any other value is hashed.
    """
    if is_library_instance(vector, "polars", "Series"):
        keys, is_missing = _compute_polars_keys(vector, name)
    else:
        keys = _compute_pandas_keys(vector, name)
        is_missing = np.asarray(vector.isna())
    if keys.min(initial=0) < 0:  # map negative keys to non-negative ones that are unlikely to collide
        keys ^= keys >> 63 & HASH_MULTIPLIER | keys & -(2**63)
    keys[is_missing] = -1
    return keys


def _compute_float_keys(floats: Any) -> IntArray:
    """Convert integer-valued floats to int64, and hash the bits of the others."""
    values = np.asarray(floats, np.float64)
    is_integer = (np.floor(values) == values) & (np.abs(values) < 2.0**63)
    return np.where(
        is_integer, np.where(is_integer, values, 0).astype(np.int64), values.view(np.int64) * HASH_MULTIPLIER
    )


def _compute_polars_keys(series: Any, name: str) -> tuple[IntArray, Any]:
    """Compute the signed keys of a Polars Series, and its missing-value mask."""
    if series.dtype.is_nested() or series.dtype.is_object():
        encode_categorical(series, name)  # raises the error for an unsupported dtype
    if series.dtype.is_temporal():
        series = series.to_physical()
    if series.dtype.is_float():
        values = np.asarray(convert_column(series, name))
        return _compute_float_keys(values), np.isnan(values)
    if series.dtype.is_integer() and "128" not in str(series.dtype):
        keys = series.fill_null(0)
    else:
        keys = series.cast(str).str.normalize("NFC").hash()
    return keys.to_numpy().astype(np.int64), series.is_null().to_numpy()


def _compute_pandas_keys(series: Any, name: str) -> IntArray:
    """Compute the signed keys of a pandas Series. The keys of missing values are arbitrary."""
    import pandas as pd

    if series.dtype.kind == "f":
        return _compute_float_keys(convert_column(series, name))
    if series.dtype.kind in "iu":
        return np.asarray(series.fillna(0).to_numpy().astype(np.int64))
    codes, levels = encode_ordered_levels(series, name)
    levels = pd.Index(levels.to_list() if is_library_instance(levels, "polars", "Series") else levels)
    if levels.inferred_type in _DATE_TYPES:
        level_keys = _compute_duration_keys(
            pd.to_datetime(levels, utc=True).tz_localize(None) - pd.Timestamp(0, unit="s")
        )
    elif levels.inferred_type in ("timedelta64", "timedelta"):
        level_keys = _compute_duration_keys(pd.to_timedelta(levels))
    elif levels.inferred_type in _NUMBER_TYPES:
        level_keys = np.array([_compute_number_key(level) for level in levels.tolist()], np.uint64).view(np.int64)
    else:
        level_keys = pd.util.hash_array(np.asarray(levels.astype(str), object), categorize=False).view(np.int64)
    return np.append(level_keys, -1)[codes]


def _compute_duration_keys(durations: Any) -> IntArray:
    """Count nanoseconds modulo 2^64, whatever the unit of the TimedeltaIndex."""
    nanoseconds_per_tick = np.timedelta64(1, durations.unit) // np.timedelta64(1, "ns")
    return np.asarray(durations.asi8 * nanoseconds_per_tick)


def _compute_number_key(number: float | Decimal) -> int:
    """Compute the unsigned 64-bit key of a Python number, consistently with the keys of numeric dtypes."""
    is_integer = abs(float(number)) <= 2**64 and number == int(number)
    return int(number if is_integer else _compute_float_keys([number])[0]) % 2**64
