"""Generalised linear models, including logistic regression."""

from __future__ import annotations

from collections.abc import Hashable

from confint._src.base.argument_types import ArrayLike, ColumnLike, ColumnSelector, DataLike
from confint._src.base.errors import format_value
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.estimators.model import MIN_EVENTS_PER_TERM, PreparedResponse, RegressionSpec
from confint._src.formula.parser import MAX_COLUMNS
from confint._src.frame.model_frame import FrameSource
from confint._src.frame.offsets import prepare_total_offset
from confint._src.losses.family import ResponseSpec
from confint._src.losses.registry import get_family
from confint._src.results.fit import Fit


def glm(
    formula: str | ArrayLike,
    data: DataLike | ArrayLike,
    family: str = "gaussian",
    link: str | None = None,
    *,
    offset: ColumnLike | float | None = None,
    exposure: ColumnLike | float | None = None,
    trials: ColumnLike | float | None = None,
    event: Hashable | None = None,
    intercept: bool | None = None,
    vcov: str | None = "calibrated",
    cluster: ColumnSelector | None = None,
    time: ColumnLike | None = None,
    lags: int | None = None,
    weights: ColumnLike | None = None,
    counts: ColumnLike | None = None,
    by: ColumnSelector | None = None,
    df: float | str | None = None,
    level: float = 0.95,
    side: str = "both",
    null: float = 0.0,
) -> Fit:
    """Fit a generalised linear model: `glm("visits ~ age", data, family="poisson")` or `glm(y, X, family=...)`.

    The other arguments are those of `ols`.

    Args:
        formula: The model formula, or the response as an array.
        data: The data source, or the regressors X if `formula` is an array.
        family: "gaussian", "binomial", "poisson", "gamma", or "negbin", whose dispersion is estimated.
        link: For "binomial": "logit" (the default), "probit" or "cloglog". Counts and "gamma" use the log link.
        offset: A known term of the linear predictor: a column, an expression such as "log(years)", or an array.
        exposure: With the log link, the time or size to which the mean is proportional. Its log is an offset.
        trials: For "binomial", the number of trials in each row. The response is then the number of successes.
        event: For "binomial" without `trials`, which of the two labels is the event.

    Returns:
        A `Fit` with coefficients on the scale of the link.

    Raises:
        InvalidInputError: If an argument is invalid or the response is outside the family's support.
        UnsupportedOptionError: If an argument does not apply to `family`.
        NotEstimableError: If the model cannot be estimated from the data.

    Examples:
        >>> import confint as ci
        >>> data = {"treated": [0, 0, 0, 1, 1, 1], "visits": [3, 4, 5, 7, 8, 9]}
        >>> fit = ci.glm("visits ~ treated", data, family="poisson")
        >>> round(fit.exp()["treated"].estimate, 2)
        2.0
    """
    options = EstimationOptions.from_arguments(
        level=level,
        side=side,
        null=null,
        vcov=vcov,
        cluster=cluster,
        time=time,
        lags=lags,
        df=df,
        weights=weights,
        counts=counts,
        by=by,
    )
    response_family = get_family(family)
    link_function = response_family.resolve_link(link)
    loss = response_family.build_loss(link_function)
    response_family.validate_options(trials, event)
    link_function.validate_exposure(exposure)
    model = RegressionSpec.from_arguments(
        options, formula, data, intercept=intercept, loss=loss, offset=offset, exposure=exposure, trials=trials
    )

    trial_factor = model.auxiliary_columns.get("trials")
    event_label = response_family.resolve_event(model.response, trial_factor, event, model.frame)
    title = f"{response_family.format_model_name(link_function)}: {model.description}"
    title += "".join(f", {argument_name} {factor.name}" for argument_name, factor in model.auxiliary_columns.items())
    if event_label is not None:
        title += f" (the event is {format_value(event_label)})"

    def prepare_response(frame: FrameSource) -> PreparedResponse:
        """Validate the response, count its events, and apply the offset."""
        compute_offset = prepare_total_offset(model.auxiliary_columns, frame)
        response_family.apply_offset(frame, compute_offset)
        response_spec = ResponseSpec(
            response=model.response,
            trials=trial_factor,
            event_label=event_label,
            sufficient_event_count=MIN_EVENTS_PER_TERM * MAX_COLUMNS,
            compute_offset=compute_offset,
        )
        response = response_family.prepare_response(response_spec, frame)
        return PreparedResponse([Submodel(loss, response.compute_columns)], response.event_counts)

    return model.fit_groups(title, prepare_response)


def logit(
    formula: str | ArrayLike,
    data: DataLike | ArrayLike,
    event: Hashable | None = None,
    *,
    intercept: bool | None = None,
    vcov: str | None = "calibrated",
    cluster: ColumnSelector | None = None,
    time: ColumnLike | None = None,
    lags: int | None = None,
    weights: ColumnLike | None = None,
    counts: ColumnLike | None = None,
    by: ColumnSelector | None = None,
    df: float | str | None = None,
    level: float = 0.95,
    side: str = "both",
    null: float = 0.0,
) -> Fit:
    """Fit a logistic regression: `logit("y ~ x", data)` or `logit(y, X)`.

    The other arguments are those of `ols`. For offsets and trials, see `glm`.

    Args:
        formula: The model formula, or the response as an array. The response is 0 or 1, boolean, or two labels.
        data: The data source, or the regressors X if `formula` is an array.
        event: The label that is the event. The default is the later of the two in sorted order.

    Returns:
        A `Fit` whose coefficients are log odds ratios.

    Raises:
        InvalidInputError: If an argument is invalid or the response is not binary.
        NotEstimableError: If the model cannot be estimated from the data.

    Examples:
        >>> import confint as ci
        >>> data = {"treated": [0, 0, 0, 0, 1, 1, 1, 1], "cured": [0, 0, 1, 1, 0, 1, 1, 1]}
        >>> round(ci.logit("cured ~ treated", data).exp()["treated"].estimate, 2)
        3.0
    """
    return glm(
        formula,
        data,
        "binomial",
        event=event,
        intercept=intercept,
        vcov=vcov,
        cluster=cluster,
        time=time,
        lags=lags,
        weights=weights,
        counts=counts,
        by=by,
        df=df,
        level=level,
        side=side,
        null=null,
    )
