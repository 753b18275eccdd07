"""The sums over moving windows of periods that form a HAC meat, and the selection of the window length.

The Bartlett kernel's weights result from treating every window of lags + 1 time steps as a cluster.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.strategies import select_strategy
from confint._src.covariance import by_cluster
from confint._src.covariance.aggregation import ClusterAggregator, ClusterScoreCache
from confint._src.covariance.cluster_leverage import ClusterLeverageAdjuster
from confint._src.covariance.in_memory_aggregation import InMemoryClusterAggregator
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import TRACE_SUM_COUNT, CovarianceOutput, SandwichSums
from confint._src.frame.time_index import TimeIndex, compute_median_gap
from confint._src.kernels.threads import serial_blas, split_range
from confint._src.kernels.windows import compute_moving_window_sums
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.solution import ModelSolution

_PERIOD_CHUNK_ELEMENTS = 2**16  # influence values in one chunk of periods
_MIN_REDUCED_PERIODS = 1_000  # a shorter chunk is not reduced in its worker thread
_MIN_REDUCED_SPAN_IN_LAGS = 4  # nor is one that spans fewer multiples of the lag count
_BARTLETT_BANDWIDTH_CONSTANT = 1.1447  # Andrews (1991)
_MAX_AUTOCORRELATION = 0.97  # keeps 1 / (1 − rho) finite near a unit root
_MIN_PERIOD_COUNT = 3
_MIN_CONTRAST_NORM = 1e-300  # avoids 0 / 0 for a zero contrast
_MIN_RELATIVE_SCORE_VARIANCE = 1e-5  # in any direction, relative to the mean over directions


class _PeriodChunk(NamedTuple):
    """T consecutive periods of one group."""

    group_index: int
    influence: FloatArray  # influence values, (T, q)
    time_steps: FloatArray  # time steps, (T,)

    def select_range(self, start_time: float, stop_time: float) -> "_PeriodChunk":
        """Select the periods in [start_time, stop_time)."""
        period_slice = slice(*np.searchsorted(self.time_steps, [start_time, stop_time]))
        return _PeriodChunk(self.group_index, self.influence[period_slice], self.time_steps[period_slice])

    def compute_meat(self, lags: float, start_time: float, stop_time: float) -> FloatArray:
        """Sum the outer products of the windows that start in [start_time, stop_time)."""
        window_rows = compute_window_sums(self.influence, self.time_steps, lags, start_time, stop_time)
        return np.asarray(window_rows.T @ window_rows)


class _ReducedPeriodChunk(NamedTuple):
    """A chunk of periods whose interior windows are already summed.

    Attributes:
        group_index: The group index.
        leading_periods: The leading periods, which windows from earlier chunks reach; all periods, if the chunk is
            short.
        interior: Unless the chunk is short: the meat of the interior windows, the start time of the first window that
            extends past the chunk, and the trailing periods from that time on.
    """

    group_index: int
    leading_periods: _PeriodChunk
    interior: tuple[FloatArray, float, _PeriodChunk] | None = None

    @staticmethod
    def from_chunk(chunk: _PeriodChunk, lags: FloatArray) -> "_ReducedPeriodChunk":
        """Sum the interior windows of `chunk`, given the lag count of each group."""
        first_time = chunk.time_steps[0]
        last_time = chunk.time_steps[-1]
        lag_count = lags[chunk.group_index]
        if (
            len(chunk.time_steps) < _MIN_REDUCED_PERIODS
            or last_time - first_time < _MIN_REDUCED_SPAN_IN_LAGS * lag_count
        ):
            return _ReducedPeriodChunk(chunk.group_index, chunk)
        tail_time = last_time - lag_count + 1
        interior_meat = chunk.compute_meat(lag_count, first_time, tail_time)
        head = chunk.select_range(first_time, first_time + lag_count + 1)
        tail = chunk.select_range(tail_time, np.inf)
        return _ReducedPeriodChunk(
            group_index=chunk.group_index, leading_periods=head, interior=(interior_meat, tail_time, tail)
        )


def compute_window_sums(
    influence: FloatArray, time_steps: FloatArray, lags: float, start_time: float = -np.inf, stop_time: float = np.inf
) -> FloatArray:
    """Compute rows whose outer products sum to the HAC meat, from the periods' `influence` values, (T, q).

    Only the windows that start in [start_time, stop_time) count. Windows that hold the same periods share a row.
    """
    window_rows = np.empty((2 * len(time_steps), influence.shape[1]))
    time_steps = np.ascontiguousarray(time_steps, np.float64)
    influence = np.ascontiguousarray(influence)
    row_count = compute_moving_window_sums(influence, time_steps, float(lags), start_time, stop_time, window_rows)
    return window_rows[:row_count]


def _accumulate_group_meat(chunks: Iterator[_ReducedPeriodChunk], lags: float) -> FloatArray:
    """Sum the HAC meat of one group. A period is buffered only until the last of its windows has been added."""
    meat = np.zeros(())
    start_time = -np.inf
    buffered_chunks: list[_PeriodChunk] = []
    periods_until_flush = 0

    def concatenate_buffer() -> _PeriodChunk:
        """Join the buffered chunks."""
        influence = np.concatenate([chunk.influence for chunk in buffered_chunks])
        return _PeriodChunk(0, influence, np.concatenate([chunk.time_steps for chunk in buffered_chunks]))

    for _, head, interior in chunks:
        if interior is None and buffered_chunks and periods_until_flush <= 0:
            buffered = concatenate_buffer()
            stop_time = max(head.time_steps[0] - lags, start_time)
            meat = meat + buffered.compute_meat(lags, start_time, stop_time)
            start_time = stop_time
            buffered_chunks = [buffered.select_range(stop_time, np.inf)]
            # Waiting until the buffer has doubled keeps the cost independent of the window length.
            periods_until_flush = len(buffered_chunks[0].time_steps)
        buffered_chunks.append(head)
        periods_until_flush -= len(head.time_steps)
        if interior is not None:
            interior_meat, tail_time, tail = interior
            meat = meat + concatenate_buffer().compute_meat(lags, start_time, head.time_steps[0]) + interior_meat
            start_time = tail_time
            buffered_chunks = [tail]
    return meat + concatenate_buffer().compute_meat(lags, start_time, np.inf)


def _select_andrews_bandwidth(chunks: Iterator[_PeriodChunk]) -> float:
    """Select the HAC lag count by Andrews's (1991) AR(1) plug-in rule for the Bartlett kernel.

    With rho_j the lag-1 autocorrelation of coefficient j's standardized influence series over T periods:

        alpha = mean of 4 rho_j² / (1 − rho_j²)², weighted by ((1 + rho_j) / (1 − rho_j))²
        bandwidth = min(1.1447 (alpha T)^(1/3), T / 2) periods

    Returns:
        The bandwidth in time steps, rounded down; 0 if T < 3 or every series is zero.
    """
    sum_of_squares = np.zeros(1)
    lag_one_products = np.zeros(1)
    previous_row = np.zeros(1)
    time_step_chunks = []
    for chunk in chunks:
        influence = chunk.influence
        within_chunk = np.einsum("tq,tq->q", influence[1:], influence[:-1])
        across_boundary = previous_row * influence[0]
        lag_one_products = lag_one_products + within_chunk + across_boundary
        sum_of_squares = sum_of_squares + np.einsum("tq,tq->q", influence, influence)
        previous_row = influence[-1]
        time_step_chunks.append(chunk.time_steps)

    time_steps = np.concatenate(time_step_chunks)
    period_count = len(time_steps)
    has_variance = sum_of_squares > 0
    if period_count < _MIN_PERIOD_COUNT or not has_variance.any():
        return 0.0

    rho = lag_one_products[has_variance] / sum_of_squares[has_variance]
    rho = rho.clip(-_MAX_AUTOCORRELATION, _MAX_AUTOCORRELATION)
    weights = ((1 + rho) / (1 - rho)) ** 2
    alpha = np.average(4 * rho**2 / (1 - rho**2) ** 2, weights=weights)
    bandwidth = min(_BARTLETT_BANDWIDTH_CONSTANT * (alpha * period_count) ** (1 / 3), period_count / 2)
    return float(np.floor(bandwidth * compute_median_gap(time_steps)))


def _map_period_chunks(
    aggregator: ClusterAggregator,
    cache: ClusterScoreCache,
    period_spec: CovarianceSpec,
    time: TimeIndex,
    contrasts: FloatArray | None,
    function: Callable[[_PeriodChunk], Any],
) -> Iterator[tuple[int, Iterator[Any]]]:
    """Yield the index of each group that has rows, with `function` of its chunks of periods in time order.

    The chunks hold the influence values of `contrasts`, or the whitened scores if `contrasts` is None.
    """
    all_time_steps = time.spacing.steps
    chunk_elements = select_strategy("period_chunk_elements", _PERIOD_CHUNK_ELEMENTS)

    def split_and_apply(chunk: UnitScores) -> list[Any]:
        """Split `chunk` at the group boundaries and the size limit, and apply `function` to each part."""
        if contrasts is None:
            influence = chunk.scores
        else:
            influence = ClusterLeverageAdjuster(aggregator, period_spec, contrasts).adjust_chunk(chunk).influence
        period_slice = slice(chunk.cluster_indices[0], chunk.cluster_indices[-1] + 1)
        group_indices = aggregator.group_indices[period_slice]
        time_steps = all_time_steps[aggregator.cluster_ids[period_slice]]
        starts = [start for start, _ in split_range(len(influence), chunk_elements // influence.shape[1] + 1)]
        group_stops = (np.flatnonzero(np.diff(group_indices, append=-1)) + 1).tolist()
        return [
            function(_PeriodChunk(int(group_indices[start]), influence[start:stop], time_steps[start:stop]))
            for start, stop in pairwise(sorted({*starts, *group_stops}))
        ]

    results = (result for batch in cache.map_chunks(aggregator.map_chunks, split_and_apply) for result in batch)
    return groupby(results, lambda result: result.group_index)


def accumulate_hac_sums(
    solution: ModelSolution,
    period_spec: CovarianceSpec,
    contrasts: FloatArray,
    output: CovarianceOutput,
    time: TimeIndex,
    lag_count: int | None,
) -> SandwichSums:
    """Accumulate the HAC sums of whitened unit `contrasts`, (K, q, p). The rows of each period are summed first.

    `period_spec` gives the periods' influence values. A `lag_count` of None is selected for each group from its data.
    """
    aggregator = replace(
        InMemoryClusterAggregator.from_solution(solution, time.periods),
        hessian_detail=HessianDetail.NONE,
        requires_cluster_order=True,
    )
    group_count, contrast_count, coefficient_count = contrasts.shape
    map_periods = partial(_map_period_chunks, aggregator, ClusterScoreCache(lag_count is None), period_spec, time)
    period_counts = aggregator.count_units()
    lags = np.where(period_counts > 0, float(lag_count or 0), 0.0)

    def compute_meats(target_contrasts: FloatArray | None, size: int) -> FloatArray:
        """Compute the meat of `target_contrasts`, or of the whitened scores if that is None, as (K, size, size)."""
        meats = np.zeros((group_count, size, size))
        for group_index, chunks in map_periods(target_contrasts, partial(_ReducedPeriodChunk.from_chunk, lags=lags)):
            meats[group_index] = _accumulate_group_meat(chunks, lags[group_index])
        return meats

    with serial_blas():
        if lag_count is None:  # the bandwidth depends on the fit's coefficients, not on the requested contrasts
            norms = np.maximum(
                np.linalg.norm(solution.whitened_term_contrasts, axis=2, keepdims=True), _MIN_CONTRAST_NORM
            )
            for group_index, chunks in map_periods(solution.whitened_term_contrasts / norms, lambda chunk: chunk):
                lags[group_index] = _select_andrews_bandwidth(chunks)
        if by_cluster.can_try_without_curvature(aggregator):
            score_meat = compute_meats(None, coefficient_count)
        else:
            score_meat = np.zeros((group_count, coefficient_count, coefficient_count))
        # With enough variance in every direction, no single period determines a contrast, and none loses precision.
        min_fraction = _MIN_RELATIVE_SCORE_VARIANCE / coefficient_count
        is_well_conditioned = by_cluster.do_scores_span_space(
            solution, score_meat / (lags + 1)[:, None, None], min_fraction
        )
        if is_well_conditioned:
            meat = contrasts @ score_meat @ contrasts.swapaxes(1, 2)
        else:
            meat = compute_meats(contrasts, contrast_count)
    meat = (meat + meat.swapaxes(1, 2)) / 2
    if is_well_conditioned and output in (CovarianceOutput.VARIANCES, CovarianceOutput.MATRIX):
        sums = SandwichSums(
            meat=meat,
            satterthwaite_sums=np.zeros((group_count, TRACE_SUM_COUNT, contrast_count)),
            off_diagonal_sum=np.zeros((group_count, contrast_count)),
            unit_leverage_share=np.zeros((group_count, contrast_count)),
            unit_counts=period_counts,
        )
    else:
        sums = by_cluster.accumulate_cluster_sums(solution, period_spec, contrasts, output, time.periods)
    sums.meat = meat.diagonal(axis1=1, axis2=2) if output is CovarianceOutput.VARIANCES else meat
    sums.lags = lags
    return sums
