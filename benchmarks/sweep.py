"""Time every estimator and result method on many kinds of input, and rank them by speedup over statsmodels or SciPy.

python benchmarks/sweep.py [--only WORD] [--rows N ...] [--columns P ...] [--alone] [--cpu]

A case without a peer is compared with one pass that sums the same columns. Growth is the time per row over that at the
previous row count, so it is at most about 1 if the time is linear. Throughout, n is the row count and p the regressor
count.
"""

import argparse
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
from speed_data import make_sweep_table
from sweep_cases import FIXED_WIDTH_CASES, REGRESSION_CASES
from tabulate import tabulate

import confint as ci

MAX_ELEMENTS = 1.2e8  # rows × columns; a wider model gets fewer rows
MAX_PEER_ELEMENTS = 2e7  # above this, the peer is timed on fewer rows and extrapolated linearly, which favours it
SLOW_PEER_ROW_DIVISOR = 10
MIN_ROWS_PER_REGRESSOR = 2.5
FIXED_WIDTH_REGRESSOR_COUNT = 2
MIN_RUN_COUNT = 2
MAX_RUN_COUNT = 20
MIN_TOTAL_SECONDS = 0.3
SINGLE_RUN_SECONDS = 3  # a longer call is run only once
HEADERS = ["Call", "n", "p", "ms", "Speedup over the peer", "Passes", "Growth"]


class Measurement(NamedTuple):
    """One row of the table, in the order of `HEADERS`. Exactly one of `speedup` and `pass_count` is None."""

    name: str
    n: int
    p: int
    milliseconds: float
    speedup: float | None
    pass_count: float | None
    growth: float


def needs_another_run(times):
    """Return whether a call with these run times must be run again."""
    if len(times) < MIN_RUN_COUNT:
        return sum(times) <= SINGLE_RUN_SECONDS
    return sum(times) < MIN_TOTAL_SECONDS and len(times) < MAX_RUN_COUNT


def measure_seconds(call, prepare_input, p, clock):
    """Measure the minimum time of `call` over several runs, each on a newly prepared input."""
    times = []
    while needs_another_run(times):
        with warnings.catch_warnings(record=True):
            inputs = prepare_input()
            start = clock()
            call(inputs, p)
        times.append(clock() - start)
    return min(times)


def sum_regressors(table, p):
    """Sum each regressor, as the baseline of one pass over the data."""
    return [table[name].to_numpy().sum() for name in table.columns[:p]]


def measure_peer_seconds(case, n, p, clock):
    """Measure the peer on as many of the n rows as `MAX_PEER_ELEMENTS` allows, and extrapolate to n."""
    row_divisor = SLOW_PEER_ROW_DIVISOR if case.has_slow_peer else 1
    peer_n = min(n, int(MAX_PEER_ELEMENTS / (p + case.dummy_count) / row_divisor))
    prepare = case.prepare_peer or case.prepare
    return measure_seconds(case.peer, lambda: prepare(make_sweep_table(n, p)[:peer_n], p), p, clock) * n / peer_n


def measure_case(name, case, n, p, previous, arguments):
    """Measure one case, or return None if either library cannot fit it. `previous` is its last measurement or None."""
    clock = time.process_time if arguments.cpu else time.perf_counter
    speedup = None
    pass_count = None
    try:
        seconds = measure_seconds(case.call, lambda: case.prepare(make_sweep_table(n, p), p), p, clock)
    except ci.InferenceError:
        return None
    if case.peer is None or arguments.skips_peers:
        pass_count = seconds / measure_seconds(sum_regressors, lambda: make_sweep_table(n, p), p, clock)
    else:
        try:
            speedup = measure_peer_seconds(case, n, p, clock) / seconds
        except np.linalg.LinAlgError:
            return None
    milliseconds = 1000 * seconds
    growth = np.nan if previous is None else (milliseconds / n) / (previous.milliseconds / previous.n)
    return Measurement(
        name=name, n=n, p=p, milliseconds=milliseconds, speedup=speedup, pass_count=pass_count, growth=growth
    )


def iterate_measurements(p, arguments):
    """Yield the measurement of each selected case at each row count, for p regressors."""
    cases = REGRESSION_CASES | FIXED_WIDTH_CASES if p == FIXED_WIDTH_REGRESSOR_COUNT else REGRESSION_CASES
    if arguments.only:
        cases = {name: case for name, case in cases.items() if any(text in name for text in arguments.only)}
    previous_by_name = {}
    for requested_n in arguments.rows:
        if requested_n < MIN_ROWS_PER_REGRESSOR * p:
            continue
        for name, case in cases.items():
            n = min(requested_n, int(MAX_ELEMENTS / (p + case.dummy_count)))
            previous = previous_by_name.get(name)
            if previous is not None and n <= previous.n:
                continue
            measurement = measure_case(name, case, n, p, previous, arguments)
            if measurement is not None:
                previous_by_name[name] = measurement
                yield measurement
        make_sweep_table.cache_clear()


def main():
    """Print each measurement as it finishes, and then the table with the slowest cases first."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", help="run the cases whose name contains this text")
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 5_000, 500_000, 5_000_000])
    parser.add_argument("--columns", type=int, nargs="+", default=[2, 20, 300])
    parser.add_argument("--alone", action="store_true", dest="skips_peers", help="time no peer")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, which suits a loaded machine")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    measurements = []
    for p in arguments.columns:
        for measurement in iterate_measurements(p, arguments):
            measurements.append(measurement)
            cells = [f"{value:.3g}" if isinstance(value, float) else value for value in measurement]
            print(*cells, sep="\t", file=sys.stderr)
    measurements.sort(key=lambda row: (row.speedup is None, row.speedup or -row.pass_count))
    print(tabulate(measurements, HEADERS, "github", floatfmt=",.1f", intfmt=","))


if __name__ == "__main__":
    main()
