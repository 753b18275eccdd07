"""Preparation of a formula's response, as a numeric column or as an event indicator.

Each `prepare_` function validates the response with reductions over a frame, and returns a function of one chunk.
"""

import itertools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from confint._src.base.arrays import NumericArray
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_list,
    format_unknown_name,
    format_value,
)
from confint._src.columns.vectors import CategoricalColumn, as_list, check_level_count
from confint._src.formula.expressions import VariableNode
from confint._src.formula.parser import Factor, Formula
from confint._src.frame.categorical_factors import prepare_categorical_factor
from confint._src.frame.column_checks import check_magnitude
from confint._src.frame.design import fit_transform_state
from confint._src.frame.model_frame import ChunkColumn, FrameSource, ModelFrame

_MISSING_VALUE_PATTERN = r"(?i)\s*(n/?a|#n/a|nan|null|[.?]|)\s*"
_UNUSED_CODE = -2  # matches no row: levels have codes from 0, and missing values have −1


def prepare_numeric_response(outcome: Factor, frame: FrameSource) -> ChunkColumn:
    """Validate `outcome` as one numeric column, and return the function that computes it for a chunk of `frame`.

    Raises:
        InvalidInputError: If `outcome` is categorical, has several columns, or has values of extreme magnitude.
        UnsupportedOptionError: If it has a stateful transform, and the frame has groups.
    """
    category = prepare_categorical_factor(outcome, frame, {})
    if category is not None:
        raise InvalidInputError(
            f"{format_value(outcome.name)} holds labels ({format_list(category.levels, 4)}) where numbers are needed. "
            "Convert it to numbers. For a binary outcome, use proportion() or logit()."
        )
    node = outcome.node
    if isinstance(node, VariableNode):
        return lambda chunk: _get_numeric_column(chunk, node.name)

    outcome_formula = Formula(None, ((outcome,),))
    if outcome_formula.stateful_transforms and frame.schema.groups is not None:
        raise UnsupportedOptionError(
            f"With by=, it is unclear which rows {format_value(outcome.name)} should be fitted to. Make it a column."
        )
    state = fit_transform_state(outcome_formula, frame)
    get_used_values = frame.cache_chunk_function(
        lambda chunk: chunk.evaluate_expression(node, state, chunk.row_indices)
    )
    if get_used_values(frame.schema).ndim > 1:
        raise InvalidInputError(f"The outcome {format_value(outcome.name)} has several columns, and must have one.")
    max_magnitude = frame.reduce_chunks(lambda chunk: np.abs(get_used_values(chunk)).max(initial=0), np.maximum)
    check_magnitude(outcome.name, np.array([max_magnitude]), None)
    return frame.cache_chunk_function(lambda chunk: chunk.expand_to_all_rows(get_used_values(chunk), chunk.row_indices))


def _get_numeric_column(chunk: ModelFrame, name: str) -> NumericArray:
    """Return a column that is known to be numeric."""
    column = chunk.columns[name]
    assert not isinstance(column, CategoricalColumn)
    return column


def evaluate_numeric_response(outcome: Factor, frame: ModelFrame) -> NumericArray:
    """Validate and evaluate `outcome` on an in-memory frame, as a numeric column of shape (frame.size,)."""
    return prepare_numeric_response(outcome, frame)(frame)


def get_numeric_columns(names: Iterable[str], frame: ModelFrame) -> list[NumericArray]:
    """Return the named columns, rejecting any that is not numeric."""
    return [evaluate_numeric_response(Factor(name, VariableNode(name)), frame) for name in names]


def _check_zero_or_one(name: str, values: NumericArray) -> None:
    """Reject values of the outcome `name` other than 0 and 1."""
    is_invalid = (values != 0) & (values != 1)
    if is_invalid.any():
        raise InvalidInputError(
            f"{format_value(name)} holds {values[is_invalid][0]:g}, and must be 0 or 1, true or false, or two labels. "
            "If it has two values, name the event with event=; otherwise compare it with a threshold, "
            "or pass numbers of successes to glm() with trials=."
        )


def _find_distinct_values(name: str, frame: FrameSource, compute_column: ChunkColumn) -> list[Any]:
    """Find the sorted distinct values of the outcome `name` in the used rows, in one pass."""

    def merge_values(left: NumericArray, right: NumericArray) -> NumericArray:
        """Return the sorted union, whose size is limited so that it fits in memory."""
        check_level_count(name, max(len(left), len(right)))
        return np.union1d(left, right)

    values = frame.reduce_chunks(lambda chunk: np.unique(chunk.select_used_rows(compute_column(chunk))), merge_values)
    return as_list(values)


def resolve_event_level(outcome: Factor, frame: FrameSource, event: Any, *, many: bool = False) -> Any:
    """Validate a binary outcome, and determine which of its values is the event.

    Args:
        outcome: The response.
        frame: The model frame.
        event: The `event=` argument. If None, the event of a categorical outcome is its last observed level.
        many: Whether the outcome may have more than two values, provided that `event` is given.

    Returns:
        The event's value, or None for a numeric 0/1 outcome without `event=`.
    """
    category = prepare_categorical_factor(outcome, frame, {})
    if category is None:
        compute_column = prepare_numeric_response(outcome, frame)
        if event is None:
            frame.check_chunks(
                lambda chunk: _check_zero_or_one(outcome.name, chunk.select_used_rows(compute_column(chunk)))
            )
            return None
        levels = _find_distinct_values(outcome.name, frame, compute_column)
    else:
        levels = list(itertools.compress(category.levels, category.find_present_levels(frame).tolist()))

    for level in levels:
        if isinstance(level, str) and re.fullmatch(_MISSING_VALUE_PATTERN, level):
            raise InvalidInputError(
                f"{format_value(outcome.name)} holds {format_value(level)}, which looks like a missing value. Make it "
                "one, or rename it."
            )
    if len(levels) > 2 and not (many and event is not None):
        hint = "Name one with event=." if many else f"Recode it, as in I({outcome.name} == {format_value(levels[-1])})."
        raise InvalidInputError(
            f"{format_value(outcome.name)} has {len(levels):,} values ({format_list(levels, 5)}), not two. {hint}"
        )
    if event is None:
        if len(levels) == 1:
            raise InvalidInputError(
                f"{format_value(outcome.name)} is always {format_value(levels[0])}, so it is unknown which value is "
                "the event. Code it as true or false."
            )
        return levels[-1]

    if category is not None:
        candidate_levels = category.levels
    elif set(levels) <= {0, 1}:
        candidate_levels = [*levels, 0, 1]
    else:
        candidate_levels = levels
    return _find_event_level(event, candidate_levels, outcome)


def prepare_event_mask(outcome: Factor, frame: FrameSource, event: Any) -> ChunkColumn:
    """Return the function that flags a chunk's rows in which `outcome` equals `event`, or 1 if `event` is None."""
    category = prepare_categorical_factor(outcome, frame, {})
    if category is None:
        compute_values = prepare_numeric_response(outcome, frame)
        event_value = 1 if event is None else event
    else:
        compute_values = category.compute_codes
        event_value = category.levels.index(event) if event in category.levels else _UNUSED_CODE
    return frame.cache_chunk_function(lambda chunk: compute_values(chunk) == event_value)


def _find_event_level(event: Any, levels: list[Any], outcome: Factor) -> Any:
    """Return the level that `event` denotes. On the command line, numbers and booleans arrive as strings."""
    for level in levels:
        representations = {str(level)}
        if isinstance(level, int | float):
            representations.add(f"{level:g}")
            if level in (0, 1):
                representations |= {str(bool(level)), str(bool(level)).lower()}
        is_match = event in representations if isinstance(event, str) else np.ndim(event) == 0 and level == event
        if is_match:
            return level
    raise InvalidInputError(
        f"event= is not a value of {format_value(outcome.name)}. {format_unknown_name('value', event, levels)} If the "
        "event never happened, pass true or false values."
    )
