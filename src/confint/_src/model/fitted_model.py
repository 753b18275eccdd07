"""The fitted model: the solutions of all groups with a covariance specification, as post-estimation needs them."""

import contextlib
import functools
import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.base.errors import InferenceError, UnsupportedOptionError
from confint._src.base.lazy import cached_property
from confint._src.covariance.parser import parse_covariance_spec, parse_estimator, resolve_covariance_spec
from confint._src.covariance.quadratic_forms import CovarianceQuadraticForms
from confint._src.covariance.shared_cluster_forms import SharedClusterForms, can_store_shared_clusters
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.dependence import (
    ClusterPartition,
    DependenceStructure,
    InMemorySamplingUnits,
    OneWayClusters,
    SamplingUnits,
    StreamedClusters,
    build_sampling_units,
    unpack_sampling_units,
)
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.frame.observation_options import ObservationOptions
from confint._src.losses.base import Loss
from confint._src.model import group_dependence
from confint._src.model.coefficient_table import CoefficientTable, GroupBatchFit, build_coefficient_table
from confint._src.model.conformal import (
    ConformalScaleModel,
    fit_conformal_scale_models,
)
from confint._src.model.first_stage_tests import FirstStageDiagnostics, compute_first_stage_diagnostics
from confint._src.model.statistics import compute_solution_log_likelihood
from confint._src.solvers.profile import ProfileLikelihood

KEEP_CURRENT: Any = type("Keep", (), {"__repr__": lambda _: "<keep>"})()  # sentinel: keep the option's current value
MAX_COVARIANCE_DIMENSION = 5_000  # the maximum number of estimates in a covariance matrix
_MAX_PICKLED_SCALE_MODELS = 1_000  # the maximum number of groups whose conformal scale models are fitted for a pickle


class PredictorSpec(NamedTuple):
    """The columns that prediction reads from new rows.

    Attributes:
        numeric_columns: The names of the numeric columns.
        categorical_columns: The names of the categorical columns.
        is_positional: Whether the model was fitted to a matrix, so that a new matrix has a known column order.
        offsets: For "offset" and "exposure": the column or expression, or None if it was an array.
        response_name: The name of the response, for the axes of plots. A stored result may lack it.
    """

    numeric_columns: list[str]
    categorical_columns: list[str]
    is_positional: bool
    offsets: dict[str, str | None]
    response_name: str = ""


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The solutions of all groups, the estimation sample and the covariance specification.

    Attributes:
        frame: The model frame, or None after unpickling.
        batches: The batches of groups, as the solver returned them.
        failures: The reason for each group that has no solution, by group index.
        n: The sample size of each group.
        covariance_spec: The covariance specification.
        dependence: The cluster codes or the dependence structure. None for independent rows, and after unpickling.
        is_weighted: Whether `weights=` was passed.
        submodel_count: The number of submodels, such as quantiles. Each group of rows has that many consecutive groups
            of estimates.
        predictors: The columns that prediction needs, or None if the model is not a regression.
    """

    frame: FrameSource | None
    batches: list[GroupBatchFit]
    failures: dict[int, Diagnostic]
    n: FloatArray
    covariance_spec: CovarianceSpec
    dependence: SamplingUnits | None
    is_weighted: bool
    submodel_count: int
    predictors: PredictorSpec | None

    @property
    def loss(self) -> Loss:
        """The loss function of the first batch."""
        return self.batches[0].solution.loss

    @cached_property
    def covariance_batches(self) -> list[GroupBatchFit]:
        """The batches, each with the curvature that the chosen covariance estimator uses."""
        with np.errstate(all="ignore"):
            return [
                batch._replace(solution=batch.solution.with_curvature(self.covariance_spec.estimator.curvature_type))
                for batch in self.batches
            ]

    @cached_property
    def coefficient_table(self) -> CoefficientTable:
        """The coefficient table: estimate, standard error and df for each group and term."""
        return build_coefficient_table(
            self.covariance_batches, self.failures, self.n, self.covariance_spec, self.dependence
        )

    def require_frame(self, operation_name: str) -> FrameSource:
        """Return the model frame, after verifying that it is available and unchanged since the fit."""
        if self.frame is None:
            raise UnsupportedOptionError(
                f"{operation_name} needs the data, which is not saved when a result is pickled. Fit again."
            )
        self.frame.verify_checksums()
        return self.frame

    def require_rows(self, operation_name: str) -> ModelFrame:
        """Return the model frame of a model that is in memory, as after `load_into_memory`."""
        frame = self.require_frame(operation_name)
        assert isinstance(frame, ModelFrame), "Call load_into_memory() first."
        return frame

    @property
    def in_memory_dependence(self) -> InMemorySamplingUnits | None:
        """The `dependence` of a model that is in memory."""
        assert not isinstance(self.dependence, StreamedClusters), "Call load_into_memory() first."
        return self.dependence

    def load_into_memory(self, operation_name: str) -> "FittedModel":
        """Return the same fit with every row in memory, for an operation that needs more than sums over blocks."""
        source = self.require_frame(operation_name)
        frame = source.load_into_memory(operation_name)
        if frame is source:
            return self
        clusters = self.dependence
        if isinstance(clusters, StreamedClusters):
            clusters = frame.clusters if clusters is source.sampling_units else clusters.load_codes(operation_name)

        def attach_rows(batch: GroupBatchFit) -> GroupBatchFit:
            """Replace the batch's streamed rows by the same rows of the in-memory frame."""
            rows = batch.solution.design_matrix.load_into_memory(frame)
            return batch._replace(solution=replace(batch.solution, attached_design_matrix=rows))

        in_memory = replace(self, frame=frame, batches=list(map(attach_rows, self.batches)), dependence=clusters)
        in_memory.__dict__["coefficient_table"] = self.coefficient_table  # Reuse the cached coefficient table.
        return in_memory

    def with_vcov(self, vcov: Any, cluster: Any, time: Any, lags: Any, df: Any) -> "FittedModel":
        """Return the same fit with another covariance. An argument that is `KEEP_CURRENT` is unchanged."""
        new_options = ObservationOptions(
            cluster=None if cluster is KEEP_CURRENT else cluster, time=None if time is KEEP_CURRENT else time
        )
        old_spec = self.covariance_spec
        vcov_name = old_spec.name if vcov is KEEP_CURRENT else vcov
        cluster_names = old_spec.cluster_names if cluster is KEEP_CURRENT else new_options.dependence_names[0]
        time_name = old_spec.time_name if time is KEEP_CURRENT else new_options.dependence_names[1]
        if lags is KEEP_CURRENT:
            lags = old_spec.lags if parse_estimator(vcov_name).accepts_lags else None
        if df is KEEP_CURRENT:
            df = old_spec.df
        spec = resolve_covariance_spec(parse_covariance_spec(vcov_name, cluster_names, time_name, lags, df), self.loss)

        has_cluster_array = not all(isinstance(dimension, str) for dimension in new_options.cluster_dimensions)
        needs_all_rows = spec.time_name is not None or spec.is_multiway or has_cluster_array
        fitted = (
            self.load_into_memory("with_vcov() with time, several columns of clusters or an array")
            if needs_all_rows
            else self
        )
        frame = fitted.require_frame("with_vcov()")
        old_clusters, old_timeline = unpack_sampling_units(fitted.dependence)
        has_new_columns = new_options.cluster_dimensions or new_options.time is not None
        new_clusters, new_timeline = unpack_sampling_units(
            frame.encode_sampling_units(new_options) if has_new_columns else None
        )
        dependence = build_sampling_units(
            old_clusters if cluster is KEEP_CURRENT else new_clusters,
            old_timeline if time is KEEP_CURRENT else new_timeline,
        )
        return replace(fitted, covariance_spec=spec, dependence=dependence)

    @cached_property
    def partitions(self) -> list[ClusterPartition]:
        """The cluster partitions that all groups have in common. Under HAC the clusters are the periods."""
        operation_name = "A comparison of groups that share clusters"
        self.require_frame(operation_name)
        if self.dependence is None:
            return []
        if isinstance(self.dependence, DependenceStructure):
            return self.covariance_spec.estimator.build_shared_partitions(
                self.dependence, self.require_rows(operation_name)
            )
        cluster_count, _ = self.cluster_counts
        return [ClusterPartition(cluster_codes=self.dependence, cluster_count=cluster_count, sign=1, is_one_way=True)]

    @property
    def coarsest_cluster_codes(self) -> OneWayClusters | None:
        """The codes of the cluster dimension that has the fewest clusters, or of the time blocks."""
        if not isinstance(self.dependence, DependenceStructure):
            return self.dependence
        one_way_partitions = (partition for partition in self.partitions if partition.is_one_way)
        return min(one_way_partitions, key=lambda partition: partition.cluster_count).cluster_codes

    @cached_property
    def first_stage(self) -> FirstStageDiagnostics:
        """The first-stage diagnostics of an instrumental-variables fit."""
        with np.errstate(all="ignore"):
            return compute_first_stage_diagnostics(
                self.covariance_batches, self.coefficient_table, self.covariance_spec, self.dependence
            )

    @cached_property
    def batch_locations(self) -> dict[int, tuple[int, int]]:
        """For each solved group, the index of its batch and its index among that batch's members."""
        return {
            group: (batch_index, member_index)
            for batch_index, batch in enumerate(self.covariance_batches)
            for member_index, group in enumerate(batch.group_indices.tolist())
        }

    @cached_property
    def quadratic_forms(self) -> list[CovarianceQuadraticForms]:
        """For each batch, the quadratic forms that give any contrast's standard error without the data."""
        self.require_frame("A new contrast or prediction")
        return [
            CovarianceQuadraticForms.from_solution(batch.solution, self.covariance_spec, self.dependence)
            for batch in self.covariance_batches
        ]

    @cached_property
    def _conformal_models(self) -> dict[int, ConformalScaleModel]:
        """The cache of conformal scale models, by group index."""
        return {}

    def get_conformal_models(self, groups: list[int]) -> list[ConformalScaleModel]:
        """Return the conformal scale model of each group, fitting it on first use."""
        uncached_groups = {
            group: self.batch_locations[group] for group in groups if group not in self._conformal_models
        }
        if uncached_groups:
            self._conformal_models.update(
                fit_conformal_scale_models(self.load_into_memory("A conformal interval").batches, uncached_groups)
            )
        return [self._conformal_models[group] for group in groups]

    @property
    def successful_group_indices(self) -> list[int]:
        """The indices of the groups that did not fail."""
        return [group for group in self.batch_locations if group not in self.coefficient_table.failures]

    def build_profile(self, estimate_index: int) -> ProfileLikelihood:
        """Build the profile likelihood of one coefficient."""
        self.require_frame("method='profile'")
        group = int(self.coefficient_table.group_indices[estimate_index])
        batch_index, member_index = self.batch_locations[group]
        term_index = estimate_index - int(self.coefficient_table.group_offsets[group])
        return ProfileLikelihood.from_solution(
            self.batches[batch_index].solution.select_group(member_index), term_index
        )

    @property
    def has_shared_clusters(self) -> bool:
        """Whether some cluster has rows in several groups."""
        if not self.covariance_spec.estimator.has_independent_units or self.covariance_spec.is_multiway:
            return len(self.n) > self.submodel_count
        return self.covariance_spec.cluster_label is not None and self.cluster_counts[0] < self.cluster_counts[1].sum()

    @property
    def has_dependent_groups(self) -> bool:
        """Whether groups share clusters or rows."""
        return self.has_shared_clusters or self.submodel_count > 1

    @cached_property
    def log_likelihoods(self) -> FloatArray:
        """The log-likelihood of each group, or NaN where it is undefined."""
        values = np.full(len(self.n), np.nan)
        if not self.is_weighted:
            require_data = functools.cache(functools.partial(self.require_frame, "log_likelihood"))
            for batch in self.batches:
                values[batch.group_indices] = compute_solution_log_likelihood(batch.solution, require_data)
        return values

    @cached_property
    def cluster_counts(self) -> tuple[int, IntArray]:
        """The total number of clusters, and the number in each group of rows."""
        clusters = self.coarsest_cluster_codes
        assert self.frame is not None
        assert clusters is not None
        return group_dependence.count_clusters(self.frame, clusters)

    @cached_property
    def between_group_covariance(self) -> FloatArray | None:
        """The cross products of the influence values of all estimates if groups share clusters or rows, else None."""
        if not self.has_dependent_groups:
            return None
        self.require_frame("The covariance between groups")
        if self.dependence is None:
            frame = self.require_rows("The covariance between groups")
            return group_dependence.compute_shared_row_covariance(self.batches, self.coefficient_table, frame)
        return group_dependence.compute_shared_cluster_covariance(
            self.covariance_batches, self.coefficient_table, self.covariance_spec, self.dependence, self.partitions
        )

    @cached_property
    def shared_cluster_forms(self) -> list[SharedClusterForms]:
        """For each partition, the sums that combine dependent groups after pickling. Empty beyond their size limits."""
        if self.dependence is None or not self.has_dependent_groups:
            return []
        self.require_frame("Pickling")
        solutions = [batch.solution for batch in self.covariance_batches]
        if not all(can_store_shared_clusters(solutions, partition.cluster_count) for partition in self.partitions):
            return []
        lags = self.coefficient_table.lags
        with np.errstate(all="ignore"):
            return [
                SharedClusterForms.from_solutions(solutions, self.covariance_spec, self.dependence, lags, partition)
                for partition in self.partitions
            ]

    def compute_unscaled_covariance(self, estimate_indices: IntArray) -> FloatArray:
        """Return a matrix that has the correlations of these estimates once it is normalized."""
        table = self.coefficient_table
        matrix = np.zeros((len(estimate_indices), len(estimate_indices)))
        groups = table.group_indices[estimate_indices]
        if np.ptp(groups) and (self.covariance_spec.cluster_label is not None or self.submodel_count > 1):
            if len(table.terms) > MAX_COVARIANCE_DIMENSION:
                raise UnsupportedOptionError(
                    f"The covariance between dependent groups is limited to {MAX_COVARIANCE_DIMENSION:,} estimates."
                )
            if self.between_group_covariance is not None:
                return self.between_group_covariance.take(estimate_indices, 0).take(estimate_indices, 1)
        for group in np.unique(groups).tolist():
            if group in self.batch_locations:
                batch_index, member_index = self.batch_locations[group]
                output_indices = np.flatnonzero(groups == group)
                term_indices = estimate_indices[output_indices] - table.group_offsets[group]
                block = table.covariance_blocks[batch_index][member_index]
                matrix[np.ix_(output_indices, output_indices)] = block[np.ix_(term_indices, term_indices)]
        return matrix

    @cached_property
    def serializable_quadratic_forms(self) -> list[CovarianceQuadraticForms]:
        """For each batch, `quadratic_forms` with the quartic forms that give exact df without the data."""
        self.require_frame("Pickling")
        return [
            forms.add_quartic_forms(batch.solution, self.covariance_spec, self.dependence)
            for forms, batch in zip(self.quadratic_forms, self.covariance_batches, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the rows, after computing the summaries that stand in for them.

        A summary is omitted if the data has changed since the fit. The methods that need it then ask for a new fit.
        """
        is_summary_needed = {
            "log_likelihoods": True,
            "shared_cluster_forms": True,
            "cluster_counts": self.covariance_spec.cluster_label is not None,
            "serializable_quadratic_forms": self.batches[0].solution.coefficient_count > 1
            or self.predictors is not None,
            "between_group_covariance": len(self.coefficient_table.terms) <= MAX_COVARIANCE_DIMENSION,
        }
        for name in itertools.compress(is_summary_needed, is_summary_needed.values()):
            with contextlib.suppress(InferenceError):
                getattr(self, name)
        if self.predictors is not None and len(self.n) <= _MAX_PICKLED_SCALE_MODELS:
            with contextlib.suppress(InferenceError):
                self.loss.response_model.require_prediction_interval()
                self.get_conformal_models(self.successful_group_indices)
        state: dict[str, Any] = self.__dict__ | {"frame": None, "dependence": None, "partitions": []}
        if "serializable_quadratic_forms" in state:
            state["quadratic_forms"] = state.pop("serializable_quadratic_forms")
        return state
