"""The cluster-robust covariances. Cluster g has the score s_g and the whitened Hessian H_g."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import InvalidInputError
from confint._src.covariance.absorbed import compute_nested_rank
from confint._src.covariance.estimators.sandwich import SandwichEstimator
from confint._src.covariance.specification import CovarianceSpec, UnitSummary
from confint._src.covariance.sums import CovarianceOutput, SandwichSums
from confint._src.frame.dependence import SamplingUnits, as_cluster_codes, unpack_sampling_units
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.solvers.solution import ModelSolution

MIN_RELIABLE_CLUSTER_COUNT = 40  # without a leverage adjustment

_FEW_CLUSTERS = DiagnosticType(
    "few_clusters",
    Severity.NOTE,
    "{vcov} intervals are often too narrow with under {min_count} clusters; the default is not.",
)


class ClusterRobustEstimator(SandwichEstimator):
    """An estimator that needs `cluster`. `row_counterpart` names the one for independent rows, for messages."""

    row_counterpart: ClassVar[str]
    accepts_clusters = True

    def validate_dependence(self, spec: CovarianceSpec) -> None:
        """Raise InvalidInputError without clusters."""
        if not spec.cluster_names:
            raise InvalidInputError(
                f"vcov={self.name!r} needs cluster=. For independent rows, use {self.row_counterpart!r}."
            )


class CR0(ClusterRobustEstimator):
    """The sum of squared cluster scores (Liang and Zeger, 1986)."""

    name = "CR0"
    row_counterpart = "HC0"

    def generate_diagnostics(self, spec: CovarianceSpec, units: UnitSummary) -> Iterator[tuple[Diagnostic, BoolArray]]:
        """Yield a note for the groups with few clusters, unless Satterthwaite's df allow for that."""
        if not spec.has_satterthwaite_df:
            has_few_clusters = units.unit_counts < MIN_RELIABLE_CLUSTER_COUNT
            yield _FEW_CLUSTERS(vcov=self.name, min_count=MIN_RELIABLE_CLUSTER_COUNT), has_few_clusters


class CR1(CR0):
    """CR0 times G / (G − 1) and, for least squares, (n − 1) / (n − k), as in Stata.

    Absorbed factors that are nested in the clusters do not count in k.
    """

    name = "CR1"
    row_counterpart = "HC1"

    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Accumulate the sums of CR0, with the rank of the nested factors."""
        partition_sums = super().accumulate_sums(solution, spec, dependence, contrasts, output)
        if solution.fixed_effects is None:
            return partition_sums
        cluster_dimensions, _ = unpack_sampling_units(dependence)
        nested_rank = compute_nested_rank(solution, list(map(as_cluster_codes, cluster_dimensions)))
        return [replace(sums, nested_rank=nested_rank) for sums in partition_sums]

    def compute_unit_count_factor(self, unit_counts: FloatArray) -> FloatArray:
        """Compute G / (G − 1)."""
        return unit_counts / np.maximum(unit_counts - 1, 1)

    def compute_model_factor(self, solution: ModelSolution, sums: SandwichSums) -> FloatArray:
        """Compute (n − 1) / (n − k) for least squares."""
        return np.reshape(solution.compute_regressor_correction(sums.nested_rank), (-1, 1))


class CR2(ClusterRobustEstimator):
    """Scores multiplied by (I − H_g)^(−½), with Satterthwaite's df (Bell and McCaffrey, 2002)."""

    name = "CR2"
    row_counterpart = "HC2"
    required_capabilities = frozenset({Capability.SYMMETRIC_HESSIAN})
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 0.5
    uses_precisions = True
    defaults_to_satterthwaite = True


class CR3(ClusterRobustEstimator):
    """Scores multiplied by (I − H_g)⁻¹, which is the one-step jackknife (Mancl and DeRouen, 2001)."""

    name = "CR3"
    row_counterpart = "HC3"
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 1.0
