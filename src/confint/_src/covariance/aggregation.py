"""Aggregation of rows into cluster scores and Hessians.

A cluster that spans several `by=` groups is treated as a separate cluster in each. A *cluster index* numbers these
(group, cluster) pairs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.groups import count_rows_by_code
from confint._src.kernels.threads import parallel_map, serial_blas
from confint._src.solvers.scores.base import HessianDetail, ScoreProvider, UnitScores, multiply_stacked
from confint._src.solvers.solution import ModelSolution

Result = TypeVar("Result")

_MAX_CACHED_SCORE_ELEMENTS = 2**23  # elements of scores and factors that may be cached from one pass to the next


class ClusterScoreCache:
    """A cache of the chunks of one pass for later passes, used if it is enabled and the chunks fit.

    Attributes:
        remaining_capacity: The remaining capacity, in array elements.
        chunks: The cached chunks.
    """

    def __init__(self, is_enabled: bool) -> None:
        """Create an empty cache."""
        self.remaining_capacity = (
            select_strategy("score_cache_capacity", _MAX_CACHED_SCORE_ELEMENTS) if is_enabled else 0
        )
        self.chunks: list[UnitScores] = []

    def map_chunks(
        self, map_uncached: Callable[[Any], Iterator[Any]], function: Callable[[UnitScores], Result]
    ) -> Iterator[Result]:
        """Apply `function` to each chunk: from the cache if it is filled, and otherwise through `map_uncached`."""
        if self.chunks:
            with serial_blas():
                yield from parallel_map(np.errstate(all="ignore")(function), self.chunks)
        elif self.remaining_capacity <= 0:
            yield from map_uncached(function)
        else:
            cached_chunks: list[UnitScores] = []
            for chunk, result in map_uncached(lambda chunk: (chunk, function(chunk))):
                self.remaining_capacity -= chunk.scores.size + (
                    0 if chunk.hessian_factors is None else chunk.hessian_factors.size
                )
                cached_chunks = [*cached_chunks, chunk] if self.remaining_capacity > 0 else []
                yield result
            self.chunks = cached_chunks


@dataclass(frozen=True, eq=False)
class ClusterAggregator(ABC):
    """Sums the rows of a solution into cluster scores and Hessian factors, chunk by chunk.

    Attributes:
        provider: The source of the scores.
        group_indices: The group index of each cluster.
        cluster_ids: The original code of each cluster.
        hessian_detail: What the chunks hold of the Hessians.
    """

    provider: ScoreProvider
    group_indices: IntArray
    cluster_ids: IntArray
    hessian_detail: HessianDetail = HessianDetail.FACTORS

    @property
    def solution(self) -> ModelSolution:
        """The solution whose rows are summed."""
        return self.provider.solution

    @property
    def is_in_memory(self) -> bool:
        """Whether the rows are in memory, so that what is derived from them may be cached there too."""
        return isinstance(self.solution.design_matrix, RandomAccessBlockSource)

    @property
    def max_factor_row_count(self) -> int:
        """An upper bound on the number of rows in the Hessian factors of all clusters."""
        return len(self.group_indices) * self.solution.coefficient_count

    @property
    def has_unequal_precisions(self) -> bool:
        """Whether the observations of some cluster may differ in precision."""
        return self.provider.has_unequal_precisions(None)

    def count_units(self) -> FloatArray:
        """Count the independent units of each group, (K,)."""
        group_count = len(self.solution.n)
        return np.asarray(
            [len(self.group_indices)] if group_count == 1 else count_rows_by_code(self.group_indices, group_count),
            np.float64,
        )

    def map_chunks(self, function: Callable[[UnitScores], Result]) -> Iterator[Result]:
        """Apply `function` to each chunk of clusters in parallel, and yield the results in order.

        Hessians whose negative eigenvalues were clipped are rescaled together, so that they sum to the identity again.
        """
        if not self.hessian_detail or not self.provider.has_clipped_hessians:
            return self.map_unscaled_chunks(function)
        rescaling, cache = self._rescaling_pass

        def apply_to_rescaled(chunk: UnitScores) -> Result:
            """Rescale the chunk's factors and apply `function`."""
            assert chunk.hessian_factors is not None
            return function(chunk._replace(hessian_factors=multiply_stacked(chunk.hessian_factors, rescaling)))

        return cache.map_chunks(self.map_unscaled_chunks, apply_to_rescaled)

    @cached_property
    def _rescaling_pass(self) -> tuple[FloatArray, ClusterScoreCache]:
        """The inverse square root of the sum of the clipped Hessians, and the cache that computing it filled."""

        def sum_hessians(chunk: UnitScores) -> FloatArray:
            """Sum the Hessians of one chunk."""
            factors = chunk.hessian_factors
            assert factors is not None
            if chunk.multiplicities is not None:
                factors = factors * np.sqrt(chunk.multiplicities)[:, None, None]
            stacked_rows = factors.reshape(-1, factors.shape[2])
            return stacked_rows.T @ stacked_rows

        cache = ClusterScoreCache(self.is_in_memory)
        eigenvalues, eigenvectors = np.linalg.eigh(sum(cache.map_chunks(self.map_unscaled_chunks, sum_hessians)))
        return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T, cache

    @abstractmethod
    def map_unscaled_chunks(self, function: Callable[[UnitScores], Result]) -> Iterator[Result]:
        """Apply `function` to each chunk of clusters as the provider gives it."""

    def _sum_by_cluster(self, rows: BlockSource) -> list[FloatArray]:
        """Sum the scores and Hessians of `rows`, whose schedule has a unit for each cluster."""
        return self.provider.sum_segments(rows, self.hessian_detail)

    def _build_from_sums(self, indices: IntArray, sums: list[FloatArray]) -> UnitScores:
        """Build the chunk of the cluster `indices` from their summed scores and Hessians."""
        return self.provider.whiten_sums(indices, self.group_indices[indices], sums, self.hessian_detail)

    def select_for_clusters(self, group_values: FloatArray, indices: IntArray) -> FloatArray:
        """Select the entry of `group_values` for each cluster index, or the only entry if there is one group."""
        return group_values[0] if len(group_values) == 1 else group_values[self.group_indices[indices]]


class RowAggregator(ClusterAggregator):
    """Treats each row of a single group as a cluster. It serves rows whose Hessians do not have rank one."""

    @classmethod
    def from_rows(cls, provider: ScoreProvider) -> Self:
        """Build an aggregator of scores and Hessian factors. Its index arrays are views of a single zero."""
        zeros = np.broadcast_to(0, int(provider.solution.design_matrix.group_sizes[0]))
        return cls(provider, group_indices=zeros, cluster_ids=zeros)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reduce the aggregator for pickling to a worker, without expanding its index arrays."""
        return RowAggregator.from_rows, (self.provider,), {"hessian_detail": self.hessian_detail}

    def count_units(self) -> FloatArray:
        """Count the observations, (1,)."""
        return self.solution.n

    def map_unscaled_chunks(self, function: Callable[[UnitScores], Result]) -> Iterator[Result]:
        """Apply `function` to the rows of each block."""

        def process_block(block: DesignBlock) -> list[Result]:
            """Apply `function` to each chunk of one block's rows."""
            return list(map(function, self.provider.generate_row_units(block, self.hessian_detail)))

        with serial_blas():
            for results in self.solution.design_matrix.map_blocks(process_block):
                yield from results
