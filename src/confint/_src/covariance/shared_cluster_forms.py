"""The sums from which a stored fit combines groups that share clusters, without its rows.

In the notation of `covariance.shared_clusters`, influence values are linear in a contrast c, and Q is linear in ccᵀ. A
group with p coefficients has p(p + 1)/2 *basis contrasts* u: the axes e_i, and then e_i + e_j for i < j. Since

    ccᵀ = Σ w_u·uuᵀ        w = c_i·(2c_i − Σ_j c_j) for e_i        w = c_i·c_j for e_i + e_j

a sum of components has Q = Σ w_u·Q_u over the basis contrasts of all its groups. So tr Q = Σ w_u·tr Q_u, and
tr Q² = Σ w_u·w_v·tr(Q_u·Q_v).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import EPSILON, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.covariance.quadratic_forms import CovarianceQuadraticForms
from confint._src.covariance.shared_clusters import (
    BatchContrasts,
    Component,
    ComponentSum,
    MarginalErrors,
    SharedClusterRows,
    compute_q_products,
)
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE
from confint._src.frame.dependence import ClusterPartition, SamplingUnits
from confint._src.kernels.threads import serial_blas
from confint._src.solvers.solution import ModelSolution

# Limits on the size of a pickle, and on the memory and time that it takes to make one.
_MAX_BASIS_CONTRASTS = 500
_MAX_CLUSTER_ELEMENTS = 5_000_000  # clusters × basis contrasts × coefficients
_MAX_MULTIPLICATIONS = 2e10

_ROUNDING_ERROR = 16 * EPSILON  # of tr Q², relative to the sum of its terms' magnitudes


def _build_basis_contrasts(coefficient_count: int) -> FloatArray:
    """Build the basis contrasts of one group, (p(p + 1)/2, p)."""
    axes = np.eye(coefficient_count)
    left, right = np.triu_indices(coefficient_count, 1)
    return np.concatenate([axes, axes[left] + axes[right]])


def _compute_basis_weights(contrast: FloatArray) -> FloatArray:
    """Compute the weights w of the basis contrasts for one `contrast`, (p,)."""
    left, right = np.triu_indices(len(contrast), 1)
    return np.concatenate([contrast * (2 * contrast - contrast.sum()), contrast[left] * contrast[right]])


def can_store_shared_clusters(solutions: Sequence[ModelSolution], cluster_count: int) -> bool:
    """Return whether the `SharedClusterForms` of these batches are within the limits."""
    sizes = np.array([(len(solution.n), solution.coefficient_count) for solution in solutions], np.float64)
    group_counts, coefficient_counts = sizes.T
    basis_counts = group_counts * coefficient_counts * (coefficient_counts + 1) / 2
    b_column_count = basis_counts @ coefficient_counts
    return bool(
        basis_counts.sum() <= select_strategy("max_basis_contrasts", _MAX_BASIS_CONTRASTS)
        and cluster_count * b_column_count <= _MAX_CLUSTER_ELEMENTS
        and cluster_count * b_column_count**2 <= _MAX_MULTIPLICATIONS
    )


@dataclass(frozen=True, eq=False)
class SharedClusterForms:
    """The sums over one partition's clusters for the m basis contrasts of K groups, in order of batch and member.

    Attributes:
        sign: The sign of the partition in multiway inclusion-exclusion.
        is_one_way: Whether the partition is one cluster dimension, rather than an intersection.
        marginal_forms: For each batch, the forms that give the standard errors of single components.
        batch_offsets: The index of each batch's first group.
        basis_offsets: The index of each group's first basis contrast, followed by m, (K + 1,).
        axis_indices: The indices of the basis contrasts that are axes, (d,).
        meat: The covariance estimator's products of the axes' influence values, (d, d).
        squared_norms: The sums of squared influence values, (m,).
        traces: tr Q_u, (m,), or None if the covariance needs no traces.
        trace_products: tr(Q_u·Q_v), (m, m), or None in the same case.
        overlaps: The number of clusters that each pair of groups shares, (K, K).
        cluster_count: The number of clusters of all groups.
    """

    sign: int
    is_one_way: bool
    marginal_forms: list[CovarianceQuadraticForms]
    batch_offsets: IntArray
    basis_offsets: IntArray
    axis_indices: IntArray
    meat: FloatArray
    squared_norms: FloatArray
    traces: FloatArray | None
    trace_products: FloatArray | None
    overlaps: FloatArray
    cluster_count: int

    @staticmethod
    def from_solutions(
        solutions: Sequence[ModelSolution],
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        lags: FloatArray | None,
        partition: ClusterPartition,
    ) -> "SharedClusterForms":
        """Accumulate the sums from the rows of every batch."""
        batches = {}
        components = []
        basis_counts = []
        for batch_index, solution in enumerate(solutions):
            basis = _build_basis_contrasts(solution.coefficient_count)
            batches[batch_index] = BatchContrasts(solution, np.tile(basis, (len(solution.n), 1, 1)))
            basis_counts += [len(basis)] * len(solution.n)
            for member_index, contrast_index in np.ndindex(len(solution.n), len(basis)):
                components.append(Component(batch_index, member_index, contrast_index, scale=1.0))
        rows = SharedClusterRows(spec, dependence, lags, partition.cluster_codes, batches)
        aligned = rows.align_components(components)

        # A group without an estimate has values that are not finite. They must not reach the other groups' sums.
        influence = np.nan_to_num(aligned.influence, posinf=0.0, neginf=0.0)
        for terms in (aligned.a, *aligned.b_blocks):
            np.nan_to_num(terms, copy=False, posinf=0.0, neginf=0.0)
        basis_offsets = np.cumsum([0, *basis_counts])
        is_axis = [
            contrast_index < solutions[batch_index].coefficient_count
            for batch_index, _, contrast_index, _ in components
        ]
        axis_indices = np.flatnonzero(is_axis)
        presence = aligned.is_present[basis_offsets[:-1]].astype(np.float64)
        with serial_blas():
            meat = rows.sum_products(influence[axis_indices].T, aligned.unit_ids)
            overlaps = presence @ presence.T
            traces, trace_products = (
                compute_q_products(aligned.a, aligned.b_blocks) if aligned.b_blocks else (None, None)
            )
        return SharedClusterForms(
            sign=partition.sign,
            is_one_way=partition.is_one_way,
            marginal_forms=[
                CovarianceQuadraticForms.from_solution(
                    solution, rows.unit_spec, partition.cluster_codes
                ).add_quartic_forms(solution, rows.unit_spec, partition.cluster_codes)
                for solution in solutions
            ],
            batch_offsets=np.cumsum([0, *(len(solution.n) for solution in solutions[:-1])]),
            basis_offsets=basis_offsets,
            axis_indices=axis_indices,
            meat=meat,
            squared_norms=(influence**2).sum(axis=1),
            traces=traces,
            trace_products=trace_products,
            overlaps=overlaps,
            cluster_count=len(aligned.unit_ids),
        )


@dataclass(frozen=True, eq=False)
class StoredSharedClusters:
    """The `SharedClusters` of a stored fit. The "units" of a sum are whitened axes, and its values are the contrast.

    Attributes:
        forms: The stored sums.
        unit_spec: The specification of each cluster's influence values.
        batches: The contrasts, by batch index.
    """

    forms: SharedClusterForms
    unit_spec: CovarianceSpec
    batches: Mapping[int, BatchContrasts]

    def _get_contrast(self, component: Component) -> FloatArray:
        """Return the component's whitened contrast, (p,), without its scale."""
        contrasts = self.batches[component.batch_index].contrasts
        return np.asarray(contrasts[component.member_index, component.contrast_index])

    def _get_group_index(self, component: Component) -> int:
        """Return the index of the component's group among all K."""
        return int(self.forms.batch_offsets[component.batch_index]) + component.member_index

    def _get_basis_indices(self, component: Component) -> IntArray:
        """Return the indices of the basis contrasts of the component's group."""
        group_index = self._get_group_index(component)
        return np.arange(*self.forms.basis_offsets[group_index : group_index + 2])

    def compute_marginal_errors(self, batch_index: int) -> MarginalErrors:
        """Evaluate the batch's quadratic forms."""
        solution, contrasts = self.batches[batch_index]
        covariances = self.forms.marginal_forms[batch_index].evaluate_groups(solution, self.unit_spec, contrasts)
        group_errors = map(MarginalErrors.from_covariance, covariances, contrasts[:, None])
        return MarginalErrors(*map(np.concatenate, zip(*group_errors, strict=True)))

    def compute_influence_norm(self, component: Component) -> float:
        """Compute the norm from its square, which is quadratic in the contrast."""
        weights = _compute_basis_weights(self._get_contrast(component))
        squared_norm = float(weights @ self.forms.squared_norms[self._get_basis_indices(component)])
        return float(np.sqrt(max(squared_norm, 0.0)))

    def add_components(self, components: Sequence[Component]) -> ComponentSum:
        """Add the components by the formulas of this module."""
        forms = self.forms
        coordinates = np.zeros(forms.basis_offsets[-1])
        weights = np.zeros(forms.basis_offsets[-1])
        for component in components:
            contrast = component.scale * self._get_contrast(component)
            basis_indices = self._get_basis_indices(component)
            coordinates[basis_indices[: len(contrast)]] = contrast
            weights[basis_indices] = _compute_basis_weights(contrast)
        coordinates = coordinates[forms.axis_indices]
        used_axes = np.flatnonzero(coordinates)
        cluster_count, is_count_exact = self._count_clusters(components)
        trace_q = np.nan
        trace_q_squared = np.nan
        rounding_error = 0.0
        if forms.traces is not None and forms.trace_products is not None:
            trace_q = float(weights @ forms.traces)
            rounding_error = _ROUNDING_ERROR * float(np.abs(weights) @ np.sqrt(forms.trace_products.diagonal())) ** 2
            trace_q_squared = float(weights @ forms.trace_products @ weights) + rounding_error
        is_trace_exact = rounding_error <= INVERSE_DF_TOLERANCE * trace_q**2
        return ComponentSum(
            unit_ids=used_axes,
            influence=coordinates[used_axes],
            trace_q=trace_q,
            trace_q_squared=trace_q_squared,
            cluster_count=cluster_count,
            has_exact_df=is_trace_exact if self.unit_spec.has_satterthwaite_df else is_count_exact,
        )

    def _count_clusters(self, components: Sequence[Component]) -> tuple[int, bool]:
        """Count the clusters of the two groups that have the most, and return whether all groups have no others."""
        group_indices = list(map(self._get_group_index, components))
        overlaps = self.forms.overlaps[np.ix_(group_indices, group_indices)]
        sizes = overlaps.diagonal()
        count = int((sizes[:, None] + sizes - overlaps).max())
        return count, len(components) <= 2 or count == self.forms.cluster_count

    def sum_products(self, influence: Any, unit_ids: IntArray) -> FloatArray:
        """Project the stored meat on the contrasts."""
        return np.asarray(influence.T @ self.forms.meat[np.ix_(unit_ids, unit_ids)] @ influence)
