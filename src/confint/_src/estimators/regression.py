"""Linear regression: least squares, Huber regression and quantile regression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from confint._src.base.argument_types import ArrayLike, ColumnLike, ColumnSelector, DataLike
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    validate_choice,
    validate_number,
)
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.estimators.model import (
    MIN_ROWS_PER_TERM,
    CoefficientIntervalFactory,
    PreparedResponse,
    RegressionSpec,
)
from confint._src.estimators.quantiles import validate_quantile_levels
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource
from confint._src.losses.robust import HuberLoss, PinballLoss
from confint._src.losses.squared import SquaredLoss
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import IntervalResult
from confint._src.results.fit import Fit
from confint._src.solvers.quantile.solver import TAIL_COUNT_TOLERANCE

MIN_HUBER_THRESHOLD = 0.1  # below it, too few rows have nonzero curvature

_FEW_TAIL_ROWS = DiagnosticType(
    "few_tail_rows", Severity.NOTE, "Under {min_count} rows in the tail for each term, so the coverage is approximate."
)


def ols(
    formula: str | ArrayLike,
    data: DataLike | ArrayLike,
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
    """Fit a linear regression by least squares: `ols("y ~ x + log(z)", data)` or `ols(y, X)`.

    In `"y ~ x | firm + year"`, the factors after `|` are absorbed as fixed effects.

    Args:
        formula: The model formula, or the response as an array.
        data: A data frame, a dict of arrays or a file path; or the regressors X if `formula` is an array.
        intercept: With arrays, False omits the intercept. In a formula, write `0 +`.
        vcov: "calibrated", "classical", "HC0" to "HC5", "CR0" to "CR3" with `cluster`, or "HAC" with `time`.
        cluster: A column, an array or a list of them. Rows that share a cluster in any of them may be dependent.
        time: A column or an array of numbers or dates. Rows that are close in time may be dependent.
        lags: For "HAC", the number of time steps that the dependence lasts. By default it is selected from the data.
        weights: Sampling or precision weights. Their scale does not matter, and a zero drops the row.
        counts: Frequency weights. The result equals that of the repeated rows.
        by: A column, a list of columns or an array. Each group is fitted separately.
        df: Overrides the covariance's degrees of freedom: a number, `math.inf` or "satterthwaite".
        level: The confidence level.
        side: "both", or "lower" or "upper" for a one-sided confidence limit.
        null: The null value that `p_value` tests.

    Returns:
        A `Fit` with one estimate per term and group.

    Raises:
        InvalidInputError: If an argument is invalid.
        NotEstimableError: If the model cannot be estimated from the data.

    Examples:
        >>> import confint as ci
        >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [2.1, 3.9, 6.2, 7.8, 10.1, 12.0]}
        >>> round(ci.ols("y ~ x", data)["x"].estimate, 2)
        1.99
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
    model = RegressionSpec.from_arguments(options, formula, data, intercept=intercept, loss=SquaredLoss())
    return model.fit_groups(f"Least squares: {model.description}", model.make_response_preparer(SquaredLoss()))


def huber(
    formula: str | ArrayLike,
    data: DataLike | ArrayLike,
    *,
    k: float = 1.345,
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
    """Fit a linear regression that is robust to outliers in the response (Huber, 1964).

    The loss is quadratic for residuals within `k` scales and linear beyond. The scale, `fit.sigma`, is the median
    absolute residual divided by 0.6745. The other arguments are those of `ols`, except that vcov="classical" is
    not available.

    Args:
        formula: The model formula, or the response as an array.
        data: The data source, or the regressors X if `formula` is an array.
        k: The threshold, in units of the scale. At least 0.1.

    Returns:
        A `Fit` with one estimate per term and group.

    Raises:
        InvalidInputError: If `k` < 0.1 or another argument is invalid.
        NotEstimableError: If at least half of the residuals are zero.

    Examples:
        >>> import confint as ci
        >>> data = {"x": [1, 2, 3, 4, 5, 6, 7], "y": [2.1, 3.9, 6.2, 30.0, 10.1, 12.0, 13.8]}
        >>> round(ci.huber("y ~ x", data)["x"].estimate, 1)
        2.0
    """
    threshold = validate_number("k", k)
    loss = HuberLoss(threshold)
    if threshold < MIN_HUBER_THRESHOLD:
        raise InvalidInputError(f"k={k} must be 0.1 or more, or too few rows would have any curvature. Use quantreg().")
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
    model = RegressionSpec.from_arguments(
        options.require_in_memory("Huber regression, for its scale,"), formula, data, intercept=intercept, loss=loss
    )
    return model.fit_groups(f"Huber regression: {model.description}", model.make_response_preparer(loss))


def quantreg(
    formula: str | ArrayLike,
    data: DataLike | ArrayLike,
    q: float | Sequence[float] = 0.5,
    *,
    density: str | None = None,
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
    """Fit a linear quantile regression exactly (Koenker and Bassett, 1978).

    The other arguments are those of `ols`, except that vcov="classical" is not available.

    Args:
        formula: The model formula, or the response as an array.
        data: The data source, or the regressors X if `formula` is an array.
        q: A quantile level strictly between 0 and 1, or a list of them.
        density: The estimator of the response's density at the quantile, which the standard errors require:
            "Hendricks-Koenker" or "Powell". The default is whichever gives the larger standard errors.

    Returns:
        A `Fit`. With a list of `q`, it has one group per level: `fit[0.9]`.

    Raises:
        InvalidInputError: If an argument is invalid.
        NotEstimableError: If the model cannot be estimated from the data.

    Examples:
        >>> import confint as ci
        >>> import numpy as np
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 500))
        >>> fit = ci.quantreg("y ~ x", {"x": x, "y": 2 * x + noise}, q=[0.5, 0.9])
        >>> round(fit[0.9]["x"].estimate)
        2
    """
    quantile_levels, is_sequence = validate_quantile_levels(q)
    density = None if density is None else validate_choice("density", density, ["Hendricks-Koenker", "Powell"])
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
    model = RegressionSpec.from_arguments(
        options.require_in_memory("Quantile regression"), formula, data, intercept=intercept, loss=PinballLoss(0.5)
    )

    def prepare_response(frame: FrameSource) -> PreparedResponse:
        """Build one submodel per level, with two zero columns in which the solver stores gradients and densities."""
        compute_response = outcomes.prepare_numeric_response(model.response, frame)
        submodels = [
            Submodel(
                PinballLoss(quantile_level, density),
                lambda chunk: [compute_response(chunk), *np.zeros((2, chunk.size))],
            )
            for quantile_level in quantile_levels
        ]
        return PreparedResponse(submodels)

    title_suffix = "" if is_sequence else f" at q = {quantile_levels[0]:g}"
    return model.fit_groups(
        f"Quantile regression{title_suffix}: {model.description}",
        prepare_response,
        q=quantile_levels if is_sequence else None,
        factory_type=QuantileRegressionIntervalFactory,
    )


class QuantileRegressionIntervalFactory(CoefficientIntervalFactory):
    """Interval factory for quantile regression, whose accuracy depends on the row count beyond the quantile."""

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the coefficient intervals, with a note for groups that have few rows in the tail."""
        inference = super().__call__(model, method)
        diagnostic = _FEW_TAIL_ROWS(min_count=MIN_ROWS_PER_TERM)
        for group_indices, _, solution, _ in model.covariance_batches:
            tail_row_count = solution.loss.response_model.count_effective_rows(solution.n)
            has_few_tail_rows = tail_row_count < MIN_ROWS_PER_TERM * solution.rank - TAIL_COUNT_TOLERANCE
            inference.diagnostics.add_diagnostic(diagnostic, group_indices[has_few_tail_rows])
        return inference
