"""Shared steps of the estimators of one quantity, which fit an intercept-only model to columns or arrays."""

from __future__ import annotations

from typing import TypedDict

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, format_value
from confint._src.columns.tables import DataSource, get_frame_library
from confint._src.estimators.common import EstimationOptions
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA, Factor
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.io.sources import as_data_source, attach_input_columns
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable
from confint._src.results.estimates import Estimate, Estimates


class SharedOptions(TypedDict, total=False):
    """The keyword arguments that do not determine the result type, for use in overloads."""

    vcov: str | None
    cluster: ColumnSelector | None
    time: ColumnLike | None
    lags: int | None
    weights: ColumnLike | None
    counts: ColumnLike | None
    df: float | str | None
    level: float
    side: str
    null: float | None


def read_inputs(
    options: EstimationOptions, data: DataLike | None, **inputs: ColumnLike | DataLike
) -> tuple[FrameSource, list[Factor]]:
    """Build the model frame for an estimator's input variables.

    Args:
        options: The validated shared arguments.
        data: The data source, or None if every input is an array.
        **inputs: By argument name: an array, a column of `data`, or an expression in its columns.

    Returns:
        The model frame, and one factor per input.

    Raises:
        InvalidInputError: If the arguments are swapped, an input lists several columns, or a column is named while
            `data` is None.
    """
    first_input = next(iter(inputs.values()))
    if hasattr(type(first_input), "columns") and isinstance(data, str):
        raise InvalidInputError(f"The column comes first, and then the data: ({format_value(data)}, data).")
    if isinstance(data, int):
        raise InvalidInputError(f"data={data} is not a table. For totals, write proportion(successes=..., n=...).")
    table = DataSource({}, [], get_frame_library(first_input)) if data is None else as_data_source(data)
    if (
        isinstance(first_input, list | tuple)
        and first_input
        and all(isinstance(name, str) and name in table.keys for name in first_input)
    ):
        raise InvalidInputError(f"{format_value(first_input)} names several columns. Pass one at a time.")
    if data is None:
        for argument in [*options.observation_options.columns, *inputs.values()]:
            if isinstance(argument, str):
                raise InvalidInputError(
                    f"{format_value(argument)} names a column, but no data was given. Pass the table as data=."
                )
    table, factors = attach_input_columns(table, inputs)
    return options.read_model_frame(table, INTERCEPT_ONLY_FORMULA, factors.values()), list(factors.values())


def wrap_estimates(inference_table: InferenceTable) -> Estimate | Estimates:
    """Wrap an inference table as `Estimates` if it has group labels, and otherwise as an `Estimate`."""
    return Estimates(inference_table) if inference_table.metadata.group_labels else Estimate(inference_table)


def find_non_iid_option(model: FittedModel) -> str | None:
    """Find the first argument that departs from independent, equally weighted rows and the usual standard error.

    Returns:
        The argument as error messages name it, such as "cluster=", or None if there is none.
    """
    covariance_spec = model.covariance_spec
    option_values = {
        "time=": covariance_spec.time_name,
        "cluster=": covariance_spec.cluster_label,
        "weights=": model.is_weighted,
        "vcov=": not covariance_spec.estimator.is_default,
        "df=": covariance_spec.df,
    }
    return next((option for option, value in option_values.items() if value), None)


def compute_kish_sizes(frame: FrameSource) -> FloatArray:
    """Compute each group's effective sample size sum(w)^2 / sum(w^2), for weights w (Kish, 1965).

    It is the number of equally weighted rows that would give the same precision.
    """
    if frame.schema.weights is None:
        return frame.count_observations()

    def sum_powers(chunk: ModelFrame) -> FloatArray:
        """Compute sum(w) and sum(w^2) in each group, of shape (2, K)."""
        assert chunk.weights is not None
        return np.array([chunk.sum_by_group(chunk.weights), chunk.sum_by_group(chunk.weights**2)])

    power_sums: FloatArray = frame.reduce_chunks(sum_powers, np.add)
    return np.asarray(power_sums[0] ** 2 / power_sums[1])


def compute_effective_sizes(model: FittedModel, kish_sizes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute the number of independent rows at which each fitted proportion p has its estimated variance.

        effective_size = p (1 - p) / std_error^2

    If all rows of a group are equal, there is no variance estimate. Each cluster then counts as one row, up to
    the group's value in `kish_sizes`.

    Returns:
        The effective sizes and their degrees of freedom, both of shape (group count,).
    """
    coefficient_table = model.coefficient_table
    requested_df = model.covariance_spec.df
    is_constant = coefficient_table.is_perfect_fit
    p = coefficient_table.estimate
    with np.errstate(all="ignore"):
        effective_sizes = np.where(
            is_constant,
            np.minimum(kish_sizes, coefficient_table.unit_counts),
            p * (1 - p) / coefficient_table.std_error**2,
        )
    fallback_df = requested_df if isinstance(requested_df, float) else np.inf
    return effective_sizes, np.where(is_constant, fallback_df, coefficient_table.df)
