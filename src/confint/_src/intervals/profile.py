"""Profile likelihood intervals: the values that a likelihood-ratio test does not reject."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.wald import WaldInterval, compute_t_critical_value
from confint._src.solvers.profile import ProfileLikelihood


@dataclass(frozen=True, eq=False)
class ProfileInterval(IntervalMethod):
    """The interval that refers the signed root of the likelihood-ratio statistic, over `scale`, to a t distribution.

    With l the profile log-likelihood (Venzon and Moolgavkar, 1988), the limits are the values θ at which

        sign(θ − estimate)·sqrt(2(l(estimate) − l(θ))) = ±t·scale

    Attributes:
        estimate_indices: The index of each estimate in the fitted model, of shape (m,).
        scale: Shape (m,). Under a robust covariance, it makes the statistic agree with the robust t statistic near the
            estimate.
        build_profile: The function that returns the profile of the loss for such an index.
        description: The name of the method in reports.
    """

    estimate_indices: IntArray
    scale: FloatArray
    build_profile: Callable[[int], ProfileLikelihood]
    description: str

    def _evaluate_profiles(
        self, arguments: FloatArray, function: Callable[[ProfileLikelihood, float], float]
    ) -> FloatArray:
        """Apply `function` to each estimate's profile and argument.

        The result is 0 where the scale is zero, and otherwise NaN where the scale is NaN or the argument not finite.
        """
        results = np.where(self.scale == 0, 0.0, np.nan)
        for index in np.flatnonzero((self.scale > 0) & np.isfinite(arguments)).tolist():
            results[index] = function(self.build_profile(int(self.estimate_indices[index])), arguments[index])
        return results

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Find the values at which the signed root equals ±t·scale."""
        critical_root = compute_t_critical_value(alpha / sides, self.df) * self.scale
        lower = self.estimate + self._evaluate_profiles(-critical_root, ProfileLikelihood.invert_test)
        upper = self.estimate + self._evaluate_profiles(critical_root, ProfileLikelihood.invert_test)
        return lower, upper

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the p-value of the scaled signed root at `null`."""
        signed_root = self._evaluate_profiles(null - self.estimate, ProfileLikelihood.compute_signed_root_deviance)
        return WaldInterval(-signed_root, self.scale, self.df, "").compute_p_value(0.0, side, level)

    @property
    def is_serializable(self) -> bool:
        """Always False, because profiling needs the data."""
        return False

    def describe_method(self) -> str:
        """Return the stored description."""
        return self.description
