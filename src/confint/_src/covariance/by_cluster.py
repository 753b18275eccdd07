"""The sandwich sums for independent clusters, or for the rows of a general loss."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.covariance.adjustments import AdjustedClusters, compute_squared_column_norms
from confint._src.covariance.aggregation import ClusterAggregator
from confint._src.covariance.cluster_leverage import ClusterLeverageAdjuster, build_cluster_aggregator
from confint._src.covariance.influential_units import ClusterFactors, compute_cluster_off_diagonal, should_cache_factors
from confint._src.covariance.quartic_sums import accumulate_cluster_quartic_form
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import TRACE_SUM_COUNT, CovarianceOutput, SandwichSums
from confint._src.frame.dependence import OneWayClusters
from confint._src.kernels.cluster_adjustments import accumulate_cluster_satterthwaite_sums
from confint._src.kernels.products import accumulate_gram
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.solution import ModelSolution

_ZERO_INDEX = np.zeros(1, np.int64)  # the group indices and segment starts of a single group
_MIN_SCORE_VARIANCE_FRACTION = 1e-12  # below this the scores do not span a direction


def _compute_segment_grams(vectors: FloatArray, starts: IntArray, weights: FloatArray) -> FloatArray:
    """Compute Σ weight·vvᵀ over the rows v of `vectors`, for each segment that begins at an index in `starts`."""
    output_indices = np.arange(len(starts))
    segment_grams = np.zeros((len(starts), vectors.shape[1], vectors.shape[1]))
    stops = [*starts[1:], len(vectors)]
    segments = np.column_stack([starts, stops, output_indices, output_indices]).astype(np.int64)
    accumulate_gram(np.ascontiguousarray(vectors.T), weights, segments, segment_grams)
    return segment_grams


def accumulate_cluster_sums(
    solution: ModelSolution,
    spec: CovarianceSpec,
    contrasts: FloatArray,
    output: CovarianceOutput,
    clusters: OneWayClusters | None,
) -> SandwichSums:
    """Accumulate the sums of whitened unit `contrasts`, (K, q, p), over `clusters`, or over rows if that is None."""
    aggregator = build_cluster_aggregator(solution, spec, clusters)
    if output is CovarianceOutput.QUARTIC_FORM and spec.has_satterthwaite_df:
        return accumulate_cluster_quartic_form(ClusterLeverageAdjuster(aggregator, spec, contrasts))
    if not spec.leverage_exponent and not spec.needs_traces and can_try_without_curvature(aggregator):
        sums, score_gram = _run_cluster_pass(
            ClusterLeverageAdjuster(replace(aggregator, hessian_detail=HessianDetail.NONE), spec, contrasts), output
        )
        if do_scores_span_space(solution, score_gram, _MIN_SCORE_VARIANCE_FRACTION):
            return sums
    return _run_cluster_pass(ClusterLeverageAdjuster(aggregator, spec, contrasts), output)[0]


def can_try_without_curvature(aggregator: ClusterAggregator) -> bool:
    """Return whether a pass without curvature is worth trying.

    Unadjusted sums need curvature only to find directions that a single cluster determines. If the scores sum to zero,
    every cluster's score is zero in such a direction. So there is none if `do_scores_span_space`.
    """
    return aggregator.provider.sum_to_zero and len(aggregator.group_indices) > aggregator.solution.rank.sum()


def do_scores_span_space(solution: ModelSolution, score_gram: FloatArray, min_fraction: float) -> bool:
    """Return whether the whitened scores have at least `min_fraction` of their total variance in every direction.

    `score_gram` is the sum of their outer products, (K, p, p). Aliased columns are ignored.
    """
    total_variance = np.einsum("kii->k", score_gram)
    aliased_identity = np.eye(solution.coefficient_count) * ~solution.preconditioner.is_unaliased[:, None]
    min_eigenvalue = np.linalg.eigvalsh(score_gram + total_variance[:, None, None] * aliased_identity)[:, 0]
    return bool((min_eigenvalue > min_fraction * total_variance + solution.score_tolerance**2).all())


def _run_cluster_pass(adjuster: ClusterLeverageAdjuster, output: CovarianceOutput) -> tuple[SandwichSums, FloatArray]:
    """Accumulate the sums and, in a pass without curvature, the Gram matrix of the whitened scores."""
    aggregator = adjuster.aggregator
    spec = adjuster.covariance_spec
    group_count, contrast_count, coefficient_count = adjuster.contrasts.shape
    needs_off_diagonal = spec.has_satterthwaite_df and output is not CovarianceOutput.QUADRATIC_FORMS
    caches_factors = needs_off_diagonal and should_cache_factors(adjuster)

    def reduce_chunk(chunk: UnitScores) -> tuple[IntArray, dict[str, FloatArray], ClusterFactors | None]:
        """Return a chunk's group indices, their partial sums and any factors to cache."""
        group_indices = aggregator.group_indices[chunk.cluster_indices] if group_count > 1 else _ZERO_INDEX
        adjusted = adjuster.adjust_chunk(chunk)
        starts = np.flatnonzero(np.diff(group_indices, prepend=-1)) if group_count > 1 else _ZERO_INDEX
        counts = chunk.copy_counts
        partial_sums = {}
        if output is CovarianceOutput.VARIANCES:
            partial_sums["meat"] = np.add.reduceat(adjusted.influence**2 * counts[:, None], starts)
        else:
            partial_sums["meat"] = _compute_segment_grams(adjusted.influence, starts, counts)
        if adjusted.unit_leverage_loadings is not None:
            partial_sums["unit_leverage_fraction"] = np.add.reduceat(
                compute_squared_column_norms(adjusted.unit_leverage_loadings), starts
            )
        if not aggregator.hessian_detail:
            partial_sums["score_gram"] = _compute_segment_grams(chunk.scores, starts, counts)
        if chunk.hessian_factors is not None and spec.needs_traces:
            partial_sums["trace_sums"] = _compute_trace_sums(adjusted, starts, counts)
        if chunk.hessian_factors is not None and output is CovarianceOutput.QUADRATIC_FORMS:
            partial_sums["forms"] = _compute_forms(chunk.hessian_factors, adjusted, starts, counts)
        factors = ClusterFactors.from_chunk(adjuster, chunk, adjusted) if caches_factors else None
        return group_indices[starts], partial_sums, factors

    shapes: dict[str, tuple[int, ...]] = {
        "trace_sums": (TRACE_SUM_COUNT, contrast_count),
        "unit_leverage_fraction": (contrast_count,),
        "meat": (contrast_count,) if output is CovarianceOutput.VARIANCES else (contrast_count, contrast_count),
        "score_gram": (0,) if aggregator.hessian_detail else (coefficient_count, coefficient_count),
        "forms": (3, contrast_count, contrast_count) if output is CovarianceOutput.QUADRATIC_FORMS else (0,),
    }
    accumulated = {name: np.zeros((group_count, *shape)) for name, shape in shapes.items()}
    cached_chunks = []
    for group_indices, partial_sums, factors in aggregator.map_chunks(reduce_chunk):
        for name, partial_sum in partial_sums.items():
            accumulated[name][group_indices] += partial_sum
        if factors is not None:
            cached_chunks.append(factors)

    trace_sums = accumulated["trace_sums"]
    sums = SandwichSums(
        meat=accumulated["meat"],
        satterthwaite_sums=trace_sums,
        off_diagonal_sum=compute_cluster_off_diagonal(adjuster, trace_sums, cached_chunks)
        if needs_off_diagonal
        else np.zeros((group_count, contrast_count)),
        unit_leverage_share=accumulated["unit_leverage_fraction"],
        unit_counts=aggregator.count_units(),
        quadratic_forms=accumulated["forms"] if output is CovarianceOutput.QUADRATIC_FORMS else None,
    )
    return sums, accumulated["score_gram"]


def _compute_trace_sums(adjusted: AdjustedClusters, starts: IntArray, counts: FloatArray) -> FloatArray:
    """Compute the five trace sums of each segment of clusters, (segments, 5, q)."""
    trace_sums = np.zeros((len(starts), TRACE_SUM_COUNT, adjusted.q_diagonal.shape[1]))
    start_markers = np.zeros(len(counts), np.int64)
    start_markers[starts[1:]] = 1
    output_indices = start_markers.cumsum() if len(starts) > 1 else start_markers
    accumulate_cluster_satterthwaite_sums(
        adjusted.adjusted_loadings, adjusted.q_diagonal, counts, output_indices, trace_sums
    )
    return trace_sums


def _compute_forms(factors: FloatArray, adjusted: AdjustedClusters, starts: IntArray, counts: FloatArray) -> FloatArray:
    """Compute the three quadratic forms of `SandwichSums` for each segment of clusters.

    With the identity matrix as the contrasts, a = cᵀAc for A = loadingsᵀ·loadings, and a² ≤ cᵀA²c.
    """

    def sum_grams(matrices: FloatArray) -> FloatArray:
        """Sum count·matrixᵀ·matrix over the clusters of each segment."""
        row_count = matrices.shape[1]
        stacked_rows = matrices.reshape(-1, matrices.shape[2])
        return _compute_segment_grams(stacked_rows, starts * row_count, counts.repeat(row_count))

    loadings = adjusted.adjusted_loadings
    a_form = sum_grams(loadings)
    unit_leverage_form = (
        np.zeros(a_form.shape)
        if adjusted.unit_leverage_loadings is None
        else sum_grams(adjusted.unit_leverage_loadings)
    )
    trace_form = a_form - sum_grams(factors.swapaxes(1, 2) @ loadings)
    a_squared_form = sum_grams(loadings.swapaxes(1, 2) @ loadings)
    return np.stack([trace_form, a_squared_form, unit_leverage_form], 1)
