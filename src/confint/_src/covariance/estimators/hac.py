"""The HAC covariance: Newey and West (1987), or Driscoll and Kraay (1998) for several rows per period."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_count
from confint._src.columns.groups import factorize_codes, select_indexed_rows
from confint._src.covariance.estimators.cluster_robust import CR0
from confint._src.covariance.hac import accumulate_hac_sums, compute_window_sums
from confint._src.covariance.passes import add_hidden_unit_leverage
from confint._src.covariance.specification import CovarianceEstimator, CovarianceSpec, UnitSummary
from confint._src.covariance.sums import CovarianceOutput, SandwichSums
from confint._src.frame.dependence import ClusterPartition, DependenceStructure, SamplingUnits, unpack_sampling_units
from confint._src.frame.model_frame import ModelFrame
from confint._src.frame.time_index import TimeIndex, compute_median_gap
from confint._src.solvers.solution import ModelSolution

_MAX_EMPTY_STEP_FRACTION = 0.25

_SPARSE_PERIODS = DiagnosticType(
    "sparse_periods",
    Severity.WARNING,
    "Most periods lie over {lags:,.0f} steps of {time_unit} from the next, so the lags link few of them. "
    "Number the periods, or raise lags=.",
)
_EMPTY_TIME_STEPS = DiagnosticType(
    "empty_time_steps",
    Severity.NOTE,
    "{fraction:.0%} of the steps of {time_unit} have no rows, and count as gaps. If they are not, number the periods.",
)
_TOO_MANY_LAGS = DiagnosticType(
    "too_many_lags",
    Severity.WARNING,
    "lags={lags:,} is over half of the {step_count:,.0f} steps in the data, which shrinks the standard errors towards "
    "zero. Use fewer, or the default vcov.",
)


class Hac(CovarianceEstimator):
    """The meat Σ (1 − |t − u| / (lags + 1))₊ · ψ_t·ψ_u over periods t and u with summed influence values ψ."""

    name = "HAC"
    accepts_satterthwaite = False
    accepts_time = True
    accepts_lags = True
    has_independent_units = False

    def validate_dependence(self, spec: CovarianceSpec) -> None:
        """Raise an error without a time column, or with clusters."""
        if spec.cluster_names:
            raise UnsupportedOptionError(
                f"vcov={self.name!r} needs time=, and takes no cluster=. The default vcov takes both."
            )
        if spec.time_name is None:
            raise InvalidInputError(f"vcov={self.name!r} needs time=. Pass the column that orders the rows in time.")

    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Sum over moving windows of periods."""
        time_index = _get_time_index(dependence)
        sums = accumulate_hac_sums(solution, self.get_unit_spec(spec), contrasts, output, time_index, spec.lags)
        return [add_hidden_unit_leverage(sums, solution, time_index.periods, contrasts)]

    def compute_df(self, solution: ModelSolution, spec: CovarianceSpec, sums: SandwichSums) -> FloatArray:
        """Compute T − 1 for a panel of T periods, and the residual df for a single series."""
        return np.where(sums.unit_counts < solution.n, sums.unit_counts - 1, solution.df_residual)

    def get_unit_spec(self, spec: CovarianceSpec) -> CovarianceSpec:
        """Return CR0, for periods as clusters."""
        return replace(spec, estimator=CR0())

    def sum_influence_products(
        self, influence: Any, unit_ids: IntArray, dependence: SamplingUnits | None, lags: FloatArray | None
    ) -> FloatArray:
        """Compute the meat from the periods' influence values, with the largest lag count of any group."""
        dense_influence = influence if isinstance(influence, np.ndarray) else influence.toarray()
        time_steps = _get_time_index(dependence).spacing.steps[unit_ids]
        window_sums = compute_window_sums(dense_influence, time_steps, 0.0 if lags is None else lags.max())
        return np.asarray(window_sums.T @ window_sums)

    def build_shared_partitions(self, dependence: DependenceStructure, frame: ModelFrame) -> list[ClusterPartition]:
        """Return the partition into periods."""
        periods = _get_time_index(dependence).periods
        _, used_periods = factorize_codes(select_indexed_rows(periods, frame.row_indices))
        return [ClusterPartition(cluster_codes=periods, cluster_count=len(used_periods), sign=1, is_one_way=True)]

    def generate_diagnostics(self, spec: CovarianceSpec, units: UnitSummary) -> Iterator[tuple[Diagnostic, BoolArray]]:
        """Yield notes for lag counts that do not suit the spacing or the length of the series."""
        if units.lags is None:
            return
        steps, time_unit = _get_time_index(units.dependence).spacing
        all_groups = np.ones(len(units.n), bool)
        max_lags = float(units.lags.max())
        step_count = float(steps[-1] + 1)
        empty_fraction = 1 - len(steps) / step_count
        if max_lags and compute_median_gap(steps) > max_lags:
            yield _SPARSE_PERIODS(lags=max_lags, time_unit=time_unit), all_groups
        elif max_lags and empty_fraction > _MAX_EMPTY_STEP_FRACTION:
            yield _EMPTY_TIME_STEPS(fraction=empty_fraction, time_unit=time_unit), all_groups
        if spec.lags is not None and spec.lags > step_count / 2:
            yield _TOO_MANY_LAGS(lags=spec.lags, step_count=step_count), all_groups

    def describe_time_units(self, time_name: str) -> str:
        """Return the column's name: the units are its periods."""
        return time_name

    def describe_errors(self, spec: CovarianceSpec) -> str:
        """Describe the standard errors."""
        return f"{self.name} standard errors over {spec.time_name}"

    def describe_tuning(self, spec: CovarianceSpec, units: UnitSummary) -> str:
        """Describe the range of the groups' lag counts."""
        if units.lags is None:
            return ""
        _, time_unit = _get_time_index(units.dependence).spacing
        range_start = f"{units.lags.min():,.0f} to " if np.ptp(units.lags) else ""
        source = " chosen from the data" if spec.lags is None else ""
        return f"; {range_start}{format_count(units.lags.max(), 'lag')}{source}, in steps of {time_unit}"


def _get_time_index(dependence: SamplingUnits | None) -> TimeIndex:
    """Return the time index, which `Hac.validate_dependence` guarantees."""
    _, time_index = unpack_sampling_units(dependence)
    assert time_index is not None
    return time_index
