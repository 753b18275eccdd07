"""The solver for a `LinearPredictorLoss`: Newton's method, and a refit without the rows that are separated."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import BoolArray
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.losses.base import LinearPredictorLoss
from confint._src.solvers.linear_predictor.fitting import LinearPredictorFit, start_fit, start_preconditioned_fit
from confint._src.solvers.linear_predictor.separation import SeparationDetector
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.rank import orthogonalize_design
from confint._src.solvers.solution import ModelSolution


def solve_linear_predictor_loss(problem: EstimationProblem) -> ModelSolution:
    """Run Newton's method, and test the groups that do not converge quickly for separation."""
    loss = problem.loss
    assert isinstance(loss, LinearPredictorLoss)
    fit = start_preconditioned_fit(problem.design_matrix, loss)
    rows = fit.design_matrix
    solver = fit.solver
    initial_whitening = solver.iterate.newton_step.whitening_matrix.copy()
    is_solvable = problem.find_solvable_groups()
    solver.is_active &= is_solvable
    solver.run_iterations(stop_on_divergence=True)
    unconverged_groups = (~solver.is_converged & is_solvable).nonzero()[0].tolist()
    if unconverged_groups and loss.get_recession_direction(np.zeros((rows.outcome_count, 0))) is not None:
        detectors = {
            group: SeparationDetector(
                rows.select_group(group),
                loss,
                initial_whitening[group : group + 1],
                fit.preconditioner.estimate_basis_error(group),
            )
            for group in unconverged_groups
        }
        separated_count = sum(detector.find_separating_direction() for detector in detectors.values())
        if separated_count:
            return _solve_without_separated_rows(fit, detectors)
    if unconverged_groups:
        solver.is_active[unconverged_groups] = True
        solver.run_iterations()
    return fit.build_solution()


def _solve_without_separated_rows(fit: LinearPredictorFit, detectors: dict[int, SeparationDetector]) -> ModelSolution:
    """Refit without the rows that `detectors`, one for each unconverged group, have separated.

    In the limit, separated rows are fitted perfectly and contribute nothing. The other rows determine the terms that
    remain estimable, and the solution's `separation_limits` give the direction in which each other term diverges.
    """
    rows = fit.design_matrix
    original = fit.preconditioner

    def mark_separated(chunk: RandomAccessBlockSource) -> BoolArray:
        """Build the mask of the chunk's separated rows."""
        is_separated = np.zeros(chunk.builder.size, bool)
        for group, detector in detectors.items():
            for row_indices in chunk.select_group(group).map_blocks(detector.find_separated_rows):
                is_separated[row_indices] = True
        return is_separated

    remaining_rows, reduced = orthogonalize_design(rows.drop_rows(mark_separated), original)
    reduced_fit = start_fit(remaining_rows, fit.loss, reduced)
    reduced_fit.solver.run_iterations()
    limits = np.zeros(original.is_unaliased.shape)
    # Aliases that are computed through a change of basis lose too many digits to define a subspace.
    has_no_basis = original.bases is None and reduced.bases is None
    separated_rows = rows.drop_rows(lambda chunk: ~mark_separated(chunk)) if has_no_basis else None
    for group, detector in detectors.items():
        is_nonestimable = reduced.find_nonestimable_terms(group, original.is_unaliased[group])
        if not is_nonestimable.any():
            continue
        if separated_rows is not None and reduced.aliases is not None:
            null_space = reduced.aliases[group, original.is_unaliased[group] & ~reduced.is_unaliased[group]]
            detector = detector.restrict_to_subspace(separated_rows.select_group(group), null_space)
        contrasts = original.select_groups(group).compute_term_contrasts(detector.whitening_matrix)[0]
        limits[group, is_nonestimable] = detector.compute_limits(contrasts[is_nonestimable])
    return replace(reduced_fit.build_solution(), separation_limits=limits)
