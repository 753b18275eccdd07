"""The mean of one variable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack, overload

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
    reject_options,
)
from confint._src.blocks.design_block import DesignBlock
from confint._src.covariance.estimators.cluster_robust import MIN_RELIABLE_CLUSTER_COUNT
from confint._src.estimators import single
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource
from confint._src.intervals.means import FINITE_SAMPLE_METHODS, MeanInterval, PopulationAssumptions
from confint._src.kernels.jit import jit_fastmath, to_unsigned
from confint._src.losses.squared import SquaredLoss
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable, IntervalResult
from confint._src.results.estimates import Estimate, Estimates
from confint._src.solvers.solution import ModelSolution

COCHRAN_FACTOR = 25  # Cochran's rule: the normal approximation needs n > 25 skewness^2
MIN_NOTED_SKEWNESS = 1  # smaller absolute skewness gets no note at any n

_CONSTANT_VALUES = DiagnosticType(
    "constant_values",
    Severity.NOT_ESTIMABLE,
    "every value of {name} is {value:g}, so its variance cannot be estimated. For binary data use proportion(); if "
    "the values have limits, use method='hoeffding' with bounds=",
)
_HEAVY_SKEW = DiagnosticType(
    "heavy_skew",
    Severity.NOTE,
    "Heavy skew for this n: the interval may miss too often on the side of the long tail. {remedy} corrects for some "
    "of it.",
)


@overload
def mean(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str | None = None,
    *,
    sd: float | None = None,
    bounds: tuple[float, float] | None = None,
    by: None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate: ...
@overload
def mean(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str | None = None,
    *,
    sd: float | None = None,
    bounds: tuple[float, float] | None = None,
    by: ColumnSelector,
    **options: Unpack[single.SharedOptions],
) -> Estimates: ...
def mean(
    x: ColumnLike,
    data: DataLike | None = None,
    method: str | None = None,
    *,
    sd: float | None = None,
    bounds: tuple[float, float] | None = None,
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
    """Estimate the mean of an array or a column.

    The other arguments are those of `ols`. Without `null` there is no p-value.

    Args:
        x: An array, a column of `data`, or an expression in its columns.
        data: A data frame, a dict of arrays or a file path.
        method: "t" (the default), "z", or "skew" for Hall's (1992) skewness correction. Valid at every sample size:
            "chebyshev" with `sd` or `bounds`, and "hoeffding" and "bernstein" with `bounds`.
        sd: The population standard deviation, if it is known. It changes the default method to "z".
        bounds: The smallest and the largest possible value.

    Returns:
        An `Estimate`, or `Estimates` with `by`.

    Raises:
        InvalidInputError: If an argument is invalid or a value is outside `bounds`.
        UnsupportedOptionError: If `method` conflicts with another argument.
        NotEstimableError: If the standard deviation must be estimated from constant values.

    Examples:
        >>> import confint as ci
        >>> result = ci.mean([4.0, 5.0, 6.0, 5.0])
        >>> round(result.lower, 2), round(result.upper, 2)
        (3.7, 6.3)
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
    known_parameters = PopulationAssumptions.from_arguments(sd, bounds)
    known_parameters.resolve_method(method)  # validates `method` before any data is read
    frame, [factor] = single.read_inputs(options, data, x=x)
    if known_parameters.bounds is not None:
        lower_bound, upper_bound = known_parameters.bounds
        compute_values = outcomes.prepare_numeric_response(factor, frame)
        for operation in (np.minimum, np.maximum):
            extreme_value = frame.reduce_column(compute_values, operation)
            if not lower_bound <= extreme_value <= upper_bound:
                raise InvalidInputError(
                    f"{format_value(factor.name)} holds {extreme_value}, which is outside bounds={bounds}. "
                    "Widen the bounds."
                )

    def fit_frame(options: EstimationOptions, frame: FrameSource) -> InferenceTable:
        """Fit the model frame or a resample."""
        compute_response = outcomes.prepare_numeric_response(factor, frame)
        model = options.fit_submodels(
            INTERCEPT_ONLY_FORMULA,
            frame,
            Submodel(SquaredLoss(), lambda chunk: [compute_response(chunk)]),
            names=[factor.name],
        )
        moments = np.empty((2, len(model.n)))
        for batch_fit in model.batches:
            moments[:, batch_fit.group_indices] = _compute_sd_and_skewness(batch_fit.solution)
        interval_factory = MeanIntervalFactory(factor.name, known_parameters, sd=moments[0], skewness=moments[1])
        return options.build_table(f"Mean of {factor.name}", model, interval_factory, method=method)

    return single.wrap_estimates(options.run_estimation(fit_frame, frame))


@jit_fastmath
def _accumulate_standardized_cubes(
    y: FloatArray, weights: FloatArray, means: FloatArray, inverse_sds: FloatArray, segments: IntArray, out: FloatArray
) -> None:
    """Add each segment's sum(weights * z^3) to `out`, where z = (y - group mean) / group standard deviation.

    The columns of `segments` are the start row, the stop row, the group index and the output index.
    """
    for segment in range(len(segments)):
        group_mean = means[segments[segment, 2], 0]
        inverse_sd = inverse_sds[segments[segment, 2]]
        total = 0.0
        for row in range(to_unsigned(segments[segment, 0]), to_unsigned(segments[segment, 1])):
            z = (y[row] - group_mean) * inverse_sd
            total += weights[row] * z * z * z
        out[segments[segment, 3], 0] += total


def _compute_sd_and_skewness(solution: ModelSolution) -> tuple[FloatArray, FloatArray]:
    """Compute each group's standard deviation and skewness. A constant group has skewness 0."""

    def accumulate_block(block: DesignBlock, sums: FloatArray) -> None:
        """Add one block's standardized cubes to `sums`."""
        _accumulate_standardized_cubes(
            block.outcomes[0], block.weights, solution.working_coefficients, inverse_sds, block.segments, sums
        )

    with np.errstate(all="ignore"):
        inverse_sds = np.where(solution.is_perfect_fit, 0.0, np.sqrt(solution.total_weight / (2 * solution.loss_value)))
        sd = np.sqrt(solution.residual_variance)
        cube_sums = solution.design_matrix.reduce_blocks(accumulate_block, (1,))[0][:, 0]
        return sd, cube_sums / solution.total_weight


@dataclass(frozen=True)
class MeanIntervalFactory:
    """Interval factory for means.

    Attributes:
        name: The name of the variable, for messages.
        population: The `sd` and `bounds` arguments.
        sd: The sample standard deviation of each group.
        skewness: The sample skewness of each group.
    """

    name: str
    population: PopulationAssumptions
    sd: FloatArray
    skewness: FloatArray

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the intervals and diagnostics for `method`, as documented in `mean`."""
        table = model.coefficient_table
        non_iid_option = single.find_non_iid_option(model)
        method = self.population.resolve_method(method)
        uses_estimated_error = method not in FINITE_SAMPLE_METHODS and self.population.sd is None
        if non_iid_option and (method == "skew" or not uses_estimated_error):
            argument = "sd=" if method == "z" else f"method={method!r}"
            raise UnsupportedOptionError(
                f"{argument} is for independent rows of equal weight, so it cannot be used with {non_iid_option}."
            )
        if method == "z":
            reject_options("with method='z', which has none. Use method='t'.", df=model.covariance_spec.df)

        std_error = table.std_error if uses_estimated_error else (self.population.sd or self.sd) / np.sqrt(table.n)
        df = table.df if method in ("t", "skew") else np.full(len(table.n), np.inf if method == "z" else np.nan)
        covariance_description = None
        if non_iid_option:
            is_normal = bool(np.isinf(df).any())
            covariance_description = model.covariance_spec.describe_method(is_normal) + table.method_details
        interval = MeanInterval(
            table.estimate,
            std_error,
            df,
            method,
            self.population,
            table.n,
            self.sd,
            self.skewness,
            covariance_description,
        )
        if not uses_estimated_error:
            return IntervalResult(interval, Diagnostics(), {})

        notes = table.diagnostics.copy()
        failures = dict(table.failures)
        for group_index in np.flatnonzero(table.is_perfect_fit).tolist():
            failures.setdefault(
                group_index,
                _CONSTANT_VALUES(name=format_value(self.name), value=table.estimate[group_index]),
            )
        if method != "skew":
            # Apply Cochran's rule. With few clusters, the cluster count is the relevant sample size.
            has_few_clusters = bool(model.covariance_spec.cluster_names) & (
                table.unit_counts < MIN_RELIABLE_CLUSTER_COUNT
            )
            sample_sizes = np.where(has_few_clusters, table.unit_counts, table.n)
            violates_cochran_rule = COCHRAN_FACTOR * self.skewness**2 > sample_sizes
            is_skewed = violates_cochran_rule & (np.abs(self.skewness) > MIN_NOTED_SKEWNESS)
            remedy = "bootstrap(method='studentized')" if non_iid_option else "method='skew'"
            notes.add_diagnostic(
                _HEAVY_SKEW(remedy=remedy),
                np.flatnonzero(is_skewed),
            )
        return IntervalResult(interval, notes, failures)
