"""Checks of whole columns: their lengths, magnitudes, missing values and checksums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray, NumericArray, get_recomputation_tolerance
from confint._src.base.errors import (
    InvalidInputError,
    format_count,
    format_value,
)
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.vectors import (
    CategoricalColumn,
    Column,
)
from confint._src.kernels.columns import build_column_descriptors, scan_column_values
from confint._src.kernels.threads import parallel_map, split_range

# Bounds on a column's largest magnitude, within which its squares and products are representable in float64.
MAX_MAGNITUDE = 1e100
MIN_MAGNITUDE = 1e-100
_SCAN_CHUNK_SIZE = 2**17


def are_equal_up_to_rounding(old: NumericArray, new: NumericArray) -> bool:
    """Compare a column with a second read of it, in which a query may have summed in another order.

    Two views of the same memory are not compared: the checksums detect a change there.
    """
    if old.__array_interface__ == new.__array_interface__ or np.array_equal(old, new, equal_nan=True):
        return True
    if old.shape != new.shape or old.dtype.kind != "f":
        return False
    tolerance = get_recomputation_tolerance(old.dtype)
    typical_size = np.median(np.abs(old[np.isfinite(old)]))
    return np.allclose(old, new, rtol=tolerance, atol=tolerance * typical_size, equal_nan=True)


def filter_numeric_columns(columns: dict[str, Column]) -> list[NumericArray]:
    """Return the columns that are not categorical."""
    return [column for column in columns.values() if not isinstance(column, CategoricalColumn)]


def check_lengths(named_columns: Sequence[tuple[str, Any]]) -> int:
    """Check that all columns have the same length, and return it."""
    first_name, first_column = named_columns[0]
    row_count = len(first_column)
    for name, column in named_columns:
        if len(column) != row_count:
            raise InvalidInputError(
                f"{format_value(name)} has {format_count(len(column), 'value')} and {format_value(first_name)} has "
                f"{row_count:,}. Each needs one value for every row."
            )
    return row_count


def scan_columns(arrays: list[NumericArray], row_count: int) -> tuple[BoolArray, FloatArray]:
    """Scan numeric columns in one parallel pass.

    Returns:
        The mask of rows that contain a NaN, of shape (row_count,), and a summary of shape (len(arrays), 3)
        with each array's checksum, sum of absolute values and NaN count.
    """
    is_missing = np.zeros(row_count, bool)
    sources = build_column_descriptors(arrays, range(len(arrays)), row_count)
    row_ranges = split_range(row_count, _SCAN_CHUNK_SIZE) or [(0, 0)]
    summaries = list(parallel_map(lambda row_range: scan_column_values(sources, *row_range, is_missing), row_ranges))
    if len(summaries) == 1:
        return is_missing, summaries[0]
    # Each chunk's checksum gets a different multiplier, so that moving rows between chunks changes the total.
    with np.errstate(all="ignore"):
        scaled_summaries = [summary * (1 + index / 7, 1, 1) for index, summary in enumerate(summaries)]
        return is_missing, np.sum(scaled_summaries, 0)


def check_magnitude(name: str, column: NumericArray, index: IntArray | None) -> None:
    """Reject infinities, and values whose squares and products would overflow or underflow float64."""
    values = select_indexed_rows(column, index)
    if not len(values):
        return
    extreme_index = int(np.abs(values).argmax())
    value = float(values[extreme_index])
    row_index = extreme_index if index is None else int(index[extreme_index])
    if np.isinf(value):
        raise InvalidInputError(
            f"{format_value(name)} is {value} in row {row_index:,} (counting from 0). Correct the value, or make it "
            "missing (NaN) to have the row dropped."
        )
    if abs(value) > MAX_MAGNITUDE or 0 < abs(value) < MIN_MAGNITUDE:
        raise InvalidInputError(
            f"The largest value of {format_value(name)} is {value:g}, outside the range from {MIN_MAGNITUDE:g} to "
            f"{MAX_MAGNITUDE:g} in which its powers can be computed. Change its units."
        )
