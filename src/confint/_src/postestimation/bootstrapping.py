"""The bootstrap of a fitted result: the pairs, block and wild schemes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from confint._src.base.argument_types import Seed
from confint._src.base.arrays import BoolArray, IntArray
from confint._src.base.errors import (
    NotEstimableError,
    UnsupportedOptionError,
    format_count,
    reject_options,
    validate_choice,
)
from confint._src.covariance.specification import CovarianceSpec
from confint._src.intervals.bootstrap import BOOTSTRAP_METHOD_LABELS
from confint._src.intervals.order_statistics import QuantileInterval
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import ESTIMATE_ROW, LOWER_ROW, STD_ERROR_ROW, InferenceTable
from confint._src.postestimation.bootstrap_driver import BootstrapTarget, run_bootstrap
from confint._src.postestimation.fit_plans import build_bootstrap_plan
from confint._src.postestimation.fit_replicates import FittedSource
from confint._src.postestimation.refitting import RefitEngine
from confint._src.postestimation.replicates import BootstrapDistribution, validate_resample_count
from confint._src.postestimation.wild_replicates import WildSource, build_wild_plan
from confint._src.resampling.batching import check_resampling_size, derive_seed
from confint._src.resampling.bootstrap_plans import BootstrapPlan, CircularBlockPlan


def _is_time_series(spec: CovarianceSpec) -> bool:
    """Test whether the fit has `time=` and no `cluster=`."""
    return spec.time_name is not None and not spec.cluster_names


def _describe_units(spec: CovarianceSpec) -> str:
    """Describe resamples of the rows or the clusters of a fit."""
    return "resamples of rows" if spec.cluster_label is None else f"resamples of the clusters of {spec.cluster_label}"


@dataclass(frozen=True, eq=False)
class _Scheme(ABC):
    """A value of `scheme=`, which selects a plan and a source of replicates.

    Attributes:
        engine: The fit and its selected estimates.
    """

    default_method: ClassVar[str]
    engine: RefitEngine

    @abstractmethod
    def validate_options(self, block: int | None) -> None:
        """Raise `UnsupportedOptionError` if the scheme does not apply to the fit, or `block=` to the scheme."""

    @abstractmethod
    def compute_distribution(self, target: BootstrapTarget, plan: BootstrapPlan, method: str) -> BootstrapDistribution:
        """Run the bootstrap. `plan` is the one that matches the fit's dependence structure."""


class _PairsScheme(_Scheme):
    """Rows or clusters are drawn with replacement."""

    default_method = "bca"

    def validate_options(self, block: int | None) -> None:
        """Reject a time series, and `block=`."""
        if _is_time_series(self.engine.model.covariance_spec):
            raise UnsupportedOptionError(
                "scheme='pairs' ignores the serial dependence of a fit with time=. Use scheme='block'."
            )
        reject_options("without scheme='block'.", block=block)

    def compute_distribution(self, target: BootstrapTarget, plan: BootstrapPlan, method: str) -> BootstrapDistribution:
        """Reweight or refit each resample of `plan`."""
        description = _describe_units(self.engine.model.covariance_spec)
        return run_bootstrap(target, FittedSource(self.engine), plan, method, description)


class _BlockScheme(_Scheme):
    """Blocks of consecutive periods are drawn with replacement."""

    default_method = "studentized"

    def validate_options(self, block: int | None) -> None:
        """Reject a fit that is not a time series."""
        if not _is_time_series(self.engine.model.covariance_spec):
            raise UnsupportedOptionError("scheme='block' is for a fit with time= and no cluster=. Omit scheme=.")

    def compute_distribution(self, target: BootstrapTarget, plan: BootstrapPlan, method: str) -> BootstrapDistribution:
        """Reweight or refit each resample of `plan`."""
        assert isinstance(plan, CircularBlockPlan)
        time_name = self.engine.model.covariance_spec.time_name
        description = f"resamples of runs of {format_count(plan.block_length, 'period')} of {time_name}"
        return run_bootstrap(target, FittedSource(self.engine), plan, method, description)


class _WildScheme(_Scheme):
    """The scores of rows, clusters or blocks of periods are multiplied by random weights."""

    default_method = "studentized"

    def validate_options(self, block: int | None) -> None:
        """Reject `block=`."""
        reject_options("without scheme='block'.", block=block)

    def compute_distribution(self, target: BootstrapTarget, plan: BootstrapPlan, method: str) -> BootstrapDistribution:
        """Multiply the scores of the units that `plan` would draw."""
        spec = self.engine.model.covariance_spec
        description = f"resamples of blocks of {spec.time_name}" if _is_time_series(spec) else _describe_units(spec)
        source = WildSource(self.engine, target, description)
        return run_bootstrap(target, source, build_wild_plan(self.engine, plan), method, description)


_SCHEMES: dict[str, type[_Scheme]] = {"pairs": _PairsScheme, "wild": _WildScheme, "block": _BlockScheme}


def bootstrap_fitted_result(
    table: InferenceTable,
    estimate_indices: IntArray,
    scheme: str | None,
    method: str | None,
    resamples: int,
    seed: Seed,
    block: int | None,
) -> InferenceTable:
    """Bootstrap the estimates of `table` at `estimate_indices`.

    The other arguments are those of a result's public bootstrap method, not yet validated.
    """
    engine = RefitEngine.from_table(table, estimate_indices, "bootstrap()")
    group_indices = table.group_indices[estimate_indices]
    resample_count = validate_resample_count(resamples, table.interval_options)
    table.reject_weak_instruments("bootstrap()", estimate_indices)
    _reject_saturated_fit(engine.model, group_indices)
    default_scheme = "block" if _is_time_series(engine.model.covariance_spec) else "pairs"
    parsed_scheme = _SCHEMES[validate_choice("scheme", scheme or default_scheme, _SCHEMES)](engine)
    parsed_scheme.validate_options(block)
    method = validate_choice(
        "method", parsed_scheme.default_method if method is None else method, BOOTSTRAP_METHOD_LABELS
    )
    plan = build_bootstrap_plan(engine, resample_count, derive_seed(seed), block=block)
    check_resampling_size("resamples", resample_count, len(estimate_indices), plan.rows_per_replicate)
    distribution = parsed_scheme.compute_distribution(_build_target(engine, plan), plan, method)
    return distribution.build_table(table.metadata, method, group_indices, table.n, engine.model.submodel_count)


def _build_target(engine: RefitEngine, plan: BootstrapPlan) -> BootstrapTarget:
    """Describe the selected estimates.

    An estimate that has no interval in the fit, such as a term that one cluster determines, gets none from resampling.
    Nor does a quantile that is effectively a sample extreme.
    """
    table = engine.table
    indices = engine.estimate_indices
    is_estimable = ~np.isnan(table.values[LOWER_ROW, indices])
    is_quantile = isinstance(table.interval_result.interval, QuantileInterval)
    if is_quantile:
        is_estimable &= ~np.isnan(table.values[STD_ERROR_ROW, indices])
    notes = [note.with_warning(False) for note in table.list_notes() if note.is_warning or is_quantile]
    return BootstrapTarget(
        terms=[] if table.terms is None else [table.terms[index] for index in indices.tolist()],
        estimate=table.values[ESTIMATE_ROW, indices],
        is_estimable=is_estimable,
        interval_options=table.interval_options,
        independent_unit_count=_count_independent_units(engine, plan, is_estimable),
        notes=[] if is_estimable.all() else notes,
        parameter_bounds=table.interval_result.interval.get_parameter_bounds(),
    )


def _count_independent_units(engine: RefitEngine, plan: BootstrapPlan, is_estimable: BoolArray) -> int:
    """Count the independent units: if groups are resampled separately, those of the smallest that has an interval."""
    unit_counts = plan.independent_unit_counts
    if len(unit_counts) == len(engine.group_indices) and is_estimable.any():
        submodel_indices = engine.table.group_indices[engine.estimate_indices[is_estimable]]
        unit_counts = unit_counts[np.isin(engine.group_indices, submodel_indices // engine.model.submodel_count)]
    return int(unit_counts.min())


def _reject_saturated_fit(model: FittedModel, group_indices: IntArray) -> None:
    """Reject a fit with as many terms as rows, which every resample either reproduces exactly or cannot estimate."""
    if model.loss.response_model.min_classical_residual_df > 0:  # such a fit has already failed
        return
    solved_groups = np.setdiff1d(group_indices, list(model.coefficient_table.failures))
    for batch in model.batches:
        is_saturated = (batch.solution.df_residual == 0) & (batch.solution.n > 0)
        if is_saturated[np.isin(batch.group_indices, solved_groups)].any():
            raise NotEstimableError(
                "bootstrap() resamples rows, and this model has no residual degrees of freedom. "
                "Use its classical interval, or data with one row for each observation."
            )
