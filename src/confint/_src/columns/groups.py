"""The groups defined by `by=`, and operations on integer codes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.lazy import cached_property
from confint._src.columns.vectors import CategoricalColumn, build_occurrence_mask, factorize_sorted_values
from confint._src.kernels.ordering import count_keys

# Codes are factorized with a lookup table if their maximum is within these bounds, and by sorting otherwise.
_MAX_LOOKUP_ENTRIES_PER_ROW = 4
_EXTRA_LOOKUP_ENTRIES = 1000


@dataclass(frozen=True)
class GroupAssignment:
    """The assignment of the used rows to groups, which are numbered in the order of their labels.

    Attributes:
        codes: The group index of each used row.
        labels: For each `by=` column, the label of each group.
        count: The number of groups.
    """

    codes: IntArray
    labels: dict[str, list[Any]]
    count: int

    @cached_property
    def sizes(self) -> IntArray:
        """The row count of each group."""
        return count_rows_by_code(self.codes, self.count)


def count_rows_by_code(codes: IntArray, count: int) -> IntArray:
    """Count the rows that have each code in `range(count)`."""
    sizes = np.zeros(count, np.int64)
    count_keys(codes, sizes)
    return sizes


def select_indexed_rows(values: NumericArray, index: IntArray | slice | None) -> NumericArray:
    """Return `values[index]`, or all values if `index` is None."""
    return values if index is None else values[index]


def compute_total_weights(
    weights: FloatArray | None, counts: FloatArray | None, index: IntArray | slice | None
) -> FloatArray | None:
    """Compute weight × count of the indexed rows, or return None if they have neither."""
    factors = [select_indexed_rows(column, index) for column in (weights, counts) if column is not None]
    if not factors:
        return None
    return factors[0] * factors[1] if len(factors) == 2 else factors[0]


def factorize_codes(codes: IntArray) -> tuple[IntArray, IntArray]:
    """Factorize non-negative integers into consecutive codes from 0 and the sorted unique values."""
    max_code = int(codes.max())
    if max_code > _MAX_LOOKUP_ENTRIES_PER_ROW * len(codes) + _EXTRA_LOOKUP_ENTRIES:
        return factorize_sorted_values(codes)
    is_present = build_occurrence_mask(codes, max_code + 1)
    if is_present.all():
        return codes.astype(np.int32, copy=False), np.arange(max_code + 1)
    return (np.cumsum(is_present, dtype=np.int32) - 1)[codes], np.flatnonzero(is_present)


def factorize_pairs(outer: IntArray, inner: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Factorize (outer, inner) pairs. Return each row's code, and the outer and inner value of each unique pair."""
    radix = int(inner.max()) + 1
    codes, unique_keys = factorize_codes(outer.astype(np.int64) * radix + inner)
    return codes, unique_keys // radix, unique_keys % radix


def _take_levels(levels: list[Any], indices: IntArray) -> list[Any]:
    """Return the levels at `indices`, without a copy if those are all levels in order."""
    if np.array_equal(indices, np.arange(len(levels))):
        return levels
    return [levels[index] for index in indices.tolist()]


def build_group_assignment(by: dict[str, CategoricalColumn], index: IntArray | None) -> GroupAssignment:
    """Assign the indexed rows to one group per observed combination of the `by=` columns."""
    first_column, *remaining_columns = (select_indexed_rows(column.codes, index) for column in by.values())
    codes, unique_codes = factorize_codes(first_column)
    level_indices = [unique_codes]  # per column, the level of each group
    for column in remaining_columns:
        codes, outer, inner = factorize_pairs(codes, column)
        level_indices = [*(indices[outer] for indices in level_indices), inner]
    labels = {name: _take_levels(by[name].levels, indices) for name, indices in zip(by, level_indices, strict=True)}
    return GroupAssignment(codes, labels, len(level_indices[0]))
