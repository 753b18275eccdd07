"""The within estimator: least squares on columns from which the absorbed fixed effects are subtracted."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource, as_random_access
from confint._src.blocks.levels import DemeanedBlockBuilder, FixedEffectLevels
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.losses.base import Loss
from confint._src.losses.squared import SquaredLoss
from confint._src.solvers import least_squares
from confint._src.solvers.absorbed import FixedEffectsFit
from confint._src.solvers.effects import compute_fixed_effect_rank, fit_level_coefficients
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.solution import ModelSolution


def solve_linear_regression(problem: EstimationProblem) -> ModelSolution:
    """Solve a problem whose loss is the squared error. This is the `Solver` of `solve_within_least_squares`."""
    return solve_within_least_squares(problem.design_matrix, problem.loss)


def solve_within_least_squares(rows: BlockSource, loss: Loss) -> ModelSolution:
    """Solve least squares, absorbing the formula's fixed effects if it has any."""
    factors = rows.design.formula.absorbed_factors
    if not factors:
        return least_squares.solve_least_squares(rows, loss)
    rows = as_random_access(rows)
    solution = attach_absorbed_rank(solve_demeaned(rows, loss, FixedEffectLevels.from_design_matrix(rows, factors)))
    return replace(solution, null_loss_value=_compute_null_loss(rows))


def _compute_null_loss(rows: RandomAccessBlockSource) -> FloatArray:
    """Compute the minimum loss of the intercept-only model, from the outcome only."""
    intercept_builder = DesignBlockBuilder(
        DesignInfo(INTERCEPT_ONLY_FORMULA), rows.builder.frame, rows.builder.outcomes, rows.row_indices
    )
    return least_squares.solve_least_squares(rows.replace_builder(intercept_builder), SquaredLoss()).loss_value


def count_unabsorbed_columns(rows: RandomAccessBlockSource, design: DesignInfo, frame: ModelFrame) -> int:
    """Count the columns of another `design` that are unaliased after absorbing its factors, in one group's rows."""
    rows = rows.replace_builder(DesignBlockBuilder(design, frame, rows.builder.outcomes[:1], rows.row_indices))
    levels = FixedEffectLevels.from_design_matrix(rows, design.formula.absorbed_factors)
    return int(solve_demeaned(rows, SquaredLoss(), levels).preconditioner.is_unaliased.sum())


def solve_demeaned(rows: RandomAccessBlockSource, loss: Loss, levels: FixedEffectLevels) -> ModelSolution:
    """Regress the demeaned outcome on the demeaned regressors. The rank of the fixed effects is left at zero."""
    effects = fit_level_coefficients(rows, levels, rows.coefficient_count + 1)
    builder = DemeanedBlockBuilder(rows.builder, levels.codes, effects.values, rows.coefficient_count + 1)
    regressor_errors = effects.column_tolerances[:, :-1]
    builder.column_tolerances = regressor_errors
    solution = least_squares.solve_least_squares(replace(rows, builder=builder), loss)
    propagated_error = (regressor_errors * np.abs(solution.term_coefficients)).sum(axis=1)
    residual_error = effects.column_tolerances[:, -1] + propagated_error
    is_perfect_fit = solution.is_perfect_fit | (2 * solution.loss_value <= residual_error**2)
    absorbed = FixedEffectsFit(
        levels=levels, level_coefficients=effects, rank=np.zeros(rows.group_count), is_rank_exact=True, components=None
    )
    minimum = np.where(is_perfect_fit, 0.0, solution.loss_value)
    return replace(solution, fixed_effects=absorbed, is_perfect_fit=is_perfect_fit, loss_value=minimum)


def attach_absorbed_rank(solution: ModelSolution) -> ModelSolution:
    """Return a copy with the rank and the connected components of the fixed effects."""
    assert solution.fixed_effects is not None
    levels = solution.fixed_effects.levels
    rows = as_random_access(solution.design_matrix)
    components = levels.find_components(0, 1, rows.row_indices) if len(levels.factors) > 1 else None
    rank, is_exact = compute_fixed_effect_rank(levels, rows.row_indices, rows.group_count, components)
    return replace(
        solution,
        fixed_effects=replace(solution.fixed_effects, rank=rank, is_rank_exact=is_exact, components=components),
    )
