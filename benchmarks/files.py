"""Measure the command line on files: peak memory, scaling with rows, and time against a pandas and statsmodels script.

python benchmarks/files.py [start] [parquet] [cap] [csv]

Every run is a new process, and each time is the minimum of several runs. It requires Linux, and about 7 GB in the
temporary directory.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

REGRESSORS = [f"x{j}" for j in range(12)]
FORMULA = "y ~ " + " + ".join(REGRESSORS)
PEER_SCRIPT = f"""
import sys, pandas, statsmodels.formula.api as smf
data = pandas.read_csv(sys.argv[1])
print(smf.ols({FORMULA!r}, data).fit(cov_type="cluster", cov_kwds={{"groups": data["g"]}}).conf_int())
"""
CLUSTER_COUNT = 1000
BYTES_PER_ROW = 8 * (len(REGRESSORS) + 2)
ROWS_PER_CHUNK = 2**20
LARGE_ROW_COUNT = 20_000_000
GIB = 2**30
MEMORY_LIMIT_BYTES = 3 * GIB // 2


class ResourceUsage(NamedTuple):
    """The wall time and the peak resident memory of a process."""

    seconds: float
    peak_mib: float


def write_file(path, row_count):
    """Write a CSV or Parquet file of 14 columns: the response, twelve regressors, and an unsorted cluster column."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    writer_class = csv.CSVWriter if path.endswith(".csv") else parquet.ParquetWriter
    writer = None
    for start in range(0, row_count, ROWS_PER_CHUNK):
        chunk_size = min(ROWS_PER_CHUNK, row_count - start)
        x = rng.normal(size=(len(REGRESSORS), chunk_size))
        cluster = rng.integers(CLUSTER_COUNT, size=chunk_size)
        y = x.sum(axis=0) + np.sin(cluster) + rng.normal(size=chunk_size)
        chunk = pa.table({"y": y, **dict(zip(REGRESSORS, x, strict=True)), "g": cluster})
        writer = writer or writer_class(path, chunk.schema)
        writer.write_table(chunk)
    writer.close()


def ensure_file(path, row_count):
    """Create the file unless it exists. A subprocess writes it, because a child inherits its parent's peak memory."""
    if not path.exists():
        subprocess.run([sys.executable, __file__, "write", path, str(row_count)], check=True)
    return path


def measure_python(*arguments, repeat_count=3, memory_limit=None):
    """Run Python with these arguments, and return the minimum time and the maximum peak memory over the runs.

    `memory_limit` is the number of bytes that the process may allocate.
    """
    set_limit = memory_limit and partial(resource.setrlimit, resource.RLIMIT_DATA, (memory_limit, memory_limit))
    command = [sys.executable, *map(str, arguments)]
    runs = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=set_limit)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"Python failed with wait status {status} for the arguments {arguments}.")
        runs.append(ResourceUsage(seconds=time.perf_counter() - start, peak_mib=usage.ru_maxrss / 1024))
    return ResourceUsage(seconds=min(run.seconds for run in runs), peak_mib=max(run.peak_mib for run in runs))


def measure_confint(path, **options):
    """Measure a clustered regression on the file at `path`."""
    return measure_python("-m", "confint", "ols", FORMULA, path, "--cluster", "g", **options)


def print_row(label, usage, comparison=""):
    """Print one row of the Markdown table."""
    print(f"| {label} | {usage.seconds:.2f} | {usage.peak_mib:,.0f} | {comparison} |", flush=True)


def compare_with_peer(label, path, repeat_count):
    """Measure confint and `PEER_SCRIPT` on the same file, and print the row."""
    usage = measure_confint(path, repeat_count=repeat_count)
    peer = measure_python("-c", PEER_SCRIPT, path, repeat_count=repeat_count)
    speedup = peer.seconds / usage.seconds
    print_row(label, usage, f"{speedup:.1f}× faster than the script ({peer.seconds:.1f} s, {peer.peak_mib:,.0f} MiB)")


def main(cases):
    """Run the named cases, and print their table."""
    print("| Case | Seconds | Peak MiB | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        small_csv = ensure_file(Path(directory, "small.csv"), 1000)
        large_parquet = Path(directory, "large.parquet")
        measure_confint(small_csv, repeat_count=1)  # fills the compilation cache
        if "start" in cases:
            print_row("`--help`", measure_python("-m", "confint", "--help", repeat_count=7))
            compare_with_peer("CSV, 1,000 rows", small_csv, repeat_count=7)
            os.environ["NUMBA_CACHE_DIR"] = f"{directory}/compiled"
            print_row("CSV, 1,000 rows, empty compilation cache", measure_confint(small_csv, repeat_count=1))
            del os.environ["NUMBA_CACHE_DIR"]
        if "parquet" in cases:
            medium_usage = measure_confint(ensure_file(Path(directory, "medium.parquet"), 2_000_000))
            print_row("Parquet, 2M rows", medium_usage)
            large_usage = measure_confint(ensure_file(large_parquet, LARGE_ROW_COUNT))
            time_ratio = large_usage.seconds / medium_usage.seconds
            print_row("Parquet, 20M rows", large_usage, f"{time_ratio:.1f}× the time of 2M")
        if "cap" in cases:
            ensure_file(large_parquet, LARGE_ROW_COUNT)
            table_gib = LARGE_ROW_COUNT * BYTES_PER_ROW / GIB
            label = f"Parquet, 20M rows ({table_gib:.1f} GiB in memory), limited to {MEMORY_LIMIT_BYTES / GIB:g} GiB"
            print_row(label, measure_confint(large_parquet, repeat_count=1, memory_limit=MEMORY_LIMIT_BYTES))
        if "csv" in cases:
            large_csv = ensure_file(Path(directory, "large.csv"), 3_900_000)
            compare_with_peer(f"CSV, {large_csv.stat().st_size / 1e9:.1f} GB", large_csv, repeat_count=2)


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_file(sys.argv[2], int(sys.argv[3]))
    else:
        main(sys.argv[1:] or ["start", "parquet", "cap", "csv"])
