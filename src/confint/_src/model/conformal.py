"""Calibration of conformal prediction intervals: a model for the scale of the errors, and their standardized ranks.

The scale is fitted in two steps. The absolute errors are regressed on the model's columns, which gives a trend. They
are then regressed on a constant, that trend, and the row's distance from the center of the design. Each row's error
is left out of both steps and of the fit itself.

The fit's estimation error grows with leverage. That factor is divided out of the errors of the fitted rows, and
multiplied into the scale of a new row.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.blocks.block_source import as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.ranks import OrderStatistics, compute_tail_ranks
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.threads import parallel_map_slices, serial_blas
from confint._src.losses.response import ResponseModel
from confint._src.model.coefficient_table import GroupBatchFit
from confint._src.model.regression_function import build_regression_function
from confint._src.solvers.solution import ModelSolution

_MIN_RELATIVE_SCALE = 0.2  # floor on the scale, as a fraction of the mean absolute error
_EXTRAPOLATION_TOLERANCE = 1e-6
_UNIT_LEVERAGE_TOLERANCE = 1e-7
_MAX_SCALE_LEVERAGE = 0.99  # cap on a row's leverage in the second regression
_MIN_CORRELATION_EIGENVALUE = 1e-9  # below this, the features are collinear
_FEATURE_SUBSETS = ([0], [0, 1], [0, 2], [0, 1, 2])  # of the constant, the trend and the distance
_ROWS_PER_SLICE = 2**15
_ELEMENTS_PER_ROW = 10  # the approximate work of standardizing one error


class ConformalScaleModel(NamedTuple):
    """The error scale model of one group, as a function of a row's whitened regressors z.

    Attributes:
        whitening_matrix: The whitening matrix that gives z.
        direction: The coefficients of the trend, direction·z.
        center: The minimum of |z|² over the fitted rows.
        blend: The coefficients of the constant, the trend and the distance.
        floor: The minimum scale.
        is_count_outcome: Whether the outcome is a count.
        scores: The order statistics of the standardized errors, which are the conformity scores.
        sd: The root mean square of the scores.
        min_index: The minimum trend over the fitted rows, so that extrapolating the trend cannot shrink the scale
            further.
        max_distance: The maximum of |z|² over the fitted rows.
        curvature: The curvature of a row of average weight, divided by its Fisher information.
    """

    whitening_matrix: FloatArray
    direction: FloatArray
    center: float
    blend: FloatArray
    floor: float
    is_count_outcome: bool
    scores: OrderStatistics
    sd: float
    min_index: float
    max_distance: float
    curvature: float

    def predict_scale(
        self, z: FloatArray, response_model: ResponseModel, eta: FloatArray
    ) -> tuple[FloatArray, BoolArray]:
        """Predict the error scale of m new rows, with whitened regressors `z` (p, m) and linear predictor `eta` (m,).

            base = max(floor, blend · (1, max(direction·z, min_index), sqrt(max(|z|² - center, 0))))
            scale = base * sqrt(1 + leverage) * sqrt(variance function at eta)

        Returns:
            The scale of each row, and whether the row is farther from the center than any fitted row.
        """
        squared_norms = compute_observation_dot_products(z, z)
        trend = np.maximum(self.direction @ z, self.min_index)
        distance = np.sqrt(np.maximum(squared_norms - self.center, 0.0))
        base_scale = np.maximum(self.blend[0] + self.blend[1] * trend + self.blend[2] * distance, self.floor)
        leverage = self.curvature * response_model.compute_information(eta) * squared_norms
        is_extrapolated = squared_norms > self.max_distance * (1 + _EXTRAPOLATION_TOLERANCE)
        scale = base_scale * np.sqrt(1 + leverage) * response_model.compute_variance_function_sqrt(eta)
        return scale, is_extrapolated


def fit_conformal_scale_models(
    batches: list[GroupBatchFit], locations: Mapping[int, tuple[int, int]]
) -> dict[int, ConformalScaleModel]:
    """Fit a scale model for each group in `locations`, which maps a group to its batch and its index in that batch."""
    solutions = {
        group: batches[batch_index].solution.select_group(member_index)
        for group, (batch_index, member_index) in locations.items()
    }
    with np.errstate(all="ignore"), serial_blas():
        return {group: _fit_scale_model(solution) for group, solution in solutions.items()}


def _fit_scale_model(group_solution: ModelSolution) -> ConformalScaleModel:
    """Fit one group's scale model and rank its standardized errors, in three passes over the rows."""
    response_model = group_solution.loss.response_model
    solution = group_solution.with_curvature(response_model.conformal_curvature_type)
    regression_function = build_regression_function(solution)
    row_count = int(solution.design_matrix.group_sizes[0])
    # `distances` holds |z|² after the first pass, and the distance from the center after the second.
    errors, leverages, distances, trends, weights = np.empty((5, row_count))

    def compute_leave_one_out_errors(block: DesignBlock) -> tuple[FloatArray, FloatArray, bool]:
        """Store the block's errors, and return its sums for the trend and whether its outcomes are counts."""
        whitened_rows, eta, gradient, curvature = regression_function.evaluate_fitted_rows(block)
        rows = block.pass_slice
        response = block.outcomes[response_model.response_index]
        squared_norms = compute_observation_dot_products(whitened_rows, whitened_rows)
        leverage_per_curvature = squared_norms if block.counts is None else squared_norms / block.counts
        leverage = curvature * leverage_per_curvature
        total_leverage = leverage
        if solution.fixed_effects is not None:
            # The leverage of the fixed effects stays in the scores, because a new row's scale does not include it.
            copy_curvature = curvature if block.counts is None else curvature / block.counts
            total_leverage = solution.fixed_effects.compute_leverage(block, copy_curvature, leverage)
            leverage_per_curvature = total_leverage / curvature
        information = np.sum(block.weights * response_model.compute_information(eta))
        eta = eta + gradient * leverage_per_curvature / (1 - total_leverage)
        residual = response - response_model.link.compute_mean(eta)
        error = residual / response_model.compute_variance_function_sqrt(eta) * np.sqrt(1 - leverage)
        # A row with unit leverage has no leave-one-out error.
        is_valid = (total_leverage < 1 - _UNIT_LEVERAGE_TOLERANCE) & np.isfinite(error)
        errors[rows] = np.where(is_valid, error, 0.0)
        leverages[rows] = np.where(is_valid, leverage, 0.0)
        distances[rows] = squared_norms
        weights[rows] = block.weights * is_valid
        summands = np.array([curvature * np.abs(errors[rows]), curvature])
        is_count_outcome = response_model.is_count_response(response)
        return summands @ whitened_rows.T, np.r_[summands.sum(axis=1), information], is_count_outcome

    block_products, block_totals, block_is_count = zip(
        *solution.design_matrix.map_blocks(compute_leave_one_out_errors), strict=True
    )
    error_products, curvature_products = np.sum(block_products, axis=0)
    total_absolute_error, total_curvature, total_information = np.sum(block_totals, axis=0)
    mean_absolute_error = total_absolute_error / total_curvature
    min_squared_norm = float(distances.min())
    max_squared_norm = float(distances.max())
    direction = error_products - mean_absolute_error * curvature_products

    def compute_feature_moments(block: DesignBlock) -> FloatArray:
        """Store the block's features, and return the weighted Gram matrix of (1, trend, distance, |error|)."""
        rows = block.pass_slice
        fitted_trend = regression_function.project_rows(direction, block)
        absolute_errors = np.abs(errors[rows])
        leverage = leverages[rows]
        trends[rows] = (fitted_trend - leverage * (absolute_errors - mean_absolute_error)) / (1 - leverage)
        distances[rows] = np.sqrt(distances[rows] - min_squared_norm)
        variables = np.array([np.ones(block.size), trends[rows], distances[rows], absolute_errors])
        return np.asarray(variables * weights[rows] @ variables.T)

    gram = np.sum(list(solution.design_matrix.map_blocks(compute_feature_moments)), axis=0)
    inverse_gram = _invert_selected_features(gram)
    scale_coefficients = inverse_gram @ gram[:3, 3]
    min_scale = _MIN_RELATIVE_SCALE * gram[0, 3] / gram[0, 0] or 1.0
    is_weighted = solution.design_matrix.is_weighted
    design_matrix = as_random_access(solution.design_matrix)
    counts = design_matrix.builder.counts
    counts = None if counts is None else select_indexed_rows(counts, design_matrix.row_indices)

    def standardize_errors(rows: slice) -> None:
        """Divide the errors of `rows` by their leave-one-out fitted scale, in place."""
        features = np.array([np.ones(rows.stop - rows.start), trends[rows], distances[rows]])
        with np.errstate(all="ignore"):
            leverage = np.einsum("ir,ir->r", inverse_gram @ features, features) * weights[rows]
            copy_leverage = np.minimum(leverage if counts is None else leverage / counts[rows], _MAX_SCALE_LEVERAGE)
            scale = (scale_coefficients @ features - copy_leverage * np.abs(errors[rows])) / (1 - copy_leverage)
            errors[rows] /= np.maximum(scale, min_scale)

    parallel_map_slices(standardize_errors, row_count, _ROWS_PER_SLICE, _ELEMENTS_PER_ROW)
    valid_rows = slice(None) if weights.all() else weights > 0
    scores = errors[valid_rows]
    score_count = float(len(scores) if counts is None else counts[valid_rows].sum())
    score_weights = weights[valid_rows] if is_weighted else None
    ranked_scores = OrderStatistics.from_values(
        scores, score_weights, None, np.array([score_count]), compute_tail_ranks(score_count)
    ).summarize_tails()
    return ConformalScaleModel(
        whitening_matrix=solution.whitening_matrix,
        direction=direction,
        center=min_squared_norm,
        blend=scale_coefficients,
        floor=min_scale,
        is_count_outcome=all(block_is_count),
        scores=ranked_scores,
        sd=float(np.sqrt(scores * weights[valid_rows] @ scores / weights.sum())),
        min_index=float(trends.min()),
        max_distance=max_squared_norm,
        curvature=total_curvature / total_information,
    )


def _invert_selected_features(gram: FloatArray) -> FloatArray:
    """Select the best-fitting subset of features whose slopes are non-negative, and invert its Gram matrix.

    Args:
        gram: The (4, 4) Gram matrix of the constant, the trend, the distance and the absolute error.

    Returns:
        The inverse, padded with zeros to shape (3, 3). The constant is in every subset.
    """
    best_inverse = np.zeros((3, 3))
    best_residual_sum = np.inf
    for subset in _FEATURE_SUBSETS:
        subset_gram = gram[np.ix_(subset, subset)]
        inverse = np.zeros((3, 3))
        norms = np.sqrt(subset_gram.diagonal())
        scales = np.outer(norms, norms)
        if not scales.all() or np.linalg.eigvalsh(subset_gram / scales)[0] < _MIN_CORRELATION_EIGENVALUE:
            continue
        inverse[np.ix_(subset, subset)] = np.linalg.inv(subset_gram / scales) / scales
        coefficients = inverse @ gram[:3, 3]
        if (coefficients[1:] >= 0).all():
            residual_sum = gram[3, 3] - coefficients @ gram[:3, 3]
            if residual_sum < best_residual_sum:
                best_inverse = inverse
                best_residual_sum = residual_sum
    return best_inverse
