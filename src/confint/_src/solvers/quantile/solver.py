"""The quantile regression solution: its coefficients, and the per-row gradient and density that covariances use."""

from dataclasses import replace
from functools import partial

import numpy as np

from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import NotEstimableError
from confint._src.blocks.block_source import as_random_access
from confint._src.columns.groups import select_indexed_rows
from confint._src.kernels.threads import parallel_map_slices, serial_blas
from confint._src.losses.robust import MIN_RELATIVE_CURVATURE, PinballLoss
from confint._src.losses.squared import SquaredLoss
from confint._src.solvers import least_squares
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.quantile import densities
from confint._src.solvers.quantile.bands import PortnoyKoenkerSolver
from confint._src.solvers.quantile.interior_point import estimate_residual_scale
from confint._src.solvers.solution import ModelSolution

MIN_TAIL_ROWS_PER_TERM = 2
TAIL_COUNT_TOLERANCE = 1e-9  # absorbs the rounding error of n * min(q, 1 - q)
_MIN_LEVERAGE_TOLERANCE = 1e-7
_ROWS_PER_SLICE = 2**15
_COST_PER_ROW = 5

_TIED_QUANTILE = DiagnosticType(
    "tied_quantile",
    Severity.WARNING,
    "Many outcomes tie with the fitted quantile. The standard errors assume a density there, and may be inaccurate.",
)


def solve_quantile_regression(problem: EstimationProblem) -> ModelSolution:
    """Fit one group's quantile regression at level q = `loss.q`, with densities estimated over levels q +- h.

    Also writes the second and third outcome columns, from which the loss reads its gradient and curvature. They
    have the length of the table, so the caller allocates them once for all groups.

    Raises:
        NotEstimableError: If the outcome is fitted exactly, or the tail has too few rows for the number of terms.
    """
    rows = as_random_access(problem.design_matrix)
    loss = problem.loss
    assert isinstance(loss, PinballLoss)
    outcome_only_rows = replace(rows, builder=rows.builder.replace_outcomes(outcomes=rows.builder.outcomes[:1]))
    ols_solution = least_squares.solve_least_squares(outcome_only_rows, SquaredLoss())
    q = loss.q
    sample_size = float(ols_solution.n[0])
    rank = int(ols_solution.rank[0])
    h = densities.compute_hall_sheather_bandwidth(q, sample_size)
    if ols_solution.is_perfect_fit[0] or not rank:
        raise NotEstimableError(
            "The outcome is constant or is fitted exactly, so every quantile is the same. Check the outcome."
        )
    tail_count = sample_size * min(q, 1 - q)
    min_tail_count = MIN_TAIL_ROWS_PER_TERM * rank
    if tail_count < min_tail_count - TAIL_COUNT_TOLERANCE:
        raise NotEstimableError(
            f"q={q:g} leaves {tail_count:.3g} of {sample_size:,.0f} rows in the tail, and an interval needs "
            f"{MIN_TAIL_ROWS_PER_TERM} for each term, {min_tail_count} in all. Use a quantile nearer 0.5, fewer terms, "
            "or more rows."
        )
    with serial_blas():
        levels = [q] if loss.density == "Powell" else [q, q - h, q + h]
        fit, *adjacent_fits = PortnoyKoenkerSolver(ols_solution).fit_quantiles(levels)

    outcome = select_indexed_rows(rows.builder.outcomes[0], rows.row_indices)
    outcome_center = ols_solution.preconditioner.response_centers
    residuals = np.empty(len(outcome))
    is_interpolated = np.empty(len(outcome), bool)
    map_slices = partial(parallel_map_slices, total=len(outcome), size=_ROWS_PER_SLICE, cost=_COST_PER_ROW)
    map_slices(lambda span: np.subtract(outcome[span] - outcome_center, fit.fitted_values[span], out=residuals[span]))
    scale = estimate_residual_scale(residuals)

    def mark_interpolated(span: slice) -> None:
        """Mark the rows in `span` whose outcome ties with the fitted value."""
        np.less_equal(
            np.abs(residuals[span]),
            densities.compute_tie_tolerance(fit.fitted_values[span], scale),
            out=is_interpolated[span],
        )

    map_slices(mark_interpolated)
    candidates = []
    if adjacent_fits:
        candidates.append(
            densities.estimate_hendricks_koenker_density(
                adjacent_fits[0].fitted_values, adjacent_fits[1].fitted_values, h, scale
            )
        )
    if loss.density != "Hendricks-Koenker":
        candidates.append(densities.estimate_powell_density(ols_solution, residuals, is_interpolated, q, scale))
    compute_density = densities.select_conservative_density(ols_solution, candidates)

    def write_derivatives(span: slice) -> float:
        """Write the gradient and density of the rows in `span`, and return their largest density."""
        table_index = span if rows.row_indices is None else rows.row_indices[span]
        gradient = (residuals[span] < 0) - q
        gradient[is_interpolated[span]] = 0.5 - q
        rows.builder.outcomes[1][table_index] = gradient
        density = compute_density(span)
        rows.builder.outcomes[2][table_index] = density
        return float(density.max())

    max_density = max(map_slices(write_derivatives))
    coefficients = fit.coefficients[None]
    has_many_ties = np.count_nonzero(is_interpolated) - rank > max(2.0, 0.5 * h * len(residuals))
    return replace(
        ols_solution,
        loss=loss,
        attached_design_matrix=replace(as_random_access(ols_solution.design_matrix), builder=rows.builder),
        working_coefficients=coefficients,
        term_coefficients=ols_solution.preconditioner.compute_term_coefficients(coefficients),
        loss_value=np.full(1, np.nan),
        null_loss_value=None,
        leverage_tolerance=np.maximum(ols_solution.leverage_tolerance, _MIN_LEVERAGE_TOLERANCE),
        score_tolerance=np.zeros(1),
        warnings={0: _TIED_QUANTILE()} if has_many_ties else {},
        has_zero_curvature=np.ones((1, rows.coefficient_count), bool)
        if max_density <= MIN_RELATIVE_CURVATURE / scale
        else None,
    )
