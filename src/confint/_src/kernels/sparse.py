"""Matrix products for sparse blocks, such as the indicator variables of a factor with many levels."""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_strict, to_unsigned
from confint._src.kernels.simd import SIMD_WIDTH, load_vector, store_vector, transpose_vectors

_TILE_SIZE = 32


class SparseBlock(NamedTuple):
    """The nonzero values of a block, in compressed sparse row format with a row for each observation.

    Attributes:
        offsets: Of shape (n + 1,). The entries of observation i are those from offsets[i] to offsets[i + 1].
        column_indices: The variable index of each entry.
        values: The value of each entry.
    """

    offsets: IntArray
    column_indices: IntArray
    values: FloatArray

    @staticmethod
    def from_dense(x: FloatArray) -> "SparseBlock":
        """Compress a dense block of shape (p, n)."""
        offsets = np.zeros(x.shape[1] + 1, np.int64)
        _count_nonzeros(x, offsets)
        np.cumsum(offsets, out=offsets)
        columns = np.empty(offsets[-1], np.int64)
        values = np.empty(offsets[-1])
        _copy_nonzeros(x, offsets[:-1].copy(), columns, values)
        return SparseBlock(offsets=offsets, column_indices=columns, values=values)


@jit_strict
def _count_nonzeros(x: FloatArray, offsets: IntArray) -> None:
    """Add the number of nonzero values of observation i to offsets[i + 1]."""
    counts = offsets[1:]
    for j in range(len(x)):
        for row in range(to_unsigned(len(counts))):
            counts[row] += x[j, row] != 0


@jit_strict
def _copy_nonzeros(x: FloatArray, offsets: IntArray, columns: IntArray, values: FloatArray) -> None:
    """Write each nonzero value and its variable index at its observation's offset, and increment that offset."""
    for j in range(len(x)):
        for row in range(to_unsigned(len(offsets))):
            if x[j, row] != 0:
                value = x[j, row]
                columns[to_unsigned(offsets[row])] = j
                values[to_unsigned(offsets[row])] = value
                offsets[row] += 1


@jit_strict
def accumulate_sparse_gram(x: SparseBlock, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Add Σ weight·xxᵀ over each segment to out[output index]."""
    offsets, columns, values = x
    for segment in range(len(segments)):
        output_index = to_unsigned(segments[segment, 3])
        for row in range(segments[segment, 0], segments[segment, 1]):
            weight = weights[row]
            start = to_unsigned(offsets[row])
            stop = to_unsigned(offsets[row + 1])
            for entry in range(start, stop):
                i = to_unsigned(columns[entry])
                value = values[entry]
                for paired_entry in range(start, stop):
                    out[output_index, i, to_unsigned(columns[paired_entry])] += weight * (value * values[paired_entry])


@jit_fastmath
def compute_sparse_quadratic_forms(matrices: FloatArray, x: SparseBlock, segments: IntArray, out: FloatArray) -> None:
    """Set `out` to each observation's xᵀ·matrices[group index]·x. The matrices must be symmetric."""
    offsets, columns, values = x
    for segment in range(len(segments)):
        group = to_unsigned(segments[segment, 2])
        for row in range(segments[segment, 0], segments[segment, 1]):
            quadratic_form = 0.0
            start = to_unsigned(offsets[row])
            for entry in range(start, to_unsigned(offsets[row + 1])):
                i = to_unsigned(columns[entry])
                triangle_sum = matrices[group, i, i] * values[entry] / 2
                for paired_entry in range(start, entry):
                    triangle_sum += matrices[group, i, to_unsigned(columns[paired_entry])] * values[paired_entry]
                quadratic_form += 2 * values[entry] * triangle_sum
            out[row] = quadratic_form


@jit_fastmath
def multiply_sparse_block(matrices: FloatArray, x: SparseBlock, segments: IntArray, out: FloatArray) -> None:
    """Set out = matrices[group index]ᵀ @ x, for `matrices` of shape (groups, p, q) and `out` of shape (q, n)."""
    offsets, columns, values = x
    q = matrices.shape[2]
    stride = matrices.shape[2] + 8
    tile = np.empty((_TILE_SIZE, stride))
    for segment in range(len(segments)):
        group = segments[segment, 2]
        for tile_start in range(segments[segment, 0], segments[segment, 1], _TILE_SIZE):
            count = min(_TILE_SIZE, segments[segment, 1] - tile_start)
            for row in range(count):
                for i in range(to_unsigned(q)):
                    tile[row, i] = 0.0
                last_entry = offsets[tile_start + row + 1] - 1
                # Four entries at a time saves loads and stores. Those past the last get the value zero.
                for entry0 in range(offsets[tile_start + row], last_entry + 1, 4):
                    entry1 = min(entry0 + 1, last_entry)
                    entry2 = min(entry0 + 2, last_entry)
                    entry3 = min(entry0 + 3, last_entry)
                    j0 = columns[entry0]
                    j1 = columns[entry1]
                    j2 = columns[entry2]
                    j3 = columns[entry3]
                    value0 = values[entry0]
                    value1 = values[entry1] * (entry1 > entry0)
                    value2 = values[entry2] * (entry2 > entry1)
                    value3 = values[entry3] * (entry3 > entry2)
                    for i in range(to_unsigned(q)):
                        pair_sum = value0 * matrices[group, j0, i] + value1 * matrices[group, j1, i]
                        tile[row, i] += pair_sum + value2 * matrices[group, j2, i] + value3 * matrices[group, j3, i]

            # Transpose the tile into `out`.
            vectorized_count = count - count % SIMD_WIDTH
            for i in range(0, q, SIMD_WIDTH):
                for row in range(0, vectorized_count, SIMD_WIDTH):
                    offset = row * stride + i
                    vectors = transpose_vectors(
                        (
                            load_vector(tile, offset),
                            load_vector(tile, offset + stride),
                            load_vector(tile, offset + 2 * stride),
                            load_vector(tile, offset + 3 * stride),
                        )
                    )
                    for k in range(SIMD_WIDTH):
                        if i + k < q:
                            store_vector(out, (i + k) * out.shape[1] + tile_start + row, vectors[k])
            for row in range(vectorized_count, count):
                for i in range(q):
                    out[i, tile_start + row] = tile[row, i]
