"""Whether this process was forked after Polars had started its threads, which do not exist here."""

import os
import re
import sys
from pathlib import Path

from confint._src.base.errors import (
    UnsupportedOptionError,
)

_POLARS_THREAD_NAME = r"(polars-\d+|async-executor.*|tokio.*)\n"


class _ForkState:
    """The process-wide state that the fork handlers maintain."""

    has_polars_threads = False  # in the process that forks
    has_lost_polars_threads = False  # in its children


def has_lost_polars_threads() -> bool:
    """Return whether an operation on Polars' thread pool would hang in this process."""
    return _ForkState.has_lost_polars_threads


def require_polars_threads() -> None:
    """Raise `UnsupportedOptionError` if Polars would deadlock in this process."""
    if has_lost_polars_threads():
        raise UnsupportedOptionError(
            "This process was forked after Polars had started its threads, so reading the data would deadlock. Start "
            "the workers with multiprocessing.get_context('spawn') or joblib, or load the data before forking."
        )


def _record_polars_threads() -> None:
    """Record, before a fork, whether Polars has started its threads."""
    if "polars" in sys.modules:
        try:
            names = [(task / "comm").read_text() for task in Path("/proc/self/task").iterdir()]
            _ForkState.has_polars_threads = any(re.fullmatch(_POLARS_THREAD_NAME, name) for name in names)
        except OSError:  # the threads cannot be listed
            _ForkState.has_polars_threads = True


def _mark_child() -> None:
    """Record, in the child process, whether the fork lost any Polars threads."""
    _ForkState.has_lost_polars_threads |= _ForkState.has_polars_threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_polars_threads, after_in_child=_mark_child)
