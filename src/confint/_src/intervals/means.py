"""Confidence intervals for a mean."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InvalidInputError,
    format_value,
    reject_options,
    validate_choice,
    validate_number,
)
from confint._src.intervals import inequalities
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.wald import WaldInterval, compute_t_critical_value

_INEQUALITY_LABELS = {"chebyshev": "Chebyshev", "hoeffding": "Hoeffding", "bernstein": "Bernstein"}
FINITE_SAMPLE_METHODS = tuple(_INEQUALITY_LABELS)
MEAN_INTERVAL_METHODS = ("t", "z", "skew", *FINITE_SAMPLE_METHODS)


@dataclass(frozen=True)
class PopulationAssumptions:
    """The caller's prior knowledge of the population.

    Attributes:
        sd: The standard deviation, or None.
        bounds: The smallest and the largest possible value, or None.
    """

    sd: float | None
    bounds: tuple[float, float] | None

    @staticmethod
    def from_arguments(sd: Any, bounds: Any) -> "PopulationAssumptions":
        """Validate the caller's `sd` and `bounds` arguments."""
        sd = None if sd is None else validate_number("sd", sd, positive=True)
        if bounds is None:
            return PopulationAssumptions(sd, None)
        is_pair = isinstance(bounds, list | tuple | np.ndarray) and len(bounds) == 2
        if not is_pair or not validate_number("bounds", bounds[0]) < validate_number("bounds", bounds[1]):
            raise InvalidInputError(
                f"bounds={format_value(bounds)} must be the minimum and the maximum possible value, as in (0, 10)."
            )
        if sd is not None and sd > (bounds[1] - bounds[0]) / 2:
            raise InvalidInputError(
                f"sd={sd:g} is impossible within bounds={format_value(bounds)}: it cannot exceed half of their range, "
                f"{(bounds[1] - bounds[0]) / 2:g}."
            )
        return PopulationAssumptions(sd, (float(bounds[0]), float(bounds[1])))

    def resolve_method(self, method: Any) -> str:
        """Resolve `method` to a name in `MEAN_INTERVAL_METHODS`: by default "z" if `sd` is known, else "t".

        Raises:
            InvalidInputError: If the method is unknown, or needs an `sd` or `bounds` that is missing.
            UnsupportedOptionError: If it would ignore an `sd` or `bounds` that is given.
        """
        default_name = "t" if self.sd is None else "z"
        name = default_name if method is None else validate_choice("method", method, MEAN_INTERVAL_METHODS)
        if name not in FINITE_SAMPLE_METHODS:
            reject_options(
                f"with method={name!r}. It applies to 'chebyshev', 'hoeffding' and 'bernstein'.", bounds=self.bounds
            )
        if name in ("t", "skew", "hoeffding"):
            reject_options(f"with method={name!r}. It applies to 'z', 'chebyshev' and 'bernstein'.", sd=self.sd)
        if name in FINITE_SAMPLE_METHODS and self.bounds is None and (name != "chebyshev" or self.sd is None):
            requirement = "sd= or bounds=(a, b)" if name == "chebyshev" else "bounds=(a, b)"
            raise InvalidInputError(
                f"method={name!r} needs {requirement}, known in advance and not estimated from the data."
            )
        return name


@dataclass(frozen=True, eq=False)
class MeanInterval(IntervalMethod):
    """The t, z, skewness-corrected or finite-sample interval for a mean.

    Attributes:
        method: A name in `MEAN_INTERVAL_METHODS`.
        population: The known standard deviation and bounds.
        n: The sample sizes, of shape (m,).
        sd: The sample standard deviations, of shape (m,).
        skewness: The sample skewnesses, of shape (m,).
        covariance_description: The description of the standard errors and df, or None if they are the classical ones.
    """

    method: str
    population: PopulationAssumptions
    n: FloatArray
    sd: FloatArray
    skewness: FloatArray
    covariance_description: str | None

    def with_sample_moments(self, means: FloatArray, sds: FloatArray, n: int) -> "MeanInterval":
        """Apply the same method to other samples of `n` independent rows, given their means and standard deviations.

        If the method estimates the standard deviation, a sample in which that is zero has no interval.
        """
        estimates_sd = self.method not in FINITE_SAMPLE_METHODS and self.population.sd is None
        sample_sizes = np.full(len(means), float(n))
        means = np.where(sds > 0, means, np.nan) if estimates_sd else means
        std_errors = (self.population.sd or sds) / np.sqrt(sample_sizes) + 0 * means  # 0·means propagates NaN
        return replace(
            self,
            estimate=means,
            std_error=std_errors,
            df=sample_sizes - 1 if self.method == "t" else sample_sizes * self.df[0],
            n=sample_sizes,
            sd=sds,
        )

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the known bounds, or the real line."""
        return self.population.bounds or (-np.inf, np.inf)

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute estimate ± margin or, for "skew", estimate − std_error·g⁻¹(±t) with Hall's (1992) cubic g."""
        if self.method == "skew":
            t = compute_t_critical_value(alpha / sides, self.df)
            lower = self.estimate - self.std_error * self._invert_hall_transformation(t)
            upper = self.estimate - self.std_error * self._invert_hall_transformation(-t)
            return lower, upper
        margin = self.compute_margin(alpha, sides)
        return self.estimate - margin, self.estimate + margin

    def compute_margin(self, alpha: FloatArray | float, sides: int) -> FloatArray:
        """Compute the margin of error, of shape (m,), for every method except "skew".

        It is t·std_error for "t" and "z". `inequalities` has the other formulas. Without a known sd, Chebyshev's uses
        half the width of the bounds, which is the largest possible.
        """
        known_sd = self.population.sd
        lower_bound, upper_bound = self.get_parameter_bounds()
        width = upper_bound - lower_bound
        if self.method == "chebyshev":
            return inequalities.compute_chebyshev_margin(
                alpha, sides, self.n, width / 2 if known_sd is None else known_sd
            )
        if self.method == "hoeffding":
            return inequalities.compute_hoeffding_margin(alpha, sides, self.n, width)
        if self.method == "bernstein" and known_sd is None:
            return inequalities.compute_empirical_bernstein_margin(alpha, sides, self.n, width, self.sd)
        if self.method == "bernstein" and known_sd is not None:
            return inequalities.compute_bernstein_margin(alpha, sides, self.n, width, known_sd)
        return compute_t_critical_value(alpha / sides, self.df) * self.std_error

    def _invert_hall_transformation(self, t: FloatArray) -> FloatArray:
        """Solve t = g(T) = T + aT² + a²T³/3 + a/2 for T, with a = skewness / (3√n) (Hall, 1992).

        With c = (1 + 3a(t − a/2))^(1/3), T = (c − 1) / a = 3(t − a/2) / (c² + c + 1). The second form is valid at
        a = 0. `t` and T have shape (m,).
        """
        a = self.skewness / (3 * np.sqrt(self.n))
        cube_root = np.cbrt(1 + 3 * a * (t - a / 2))
        return np.asarray(3 * (t - a / 2) / (cube_root * cube_root + cube_root + 1))

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the p-value of the t or z test, or invert the interval for the other methods."""
        if self.is_symmetric:
            return WaldInterval(self.estimate, self.std_error, self.df, "").compute_p_value(null, side, level)
        return super().compute_p_value(null, side, level)

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the method is based on a concentration inequality."""
        return self.method in FINITE_SAMPLE_METHODS

    @property
    def is_symmetric(self) -> bool:
        """Whether the method is the t or z interval."""
        return self.method in ("t", "z")

    def describe_method(self) -> str:
        """Name the method and its assumptions."""
        known_sd = self.population.sd
        bounds = self.population.bounds
        assumptions = []
        if known_sd:
            assumptions.append(f"sd {known_sd:g}")
        if bounds:
            assumptions.append(f"values from {bounds[0]:g} to {bounds[1]:g}")
        if self.method in FINITE_SAMPLE_METHODS:
            is_empirical = self.method == "bernstein" and known_sd is None
            name = "empirical Bernstein" if is_empirical else _INEQUALITY_LABELS[self.method]
            return f"{name} bound, given {' and '.join(assumptions)}"
        if self.method == "skew":
            return "t with Hall's skewness correction"
        if self.covariance_description:
            return self.covariance_description
        if assumptions:
            return f"z, given {assumptions[0]}"
        return "Student's t" if self.method == "t" else "z"

    def describe_two_sample_method(self) -> str:
        """Name the method that compares two means. Each has its own variance, so Student's t becomes Welch's."""
        return "Welch's t" if self.method == "t" and not self.covariance_description else self.describe_method()
