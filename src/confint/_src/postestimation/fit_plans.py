"""Selection of the bootstrap plan that matches a fit's clusters, periods, groups and counts."""

from dataclasses import replace

import numpy as np

from confint._src.covariance.contrast_covariance import compute_contrast_covariance
from confint._src.covariance.estimators.hac import Hac
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput
from confint._src.frame.dependence import DependenceStructure
from confint._src.frame.time_index import TimeIndex
from confint._src.losses.capabilities import CurvatureType
from confint._src.model.fitted_model import FittedModel
from confint._src.postestimation.refitting import RefitEngine
from confint._src.resampling.bootstrap_plans import (
    BootstrapPlan,
    CircularBlockPlan,
    GroupwisePlan,
    MultinomialPlan,
    PigeonholePlan,
    build_population,
    validate_block_length,
)

_MIN_DEFAULT_BLOCK_COUNT = 4  # the default block length is at most a quarter of the periods


def build_bootstrap_plan(
    engine: RefitEngine, replicate_count: int, seed: int, *, draw_count: int | None = None, block: int | None = None
) -> BootstrapPlan:
    """Build the plan that matches the fit's dependence structure.

    Clusters are drawn entire, and across groups if groups share them. Otherwise each group is a stratum.

    Args:
        engine: The fit and its selected estimates.
        replicate_count: The number of resamples.
        seed: The result of `derive_seed`.
        draw_count: The number of units to draw per stratum. The default is as many as it has.
        block: The `block=` argument: the number of consecutive periods that are drawn together.
    """
    dependence = engine.model.in_memory_dependence
    rows = engine.select_rows()
    if not isinstance(dependence, DependenceStructure):
        is_one_stratum = engine.model.has_shared_clusters or len(engine.group_indices) == 1
        population = build_population(
            rows,
            clusters=None if dependence is None else dependence[rows],
            strata=None if is_one_stratum else engine.row_group_indices[rows],
            counts=None if engine.frame.counts is None else engine.frame.counts[rows],
        )
        plan_type = GroupwisePlan if population.units.counts is None else MultinomialPlan
        return plan_type.from_population(population, replicate_count, seed, draw_count)
    if dependence.time is None or dependence.cluster_dimensions:
        dimensions = dependence.build_one_way_codes(rows, None)
        return PigeonholePlan.from_dimensions(rows, dimensions, replicate_count, seed, draw_count)

    population = build_population(rows, clusters=dependence.time.periods[rows])
    period_count = population.units.unit_count
    if block is None:
        max_block_length = max(period_count // _MIN_DEFAULT_BLOCK_COUNT, 1)
        block_length = min(_select_block_length(engine.model, dependence.time), max_block_length)
    else:
        block_length = validate_block_length(block, period_count, "period")
    plan = CircularBlockPlan.from_population(population, replicate_count, seed, draw_count)
    return replace(plan, block_length=block_length)


def _select_block_length(model: FittedModel, time_index: TimeIndex) -> int:
    """Select the block length as the optimal Bartlett-kernel bandwidth, which is also optimal for the bootstrap."""
    dependence = DependenceStructure((), TimeIndex.from_period_indices(time_index.periods))
    hac_spec = CovarianceSpec(Hac(), time_name="time")
    max_lag_count = 0
    for batch in model.batches:
        with np.errstate(all="ignore"):
            solution = batch.solution.with_curvature(CurvatureType.OBSERVED)
            covariance = compute_contrast_covariance(
                solution, hac_spec, dependence, solution.whitened_term_contrasts, CovarianceOutput.VARIANCES
            )
        if covariance.sums.lags is not None:
            max_lag_count = max(max_lag_count, covariance.sums.lags.max())
    return 1 + int(max_lag_count)
