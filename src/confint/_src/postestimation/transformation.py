"""Monotone transformation of estimates and their confidence limits."""

from dataclasses import replace

import numpy as np

from confint._src.base.argument_types import ElementwiseFunction
from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
)
from confint._src.intervals.base import IntervalOptions
from confint._src.intervals.transformed import OPPOSITE_SIDE, MonotoneFunction, TransformedInterval
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.inference_table import (
    InferenceTable,
    Linearization,
)
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.delta_method import DeltaMethodSpec, build_sparse_jacobian, get_function_name


def transform_estimates(selection: EstimateSelection, function: ElementwiseFunction) -> InferenceTable:
    """Map the selected estimates and their confidence limits through a monotone `function`, keeping the p-values.

    The standard error of f(θ) is |f'(θ)| se(θ). A decreasing function exchanges the lower and upper limits.
    """
    if not callable(function):
        raise InvalidInputError(
            f"transform() needs a function, such as np.exp or lambda x: 100 * x; got {format_value(function)}."
        )
    parent = selection.table
    estimate_indices = selection.indices
    is_exp = function is np.exp
    if is_exp and parent.metadata.is_ratio:
        raise UnsupportedOptionError(
            "exp() does not apply: the estimates are ratios already. For a ratio of odds ratios, take exp() of the "
            "difference."
        )
    inner_interval = parent.interval_result.interval.select_estimates(estimate_indices)
    checked_function = MonotoneFunction(function)
    if is_exp:
        derivatives = checked_function(inner_interval.estimate)
    else:
        derivatives = checked_function.compute_derivative(inner_interval.estimate, inner_interval.std_error)
    if (derivatives > 0).any() and (derivatives < 0).any():
        raise InvalidInputError(
            "function is increasing at some estimates and decreasing at others. Transform each estimate separately."
        )
    is_increasing = not (derivatives < 0).any()
    level, side, null = parent.interval_options
    transformed_null = None if null is None else float(checked_function(np.array([null]))[0])
    function_name = get_function_name(function) or "a function"
    interval = TransformedInterval(
        estimate=checked_function(inner_interval.estimate),
        std_error=np.abs(derivatives) * inner_interval.std_error,
        df=inner_interval.df,
        inner=inner_interval,
        function=_exp if is_exp else checked_function,
        null=null,
        is_increasing=is_increasing,
        description_suffix=f"; limits transformed by {function_name}",
    )

    title_prefix = f"Transformed by {function_name}"
    if is_exp and parent.model and parent.terms and parent.model.predictors:
        title_prefix = parent.model.loss.response_model.link.exponentiated_label or title_prefix
    estimate_count = len(estimate_indices)
    jacobian = build_sparse_jacobian(
        derivatives, np.arange(estimate_count), estimate_indices, (estimate_count, len(parent.group_indices))
    )
    derivation = DeltaMethodSpec(
        linearization=Linearization(parent, jacobian, is_linear=False),
        title=f"{title_prefix}: {parent.metadata.title}",
        terms=None if parent.terms is None else [parent.terms[index] for index in estimate_indices.tolist()],
        group_indices=parent.group_indices[estimate_indices],
        interval_options=IntervalOptions(level, side if is_increasing else OPPOSITE_SIDE[side], transformed_null),
        is_ratio=is_exp,
        has_explicit_null=parent.has_explicit_null,
        untested_terms=parent.metadata.untested_terms,
    )
    table = derivation.build_table(interval, Diagnostics())
    frame_index = parent.metadata.index
    metadata = replace(table.metadata, index=None if frame_index is None else frame_index[estimate_indices])
    table = replace(table, metadata=metadata, simultaneous_family=parent.max_t_distribution, rank=parent.rank)
    _ = table.values  # Evaluate eagerly, so that a function that is not monotone raises here.
    return table


def _exp(values: FloatArray) -> FloatArray:
    """Exponentiate without an overflow warning. `storage.schema.FUNCTIONS` has the path of this function."""
    with np.errstate(over="ignore"):
        return np.exp(values)
