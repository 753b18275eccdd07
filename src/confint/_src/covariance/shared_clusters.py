"""Sums of contrasts from groups that share clusters, as if the groups had been fitted in one model.

A *component* is one contrast c in one group. In the notation of `covariance.sums`, a sum of components has, for cluster
g, the sums of their influence values and of their a_g, and the concatenation of their b_g. Then

    Q_gg = a_g − |b_g|²        Q_gh = −b_g·b_h  (g ≠ h)
    calibration_factor = Σ |c|² / tr Q        df = max(1, (tr Q)² / tr Q²)

Weights count relative to their mean in each group, so c, √a and b are multiplied by the square root of that mean.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.covariance.contrast_covariance import ContrastCovariance, compute_contrast_covariance
from confint._src.covariance.influence import InfluenceFunction, collect_influence
from confint._src.covariance.off_diagonal import DOMINANT_LEVERAGE
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput
from confint._src.frame.dependence import OneWayClusters, SamplingUnits
from confint._src.solvers.solution import ModelSolution


class BatchContrasts(NamedTuple):
    """The solution of a batch of K groups, and q whitened contrasts for each of them, (K, q, p)."""

    solution: ModelSolution
    contrasts: FloatArray


class Component(NamedTuple):
    """`scale` times one of the `BatchContrasts`."""

    batch_index: int
    member_index: int
    contrast_index: int
    scale: float


class ComponentSum(NamedTuple):
    """The sum of several components.

    Attributes:
        unit_ids: The ids that `SharedClusters.sum_products` knows the `influence` values by.
        influence: The values.
        trace_q: tr Q, or NaN if the covariance needs no traces.
        trace_q_squared: tr Q².
        cluster_count: The number of clusters that have rows in any of the groups.
        has_exact_df: Whether the traces and the count are exact, rather than such as give a lower bound on the df.
    """

    unit_ids: IntArray
    influence: FloatArray
    trace_q: float
    trace_q_squared: float
    cluster_count: int
    has_exact_df: bool = True


class SharedClusters(Protocol):
    """The contributions of one partition's clusters to some `BatchContrasts`, from the rows or from stored sums."""

    def compute_marginal_errors(self, batch_index: int) -> "MarginalErrors":
        """Compute the standard errors and df of one batch's contrasts by themselves."""

    def compute_influence_norm(self, component: Component) -> float:
        """Compute the Euclidean norm of the influence values of a component's contrast, without its scale."""

    def add_components(self, components: Sequence[Component]) -> ComponentSum:
        """Add components from different groups."""

    def sum_products(self, influence: Any, unit_ids: IntArray) -> FloatArray:
        """Compute the meat, (q, q), of a dense or sparse matrix whose q columns are `ComponentSum.influence`."""


class MarginalErrors(NamedTuple):
    """The standard errors, df and variance floors (see `variance_floor`) of `BatchContrasts`, each (K, q)."""

    std_error: FloatArray
    df: FloatArray
    min_variance: FloatArray

    @staticmethod
    def from_covariance(covariance: ContrastCovariance, contrasts: FloatArray) -> "MarginalErrors":
        """Extract the values from the variances of whitened `contrasts`, (K, q, p)."""
        unit_floor = 0.0 if covariance.sums.min_variance is None else covariance.sums.min_variance
        return MarginalErrors(
            std_error=covariance.std_error, df=covariance.df, min_variance=(contrasts**2).sum(axis=2) * unit_floor
        )


def compute_q_products(a: FloatArray, b_blocks: Sequence[FloatArray]) -> tuple[FloatArray, FloatArray]:
    """Compute tr Q_u, (m,), and tr(Q_u·Q_v), (m, m), from `a`, (m, G), and m arrays of vectors b, each (G, p).

    Over g ≠ h, Σ (b_ug·b_uh)(b_vg·b_vh) = ‖B_uᵀB_v‖² − Σ |b_ug|²|b_vg|². That difference would lose the digits of a
    cluster of high leverage, so the pairs of such a cluster are summed one by one.
    """
    b_squared_norms = np.array([np.einsum("gp,gp->g", block, block) for block in b_blocks])
    q_diagonals = a - b_squared_norms
    products = q_diagonals @ q_diagonals.T

    is_dominant = (b_squared_norms > DOMINANT_LEVERAGE * a).any(axis=0)
    pair_multiplicities = np.where(is_dominant, 1.0, 2.0)  # the loop reaches a pair of dominant clusters twice
    for cluster in np.flatnonzero(is_dominant):
        q_rows = np.array([block @ block[cluster] for block in b_blocks])
        q_rows[:, cluster] = 0.0
        products += q_rows * pair_multiplicities @ q_rows.T

    b = np.hstack([block[~is_dominant] for block in b_blocks])
    block_starts = np.cumsum([0, *(block.shape[1] for block in b_blocks)])
    for index, (start, stop) in enumerate(itertools.pairwise(block_starts)):
        column_sums = ((b[:, start:stop].T @ b) ** 2).sum(axis=0)
        products[index] += np.add.reduceat(column_sums, block_starts[:-1])
    other_squared_norms = b_squared_norms[:, ~is_dominant]
    return q_diagonals.sum(axis=1), products - other_squared_norms @ other_squared_norms.T


def get_mean_weights(solution: ModelSolution) -> FloatArray:
    """Return the mean weight of each group, (K,)."""
    return solution.total_weight / solution.n


@dataclass(frozen=True, eq=False)
class SharedClusterRows:
    """The `SharedClusters` of a fit that has its rows.

    Attributes:
        spec: The fit's covariance specification.
        dependence: The fit's clusters and time index.
        lags: The fit's HAC lag counts, or None.
        cluster_codes: The cluster code of each row in this partition.
        batches: The contrasts, by batch index.
    """

    spec: CovarianceSpec
    dependence: SamplingUnits | None
    lags: FloatArray | None
    cluster_codes: OneWayClusters
    batches: Mapping[int, BatchContrasts]

    @property
    def unit_spec(self) -> CovarianceSpec:
        """The specification of each cluster's influence values."""
        return self.spec.estimator.get_unit_spec(self.spec)

    @cached_property
    def influences(self) -> dict[int, InfluenceFunction]:
        """The influence function of each batch, with the terms of Q if the covariance needs its traces."""
        return {
            batch_index: collect_influence(
                solution, self.unit_spec, self.cluster_codes, contrasts, with_q_terms=self.unit_spec.needs_traces
            )
            for batch_index, (solution, contrasts) in self.batches.items()
        }

    def compute_marginal_errors(self, batch_index: int) -> MarginalErrors:
        """Make a pass over the batch's clusters."""
        solution, contrasts = self.batches[batch_index]
        covariance = compute_contrast_covariance(
            solution, self.unit_spec, self.cluster_codes, contrasts, CovarianceOutput.VARIANCES
        )
        return MarginalErrors.from_covariance(covariance, contrasts)

    def compute_influence_norm(self, component: Component) -> float:
        """Compute the norm over the clusters of the component's group."""
        influence = self.influences[component.batch_index]
        pairs = influence.locate_group(component.member_index)
        return float(np.linalg.norm(influence.values[pairs, component.contrast_index]))

    def align_components(self, components: Sequence[Component]) -> "AlignedComponents":
        """Arrange the scaled terms of m components over the union of their clusters."""
        influences = [self.influences[component.batch_index] for component in components]
        pair_slices = [
            influence.locate_group(component.member_index)
            for influence, component in zip(influences, components, strict=True)
        ]
        group_ids = [influence.unit_ids[pairs] for influence, pairs in zip(influences, pair_slices, strict=True)]
        unit_ids = np.unique(np.concatenate(group_ids))
        values = np.zeros((len(components), len(unit_ids)))
        a = np.zeros(values.shape)
        is_present = np.zeros(values.shape, bool)
        b_blocks = []
        for index, (component, influence, pairs) in enumerate(zip(components, influences, pair_slices, strict=True)):
            unit_indices = np.searchsorted(unit_ids, group_ids[index])
            is_present[index, unit_indices] = True
            values[index, unit_indices] = influence.values[pairs, component.contrast_index] * component.scale
            if influence.a is None or influence.b is None:
                continue
            mean_weight = get_mean_weights(self.batches[component.batch_index].solution)[component.member_index]
            weighted_scale = component.scale * np.sqrt(mean_weight)
            a[index, unit_indices] = influence.a[pairs, component.contrast_index] * weighted_scale**2
            b_block = np.zeros((len(unit_ids), influence.b.shape[2]))
            b_block[unit_indices] = influence.b[pairs, component.contrast_index] * weighted_scale
            b_blocks.append(b_block)
        return AlignedComponents(unit_ids=unit_ids, is_present=is_present, influence=values, a=a, b_blocks=b_blocks)

    def add_components(self, components: Sequence[Component]) -> ComponentSum:
        """Add the components within each cluster, by the formulas of this module."""
        aligned = self.align_components(components)
        trace_q = np.nan
        trace_q_squared = np.nan
        if aligned.b_blocks:
            traces, products = compute_q_products(aligned.a.sum(axis=0)[None], [np.hstack(aligned.b_blocks)])
            trace_q = traces[0]
            trace_q_squared = products[0, 0]
        return ComponentSum(
            unit_ids=aligned.unit_ids,
            influence=aligned.influence.sum(axis=0),
            trace_q=trace_q,
            trace_q_squared=trace_q_squared,
            cluster_count=len(aligned.unit_ids),
        )

    def sum_products(self, influence: Any, unit_ids: IntArray) -> FloatArray:
        """Apply the covariance estimator to the clusters' influence values."""
        return self.spec.estimator.sum_influence_products(influence, unit_ids, self.dependence, self.lags)


class AlignedComponents(NamedTuple):
    """The terms of m components over the G clusters of any of them, with zeros where a group has no rows.

    Attributes:
        unit_ids: The sorted cluster codes, (G,).
        is_present: Whether each component's group has rows in each cluster, (m, G).
        influence: (m, G).
        a: (m, G).
        b_blocks: For each component, (G, p); empty if the covariance needs no traces.
    """

    unit_ids: IntArray
    is_present: BoolArray
    influence: FloatArray
    a: FloatArray
    b_blocks: list[FloatArray]
