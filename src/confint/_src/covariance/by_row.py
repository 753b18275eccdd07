"""The sandwich sums for independent rows."""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.design_block import DesignBlock
from confint._src.covariance.influential_units import build_row_vectors, sum_row_off_diagonal
from confint._src.covariance.off_diagonal import sum_off_diagonal
from confint._src.covariance.quartic_sums import accumulate_row_quartic_form
from confint._src.covariance.row_leverage import AdjustedRows, RowLeverageAdjuster
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import (
    B_FOURTH_SUM,
    M_NORM_BOUND,
    TRACE_SUM_COUNT,
    CovarianceOutput,
    SandwichSums,
    bound_off_diagonal_sum,
)
from confint._src.kernels.leverage import accumulate_row_satterthwaite_sums
from confint._src.kernels.products import accumulate_gram, accumulate_weighted_sum
from confint._src.kernels.sparse import accumulate_sparse_gram
from confint._src.kernels.threads import get_thread_buffer
from confint._src.solvers.solution import ModelSolution

_MIN_DEFERRED_COLUMNS = 5  # with fewer, contrasts are applied to each dense row
# The ratio of a variance's terms to the variance, above which deferred contrasts lose too many digits.
_MAX_SPARSE_CANCELLATION = 1e7
_MAX_DENSE_CANCELLATION = 1e3


def accumulate_row_sums(
    solution: ModelSolution,
    spec: CovarianceSpec,
    contrasts: FloatArray,
    output: CovarianceOutput,
    force_per_row: bool = False,
) -> SandwichSums:
    """Accumulate the sums of `covariance.sums` over independent rows.

    Args:
        solution: The fitted model.
        spec: The covariance specification.
        contrasts: Whitened unit-length contrasts, (K, q, p).
        output: The output to compute.
        force_per_row: Whether to apply the contrasts to each row even where applying them to the sum is faster.
    """
    rows = solution.design_matrix
    rank = solution.rank
    _, contrast_count, coefficient_count = contrasts.shape
    adjuster = RowLeverageAdjuster(solution, spec, contrasts, rows.is_sparse).prepare_row_exponents()
    if output is CovarianceOutput.QUARTIC_FORM and spec.has_satterthwaite_df:
        return accumulate_row_quartic_form(adjuster)
    needs_off_diagonal = (
        spec.has_satterthwaite_df and output is not CovarianceOutput.QUADRATIC_FORMS and solution.fixed_effects is None
    )
    # Contrasts are applied to the sum, rather than to each row, if the rows are sparse or only the meat is needed.
    use_sparse_gram = rows.is_sparse and output is not CovarianceOutput.VARIANCES and not force_per_row
    defer_contrasts = use_sparse_gram or (
        output is CovarianceOutput.MATRIX
        and not (spec.needs_traces or force_per_row)
        and contrast_count >= coefficient_count >= _MIN_DEFERRED_COLUMNS
        and rows.group_count == 1
    )
    # A group that fits in one block is completed there, while its rows are in memory.
    is_completed_in_block = rows.is_single_block_group

    def accumulate_block(
        block: DesignBlock,
        meat: FloatArray,
        trace_sums: FloatArray,
        off_diagonal_sum: FloatArray,
        unit_leverage_fraction: FloatArray,
        forms: FloatArray,
        score_gram: FloatArray,
    ) -> None:
        """Add one block's contributions to the output arrays."""
        adjusted = adjuster.adjust_block(block, use_sparse_gram or not defer_contrasts)
        segments = block.segments
        meat_weights = (
            adjusted.squared_influence_factor
            if block.counts is None
            else adjusted.squared_influence_factor * block.counts
        )
        if output is CovarianceOutput.VARIANCES or use_sparse_gram:
            accumulate_weighted_sum(
                np.square(adjusted.t, out=get_thread_buffer("squares", *adjusted.t.shape)), meat_weights, segments, meat
            )
        if use_sparse_gram:
            assert adjusted.nonzero_entries is not None
            accumulate_sparse_gram(adjusted.nonzero_entries, meat_weights, segments, score_gram)
        elif defer_contrasts:
            accumulate_gram(adjusted.z, meat_weights, segments, score_gram)
        elif output is not CovarianceOutput.VARIANCES:
            accumulate_gram(adjusted.t, meat_weights, segments, meat)
        if spec.needs_traces and output is not CovarianceOutput.QUADRATIC_FORMS:
            accumulate_row_satterthwaite_sums(
                adjusted.t, adjusted.a_factor, adjusted.leverage, adjusted.frequencies, segments, trace_sums
            )
        if adjusted.unit_leverage_curvature is not None:
            accumulate_weighted_sum(
                adjusted.t * adjusted.t, adjusted.unit_leverage_curvature, segments, unit_leverage_fraction
            )
        if output is CovarianceOutput.QUADRATIC_FORMS:
            _accumulate_forms(adjusted, segments, forms)
        if not needs_off_diagonal:
            return
        group_indices = segments[:, 2]
        is_complete = is_completed_in_block[group_indices]
        if np.count_nonzero(is_complete):
            output_indices = segments[:, 3]
            is_requested = (
                bound_off_diagonal_sum(trace_sums.take(output_indices, 0), rank[group_indices])[1]
                & is_complete[:, None]
            )
            vectors = build_row_vectors(adjuster, block, adjusted)
            off_diagonal_sum[output_indices] = sum_off_diagonal(vectors, segments, is_requested)

    shapes = (
        (contrast_count,)
        if output is CovarianceOutput.VARIANCES or use_sparse_gram
        else (contrast_count, contrast_count),
        (TRACE_SUM_COUNT, contrast_count),
        (contrast_count,),
        (contrast_count,),
        (3, contrast_count, contrast_count) if output is CovarianceOutput.QUADRATIC_FORMS else (0,),
        (coefficient_count, coefficient_count) if defer_contrasts else (0,),
    )
    meat, trace_sums, off_diagonal_sum, unit_leverage_fraction, forms, score_gram = rows.reduce_blocks(
        accumulate_block, *shapes
    )

    if defer_contrasts:
        to_contrasts = adjuster.contrast_map if adjuster.is_sparse else contrasts.swapaxes(1, 2)
        cross_products = to_contrasts.swapaxes(1, 2) @ score_gram @ to_contrasts
        # Variances that were summed directly have no cancellation.
        variances = meat if use_sparse_gram else np.einsum("kii->ki", cross_products)
        magnitudes = np.einsum("kp,kpq->kq", np.sqrt(np.einsum("kii->ki", score_gram)), np.abs(to_contrasts)) ** 2
        max_cancellation = _MAX_SPARSE_CANCELLATION if use_sparse_gram else _MAX_DENSE_CANCELLATION
        if (magnitudes > max_cancellation * variances).any():
            return accumulate_row_sums(solution, spec, contrasts, output, force_per_row=True)
        meat = (cross_products + cross_products.swapaxes(1, 2)) / 2
        np.einsum("kii->ki", meat)[:] = variances

    if solution.fixed_effects is not None:  # use the upper bound
        off_diagonal_sum = trace_sums[:, M_NORM_BOUND] - trace_sums[:, B_FOURTH_SUM]
    if needs_off_diagonal:
        lower_bounds, needs_exact = bound_off_diagonal_sum(trace_sums, rank)
        off_diagonal_sum = np.where(needs_exact, off_diagonal_sum, lower_bounds)
        is_pending = needs_exact & ~is_completed_in_block[:, None]
        if np.count_nonzero(is_pending):
            off_diagonal_sum = np.where(
                is_pending, sum_row_off_diagonal(adjuster, trace_sums, is_pending), off_diagonal_sum
            )
    return SandwichSums(
        meat=meat,
        satterthwaite_sums=trace_sums,
        off_diagonal_sum=off_diagonal_sum,
        unit_leverage_share=unit_leverage_fraction,
        unit_counts=solution.n,
        quadratic_forms=forms if output is CovarianceOutput.QUADRATIC_FORMS else None,
    )


def _accumulate_forms(adjusted: AdjustedRows, segments: IntArray, forms: FloatArray) -> None:
    """Add one block's contributions to the three quadratic forms of `SandwichSums`.

    The second uses tr Q² ≤ Σ a·q, which follows from 0 ⪯ Q ⪯ diag(a), and a ≤ a_factor·|z|².
    """
    q_weights = adjusted.frequencies * adjusted.a_factor * (1 - adjusted.leverage)
    form_weights = [
        q_weights,
        q_weights * adjusted.a_factor * adjusted.squared_norms,
        adjusted.unit_leverage_curvature,
    ]
    for form_index, weights in enumerate(form_weights):
        if weights is not None:
            gram = np.zeros(forms[:, form_index].shape)
            accumulate_gram(adjusted.t, weights, segments, gram)
            forms[:, form_index] += gram
