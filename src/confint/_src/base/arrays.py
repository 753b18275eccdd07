"""Array type aliases and floating-point utilities."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

FloatArray: TypeAlias = NDArray[np.float64]
IntArray: TypeAlias = NDArray[np.signedinteger[Any]]
BoolArray: TypeAlias = NDArray[np.bool_]
NumericArray: TypeAlias = NDArray[Any]

EPSILON = 2.0**-52
_MIN_SCALE = 1e-300  # prevents division by zero
_RECOMPUTATION_EXPONENT = 0.7


def compute_column_norms(columns: FloatArray) -> FloatArray:
    """Compute the Euclidean norm of each column, even where its squares would overflow or underflow float64."""
    scales = np.abs(columns).max(axis=0, initial=0.0) + _MIN_SCALE
    return np.asarray(scales * np.linalg.norm(columns / scales, axis=0))


def get_recomputation_tolerance(dtype: np.dtype[Any]) -> float:
    """Return the relative change that summing in another order can cause: 1e-11 in float64, 1e-5 in float32."""
    return float(np.finfo(dtype).eps ** _RECOMPUTATION_EXPONENT)
