"""Intervals for a difference or a ratio, from the separate and possibly skewed intervals of the two estimates.

This is Zou and Donner's (2008) method of variance estimates recovery (MOVER). Applied to Wilson intervals, it gives
Newcombe's score interval.
"""

from dataclasses import dataclass

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.intervals.base import IntervalMethod


def compute_odds(probability: FloatArray) -> FloatArray:
    """Convert probabilities p to odds, p / (1 − p)."""
    return probability / (1 - probability)


@dataclass(frozen=True, eq=False)
class MoverInterval(IntervalMethod):
    """The MOVER interval for a − b, a / b or odds(a) / odds(b).

    If the two intervals are valid in finite samples, so is this one: by the union bound, each is computed at alpha / 2,
    and the limits are the extremes over both.

    Attributes:
        first: The interval method of a.
        second: The interval method of b.
        correlation: The correlation of a and b, of shape (m,).
        kind: "difference", "ratio" or "odds-ratio".
    """

    first: IntervalMethod
    second: IntervalMethod
    correlation: FloatArray
    kind: str

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the difference or ratio."""
        lower_bound, upper_bound = self.first.get_parameter_bounds()
        if self.kind == "difference":
            return lower_bound - upper_bound, upper_bound - lower_bound
        return 0.0 if lower_bound >= 0 else -np.inf, np.inf

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the component intervals are valid in finite samples."""
        return self.first.is_finite_sample_valid

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Combine the limits [l_a, u_a] and [l_b, u_b] of a and b (Zou and Donner, 2008). With M = `_combine_margins`:

            difference: [a − b − M(a − l_a, u_b − b), a − b + M(u_a − a, b − l_b)]
            ratio: [R(a, b), 1 / R(b, a)], with R = `_compute_lower_ratio`

        A ratio is unbounded if the interval of b contains 0, and has NaN limits if a and b have opposite signs.
        """
        component_alpha = alpha / 2 if self.is_finite_sample_valid else alpha
        # The rows of a and b are the estimates, the lower limits and the upper limits.
        a, b = (
            np.array([method.estimate, *method.compute_limits(component_alpha, sides)]).clip(
                *method.get_parameter_bounds()
            )
            for method in (self.first, self.second)
        )
        if self.kind == "difference":
            lower_margin = self._combine_margins(a[0] - a[1], b[2] - b[0])
            upper_margin = self._combine_margins(a[2] - a[0], b[0] - b[1])
            return self.estimate - lower_margin, self.estimate + upper_margin
        if self.kind == "odds-ratio":
            a = compute_odds(a)
            b = compute_odds(b)
        is_valid = ~(a[0] * b[0] < 0) & ~np.isnan([*a, *b]).any(axis=0)
        is_negative = a[0] + b[0] < 0
        a = np.where(is_negative, -a[[0, 2, 1]], a)
        b = np.where(is_negative, -b[[0, 2, 1]], b)
        lower = np.where(a[1] < 0, a[1] / b[1], self._compute_lower_ratio(a, b))  # the numerator may be negative
        lower = np.where(b[1] < 0, -np.inf, lower)
        upper = np.where(b[1] <= 0, np.inf, 1 / self._compute_lower_ratio(b, a))
        return np.where(is_valid, lower, np.nan), np.where(is_valid, upper, np.nan)

    def _combine_margins(self, u: FloatArray, v: FloatArray) -> FloatArray:
        """Combine the margins u and v as sqrt(u² + v² − 2·correlation·u·v), or as u + v for the union bound."""
        if self.is_finite_sample_valid:
            return np.asarray(u + v)
        magnitude = np.sqrt(np.maximum(u * u + v * v - 2 * self.correlation * u * v, 0.0))
        return np.asarray(np.where(np.isfinite(u + v), np.sign(u + v) * magnitude, u + v))

    def _compute_lower_ratio(self, a: FloatArray, b: FloatArray) -> FloatArray:
        """Solve the quadratic for the r at which the lower limit of a − r·b is zero.

        With the margins u = a − l_a and v = u_b − b (Donner and Zou, 2012):

            (b² − v²)·r² − 2(ab − correlation·uv)·r + (a² − u²) = 0

        For the union bound, and where an odds is infinite, r = l_a / u_b. `a` and `b` have shape (3, m): the estimates,
        the lower limits and the upper limits. r has shape (m,).
        """
        a_margin = a[0] - a[1]
        b_margin = b[2] - b[0]
        extreme_ratio = a[1] / b[2]
        quadratic_term = b[0] ** 2 - b_margin * b_margin
        cross_term = a[0] * b[0] - self.correlation * a_margin * b_margin
        constant_term = a[0] ** 2 - a_margin * a_margin
        discriminant = np.maximum(cross_term**2 - constant_term * quadratic_term, 0)
        root = constant_term / (cross_term + np.sign(a_margin + b_margin) * np.sqrt(discriminant))
        return np.asarray(np.where(np.isfinite(root) & (not self.is_finite_sample_valid), root, extreme_ratio))

    def describe_method(self) -> str:
        """Name the component method and the combination."""
        combination = "the union bound" if self.is_finite_sample_valid else "variance recovery (MOVER)"
        return f"{self.first.describe_method()}, combined by {combination}"
