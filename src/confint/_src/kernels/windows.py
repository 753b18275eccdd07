"""Sums over a moving time window."""

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.kernels.jit import jit_strict, to_unsigned


@jit_strict
def compute_moving_window_sums(
    values: FloatArray, time_steps: FloatArray, lags: float, start_time: float, stop_time: float, out: FloatArray
) -> int:
    """Sum `values` over each distinct window of lags + 1 time steps that starts from `start_time` to `stop_time`.

    `values` has shape (T, q), and the ascending `time_steps` has shape (T,). Each row of `out` receives one window's
    sum times sqrt(duration / (lags + 1)), where the duration is the range of start times for which the window contains
    the same periods. Return the number of rows written.
    """
    period_count = len(time_steps)
    q = to_unsigned(values.shape[1])
    window_sum = np.zeros(values.shape[1])
    stop = 0  # the window contains values[start:stop]
    start = 0
    window_count = 0
    time = max(time_steps[0] - lags, start_time) if period_count else 0.0
    while start < period_count and time < stop_time:
        while start < stop and time_steps[start] + 1 <= time:
            start += 1
            for j in range(q):  # an empty window is reset to zero, which discards the rounding error
                window_sum[j] = window_sum[j] - values[start - 1, j] if start < stop else 0.0
        while stop < period_count and time_steps[stop] - lags <= time:
            for j in range(q):
                window_sum[j] += values[stop, j]
            stop += 1
        if start < period_count:
            next_entry_time = time_steps[stop] - lags if stop < period_count else stop_time
            next_time = min(time_steps[start] + 1, next_entry_time, stop_time)
            scale = np.sqrt((next_time - time) / (lags + 1))
            for j in range(q):
                out[window_count, j] = window_sum[j] * scale
            time = next_time
            window_count += 1
    return window_count
