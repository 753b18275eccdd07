"""Matrix product kernels match NumPy for all segment lengths and both SIMD register widths."""

import os
import subprocess
import sys

import numpy as np
import pytest

from confint._src.kernels.products import accumulate_gram, multiply_by_group_matrices
from confint._src.kernels.sparse import (
    SparseBlock,
    accumulate_sparse_gram,
    compute_sparse_quadratic_forms,
    multiply_sparse_block,
)


def make_block(p, zeros=0.0):
    """Build one group per segment, of 1 to 60 or 700 rows. NaN in the third must not propagate to the others."""
    rng = np.random.default_rng(p)
    sizes = np.r_[rng.permutation(60) + 1, 700, 5, 3]
    stops = sizes.cumsum()
    group_indices = np.arange(len(sizes))
    x = rng.normal(size=(p, stops[-1])) * (rng.random((p, stops[-1])) >= zeros)
    x[:, stops[1] : stops[2]] = np.nan
    segments = np.column_stack([stops - sizes, stops, group_indices, group_indices])
    return x, rng.uniform(0.5, 2, stops[-1]), rng.normal(size=(len(sizes), p + 2, p)), segments


def compute_expected_products(x, weights, matrices, segments):
    row_slices = [slice(start, stop) for start, stop, _, _ in segments]
    products = np.hstack([matrix @ x[:, rows] for matrix, rows in zip(matrices, row_slices, strict=True)])
    return np.array([x[:, rows] * weights[rows] @ x[:, rows].T for rows in row_slices]), products


@pytest.mark.parametrize("p", [1, 2, 3, 4, 5, 13, 70])
def test_dense_products_match_numpy(p):
    x, weights, matrices, segments = make_block(p)
    grams = np.zeros((len(segments), p, p))
    accumulate_gram(x, weights, segments, grams)
    products = np.empty((p + 2, x.shape[1]))
    multiply_by_group_matrices(matrices, x, segments, products)
    for actual, expected in zip(
        (grams, products), compute_expected_products(x, weights, matrices, segments), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-12, equal_nan=True)


def test_dense_products_match_numpy_without_masked_loads(tmp_path):
    script = "import test_products, confint._src.kernels.simd as simd; assert not simd.HAS_MASKED_LOADS"
    script += "; test_products.test_dense_products_match_numpy(13)"
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", script], cwd=os.path.dirname(__file__), env=os.environ | environment, check=True
    )


@pytest.mark.parametrize("p", [3, 70])
def test_sparse_products_match_numpy(p):
    x, weights, matrices, segments = make_block(p, zeros=0.9)
    sparse_block = SparseBlock.from_dense(x)
    inverses = matrices.swapaxes(1, 2) @ matrices
    grams = np.zeros((len(segments), p, p))
    accumulate_sparse_gram(sparse_block, weights, segments, grams)
    products = np.empty((p + 2, x.shape[1]))
    multiply_sparse_block(matrices.swapaxes(1, 2).copy(), sparse_block, segments, products)
    quadratic_forms = np.empty(x.shape[1])
    compute_sparse_quadratic_forms(inverses, sparse_block, segments, quadratic_forms)
    expected_products = compute_expected_products(x, weights, matrices, segments)
    for actual, expected in zip(
        (grams, products, quadratic_forms), (*expected_products, (expected_products[1] ** 2).sum(axis=0)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-12, 1e-12, equal_nan=True)
