"""The bootstrap of a user's function of the data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.errors import NotEstimableError, reject_options
from confint._src.columns.tables import get_frame_library
from confint._src.intervals.base import IntervalOptions
from confint._src.model.inference_table import InferenceTable, ResultMetadata
from confint._src.postestimation.bootstrap_driver import BootstrapTarget, run_bootstrap
from confint._src.resampling.batching import check_resampling_size
from confint._src.resampling.bootstrap_plans import (
    CircularBlockPlan,
    StratifiedPlan,
    build_population,
    validate_block_length,
)
from confint._src.resampling.compiled import match_compiled_source
from confint._src.resampling.inputs import ResamplingData, as_numeric_vector
from confint._src.resampling.sources import ReplicateSource
from confint._src.resampling.statistic import StatisticEvaluator, build_extreme_statistic_error

# The bootstrap is inconsistent for these statistics.
_EXTREME_STATISTICS = (max, min, np.max, np.min, np.nanmax, np.nanmin, np.ptp)
_MIN_STRATUM_SIZE = 2


def bootstrap_statistic(
    statistic: Callable[..., Any],
    sample: ResamplingData,
    *,
    method: str,
    resample_count: int,
    seed: int,
    block: int | None,
    interval_options: IntervalOptions,
) -> tuple[InferenceTable, bool]:
    """Bootstrap `statistic`, and return the table with whether the statistic is a single unnamed number.

    `block` is the public argument, not yet validated.
    """
    statistic_name = getattr(statistic, "__name__", "statistic").replace("<lambda>", "statistic")
    if any(statistic is function for function in _EXTREME_STATISTICS):
        raise build_extreme_statistic_error(f"{statistic_name}()")
    row_count = len(sample.row_indices)
    if block is None:
        plan, description = _build_stratified_plan(sample, resample_count, seed)
    else:
        plan, description = _build_block_plan(sample, resample_count, seed, block)
    check_resampling_size("resamples", resample_count, 1, row_count)
    evaluator, source = _build_source(statistic, sample.data, plan)
    check_resampling_size("resamples", resample_count, len(evaluator.estimate), row_count)

    terms = evaluator.names or [statistic_name]
    target = BootstrapTarget(
        terms=terms,
        estimate=evaluator.estimate,
        is_estimable=np.ones(len(terms), bool),
        interval_options=interval_options,
        independent_unit_count=int(plan.independent_unit_counts.min()),
    )
    distribution = run_bootstrap(target, source, plan, method, description)
    metadata = ResultMetadata(f"Bootstrap of {statistic_name}", get_frame_library(sample.data), sample.dropped_counts)
    table = distribution.build_table(metadata, method, np.zeros(len(terms), np.int64), np.array([float(row_count)]))
    return table, not evaluator.names


def _build_stratified_plan(sample: ResamplingData, resample_count: int, seed: int) -> tuple[StratifiedPlan, str]:
    """Build the plan that draws rows or clusters within strata, and its description."""
    population = build_population(sample.row_indices, sample.cluster_codes, sample.stratum_codes)
    plan = StratifiedPlan.from_population(population, resample_count, seed)
    if plan.stratum_sizes.min() < _MIN_STRATUM_SIZE:
        subject = "data" if sample.stratum_codes is None else "A stratum of strata="
        raise NotEstimableError(
            f"{subject} has a single {plan.unit_name}, so every resample of it is the same. "
            f"At least {_MIN_STRATUM_SIZE} are required."
        )
    unit_description = "rows" if sample.cluster_name is None else f"the clusters of {sample.cluster_name}"
    suffix = "" if sample.stratum_codes is None else " within strata"
    return plan, f"resamples of {unit_description}{suffix}"


def _build_block_plan(sample: ResamplingData, resample_count: int, seed: int, block: int) -> tuple[StratifiedPlan, str]:
    """Build the plan that draws blocks of consecutive rows, and its description."""
    reject_options(
        "with block=, which draws blocks of consecutive rows.",
        cluster=sample.cluster_codes,
        strata=sample.stratum_codes,
    )
    block_length = validate_block_length(block, len(sample.row_indices), "row")
    plan = CircularBlockPlan.from_population(build_population(sample.row_indices), resample_count, seed)
    return replace(plan, block_length=block_length), f"resamples of blocks of {block_length} rows"


def _build_source(
    statistic: Callable[..., Any], data: Any, plan: StratifiedPlan
) -> tuple[StatisticEvaluator, ReplicateSource[Any]]:
    """Evaluate `statistic` on `data`, and select its source of replicates: a compiled one if possible."""
    build_compiled_source = match_compiled_source(statistic)
    vector = None if build_compiled_source is None else as_numeric_vector(data)
    if vector is not None:
        # NumPy's functions require an array, and float32 rounding would appear as bias.
        data = vector.astype(np.float64)
    evaluator = StatisticEvaluator(statistic, data, plan.units)
    if build_compiled_source is None or vector is None or not plan.is_simple_random_sample:
        return evaluator, evaluator
    return evaluator, build_compiled_source(evaluator, data[plan.units.row_order])
