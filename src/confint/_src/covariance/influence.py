"""The influence values of independent units on contrasts, from which any joint covariance follows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.covariance.absorbed import FixedEffectLeveragePlan
from confint._src.covariance.cluster_leverage import ClusterLeverageAdjuster, build_cluster_aggregator
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.dependence import OneWayClusters, as_cluster_codes
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.solution import ModelSolution


class InfluenceFunction(NamedTuple):
    """The leverage-adjusted influence of G (group, cluster) pairs on q contrasts, in the notation of `covariance.sums`.

    Each value is the amount by which the contrast rises if the cluster is left out, as far as the covariance estimator
    adjusts for leverage.

    Attributes:
        group_indices: The group index of each pair, in ascending order, (G,).
        unit_ids: The cluster code of each pair, ascending within a group, (G,).
        values: The influence values, (G, q).
        a: If requested, the values a that define the matrix Q, (G, q).
        b: If requested, the vectors b that define it, (G, q, p).
    """

    group_indices: IntArray
    unit_ids: IntArray
    values: FloatArray
    a: FloatArray | None = None
    b: FloatArray | None = None

    def locate_group(self, group_index: int) -> slice:
        """Return the slice of the pairs of one group."""
        return slice(*np.searchsorted(self.group_indices, [group_index, group_index + 1]))


class InfluenceEntries(NamedTuple):
    """Entries of a sparse matrix of units by estimates, as three arrays of equal size."""

    values: FloatArray
    unit_ids: IntArray
    estimate_indices: IntArray


def compute_influence(
    solution: ModelSolution, spec: CovarianceSpec, clusters: OneWayClusters, contrasts: FloatArray
) -> InfluenceFunction:
    """Compute the influence of `clusters` on whitened `contrasts`, (K, q, p).

    The leverage of absorbed factors counts where it does in the standard errors, if it can be computed exactly.
    """
    if solution.fixed_effects is None or not spec.leverage_exponent:
        return collect_influence(solution, spec, clusters, contrasts, with_q_terms=False)
    group_influences = []
    for group_index, group_contrasts in enumerate(contrasts[:, None]):
        group_solution = solution.select_group(group_index)
        if group_solution.design_matrix.group_sizes.any():
            plan = FixedEffectLeveragePlan.from_solution(group_solution, spec, as_cluster_codes(clusters))
            if plan.is_exact:
                group_solution, group_contrasts = plan.expand_to_dummies(group_contrasts)
        influence = collect_influence(group_solution, spec, clusters, group_contrasts, with_q_terms=False)
        group_influences.append((influence.group_indices + group_index, influence.unit_ids, influence.values))
    return InfluenceFunction(*map(np.concatenate, zip(*group_influences, strict=True)))


def collect_influence(
    solution: ModelSolution,
    spec: CovarianceSpec,
    clusters: OneWayClusters,
    contrasts: FloatArray,
    *,
    with_q_terms: bool,
) -> InfluenceFunction:
    """Collect the influence values in one pass, without the leverage of any absorbed factors."""
    _, contrast_count, coefficient_count = contrasts.shape
    has_rows = solution.design_matrix.group_sizes.any()
    aggregator = build_cluster_aggregator(solution, spec, clusters) if has_rows else None
    pair_count = 0 if aggregator is None else len(aggregator.group_indices)
    values = np.zeros((pair_count, contrast_count))
    a = np.zeros(values.shape) if with_q_terms else None
    b = np.zeros((*values.shape, coefficient_count)) if with_q_terms else None
    if aggregator is None:
        no_indices = np.zeros(0, np.int64)
        return InfluenceFunction(group_indices=no_indices, unit_ids=no_indices, values=values, a=a, b=b)
    if not spec.leverage_exponent and not with_q_terms:
        aggregator = replace(aggregator, hessian_detail=HessianDetail.NONE)
    adjuster = ClusterLeverageAdjuster(aggregator, spec, contrasts)

    def compute_chunk_terms(chunk: UnitScores) -> tuple[IntArray, list[FloatArray]]:
        """Return the indices of a chunk's pairs with their influence values, followed by a and b if those exist."""
        adjusted = adjuster.adjust_chunk(chunk)
        if not with_q_terms or chunk.hessian_factors is None:
            return chunk.cluster_indices, [adjusted.influence]
        chunk_a = (adjusted.adjusted_loadings**2).sum(axis=1)
        chunk_b = adjusted.adjusted_loadings.swapaxes(1, 2) @ chunk.hessian_factors
        return chunk.cluster_indices, [adjusted.influence, chunk_a, chunk_b]

    outputs = [output for output in (values, a, b) if output is not None]
    for indices, chunk_terms in aggregator.map_chunks(compute_chunk_terms):
        for output, term in zip(outputs, chunk_terms, strict=False):
            output[indices] = term
    return InfluenceFunction(
        group_indices=aggregator.group_indices, unit_ids=aggregator.cluster_ids, values=values, a=a, b=b
    )


def assemble_influence_matrix(entries: Sequence[InfluenceEntries], estimate_count: int) -> tuple[Any, IntArray]:
    """Add up `entries` by unit. Return the sparse matrix of G units by estimates, and the G sorted unit ids."""
    from scipy.sparse import csc_array

    values, unit_ids, estimate_indices = (np.concatenate(arrays, axis=None) for arrays in zip(*entries, strict=True))
    unique_ids, unit_indices = np.unique(unit_ids, return_inverse=True)
    return csc_array((values, (unit_indices, estimate_indices)), (len(unique_ids), estimate_count)), unique_ids
