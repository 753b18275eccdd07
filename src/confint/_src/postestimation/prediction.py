"""Intervals at new rows: confidence intervals for the expected outcome, and prediction intervals for an observation."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    UnsupportedOptionError,
    format_value,
    reject_options,
    validate_choice,
)
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.covariance.absorbed import is_dummy_expansion_cheap
from confint._src.covariance.contrast_covariance import compute_contrast_covariance
from confint._src.covariance.estimators.classical import Classical
from confint._src.covariance.quadratic_forms import CovarianceQuadraticForms
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE, MIN_NEGLIGIBLE_DF, CovarianceOutput
from confint._src.frame.dependence import SamplingUnits
from confint._src.frame.design import build_design_info
from confint._src.frame.model_frame import ModelFrame
from confint._src.intervals.base import IntervalMethod, IntervalOptions
from confint._src.intervals.transformed import TransformedInterval
from confint._src.intervals.wald import WaldInterval
from confint._src.kernels.threads import split_range
from confint._src.losses.capabilities import CurvatureType
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import MAX_COVARIANCE_DIMENSION, FittedModel
from confint._src.model.inference_table import DF_ROW, STD_ERROR_ROW, InferenceTable, IntervalResult, ResultMetadata
from confint._src.model.regression_function import build_regression_function
from confint._src.postestimation.conformal_prediction import build_conformal_intervals
from confint._src.postestimation.new_rows import (
    NO_RESIDUALS_REASON,
    GroupRows,
    build_missing_value_notes,
    build_new_design_matrix,
    read_new_data,
    split_rows_by_group,
)
from confint._src.solvers.solution import ModelSolution

_MAX_EXACT_DF_MULTIPLICATIONS = 2e9  # the number of multiplications up to which each prediction gets its exact df
_OVERHEAD_MULTIPLICATIONS = 8  # added to the coefficient count in that cost estimate
_MIN_ROWS_FOR_LINEAR_COST = 10_000  # with fewer rows, or with clusters, the cost is quadratic in the coefficient count
_EXACT_DF_CHUNK_ELEMENTS = 2**20  # rows times contrasts in one covariance pass
_MIN_CONTRASTS_PER_CHUNK = 8

_ABSORBED_EFFECTS_REASON = (
    ": standard errors with absorbed effects are computed only for few levels, without by=, and before pickling. "
    "interval='observation' has a conformal interval."
)

_AVERAGE_WEIGHT_ASSUMED = DiagnosticType(
    "average_weight_assumed",
    Severity.NOTE,
    "Each new observation is taken to have the average weight of the fit's rows.",
)
_DF_LOWER_BOUND = DiagnosticType(
    "df_lower_bound", Severity.NOTE, "The df are a lower bound, so the intervals are wider than necessary."
)


class _GroupPrediction(NamedTuple):
    """The m predictions from one group's fit, which has p coefficients.

    Attributes:
        estimate_indices: The indices of the new rows, of shape (m,).
        values: η, its standard error and its df, of shape (3, m).
        whitened_contrasts: The whitened contrasts, of shape (p, m), or (p, 0) if there are too many to keep.
        matrix: A (p, p) matrix for which zᵀ·matrix·z has the correlations once it is normalized.
        residual_variance: The variance that a new observation adds.
        has_bounded_df: Whether the df are a lower bound.
    """

    estimate_indices: IntArray
    values: FloatArray
    whitened_contrasts: FloatArray
    matrix: FloatArray
    residual_variance: float
    has_bounded_df: bool


@dataclass(frozen=True, eq=False)
class _PredictionCovariance:
    """The covariance of predictions, up to normalization. It is block diagonal by group.

    Attributes:
        groups: The predictions of each group.
        size: The total number of new rows.
        is_clustered: Whether the groups may share clusters, in which case their cross covariance is unknown.
    """

    groups: list[_GroupPrediction]
    size: int
    is_clustered: bool

    def __call__(self, row_indices: IntArray) -> FloatArray:
        """Return the submatrix of the predictions at `row_indices`."""
        if self.is_clustered and len(self.groups) > 1:
            raise UnsupportedOptionError(
                "Predictions from several clustered groups have no covariance matrix. Select one group."
            )
        matrix = np.zeros((self.size, self.size))
        for prediction in self.groups:
            matrix[np.ix_(prediction.estimate_indices, prediction.estimate_indices)] = (
                prediction.whitened_contrasts.T @ prediction.matrix @ prediction.whitened_contrasts
            )
            matrix[prediction.estimate_indices, prediction.estimate_indices] += prediction.residual_variance
        return matrix.take(row_indices, 0).take(row_indices, 1)


def build_prediction_table(
    table: InferenceTable,
    selected_group: int | None,
    new_data: Any,
    interval: str,
    method: str | None,
    options: IntervalOptions,
    offsets: dict[str, Any],
) -> InferenceTable:
    """Build the table of predictions at the rows of `new_data`.

    Args:
        table: The table of the fit.
        selected_group: The group to predict from. With None, the `by` columns of `new_data` choose each row's group.
        new_data: The new rows.
        interval: "mean" or "observation".
        method: For "observation": "conformal", "normal", or None for the default.
        options: The confidence level and side.
        offsets: The `offset` and `exposure` arguments that were passed.
    """
    model = table.model
    metadata = table.metadata
    assert model is not None
    if model.predictors is None:
        raise UnsupportedOptionError(
            "predict() is for regressions. A user-defined loss or distribution defines no prediction."
        )
    if model.submodel_count > 1 and selected_group is None:
        raise UnsupportedOptionError(
            f"Pick a quantile to predict, as in fit[{format_value(metadata.get_group_label(0))}].predict(new)."
        )
    is_observation = validate_choice("interval", interval, ("mean", "observation")) == "observation"
    method = _resolve_method(model, is_observation, method)
    table.reject_weak_instruments(
        "predict()", slice(None) if selected_group is None else table.group_indices == selected_group
    )
    if model.batches[0].solution.fixed_effects is not None and method != "conformal":
        model = _refit_with_dummies(table, model) or model
    assert model.predictors is not None

    by_columns = list(metadata.group_labels) if metadata.group_labels and selected_group is None else None
    frame = read_new_data(model.predictors, new_data, by_columns, offsets)
    group_rows = [
        (group, row_indices)
        for group, row_indices in split_rows_by_group(table, frame, selected_group)
        if group not in table.interval_result.failures
    ]
    covariance = None
    if method == "conformal":
        interval_method, notes = build_conformal_intervals(model, group_rows, frame)
    else:
        interval_method, notes, covariance = _build_wald_intervals(model, group_rows, frame, is_observation)
    if is_observation and model.is_weighted:
        notes.add_diagnostic(_AVERAGE_WEIGHT_ASSUMED(), [0])

    source = frame.source
    title = f"{metadata.title}: {'new observations' if is_observation else 'expected outcome at new rows'}"
    library = (
        metadata.frame_library if source.index is None and source.frame_library == "pandas" else source.frame_library
    )
    rank = None
    if not is_observation:
        rank = sum(
            model.covariance_batches[model.batch_locations[group][0]].solution.coefficient_count
            for group, _ in group_rows
        )
    return InferenceTable(
        metadata=ResultMetadata(title, library, index=source.index),
        interval_options=options,
        interval_result=IntervalResult(interval=interval_method, diagnostics=notes, failures={}),
        terms=None,
        group_indices=np.zeros(frame.size, np.int64),
        n=table.n.sum(keepdims=True) if selected_group is None else table.n[[selected_group]],
        covariance_source=covariance,
        method=method,
        rank=rank,
    ).emit_diagnostics()


def _refit_with_dummies(table: InferenceTable, model: FittedModel) -> FittedModel | None:
    """Refit with dummy variables for the absorbed factors, whose standard errors a prediction needs.

    Return None if there are too many levels, the fit has `by=` groups, or the estimation cannot be repeated.
    """
    batch = model.batches[0]
    assert batch.solution.fixed_effects is not None
    if table.metadata.group_labels or table.refit is None:
        return None
    level_count = int(batch.solution.fixed_effects.levels.factor_offsets[-1])
    if not is_dummy_expansion_cheap(level_count, batch.solution):
        return None
    # with_vcov() may have replaced the clusters.
    frame = replace(model.require_rows("predict()"), clusters=model.in_memory_dependence)
    design = build_design_info(batch.design.formula.expand_absorbed_factors(), frame)
    return table.refit(frame, design, model.covariance_spec).model


def _build_wald_intervals(
    model: FittedModel, group_rows: GroupRows, frame: ModelFrame, is_observation: bool
) -> tuple[IntervalMethod, Diagnostics, _PredictionCovariance | None]:
    """Build Wald intervals for η, mapped through the inverse link, with their diagnostics and their covariance."""
    predictions = [
        _predict_group(model, group, frame, row_indices, is_observation) for group, row_indices in group_rows
    ]
    if len(group_rows) == 1 and group_rows[0][1] is None:
        values = predictions[0].values
    else:
        values = np.full((3, frame.size), np.nan)
        for prediction in predictions:
            values[:, prediction.estimate_indices] = prediction.values
    description = model.coefficient_table.description
    if is_observation:
        description = "textbook prediction band, which assumes independent normal errors of equal variance"
    eta, std_error, df = values
    interval_method: IntervalMethod = WaldInterval(eta, std_error, df, description)
    means = model.loss.response_model.transform_predictions(eta, std_error)
    if means is not None:
        interval_method = TransformedInterval(
            estimate=means.mean,
            std_error=means.std_error,
            df=df,
            inner=interval_method,
            function=model.loss.apply_inverse_link,
            description_suffix=", mapped from the link scale",
        )
    has_absorbed_effects = model.batches[0].solution.fixed_effects is not None
    reason = _ABSORBED_EFFECTS_REASON if has_absorbed_effects else NO_RESIDUALS_REASON
    notes = build_missing_value_notes(values, frame, reason)
    if any(
        prediction.has_bounded_df and (prediction.values[DF_ROW] < MIN_NEGLIGIBLE_DF).any()
        for prediction in predictions
    ):
        notes.add_diagnostic(_DF_LOWER_BOUND(), [0])
    is_clustered = model.covariance_spec.cluster_label is not None and not is_observation
    covariance = (
        _PredictionCovariance(predictions, frame.size, is_clustered) if frame.size <= MAX_COVARIANCE_DIMENSION else None
    )
    return interval_method, notes, covariance


def _resolve_method(model: FittedModel, is_observation: bool, method: str | None) -> str:
    """Validate `method` and apply its default. Return "wald", "normal" or "conformal"."""
    if not is_observation:
        reject_options("with interval='mean', which uses the fit's vcov. Omit it.", method=method)
        return "wald"
    is_classical = model.covariance_spec.estimator.is_model_based
    return model.loss.response_model.select_prediction_method(method, is_classical)


def _predict_group(
    fitted: FittedModel, group: int, frame: ModelFrame, row_indices: IntArray | None, is_observation: bool
) -> _GroupPrediction:
    """Compute η with its standard error and df at one group's new rows.

    The Satterthwaite df are exact if the data is available and the cost is acceptable, or if a pickle holds their
    quartic form. Otherwise they are a lower bound.
    """
    batch_index, member_index = fitted.batch_locations[group]
    batch = fitted.covariance_batches[batch_index]
    output_indices = np.arange(frame.size) if row_indices is None else row_indices
    solution = batch.solution.detach_data().select_group(member_index)
    spec = fitted.covariance_spec
    if is_observation:
        spec = CovarianceSpec(Classical(), df=spec.df if isinstance(spec.df, float) else None)
        solution = (
            fitted.batches[batch_index]
            .solution.detach_data()
            .select_group(member_index)
            .with_curvature(CurvatureType.EXPECTED)
        )
    forms = (
        CovarianceQuadraticForms.from_solution(solution, spec, None)
        if spec.estimator.is_model_based
        else fitted.quadratic_forms[batch_index].select_group(member_index)
    )

    term_count = len(batch.terms)
    unit_count = forms.unit_counts[0]
    cost_factor = term_count if spec.cluster_label or unit_count < _MIN_ROWS_FOR_LINEAR_COST else 1
    multiplication_count = len(output_indices) * unit_count * (term_count + _OVERHEAD_MULTIPLICATIONS) * cost_factor
    max_multiplications = select_strategy("max_exact_df_multiplications", _MAX_EXACT_DF_MULTIPLICATIONS)
    use_exact_df = (
        spec.has_satterthwaite_df and fitted.frame is not None and multiplication_count <= max_multiplications
    )

    design_matrix = build_new_design_matrix(fitted, group, frame, row_indices)
    if solution.fixed_effects is not None:  # The standard errors of the absorbed effects are unknown, so report none.
        solution = replace(solution, has_zero_curvature=np.ones((1, term_count), bool))
        use_exact_df = False
    if use_exact_df and forms.is_quartic_form_cheaper(len(output_indices)):
        fitted.require_frame("predict()")
        quartic_forms = forms.add_quartic_forms(batch.solution.select_group(member_index), spec, fitted.dependence)
        if quartic_forms.has_exact_df[0]:
            forms = quartic_forms
            use_exact_df = False
    keep_contrasts = use_exact_df or frame.size <= MAX_COVARIANCE_DIMENSION
    values, contrasts = _evaluate_predictions(design_matrix, solution, spec, forms, keep_contrasts)
    if use_exact_df:
        inexact_indices = np.flatnonzero(values[DF_ROW] < 1 / INVERSE_DF_TOLERANCE)
        if inexact_indices.size:
            fitted.require_frame("predict()")
            values[DF_ROW, inexact_indices] = _compute_exact_df(
                batch.solution.select_group(member_index), spec, fitted.dependence, contrasts[:, inexact_indices]
            )
    observation_variance = float(solution.residual_variance[0]) if is_observation else 0.0
    values[STD_ERROR_ROW] = np.sqrt(values[STD_ERROR_ROW] ** 2 + observation_variance)
    return _GroupPrediction(
        estimate_indices=output_indices,
        values=values,
        whitened_contrasts=contrasts,
        matrix=forms.compute_whitened_covariance(spec)[0] * (solution.dispersion[0] if is_observation else 1.0),
        residual_variance=observation_variance,
        has_bounded_df=spec.has_satterthwaite_df and not use_exact_df and not forms.has_exact_df[0],
    )


def _compute_exact_df(
    solution: ModelSolution, spec: CovarianceSpec, clusters: SamplingUnits | None, contrasts: FloatArray
) -> FloatArray:
    """Compute the Satterthwaite df of whitened `contrasts` of shape (p, m), in one pass for each chunk."""
    rows_per_block = min(int(solution.n[0]), solution.design_matrix.block_size)
    chunk_size = max(_MIN_CONTRASTS_PER_CHUNK, _EXACT_DF_CHUNK_ELEMENTS // rows_per_block)
    chunks = (contrasts[:, slice(*bounds)].T[None].copy() for bounds in split_range(contrasts.shape[1], chunk_size))
    return np.concatenate(
        [
            compute_contrast_covariance(solution, spec, clusters, chunk, CovarianceOutput.VARIANCES).df[0]
            for chunk in chunks
        ]
    )


def _evaluate_predictions(
    design_matrix: BlockSource,
    solution: ModelSolution,
    spec: CovarianceSpec,
    forms: CovarianceQuadraticForms,
    keep_contrasts: bool,
) -> tuple[FloatArray, FloatArray]:
    """Compute η, its standard error and its df at m rows, of shape (3, m), and the whitened contrasts.

    The contrasts have shape (p, m) if `keep_contrasts`, and (p, 0) otherwise.
    """
    preconditioner = solution.preconditioner
    regression_function = build_regression_function(solution)

    def predict_block(block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Compute both arrays for one block of rows."""
        values = np.empty((3, block.size))
        values[0], contrasts = regression_function.evaluate_new_rows(block)
        covariance = forms.compute_contrast_covariance(solution, spec, contrasts)
        values[STD_ERROR_ROW] = covariance.std_error
        values[DF_ROW] = covariance.df
        if solution.has_zero_curvature is not None and solution.has_zero_curvature.any():
            values[STD_ERROR_ROW] = np.nan
        values[DF_ROW, np.isnan(values[STD_ERROR_ROW])] = np.nan
        values[:, preconditioner.find_nonestimable_rows(block.x, 0)] = np.nan
        retained_count = block.size if keep_contrasts else 0
        return values, contrasts[:, :retained_count].copy()

    value_blocks, contrast_blocks = zip(*design_matrix.map_blocks(predict_block), strict=True)
    return np.concatenate(value_blocks, axis=1), np.concatenate(contrast_blocks, axis=1)
