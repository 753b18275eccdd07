"""Bootstrap fast paths for NumPy's mean, variance, standard deviation and quantiles: no Python call per resample.

Each is a `ReplicateSource` for a plan that draws single rows of a numeric vector from one stratum.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import UnsupportedOptionError
from confint._src.base.progress import iterate_with_progress
from confint._src.kernels.random_draws import SAMPLING_BLOCK_SIZE, draw_blocked_resample_moments
from confint._src.kernels.threads import parallel_map
from confint._src.resampling.batching import split_into_batches
from confint._src.resampling.bootstrap_plans import StratifiedPlan
from confint._src.resampling.jackknife import JackknifePlan
from confint._src.resampling.sources import Replicates
from confint._src.resampling.statistic import StatisticEvaluator, build_extreme_statistic_error

_DRAWS_PER_BATCH = 2**22
# A quantile is rejected if all rows fall on one side of it with a higher probability than this.
_MAX_UNBOUNDED_QUANTILE_PROBABILITY = 0.025
_SUPPORTED_FUNCTION_NAMES = ("mean", "median", "var", "std", "quantile", "percentile")


def draw_resample_moments(
    values: FloatArray, seed: int, draw_count: int, resample_count: int
) -> tuple[FloatArray, FloatArray]:
    """Draw resamples of `draw_count` values, and compute each one's mean and centered sum of squares.

    Neither depends on the order of the draws. A long, full-size resample is therefore first allocated to contiguous
    segments of `values` by a multinomial draw, and each segment is then sampled while it is in the CPU cache.

    Returns:
        The means and the sums of squares, each of shape (resample_count,).
    """
    output = np.empty((resample_count, 2))
    batches = split_into_batches(resample_count, _DRAWS_PER_BATCH / draw_count)
    value_count = len(values)
    segment_length = SAMPLING_BLOCK_SIZE if draw_count == value_count > 2 * SAMPLING_BLOCK_SIZE else value_count
    segment_sizes = np.diff([*range(0, value_count, segment_length), value_count])

    def draw_batch(batch: range) -> None:
        """Write the moments of the resamples in `batch` to `output`."""
        rng = np.random.default_rng([seed, batch.start])
        draws_per_segment = rng.multinomial(draw_count, segment_sizes / value_count, len(batch))
        draw_blocked_resample_moments(
            seed, batch.start, values, segment_sizes, draws_per_segment, output[batch.start : batch.stop]
        )

    for _ in iterate_with_progress(parallel_map(draw_batch, batches), len(batches)):
        pass
    return output[:, 0], output[:, 1]


@dataclass(frozen=True, eq=False)
class CompiledSource:
    """A NumPy function of a vector.

    Attributes:
        evaluator: Calls the function itself, for what has no fast path.
        values: The resampled values, of shape (n,).
    """

    evaluator: StatisticEvaluator
    values: FloatArray

    def _to_column(self, replicates: FloatArray) -> FloatArray:
        """Reshape replicates to (resamples, 1). For constant data, return the estimate without rounding error."""
        return replicates[:, None] if np.ptp(self.values) else np.tile(self.evaluator.estimate, (len(replicates), 1))


@dataclass(frozen=True, eq=False)
class MomentSource(CompiledSource):
    """A statistic that depends only on the first two moments.

    Attributes:
        compute_value: Computes the statistic from the mean, the centered sum of squares and the sample size.
    """

    compute_value: Callable[[FloatArray, FloatArray, FloatArray | int], FloatArray]

    def compute_replicates(self, plan: StratifiedPlan | JackknifePlan) -> Replicates:
        """Compute the statistic from the moments of each replicate."""
        if isinstance(plan, JackknifePlan):
            return Replicates(self._compute_jackknife(plan))
        row_count = len(self.values)
        means, sums_of_squares = draw_resample_moments(self.values, plan.seed, row_count, plan.replicate_count)
        return Replicates(self._to_column(self.compute_value(means, sums_of_squares, row_count)))

    def compute_studentized_replicates(self, plan: StratifiedPlan) -> Replicates:
        """Call the function on each resample, because two moments do not determine its standard error."""
        return self.evaluator.evaluate_with_std_errors(plan)

    def _compute_jackknife(self, plan: JackknifePlan) -> FloatArray:
        """Compute the statistic of the centered values without each group, of shape (groups, 1)."""
        centered = self.values - self.values.mean()
        power_sums = (np.bincount(plan.group_indices, centered**power) for power in range(3))
        counts, sums, sums_of_squares = (group_sums.sum() - group_sums for group_sums in power_sums)
        centered_squares = np.maximum(sums_of_squares - sums**2 / counts, 0)
        return self.compute_value(sums / counts, centered_squares, counts)[:, None]


@dataclass(frozen=True, eq=False)
class MeanSource(MomentSource):
    """The mean, whose standard error is also a function of the first two moments."""

    def compute_studentized_replicates(self, plan: StratifiedPlan) -> Replicates:
        """Compute the mean and the standard error, sd / sqrt(n), of each resample."""
        row_count = len(self.values)
        means, sums_of_squares = draw_resample_moments(self.values, plan.seed, row_count, plan.replicate_count)
        std_errors = np.sqrt(sums_of_squares[:, None] / (row_count - 1) / row_count)
        original_error = np.array([self.values.std(ddof=1) / row_count**0.5])
        return Replicates(self._to_column(means), std_errors=(std_errors, original_error))


@dataclass(frozen=True, eq=False)
class QuantileSource(CompiledSource):
    """A sample quantile with linear interpolation.

    Attributes:
        q: The quantile level, in (0, 1).
    """

    q: float

    def compute_replicates(self, plan: StratifiedPlan | JackknifePlan) -> Replicates:
        """Draw the bootstrap replicates. A jackknife has no fast path.

        Raises:
            NotEstimableError: If there are so few rows that the quantile is effectively a sample extreme.
        """
        if isinstance(plan, JackknifePlan):
            return self.evaluator.compute_replicates(plan)
        n = len(self.values)
        if self.q != 0.5 and max(self.q, 1 - self.q) ** n > _MAX_UNBOUNDED_QUANTILE_PROBABILITY:
            raise build_extreme_statistic_error(f"With {n:,} rows, the quantile {self.q:g}")
        return Replicates(self._to_column(self.draw_quantiles(plan)))

    def draw_quantiles(self, plan: StratifiedPlan) -> FloatArray:
        """Draw the quantile of each resample, of shape (resamples,), without forming the resamples.

        The k-th order statistic of a resample of n values is sorted(values)[floor(n U_k)], where U_k, the k-th order
        statistic of n uniform draws, is Beta(k, n - k + 1). Given U_k, U_(k+1) = U_k + (1 - U_k) Beta(1, n - k).
        """
        n = len(self.values)
        resample_count = plan.replicate_count
        rng = np.random.default_rng(plan.seed)
        sorted_values = np.sort(self.values)
        lower_rank, fraction = divmod((n - 1) * self.q, 1)
        lower_uniform = rng.beta(lower_rank + 1, n - lower_rank, resample_count)
        upper_uniform = lower_uniform + (1 - lower_uniform) * rng.beta(1, max(n - lower_rank - 1, 1), resample_count)
        lower = sorted_values[np.minimum((n * lower_uniform).astype(np.int64), n - 1)]
        upper = sorted_values[np.minimum((n * upper_uniform).astype(np.int64), n - 1)]
        return np.asarray(lower + fraction * (upper - lower))

    def compute_studentized_replicates(self, plan: StratifiedPlan) -> Replicates:
        """Raise `UnsupportedOptionError`, because the jackknife is inconsistent for a quantile."""
        raise UnsupportedOptionError(
            "method='studentized' needs standard errors, and a quantile has no jackknife standard error. "
            "Use ci.quantile(x, q=q).bootstrap(method='studentized')."
        )


def match_compiled_source(
    statistic: Callable[..., Any],
) -> Callable[[StatisticEvaluator, FloatArray], MomentSource | QuantileSource] | None:
    """Return the constructor of the fast path for a NumPy function, or None if there is none.

    The function may be a `nan` variant, and may have `ddof` or `q` bound by functools.partial.
    """
    function = statistic
    options: dict[str, Any] = {}
    if isinstance(statistic, functools.partial) and not statistic.args:
        function = statistic.func
        options = statistic.keywords
    matching_names = (
        candidate
        for candidate in _SUPPORTED_FUNCTION_NAMES
        if function is getattr(np, candidate) or function is getattr(np, f"nan{candidate}")
    )
    name = next(matching_names, None)
    if name == "mean" and not options:
        return functools.partial(MeanSource, compute_value=lambda mean, sum_of_squares, count: mean)
    if name in ("var", "std") and set(options) <= {"ddof"}:
        exponent = 0.5 if name == "std" else 1
        ddof = options.get("ddof", 0)
        return functools.partial(
            MomentSource,
            compute_value=lambda mean, sum_of_squares, count: (sum_of_squares / (count - ddof)) ** exponent,
        )
    if name == "median" and not options:
        return functools.partial(QuantileSource, q=0.5)
    if name in ("quantile", "percentile") and set(options) == {"q"} and np.ndim(options["q"]) == 0:
        level = options["q"] / (100 if name == "percentile" else 1)
        return functools.partial(QuantileSource, q=level) if 0 < level < 1 else None
    return None
