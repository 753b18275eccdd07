"""The leverage adjustment of many small clusters, in the notation of `covariance.adjustments`."""

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_internal, to_signed, to_unsigned
from confint._src.kernels.products import add_symmetric_cross_product
from confint._src.kernels.simd import (
    REGISTER_TILE_WIDTH,
    broadcast_scalar,
    load_register_tile,
    multiply_add_vectors,
    store_register_tile,
)

# Bounds on the squared Frobenius norm of P, which itself bounds the square of the largest eigenvalue.
_MAX_SERIES_SQUARED_NORM = 0.03
_MAX_SOLVE_SQUARED_NORM = 0.8
_MAX_NEUMANN_SQUARED_NORM = 0.01
# A series is truncated where the logarithm of a term's squared norm reaches these values, which is rounding error.
_SERIES_LOG_TOLERANCE = -72
_NEUMANN_LOG_TOLERANCE = -74
_MAX_SERIES_TERMS = 24
_MIN_TILED_FACTOR_ROWS = 4
_TINY = 1e-300  # keeps the logarithm of a zero norm finite


@jit_internal
def _combine_rows(
    weights: FloatArray,
    i: int,
    start: int,
    stop: int,
    matrix: FloatArray,
    scale: float,
    addend: FloatArray,
    out: FloatArray,
) -> None:
    """Set out[i] = scale·addend[i] + weights[i, start:stop] @ matrix[start:stop].

    `matrix`, `addend` and `out` have the same column count, which is a multiple of `REGISTER_TILE_WIDTH`.
    """
    width = out.shape[1]
    zeros = (broadcast_scalar(0.0), broadcast_scalar(0.0), broadcast_scalar(0.0))
    for column in range(0, width, REGISTER_TILE_WIDTH):
        offset = np.int64(i) * width + column
        even_sum = multiply_add_vectors(zeros, load_register_tile(addend, offset, zeros), broadcast_scalar(scale))
        odd_sum = zeros
        for j in range(start, stop - 1, 2):
            even_row = load_register_tile(matrix, j * width + column, zeros)
            even_sum = multiply_add_vectors(even_sum, even_row, broadcast_scalar(weights[i, to_unsigned(j)]))
            odd_row = load_register_tile(matrix, (j + 1) * width + column, zeros)
            odd_sum = multiply_add_vectors(odd_sum, odd_row, broadcast_scalar(weights[i, to_unsigned(j + 1)]))
        if (stop - start) % 2:
            last_row = load_register_tile(matrix, (stop - 1) * width + column, zeros)
            odd_sum = multiply_add_vectors(odd_sum, last_row, broadcast_scalar(weights[i, to_unsigned(stop - 1)]))
        store_register_tile(out, offset, multiply_add_vectors(even_sum, odd_sum, broadcast_scalar(1.0)))


@jit_fastmath
def _solve_identity_minus_gram(gram: FloatArray, right_side: FloatArray, solution: FloatArray) -> None:
    """Set solution = (I − gram)⁻¹·right_side.

    `gram` is overwritten by the factors of I − gram = LDLᵀ: −L below the diagonal, 1/D on it and −Lᵀ above it.
    """
    size = to_unsigned(len(gram))
    for i in range(size):
        for j in range(i):
            value = gram[i, j]
            for k in range(j):
                value += gram[i, k] * gram[j, k]
            gram[i, j] = value
        pivot = 1 - gram[i, i]
        for j in range(i):
            multiplier = gram[i, j] * gram[j, j]
            pivot -= multiplier * gram[i, j]
            gram[i, j] = multiplier
            gram[j, i] = multiplier
        gram[i, i] = 1 / pivot
        _combine_rows(gram, i, to_signed(0), to_signed(i), solution, 1.0, right_side, solution)
    for signed_index in range(len(gram) - 1, -1, -1):
        i = to_unsigned(signed_index)
        _combine_rows(gram, i, signed_index + 1, len(gram), solution, gram[i, i], solution, solution)


@jit_fastmath
def adjust_low_leverage_clusters(
    u: FloatArray,
    scores: FloatArray,
    t: FloatArray,
    power: float,
    is_adjusted: BoolArray,
    influence_values: FloatArray,
    adjusted_loadings: FloatArray,
    q_diagonal: FloatArray,
) -> None:
    """Adjust for leverage each cluster whose leverage is far below 1.

    Cluster g has the Hessian H_g = UᵀU and the score s. With P = UUᵀ and t = Uc, contrast c is adjusted to

        v = c + Uᵀφ(P)t        φ(x) = ((1 − x)^−power − 1) / x

    Args:
        u: U, of shape (G, m, p).
        scores: s, of shape (G, p).
        t: Uc for q contrasts, of shape (G, m, q).
        power: 0, 0.5 or 1.
        is_adjusted: Output of shape (G,). The other outputs are unchanged where it is False.
        influence_values: cᵀs on entry and vᵀs on return, of shape (G, q).
        adjusted_loadings: Output Uv, of shape (G, m, q).
        q_diagonal: Zeros on entry and vᵀH_g v − |H_g v|² on return, of shape (G, q).
    """
    cluster_count, m, q = t.shape
    p = u.shape[2]
    gram = np.empty((m, m))
    unit_weights = np.ones(p)
    series = np.empty(_MAX_SERIES_TERMS)  # Taylor coefficients of (1 − x)^−½
    padded_width = -(-q // REGISTER_TILE_WIDTH) * REGISTER_TILE_WIDTH
    loadings = np.zeros((m, padded_width))
    iterate = np.zeros((m, padded_width))
    next_iterate = np.zeros((m, padded_width))
    series[0] = 1.0
    for k in range(1, len(series)):
        series[k] = series[k - 1] * (k - 0.5) / k
    row_count = to_unsigned(m)
    contrast_count = to_unsigned(q)
    zero = to_signed(0)
    for g in range(to_unsigned(cluster_count)):
        squared_norm = 0.0
        for i in range(row_count):
            for j in range(i + 1):
                value = 0.0
                for k in range(to_unsigned(p if m < _MIN_TILED_FACTOR_ROWS else 0)):
                    value += u[g, i, k] * u[g, j, k]
                gram[i, j] = value
                gram[j, i] = value
        if m >= _MIN_TILED_FACTOR_ROWS:
            add_symmetric_cross_product(u[g], u[g], unit_weights, zero, p, gram)
        for i in range(row_count):
            for j in range(row_count):
                squared_norm += gram[i, j] * gram[i, j]
        is_adjusted[g] = squared_norm < (_MAX_SERIES_SQUARED_NORM if power == 0.5 else _MAX_SOLVE_SQUARED_NORM)
        if not is_adjusted[g]:
            continue

        for i in range(row_count):
            for k in range(contrast_count):
                loadings[i, k] = t[g, i, k]
        if power == 1:
            _solve_identity_minus_gram(gram, loadings, iterate)
        else:
            # By Horner's rule, `iterate` becomes φ(P)t and `next_iterate` Uv. If power is 0, they are t and Pt.
            term_count = int(np.ceil(_SERIES_LOG_TOLERANCE / np.log(squared_norm + _TINY))) if power else 0
            for i in range(row_count):
                _combine_rows(gram, i, zero, zero, iterate, series[term_count], loadings, iterate)
            for term in range(max(term_count - 1, 0), -1, -1):
                for i in range(row_count):
                    _combine_rows(gram, i, zero, m, iterate, series[term] if power else 0.0, loadings, next_iterate)
                for i in range(row_count if term else to_unsigned(0)):
                    _combine_rows(gram, i, zero, zero, iterate, 1.0, next_iterate, iterate)

        for i in range(row_count):
            projected_score = 0.0
            for k in range(to_unsigned(p if power else 0)):
                projected_score += u[g, i, k] * scores[g, k]
            for k in range(contrast_count):
                loading = t[g, i, k]
                adjusted_loadings[g, i, k] = iterate[i, k] if power == 1 else next_iterate[i, k] if power else loading
                q_diagonal[g, k] += loading * (
                    iterate[i, k] if power == 1 else loading if power else loading - next_iterate[i, k]
                )
                influence_values[g, k] += projected_score * iterate[i, k]


@jit_fastmath
def accumulate_cluster_satterthwaite_sums(
    adjusted_loadings: FloatArray,
    q_diagonal: FloatArray,
    frequencies: FloatArray,
    output_indices: IntArray,
    out: FloatArray,
) -> None:
    """Add each cluster's terms of the five Satterthwaite sums of `covariance.sums` to out[output index].

    For cluster g and each contrast, a = |Uv|² and |b|² = a − q_diagonal. The cluster occurs frequencies[g] times, and
    the pairs among those copies are counted with the diagonal. `out` has shape (outputs, 5, contrasts).
    """
    contrast_count = to_unsigned(q_diagonal.shape[1])
    a = np.zeros(q_diagonal.shape[1])
    for g in range(to_unsigned(len(q_diagonal))):
        frequency = frequencies[g]
        output_index = to_unsigned(output_indices[g])
        for i in range(to_unsigned(adjusted_loadings.shape[1])):
            for j in range(contrast_count):
                a[j] += adjusted_loadings[g, i, j] * adjusted_loadings[g, i, j]
        for j in range(contrast_count):
            b_squared = max(a[j] - q_diagonal[g, j], 0.0)
            out[output_index, 0, j] += frequency * q_diagonal[g, j]
            out[output_index, 1, j] += frequency * (
                q_diagonal[g, j] * q_diagonal[g, j] + (frequency - 1) * b_squared * b_squared
            )
            out[output_index, 2, j] += frequency * b_squared
            out[output_index, 3, j] += frequency * frequency * b_squared * b_squared
            out[output_index, 4, j] += frequency * a[j] * b_squared
            a[j] = 0.0


@jit_fastmath
def solve_by_neumann_series(jacobians: FloatArray, is_solved: BoolArray, vectors: FloatArray) -> None:
    """Set vectors[g] = (I − jacobians[g])⁻¹·vectors[g] by the Neumann series, where that converges quickly.

    `jacobians` has shape (G, p, p) and `vectors` (G, p). The output `is_solved` flags the systems that were solved.
    """
    p = to_unsigned(vectors.shape[1])
    term = np.empty(vectors.shape[1])
    next_term = np.empty(vectors.shape[1])
    for g in range(to_unsigned(len(vectors))):
        squared_norm = 0.0
        for i in range(p):
            term[i] = vectors[g, i]
            for j in range(p):
                squared_norm += jacobians[g, i, j] * jacobians[g, i, j]
        is_solved[g] = squared_norm < _MAX_NEUMANN_SQUARED_NORM
        for _ in range(int(_NEUMANN_LOG_TOLERANCE / np.log(squared_norm + _TINY)) if is_solved[g] else 0):
            for i in range(p):
                value = 0.0
                for j in range(p):
                    value += jacobians[g, i, j] * term[j]
                next_term[i] = value
            for i in range(p):
                term[i] = next_term[i]
                vectors[g, i] += next_term[i]
