"""The memory limit, and the thresholds and chunk sizes that are derived from it."""

import contextlib
import os
import re
from functools import cache
from pathlib import Path

from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_value
from confint._src.base.strategies import select_strategy

_BYTES_PER_UNIT = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_MAX_IN_MEMORY_BYTES = 2**28
_IN_MEMORY_DIVISOR = 16  # data stays in memory up to the memory limit divided by this
_THRESHOLD_BYTES_PER_CHUNK_VALUE = 128  # a chunk of 8-byte values takes at most 1/16 of the in-memory threshold
_MIN_COLUMN_COUNT = 2
_MIN_LOG2_CHUNK_ROWS = 5
_WORKING_MEMORY_FACTOR = 4  # peak memory as a multiple of the size of the columns


def get_memory_limit() -> int:
    """Return the limit in bytes: CONFINT_MEMORY if it is set, and otherwise the memory of the machine or container."""
    setting = os.environ.get("CONFINT_MEMORY", "").strip()
    if not setting:
        return _get_system_memory()
    match = re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(?:i?b)?", setting.lower())
    if match is None or not float(match[1]):
        raise InvalidInputError(
            f"CONFINT_MEMORY is {format_value(setting)}. Set it to a size such as 500MB or 8GB, or unset it."
        )
    return int(float(match[1]) * _BYTES_PER_UNIT[match[2]])


@cache
def _get_system_memory() -> int:
    """Return the minimum of the physical memory and the control-group limits, in bytes."""
    import psutil

    return min([psutil.virtual_memory().total, *read_cgroup_limits()])


def read_cgroup_limits(
    membership_file: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> list[int]:
    """Read the memory limits of this process's control groups and all their ancestors, which psutil does not report.

    A scheduler such as Slurm limits a job's group, and runs the process in a descendant of it.
    """
    paths = []
    with contextlib.suppress(OSError):
        for entry in membership_file.read_text().splitlines():
            _, controllers, group = entry.split(":", 2)
            directory = Path(group.lstrip("/"))
            for ancestor in (directory, *directory.parents):
                if not controllers:  # version 2
                    paths.append(mount / ancestor / "memory.max")
                elif "memory" in controllers.split(","):
                    paths.append(mount / "memory" / ancestor / "memory.limit_in_bytes")
    limits = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # the file is absent, or holds "max"
            limits.append(int(path.read_text()))
    return limits


def get_in_memory_threshold() -> int:
    """Return the size in bytes up to which a file's columns are kept in memory instead of streamed."""
    return select_strategy("in_memory_threshold", min(get_memory_limit() // _IN_MEMORY_DIVISOR, _MAX_IN_MEMORY_BYTES))


def compute_chunk_row_count(column_count: int) -> int:
    """Compute the row count of a chunk. It is a power of two, like the size of most row groups."""
    max_row_count = (
        get_in_memory_threshold() // _THRESHOLD_BYTES_PER_CHUNK_VALUE // max(column_count, _MIN_COLUMN_COUNT)
    )
    return select_strategy("chunk_row_count", 1 << max(max_row_count.bit_length() - 1, _MIN_LOG2_CHUNK_ROWS))


def check_memory_limit(byte_count: float, operation_name: str) -> None:
    """Raise UnsupportedOptionError if processing columns of `byte_count` bytes would exceed the memory limit."""
    required_bytes = _WORKING_MEMORY_FACTOR * byte_count
    if required_bytes > get_memory_limit():
        raise UnsupportedOptionError(
            f"{operation_name} needs its rows in memory at once, which takes at least {_format_bytes(required_bytes)}, "
            f"and {_format_bytes(get_memory_limit())} is allowed. Use fewer rows or columns, "
            "or a larger machine or CONFINT_MEMORY."
        )


def _format_bytes(size: float) -> str:
    """Format `size` in the largest binary unit that it reaches, from KB to TB."""
    unit = next((unit for unit in "tgm" if size >= _BYTES_PER_UNIT[unit]), "k")
    return f"{size / _BYTES_PER_UNIT[unit]:,.1f} {unit.upper()}B"
