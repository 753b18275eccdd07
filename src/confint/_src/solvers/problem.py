"""What a solver receives: a loss, and the groups of rows in which to minimize it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import format_count
from confint._src.base.lazy import cached_property
from confint._src.blocks.block_source import BlockSource
from confint._src.losses.base import Loss
from confint._src.solvers.solution import ModelSolution

# A solver lists a group that has no estimate in the solution's `failures`. An `InferenceError` fails every group.
Solver: TypeAlias = Callable[["EstimationProblem"], ModelSolution]

_ABSORBED_LEVELS_HINT = ", as each level after the | counts, and so does each value of a number there"

_TOO_FEW_ROWS = DiagnosticType(
    "too_few_rows",
    Severity.NOT_ESTIMABLE,
    "{rows} cannot give {estimates} and {pronoun} error. At least {min_count:,} are needed{alternative}{hint}",
)


@dataclass(frozen=True)
class EstimationProblem:
    """A loss to minimize in each group of rows.

    Attributes:
        design_matrix: The design matrix and the outcomes.
        loss: The loss to minimize.
        prefit_failures: The failure of each group that is known before solving to have no estimate.
        min_residual_df: The residual degrees of freedom below which a group fails.
        solver: The solver; None for the built-in one that suits the loss.
    """

    design_matrix: BlockSource
    loss: Loss
    prefit_failures: dict[int, Diagnostic] = field(default_factory=dict)
    min_residual_df: int = 1
    solver: Solver | None = None

    @cached_property
    def sample_sizes(self) -> FloatArray:
        """The number of observations in each group."""
        return self.design_matrix.compute_sample_sizes()

    def find_solvable_groups(self) -> BoolArray:
        """Find the groups that have enough rows and no failure in `prefit_failures`. A solver may skip the others."""
        is_solvable = self.sample_sizes >= self.design_matrix.coefficient_count + self.min_residual_df
        is_solvable[list(self.prefit_failures)] = False
        return is_solvable

    def find_data_failures(self, solution: ModelSolution) -> dict[int, Diagnostic]:
        """Find the failure of each group whose data admit no estimate, whatever its solver returned."""
        failures = dict(self.prefit_failures)
        if solution.fixed_effects is None:
            parameter_counts = np.zeros(len(self.sample_sizes)) + self.design_matrix.coefficient_count
            usable_sizes = self.sample_sizes
            hint = ""
        else:
            parameter_counts = np.maximum(solution.parameter_count, 1)
            usable_sizes = solution.n
            hint = _ABSORBED_LEVELS_HINT
        for group in (usable_sizes < parameter_counts + self.min_residual_df).nonzero()[0].tolist():
            if solution.n[group] != 0 or group not in failures:
                failures[group] = record_too_few_rows(
                    self.sample_sizes[group], int(parameter_counts[group]), self.loss, hint
                )
        return failures


def record_too_few_rows(row_count: float, parameter_count: int, loss: Loss, hint: str) -> Diagnostic:
    """Record the failure of a group with too few rows for its parameters. `hint` continues the message."""
    alternative = (
        f", or {parameter_count:,} with vcov='classical'" if loss.response_model.min_classical_residual_df == 0 else ""
    )
    pronoun = "its" if parameter_count == 1 else "their"
    return _TOO_FEW_ROWS(
        rows=format_count(row_count, "row"),
        estimates=format_count(parameter_count, "estimate"),
        pronoun=pronoun,
        min_count=parameter_count + 1,
        alternative=alternative,
        hint=hint,
    )
