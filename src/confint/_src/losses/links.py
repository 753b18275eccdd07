"""Link functions g, which relate the mean μ of the response to the linear predictor: η = g(μ)."""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import reject_options
from confint._src.kernels.elementary import simd_exp
from confint._src.kernels.jit import jit_strict


class Link(ABC):
    """An increasing link function. Each method is elementwise, on arrays of any shape.

    Attributes:
        name: The value of `link=` that selects it.
        synonyms: Other names, for which an error message suggests `name`.
        exponentiated_label: The name of the exponentiated coefficients, or "" if they have none.
    """

    name: str
    synonyms: tuple[str, ...] = ()
    exponentiated_label = ""

    @abstractmethod
    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Compute η = g(μ)."""

    @abstractmethod
    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Compute the inverse link, μ = g⁻¹(η)."""

    @abstractmethod
    def compute_mean_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute dμ/dη."""

    @abstractmethod
    def compute_mean_second_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute d²μ/dη²."""

    def compute_mean_power(self, eta: FloatArray, exponent: float) -> FloatArray:
        """Compute μ to the power `exponent`."""
        return np.asarray(self.compute_mean(eta) ** exponent)

    def validate_exposure(self, exposure: object) -> None:
        """Raise UnsupportedOptionError if `exposure` is passed and an offset does not multiply the mean."""
        reject_options(f"with the {self.name} link. It is for the log link; use offset=.", exposure=exposure)


class IdentityLink(Link):
    """The link η = μ."""

    name = "identity"
    synonyms = ("linear",)

    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Return μ itself."""
        return mean

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Return η itself."""
        return eta

    def compute_mean_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute dμ/dη = 1."""
        return np.ones_like(eta)

    def compute_mean_second_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute d²μ/dη² = 0."""
        return np.zeros_like(eta)


class LogLink(Link):
    """The link η = log μ."""

    name = "log"
    synonyms = ("ln",)
    exponentiated_label = "Ratios of means"

    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Compute log μ."""
        return np.log(mean)

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Compute exp(η), which is μ and each of its derivatives."""
        return np.exp(eta)

    compute_mean_derivative = compute_mean
    compute_mean_second_derivative = compute_mean

    def compute_mean_power(self, eta: FloatArray, exponent: float) -> FloatArray:
        """Compute exp(exponent·η), which can be finite and positive where μ overflows or underflows."""
        return np.exp(exponent * eta)

    def validate_exposure(self, exposure: object) -> None:
        """Accept any `exposure`, because its log is an offset."""


@jit_strict
def _write_expit(eta: FloatArray, derivative: bool, out: FloatArray) -> None:
    """Write the logistic function of `eta` to `out`, or its derivative if `derivative` is true."""
    for row in range(len(eta)):
        odds = simd_exp(-abs(eta[row]))
        larger_probability = 1 / (1 + odds)
        if derivative:
            value = odds * larger_probability * larger_probability
        else:
            value = larger_probability if eta[row] >= 0 else odds * larger_probability
        out[row] = value


def _compute_expit(eta: FloatArray, derivative: bool) -> FloatArray:
    """Compute the logistic function, or its derivative, for an array of any shape."""
    flat_eta = np.require(eta, np.float64, ["C", "W"]).ravel()
    result = np.empty(np.shape(eta))
    _write_expit(flat_eta, derivative, result.reshape(-1))
    return result


class LogitLink(Link):
    """The link η = log(μ / (1 − μ))."""

    name = "logit"
    synonyms = ("logistic",)
    exponentiated_label = "Odds ratios"

    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Compute log(μ / (1 − μ))."""
        return np.asarray(special.logit(mean))

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Compute μ = 1 / (1 + exp(−η))."""
        return _compute_expit(eta, derivative=False)

    def compute_mean_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute dμ/dη = μ(1 − μ)."""
        return _compute_expit(eta, derivative=True)

    def compute_mean_second_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute d²μ/dη² = μ(1 − μ)(1 − 2μ)."""
        return self.compute_mean_derivative(eta) * (1 - 2 * self.compute_mean(eta))


class ProbitLink(Link):
    """The link η = Φ⁻¹(μ), where Φ is the standard normal distribution function and φ is its density."""

    name = "probit"

    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Compute Φ⁻¹(μ)."""
        return np.asarray(special.ndtri(mean))

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Compute μ = Φ(η)."""
        return np.asarray(special.ndtr(eta))

    def compute_mean_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute dμ/dη = φ(η)."""
        return np.exp(-eta * eta / 2) / math.sqrt(2 * math.pi)

    def compute_mean_second_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute d²μ/dη² = −η φ(η)."""
        return -eta * self.compute_mean_derivative(eta)


class CloglogLink(Link):
    """The complementary log-log link, η = log(−log(1 − μ))."""

    name = "cloglog"
    exponentiated_label = "Hazard ratios"

    def apply_link(self, mean: FloatArray) -> FloatArray:
        """Compute log(−log(1 − μ))."""
        return np.log(-np.log1p(-mean))

    def compute_mean(self, eta: FloatArray) -> FloatArray:
        """Compute μ = 1 − exp(−exp(η))."""
        return -np.expm1(-np.exp(eta))

    def compute_mean_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute dμ/dη = exp(η − exp(η))."""
        return np.exp(eta - np.exp(eta))

    def compute_mean_second_derivative(self, eta: FloatArray) -> FloatArray:
        """Compute d²μ/dη² = exp(η − exp(η)) − exp(2η − exp(η)), a form that is 0 where exp(η) overflows."""
        log_derivative = eta - np.exp(eta)
        return np.asarray(np.exp(log_derivative) - np.exp(log_derivative + eta))


IDENTITY_LINK = IdentityLink()
LOG_LINK = LogLink()
LOGIT_LINK = LogitLink()
PROBIT_LINK = ProbitLink()
CLOGLOG_LINK = CloglogLink()
