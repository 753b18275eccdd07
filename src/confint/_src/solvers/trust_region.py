"""Trust-region Newton minimization of an `Objective`, in coordinates that whiten the current curvature.

The "absolute loss" is the evaluation's `value_magnitude`, which sets the scale of the rounding error in the value.
"""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.solvers.objective import Objective, PointEvaluation, evaluate_point, evaluate_start
from confint._src.solvers.quadratic_model import NONZERO_CURVATURE, QuadraticModel, select_model, solve_subproblem
from confint._src.solvers.step_control import correct_first_step, update_stability

MAX_ITERATIONS = 1_000

# The warm start.
_WARM_START_TOLERANCE = 1e-1  # in squared standard errors
_MAX_WARM_START_DECREMENT = 1000  # in squared standard errors per parameter
_SUBSAMPLE_STANDARD_ERROR_RATIO = 4  # the full sample has 16 times the curvature

# The iteration. A gain ratio is the actual decrease in the loss over the predicted decrease.
_MIN_INITIAL_RADIUS = 1e-3  # relative to the square root of the absolute loss
_SADDLE_TOLERANCE = 1e-14  # in squared standard errors
_SADDLE_ESCAPE_STEP = 0.1  # relative to the square root of the absolute loss
_MAX_STALLED_STEPS = 10
_BOUNDARY_FRACTION = 0.9  # a step longer than this fraction of the radius is limited by the trust region
_MIN_USEFUL_GAIN = 1e-7  # relative to the absolute loss
_MIN_MEASURABLE_GAIN = 1e-8  # relative to the absolute loss
_ACCEPTABLE_GAIN_RATIO = 1e-4
_POOR_GAIN_RATIO = 0.25
_GOOD_GAIN_RATIO = 0.7
_EXCELLENT_GAIN_RATIO = 0.95
_QUADRATIC_DECREMENT_RATIO = 1e-6
_OVERFLOW_PARAMETER = 1e120
_OVERFLOW_LOSS = -1e200
_SMALL_RADIUS_FACTOR = 2
_LARGE_RADIUS_FACTOR = 4


class TrustRegionIterate(NamedTuple):
    """A parameter vector, with the evaluation and the quadratic model at that point.

    Attributes:
        theta: The parameters, of shape (p,).
        evaluation: The evaluation along `model.evaluation_basis`.
        model: The quadratic model.
        is_quadratic: Whether the last step behaved as for a quadratic objective, so that the curvature is constant.
        is_stable: See `update_stability`.
    """

    theta: FloatArray
    evaluation: PointEvaluation
    model: QuadraticModel
    is_quadratic: bool = False
    is_stable: bool = False


def _compute_start(objective: Objective, start: FloatArray, basis: FloatArray) -> TrustRegionIterate:
    """Start from the minimum for a subsample if it is near the full minimum, and otherwise from `start`."""
    subsample = objective.select_subsample()
    if subsample is not None:
        subsample_minimum = minimize_by_trust_region(subsample, start, basis, _WARM_START_TOLERANCE)
        warm_start = _extend_to_full_sample(objective, subsample, subsample_minimum)
        if warm_start is not None:
            return warm_start
    evaluation = evaluate_start(objective, start, basis)
    return TrustRegionIterate(theta=start, evaluation=evaluation, model=select_model(evaluation, start, basis))


def _extend_to_full_sample(
    objective: Objective, subsample: Objective, minimum: TrustRegionIterate
) -> TrustRegionIterate | None:
    """Evaluate `objective` at the subsample's `minimum`, or return None if that is no useful starting value."""
    theta = minimum.theta
    model = minimum.model
    if not (model.curvature[0] > NONZERO_CURVATURE and model.score @ model.score <= model.mean_score_variance):
        return None
    basis = model.basis / _SUBSAMPLE_STANDARD_ERROR_RATIO
    evaluation = evaluate_point(objective, theta, basis)
    if not evaluation.is_finite:
        return None
    model = select_model(evaluation, theta, basis)
    if not model.score @ model.score < _MAX_WARM_START_DECREMENT * len(theta) * model.mean_score_variance:
        return None
    score = correct_first_step(
        subsample=subsample,
        subsample_evaluation=evaluate_point(subsample, theta, model.basis),
        theta=theta,
        basis=model.basis,
        gradient=model.score,
        total_weight=evaluation.total_weight,
    )
    return TrustRegionIterate(theta=theta, evaluation=evaluation, model=model._replace(score=score))


def minimize_by_trust_region(
    objective: Objective, start: FloatArray, basis: FloatArray, tolerance: float, max_relative_step: float = np.inf
) -> TrustRegionIterate:
    """Iterate until the remaining step is below sqrt(tolerance) standard errors, or no step decreases the value.

    The caller must verify that the result is a minimum.

    Args:
        objective: The objective of a single group. It need not be convex.
        start: The starting value, of shape (p,).
        basis: The directions of the first derivatives, before the curvature is known, of shape (p, p).
        tolerance: In squared standard errors.
        max_relative_step: No step changes a nonzero parameter by more than this multiple of its magnitude.

    Raises:
        InvalidInputError: If the objective is not finite at `start`.
    """
    initial = _compute_start(objective, start, basis)
    theta = initial.theta
    evaluation = initial.evaluation
    model = initial.model
    is_quadratic = False
    is_stable = False
    scales = model.scales
    stalled_count = 0
    gain_ratio = 1.0
    radius = float(np.linalg.norm(scales * theta)) or np.sqrt(2 * evaluation.value_magnitude) or 1.0
    radius = max(radius, _MIN_INITIAL_RADIUS * np.sqrt(evaluation.value_magnitude))
    for _ in range(MAX_ITERATIONS):
        score = model.score.copy()
        scales = np.maximum(scales, model.scales)
        decrement = float(score @ score)
        has_negative_curvature = model.curvature[0] < -NONZERO_CURVATURE
        if has_negative_curvature and decrement <= max(_SADDLE_TOLERANCE, tolerance) * model.mean_score_variance:
            # Leave a saddle point or a maximum along the direction of negative curvature.
            score[0] = np.copysign(_SADDLE_ESCAPE_STEP * np.sqrt(evaluation.value_magnitude), score[0])
        elif decrement <= tolerance * model.mean_score_variance or stalled_count > _MAX_STALLED_STEPS:
            break

        metric = scales[:, None] * model.basis
        step, length = solve_subproblem(score, metric, radius)
        # Enlarge the trust region while it makes the step too short for its gain to be measured.
        while (
            gain_ratio > _GOOD_GAIN_RATIO
            and length > _BOUNDARY_FRACTION * radius
            and -score @ step < _MIN_USEFUL_GAIN * evaluation.value_magnitude
        ):
            radius *= _LARGE_RADIUS_FACTOR
            step, length = solve_subproblem(score, metric, radius)
        theta_change = model.basis @ step
        if max_relative_step < np.inf:
            max_change = max_relative_step * np.abs(theta)
            theta_change = np.where(theta == 0, theta_change, theta_change.clip(-max_change, max_change))
            step = np.asarray(np.linalg.solve(model.basis, theta_change), np.float64)
        trial_theta = theta + theta_change
        if np.array_equal(trial_theta, theta) or np.isnan(trial_theta).any():
            break

        trial = evaluate_point(objective, trial_theta, model.basis)
        predicted_gain = -float(score @ step + step @ step / 2)
        actual_gain = evaluation.value - trial.value
        if predicted_gain < _MIN_MEASURABLE_GAIN * evaluation.value_magnitude:
            # Rounding error may hide so small a gain, so compare the norms of the scores instead.
            has_smaller_score = np.linalg.norm(trial.gradient) < np.linalg.norm(model.score)
            gain_ratio = float(has_smaller_score and actual_gain > -_MIN_MEASURABLE_GAIN * evaluation.value_magnitude)
            stalled_count += not gain_ratio
        else:
            gain_ratio = actual_gain / predicted_gain
        if not trial.is_finite:
            gain_ratio = -1.0
        if gain_ratio < _POOR_GAIN_RATIO:
            radius = length / _LARGE_RADIUS_FACTOR
        elif gain_ratio > _GOOD_GAIN_RATIO:
            factor = _LARGE_RADIUS_FACTOR if gain_ratio > _EXCELLENT_GAIN_RATIO else _SMALL_RADIUS_FACTOR
            radius = max(radius, factor * length)

        if gain_ratio > _ACCEPTABLE_GAIN_RATIO:
            step_length = float(np.linalg.norm(step) / np.sqrt(model.mean_score_variance))
            is_stable = update_stability(is_stable, trial.hessian - model.hessian, step_length)
            theta = trial_theta
            evaluation = trial
            model = select_model(evaluation, theta, model.basis)
            max_decrement = _QUADRATIC_DECREMENT_RATIO * decrement
            is_quadratic = bool(
                model.score @ model.score < max_decrement < _QUADRATIC_DECREMENT_RATIO * model.mean_score_variance
            )
            if np.abs(theta).max() > _OVERFLOW_PARAMETER or evaluation.value < _OVERFLOW_LOSS:
                break
    return TrustRegionIterate(
        theta=theta, evaluation=evaluation, model=model, is_quadratic=is_quadratic, is_stable=is_stable
    )
