"""The factorization kernels match eigendecompositions."""

import numpy as np
import pytest
from support import assert_close

from confint._src.kernels.factorizations import factor_positive_parts


@pytest.mark.parametrize("signs", [[1, 1, 1, 1], [1, 1, 0, 0], [1, 1e-12, 1, 0], [1, -1, 1, 0], [-1, -1, 0, 0]])
def test_factor_positive_parts_drops_only_negative_eigenvalues(signs):
    rng = np.random.default_rng(0)
    eigenvectors = np.linalg.qr(rng.normal(size=(50, 4, 4)))[0]
    eigenvalues = rng.lognormal(size=(50, 1, 4)) * signs
    factors = factor_positive_parts(eigenvectors * eigenvalues @ eigenvectors.swapaxes(1, 2))
    assert_close(
        factors.swapaxes(1, 2) @ factors, eigenvectors * eigenvalues.clip(0) @ eigenvectors.swapaxes(1, 2), 0, 1e-9
    )
