"""Conformal prediction intervals, from a model's leave-one-out prediction errors."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammainccinv, gammaincinv

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    NotEstimableError,
)
from confint._src.columns.ranks import OrderStatistics
from confint._src.intervals.base import IntervalMethod, IntervalOptions, compute_min_rank_count

_MAX_RARE_MEAN = 5.0  # below this mean, counts are too discrete for one error distribution to fit all rows
_POISSON_COUNT_LIMIT = 64  # exceeds the quantiles at such means
_ROUNDING_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class ConformalInterval(IntervalMethod):
    """Prediction intervals that assume a new scaled error has a uniform rank among its group's scores.

    The scores are leave-one-out errors, as in the jackknife interval of Lei et al. (2018).

    Attributes:
        scales: The scale of each prediction's error, of shape (m,).
        group_indices: The group index of each prediction, of shape (m,).
        scores: Each group's sorted errors, divided by their scales.
        lower_bound: The lower bound of the response.
        is_count_outcome: Whether the response is a count.
        advice: Text for the error that is raised when there are too few scores.
    """

    scales: FloatArray
    group_indices: IntArray
    scores: OrderStatistics
    lower_bound: float
    is_count_outcome: bool
    advice: str

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the response."""
        return self.lower_bound, np.inf

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Compute the limits, after checking that the largest group has enough scores for the level."""
        tail = request.tail_probability
        row_count = self.scores.n.max()
        required_count = compute_min_rank_count(tail)
        if row_count < required_count:
            raise NotEstimableError(
                f"A conformal interval with a tail probability of {tail:.3g} needs {required_count:,.0f} rows, and the "
                f"fit has {row_count:,.0f}. Lower the level{self.advice}."
            )
        return super().compute_interval(request)

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute estimate + scale·score, for the scores of rank ⌊(n + 1)·alpha / sides⌋ from each extreme."""
        n = self.scores.n
        tail = float(alpha) / sides
        rank = np.floor((n + 1) * tail + _ROUNDING_TOLERANCE)
        lower_scores = np.where(rank < 1, -np.inf, self.scores.interpolate_at_ranks(rank, slice(None)))
        upper_scores = np.where(rank < 1, np.inf, self.scores.interpolate_at_ranks(n + 1 - rank, slice(None)))
        lower = self.estimate + self.scales * lower_scores[self.group_indices]
        upper = self.estimate + self.scales * upper_scores[self.group_indices]
        return self._round_to_counts(lower, upper, tail) if self.is_count_outcome else (lower, upper)

    def _round_to_counts(self, lower: FloatArray, upper: FloatArray, tail: float) -> tuple[FloatArray, FloatArray]:
        """Round limits of shape (m,) inward to integers. Where events are rare, widen them to the Poisson interval.

        For Y ~ Poisson(μ), P(Y < k) = Q(k, μ), the regularized upper incomplete gamma function. So the lower Poisson
        limit is the number of k ≥ 1 with Q(k, μ) < tail, and the upper is the number with 1 − Q(k, μ) > tail.
        """
        rounded_lower = np.ceil(lower - _ROUNDING_TOLERANCE)  # this excludes no integer
        rounded_upper = np.floor(upper + _ROUNDING_TOLERANCE)
        lower = np.minimum(rounded_lower, rounded_upper) + 0.0  # adding zero turns −0.0 into 0.0
        upper = np.maximum(rounded_lower, rounded_upper)
        is_rare = self.estimate < _MAX_RARE_MEAN
        counts = np.arange(1, _POISSON_COUNT_LIMIT)
        lower[is_rare] = np.minimum(lower[is_rare], np.searchsorted(gammainccinv(counts, tail), self.estimate[is_rare]))
        upper[is_rare] = np.maximum(upper[is_rare], np.searchsorted(gammaincinv(counts, tail), self.estimate[is_rare]))
        return lower, upper

    def describe_method(self) -> str:
        """Name the method."""
        return "conformal prediction, from leave-one-out residuals over a fitted spread"
