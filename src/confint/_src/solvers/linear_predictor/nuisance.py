"""Estimation of a loss's nuisance parameters, in alternation with Newton's method for the coefficients."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource, as_random_access
from confint._src.losses.base import NuisanceLoss
from confint._src.solvers.linear_predictor.objective import LinearPredictorObjective
from confint._src.solvers.newton import NewtonSolver
from confint._src.solvers.solution import build_loss_inputs, compute_group_log_likelihood

MAX_NUISANCE_UPDATES = 2_000
_NUISANCE_TOLERANCE = 1e-9
_DEGENERATE_SCALE_RATIO = 1e-6
_MIN_LOG_LIKELIHOOD_GAIN = 1e-6
_SUBSET_OVERHEAD_GROUPS = 32  # the cost of selecting a subset of the groups, as a number of groups


@dataclass
class NuisanceEstimator:
    """The current nuisance parameters of K groups.

    Attributes:
        design_matrix: The design matrix and the outcomes.
        loss: The loss, which defines the update.
        values: The parameters, of shape (K, nuisance parameter count); None before the first update.
        eta_scale: The unit in which a change in eta is measured, of shape (K,).
        is_degenerate: Whether each group's parameters have no valid estimate. They are then 1.
    """

    design_matrix: BlockSource
    loss: NuisanceLoss
    values: FloatArray | None
    eta_scale: FloatArray
    is_degenerate: BoolArray

    @staticmethod
    def from_start(rows: BlockSource, loss: NuisanceLoss, start: FloatArray) -> "NuisanceEstimator":
        """Estimate the parameters at the starting coefficients `start`, of shape (K, p)."""
        estimator = NuisanceEstimator(rows, loss, None, np.ones(len(start)), np.zeros(len(start), bool))
        estimator._update_values(start, np.zeros(len(start), bool))
        return estimator

    def build_objective(self) -> LinearPredictorObjective:
        """Build the objective of the coefficients, with the parameters fixed at their current values."""
        return LinearPredictorObjective(self.design_matrix, self.loss, self.values, self.eta_scale)

    def converge_jointly(self, solver: NewtonSolver) -> None:
        """Update the parameters and the coefficients of `solver`, which has converged, until both are stationary."""
        initial_scale = self.eta_scale.copy()
        self._alternate_updates(solver, MAX_NUISANCE_UPDATES)
        # In these groups, rounding error stopped the scale from converging to zero.
        self.is_degenerate |= ~solver.is_converged & (self.eta_scale < _DEGENERATE_SCALE_RATIO * initial_scale)
        assert self.values is not None
        alternative_start = self.loss.get_alternative_start(self.values)
        if alternative_start is not None:
            self._try_alternative_start(solver, alternative_start)

    def _update_values(self, coefficients: FloatArray, is_frozen: BoolArray) -> FloatArray:
        """Re-estimate the parameters, except in frozen groups, and return each group's relative change."""
        build_inputs = partial(build_loss_inputs, coefficients=coefficients, nuisance=self.values)
        values, change, eta_scale = self.loss.update_nuisance(self.design_matrix, build_inputs, self.values)
        if self.values is not None and is_frozen.any():
            values[is_frozen] = self.values[is_frozen]
            eta_scale[is_frozen] = self.eta_scale[is_frozen]
            change[is_frozen] = 0.0
        self.is_degenerate |= np.isnan(values).any(axis=1)
        values[self.is_degenerate] = 1.0
        eta_scale[self.is_degenerate] = 1.0
        self.values = values
        self.eta_scale = eta_scale
        return change

    def _alternate_updates(self, solver: NewtonSolver, max_updates: int) -> None:
        """Alternate between updating the parameters and the coefficients until both converge."""
        recent_scales = [self.eta_scale] * 3
        is_frozen = np.zeros(self.design_matrix.group_count, bool)
        for remaining_updates in reversed(range(max_updates)):
            coefficients = solver.iterate.coefficients + solver.iterate.newton_step.step * solver.is_converged[:, None]
            change = self._update_values(coefficients, is_frozen)
            is_pending = ~(change < _NUISANCE_TOLERANCE) & solver.is_converged & ~self.is_degenerate
            recent_scales = [*recent_scales[1:], self.eta_scale]
            is_frozen |= self.loss.detect_two_cycle(self.design_matrix, recent_scales)
            solver.replace_objective(self.build_objective(), coefficients)
            if not is_pending.any():
                return
            solver.resume_groups(is_pending)
            are_few_pending = 2 * np.count_nonzero(is_pending) + _SUBSET_OVERHEAD_GROUPS < len(is_pending)
            if remaining_updates and are_few_pending and isinstance(self.design_matrix, RandomAccessBlockSource):
                self._alternate_on_subset(solver, np.flatnonzero(is_pending), remaining_updates)
                return
        solver.is_converged &= ~is_pending

    def _alternate_on_subset(self, solver: NewtonSolver, groups: IntArray, max_updates: int) -> None:
        """Continue the alternation on a few slowly converging groups, without reading the other groups' rows."""
        assert self.values is not None
        subset = NuisanceEstimator(
            design_matrix=as_random_access(self.design_matrix).select_groups(groups),
            loss=self.loss,
            values=self.values[groups],
            eta_scale=self.eta_scale[groups],
            is_degenerate=self.is_degenerate[groups],
        )
        subset_solver = solver.select_groups(groups, subset.build_objective())
        subset._alternate_updates(subset_solver, max_updates)
        solver.assign_groups(groups, subset_solver)
        self.values[groups] = subset.values
        self.eta_scale[groups] = subset.eta_scale
        self.is_degenerate[groups] = subset.is_degenerate

    def _try_alternative_start(self, solver: NewtonSolver, start: FloatArray) -> None:
        """Solve again from the parameters `start`, and keep each group's solution of greater likelihood."""
        alternative = replace(self, values=start, is_degenerate=self.is_degenerate.copy())
        alternative_solver = replace(solver)
        alternative_solver.replace_objective(alternative.build_objective(), solver.iterate.coefficients)
        alternative_solver.resume_groups(solver.is_converged)
        alternative._alternate_updates(alternative_solver, MAX_NUISANCE_UPDATES)
        current_value = self._compute_log_likelihood(solver)
        alternative_value = alternative._compute_log_likelihood(alternative_solver)
        is_valid = alternative_solver.is_converged & ~alternative.is_degenerate
        is_better = is_valid & (alternative_value > current_value + _MIN_LOG_LIKELIHOOD_GAIN)
        assert self.values is not None
        assert alternative.values is not None
        solver.iterate = solver.iterate.replace_groups(is_better, alternative_solver.iterate)
        self.values = np.where(is_better[:, None], alternative.values, self.values)

    def _compute_log_likelihood(self, solver: NewtonSolver) -> FloatArray:
        """Compute each group's log-likelihood at the coefficients of `solver`."""
        return compute_group_log_likelihood(self.design_matrix, self.loss, solver.iterate.coefficients, self.values)
