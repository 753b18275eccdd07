"""Quantiles of one variable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack, overload

import numpy as np
from scipy.special import ndtri

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
    validate_choice,
    validate_number,
)
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.ranks import OrderStatistics, compute_interval_ranks
from confint._src.estimators import single
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA, Factor
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.intervals.order_statistics import QUANTILE_METHOD_LABELS, QuantileInterval
from confint._src.losses.squared import SquaredLoss
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable, IntervalResult
from confint._src.results.estimates import Estimate, Estimates

_OPERATION_NAME = "A quantile"  # in the error for data that does not fit in memory
MAX_QUANTILES = 100
TIE_TOLERANCE = 1e-12  # distances from q that differ by less are treated as equal
STD_ERROR_ALPHA = 0.05  # the standard error is derived from the width of the interval at this significance level

_UNBOUNDED_QUANTILE = DiagnosticType(
    "unbounded_quantile",
    Severity.NOTE,
    "Too few rows lie beyond the quantile to bound it at 95%, so it has no standard error.",
)
_DEGENERATE_QUANTILE_INTERVAL = DiagnosticType(
    "degenerate_quantile_interval",
    Severity.NOTE,
    "So many values tie at the quantile that its 95% interval is that one value.",
)


def validate_quantile_levels(q: Any) -> tuple[list[float], bool]:
    """Validate the `q` argument.

    Returns:
        The levels, rounded to 14 significant digits, and whether `q` is a sequence.

    Raises:
        InvalidInputError: Unless there are 1 to `MAX_QUANTILES` distinct levels, all strictly between 0 and 1.
    """
    is_sequence = isinstance(q, list | tuple | np.ndarray) and np.ndim(q) > 0
    levels = [float(f"{validate_number('q', value):.14g}") for value in (q if is_sequence else [q])]
    if not 0 < len(set(levels)) == len(levels) <= MAX_QUANTILES or not all(0 < level < 1 for level in levels):
        raise InvalidInputError(
            f"q={format_value(q)} must be strictly between 0 and 1, or a list of up to {MAX_QUANTILES} such, all "
            "different."
        )
    return levels, is_sequence


@overload
def quantile(
    x: ColumnLike,
    data: DataLike | None = None,
    q: float = 0.5,
    method: str = "interpolated",
    *,
    by: None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate: ...
@overload
def quantile(
    x: ColumnLike,
    data: DataLike | None = None,
    q: float | Sequence[float] = 0.5,
    method: str = "interpolated",
    *,
    by: ColumnSelector | None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimates: ...
def quantile(
    x: ColumnLike,
    data: DataLike | None = None,
    q: float | Sequence[float] = 0.5,
    method: str = "interpolated",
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
    null: float | None = None,
) -> Estimate | Estimates:
    """Estimate quantiles of an array or a column.

    The confidence limits are order statistics. A limit that the sample cannot bound is infinite. The other
    arguments are those of `ols`.

    Args:
        x: An array, a column of `data`, or an expression in its columns.
        data: A data frame, a dict of arrays or a file path.
        q: A quantile level strictly between 0 and 1, or a list of them.
        method: "interpolated" interpolates between order statistics to attain `level`. "exact" has at least that
            coverage at every sample size.

    Returns:
        An `Estimate`, or `Estimates` with `by` or a list of `q`.

    Raises:
        InvalidInputError: If an argument is invalid.
        UnsupportedOptionError: If method="exact" is combined with weights or dependent rows.

    Examples:
        >>> import confint as ci
        >>> ci.quantile(list(range(101)), q=0.25).estimate
        25.0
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
    levels, is_sequence = validate_quantile_levels(q)
    validate_choice("method", method, QUANTILE_METHOD_LABELS)
    frame, [factor] = single.read_inputs(options.require_in_memory(_OPERATION_NAME), data, x=x)

    def fit_frame(options: EstimationOptions, source: FrameSource) -> InferenceTable:
        """Fit the model frame or a resample."""
        frame = source.load_into_memory(_OPERATION_NAME)
        values = outcomes.evaluate_numeric_response(factor, frame)
        group_codes = None if frame.groups is None else frame.groups.codes
        used_values = select_indexed_rows(values, frame.row_indices).astype(np.float64, copy=False)
        total_weights = frame.compute_total_weights()
        row_counts = frame.count_observations()
        order_statistics = OrderStatistics.from_values(
            used_values, total_weights, group_codes, row_counts, compute_interval_ranks(row_counts[0], levels)
        )
        estimates = [order_statistics.compute_quantile(quantile_level) for quantile_level in levels]
        # The variance of the proportion of rows below the estimate gives the design effect of clusters and weights.
        submodels = [
            _build_indicator_submodel(
                frame, used_values, estimate if group_codes is None else estimate[group_codes], quantile_level
            )
            for estimate, quantile_level in zip(estimates, levels, strict=True)
        ]
        model = options.fit_submodels(INTERCEPT_ONLY_FORMULA, frame, *submodels, names=[factor.name])
        kish_sizes = single.compute_kish_sizes(frame).repeat(len(levels))
        interval_factory = QuantileIntervalFactory(
            probabilities=levels,
            order_statistics=[order_statistics.trim_to_quantile(quantile_level) for quantile_level in levels],
            estimates=np.array(estimates).T.ravel(),
            effective_sizes=kish_sizes,
            response=factor,
        )
        if is_sequence:
            return options.build_table(f"Quantiles of {factor.name}", model, interval_factory, method=method, q=levels)
        statistic_name = "Median" if levels == [0.5] else f"Quantile {levels[0]:g}"
        return options.build_table(f"{statistic_name} of {factor.name}", model, interval_factory, method=method)

    return single.wrap_estimates(options.run_estimation(fit_frame, frame))


@overload
def median(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str = "interpolated",
    *,
    by: None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate: ...
@overload
def median(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str = "interpolated",
    *,
    by: ColumnSelector,
    **options: Unpack[single.SharedOptions],
) -> Estimates: ...
def median(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str = "interpolated",
    *,
    by: ColumnSelector | None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate | Estimates:
    """Estimate the median of an array or a column. This is `quantile` with q=0.5.

    Args:
        x: An array, a column of `data`, or an expression in its columns.
        data: A data frame, a dict of arrays or a file path.
        method: "interpolated" or "exact".
        by: A column, a list of columns or an array. Each group is estimated separately.
        **options: The other arguments of `quantile`.

    Returns:
        An `Estimate`, or `Estimates` with `by`.

    Raises:
        InvalidInputError: If an argument is invalid.
        UnsupportedOptionError: If method="exact" is combined with weights or dependent rows.

    Examples:
        >>> import confint as ci
        >>> ci.median([3, 1, 4, 1, 5, 9, 2, 6, 5]).estimate
        4.0
    """
    return quantile(x, data, 0.5, method, by=by, **options)


def _build_indicator_submodel(frame: ModelFrame, values: FloatArray, estimates: FloatArray, q: float) -> Submodel:
    """Build the submodel for the mean of the indicator that a row is below its group's estimate of quantile `q`.

    Values tied with the estimate count as below it if that brings the proportion below closer to `q`. A proportion
    of 0 or 1 is penalised, because a constant indicator has no variance.

    Args:
        frame: The model frame.
        values: The values in the used rows.
        estimates: The estimate for each used row, or a single estimate without groups.
        q: The quantile level.
    """
    candidates = [
        frame.expand_to_all_rows(is_below, frame.row_indices) for is_below in (values < estimates, values <= estimates)
    ]
    weight_sums = frame.sum_by_group(frame.weights)
    proportions = [
        frame.sum_by_group(is_below if frame.weights is None else is_below * frame.weights) / weight_sums
        for is_below in candidates
    ]
    strict_distance, inclusive_distance = (
        np.abs(proportion - q) + ((proportion == 0) | (proportion == 1)) for proportion in proportions
    )
    excludes_ties = strict_distance < inclusive_distance - TIE_TOLERANCE
    indicator = np.where(frame.expand_group_values(excludes_ties), *candidates)
    return Submodel(SquaredLoss(), lambda _: [indicator])


@dataclass(frozen=True)
class QuantileIntervalFactory:
    """Interval factory for quantiles.

    Attributes:
        probabilities: The quantile levels.
        order_statistics: For each level, the order statistics around that quantile.
        estimates: The estimate for each (group, level) pair, with the level varying fastest.
        effective_sizes: Kish's effective sample size, in the same order.
        response: The variable.
    """

    probabilities: list[float]
    order_statistics: list[OrderStatistics]
    estimates: FloatArray
    effective_sizes: FloatArray
    response: Factor | None = None

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the intervals and diagnostics for `method`, as documented in `quantile`.

        The standard error is the width of the interpolated 95% interval divided by 2 * 1.96.
        """
        method = validate_choice("method", method, QUANTILE_METHOD_LABELS)
        non_iid_option = single.find_non_iid_option(model)
        table = model.coefficient_table
        estimate_count = len(table.n)
        undefined = np.full(estimate_count, np.nan)
        estimate_indices = np.arange(estimate_count)
        interval = QuantileInterval(
            self.estimates,
            undefined,
            undefined,
            self.probabilities,
            self.order_statistics,
            table.n,
            method,
            None,
            estimate_indices,
            self.response,
        )
        notes = Diagnostics()
        failures: dict[int, Diagnostic] = {}
        if non_iid_option and method == "exact":
            raise UnsupportedOptionError(
                f"method='exact' is for independent rows of equal weight, so it cannot be used with {non_iid_option}."
            )
        if non_iid_option:
            effective_sizes, df = single.compute_effective_sizes(model, self.effective_sizes)
            interval = replace(
                interval,
                df=df,
                effective_sizes=np.minimum(effective_sizes, table.n),
                covariance_description=table.description,
            )
            notes = table.diagnostics.copy()
            failures = dict(table.failures)

        with np.errstate(all="ignore"):
            normal_interval = replace(interval, method="interpolated", df=np.full(estimate_count, np.inf))
            lower, upper = normal_interval.compute_limits(STD_ERROR_ALPHA, 2)
        width = upper - lower
        std_error = np.where(np.isfinite(width), width / (2 * ndtri(1 - STD_ERROR_ALPHA / 2)), np.nan)
        notes.add_diagnostic(
            _UNBOUNDED_QUANTILE(),
            np.flatnonzero(np.isinf(width)),
        )
        notes.add_diagnostic(
            _DEGENERATE_QUANTILE_INTERVAL(),
            np.flatnonzero(std_error == 0),
        )
        return IntervalResult(replace(interval, std_error=std_error), notes, failures)
