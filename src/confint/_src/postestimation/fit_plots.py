"""The data behind the plots of a regression: its residuals, and its predictions along one predictor.

Importing this module imports Matplotlib.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.argument_types import TermsArgument
from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.errors import (
    InferenceError,
    InvalidInputError,
    UnsupportedOptionError,
    format_unknown_name,
    format_value,
    reject_options,
)
from confint._src.blocks.block_source import as_random_access
from confint._src.columns.groups import compute_total_weights
from confint._src.columns.vectors import CategoricalColumn, Column
from confint._src.formula.expressions import get_variable_names
from confint._src.formula.parser import parse_column_or_expression
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.losses.response import ResponseModel
from confint._src.model.fit_statistics import GroupFit
from confint._src.model.fitted_model import PredictorSpec
from confint._src.model.inference_table import InferenceTable
from confint._src.model.residuals import build_sample_mask, compute_residuals, load_rows
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.comparison_table import plot_estimates
from confint._src.postestimation.prediction_options import predict_new_rows
from confint._src.postestimation.predictor_grid import (
    build_column_like,
    build_predictor_grid,
    compute_reference_value,
    format_predictor_value,
)
from confint._src.report.numbers import format_percentage
from confint._src.report.plots import fits
from confint._src.report.plots.canvas import Axes

_MAX_REFERENCE_TEXT_LENGTH = 110  # characters; a longer list of reference values is summarized


class _Observations(NamedTuple):
    """The observations of one group's fit.

    Attributes:
        selection: The coefficients of the group, in a table whose model has its rows in memory.
        frame: The model frame.
        predictors: The name of the response, and the columns that a prediction reads.
        design: The design of the group.
        row_indices: The indices of the rows used.
        response: The response in those rows.
        weights: Their total weights, if any.
        total_offset: The offset of each row of the frame, if the fit has one.
        response_model: The model of the response.
    """

    selection: EstimateSelection
    frame: ModelFrame
    predictors: PredictorSpec
    design: DesignInfo
    row_indices: IntArray
    response: FloatArray
    weights: FloatArray | None
    total_offset: NumericArray | None
    response_model: ResponseModel


def plot_fit(
    selection: EstimateSelection,
    predictor_name: str | None,
    ax: Axes | None,
    *,
    terms: TermsArgument | None,
    method: str | None,
    span: tuple[float, float] | None,
) -> Axes:
    """Plot the coefficients if `predictor_name` is None, and otherwise the fit along that predictor."""
    if predictor_name is None:
        reject_options("without a predictor to plot along, as in plot('x').", method=method, span=span)
        return plot_estimates(selection, terms, ax)
    reject_options("with a predictor to plot along. Omit one of the two.", terms=terms)
    if not isinstance(predictor_name, str):
        raise InvalidInputError(
            f"x must be the name of a predictor; got {type(predictor_name).__name__}. Pass axes as ax=."
        )
    return _plot_along_predictor(selection, predictor_name, method, span, ax)


def plot_fit_residuals(selection: EstimateSelection, ax: Axes | None) -> Axes:
    """Plot the residuals against the fitted values."""
    observations = _load_observations(selection, "plot_residuals()")
    residuals = compute_residuals(observations.selection)
    scatter = fits.ScatterData(x=observations.response - residuals, y=residuals, weights=observations.weights)
    return fits.plot_residuals(scatter, selection.title, observations.predictors.response_name, ax)


def _load_observations(selection: EstimateSelection, operation_name: str) -> _Observations:
    """Load the observations of the selected group into memory. `operation_name` appears in error messages."""
    selection = load_rows(selection, operation_name)
    model = selection.table.require_model(operation_name)
    if model.predictors is None:
        raise UnsupportedOptionError(f"{operation_name} requires a regression, and this fit has no response variable.")
    fit = GroupFit.from_selection(selection, operation_name)
    frame = model.require_rows(operation_name)
    row_indices = np.flatnonzero(build_sample_mask(selection))
    batch_index, _ = model.batch_locations[fit.group_index]
    design = model.batches[batch_index].design
    outcome_columns = as_random_access(fit.select_solution().design_matrix).builder.outcomes
    response = model.loss.response_model.read_observed_response(design.formula.response, frame, outcome_columns)
    total_offset = frame.offset
    if total_offset is None and model.predictors.offsets:  # least squares subtracts it from the response
        total_offset = response - outcome_columns[0]
    return _Observations(
        selection=selection,
        frame=frame,
        predictors=model.predictors,
        design=design,
        row_indices=row_indices,
        response=response[row_indices].astype(np.float64),
        weights=compute_total_weights(frame.weights, frame.counts, row_indices),
        total_offset=total_offset,
        response_model=model.loss.response_model,
    )


def _plot_along_predictor(
    selection: EstimateSelection, predictor_name: str, method: str | None, span: object, ax: Axes | None
) -> Axes:
    """Plot the data, the fit and its bands along one predictor, with the other predictors at reference values.

    `method` selects the prediction band. `span` is the range of the predictor, by default that of the data.
    """
    observations = _load_observations(selection, f"plot({format_value(predictor_name)})")
    columns = _select_predictor_columns(observations)
    if predictor_name not in columns:
        raise InvalidInputError(format_unknown_name("predictor", predictor_name, columns))
    grid = build_predictor_grid(predictor_name, columns.pop(predictor_name), observations.design, span)
    point_count = len(grid.grid_positions)
    reference_values = {name: compute_reference_value(column, observations.weights) for name, column in columns.items()}
    new_data = {predictor_name: grid.grid_values} | {
        name: build_column_like(columns[name], [value] * point_count) for name, value in reference_values.items()
    }
    reference_offsets = _compute_reference_offsets(observations)
    offsets: dict[str, Any] = {name: np.full(point_count, value) for name, value in reference_offsets.items()}

    def predict_on_grid(interval: str, method: str | None) -> InferenceTable:
        """Predict at the grid points, with two-sided intervals at the fit's level."""
        return predict_new_rows(selection, new_data, interval, method=method, side="both", **offsets)

    level_text = format_percentage(selection.table.interval_options.level)
    mean = predict_on_grid("mean", None).columns
    bands = {f"{level_text} confidence band": (mean.lower, mean.upper)}
    footnotes = _describe_reference_values(reference_values | reference_offsets)
    try:
        band = predict_on_grid("observation", method)
        bands[f"{level_text} prediction band ({band.method})"] = (band.columns.lower, band.columns.upper)
    except InferenceError as error:
        if method is not None:
            raise
        footnotes += observations.response_model.describe_missing_band(str(error))
    scatter = fits.ScatterData(x=grid.row_positions, y=observations.response, weights=observations.weights)
    curve = fits.PredictionCurve(
        x=grid.grid_positions,
        levels=grid.level_names,
        estimate=mean.estimate,
        bands=bands,
        has_fixed_predictors=bool(reference_values or reference_offsets),
    )
    response_name = observations.predictors.response_name
    return fits.plot_curve(scatter, curve, selection.title, predictor_name, response_name, footnotes, ax)


def _describe_reference_values(reference_values: dict[str, Any]) -> list[str]:
    """Return the footnote that gives the values of the other predictors, if there are any."""
    text = ", ".join(f"{name} = {format_predictor_value(value)}" for name, value in reference_values.items())
    if len(text) > _MAX_REFERENCE_TEXT_LENGTH:
        text = "the medians and commonest levels of the other predictors"
    return [f"Fit and bands at {text}"] if reference_values else []


def _select_predictor_columns(observations: _Observations) -> dict[str, Column]:
    """Select the columns that a prediction reads, restricted to the rows of the fit."""
    frame = observations.frame
    predictors = observations.predictors
    row_indices = observations.row_indices
    offset_expressions = [] if None in predictors.offsets.values() else list(map(str, predictors.offsets.values()))
    offset_names = [
        name
        for expression in offset_expressions
        for name in get_variable_names(parse_column_or_expression(expression, frame.columns).node)
    ]
    numeric_names = [*predictors.numeric_columns, *offset_names]
    columns = {name: frame.columns[name] for name in numeric_names if name in frame.columns}
    columns |= {name: frame.labels[name] for name in predictors.categorical_columns}
    return {
        name: replace(column, codes=column.codes[row_indices])
        if isinstance(column, CategoricalColumn)
        else column[row_indices]
        for name, column in columns.items()
    }


def _compute_reference_offsets(observations: _Observations) -> dict[str, float]:
    """Fix the total offset at its median, if an offset or exposure was passed as an array and so has no column."""
    offsets = observations.predictors.offsets
    total_offset = observations.total_offset
    if None not in offsets.values() or total_offset is None:
        return {}
    median_offset = float(compute_reference_value(total_offset[observations.row_indices], observations.weights))
    total = {"offset": median_offset} if "offset" in offsets else {"exposure": float(np.exp(median_offset))}
    return dict.fromkeys(offsets, 1.0) | total
