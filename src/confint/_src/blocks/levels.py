"""The levels of absorbed fixed effects, and block builders that subtract the effects or add their dummies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    InvalidInputError,
    format_unknown_name,
    format_value,
)
from confint._src.blocks.block_builder import BlockBuilder, BlockBuilderDecorator
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.columns.groups import factorize_codes, select_indexed_rows
from confint._src.columns.layout import get_row_indices
from confint._src.columns.vectors import CategoricalColumn, build_occurrence_mask
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.columns import NO_CENTERS
from confint._src.kernels.levels import merge_connected_levels, subtract_level_effects

FactorColumnNames = tuple[str, ...]  # the column names of a factor, which has one level per combination of their values

_NESTING_PRECHECK_ROW_COUNT = 20_000
_INT64_KEY_LIMIT = 2**63


@dataclass(frozen=True, eq=False)
class FixedEffectLevels:
    """The fixed-effect levels of a set of rows, numbered consecutively across factors. Groups share no level.

    Attributes:
        factors: The absorbed factors, in order of decreasing level count.
        labels: The labels of each column that a factor uses.
        keys: Per factor, the sorted key of each level: a mixed-radix number of the group and the label codes.
        attached_codes: The level of each row of the data source, of shape (factor count, row count). It is not stored.
    """

    factors: list[FactorColumnNames]
    labels: dict[str, list[Any]]
    keys: list[IntArray]
    attached_codes: IntArray | None

    @staticmethod
    def from_design_matrix(
        rows: RandomAccessBlockSource, factors: Sequence[FactorColumnNames], zeroed: bool = True
    ) -> "FixedEffectLevels":
        """Enumerate the levels of `factors` in `rows`.

        Unless `zeroed`, the codes of the data source's other rows are left uninitialized, so that the cost for one
        group of many is proportional to its size.
        """
        frame = rows.builder.frame
        index = rows.row_indices
        labels = {name: frame.labels[name].levels for factor in factors for name in factor}
        encodings = [
            factorize_codes(_compute_level_keys([frame.labels[name] for name in factor], index, rows.group_codes))
            for factor in factors
        ]
        factor_order = sorted(range(len(factors)), key=lambda factor_index: -len(encodings[factor_index][1]))
        allocate = np.zeros if zeroed else np.empty
        codes = allocate((len(factors), frame.size), np.int32)
        offset = 0
        for factor_codes, factor_index in zip(codes, factor_order, strict=True):
            local_codes, keys = encodings[factor_index]
            factor_codes[slice(None) if index is None else index] = local_codes + offset if offset else local_codes
            offset += len(keys)
        return FixedEffectLevels(
            factors=[factors[factor_index] for factor_index in factor_order],
            labels=labels,
            keys=[encodings[factor_index][1] for factor_index in factor_order],
            attached_codes=codes,
        )

    @property
    def codes(self) -> IntArray:
        """The per-row level codes, which are unavailable after unpickling."""
        assert self.attached_codes is not None
        return self.attached_codes

    @property
    def factor_offsets(self) -> IntArray:
        """The first level code of each factor, followed by the total level count."""
        return np.cumsum([0, *map(len, self.keys)])

    @property
    def group_indices(self) -> IntArray:
        """The group index of each level."""
        return np.concatenate(
            [keys // self._count_combinations(factor) for factor, keys in zip(self.factors, self.keys, strict=True)]
        )

    def count_levels(self, factor: FactorColumnNames, first_group: int, group_count: int) -> IntArray:
        """Count the levels of `factor` in each of `group_count` consecutive groups."""
        key_boundaries = np.arange(first_group, first_group + group_count + 1) * self._count_combinations(factor)
        return np.diff(np.searchsorted(self.keys[self.factors.index(factor)], key_boundaries))

    def _count_combinations(self, factor: FactorColumnNames) -> int:
        """Count the possible label combinations of `factor`, which is the key range of one group."""
        return math.prod(len(self.labels[name]) for name in factor)

    def find_components(self, first: int, second: int, index: IntArray | None) -> IntArray:
        """Label each level with the smallest level of its connected component.

        Each indexed row connects its levels of the factors with indices `first` and `second`.
        """
        roots = np.arange(self.factor_offsets[-1], dtype=np.int32)
        merge_connected_levels(
            select_indexed_rows(self.codes[first], index), select_indexed_rows(self.codes[second], index), roots
        )
        return roots

    def find_nested_factors(self, clusters: IntArray, index: IntArray | None) -> list[FactorColumnNames]:
        """Return the factors that are nested in the clusters: each of their levels lies in one cluster."""
        cluster_by_level = np.empty(self.factor_offsets[-1], clusters.dtype)
        cluster_codes = select_indexed_rows(clusters, index)

        def is_nested(codes: IntArray, rows: slice) -> bool:
            """Return whether each level has a single cluster within `rows`."""
            if np.array_equal(codes[rows], cluster_codes[rows]):
                return True
            cluster_by_level[codes[rows]] = cluster_codes[rows]
            return np.array_equal(cluster_by_level[codes[rows]], cluster_codes[rows])

        codes_by_factor = (select_indexed_rows(factor_codes, index) for factor_codes in self.codes)
        return [
            factor
            for factor, codes in zip(self.factors, codes_by_factor, strict=True)
            if is_nested(codes, slice(_NESTING_PRECHECK_ROW_COUNT)) and is_nested(codes, slice(None))
        ]

    def find_level_codes(self, frame: ModelFrame, index: IntArray | None, group: int) -> IntArray:
        """Look up the level codes of new rows, of shape (factor count, frame.size).

        A level or combination that the fit of `group` did not use gets the code −1.

        Raises:
            InvalidInputError: If an indexed row has a label that is not in `labels`.
        """
        codes = np.zeros((len(self.factors), frame.size), np.int32)
        recoded_columns = {}
        for name, levels in self.labels.items():
            new_column = frame.labels[name]
            index_by_level = {level: level_index for level_index, level in enumerate(levels)}
            index_by_level |= {
                str(level): level_index
                for level, level_index in index_by_level.items()
                if str(level) not in index_by_level
            }
            level_indices = np.array(
                [index_by_level.get(level, index_by_level.get(str(level), -1)) for level in new_column.levels]
            )
            is_present = build_occurrence_mask(select_indexed_rows(new_column.codes, index), len(level_indices))
            unknown_codes = np.flatnonzero((level_indices < 0) & is_present)
            if len(unknown_codes):
                unknown_level = new_column.levels[unknown_codes[0]]
                raise InvalidInputError(
                    f"In the fit's {format_value(name)}: {format_unknown_name('level', unknown_level, levels)}"
                )
            recoded_columns[name] = CategoricalColumn(level_indices[new_column.codes], levels)

        indexer = slice(None) if index is None else index
        for factor_codes, factor, keys, offset in zip(
            codes, self.factors, self.keys, self.factor_offsets, strict=False
        ):
            group_offset = group * self._count_combinations(factor)
            new_keys = _compute_level_keys([recoded_columns[name] for name in factor], index, None) + group_offset
            key_indices = np.searchsorted(keys, new_keys).clip(max=len(keys) - 1)
            factor_codes[indexer] = np.where(keys[key_indices] == new_keys, offset + key_indices, -1)
        return codes


def _compute_level_keys(columns: list[CategoricalColumn], index: IntArray | None, groups: IntArray | None) -> IntArray:
    """Combine the group and the codes of each column into one mixed-radix key per indexed row."""
    group_count = 1 if groups is None else int(groups.max()) + 1
    if math.prod(len(column.levels) for column in columns) * group_count >= _INT64_KEY_LIMIT:
        raise InvalidInputError("An absorbed factor combines too many values. Make the combination a column.")
    keys = groups
    for column in columns:
        codes = select_indexed_rows(column.codes, index)
        keys = codes if keys is None else keys.astype(np.int64) * len(column.levels) + codes
    assert keys is not None
    return keys


class DemeanedBlockBuilder(BlockBuilderDecorator):
    """A builder that subtracts fixed effects from the leading variables of another builder's blocks."""

    def __init__(self, base: BlockBuilder, codes: IntArray, effects: FloatArray, column_count: int) -> None:
        """Wrap `base`, to subtract the padded `effects` of the level `codes` from `column_count` buffer rows."""
        super().__init__(base, base.layout)
        self._codes = codes
        self._effects = effects
        self._column_count = column_count

    def fill_block(self, order: IntArray, start: int, stop: int, buffer: FloatArray, origins: FloatArray) -> None:
        """Write the base block, and subtract the effects of each observation's levels."""
        self.base.fill_block(order, start, stop, buffer, NO_CENTERS)
        subtract_level_effects(buffer[: self._column_count], self._effects, self._codes, order, start)


class DummyAugmentedBlockBuilder(BlockBuilderDecorator):
    """A builder that prepends one dummy column per fixed-effect level to another builder's blocks."""

    def __init__(self, base: BlockBuilder, levels: FixedEffectLevels) -> None:
        """Wrap `base`, shifting its buffer rows by the level count."""
        self._codes = levels.codes
        self._dummy_count = int(levels.factor_offsets[-1])
        super().__init__(base, base.layout.prepend_columns(self._dummy_count))

    def fill_block(self, order: IntArray, start: int, stop: int, buffer: FloatArray, origins: FloatArray) -> None:
        """Write the dummies, followed by the base block."""
        self.base.fill_block(order, start, stop, buffer[self._dummy_count :], NO_CENTERS)
        buffer[: self._dummy_count] = 0.0
        buffer[self._codes[:, get_row_indices(order, start, stop)], np.arange(stop - start)] = 1.0
