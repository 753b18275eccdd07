"""The classical covariance: the inverse of the Fisher information, times any dispersion."""

from confint._src.base.arrays import FloatArray
from confint._src.covariance.passes import build_identity_sums
from confint._src.covariance.specification import CovarianceEstimator, CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput, SandwichSums
from confint._src.frame.dependence import SamplingUnits
from confint._src.losses.capabilities import Capability, CurvatureType
from confint._src.solvers.solution import ModelSolution


class Classical(CovarianceEstimator):
    """The covariance φ·H⁻¹, with the expected Hessian H and the dispersion φ."""

    name = "classical"
    is_model_based = True
    required_capabilities = frozenset({Capability.LIKELIHOOD})
    curvature_type = CurvatureType.EXPECTED
    accepts_satterthwaite = False

    def accumulate_sums(
        self,
        solution: ModelSolution,
        spec: CovarianceSpec,
        dependence: SamplingUnits | None,
        contrasts: FloatArray,
        output: CovarianceOutput,
    ) -> list[SandwichSums]:
        """Return the identity as the whitened meat, without reading the data."""
        return [build_identity_sums(solution, contrasts, output)]

    def compute_model_factor(self, solution: ModelSolution, sums: SandwichSums) -> FloatArray:
        """Return the dispersion."""
        return solution.dispersion[:, None]

    def compute_df(self, solution: ModelSolution, spec: CovarianceSpec, sums: SandwichSums) -> FloatArray:
        """Return the df of the dispersion."""
        return solution.dispersion_df
