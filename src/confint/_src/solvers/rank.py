"""Rank detection for the design matrix, and a change of basis for ill-conditioned columns.

A blockwise QR decomposition gives a basis in which the columns are orthonormal, and decides which columns are collinear
with earlier ones. Often a few columns are exactly collinear and the rest are well conditioned. One pass over the data
can verify that case, which needs no change of basis.

Shapes use K for the number of groups and p for the number of columns.
"""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.factorizations import (
    compute_collinearity_threshold,
    orthonormalize_columns,
    update_qr_factors,
)
from confint._src.kernels.jit import jit_strict
from confint._src.kernels.products import (
    accumulate_gram,
    accumulate_weighted_sum,
    assign_sequential_outputs,
    multiply_by_group_matrices,
)
from confint._src.kernels.sparse import SparseBlock, accumulate_sparse_gram
from confint._src.kernels.threads import get_thread_buffer
from confint._src.solvers.preconditioning import MAX_VARIANCE_INFLATION, NewtonStep, Preconditioner, compute_newton_step

_MIN_RELATIVE_VARIANCE = 1e-20  # of a column, relative to its squared center
_COLLINEAR_PIVOT_TOLERANCE = 1e-10
_MIN_ALIAS_CONTRIBUTION = 1e-9  # relative to the largest contribution to the same linear dependency
_ROUNDING_TO_NORM_FACTOR = 1e9  # the reciprocal of _MIN_ALIAS_CONTRIBUTION


def compute_cross_products(rows: BlockSource, outcome_count: int) -> FloatArray:
    """Compute the weighted cross-products of the regressors and the first `outcome_count` outcomes in each group."""

    def accumulate_block(block: DesignBlock, out: FloatArray) -> None:
        """Add the block's cross-products to `out`."""
        if rows.is_sparse:
            accumulate_sparse_gram(
                SparseBlock.from_dense(block.values[: out.shape[1]]), block.weights, block.segments, out
            )
        else:
            accumulate_gram(block.values, block.weights, block.segments, out)

    return rows.reduce_blocks(accumulate_block, (rows.coefficient_count + outcome_count,) * 2)[0]


@jit_strict
def _is_ill_conditioned(
    hessians: FloatArray, centers: FloatArray, is_unaliased: BoolArray, inflation: FloatArray
) -> bool:
    """Test whether any group has a high variance inflation or an unaliased column that is nearly constant."""
    for group in range(len(centers)):
        for column in range(centers.shape[1]):
            threshold = _MIN_RELATIVE_VARIANCE * hessians[group, 0, 0] * centers[group, column] ** 2
            is_nearly_constant = hessians[group, column, column] < threshold
            if not inflation[group] <= MAX_VARIANCE_INFLATION or (is_nearly_constant and is_unaliased[group, column]):
                return True
    return False


def _find_columns_above_rounding(coordinates: Preconditioner, hessians: FloatArray) -> BoolArray:
    """Find the unaliased columns whose norm exceeds its rounding error."""
    if coordinates.column_tolerances is None:
        return coordinates.is_unaliased
    squared_norms = hessians.diagonal(axis1=1, axis2=2)[:, : coordinates.is_unaliased.shape[1]]
    return coordinates.is_unaliased & (squared_norms > coordinates.column_tolerances**2)


def needs_basis(coordinates: Preconditioner, hessians: FloatArray, step: NewtonStep) -> bool:
    """Test whether some unaliased columns are nearly collinear, or vary by little more than their rounding error."""
    has_rounding = coordinates.column_tolerances is not None
    if has_rounding and (_find_columns_above_rounding(coordinates, hessians) != coordinates.is_unaliased).any():
        return True
    return _is_ill_conditioned(hessians, coordinates.centers, coordinates.is_unaliased, step.max_variance_inflation)


def orthogonalize_design(
    rows: BlockSource, coordinates: Preconditioner, moments: FloatArray | None = None
) -> tuple[BlockSource, Preconditioner]:
    """Drop the aliased columns and, if needed, change to an orthonormal basis.

    Args:
        rows: The design matrix.
        coordinates: The current preconditioner. Its aliased columns remain aliased.
        moments: The cross-products of the columns without a change of basis, if already computed.

    Returns:
        The design matrix in well-conditioned coordinates, and its preconditioner.
    """
    p = rows.coefficient_count
    rows = replace(rows, bases=None)
    moments = compute_cross_products(rows, 0) if moments is None else moments[:, :p, :p]
    column_norms = np.sqrt(moments.diagonal(axis1=1, axis2=2))
    magnitudes = column_norms + np.abs(coordinates.centers) * column_norms[:, :1]
    magnitudes += 0.0 if coordinates.column_tolerances is None else coordinates.column_tolerances / (16 * EPSILON)
    collinearity = _detect_exact_collinearity(rows, coordinates, moments, magnitudes)
    strategy = select_strategy("rank_detection", "qr" if collinearity is None else "cross_products")
    if strategy == "cross_products":
        assert collinearity is not None
        is_unaliased, combinations = collinearity
        bases = None
    else:
        is_unaliased = coordinates.is_unaliased.copy()
        combinations = np.zeros(moments.shape)
        orthonormalize_columns(
            _compute_r_factors(rows).transpose(0, 2, 1).copy(), magnitudes, is_unaliased, combinations
        )
        bases = np.where(is_unaliased[:, :, None], combinations, 0.0)

    if coordinates.column_tolerances is not None:
        column_norms = np.maximum(
            column_norms, _ROUNDING_TO_NORM_FACTOR * coordinates.column_tolerances * ~is_unaliased
        )
    contributions = np.abs(combinations) * column_norms[:, None]
    min_contribution = _MIN_ALIAS_CONTRIBUTION * contributions.max(axis=2, keepdims=True)
    contributes = (contributions > min_contribution) | np.eye(p, dtype=bool)
    aliases = None if is_unaliased.all() else np.where(contributes & ~is_unaliased[:, :, None], combinations, 0.0)
    return replace(rows, bases=bases), replace(coordinates, is_unaliased=is_unaliased, bases=bases, aliases=aliases)


def _detect_exact_collinearity(
    rows: BlockSource, coordinates: Preconditioner, moments: FloatArray, magnitudes: FloatArray
) -> tuple[BoolArray, FloatArray] | None:
    """Detect exactly collinear columns from the cross-products, and verify them on the rows.

    The cross-products have only half the significant digits of the rows, so they are not sufficient.

    Returns:
        The mask of unaliased columns, of shape (K, p), and for each other column the linear combination that is zero,
        of shape (K, p, p). None if no column is aliased, the rest are ill-conditioned, or the verification fails.
    """
    p = rows.coefficient_count
    zero_gradients = np.zeros(magnitudes.shape)
    is_candidate = _find_columns_above_rounding(coordinates, moments)
    screening = compute_newton_step(moments, zero_gradients, is_candidate, _COLLINEAR_PIVOT_TOLERANCE)
    is_unaliased = screening.whitening_matrix.diagonal(axis1=1, axis2=2) > 0
    if is_unaliased.all():
        return None
    step = compute_newton_step(moments, zero_gradients, is_unaliased)
    if needs_basis(replace(coordinates, is_unaliased=is_unaliased), moments, step):
        return None
    aliased = np.flatnonzero(~is_unaliased.all(axis=0))
    is_earlier = np.arange(p) < aliased[:, None]
    coefficients = (moments[:, aliased] @ step.whitening_matrix.swapaxes(1, 2) * is_earlier) @ step.whitening_matrix
    dependencies = ((np.arange(p) == aliased[:, None]) - coefficients) * ~is_unaliased[:, aliased, None]

    def accumulate_block(block: DesignBlock, out: FloatArray) -> None:
        """Add the weighted squared residuals of each linear dependency to `out`."""
        residuals = get_thread_buffer("whitened", len(aliased), block.size)
        multiply_by_group_matrices(dependencies, block.x, block.segments, residuals)
        accumulate_weighted_sum(np.square(residuals, out=residuals), block.weights, block.segments, out)

    residual_squares = rows.reduce_blocks(accumulate_block, (len(aliased),))[0]
    residual_norms, column_norms = np.sqrt([residual_squares, moments[:, aliased, aliased]])
    # The error in a combination is at most its residual norm times the square root of the variance inflation.
    column_norms *= np.minimum(1.0, 10 / np.sqrt(step.max_variance_inflation))[:, None]
    tolerances = compute_collinearity_threshold(column_norms, np.einsum("kdp,kp->kd", np.abs(dependencies), magnitudes))
    if not (residual_norms <= tolerances).all():
        return None
    combinations = np.zeros(moments.shape)
    combinations[:, aliased] = dependencies
    return is_unaliased, combinations


def _compute_r_factors(rows: BlockSource) -> FloatArray:
    """Compute the R factor of the QR decomposition of each group's weighted rows, of shape (K, p, p)."""
    p = rows.coefficient_count

    def factor_block(block: DesignBlock) -> tuple[IntArray, FloatArray]:
        """Return the group and the R factor of each segment of the block."""
        segments = assign_sequential_outputs(block.segments)
        segment_factors = np.zeros((len(segments), p, p))
        update_qr_factors(block.x, block.weights, segments, segment_factors)
        return segments[:, 2], segment_factors

    r_factors = np.zeros((rows.group_count, p, p))
    for groups, segment_factors in rows.map_blocks(factor_block):
        starts = p * np.arange(len(groups))
        segments = np.column_stack([starts, starts + p, groups, groups]).astype(np.int64)
        update_qr_factors(segment_factors.reshape(-1, p).T.copy(), np.ones(len(groups) * p), segments, r_factors)
    return r_factors
