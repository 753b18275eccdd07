"""The contract between a model and everything that interprets its fit.

A loss defines the estimates. Its `ResponseModel` states what they imply for the response: the mean and variance at a
predictor η, the intervals that exist for a new observation, the likelihood, the fit statistics and their labels. The
base class assumes no distribution, so it reports NaN or raises, and a subclass overrides what its model defines.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from confint._src.base.arrays import FloatArray, NumericArray
from confint._src.base.errors import UnsupportedOptionError, format_value, validate_choice
from confint._src.blocks.design_block import DesignBlock
from confint._src.formula.expressions import ExpressionNode
from confint._src.formula.parser import Factor, Formula
from confint._src.frame.model_frame import ModelFrame
from confint._src.losses.capabilities import CurvatureType
from confint._src.losses.links import IDENTITY_LINK, Link

PREDICTION_METHODS = ("conformal", "normal")


class Support(NamedTuple):
    """The values that a response can take.

    Attributes:
        lower_bound: The infimum.
        includes_bound: Whether the response can equal `lower_bound`.
    """

    lower_bound: float
    includes_bound: bool

    def contains_value(self, value: float) -> bool:
        """Test whether the response can equal `value`."""
        return value >= self.lower_bound if self.includes_bound else value > self.lower_bound

    @property
    def description(self) -> str:
        """The constraint, for error messages."""
        return f"{self.lower_bound:g} or more" if self.includes_bound else f"above {self.lower_bound:g}"


REAL_SUPPORT = Support(lower_bound=-math.inf, includes_bound=False)
NONNEGATIVE_SUPPORT = Support(lower_bound=0.0, includes_bound=True)
POSITIVE_SUPPORT = Support(lower_bound=0.0, includes_bound=False)


class SolutionSummary(Protocol):
    """The totals of a solution for K groups that fit statistics are computed from. None of them needs the data."""

    @property
    def n(self) -> FloatArray:
        """The number of observations, of shape (K,)."""

    @property
    def loss_value(self) -> FloatArray:
        """The loss at the estimate, of shape (K,)."""

    @property
    def null_loss_value(self) -> FloatArray | None:
        """The minimum loss without regressors, of shape (K,), if the solver computes it."""

    @property
    def nuisance(self) -> FloatArray | None:
        """The nuisance parameters, of shape (K, nuisance parameter count), if the loss has any."""

    @property
    def residual_variance(self) -> FloatArray:
        """The dispersion for a row of average weight, of shape (K,)."""


class MeanCurve(NamedTuple):
    """A mean that is a nonlinear function of p parameters and some columns.

    Attributes:
        expression: The expression tree of the mean.
        parameter_names: The variables of `expression` that are parameters, in the order of the coefficients.
        compute_residuals: Maps θ, a (p, p) basis and a block of m rows to the mean minus the response, of shape (m,),
            and its derivatives along the columns of the basis, of shape (p, m).
    """

    expression: ExpressionNode
    parameter_names: Sequence[str]
    compute_residuals: Callable[[FloatArray, FloatArray, DesignBlock], tuple[FloatArray, FloatArray]]


class MeanEstimates(NamedTuple):
    """Predictions on the scale of the response, with their delta-method standard errors, each of shape (m,)."""

    mean: FloatArray
    std_error: FloatArray


@dataclass(frozen=True, eq=False)
class ResponseModel:
    """What a fit implies for its response. It is derived from the loss and never stored.

    Attributes:
        link: The function that maps the prediction to the predictor η.
        curve: The expression of η, or None if η is linear in the coefficients.
        support: The values that the response can take.
        response_index: The index of the response among the loss's outcome columns.
        summary_labels: The statistics of a `Fit` that its summary prints, in order, with their labels.
        classical_hint: Advice for a coefficient without a robust standard error.
        conformal_hint: Advice for a fit with too few rows for a conformal interval. It continues "Lower the level".
        conformal_curvature_type: The curvature that gives leave-one-out prediction errors.
        min_classical_residual_df: The residual degrees of freedom that vcov="classical" requires.
        wild_bootstrap_name: The name of the bootstrap that multiplies this model's scores by random weights.
        absorption_refusal: Why the model cannot absorb fixed effects, or None if it can.
        prediction_interval_refusal: Why there is no interval for a new observation, or None if there is one.
    """

    link: Link = IDENTITY_LINK
    curve: MeanCurve | None = None

    support: ClassVar[Support] = REAL_SUPPORT
    response_index: ClassVar[int] = 0
    summary_labels: ClassVar[Mapping[str, str]] = {}
    classical_hint: ClassVar[str] = ""
    conformal_hint: ClassVar[str] = ""
    conformal_curvature_type: ClassVar[CurvatureType] = CurvatureType.POSITIVE
    min_classical_residual_df: ClassVar[int] = 1
    wild_bootstrap_name: ClassVar[str] = "wild score"
    absorption_refusal: ClassVar[str | None] = (
        "Only ols(), iv() and Poisson regression can. Enter them as C(name) terms."
    )
    prediction_interval_refusal: ClassVar[str | None] = None

    # The response at a given predictor

    def transform_predictions(self, eta: FloatArray, std_error: FloatArray) -> MeanEstimates | None:
        """Map η and its standard error to the scale of the response. Return None if they are already on it."""
        return None

    def compute_variance_function_sqrt(self, eta: FloatArray) -> FloatArray | float:
        """Compute sqrt(V(μ)), to which the response's standard deviation is proportional if the model is correct."""
        return 1.0

    def compute_information(self, eta: FloatArray) -> FloatArray | float:
        """Compute a row's Fisher information for η, (dμ/dη)² / V(μ), up to a constant factor."""
        return 1.0

    def is_count_response(self, response: FloatArray) -> bool:
        """Test whether these observed values are counts, so that prediction limits are integers too."""
        return False

    def read_observed_response(
        self, response: Factor | None, frame: ModelFrame, outcome_columns: Sequence[NumericArray]
    ) -> NumericArray:
        """Read the response of every row of `frame` on the scale of the predictions.

        Args:
            response: The formula's response, if it has one.
            frame: The model frame of the fit.
            outcome_columns: The outcome columns that the solver received.
        """
        return outcome_columns[self.response_index]

    # Fit statistics

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Compute each group's maximized log-likelihood, of shape (K,), or NaN without a full likelihood.

        An unknown dispersion takes its maximum likelihood value, not Pearson's estimate.

        Args:
            solution: The totals of the solution.
            sum_log_densities: Sums the loss's `compute_log_density` in each group, by a pass over the data.
        """
        return np.full(len(solution.n), np.nan)

    def compute_residual_scale(self, solution: SolutionSummary) -> float:
        """Compute the scale of one group's residuals, or NaN if the model has none."""
        return math.nan

    def compute_dispersion(
        self, solution: SolutionSummary, load_classical_solution: Callable[[], SolutionSummary]
    ) -> float:
        """Compute one group's dispersion, or NaN if the model has none.

        Args:
            solution: The totals of the solution.
            load_classical_solution: Computes the totals under the expected curvature, by a pass over the data.
        """
        return math.nan

    def compute_r_squared(self, solution: SolutionSummary) -> float:
        """Compute one group's R², or NaN if the model has none."""
        return math.nan

    def count_effective_rows(self, n: FloatArray) -> FloatArray:
        """Count the rows, of the `n` in each group, that determine the accuracy of the normal approximation."""
        return n

    def needs_large_sample(self, is_classical: bool) -> bool:
        """Test whether intervals need many rows for each term, under vcov="classical" or under a sandwich."""
        return True

    # Operations that not every model supports

    def validate_formula(self, formula: Formula, description: str) -> None:
        """Check the absorbed factors and instruments of `formula`, whose text is `description`.

        Raises:
            UnsupportedOptionError: If it has either, and the model does not support them.
            InvalidInputError: If it lacks instruments that the model requires.
        """
        if formula.absorbed_factors and self.absorption_refusal is not None:
            raise UnsupportedOptionError(
                f"{format_value(description)} absorbs factors after its |. {self.absorption_refusal}"
            )
        self._validate_instruments(formula, description)

    def _validate_instruments(self, formula: Formula, description: str) -> None:
        """Raise UnsupportedOptionError if `formula` has instruments."""
        if formula.first_stage is not None:
            raise UnsupportedOptionError(
                f"{format_value(description)} names instruments in brackets. Those are for iv()."
            )

    def select_prediction_method(self, method: str | None, is_classical: bool) -> str:
        """Resolve the `method=` of an interval for a new observation to one of `PREDICTION_METHODS`.

        Args:
            method: The argument, or None for the default.
            is_classical: Whether the fit has vcov="classical", so that the default may assume the model's distribution.

        Raises:
            InvalidInputError: If `method` is unknown.
            UnsupportedOptionError: If the model has no such interval.
        """
        self.require_prediction_interval()
        name = validate_choice("method", method or "conformal", PREDICTION_METHODS)
        if name != "conformal":
            raise UnsupportedOptionError(
                f"method={name!r} applies only to least squares. Omit method= for a conformal interval."
            )
        return name

    def require_prediction_interval(self) -> None:
        """Raise UnsupportedOptionError unless the model has an interval for a new observation."""
        if self.prediction_interval_refusal is not None:
            raise UnsupportedOptionError(self.prediction_interval_refusal)

    def describe_missing_band(self, reason: str) -> list[str]:
        """Return the footnotes of a plot that has no band for a new observation because of `reason`."""
        return [f"No prediction band: {reason}"]

    def require_marginal_effects(self, has_absorbed_effects: bool) -> None:
        """Raise UnsupportedOptionError unless the marginal effects have standard errors."""

    def require_profile_likelihood(self, has_absorbed_effects: bool) -> None:
        """Raise UnsupportedOptionError unless the model has a profile likelihood."""
        raise UnsupportedOptionError(
            "method='profile' needs a likelihood, and this estimator has none. Use bootstrap()."
        )

    def require_wild_bootstrap(self) -> None:
        """Raise UnsupportedOptionError unless the wild bootstrap applies to the model."""

    def require_instruments(self, operation_name: str) -> None:
        """Raise UnsupportedOptionError, which names `operation_name`, unless the model has instruments."""
        raise UnsupportedOptionError(f"{operation_name} is for iv(). This fit has no instruments.")


class LikelihoodResponse(ResponseModel):
    """A model whose loss is its negative log-likelihood."""

    summary_labels: ClassVar[Mapping[str, str]] = {"log_likelihood": "Log-likelihood"}
    classical_hint = "vcov='classical' would give one by assuming independent rows and a correct model."
    conformal_curvature_type = CurvatureType.EXPECTED

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Negate the loss at the estimate."""
        return -solution.loss_value

    def require_profile_likelihood(self, has_absorbed_effects: bool) -> None:
        """Raise UnsupportedOptionError if the fit has absorbed factors."""
        if has_absorbed_effects:
            raise UnsupportedOptionError(
                "method='profile' cannot be used with absorbed factors. Enter them as C(name) terms."
            )
