"""Cluster aggregation for rows in memory, which can be read in any order."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns import layout
from confint._src.columns.groups import count_rows_by_code, factorize_codes, factorize_pairs, select_indexed_rows
from confint._src.covariance.aggregation import ClusterAggregator, Result
from confint._src.kernels.levels import accumulate_level_sums, allocate_level_table
from confint._src.kernels.threads import parallel_map, serial_blas, split_range
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution

_MAX_CLUSTER_SUM_ELEMENTS = 2**21  # elements of per-cluster sums that may be in memory at once
_CHUNK_ELEMENTS = 2**17
_SCATTER_MEMORY_FACTOR = 4  # the table of a scatter-add may be this many times `_MAX_CLUSTER_SUM_ELEMENTS`
_MIN_THREADED_BLAS_WORK = 2**17  # clusters × p³, below which BLAS starts no threads
_SMALL_FACTORIZATION_WORK = 10**6  # clusters × p³, below which every Hessian is factorized, even of a small cluster
_BLOCKS_PER_SUMMED_CHUNK = 8
MIN_WINDOW_ROWS_PER_CLUSTER = 8  # with fewer, rows are sorted globally rather than within windows
_TARGET_WINDOW_ROWS_PER_CLUSTER = 64
_MAX_WINDOW_ELEMENTS = 3 * 2**19
_WINDOW_ALIGNMENT = 512  # rows
_WINDOW_OFFSET = 24  # rows by which the largest window falls short of a multiple of the alignment


def choose_window_size(rows: BlockSource, cluster_count: int) -> int:
    """Choose how many adjacent rows are sorted by cluster at a time."""
    aligned_size = _MAX_WINDOW_ELEMENTS // rows.buffer_layout.row_count // _WINDOW_ALIGNMENT * _WINDOW_ALIGNMENT
    return max(rows.block_size, min(_TARGET_WINDOW_ROWS_PER_CLUSTER * cluster_count, aligned_size - _WINDOW_OFFSET))


@dataclass(frozen=True, eq=False)
class InMemoryClusterAggregator(ClusterAggregator):
    """The aggregator of rows in memory.

    Attributes:
        row_cluster_indices: The cluster index of each row.
        requires_cluster_order: Whether chunks must follow the order of the cluster indices.
    """

    row_cluster_indices: IntArray = field(kw_only=True)
    requires_cluster_order: bool = field(default=False, kw_only=True)

    @classmethod
    def from_solution(cls, solution: ModelSolution, clusters: IntArray) -> Self:
        """Build an aggregator of scores and Hessian factors from `clusters`, the code of every row of the data."""
        provider = build_score_provider(solution)
        rows = as_random_access(solution.design_matrix)
        used_codes = select_indexed_rows(clusters, rows.row_indices)
        if rows.group_codes is None:
            row_cluster_indices, cluster_ids = factorize_codes(used_codes)
            group_indices = np.zeros(len(cluster_ids), np.int64)
        else:
            row_cluster_indices, group_indices, cluster_ids = factorize_pairs(rows.group_codes, used_codes)
        return cls(provider, group_indices, cluster_ids, row_cluster_indices=row_cluster_indices)

    @property
    def rows(self) -> RandomAccessBlockSource:
        """The solution's rows."""
        return as_random_access(self.solution.design_matrix)

    @property
    def max_factor_row_count(self) -> int:
        """The bound of any aggregator, or the row count if small clusters have a factor row for each observation."""
        if self.provider.get_row_limit(self.hessian_detail):
            return min(len(self.row_cluster_indices), super().max_factor_row_count)
        return super().max_factor_row_count

    @property
    def has_unequal_precisions(self) -> bool:
        """Whether the observations of some cluster differ in precision."""
        return self.provider.has_unequal_precisions(self.row_cluster_indices)

    def map_unscaled_chunks(self, function: Callable[[UnitScores], Result]) -> Iterator[Result]:
        """Apply `function` to each chunk of clusters as the provider gives it."""

        def process_chunk(build_chunk: Callable[[], UnitScores]) -> Result:
            """Build one chunk and apply `function` to it."""
            with np.errstate(all="ignore"):
                return function(build_chunk())

        if (
            len(self._chunk_builders) == 1
            and len(self.group_indices) * self.solution.coefficient_count**3 < _MIN_THREADED_BLAS_WORK
        ):
            yield process_chunk(self._chunk_builders[0])
            return
        with serial_blas():
            yield from parallel_map(process_chunk, self._chunk_builders)

    @cached_property
    def _chunk_builders(self) -> list[Callable[[], UnitScores]]:
        """A builder for each chunk, from the fastest aggregation strategy that fits in memory."""
        rows = self.rows
        cluster_count = len(self.group_indices)
        row_count = len(self.row_cluster_indices)
        coefficient_count = self.solution.coefficient_count
        max_elements = select_strategy("max_cluster_sum_elements", _MAX_CLUSTER_SUM_ELEMENTS)
        score_elements = cluster_count * coefficient_count
        window_size = choose_window_size(rows, cluster_count)
        if (
            self.hessian_detail == HessianDetail.NONE
            and score_elements <= _SCATTER_MEMORY_FACTOR * max_elements
            and (cluster_count < row_count or row_count < window_size)
        ):
            return self._plan_chunks_from_sums([self._scatter_add_scores(), np.zeros((cluster_count, 0))])
        if self.hessian_detail == HessianDetail.NONE:
            can_sum_all = score_elements <= max_elements
        else:
            can_sum_all = (
                self.hessian_detail == HessianDetail.FACTORS
                and score_elements * coefficient_count <= max_elements
                and (cluster_count * coefficient_count**3 < _SMALL_FACTORIZATION_WORK or score_elements < row_count)
            )
        if can_sum_all and MIN_WINDOW_ROWS_PER_CLUSTER * cluster_count <= window_size:
            # One pass in nearly the original row order sums every cluster.
            windowed_rows = rows.replace_schedule(
                layout.build_windowed_schedule(
                    rows.row_indices, self.row_cluster_indices, self.group_indices, window_size
                )
            )
            return self._plan_chunks_from_sums(self._sum_by_cluster(windowed_rows))
        return self._plan_sorted_chunks()

    def _scatter_add_scores(self) -> FloatArray:
        """Sum the scores of all clusters, (clusters, p), in the original row order."""
        rows = self.rows
        cluster_count = len(self.group_indices)
        coefficient_count = self.solution.coefficient_count
        codes = rows.builder.frame.expand_to_all_rows(self.row_cluster_indices, rows.row_indices)[None]

        def sum_row_range(row_range: RandomAccessBlockSource) -> FloatArray:
            """Sum the scores of one range of rows."""
            sums = allocate_level_table(cluster_count, coefficient_count)

            def accumulate_block(block: DesignBlock) -> None:
                """Add one block's scores to the sums."""
                vectors, multipliers = self.provider.factor_row_scores(block)
                accumulate_level_sums(vectors, multipliers, codes, block.order, block.start, sums)

            list(row_range.map_blocks(accumulate_block))
            return sums

        partial_sums = parallel_map(sum_row_range, rows.partition_blocks(cluster_count * coefficient_count))
        return functools.reduce(operator.iadd, partial_sums)[:, :coefficient_count]

    def _plan_chunks_from_sums(self, sums: list[FloatArray]) -> list[Callable[[], UnitScores]]:
        """Split the summed scores and Hessians of all clusters into chunk builders."""
        chunk_size = max(1, _CHUNK_ELEMENTS // self.solution.coefficient_count ** (2 if self.hessian_detail else 1))
        cluster_count = len(self.group_indices)

        def create_builder(start: int, stop: int) -> Callable[[], UnitScores]:
            """Create the builder for the cluster indices from `start` to `stop`."""
            return lambda: self._build_from_sums(np.arange(start, stop), [array[start:stop] for array in sums])

        starts = range(0, cluster_count, chunk_size)
        return [create_builder(start, min(start + chunk_size, cluster_count)) for start in starts]

    def _plan_sorted_chunks(self) -> list[Callable[[], UnitScores]]:
        """Plan chunks for many clusters: rows are sorted by cluster, and small clusters of equal size are batched."""
        rows = self.rows
        cluster_count = len(self.group_indices)
        block_size = rows.block_size
        row_limit = self.provider.get_row_limit(self.hessian_detail)
        if cluster_count == len(self.row_cluster_indices) and rows.group_count == 1 and row_limit > 1:
            return self._plan_singleton_chunks()
        sizes = count_rows_by_code(self.row_cluster_indices, cluster_count)
        factor_heights = np.where(sizes < row_limit, sizes, 0)  # 0 for clusters that are summed first
        cluster_order = np.arange(cluster_count)
        codes = self.row_cluster_indices
        if self.requires_cluster_order and np.ptp(factor_heights):
            factor_heights[:] = 0
        elif np.ptp(factor_heights):
            cluster_order = np.argsort(factor_heights, kind="stable")
            ranks = np.empty(cluster_count, np.int32)
            ranks[cluster_order] = np.arange(cluster_count)
            codes = ranks[codes]
            sizes = sizes[cluster_order]
            factor_heights = factor_heights[cluster_order]
        row_order = layout.sort_rows_by_key(rows.row_indices, codes, cluster_count)[0]
        end_offsets = np.cumsum(sizes)

        def build_chunk(start: int, stop: int) -> UnitScores:
            """Build the chunk of the sorted clusters from `start` to `stop`."""
            indices = cluster_order[start:stop]
            row_indices = row_order[end_offsets[start] - sizes[start] : end_offsets[stop - 1]]
            cluster_sizes = sizes[start:stop]
            group_indices = self.group_indices[indices]
            if not factor_heights[start]:
                arranged = rows.replace_schedule(
                    layout.build_sorted_schedule(row_indices, cluster_sizes, group_indices, block_size)
                )
                return self._build_from_sums(indices, self._sum_by_cluster(arranged))
            starts = (
                np.flatnonzero(np.diff(group_indices, prepend=-1)) if rows.group_count > 1 else np.zeros(1, np.int64)
            )
            schedule = layout.build_sorted_schedule(
                row_indices, np.add.reduceat(cluster_sizes, starts), group_indices[starts], block_size
            )
            return self.provider.stack_rows(indices, rows.replace_schedule(schedule), self.hessian_detail)

        elements_per_cluster = self.solution.coefficient_count ** (2 if self.hessian_detail else 1)
        builders: list[Callable[[], UnitScores]] = []
        start = 0
        while start < cluster_count:
            is_summed = not factor_heights[start]
            max_rows = block_size * (_BLOCKS_PER_SUMMED_CHUNK if is_summed else 1)
            stop_by_rows = int(np.searchsorted(end_offsets, end_offsets[start] - sizes[start] + max_rows, "right"))
            stop_by_memory = start + (2 * _CHUNK_ELEMENTS // elements_per_cluster if is_summed else cluster_count)
            stop_by_height = int(np.searchsorted(factor_heights, factor_heights[start], "right"))
            stop = max(start + 1, min(stop_by_rows, stop_by_memory, stop_by_height))
            builders.append(functools.partial(build_chunk, start, stop))
            start = stop
        return builders

    def _plan_singleton_chunks(self) -> list[Callable[[], UnitScores]]:
        """Plan chunks for clusters of one row each, as in a time series. Sorted rows need no permutation array."""
        rows = self.rows
        codes = self.row_cluster_indices
        row_order = rows.row_indices
        if (codes[1:] < codes[:-1]).any():
            row_order = layout.sort_rows_by_key(rows.row_indices, codes, len(codes))[0]

        def build_chunk(start: int, stop: int) -> UnitScores:
            """Build the chunk of the cluster indices from `start` to `stop`."""
            indices = np.arange(start, stop)
            schedule = layout.build_sequential_schedule(
                indices if row_order is None else row_order[start:stop], 0, rows.block_size
            )
            return self.provider.stack_rows(indices, rows.replace_schedule(schedule), self.hessian_detail)

        return [functools.partial(build_chunk, *span) for span in split_range(len(codes), rows.block_size)]
