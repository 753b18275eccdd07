"""Time confint and its peers, check that their results agree, and print the speedups and peak memory.

python benchmarks/speed.py [--rows N] [--columns P] [--only WORD] [--peer NAME] [--chart FILE]
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
from memory import measure_peak_megabytes
from tabulate import tabulate
from workloads import Workload, workloads

from confint._src.kernels.threads import parallel_map, serial_blas

COOLDOWN_SECONDS = 0.2  # the threads of the previous library may still be spinning
ROUND_COUNT = 5
CPU_USAGE_CALL_COUNT = 3
MIN_THREADED_SECONDS = 0.02  # thread statistics are reported only for longer calls
GLUM_ESTIMATE_TOLERANCE = 0.1  # glum keeps its fast default stopping rule, which ends before the minimum
HEADERS = [
    "Workload",
    "confint, ms",
    "Peers, ms",
    "Ratio",
    "Target",
    "Thread speedup (matrix products)",
    "CPU time / wall time",
    "Peak MB",
]


class Measurement(NamedTuple):
    """The timings of one workload.

    Attributes:
        workload: The workload.
        seconds: confint's time.
        serial_seconds: confint's time on one thread.
        peer_seconds: The time of each peer.
        disagreements: A message for each peer whose results are outside the tolerance.
    """

    workload: Workload
    seconds: float
    serial_seconds: float
    peer_seconds: dict[str, float]
    disagreements: list[str]

    @property
    def speedup(self):
        """The fastest peer's time over confint's."""
        return min(self.peer_seconds.values()) / self.seconds


def measure_seconds(call, budget_seconds=0.5):
    """Measure the median time of as many calls as fit in `budget_seconds`, and of at least one."""
    times = []
    time.sleep(COOLDOWN_SECONDS)
    while sum(times) < budget_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_interleaved(calls):
    """Measure each call's median time over interleaved rounds, so that background load affects all of them equally."""
    rounds = [[measure_seconds(call) for call in calls] for _ in range(ROUND_COUNT)]
    return [statistics.median(call_times) for call_times in zip(*rounds, strict=True)]


def compute_max_differences(expected, actual):
    """Compute the largest difference in the estimates and in the standard errors, in units of standard errors."""
    _, std_errors = expected
    return [
        np.max(np.abs(np.asarray(expected_values) - np.asarray(actual_values)) / std_errors)
        for expected_values, actual_values in zip(expected, actual, strict=True)
    ]


def run_on_one_thread(call):
    """Run `call` with confint limited to one thread."""
    os.environ["CONFINT_THREADS"] = "1"
    try:
        return call()
    finally:
        del os.environ["CONFINT_THREADS"]


def measure_baseline_thread_speedup():
    """Measure the current speedup from threads on matrix products. Shared cores may give far less than their number."""
    matrix = np.ones((300, 300))

    def multiply_matrices():
        with serial_blas():
            return list(parallel_map(lambda _: matrix @ matrix, range(32)))

    serial_seconds = measure_seconds(partial(run_on_one_thread, multiply_matrices), budget_seconds=0.1)
    return serial_seconds / measure_seconds(multiply_matrices, budget_seconds=0.1)


def measure_cpu_usage(call):
    """Measure CPU time over wall time, which depends less on other tenants of the machine than the speedup does."""
    time.sleep(COOLDOWN_SECONDS)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    for _ in range(CPU_USAGE_CALL_COUNT):
        call()
    return (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)


def measure_workload(workload, peers):
    """Check and time each of the `peers`, and then time confint interleaved with the fastest."""
    expected = (workload.comparable or workload.ours)()
    workload.ours()  # warm-up
    peer_seconds = {}
    disagreements = []
    for name, call in peers.items():
        estimate_difference, std_error_difference = compute_max_differences(expected, call())
        peer_seconds[name] = measure_seconds(call)
        estimate_tolerance = GLUM_ESTIMATE_TOLERANCE if name == "glum" else workload.tolerance
        if not (estimate_difference <= estimate_tolerance and std_error_difference <= workload.tolerance):
            disagreements.append(
                f"{workload.name}: {name} differs by {estimate_difference:.1e} standard errors in the estimates, and "
                f"by {std_error_difference:.1e} in the standard errors"
            )
    fastest_peer = min(peer_seconds, key=peer_seconds.get)
    seconds, peer_seconds[fastest_peer], serial_seconds = measure_interleaved(
        [workload.ours, peers[fastest_peer], partial(run_on_one_thread, workload.ours)]
    )
    return Measurement(
        workload=workload,
        seconds=seconds,
        serial_seconds=serial_seconds,
        peer_seconds=peer_seconds,
        disagreements=disagreements,
    )


def build_table_row(measurement):
    """Build the cells under `HEADERS`. This also measures the CPU usage and the peak memory."""
    workload = measurement.workload
    peer_seconds = measurement.peer_seconds
    thread_speedup = ""
    cpu_usage = ""
    if measurement.seconds > MIN_THREADED_SECONDS:
        baseline_speedup = measure_baseline_thread_speedup()
        thread_speedup = f"{measurement.serial_seconds / measurement.seconds:.1f}× ({baseline_speedup:.1f}×)"
        cpu_usage = f"{measure_cpu_usage(workload.ours):.1f}"
    return [
        workload.name,
        f"{1000 * measurement.seconds:,.1f}",
        ", ".join(f"{name} {1000 * peer_seconds[name]:,.1f}" for name in sorted(peer_seconds, key=peer_seconds.get)),
        f"{measurement.speedup:,.1f}×",
        f"{workload.target}×",
        thread_speedup,
        cpu_usage,
        f"{measure_peak_megabytes(workload.ours):.0f}",
    ]


def save_chart(measurements, path):
    """Plot each workload's speedup and target, and save the figure to `path`."""
    from matplotlib import pyplot

    names = [measurement.workload.name for measurement in measurements]
    speedups = [measurement.speedup for measurement in measurements]
    targets = [measurement.workload.target for measurement in measurements]
    figure, axes = pyplot.subplots(figsize=(8.5, 0.28 * len(names) + 0.9), layout="constrained")
    positions = range(len(names))
    axes.hlines(positions, 1, speedups, color="#b5c4d6", linewidth=5)
    axes.plot(speedups, positions, "o", color="#222222", label="measured")
    axes.plot(targets, positions, "|", color="#c0392b", markersize=11, markeredgewidth=2, label="target")
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set(xscale="log", xlabel="speedup over the fastest peer", ylim=(len(names) - 0.5, -0.5))
    axes.set_yticks(positions, names, fontsize="small")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)


def main():
    """Run the selected workloads, and exit with an error if any peer disagrees."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--columns", type=int, default=20)
    parser.add_argument("--only", default="", help="run the workloads whose name contains this text")
    parser.add_argument("--peer", action="append", help="time only these peers")
    parser.add_argument("--chart", help="save a plot of the speedups to this file")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    measurements = []
    rows = []
    for workload in workloads(arguments.rows, arguments.columns):
        peers = {name: call for name, call in workload.peers.items() if not arguments.peer or name in arguments.peer}
        if arguments.only in workload.name and peers:
            measurements.append(measure_workload(workload, peers))
            rows.append(build_table_row(measurements[-1]))
            print(rows[-1], file=sys.stderr)
    print(tabulate(rows, HEADERS, "github", disable_numparse=True))
    if arguments.chart:
        against_peers = [measurement for measurement in measurements if "confint" not in measurement.peer_seconds]
        save_chart(against_peers, arguments.chart)
    libraries = {"confint"}.union(*(measurement.peer_seconds for measurement in measurements))
    print("\n" + ", ".join(f"{name} {version(name)}" for name in sorted(libraries)))
    sys.exit("\n".join(message for measurement in measurements for message in measurement.disagreements) or None)


if __name__ == "__main__":
    main()
