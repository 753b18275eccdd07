"""Construction of one block of the design matrix, directly from the caller's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.errors import (
    InvalidInputError,
    format_unknown_name,
    format_value,
)
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.vectors import CategoricalColumn, Column, build_occurrence_mask, encode_categorical
from confint._src.formula.expressions import VariableNode, evaluate_expression_tree, get_variable_names
from confint._src.formula.parser import Factor
from confint._src.frame.categorical_factors import evaluate_categorical_factor
from confint._src.frame.design import DesignInfo, FactorProduct, multiply_factor_columns
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.columns import NO_CENTERS, build_column_descriptors, gather_column_rows


class _CategoryLookup(NamedTuple):
    """The lookup data of one categorical factor.

    Attributes:
        buffer_row: The buffer row that receives the factor's codes.
        level_indices: For each code, the index of its level in the design, or −1 if the design lacks it.
    """

    buffer_row: int
    level_indices: IntArray


def _restore_column_type(column: Column, values: FloatArray) -> Column:
    """Convert a block's float64 values of `column` back to categorical or float32, if the column has that type."""
    if isinstance(column, CategoricalColumn):
        return CategoricalColumn(values.astype(np.intp), column.levels)
    return values.astype(np.float32) if column.dtype == np.float32 else values


class BufferLayout(NamedTuple):
    """The assignment of variables to the rows of a block's buffer.

    The buffer rows are the design columns, the outcomes, the weights, counts and offset, and then the inputs of
    expressions.

    Attributes:
        design: The description of the design columns.
        column_count: The number of design columns.
        variable_count: The number of design columns plus outcomes.
        row_count: The number of buffer rows.
        weights_row: The buffer row of the weights, or None. Likewise `counts_row` and `offset_row`.
    """

    design: DesignInfo
    column_count: int
    variable_count: int
    row_count: int
    weights_row: int | None
    counts_row: int | None
    offset_row: int | None

    def prepend_columns(self, count: int) -> "BufferLayout":
        """Return the layout with `count` more design columns, which precede the others."""
        return BufferLayout(
            design=self.design,
            column_count=self.column_count + count,
            variable_count=self.variable_count + count,
            row_count=self.row_count + count,
            weights_row=None if self.weights_row is None else self.weights_row + count,
            counts_row=None if self.counts_row is None else self.counts_row + count,
            offset_row=None if self.offset_row is None else self.offset_row + count,
        )


class BlockBuilder(ABC):
    """A writer of design matrix blocks from in-memory columns, into a buffer that has one row per variable.

    Attributes:
        layout: The rows of the buffer.
        frame: The model frame. `size`, `weights` and `counts` are those of the frame.
        outcomes: The response columns, each of shape (size,).
        row_indices: The rows that blocks may contain, or None for all rows.
        subtrahends: For some design columns, by index, per-row values that are subtracted from them.
        column_tolerances: Per group and column, an error in the column's norm that its values do not reveal.
        absorption_weights: The weights with which absorbed effects were fitted, if they differ from the row weights.
    """

    column_tolerances: FloatArray | None = None
    absorption_weights: FloatArray | None = None

    def __init__(
        self,
        layout: BufferLayout,
        frame: ModelFrame,
        outcomes: Sequence[NumericArray],
        row_indices: IntArray | None,
        subtrahends: Mapping[int, FloatArray],
    ) -> None:
        """Store the layout and the columns from which blocks are built."""
        self.layout = layout
        self.design = layout.design
        self.frame = frame
        self.size = frame.size
        self.weights = frame.weights
        self.counts = frame.counts
        self.outcomes = outcomes
        self.row_indices = row_indices
        self.subtrahends = subtrahends

    @abstractmethod
    def fill_block(self, order: IntArray, start: int, stop: int, buffer: FloatArray, origins: FloatArray) -> None:
        """Write the observations `order[start:stop]` into `buffer`, of shape (layout.row_count, stop − start).

        Some of the `origins` may be subtracted during the copy. Those entries of `origins` are set to zero.
        """

    def replace_outcomes(
        self,
        outcomes: Sequence[NumericArray] | None = None,
        subtrahends: Mapping[int, FloatArray] | None = None,
        **changes: Any,
    ) -> "DesignBlockBuilder":
        """Return an undecorated builder of the design, with other outcomes or other frame `weights` or `offset`."""
        frame = replace(self.frame, **changes)
        return DesignBlockBuilder(
            self.design, frame, outcomes or self.outcomes, self.row_indices, subtrahends or self.subtrahends
        )


class BlockBuilderDecorator(BlockBuilder):
    """A builder that modifies the blocks of another builder, `base`."""

    def __init__(self, base: BlockBuilder, layout: BufferLayout) -> None:
        """Wrap `base`, whose blocks have `layout` after the modification."""
        super().__init__(layout, base.frame, base.outcomes, base.row_indices, base.subtrahends)
        self.base = base
        self.column_tolerances = base.column_tolerances
        self.absorption_weights = base.absorption_weights


class DesignBlockBuilder(BlockBuilder):
    """A builder that evaluates the terms of a design."""

    def __init__(
        self,
        design: DesignInfo,
        frame: ModelFrame,
        outcomes: Sequence[NumericArray],
        index: IntArray | None,
        subtrahends: Mapping[int, FloatArray] = {},
    ) -> None:
        """Assign the buffer rows. `subtrahends` maps a column index to per-row values to subtract from that column."""
        column_count = len(design.names)
        variable_count = column_count + len(outcomes)
        self._buffer_row_count = variable_count
        self._arrays = list(outcomes)  # the arrays that are copied into the buffer
        self._target_rows = list(range(column_count, variable_count))  # the buffer row of each
        weights_row = None if frame.weights is None else self._append_buffer_row(frame.weights)
        counts_row = None if frame.counts is None else self._append_buffer_row(frame.counts)
        offset_row = None if frame.offset is None else self._append_buffer_row(frame.offset)
        self._subtrahend_rows = {
            column_index: self._append_buffer_row(values) for column_index, values in subtrahends.items()
        }
        self._category_lookups = {
            factor: self._register_category(factor, design, frame, index) for factor in design.categories
        }
        self._inputs: dict[str, tuple[int, Column]] = {}  # the buffer row and the column of each expression input
        # The products that are not copies of a column, each with its range of buffer rows.
        self._computed_products: list[tuple[FactorProduct, int, int]] = []

        start = 0
        for product, width in zip(design.interaction_terms, design.term_column_counts, strict=True):
            node = product[0][0].node if len(product) == 1 and product[0][0] not in self._category_lookups else None
            column = frame.columns[node.name] if isinstance(node, VariableNode) else None
            if column is not None and not isinstance(column, CategoricalColumn):
                self._arrays.append(column)
                self._target_rows.append(start)
            elif width:
                self._computed_products.append((product, start, start + width))
                self._register_inputs(product, frame)
            start += width
        self._sources = build_column_descriptors(self._arrays, self._target_rows, frame.size)
        layout = BufferLayout(
            design=design,
            column_count=column_count,
            variable_count=variable_count,
            row_count=self._buffer_row_count,
            weights_row=weights_row,
            counts_row=counts_row,
            offset_row=offset_row,
        )
        super().__init__(layout, frame, outcomes, index, subtrahends)

    def _append_buffer_row(self, array: NumericArray) -> int:
        """Append a buffer row that receives the values of `array`, and return its index."""
        self._arrays.append(array)
        self._target_rows.append(self._buffer_row_count)
        self._buffer_row_count += 1
        return self._buffer_row_count - 1

    def _register_inputs(self, product: FactorProduct, frame: ModelFrame) -> None:
        """Give a buffer row to each column that the numeric factors of `product` read, unless it has one."""
        for factor, _ in product:
            if factor in self._category_lookups:
                continue
            for name in get_variable_names(factor.node):
                if name not in self._inputs:
                    column = frame.columns[name]
                    buffer_row = self._append_buffer_row(
                        column.codes if isinstance(column, CategoricalColumn) else column
                    )
                    self._inputs[name] = buffer_row, column

    def _register_category(
        self, factor: Factor, design: DesignInfo, frame: ModelFrame, index: IntArray | None
    ) -> _CategoryLookup:
        """Give a buffer row to the codes of `factor`, rejecting levels in the indexed rows that the design lacks."""
        labels = evaluate_categorical_factor(factor, frame, design.transforms, index)
        design_levels = design.categories[factor].levels
        if labels is None:  # at prediction, numeric levels may arrive in a numeric column
            labels = encode_categorical(frame.columns[factor.name], factor.name)
        index_by_level = {level: level_index for level_index, level in enumerate(design_levels)}
        level_indices = np.array([index_by_level.get(level, -1) for level in labels.levels])
        if (level_indices < 0).any():
            is_present = build_occurrence_mask(select_indexed_rows(labels.codes, index), len(level_indices))
            unknown_codes = np.flatnonzero((level_indices < 0) & is_present)
            if len(unknown_codes):
                level = labels.levels[unknown_codes[0]]
                raise InvalidInputError(
                    f"In the fit's {format_value(factor.name)}: {format_unknown_name('level', level, design_levels)}"
                )
        return _CategoryLookup(self._append_buffer_row(labels.codes), level_indices)

    def fill_block(self, order: IntArray, start: int, stop: int, buffer: FloatArray, origins: FloatArray) -> None:
        """Copy the columns of the observations, and compute the other terms from them."""
        gather_column_rows(self._sources, order, start, stop, buffer, NO_CENTERS if self._subtrahend_rows else origins)
        inputs = {name: _restore_column_type(column, buffer[row]) for name, (row, column) in self._inputs.items()}
        for product, first_row, stop_row in self._computed_products:
            out = buffer[first_row:stop_row]
            if not product:
                out[:] = 1.0
            elif len(product) == 1 and product[0][0] in self._category_lookups:
                self._build_indicators(*product[0], buffer, out)
            else:
                out[:] = multiply_factor_columns(
                    self._build_indicators(factor, is_reduced, buffer)
                    if factor in self._category_lookups
                    else evaluate_expression_tree(factor.node, inputs, self.design.transforms)
                    for factor, is_reduced in product
                )
        for column_index, row in self._subtrahend_rows.items():
            buffer[column_index] -= buffer[row]

    def _build_indicators(
        self, factor: Factor, is_reduced: bool, buffer: FloatArray, out: FloatArray | None = None
    ) -> FloatArray:
        """Build the dummy columns of a categorical factor from its codes in `buffer`."""
        lookup = self._category_lookups[factor]
        level_indices = lookup.level_indices[buffer[lookup.buffer_row].astype(np.intp)]
        return self.design.categories[factor].build_indicators(level_indices, is_reduced, out)
