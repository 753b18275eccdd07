"""Two-stage least squares, computed as least squares on the first stage's fitted values.

The outcome of that regression is y minus the first-stage residuals times their coefficients. This leaves the estimates
unchanged and makes the residuals the structural ones, so every covariance estimator applies without modification.
"""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import InvalidInputError, format_count, format_list
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.losses.squared import SquaredLoss
from confint._src.solvers.problem import EstimationProblem
from confint._src.solvers.solution import ModelSolution
from confint._src.solvers.within import solve_within_least_squares

_TOO_MANY_INSTRUMENTS = DiagnosticType(
    "too_many_instruments", Severity.NOT_ESTIMABLE, "there are no more rows than instruments and other terms. Use fewer"
)


def solve_two_stage_least_squares(problem: EstimationProblem) -> ModelSolution:
    """Fit two-stage least squares.

    Returns:
        A solution whose `stages` are regressions on the instruments. The first has the structural residual as its
        outcome. Two follow for each endogenous column: one of that column with the other endogenous columns partialled
        out, and one of a sum of both residuals, which gives their covariance.

    Raises:
        InvalidInputError: If there is no endogenous column, or fewer instruments than endogenous columns.
    """
    rows = as_random_access(problem.design_matrix)
    builder = rows.builder
    design = builder.design
    frame = builder.frame
    assert design.first_stage is not None
    endogenous_indices = range(design.exogenous_count, rows.coefficient_count)
    instrument_count = len(design.first_stage.names) - design.exogenous_count
    if not 0 < len(endogenous_indices) <= instrument_count:
        raise InvalidInputError(
            f"The model has {format_count(len(endogenous_indices), 'endogenous column')} "
            f"({format_list(design.names[design.exogenous_count :])}) "
            f"and {format_count(instrument_count, 'instrument')}. "
            "It needs at least one endogenous column, and an instrument for each."
        )
    endogenous_columns = np.zeros((len(endogenous_indices), frame.size))

    def copy_endogenous_columns(block: DesignBlock) -> None:
        """Write the block's endogenous columns to their table rows."""
        endogenous_columns[..., block.row_selector] = block.x[design.exogenous_count :]

    def regress_on_instruments(outcome: FloatArray) -> ModelSolution:
        """Regress `outcome` on the first-stage design."""
        assert design.first_stage is not None
        first_stage_builder = DesignBlockBuilder(design.first_stage, frame, [outcome], rows.row_indices)
        return solve_within_least_squares(rows.replace_builder(first_stage_builder), SquaredLoss())

    def expand_to_rows(group_values: FloatArray) -> FloatArray:
        """Give each row the value of its group."""
        return (
            group_values
            if rows.group_codes is None
            else frame.expand_to_all_rows(group_values[rows.group_codes], rows.row_indices)
        )

    list(rows.map_blocks(copy_endogenous_columns))
    first_stages = [regress_on_instruments(column) for column in endogenous_columns]
    first_stage_residuals = {
        index: stage.compute_residuals() for index, stage in zip(endogenous_indices, first_stages, strict=True)
    }

    def fit_second_stage(outcome: FloatArray) -> ModelSolution:
        """Regress `outcome` on the exogenous columns and the first stage's fitted values."""
        return solve_within_least_squares(
            replace(rows, builder=builder.replace_outcomes(outcomes=[outcome], subtrahends=first_stage_residuals)),
            problem.loss,
        )

    def combine_endogenous_columns(weights: FloatArray) -> FloatArray:
        """Sum the endogenous columns with `weights`, which has one row per group."""
        pairs = zip(endogenous_columns, weights.T, strict=True)
        return np.asarray(np.sum([column * expand_to_rows(weight) for column, weight in pairs], axis=0))

    estimates = fit_second_stage(builder.outcomes[0]).term_coefficients
    corrections = (values * expand_to_rows(estimates[:, index]) for index, values in first_stage_residuals.items())
    solution = fit_second_stage(builder.outcomes[0] - sum(corrections))
    if len(first_stages) > 1:
        first_stages = [
            regress_on_instruments(combine_endogenous_columns(weights))
            for weights in _compute_partialling_weights(solution, design.exogenous_count)
        ]

    residuals = solution.compute_residuals()
    stages = [regress_on_instruments(residuals)]
    for stage in first_stages:
        stage_residuals = (
            first_stage_residuals[endogenous_indices[0]] if len(first_stages) == 1 else stage.compute_residuals()
        )
        scale_ratio = compute_residual_scale_ratio(solution, stage)
        stages += [stage, regress_on_instruments(residuals + stage_residuals * expand_to_rows(scale_ratio))]
    failures = dict.fromkeys(
        np.flatnonzero(first_stages[0].df_residual <= 0).tolist(),
        _TOO_MANY_INSTRUMENTS(),
    )
    return replace(solution, stages=tuple(stages), null_loss_value=None, failures=failures)


def _compute_partialling_weights(solution: ModelSolution, exogenous_count: int) -> FloatArray:
    """Compute the weights that subtract from each endogenous column its two-stage fit on the other ones.

    Returns:
        An array of shape (e, K, e), for e endogenous columns and K groups.
    """
    contrasts = solution.whitened_term_contrasts[:, exogenous_count:]
    inverse_gram = contrasts @ contrasts.swapaxes(1, 2)
    return np.nan_to_num(inverse_gram / inverse_gram.diagonal(axis1=1, axis2=2)[:, :, None]).swapaxes(0, 1)


def compute_residual_scale_ratio(model: ModelSolution, first_stage: ModelSolution) -> FloatArray:
    """Compute the factor that scales the first-stage residuals to the norm of the model's; 1 if either norm is 0."""
    return np.where(
        (model.loss_value > 0) & (first_stage.loss_value > 0), np.sqrt(model.loss_value / first_stage.loss_value), 1.0
    )
