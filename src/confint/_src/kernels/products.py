"""Matrix products over the segments of a block."""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_internal, jit_strict, to_unsigned
from confint._src.kernels.simd import (
    HAS_MASKED_LOADS,
    NATIVE_SIMD_WIDTH,
    add_simd_vectors,
    broadcast_scalar_native,
    load_native_vector,
    load_register_tile,
    load_vector,
    multiply_add_vectors,
    multiply_simd_vectors,
    narrow_vector,
    store_register_tile,
    store_vector,
    sum_lanes,
    transpose_vectors,
)

# Numbers of observations that stay in the cache while every variable, or pair of variables, is processed.
_NARROW_TILE_SIZE = 512
_WIDE_TILE_SIZE = 192
_PREDICTOR_TILE_SIZE = 1024
_MIN_WIDE_VARIABLE_COUNT = 64
_STEPS_PER_TILE = 8


@jit_internal
def add_symmetric_cross_product(
    x: FloatArray, y: FloatArray, weights: FloatArray, start: int, stop: int, out: FloatArray
) -> None:
    """Add the lower triangle of Σ weight·xyᵀ over observations start to stop to `out`, and copy it to the upper one.

    `out` has shape (p, p), and the first p variables of `x` and `y` are used. The sums are accumulated in registers,
    for three variables of `x` and four of `y` at a time.
    """
    p = len(out)
    stride = x.shape[1]
    zeros = (broadcast_scalar_native(0.0), broadcast_scalar_native(0.0), broadcast_scalar_native(0.0))
    vectorized_stop = stop if HAS_MASKED_LOADS else stop - (stop - start) % NATIVE_SIMD_WIDTH
    tile_size = _NARROW_TILE_SIZE if p < _MIN_WIDE_VARIABLE_COUNT else _WIDE_TILE_SIZE
    for tile_start in range(start, vectorized_stop, tile_size):
        tile_stop = min(tile_start + tile_size, vectorized_stop)
        for i in range(-(-p % 3), p, 3):  # the partial register tile covers the shortest rows of the triangle
            x_offset0 = max(i, 0) * stride
            x_offset1 = max(i + 1, 0) * stride
            x_offset2 = (i + 2) * stride
            for j in range(0, i + 3, 4):
                y_offset0 = j * stride
                y_offset1 = min(j + 1, p - 1) * stride
                y_offset2 = min(j + 2, p - 1) * stride
                y_offset3 = min(j + 3, p - 1) * stride
                sums0 = sums1 = sums2 = sums3 = zeros
                for row in range(tile_start, tile_stop, NATIVE_SIMD_WIDTH):
                    remaining_count = tile_stop - row
                    weight = load_native_vector(weights, row, remaining_count)
                    weighted_x = (
                        multiply_simd_vectors(weight, load_native_vector(x, x_offset0 + row, remaining_count)),
                        multiply_simd_vectors(weight, load_native_vector(x, x_offset1 + row, remaining_count)),
                        multiply_simd_vectors(weight, load_native_vector(x, x_offset2 + row, remaining_count)),
                    )
                    sums0 = multiply_add_vectors(
                        sums0, weighted_x, load_native_vector(y, y_offset0 + row, remaining_count)
                    )
                    sums1 = multiply_add_vectors(
                        sums1, weighted_x, load_native_vector(y, y_offset1 + row, remaining_count)
                    )
                    sums2 = multiply_add_vectors(
                        sums2, weighted_x, load_native_vector(y, y_offset2 + row, remaining_count)
                    )
                    sums3 = multiply_add_vectors(
                        sums3, weighted_x, load_native_vector(y, y_offset3 + row, remaining_count)
                    )
                for k in range(3):
                    out_offset = (i + k) * p + j
                    partial_sums = (
                        narrow_vector(sums0[k]),
                        narrow_vector(sums1[k]),
                        narrow_vector(sums2[k]),
                        narrow_vector(sums3[k]),
                    )
                    if i + k >= 0 and j + 3 < p:
                        vectors = transpose_vectors(partial_sums)
                        increment = add_simd_vectors(
                            add_simd_vectors(vectors[0], vectors[2]), add_simd_vectors(vectors[1], vectors[3])
                        )
                        store_vector(out, out_offset, add_simd_vectors(load_vector(out, out_offset), increment))
                    elif i + k >= 0:
                        out_row = to_unsigned(i + k)
                        out[out_row, to_unsigned(j)] += sum_lanes(partial_sums[0])
                        if j + 1 < p:
                            out[out_row, to_unsigned(j + 1)] += sum_lanes(partial_sums[1])
                        if j + 2 < p:
                            out[out_row, to_unsigned(j + 2)] += sum_lanes(partial_sums[2])
    for i in range(to_unsigned(p)):
        for j in range(to_unsigned(i + 1)):
            value = out[i, j]
            for row in range(to_unsigned(vectorized_stop), to_unsigned(stop)):
                value += weights[row] * x[i, row] * y[j, row]
            out[i, j] = value
            out[j, i] = value


@jit_strict
def accumulate_symmetric_cross_products(
    x: FloatArray, y: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray
) -> None:
    """Add Σ weight·xyᵀ over each segment to out[output index]. The total must be symmetric."""
    for segment in range(len(segments)):
        add_symmetric_cross_product(
            x, y, weights, segments[segment, 0], segments[segment, 1], out[segments[segment, 3]]
        )


def accumulate_gram(x: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Add Σ weight·xxᵀ over each segment to out[output index]."""
    accumulate_symmetric_cross_products(x, x, weights, segments, out)


def assign_sequential_outputs(segments: IntArray) -> IntArray:
    """Copy `segments`, with the output indices replaced by 0, 1, 2, ..."""
    renumbered_segments = segments.copy()
    renumbered_segments[:, 3] = np.arange(len(renumbered_segments))
    return renumbered_segments


def accumulate_outer_products(
    x: FloatArray, y: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray
) -> None:
    """Add Σ weight·xyᵀ, which need not be symmetric, to out[output index]. The output indices must be distinct."""
    lower, upper = np.zeros((2, len(segments), *out.shape[1:]))
    renumbered_segments = assign_sequential_outputs(segments)
    accumulate_symmetric_cross_products(x, y, weights, renumbered_segments, lower)
    accumulate_symmetric_cross_products(y, x, weights, renumbered_segments, upper)
    out[segments[:, 3]] += np.where(np.tri(len(x), dtype=bool), lower, upper)


@jit_fastmath
def accumulate_weighted_sum(x: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Add Σ weight·x over each segment to out[output index]."""
    for j in range(len(x)):
        for segment in range(len(segments)):
            weighted_sum = 0.0
            for row in range(to_unsigned(segments[segment, 0]), to_unsigned(segments[segment, 1])):
                weighted_sum += weights[row] * x[j, row]
            out[segments[segment, 3], j] += weighted_sum


@jit_fastmath
def compute_linear_predictor(x: FloatArray, coefficients: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Set `out` to each observation's β·x, for β = coefficients[group index]."""
    for segment in range(len(segments)):
        for tile_start in range(segments[segment, 0], segments[segment, 1], _PREDICTOR_TILE_SIZE):
            start = to_unsigned(tile_start)
            stop = to_unsigned(min(tile_start + _PREDICTOR_TILE_SIZE, segments[segment, 1]))
            for row in range(start, stop):
                out[row] = 0.0
            beta = coefficients[segments[segment, 2]]
            p = coefficients.shape[1]
            for j in range(0, p - 3, 4):
                beta0 = beta[j]
                beta1 = beta[j + 1]
                beta2 = beta[j + 2]
                beta3 = beta[j + 3]
                for row in range(start, stop):
                    out[row] += (
                        beta0 * x[j, row] + beta1 * x[j + 1, row] + beta2 * x[j + 2, row] + beta3 * x[j + 3, row]
                    )
            for j in range(p - p % 4, p):
                beta0 = beta[j]
                for row in range(start, stop):
                    out[row] += beta0 * x[j, row]


@jit_fastmath
def compute_weighted_block_sum(weights: FloatArray, x: FloatArray, out: FloatArray) -> None:
    """Set out = Σ weights[k]·x[k] over K blocks. `weights` has shape (K, n), `x` (K, p, n) and `out` (p, n)."""
    for j in range(len(out)):
        for row in range(to_unsigned(out.shape[1])):
            out[j, row] = weights[0, row] * x[0, j, row]
        for k in range(1, len(x)):
            for row in range(to_unsigned(out.shape[1])):
                out[j, row] += weights[k, row] * x[k, j, row]


@jit_strict
def multiply_by_group_matrices(matrices: FloatArray, x: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Set out = matrices[group index] @ x, for `matrices` of shape (groups, q, p).

    Leading and trailing zeros in each matrix row are skipped, so a triangular matrix costs half as much. The segments
    must be in ascending order, because a short segment also writes to the observations that follow it.
    """
    q = matrices.shape[1]
    p = matrices.shape[2]
    x_stride = x.shape[1]
    out_stride = out.shape[1]
    zeros = (broadcast_scalar_native(0.0), broadcast_scalar_native(0.0), broadcast_scalar_native(0.0))
    step = 3 * NATIVE_SIMD_WIDTH
    nonzero_ranges = np.empty((q, 2), np.int64)
    for segment in range(len(segments)):
        start = segments[segment, 0]
        stop = segments[segment, 1]
        matrix = matrices[segments[segment, 2]]
        is_new_group = segment == 0 or segments[segment, 2] != segments[segment - 1, 2]
        for i in range(q if is_new_group else 0):
            column_start = 0
            column_stop = p
            while column_start < p and matrix[i, column_start] == 0:
                column_start += 1
            while column_stop > column_start and matrix[i, column_stop - 1] == 0:
                column_stop -= 1
            nonzero_ranges[i, 0] = column_start
            nonzero_ranges[i, 1] = column_stop
        if segments[-1, 1] - start < step:  # too few observations remain to fill a register tile
            for i in range(q):
                for row in range(start, stop):
                    value = 0.0
                    for j in range(nonzero_ranges[i, 0], nonzero_ranges[i, 1]):
                        value += matrix[i, j] * x[j, row]
                    out[i, row] = value
            continue

        # Four matrix rows are processed at a time, and the partial set covers the shortest rows.
        first_row_length = nonzero_ranges[0, 1] - nonzero_ranges[0, 0]
        last_row_length = nonzero_ranges[q - 1, 1] - nonzero_ranges[q - 1, 0]
        for tile_start in range(start, stop, _STEPS_PER_TILE * step):
            for i in range(-(-q % 4) if last_row_length > first_row_length else 0, q, 4):
                i0 = to_unsigned(max(i, 0))
                i1 = to_unsigned(min(max(i + 1, 0), q - 1))
                i2 = to_unsigned(min(max(i + 2, 0), q - 1))
                i3 = to_unsigned(min(i + 3, q - 1))
                column_start = min(
                    nonzero_ranges[i0, 0], nonzero_ranges[i1, 0], nonzero_ranges[i2, 0], nonzero_ranges[i3, 0]
                )
                column_stop = max(
                    nonzero_ranges[i0, 1], nonzero_ranges[i1, 1], nonzero_ranges[i2, 1], nonzero_ranges[i3, 1]
                )
                for position in range(tile_start, min(tile_start + _STEPS_PER_TILE * step, stop), step):
                    # The last step overlaps the previous step, or the following segments.
                    row = max(min(position, stop - step), start)
                    sums0 = sums1 = sums2 = sums3 = zeros
                    for j in range(column_start, column_stop):
                        x_tile = load_register_tile(x, j * x_stride + row, zeros)
                        column = to_unsigned(j)
                        sums0 = multiply_add_vectors(sums0, x_tile, broadcast_scalar_native(matrix[i0, column]))
                        sums1 = multiply_add_vectors(sums1, x_tile, broadcast_scalar_native(matrix[i1, column]))
                        sums2 = multiply_add_vectors(sums2, x_tile, broadcast_scalar_native(matrix[i2, column]))
                        sums3 = multiply_add_vectors(sums3, x_tile, broadcast_scalar_native(matrix[i3, column]))
                    store_register_tile(out, np.int64(i0) * out_stride + row, sums0)
                    store_register_tile(out, np.int64(i1) * out_stride + row, sums1)
                    store_register_tile(out, np.int64(i2) * out_stride + row, sums2)
                    store_register_tile(out, np.int64(i3) * out_stride + row, sums3)


@jit_fastmath
def accumulate_newton_sums(
    x: FloatArray,
    weights: FloatArray,
    derivatives: FloatArray,
    steps: FloatArray,
    segments: IntArray,
    sums: FloatArray,
    hessians: FloatArray,
) -> None:
    """Accumulate the sums for a Newton iteration on a loss of the linear predictor η.

    Args:
        x: The block, of shape (p, n).
        weights: Shape (n,).
        derivatives: Each observation's loss, gradient and curvature in η, of shape (3, n). It is overwritten.
        steps: Each group's previous step, of shape (groups, p).
        segments: The block's segments.
        sums: Accumulator of shape (outputs, p + 3) for the gradient, the loss, the weight and Σ (step·x)⁸. The eighth
            root of the last bounds how far the step moved any η.
        hessians: Accumulator of shape (outputs, p, p).
    """
    p = len(x)
    for row in range(to_unsigned(len(weights))):
        derivatives[1, row] *= weights[row]
        derivatives[2, row] *= weights[row]
    accumulate_weighted_sum(x, derivatives[1], segments, sums)
    accumulate_symmetric_cross_products(x, x, derivatives[2], segments, hessians)
    compute_linear_predictor(x, steps, segments, derivatives[1])
    for segment in range(len(segments)):
        loss_sum = 0.0
        weight_sum = 0.0
        eighth_power_sum = 0.0
        for row in range(to_unsigned(segments[segment, 0]), to_unsigned(segments[segment, 1])):
            squared_change = derivatives[1, row] * derivatives[1, row]
            loss_sum += weights[row] * derivatives[0, row]
            weight_sum += weights[row]
            eighth_power_sum += (squared_change * squared_change) * (squared_change * squared_change)
        sums[segments[segment, 3], p] += loss_sum
        sums[segments[segment, 3], p + 1] += weight_sum
        sums[segments[segment, 3], p + 2] += eighth_power_sum
