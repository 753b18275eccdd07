"""Damped Newton's method for estimating equations, which accepts a step if the next Newton step would be shorter.

That test does not depend on the scaling of the equations.
"""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.solvers.objective import Objective, PointEvaluation, evaluate_point, evaluate_start
from confint._src.solvers.step_control import backtrack_step, update_stability

MAX_ITERATIONS = 300
_EQUILIBRATION_ITERATIONS = 30
_SINGULAR_VALUE_TOLERANCE = 1e-11  # relative to the largest singular value

# Step lengths, in standard errors.
_WARM_START_TOLERANCE = 0.05
_MAX_WARM_START_DISTANCE = 30
JACOBIAN_PROBE_LENGTH = 1e-5  # the Jacobian must be nearly constant over this distance

# Diagonal elements of J_old^-1 J_new, for Jacobians J.
_IDENTIFIED_SENSITIVITY = 0.5  # with J_new = J_old, a parameter above this value is outside the null space
_MIN_SENSITIVITY = 1e-3
_CONSTANT_JACOBIAN_TOLERANCE = 1e-3

# The line search.
_PARAMETER_ROUNDING = 1e-15  # relative to the parameters
_MIN_STEP_SIZE = 1e-30
_BACKTRACKING_DIVISOR = 3
_MIN_CONTRACTION = 0.25  # the required fraction of the decrease in the step's norm that linear equations would give


class JacobianInverse(NamedTuple):
    """The pseudo-inverse of the Jacobian, computed after equilibrating its equations and parameters.

    Attributes:
        matrix: The pseudo-inverse, of shape (p, p).
        scales: The equilibration factor of each parameter.
        null_space_loadings: Each parameter's loading on the null space of the Jacobian; None if the Jacobian has full
            rank.
    """

    matrix: FloatArray
    scales: FloatArray
    null_space_loadings: FloatArray | None


class RootSearchResult(NamedTuple):
    """The final iterate of Newton's method.

    Attributes:
        theta: The parameters.
        evaluation: The equations and their Jacobian at `theta`.
        is_steady: Whether the last step showed that the Jacobian is nearly constant in every parameter.
        is_stable: See `update_stability`.
    """

    theta: FloatArray
    evaluation: PointEvaluation
    is_steady: bool
    is_stable: bool


def invert_jacobian(jacobian: FloatArray) -> JacobianInverse:
    """Compute the pseudo-inverse by a singular value decomposition, after Ruiz (2001) equilibration."""
    row_scales = np.ones(len(jacobian))
    column_scales = np.ones(len(jacobian))
    for _ in range(_EQUILIBRATION_ITERATIONS):
        scaled = np.abs(jacobian) / np.outer(row_scales, column_scales)
        row_maxima = scaled.max(1)
        column_maxima = scaled.max(0)
        row_scales = row_scales * np.sqrt(np.where(row_maxima > 0, row_maxima, 1.0))
        column_scales = column_scales * np.sqrt(np.where(column_maxima > 0, column_maxima, 1.0))
    left_vectors, singular_values, right_vectors = np.linalg.svd(jacobian / np.outer(row_scales, column_scales))
    is_nonzero = singular_values > _SINGULAR_VALUE_TOLERANCE * singular_values[0]
    scaled_inverse = (right_vectors[is_nonzero].T / singular_values[is_nonzero]) @ left_vectors[:, is_nonzero].T
    return JacobianInverse(
        matrix=scaled_inverse / np.outer(column_scales, row_scales),
        scales=column_scales,
        null_space_loadings=None if is_nonzero.all() else np.linalg.norm(right_vectors[~is_nonzero], axis=0),
    )


def compute_standard_errors(inverse: JacobianInverse, evaluation: PointEvaluation) -> FloatArray:
    """Compute sqrt(diag(J^-1 M J^-T)), for the Jacobian J and the sum M of the scores' outer products."""
    variances: FloatArray = np.einsum("ij,jk,ik->i", inverse.matrix, evaluation.gradient_covariance, inverse.matrix)
    return np.sqrt(np.maximum(variances, 0.0))


def _measure_remaining_step(evaluation: PointEvaluation) -> float:
    """Compute the largest component of the next Newton step in standard errors, or inf for a singular Jacobian."""
    inverse = invert_jacobian(evaluation.hessian)
    standardized_step = np.abs(inverse.matrix @ evaluation.gradient) / compute_standard_errors(inverse, evaluation)
    return float(standardized_step.max()) if inverse.null_space_loadings is None else np.inf


def _compute_start(objective: Objective, start: FloatArray) -> tuple[FloatArray, PointEvaluation]:
    """Start from the root for a subsample if it is near the full root, and otherwise from `start`."""
    identity = np.eye(len(start))
    subsample = objective.select_subsample()
    if subsample is not None:
        warm_start = find_root(subsample, start, _WARM_START_TOLERANCE)
        if _measure_remaining_step(warm_start.evaluation) < 1:
            evaluation = evaluate_point(objective, warm_start.theta, identity)
            if evaluation.is_finite and _measure_remaining_step(evaluation) < _MAX_WARM_START_DISTANCE:
                return warm_start.theta, evaluation
    return start, evaluate_start(objective, start, identity)


def _retains_sensitivity(inverse: JacobianInverse, old_jacobian: FloatArray, new_jacobian: FloatArray) -> bool:
    """Test whether the equations still depend on every parameter after a step, as further steps require."""
    was_identified = np.abs(inverse.matrix @ old_jacobian).diagonal() > _IDENTIFIED_SENSITIVITY
    sensitivities = np.abs(inverse.matrix @ new_jacobian).diagonal()
    return bool(sensitivities.min(where=was_identified, initial=1) > _MIN_SENSITIVITY)


def _search_line(
    objective: Objective,
    theta: FloatArray,
    evaluation: PointEvaluation,
    inverse: JacobianInverse,
    step: FloatArray,
    scales: FloatArray,
) -> tuple[FloatArray, PointEvaluation] | None:
    """Shorten the Newton `step` from `theta` until the next step, in the norm |scales * step|, would be shorter.

    Returns:
        The accepted step and the evaluation after it, or None if the step has become rounding error.
    """
    identity = np.eye(len(theta))
    step_norm = np.linalg.norm(scales * step)

    def try_step(step_size: float) -> tuple[FloatArray, PointEvaluation] | None:
        """Evaluate a fraction of the step, and return None to reject it."""
        trial = evaluate_point(objective, theta + step_size * step, identity)
        next_step_norm = np.linalg.norm(scales * (inverse.matrix @ trial.gradient))
        is_shorter = next_step_norm < (1 - _MIN_CONTRACTION * step_size) * step_norm
        if trial.is_finite and is_shorter and _retains_sensitivity(inverse, evaluation.hessian, trial.hessian):
            return step_size * step, trial
        return None

    # A NaN in either norm gives a NaN bound, which ends the search.
    min_step_size = np.maximum(_PARAMETER_ROUNDING * np.linalg.norm(scales * theta) / step_norm, _MIN_STEP_SIZE)
    return backtrack_step(try_step, _BACKTRACKING_DIVISOR, float(min_step_size))


def find_root(objective: Objective, start: FloatArray, tolerance: float) -> RootSearchResult:
    """Iterate until the remaining step is below `tolerance` standard errors, or the line search fails.

    The caller must verify that the result is a root.

    Args:
        objective: The estimating equations of a single group. Only its gradient and Hessian are used.
        start: The starting value, of shape (p,).
        tolerance: In standard errors.

    Raises:
        InvalidInputError: If the equations are not finite at `start`.
    """
    theta, evaluation = _compute_start(objective, start)
    is_steady = False
    is_stable = False
    for _ in range(MAX_ITERATIONS):
        inverse = invert_jacobian(evaluation.hessian)
        step = -inverse.matrix @ evaluation.gradient
        standard_errors = compute_standard_errors(inverse, evaluation)
        if (np.abs(step) <= tolerance * standard_errors + _PARAMETER_ROUNDING * np.abs(theta)).all():
            break
        # Near the root, measure in standard errors, so that a large parameter's rounding does not hide a small one.
        scales = 1 / standard_errors if (np.abs(step) < standard_errors).all() else inverse.scales
        accepted = _search_line(objective, theta, evaluation, inverse, step, scales)
        if accepted is None:
            break
        accepted_step, evaluation = accepted
        theta = theta + accepted_step
        jacobian_ratio = inverse.matrix @ evaluation.hessian
        is_steady = bool(
            (np.abs(jacobian_ratio.diagonal() - 1) < _CONSTANT_JACOBIAN_TOLERANCE).all()
            and (np.abs(accepted_step) > JACOBIAN_PROBE_LENGTH * standard_errors).all()
        )
        relative_change = (jacobian_ratio - np.eye(len(theta))) * standard_errors / standard_errors[:, None]
        is_stable = update_stability(is_stable, relative_change, float(np.abs(accepted_step / standard_errors).max()))
    return RootSearchResult(theta=theta, evaluation=evaluation, is_steady=is_steady, is_stable=is_stable)
