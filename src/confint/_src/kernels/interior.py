"""Quantile regression kernels for `solvers.quantile`, whose `interior_point` module states the problem."""

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray, IntArray
from confint._src.kernels.factorizations import solve_newton_systems
from confint._src.kernels.jit import jit_fastmath, to_unsigned
from confint._src.kernels.products import (
    accumulate_symmetric_cross_products,
    accumulate_weighted_sum,
    compute_linear_predictor,
)

# The fraction of the distance to the boundary that a step may cover, for a full step and for a very short one. A short
# step that nearly reached the boundary would leave some row so close to its bound that the next steps are short too.
_FULL_STEP_FRACTION = 0.99995
_SHORT_STEP_FRACTION = 0.85


@jit_fastmath
def take_interior_point_steps(
    x: FloatArray,
    q: float,
    duals: FloatArray,
    slacks: FloatArray,
    beta: FloatArray,
    target_gap: float,
    max_iterations: int,
) -> float:
    """Take Mehrotra's (1992) predictor-corrector steps, until the duality gap is at most `target_gap`.

    Args:
        x: The regressors, of shape (p, n).
        q: The quantile level.
        duals: The dual variables a and 1 − a, of shape (2, n), updated in place.
        slacks: The negative and positive parts of the residuals, of shape (2, n), updated in place.
        beta: The coefficients, of shape (p,), updated in place.
        target_gap: The convergence threshold for the gap, Σ duals·slacks.
        max_iterations: The largest number of steps.

    Returns:
        The final duality gap.
    """
    p, n = x.shape
    row_count = to_unsigned(x.shape[1])
    single_segment = np.zeros((1, 4), np.int64)
    is_included = np.ones((1, p), np.bool_)
    weights = np.empty(n)
    workspace = np.empty(n)
    dual_steps = np.empty(n)
    reciprocals = np.empty((4, n))  # of the duals, and then of the slacks
    targets = np.empty((2, n))  # (target of dual·slack − its current value) / dual
    slack_steps = np.empty((2, n))
    single_segment[0, 1] = n
    for iteration in range(max_iterations + 1):
        gap = 0.0
        for row in range(row_count):
            gap += duals[0, row] * slacks[0, row] + duals[1, row] * slacks[1, row]
        if gap <= target_gap or iteration == max_iterations:
            break
        for k in range(2):
            for row in range(row_count):
                reciprocals[k, row] = 1 / duals[k, row]
                reciprocals[2 + k, row] = 1 / slacks[k, row]
                targets[k, row] = -slacks[k, row]
        for row in range(row_count):
            weights[row] = 1 / (slacks[0, row] * reciprocals[0, row] + slacks[1, row] * reciprocals[1, row])
        hessian = np.zeros((1, p, p))
        accumulate_symmetric_cross_products(x, x, weights, single_segment, hessian)
        for is_corrector in range(2):
            # Solve the normal equations for the direction.
            for row in range(row_count):
                workspace[row] = (1 - q) - duals[0, row] - weights[row] * (targets[0, row] - targets[1, row])
            gradient = np.zeros((1, p))
            beta_step = np.zeros((1, p))
            accumulate_weighted_sum(x, workspace, single_segment, gradient)
            solve_newton_systems(
                hessian, gradient, is_included, EPSILON, np.zeros((1, p, p)), beta_step, np.zeros((2, 1))
            )
            compute_linear_predictor(x, beta_step, single_segment, workspace)
            for row in range(row_count):
                dual_steps[row] = weights[row] * (targets[0, row] - targets[1, row] - workspace[row])

            # The largest relative decreases limit the step lengths that keep the duals and slacks positive.
            max_dual_decrease = _SHORT_STEP_FRACTION
            max_slack_decrease = _SHORT_STEP_FRACTION
            for k in range(2):
                sign = 1.0 - 2 * k
                for row in range(row_count):
                    slack_steps[k, row] = (
                        targets[k, row] - slacks[k, row] * reciprocals[k, row] * sign * dual_steps[row]
                    )
                for row in range(row_count):
                    dual_decrease = -sign * dual_steps[row] * reciprocals[k, row]
                    slack_decrease = -slack_steps[k, row] * reciprocals[2 + k, row]
                    if dual_decrease > max_dual_decrease:
                        max_dual_decrease = dual_decrease
                    if slack_decrease > max_slack_decrease:
                        max_slack_decrease = slack_decrease
            fraction = _SHORT_STEP_FRACTION + (_FULL_STEP_FRACTION - _SHORT_STEP_FRACTION) / (
                max(max_dual_decrease, max_slack_decrease, 1.0) if is_corrector else 1.0
            )
            dual_length = min(fraction / max_dual_decrease, 1.0)
            slack_length = min(fraction / max_slack_decrease, 1.0)

            # The predictor sets the targets of the corrector, and the corrector takes the step.
            predicted_gap = 0.0
            for k in range(0 if is_corrector else 2):
                for row in range(row_count):
                    predicted_dual = duals[k, row] + dual_length * (1.0 - 2 * k) * dual_steps[row]
                    predicted_slack = slacks[k, row] + slack_length * slack_steps[k, row]
                    predicted_gap += predicted_dual * predicted_slack
            barrier = (predicted_gap / gap) ** 3 * gap / (2 * n)
            for k in range(2):
                sign = 1.0 - 2 * k
                for row in range(row_count if is_corrector else to_unsigned(0)):
                    duals[k, row] += dual_length * sign * dual_steps[row]
                    slacks[k, row] += slack_length * slack_steps[k, row]
                for row in range(to_unsigned(0) if is_corrector else row_count):
                    target_product = barrier - sign * dual_steps[row] * slack_steps[k, row]
                    targets[k, row] = target_product * reciprocals[k, row] - slacks[k, row]
            for j in range(p if is_corrector else 0):
                beta[j] += slack_length * beta_step[0, j]
    return gap


@jit_fastmath
def flag_threshold_crossings(sizes: FloatArray, thresholds: FloatArray, out: BoolArray) -> None:
    """Flag in `out` the rows at which the cumulative sum of `sizes` reaches any of the ascending `thresholds`."""
    cumulative_size = 0.0
    threshold_index = 0
    for row in range(len(sizes)):
        cumulative_size += sizes[row]
        while threshold_index < len(thresholds) and thresholds[threshold_index] <= cumulative_size:
            out[row] = True
            threshold_index += 1


@jit_fastmath
def classify_residual_signs(
    y: FloatArray,
    fitted: FloatArray,
    weights: FloatArray,
    scales: FloatArray,
    q: float,
    bandwidth: float,
    signs: IntArray,
    out: FloatArray,
) -> int:
    """Set each row's entry of `signs` to 0 if |y − fitted| ≤ bandwidth·scale, and otherwise to its residual's sign.

    `out` receives the negative weighted gradient of the check loss at level `q` for the rows outside the band, and
    zero for the others. Return the number of rows whose residual has the opposite of their previous sign.
    """
    misclassified_count = 0
    for row in range(to_unsigned(len(y))):
        residual = y[row] - fitted[row]
        limit = bandwidth * scales[row]
        misclassified_count += signs[row] * residual < 0
        signs[row] = (residual > limit) - (residual < -limit)
        out[row] = weights[row] * (q * (residual > limit) - (1 - q) * (residual < -limit))
    return misclassified_count
