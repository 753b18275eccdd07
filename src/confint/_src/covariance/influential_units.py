"""Collection of the rows or clusters that matter to the off-diagonal sum, where its bounds are too far apart.

`covariance.sums` defines the notation and the threshold on a below which a unit is negligible, and
`covariance.off_diagonal` sums over the collected units.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns import layout
from confint._src.covariance.adjustments import AdjustedClusters, compute_squared_column_norms
from confint._src.covariance.cluster_leverage import ClusterLeverageAdjuster
from confint._src.covariance.off_diagonal import DOMINANT_LEVERAGE, MAX_NARROW_COLUMNS, UnitVectors, sum_off_diagonal
from confint._src.covariance.row_leverage import AdjustedRows, RowLeverageAdjuster
from confint._src.covariance.sums import TRACE_M, TRACE_Q, bound_off_diagonal_sum, compute_negligible_threshold
from confint._src.kernels.leverage import gather_transposed
from confint._src.kernels.threads import get_thread_buffer, parallel_map, serial_blas
from confint._src.solvers.scores.base import UnitScores

_ROW_REREAD_COST = 4  # times p²: the cost of reading one row again for a single contrast
_MAX_STORED_ELEMENTS = 2**24  # of the clusters' vectors b, or of a wide model's cached factors
# Above this, retaining a narrow model's factors costs more than it is likely to save.
_MAX_NARROW_CACHE_ELEMENTS = 2**21
_TASK_ELEMENTS = 2**19  # of the vectors b that one task forms from cached factors
_MIN_CONTRASTS_PER_TASK = 8


def build_row_vectors(adjuster: RowLeverageAdjuster, block: DesignBlock, adjusted: AdjustedRows) -> UnitVectors:
    """Build the vectors b of a block's rows. They may be views of thread-local buffers."""
    entries = adjusted.nonzero_entries
    return UnitVectors(
        z=adjusted.z if entries is None else adjuster.compute_whitened_rows(block, entries),
        t=adjusted.t,
        weights=adjusted.compute_pair_weights(),
        is_dominant=adjusted.leverage > DOMINANT_LEVERAGE,
    )


def sum_row_off_diagonal(adjuster: RowLeverageAdjuster, trace_sums: FloatArray, is_needed: BoolArray) -> FloatArray:
    """Compute the off-diagonal sum of rows, (K, q), in further passes. It is 0 except where `is_needed`."""
    thresholds = np.where(is_needed, compute_negligible_threshold(trace_sums), np.inf)

    def flag_rows(block: DesignBlock) -> BoolArray:
        """Flag the rows that matter to some contrast."""
        is_influential = _flag_influential_rows(adjuster.adjust_block(block), block.expand_to_rows(thresholds))
        return np.asarray(is_influential.any(axis=0))

    def sum_groups(rows: BlockSource) -> FloatArray:
        """Compute the sums of the groups in `rows`."""
        local_adjuster = replace(adjuster, solution=replace(adjuster.solution, attached_design_matrix=rows))
        is_present = is_needed & (rows.group_sizes > 0)[:, None]
        # A streamed group may fit in one block now that its rows are collected.
        is_small = is_present & rows.is_single_block_group[:, None]

        def accumulate_block(block: DesignBlock, sums: FloatArray) -> None:
            """Add the sums of the small groups in one block."""
            vectors = build_row_vectors(local_adjuster, block, local_adjuster.adjust_block(block))
            sums[block.segments[:, 3]] += sum_off_diagonal(vectors, block.segments, is_small[block.segments[:, 2]])

        sums = (
            rows.reduce_blocks(accumulate_block, is_needed.shape[1:])[0]
            if is_small.any()
            else np.zeros(is_needed.shape)
        )
        for group in np.flatnonzero(is_present.any(axis=1) & ~rows.is_single_block_group).tolist():
            contrast_indices = np.flatnonzero(is_needed[group])
            group_adjuster = _restrict_adjuster(local_adjuster, group, contrast_indices, None)
            sums[group, contrast_indices] = _sum_large_group(group_adjuster, thresholds[group, contrast_indices])
        return sums

    return sum(adjuster.solution.design_matrix.map_group_chunks(flag_rows, sum_groups), np.zeros(is_needed.shape))


def _flag_influential_rows(adjusted: AdjustedRows, thresholds: FloatArray) -> BoolArray:
    """Flag, as (q, n), where a = a_factor·t² exceeds `thresholds`, which broadcast to (n, q)."""
    buffer = np.square(adjusted.t, out=get_thread_buffer("squares", *adjusted.t.shape))
    return np.asarray(np.multiply(buffer, adjusted.a_factor, out=buffer) > thresholds.T)


def _restrict_adjuster(
    adjuster: RowLeverageAdjuster, group: int, contrast_indices: IntArray, row_indices: IntArray | None
) -> RowLeverageAdjuster:
    """Restrict `adjuster` to some contrasts of one group, and to `row_indices` unless that is None."""
    # The sparse products need an inverse Hessian, which costs as much as whitening p rows.
    has_many_rows = row_indices is None or len(row_indices) > adjuster.solution.coefficient_count
    return replace(
        adjuster,
        solution=adjuster.solution.select_group(group, row_indices),
        contrasts=adjuster.contrasts[group, contrast_indices][None],
        is_sparse=adjuster.is_sparse and has_many_rows,
        max_relative_leverage=None
        if adjuster.max_relative_leverage is None
        else adjuster.max_relative_leverage[group : group + 1],
    )


def _sum_large_group(adjuster: RowLeverageAdjuster, thresholds: FloatArray) -> FloatArray:
    """Compute the off-diagonal sums, (q,), of a single group that spans several blocks.

    The contrasts share the union of their influential rows, unless the model is wide and each depends on a small
    subset, as the dummies of a factor do.
    """
    _, q, p = adjuster.contrasts.shape
    if p <= MAX_NARROW_COLUMNS:
        return _sum_over_influential_rows(adjuster, thresholds)

    def find_pairs(block: DesignBlock) -> tuple[IntArray, IntArray]:
        """Return the contrast index and the row index of each influential (contrast, row) pair."""
        contrast_indices, offsets = _flag_influential_rows(adjuster.adjust_block(block), thresholds[None]).nonzero()
        return contrast_indices, block.row_indices[offsets]

    block_pairs = adjuster.solution.design_matrix.map_blocks(find_pairs)
    contrast_indices, row_indices = map(np.concatenate, zip(*block_pairs, strict=True))
    row_indices, row_counts = layout.sort_rows_by_key(row_indices, contrast_indices, q)
    joint_cost = int(np.count_nonzero(np.bincount(row_indices))) ** 2 * (p + q)
    separate_cost = p * int(row_counts @ (np.minimum(row_counts, p) + _ROW_REREAD_COST * p))
    if select_strategy("wide_row_contrasts", "joint" if joint_cost < separate_cost else "separate") == "joint":
        return _sum_over_influential_rows(adjuster, thresholds)

    rows_by_contrast = np.split(row_indices, row_counts.cumsum()[:-1])

    def sum_contrast(contrast: int) -> float:
        """Compute one contrast's sum from its own rows."""
        if not row_counts[contrast]:
            return 0.0
        contrast_adjuster = _restrict_adjuster(adjuster, 0, np.array([contrast]), rows_by_contrast[contrast])
        return float(_sum_over_influential_rows(contrast_adjuster, thresholds[[contrast]])[0])

    with serial_blas():
        return np.array(list(parallel_map(sum_contrast, range(q))))


def _sum_over_influential_rows(adjuster: RowLeverageAdjuster, thresholds: FloatArray) -> FloatArray:
    """Compute, in one pass, one group's sums among the rows whose a exceeds any of `thresholds`, (q,)."""

    def copy_influential_rows(block: DesignBlock) -> list[FloatArray]:
        """Copy the fields of the influential rows' vectors out of the thread-local buffers."""
        adjusted = adjuster.adjust_block(block)
        indices = np.flatnonzero(_flag_influential_rows(adjusted, thresholds[None]).any(axis=0))
        return [np.take(field, indices, axis=-1) for field in build_row_vectors(adjuster, block, adjusted)]

    block_fields = adjuster.solution.design_matrix.map_blocks(copy_influential_rows)
    vectors = UnitVectors._make(np.concatenate(arrays, axis=-1) for arrays in zip(*block_fields, strict=True))
    segments = layout.build_single_segment(len(vectors.weights))
    return np.asarray(sum_off_diagonal(vectors, segments, np.ones((1, len(thresholds)), bool))[0])


class _ClusterVectors(NamedTuple):
    """The vectors b of n (cluster, contrast) pairs."""

    keys: IntArray  # group index·q + contrast index
    b: FloatArray  # (n, p)
    copy_counts: FloatArray
    is_dominant: BoolArray


class ClusterFactors(NamedTuple):
    """A chunk of G clusters, from which b = Uᵀ·Uv can be formed for each of q contrasts.

    Attributes:
        group_indices: The group index of each cluster, (G,).
        copy_counts: The number of identical clusters that each represents, (G,).
        hessian_factors: U, (G, r, p).
        adjusted_loadings: Uv, (G, r, q).
        q_diagonal: a − |b|², (G, q).
    """

    group_indices: IntArray
    copy_counts: FloatArray
    hessian_factors: FloatArray
    adjusted_loadings: FloatArray
    q_diagonal: FloatArray

    @staticmethod
    def from_chunk(
        adjuster: ClusterLeverageAdjuster, chunk: UnitScores, adjusted: AdjustedClusters
    ) -> "ClusterFactors":
        """Collect the fields from a chunk and its adjustment, without copying them."""
        assert chunk.hessian_factors is not None
        indices = chunk.cluster_indices
        is_grouped = len(adjuster.contrasts) > 1
        return ClusterFactors(
            group_indices=adjuster.aggregator.group_indices[indices]
            if is_grouped
            else np.zeros(len(indices), np.int64),
            copy_counts=chunk.copy_counts,
            hessian_factors=chunk.hessian_factors,
            adjusted_loadings=adjusted.adjusted_loadings,
            q_diagonal=adjusted.q_diagonal,
        )

    def compute_vectors(self, contrast_indices: IntArray | slice, thresholds: FloatArray | None) -> _ClusterVectors:
        """Compute b for some contrasts, wherever a exceeds their `thresholds`, (K, q), or everywhere for None."""
        loadings = self.adjusted_loadings[:, :, contrast_indices]
        a = compute_squared_column_norms(loadings)
        contrast_count = a.shape[1]
        vectors = _ClusterVectors(
            keys=(self.group_indices[:, None].astype(np.int64) * contrast_count + np.arange(contrast_count)).ravel(),
            b=(loadings.swapaxes(1, 2) @ self.hessian_factors).reshape(a.size, -1),
            copy_counts=self.copy_counts.repeat(contrast_count),
            is_dominant=(self.q_diagonal[:, contrast_indices] < (1 - DOMINANT_LEVERAGE) * a).ravel(),
        )
        if thresholds is None:
            return vectors
        indices = np.flatnonzero(a > thresholds[self.group_indices])
        return _ClusterVectors._make(np.take(field, indices, axis=0) for field in vectors)


def should_cache_factors(adjuster: ClusterLeverageAdjuster) -> bool:
    """Return whether the first pass should retain its `ClusterFactors`, so that the exact sum needs no other pass."""
    aggregator = adjuster.aggregator
    _, q, p = adjuster.contrasts.shape
    is_wide_in_memory = p > MAX_NARROW_COLUMNS and aggregator.is_in_memory
    capacity = _MAX_STORED_ELEMENTS if is_wide_in_memory else _MAX_NARROW_CACHE_ELEMENTS
    return select_strategy("caches_cluster_factors", bool(aggregator.max_factor_row_count * (p + q) <= capacity))


def compute_cluster_off_diagonal(
    adjuster: ClusterLeverageAdjuster, trace_sums: FloatArray, cached_chunks: list[ClusterFactors]
) -> FloatArray:
    """Compute the off-diagonal sum of clusters, (K, q): its lower bound where that is accurate, and else exactly.

    The exact sums come from `cached_chunks`. If that is empty, they take a pass for each batch of contrasts.
    """
    sums, is_needed = bound_off_diagonal_sum(trace_sums, adjuster.aggregator.solution.rank)
    if not is_needed.any():
        return sums
    if cached_chunks:
        return np.where(is_needed, _sum_cached_clusters(cached_chunks, is_needed), sums)

    thresholds = np.where(is_needed, compute_negligible_threshold(trace_sums), np.inf)
    a_sums = trace_sums[:, TRACE_Q] + trace_sums[:, TRACE_M]
    max_selected = np.minimum(adjuster.aggregator.count_units()[:, None], a_sums / thresholds)
    elements_per_contrast = adjuster.contrasts.shape[2] * np.nansum(max_selected, axis=0).max()
    for batch in _split_contrasts(is_needed, int(_MAX_STORED_ELEMENTS / (elements_per_contrast + 1))):
        batch_adjuster = replace(adjuster, contrasts=adjuster.contrasts[:, batch])
        exact_sums = _sum_cluster_vectors(_collect_vectors(batch_adjuster, thresholds[:, batch]), is_needed[:, batch])
        sums[:, batch] = np.where(is_needed[:, batch], exact_sums, sums[:, batch])
    return sums


def _split_contrasts(is_needed: BoolArray, batch_size: int) -> list[IntArray]:
    """Split the indices of the contrasts that any group needs into batches of `batch_size`, or of at least one."""
    indices = np.flatnonzero(is_needed.any(axis=0))
    batch_size = select_strategy("contrast_batch_size", max(batch_size, 1))
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]


def _collect_vectors(adjuster: ClusterLeverageAdjuster, thresholds: FloatArray) -> Iterable[_ClusterVectors]:
    """Compute, in one pass, each chunk's vectors b wherever a exceeds `thresholds`, (K, q)."""

    def compute_chunk_vectors(chunk: UnitScores) -> _ClusterVectors:
        """Adjust one chunk, and compute its vectors."""
        factors = ClusterFactors.from_chunk(adjuster, chunk, adjuster.adjust_chunk(chunk))
        return factors.compute_vectors(slice(None), thresholds)

    return adjuster.aggregator.map_chunks(compute_chunk_vectors)


def _sum_cached_clusters(chunks: list[ClusterFactors], is_needed: BoolArray) -> FloatArray:
    """Compute the off-diagonal sum among all the clusters of `chunks` where `is_needed`, (K, q)."""
    sums = np.zeros(is_needed.shape)

    def fill_batch(batch: IntArray) -> None:
        """Write the sums of one batch of contrasts."""
        chunk_vectors = (chunk.compute_vectors(batch, None) for chunk in chunks)
        sums[:, batch] = _sum_cluster_vectors(chunk_vectors, is_needed[:, batch])

    elements_per_contrast = sum(len(chunk.copy_counts) for chunk in chunks) * chunks[0].hessian_factors.shape[2]
    batch_size = max(_MIN_CONTRASTS_PER_TASK, _TASK_ELEMENTS // elements_per_contrast)
    batches = _split_contrasts(is_needed, min(batch_size, _MAX_STORED_ELEMENTS // 2 // elements_per_contrast))
    if len(batches) == 1:
        fill_batch(batches[0])
    else:
        with serial_blas():
            list(parallel_map(fill_batch, batches))
    return sums


def _sum_cluster_vectors(chunk_vectors: Iterable[_ClusterVectors], is_needed: BoolArray) -> FloatArray:
    """Compute the off-diagonal sum where `is_needed`, (K, q), with a segment for each group and contrast."""
    keys, b, copy_counts, is_dominant = (
        arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for arrays in zip(*chunk_vectors, strict=True)
    )
    order, sizes = layout.sort_rows_by_key(None, keys, is_needed.size)
    segments = np.zeros((len(sizes), 4), np.int64)
    segments[:, 1] = sizes.cumsum()
    segments[:, 0] = segments[:, 1] - sizes
    z = np.empty(b.shape[::-1])
    gather_transposed(b, order, z)
    vectors = UnitVectors(z=z, t=np.ones((1, len(order))), weights=copy_counts[order], is_dominant=is_dominant[order])
    return sum_off_diagonal(vectors, segments, is_needed.reshape(-1, 1)).reshape(is_needed.shape)
