"""Confidence intervals for a quantile, from the order statistics whose ranks the binomial distribution determines."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, ndtri

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.columns.ranks import OrderStatistics
from confint._src.formula.parser import Factor
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.wald import compute_t_critical_value

QUANTILE_METHOD_LABELS = {"interpolated": "interpolated order statistics", "exact": "order statistics (exact binomial)"}

_ADJACENT_RANK_OFFSETS = np.array([[0.0], [1.0]])
_SIZE_ROUNDING_TOLERANCE = 1e-6
_DEDUPLICATION_THRESHOLD = 64  # among more groups than this, many have the same size


def _find_limit_rank(n: FloatArray, q: float, tail: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Find the largest rank r with P(Binomial(n, q) < r) ≤ tail, and Nyblom's (1992) weight for rank r + 1.

    With P_r = P(Binomial(n, q) < r):

        inner = (n − r)·q·(tail − P_r)        outer = r·(1 − q)·(P_(r+1) − tail)        weight = inner / (inner + outer)

    The Cornish-Fisher approximation usually gives r. Otherwise it is found by bisection. `n`, r and the weight have
    shape (m,), to which `tail` broadcasts.
    """

    def compute_noncoverage(rank: FloatArray) -> FloatArray:
        """Compute P(Binomial(n, q) < rank)."""
        return np.where(rank > n, 1.0, np.where(rank < 1, 0.0, betainc(n - rank + 1, rank, 1 - q)))

    z = ndtri(tail)
    cornish_fisher = n * q + z * np.sqrt(n * q * (1 - q)) + (z * z - 1) * (1 - 2 * q) / 6
    initial_rank = np.fmax(np.minimum(np.floor(cornish_fisher + 0.5), n), 0)
    rank = initial_rank
    noncoverage, next_noncoverage = compute_noncoverage(rank + _ADJACENT_RANK_OFFSETS)
    if not ((noncoverage <= tail) & (next_noncoverage > tail)).all():
        rank = np.where(noncoverage <= tail, initial_rank, 0.0)
        rejected_rank = np.where(next_noncoverage > tail, initial_rank, n) + 1
        while (rejected_rank - rank > 1).any():
            midpoint = (rank + rejected_rank) // 2
            is_accepted = compute_noncoverage(midpoint) <= tail
            rank = np.where(is_accepted, midpoint, rank)
            rejected_rank = np.where(is_accepted, rejected_rank, midpoint)
        noncoverage, next_noncoverage = compute_noncoverage(rank + _ADJACENT_RANK_OFFSETS)
    inner_weight = (n - rank) * q * (tail - noncoverage)
    outer_weight = rank * (1 - q) * (next_noncoverage - tail)
    return rank, np.fmax(inner_weight / (inner_weight + outer_weight), 0.0)


@dataclass(frozen=True, eq=False)
class QuantileInterval(IntervalMethod):
    """The exact or interpolated order-statistic interval for a quantile.

    Attributes:
        probabilities: The quantile levels q.
        order_statistics: The order statistics of every group, for each level.
        effective_sizes: The sample sizes, of shape (m,). With clusters or weights they are effective sizes, and their
            ranks are rescaled to the actual sizes.
        method: A key of `QUANTILE_METHOD_LABELS`.
        covariance_description: The description of the standard errors behind the effective sizes, or None for the
            actual sizes.
        estimate_indices: Each estimate's group index·len(probabilities) + level index, of shape (m,).
        response: The variable.
    """

    probabilities: list[float]
    order_statistics: list[OrderStatistics]
    effective_sizes: FloatArray
    method: str
    covariance_description: str | None
    estimate_indices: IntArray
    response: Factor | None = None

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the limits. An effective size is first multiplied by (z / t)², to allow for its finite df.

        z and t are the normal and t critical values, as in Korn and Graubard (1998).
        """
        tail = np.full(self.effective_sizes.shape, alpha / sides)
        level_count = len(self.probabilities)
        sizes = self.effective_sizes
        if self.covariance_description is not None:
            quantile_ratio = np.where(tail == 0.5, 1.0, ndtri(tail) / compute_t_critical_value(tail, self.df))
            sizes = np.floor(sizes * quantile_ratio**2 + _SIZE_ROUNDING_TOLERANCE)
        lower, upper = np.empty((2, len(sizes)))
        for level_index, (q, statistics) in enumerate(zip(self.probabilities, self.order_statistics, strict=True)):
            has_level = self.estimate_indices % level_count == level_index
            groups = self.estimate_indices[has_level] // level_count
            level_sizes = sizes[has_level]
            level_tail = tail[has_level]
            lower[has_level] = self._compute_limit(statistics, groups, level_sizes, q, level_tail, is_upper=False)
            upper[has_level] = self._compute_limit(statistics, groups, level_sizes, 1 - q, level_tail, is_upper=True)
        return lower, upper

    def _compute_limit(
        self,
        statistics: OrderStatistics,
        groups: IntArray,
        sizes: FloatArray,
        q: float,
        tail: FloatArray,
        is_upper: bool,
    ) -> FloatArray:
        """Compute one confidence limit for each group. If `is_upper`, ranks and `q` are counted from the maximum.

        The r-th order statistic fails to cover when fewer than r rows lie beyond the quantile. The limit has the
        largest r for which that probability is at most `tail`. If interpolated, it is moved toward the next order
        statistic by Nyblom's weight.
        """
        n = np.fmax(sizes, 0.0)
        if len(n) > _DEDUPLICATION_THRESHOLD and not np.ptp(tail):
            distinct_sizes, size_indices = np.unique(n, return_inverse=True)
            distinct_ranks, distinct_weights = _find_limit_rank(distinct_sizes, q, tail[:1])
            rank = distinct_ranks[size_indices]
            weight = distinct_weights[size_indices]
        else:
            rank, weight = _find_limit_rank(n, q, tail)
        actual_ranks = np.fmax(np.ceil((rank + _ADJACENT_RANK_OFFSETS - 0.5) / n * statistics.n[groups]), 0.0)
        limit, next_value = statistics.get_values_at_ranks(
            statistics.n[groups] + 1 - actual_ranks if is_upper else actual_ranks, groups
        )
        if self.method == "interpolated":
            limit = limit + weight * (next_value - limit)
        return np.where(np.isnan(sizes), np.nan, np.where(rank < 1, np.inf if is_upper else -np.inf, limit))

    @property
    def is_finite_sample_valid(self) -> bool:
        """Whether the method is the exact one."""
        return self.method == "exact"

    def describe_method(self) -> str:
        """Name the method and the source of any effective sample size."""
        return QUANTILE_METHOD_LABELS[self.method] + (
            f" at the effective sample size from {self.covariance_description}" if self.covariance_description else ""
        )
