"""A summary of the rows in use, which shows whether a source has changed between two passes.

It depends on neither the order of the rows nor the chunks. Discrete values must be equal. Floats may differ in their
last bits, because Dask and Polars add up a group's values in no fixed order.
"""

import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from confint._src.base.arrays import FloatArray, IntArray, get_recomputation_tolerance
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.vectors import HASH_MULTIPLIER, CategoricalColumn
from confint._src.frame.model_frame import ModelFrame

HashArray = NDArray[np.uint64]
_SUMMATION_TOLERANCE = 1e-12  # relative, for the rounding of the checksum itself
_HASH_SHIFT = np.uint64(32)  # folds the high half of a hash into the low half


class RowChecksum(NamedTuple):
    """The sum of the rows' hashes of their discrete values, and sums of their floats weighted by those hashes."""

    hash_sum: int
    float_sums: FloatArray
    tolerances: FloatArray

    def matches(self, other: "RowChecksum") -> bool:
        """Test whether the hash sums are equal and the float sums agree within `tolerances`."""
        if self.hash_sum != other.hash_sum or len(self.float_sums) != len(other.float_sums):
            return False
        return bool((np.abs(self.float_sums - other.float_sums) <= self.tolerances).all())


class Fingerprint(NamedTuple):
    """Checksums of the used rows without and with their cluster keys, and a hash of the levels."""

    without_clusters: RowChecksum
    with_clusters: RowChecksum
    level_hash: int  # of the lists of levels, which decide the codes in one chunk

    def matches(self, other: "Fingerprint") -> bool:
        """Test whether the levels and the rows, including their clusters, are the same."""
        return self.level_hash == other.level_hash and self.with_clusters.matches(other.with_clusters)


def compute_fingerprint(chunk: ModelFrame) -> Fingerprint:
    """Compute the fingerprint of the used rows of one chunk."""
    hashes = np.ones(chunk.row_count, np.uint64)
    level_hash = 0
    float_columns = []
    for column in (*chunk.columns.values(), *chunk.labels.values(), chunk.weights, chunk.counts):
        if isinstance(column, CategoricalColumn):
            level_hashes = np.array([_hash_level(level) for level in column.levels], np.uint32)
            level_hash = zlib.crc32(level_hashes.tobytes(), level_hash)
            hashes = _mix_hashes(hashes, level_hashes[select_indexed_rows(column.codes, chunk.row_indices)])
        elif column is not None:
            float_columns.append(select_indexed_rows(column, chunk.row_indices))
    without_clusters = _compute_checksum(hashes, float_columns)
    if chunk.clusters is None:
        return Fingerprint(without_clusters, without_clusters, level_hash)
    assert isinstance(chunk.clusters, np.ndarray)
    with_clusters = _compute_checksum(
        _mix_hashes(hashes, select_indexed_rows(chunk.clusters, chunk.row_indices)), float_columns
    )
    return Fingerprint(without_clusters, with_clusters, level_hash)


def combine_fingerprints(fingerprints: Collection[Fingerprint]) -> Fingerprint:
    """Combine the fingerprints of chunks into that of all their rows."""

    def add_checksums(checksums: Iterable[RowChecksum]) -> RowChecksum:
        """Add the checksums of disjoint sets of rows."""
        hash_sums, float_sums, tolerances = zip(*checksums, strict=True)
        return RowChecksum(sum(hash_sums) % 2**64, np.sum(float_sums, axis=0), np.sum(tolerances, axis=0))

    return Fingerprint(
        without_clusters=add_checksums(fingerprint.without_clusters for fingerprint in fingerprints),
        with_clusters=add_checksums(fingerprint.with_clusters for fingerprint in fingerprints),
        level_hash=0,
    )


def _hash_level(level: object) -> int:
    """Hash a level to 32 bits, identically in every process."""
    return zlib.crc32(repr(level + 0.0 if isinstance(level, float) else level).encode())  # adding 0 turns -0 into 0


def _mix_hashes(hashes: HashArray, values: IntArray | NDArray[np.uint32]) -> HashArray:
    """Mix one more column of integer `values` into the row hashes."""
    mixed = (hashes ^ values.astype(np.uint64)) * np.uint64(HASH_MULTIPLIER)
    return np.asarray(mixed ^ (mixed >> _HASH_SHIFT))


def _compute_checksum(hashes: HashArray, columns: list[FloatArray]) -> RowChecksum:
    """Sum each column's product with the row weights, and with the previous column, whose pairing it thus records.

    The tolerance of a sum x'y is relative to |x| |y|. The n values' rounding errors mostly cancel, so their part falls
    as 1 / sqrt(n).
    """
    row_weights = hashes.view(np.int64) * 2.0**-64 + 1.5  # from 1 to 2
    dtypes = [np.dtype(np.float64), *(column.dtype for column in columns if column.dtype.kind == "f")]
    vectors = [row_weights, *(column.astype(np.float64, copy=False) for column in columns)]
    norms = [np.sqrt(np.einsum("i,i", vector, vector)) for vector in vectors]
    pairs = [(other, index) for index in range(1, len(vectors)) for other in {0, index - 1}]
    tolerance = max(map(get_recomputation_tolerance, dtypes)) / np.sqrt(max(len(hashes), 1)) + _SUMMATION_TOLERANCE
    return RowChecksum(
        hash_sum=int(hashes.sum()),
        float_sums=np.array([np.einsum("i,i", vectors[first], vectors[second]) for first, second in pairs]),
        tolerances=tolerance * np.array([norms[first] * norms[second] for first, second in pairs]),
    )
