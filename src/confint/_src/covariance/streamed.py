"""Cluster aggregation for a stream, in which a cluster's rows may lie in any data chunks.

If there are few clusters, each data chunk contributes to every cluster's sums. If there are many, the rows are first
repartitioned into data chunks of complete clusters, and only the clusters too large for that are summed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.blocks.streaming import memory
from confint._src.blocks.streaming.chunks import ChunkCollection, assign_memory_buckets
from confint._src.blocks.streaming.cluster_counts import ClusterIndex, count_cluster_rows
from confint._src.blocks.streaming.streamed_frame import StreamedClusterKeys, StreamedModelFrame
from confint._src.blocks.streaming.streamed_source import StreamedBlockSource, add_elementwise, locate_rows_in_chunk
from confint._src.columns import layout
from confint._src.covariance.aggregation import ClusterAggregator
from confint._src.covariance.in_memory_aggregation import (
    MIN_WINDOW_ROWS_PER_CLUSTER,
    InMemoryClusterAggregator,
    choose_window_size,
)
from confint._src.frame.dependence import StreamedClusters
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.threads import split_range
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution

Result = TypeVar("Result")

_BUDGET_BYTES_PER_ELEMENT = 128  # of the memory budget, for each element of the cluster sums
_MIN_BATCH_CLUSTERS = 2
_CHUNK_ELEMENTS = 2**17


@dataclass(frozen=True, eq=False)
class StreamedClusterAggregator(ClusterAggregator):
    """The aggregator of streamed rows. `cluster_ids` holds each cluster's key.

    Attributes:
        stream: The data.
        row_counts: The row count of each cluster.
        cluster_index: The mapping from rows to cluster indices.
        repartition_cache: The cached repartitioned data, keyed by the packed mask of the summed clusters.
        sum_cache: The cached cluster sums, keyed by `hessian_detail`.
    """

    stream: StreamedModelFrame = field(kw_only=True)
    row_counts: IntArray = field(kw_only=True)
    cluster_index: ClusterIndex = field(kw_only=True)
    repartition_cache: dict[bytes, ChunkCollection] = field(kw_only=True, default_factory=dict)
    sum_cache: dict[int, list[FloatArray]] = field(kw_only=True, default_factory=dict)

    @staticmethod
    def from_streamed_clusters(solution: ModelSolution, clusters: StreamedClusters) -> ClusterAggregator:
        """Count the clusters of a streamed solution, and build its aggregator."""
        rows = solution.design_matrix
        assert isinstance(rows, StreamedBlockSource)
        assert isinstance(clusters, StreamedClusterKeys)
        stream = rows.stream if clusters.frame.schema is rows.stream.schema else clusters.frame
        cluster_counts = count_cluster_rows(stream, rows.build_raw_matrix)
        return StreamedClusterAggregator(
            provider=build_score_provider(solution),
            group_indices=cluster_counts.group_indices,
            cluster_ids=cluster_counts.keys,
            stream=stream,
            row_counts=cluster_counts.sizes,
            cluster_index=cluster_counts.build_index(),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for a Dask worker, without the keys, sizes and caches."""
        return self.__dict__ | {"cluster_ids": None, "row_counts": None, "repartition_cache": {}, "sum_cache": {}}

    def map_unscaled_chunks(self, function: Callable[[UnitScores], Result]) -> Iterator[Result]:
        """Apply `function` to each chunk of clusters: first the summed clusters, then the repartitioned ones."""
        coefficient_count = self.solution.coefficient_count
        cluster_count = len(self.group_indices)
        elements_per_cluster = coefficient_count + (coefficient_count**2 if self.hessian_detail else 0)
        # The number of clusters whose sums are in memory at once.
        capacity = max(
            memory.get_in_memory_threshold() // _BUDGET_BYTES_PER_ELEMENT // elements_per_cluster, _MIN_BATCH_CLUSTERS
        )
        is_summed = self.row_counts > (
            0 if cluster_count <= capacity else memory.compute_chunk_row_count(self.stream.column_count)
        )
        is_summed &= self.hessian_detail != HessianDetail.OBSERVATIONS
        summed_indices = np.flatnonzero(is_summed)
        for start in range(0, len(summed_indices), capacity):
            batch_indices = summed_indices[start : start + capacity]
            sums = self.sum_cache.get(self.hessian_detail) or self._sum_over_stream(batch_indices)
            if len(summed_indices) <= capacity:
                self.sum_cache[self.hessian_detail] = sums
            yield from self._map_sums(batch_indices, sums, function)
        if len(summed_indices) < cluster_count:
            for results in self._repartition(is_summed).map(lambda frame: self._map_frame(frame, function)):
                yield from results

    def _build_rows(self, frame: ModelFrame) -> RandomAccessBlockSource:
        """Build the design matrix of one data chunk."""
        rows = self.solution.design_matrix
        assert isinstance(rows, StreamedBlockSource)
        return rows.build_chunk_matrix(frame)

    def _map_sums(
        self, indices: IntArray, sums: list[FloatArray], function: Callable[[UnitScores], Result]
    ) -> Iterator[Result]:
        """Apply `function` to chunks built from the summed scores and Hessians of the cluster `indices`."""
        for start, stop in split_range(len(indices), _CHUNK_ELEMENTS // sums[0].shape[1] ** 2 + 1):
            with np.errstate(all="ignore"):
                result = function(self._build_from_sums(indices[start:stop], [array[start:stop] for array in sums]))
            yield result

    def _sum_over_stream(self, indices: IntArray) -> list[FloatArray]:
        """Sum the scores and Hessians of the sorted cluster `indices` in one pass over the stream."""
        group_indices = self.group_indices[indices]

        def sum_frame(frame: ModelFrame) -> list[FloatArray]:
            """Compute one data chunk's contribution to the sums."""
            rows = self._build_rows(frame)
            codes, present_indices = self.cluster_index.encode_rows(rows, frame)
            output_indices = np.searchsorted(indices, present_indices).clip(max=len(indices) - 1).astype(np.int32)
            is_requested = indices[output_indices] == present_indices
            row_indices = rows.row_indices
            keys = output_indices[codes]
            if not is_requested.all():
                row_mask = is_requested[codes]
                row_indices = np.flatnonzero(row_mask) if row_indices is None else row_indices[row_mask]
                keys = keys[row_mask]
            window_size = choose_window_size(rows, len(indices))
            if len(keys) and MIN_WINDOW_ROWS_PER_CLUSTER * len(indices) <= window_size:
                schedule = layout.build_windowed_schedule(row_indices, keys, group_indices, window_size)
            else:
                schedule = layout.build_sorted_schedule(
                    *layout.sort_rows_by_key(row_indices, keys, len(indices)), group_indices, rows.block_size
                )
            return self._sum_by_cluster(rows.replace_schedule(schedule))

        return self.stream.chunks.reduce(sum_frame, add_elementwise)

    def _repartition(self, is_summed: Any) -> ChunkCollection:
        """Repartition the rows of the clusters that are not summed into data chunks of complete clusters."""
        cache_key = np.packbits(is_summed).tobytes()
        if cache_key not in self.repartition_cache:
            buckets = np.full(len(is_summed), -1, np.int32)
            cr2_subject = "With weights or outside least squares, each cluster under vcov='CR2'"
            error_subject = cr2_subject if self.hessian_detail == HessianDetail.OBSERVATIONS else "A cluster"
            buckets[~is_summed] = assign_memory_buckets(
                self.row_counts[~is_summed], self.stream.column_count, error_subject
            )

            def assign_buckets(frame: ModelFrame) -> IntArray:
                """Return the bucket of each row of one data chunk, or −1 to drop the row."""
                rows = self._build_rows(frame)
                row_buckets = np.full(frame.row_count, -1, np.int32)
                codes, present_indices = self.cluster_index.encode_rows(rows, frame)
                row_buckets[locate_rows_in_chunk(rows, frame)] = buckets[present_indices][codes]
                return row_buckets

            self.repartition_cache[cache_key] = self.stream.chunks.regroup(assign_buckets, int(buckets.max()) + 1)
        return self.repartition_cache[cache_key]

    def _map_frame(self, frame: ModelFrame, function: Callable[[UnitScores], Result]) -> list[Result]:
        """Apply `function` to the clusters of a data chunk that holds all of their rows."""
        rows = self._build_rows(frame)
        codes, indices = self.cluster_index.encode_rows(rows, frame)
        provider = replace(self.provider, solution=replace(self.solution, attached_design_matrix=rows))
        aggregator = InMemoryClusterAggregator(
            provider, self.group_indices[indices], indices, self.hessian_detail, row_cluster_indices=codes
        )
        results = list(
            aggregator.map_unscaled_chunks(
                lambda chunk: function(chunk._replace(cluster_indices=indices[chunk.cluster_indices]))
            )
        )
        # The builders refer back to the aggregator, and the cycle would retain the data until garbage collection.
        del aggregator.__dict__["_chunk_builders"]
        return results
