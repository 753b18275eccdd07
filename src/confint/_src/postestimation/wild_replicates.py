"""The wild bootstrap replicates of a fitted result, with the interval that inverts the restricted test."""

from dataclasses import dataclass, replace

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import UnsupportedOptionError
from confint._src.covariance.absorbed import FixedEffectLeveragePlan
from confint._src.covariance.estimators.cluster_robust import CR3
from confint._src.covariance.estimators.default import CalibratedJackknife
from confint._src.covariance.in_memory_aggregation import InMemoryClusterAggregator
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.dependence import as_cluster_codes
from confint._src.intervals.bootstrap import WildBootstrapInversionInterval
from confint._src.intervals.order_statistics import QuantileInterval
from confint._src.intervals.proportions import SMALL_EVENT_COUNT, ProportionInterval
from confint._src.losses.capabilities import CurvatureType
from confint._src.model.fitted_model import FittedModel
from confint._src.postestimation.bootstrap_driver import BootstrapTarget
from confint._src.postestimation.refitting import RefitEngine
from confint._src.resampling.batching import check_resampling_size
from confint._src.resampling.bootstrap_plans import BootstrapPlan, MultinomialPlan, PigeonholePlan
from confint._src.resampling.sources import Replicates
from confint._src.resampling.wild import WildPlan, compute_wild_bootstrap
from confint._src.solvers.solution import ModelSolution

_ZERO_STD_ERROR = 1e-300
_EVENT_COUNT_TOLERANCE = 1e-9
_UNSUPPORTED_SAMPLING = {
    MultinomialPlan: "counts= or successes= without cluster=",
    PigeonholePlan: "multiway clustering",
}

_WILD_ZERO_RESIDUALS = DiagnosticType(
    "wild_zero_residuals",
    Severity.NOTE,
    "No interval where every residual is zero: the wild bootstrap has nothing to vary.",
)
_WILD_RARE_EVENTS = DiagnosticType(
    "wild_rare_events",
    Severity.NOTE,
    "Where an outcome occurs effectively under {min_count} times, this is too narrow. Use Wilson's.",
)


def build_wild_plan(engine: RefitEngine, pairs_plan: BootstrapPlan) -> WildPlan:
    """Build the plan with one multiplier per row, cluster or block of periods, and the seed and size of `pairs_plan`.

    Raises:
        UnsupportedOptionError: If the model or its dependence structure rules out the wild bootstrap.
    """
    model = engine.model
    if isinstance(engine.table.interval_result.interval, QuantileInterval):
        raise _build_unsupported_error("a quantile")
    model.loss.response_model.require_wild_bootstrap()
    unsupported_feature = _UNSUPPORTED_SAMPLING.get(type(pairs_plan))
    if unsupported_feature is not None:
        raise _build_unsupported_error(unsupported_feature)
    calibrated_spec = replace(model.covariance_spec, estimator=CalibratedJackknife())
    clusters = replace(model, covariance_spec=calibrated_spec).coarsest_cluster_codes
    return WildPlan(
        replicate_count=pairs_plan.replicate_count,
        seed=pairs_plan.seed,
        unit_ids=np.arange(engine.frame.size) if clusters is None else as_cluster_codes(clusters),
    )


def _build_unsupported_error(feature: str) -> UnsupportedOptionError:
    """Build the error for a feature that the wild bootstrap does not support."""
    return UnsupportedOptionError(f"The wild bootstrap cannot be used with {feature}. Omit scheme='wild'.")


@dataclass(frozen=True, eq=False)
class WildSource:
    """The `ReplicateSource` that multiplies a fit's scores, and keeps its regressors fixed.

    Attributes:
        engine: The fit and its selected estimates.
        target: Those estimates.
        description: A description of the resampled units.
    """

    engine: RefitEngine
    target: BootstrapTarget
    description: str

    def compute_replicates(self, plan: WildPlan) -> Replicates:
        """Compute the one-step replicates and the inverted test. `plan` has one unit per row of the data."""
        engine = self.engine
        target = self.target
        estimate_groups = engine.table.group_indices[engine.estimate_indices]
        estimate_count = len(estimate_groups)
        contrast_norms = np.full(estimate_count, np.nan)
        scaled_std_error = np.full(estimate_count, np.nan)
        shift = np.full((plan.replicate_count, estimate_count), np.nan)
        slope = np.full_like(shift, np.nan)
        variance_coefficients = np.full((3, *shift.shape), np.nan)
        uses_webb_weights = False
        for group in np.unique(estimate_groups[target.is_estimable]).tolist():
            columns = np.flatnonzero((estimate_groups == group) & target.is_estimable)
            solution, contrasts = _select_contrasts(
                engine.model, group, engine.estimate_indices[columns], plan.unit_ids
            )
            contrast_norms[columns] = np.linalg.norm(contrasts, axis=1)
            clustering = InMemoryClusterAggregator.from_solution(solution, plan.unit_ids)
            operation_count = len(clustering.group_indices) * contrasts.size
            check_resampling_size("resamples", plan.replicate_count, 1, 1, operation_count)
            group_plan = plan.restrict_to_sample(clustering)
            coefficients = compute_wild_bootstrap(clustering, group_plan, contrasts / contrast_norms[columns, None])
            scaled_std_error[columns] = coefficients.scaled_std_error
            shift[:, columns] = coefficients.shift
            slope[:, columns] = coefficients.slope
            variance_coefficients[:, :, columns] = coefficients.variance_coefficients
            uses_webb_weights |= group_plan.uses_webb_weights

        has_zero_variance = scaled_std_error <= _ZERO_STD_ERROR
        contrast_norms[has_zero_variance] = np.nan
        is_estimable = target.is_estimable & ~has_zero_variance
        notes = []
        if has_zero_variance.any():
            notes.append(_WILD_ZERO_RESIDUALS())
        if self._has_rare_events(is_estimable):
            notes.append(_WILD_RARE_EVENTS(min_count=SMALL_EVENT_COUNT))
        weight_name = "Webb" if uses_webb_weights else "Rademacher"
        description = (
            f"{engine.model.loss.response_model.wild_bootstrap_name} {self.description} with {weight_name} weights"
        )
        inversion = WildBootstrapInversionInterval(
            estimate=target.estimate,
            std_error=contrast_norms,
            df=np.full(estimate_count, np.nan),
            contrast_norms=contrast_norms,
            scaled_std_error=scaled_std_error,
            shift=shift,
            slope=slope,
            variance_coefficients=variance_coefficients,
            scheme=description,
            parameter_bounds=target.parameter_bounds,
        )
        return Replicates(
            values=target.estimate + contrast_norms * shift,
            inversion=inversion,
            is_estimable=is_estimable,
            notes=notes,
            description=description,
        )

    def compute_studentized_replicates(self, plan: WildPlan) -> Replicates:
        """Compute the replicates, which always include the inverted test."""
        return self.compute_replicates(plan)

    def _has_rare_events(self, is_estimable: BoolArray) -> bool:
        """Test whether an estimable proportion has an outcome that occurs under `SMALL_EVENT_COUNT` times."""
        interval_method = self.engine.table.interval_result.interval
        if not isinstance(interval_method, ProportionInterval):
            return False
        rarer_proportion = np.minimum(interval_method.estimate, 1 - interval_method.estimate)
        event_counts = (rarer_proportion * interval_method.n)[self.engine.estimate_indices]
        return bool(((event_counts < SMALL_EVENT_COUNT - _EVENT_COUNT_TOLERANCE) & is_estimable).any())


def _select_contrasts(
    model: FittedModel, group: int, estimate_indices: IntArray, clusters: IntArray
) -> tuple[ModelSolution, FloatArray]:
    """Select one group's solution, with any absorbed factors as dummies, and the whitened contrasts of its estimates.

    Raises:
        UnsupportedOptionError: If an absorbed factor is too large to expand, and is not nested in `clusters`.
    """
    batch_index, index_in_batch = model.batch_locations[group]
    with np.errstate(all="ignore"):
        solution = (
            model.batches[batch_index].solution.select_group(index_in_batch).with_curvature(CurvatureType.POSITIVE)
        )
    contrasts = solution.whitened_term_contrasts[0, estimate_indices - model.coefficient_table.group_offsets[group]]
    if solution.fixed_effects is None:
        return solution, contrasts
    leverage_plan = FixedEffectLeveragePlan.from_solution(solution, CovarianceSpec(CR3()), clusters)
    if not leverage_plan.is_exact:
        raise _build_unsupported_error("a large absorbed factor that is not nested in the clusters")
    return leverage_plan.expand_to_dummies(contrasts)
