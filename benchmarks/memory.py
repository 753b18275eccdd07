"""Measurement of peak memory, from Linux's /proc."""

import ctypes
import re
from pathlib import Path

CLEAR_REFS = Path("/proc/self/clear_refs")
RESET_PEAK_RSS = "5"  # see proc(5)
KILOBYTES_PER_MEGABYTE = 1000


def _read_status_megabytes(field):
    """Read a memory field of /proc/self/status."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / KILOBYTES_PER_MEGABYTE


def measure_peak_megabytes(call):
    """Measure the peak resident memory of `call`, above that at its start. Return NaN on other systems."""
    if not CLEAR_REFS.exists():
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # otherwise the call reuses freed memory that is still resident
    CLEAR_REFS.write_text(RESET_PEAK_RSS)
    initial_megabytes = _read_status_megabytes("VmRSS")
    call()
    return _read_status_megabytes("VmHWM") - initial_megabytes
