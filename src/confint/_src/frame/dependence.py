"""Dependence between rows that one cluster variable cannot describe: multiway clustering and serial correlation."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, overload

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.columns.groups import factorize_codes, factorize_pairs, select_indexed_rows
from confint._src.frame.time_index import TimeIndex

MAX_CLUSTER_DIMENSIONS = 5


class StreamedClusters(ABC):
    """One-way clusters of streamed rows. Each chunk holds the keys of its own rows, so there is no array of codes."""

    @abstractmethod
    def count_clusters(self) -> tuple[int, IntArray]:
        """Count the clusters in one pass: in total, and in each `by=` group."""

    @abstractmethod
    def load_codes(self, operation_name: str) -> IntArray:
        """Read the source again, and return the cluster code of each of its rows.

        Raises:
            UnsupportedOptionError: If the rows do not fit in memory, or their order can differ between two reads.
        """


OneWayClusters: TypeAlias = IntArray | StreamedClusters


class ClusterPartition(NamedTuple):
    """One signed term of a multiway covariance: the clusters of one dimension, or the intersection of several.

    Attributes:
        cluster_codes: The cluster code of each row of the data source, or the clusters of streamed rows.
        cluster_count: The number of clusters.
        sign: The sign of the term, +1 or −1.
        is_one_way: Whether the clusters are those of a single dimension.
    """

    cluster_codes: OneWayClusters
    cluster_count: int
    sign: int
    is_one_way: bool


@dataclass(frozen=True, eq=False)
class DependenceStructure:
    """A structure in which rows may be correlated if they share a cluster in any dimension or are close in time.

    Attributes:
        cluster_dimensions: The cluster codes of each dimension.
        time: The time index, if there is one.
    """

    cluster_dimensions: tuple[IntArray, ...]
    time: TimeIndex | None

    def build_one_way_codes(self, index: IntArray | None, groups: IntArray | None) -> list[IntArray]:
        """Return the cluster codes of the indexed rows in each dimension, followed by their time blocks."""
        time_blocks = [] if self.time is None else [self.time.assign_blocks(index, groups)]
        return [
            *(factorize_codes(select_indexed_rows(codes, index))[0] for codes in self.cluster_dimensions),
            *time_blocks,
        ]

    def generate_partitions(
        self, size: int, index: IntArray | None, groups: IntArray | None
    ) -> Iterator[ClusterPartition]:
        """Yield the inclusion-exclusion terms of Cameron, Gelbach and Miller (2011).

        Each nonempty subset S of the dimensions gives the intersection of its clusterings, with sign (−1)^(|S| + 1).
        The cluster codes have shape (size,), with 0 outside `index`.
        """
        dimensions = self.build_one_way_codes(index, groups)
        for subset_size in range(1, len(dimensions) + 1):
            for codes, *remaining_dimensions in itertools.combinations(dimensions, subset_size):
                for dimension in remaining_dimensions:
                    codes = factorize_pairs(codes, dimension)[0]
                clusters = np.zeros(size, np.int32)
                clusters[slice(None) if index is None else index] = codes
                yield ClusterPartition(
                    cluster_codes=clusters,
                    cluster_count=int(codes.max()) + 1,
                    sign=(-1) ** (subset_size + 1),
                    is_one_way=subset_size == 1,
                )


InMemorySamplingUnits: TypeAlias = IntArray | DependenceStructure  # one-way cluster codes, or a more general structure
SamplingUnits: TypeAlias = InMemorySamplingUnits | StreamedClusters


@overload
def build_sampling_units(
    cluster_dimensions: Sequence[IntArray], time: TimeIndex | None
) -> InMemorySamplingUnits | None: ...
@overload
def build_sampling_units(
    cluster_dimensions: Sequence[OneWayClusters], time: TimeIndex | None
) -> SamplingUnits | None: ...
def build_sampling_units(cluster_dimensions: Sequence[OneWayClusters], time: TimeIndex | None) -> SamplingUnits | None:
    """Return None for independent rows, the codes for one-way clustering, and a `DependenceStructure` otherwise."""
    if time is not None or len(cluster_dimensions) > 1:
        return DependenceStructure(tuple(map(as_cluster_codes, cluster_dimensions)), time)
    return cluster_dimensions[0] if cluster_dimensions else None


def unpack_sampling_units(units: SamplingUnits | None) -> tuple[tuple[OneWayClusters, ...], TimeIndex | None]:
    """Return the cluster dimensions and the time index. This is the inverse of `build_sampling_units`."""
    if isinstance(units, DependenceStructure):
        return units.cluster_dimensions, units.time
    return () if units is None else (units,), None


@overload
def as_cluster_codes(clusters: OneWayClusters) -> IntArray: ...
@overload
def as_cluster_codes(clusters: None) -> None: ...
def as_cluster_codes(clusters: OneWayClusters | None) -> IntArray | None:
    """Narrow the type of the clusters of rows that are known to be in memory."""
    assert clusters is None or isinstance(clusters, np.ndarray), "Call require_in_memory() or load_into_memory() first."
    return clusters
