"""A progress bar that appears only for slow computations."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_DISPLAY_DELAY_SECONDS = 1


def iterate_with_progress(results: Iterable[T], total: int | None, label: str | None = None) -> Iterator[T]:
    """Yield the results of `total` steps, with a progress bar in a terminal or notebook after the first second."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    iterator = iter(results)
    start_time = time.monotonic()
    for completed_count, result in enumerate(iterator, 1):
        yield result
        if is_interactive and time.monotonic() - start_time > _DISPLAY_DELAY_SECONDS:
            from tqdm import tqdm

            bar_format = "{desc}: chunk {n}, {elapsed}" if total is None else "{l_bar}{bar}| {remaining} left"
            yield from tqdm(iterator, label, total, initial=completed_count, leave=False, bar_format=bar_format)
