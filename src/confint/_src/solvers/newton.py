"""Damped Newton's method for an `Objective` with a positive definite Hessian, in many groups at once.

Shapes use K for the number of groups and p for the number of coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.solvers.objective import Objective, ObjectiveEvaluation, PointEvaluation
from confint._src.solvers.preconditioning import NewtonStep, compute_newton_step
from confint._src.solvers.step_control import (
    SINGULAR_VARIANCE_INFLATION,
    correct_first_step,
    scale_newton_steps,
    update_line_search,
)

MAX_ITERATIONS = 200
_MAX_ITERATIONS_WITH_DIVERGENCE_TEST = 25
_ITERATIONS_BEFORE_DIVERGENCE_TEST = 7


class NewtonIterate(NamedTuple):
    """Coefficients of shape (K, p), with the evaluation there and the Newton step from there."""

    coefficients: FloatArray
    evaluation: ObjectiveEvaluation
    newton_step: NewtonStep

    @staticmethod
    def from_evaluation(
        coefficients: FloatArray, evaluation: ObjectiveEvaluation, is_free: BoolArray
    ) -> "NewtonIterate":
        """Compute the Newton step in the coefficients where `is_free` is true."""
        newton_step = compute_newton_step(evaluation.hessian, evaluation.gradient, is_free)
        return NewtonIterate(coefficients, evaluation, newton_step)

    @property
    def value(self) -> FloatArray:
        """The objective's value, of shape (K,), which the line search requires."""
        assert self.evaluation.value is not None
        return self.evaluation.value

    def replace_groups(self, is_replaced: BoolArray, other: "NewtonIterate") -> "NewtonIterate":
        """Take each group's values from `other` where `is_replaced` is true."""
        return _map_arrays(
            lambda new, old: np.where(is_replaced.reshape(-1, *[1] * (new.ndim - 1)), new, old), other, self
        )


def _map_arrays(function: Callable[..., Any], *iterates: NewtonIterate) -> NewtonIterate:
    """Apply `function` to the corresponding arrays of the iterates, each of which has a leading group axis."""
    coefficients, evaluations, newton_steps = zip(*iterates, strict=True)
    evaluation_fields: list[Any] = [
        None if arrays[0] is None else function(*arrays) for arrays in zip(*evaluations, strict=True)
    ]
    return NewtonIterate(
        coefficients=function(*coefficients),
        evaluation=ObjectiveEvaluation(*evaluation_fields),
        newton_step=NewtonStep(*map(function, *newton_steps)),
    )


@dataclass
class NewtonSolver:
    """A damped Newton solver that can be paused to test whether a minimum exists, or to change its objective.

    Attributes:
        objective: The objective to minimize.
        is_free: Whether each coefficient varies, of shape (K, p). The others keep their starting values.
        iterate: The current iterate. The estimate is its coefficients plus its Newton step.
        initial_hessian: The Hessian at the starting value, which measures steps if the objective does not. Unlike the
            current Hessian, it does not vanish along a direction of divergence.
        is_active: Whether each group is still iterating.
        is_converged: Whether each group has converged.
        warm_start_solver: A solver that has converged to the starting value on a subsample, until it has been used to
            correct the first step.
    """

    objective: Objective
    is_free: BoolArray
    iterate: NewtonIterate
    initial_hessian: FloatArray
    is_active: BoolArray
    is_converged: BoolArray
    warm_start_solver: "NewtonSolver | None" = None

    @staticmethod
    def from_start(objective: Objective, start: FloatArray, is_free: BoolArray) -> "NewtonSolver":
        """Evaluate the objective at `start`, of shape (K, p), and activate every group."""
        evaluation = objective.evaluate(start)
        is_converged = np.zeros(len(start), bool)
        return NewtonSolver(
            objective=objective,
            is_free=is_free,
            iterate=NewtonIterate.from_evaluation(start, evaluation, is_free),
            initial_hessian=evaluation.hessian,
            is_active=~is_converged,
            is_converged=is_converged,
        )

    @property
    def is_solved(self) -> BoolArray:
        """Whether each group has converged to a point where its Hessian is nonsingular."""
        return self.is_converged & (self.iterate.newton_step.max_variance_inflation < SINGULAR_VARIANCE_INFLATION)

    def run_iterations(self, stop_on_divergence: bool = False, is_warm_start: bool = False) -> None:
        """Iterate until each active group converges or stalls.

        Args:
            stop_on_divergence: Whether to use a low iteration limit and stop groups that appear to diverge.
            is_warm_start: Whether to converge only to the precision that a starting value needs.
        """
        step_sizes = np.ones(len(self.is_active))
        steps = np.empty(self.iterate.coefficients.shape)
        for iteration in range(_MAX_ITERATIONS_WITH_DIVERGENCE_TEST if stop_on_divergence else MAX_ITERATIONS):
            old = self.iterate
            if not scale_newton_steps(
                old.newton_step.step, old.newton_step.max_variance_inflation, step_sizes, self.is_active, steps
            ):
                return
            if self.warm_start_solver is not None:
                steps[:] = self._compute_first_step(self.warm_start_solver)
                self.warm_start_solver = None
            new, step_norms = self._evaluate_steps(steps)
            if self.objective.is_quadratic:
                self.iterate = new
                self.is_converged = self.is_active
                self.is_active = np.zeros_like(self.is_active)
                return
            rejected_count = update_line_search(
                (old.value, new.value),
                (old.newton_step.decrement, new.newton_step.decrement),
                step_norms,
                is_warm_start,
                stop_on_divergence and iteration >= _ITERATIONS_BEFORE_DIVERGENCE_TEST,
                step_sizes,
                self.is_active,
                self.is_converged,
            )
            self.iterate = old.replace_groups(step_sizes == 1, new) if rejected_count else new

    def resume_groups(self, group_mask: BoolArray) -> None:
        """Iterate the groups in `group_mask` to convergence again."""
        self.is_active = group_mask.copy()
        self.is_converged = self.is_converged & ~group_mask
        self.run_iterations()

    def replace_objective(self, objective: Objective, coefficients: FloatArray) -> None:
        """Continue with another objective of the same groups, and evaluate it at `coefficients`."""
        self.objective = objective
        self.iterate = NewtonIterate.from_evaluation(coefficients, objective.evaluate(coefficients), self.is_free)

    def select_groups(self, groups: IntArray, objective: Objective) -> "NewtonSolver":
        """Copy the state of some groups to a solver for `objective`, which has only those groups."""
        return NewtonSolver(
            objective=objective,
            is_free=self.is_free[groups],
            iterate=_map_arrays(lambda array: array[groups], self.iterate),
            initial_hessian=self.initial_hessian[groups],
            is_active=self.is_active[groups],
            is_converged=self.is_converged[groups],
        )

    def assign_groups(self, groups: IntArray, subset: "NewtonSolver") -> None:
        """Copy the results of a solver from `select_groups` back to its groups."""

        def assign_array(target: FloatArray, source: FloatArray) -> FloatArray:
            """Overwrite the groups' entries of `target`."""
            target[groups] = source
            return target

        self.iterate = _map_arrays(assign_array, self.iterate, subset.iterate)
        self.is_converged[groups] = subset.is_converged

    def _evaluate_steps(self, steps: FloatArray) -> tuple[NewtonIterate, FloatArray]:
        """Compute the iterate after `steps`, and the norms of the steps."""
        coefficients = self.iterate.coefficients + steps
        evaluation, step_norms = self.objective.evaluate_after_step(coefficients, steps)
        if step_norms is None:
            step_norms = np.sqrt(np.einsum("ki,kij,kj->k", steps, self.initial_hessian, steps))
        return NewtonIterate.from_evaluation(coefficients, evaluation, self.is_free), step_norms

    def _compute_first_step(self, warm_start_solver: "NewtonSolver") -> FloatArray:
        """Compute the corrected Newton step of a single group, of shape (p,)."""
        bases = self.iterate.newton_step.whitening_matrix.swapaxes(1, 2)
        evaluation = PointEvaluation.from_evaluation(self.iterate.evaluation)
        gradient = correct_first_step(
            subsample=warm_start_solver.objective,
            subsample_evaluation=PointEvaluation.from_evaluation(
                warm_start_solver.iterate.evaluation.change_basis(bases)
            ),
            theta=self.iterate.coefficients[0],
            basis=bases[0],
            gradient=evaluation.gradient @ bases[0],
            total_weight=evaluation.total_weight,
        )
        return np.asarray(-bases[0] @ gradient)
