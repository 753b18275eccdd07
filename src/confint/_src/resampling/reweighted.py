"""Estimates under replicate weights, computed without gathering the resampled rows.

Reweighting changes only the cross-products of a quadratic loss, and only the cumulative weights of a quantile.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.ranks import OrderStatistics
from confint._src.kernels.jit import jit_strict, to_signed, to_unsigned
from confint._src.kernels.products import add_symmetric_cross_product
from confint._src.solvers.preconditioning import MAX_VARIANCE_INFLATION, compute_newton_step
from confint._src.solvers.solution import ModelSolution

_MIN_TOTAL_WEIGHT = 1e-300  # avoids division by zero in an empty resample
_MIN_QUANTILE_ROWS = 2


@jit_strict
def _accumulate_resample_grams(
    columns: FloatArray, weights: FloatArray, frequencies: NumericArray, row_units: IntArray, grams: FloatArray
) -> None:
    """Add X' diag(weights * frequencies[b, row_units]) X to grams[b] for each resample b; `columns` is X'."""
    resample_weights = np.empty(len(row_units))
    for resample_index in range(len(grams)):
        for row in range(len(row_units)):
            resample_weights[row] = weights[row] * frequencies[resample_index, to_unsigned(row_units[row])]
        add_symmetric_cross_product(
            columns, columns, resample_weights, to_signed(0), len(row_units), grams[resample_index]
        )


def get_reweightable_equations(solution: ModelSolution) -> tuple[slice, int] | None:
    """Return the loss's `locate_normal_equations`, or None if the solution cannot be reweighted."""
    if solution.fixed_effects is not None:
        return None
    return solution.loss.locate_normal_equations(solution.design_matrix)


def solve_reweighted_equations(
    solution: ModelSolution, row_units: IntArray | None, replaces_counts: bool, frequencies: NumericArray
) -> FloatArray:
    """Solve one group's normal equations under the unit weights of each resample.

    Args:
        solution: The fit of one group, with p coefficients.
        row_units: The unit index of each row, or None if the rows are the units.
        replaces_counts: Whether the frequencies replace the rows' counts, instead of multiplying them.
        frequencies: The unit weights, of shape (resamples, units). They need not be integers.

    Returns:
        Coefficients of shape (resamples, p); NaN for a resample whose design is ill-conditioned.
    """
    coefficient_count = solution.coefficient_count
    resample_count = len(frequencies)
    equations = get_reweightable_equations(solution)
    assert equations is not None

    def accumulate_block(block: DesignBlock, output: FloatArray) -> None:
        """Add one block's contribution to the Gram matrix of every resample."""
        weights = block.weights / block.counts if replaces_counts and block.counts is not None else block.weights
        block_units = (
            np.arange(block.start, block.start + block.size) if row_units is None else row_units[block.pass_slice]
        )
        _accumulate_resample_grams(block.values, weights, frequencies, block_units, output[0])

    rows = replace(solution.design_matrix)  # a copy, so that no block stays cached after this call
    column_count = rows.variable_count
    grams = rows.reduce_blocks(accumulate_block, (resample_count, column_count, column_count))[0][0]
    matrices, right_hand_sides = (grams[:, selection, :coefficient_count] for selection in equations)
    step = compute_newton_step(
        matrices, -right_hand_sides, solution.preconditioner.is_unaliased.repeat(resample_count, 0)
    )
    changes = (step.step - solution.working_coefficients)[None]
    estimates = solution.term_coefficients + solution.preconditioner.compute_term_contrasts(changes)[0].T
    return np.where(step.max_variance_inflation[:, None] <= MAX_VARIANCE_INFLATION, estimates, np.nan)


def build_reweighted_quantile_estimator(
    values: NumericArray,
    weights: FloatArray | None,
    counts: FloatArray | None,
    row_units: IntArray,
    levels: Sequence[float],
) -> Callable[[NumericArray], FloatArray]:
    """Sort one group's values once, and return a function that computes their quantiles under unit frequencies."""
    order = np.argsort(values)
    sorted_values = values[order].astype(np.float64)
    row_units = row_units[order]
    weights = None if weights is None else weights[order]
    counts = None if counts is None else counts[order]

    def compute_quantiles(frequencies: NumericArray) -> FloatArray:
        """Map frequencies (resamples, units) to quantiles (resamples, levels); NaN for a resample of under 2 rows."""
        total_weights = frequencies.take(row_units, axis=1).astype(np.float64)
        if counts is not None:
            np.multiply(total_weights, counts, out=total_weights)
        row_counts = total_weights.sum(axis=1)
        if weights is not None:
            total_weights *= weights
            total_weights *= (row_counts / np.maximum(total_weights.sum(axis=1), _MIN_TOTAL_WEIGHT))[:, None]
        order_statistics = OrderStatistics(np.tile(sorted_values, len(row_counts)), total_weights.cumsum(), row_counts)
        estimates = np.column_stack([order_statistics.compute_quantile(level) for level in levels])
        return np.where(row_counts[:, None] < _MIN_QUANTILE_ROWS, np.nan, estimates)

    return compute_quantiles
