"""The ratio of two totals."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Unpack, overload

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import format_value, validate_choice
from confint._src.estimators import single
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.estimators.model import build_wald_interval
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA
from confint._src.frame import outcomes
from confint._src.frame.model_frame import ChunkColumn, ChunkResponse, FrameSource, ModelFrame
from confint._src.losses.squared import RatioLoss
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable, IntervalResult
from confint._src.results.estimates import Estimate, Estimates

ZERO_TOTAL_TOLERANCE = 1e-13  # relative to the sum of absolute values
MIN_DENOMINATOR_Z_SCORE = 5  # a total that is fewer standard errors from zero gets a warning
MIN_DIVISOR = 1e-300  # avoids 0 / 0 in a group whose denominator is zero in every row

_ZERO_DENOMINATOR = DiagnosticType(
    "zero_denominator",
    Severity.NOT_ESTIMABLE,
    "the total of {name} is zero, so there is no ratio. Check the denominator",
)
_WEAK_DENOMINATOR = DiagnosticType(
    "weak_denominator",
    Severity.WARNING,
    "The denominator's total is under 5 standard errors from zero, so the interval may be far too narrow.",
)


class _RatioResponse(NamedTuple):
    """The response of the ratio loss.

    Attributes:
        compute_columns: Computes the numerator, the denominator and, if any denominator is negative, the curvature.
        zero_groups: The groups whose denominator total is zero.
        near_zero_groups: The other groups whose denominator total is too few standard errors from zero.
    """

    compute_columns: ChunkResponse
    zero_groups: IntArray
    near_zero_groups: IntArray


@overload
def ratio(
    numerator: ColumnLike,
    denominator: ColumnLike,
    data: DataLike | None = None,
    *,
    by: None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate: ...
@overload
def ratio(
    numerator: ColumnLike,
    denominator: ColumnLike,
    data: DataLike | None = None,
    *,
    by: ColumnSelector,
    **options: Unpack[single.SharedOptions],
) -> Estimates: ...
def ratio(
    numerator: ColumnLike,
    denominator: ColumnLike,
    data: DataLike | None = None,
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
    """Estimate the ratio of two totals, sum(numerator) / sum(denominator).

    For revenue per visit from one row per user and day, pass `cluster="user"`. The other arguments are those of
    `ols`, except that vcov="classical" is not available.

    Args:
        numerator: An array, a column of `data`, or an expression in its columns.
        denominator: The same, with one value per row of `numerator`.
        data: A data frame, a dict of arrays or a file path.

    Returns:
        An `Estimate`, or `Estimates` with `by`.

    Raises:
        InvalidInputError: If an argument is invalid.
        NotEstimableError: If the total of `denominator` is zero.

    Examples:
        >>> import confint as ci
        >>> data = {"revenue": [10, 25, 5, 20], "visits": [2, 4, 1, 5]}
        >>> round(ci.ratio("revenue", "visits", data).estimate, 2)
        5.0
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
    frame, factors = single.read_inputs(options, data, numerator=numerator, denominator=denominator)

    def fit_frame(options: EstimationOptions, frame: FrameSource) -> InferenceTable:
        """Fit the model frame or a resample."""
        compute_numerators = outcomes.prepare_numeric_response(factors[0], frame)
        compute_denominators = outcomes.prepare_numeric_response(factors[1], frame)
        response = _prepare_ratio_response(frame, compute_numerators, compute_denominators)
        failure = _ZERO_DENOMINATOR(name=format_value(factors[1].name))
        prefit_failures = dict.fromkeys(response.zero_groups.tolist(), failure)
        term_name = " / ".join(factor.name for factor in factors)
        submodel = Submodel(RatioLoss(), response.compute_columns)
        model = options.fit_submodels(
            INTERCEPT_ONLY_FORMULA, frame, submodel, names=[term_name], prefit_failures=prefit_failures
        )
        return options.build_table(
            f"Ratio of totals: {term_name}", model, RatioIntervalFactory(response.near_zero_groups)
        )

    return single.wrap_estimates(options.run_estimation(fit_frame, frame))


def _prepare_ratio_response(
    frame: FrameSource, compute_numerators: ChunkColumn, compute_denominators: ChunkColumn
) -> _RatioResponse:
    """Prepare the columns of the ratio loss, and find the groups whose denominator total is zero or close to it.

    The curvature must be nonnegative. If any denominator is negative, both columns are negated in the groups with a
    negative total. The positive denominators, rescaled to sum to that total, then serve as the curvature.
    """

    def compute_unchanged_columns(chunk: ModelFrame) -> list[NumericArray]:
        """Compute the numerator and the denominator."""
        return [compute_numerators(chunk), compute_denominators(chunk)]

    min_denominator = frame.reduce_column(compute_denominators, np.minimum)
    no_groups = np.zeros(0, np.int64)
    if min_denominator > 0:
        return _RatioResponse(compute_unchanged_columns, zero_groups=no_groups, near_zero_groups=no_groups)

    def convert_denominators(chunk: ModelFrame) -> FloatArray:
        """Convert the denominators to float64, with 0 in the dropped rows."""
        used_values = chunk.select_used_rows(compute_denominators(chunk)).astype(np.float64)
        return chunk.expand_to_all_rows(used_values, chunk.row_indices)

    get_denominators = frame.cache_chunk_function(convert_denominators)
    get_weighted_denominators = frame.cache_chunk_function(
        lambda chunk: get_denominators(chunk) if chunk.weights is None else get_denominators(chunk) * chunk.weights
    )
    total = frame.reduce_group_sums(get_weighted_denominators)
    absolute_total = frame.reduce_group_sums(lambda chunk: np.abs(get_weighted_denominators(chunk)))
    is_zero = np.abs(total) <= ZERO_TOTAL_TOLERANCE * absolute_total
    zero_groups = np.flatnonzero(is_zero)
    if min_denominator == 0:
        return _RatioResponse(compute_unchanged_columns, zero_groups=zero_groups, near_zero_groups=no_groups)

    group_signs = np.where(total < 0, -1.0, 1.0)
    curvature_scales = 2 * np.abs(total) / np.maximum(np.abs(total) + absolute_total, MIN_DIVISOR)

    def compute_signed_columns(chunk: ModelFrame) -> list[NumericArray]:
        """Compute the numerator and the denominator with the sign of their group's total, and the curvature."""
        signs = chunk.expand_group_values(group_signs)
        with np.errstate(invalid="ignore"):  # a dropped row can hold an infinity
            denominators = signs * get_denominators(chunk)
            curvatures = np.maximum(denominators, 0.0) * chunk.expand_group_values(curvature_scales)
            return [signs * compute_numerators(chunk), denominators, curvatures]

    has_mixed_signs = np.abs(total) < absolute_total
    sum_of_squares = frame.reduce_group_sums(lambda chunk: get_weighted_denominators(chunk) ** 2)
    variance_of_total = sum_of_squares - total**2 / frame.count_observations()
    is_near_zero = has_mixed_signs & (total**2 < MIN_DENOMINATOR_Z_SCORE**2 * variance_of_total)
    return _RatioResponse(
        compute_signed_columns, zero_groups=zero_groups, near_zero_groups=np.flatnonzero(is_near_zero & ~is_zero)
    )


@dataclass(frozen=True)
class RatioIntervalFactory:
    """Interval factory for ratios.

    Attributes:
        weak_denominator_groups: The groups whose denominator total is under `MIN_DENOMINATOR_Z_SCORE` standard errors
            from zero.
    """

    weak_denominator_groups: IntArray

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the Wald intervals and diagnostics. `method` must be "wald" or None."""
        validate_choice("method", method or "wald", ["wald"])
        notes = model.coefficient_table.diagnostics.copy()
        notes.add_diagnostic(_WEAK_DENOMINATOR(), self.weak_denominator_groups)
        return IntervalResult(build_wald_interval(model), notes, dict(model.coefficient_table.failures))
