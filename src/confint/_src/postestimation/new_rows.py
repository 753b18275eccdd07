"""The rows to predict at: their model frame, their groups and design matrix, and notes on those without a result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    format_count,
    format_list,
    format_unknown_name,
    format_value,
    reject_options,
)
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource
from confint._src.columns import layout
from confint._src.formula.expressions import get_variable_names
from confint._src.frame.building import build_model_frame
from confint._src.frame.model_frame import ModelFrame
from confint._src.frame.observation_options import ObservationOptions
from confint._src.frame.offsets import prepare_total_offset
from confint._src.io.sources import attach_input_columns, build_source_from_matrix, is_unlabeled_array
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel, PredictorSpec
from confint._src.model.inference_table import InferenceTable
from confint._src.model.regression_function import build_regression_function

NO_RESIDUALS_REASON = " that the fit's residuals say nothing of: one row or cluster determines the prediction."

GroupRows = list[tuple[int, IntArray | None]]  # (group index, indices of its new rows or None for all rows)

_DROPPED_NEW_ROWS = DiagnosticType("dropped_new_rows", Severity.NOTE, "NaN for {rows} with {reason}.")
_NONESTIMABLE_PREDICTION = DiagnosticType(
    "nonestimable_prediction",
    Severity.WARNING,
    "NaN for {rows} where the prediction is not estimable, or the curve is undefined.",
)
_PREDICTION_WITHOUT_INTERVAL = DiagnosticType(
    "prediction_without_interval", Severity.WARNING, "No interval for {rows}{reason}"
)


def _broadcast_scalars(new_data: Any) -> Any:
    """Repeat each scalar in a dict of columns for every row. Return any other input unchanged."""
    if not isinstance(new_data, Mapping):
        return new_data
    scalar_names = [
        name for name, values in new_data.items() if isinstance(values, str) or not isinstance(values, Iterable)
    ]
    lengths = (
        len(values) for name, values in new_data.items() if name not in scalar_names and is_unlabeled_array(values)
    )
    row_count = next(lengths, 1)
    return {name: [values] * row_count if name in scalar_names else values for name, values in new_data.items()}


def read_new_data(
    predictors: PredictorSpec, new_data: Any, by: list[str] | None, new_offsets: dict[str, Any]
) -> ModelFrame:
    """Build the model frame of the new rows. `new_offsets` overrides the fit's offset and exposure."""
    unexpected_offsets = {name: value for name, value in new_offsets.items() if name not in predictors.offsets}
    reject_options("here, as the fit had none.", **unexpected_offsets)
    for name, column in predictors.offsets.items():
        if column is None and name not in new_offsets:
            raise InvalidInputError(
                f"The fit's {name} was an array, so pass one for the new rows: predict(new, {name}=...)."
            )
    columns = [*predictors.numeric_columns, *predictors.categorical_columns]
    if not predictors.is_positional and len(columns) > 1 and is_unlabeled_array(new_data):
        raise InvalidInputError(
            f"The new rows have no column names. Pass a frame or a dict with {format_list(columns)}."
        )
    source = build_source_from_matrix(_broadcast_scalars(new_data), columns)
    for name in columns:
        try:
            source.require_column(name)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"The new rows must have the model's column {format_value(name)}. {error}"
            ) from None
    source, offset_factors = attach_input_columns(source, predictors.offsets | new_offsets)
    source.require_fixed_row_order("A prediction")
    offset_columns = [name for factor in offset_factors.values() for name in get_variable_names(factor.node)]
    numeric_columns = list(dict.fromkeys([*predictors.numeric_columns, *offset_columns]))
    frame = build_model_frame(
        source, numeric_columns, predictors.categorical_columns, ObservationOptions(by=by), allow_empty=True
    )
    frame.set_offset(prepare_total_offset(offset_factors, frame))
    return frame


def split_rows_by_group(
    table: InferenceTable, frame: ModelFrame, selected_group: int | None
) -> Iterator[tuple[int, IntArray | None]]:
    """Yield each of the fit's groups that has new rows, with the indices of those rows (None for all rows)."""
    if frame.groups is None:
        if frame.size > sum(frame.dropped_counts.values()):
            yield selected_group or 0, frame.row_indices
        return
    order, group_sizes = layout.sort_rows_by_key(frame.row_indices, frame.groups.codes, frame.groups.count)
    labels = zip(*frame.groups.labels.values(), strict=True)
    for label, row_indices in zip(labels, np.split(order, group_sizes.cumsum()[:-1]), strict=True):
        if label not in table.group_indices_by_label:
            valid_labels = map(table.metadata.get_group_label, range(len(table.n)))
            raise InvalidInputError(format_unknown_name("group", label[0] if len(label) == 1 else label, valid_labels))
        yield table.group_indices_by_label[label], row_indices


def build_new_design_matrix(
    model: FittedModel, group: int, frame: ModelFrame, row_indices: IntArray | None
) -> BlockSource:
    """Build the design matrix of the new rows, centred like the rows that `group` was fitted to."""
    assert model.predictors is not None
    batch_index, member_index = model.batch_locations[group]
    batch = model.covariance_batches[batch_index]
    outcome_columns = build_regression_function(batch.solution).build_new_outcomes(
        model.predictors.numeric_columns, frame
    )
    absorbed = batch.solution.fixed_effects and batch.solution.fixed_effects.select_group(member_index)
    builder = DesignBlockBuilder(batch.design, frame, outcome_columns, row_indices)
    design_matrix = RandomAccessBlockSource.from_builder(
        builder if absorbed is None else absorbed.demean_new_rows(builder), row_indices
    )
    centers = batch.solution.preconditioner.centers[member_index : member_index + 1, : design_matrix.coefficient_count]
    return replace(design_matrix, centers=np.ascontiguousarray(centers))


def build_missing_value_notes(values: FloatArray, frame: ModelFrame, reason: str) -> Diagnostics:
    """Build notes on the rows with no prediction (NaN in `values[0]`) or no interval (NaN in `values[1]`)."""
    notes = Diagnostics()
    missing_estimate_count, missing_error_count = np.isnan(values[:2]).sum(axis=1)
    for drop_reason, dropped_count in frame.dropped_counts.items():
        notes.add_diagnostic(_DROPPED_NEW_ROWS(rows=format_count(dropped_count, "row"), reason=drop_reason), [0])
    nonestimable_count = missing_estimate_count - sum(frame.dropped_counts.values())
    if nonestimable_count:
        diagnostic = _NONESTIMABLE_PREDICTION(rows=format_count(nonestimable_count, "row"))
        notes.add_diagnostic(diagnostic, [0])
    missing_interval_count = missing_error_count - missing_estimate_count
    if missing_interval_count:
        notes.add_diagnostic(
            _PREDICTION_WITHOUT_INTERVAL(rows=format_count(missing_interval_count, "row"), reason=reason), [0]
        )
    return notes
