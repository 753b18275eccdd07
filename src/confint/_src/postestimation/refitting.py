"""Refitting of a model on resamples of its rows. Resamples are stacked and fitted together as groups."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import format_diagnostic
from confint._src.base.errors import InferenceError, UnsupportedOptionError
from confint._src.base.lazy import cached_property
from confint._src.base.progress import iterate_with_progress
from confint._src.columns.groups import GroupAssignment, factorize_pairs, select_indexed_rows
from confint._src.covariance.estimators.heteroskedastic import HC0
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.dependence import DependenceStructure, InMemorySamplingUnits
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.frame.time_index import TimeIndex
from confint._src.kernels.threads import MIN_PARALLEL_ELEMENTS, parallel_map, serial_blas
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import ESTIMATE_ROW, LOWER_ROW, STD_ERROR_ROW, UPPER_ROW, InferenceTable
from confint._src.resampling.batching import split_into_batches
from confint._src.resampling.plans import RowWeightPlan
from confint._src.resampling.units import ResampleBatch
from confint._src.solvers.dispatch import can_solve_in_batches

# The rows of `InferenceTable.values` that a refit returns, and their indices in what it returns.
_RETURNED_ROWS = [ESTIMATE_ROW, STD_ERROR_ROW, LOWER_ROW, UPPER_ROW]
FIELD_COUNT = len(_RETURNED_ROWS)
ESTIMATE_FIELD, STD_ERROR_FIELD, LOWER_FIELD, UPPER_FIELD = range(FIELD_COUNT)

_ELEMENTS_PER_BATCH = 2**21
_OVERHEAD_COLUMNS = 4  # index arrays that accompany each drawn row
_MAX_BATCHED_RESAMPLES = 10_000  # per batch, for a loss that fits many groups at once
_MAX_SEQUENTIAL_RESAMPLES = 20  # per batch, for a loss that fits one group at a time
_SEQUENTIAL_WORK_FACTOR = 4
_MAX_CONCURRENT_BATCHES = 4


class InferenceVariant(NamedTuple):
    """One way to compute the intervals of a refit.

    Attributes:
        covariance_spec: The covariance estimator.
        method: The name of the interval method, or None for that of the original result.
    """

    covariance_spec: CovarianceSpec
    method: str | None = None


@dataclass(eq=False)
class RefitEngine:
    """Refits selected estimates of a result on resamples.

    A resample keeps the original fit's levels, knots and scaling, so that the terms keep their meaning.

    Attributes:
        table: The original result.
        estimate_indices: The indices of the selected estimates.
        model: The original fit, loaded into memory.
        frame: Its model frame.
        first_failure: The reason that the first failed resample failed.
    """

    table: InferenceTable
    estimate_indices: IntArray
    model: FittedModel
    frame: ModelFrame
    first_failure: str | None = None

    @staticmethod
    def from_table(table: InferenceTable, estimate_indices: IntArray, operation_name: str) -> "RefitEngine":
        """Check that `table` can be resampled, and load its data. `operation_name` appears in error messages."""
        if table.simultaneous_family is not None:
            raise UnsupportedOptionError(
                f"{operation_name} does not support simultaneous intervals. Call it before confint(simultaneous=True)."
            )
        model = table.require_model(operation_name).load_into_memory(operation_name)
        return RefitEngine(
            table=replace(table, model=model),
            estimate_indices=estimate_indices,
            model=model,
            frame=model.require_rows(operation_name),
        )

    @cached_property
    def group_indices(self) -> IntArray:
        """The sorted indices of the `by=` groups that have a selected estimate."""
        return np.unique(self.table.group_indices[self.estimate_indices] // self.model.submodel_count)

    @cached_property
    def row_group_indices(self) -> IntArray:
        """The group index of each row of the data."""
        frame = self.frame
        if frame.groups is None:
            return np.zeros(frame.size, np.int32)
        return frame.expand_to_all_rows(frame.groups.codes, frame.row_indices)

    def select_rows(self) -> IntArray:
        """Select the used rows of the groups that have a selected estimate."""
        rows = select_indexed_rows(np.arange(self.frame.size), self.frame.row_indices)
        if self.frame.groups is None:
            return rows
        return rows[np.isin(self.row_group_indices[rows], self.group_indices)]

    @property
    def point_estimate_covariance(self) -> CovarianceSpec:
        """The covariance for resamples whose standard errors are unused: the fit's, or HC0 if that is slow."""
        model = self.model
        is_slow = model.dependence is not None or model.batches[0].solution.fixed_effects is not None
        return CovarianceSpec(HC0()) if is_slow else model.covariance_spec

    def _build_dependence(
        self, draw_indices: IntArray, covariance_spec: CovarianceSpec
    ) -> InMemorySamplingUnits | None:
        """Convert the draw index of each resampled row to the clusters or periods that `covariance_spec` needs."""
        if covariance_spec.cluster_label is None:
            return None
        if draw_indices.ndim > 1:
            return DependenceStructure(tuple(draw_indices.T), None)
        return (
            draw_indices
            if covariance_spec.time_name is None
            else DependenceStructure((), TimeIndex.from_period_indices(draw_indices))
        )

    @cached_property
    def _designs(self) -> list[tuple[DesignInfo, list[int]]]:
        """Each distinct design, with the groups that use it."""
        model = self.model
        groups_by_design: dict[DesignInfo, list[int]] = {}
        for group in self.group_indices.tolist():
            submodels = range(group * model.submodel_count, (group + 1) * model.submodel_count)
            solved_submodels = [submodel for submodel in submodels if submodel in model.batch_locations]
            if solved_submodels:
                batch_index = model.batch_locations[solved_submodels[0]][0]
                groups_by_design.setdefault(model.batches[batch_index].design, []).append(group)
        return list(groups_by_design.items())

    def refit_replicates(self, plan: RowWeightPlan, variants: Sequence[InferenceVariant]) -> FloatArray:
        """Refit the model on each replicate of `plan`, and record the first failure.

        Returns:
            Shape (variants, FIELD_COUNT, replicates, estimates). The fields are the estimate, the standard error, and
            the lower and upper confidence limits.
        """
        resample_count = plan.replicate_count
        rows_per_resample = plan.rows_per_replicate
        is_batchable = can_solve_in_batches(self.model.loss)
        solution = self.model.batches[0].solution
        failures = self.table.interval_result.failures
        self.first_failure = self.first_failure or next(
            (
                format_diagnostic(failures[group])
                for group in self.table.group_indices[self.estimate_indices].tolist()
                if group in failures
            ),
            None,
        )
        column_count = max(len(self.frame.columns), solution.coefficient_count)
        batch_size = min(
            _ELEMENTS_PER_BATCH / (_OVERHEAD_COLUMNS + column_count) / rows_per_resample,
            _ELEMENTS_PER_BATCH / solution.coefficient_count**2,
            _MAX_BATCHED_RESAMPLES if is_batchable else _MAX_SEQUENTIAL_RESAMPLES,
        )
        batches = split_into_batches(resample_count, batch_size)
        output = np.full((len(variants), FIELD_COUNT, resample_count, len(self.estimate_indices)), np.nan)

        def refit_batch(batch: range) -> str | None:
            """Fill `output` for the resamples in `batch`, and return the reason for the first failure."""
            drawn = plan.draw_rows(batch)
            first_failure = None
            for design, groups in self._designs:
                subset = drawn
                if len(groups) < len(self.group_indices):
                    subset = drawn.select_rows(np.isin(self.row_group_indices[drawn.row_indices], groups))
                if len(subset.row_indices):
                    failure = self._refit_design(subset, design, variants, output[:, :, batch.start : batch.stop])
                    first_failure = first_failure or failure
            return first_failure

        # A long resample is parallelized internally. Short ones that are fitted one by one would contend for the GIL.
        work_factor = resample_count if is_batchable else _SEQUENTIAL_WORK_FACTOR
        parallel_work = 0 if batch_size < 1 else rows_per_resample * column_count * work_factor
        with serial_blas() if parallel_work > MIN_PARALLEL_ELEMENTS else nullcontext():
            batch_failures = parallel_map(refit_batch, batches, parallel_work, max_pending=_MAX_CONCURRENT_BATCHES)
            for failure in iterate_with_progress(batch_failures, len(batches)):
                self.first_failure = self.first_failure or failure
        return output

    def _refit_design(
        self, drawn: ResampleBatch, design: DesignInfo, variants: Sequence[InferenceVariant], output: FloatArray
    ) -> str | None:
        """Refit the resampled groups that share `design` into `output`, and return the reason for the first failure."""
        refit_model = self.table.refit
        submodel_count = self.model.submodel_count
        assert refit_model is not None
        # Each (resample, group) pair is one group of the stacked fit.
        pair_codes, pair_resamples, pair_groups = factorize_pairs(
            drawn.resample_indices, self.row_group_indices[drawn.row_indices]
        )
        stacked_groups = GroupAssignment(pair_codes, {"resample": pair_resamples.tolist()}, len(pair_resamples))
        frame = self.frame.select_rows(drawn.row_indices, stacked_groups, drawn.counts)
        if drawn.weights is not None:
            frame.weights = drawn.weights if frame.weights is None else frame.weights * drawn.weights
        base_spec = variants[0].covariance_spec
        frame.clusters = self._build_dependence(drawn.draw_indices, base_spec)
        try:
            stacked = refit_model(frame, design, base_spec)
        except InferenceError as error:
            return str(error)
        assert stacked.model is not None

        # Locate each selected estimate among the stacked estimates of each resample of its group.
        estimate_submodels = self.table.group_indices[self.estimate_indices]
        starts = np.searchsorted(estimate_submodels // submodel_count, pair_groups, "left")
        stops = np.searchsorted(estimate_submodels // submodel_count, pair_groups, "right")
        pair_indices = np.arange(len(pair_groups)).repeat(stops - starts)
        columns = np.arange(len(pair_indices)) + (stops - (stops - starts).cumsum())[pair_indices]
        term_count = len(stacked.group_indices) // len(stacked.n)
        term_indices = np.minimum(
            self.estimate_indices - self.model.coefficient_table.group_offsets[estimate_submodels], term_count - 1
        )
        stacked_submodels = pair_indices * submodel_count + estimate_submodels[columns] % submodel_count
        source_indices = stacked_submodels * term_count + term_indices[columns]

        is_nonestimable = self._find_nonestimable_terms(stacked.model, pair_groups)
        failure = None
        for variant_output, (covariance_spec, method) in zip(output, variants, strict=True):
            variant_fit = stacked.model
            if covariance_spec != base_spec:
                clusters = self._build_dependence(drawn.draw_indices, covariance_spec)
                variant_fit = replace(stacked.model, covariance_spec=covariance_spec, dependence=clusters)
            result = stacked.with_interval_options(self.table.interval_options._replace(null=None), method, variant_fit)
            values = result.values[_RETURNED_ROWS]
            # A resample with zero variance has no interval, but its estimate is valid.
            interval_failures = result.interval_result.failures.keys() - variant_fit.coefficient_table.failures.keys()
            has_zero_variance = np.isin(stacked.group_indices, list(interval_failures))
            values[ESTIMATE_FIELD, has_zero_variance] = result.interval_result.interval.estimate[has_zero_variance]
            values[STD_ERROR_FIELD, has_zero_variance] = 0.0
            values[:, is_nonestimable & np.isfinite(values[ESTIMATE_FIELD])] = np.nan
            variant_output[:, pair_resamples[pair_indices], columns] = values[:, source_indices]
            failure = failure or next(map(format_diagnostic, result.interval_result.failures.values()), None)
        return failure

    def _find_nonestimable_terms(self, stacked_fit: FittedModel, pair_groups: IntArray) -> BoolArray:
        """Flag the stacked terms whose meaning changed because their resample lacks a level and dropped a column."""
        is_nonestimable = np.zeros(len(stacked_fit.coefficient_table.terms), bool)
        submodel_count = stacked_fit.submodel_count
        for batch in stacked_fit.batches:
            coordinates = batch.solution.preconditioner
            for batch_index in np.flatnonzero(~coordinates.is_unaliased.all(axis=1)).tolist():
                member = int(batch.group_indices[batch_index])
                original_member = pair_groups[member // submodel_count] * submodel_count + member % submodel_count
                location = self.model.batch_locations.get(original_member)
                if location is not None:
                    was_unaliased = self.model.batches[location[0]].solution.preconditioner.is_unaliased[location[1]]
                    term_indices = np.flatnonzero(coordinates.find_nonestimable_terms(batch_index, was_unaliased))
                    is_nonestimable[stacked_fit.coefficient_table.group_offsets[member] + term_indices] = True
        return is_nonestimable
