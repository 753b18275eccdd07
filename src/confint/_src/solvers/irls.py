"""Iteratively reweighted least squares for a `LinearPredictorLoss` with absorbed fixed effects.

With g and h a row's gradient and curvature in eta, each Newton step is the within regression of the working outcome
eta - offset - g / h with weights h. The curvature must be positive, and the loss must have no nuisance parameters.

Arrays over rows have the length n of the table, including the rows that are not used.
"""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.errors import ConvergenceError, NotEstimableError
from confint._src.blocks.block_source import RandomAccessBlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.blocks.levels import DemeanedBlockBuilder, FixedEffectLevels
from confint._src.columns.groups import select_indexed_rows
from confint._src.kernels.threads import parallel_map_slices
from confint._src.losses.base import LinearPredictorLoss, LossInputs
from confint._src.losses.squared import SquaredLoss
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.solution import NO_NUISANCE, ModelSolution, evaluate_row_loss_terms
from confint._src.solvers.step_control import backtrack_step, is_nonincreasing
from confint._src.solvers.within import attach_absorbed_rank, solve_demeaned

MAX_ITERATIONS = 200
_BACKTRACKING_DIVISOR = 2
_MIN_STEP_SIZE = 2.0**-30
_LOSS_RELATIVE_TOLERANCE = 1e-10
_ETA_TOLERANCE = 1e-7
_ETA_TOLERANCE_BEFORE_DROPPING = 1e-3  # applies when separated rows will be dropped and the fit repeated
_START_MEAN_FRACTION = 0.5  # added to each outcome, so that one on the boundary of the support has a finite eta
_NEGLIGIBLE_CURVATURE_RATIO = 1e-7  # relative to the curvature at the best constant
_DIVERGENT_ETA_STEP = 0.5  # along the row's recession direction
_SCORE_RELATIVE_TOLERANCE = 1e-9
_ROWS_PER_SLICE = 2**15
_COST_PER_ROW = 10


class _TableColumns(NamedTuple):
    """The inputs of the loss for every row of the table.

    Attributes:
        outcomes: Shape (outcome count, n), and zero in unused rows.
        offset: Shape (n,), and zero in unused rows.
        recession_directions: See `LinearPredictorLoss.get_recession_direction`. Shape (n,).
    """

    outcomes: FloatArray
    offset: FloatArray
    recession_directions: FloatArray

    @staticmethod
    def from_design_matrix(rows: RandomAccessBlockSource, loss: LinearPredictorLoss) -> "_TableColumns":
        """Copy the outcomes and the offset of the used rows."""
        frame = rows.builder.frame
        used_rows = _get_row_selector(rows)
        outcomes = np.zeros((rows.outcome_count, frame.size))
        for target, source in zip(outcomes, rows.builder.outcomes, strict=True):
            target[used_rows] = select_indexed_rows(source, rows.row_indices)
        offset = np.zeros(frame.size)
        if frame.offset is not None:
            offset[used_rows] = select_indexed_rows(frame.offset, rows.row_indices)
        directions = loss.get_recession_direction(outcomes)
        return _TableColumns(outcomes, offset, np.zeros(frame.size) if directions is None else directions)

    def compute_outcome_means(self, rows: RandomAccessBlockSource) -> FloatArray:
        """Compute the unweighted mean of each outcome over `rows`, of shape (outcome count, 1)."""
        return np.array([[select_indexed_rows(outcome, rows.row_indices).mean()] for outcome in self.outcomes])


class _WorkingResponse(NamedTuple):
    """The weighted least squares problem whose solution is the Newton step from `eta`. Arrays have shape (n,).

    Attributes:
        eta: The linear predictor.
        outcome: The working outcome.
        weights: The working weights.
        is_saturated: Whether the row is so far along its recession direction that its curvature is negligible.
    """

    eta: FloatArray
    outcome: FloatArray
    weights: FloatArray
    is_saturated: BoolArray


class _IrlsResult(NamedTuple):
    """The last two within regressions, the final eta, and the mask of the rows in which eta diverges."""

    fit: ModelSolution
    previous_fit: ModelSolution
    eta: FloatArray
    is_diverging: BoolArray


def solve_within_likelihood(problem: EstimationProblem) -> ModelSolution:
    """Minimize the loss with absorbed fixed effects.

    Rows whose eta can diverge along their recession direction are fitted perfectly in the limit, and are dropped.

    Raises:
        NotEstimableError: If that drops every row.
        ConvergenceError: If the iteration does not converge.
    """
    rows = as_random_access(problem.design_matrix)
    loss = problem.loss
    assert isinstance(loss, LinearPredictorLoss)
    factors = rows.design.formula.absorbed_factors
    columns = _TableColumns.from_design_matrix(rows, loss)
    is_separated = _find_rows_separated_by_factors(
        rows, FixedEffectLevels.from_design_matrix(rows, factors), columns.recession_directions
    )
    eta = loss.compute_initial_eta((columns.outcomes + _START_MEAN_FRACTION * columns.compute_outcome_means(rows)).T)
    divergence_direction = np.zeros((rows.group_count, rows.coefficient_count))
    initial_fit = None
    while True:
        if is_separated.any():
            rows = rows.drop_rows(lambda _, mask=is_separated: mask)  # type: ignore[misc]
        if not rows.group_sizes.any():
            raise NotEstimableError(
                "The absorbed effects fit every row perfectly, as when the outcome is 0 in every row, so no "
                "coefficient can be estimated. Check the outcome, or absorb fewer factors."
            )
        result = _IrlsSolver.from_design_matrix(rows, loss, columns).run_iterations(eta)
        initial_fit = initial_fit or result.previous_fit
        eta = result.eta
        is_separated = result.is_diverging
        if not is_separated.any():
            break
        last_step = result.fit.term_coefficients - result.previous_fit.term_coefficients
        divergence_direction = np.where(divergence_direction == 0, last_step, divergence_direction)

    is_nonestimable = np.array(
        [
            result.fit.preconditioner.find_nonestimable_terms(group, was_unaliased)
            for group, was_unaliased in enumerate(initial_fit.preconditioner.is_unaliased)
        ]
    )
    limits = np.where(is_nonestimable, np.sign(divergence_direction) * np.inf, 0.0) if is_nonestimable.any() else None
    return _build_solution(rows, loss, result.fit, columns.offset, limits)


def _build_solution(
    rows: RandomAccessBlockSource,
    loss: LinearPredictorLoss,
    fit: ModelSolution,
    offset: FloatArray,
    separation_limits: FloatArray | None,
) -> ModelSolution:
    """Convert the last within regression to a solution of `loss`, with the fixed effects in its offset."""
    assert fit.fixed_effects is not None
    codes = fit.fixed_effects.levels.codes
    effects = fit.fixed_effects.level_coefficients.values
    total_offset = offset + effects[codes, rows.coefficient_count].sum(axis=0)
    builder = DemeanedBlockBuilder(
        rows.builder.replace_outcomes(offset=total_offset), codes, effects, rows.coefficient_count
    )
    fitted_rows = as_random_access(fit.design_matrix)
    builder.absorption_weights = fitted_rows.builder.weights
    solution = replace(
        fit,
        loss=loss,
        attached_design_matrix=replace(fitted_rows, builder=builder),
        total_weight=rows.sum_weights(),
        loss_value=np.full(rows.group_count, np.nan),
        null_loss_value=None,
        score_tolerance=fit.score_tolerance + _SCORE_RELATIVE_TOLERANCE * np.sqrt(fit.loss_value),
        separation_limits=separation_limits,
        is_perfect_fit=np.zeros(rows.group_count, bool),
    )
    return attach_absorbed_rank(solution)


def _get_row_selector(rows: RandomAccessBlockSource) -> IntArray | slice:
    """Get the index of the used rows in an array over the table."""
    return slice(None) if rows.row_indices is None else rows.row_indices


def _find_rows_separated_by_factors(
    rows: RandomAccessBlockSource, levels: FixedEffectLevels, recession_directions: FloatArray
) -> BoolArray:
    """Find the rows whose eta the effects of one or two factors can drive to infinity at no cost in any other row.

    With effects a_i + b_j, a row without a recession direction fixes a_i = -b_j. A row with direction -1 requires
    a_i <= -b_j, and one with +1 the reverse. So merge the levels that the fixed rows connect, and draw an arc for each
    inequality. It can be strict, which separates its row, exactly if its arc is on no cycle: its endpoints are in
    different strongly connected components.

    Returns:
        A mask of shape (n,).
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_indices = np.arange(len(recession_directions)) if rows.row_indices is None else rows.row_indices
    is_fixed = recession_directions[row_indices] == 0
    fixed_rows = row_indices[is_fixed]
    free_rows = row_indices[~is_fixed]
    level_count = int(levels.factor_offsets[-1])

    # One factor separates the rows of a level if all of them have the same recession direction.
    is_increasing = recession_directions[free_rows] > 0
    has_direction = np.zeros((3, level_count), bool)
    for has_rows, indices in zip(
        has_direction, (fixed_rows, free_rows[is_increasing], free_rows[~is_increasing]), strict=True
    ):
        has_rows[levels.codes[:, indices]] = True
    has_fixed, has_increasing, has_decreasing = has_direction
    is_bounded = has_fixed | (has_increasing & has_decreasing)
    is_separated = np.zeros(len(recession_directions), bool)
    is_separated[free_rows] = ~is_bounded[levels.codes[:, free_rows]].all(axis=0)

    for pair in itertools.combinations(range(len(levels.factors)), 2):
        free_rows = free_rows[~is_separated[free_rows]]
        if not len(free_rows):
            break
        merged_levels = levels.find_components(*pair, fixed_rows)
        first, second = (merged_levels[levels.codes[factor, free_rows]] for factor in pair)
        is_arc = first != second
        is_reversed = recession_directions[free_rows[is_arc]] > 0
        tails = np.where(is_reversed, second[is_arc], first[is_arc])
        heads = np.where(is_reversed, first[is_arc], second[is_arc])
        arcs = coo_array((np.ones(len(tails)), (tails, heads)), (level_count, level_count))
        _, components = connected_components(arcs, connection="strong")
        is_separated[free_rows] = components[first] != components[second]
    return is_separated


@dataclass(frozen=True, eq=False)
class _IrlsSolver:
    """The iteration on a fixed set of rows.

    Attributes:
        design_matrix: The design matrix, before demeaning.
        loss: The loss to minimize.
        columns: The inputs of the loss.
        levels: The levels of the absorbed factors in these rows.
        total_weights: Weight * count, of shape (n,), and zero in unused rows.
        negligible_curvature: The curvature below which a row with a recession direction is saturated.
    """

    design_matrix: RandomAccessBlockSource
    loss: LinearPredictorLoss
    columns: _TableColumns
    levels: FixedEffectLevels
    total_weights: FloatArray
    negligible_curvature: float

    @staticmethod
    def from_design_matrix(
        rows: RandomAccessBlockSource, loss: LinearPredictorLoss, columns: _TableColumns
    ) -> "_IrlsSolver":
        """Compute the levels, the weights and the curvature threshold of `rows`."""
        total_weights = np.zeros(rows.builder.size)
        total_weights[_get_row_selector(rows)] = 1.0
        for multipliers in (rows.builder.weights, rows.builder.counts):
            if multipliers is not None:
                total_weights *= np.nan_to_num(multipliers)
        means = columns.compute_outcome_means(rows)
        constant_inputs = LossInputs(means, loss.compute_initial_eta(means.T), NO_NUISANCE)
        _, _, [constant_curvature] = evaluate_row_loss_terms(loss, constant_inputs)
        return _IrlsSolver(
            design_matrix=rows,
            loss=loss,
            columns=columns,
            levels=FixedEffectLevels.from_design_matrix(rows, rows.design.formula.absorbed_factors),
            total_weights=total_weights,
            negligible_curvature=_NEGLIGIBLE_CURVATURE_RATIO * constant_curvature,
        )

    def run_iterations(self, eta: FloatArray) -> _IrlsResult:
        """Iterate from `eta` until it converges in every row that is not saturated.

        Raises:
            ConvergenceError: If that takes more than `MAX_ITERATIONS` iterations.
        """
        rows = self.design_matrix
        step = np.zeros(len(eta))
        is_diverging = np.zeros(len(eta), bool)
        previous_fit = None
        previous_value = np.inf
        for _ in range(MAX_ITERATIONS):
            working, value = self._search_line(eta, step, previous_value)
            eta = working.eta
            # The starting eta is not in the span of the model, so its loss is no bound for the first step.
            previous_value = np.inf if previous_fit is None else value
            builder = rows.builder.replace_outcomes(outcomes=[working.outcome], weights=working.weights, offset=None)
            fit = solve_demeaned(replace(rows, builder=builder), SquaredLoss(), self.levels)
            write_step = partial(self._write_step, fit, working, step, is_diverging)
            max_step = np.max(list(as_random_access(fit.design_matrix).map_blocks(write_step)))
            tolerance = _ETA_TOLERANCE_BEFORE_DROPPING if is_diverging.any() else _ETA_TOLERANCE
            if previous_fit is not None and max_step < tolerance:
                return _IrlsResult(fit=fit, previous_fit=previous_fit, eta=eta + step, is_diverging=is_diverging)
            previous_fit = fit
        raise ConvergenceError(
            f"The fit with absorbed effects did not converge in {MAX_ITERATIONS} iterations. Check for extreme values, "
            "or for levels that few rows connect."
        )

    def _search_line(self, eta: FloatArray, step: FloatArray, max_value: float) -> tuple[_WorkingResponse, float]:
        """Shorten `step` until the loss is at most `max_value`, or else as far as allowed.

        Returns:
            The working response after the step, and the summed loss there.
        """
        weights = self.design_matrix.builder.weights
        row_count = len(eta)
        working = _WorkingResponse(
            eta=np.empty(row_count),
            outcome=np.empty(row_count),
            weights=np.empty(row_count),
            is_saturated=np.empty(row_count, bool),
        )
        value = np.nan

        def evaluate_slice(step_size: float, span: slice) -> float:
            """Write the working response of the rows in `span`, and return their summed loss."""
            trial_eta = np.add(eta[span], step_size * step[span], out=working.eta[span])
            inputs = LossInputs(np.ascontiguousarray(self.columns.outcomes[:, span]), trial_eta, NO_NUISANCE)
            losses, gradients, curvatures = evaluate_row_loss_terms(self.loss, inputs)
            working.outcome[span] = trial_eta - self.columns.offset[span] - gradients / curvatures
            working.weights[span] = curvatures if weights is None else curvatures * weights[span]
            np.less(curvatures, self.negligible_curvature, out=working.is_saturated[span])
            working.is_saturated[span] &= self.columns.recession_directions[span] != 0
            return float((self.total_weights[span] * losses).sum())

        def try_step(step_size: float) -> float | None:
            """Evaluate a fraction of the step, and return None to reject it."""
            nonlocal value
            evaluate = partial(evaluate_slice, step_size)
            value = sum(parallel_map_slices(evaluate, row_count, _ROWS_PER_SLICE, _COST_PER_ROW))
            return step_size if is_nonincreasing(max_value, value, _LOSS_RELATIVE_TOLERANCE) else None

        backtrack_step(try_step, _BACKTRACKING_DIVISOR, _MIN_STEP_SIZE)
        return working, value

    def _write_step(
        self,
        fit: ModelSolution,
        working: _WorkingResponse,
        step: FloatArray,
        is_diverging: BoolArray,
        block: DesignBlock,
    ) -> float:
        """Write the block's entries of `step` and `is_diverging`, and return the largest magnitude of its step.

        The maximum excludes saturated rows, whose weights are too small to resolve their steps.
        """
        index = block.row_selector
        inputs = fit.build_loss_inputs(block)
        residuals = inputs.outcomes[0] - inputs.eta
        block_step = working.outcome[index] + self.columns.offset[index] - working.eta[index] - residuals
        step[index] = block_step
        is_saturated = working.is_saturated[index]
        outward_step = block_step * self.columns.recession_directions[index]
        is_diverging[index] = is_saturated & (outward_step > _DIVERGENT_ETA_STEP)
        return float(np.abs(block_step).max(where=~is_saturated, initial=0.0))
