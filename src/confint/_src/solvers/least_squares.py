"""Least squares by preconditioned normal equations, with double-double iterative refinement where needed."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import EPSILON, FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.compensated import accumulate_double_doubles, compute_compensated_residual_products
from confint._src.kernels.jit import jit_strict
from confint._src.losses.base import Loss
from confint._src.solvers.preconditioning import Preconditioner, check_column_range, compute_newton_step
from confint._src.solvers.rank import compute_cross_products, needs_basis, orthogonalize_design
from confint._src.solvers.solution import ModelSolution, compute_leverage_tolerance

_MAX_REFINEMENT_STEPS = 4
_SMALL_SAMPLE_SIZE = 1000
_RSS_RELATIVE_TOLERANCE = 1e-10
_COEFFICIENT_RELATIVE_TOLERANCE = 1e-11  # for small samples
_STANDARD_ERROR_TOLERANCE = 1e-8  # for large samples, in standard errors
_FINAL_STEP_TOLERANCE = 1e-8  # relative to each coefficient
_FINAL_DECREMENT_TOLERANCE = 1e-3  # relative to the residual sum of squares


@jit_strict
def _needs_refinement(
    estimates: FloatArray,
    contrasts: FloatArray,
    sample_sizes: FloatArray,
    total_squares: FloatArray,
    rss: FloatArray,
    error: FloatArray,
) -> bool:
    """Test whether the rounding `error`, relative to the norm of the outcome, is too large in any group.

    Small samples are refined for each coefficient's last digits, and large samples only if the error is noticeable
    relative to a standard error.
    """
    for group in range(len(sample_sizes)):
        if error[group] * total_squares[group] > _RSS_RELATIVE_TOLERANCE * rss[group]:
            return True
        for term in range(estimates.shape[1]):
            squared_norm = 0.0
            for element in contrasts[group, term]:
                squared_norm += element * element
            contrast_norm = np.sqrt(squared_norm)
            if sample_sizes[group] <= _SMALL_SAMPLE_SIZE:
                tolerance = _COEFFICIENT_RELATIVE_TOLERANCE * abs(estimates[group, term])
            else:
                tolerance = _STANDARD_ERROR_TOLERANCE * contrast_norm * np.sqrt(rss[group] / sample_sizes[group])
            if error[group] * np.sqrt(total_squares[group]) * contrast_norm > tolerance:
                return True
    return False


def solve_least_squares(rows: BlockSource, loss: Loss) -> ModelSolution:
    """Solve the normal equations X'WX b = X'Wy in each group, for X with p columns.

    The columns are centered if the model has an intercept, and orthogonalized if they are ill-conditioned.
    """
    p = rows.coefficient_count
    has_intercept = rows.design.has_intercept
    sample_sizes = rows.compute_sample_sizes()
    if has_intercept:
        rows = rows.center_columns(outcome=True)
    coordinates = Preconditioner.from_design_matrix(rows)
    moments = compute_cross_products(rows, 1)
    check_column_range(rows, moments)
    original_moments = moments
    total_squares = moments[:, p, p].copy()
    total_weight = moments[:, 0, 0] if has_intercept else rows.sum_weights()
    newton = compute_newton_step(moments[:, :p, :p], -moments[:, p, :p], coordinates.is_unaliased)
    if needs_basis(coordinates, moments, newton):
        rows, coordinates = orthogonalize_design(rows, coordinates, moments)
        if rows.bases is not None:
            moments = compute_cross_products(rows, 1)
        newton = compute_newton_step(moments[:, :p, :p], -moments[:, p, :p], coordinates.is_unaliased)
    estimates = coordinates.compute_term_coefficients(newton.step)
    contrasts = coordinates.compute_term_contrasts(newton.whitening_matrix)
    rss = total_squares - newton.decrement

    condition = newton.max_variance_inflation
    if coordinates.bases is not None:
        column_norms = np.sqrt(original_moments.diagonal(axis1=1, axis2=2)[:, None, :p])
        condition = condition + (np.abs(coordinates.bases) * column_norms).sum(axis=2).max(axis=1)
    relative_error = EPSILON * (4 + condition)  # relative to the norm of the outcome
    is_perfect_fit = total_squares == 0
    if _needs_refinement(estimates, contrasts, sample_sizes, total_squares, rss, relative_error):
        estimates, rss = _refine_estimates(replace(rows, centers=None, bases=None), estimates, contrasts)
        centered_norms = np.sqrt(original_moments.diagonal(axis1=1, axis2=2)[:, :p])
        column_norms = centered_norms + np.abs(coordinates.centers) * np.sqrt(total_weight)[:, None]
        is_perfect_fit = rss <= (EPSILON * (np.abs(estimates) * column_norms).sum(axis=1)) ** 2

    null_rss = total_squares - original_moments[:, p, 0] ** 2 / total_weight if has_intercept else total_squares
    return ModelSolution(
        loss=loss,
        attached_design_matrix=rows,
        preconditioner=coordinates,
        working_coefficients=newton.step,
        whitening_matrix=newton.whitening_matrix,
        term_coefficients=estimates,
        n=sample_sizes,
        total_weight=total_weight,
        loss_value=np.where(is_perfect_fit, 0.0, rss / 2),
        null_loss_value=null_rss / 2,
        leverage_tolerance=compute_leverage_tolerance(relative_error),
        score_tolerance=4 * relative_error * np.sqrt(total_squares),
        is_perfect_fit=is_perfect_fit,
    )


def _refine_estimates(
    raw_rows: BlockSource, estimates: FloatArray, contrasts: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Take Newton steps on the untransformed columns, with residuals computed in double-double arithmetic.

    Returns:
        The estimates, of shape (K, p), and the residual sums of squares, of shape (K,).
    """

    def compute_block_products(block: DesignBlock) -> tuple[FloatArray, IntArray]:
        """Compute X'Wr and r'Wr for each segment as double-double pairs, with the segments' groups."""
        block_pairs = np.empty((len(block.segments), raw_rows.coefficient_count + 1, 2))
        compute_compensated_residual_products(block.values, block.weights, estimates, block.segments, block_pairs)
        return block_pairs, block.segments[:, 2].copy()

    for _ in range(_MAX_REFINEMENT_STEPS):
        pairs = np.zeros((raw_rows.group_count, raw_rows.coefficient_count + 1, 2))
        estimates = np.ascontiguousarray(estimates)
        for block_pairs, groups in raw_rows.map_blocks(compute_block_products):
            accumulate_double_doubles(block_pairs, groups, pairs)
        sums = pairs[:, :, 0] + pairs[:, :, 1]
        rss = sums[:, -1]
        whitened_score = np.einsum("kjp,kj->kp", contrasts, sums[:, :-1])
        step = np.einsum("kjp,kp->kj", contrasts, whitened_score)
        decrement = (whitened_score**2).sum(axis=1)
        estimates = estimates + step
        # Each step multiplies the error by the first solution's relative error, so a small step can be the last.
        is_small_step = (np.abs(step) <= _FINAL_STEP_TOLERANCE * np.abs(estimates)).all()
        if is_small_step and (decrement <= _FINAL_DECREMENT_TOLERANCE * rss).all():
            break
    return estimates, np.maximum(rss - decrement, 0.0)
