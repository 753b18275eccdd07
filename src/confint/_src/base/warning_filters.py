"""Ignoring warnings in one thread.

`warnings.catch_warnings` swaps the filters of the whole process, so threads that overlap in it hide each other's
warnings and restore each other's filters.
"""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _ThreadMatcher:
    """A filter's message pattern that matches every warning in the thread that created it."""

    pattern = "(?!)"  # matches nothing, for libraries such as scikit-learn that copy the filters as text

    def __init__(self) -> None:
        self.thread_id: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread_id


@contextmanager
def ignore_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore warnings of `category` in the current thread."""
    if getattr(sys.flags, "context_aware_warnings", False):  # then each thread has its own filters
        with warnings.catch_warnings(action="ignore", category=category):
            yield
        return
    matcher = _ThreadMatcher()
    entry = ("ignore", matcher, category, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        matcher.thread_id = None  # another thread may have copied the list
        with suppress(ValueError):  # resetwarnings() has removed it
            filters.remove(entry)
