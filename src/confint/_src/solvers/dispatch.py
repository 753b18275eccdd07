"""Selection and invocation of the solver of an `EstimationProblem`."""

import numpy as np

from confint._src.losses.base import LinearPredictorLoss, Loss, ParametricLoss
from confint._src.losses.robust import PinballLoss
from confint._src.solvers.irls import solve_within_likelihood
from confint._src.solvers.linear_predictor.solver import solve_linear_predictor_loss
from confint._src.solvers.parametric.solver import solve_estimating_equations, solve_parametric_loss
from confint._src.solvers.problem import EstimationProblem, Solver
from confint._src.solvers.quantile.solver import solve_quantile_regression
from confint._src.solvers.solution import ModelSolution
from confint._src.solvers.two_stage import solve_two_stage_least_squares
from confint._src.solvers.within import solve_linear_regression


def select_solver(problem: EstimationProblem) -> Solver:
    """Select the built-in solver for the problem's loss and formula."""
    loss = problem.loss
    if isinstance(loss, ParametricLoss):
        return solve_estimating_equations if loss.is_equations else solve_parametric_loss
    if isinstance(loss, PinballLoss):
        return solve_quantile_regression
    if loss.is_least_squares:
        return solve_two_stage_least_squares if loss.is_instrumented else solve_linear_regression
    if problem.design_matrix.design.formula.absorbed_factors:
        return solve_within_likelihood
    return solve_linear_predictor_loss


def can_solve_in_batches(loss: Loss) -> bool:
    """Return whether the solver of `loss` takes several groups at once, as least squares and Newton's method do."""
    return isinstance(loss, LinearPredictorLoss) and not isinstance(loss, PinballLoss)


def solve_problem(problem: EstimationProblem) -> ModelSolution:
    """Solve every group. Groups without an estimate are listed in `failures` and do not affect the others."""
    solver = problem.solver or select_solver(problem)
    with np.errstate(all="ignore"):
        solution = solver(problem)
    solution.failures.update(problem.find_data_failures(solution))
    return solution
