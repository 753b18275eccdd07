"""The check that the Hessian at the estimate describes the loss across the confidence interval.

A loss that is smoothed only far below a standard error, such as sqrt(r^2 + 1e-6), has its minimum where a few rows have
a huge curvature. The Hessian there overstates how fast the score changes, so the sandwich would be too small.
"""

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import NotEstimableError
from confint._src.solvers.objective import evaluate_point
from confint._src.solvers.parametric.continuity import build_probe_direction
from confint._src.solvers.parametric.objective import ParametricObjective
from confint._src.solvers.step_control import STABILITY_DISTANCE

SECANT_DISTANCE = 1.0  # standard errors
MIN_CURVATURE_RATIO = 0.7
MAX_SECANT_RATIO = 3.0


def check_curvature(
    objective: ParametricObjective,
    theta: FloatArray,
    basis: FloatArray,
    bread: FloatArray,
    covariance: FloatArray,
) -> None:
    """Refuse a loss whose curvature is confined to a small fraction of a standard error around the estimate.

    The Hessian is averaged over two points on opposite sides of the estimate, which cancels any trend in it. If that
    average has lost curvature in some direction, the secant slope of the score along that direction decides.

    Args:
        objective: The summed loss or the estimating equations.
        theta: The estimate, of shape (p,).
        basis: The directions of the derivatives, of shape (p, p).
        bread: The inverse of the Hessian along `basis`, of shape (p, p).
        covariance: The estimate's covariance along `basis`, of shape (p, p).

    Raises:
        NotEstimableError: If the secant slope differs too much from the Hessian.
    """
    if not np.isfinite(covariance).all():
        return
    variances, axes = np.linalg.eigh(covariance)
    probe = STABILITY_DISTANCE * (axes * np.sqrt(variances.clip(0))) @ axes.T @ build_probe_direction(len(theta))
    above = evaluate_point(objective, theta + basis @ probe, basis)
    below = evaluate_point(objective, theta - basis @ probe, basis)
    mean_hessian = bread @ (above.hessian + below.hessian) / 2
    if not np.isfinite(mean_hessian).all():
        return
    ratios, directions = np.linalg.eig(mean_hessian)
    if ratios.real.min() >= MIN_CURVATURE_RATIO:
        return

    direction = directions[:, ratios.real.argmin()].real
    secant = SECANT_DISTANCE * direction / np.sqrt(direction @ np.linalg.pinv(covariance) @ direction)
    above = evaluate_point(objective, theta + basis @ secant, basis)
    below = evaluate_point(objective, theta - basis @ secant, basis)
    secant_ratio = secant @ bread @ (above.gradient - below.gradient) / (2 * secant @ secant)
    # Between two kinks the Hessian is far too small. A curve's valley looks the same, and is smooth.
    is_between_kinks = secant_ratio > MAX_SECANT_RATIO and not objective.loss.is_least_squares
    if abs(secant_ratio) < MIN_CURVATURE_RATIO or is_between_kinks:
        raise NotEstimableError(
            f"The function is almost non-differentiable near {objective.format_coefficients(theta)}: over one "
            f"standard error, its score changes by {abs(secant_ratio):.0%} of what its derivatives imply, so the "
            "intervals would be too narrow. Smooth it over a standard error or more, or use quantile() or "
            "quantreg()."
        )
