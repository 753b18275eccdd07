"""Simulation from a fitted result: its data is the population, and its estimates are the true values."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.argument_types import Seed
from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, emit_inference_warning, format_count
from confint._src.blocks.block_source import as_random_access
from confint._src.columns.groups import select_indexed_rows
from confint._src.covariance.parser import replace_estimator, resolve_covariance_spec
from confint._src.covariance.specification import CovarianceSpec
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.means import MeanInterval
from confint._src.model.inference_table import ESTIMATE_ROW, InferenceTable
from confint._src.postestimation.fit_plans import build_bootstrap_plan
from confint._src.postestimation.refitting import FIELD_COUNT, InferenceVariant, RefitEngine
from confint._src.postestimation.simulation.study import SimulationStudy, report_failed_replications
from confint._src.resampling.batching import check_resampling_size, derive_seed, validate_integer
from confint._src.resampling.bootstrap_plans import BootstrapPlan, StratifiedPlan
from confint._src.resampling.compiled import draw_resample_moments

MIN_POPULATION_RATIO = 20  # of the data's size to the sample size; a lower ratio gets a warning


def simulate_fitted_result(
    table: InferenceTable,
    estimate_indices: IntArray,
    labels: Mapping[str, Sequence[Any]],
    is_scalar: bool,
    n: int,
    universes: int,
    seed: Seed,
    vcov: str | Sequence[str] | None,
    method: str | Sequence[str] | None,
) -> SimulationStudy:
    """Simulate the estimates of `table` at `estimate_indices`, for each combination of `vcov` and `method`.

    `labels` holds the label columns of those estimates, and `is_scalar` says whether the result is a single estimate.
    The remaining arguments are those of a result's public simulate method, not yet validated.
    """
    if table.linearization is not None:
        raise UnsupportedOptionError(
            "simulate() is for an estimator's own result. For a derived one, use ci.simulate()."
        )
    engine = RefitEngine.from_table(table, estimate_indices, "simulate()")
    sample_size = validate_integer("n", n, 1)
    replication_count = validate_integer("universes", universes, 2)
    combinations = list(itertools.product(_list_option_values("vcov", vcov), _list_option_values("method", method)))
    variants = [
        InferenceVariant(
            _build_covariance_spec(engine, vcov_name), table.method if method_name is None else method_name
        )
        for vcov_name, method_name in combinations
    ]
    plan = build_bootstrap_plan(engine, replication_count, derive_seed(seed), draw_count=sample_size)
    check_resampling_size(
        "universes", replication_count, len(estimate_indices) * len(variants), plan.rows_per_replicate
    )
    # This also checks that every variant is valid on the original data.
    interval_methods = [_apply_variant(engine, variant).interval_result.interval for variant in variants]
    if _needs_only_moments(engine, plan, interval_methods):
        values = _simulate_means(engine, plan, interval_methods)
        first_failure: str | None = "its values are all the same"
    else:
        values = engine.refit_replicates(plan, variants)
        first_failure = engine.first_failure
    values = values.transpose(1, 2, 0, 3).reshape(FIELD_COUNT, replication_count, -1)
    truth = np.tile(table.values[ESTIMATE_ROW, estimate_indices], len(variants))
    values[:, :, ~np.isfinite(truth)] = np.nan
    notes = (*report_failed_replications(values, first_failure), *_report_small_population(engine, sample_size))

    variant_labels = {
        name: [combination[position] for combination in combinations for _ in estimate_indices]
        for position, (name, argument) in enumerate((("vcov", vcov), ("method", method)))
        if isinstance(argument, list | tuple)
    }
    return SimulationStudy(
        title=f"{table.metadata.title}, in samples of {plan.describe_sample_size(sample_size)}",
        labels=variant_labels | {name: list(column) * len(variants) for name, column in labels.items()},
        truth=truth,
        values=values,
        is_scalar=is_scalar and not variant_labels,
        frame_library=table.metadata.frame_library,
        level=table.interval_options.level,
        method="; ".join(dict.fromkeys(interval.describe_method() for interval in interval_methods)),
        n=sample_size,
        notes=notes,
    )


def _list_option_values(option_name: str, argument: object) -> list[Any]:
    """Convert an argument that is one value, or a nonempty list of values to compare, to a list."""
    values = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not values:
        raise InvalidInputError(f"{option_name}={argument!r} is empty. Pass a name or a nonempty list of names.")
    return values


def _report_small_population(engine: RefitEngine, sample_size: int) -> list[str]:
    """Warn and return a note if the smallest stratum has under `MIN_POPULATION_RATIO` times `sample_size` units."""
    full_size_plan = build_bootstrap_plan(engine, replicate_count=0, seed=0)
    population_size = full_size_plan.draws_per_stratum.min()
    if population_size >= MIN_POPULATION_RATIO * sample_size:
        return []
    note = (
        f"The data has {format_count(population_size, full_size_plan.unit_name)}, under {MIN_POPULATION_RATIO} times "
        "n. It lacks the tails of the population that it came from, so the coverage shown may flatter."
    )
    emit_inference_warning(note)
    return [note]


def _build_covariance_spec(engine: RefitEngine, vcov_name: Any) -> CovarianceSpec:
    """Build the covariance specification for `vcov_name`, or return the fit's if it is None.

    A covariance for independent rows ignores the clusters, although resampling still draws entire clusters.
    """
    fit_spec = engine.model.covariance_spec
    if vcov_name is None:
        return fit_spec
    return resolve_covariance_spec(replace_estimator(fit_spec, vcov_name), engine.model.loss)


def _apply_variant(engine: RefitEngine, variant: InferenceVariant) -> InferenceTable:
    """Recompute the original result with the covariance and method of `variant`, without emitting warnings."""
    model = engine.model
    covariance_spec, method = variant
    if covariance_spec != model.covariance_spec:
        model = replace(
            model,
            covariance_spec=covariance_spec,
            dependence=model.dependence if covariance_spec.cluster_label else None,
        )
    return replace(engine.table, is_quiet=True).with_interval_options(engine.table.interval_options, method, model)


def _needs_only_moments(engine: RefitEngine, plan: BootstrapPlan, interval_methods: Sequence[IntervalMethod]) -> bool:
    """Test whether every interval is a function of the mean and the variance of one simple random sample."""
    is_moment_interval = all(
        isinstance(interval, MeanInterval) and interval.covariance_description is None and interval.method != "skew"
        for interval in interval_methods
    )
    is_simple_random_sample = isinstance(plan, StratifiedPlan) and plan.is_simple_random_sample
    return is_moment_interval and is_simple_random_sample and len(engine.estimate_indices) == 1


def _simulate_means(engine: RefitEngine, plan: BootstrapPlan, interval_methods: list[Any]) -> FloatArray:
    """Simulate an unweighted mean from each sample's mean and variance, which a compiled kernel computes.

    Returns:
        Shape (interval methods, FIELD_COUNT, replications, 1), as from `RefitEngine.refit_replicates`.
    """
    sample_size = int(plan.draws_per_stratum[0])
    response = as_random_access(engine.model.batches[0].solution.design_matrix).builder.outcomes[0]
    population = select_indexed_rows(response, plan.units.row_order).astype(np.float64)
    means, sums_of_squares = draw_resample_moments(population, plan.seed, sample_size, plan.replicate_count)
    output = np.empty((len(interval_methods), FIELD_COUNT, plan.replicate_count, 1))
    with np.errstate(all="ignore"):
        for method_output, interval_method in zip(output[..., 0], interval_methods, strict=True):
            intervals = interval_method.with_sample_moments(
                means, np.sqrt(sums_of_squares / (sample_size - 1)), sample_size
            )
            lower, upper = intervals.compute_interval(engine.table.interval_options)
            method_output[:] = [intervals.estimate, intervals.std_error, lower, upper]
    return output
