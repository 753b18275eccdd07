"""Confidence intervals from bootstrap replicates, for any resampling scheme."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.special import ndtr, ndtri

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    InvalidInputError,
)
from confint._src.base.lazy import cached_property
from confint._src.intervals.base import RANK_TOLERANCE, IntervalMethod, IntervalOptions, compute_min_rank_count
from confint._src.kernels.jit import jit_strict, to_unsigned
from confint._src.kernels.threads import parallel_map

Result = TypeVar("Result")

BOOTSTRAP_METHOD_LABELS = {"percentile": "percentile", "basic": "basic", "bca": "BCa", "studentized": "studentized"}

_TIE_TOLERANCE = 1e-9  # relative
_MIN_BCA_DENOMINATOR = 1e-9
_SEARCH_GRID: list[float] = [0.0, *np.geomspace(0.5, 1e4, 50).tolist()]  # in standard errors
_BISECTION_COUNT = 30
_MAX_TEST_ALPHA = 1 - 1e-12
_MAX_SERIAL_RESAMPLES = 2_000
_INVERSION_COST_PER_RESAMPLE = 100  # in array elements read


def check_resample_count(resample_count: int, request: IntervalOptions) -> None:
    """Raise `InvalidInputError` unless B resamples resolve the requested tail probability: tail·(B + 1) ≥ 1."""
    tail = request.tail_probability
    required_count = compute_min_rank_count(tail)
    if resample_count < required_count:
        raise InvalidInputError(
            f"resamples={resample_count} cannot resolve a tail probability of {tail:g}. That needs "
            f"{required_count:,.0f} resamples or more, or a lower level."
        )


def _interpolate_quantiles(sorted_values: FloatArray, counts: IntArray, probabilities: FloatArray) -> FloatArray:
    """Compute a quantile of each column by linear interpolation, with the k-th of B values at k / (B + 1).

    This is type 6 of Hyndman and Fan (1996). `sorted_values` has shape (resamples, m), and only the first B = counts[j]
    values of column j are used. `counts`, `probabilities` and the result have shape (m,).
    """
    positions = np.nan_to_num(np.clip(probabilities * (counts + 1), 1, counts) - 1).clip(0)
    lower_indices = positions.astype(np.int64)
    columns = np.arange(sorted_values.shape[1])
    lower = sorted_values[lower_indices, columns]
    upper = sorted_values[np.ceil(positions).astype(np.int64), columns]
    with np.errstate(invalid="ignore"):
        interpolated = lower + (positions - lower_indices) * (upper - lower)
        return np.asarray(np.where((lower == upper) | np.isinf(lower), lower, interpolated))


@dataclass(frozen=True, eq=False)
class BootstrapInterval(IntervalMethod):
    """The percentile, basic, BCa (Efron, 1987) or studentized bootstrap interval.

    Attributes:
        sorted_replicates: The sorted replicates or, if studentized, their t statistics, of shape (resamples, m). Failed
            replicates are NaN.
        method: A key of `BOOTSTRAP_METHOD_LABELS`.
        scheme: The description of the resamples.
        parameter_bounds: The bounds of the parameter space.
        acceleration: The BCa acceleration, of shape (m,).
        scale: If studentized, the standard errors of the original sample, of shape (m,).
    """

    sorted_replicates: FloatArray
    method: str
    scheme: str
    parameter_bounds: tuple[float, float]
    acceleration: FloatArray | None = None
    scale: FloatArray | None = None

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the parameter space."""
        return self.parameter_bounds

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Compute the limits, after checking that there are enough resamples for the level."""
        check_resample_count(len(self.sorted_replicates), request)
        return super().compute_interval(request)

    @cached_property
    def _valid_replicate_counts(self) -> IntArray:
        """The number of replicates of each estimate that did not fail."""
        return np.asarray(np.count_nonzero(self.sorted_replicates == self.sorted_replicates, axis=0))

    @cached_property
    def _bias_correction(self) -> FloatArray:
        """The BCa bias correction z₀ = Φ⁻¹(fraction of replicates below the estimate). Ties count one half."""
        is_tie = np.abs(self.sorted_replicates - self.estimate) <= _TIE_TOLERANCE * self.std_error
        below_count = ((self.sorted_replicates < self.estimate) & ~is_tie).sum(axis=0) + is_tie.sum(axis=0) / 2
        return np.asarray(
            ndtri(below_count.clip(0.5, self._valid_replicate_counts - 0.5) / self._valid_replicate_counts)
        )

    def compute_quantile_levels(self, tail: FloatArray) -> FloatArray:
        """Compute the quantile level of the replicates that gives the limit with lower-tail probability `tail`.

        For BCa it is Φ(z₀ + z / (1 − acceleration·z)), with z = z₀ + Φ⁻¹(tail) (Efron, 1987). Otherwise it is `tail`.
        Both have shape (m,).
        """
        if self.method != "bca" or self.acceleration is None:
            return tail
        z = self._bias_correction + ndtri(tail)
        return np.asarray(ndtr(self._bias_correction + z / np.maximum(1 - self.acceleration * z, _MIN_BCA_DENOMINATOR)))

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the limits from quantiles of the replicates (Davison and Hinkley, 1997, chapter 5).

        With Q_L and Q_U the quantiles at `compute_quantile_levels` of tail = alpha / sides and of 1 − tail:

            percentile and BCa: [Q_L, Q_U]
            basic: [2·estimate − Q_U, 2·estimate − Q_L]
            studentized: [estimate − scale·Q_U, estimate − scale·Q_L]

        The limits are infinite where tail·(resamples + 1) < 1.
        """
        tail = np.broadcast_to(alpha / sides, self.estimate.shape)
        lower = _interpolate_quantiles(
            self.sorted_replicates, self._valid_replicate_counts, self.compute_quantile_levels(tail)
        )
        upper = _interpolate_quantiles(
            self.sorted_replicates, self._valid_replicate_counts, self.compute_quantile_levels(1 - tail)
        )
        if self.method == "basic":
            lower, upper = (2 * self.estimate - quantile for quantile in (upper, lower))
        if self.scale is not None:
            lower, upper = (self.estimate - self.scale * quantile for quantile in (upper, lower))
        is_unresolved = (tail * (len(self.sorted_replicates) + 1) < 1 - RANK_TOLERANCE) & ~np.isnan(lower)
        return np.where(is_unresolved, -np.inf, lower), np.where(is_unresolved, np.inf, upper)

    def describe_method(self) -> str:
        """Name the method and the resamples."""
        return f"{BOOTSTRAP_METHOD_LABELS[self.method]} interval from {len(self.sorted_replicates):,} {self.scheme}"


@jit_strict
def _compute_bootstrap_p_value(coefficients: FloatArray, std_error: float, delta: float) -> float:
    """Compute the fraction of resamples, including the original sample, with |t| ≥ |delta / std_error|.

    `coefficients` has shape (5, resamples): the shift, the slope and the three variance terms of
    `WildBootstrapInversionInterval`.
    """
    extreme_count = 1
    precision = 1 / (std_error * std_error)  # scales the terms so that no fourth power overflows
    for i in range(to_unsigned(coefficients.shape[1])):
        numerator = coefficients[0, i] + delta * coefficients[1, i]
        variance = (coefficients[2, i] + delta * (2 * coefficients[3, i] + delta * coefficients[4, i])) * precision
        threshold = delta * delta * precision * variance * (1 - _TIE_TOLERANCE)
        extreme_count += numerator * numerator * precision >= threshold
    return float(extreme_count / (1 + coefficients.shape[1]))


def _find_acceptance_limit(compute_p_value: Callable[[float], float], alpha: float, signed_error: float) -> float:
    """Find the most distant δ in the direction of `signed_error` whose p-value exceeds `alpha`.

    A grid of multiples of the standard error brackets it, and bisection refines it. It is infinite if there is no
    bracket.
    """
    last_index = len(_SEARCH_GRID) - 1
    accepted_indices = (
        index
        for index in reversed(range(len(_SEARCH_GRID)))
        if compute_p_value(signed_error * _SEARCH_GRID[index]) > alpha
    )
    accepted_index = next(accepted_indices, last_index)
    if accepted_index == last_index:
        return math.copysign(math.inf, signed_error)
    accepted = signed_error * _SEARCH_GRID[accepted_index]
    rejected = signed_error * _SEARCH_GRID[accepted_index + 1]
    for _ in range(_BISECTION_COUNT):
        midpoint = (accepted + rejected) / 2
        if compute_p_value(midpoint) > alpha:
            accepted = midpoint
        else:
            rejected = midpoint
    return accepted


@dataclass(frozen=True, eq=False)
class WildBootstrapInversionInterval(IntervalMethod):
    """The null values that a studentized bootstrap test does not reject, when its resamples impose that null.

    For the null value estimate − δ·contrast_norms, and with v = variance_coefficients, the t statistics are

        sample: δ / scaled_std_error        resample: (shift + δ·slope) / sqrt(v[0] + 2δ·v[1] + δ²·v[2])

    The resamples are therefore computed once for all null values (Roodman, MacKinnon, Nielsen and Webb, 2019).

    Attributes:
        contrast_norms: The unit of δ for each estimate, of shape (m,).
        scaled_std_error: The standard errors in that unit, of shape (m,).
        shift: Shape (resamples, m).
        slope: Shape (resamples, m).
        variance_coefficients: Shape (3, resamples, m).
        scheme: The description of the resamples.
        parameter_bounds: The bounds of the parameter space.
    """

    contrast_norms: FloatArray
    scaled_std_error: FloatArray
    shift: FloatArray
    slope: FloatArray
    variance_coefficients: FloatArray
    scheme: str
    parameter_bounds: tuple[float, float]

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the parameter space."""
        return self.parameter_bounds

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Compute the limits, after checking that there are enough resamples for the level."""
        check_resample_count(len(self.shift), request)
        return super().compute_interval(request)

    def _map_estimates(self, function: Callable[[int, Callable[[float], float]], Result]) -> list[Result]:
        """Call `function` with each estimate's index and its two-sided p-value as a function of δ."""

        def apply_to_estimate(index: int) -> Result:
            """Call `function` for one estimate."""
            coefficients = np.vstack(
                [self.shift[:, index], self.slope[:, index], self.variance_coefficients[:, :, index].copy()]
            )
            return function(index, partial(_compute_bootstrap_p_value, coefficients, self.scaled_std_error[index]))

        is_parallel = len(self.shift) > _MAX_SERIAL_RESAMPLES
        element_count = _INVERSION_COST_PER_RESAMPLE * self.shift.size if is_parallel else 0
        return list(parallel_map(apply_to_estimate, range(len(self.scaled_std_error)), element_count))

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the limits by inverting the two-sided test. A tail above one half exchanges them."""
        tail = np.broadcast_to(alpha / sides, self.estimate.shape)
        test_alpha = np.minimum(2 * np.minimum(tail, 1 - tail), _MAX_TEST_ALPHA)

        def find_deltas(index: int, compute_p_value: Callable[[float], float]) -> list[float]:
            """Find the δ of one estimate's lower and upper limits."""
            return [
                _find_acceptance_limit(compute_p_value, test_alpha[index], sign * self.scaled_std_error[index])
                for sign in (1, -1)
            ]

        deltas = self._map_estimates(find_deltas)
        lower, upper = self.estimate - np.reshape(deltas, (-1, 2)).T * self.contrast_norms
        return np.where(tail > 0.5, upper, lower), np.where(tail > 0.5, lower, upper)

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the bootstrap test's p-value. A one-sided p-value is derived from half the two-sided one."""
        delta = (self.estimate - null) / self.contrast_norms
        p_values = self._map_estimates(lambda index, compute_p_value: compute_p_value(delta[index]))
        two_sided = np.where(np.isnan(delta), np.nan, p_values)
        if side == "both":
            return two_sided
        favors_alternative = (delta > 0) == (side == "lower")
        return np.where(favors_alternative, two_sided / 2, 1 - two_sided / 2)

    def describe_method(self) -> str:
        """Name the method and the resamples."""
        return f"inverted studentized test, null imposed, from {len(self.shift):,} {self.scheme}"
