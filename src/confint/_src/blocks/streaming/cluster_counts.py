"""The (group, cluster) pairs that occur in streamed data, and their row counts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.columns.groups import factorize_codes, factorize_pairs, select_indexed_rows
from confint._src.frame.model_frame import FrameSource, ModelFrame


class ClusterCounts(NamedTuple):
    """The (group, cluster) pairs that occur, sorted by group and then by cluster key.

    Attributes:
        group_indices: The group index of each pair.
        keys: The cluster key of each pair.
        sizes: The row count of each pair.
    """

    group_indices: IntArray
    keys: IntArray
    sizes: IntArray

    def build_index(self) -> "ClusterIndex":
        """Build the index that locates a pair in these arrays."""
        codes, unique_keys = factorize_codes(self.keys)
        return ClusterIndex(unique_keys, self.group_indices * len(unique_keys) + codes)


class ClusterIndex(NamedTuple):
    """A sorted index of the (group, cluster) pairs.

    Attributes:
        keys: The distinct cluster keys, sorted.
        pairs: For each pair, its group index * len(keys) + the index of its cluster in `keys`.
    """

    keys: IntArray
    pairs: IntArray

    def encode_rows(self, rows: RandomAccessBlockSource, chunk: ModelFrame) -> tuple[IntArray, IntArray]:
        """Return a chunk-local pair code for each of `rows`, and the global pair index of each code."""
        assert isinstance(chunk.clusters, np.ndarray)
        codes, pair_groups, pair_keys = _encode_pairs(
            rows.group_codes, select_indexed_rows(chunk.clusters, rows.row_indices)
        )
        return codes, np.searchsorted(self.pairs, pair_groups * len(self.keys) + np.searchsorted(self.keys, pair_keys))


def count_cluster_rows(
    frame: FrameSource, build_matrix: Callable[[ModelFrame], RandomAccessBlockSource] | None = None
) -> ClusterCounts:
    """Count the rows of each pair in one pass: all used rows, or the rows and groups of each chunk's matrix."""

    def count_chunk(chunk: ModelFrame) -> ClusterCounts:
        """Count the pairs in one chunk."""
        assert isinstance(chunk.clusters, np.ndarray)
        rows = chunk if build_matrix is None else build_matrix(chunk)
        return _count_pairs(rows.group_codes, select_indexed_rows(chunk.clusters, rows.row_indices), None)

    def merge_counts(left: ClusterCounts, right: ClusterCounts) -> ClusterCounts:
        """Add the counts of two sets of chunks."""
        return _count_pairs(*map(np.concatenate, zip(left, right, strict=True)))

    return frame.reduce_chunks(count_chunk, merge_counts)


def _encode_pairs(groups: IntArray | None, keys: IntArray) -> tuple[IntArray, IntArray, IntArray]:
    """Return the pair code of each row, and the group index and the cluster key of each code."""
    if not len(keys):
        return np.zeros(0, np.int32), keys, keys
    codes, unique_keys = factorize_codes(keys)
    if groups is None or not groups.any():
        return codes, np.zeros(len(unique_keys), np.int64), unique_keys
    codes, pair_groups, key_indices = factorize_pairs(groups, codes)
    return codes, pair_groups, unique_keys[key_indices]


def _count_pairs(groups: IntArray | None, keys: IntArray, row_counts: IntArray | None) -> ClusterCounts:
    """Sum `row_counts`, which default to 1, over each distinct (group, key) pair."""
    codes, pair_groups, pair_keys = _encode_pairs(groups, keys)
    return ClusterCounts(
        group_indices=pair_groups, keys=pair_keys, sizes=np.bincount(codes, row_counts).astype(np.int64)
    )
