"""Least-squares residuals and their products in double-double arithmetic, which has about 32 digits.

A double-double is a (high, low) pair of floats whose sum is the value.
"""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.kernels.jit import jit_strict, to_unsigned
from confint._src.kernels.simd import fused_multiply_add

_TILE_SIZE = 128


@jit_strict
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    """Compute (high + low) + a·b as a double-double, with every rounding error collected in the low part."""
    product = a * b
    new_high = high + product
    rounded_product = new_high - high
    sum_error = (high - (new_high - rounded_product)) + (product - rounded_product)
    return new_high, low + (sum_error + fused_multiply_add(a, b, -product))


@jit_strict
def compute_compensated_residual_products(
    x: FloatArray, weights: FloatArray, coefficients: FloatArray, segments: IntArray, out: FloatArray
) -> None:
    """Compute Σ weight·r·x and Σ weight·r² over each segment, for r = y − coefficients[group index]·x.

    The block `x` holds the p regressors and then the response y. `out` has shape (segment count, p + 1, 2), and
    receives the p products and then the sum of squares, as double-doubles.
    """
    p = coefficients.shape[1]
    sum_high = np.empty((p + 1, _TILE_SIZE))
    sum_low = np.empty((p + 1, _TILE_SIZE))
    high = np.empty(_TILE_SIZE)  # of the residuals, and then of the weighted residuals
    low = np.empty(_TILE_SIZE)
    for segment in range(len(segments)):
        accumulator_count = to_unsigned(min(_TILE_SIZE, segments[segment, 1] - segments[segment, 0]))
        for j in range(p + 1):
            for row in range(accumulator_count):
                sum_high[j, row] = 0.0
                sum_low[j, row] = 0.0
        for tile_start in range(segments[segment, 0], segments[segment, 1], _TILE_SIZE):
            start = to_unsigned(tile_start)
            count = to_unsigned(min(_TILE_SIZE, segments[segment, 1] - tile_start))
            for row in range(count):
                high[row] = x[p, start + row]
                low[row] = 0.0
            for j in range(p):
                coefficient = -coefficients[segments[segment, 2], j]
                for row in range(count):
                    high[row], low[row] = _add_product(high[row], low[row], coefficient, x[j, start + row])
            for row in range(count):
                weight = weights[start + row]
                residual, residual_error = _add_product(high[row], 0.0, low[row], 1.0)
                sum_high[p, row] += weight * residual * residual
                high[row], low[row] = _add_product(0.0, weight * residual_error, weight, residual)
            for j in range(p):
                for row in range(count):
                    value = x[j, start + row]
                    sum_high[j, row], sum_low[j, row] = _add_product(
                        sum_high[j, row], sum_low[j, row] + low[row] * value, high[row], value
                    )
        for j in range(p + 1):
            total_high = 0.0
            total_low = 0.0
            for row in range(accumulator_count):
                total_high, total_low = _add_product(total_high, total_low + sum_low[j, row], sum_high[j, row], 1.0)
            out[segment, j, 0] = total_high
            out[segment, j, 1] = total_low


@jit_strict
def accumulate_double_doubles(pairs: FloatArray, group_indices: IntArray, out: FloatArray) -> None:
    """Add each segment's double-doubles, of shape (segment count, variables, 2), to out[group index]."""
    for segment in range(len(pairs)):
        group = group_indices[segment]
        for j in range(pairs.shape[1]):
            out[group, j, 0], out[group, j, 1] = _add_product(
                out[group, j, 0], out[group, j, 1] + pairs[segment, j, 1], pairs[segment, j, 0], 1.0
            )
