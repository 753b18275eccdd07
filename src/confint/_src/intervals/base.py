"""The options of a confidence interval, and the abstract base class of the methods that compute one."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
    validate_choice,
    validate_number,
)

RANK_TOLERANCE = 1e-9

_BISECTION_COUNT = 56
_MIN_LOG_ALPHA = -230.0  # a p-value below about 1e-100 is reported as 0
_MAX_LOG_ALPHA = -1e-12  # a p-value above this is reported as 1
# For small problems a call costs more than its arithmetic, so each call serves several bisections.
_BATCHED_BISECTION_COUNT = 4
_MAX_BATCHED_ESTIMATES = 16
_MAX_BATCHED_ELEMENTS = 1_000


class IntervalOptions(NamedTuple):
    """The options of an interval and its test.

    Attributes:
        level: The confidence level, between 0 and 1.
        side: "both", or "lower" or "upper" for only that confidence limit.
        null: The value under the null hypothesis, or None for no test.
    """

    level: float
    side: str
    null: float | None

    @property
    def tail_probability(self) -> float:
        """The noncoverage probability of each confidence limit."""
        return (1 - self.level) / count_sides(self.side)

    @staticmethod
    def from_arguments(level: Any, side: Any, null: Any) -> "IntervalOptions":
        """Validate the caller's `level`, `side` and `null` arguments."""
        side = validate_choice("side", side, ("both", "lower", "upper"))
        return IntervalOptions(
            level=validate_level(level), side=side, null=None if null is None else validate_number("null", null)
        )


def count_sides(side: str) -> int:
    """Count the confidence limits that share the noncoverage probability."""
    return 2 if side == "both" else 1


def compute_min_rank_count(tail: float) -> int:
    """Compute the fewest values B whose ranks resolve the probability `tail`, which requires tail·(B + 1) ≥ 1."""
    return math.ceil((1 - RANK_TOLERANCE) / tail) - 1


def validate_level(level: object) -> float:
    """Convert a confidence level to a float, and raise `InvalidInputError` unless it is strictly between 0 and 1."""
    value = validate_number("level", level)
    if not 0 < value < 1:
        hint = f"For {value:g}%, pass level={value / 100:g}." if 1 < value < 100 else "The default is 0.95."
        raise InvalidInputError(f"level={format_value(level)} is not between 0 and 1. {hint}")
    return value


@dataclass(frozen=True, eq=False)
class IntervalMethod(ABC):
    """Estimates, with everything that is needed to compute a confidence interval for each at any level.

    In subclasses too, the last axis of every array field indexes the m estimates.

    Attributes:
        estimate: Shape (m,).
        std_error: Shape (m,).
        df: Degrees of freedom, of shape (m,). They are infinite for a normal reference distribution.
    """

    estimate: FloatArray
    std_error: FloatArray
    df: FloatArray

    @abstractmethod
    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the lower and upper confidence limits, each of shape (m,).

        `alpha` is the noncoverage probability of the two limits together if `sides` is 2, and of each if it is 1.
        """

    @abstractmethod
    def describe_method(self) -> str:
        """Describe the method for a report."""

    def describe_two_sample_method(self) -> str:
        """Describe the method for a report that compares two of the estimates."""
        return self.describe_method()

    def describe_confidence_sets(self, request: IntervalOptions) -> dict[int, str]:
        """Describe, by estimate index, each confidence set that differs from the interval which encloses it."""
        return {}

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the parameter space."""
        return -np.inf, np.inf

    @property
    def is_symmetric(self) -> bool:
        """Whether the interval is estimate ± t·std_error."""
        return False

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the coverage is at least the nominal level at every sample size."""
        return False

    @property
    def is_serializable(self) -> bool:
        """Whether the method can be pickled, because it needs neither the data nor a function of the caller's."""
        return all(value.is_serializable for value in vars(self).values() if isinstance(value, IntervalMethod))

    def select_estimates(self, estimate_indices: IntArray) -> Self:
        """Select the estimates at `estimate_indices`."""
        selected_fields: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, IntervalMethod):
                selected_fields[field.name] = value.select_estimates(estimate_indices)
            elif isinstance(value, np.ndarray):
                selected_fields[field.name] = value[..., estimate_indices]
        return replace(self, **selected_fields)

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Compute the lower and upper limits for the requested level and side, within the parameter space."""
        return self._compute_interval_at_alpha(1 - request.level, request.side)

    def _compute_interval_at_alpha(self, alpha: FloatArray | float, side: str) -> tuple[FloatArray, FloatArray]:
        """Compute the limits at `alpha`. A one-sided interval extends to the bound of the parameter space."""
        lower, upper = self.compute_limits(alpha, count_sides(side))
        lower_bound, upper_bound = self.get_parameter_bounds()
        # Adding 0·sign(limit) propagates the NaN of an estimate that has no interval.
        if side == "lower":
            upper = upper_bound + 0 * np.sign(lower)
        elif side != "both":
            lower = lower_bound + 0 * np.sign(upper)
        if lower_bound == -upper_bound == -np.inf:
            return lower, upper
        return lower.clip(lower_bound, upper_bound), upper.clip(lower_bound, upper_bound)

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the smallest alpha at which each interval excludes `null`, by bisection on log(alpha).

        With ties, intervals need not be nested. The search therefore stays on one side of 1 − level, so that the test
        agrees with the interval at that level.
        """
        estimate_count = len(self.estimate)
        estimate_indices = np.arange(estimate_count)
        lower, upper = self._compute_interval_at_alpha(1 - level, side)
        is_rejected = (null < lower) | (null > upper)

        element_count = sum(value.size for value in vars(self).values() if isinstance(value, np.ndarray))
        is_small = estimate_count <= _MAX_BATCHED_ESTIMATES and element_count < _MAX_BATCHED_ELEMENTS
        bisections_per_call = _BATCHED_BISECTION_COUNT if is_small else 1
        fractions = np.arange(1, 2**bisections_per_call)[:, None] / 2**bisections_per_call
        tiled_method = self.select_estimates(np.tile(estimate_indices, len(fractions))) if is_small else self

        log_alpha = np.log1p(-level)
        bracket_start = np.where(is_rejected, _MIN_LOG_ALPHA, log_alpha)
        bracket_width = np.where(is_rejected, log_alpha - _MIN_LOG_ALPHA, -log_alpha)
        for _ in range(_BISECTION_COUNT // bisections_per_call):
            alphas = np.exp(bracket_start + bracket_width * fractions).ravel()
            lower, upper = tiled_method._compute_interval_at_alpha(alphas, side)
            covers_null = ~((null < lower) | (null > upper)).reshape(len(fractions), estimate_count)
            step_counts = np.zeros_like(estimate_indices)
            for bit in reversed(range(bisections_per_call)):
                step_counts += covers_null[step_counts + (2**bit - 1), estimate_indices] << bit
            bracket_width /= 2**bisections_per_call
            bracket_start += bracket_width * step_counts

        bracket_stop = bracket_start + bracket_width
        p_values = np.where(bracket_stop > _MAX_LOG_ALPHA, 1.0, np.exp(bracket_stop))
        p_values = np.where(bracket_start == _MIN_LOG_ALPHA, 0.0, p_values)
        has_no_interval = np.isnan(self._compute_interval_at_alpha(0.5, side)[0])
        return np.where(has_no_interval, np.nan, p_values)


@dataclass(frozen=True, eq=False)
class PrecomputedInterval(IntervalMethod):
    """The stored results that replace, in a pickle, a method that cannot be pickled.

    Attributes:
        interval_options: The options for which the results were computed.
        limits_and_p_values: The lower limits, upper limits and p-values, of shape (3, m).
        description: The description of the original method.
    """

    interval_options: IntervalOptions | None
    limits_and_p_values: FloatArray
    description: str

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Raise `UnsupportedOptionError`, because no other limits can be computed."""
        raise UnsupportedOptionError(
            "Another level, side or null requires the original data or the function passed to transform(), which a "
            "pickle does not contain. Compute the intervals again from the data."
        )

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Return the stored limits, which are available only for the stored options."""
        return (
            (self.limits_and_p_values[0], self.limits_and_p_values[1])
            if request == self.interval_options
            else super().compute_interval(request)
        )

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Return the stored p-values, which are available only for the stored side and null."""
        is_stored = self.interval_options and (side, null) == (self.interval_options.side, self.interval_options.null)
        return self.limits_and_p_values[2] if is_stored else super().compute_p_value(null, side, level)

    def describe_method(self) -> str:
        """Return the stored description."""
        return self.description
