"""Simultaneous confidence intervals: each is computed by its original method, at a stricter pointwise level."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy.special import chdtrc, fdtrc, ndtri, stdtrit

from confint._src.base.arrays import FloatArray
from confint._src.intervals.base import IntervalMethod, IntervalOptions, count_sides
from confint._src.kernels.threads import split_range

Adjustment: TypeAlias = Literal["max_t", "sidak", "bonferroni", "scheffe"]

MAX_CORRELATED_ESTIMATES = 2_000

_ADJUSTMENT_LABELS = {"max_t": "max-t", "sidak": "Šidák", "bonferroni": "Bonferroni", "scheffe": "Scheffé"}
_RANK_TOLERANCE = 1e-10
_MIN_DIRECTION_COUNT = 2**13
_MAX_DIRECTION_COUNT = 2**16
_MULTIPLICATION_BUDGET = 2**31
_CHUNK_ELEMENTS = 2**20
_MIN_PROJECTION = 1e-9
_BIN_COUNT = 400
_BIN_RANGE_PADDING = 1e-12
_REFERENCE_ALPHA = 0.05  # at which the Bonferroni and Scheffé bounds are compared
# The bracket of log(pointwise alpha) extends this far beyond the Bonferroni and the unadjusted values.
_LOWER_BRACKET_PADDING = 0.1
_UPPER_BRACKET_PADDING = 1e-9
_LOG_ALPHA_TOLERANCE = 1e-13


class MaxTDistribution(NamedTuple):
    """The distribution of the largest of several t statistics, or a bound on it.

    Normal statistics with correlation matrix LLᵀ are L·u·R, for a uniform direction u and a radius R. Given u, the
    exceedance probability is a tail probability of R, so only the directions are sampled (Deák, 1980).

    Attributes:
        size: The number of statistics.
        adjustment: The multiplicity adjustment.
        rank: The rank of the correlation matrix.
        projections: The bin means of a histogram of the largest entry of L·u. None for Šidák and Bonferroni.
        weights: The probabilities of those bins.
        df: The degrees of freedom of a standard deviation that all the statistics share.
    """

    size: int
    adjustment: Adjustment
    rank: int = 0
    projections: FloatArray | None = None
    weights: FloatArray | None = None
    df: float = np.inf

    @staticmethod
    def from_correlations(correlations: FloatArray, sides: int, df: float) -> "MaxTDistribution":
        """Compute the distribution for `correlations` of shape (m, m). Independent normal statistics have Šidák's."""
        from scipy.linalg.lapack import dpstrf

        count = len(correlations)
        if np.count_nonzero(correlations) == count and df == np.inf:
            return MaxTDistribution(count, "sidak")
        packed_factor, _, rank, _ = dpstrf(correlations, _RANK_TOLERANCE, lower=True)
        cholesky = np.tril(packed_factor[:, :rank])
        rng = np.random.default_rng(0)  # a fixed seed, because this is quadrature
        affordable_count = _MULTIPLICATION_BUDGET / cholesky.size
        direction_count = int(np.clip(affordable_count, _MIN_DIRECTION_COUNT, _MAX_DIRECTION_COUNT))
        maxima_chunks = []
        for start, stop in split_range(direction_count, _CHUNK_ELEMENTS // count):
            directions = rng.standard_normal((rank, stop - start))
            projections = cholesky @ (directions / np.linalg.norm(directions, axis=0))
            if sides == 2:
                maxima_chunks.append(np.abs(projections).max(axis=0))
            else:
                maxima_chunks.extend([projections.max(axis=0), -projections.min(axis=0)])

        maxima = np.concatenate(maxima_chunks).clip(_MIN_PROJECTION, 1)
        bin_indices = ((maxima - maxima.min()) / (np.ptp(maxima) + _BIN_RANGE_PADDING) * _BIN_COUNT).astype(np.int64)
        bin_sizes = np.bincount(bin_indices)
        is_occupied = bin_sizes > 0
        return MaxTDistribution(
            size=count,
            adjustment="max_t",
            rank=rank,
            projections=np.bincount(bin_indices, maxima)[is_occupied] / bin_sizes[is_occupied],
            weights=bin_sizes[is_occupied] / len(maxima),
            df=df,
        )

    @staticmethod
    def from_conservative_bound(count: int, rank: int | None) -> "MaxTDistribution":
        """Choose the tighter of the Bonferroni and Scheffé bounds, which need no correlations.

        Scheffé's (1953) bound is that no statistic exceeds the radius R. It is the tighter one if the `rank` is small.
        """
        if rank is None or chdtrc(rank, ndtri(_REFERENCE_ALPHA / 2 / count) ** 2) > _REFERENCE_ALPHA:
            return MaxTDistribution(count, "bonferroni")
        return MaxTDistribution(size=count, adjustment="scheffe", rank=rank, projections=np.ones(1), weights=np.ones(1))

    def compute_familywise_alpha(self, pointwise_alpha: FloatArray, sides: int) -> FloatArray:
        """Compute the probability that any of m intervals fails to cover, if each fails with α = `pointwise_alpha`.

            Bonferroni: min(m·α, 1)        Šidák (1967): 1 − (1 − α)^m
            max-t and Scheffé: Σ_k weights[k]·P(rank·F(rank, df) > (t / projections[k])²), clipped to [α, m·α]

        t is the critical value for α / sides. α and the result have the same one-dimensional shape.
        """
        bonferroni_alpha = np.minimum(self.size * pointwise_alpha, 1.0)
        if self.projections is None or self.weights is None:
            sidak_alpha = -np.expm1(self.size * np.log1p(-pointwise_alpha))
            return np.asarray(sidak_alpha if self.adjustment == "sidak" else bonferroni_alpha)
        critical_values = np.maximum(-stdtrit(self.df, pointwise_alpha / sides), 0.0)
        squared_radii = (critical_values[:, None] / self.projections) ** 2
        if self.df == np.inf:
            tails = chdtrc(self.rank, squared_radii)
        else:
            tails = fdtrc(self.rank, self.df, squared_radii / self.rank)
        return np.asarray(np.clip(tails @ self.weights, pointwise_alpha, bonferroni_alpha))

    def compute_pointwise_alpha(self, familywise_alpha: float, sides: int) -> float:
        """Invert `compute_familywise_alpha`, by Brent's method on the logarithm."""
        from scipy.optimize import brentq

        def compute_excess(log_alpha: float) -> float:
            """Compute the familywise alpha at this log(pointwise alpha), minus the target."""
            return float(self.compute_familywise_alpha(np.exp([log_alpha]), sides)[0] - familywise_alpha)

        min_log_alpha = np.log(familywise_alpha / self.size) - _LOWER_BRACKET_PADDING
        max_log_alpha = np.log(familywise_alpha) + _UPPER_BRACKET_PADDING
        return float(np.exp(brentq(compute_excess, min_log_alpha, max_log_alpha, xtol=_LOG_ALPHA_TOLERANCE)))


@dataclass(frozen=True, eq=False)
class SimultaneousInterval(IntervalMethod):
    """Intervals whose joint coverage is the requested level.

    Attributes:
        inner: The pointwise interval method.
        max_t_distribution: The distribution that converts between familywise and pointwise levels.
    """

    inner: IntervalMethod
    max_t_distribution: MaxTDistribution

    @staticmethod
    def from_pointwise_interval(pointwise: IntervalMethod, distribution: MaxTDistribution) -> "SimultaneousInterval":
        """Make the intervals of `pointwise` simultaneous."""
        return SimultaneousInterval(
            estimate=pointwise.estimate,
            std_error=pointwise.std_error,
            df=pointwise.df,
            inner=pointwise,
            max_t_distribution=distribution,
        )

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute the inner method's limits for the familywise `alpha`."""
        return self.inner.compute_limits(self.max_t_distribution.compute_pointwise_alpha(float(alpha), sides), sides)

    def compute_interval(self, request: IntervalOptions) -> tuple[FloatArray, FloatArray]:
        """Compute the inner method's interval at the pointwise level that gives the requested joint level."""
        alpha = self.max_t_distribution.compute_pointwise_alpha(1 - request.level, count_sides(request.side))
        return self.inner.compute_interval(request._replace(level=1 - alpha))

    def get_parameter_bounds(self) -> tuple[float, float]:
        """Return the bounds of the inner method's parameter space."""
        return self.inner.get_parameter_bounds()

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Adjust the inner method's p-values for multiplicity."""
        pointwise_p_values = self.inner.compute_p_value(null, side, level)
        return self.max_t_distribution.compute_familywise_alpha(pointwise_p_values, count_sides(side))

    def describe_method(self) -> str:
        """Name the inner method and the adjustment."""
        distribution = self.max_t_distribution
        label = _ADJUSTMENT_LABELS[distribution.adjustment]
        return f"{self.inner.describe_method()}; simultaneous for {distribution.size:,} ({label})"
