"""The changes of a regression's predictors that marginal effects are reported for.

The *subject* of an effect is the data column or formula factor that is changed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray, NumericArray
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.vectors import CategoricalColumn, Column
from confint._src.formula.differentiation import find_discontinuous_variables
from confint._src.formula.expressions import (
    VariableNode,
    get_variable_names,
    is_condition,
    take_column_rows,
)
from confint._src.formula.parser import Factor
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame

_BINARY_PRECHECK_ROWS = 100  # checked first, which rejects most columns without a full scan


class PredictorChange(NamedTuple):
    """The change of one predictor whose effect is requested.

    Attributes:
        subject: A column name or a formula factor.
        values: The values that it is set to, of which the first is the reference. If empty, the effect is a derivative.
        names: The name of each effect.
    """

    subject: str | Factor
    values: list[Any]
    names: list[str]


def list_predictor_changes(
    design: DesignInfo, frame: ModelFrame, get_column_change: Callable[[str], PredictorChange]
) -> list[PredictorChange]:
    """List a change for each predictor: differences for categories, conditions and 0/1 columns, else derivatives."""
    change_by_subject: dict[str | Factor, PredictorChange] = {}
    for factor, category in design.categories.items():
        subject = factor.node.name if isinstance(factor.node, VariableNode) else factor
        reference, *other_levels = sorted(
            category.levels,
            key=lambda level: not category.has_sum_coding and level != category.levels[category.omitted_index],
        )
        names = [f"{factor.name}[T.{level}]" for level in other_levels]
        change_by_subject.setdefault(subject, PredictorChange(subject, [reference, *other_levels], names))
    ordered_subjects: dict[str | Factor, None] = {}
    categorical_subjects = set(change_by_subject)

    def is_shared_categorical(name: str) -> bool:
        """Return whether the column `name` is categorical and occurs in several factors."""
        use_count = sum(name in get_variable_names(factor.node) for factor in design.formula.factors)
        return use_count > 1 and (name in categorical_subjects or isinstance(frame.columns[name], CategoricalColumn))

    for factor in design.formula.factors:
        if factor in design.categories:
            ordered_subjects[factor.node.name if isinstance(factor.node, VariableNode) else factor] = None
        elif is_condition(factor.node) and not all(map(is_shared_categorical, get_variable_names(factor.node))):
            ordered_subjects[factor] = None
            change_by_subject[factor] = PredictorChange(factor, [0.0, 1.0], [factor.name])
        else:
            for name in get_variable_names(factor.node):
                ordered_subjects[name] = None
                change_by_subject[name] = change_by_subject.get(name) or get_column_change(name)
    return [change_by_subject[subject] for subject in ordered_subjects]


def _is_binary(values: NumericArray) -> bool:
    """Return whether every value is 0 or 1."""
    return bool(((values == 0) | (values == 1)).all())


def build_column_change(frame: ModelFrame, name: str) -> PredictorChange:
    """Build the change for the column `name`: between its levels, from 0 to 1, or a derivative."""
    column = frame.columns[name]
    if isinstance(column, CategoricalColumn):
        levels = [column.levels[code] for code in np.unique(select_indexed_rows(column.codes, frame.row_indices))]
        return PredictorChange(name, levels, [f"{name}[T.{level}]" for level in levels[1:]])
    head = (
        column[:_BINARY_PRECHECK_ROWS]
        if frame.row_indices is None
        else column[frame.row_indices[:_BINARY_PRECHECK_ROWS]]
    )
    is_binary = _is_binary(head) and _is_binary(select_indexed_rows(column, frame.row_indices))
    return PredictorChange(name, [0.0, 1.0] if is_binary else [], [name])


def find_discontinuous_predictors(design: DesignInfo, predictors: list[PredictorChange]) -> list[str]:
    """Find the columns whose effect omits a discontinuity, or a category that is computed from them."""
    held_fixed = {
        name
        for change in predictors
        if isinstance(change.subject, Factor)
        for name in get_variable_names(change.subject.node)
    }
    discontinuous = {name for factor in design.formula.factors for name in find_discontinuous_variables(factor.node)}
    return [
        change.subject
        for change in predictors
        if isinstance(change.subject, str)
        and change.subject in (held_fixed if change.values else held_fixed | discontinuous)
    ]


def build_counterfactual_column(frame: ModelFrame, name: str, row_indices: IntArray, value: Any) -> Column:
    """Return the column's observed values at `row_indices` or, if `value` is not None, that value in every row."""
    column = frame.columns[name]
    if value is None:
        return take_column_rows(column, row_indices)
    if isinstance(column, CategoricalColumn):
        return CategoricalColumn(np.zeros(len(row_indices), np.intp), [value])
    return np.full(len(row_indices), value)
