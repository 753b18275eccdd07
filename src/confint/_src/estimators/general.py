"""User-defined M-estimators: a loss, estimating equations, a likelihood or a nonlinear regression function."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from confint._src.base.argument_types import ArrayLike, ColumnLike, ColumnSelector, DataLike
from confint._src.base.errors import (
    InvalidInputError,
    format_list,
    format_value,
    reject_options,
)
from confint._src.estimators import single
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.estimators.model import CoefficientIntervalFactory
from confint._src.formula import expressions
from confint._src.formula.parser import Factor, Formula, parse_column_expression, parse_column_or_expression
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource
from confint._src.io.matrices import MatrixColumnSource
from confint._src.io.sources import as_data_source
from confint._src.losses.base import ParametricLoss
from confint._src.model.fitted_model import PredictorSpec
from confint._src.model.inference_table import InferenceTable
from confint._src.results.fit import Fit

if TYPE_CHECKING:
    from scipy.stats import rv_continuous, rv_discrete

RowFunction = Callable[[Mapping[str, Any], Any], Any]

_EMPTY_FORMULA = Formula(None, ())


def minimize(
    loss: RowFunction,
    data: DataLike | ArrayLike,
    start: Mapping[str, float | ArrayLike],
    *,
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
    """Estimate the parameters that minimise a loss summed over rows.

    The other arguments are those of `ols`, except that vcov="classical", "HC4" and "HC5" are not available.

    Args:
        loss: `loss(theta, row)` returns one row's loss, written with `jax.numpy`. Both arguments are mappings.
        data: A table. In a dict, a 2-D array gives one vector per row. With a plain array, `row` is the row's value.
        start: The starting value of each parameter. A vector `beta` gives the terms `beta[0]`, `beta[1]`, ...

    Returns:
        A `Fit` with one estimate per parameter and group.

    Raises:
        InvalidInputError: If an argument is invalid or JAX cannot differentiate `loss`.
        ConvergenceError: If the solver finds no minimum.
        InferenceError: If JAX is not installed.

    Examples:
        >>> import confint as ci
        >>> fit = ci.minimize(lambda theta, row: (row["y"] - theta["mu"]) ** 2, {"y": [1, 2, 6]}, {"mu": 0.0})
        >>> round(fit["mu"].estimate, 2)
        3.0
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
    return _fit_row_function(options, "Minimum of", loss, "loss", data, start)


def solve(
    equations: RowFunction,
    data: DataLike | ArrayLike,
    start: Mapping[str, float | ArrayLike],
    *,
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
    """Estimate the parameters at which estimating equations sum to zero over the rows.

    The other arguments are those of `minimize`. The default covariance is the one-step jackknife.

    Args:
        equations: `equations(theta, row)` returns one value per parameter, written with `jax.numpy`.
        data: A table or an array, as for `minimize`.
        start: The starting value of each parameter.

    Returns:
        A `Fit` with one estimate per parameter and group.

    Raises:
        InvalidInputError: If an argument is invalid, JAX cannot differentiate `equations`, or the numbers of equations
            and parameters differ.
        ConvergenceError: If the solver finds no root.
        InferenceError: If JAX is not installed.

    Examples:
        >>> import confint as ci
        >>> fit = ci.solve(lambda theta, row: row["y"] - theta["mu"], {"y": [1, 2, 6]}, {"mu": 0.0})
        >>> round(fit["mu"].estimate, 2)
        3.0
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
    return _fit_row_function(options, "Solution of", equations, "equations", data, start)


def mle(
    model: RowFunction | rv_continuous | rv_discrete,
    x: ColumnLike | DataLike,
    data: DataLike | None = None,
    *,
    fixed: Mapping[str, float] | None = None,
    start: Mapping[str, float | ArrayLike] | None = None,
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
    null: float | None = None,
) -> Fit:
    """Estimate parameters by maximum likelihood.

    Call it as `mle(scipy.stats.gamma, x, fixed={"loc": 0})` or `mle(log_density, data, start=...)`.
    vcov="classical" is the inverse of the observed Fisher information. The default covariance remains valid if the
    model is misspecified. The other arguments are those of `ols`.

    Args:
        model: A SciPy distribution, or a function `log_density(theta, row)` written like the loss of `minimize`.
        x: For a distribution, an array or a column of `data`. For a function, the data.
        data: For a distribution, the table that contains the column `x`.
        fixed: Parameters of a distribution to fix at known values. A discrete distribution's `loc` defaults to 0.
        start: Starting values. They are optional for a distribution.

    Returns:
        A `Fit` with one estimate per free parameter and group.

    Raises:
        InvalidInputError: If an argument is invalid.
        InferenceError: If the support depends on a free parameter, or the likelihood has no differentiable maximum.

    Examples:
        >>> import confint as ci
        >>> from scipy import stats
        >>> round(ci.mle(stats.poisson, [2, 4, 3, 5, 1, 3])["mu"].estimate, 2)
        3.0
    """
    from scipy import stats

    is_distribution = isinstance(model, stats.rv_continuous | stats.rv_discrete)
    if null is None and not is_distribution:
        null = 0.0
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
    if (hasattr(model, "cdf") or isinstance(model, str)) and not is_distribution:
        raise InvalidInputError(
            "Pass the family itself, as in stats.norm or stats.gamma, and hold parameters with fixed={'loc': 0}."
        )
    if not is_distribution:
        reject_options(
            "with a function. Write constants into it, and pass the table second.",
            fixed=fixed,
            data=data if x is not None else None,
        )
        return _fit_row_function(options, "Maximum likelihood:", model, "density", data if x is None else x, start)
    from confint._src.losses.distribution import ScipyDistributionLoss

    family: rv_continuous | rv_discrete = model
    loss = ScipyDistributionLoss(family, fixed, start)
    frame, [factor] = single.read_inputs(options, data, x=x)
    fixed_description = "".join(f", {name} = {value:g}" for name, value in (fixed or {}).items())
    title = f"Maximum likelihood: {factor.name} ~ {family.name}{fixed_description}"
    return _fit_parametric_loss(options, title, frame, loss, [factor])


def nls(
    formula: str,
    data: DataLike,
    start: Mapping[str, float],
    *,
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
    """Fit a regression function by nonlinear least squares.

    The other arguments are those of `ols`, except that vcov="HC4" and "HC5" are not available.

    Args:
        formula: Such as "y ~ a * (1 - exp(-b * x))". Both sides are arithmetic expressions, in which a name is a
            parameter if it is in `start`, and otherwise a column.
        data: A data frame, a dict of arrays or a file path.
        start: The starting value of each parameter, such as {"a": 1, "b": 0.1}.

    Returns:
        A `Fit` with one estimate per parameter and group.

    Raises:
        InvalidInputError: If a name is both or neither of a parameter and a column, or a parameter is on the left side.
        ConvergenceError: If the solver finds no minimum.
        InferenceError: If JAX is not installed.

    Examples:
        >>> import confint as ci
        >>> data = {"x": [0, 1, 2, 3, 4, 5], "y": [10.1, 6.0, 3.7, 2.2, 1.4, 0.8]}
        >>> round(ci.nls("y ~ a * exp(-b * x)", data, start={"a": 8, "b": 0.3})["b"].estimate, 1)
        0.5
    """
    from confint._src.losses.curve import NonlinearLeastSquaresLoss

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
    table = as_data_source(data)
    if not isinstance(formula, str) or formula.count("~") != 1:
        raise InvalidInputError(f"The formula {format_value(formula)} should look like 'y ~ a * exp(-b * x)'.")
    left_side, right_side = (text.strip() for text in formula.split("~"))
    start_values = start if isinstance(start, Mapping) else {}
    ambiguous_names = [name for name in start_values if name in table.keys]
    if ambiguous_names:
        raise InvalidInputError(
            f"{format_value(ambiguous_names[0])} is both a parameter and a column. Rename the parameter."
        )

    response = parse_column_or_expression(left_side, table.keys)
    mean_function = parse_column_expression(right_side, table.keys)
    if "pi" not in start_values and "pi" not in table.keys:
        mean_function = parse_column_expression(re.sub(r"(?<![\w.`])pi(?![\w`])", "np.pi", right_side), table.keys)
    left_parameters = [name for name in expressions.get_variable_names(response.node) if name in start_values]
    if left_parameters:
        raise InvalidInputError(
            f"The parameter {format_value(left_parameters[0])} is left of the ~, where only columns can be."
        )
    columns = [name for name in expressions.get_variable_names(mean_function) if name not in start_values]
    missing_columns = [name for name in columns if name not in table.keys]
    if missing_columns:
        raise InvalidInputError(
            f"{format_value(missing_columns[0])} is neither in start= nor a column ({format_list(table.keys)}). Add it "
            "to one."
        )

    loss = NonlinearLeastSquaresLoss(mean_function, start, columns)
    factors = [*(Factor(name, expressions.VariableNode(name)) for name in columns), response]
    frame = options.read_model_frame(table, _EMPTY_FORMULA, factors)
    title = f"Nonlinear least squares: {left_side} ~ {right_side}"
    return _fit_parametric_loss(options, title, frame, loss, factors, PredictorSpec(columns, [], False, {}, left_side))


def _fit_row_function(
    options: EstimationOptions, title_prefix: str, function: Any, kind: str, data: Any, start: Any
) -> Fit:
    """Trace `function(theta, row)` with JAX and fit it. `kind` is "loss", "equations" or "density"."""
    from confint._src.losses.traced import JaxLoss

    source = MatrixColumnSource(data)
    loss = JaxLoss(function, kind, start, source.shapes, source.is_unlabeled_array)
    column_names = source.flatten_columns(loss.columns)
    factors = [Factor(name, expressions.VariableNode(name)) for name in column_names]
    frame = options.read_model_frame(
        source if source.element_columns or source.is_unlabeled_array else source.base_source, _EMPTY_FORMULA, factors
    )
    function_name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "your function")
    return _fit_parametric_loss(options, f"{title_prefix} {function_name}", frame, loss, factors)


def _fit_parametric_loss(
    options: EstimationOptions,
    title: str,
    frame: FrameSource,
    loss: ParametricLoss,
    factors: list[Factor],
    predictors: PredictorSpec | None = None,
) -> Fit:
    """Fit `loss` in every group. `factors` are the variables that it reads, in order."""

    def fit_frame(options: EstimationOptions, frame: FrameSource) -> InferenceTable:
        """Fit the model frame or a resample."""
        variables = [outcomes.prepare_numeric_response(factor, frame) for factor in factors]
        submodel = Submodel(loss, lambda chunk: [compute_variable(chunk) for compute_variable in variables])
        model = options.fit_submodels(_EMPTY_FORMULA, frame, submodel, names=loss.names, predictors=predictors)
        return options.build_table(title, model, CoefficientIntervalFactory())

    return Fit(options.run_estimation(fit_frame, frame))
