"""The clusters that the groups of a fit have in common, and the resulting covariance between groups."""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.columns.groups import factorize_codes, factorize_pairs, select_indexed_rows
from confint._src.covariance.contrast_covariance import normalize_contrasts
from confint._src.covariance.estimators.cluster_robust import CR0
from confint._src.covariance.influence import InfluenceEntries, assemble_influence_matrix, compute_influence
from confint._src.covariance.multiway import combine_multiway_covariances
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.dependence import (
    ClusterPartition,
    OneWayClusters,
    SamplingUnits,
    StreamedClusters,
)
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.model.coefficient_table import CoefficientTable, GroupBatchFit

_ROWS_AS_CLUSTERS = CovarianceSpec(CR0(), ("row",))


def count_clusters(frame: FrameSource, clusters: OneWayClusters) -> tuple[int, IntArray]:
    """Count the `clusters` of the rows of `frame`: in total, and in each group of rows."""
    if isinstance(clusters, StreamedClusters):
        return clusters.count_clusters()
    assert isinstance(frame, ModelFrame)
    codes, used_clusters = factorize_codes(select_indexed_rows(clusters, frame.row_indices))
    cluster_count = len(used_clusters)
    if frame.groups is None:
        return cluster_count, np.array([cluster_count])
    return cluster_count, np.bincount(factorize_pairs(frame.groups.codes, codes)[1])


def compute_shared_cluster_covariance(
    batches: list[GroupBatchFit],
    table: CoefficientTable,
    spec: CovarianceSpec,
    dependence: SamplingUnits,
    partitions: list[ClusterPartition],
) -> FloatArray:
    """Compute a matrix, (m, m), that has the correlations of all m estimates of groups that share clusters."""
    unit_spec = spec.estimator.get_unit_spec(spec)
    partition_products = []
    for partition in partitions:
        entries = [_compute_batch_entries(batch, table, unit_spec, partition.cluster_codes) for batch in batches]
        influence, unit_ids = assemble_influence_matrix(entries, len(table.terms))
        partition_products.append(spec.estimator.sum_influence_products(influence, unit_ids, dependence, table.lags))
    return combine_multiway_covariances(spec, partitions, partition_products)


def compute_shared_row_covariance(
    batches: list[GroupBatchFit], table: CoefficientTable, frame: ModelFrame
) -> FloatArray:
    """Compute a matrix, (m, m), that has the correlations of all m estimates of submodels on independent rows."""
    row_codes = np.arange(frame.size)
    entries = []
    for batch in batches:
        solution = batch.solution.with_curvature(_ROWS_AS_CLUSTERS.estimator.curvature_type)
        batch_entries = _compute_batch_entries(batch._replace(solution=solution), table, _ROWS_AS_CLUSTERS, row_codes)
        if frame.counts is not None:  # Each copy of a row is a separate unit.
            copy_scales = np.sqrt(frame.counts[batch_entries.unit_ids])
            batch_entries = batch_entries._replace(values=batch_entries.values / copy_scales)
        entries.append(batch_entries)
    influence, unit_ids = assemble_influence_matrix(entries, len(table.terms))
    return _ROWS_AS_CLUSTERS.estimator.sum_influence_products(influence, unit_ids, None, None)


def _compute_batch_entries(
    batch: GroupBatchFit, table: CoefficientTable, spec: CovarianceSpec, cluster_codes: OneWayClusters
) -> InfluenceEntries:
    """Compute the clusters' influence on the coefficients of one batch, each as a whitened contrast of unit length."""
    unit_contrasts, _ = normalize_contrasts(batch.solution.whitened_term_contrasts)
    with np.errstate(all="ignore"):
        influence = compute_influence(batch.solution, spec, cluster_codes, unit_contrasts)
    unit_counts = np.bincount(influence.group_indices).astype(np.float64)
    scales = np.sqrt(spec.estimator.compute_unit_count_factor(unit_counts))
    return InfluenceEntries(
        values=(influence.values * scales[influence.group_indices, None]).ravel(),
        unit_ids=influence.unit_ids.repeat(len(batch.terms)),
        estimate_indices=table.get_estimate_indices(batch)[influence.group_indices].ravel(),
    )
