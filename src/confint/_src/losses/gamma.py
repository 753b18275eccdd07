"""The gamma family, for a positive response y with mean μ = exp(η) and a variance that is proportional to μ²."""

from collections.abc import Callable

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.losses.base import LossInputs
from confint._src.losses.family import Family
from confint._src.losses.glm import GlmResponse, LogLinkLoss
from confint._src.losses.links import LOG_LINK
from confint._src.losses.response import POSITIVE_SUPPORT, SolutionSummary


class GammaResponse(GlmResponse):
    """A positive response with V(μ) = μ², and an unknown dispersion."""

    support = POSITIVE_SUPPORT

    def compute_variance_function_sqrt(self, eta: FloatArray) -> FloatArray:
        """Compute μ."""
        return self.link.compute_mean(eta)

    def compute_dispersion(
        self, solution: SolutionSummary, load_classical_solution: Callable[[], SolutionSummary]
    ) -> float:
        """Compute Pearson's estimate, Σ((y − μ) / μ)² / (n − p)."""
        return float(load_classical_solution().residual_variance[0])

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Return NaN, because the log-likelihood requires the shape parameter."""
        return np.full(len(solution.n), np.nan)


class GammaLoss(LogLinkLoss):
    """The loss y/μ + η. The shape parameter is omitted, because it does not affect the minimiser."""

    response_type = GammaResponse
    estimates_dispersion = True
    is_convex = True  # y/μ is positive. Omit this for a family whose observed curvature can be negative.

    def compute_observed_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write the loss, the gradient 1 − y/μ and the observed curvature y/μ to `out`."""
        np.multiply(inputs.outcomes[0], np.exp(-inputs.eta), out=out[2])
        np.add(out[2], inputs.eta, out=out[0])
        np.subtract(1, out[2], out=out[1])

    def compute_variance(self, inputs: LossInputs) -> FloatArray:
        """Compute μ², to which the variance is proportional."""
        return np.exp(2 * inputs.eta)

    def compute_expected_curvature(self, inputs: LossInputs) -> FloatArray:
        """Compute the expectation of y/μ, which is 1."""
        return np.ones_like(inputs.eta)


FAMILY = Family(
    name="gamma", display_name="Gamma", loss_constructors={LOG_LINK: GammaLoss}, support=GammaResponse.support
)
