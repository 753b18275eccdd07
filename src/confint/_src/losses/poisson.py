"""The Poisson family, for a response y with mean and variance μ = exp(η)."""

import numpy as np
from scipy import special

from confint._src.base.arrays import FloatArray
from confint._src.kernels.elementary import simd_exp
from confint._src.kernels.jit import jit_strict
from confint._src.losses.base import LossInputs
from confint._src.losses.counts import CountFamily, CountLoss, CountResponse, compute_positive_mean
from confint._src.losses.links import LOG_LINK


@jit_strict
def _compute_poisson_derivatives(y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
    """Write the loss μ − y·η, the gradient μ − y and the curvature μ to `out`, of shape (3, n)."""
    for row in range(len(eta)):
        out[2, row] = simd_exp(eta[row])
    for row in range(len(eta)):
        loss = out[2, row] - y[row] * eta[row]
        gradient = out[2, row] - y[row]
        out[0, row] = loss
        out[1, row] = gradient


class PoissonResponse(CountResponse):
    """A count whose mean determines its variance. Absorbed effects do not bias the other coefficients."""

    min_classical_residual_df = 0
    absorption_refusal = None


class PoissonLoss(CountLoss):
    """The loss μ − y·η. The response need not be an integer: the estimates are consistent if the mean is correct."""

    response_type = PoissonResponse
    has_canonical_link = True

    def compute_observed_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and curvature to `out`."""
        _compute_poisson_derivatives(inputs.outcomes[0], inputs.eta, out)

    def compute_variance(self, inputs: LossInputs) -> FloatArray:
        """Compute the variance μ."""
        return compute_positive_mean(inputs)

    def compute_log_density(self, inputs: LossInputs) -> FloatArray:
        """Compute y·η − μ − log Γ(y + 1)."""
        y = inputs.outcomes[0]
        return np.asarray(y * inputs.eta - np.exp(inputs.eta) - special.gammaln(y + 1))


FAMILY = CountFamily(
    name="poisson",
    display_name="Poisson",
    loss_constructors={LOG_LINK: PoissonLoss},
    support=PoissonResponse.support,
    synonyms=("poison",),
)
