"""Checks that the root finder's last iterate is an isolated root with a regular Jacobian."""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import ConvergenceError
from confint._src.solvers.objective import PointEvaluation, evaluate_point
from confint._src.solvers.parametric.continuity import build_probe_direction, check_differentiability
from confint._src.solvers.parametric.curvature_check import check_curvature
from confint._src.solvers.parametric.objective import ParametricObjective, build_unidentified_error
from confint._src.solvers.root_finding import (
    JACOBIAN_PROBE_LENGTH,
    RootSearchResult,
    compute_standard_errors,
    invert_jacobian,
)

# Step lengths, in standard errors.
_MAX_FINAL_STEP = 1e-3
_SENSITIVITY_PROBE_LENGTH = 1e-2

# Step lengths, relative to the parameters.
_NEGLIGIBLE_RELATIVE_STEP = 1e-12
_FALLBACK_RELATIVE_SCALE = 1e-8  # replaces a standard error of zero
_MIN_RELATIVE_PROBE_LENGTH = 1e-9

_MIN_PROBE_STEP_RATIO = 10  # relative to the remaining Newton step
_MAX_JACOBIAN_CHANGE = 0.75  # in a diagonal element of J_old^-1 J_new, for Jacobians J
_ZERO_VARIANCE = 1e-10  # in squared standard errors
_MIN_PROBE_RESPONSE = 0.01  # relative to the length of the probe


class CandidateRoot(NamedTuple):
    """The last iterate, with the quantities that the checks share. Vectors have shape (p,).

    Attributes:
        theta: The parameters.
        evaluation: The equations and their Jacobian in the parameters.
        step: The remaining Newton step.
        standard_errors: The sandwich standard errors.
        scales: The standard errors, with zeros replaced. They are the units of the basis diag(scales).
        bread: The inverse of the Jacobian along that basis, of shape (p, p).
    """

    theta: FloatArray
    evaluation: PointEvaluation
    step: FloatArray
    standard_errors: FloatArray
    scales: FloatArray
    bread: FloatArray

    @property
    def covariance(self) -> FloatArray:
        """The estimate's covariance along diag(scales)."""
        return self.bread @ self.evaluation.gradient_covariance @ self.bread.T


def verify_root(objective: ParametricObjective, result: RootSearchResult) -> CandidateRoot:
    """Run every check on the root finder's last iterate.

    Raises:
        ConvergenceError: If the iterate is not a root.
        NotEstimableError: If it is not identified, or is near a non-differentiable point.
    """
    theta = result.theta
    inverse = invert_jacobian(result.evaluation.hessian)
    standard_errors = compute_standard_errors(inverse, result.evaluation)
    probe_scales = standard_errors if inverse.null_space_loadings is None else np.maximum(np.abs(theta), 1.0)
    check_differentiability(objective, theta, np.eye(len(theta)), build_probe_direction(len(theta)) * probe_scales)
    if inverse.null_space_loadings is not None:
        raise build_unidentified_error(objective, inverse.null_space_loadings, theta)

    scales = np.where(standard_errors > 0, standard_errors, _FALLBACK_RELATIVE_SCALE * np.maximum(np.abs(theta), 1.0))
    candidate = CandidateRoot(
        theta=theta,
        evaluation=result.evaluation,
        step=-inverse.matrix @ result.evaluation.gradient,
        standard_errors=standard_errors,
        scales=scales,
        bread=inverse.matrix / scales[:, None],
    )
    _check_convergence(objective, candidate)
    if not (result.is_steady and objective.is_large_sample):
        _check_jacobian_continuity(objective, candidate)
    _check_zero_variance_equations(objective, candidate)
    if not result.is_stable:
        check_curvature(objective, theta, np.diag(scales), candidate.bread, candidate.covariance)
    return candidate


def _check_convergence(objective: ParametricObjective, candidate: CandidateRoot) -> None:
    """Reject an iterate whose remaining Newton step is not negligible."""
    max_step = _MAX_FINAL_STEP * candidate.standard_errors + _NEGLIGIBLE_RELATIVE_STEP * np.abs(candidate.theta)
    if not (np.abs(candidate.step) <= max_step).all():
        raise ConvergenceError(
            "No solution was found: the equations do not sum to zero at the last iterate "
            f"({objective.format_coefficients(candidate.theta)}). They may have no solution. "
            "Otherwise, try another start=."
        )


def _check_jacobian_continuity(objective: ParametricObjective, candidate: CandidateRoot) -> None:
    """Reject a Jacobian that changes greatly over a tiny step, as at a multiple root."""
    theta = candidate.theta
    lengths = np.maximum(
        JACOBIAN_PROBE_LENGTH * candidate.standard_errors, _MIN_PROBE_STEP_RATIO * np.abs(candidate.step)
    )
    nearby = evaluate_point(objective, theta + lengths * build_probe_direction(len(theta)), np.diag(candidate.scales))
    change = np.nan_to_num(candidate.bread @ nearby.hessian - np.eye(len(theta)), nan=1.0, posinf=1.0, neginf=1.0)
    if np.abs(change.diagonal()).max() > _MAX_JACOBIAN_CHANGE:
        raise build_unidentified_error(objective, np.abs(change).max(axis=1), theta)


def _check_zero_variance_equations(objective: ParametricObjective, candidate: CandidateRoot) -> None:
    """Reject an equation that is zero in every row because a parameter has diverged.

    Such an equation is either an identity between parameters or has rounded to zero. Only an identity changes when the
    parameters are perturbed.
    """
    variances, axes = np.linalg.eigh(np.nan_to_num(candidate.covariance))
    null_axes = axes[:, variances < _ZERO_VARIANCE]
    if not null_axes.size:
        return
    theta = candidate.theta
    scales = candidate.scales
    length = max(_SENSITIVITY_PROBE_LENGTH, _MIN_RELATIVE_PROBE_LENGTH * float(np.abs(theta / scales).max()))
    perturbed = evaluate_point(objective, theta + length * scales * null_axes.sum(axis=1), np.eye(len(theta)))
    response = candidate.bread @ (perturbed.gradient - candidate.evaluation.gradient) @ null_axes
    is_insensitive = np.abs(response) < _MIN_PROBE_RESPONSE * length
    if is_insensitive.any():
        raise build_unidentified_error(objective, np.linalg.norm(null_axes[:, is_insensitive], axis=1), theta)
