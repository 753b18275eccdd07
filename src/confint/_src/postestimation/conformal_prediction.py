"""Conformal prediction intervals at new rows, from the scale models of `model.conformal`."""

from dataclasses import replace
from functools import partial

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.ranks import OrderStatistics
from confint._src.frame.model_frame import ModelFrame
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.conformal import ConformalInterval
from confint._src.kernels.threads import serial_blas
from confint._src.model.conformal import ConformalScaleModel
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.regression_function import RegressionFunction, build_regression_function
from confint._src.postestimation.new_rows import (
    NO_RESIDUALS_REASON,
    GroupRows,
    build_missing_value_notes,
    build_new_design_matrix,
)

_EXTRAPOLATION = DiagnosticType(
    "extrapolation",
    Severity.NOTE,
    "The new rows include {count:,} beyond the fit's, where the mean and the error scale are extrapolated and the "
    "coverage is not assured.",
)
_COVERAGE_IN_NEW_CLUSTER = DiagnosticType(
    "coverage_in_new_cluster",
    Severity.NOTE,
    "The coverage is on average over rows like the fit's. In a new cluster it may be lower.",
)


def build_conformal_intervals(
    model: FittedModel, group_rows: GroupRows, frame: ModelFrame
) -> tuple[IntervalMethod, Diagnostics]:
    """Build conformal prediction intervals, with their diagnostics."""
    response_model = model.loss.response_model
    values = np.full((3, frame.size), np.nan)  # the mean, the scale, and whether the row is extrapolated
    model_indices = np.zeros(frame.size, np.int64)
    scale_models = model.get_conformal_models([group for group, _ in group_rows] or model.successful_group_indices[:1])
    for model_index, ((group, row_indices), scale_model) in enumerate(zip(group_rows, scale_models, strict=False)):
        batch_index, member_index = model.batch_locations[group]
        solution = replace(
            model.batches[batch_index].solution.detach_data().select_group(member_index),
            whitening_matrix=scale_model.whitening_matrix,
        )
        predict_block = partial(_predict_block, build_regression_function(solution), scale_model)
        selection = slice(None) if row_indices is None else row_indices
        with serial_blas():
            design_matrix = build_new_design_matrix(model, group, frame, row_indices)
            values[:, selection] = np.concatenate(list(design_matrix.map_blocks(predict_block)), axis=1)
        model_indices[selection] = model_index

    mean, scale, is_extrapolated = values
    scores = OrderStatistics.concatenate_groups([scale_model.scores for scale_model in scale_models])
    interval = ConformalInterval(
        estimate=mean,
        std_error=scale * np.array([scale_model.sd for scale_model in scale_models])[model_indices],
        df=np.full(frame.size, np.nan),
        scales=scale,
        group_indices=model_indices,
        scores=scores,
        lower_bound=response_model.support.lower_bound,
        is_count_outcome=all(scale_model.is_count_outcome for scale_model in scale_models),
        advice=response_model.conformal_hint,
    )
    notes = build_missing_value_notes(values, frame, NO_RESIDUALS_REASON)
    extrapolated_count = int(np.nansum(is_extrapolated))
    if extrapolated_count:
        diagnostic = _EXTRAPOLATION(count=extrapolated_count)
        notes.add_diagnostic(diagnostic, [0])
    if model.covariance_spec.cluster_label is not None:
        notes.add_diagnostic(_COVERAGE_IN_NEW_CLUSTER(), [0])
    return interval, notes


def _predict_block(
    regression_function: RegressionFunction, scale_model: ConformalScaleModel, block: DesignBlock
) -> FloatArray:
    """Compute the mean, the error scale and the extrapolation indicator of m new rows, with shape (3, m)."""
    solution = regression_function.solution
    response_model = solution.loss.response_model
    eta, contrasts = regression_function.evaluate_new_rows(block)
    scale, is_extrapolated = scale_model.predict_scale(contrasts, response_model, eta)
    values = np.array([response_model.link.compute_mean(eta), scale, is_extrapolated])
    values[:, solution.preconditioner.find_nonestimable_rows(block.x, 0)] = np.nan
    return values
