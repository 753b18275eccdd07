"""The replicates of a fitted result under a plan: by reweighting where that is exact, and otherwise by refitting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.progress import iterate_with_progress
from confint._src.base.strategies import select_strategy
from confint._src.columns import layout
from confint._src.frame import outcomes
from confint._src.intervals.order_statistics import QuantileInterval
from confint._src.kernels.threads import parallel_map
from confint._src.model.inference_table import ESTIMATE_ROW, STD_ERROR_ROW
from confint._src.postestimation.refitting import ESTIMATE_FIELD, STD_ERROR_FIELD, InferenceVariant, RefitEngine
from confint._src.resampling import reweighted
from confint._src.resampling.batching import split_into_batches
from confint._src.resampling.plans import FrequencyPlan, RowWeightPlan, SubsetPlan
from confint._src.resampling.sources import Replicates
from confint._src.resampling.units import ResamplingUnits

_MIN_REWEIGHTED_ROWS_PER_GROUP = 300  # smaller groups are refitted as one stacked batch
_ELEMENTS_PER_BATCH = 2**19
_MIN_REPLICATES_PER_PASS = 8  # unless their weights would exceed _MAX_WEIGHT_ELEMENTS
_MAX_WEIGHT_ELEMENTS = 2**25


class _GroupEstimator(NamedTuple):
    """The reweighted estimator of one `by=` group.

    Attributes:
        compute_estimates: Maps weights of shape (replicates, units) to estimates of shape (replicates, terms).
        columns: The group's positions among the selected estimates.
        term_indices: The term of each of those.
    """

    compute_estimates: Callable[[NumericArray], FloatArray]
    columns: slice
    term_indices: IntArray


@dataclass(frozen=True, eq=False)
class FittedSource:
    """The `ReplicateSource` of a fitted result.

    Attributes:
        engine: The fit and its selected estimates.
    """

    engine: RefitEngine

    def compute_replicates(self, plan: RowWeightPlan) -> Replicates:
        """Compute the estimates under each replicate of `plan`."""
        algorithm = select_strategy("replicate_algorithm", "reweighting" if self._can_reweight(plan) else "refitting")
        values = self._reweight_estimates(plan) if algorithm == "reweighting" else self._refit_estimates(plan)
        return Replicates(values, self.engine.first_failure)

    def compute_studentized_replicates(self, plan: RowWeightPlan) -> Replicates:
        """Refit each replicate of `plan`, with standard errors from the fit's covariance estimator."""
        engine = self.engine
        fields = engine.refit_replicates(plan, [InferenceVariant(engine.model.covariance_spec)])[0]
        return Replicates(
            values=fields[ESTIMATE_FIELD],
            first_failure=engine.first_failure,
            std_errors=(fields[STD_ERROR_FIELD], engine.table.values[STD_ERROR_ROW, engine.estimate_indices]),
        )

    def _can_reweight(self, plan: RowWeightPlan) -> bool:
        """Test for a quadratic loss or a quantile of copies of rows, unless there are many small groups."""
        engine = self.engine
        group_count = len(engine.group_indices)
        if group_count > 1 and len(plan.units.row_order) < _MIN_REWEIGHTED_ROWS_PER_GROUP * group_count:
            return False
        # A quantile interpolates differently for frequencies and for weights.
        if isinstance(engine.table.interval_result.interval, QuantileInterval) and not isinstance(plan, FrequencyPlan):
            return False
        return all(reweighted.get_reweightable_equations(batch.solution) is not None for batch in engine.model.batches)

    def _refit_estimates(self, plan: RowWeightPlan) -> FloatArray:
        """Refit each replicate, giving shape (replicates, estimates)."""
        variant = InferenceVariant(self.engine.point_estimate_covariance)
        return np.asarray(self.engine.refit_replicates(plan, [variant])[0, ESTIMATE_FIELD])

    def _reweight_estimates(self, plan: RowWeightPlan) -> FloatArray:
        """Reweight each replicate, giving shape (replicates, estimates). One that is ill-conditioned is refitted."""
        estimators = _build_group_estimators(self.engine, plan.units)
        values = np.full((plan.replicate_count, len(self.engine.estimate_indices)), np.nan)
        needs_refit = np.zeros(plan.replicate_count, bool)

        def estimate_batch(batch: range) -> None:
            """Fill `values` and `needs_refit` for the replicates in `batch`."""
            weights = plan.draw_weights(batch)
            batch_slice = slice(batch.start, batch.stop)
            for estimator in estimators:
                estimates = estimator.compute_estimates(weights)
                values[batch_slice, estimator.columns] = estimates[:, estimator.term_indices]
                needs_refit[batch_slice] |= np.isnan(estimates[:, 0])

        min_replicates_per_pass = min(_MIN_REPLICATES_PER_PASS, _MAX_WEIGHT_ELEMENTS / plan.units.unit_count)
        replicates_per_pass = max(_ELEMENTS_PER_BATCH / len(plan.units.row_order), min_replicates_per_pass)
        coefficient_count = max(batch.solution.coefficient_count for batch in self.engine.model.batches)
        batch_size = min(replicates_per_pass, _ELEMENTS_PER_BATCH / coefficient_count**2)
        batches = split_into_batches(plan.replicate_count, batch_size)
        for _ in iterate_with_progress(parallel_map(estimate_batch, batches), len(batches)):
            pass
        if needs_refit.any():
            values[needs_refit] = self._refit_estimates(SubsetPlan(plan, np.flatnonzero(needs_refit)))
        return values


def _build_group_estimators(engine: RefitEngine, units: ResamplingUnits) -> list[_GroupEstimator]:
    """Build the reweighted estimator of each group that has a selected estimate."""
    model = engine.model
    frame = engine.frame
    submodel_count = model.submodel_count
    estimate_groups = engine.table.group_indices[engine.estimate_indices] // submodel_count
    positions_by_group, group_sizes = layout.sort_rows_by_key(
        None, engine.row_group_indices[units.row_order], len(model.n) // submodel_count
    )
    unit_indices = np.arange(units.unit_count)
    row_units = units.repeat_per_row(unit_indices, unit_indices)
    estimate_offsets = np.searchsorted(estimate_groups, np.arange(len(group_sizes) + 1))
    interval_method = engine.table.interval_result.interval
    replaces_counts = units.counts is not None
    quantile_values = None
    if isinstance(interval_method, QuantileInterval) and interval_method.response is not None:
        quantile_values = outcomes.evaluate_numeric_response(interval_method.response, frame)

    def build_estimator(group: int, positions: IntArray) -> Callable[[NumericArray], FloatArray]:
        """Build the map from weights to the estimates of `group`, whose rows are units.row_order[positions]."""
        rows = units.row_order[positions]
        if isinstance(interval_method, QuantileInterval) and quantile_values is not None:
            weights = None if frame.weights is None else frame.weights[rows]
            counts = None if frame.counts is None or replaces_counts else frame.counts[rows]
            return reweighted.build_reweighted_quantile_estimator(
                quantile_values[rows], weights, counts, row_units[positions], interval_method.probabilities
            )
        batch_index, index_in_batch = model.batch_locations[group]
        rows_are_units = not units.is_clustered and len(positions) == units.unit_count
        group_units = None if rows_are_units else row_units[positions]
        solution = model.batches[batch_index].solution.select_group(index_in_batch, rows)
        return partial(reweighted.solve_reweighted_equations, solution, group_units, replaces_counts)

    estimators = []
    for group, stop in enumerate(group_sizes.cumsum().tolist()):
        columns = slice(estimate_offsets[group], estimate_offsets[group + 1])
        estimate_indices = engine.estimate_indices[columns]
        if not np.isnan(engine.table.values[ESTIMATE_ROW, estimate_indices]).all():
            estimator = _GroupEstimator(
                compute_estimates=build_estimator(group, positions_by_group[stop - group_sizes[group] : stop]),
                columns=columns,
                term_indices=estimate_indices - model.coefficient_table.group_offsets[group * submodel_count],
            )
            estimators.append(estimator)
    return estimators
