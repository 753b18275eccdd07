"""Batched factorizations of small matrices."""

from typing import Any

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_internal, jitable, to_unsigned

_TILE_SIZE = 256
_MIN_HOUSEHOLDER_SQUARED_NORM = 1e-290  # close to underflow
_COLLINEARITY_TOLERANCE = 1e-11
_CANCELLATION_TOLERANCE = 16 * EPSILON
_CHOLESKY_PIVOT_TOLERANCE = 4 * EPSILON
_LDL_PIVOT_TOLERANCE = 1e-9
_SQUARED_RANK_TOLERANCE = 1e-18
_JACOBI_TOLERANCE = 1e-14
_MAX_JACOBI_SWEEPS = 30


@jit_fastmath
def solve_newton_systems(
    hessians: FloatArray,
    gradients: FloatArray,
    is_included: BoolArray,
    pivot_tolerance: float,
    whitening_matrices: FloatArray,
    steps: FloatArray,
    out: FloatArray,
) -> None:
    """Compute the Newton step of each of K groups by Cholesky factorization. All outputs must be zero on entry.

    Args:
        hessians: H, of shape (K, p, p).
        gradients: Shape (K, p).
        is_included: The variables to solve for, of shape (K, p).
        pivot_tolerance: A variable whose pivot is not above this fraction of its diagonal entry is omitted, and the
            variance inflation factor is then infinite.
        whitening_matrices: Output of shape (K, p, p): the lower triangular L with LHLᵀ = I.
        steps: Output of shape (K, p): −H⁻¹·gradient.
        out: Output of shape (2, K): the largest variance inflation factor, and the Newton decrement.
    """
    p = hessians.shape[1]
    cholesky = np.zeros((p, p))
    for group in range(len(hessians)):
        hessian = hessians[group]
        whitening = whitening_matrices[group]
        for i in range(p):
            for j in range(i + 1):
                value = hessian[i, j] if is_included[group, i] and is_included[group, j] else 0.0
                for k in range(to_unsigned(j)):
                    value -= cholesky[i, k] * cholesky[j, k]
                if j < i:
                    cholesky[i, j] = value * whitening[j, j]
                elif is_included[group, i] and value > pivot_tolerance * hessian[i, i]:
                    whitening[i, i] = 1 / np.sqrt(value)
                elif is_included[group, i]:
                    out[0, group] = np.inf
            for j in range(i):
                multiplier = cholesky[i, j] * whitening[i, i]
                for k in range(to_unsigned(j + 1)):
                    whitening[i, k] -= multiplier * whitening[j, k]
            whitened_gradient = 0.0
            for k in range(to_unsigned(i + 1)):
                whitened_gradient += whitening[i, k] * gradients[group, k]
            for k in range(to_unsigned(i + 1)):
                steps[group, k] -= whitened_gradient * whitening[i, k]
            out[1, group] += whitened_gradient * whitened_gradient
        for j in range(p):
            inverse_diagonal = 0.0
            for i in range(j, p):
                inverse_diagonal += whitening[i, j] * whitening[i, j]
            out[0, group] = max(out[0, group], inverse_diagonal * hessian[j, j])


@jit_fastmath
def update_qr_factors(x: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Update each upper triangular R = out[output index] by Householder reflections, adding Σ weight·xxᵀ to RᵀR."""
    p = out.shape[1]
    tile = np.empty((p, _TILE_SIZE + 8))
    workspace = np.empty(_TILE_SIZE)  # the square roots of the weights, and then each Householder vector
    for segment in range(len(segments)):
        r_factor = out[segments[segment, 3]]
        for tile_start in range(segments[segment, 0], segments[segment, 1], _TILE_SIZE):
            start = to_unsigned(tile_start)
            count = to_unsigned(min(_TILE_SIZE, segments[segment, 1] - tile_start))
            for row in range(count):
                workspace[row] = np.sqrt(weights[start + row])
            for j in range(p):
                for row in range(count):
                    tile[j, row] = x[j, start + row] * workspace[row]
            for i in range(p):
                squared_norm = 0.0
                for row in range(count):
                    workspace[row] = tile[i, row]
                    squared_norm += workspace[row] * workspace[row]
                if squared_norm < _MIN_HOUSEHOLDER_SQUARED_NORM:
                    continue
                signed_norm = np.copysign(np.sqrt(r_factor[i, i] * r_factor[i, i] + squared_norm), r_factor[i, i])
                leading_entry = r_factor[i, i] + signed_norm
                r_factor[i, i] = -signed_norm
                for j in range(i + 1, p):
                    projection = leading_entry * r_factor[i, j]
                    for row in range(count):
                        projection += workspace[row] * tile[j, row]
                    projection /= leading_entry * signed_norm
                    r_factor[i, j] -= projection * leading_entry
                    for row in range(count):
                        tile[j, row] -= projection * workspace[row]


@jitable
def compute_collinearity_threshold(column_norm: Any, cancelled_magnitude: Any) -> Any:
    """Compute the largest residual norm of a collinear column, from its norm and that of the values that cancel it."""
    return np.maximum(_COLLINEARITY_TOLERANCE * column_norm, _CANCELLATION_TOLERANCE * cancelled_magnitude)


@jit_fastmath
def orthonormalize_columns(
    columns: FloatArray, magnitudes: FloatArray, is_unaliased: BoolArray, bases: FloatArray
) -> None:
    """Orthonormalize the columns of K triangular factors in order, by Gram-Schmidt with reorthogonalization.

    Args:
        columns: Shape (K, p, p), with column j of a factor in row j. It is overwritten.
        magnitudes: Shape (K, p). A column is aliased if its residual could be rounding error in values this large.
        is_unaliased: Shape (K, p). It is set to False for aliased columns.
        bases: Output of shape (K, p, p). Row j is the combination of columns that has unit norm and is orthogonal to
            the earlier ones or, for an aliased column, the combination that is zero.
    """
    p = columns.shape[1]
    for group in range(len(columns)):
        vectors = columns[group]
        basis = bases[group]
        for j in range(p):
            squared_norm = 0.0
            squared_residual_norm = 0.0
            cancelled_magnitude = 0.0
            for k in range(to_unsigned(j + 1)):
                squared_norm += vectors[j, k] * vectors[j, k]
            basis[j, j] = 1.0
            for _ in range(2):
                for i in range(j):
                    if is_unaliased[group, i]:
                        projection = 0.0
                        for k in range(to_unsigned(i + 1)):
                            projection += vectors[i, k] * vectors[j, k]
                        for k in range(to_unsigned(i + 1)):
                            vectors[j, k] -= projection * vectors[i, k]
                            basis[j, k] -= projection * basis[i, k]
            for k in range(to_unsigned(j + 1)):
                squared_residual_norm += vectors[j, k] * vectors[j, k]
                cancelled_magnitude += abs(basis[j, k]) * magnitudes[group, k]
            residual_norm = np.sqrt(squared_residual_norm)
            is_unaliased[group, j] &= residual_norm > compute_collinearity_threshold(
                np.sqrt(squared_norm), cancelled_magnitude
            )
            if is_unaliased[group, j]:
                for k in range(to_unsigned(j + 1)):
                    vectors[j, k] /= residual_norm
                    basis[j, k] /= residual_norm


@jit_fastmath
def compute_pivoted_cholesky(matrices: FloatArray, out: FloatArray) -> None:
    """Compute U with UᵀU = H for each positive semidefinite H in `matrices`, by pivoted Cholesky factorization.

    Both arrays have shape (count, p, p). `matrices` is overwritten, and `out` must be zero on entry.
    """
    p = matrices.shape[1]
    for index in range(len(matrices)):
        h = matrices[index]
        u = out[index]
        pivot_threshold = 0.0
        for i in range(p):
            pivot = 0
            for j in range(p):
                if h[j, j] > h[pivot, pivot]:
                    pivot = j
            if h[pivot, pivot] <= pivot_threshold:
                break
            pivot_threshold = max(pivot_threshold, _CHOLESKY_PIVOT_TOLERANCE * h[pivot, pivot])
            scale = 1 / np.sqrt(h[pivot, pivot])
            for k in range(to_unsigned(p)):
                u[i, k] = h[pivot, k] * scale
            for j in range(p):
                multiplier = u[i, j]
                for k in range(to_unsigned(p)):
                    h[j, k] -= multiplier * u[i, k]
            h[pivot, pivot] = 0.0


@jit_fastmath
def orthonormalize_factored_forms(z: FloatArray, b: FloatArray) -> None:
    """Orthonormalize the rows of each Z by Gram-Schmidt, and update its B so that ZᵀBZ is unchanged.

    `z` has shape (G, m, p) and `b` (G, m, m). Both are modified in place.
    """
    m = to_unsigned(z.shape[1])
    p = to_unsigned(z.shape[2])
    for g in range(to_unsigned(len(z))):
        for i in range(m):
            squared_norm = 0.0
            for k in range(p):
                squared_norm += z[g, i, k] * z[g, i, k]
            norm = np.sqrt(squared_norm)
            inverse_norm = 1 / norm if norm > 0 else 0.0
            for k in range(p):
                z[g, i, k] *= inverse_norm
            for k in range(m):
                b[g, i, k] *= norm
            for k in range(m):
                b[g, k, i] *= norm
            for j in range(i + to_unsigned(1), m):
                projection = 0.0
                for k in range(p):
                    projection += z[g, i, k] * z[g, j, k]
                for k in range(p):
                    z[g, j, k] -= projection * z[g, i, k]
                for k in range(m):
                    b[g, i, k] += projection * b[g, j, k]
                for k in range(m):
                    b[g, k, i] += projection * b[g, k, j]


@jit_fastmath
def _diagonalize_by_jacobi(matrix: FloatArray, basis: FloatArray, size: int) -> None:
    """Diagonalize the symmetric matrix[:size, :size] by Jacobi rotations, and apply them to basis[:size] too."""
    for _ in range(_MAX_JACOBI_SWEEPS):
        has_rotated = False
        for i in range(size):
            for j in range(i):
                if abs(matrix[i, j]) <= _JACOBI_TOLERANCE * (abs(matrix[i, i]) + abs(matrix[j, j])):
                    continue
                has_rotated = True
                cotangent = (matrix[j, j] - matrix[i, i]) / (2 * matrix[i, j])  # of twice the angle
                tangent = np.copysign(1.0, cotangent) / (abs(cotangent) + np.sqrt(1 + cotangent * cotangent))
                cosine = 1 / np.sqrt(1 + tangent * tangent)
                sine = tangent * cosine
                for k in range(to_unsigned(size)):
                    entry_i = matrix[i, k]
                    entry_j = matrix[j, k]
                    matrix[i, k] = cosine * entry_i - sine * entry_j
                    matrix[j, k] = sine * entry_i + cosine * entry_j
                for k in range(to_unsigned(size)):
                    entry_i = matrix[k, i]
                    entry_j = matrix[k, j]
                    matrix[k, i] = cosine * entry_i - sine * entry_j
                    matrix[k, j] = sine * entry_i + cosine * entry_j
                for k in range(to_unsigned(basis.shape[1])):
                    entry_i = basis[i, k]
                    entry_j = basis[j, k]
                    basis[i, k] = cosine * entry_i - sine * entry_j
                    basis[j, k] = sine * entry_i + cosine * entry_j
        if not has_rotated:
            break


@jit_internal
def _diagonalize_by_ldl(matrix: FloatArray, basis: FloatArray, size: int, workspace: FloatArray) -> bool:
    """Write D of matrix[:size, :size] = LDLᵀ to its diagonal, and replace basis[:size] by Lᵀ·basis[:size].

    This is far faster than `_diagonalize_by_jacobi`. Return False, with `matrix` and `basis` unchanged, unless the
    matrix is positive definite.
    """
    for i in range(size):
        for j in range(i + 1):
            value = matrix[i, j]
            for k in range(j):
                value -= workspace[i, k] * workspace[j, k] * workspace[k, k]
            workspace[i, j] = value if i == j else value / workspace[j, j]
        if not workspace[i, i] > _LDL_PIVOT_TOLERANCE * abs(matrix[i, i]):
            return False
    for i in range(size):
        matrix[i, i] = workspace[i, i]
        for j in range(i + 1, size):
            for k in range(to_unsigned(basis.shape[1])):
                basis[i, k] += workspace[j, i] * basis[j, k]
    return True


@jit_fastmath
def _write_positive_factors(matrices: FloatArray, out: FloatArray) -> int:
    """Compute U such that UᵀU is H without its negative eigenvalues, for each symmetric H in `matrices`.

    An observation's Hessian usually has rank 1 or 2, so its range is found first, and the eigenproblem is solved within
    that. `out` must be zero on entry. Return the largest number of rows that any U needs.
    """
    p = matrices.shape[1]
    max_row_count = 1
    residual = np.empty((p, p))
    basis = np.empty((p, p))
    projected = np.empty((p, p))  # basis·H·basisᵀ
    squared_norms = np.empty(p)
    for index in range(len(matrices)):
        rank = 0
        pivot_threshold = 0.0
        for i in range(p):
            squared_norm = 0.0
            for k in range(to_unsigned(p)):
                residual[i, k] = matrices[index, i, k]
                squared_norm += residual[i, k] * residual[i, k]
            squared_norms[i] = squared_norm
        while rank < p:
            pivot = 0
            for i in range(p):
                if squared_norms[i] > squared_norms[pivot]:
                    pivot = i
            if not squared_norms[pivot] > pivot_threshold:
                break
            pivot_threshold = max(pivot_threshold, _SQUARED_RANK_TOLERANCE * squared_norms[pivot])
            scale = 1 / np.sqrt(squared_norms[pivot])
            for k in range(to_unsigned(p)):
                basis[rank, k] = residual[pivot, k] * scale
            for j in range(rank + 1):
                projected[rank, j] = 0.0
            for i in range(p):
                residual_projection = 0.0
                matrix_projection = 0.0
                squared_norm = 0.0
                for k in range(to_unsigned(p)):
                    residual_projection += residual[i, k] * basis[rank, k]
                    matrix_projection += matrices[index, i, k] * basis[rank, k]
                for k in range(to_unsigned(p)):
                    residual[i, k] -= residual_projection * basis[rank, k]
                    squared_norm += residual[i, k] * residual[i, k]
                squared_norms[i] = squared_norm
                for j in range(rank + 1):
                    projected[rank, j] += matrix_projection * basis[j, i]
            for j in range(rank):
                projected[j, rank] = projected[rank, j]
            rank += 1
        if rank > 1 and not _diagonalize_by_ldl(projected, basis, rank, residual):
            _diagonalize_by_jacobi(projected, basis, rank)
        row_count = 0
        for i in range(rank):
            if projected[i, i] > 0:
                for k in range(to_unsigned(p)):
                    out[index, row_count, k] = np.sqrt(projected[i, i]) * basis[i, k]
                row_count += 1
        max_row_count = max(max_row_count, row_count)
    return max_row_count


def factor_positive_parts(hessians: FloatArray) -> FloatArray:
    """Compute for each Hessian a factor U such that UᵀU is the Hessian without its negative eigenvalues.

    `hessians` has shape (count, p, p). The result has shape (count, m, p), where m ≥ 1 is the largest rank of any U.
    """
    factors = np.zeros(hessians.shape)
    row_count = _write_positive_factors(np.ascontiguousarray(hessians), factors)
    return np.ascontiguousarray(factors[:, :row_count])
