"""Each row's conditional density at its fitted quantile, which is the curvature in quantile regression's sandwich.

The estimator of Hendricks and Koenker (1992) assumes that nearby quantiles are also linear, and overstates precision if
they are not. That of Powell (1991) makes no such assumption, but its single bandwidth overstates precision in the
tails.
"""

from collections.abc import Callable
from operator import call

import numpy as np
from scipy.special import ndtri

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.ranks import OrderStatistics, compute_quantile_ranks
from confint._src.kernels.elementary import simd_exp
from confint._src.kernels.jit import jit_strict
from confint._src.kernels.products import accumulate_gram
from confint._src.kernels.threads import parallel_map
from confint._src.losses.robust import MIN_RELATIVE_CURVATURE
from confint._src.solvers.solution import ModelSolution

DensityFunction = Callable[[slice], FloatArray]  # maps a slice of the rows to their densities

_FITTED_VALUE_ROUNDING = 4e-15  # relative to the fitted value
_TIE_TOLERANCE = 1e-10  # relative to the scale of the residuals
_MIN_EXPONENT = -450.0  # avoids underflow
_NORMAL_INTERQUARTILE_RANGE = 1.34
_KERNEL_WIDTH_FRACTION = 0.4


def compute_hall_sheather_bandwidth(q: float, n: float) -> float:
    """Compute the bandwidth of Hall and Sheather (1988) for 95% intervals, halved until q +- h is inside (0, 1).

    For quantile level q and n observations, with z = Phi^-1(q):

        h = (Phi^-1(0.975)^2 * 1.5 phi(z)^2 / (2 z^2 + 1) / n)^(1/3)
    """
    z = float(ndtri(q))
    h = float((ndtri(0.975) ** 2 * 1.5 * np.exp(-z * z) / (2 * np.pi) / (2 * z * z + 1) / n) ** (1 / 3))
    while h >= min(q, 1 - q):
        h /= 2
    return h


def compute_tie_tolerance(fitted_values: FloatArray, scale: float) -> FloatArray:
    """Compute the distance within which a value ties with each fitted value, given the residual `scale`."""
    return _FITTED_VALUE_ROUNDING * np.abs(fitted_values) + _TIE_TOLERANCE * scale


def estimate_hendricks_koenker_density(
    lower_fitted: FloatArray, upper_fitted: FloatArray, h: float, scale: float
) -> DensityFunction:
    """Build the Hendricks-Koenker estimator, 2 h / (upper_fitted - lower_fitted), from the fits at levels q +- h.

    Where the two fits tie or cross, the density is the negligible floor `MIN_RELATIVE_CURVATURE` / scale.
    """

    def compute_density(span: slice) -> FloatArray:
        """Compute the densities of the rows in `span`."""
        gaps = upper_fitted[span] - lower_fitted[span]
        return np.where(
            gaps > compute_tie_tolerance(upper_fitted[span], scale), 2 * h / gaps, MIN_RELATIVE_CURVATURE / scale
        )

    return compute_density


@jit_strict
def _evaluate_normal_kernel(
    residuals: FloatArray, is_halved: BoolArray, width: float, min_density: float, out: FloatArray
) -> None:
    """Write the N(0, width^2) density of each residual to `out`, halved where `is_halved`, at least `min_density`."""
    exponent_factor = -0.5 / (width * width)
    peak = 1 / (width * np.sqrt(2 * np.pi))
    for row in range(len(out)):
        exponent = residuals[row] * residuals[row] * exponent_factor
        density = simd_exp(max(exponent, _MIN_EXPONENT)) * (peak / 2 if is_halved[row] else peak)
        out[row] = min_density if density < min_density else density


def estimate_powell_density(
    ols_solution: ModelSolution, residuals: FloatArray, is_interpolated: BoolArray, q: float, scale: float
) -> DensityFunction:
    """Build Powell's estimator with a normal kernel.

    With h the Hall-Sheather bandwidth, the kernel's standard deviation is

        0.4 (Phi^-1(q + h) - Phi^-1(q - h)) min(sd(residuals), IQR(residuals) / 1.34)

    The residuals of interpolated rows are zero by construction, so those rows have half weight.
    """
    rows = ols_solution.design_matrix
    h = compute_hall_sheather_bandwidth(q, float(ols_solution.n[0]))
    weights = None
    if rows.is_weighted:
        weights = np.concatenate(list(rows.map_blocks(lambda block: block.weights.copy())))

    def compute_quartile_scale() -> float:
        """Compute IQR / 1.34, or inf if the quartiles tie."""
        ranked = OrderStatistics.from_values(
            residuals, weights, None, ols_solution.n, compute_quantile_ranks(ols_solution.n[0], 0.25, 0.75)
        )
        quartile_scale = (
            float((ranked.compute_quantile(0.75) - ranked.compute_quantile(0.25))[0]) / _NORMAL_INTERQUARTILE_RANGE
        )
        return quartile_scale if quartile_scale > _TIE_TOLERANCE * scale else np.inf

    def compute_standard_deviation() -> float:
        """Compute the weighted standard deviation of the residuals."""
        centered = residuals - np.average(residuals, weights=weights)
        return float(np.sqrt(np.average(np.square(centered, out=centered), weights=weights)))

    robust_scale = min(parallel_map(call, [compute_standard_deviation, compute_quartile_scale], 3 * len(residuals)))
    width = _KERNEL_WIDTH_FRACTION * (ndtri(q + h) - ndtri(q - h)) * robust_scale

    def compute_density(span: slice) -> FloatArray:
        """Compute the densities of the rows in `span`."""
        out = np.empty(span.stop - span.start)
        _evaluate_normal_kernel(residuals[span], is_interpolated[span], width, MIN_RELATIVE_CURVATURE / scale, out)
        return out

    return compute_density


def select_conservative_density(ols_solution: ModelSolution, candidates: list[DensityFunction]) -> DensityFunction:
    """Select the estimator whose Hessian has the smallest determinant, which gives the largest confidence region."""
    if len(candidates) == 1:
        return candidates[0]

    def accumulate_block(block: DesignBlock, *hessians: FloatArray) -> None:
        """Add the block to each candidate's Hessian."""
        for density, out in zip(candidates, hessians, strict=True):
            accumulate_gram(block.x, block.weights * density(block.pass_slice), block.segments, out)

    is_unaliased = ols_solution.preconditioner.is_unaliased[0]
    shapes = [(ols_solution.coefficient_count, ols_solution.coefficient_count)] * len(candidates)
    hessians = np.concatenate(ols_solution.design_matrix.reduce_blocks(accumulate_block, *shapes))
    log_determinants = np.linalg.slogdet(hessians[:, is_unaliased][:, :, is_unaliased])[1]
    return candidates[int(log_determinants.argmin())]
