"""The heteroskedasticity-consistent covariances of independent rows, each of which has a leverage h."""

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.covariance.estimators.sandwich import SandwichEstimator
from confint._src.covariance.sums import SandwichSums
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.solvers.solution import ModelSolution

_HC4_MAX_EXPONENT = 4.0
_HC5_LEVERAGE_FRACTION = 0.7


class HC0(SandwichEstimator):
    """The sum of squared scores (White, 1980)."""

    name = "HC0"


class HC1(SandwichEstimator):
    """HC0 times n / (n − k), for k parameters (MacKinnon and White, 1985)."""

    name = "HC1"

    def compute_model_factor(self, solution: ModelSolution, sums: SandwichSums) -> FloatArray:
        """Compute n / (n − k)."""
        return (solution.n / solution.df_residual)[:, None]


class HC2(SandwichEstimator):
    """Each squared score divided by 1 − h (MacKinnon and White, 1985)."""

    name = "HC2"
    required_capabilities = frozenset({Capability.SYMMETRIC_HESSIAN})
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 0.5


class HC3(SandwichEstimator):
    """Each squared score divided by (1 − h)² (MacKinnon and White, 1985)."""

    name = "HC3"
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 1.0


class HC4(HC3):
    """Each squared score divided by (1 − h)^δ, with δ = min(n·h / k, 4) (Cribari-Neto, 2004)."""

    name = "HC4"
    required_capabilities = frozenset({Capability.ROW_LEVERAGE})

    def compute_row_exponents(self, relative_leverage: FloatArray, max_relative_leverage: FloatArray) -> FloatArray:
        """Compute δ."""
        return np.minimum(relative_leverage, _HC4_MAX_EXPONENT)


class HC5(HC4):
    """Each squared score divided by (1 − h)^(δ/2) (Cribari-Neto, Souza and Vasconcellos, 2007).

    δ = min(n·h / k, max(4, 0.7·n·max(h) / k))
    """

    name = "HC5"
    needs_max_leverage = True

    def compute_row_exponents(self, relative_leverage: FloatArray, max_relative_leverage: FloatArray) -> FloatArray:
        """Compute δ/2."""
        caps = np.maximum(_HC4_MAX_EXPONENT, _HC5_LEVERAGE_FRACTION * max_relative_leverage)
        return np.minimum(relative_leverage, caps) / 2
