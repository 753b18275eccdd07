"""Sums over observations for leverage adjustments and Satterthwaite degrees of freedom."""

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_strict, to_unsigned
from confint._src.kernels.products import add_symmetric_cross_product

_TILE_SIZE = 512
_DOT_TILE_SIZE = 1024
_TRANSPOSE_TILE_SIZE = 64


@jit_fastmath
def _accumulate_dot_products(a: FloatArray, b: FloatArray, out: FloatArray) -> None:
    """Add each observation's a·b to `out`."""
    for tile_start in range(0, len(out), _DOT_TILE_SIZE):
        start = to_unsigned(tile_start)
        stop = to_unsigned(min(tile_start + _DOT_TILE_SIZE, len(out)))
        for j in range(len(a)):
            for row in range(start, stop):
                out[row] += a[j, row] * b[j, row]


def compute_observation_dot_products(a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute each observation's a·b, of shape (n,), for two blocks of shape (p, n)."""
    dot_products = np.zeros(a.shape[1])
    _accumulate_dot_products(np.ascontiguousarray(a), np.ascontiguousarray(b), dot_products)
    return dot_products


@jit_strict
def gather_transposed(vectors: FloatArray, indices: IntArray, out: FloatArray) -> None:
    """Set out = vectors[indices]ᵀ, of shape (p, n), one tile at a time so that the source rows stay in the cache."""
    for tile_start in range(0, len(indices), _TRANSPOSE_TILE_SIZE):
        start = to_unsigned(tile_start)
        stop = to_unsigned(min(tile_start + _TRANSPOSE_TILE_SIZE, len(indices)))
        for j in range(to_unsigned(len(out))):
            for row in range(start, stop):
                out[j, row] = vectors[to_unsigned(indices[row]), j]


@jit_fastmath
def accumulate_row_satterthwaite_sums(
    t: FloatArray,
    scales: FloatArray,
    leverage: FloatArray,
    frequencies: FloatArray,
    segments: IntArray,
    out: FloatArray,
) -> None:
    """Add the five Satterthwaite sums of `covariance.sums` to out[output index, :, contrast].

    An observation with leverage h has a = scale·t[contrast]² and |b|² = a·h, and occurs `frequencies` times.
    `t` has shape (contrasts, n), and `out` has shape (outputs, 5, contrasts).
    """
    multipliers = np.empty((5, _TILE_SIZE))  # of t² or t⁴ in each sum
    for segment in range(len(segments)):
        output_index = segments[segment, 3]
        for tile_start in range(segments[segment, 0], segments[segment, 1], _TILE_SIZE):
            start = to_unsigned(tile_start)
            count = to_unsigned(min(_TILE_SIZE, segments[segment, 1] - tile_start))
            for row in range(count):
                scale = scales[start + row]
                h = leverage[start + row]
                frequency = frequencies[start + row]
                multipliers[0, row] = frequency * scale * (1 - h)
                multipliers[1, row] = frequency * scale * scale * ((1 - h) * (1 - h) + (frequency - 1) * h * h)
                multipliers[2, row] = frequency * scale * h
                multipliers[3, row] = multipliers[2, row] * multipliers[2, row]
                multipliers[4, row] = multipliers[2, row] * scale
            for contrast in range(len(t)):
                sum0 = sum1 = sum2 = sum3 = sum4 = 0.0
                for row in range(count):
                    t_squared = t[contrast, start + row] * t[contrast, start + row]
                    t_fourth = t_squared * t_squared
                    sum0 += multipliers[0, row] * t_squared
                    sum1 += multipliers[1, row] * t_fourth
                    sum2 += multipliers[2, row] * t_squared
                    sum3 += multipliers[3, row] * t_fourth
                    sum4 += multipliers[4, row] * t_fourth
                for i, value in enumerate((sum0, sum1, sum2, sum3, sum4)):
                    out[output_index, i, contrast] += value


@jit_fastmath
def compute_segment_off_diagonal_sums(
    z: FloatArray,
    t: FloatArray,
    scales: FloatArray,
    is_dominant: BoolArray,
    segments: IntArray,
    is_requested: BoolArray,
    out: FloatArray,
) -> None:
    """Set out[segment, contrast] = Σ aᵢaⱼ(zᵢ·zⱼ)² over pairs i ≠ j, for a = scale·t[contrast]², where `is_requested`.

    The sum is the squared Frobenius norm of M = Σ a·zzᵀ, minus its i = j terms. That subtraction would lose every digit
    to an observation flagged in `is_dominant`, so those are added to M one at a time, each paired with the earlier
    ones. `z` has shape (p, n), and `t` has shape (contrasts, n).
    """
    p = len(z)
    matrix = np.empty((p, p))
    a = np.empty(z.shape[1])
    squared_norms = np.empty(z.shape[1])
    for segment in range(len(segments)):
        start = to_unsigned(segments[segment, 0])
        stop = to_unsigned(segments[segment, 1])
        dominant_count = 0
        for row in range(start, stop):
            squared_norms[row] = 0.0
            dominant_count += is_dominant[row]
        for j in range(p):
            for row in range(start, stop):
                squared_norms[row] += z[j, row] * z[j, row]
        for contrast in range(len(t)):
            if not is_requested[segment, contrast]:
                continue
            pair_sum = 0.0
            for row in range(start, stop):
                a[row] = 0.0 if is_dominant[row] else scales[row] * t[contrast, row] * t[contrast, row]
                pair_sum -= (a[row] * squared_norms[row]) * (a[row] * squared_norms[row])
            for i in range(p):
                for j in range(p):
                    matrix[i, j] = 0.0
            add_symmetric_cross_product(z, z, a, segments[segment, 0], segments[segment, 1], matrix)
            for i in range(p):
                for j in range(p):
                    pair_sum += matrix[i, j] * matrix[i, j]
            for row in range(start, stop if dominant_count else start):
                if is_dominant[row]:
                    weight = scales[row] * t[contrast, row] * t[contrast, row]
                    for i in range(p):
                        for j in range(p):
                            entry = weight * z[i, row] * z[j, row]
                            pair_sum += 2 * entry * matrix[i, j]
                            matrix[i, j] += entry
            out[segment, contrast] = max(pair_sum, 0.0)
