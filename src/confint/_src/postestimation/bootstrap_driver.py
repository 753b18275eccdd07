"""The bootstrap of any `ReplicateSource` under any `ResamplingPlan`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.base.errors import UnsupportedOptionError
from confint._src.intervals.base import IntervalOptions
from confint._src.postestimation.replicates import BootstrapDistribution
from confint._src.resampling.bootstrap_plans import BootstrapPlan
from confint._src.resampling.jackknife import JackknifePlan
from confint._src.resampling.plans import ResamplingPlan
from confint._src.resampling.sources import ReplicateSource


@dataclass(frozen=True, eq=False)
class BootstrapTarget:
    """The m estimates that a bootstrap computes intervals for.

    Attributes:
        terms: The name of each estimate.
        estimate: The estimates on the original data, of shape (m,).
        is_estimable: Whether each can have an interval, of shape (m,).
        interval_options: The confidence level, side and null value.
        independent_unit_count: The number of independent units that they rest on.
        notes: Notes on the estimates that cannot have an interval.
        parameter_bounds: The bounds of the parameter space.
    """

    terms: list[str]
    estimate: FloatArray
    is_estimable: BoolArray
    interval_options: IntervalOptions
    independent_unit_count: int
    notes: Sequence[Diagnostic] = ()
    parameter_bounds: tuple[float, float] = (-np.inf, np.inf)


def run_bootstrap(
    target: BootstrapTarget, source: ReplicateSource[Any], plan: ResamplingPlan, method: str, description: str
) -> BootstrapDistribution:
    """Compute the replicates, with the standard errors or the jackknife that `method` needs.

    The replicates' deviations from the estimate are multiplied by sqrt(plan.scale).

    Args:
        target: The original estimates.
        source: Recomputes them. It must accept `plan` and, for BCa, a `JackknifePlan`.
        plan: The replicate weights.
        method: A key of `BOOTSTRAP_METHOD_LABELS`.
        description: A description of the replicates, such as "resamples of rows".

    Raises:
        UnsupportedOptionError: If `method` is "bca" and `plan` has no jackknife.
    """
    jackknife_plan = _build_jackknife(plan) if method == "bca" else None
    is_studentized = method == "studentized"
    replicates = source.compute_studentized_replicates(plan) if is_studentized else source.compute_replicates(plan)

    values = replicates.values
    notes = [*target.notes, *replicates.notes]
    if plan.scale != 1:
        values = target.estimate + np.sqrt(plan.scale) * (values - target.estimate)
        notes.extend(plan.scale_notes)

    jackknife = None
    if jackknife_plan is not None:
        jackknife = jackknife_plan.attach_estimates(source.compute_replicates(jackknife_plan).values)
    return BootstrapDistribution(
        terms=target.terms,
        estimate=target.estimate,
        values=values,
        scheme=replicates.description or description,
        interval_options=target.interval_options,
        unit_count=target.independent_unit_count,
        is_estimable=target.is_estimable if replicates.is_estimable is None else replicates.is_estimable,
        inherited_notes=notes,
        parameter_bounds=target.parameter_bounds,
        jackknife=jackknife,
        std_errors=replicates.std_errors,
        inversion=replicates.inversion,
        first_failure=replicates.first_failure,
    )


def _build_jackknife(plan: ResamplingPlan) -> JackknifePlan:
    """Build the jackknife over the units of `plan`, for the BCa acceleration."""
    if not isinstance(plan, BootstrapPlan):
        raise UnsupportedOptionError(
            "method='bca' needs a scheme that draws units with replacement. "
            "Use method='studentized', 'percentile' or 'basic', or omit scheme=."
        )
    return plan.build_jackknife()
