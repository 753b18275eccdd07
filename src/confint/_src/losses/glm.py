"""Base classes for the losses and response models of generalised linear models (McCullagh and Nelder, 1989)."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import UnsupportedOptionError
from confint._src.losses.base import LinearPredictorLoss, LossInputs
from confint._src.losses.capabilities import CurvatureType
from confint._src.losses.links import LOG_LINK
from confint._src.losses.response import LikelihoodResponse, MeanEstimates, SolutionSummary

_MIN_CURVATURE_FRACTION = 0.01  # of the expected curvature, for the solver of a loss that is not convex


class GlmResponse(LikelihoodResponse, ABC):
    """A response with mean μ = g⁻¹(η), and a variance that is proportional to a function V(μ)."""

    @abstractmethod
    def compute_variance_function_sqrt(self, eta: FloatArray) -> FloatArray:
        """Compute sqrt(V(μ))."""

    def compute_information(self, eta: FloatArray) -> FloatArray:
        """Compute (dμ/dη)² / V(μ)."""
        return (self.link.compute_mean_derivative(eta) / self.compute_variance_function_sqrt(eta)) ** 2

    def transform_predictions(self, eta: FloatArray, std_error: FloatArray) -> MeanEstimates:
        """Compute μ, and its standard error `std_error`·dμ/dη."""
        with np.errstate(over="ignore", invalid="ignore"):
            return MeanEstimates(
                mean=self.link.compute_mean(eta), std_error=std_error * self.link.compute_mean_derivative(eta)
            )

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Sum the log densities, because the loss omits their constant terms."""
        return sum_log_densities()

    def needs_large_sample(self, is_classical: bool) -> bool:
        """Test whether the variance is estimated from residuals, by a sandwich or through a dispersion."""
        return not is_classical or self.min_classical_residual_df > 0

    def require_marginal_effects(self, has_absorbed_effects: bool) -> None:
        """Raise UnsupportedOptionError if the fit has absorbed effects, on which dμ/dη depends."""
        if has_absorbed_effects:
            raise UnsupportedOptionError(
                f"marginal_effects() cannot be used with absorbed factors and the {self.link.name} link, because it "
                "requires the standard errors of the absorbed effects. Use exp() for ratios of means, or enter the "
                "factors as C(name) terms."
            )


class GlmLoss(LinearPredictorLoss):
    """The negative log-likelihood of a generalised linear model, for one family and link.

    Sandwich covariances use the observed curvature, and vcov="classical" uses the expected curvature. The two are
    equal for a canonical link. Leverages need a curvature that is never negative, so every covariance of a loss that
    is not convex uses the expected curvature.

    Attributes:
        response_type: The class of the family's response model.
        has_canonical_link: The link is the family's canonical link.
        is_convex: The observed curvature is nonnegative for every response and η.
        uses_expected_hessian: `compute_derivatives` writes the expected curvature in place of the observed.
    """

    response_type: type[GlmResponse]
    is_likelihood = True
    has_constant_variance = False
    has_canonical_link = False
    is_convex = False
    uses_expected_hessian = False

    @property
    def response_model(self) -> GlmResponse:
        """The family's response model, with this loss's link."""
        return self.response_type(self.link)

    @abstractmethod
    def compute_observed_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and observed curvature to `out`, of shape (3, n)."""

    def compute_expected_curvature(self, inputs: LossInputs) -> FloatArray:
        """Compute each row's Fisher information in η. With a canonical link, that is the observed curvature."""
        if not self.has_canonical_link:
            raise NotImplementedError(f"{type(self).__name__} must define compute_expected_curvature.")
        derivatives = np.empty((3, len(inputs.eta)))
        self.compute_observed_derivatives(inputs, derivatives)
        return np.asarray(derivatives[2])

    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write the loss, the gradient, and the observed or expected curvature to `out`."""
        self.compute_observed_derivatives(inputs, out)
        if self.uses_expected_hessian:
            out[2] = self.compute_expected_curvature(inputs)
        elif not self.is_convex:
            # Newton steps with at least the observed curvature do not overshoot, as those of Fisher scoring can.
            np.maximum(out[2], _MIN_CURVATURE_FRACTION * self.compute_expected_curvature(inputs), out=out[2])

    def with_curvature(self, curvature_type: CurvatureType) -> Self:
        """Switch to the expected curvature if that is requested or the loss is not convex.

        A copy makes the solution pass over the rows again, which also gives Pearson's statistic for a dispersion.
        """
        is_expected = curvature_type is CurvatureType.EXPECTED or not self.is_convex
        if not is_expected or (self.has_canonical_link and not self.estimates_dispersion):
            return self
        fisher_loss = copy.copy(self)
        fisher_loss.uses_expected_hessian = True
        return fisher_loss


class LogLinkLoss(GlmLoss):
    """A loss with the log link: the mean is exp(η)."""

    link = LOG_LINK

    def compute_initial_eta(self, means: FloatArray) -> FloatArray:
        """Compute the log of each group's mean response, or 0 where that mean is not positive."""
        return self.link.apply_link(np.where(means[:, 0] > 0, means[:, 0], 1.0))
