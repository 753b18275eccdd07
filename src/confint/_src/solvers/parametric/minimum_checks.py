"""Checks that the trust region's last iterate is an isolated minimum with a regular Hessian.

Each check raises an `InferenceError`. They run in a fixed order, so that the most specific cause is reported.
"""

from dataclasses import dataclass, replace

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import ConvergenceError, NotEstimableError
from confint._src.base.lazy import cached_property
from confint._src.solvers.objective import PointEvaluation, evaluate_point
from confint._src.solvers.parametric.continuity import (
    build_probe_direction,
    check_differentiability,
    select_balanced_step,
)
from confint._src.solvers.parametric.curvature_check import check_curvature
from confint._src.solvers.parametric.objective import (
    ParametricObjective,
    build_unidentified_error,
    select_representative_rows,
)
from confint._src.solvers.quadratic_model import NONZERO_CURVATURE, QuadraticModel, build_model
from confint._src.solvers.trust_region import TrustRegionIterate

_MAX_REWHITENINGS = 3
_MAX_BASIS_CONDITION = 100
_NEGLIGIBLE_RELATIVE_STEP = 1e-12
_MAX_FINAL_STEP = 0.01  # in standard errors
_DIVERGED_PARAMETER_RATIO = 1e12  # relative to the starting value
_MAX_SCALED_SINGULAR_VALUE = 300
_MAX_RELATIVE_STANDARD_ERROR = 1e3
_OUTWARD_PROBE_LENGTHS = (1e-3, 0.1)  # in standard errors
_MIN_INCREASE_FRACTION = 0.1  # of the increase that the quadratic model predicts
_LOSS_ROUNDING = 1e-13  # relative to the value's magnitude
_MIN_PROBE_LENGTH = 1e-5  # in standard errors
_MIN_PROBE_STEP_RATIO = 10  # relative to the remaining Newton step
_MIN_RELATIVE_PROBE_LENGTH = 1e-14
_MAX_HESSIAN_CHANGE = 0.75
_PERFECT_FIT_TOLERANCE = 4e-16


@dataclass(frozen=True, eq=False)
class CandidateMinimum:
    """The last iterate, with the quantities that the checks share.

    Attributes:
        objective: The objective that was minimized.
        theta: The parameters, of shape (p,).
        evaluation: The evaluation along `model.evaluation_basis`.
        model: The quadratic model. Lengths are along its basis.
    """

    objective: ParametricObjective
    theta: FloatArray
    evaluation: PointEvaluation
    model: QuadraticModel

    @cached_property
    def score_norm(self) -> float:
        """The length of the remaining Newton step."""
        return float(np.linalg.norm(self.model.score))

    @cached_property
    def theta_norm(self) -> float:
        """The norm of the parameters, each scaled by the square root of its curvature."""
        return float(np.linalg.norm(self.model.scales * self.theta))

    @cached_property
    def standard_error(self) -> float:
        """The length of a step of one standard error."""
        return float(np.sqrt(self.model.mean_score_variance))

    @cached_property
    def relative_errors(self) -> FloatArray:
        """Each parameter's standard error divided by its magnitude, or 0 for a parameter that is 0."""
        standard_errors = np.linalg.norm(self.model.basis, axis=1) * self.standard_error
        return np.where(self.theta == 0, 0.0, standard_errors / np.abs(self.theta))

    @cached_property
    def outward_direction(self) -> FloatArray:
        """The unit step that moves the least precise parameter fastest away from zero."""
        index = self.relative_errors.argmax()
        loadings = self.model.basis[index]
        return np.asarray(np.sign(self.theta[index]) * loadings / np.linalg.norm(loadings))

    @property
    def flattest_direction(self) -> FloatArray:
        """The scaled parameters' loadings on the basis vector whose curvature is nearest to zero."""
        return self.model.scales * self.model.basis[:, np.abs(self.model.curvature).argmin()]

    @cached_property
    def is_flat(self) -> bool:
        """Whether the curvature is zero in some direction."""
        return bool(np.abs(self.model.curvature).min() < NONZERO_CURVATURE)

    @cached_property
    def is_converged(self) -> bool:
        """Whether no curvature is negative, and the remaining step is negligible."""
        model = self.model
        scaled_step_norm = np.linalg.norm(model.scales * (model.basis @ model.score))
        is_rounding_error = scaled_step_norm <= _NEGLIGIBLE_RELATIVE_STEP * self.theta_norm
        is_stationary = self.score_norm <= _MAX_FINAL_STEP * self.standard_error or is_rounding_error
        return bool(is_stationary and not model.curvature[0] < 0)

    @property
    def has_stalled(self) -> bool:
        """Whether the solver stopped without converging, less than one standard error from the model's minimum."""
        return not self.is_converged and self.score_norm < self.standard_error

    @property
    def is_imprecise(self) -> bool:
        """Whether some standard error is far larger than its parameter."""
        return bool(self.relative_errors.max() > _MAX_RELATIVE_STANDARD_ERROR)

    @property
    def is_perfect_fit(self) -> bool:
        """Whether the standard errors are only rounding error."""
        return self.standard_error <= _PERFECT_FIT_TOLERANCE * self.theta_norm

    def evaluate_step(self, step: FloatArray) -> PointEvaluation:
        """Evaluate the objective after `step`, along the model's basis."""
        return evaluate_point(self.objective, self.theta + self.model.basis @ step, self.model.basis)

    def build_error(self, loadings: FloatArray) -> NotEstimableError:
        """Build the error for an unidentified direction, given each parameter's loading on it."""
        return build_unidentified_error(self.objective, loadings, self.theta)


def verify_minimum(objective: ParametricObjective, iterate: TrustRegionIterate) -> CandidateMinimum:
    """Run every check on the trust region's last iterate, and return it with a model that whitens its Hessian.

    Raises:
        ConvergenceError: If the iterate is not a minimum.
        NotEstimableError: If it is not identified, or is near a non-differentiable point.
    """
    candidate = _whiten_hessian(CandidateMinimum(objective, iterate.theta, iterate.evaluation, iterate.model))
    # Divergence is tested first: at such a scale, any curvature would look like a non-differentiable point.
    _check_bounded_parameters(candidate)
    _check_smoothness(candidate)
    _check_loss_regularity(candidate)
    _check_nonzero_curvature(candidate)
    _check_isolated_minimum(candidate)
    _check_resolvable_gradient(candidate)
    _check_convergence(candidate)
    _check_outward_curvature(candidate)
    if not (iterate.is_quadratic and objective.is_large_sample):
        _check_hessian_continuity(candidate)
    if not iterate.is_stable and not candidate.is_perfect_fit:
        _check_curvature_across_interval(candidate)
    return candidate


def _whiten_hessian(candidate: CandidateMinimum) -> CandidateMinimum:
    """Build the Hessian's model, re-evaluating the loss until the basis of evaluation is well conditioned for it."""
    objective = candidate.objective
    theta = candidate.theta
    for _ in range(_MAX_REWHITENINGS):
        model = candidate.model
        if np.linalg.cond(model.change_of_basis) < _MAX_BASIS_CONDITION:
            evaluation = candidate.evaluation
            return replace(candidate, model=build_model(evaluation, evaluation.hessian, theta, model.evaluation_basis))
        evaluation = evaluate_point(objective, theta, model.basis)
        if not evaluation.is_finite:
            raise candidate.build_error(candidate.flattest_direction)
        model = build_model(evaluation, evaluation.hessian, theta, model.basis)
        candidate = replace(candidate, evaluation=evaluation, model=model)
    if not np.linalg.cond(candidate.model.change_of_basis) < _MAX_BASIS_CONDITION:
        # In some direction, the curvature is only rounding error.
        raise candidate.build_error(candidate.relative_errors)
    return candidate


def _check_bounded_parameters(candidate: CandidateMinimum) -> None:
    """Reject a flat or unconverged iterate at which a parameter is many orders of magnitude beyond its start."""
    if candidate.is_flat or not candidate.is_converged:
        start_magnitudes = np.maximum(np.abs(candidate.objective.loss.start), 1.0)
        has_diverged = np.abs(candidate.theta) > _DIVERGED_PARAMETER_RATIO * start_magnitudes
        if has_diverged.any():
            raise candidate.build_error(has_diverged.astype(np.float64))


def _check_smoothness(candidate: CandidateMinimum) -> None:
    """Reject a jump in the loss or its scores within a standard error or, if there is none, a parameter's size."""
    theta = candidate.theta
    if candidate.is_flat:
        probe_step = build_probe_direction(len(theta)) * np.maximum(np.abs(theta), 1.0)
    else:
        probe_step = select_balanced_step(candidate.model.basis) * candidate.standard_error
    check_differentiability(candidate.objective, theta, candidate.model.basis, probe_step)


def _check_loss_regularity(candidate: CandidateMinimum) -> None:
    """Run the checks that are specific to the loss."""
    loss = candidate.objective.loss
    row_values = select_representative_rows(candidate.objective.design_matrix, loss)
    loss.check_regularity(candidate.theta, candidate.model.basis, row_values)


def _check_nonzero_curvature(candidate: CandidateMinimum) -> None:
    """Reject a singular Hessian."""
    if candidate.is_flat:
        raise candidate.build_error(candidate.flattest_direction)


def _check_isolated_minimum(candidate: CandidateMinimum) -> None:
    """Reject a stall at a nearly singular Hessian, as occurs when the minima form a curve."""
    if candidate.has_stalled:
        _, singular_values, axes = np.linalg.svd((candidate.model.scales[:, None] * candidate.model.basis).T)
        if singular_values[0] > _MAX_SCALED_SINGULAR_VALUE:
            raise candidate.build_error(axes[0])


def _check_resolvable_gradient(candidate: CandidateMinimum) -> None:
    """Reject a stall at which a parameter has diverged so far that its gradient is only rounding error."""
    if candidate.has_stalled and candidate.is_imprecise:
        raise candidate.build_error(candidate.relative_errors)


def _check_convergence(candidate: CandidateMinimum) -> None:
    """Reject an iterate that is not a stationary point with positive curvature."""
    if not candidate.is_converged:
        raise ConvergenceError(
            "No minimum was found: the loss was still decreasing at "
            f"{candidate.objective.format_coefficients(candidate.theta)}. It may have no minimum, or have it at the "
            "edge of its domain, where the standard errors are not valid. Otherwise, try another start=."
        )


def _check_outward_curvature(candidate: CandidateMinimum) -> None:
    """Reject an imprecise parameter whose curvature vanishes slightly further from zero, because it has diverged."""

    def has_predicted_increase(length: float) -> bool:
        """Test whether the loss increases as its curvature implies, which fails if that is rounding error."""
        step = length * candidate.standard_error * candidate.outward_direction
        evaluation = candidate.evaluation
        increase = candidate.evaluate_step(step).value - evaluation.value - candidate.model.score @ step
        min_increase = _MIN_INCREASE_FRACTION * (step @ step) / 2 - _LOSS_ROUNDING * evaluation.value_magnitude
        return bool(min_increase <= increase < np.inf)

    if candidate.is_imprecise and not any(map(has_predicted_increase, _OUTWARD_PROBE_LENGTHS)):
        raise candidate.build_error(candidate.relative_errors)


def _check_hessian_continuity(candidate: CandidateMinimum) -> None:
    """Reject a Hessian that changes greatly over a tiny step, as at a minimum of higher order."""
    model = candidate.model
    distance = max(
        _MIN_PROBE_LENGTH * candidate.standard_error,
        _MIN_PROBE_STEP_RATIO * candidate.score_norm,
        _MIN_RELATIVE_PROBE_LENGTH * candidate.theta_norm,
    )
    direction = build_probe_direction(len(candidate.theta)) / 2 + candidate.outward_direction
    change = candidate.evaluate_step(distance * direction).hessian - model.hessian
    if not np.linalg.norm(np.nan_to_num(change, nan=1.0, posinf=1.0, neginf=1.0), 2) < _MAX_HESSIAN_CHANGE:
        basis_norms = np.linalg.norm(model.scales[:, None] * model.basis, axis=0)
        weighted_changes = basis_norms * np.abs(np.nan_to_num(change.diagonal(), nan=1.0))
        raise candidate.build_error(model.scales * model.basis[:, weighted_changes.argmax()])


def _check_curvature_across_interval(candidate: CandidateMinimum) -> None:
    """Reject a Hessian that describes the loss over only a small fraction of a standard error."""
    model = candidate.model
    covariance = model.change_of_basis.T @ candidate.evaluation.gradient_covariance @ model.change_of_basis
    check_curvature(candidate.objective, candidate.theta, model.basis, np.eye(len(candidate.theta)), covariance)
