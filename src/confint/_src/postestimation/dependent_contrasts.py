"""Linear combinations of the coefficients of groups that share clusters. See `covariance.shared_clusters`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.covariance.influence import InfluenceEntries, assemble_influence_matrix
from confint._src.covariance.multiway import SignedPartition, combine_multiway_covariances, combine_multiway_errors
from confint._src.covariance.shared_cluster_forms import StoredSharedClusters
from confint._src.covariance.shared_clusters import (
    BatchContrasts,
    Component,
    ComponentSum,
    SharedClusterRows,
    SharedClusters,
    get_mean_weights,
)
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import MIN_NEGLIGIBLE_DF, compute_satterthwaite_df
from confint._src.covariance.variance_floor import apply_floor
from confint._src.model.fitted_model import FittedModel
from confint._src.postestimation.contrast_components import (
    Accuracy,
    BatchComponents,
    CombinationCovariance,
    GroupComponents,
    find_used_batches,
    mask_zero_curvature,
)

# A sum whose standard error is below this fraction of its summands' loses digits in the stored sums of squares.
_MIN_STORED_ERROR_RATIO = 1e-6


def combine_within_clusters(
    model: FittedModel, components: GroupComponents, combination_count: int, joint: bool
) -> CombinationCovariance:
    """Combine groups that share clusters, as if they had been fitted in one model.

    Several cluster dimensions are combined by inclusion-exclusion (Cameron, Gelbach and Miller, 2011).
    """
    spec = model.covariance_spec
    batch_components = {}
    batches = {}
    for batch_index in find_used_batches(model, components):
        batch = model.covariance_batches[batch_index]
        batch_components[batch_index] = components.collect_batch(model, batch)
        contrasts = batch_components[batch_index].weights @ batch.solution.whitened_term_contrasts
        batches[batch_index] = BatchContrasts(batch.solution, contrasts)

    partitions: Sequence[SignedPartition]
    sources: Iterator[SharedClusters]
    if model.frame is None:
        partitions = model.shared_cluster_forms
        unit_spec = spec.estimator.get_unit_spec(spec)
        sources = (StoredSharedClusters(forms, unit_spec, batches) for forms in model.shared_cluster_forms)
    else:
        partitions = model.partitions
        sources = (
            SharedClusterRows(spec, model.dependence, model.coefficient_table.lags, partition.cluster_codes, batches)
            for partition in model.partitions
        )
    covariances = []
    for source in sources:
        summands = _list_summands(source, batches, batch_components)
        covariances.append(
            _combine_within_partition(model, source, summands, components.combination_indices, combination_count, joint)
        )
    return covariances[0] if len(covariances) == 1 else _combine_partitions(spec, partitions, covariances)


class _Summand(NamedTuple):
    """One component, with the values of its contrast by itself.

    Attributes:
        component: Its location and scale.
        std_error: The standard error of the contrast, without the scale.
        df: The degrees of freedom of the contrast.
        weighted_squared_norm: |c|² times the group's mean weight, without the scale.
        min_variance: The lower bound on the component's variance: see `variance_floor`.
    """

    component: Component
    std_error: float
    df: float
    weighted_squared_norm: float
    min_variance: float


def _list_summands(
    source: SharedClusters, batches: dict[int, BatchContrasts], batch_components: dict[int, BatchComponents]
) -> list[_Summand]:
    """List the summands under one partition, in order of component index."""
    summands = {}
    for batch_index, (solution, contrasts) in batches.items():
        component_indices, member_indices, contrast_indices, scales, weights = batch_components[batch_index]
        errors = source.compute_marginal_errors(batch_index)
        std_errors = mask_zero_curvature(solution, weights, errors.std_error)
        weighted_squared_norms = (contrasts**2).sum(axis=2) * get_mean_weights(solution)[:, None]
        for component_index, member_index, contrast_index, scale in zip(
            component_indices.tolist(), member_indices, contrast_indices, scales, strict=True
        ):
            summands[component_index] = _Summand(
                component=Component(batch_index, member_index, contrast_index, scale),
                std_error=std_errors[member_index, contrast_index],
                df=errors.df[member_index, contrast_index],
                weighted_squared_norm=weighted_squared_norms[member_index, contrast_index],
                min_variance=scale**2 * errors.min_variance[member_index, contrast_index],
            )
    return [summands[component_index] for component_index in range(len(summands))]


def _add_summands(source: SharedClusters, summands: list[_Summand], is_calibrated: bool) -> ComponentSum:
    """Add the summands of one combination, scaled so that the meat of the sum is its variance.

    The sum is calibrated as a whole if `is_calibrated`. Otherwise each summand is scaled to its own standard error.
    """
    components = [summand.component for summand in summands]
    if is_calibrated:
        total = source.add_components(components)
        squared_norm = sum(summand.weighted_squared_norm * summand.component.scale**2 for summand in summands)
        return total._replace(influence=total.influence * np.sqrt(np.divide(squared_norm, total.trace_q)))
    scaled_components = []
    for summand, component in zip(summands, components, strict=True):
        error_ratio = summand.std_error / (source.compute_influence_norm(component) or 1.0)
        scaled_components.append(component._replace(scale=component.scale * error_ratio))
    return source.add_components(scaled_components)


def _combine_within_partition(
    model: FittedModel,
    source: SharedClusters,
    summands: list[_Summand],
    combination_indices: IntArray,
    combination_count: int,
    joint: bool,
) -> CombinationCovariance:
    """Combine groups under one partition, by adding their influence values within each cluster."""
    spec = model.covariance_spec
    # The influence values omit the leverage of absorbed effects, which the summands' own standard errors have.
    has_absorbed_effects = model.batches[0].solution.fixed_effects is not None
    is_calibrated = spec.estimator.is_trace_calibrated and not has_absorbed_effects
    offsets = np.searchsorted(combination_indices, np.arange(combination_count + 1))
    std_error = np.zeros(combination_count)
    df = np.zeros(combination_count)
    entries = []
    accuracy = Accuracy.EXACT
    for index in np.flatnonzero(np.diff(offsets)).tolist():
        selected = summands[offsets[index] : offsets[index + 1]]
        total = _add_summands(source, selected, is_calibrated)
        variance = source.sum_products(total.influence[:, None], total.unit_ids)[0, 0]
        is_missing = any(np.isnan(summand.std_error) for summand in selected)
        std_error[index] = np.nan if is_missing else np.sqrt(np.maximum(variance, 0.0))
        if spec.has_satterthwaite_df:
            df[index] = compute_satterthwaite_df(np.array(total.trace_q), np.array(total.trace_q_squared))
        else:
            df[index] = total.cluster_count - 1
        if has_absorbed_effects:
            df[index] = min(df[index], *(summand.df for summand in selected))
        if not total.has_exact_df and not isinstance(spec.df, float) and df[index] < MIN_NEGLIGIBLE_DF:
            accuracy = max(accuracy, Accuracy.BOUNDED_DF)
        summand_errors = sum(abs(summand.component.scale) * summand.std_error for summand in selected)
        if model.frame is None and std_error[index] < _MIN_STORED_ERROR_RATIO * summand_errors:
            accuracy = Accuracy.APPROXIMATE
        if joint:
            entries.append(InfluenceEntries(total.influence, total.unit_ids, np.full(len(total.unit_ids), index)))
    min_variances = np.bincount(combination_indices, [summand.min_variance for summand in summands], combination_count)
    std_error, df = apply_floor(std_error, df, np.sqrt(min_variances))
    products = np.zeros((combination_count, combination_count)) if joint else None
    if entries:
        products = source.sum_products(*assemble_influence_matrix(entries, combination_count))
    return CombinationCovariance(std_error=std_error, df=df, unscaled_covariance=products, accuracy=accuracy)


def _combine_partitions(
    spec: CovarianceSpec, partitions: Sequence[SignedPartition], covariances: list[CombinationCovariance]
) -> CombinationCovariance:
    """Combine the results of several cluster dimensions and their intersections, with the smallest one-way df."""
    one_way_covariances = [
        covariance for partition, covariance in zip(partitions, covariances, strict=True) if partition.is_one_way
    ]
    std_error, _ = combine_multiway_errors(spec, partitions, [covariance.std_error for covariance in covariances])
    std_error[np.isnan([covariance.std_error for covariance in one_way_covariances]).any(axis=0)] = np.nan
    products = [
        covariance.unscaled_covariance for covariance in covariances if covariance.unscaled_covariance is not None
    ]
    return CombinationCovariance(
        std_error=std_error,
        df=np.min([covariance.df for covariance in one_way_covariances], axis=0),
        unscaled_covariance=combine_multiway_covariances(spec, partitions, products) if products else None,
        accuracy=max(covariance.accuracy for covariance in one_way_covariances),
    )
