"""The negative binomial family, for a count y with mean μ = exp(η), dispersion α and variance μ + α·μ²."""

import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
from scipy import special

from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.elementary import simd_exp
from confint._src.kernels.jit import jit_internal, jit_strict
from confint._src.kernels.products import accumulate_weighted_sum
from confint._src.losses.base import LossInputs, NuisanceLoss, NuisanceUpdate
from confint._src.losses.counts import CountFamily, CountLoss, CountResponse, compute_positive_mean
from confint._src.losses.links import LOG_LINK
from confint._src.losses.response import SolutionSummary

# The update of α.
LOG_ALPHA_INCREMENT = 1e-3  # of the finite difference for the second derivative
MAX_LOG_ALPHA_STEP = 1.5
NONCONCAVE_LOG_ALPHA_STEP = 0.7  # the step length where the log-likelihood is not concave
NEAR_POISSON_OVERDISPERSION = 1e-2  # below this α·μ, the step is taken in α and not in log α
MAX_ALPHA = 1e12  # a larger value counts as divergence
ALPHA_TOLERANCE_FACTOR = 100  # divides the reported change, which loosens the solver's tolerance for α

# The score of α.
MIN_STIRLING_ARGUMENT = 12
COUNT_CACHE_SIZE = 64
MAX_DIGAMMA_SIZE = 300  # for a larger 1/α, the difference of two digamma values would cancel
LOG_SERIES_THRESHOLD = 1e-3  # for a smaller |u|, u − log(1 + u) is computed by its Taylor series

_INFINITE_DISPERSION = DiagnosticType(
    "infinite_dispersion",
    Severity.NOT_ESTIMABLE,
    "the dispersion has no finite estimate. Use family='poisson', whose default errors allow for any",
)


@jit_strict
def _compute_negative_binomial_derivatives(y: FloatArray, eta: FloatArray, alphas: FloatArray, out: FloatArray) -> None:
    """Write the loss (y + 1/α)·log(1 + αμ) − y·η, its gradient and its curvature to `out`, of shape (3, n).

    `alphas` has one value, or one value per row.
    """
    for row in range(len(eta)):
        out[2, row] = simd_exp(eta[row])
    for row in range(len(eta)):
        alpha = alphas[row if len(alphas) > 1 else 0]
        mean = out[2, row]
        log_inflation = math.log1p(alpha * mean)
        inverse_inflation = 1 / (1 + alpha * mean)
        out[0, row] = y[row] * (log_inflation - eta[row]) + (log_inflation / alpha if alpha * mean > 0 else mean)
        gradient = (mean - y[row]) * inverse_inflation
        curvature = mean * inverse_inflation * (1 + alpha * y[row]) * inverse_inflation
        out[1, row] = gradient
        out[2, row] = curvature


class NegativeBinomialResponse(CountResponse):
    """A count with the dispersion α."""

    summary_labels: ClassVar[Mapping[str, str]] = {"dispersion": "Dispersion", **CountResponse.summary_labels}

    def compute_dispersion(
        self, solution: SolutionSummary, load_classical_solution: Callable[[], SolutionSummary]
    ) -> float:
        """Return the maximum likelihood estimate of α."""
        assert solution.nuisance is not None
        return float(solution.nuisance[0, 0])


class NegativeBinomialLoss(CountLoss, NuisanceLoss):
    """The loss for counts with variance μ + α·μ². The maximum likelihood estimate of α, which may be 0, is used."""

    response_type = NegativeBinomialResponse
    degenerate_failure = _INFINITE_DISPERSION()

    def compute_observed_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and observed curvature to `out`."""
        _compute_negative_binomial_derivatives(inputs.outcomes[0], inputs.eta, inputs.nuisance[0].copy(), out)

    def compute_variance(self, inputs: LossInputs) -> FloatArray:
        """Compute the variance μ(1 + αμ)."""
        mean = compute_positive_mean(inputs)
        return np.asarray(mean * (1 + inputs.nuisance[0] * mean))

    def compute_expected_curvature(self, inputs: LossInputs) -> FloatArray:
        """Compute μ / (1 + αμ)."""
        return np.asarray(1 / (np.exp(-inputs.eta) + inputs.nuisance[0]))

    def compute_log_density(self, inputs: LossInputs) -> FloatArray:
        """Compute the log-likelihood, which is the Poisson log-likelihood where α = 0."""
        y = inputs.outcomes[0]
        alpha = inputs.nuisance[0]
        derivatives = np.empty((3, len(inputs.eta)))
        self.compute_observed_derivatives(inputs, derivatives)
        log_normalizer = y * np.log(alpha) - special.betaln(1 / alpha, y + 1) - np.log(y + 1 / alpha)
        return np.asarray(np.where(alpha > 0, log_normalizer, -special.gammaln(y + 1)) - derivatives[0])

    def update_nuisance(
        self, rows: BlockSource, get_inputs: Callable[[DesignBlock], LossInputs], nuisance: FloatArray | None
    ) -> NuisanceUpdate:
        """Update each group's α.

        It starts at 0. After the Poisson fit it is the moment estimate, and later updates are Newton steps in log α.
        """
        ones = np.ones(rows.group_count)
        if nuisance is None:
            return NuisanceUpdate(nuisance=np.zeros((rows.group_count, 1)), relative_change=ones, eta_scale=ones)

        def accumulate_block(block: DesignBlock, out: FloatArray) -> None:
            """Add the sums of (y − μ)² − y, μ², μ, and the score at α and at a slightly larger α."""
            inputs = get_inputs(block)
            y = inputs.outcomes[0]
            (row_alphas,) = inputs.nuisance
            mean = np.exp(inputs.eta)
            scores = [
                _compute_dispersion_scores(y, mean, row_alphas * factor) for factor in (1, np.exp(LOG_ALPHA_INCREMENT))
            ]
            summands = np.array([(y - mean) ** 2 - y, mean * mean, mean, *scores])
            accumulate_weighted_sum(summands, block.weights, block.segments, out)

        alpha = nuisance[:, 0]
        (group_sums,) = rows.reduce_blocks(accumulate_block, (5,))
        excess_variance, squared_mean_sum, mean_sum, score, shifted_score = group_sums.T
        second_derivative = (shifted_score - score) / LOG_ALPHA_INCREMENT
        newton_step = np.clip(-score / second_derivative, -MAX_LOG_ALPHA_STEP, MAX_LOG_ALPHA_STEP)
        log_step = np.where(second_derivative < 0, newton_step, NONCONCAVE_LOG_ALPHA_STEP * np.sign(score))
        typical_mean = np.nan_to_num(squared_mean_sum / mean_sum)

        # Near the Poisson limit, log α is unbounded. A Fisher scoring step in α itself can reach 0.
        alpha_score = np.where(alpha > 0, score / alpha, excess_variance / 2)
        scoring_alpha = np.fmax(alpha + 2 * alpha_score / squared_mean_sum, 0.0)
        is_near_poisson = alpha * typical_mean < NEAR_POISSON_OVERDISPERSION
        new_alpha = np.where(is_near_poisson, scoring_alpha, alpha * np.exp(log_step))
        relative_variance_change = np.abs(new_alpha - alpha) * typical_mean / (1 + alpha * typical_mean)
        return NuisanceUpdate(
            nuisance=np.where(new_alpha < MAX_ALPHA, new_alpha, np.nan)[:, None],
            relative_change=relative_variance_change / ALPHA_TOLERANCE_FACTOR,
            eta_scale=ones,
        )

    def get_alternative_start(self, nuisance: FloatArray) -> FloatArray | None:
        """Restart from α = 1 where α = 0, because a few large counts can make the Poisson fit a local maximum."""
        return np.where(nuisance == 0, 1.0, nuisance) if (nuisance == 0).any() else None


@jit_internal
def _compute_digamma_minus_log(x: float) -> float:
    """Compute digamma(x) − log(x), by the recurrence up to x = 12 and then Stirling's series in s = 1/x².

    With `scipy.special.digamma` outside the kernel instead, a fit takes 1.15 to 1.6 times as long.
    """
    initial_x = x
    value = 0.0
    while x < MIN_STIRLING_ARGUMENT:
        value -= 1 / x
        x += 1
    s = 1 / (x * x)
    value -= 0.5 / x + s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s * (1 / 132 - s * 691 / 32760)))))
    return value if x == initial_x else value + math.log(x / initial_x)


@jit_strict
def _write_dispersion_scores(y: FloatArray, mean: FloatArray, alphas: FloatArray, out: FloatArray) -> None:
    """Write each row's derivative of the negative binomial log-likelihood in log α to `out`.

    With size = 1/α, u = α(y − μ) / (1 + αμ) and D(x) = digamma(x) − log(x):

        score = size (u − log(1 + u) − count_term)        count_term = D(y + size) − D(size)

    `alphas` has one value, or one value per row. The count term does not depend on μ, so it is cached for small
    integer y.
    """
    cached_terms = np.empty(COUNT_CACHE_SIZE)
    cached_alphas = np.full(COUNT_CACHE_SIZE, np.nan)
    for row in range(len(y)):
        alpha = alphas[row if len(alphas) > 1 else 0]
        cache_index = int(min(y[row], COUNT_CACHE_SIZE - 1))
        size = 1 / alpha
        u = (y[row] - mean[row]) * alpha / (1 + alpha * mean[row])
        if cache_index == y[row] and cached_alphas[cache_index] == alpha:
            count_term = cached_terms[cache_index]
        elif size > MAX_DIGAMMA_SIZE:  # subtract the two series term by term
            count_term = y[row] / (2 * size * (size + y[row])) + (1 / size**2 - 1 / (size + y[row]) ** 2) / 12
        else:
            count_term = _compute_digamma_minus_log(y[row] + size) - _compute_digamma_minus_log(size)
        if cache_index == y[row]:
            cached_terms[cache_index] = count_term
            cached_alphas[cache_index] = alpha
        if abs(u) < LOG_SERIES_THRESHOLD:
            out[row] = size * (u * u * (1 / 2 - u / 3 + u * u / 4) - count_term)
        else:
            out[row] = size * (u - math.log((1 + alpha * y[row]) / (1 + alpha * mean[row])) - count_term)


def _compute_dispersion_scores(y: FloatArray, mean: FloatArray, alpha: FloatArray) -> FloatArray:
    """Compute each row's derivative of the negative binomial log-likelihood in log α."""
    scores = np.empty(len(y))
    _write_dispersion_scores(y, mean, alpha, scores)
    return scores


FAMILY = CountFamily(
    name="negbin",
    display_name="Negative binomial",
    loss_constructors={LOG_LINK: NegativeBinomialLoss},
    support=NegativeBinomialResponse.support,
    synonyms=("negativebinomial", "negative binomial", "nbinom"),
)
