"""Quartic forms in a contrast c with q entries, and their stored coefficients.

Let u hold the d = q(q + 1)/2 products c_k·c_l with k ≤ l. A quadratic form is then fᵀu for its *pair coefficients* f,
and a quartic form is uᵀAu for a d×d *pair matrix* A. Many pair matrices give the same form, so what is stored is a
coefficient for each of the m = C(q + 3, 4) monomials c_i·c_j·c_k·c_l with i ≤ j ≤ k ≤ l, in lexicographic order.
"""

import math
from functools import lru_cache

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.kernels.threads import split_range

_EVALUATION_CHUNK_ELEMENTS = 2**17
_CACHED_SIZE_COUNT = 4


def count_pairs(size: int) -> int:
    """Count the products c_k·c_l with k ≤ l of a contrast with `size` entries."""
    return math.comb(size + 1, 2)


def count_monomials(size: int) -> int:
    """Count the coefficients of a quartic form in `size` variables."""
    return math.comb(size + 3, 4)


@lru_cache(_CACHED_SIZE_COUNT)
def list_pairs(size: int) -> tuple[IntArray, IntArray]:
    """List the indices k and l of the products c_k·c_l with k ≤ l, each (d,)."""
    left, right = np.triu_indices(size)
    return left, right


@lru_cache(_CACHED_SIZE_COUNT)
def _locate_monomials(size: int) -> IntArray:
    """List, for each monomial, the flat index of the entry of a pair matrix that multiplies (c_i·c_j)(c_k·c_l)."""
    left, right = list_pairs(size)
    return np.flatnonzero(right[:, None] <= left)


@lru_cache(_CACHED_SIZE_COUNT)
def _map_entries_to_monomials(size: int) -> IntArray:
    """List the index of the monomial that each entry of a flattened pair matrix multiplies, (d²,)."""
    left, right = list_pairs(size)
    factor_indices = np.broadcast_arrays(left[:, None], right[:, None], left, right)
    keys = np.ravel_multi_index(tuple(np.sort(factor_indices, axis=0)), (size,) * 4).ravel()
    return np.asarray(np.searchsorted(keys[_locate_monomials(size)], keys))


def compute_pair_coefficients(matrices: FloatArray) -> FloatArray:
    """Compute the pair coefficients, (..., d), of cᵀSc for `matrices` S, (..., q, q), which need not be symmetric."""
    left, right = list_pairs(matrices.shape[-1])
    return np.asarray(matrices[..., left, right] + (left != right) * matrices[..., right, left])


def compute_monomial_coefficients(pair_matrices: FloatArray, size: int) -> FloatArray:
    """Convert `pair_matrices`, (K, d, d), to monomial coefficients, (K, m)."""
    monomial_count = count_monomials(size)
    indices = monomial_count * np.arange(len(pair_matrices))[:, None] + _map_entries_to_monomials(size)
    return np.asarray(np.bincount(indices.ravel(), pair_matrices.ravel()), np.float64).reshape(-1, monomial_count)


def build_pair_matrix(coefficients: FloatArray, size: int) -> FloatArray:
    """Convert one form's monomial `coefficients`, (m,), to a pair matrix, (d, d)."""
    matrix = np.zeros((count_pairs(size), count_pairs(size)))
    matrix.ravel()[_locate_monomials(size)] = coefficients
    return matrix


def evaluate_quartic_form(pair_matrix: FloatArray, contrasts: FloatArray) -> FloatArray:
    """Compute uᵀAu for A = `pair_matrix` and each column of `contrasts`, (q, n), as (n,)."""
    left, right = list_pairs(len(contrasts))
    values = np.empty(contrasts.shape[1])
    for start, stop in split_range(len(values), _EVALUATION_CHUNK_ELEMENTS // len(left) + 1):
        pair_products = contrasts[left, start:stop] * contrasts[right, start:stop]
        values[start:stop] = np.einsum("ij,ij->j", pair_products, pair_matrix @ pair_products)
    return values
