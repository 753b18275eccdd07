"""The base of the estimators whose meat is a sum over independent rows or clusters."""

from confint._src.base.arrays import FloatArray
from confint._src.covariance.passes import accumulate_partition_sums
from confint._src.covariance.specification import CovarianceEstimator, CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput, SandwichSums
from confint._src.frame.dependence import SamplingUnits
from confint._src.solvers.solution import ModelSolution


class SandwichEstimator(CovarianceEstimator):
    """An estimator whose meat is Σ (cᵀ(I − H_g)^(−power)·s_g)² over units g with scores s_g and Hessians H_g.

    The power is `leverage_exponent`. A subclass sets that and the factor.
    """

    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Make one pass over the units of each partition."""
        return accumulate_partition_sums(solution, spec, dependence, contrasts, output)
