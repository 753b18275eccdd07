"""The profile of an `Objective`: its minimum when one linear combination of the coefficients is fixed."""

from dataclasses import dataclass

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import ConvergenceError
from confint._src.losses.base import ParametricLoss
from confint._src.solvers.linear_predictor.objective import LinearPredictorObjective
from confint._src.solvers.modified_newton import EvaluatedPoint, compute_descent_step, minimize_restricted
from confint._src.solvers.objective import Objective, ObjectiveEvaluation, are_all_finite
from confint._src.solvers.parametric.objective import ParametricObjective
from confint._src.solvers.solution import ModelSolution

_FREE = slice(1, None)  # the coordinates that do not change the profiled term
_INFINITE_LIMIT_RATIO = 1e6  # a confidence limit beyond this multiple of the Wald distance counts as infinite
_CONTINUATION_FRACTIONS = (0.25, 0.5, 1.0)  # the profile of a nonconvex objective is followed in stages
_MAX_GROWTH_FACTOR = 3  # of the distance, in one iteration of the inversion
_MAX_INVERSION_ITERATIONS = 200
_NEWTON_RELATIVE_TOLERANCE = 1e-5
_BRACKET_RELATIVE_TOLERANCE = 1e-10

# Tolerances on the loss, relative to a squared whitened distance unless noted.
_DEVIANCE_TOLERANCE = 1e-12
_INVERSION_TOLERANCE = 1e-11
_BETTER_FIT_TOLERANCE = 1e-3
_BETTER_FIT_LOSS_TOLERANCE = 1e-12  # relative to the loss


@dataclass(frozen=True, eq=False)
class _ReparametrizedObjective(Objective):
    """One group's objective as a function of u, at the coefficients origin + basis u.

    Attributes:
        objective: The objective of the coefficients.
        origin: Shape (p,).
        basis: Shape (p, d).
    """

    objective: Objective
    origin: FloatArray
    basis: FloatArray

    def evaluate(self, coefficients: FloatArray) -> ObjectiveEvaluation:
        """Evaluate at u = `coefficients`, of shape (1, d), with derivatives in u."""
        return self.objective.evaluate_in_basis((self.origin + self.basis @ coefficients[0])[None], self.basis[None])

    @property
    def is_convex(self) -> bool:
        """Whether the objective of the coefficients is convex."""
        return self.objective.is_convex


class ProfileLikelihood:
    """The profile of one group's objective in one term. Distances are from the estimate, in the term's units.

    Attributes:
        objective: The objective in whitened coordinates about the estimate, rotated so that only the first coordinate
            changes the term.
        contrast_norm: The norm of the term's whitened contrast, which converts the first coordinate to a distance.
        minimum_point: The point at the estimate.
    """

    def __init__(
        self, objective: Objective, estimate: FloatArray, whitening_matrix: FloatArray, contrast: FloatArray
    ) -> None:
        """Build the rotated coordinates, and evaluate the objective at the estimate.

        Args:
            objective: The objective of a single group.
            estimate: Its minimum, of shape (p,).
            whitening_matrix: R with R H R' = I for the Hessian H there, of shape (d, p), where d is the rank.
            contrast: R c, of shape (d,), for the term c'theta.
        """
        rotation = np.linalg.qr(contrast[:, None], mode="complete")[0]
        basis = whitening_matrix.T @ rotation * np.sign(rotation[:, 0] @ contrast)
        self.objective = _ReparametrizedObjective(objective, estimate, basis)
        self.contrast_norm = float(np.linalg.norm(contrast))
        self.minimum_point = EvaluatedPoint.from_objective(self.objective, np.zeros(len(contrast)))

    @staticmethod
    def from_solution(solution: ModelSolution, term_index: int) -> "ProfileLikelihood":
        """Build the profile of the summed loss of one group's solution."""
        objective: Objective
        if isinstance(solution.loss, ParametricLoss):
            objective = ParametricObjective(solution.design_matrix, solution.loss, solution.total_weight)
        else:
            objective = LinearPredictorObjective(
                solution.design_matrix, solution.linear_predictor_loss, solution.nuisance
            )
        is_unaliased = solution.preconditioner.is_unaliased[0]
        return ProfileLikelihood(
            objective,
            estimate=solution.working_coefficients[0],
            whitening_matrix=solution.whitening_matrix[0, is_unaliased],
            contrast=solution.whitened_term_contrasts[0, term_index, is_unaliased],
        )

    def _minimize_constrained(self, position: float, start: EvaluatedPoint, tolerance: float) -> EvaluatedPoint | None:
        """Minimize with the first coordinate fixed at `position`, from the nearby constrained minimum `start`.

        Returns:
            The constrained minimum, or None if the loss is undefined at `position`.
        """
        tangent = np.r_[1.0, compute_descent_step(start.hessian[_FREE, _FREE], start.hessian[_FREE, 0])]
        extrapolated = start.coefficients + (position - start.coefficients[0]) * tangent
        point = EvaluatedPoint.from_objective(self.objective, extrapolated)
        if not are_all_finite(point):
            point = EvaluatedPoint.from_objective(self.objective, np.r_[position, start.coefficients[_FREE]])
            if not are_all_finite(point):
                return None
        return minimize_restricted(self.objective, point, _FREE, tolerance)

    def _compute_root_deviance(self, point: EvaluatedPoint, scale: float) -> float:
        """Compute sqrt(2 (loss - minimum)).

        Raises:
            ConvergenceError: If the loss is clearly below the minimum, for a whitened distance of `scale`.
        """
        increase = point.value - self.minimum_point.value
        if increase < -_BETTER_FIT_TOLERANCE * scale**2 - _BETTER_FIT_LOSS_TOLERANCE * abs(point.value):
            raise ConvergenceError(
                "The profile found a better fit, so the estimate is a local optimum. Try another start=."
            )
        return float(np.sqrt(2 * max(increase, 0.0)))

    def compute_signed_root_deviance(self, distance: float) -> float:
        """Compute the signed root deviance, sign(distance) sqrt(2 (profile loss - minimum)), at `distance`."""
        point = self.minimum_point
        position = distance / self.contrast_norm
        tolerance = _DEVIANCE_TOLERANCE * min(position**2, 1.0)
        for fraction in (1.0,) if self.objective.is_convex else _CONTINUATION_FRACTIONS:
            next_point = self._minimize_constrained(fraction * position, point, tolerance)
            if next_point is None:
                return float(np.copysign(np.inf, distance))
            point = next_point
        return float(np.copysign(self._compute_root_deviance(point, position), distance))

    def invert_test(self, root: float) -> float:
        """Find the distance at which the signed root deviance equals `root`, by bracketed Newton iteration."""
        sign = np.sign(root)
        target = abs(root)
        start = self.minimum_point
        lower = 0.0
        upper = np.inf
        position = target
        for _ in range(_MAX_INVERSION_ITERATIONS if root else 0):
            point = self._minimize_constrained(sign * position, start, _INVERSION_TOLERANCE * target**2)
            root_deviance = np.inf if point is None else self._compute_root_deviance(point, target)
            if root_deviance < target:
                lower = position
            else:
                upper = position
            proposal = np.nan
            if point is not None:
                if root_deviance < _MAX_GROWTH_FACTOR * target:
                    start = point
                nuisance_step = compute_descent_step(point.hessian[_FREE, _FREE], point.gradient[_FREE])
                slope = sign * (point.gradient[0] + point.hessian[0, _FREE] @ nuisance_step)
                if slope > 0:
                    proposal = position + (target - root_deviance) * root_deviance / slope
            if abs(proposal - position) < _NEWTON_RELATIVE_TOLERANCE * position:
                position = proposal
                break
            if upper - lower < _BRACKET_RELATIVE_TOLERANCE * position:
                break
            if lower > _INFINITE_LIMIT_RATIO * target:
                return float(sign * np.inf)
            position = min(proposal if lower < proposal < upper else (lower + upper) / 2, _MAX_GROWTH_FACTOR * position)
        return float(sign * position * self.contrast_norm)
