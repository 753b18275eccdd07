"""The binomial family, with the logit, probit and complementary log-log links.

The response columns are the proportion of successes y and, for grouped data, the number of trials m.
"""

import math
from abc import abstractmethod

import numpy as np
from scipy import special

from confint._src.base.arrays import FloatArray, NumericArray
from confint._src.base.errors import InvalidInputError, format_value, reject_options
from confint._src.formula.parser import Factor
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.kernels.elementary import simd_exp, simd_log1p
from confint._src.kernels.jit import jit_strict
from confint._src.losses.base import LossInputs
from confint._src.losses.family import Family, FamilyResponse, ResponseSpec
from confint._src.losses.glm import GlmLoss, GlmResponse
from confint._src.losses.links import CLOGLOG_LINK, LOGIT_LINK, PROBIT_LINK, Link
from confint._src.losses.response import NONNEGATIVE_SUPPORT

MIN_START_PROBABILITY = 1e-9  # keeps the link of the starting value finite
MIN_BERNOULLI_VARIANCE = 1e-10
PROBIT_ASYMPTOTIC_ETA = 1e4  # beyond it, rounding dominates the curvature's formula, so its limit of 1 is used
MAX_CLOGLOG_ETA = 600  # keeps exp(η) finite and nonzero
MAX_CLOGLOG_RATE = 1000  # rate / (exp(rate) − 1) is already 0 here
CLOGLOG_SERIES_RATE = 1e-4  # below it, the curvature's formula cancels, so its Taylor series is used


class BinomialResponse(GlmResponse):
    """A proportion of successes, with V(μ) = μ(1 − μ)."""

    support = NONNEGATIVE_SUPPORT
    min_classical_residual_df = 0
    absorption_refusal = (
        "A binomial model cannot: each level's effect is estimated from few rows, and that biases the coefficients "
        "however many levels there are (the incidental parameters problem). With many rows in each level, enter it as "
        "C(name). Otherwise use ols() for a linear probability model."
    )
    prediction_interval_refusal = (
        "interval='observation' cannot be used with a binomial model: a new outcome is an event or not, so its "
        "interval is uninformative. Use interval='mean' for its probability."
    )

    def compute_variance_function_sqrt(self, eta: FloatArray) -> FloatArray:
        """Compute sqrt(μ(1 − μ))."""
        mean = self.link.compute_mean(eta)
        return np.sqrt(mean * (1 - mean))

    def describe_missing_band(self, reason: str) -> list[str]:
        """Return no footnote, because a binary response is not expected to have a prediction band."""
        return []


class BinomialLoss(GlmLoss):
    """The loss −y·log μ − (1 − y)·log(1 − μ) per trial, where μ is the success probability."""

    is_convex = True
    response_type = BinomialResponse

    @abstractmethod
    def compute_trial_derivatives(self, y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
        """Write the loss, gradient and curvature per trial to `out`, for the proportion of successes `y`."""

    def compute_observed_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write the derivatives per trial, multiplied by the number of trials, to `out`."""
        self.compute_trial_derivatives(inputs.outcomes[0], inputs.eta, out)
        if len(inputs.outcomes) > 1:
            out *= inputs.outcomes[1]

    def compute_expected_curvature(self, inputs: LossInputs) -> FloatArray:
        """Compute -m g_1 g_0, for m trials and the gradients g_1 of a success and g_0 of a failure."""
        success_gradient, failure_gradient = self._compute_trial_gradients(inputs.eta)
        return np.asarray(-success_gradient * failure_gradient * _get_trial_counts(inputs))

    def has_grouped_rows(self, outcome_count: int) -> bool:
        """Test whether there is a column of trial counts."""
        return outcome_count > 1

    def compute_within_row_variation(self, inputs: LossInputs) -> FloatArray:
        """Compute m y (1 - y) (g_1 - g_0)^2, for m trials with proportion y and trial gradients g_1 and g_0."""
        success_gradient, failure_gradient = self._compute_trial_gradients(inputs.eta)
        y = inputs.outcomes[0]
        return np.asarray(_get_trial_counts(inputs) * y * (1 - y) * (success_gradient - failure_gradient) ** 2)

    def _compute_trial_gradients(self, eta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute the gradient of one success and of one failure."""
        success, failure = np.empty((2, 3, len(eta)))
        self.compute_trial_derivatives(np.ones(len(eta)), eta, success)
        self.compute_trial_derivatives(np.zeros(len(eta)), eta, failure)
        return success[1], failure[1]

    def compute_initial_eta(self, means: FloatArray) -> FloatArray:
        """Compute the link of each group's mean proportion, clipped away from 0 and 1."""
        probability = np.minimum(np.maximum(means[:, 0], MIN_START_PROBABILITY), 1 - MIN_START_PROBABILITY)
        return self.link.apply_link(probability)

    def get_recession_direction(self, outcomes: FloatArray) -> FloatArray:
        """Get the recession direction: +1 for rows with only successes, −1 for only failures, and otherwise 0."""
        return np.where(outcomes[0] == 1, 1.0, np.where(outcomes[0] == 0, -1.0, 0.0))

    def compute_variance(self, inputs: LossInputs) -> FloatArray:
        """Compute the variance μ(1 − μ) / m of the proportion of successes."""
        mean = self.link.compute_mean(inputs.eta)
        return np.maximum(mean * (1 - mean), MIN_BERNOULLI_VARIANCE) / _get_trial_counts(inputs)

    def compute_log_density(self, inputs: LossInputs) -> FloatArray:
        """Compute the log-likelihood, including the log binomial coefficient for grouped data."""
        derivatives = np.empty((3, len(inputs.eta)))
        self.compute_observed_derivatives(inputs, derivatives)
        if len(inputs.outcomes) == 1:
            return np.asarray(-derivatives[0])
        proportion = inputs.outcomes[0]
        trial_counts = _get_trial_counts(inputs)
        log_beta = special.betaln(proportion * trial_counts + 1, (1 - proportion) * trial_counts + 1)
        return np.asarray(-derivatives[0] - np.log1p(trial_counts) - log_beta)


def _get_trial_counts(inputs: LossInputs) -> FloatArray | float:
    """Get each row's number of trials, which is 1 for ungrouped data."""
    return inputs.outcomes[1] if len(inputs.outcomes) > 1 else 1.0


@jit_strict
def _compute_logit_derivatives(y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
    """Write the logistic loss, gradient and curvature per trial to `out`, of shape (3, n).

    They are computed from the odds exp(−|η|) of the less probable outcome, so neither tail overflows or cancels.
    """
    for row in range(len(eta)):
        out[1, row] = simd_exp(-abs(eta[row]))
    for row in range(len(eta)):
        out[0, row] = simd_log1p(out[1, row])
    for row in range(len(eta)):
        odds = out[1, row]
        larger_probability = 1 / (1 + odds)
        # The observed proportion of the outcome that is less probable at η.
        unlikely_proportion = 1 - y[row] if eta[row] >= 0 else y[row]
        residual = unlikely_proportion - odds * larger_probability
        out[0, row] += unlikely_proportion * abs(eta[row])
        out[1, row] = residual if eta[row] >= 0 else -residual
        out[2, row] = odds * larger_probability * larger_probability


class LogitLoss(BinomialLoss):
    """The binomial loss with μ = 1 / (1 + exp(−η))."""

    link = LOGIT_LINK
    has_canonical_link = True

    def compute_trial_derivatives(self, y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
        """Write the loss, gradient and curvature per trial to `out`."""
        _compute_logit_derivatives(y, eta, out)


@jit_strict
def _compute_probit_derivatives(y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
    """Write the probit loss, gradient and curvature per trial to `out`, of shape (3, n).

    On entry, out[0] must hold erfcx(|η|/√2), which gives both normal tails without overflow or cancellation.
    """
    for row in range(len(eta)):
        abs_eta = abs(eta[row])
        scaled_erfc = out[0, row]
        gaussian = math.exp(-eta[row] * eta[row] / 2)
        # The observed proportion of the outcome that is less probable at η.
        unlikely_proportion = 1 - y[row] if eta[row] >= 0 else y[row]
        loss = 0.0
        gradient = 0.0  # with respect to |η|
        curvature = 0.0
        if unlikely_proportion != 0:
            hazard = math.sqrt(2 / math.pi) / scaled_erfc
            loss = unlikely_proportion * (abs_eta * abs_eta / 2 - math.log(scaled_erfc / 2))
            gradient = unlikely_proportion * hazard
            curvature = unlikely_proportion * (1.0 if abs_eta > PROBIT_ASYMPTOTIC_ETA else hazard * (hazard - abs_eta))
        if unlikely_proportion != 1:
            tail_probability = scaled_erfc * gaussian / 2
            likely_proportion = 1 - unlikely_proportion
            hazard = gaussian / math.sqrt(2 * math.pi) / (1 - tail_probability)
            loss -= likely_proportion * math.log1p(-tail_probability)
            gradient -= likely_proportion * hazard
            curvature += likely_proportion * hazard * (hazard + abs_eta)
        signed_gradient = gradient if eta[row] >= 0 else -gradient
        out[0, row] = loss
        out[1, row] = signed_gradient
        out[2, row] = curvature


class ProbitLoss(BinomialLoss):
    """The binomial loss with μ = Φ(η), the standard normal distribution function."""

    link = PROBIT_LINK

    def compute_trial_derivatives(self, y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
        """Write the loss, gradient and curvature per trial to `out`."""
        special.erfcx(np.abs(eta) / math.sqrt(2), out=out[0])
        _compute_probit_derivatives(y, eta, out)


class CloglogLoss(BinomialLoss):
    """The binomial loss with the complementary log-log link: μ = 1 − exp(−exp(η))."""

    link = CLOGLOG_LINK

    def compute_trial_derivatives(self, y: FloatArray, eta: FloatArray, out: FloatArray) -> None:
        """Write the loss, gradient and curvature per trial to `out`. For a failure, all three equal exp(η)."""
        rate = np.exp(np.clip(eta, -MAX_CLOGLOG_ETA, MAX_CLOGLOG_ETA))
        success_score = 1 / special.exprel(np.minimum(rate, MAX_CLOGLOG_RATE))  # rate / (exp(rate) − 1)
        log_probability = np.where(rate < 1, np.log(-np.expm1(-rate)), np.log1p(-np.exp(-rate)))
        success_loss = np.where(eta < -MAX_CLOGLOG_ETA, -eta, -log_probability)
        success_curvature = success_score * np.where(
            rate < CLOGLOG_SERIES_RATE, rate / 2 + rate * np.minimum(rate, 1) / 12, success_score + rate - 1
        )
        out[:] = y * np.array([success_loss, -success_score, success_curvature]) + (1 - y) * rate


class BinomialFamily(Family):
    """The family of a binary response or, with `trials=`, of a number of successes."""

    def format_model_name(self, link: Link) -> str:
        """Format the name of the model, which is "Logistic regression" for the logit link."""
        return "Logistic regression" if link is LOGIT_LINK else super().format_model_name(link)

    def validate_options(self, trials: object, event: object) -> None:
        """Raise UnsupportedOptionError if both `trials` and `event` are passed."""
        if trials is not None:
            reject_options("with trials=, where the outcome is a number of successes.", event=event)

    def resolve_event(self, response: Factor, trials: Factor | None, event: object, frame: FrameSource) -> object:
        """Validate a binary response and return its event. Return None for 0 and 1, or for numbers of successes."""
        return outcomes.resolve_event_level(response, frame, event) if trials is None else None

    def prepare_response(self, spec: ResponseSpec, frame: FrameSource) -> FamilyResponse:
        """Prepare the proportion of successes, and count each group's successes or failures, whichever are fewer."""
        if spec.trials is None:
            return _prepare_binary_response(spec.response, frame, spec.event_label)
        return _prepare_binomial_response(spec.response, spec.trials, frame)


def _prepare_binary_response(response: Factor, frame: FrameSource, event_label: object) -> FamilyResponse:
    """Prepare the indicator of `event_label`. The event count is that of the rarer outcome."""
    flag_events = outcomes.prepare_event_mask(response, frame, event_label)

    def count_outcomes(chunk: ModelFrame) -> FloatArray:
        """Count the events and the non-events in each group, of shape (2, K)."""
        is_event = flag_events(chunk)
        return np.array([chunk.sum_by_group(is_event), chunk.sum_by_group(~is_event)])

    outcome_counts: FloatArray = frame.reduce_chunks(count_outcomes, np.add)
    return FamilyResponse(lambda chunk: [flag_events(chunk)], event_counts=outcome_counts.min(axis=0))


def _prepare_binomial_response(successes: Factor, trials: Factor, frame: FrameSource) -> FamilyResponse:
    """Validate grouped binomial data, and prepare the columns [successes / trials, trials].

    The event count is min(total successes, total failures).

    Raises:
        InvalidInputError: If a count is not an integer, trials < 1, or successes is outside [0, trials].
    """
    compute_successes = outcomes.prepare_numeric_response(successes, frame)
    compute_trials = outcomes.prepare_numeric_response(trials, frame)
    get_successes = frame.cache_chunk_function(
        lambda chunk: chunk.select_used_rows(compute_successes(chunk)).astype(np.float64)
    )
    get_trials = frame.cache_chunk_function(
        lambda chunk: chunk.select_used_rows(compute_trials(chunk)).astype(np.float64)
    )

    def count_outcomes(chunk: ModelFrame) -> FloatArray:
        """Validate one chunk, and count the successes and the failures in each group, of shape (2, K)."""
        success_count = get_successes(chunk)
        trial_count = get_trials(chunk)
        is_invalid = (success_count < 0) | (success_count > trial_count) | (trial_count < 1)
        is_invalid |= (success_count % 1 != 0) | (trial_count % 1 != 0)
        if is_invalid.any():
            raise InvalidInputError(
                f"A row has {success_count[is_invalid][0]:g} successes in {trial_count[is_invalid][0]:g} trials. "
                f"The response {format_value(successes.name)} and trials={format_value(trials.name)} "
                "must be whole numbers, with at least one trial and no more successes than trials."
            )
        total_successes = chunk.sum_by_group(chunk.expand_to_all_rows(success_count, chunk.row_indices))
        total_failures = chunk.sum_by_group(chunk.expand_to_all_rows(trial_count - success_count, chunk.row_indices))
        return np.array([total_successes, total_failures])

    def compute_columns(chunk: ModelFrame) -> list[NumericArray]:
        """Compute the proportion of successes and the trial count, which are 0 in the dropped rows."""
        trial_count = get_trials(chunk)
        return [
            chunk.expand_to_all_rows(get_successes(chunk) / trial_count, chunk.row_indices),
            chunk.expand_to_all_rows(trial_count, chunk.row_indices),
        ]

    outcome_counts: FloatArray = frame.reduce_chunks(count_outcomes, np.add)
    return FamilyResponse(compute_columns, event_counts=outcome_counts.min(axis=0))


FAMILY = BinomialFamily(
    name="binomial",
    display_name="Binomial",
    loss_constructors={LOGIT_LINK: LogitLoss, PROBIT_LINK: ProbitLoss, CLOGLOG_LINK: CloglogLoss},
    support=BinomialResponse.support,
    synonyms=("bernoulli", "logistic"),
)
