"""Weighted order statistics of many groups at once. Ranks start at 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.columns import layout
from confint._src.kernels.ordering import sort_segments
from confint._src.kernels.threads import parallel_map, split_range

_MAX_UNTHINNED_SIZE = 2_000  # a group up to this size keeps all of its order statistics
_MIN_THINNED_ROWS_PER_QUANTILE = 10_000

_DENSE_TAIL_RANK_COUNT = 20
_TAIL_RANK_RATIO = 1.2

_DENSE_WINDOW_STANDARD_ERRORS = 10
_DENSE_WINDOW_MARGIN = 10  # in ranks
_SPARSE_DISTANCE_RATIO = 1.002

_MIN_NUMPY_SORT_SIZE = 100  # the mean segment length from which NumPy's sort is faster than the kernel
_MAX_PARTITION_CALLS = 8
_SORT_TASK_SIZE = 2**17
_DIRECT_LOOKUP_THRESHOLD = 1000
_RANK_TOLERANCE = 1e-7  # absorbs rounding in the cumulative weights


def compute_quantile_ranks(n: float, *levels: float) -> FloatArray:
    """Compute the two ranks per quantile level that `OrderStatistics.compute_quantile` reads, for n values."""
    return np.array([np.floor((n - 1) * q + 1) + offset for q in levels for offset in (0, 1)])


def compute_tail_ranks(n: float) -> FloatArray:
    """Compute the first 20 ranks from each end of a sample of size n, and then ranks that grow by a factor of 1.2."""
    median_rank = (n + 1) / 2
    exponents = np.arange(np.log(median_rank / _DENSE_TAIL_RANK_COUNT) / np.log(_TAIL_RANK_RATIO))
    geometric_ranks = np.round(_DENSE_TAIL_RANK_COUNT * _TAIL_RANK_RATIO**exponents)
    lower_ranks = np.r_[1.0:_DENSE_TAIL_RANK_COUNT, geometric_ranks]
    lower_ranks = lower_ranks[lower_ranks <= median_rank]
    return np.unique(np.r_[lower_ranks, n + 1 - lower_ranks])


def _compute_rank_window(n: float, q: float) -> tuple[float, float, FloatArray]:
    """Compute the ranks that confidence limits for the q-quantile of a sample of size n may need.

    Returns:
        The bounds n q ± (10 sqrt(n q (1 − q)) + 10) of the window in which every rank is needed, and a geometric
        grid of ranks outside it, which locates a limit to within 0.2% of its distance from n q.
    """
    half_width = _DENSE_WINDOW_STANDARD_ERRORS * np.sqrt(n * q * (1 - q)) + _DENSE_WINDOW_MARGIN
    exponents = np.arange(np.log(n / half_width + 1) / np.log(_SPARSE_DISTANCE_RATIO))
    distances = half_width * _SPARSE_DISTANCE_RATIO**exponents
    return n * q - half_width, n * q + half_width, n * q + np.concatenate([-distances, distances])


def compute_interval_ranks(n: float, levels: Sequence[float]) -> FloatArray | None:
    """Compute the ranks that `OrderStatistics.trim_to_quantile` keeps, or None if they are a large fraction of n."""
    preferred = "sort" if n < _MIN_THINNED_ROWS_PER_QUANTILE * len(levels) else "select"
    if select_strategy("order_statistics", preferred) == "sort":
        return None
    rank_arrays = []
    for level in levels:
        lower_rank, upper_rank, sparse_ranks = _compute_rank_window(n, level)
        rank_arrays += [np.arange(np.floor(lower_rank), upper_rank + 1), sparse_ranks]
    return np.concatenate([[1, n], *rank_arrays])


def _sort_segments(values: FloatArray, weights: FloatArray, offsets: IntArray) -> None:
    """Sort `values` in place between consecutive `offsets`, and permute `weights` likewise unless it is empty.

    NumPy's sort is vectorized, and so faster for long segments, but it cannot permute a second array.
    """
    if len(weights) or offsets[-1] - offsets[0] < _MIN_NUMPY_SORT_SIZE * (len(offsets) - 1):
        sort_segments(values, weights, offsets)
    else:
        for start, stop in pairwise(offsets.tolist()):
            values[start:stop].sort()


def _select_order_statistics(values: FloatArray, indices: IntArray) -> FloatArray:
    """Return the elements that a sort would put at the ascending `indices`. This permutes `values` in place."""
    if len(indices) <= _MAX_PARTITION_CALLS:
        # NumPy vectorizes a partition only for a single index.
        for previous_index, index in pairwise([-1, *indices.tolist()]):
            values[previous_index + 1 :].partition(index - previous_index - 1)
    else:
        middle = len(values) // 2
        values.partition(middle)
        list(parallel_map(np.ndarray.sort, [values[:middle], values[middle:]], len(values)))
    return values[indices]


@dataclass(frozen=True, eq=False)
class OrderStatistics:
    """The order statistics of K groups, or a subset of them.

    Attributes:
        values: The values, sorted within each group, with the groups concatenated.
        cumulative_weights: The cumulative weight, or last rank, of each value. It continues from one group to the next.
        n: The sample size of each group, of shape (K,).
    """

    values: FloatArray
    cumulative_weights: FloatArray
    n: FloatArray

    @staticmethod
    def from_values(
        values: FloatArray,
        weights: FloatArray | None,
        groups: IntArray | None,
        n: FloatArray,
        ranks: FloatArray | None = None,
    ) -> "OrderStatistics":
        """Sort `values` within groups.

        Args:
            values: The value of each row.
            weights: The weight of each row. They are rescaled to sum to `n` in each group.
            groups: The group index of each row, or None for one group.
            n: The sample size of each group.
            ranks: The only ranks that will be read. A single large unweighted group keeps only those.
        """
        if weights is not None:
            group_indices = np.zeros(len(values), np.int64) if groups is None else groups
            weights = weights * (n / np.bincount(group_indices, weights))[group_indices]
        offsets = np.array([0, len(values)])
        permuted_weights = np.zeros(0) if weights is None else weights
        if groups is None or len(n) == 1:
            values = values.astype(np.float64)
        else:
            order, group_sizes = layout.sort_rows_by_key(None, groups, len(n))
            values = values[order]
            offsets = np.append(0, group_sizes.cumsum())
            if weights is not None:
                permuted_weights = weights[order]
        if ranks is not None and weights is None and len(n) == 1 and len(values) > _MAX_UNTHINNED_SIZE:
            ranks = np.unique(np.ceil(ranks).clip(1, len(values)))
            return OrderStatistics(_select_order_statistics(values, ranks.astype(np.int64) - 1), ranks, n)

        def sort_groups(group_range: tuple[int, int]) -> None:
            """Sort the values of a range of groups."""
            start, stop = group_range
            _sort_segments(values, permuted_weights, offsets[start : stop + 1])

        groups_per_task = len(offsets) * _SORT_TASK_SIZE // (len(values) + 1) + 1
        list(parallel_map(sort_groups, split_range(len(offsets) - 1, groups_per_task)))
        cumulative_weights = np.arange(1.0, len(values) + 1) if weights is None else np.cumsum(permuted_weights)
        return OrderStatistics(values, cumulative_weights, n)

    def get_values_at_ranks(self, ranks: FloatArray, groups: IntArray | slice = slice(None)) -> FloatArray:
        """Return each group's value at the given rank, which is clipped to the range from 1 to its n."""
        rank_offsets = (np.cumsum(self.n) - self.n)[groups]
        targets = rank_offsets + np.minimum(np.maximum(ranks, 1), self.n[groups]) - 0.5 - _RANK_TOLERANCE
        if targets.size > _DIRECT_LOOKUP_THRESHOLD:  # if every weight is 1, no search is needed
            indices = np.nan_to_num(targets).astype(np.int64).clip(0, len(self.cumulative_weights) - 1)
            if (
                (self.cumulative_weights[indices] >= targets)
                & ((self.cumulative_weights[indices - 1] < targets) | (indices == 0))
            ).all():
                return np.asarray(self.values[indices])
        return self.values[np.searchsorted(self.cumulative_weights, targets)]

    def compute_quantile(self, q: float) -> FloatArray:
        """Compute each group's q-quantile by linear interpolation at rank (n − 1) q + 1.

        This is definition 7 of Hyndman and Fan (1996), the default of NumPy and R.
        """
        rank = (self.n - 1) * q + 1
        lower = self.get_values_at_ranks(np.floor(rank))
        upper = self.get_values_at_ranks(np.floor(rank) + 1)
        return np.asarray(lower + rank % 1 * (upper - lower))

    def summarize_tails(self) -> "OrderStatistics":
        """Reduce a single group to the order statistics at `compute_tail_ranks`, as a summary for interpolation."""
        ranks = compute_tail_ranks(self.n[0])
        return OrderStatistics(self.get_values_at_ranks(ranks), ranks, self.n)

    def interpolate_at_ranks(self, ranks: FloatArray, groups: IntArray | slice) -> FloatArray:
        """Return each group's value at the given rank, interpolating linearly between the stored values."""
        rank_offsets = (np.cumsum(self.n) - self.n)[groups]
        return np.interp(rank_offsets + np.clip(ranks, 1, self.n[groups]), self.cumulative_weights, self.values)

    @staticmethod
    def concatenate_groups(instances: Sequence["OrderStatistics"]) -> "OrderStatistics":
        """Concatenate the groups of several instances."""
        rank_offsets = np.cumsum([0, *(instance.n.sum() for instance in instances)])
        return OrderStatistics(
            values=np.concatenate([instance.values for instance in instances]),
            cumulative_weights=np.concatenate(
                [
                    instance.cumulative_weights + offset
                    for instance, offset in zip(instances, rank_offsets, strict=False)
                ]
            ),
            n=np.concatenate([instance.n for instance in instances]),
        )

    def trim_to_quantile(self, q: float) -> "OrderStatistics":
        """Keep only the order statistics that confidence intervals for the q-quantile need."""
        last_indices = np.searchsorted(self.cumulative_weights, np.cumsum(self.n) - 0.5)
        first_indices = np.concatenate([[0], last_indices[:-1] + 1])
        is_retained = np.ones(len(self.values), bool)
        for group in np.flatnonzero(last_indices - first_indices > _MAX_UNTHINNED_SIZE).tolist():
            first = first_indices[group]
            last = last_indices[group]
            rank_offset = self.cumulative_weights[last] - self.n[group]
            lower_rank, upper_rank, sparse_ranks = _compute_rank_window(self.n[group], q)
            window = slice(
                *np.searchsorted(self.cumulative_weights, [rank_offset + lower_rank, rank_offset + upper_rank])
            )
            is_retained[first + 1 : last] = False
            is_retained[window] = True
            is_retained[np.searchsorted(self.cumulative_weights, rank_offset + sparse_ranks).clip(first, last)] = True
        return OrderStatistics(self.values[is_retained], self.cumulative_weights[is_retained], self.n)
