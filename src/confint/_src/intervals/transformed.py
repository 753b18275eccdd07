"""Confidence intervals that are computed on one scale and mapped to another by a monotone function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InvalidInputError,
    format_value,
)
from confint._src.intervals.base import IntervalMethod, IntervalOptions

OPPOSITE_SIDE = {"both": "both", "lower": "upper", "upper": "lower"}

_MONOTONICITY_CHECK_COUNT = 32
_MONOTONICITY_TOLERANCE = 1e-12  # relative
# The finite-difference step is the larger of these fractions of the scale and of the value.
_STEP_PER_SCALE = 1e-4
_STEP_PER_VALUE = 1e-7


@dataclass(frozen=True, eq=False)
class TransformedInterval(IntervalMethod):
    """The image of another method's interval [L, U] under a monotone f: [f(L), f(U)], reversed if f decreases.

    Attributes:
        inner: The interval method on the original scale.
        function: The transformation.
        null: The null value on the original scale. Its image is the only null that this method is asked to test.
        is_increasing: Whether the function is increasing.
        description_suffix: Text that is appended to the description.
    """

    inner: IntervalMethod
    function: Callable[[FloatArray], FloatArray]
    null: float | None = None
    is_increasing: bool = True
    description_suffix: str = ""

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Transform the limits of the inner method."""
        return self._transform_limits(*self.inner.compute_limits(alpha, sides))

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Transform the interval of the inner method."""
        inner_request = IntervalOptions(level=request.level, side=self._get_inner_side(request.side), null=self.null)
        return self._transform_limits(*self.inner.compute_interval(inner_request))

    def _get_inner_side(self, side: str) -> str:
        """Return the side on the original scale that maps to `side`."""
        return side if self.is_increasing else OPPOSITE_SIDE[side]

    def _transform_limits(self, lower: FloatArray, upper: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Apply the function to both limits, and exchange them if it is decreasing."""
        if isinstance(self.function, MonotoneFunction):
            lower_image = self.function.transform_limit(self.inner.estimate, lower, self.is_increasing)
            upper_image = self.function.transform_limit(self.inner.estimate, upper, self.is_increasing)
        else:
            lower_image = self.function(lower)
            upper_image = self.function(upper)
        return (lower_image, upper_image) if self.is_increasing else (upper_image, lower_image)

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the image of the inner parameter space, or the real line for a function of the caller's."""
        if isinstance(self.function, MonotoneFunction):
            return super().get_parameter_bounds()
        lower_bound, upper_bound = self.function(np.array(self.inner.get_parameter_bounds()))
        return lower_bound, upper_bound

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the p-value on the original scale. `null` must be the image of the stored null value."""
        assert self.null is not None
        return self.inner.compute_p_value(self.null, self._get_inner_side(side), level)

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the inner method is valid in finite samples."""
        return self.inner.is_finite_sample_valid

    @property
    def is_serializable(self) -> bool:
        """Whether the inner method can be pickled, and the function is not the caller's."""
        return self.inner.is_serializable and not isinstance(self.function, MonotoneFunction)

    def describe_method(self) -> str:
        """Name the inner method and the transformation."""
        return self.inner.describe_method() + self.description_suffix


@dataclass(frozen=True)
class MonotoneFunction:
    """A function of the caller's, which is verified to be defined and monotone wherever it maps an interval."""

    function: Callable[[Any], Any]

    def __call__(self, values: FloatArray) -> FloatArray:
        """Evaluate the function on the whole array if it accepts one, and otherwise on each element."""
        if len(values) == 1:  # older NumPy lets a scalar function accept an array of length 1, with a warning
            return self(values.repeat(2))[:1]
        with np.errstate(all="ignore"):
            try:
                results = np.asarray(self.function(values.copy()), np.float64)
            except (TypeError, ValueError):  # the function accepts only scalars
                results = np.array([self._evaluate_scalar(value) for value in values.tolist()])
        if results.shape != values.shape:
            raise InvalidInputError(
                f"The function passed to transform() must return one number for each input; got shape {results.shape} "
                f"for shape {values.shape}."
            )
        return results

    def _evaluate_scalar(self, value: float) -> float:
        """Evaluate the function at one value, and return NaN outside its domain."""
        try:
            return float(self.function(value))
        except (ValueError, ArithmeticError):
            return np.nan
        except TypeError as error:
            raise InvalidInputError(
                f"The function passed to transform() failed ({error}). It must take one number and return one number."
            ) from error

    def compute_derivative(self, values: FloatArray, scales: FloatArray) -> FloatArray:
        """Approximate the derivative by (f(x + h) − f(x − h)) / 2h, with h = max(1e-4·scale, 1e-7·|x|).

        `values` (x), `scales` and the result have shape (m,).
        """
        step = np.fmax(_STEP_PER_SCALE * scales, _STEP_PER_VALUE * np.abs(values))
        return np.asarray((self(values + step) - self(values - step)) / (2 * step))

    def transform_limit(self, estimate: FloatArray, limit: FloatArray, is_increasing: bool) -> FloatArray:
        """Evaluate the function at a confidence limit, after checking it on a grid from the estimate to that limit.

        Raises:
            InvalidInputError: If the function is undefined or not monotone on the grid.
        """
        is_valid = np.isfinite(estimate) & ~np.isnan(limit)
        previous_images = self(estimate)
        direction = np.sign(limit - estimate) * (1 if is_increasing else -1)
        for fraction in np.arange(1, _MONOTONICITY_CHECK_COUNT + 1) / _MONOTONICITY_CHECK_COUNT:
            points = np.where(
                np.isinf(limit), estimate, limit if fraction == 1 else estimate + fraction * (limit - estimate)
            )
            images = self(points)
            is_reversed = (images - previous_images) * direction < -_MONOTONICITY_TOLERANCE * np.abs(images)
            is_violation = is_valid & (np.isnan(images) | is_reversed)
            if is_violation.any():
                problem = "is not defined" if np.isnan(images[is_violation][0]) else "is not monotone"
                location = format_value(float(f"{points[is_violation][0]:.4g}"))
                raise InvalidInputError(
                    f"The function passed to transform() {problem} near {location}, which is inside an interval. It "
                    "must be defined and monotone across each interval. Select other terms, or use derive()."
                )
            previous_images = images
        limit_images = self(limit)  # the function may have a finite value at infinity, as the exponential does at −∞
        is_unbounded = np.isinf(limit) & ~((limit_images - previous_images) * direction >= 0)
        return np.where(is_unbounded, direction * np.inf, limit_images)
