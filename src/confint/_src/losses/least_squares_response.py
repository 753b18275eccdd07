"""The response models of least squares: linear, instrumented and nonlinear."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from confint._src.base.arrays import FloatArray, NumericArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_value, validate_choice
from confint._src.formula.parser import Factor, Formula
from confint._src.frame import outcomes
from confint._src.frame.model_frame import ModelFrame
from confint._src.losses.response import PREDICTION_METHODS, LikelihoodResponse, SolutionSummary


class LeastSquaresResponse(LikelihoodResponse):
    """A real response with mean η, whose loss is RSS / 2. Its likelihood assumes normal errors of equal variance."""

    summary_labels: ClassVar[Mapping[str, str]] = {"r_squared": "R-squared", "sigma": "Residual sd"}
    conformal_hint = " or, if the errors are normal with equal variance, pass method='normal'"

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Compute the normal log-likelihood, −n/2 (log(2π RSS / n) + 1)."""
        n = solution.n
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(-n / 2 * (np.log(4 * np.pi * solution.loss_value / n) + 1))

    def compute_residual_scale(self, solution: SolutionSummary) -> float:
        """Compute the residual standard deviation, sqrt(RSS / (n − p))."""
        return math.sqrt(solution.residual_variance[0])

    def compute_dispersion(
        self, solution: SolutionSummary, load_classical_solution: Callable[[], SolutionSummary]
    ) -> float:
        """Return the residual variance, RSS / (n − p)."""
        return float(solution.residual_variance[0])

    def compute_r_squared(self, solution: SolutionSummary) -> float:
        """Compute 1 − RSS / TSS, or NaN if the solver fitted no null model."""
        if solution.null_loss_value is None:
            return math.nan
        return max(float(1 - solution.loss_value[0] / solution.null_loss_value[0]), 0)

    def needs_large_sample(self, is_classical: bool) -> bool:
        """Test whether the covariance is a sandwich. The classical t distribution allows for the sample size."""
        return not is_classical

    def select_prediction_method(self, method: str | None, is_classical: bool) -> str:
        """Accept either method. The default is "normal" under vcov="classical", and otherwise "conformal"."""
        self.require_prediction_interval()
        default_method = "normal" if is_classical else "conformal"
        return validate_choice("method", method or default_method, PREDICTION_METHODS)

    def require_profile_likelihood(self, has_absorbed_effects: bool) -> None:
        """Accept any fit, because demeaning profiles out absorbed effects exactly."""


class LinearResponse(LeastSquaresResponse):
    """Least squares with a mean that is linear in the coefficients."""

    wild_bootstrap_name = "wild"
    absorption_refusal = None

    def read_observed_response(
        self, response: Factor | None, frame: ModelFrame, outcome_columns: Sequence[NumericArray]
    ) -> NumericArray:
        """Evaluate the response again, because the solver's has the offset and the first-stage residuals subtracted."""
        if response is None:
            return super().read_observed_response(response, frame, outcome_columns)
        return outcomes.evaluate_numeric_response(response, frame)


class InstrumentedResponse(LinearResponse):
    """A linear structural equation, whose errors are correlated with some regressors."""

    summary_labels: ClassVar[Mapping[str, str]] = {"first_stage_f": "First-stage F", **LinearResponse.summary_labels}
    prediction_interval_refusal = (
        "interval='observation' cannot be used with iv(), whose errors are correlated with the regressors. "
        "To predict an outcome, use ols()."
    )

    def compute_log_likelihood(
        self, solution: SolutionSummary, sum_log_densities: Callable[[], FloatArray]
    ) -> FloatArray:
        """Return NaN, because two-stage least squares maximizes no likelihood."""
        return np.full(len(solution.n), np.nan)

    def _validate_instruments(self, formula: Formula, description: str) -> None:
        """Raise InvalidInputError if `formula` has no instruments."""
        if formula.first_stage is None:
            raise InvalidInputError(
                f"{format_value(description)} names no instruments. "
                "Write them in brackets, as in 'y ~ x + [price ~ tax]'."
            )

    def require_wild_bootstrap(self) -> None:
        """Raise UnsupportedOptionError, because the wild bootstrap holds the first stage fixed."""
        raise UnsupportedOptionError("The wild bootstrap cannot be used with instruments. Omit scheme=.")

    def require_instruments(self, operation_name: str) -> None:
        """Accept any operation."""


class CurveResponse(LeastSquaresResponse):
    """Least squares with a nonlinear `curve` as its mean. The response follows the curve's columns."""

    response_index = -1
