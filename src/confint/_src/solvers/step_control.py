"""Step control that the iterative solvers share: line searches, convergence tests and the corrected first step."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.kernels.jit import jit_strict, jitable
from confint._src.solvers.objective import Objective, PointEvaluation, evaluate_point

TrialT = TypeVar("TrialT")

SINGULAR_VARIANCE_INFLATION = 1e13
STABILITY_DISTANCE = 0.5  # in standard errors
_MAX_STABLE_CHANGE = 0.1  # of a Hessian, relative
_MAX_CORRECTION_FRACTION = 0.1  # squared norm of the first step's correction, relative to the Newton decrement

# Batched convergence tests. `Objective.evaluate_after_step` defines the norm of a step.
_LOCAL_STEP_NORM = 0.1  # after a smaller step, the norm of the next one can be predicted
_STEP_TOLERANCE = 1e-8
_WARM_START_LOCAL_STEP_NORM = 0.9
_WARM_START_STEP_TOLERANCE = 0.03
_CONVERGED_STEP_NORM = 1e-7
_NEGLIGIBLE_RELATIVE_DECREMENT = 1e-28
_DIVERGENT_STEP_NORM = 0.5
_DIVERGENT_DECREMENT = 1e-4

# Batched line search.
_LOSS_RELATIVE_TOLERANCE = 1e-12
_ALWAYS_ACCEPTED_STEP_NORM = 1e-4
_BACKTRACKING_FACTOR = 0.25
_MAX_BACKTRACKED_STEP_NORM = 10
_EXTREME_STEP_NORM = 1e4
_EXTREME_BACKTRACKING_FACTOR = 1e-3


@jitable
def is_nonincreasing(old_value: float, new_value: float, relative_tolerance: float) -> bool:
    """Test whether a step did not increase the objective by more than rounding error. False if `new_value` is NaN."""
    return new_value <= old_value + relative_tolerance * abs(old_value)


def backtrack_step(try_step: Callable[[float], TrialT | None], divisor: float, min_step_size: float) -> TrialT | None:
    """Try the step sizes 1, 1 / divisor, 1 / divisor^2, ... that exceed `min_step_size`, until one is accepted.

    Args:
        try_step: Evaluates a fraction of the full step, and returns None to reject it.
        divisor: The ratio of successive step sizes.
        min_step_size: The exclusive lower bound on the step size.

    Returns:
        The accepted trial, or None if there is none.
    """
    step_size = 1.0
    while step_size > min_step_size:
        trial = try_step(step_size)
        if trial is not None:
            return trial
        step_size /= divisor
    return None


def correct_first_step(
    subsample: Objective,
    subsample_evaluation: PointEvaluation,
    theta: FloatArray,
    basis: FloatArray,
    gradient: FloatArray,
    total_weight: float,
) -> FloatArray:
    """Correct the gradient for its nonlinearity along the first Newton step, which usually saves one pass.

    With g the full gradient, the step is -g. With g_s and H_s the subsample's derivatives:

        correction = (total_weight / subsample weight) (g_s(theta - basis g) - g_s(theta) + H_s(theta) g)

    Args:
        subsample: The objective of a subsample.
        subsample_evaluation: Its evaluation at `theta`, along `basis`.
        theta: The starting value, of shape (p,).
        basis: Columns that whiten the full Hessian, of shape (p, p).
        gradient: g, along `basis`.
        total_weight: The weight of the full sample.

    Returns:
        g + correction, or g if the correction is too large to be reliable.
    """
    before = subsample_evaluation
    after = evaluate_point(subsample, theta - basis @ gradient, basis)
    correction = total_weight / before.total_weight * (after.gradient - before.gradient + before.hessian @ gradient)
    is_small = correction @ correction < _MAX_CORRECTION_FRACTION * gradient @ gradient
    return gradient + correction if is_small else gradient


def update_stability(was_stable: bool, hessian_change: FloatArray, step_length: float) -> bool:
    """Return whether a solver's steps show that the Hessian is stable over `STABILITY_DISTANCE`.

    Args:
        was_stable: The value after the previous step.
        hessian_change: The change over this step, of shape (p, p), in coordinates where the Hessian is the identity.
        step_length: In standard errors.
    """
    is_small = bool(np.linalg.norm(hessian_change) < _MAX_STABLE_CHANGE)
    return is_small and (was_stable or step_length >= STABILITY_DISTANCE)


@jit_strict
def scale_newton_steps(
    full_steps: FloatArray, inflation: FloatArray, step_sizes: FloatArray, active: BoolArray, out: FloatArray
) -> int:
    """Deactivate groups with a singular Hessian, write the scaled steps to `out`, and count the active groups."""
    active_count = 0
    for group in range(len(active)):
        active[group] &= inflation[group] < SINGULAR_VARIANCE_INFLATION
        active_count += active[group]
        for term in range(out.shape[1]):
            out[group, term] = full_steps[group, term] * step_sizes[group] if active[group] else 0.0
    return active_count


@jit_strict
def update_line_search(
    losses: tuple[FloatArray, FloatArray],
    decrements: tuple[FloatArray, FloatArray],
    step_norms: FloatArray,
    is_warm_start: bool,
    stop_on_divergence: bool,
    step_sizes: FloatArray,
    active: BoolArray,
    converged: BoolArray,
) -> int:
    """Update `step_sizes`, `active` and `converged` from each group's loss and decrement before and after a step.

    A step size is the fraction of the Newton step to try next. It is 1 if the step was accepted.

    Returns:
        The number of groups whose step was rejected.
    """
    local_norm = _WARM_START_LOCAL_STEP_NORM if is_warm_start else _LOCAL_STEP_NORM
    tolerance = _WARM_START_STEP_TOLERANCE if is_warm_start else _STEP_TOLERANCE
    rejected_count = 0
    for group in range(len(active)):
        old_loss = losses[0][group]
        loss = losses[1][group]
        decrement = decrements[1][group]
        step_norm = step_norms[group]
        has_decreased = is_nonincreasing(old_loss, loss, _LOSS_RELATIVE_TOLERANCE)
        is_accepted = has_decreased or step_norm < _ALWAYS_ACCEPTED_STEP_NORM
        # Once a full step has a norm below 1, a minimum exists and the next step has about this norm.
        next_norm = step_norm * np.sqrt(decrement / decrements[0][group])
        is_next_negligible = next_norm < tolerance or decrement < _NEGLIGIBLE_RELATIVE_DECREMENT * abs(loss)
        has_converged = step_norm < _CONVERGED_STEP_NORM or (step_norm < local_norm and is_next_negligible)
        if has_converged and active[group] and is_accepted and step_sizes[group] == 1:
            converged[group] = True
            active[group] = False
        if stop_on_divergence and not (step_norm < _DIVERGENT_STEP_NORM or decrement > _DIVERGENT_DECREMENT):
            active[group] = False
        if is_accepted:
            step_sizes[group] = 1.0
        elif step_norm < _EXTREME_STEP_NORM:
            step_sizes[group] *= min(_BACKTRACKING_FACTOR, _MAX_BACKTRACKED_STEP_NORM / step_norm)
        else:
            step_sizes[group] *= _EXTREME_BACKTRACKING_FACTOR
        rejected_count += not is_accepted
    return rejected_count
