"""The statistics of one group's fit, such as R² and the log-likelihood, and the sentences that report them."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InferenceError,
    NotEstimableError,
    UnsupportedOptionError,
    format_count,
    format_value,
)
from confint._src.losses.capabilities import CurvatureType
from confint._src.model import statistics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.selection import EstimateSelection
from confint._src.report.numbers import format_to_precision
from confint._src.solvers.solution import ModelSolution


@dataclass(frozen=True)
class GroupFit:
    """The fit of one group, which has a solution.

    Attributes:
        model: The fitted model of all groups.
        group_index: The index of the group.
    """

    model: FittedModel
    group_index: int

    @staticmethod
    def from_selection(selection: EstimateSelection, operation_name: str) -> "GroupFit":
        """Return the fit of the selected group, or of the only group. `operation_name` appears in error messages.

        Raises:
            UnsupportedOptionError: If the table has no model, or has several groups of which none is selected.
            NotEstimableError: If the group's fit failed.
        """
        table = selection.table
        model = table.require_model(operation_name)
        if selection.is_grouped:
            first_label = format_value(table.metadata.get_group_label(0))
            raise UnsupportedOptionError(
                f"Each group has its own {operation_name}. Select a group, as in fit[{first_label}].{operation_name}."
            )
        group_index = selection.group_index or 0
        if group_index in table.interval_result.failures:
            label = format_value(table.metadata.get_group_label(group_index))
            raise NotEstimableError(f"Group {label} has no {operation_name}, because its fit failed. See its notes.")
        return GroupFit(model, group_index)

    def select_solution(self) -> ModelSolution:
        """Select the group's solution, with its rows."""
        batch_index, member_index = self.model.batch_locations[self.group_index]
        return self.model.batches[batch_index].solution.select_group(member_index)

    def select_detached_solution(self) -> ModelSolution:
        """Select the group's solution without its rows, which are costly to select and may be unavailable."""
        batch_index, member_index = self.model.batch_locations[self.group_index]
        return self.model.batches[batch_index].solution.detach_data().select_group(member_index)

    def compute_residual_df(self) -> float:
        """Compute n minus the rank of the design matrix."""
        return float(self.select_detached_solution().df_residual[0])

    def compute_residual_scale(self) -> float:
        """Compute the residual standard deviation of least squares, or the scale of a location loss; else NaN."""
        return self.model.loss.response_model.compute_residual_scale(self.select_detached_solution())

    def compute_dispersion(self) -> float:
        """Compute the dispersion, or NaN if the model has none. Pearson's estimate needs a pass over the rows."""

        def load_classical_solution() -> ModelSolution:
            """Return the solution under the expected curvature."""
            self.model.require_frame("dispersion")
            return self.select_solution().with_curvature(CurvatureType.EXPECTED)

        response_model = self.model.loss.response_model
        return response_model.compute_dispersion(self.select_detached_solution(), load_classical_solution)

    def compute_r_squared(self) -> float:
        """Compute R² = max(0, 1 - RSS / TSS) for linear least squares; else NaN."""
        return self.model.loss.response_model.compute_r_squared(self.select_detached_solution())

    def compute_log_likelihood(self) -> float:
        """Compute the maximized log-likelihood, or NaN where it is undefined."""
        return float(self.model.log_likelihoods[self.group_index])

    def compute_first_stage_f(self) -> float:
        """Compute the smallest F statistic of the instruments over the first stages.

        Raises:
            UnsupportedOptionError: If the model has no instruments.
        """
        self.model.loss.response_model.require_instruments("first_stage_f")
        return float(self.model.first_stage.f[self.group_index])

    def compute_hessian(self) -> FloatArray:
        """Compute the summed Hessian, of shape (p, p). It needs the rows unless the solver used the same curvature."""
        solution = self.select_solution()
        if not solution.has_curvature(CurvatureType.OBSERVED):
            self.model.require_frame("hessian")
        return statistics.compute_summed_hessian(solution)

    def compute_score_covariance(self) -> FloatArray:
        """Compute the summed outer products of the scores of rows or clusters, of shape (p, p)."""
        model = self.model
        model.require_frame("score_covariance")
        return statistics.compute_score_covariance(self.select_solution(), model.covariance_spec, model.dependence)


# For each key of `ResponseModel.summary_labels`, the functions that compute and format the statistic.
_STATISTICS: dict[str, tuple[Callable[[GroupFit], float], Callable[[float], str]]] = {
    "first_stage_f": (GroupFit.compute_first_stage_f, "{:,.1f}".format),
    "r_squared": (GroupFit.compute_r_squared, "{:.3f}".format),
    "sigma": (GroupFit.compute_residual_scale, lambda sigma: format_to_precision([sigma], sigma)[0]),
    "dispersion": (GroupFit.compute_dispersion, "{:.3g}".format),
    "log_likelihood": (GroupFit.compute_log_likelihood, "{:z,.1f}".format),
}


def describe_fit(selection: EstimateSelection) -> list[str]:
    """Return a sentence for each statistic that applies. There are none unless a single fitted group is selected."""
    if selection.is_grouped or selection.group_index in selection.table.interval_result.failures:
        return []
    fit = GroupFit.from_selection(selection, "printing")
    solution = fit.select_detached_solution()
    sentences = []
    if solution.fixed_effects is not None:
        sentences.append(f"{format_count(solution.fixed_effects.rank[0], 'effect')} absorbed.")
        exact_zero_count = selection.sample_size - solution.n[0]
        if exact_zero_count:
            sentences.append(f"Zeros that are fitted exactly: {format_count(exact_zero_count, 'row')}.")
    for name, label in fit.model.loss.response_model.summary_labels.items():
        compute_value, format_statistic = _STATISTICS[name]
        with contextlib.suppress(InferenceError):  # The log-likelihood needs the data, which may have changed.
            value = compute_value(fit)
            if not math.isnan(value):
                sentences.append(f"{label} {format_statistic(value)}.")
    return sentences
