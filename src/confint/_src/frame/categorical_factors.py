"""Evaluation of a formula's categorical factors, in one chunk and with levels that all chunks share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, IntArray
from confint._src.columns.vectors import (
    CategoricalColumn,
    build_occurrence_mask,
    check_level_count,
    check_sampled_level_count,
    encode_categorical,
)
from confint._src.formula.expressions import TransformState, VariableNode, is_condition
from confint._src.formula.parser import Factor
from confint._src.frame.model_frame import FrameSource, ModelFrame


class CategoricalFactor(NamedTuple):
    """A categorical factor of a frame.

    Attributes:
        levels: The levels. Those of a column may include some that no used row has.
        compute_codes: Computes the index in `levels` of each row of a chunk, of shape (chunk.size,).
    """

    levels: list[Any]
    compute_codes: Callable[[ModelFrame], IntArray]

    def find_present_levels(self, frame: FrameSource) -> BoolArray:
        """Find the mask of the levels that occur in the used rows, in one pass."""
        return frame.reduce_chunks(
            lambda chunk: build_occurrence_mask(chunk.select_used_rows(self.compute_codes(chunk)), len(self.levels)),
            np.logical_or,
        )


def prepare_categorical_factor(factor: Factor, frame: FrameSource, state: TransformState) -> CategoricalFactor | None:
    """Determine the levels of `factor`, which takes one pass if it is an expression. Return None if it is numeric."""

    def evaluate_chunk(chunk: ModelFrame) -> CategoricalColumn:
        """Evaluate the factor with the chunk's own levels."""
        column = evaluate_categorical_factor(factor, chunk, state, chunk.row_indices)
        assert column is not None
        return column

    if isinstance(factor.node, VariableNode):
        schema_column = evaluate_categorical_factor(factor, frame.schema, state, None)
        if schema_column is None:
            return None
        return CategoricalFactor(schema_column.levels, lambda chunk: evaluate_chunk(chunk).codes)
    if factor.coding is None:
        return None

    get_column = frame.cache_chunk_function(evaluate_chunk)
    levels = frame.reduce_chunks(lambda chunk: get_column(chunk).levels, partial(_merge_levels, factor.name))

    def compute_codes(chunk: ModelFrame) -> IntArray:
        """Convert the chunk's own codes to indices in `levels`."""
        column = get_column(chunk)
        if len(column.levels) == len(levels):
            return column.codes
        return np.searchsorted(levels, column.levels).astype(np.int32)[column.codes]

    return CategoricalFactor(levels, compute_codes)


def _merge_levels(factor_name: str, left: list[Any], right: list[Any]) -> list[Any]:
    """Return the sorted union of two lists of an expression's levels. They are floats if either list has floats."""
    levels = sorted({*left, *right})
    check_level_count(factor_name, len(levels))
    has_floats = any(isinstance(level, float) for level in (*left[:1], *right[:1]))
    return [float(level) for level in levels] if has_floats else levels


def evaluate_categorical_factor(
    factor: Factor, frame: ModelFrame, state: TransformState, index: IntArray | None
) -> CategoricalColumn | None:
    """Evaluate `factor` as a categorical column, or return None if it is numeric."""
    if isinstance(factor.node, VariableNode):
        column = frame.labels[factor.node.name] if factor.coding else frame.columns[factor.node.name]
        return column if isinstance(column, CategoricalColumn) else None
    if factor.coding is None:
        return None
    values = frame.evaluate_expression(factor.node, state, index)
    check_sampled_level_count(values, factor.name, coded=True)
    labels = encode_categorical(values, factor.name)
    level_type: type
    if is_condition(factor.node):
        level_type = bool
    elif all(level.is_integer() for level in labels.levels):
        level_type = int
    else:
        level_type = float
    return CategoricalColumn(
        frame.expand_to_all_rows(labels.codes, index), [level_type(level) for level in labels.levels]
    )
