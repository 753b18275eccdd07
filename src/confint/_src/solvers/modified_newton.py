"""Newton's method in a subset of the coefficients of one group, for an `Objective` that may be nonconvex.

It stops on the predicted decrease in the value, so a start that is already accurate costs no evaluation. That suits a
profile, which needs only the minimum value, from many nearby starts.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.solvers.objective import Objective, are_all_finite
from confint._src.solvers.step_control import backtrack_step

_MAX_ITERATIONS = 100
_BACKTRACKING_DIVISOR = 4
_MIN_STEP_SIZE = 4.0**-25
_MIN_CURVATURE = 1e-14
_VALUE_ROUNDING = 1e-15  # relative to the value


class EvaluatedPoint(NamedTuple):
    """The coefficients of one group, of shape (p,), with the objective's value and derivatives there."""

    coefficients: FloatArray
    value: float
    gradient: FloatArray
    hessian: FloatArray

    @staticmethod
    def from_objective(objective: Objective, coefficients: FloatArray) -> "EvaluatedPoint":
        """Evaluate `objective` at `coefficients`."""
        evaluation = objective.evaluate(coefficients[None])
        assert evaluation.value is not None
        return EvaluatedPoint(coefficients, float(evaluation.value[0]), evaluation.gradient[0], evaluation.hessian[0])


def minimize_restricted(objective: Objective, start: EvaluatedPoint, free: slice, tolerance: float) -> EvaluatedPoint:
    """Minimize over the `free` coefficients until the predicted decrease is below `tolerance`, or no step helps.

    The coefficients must be scaled so that the curvatures are near 1. The result has the derivatives in all of them.
    """

    def try_step(origin: EvaluatedPoint, step: FloatArray, step_size: float) -> EvaluatedPoint | None:
        """Evaluate a fraction of the step, and return None unless it decreases the value."""
        trial = EvaluatedPoint.from_objective(objective, origin.coefficients + step_size * step)
        return trial if are_all_finite(trial) and trial.value < origin.value else None

    point = start
    for _ in range(_MAX_ITERATIONS):
        step = np.zeros(len(point.coefficients))
        step[free] = compute_descent_step(point.hessian[free, free], point.gradient[free])
        predicted_decrease = -float(step @ point.gradient) / 2
        if predicted_decrease <= tolerance + _VALUE_ROUNDING * abs(point.value):
            break
        accepted = backtrack_step(partial(try_step, point, step), _BACKTRACKING_DIVISOR, _MIN_STEP_SIZE)
        if accepted is None:
            break
        point = accepted
    return point


def compute_descent_step(hessian: FloatArray, gradient: FloatArray) -> FloatArray:
    """Compute the Newton step with the Hessian's eigenvalues replaced by their magnitudes, so that it descends."""
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    return np.asarray(-eigenvectors @ (gradient @ eigenvectors / np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)))
