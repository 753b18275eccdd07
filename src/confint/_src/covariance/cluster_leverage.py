"""Selection of a covariance's cluster aggregator, and the leverage adjustment of its chunks."""

from dataclasses import dataclass, replace

from confint._src.base.arrays import FloatArray
from confint._src.covariance.adjustments import (
    AdjustedClusters,
    adjust_estimating_equations,
    adjust_for_cluster_leverage,
    adjust_with_unequal_precisions,
)
from confint._src.covariance.aggregation import ClusterAggregator, RowAggregator
from confint._src.covariance.in_memory_aggregation import InMemoryClusterAggregator
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.streamed import StreamedClusterAggregator
from confint._src.frame.dependence import OneWayClusters, StreamedClusters
from confint._src.solvers.scores.base import HessianDetail, UnitScores, multiply_stacked
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution


@dataclass(frozen=True)
class ClusterLeverageAdjuster:
    """Applies (I − H_g)^(−power) to the score of each cluster g.

    Attributes:
        aggregator: The aggregator that produces the cluster scores.
        covariance_spec: The covariance specification.
        contrasts: Whitened contrasts, (K, q, p).
    """

    aggregator: ClusterAggregator
    covariance_spec: CovarianceSpec
    contrasts: FloatArray

    def adjust_chunk(self, chunk: UnitScores) -> AdjustedClusters:
        """Compute the leverage-adjusted influence of each cluster in `chunk` on each contrast."""
        aggregator = self.aggregator
        contrast_columns = aggregator.select_for_clusters(self.contrasts, chunk.cluster_indices).swapaxes(-1, -2)
        raw_influence = multiply_stacked(chunk.scores[:, None], contrast_columns)[:, 0]
        tolerance = aggregator.select_for_clusters(aggregator.solution.leverage_tolerance, chunk.cluster_indices)
        if chunk.jacobians is not None:
            return adjust_estimating_equations(
                chunk, contrast_columns, self.covariance_spec.leverage_exponent, tolerance
            )
        if chunk.hessian_factors is None:
            empty = raw_influence[:, :0]
            return AdjustedClusters(
                influence=raw_influence, adjusted_loadings=empty, q_diagonal=empty, unit_leverage_loadings=None
            )
        loadings = multiply_stacked(chunk.hessian_factors, contrast_columns)
        if aggregator.hessian_detail == HessianDetail.OBSERVATIONS:
            return adjust_with_unequal_precisions(chunk, loadings, tolerance)._replace(loadings=loadings)
        return adjust_for_cluster_leverage(
            chunk, raw_influence, loadings, self.covariance_spec.leverage_exponent, tolerance
        )._replace(loadings=loadings)


def build_cluster_aggregator(
    solution: ModelSolution, spec: CovarianceSpec, clusters: OneWayClusters | None
) -> ClusterAggregator:
    """Build the aggregator that suits the data source and `spec`. Without `clusters`, each row is one."""
    if clusters is None:
        return RowAggregator.from_rows(build_score_provider(solution))
    if isinstance(clusters, StreamedClusters):
        aggregator = StreamedClusterAggregator.from_streamed_clusters(solution, clusters)
    else:
        aggregator = InMemoryClusterAggregator.from_solution(solution, clusters)
    if spec.estimator.uses_precisions and aggregator.has_unequal_precisions:
        return replace(aggregator, hessian_detail=HessianDetail.OBSERVATIONS)
    return aggregator
