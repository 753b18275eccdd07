"""The solvers for a `ParametricLoss`: a trust region for a loss, and a root finder for estimating equations."""

import contextlib
from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import InferenceError
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.losses.base import ParametricLoss
from confint._src.solvers.parametric.continuity import build_probe_direction
from confint._src.solvers.parametric.minimum_checks import verify_minimum
from confint._src.solvers.parametric.objective import ParametricObjective, select_representative_rows
from confint._src.solvers.parametric.root_checks import verify_root
from confint._src.solvers.preconditioning import Preconditioner
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.quadratic_model import build_model
from confint._src.solvers.root_finding import find_root
from confint._src.solvers.solution import ModelSolution
from confint._src.solvers.trust_region import TrustRegionIterate, minimize_by_trust_region

# Convergence. A step tolerance is in standard errors.
_MAX_ROWS_FOR_FIXED_TOLERANCE = 10_000
_MINIMUM_STEP_TOLERANCE = 1e-15**0.5
_ROOT_STEP_TOLERANCE = 1e-9
_CURVATURE_TOLERANCE = 1e-8

# Restarts.
_START_PERTURBATION = 1e-9
_MIN_RESTART_GAIN = 1e-12  # relative to the value's magnitude
_RESTART_MAX_RELATIVE_STEP = 0.5
_CONSTANT_LOSS_MARGIN = 1e-9

# The tolerances of the solution.
_LEVERAGE_TOLERANCE = 1e-8
_REMAINING_STEP_FACTOR = 4
_SCORE_ROUNDING = 1e-16  # relative to the scaled parameters
_MIN_ROOT_SCORE_TOLERANCE = 1e-9  # in standard errors

_LOCAL_MINIMUM = DiagnosticType(
    "local_minimum",
    Severity.WARNING,
    "The curve fits worse than a constant, so this may be only a local minimum. Try another start.",
)


def solve_parametric_loss(problem: EstimationProblem) -> ModelSolution:
    """Minimize the loss from its starting values, restarting if the result is suspect, and verify the minimum."""
    objective = _prepare_objective(problem)
    iterate, warnings = _minimize_with_restarts(objective)
    minimum = verify_minimum(objective, iterate)
    evaluation = minimum.evaluation
    model = minimum.model
    has_zero_loss = minimum.is_perfect_fit and objective.loss.is_least_squares
    solution = _build_solution(
        problem,
        objective,
        theta=minimum.theta,
        basis=model.basis,
        step=-model.basis @ model.score,
        loss_value=0.0 if has_zero_loss else evaluation.value - minimum.score_norm**2 / 2,
        score_tolerance=_REMAINING_STEP_FACTOR * minimum.score_norm + _SCORE_ROUNDING * minimum.theta_norm,
    )
    information_model = build_model(evaluation, evaluation.information, minimum.theta, model.evaluation_basis)
    return replace(
        solution,
        classical_whitening_matrix=np.ascontiguousarray(information_model.basis.T[None]),
        is_perfect_fit=np.array([minimum.is_perfect_fit]),
        has_rank_one_hessians=evaluation.has_rank_one_hessians,
        warnings=warnings,
    )


def solve_estimating_equations(problem: EstimationProblem) -> ModelSolution:
    """Find a root of the summed estimating equations and verify it."""
    objective = _prepare_objective(problem)
    tolerance = _select_step_tolerance(objective, _ROOT_STEP_TOLERANCE)
    root = verify_root(objective, find_root(objective, objective.loss.start, tolerance))
    remaining_step = float(np.abs(root.step / root.scales).max())
    solution = _build_solution(
        problem,
        objective,
        theta=root.theta,
        basis=np.diag(root.scales),
        step=root.step,
        loss_value=np.nan,
        score_tolerance=_MIN_ROOT_SCORE_TOLERANCE + _REMAINING_STEP_FACTOR * remaining_step,
    )
    return replace(solution, breads=root.bread[None])


def _prepare_objective(problem: EstimationProblem) -> ParametricObjective:
    """Validate the rows, and initialize the loss for them."""
    rows = problem.design_matrix
    assert isinstance(problem.loss, ParametricLoss)
    loss = problem.loss.adapt_block_size(int(rows.group_sizes[0]))
    _check_loss_index_bounds(rows, loss)
    total_weight = rows.sum_weights()
    loss = loss.initialize_for_data(select_representative_rows(rows, loss), float(total_weight[0]))
    return ParametricObjective(rows, loss, total_weight)


def _check_loss_index_bounds(rows: BlockSource, loss: ParametricLoss) -> None:
    """Run the loss's index bounds check on every row, if the loss has one."""

    def check_block(block: DesignBlock) -> None:
        """Check each slice of the block."""
        for span in loss.split_block(block):
            loss.check_index_bounds(block.outcomes[:, span])

    if loss.has_index_checks:
        for _ in rows.map_blocks(check_block):
            pass


def _select_step_tolerance(objective: ParametricObjective, small_sample_tolerance: float) -> float:
    """Select the step length, in standard errors, below which the last step is added without another evaluation.

    In a large sample, it is the length that would change the curvature by about 1e-8.
    """
    if objective.row_count > _MAX_ROWS_FOR_FIXED_TOLERANCE:
        return _CURVATURE_TOLERANCE * float(np.sqrt(objective.row_count))
    return small_sample_tolerance


def _minimize_with_restarts(objective: ParametricObjective) -> tuple[TrustRegionIterate, dict[int, Diagnostic]]:
    """Run the trust region, again if its result is suspect, and return the best iterate with any warning."""
    loss = objective.loss
    tolerance = _select_step_tolerance(objective, _MINIMUM_STEP_TOLERANCE) ** 2
    best = minimize_by_trust_region(objective, loss.start, loss.basis, tolerance)
    if loss.may_be_nonsmooth and np.array_equal(best.theta, loss.start):
        # Non-differentiable terms that cancel, as in max(z, 0) + log1p(exp(-|z|)), give wrong derivatives at z = 0.
        magnitudes = np.where(loss.start == 0, 1.0, loss.start)
        start = loss.start + _START_PERTURBATION * build_probe_direction(len(loss.start)) * magnitudes
        with contextlib.suppress(InferenceError):  # the loss is undefined at the perturbed start
            restart = minimize_by_trust_region(objective, start, loss.basis, tolerance)
            if restart.evaluation.value < best.evaluation.value - _MIN_RESTART_GAIN * best.evaluation.value_magnitude:
                best = restart
    if not loss.is_least_squares:
        return best, {}
    constant_loss = _compute_constant_loss(objective.design_matrix)
    if best.evaluation.value > constant_loss:  # a long step may have crossed a pole
        restart = minimize_by_trust_region(objective, loss.start, loss.basis, tolerance, _RESTART_MAX_RELATIVE_STEP)
        if restart.evaluation.value < best.evaluation.value:
            best = restart
    return best, {0: _LOCAL_MINIMUM()} if best.evaluation.value > constant_loss else {}


def _compute_constant_loss(rows: BlockSource) -> float:
    """Compute the squared-error loss of the outcome's mean, with a margin for rounding error."""
    mean = rows.compute_means()[0, -1]
    sum_of_squares = float(sum(rows.map_blocks(lambda block: block.weights @ (block.outcomes[-1] - mean) ** 2)))
    return sum_of_squares / 2 * (1 + _CONSTANT_LOSS_MARGIN)


def _build_solution(
    problem: EstimationProblem,
    objective: ParametricObjective,
    *,
    theta: FloatArray,
    basis: FloatArray,
    step: FloatArray,
    loss_value: float,
    score_tolerance: float,
) -> ModelSolution:
    """Build the solution of one group, whose estimate is theta + step.

    `score_tolerance` is the distance of the summed scores from zero, in the coordinates of `basis`.
    """
    parameter_count = len(theta)
    preconditioner = Preconditioner(
        centers=np.zeros((1, parameter_count)),
        response_centers=np.zeros(1),
        is_unaliased=np.ones((1, parameter_count), bool),
    )
    return ModelSolution(
        loss=objective.loss,
        attached_design_matrix=objective.design_matrix,
        preconditioner=preconditioner,
        working_coefficients=theta[None],
        whitening_matrix=np.ascontiguousarray(basis.T[None]),
        term_coefficients=(theta + step)[None],
        n=problem.sample_sizes,
        total_weight=objective.total_weight,
        loss_value=np.array([loss_value]),
        leverage_tolerance=np.full(1, _LEVERAGE_TOLERANCE),
        score_tolerance=np.array([score_tolerance]),
        is_perfect_fit=np.zeros(1, bool),
    )
