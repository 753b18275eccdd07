"""The estimators that vcov="calibrated" selects: the calibrated jackknife, and two for losses that it does not suit."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.covariance.estimators.classical import Classical
from confint._src.covariance.estimators.sandwich import SandwichEstimator
from confint._src.covariance.specification import DEFAULT_VCOV_NAME, CovarianceSpec, UnitSummary
from confint._src.covariance.sums import TRACE_Q, CovarianceOutput, SandwichSums
from confint._src.frame.dependence import SamplingUnits, unpack_sampling_units
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution

_MIN_PERIODS_PER_BLOCK = 8

_SHORT_TIME_BLOCKS = DiagnosticType(
    "short_time_blocks",
    Severity.NOTE,
    "The blocks of time have under {min_count} periods each, so the intervals are too narrow if the dependence is "
    "strong or lasts longer.",
)


class DefaultEstimator(SandwichEstimator):
    """A default covariance. It takes clusters, and blocks of time as clusters."""

    is_default = True
    accepts_clusters = True
    accepts_time = True

    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Accumulate the sandwich sums and, if rows are grouped observations, the floor of `variance_floor`."""
        partition_sums = super().accumulate_sums(solution, spec, dependence, contrasts, output)
        within_row_meat = build_score_provider(solution).compute_within_row_meat()
        if within_row_meat is None:
            return partition_sums
        floor = contrasts @ within_row_meat @ contrasts.swapaxes(1, 2)
        if output is CovarianceOutput.VARIANCES:
            floor = floor.diagonal(axis1=1, axis2=2)
        return [replace(sums, min_variance=floor) for sums in partition_sums]

    def generate_diagnostics(self, spec: CovarianceSpec, units: UnitSummary) -> Iterator[tuple[Diagnostic, BoolArray]]:
        """Yield a note for the groups whose blocks of time are short, if those are the only units."""
        _, time_index = unpack_sampling_units(units.dependence)
        if time_index is not None and not spec.cluster_names:
            has_short_blocks = np.minimum(units.n, len(time_index.times)) < _MIN_PERIODS_PER_BLOCK * units.unit_counts
            yield _SHORT_TIME_BLOCKS(min_count=_MIN_PERIODS_PER_BLOCK), has_short_blocks


class CalibratedJackknife(DefaultEstimator):
    """The one-step jackknife divided by tr Q, which makes it unbiased under the working model of `covariance.sums`."""

    name = DEFAULT_VCOV_NAME
    required_capabilities = frozenset({Capability.SYMMETRIC_HESSIAN})
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 1.0
    is_trace_calibrated = True
    defaults_to_satterthwaite = True

    def compute_model_factor(self, solution: ModelSolution, sums: SandwichSums) -> FloatArray:
        """Compute 1 / tr Q for each contrast."""
        return 1 / sums.satterthwaite_sums[:, TRACE_Q]

    def simplify_spec(self, solution: ModelSolution, spec: CovarianceSpec) -> CovarianceSpec:
        """Use the textbook t interval for an unweighted mean. It is exactly the same, and needs no second pass."""
        if not solution.is_unweighted_mean:
            return spec
        return CovarianceSpec(Classical(), df=None if spec.has_satterthwaite_df else spec.df)


class OneStepJackknife(DefaultEstimator):
    """The one-step jackknife of G units with Tukey's factor and G − 1 df. Estimating equations have no matrix Q."""

    name = "one-step jackknife"
    curvature_type = CurvatureType.POSITIVE
    leverage_exponent = 1.0

    def compute_unit_count_factor(self, unit_counts: FloatArray) -> FloatArray:
        """Compute (G − 1) / G."""
        return np.maximum(unit_counts - 1, 0) / np.maximum(unit_counts, 1)

    def compute_df(self, solution: ModelSolution, spec: CovarianceSpec, sums: SandwichSums) -> FloatArray:
        """Compute G − 1."""
        return sums.unit_counts - 1


class NominalSandwich(DefaultEstimator):
    """The sandwich of independent rows whose squared gradients are known in expectation, as for a quantile."""

    name = "sandwich"
    required_capabilities = frozenset({Capability.KNOWN_SCORE_VARIANCE})
    curvature_type = CurvatureType.NOMINAL
    defaults_to_satterthwaite = True
    accepts_clusters = False
    accepts_time = False
