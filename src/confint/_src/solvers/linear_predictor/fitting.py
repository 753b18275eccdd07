"""One Newton fit of a `LinearPredictorLoss` to a set of rows: its starting values, rank decision and solution."""

from dataclasses import dataclass

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.products import accumulate_gram, accumulate_weighted_sum
from confint._src.losses.base import LinearPredictorLoss, NuisanceLoss
from confint._src.solvers.linear_predictor.nuisance import NuisanceEstimator
from confint._src.solvers.linear_predictor.objective import LinearPredictorObjective
from confint._src.solvers.newton import NewtonSolver
from confint._src.solvers.preconditioning import Preconditioner, check_column_range, compute_newton_step
from confint._src.solvers.rank import needs_basis, orthogonalize_design
from confint._src.solvers.solution import ModelSolution, compute_leverage_tolerance

_START_RIDGE = 1e-9
_MIN_RELATIVE_ERROR = 4 * EPSILON
_SCORE_TOLERANCE_FACTOR = 16

_NOT_CONVERGED = DiagnosticType(
    "not_converged",
    Severity.NOT_CONVERGED,
    "the solver did not converge, as the loss is nearly flat in some direction. Use fewer terms, or check for extreme "
    "values",
)


@dataclass
class LinearPredictorFit:
    """A fit in progress.

    Attributes:
        design_matrix: The design matrix, in the coordinates of `preconditioner`.
        loss: The loss to minimize.
        preconditioner: The centering, change of basis and rank decision.
        solver: The solver for the coefficients.
        nuisance_estimator: The estimator of the loss's nuisance parameters, if it has any.
    """

    design_matrix: BlockSource
    loss: LinearPredictorLoss
    preconditioner: Preconditioner
    solver: NewtonSolver
    nuisance_estimator: NuisanceEstimator | None

    def build_solution(self) -> ModelSolution:
        """Converge any nuisance parameters and build the solution, with a failure for each unconverged group."""
        estimator = self.nuisance_estimator
        if estimator is not None:
            estimator.converge_jointly(self.solver)
        failures = dict.fromkeys((~self.solver.is_solved).nonzero()[0].tolist(), _NOT_CONVERGED())
        if estimator is not None:
            failures |= dict.fromkeys(
                np.flatnonzero(estimator.is_degenerate).tolist(), estimator.loss.degenerate_failure
            )
        point = self.solver.iterate
        newton = point.newton_step
        relative_error = _MIN_RELATIVE_ERROR + EPSILON * newton.max_variance_inflation
        if failures:
            failed_groups = list(failures)
            newton.whitening_matrix[failed_groups] = 0.0
            newton.step[failed_groups] = 0.0
            point.coefficients[failed_groups] = 0.0
            relative_error[failed_groups] = _MIN_RELATIVE_ERROR
        score_error = np.sqrt(newton.decrement) + relative_error * np.sqrt(np.abs(point.value))
        assert point.evaluation.total_weight is not None
        return ModelSolution(
            loss=self.loss,
            attached_design_matrix=self.design_matrix,
            preconditioner=self.preconditioner,
            working_coefficients=point.coefficients,
            whitening_matrix=newton.whitening_matrix,
            term_coefficients=self.preconditioner.compute_term_coefficients(point.coefficients + newton.step),
            n=self.design_matrix.compute_sample_sizes(),
            total_weight=point.evaluation.total_weight,
            loss_value=point.value - newton.decrement / 2,
            leverage_tolerance=compute_leverage_tolerance(relative_error),
            score_tolerance=_SCORE_TOLERANCE_FACTOR * score_error,
            is_perfect_fit=np.zeros(len(score_error), bool),
            failures=failures,
            nuisance=None if estimator is None else estimator.values,
        )


def start_preconditioned_fit(rows: BlockSource, loss: LinearPredictorLoss) -> LinearPredictorFit:
    """Center the columns and start a fit. If the first Hessian is ill-conditioned, orthogonalize and start again."""
    if rows.design.has_intercept:
        rows = rows.center_columns(outcome=loss.is_location_equivariant)
    fit = start_fit(rows, loss, Preconditioner.from_design_matrix(rows))
    iterate = fit.solver.iterate
    check_column_range(rows, iterate.evaluation.hessian)
    if not needs_basis(fit.preconditioner, iterate.evaluation.hessian, iterate.newton_step):
        return fit
    rows, preconditioner = orthogonalize_design(rows, fit.preconditioner)
    return start_fit(rows, loss, preconditioner)


def start_fit(rows: BlockSource, loss: LinearPredictorLoss, preconditioner: Preconditioner) -> LinearPredictorFit:
    """Start a fit from the estimate for a sixteenth of a large sample, and otherwise from the best constant."""
    objective = LinearPredictorObjective(rows, loss)
    warm_start_solver = _solve_subsample(objective, preconditioner)
    if warm_start_solver is None:
        start = _fit_constant_predictor(rows, loss, preconditioner.is_unaliased)
    else:
        start = warm_start_solver.iterate.coefficients
    estimator = None
    if isinstance(loss, NuisanceLoss):
        estimator = NuisanceEstimator.from_start(rows, loss, start)
        objective = estimator.build_objective()
        warm_start_solver = None  # with other nuisance parameters, its objective cannot correct the first step
    solver = NewtonSolver.from_start(objective, start, preconditioner.is_unaliased)
    solver.warm_start_solver = warm_start_solver
    return LinearPredictorFit(rows, loss, preconditioner, solver, estimator)


def _solve_subsample(objective: LinearPredictorObjective, preconditioner: Preconditioner) -> NewtonSolver | None:
    """Solve a subsample to the precision of a starting value. Return None if there is none, or it diverges."""
    subsample = objective.select_subsample()
    if subsample is None:
        return None
    solver = start_fit(subsample.design_matrix, subsample.loss, preconditioner).solver
    solver.run_iterations(stop_on_divergence=True, is_warm_start=True)
    return solver if solver.is_converged[0] else None


def _fit_constant_predictor(rows: BlockSource, loss: LinearPredictorLoss, is_unaliased: BoolArray) -> FloatArray:
    """Compute the coefficients whose eta is closest, in least squares, to the loss's constant starting value."""
    start = np.zeros((rows.group_count, rows.coefficient_count))
    means = rows.compute_means()
    target_eta = loss.compute_initial_eta(means[:, rows.coefficient_count :])
    target_eta = np.where(np.isfinite(target_eta), target_eta, 0.0)
    if rows.design.has_intercept and not rows.has_offset:
        start[:, 0] = np.where(np.abs(means[:, 0]) > 0, target_eta / means[:, 0], 0.0)
        return start

    def accumulate_block(block: DesignBlock, sums: FloatArray, hessians: FloatArray) -> None:
        """Add one block to the normal equations."""
        response = block.expand_to_rows(target_eta) - (0.0 if block.offset is None else block.offset)
        accumulate_weighted_sum(block.x, block.weights * response, block.segments, sums)
        accumulate_gram(block.x, block.weights, block.segments, hessians)

    sums, hessians = rows.reduce_blocks(
        accumulate_block, (rows.coefficient_count,), (rows.coefficient_count, rows.coefficient_count)
    )
    return compute_newton_step(hessians * (1 + _START_RIDGE * np.eye(rows.coefficient_count)), -sums, is_unaliased).step
