"""Shared steps of the regression estimators: parse a formula or arrays, fit, and build coefficient intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.argument_types import ArrayLike, DataLike
from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    format_value,
    reject_options,
    validate_choice,
)
from confint._src.columns.tables import AugmentedSource
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.formula.expressions import get_variable_names
from confint._src.formula.parser import Factor, Formula, build_additive_formula, parse_model_formula
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource
from confint._src.intervals.profile import ProfileInterval
from confint._src.intervals.wald import WaldInterval
from confint._src.io.sources import as_data_source, attach_input_columns, build_source_from_matrix
from confint._src.losses.base import Loss
from confint._src.model.coefficient_table import build_success_mask
from confint._src.model.fitted_model import FittedModel, PredictorSpec
from confint._src.model.inference_table import InferenceTable, IntervalResult
from confint._src.results.fit import Fit

# Below these counts per coefficient, a note says that the coverage is approximate.
MIN_ROWS_PER_TERM = 5
MIN_EVENTS_PER_TERM = 5

_CONSTANT_RESPONSE = DiagnosticType(
    "constant_response",
    Severity.NOT_ESTIMABLE,
    "{response} has the same value in every row used, so the model cannot be estimated. Check the response",
)
_PERFECT_FIT = DiagnosticType(
    "perfect_fit",
    Severity.WARNING,
    "The fit is exact, with no residual. Its standard errors of zero are no measure of uncertainty.",
)
_WEIGHTS_AS_PRECISIONS = DiagnosticType(
    "weights_as_precisions",
    Severity.NOTE,
    "vcov='classical' takes the weights as precisions. For sampling weights, use the default.",
)
_FEW_ROWS_PER_TERM = DiagnosticType(
    "few_rows_per_term", Severity.NOTE, "Under {min_count} rows for each term, so the coverage is approximate."
)
_FEW_EVENTS_PER_TERM = DiagnosticType(
    "few_events_per_term",
    Severity.NOTE,
    "Under {min_count} events (or non-events) for each term, so the estimates are biased away from zero and the "
    "coverage is approximate.",
)


class PreparedResponse(NamedTuple):
    """The losses and response columns to fit on one model frame.

    Attributes:
        submodels: One submodel per loss.
        event_counts: Per group, the count of the rarer binary outcome or the total count; None for other responses.
    """

    submodels: list[Submodel]
    event_counts: FloatArray | None = None


@dataclass(frozen=True)
class RegressionSpec:
    """A regression before fitting.

    Attributes:
        options: The validated shared arguments.
        formula: The parsed formula.
        response: The response.
        auxiliary_columns: The `offset`, `exposure` and `trials` arguments that were passed, by name.
        frame: The model frame.
        description: The description of the model in titles.
        predictors: The columns and offsets that prediction requires.
    """

    options: EstimationOptions
    formula: Formula
    response: Factor
    auxiliary_columns: dict[str, Factor]
    frame: FrameSource
    description: str
    predictors: PredictorSpec

    @staticmethod
    def from_arguments(
        options: EstimationOptions,
        formula: str | ArrayLike,
        data: DataLike | ArrayLike,
        *,
        intercept: bool | None,
        loss: Loss,
        **inputs: Any,
    ) -> "RegressionSpec":
        """Parse an estimator's arguments and build the model frame.

        Args:
            options: The validated shared arguments.
            formula: A formula, or the response as an array.
            data: The data source, or the regressors if `formula` is an array.
            intercept: Whether to add an intercept to array regressors; None means True.
            loss: Determines whether absorbed factors and instruments are allowed.
            **inputs: The `offset`, `exposure` and `trials` arguments; None is ignored.

        Raises:
            InvalidInputError: If the arguments conflict with each other.
            UnsupportedOptionError: If `formula` absorbs factors, and `loss` cannot.
        """
        inputs = {name: value for name, value in inputs.items() if value is not None}
        has_formula = isinstance(formula, str)
        if not has_formula and isinstance(data, str) and "~" in data:
            raise InvalidInputError(f"The formula comes first, and then the data: ({format_value(data)}, data).")
        table = as_data_source(data) if has_formula else AugmentedSource(build_source_from_matrix(data), formula)
        response_name = table.name if isinstance(table, AugmentedSource) else None
        table, extras = attach_input_columns(table, inputs)
        reserved_columns = {
            response_name,
            *options.observation_options.columns,
            *(name for factor in extras.values() for name in get_variable_names(factor.node)),
        }
        unused_columns = [name for name in table.keys if name not in reserved_columns and name not in table.index_names]

        if isinstance(formula, str):
            reject_options("with a formula. To leave out the intercept, write 'y ~ 0 + x'.", intercept=intercept)
            parsed_formula = parse_model_formula(formula, unused_columns)
            description = " ".join(formula.split())
            for name in parsed_formula.removed_columns:
                table.require_column(name)
        elif not isinstance(intercept, bool | np.bool_ | None):
            raise InvalidInputError(f"intercept={format_value(intercept)} must be True or False.")
        else:
            parsed_formula = build_additive_formula(
                response_name, tuple(unused_columns), intercept is None or bool(intercept)
            )
            noun = "column" if len(unused_columns) == 1 else "columns"
            description = f"{response_name} on {len(unused_columns):,} {noun}"
        _validate_formula(parsed_formula, description, loss)

        response = parsed_formula.response
        assert response is not None
        offsets = {
            name: value if isinstance(value, str) else None for name, value in inputs.items() if name != "trials"
        }
        frame = options.read_model_frame(table, parsed_formula, [response, *extras.values()])
        return RegressionSpec(
            options=options,
            formula=parsed_formula,
            response=response,
            auxiliary_columns=extras,
            frame=frame,
            description=description,
            predictors=PredictorSpec(*parsed_formula.columns, not has_formula, offsets, response.name),
        )

    def fit_groups(
        self,
        title: str,
        prepare_response: Callable[[FrameSource], PreparedResponse],
        q: list[float] | None = None,
        factory_type: "type[CoefficientIntervalFactory] | None" = None,
        method: str | None = None,
    ) -> Fit:
        """Fit the regression in every group.

        Args:
            title: The title of the result.
            prepare_response: Builds the submodels for the model frame, or for a resample of it.
            q: The quantile of each submodel, if the result has a group per quantile.
            factory_type: The interval factory; `CoefficientIntervalFactory` by default.
            method: The interval method to pass to the factory.
        """

        def fit_frame(options: EstimationOptions, frame: FrameSource) -> InferenceTable:
            """Fit the model frame or a resample. Groups without events fail before solving."""
            submodels, event_counts = prepare_response(frame)
            groups_without_events = [] if event_counts is None else (event_counts == 0).nonzero()[0].tolist()
            prefit_failures = dict.fromkeys(
                groups_without_events, _CONSTANT_RESPONSE(response=format_value(self.response.name))
            )
            model = options.fit_submodels(
                self.formula, frame, *submodels, prefit_failures=prefit_failures, predictors=self.predictors
            )
            interval_factory = (factory_type or CoefficientIntervalFactory)(self.response.name, event_counts)
            return options.build_table(title, model, interval_factory, method=method, q=q)

        return Fit(self.options.run_estimation(fit_frame, self.frame))

    def make_response_preparer(self, loss: Loss) -> Callable[[FrameSource], PreparedResponse]:
        """Make the `prepare_response` argument of `fit_groups` for a loss that reads only the response."""

        def prepare_response(frame: FrameSource) -> PreparedResponse:
            """Validate the response as a numeric column."""
            compute_response = outcomes.prepare_numeric_response(self.response, frame)
            return PreparedResponse([Submodel(loss, lambda chunk: [compute_response(chunk)])])

        return prepare_response


def _validate_formula(formula: Formula, description: str, loss: Loss) -> None:
    """Reject a formula that `loss` does not support, has no terms, or has two terms named "Intercept"."""
    loss.response_model.validate_formula(formula, description)
    if not formula.terms:
        raise InvalidInputError("X has no columns and intercept=False, so there is nothing to estimate.")
    if formula.terms[0] == () and any(factor.name == "Intercept" for factor in formula.factors):
        raise InvalidInputError("A column is named 'Intercept', and the model adds its own. Leave out one of the two.")


@dataclass(frozen=True)
class CoefficientIntervalFactory:
    """Factory for Wald and profile intervals, with notes where the large-sample approximation is poor.

    Attributes:
        response_name: The name of the response, for messages.
        event_counts: As in `PreparedResponse`.
    """

    response_name: str = ""
    event_counts: FloatArray | None = None

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the intervals and diagnostics for `method`: "wald" (also for None) or "profile"."""
        is_profile = validate_choice("method", method or "wald", ["wald", "profile"]) == "profile"
        coefficient_table = model.coefficient_table
        is_classical = model.covariance_spec.estimator.is_model_based
        notes = coefficient_table.diagnostics.copy()
        failures = dict(coefficient_table.failures)
        success_mask = build_success_mask(len(coefficient_table.n), failures)
        for group_indices, _, solution, _ in model.covariance_batches:
            perfect_fit_count = np.count_nonzero(solution.is_perfect_fit)
            if perfect_fit_count:
                for group_index in group_indices[(solution.null_loss_value == 0) & solution.is_perfect_fit].tolist():
                    failures.setdefault(group_index, _CONSTANT_RESPONSE(response=format_value(self.response_name)))
                    success_mask[group_index] = False
            is_valid = success_mask[group_indices]
            if perfect_fit_count:
                notes.add_diagnostic(_PERFECT_FIT(), group_indices[solution.is_perfect_fit & is_valid])
            if is_classical and model.is_weighted:
                notes.add_diagnostic(
                    _WEIGHTS_AS_PRECISIONS(),
                    group_indices,
                )
            has_few_rows = solution.n < MIN_ROWS_PER_TERM * solution.rank
            if np.count_nonzero(has_few_rows) and solution.loss.response_model.needs_large_sample(is_classical):
                affected_groups = group_indices[has_few_rows & is_valid]
                notes.add_diagnostic(_FEW_ROWS_PER_TERM(min_count=MIN_ROWS_PER_TERM), affected_groups)
            if self.event_counts is not None:
                has_few_events = self.event_counts[group_indices] < MIN_EVENTS_PER_TERM * solution.rank
                if np.count_nonzero(has_few_events):
                    affected_groups = group_indices[has_few_events & is_valid]
                    notes.add_diagnostic(_FEW_EVENTS_PER_TERM(min_count=MIN_EVENTS_PER_TERM), affected_groups)
        if is_profile:
            return IntervalResult(_build_profile_interval(model), notes, failures)
        return IntervalResult(build_wald_interval(model), notes, failures)


def build_wald_interval(model: FittedModel) -> WaldInterval:
    """Build the Wald interval from the fit's estimates, standard errors and degrees of freedom."""
    table = model.coefficient_table
    return WaldInterval(table.estimate, table.std_error, table.df, table.description)


def _build_profile_interval(model: FittedModel) -> ProfileInterval:
    """Build the profile likelihood interval, scaled to the fit's covariance.

    The scale is sqrt(dispersion) under vcov="classical". Otherwise it is the coefficient's standard error divided
    by the one that the inverse Hessian implies. It is NaN in failed groups.

    Raises:
        UnsupportedOptionError: If the loss is not a likelihood, or absorbs factors and is not least squares.
    """
    has_absorbed_effects = model.batches[0].solution.fixed_effects is not None
    model.loss.response_model.require_profile_likelihood(has_absorbed_effects)
    table = model.coefficient_table
    is_classical = model.covariance_spec.estimator.is_model_based
    scale = np.full(len(table.terms), np.nan)
    with np.errstate(all="ignore"):
        for batch_fit, covariance_fit in zip(model.batches, model.covariance_batches, strict=True):
            estimate_indices = table.get_estimate_indices(batch_fit)
            std_errors = table.std_error[estimate_indices]
            contrast_norms = np.linalg.norm(batch_fit.solution.whitened_term_contrasts, axis=2)
            if is_classical:
                # The zero term makes the scale NaN wherever the standard error is not finite.
                scale[estimate_indices] = np.sqrt(covariance_fit.solution.dispersion)[:, None] + 0 * std_errors
            else:
                scale[estimate_indices] = std_errors / contrast_norms
    scale[np.isin(table.group_indices, list(table.failures))] = np.nan
    description = "profile likelihood" + ("" if is_classical else f", scaled to {table.description}")
    return ProfileInterval(
        table.estimate, table.std_error, table.df, np.arange(len(scale)), scale, model.build_profile, description
    )
