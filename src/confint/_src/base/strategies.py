"""Named choices between algorithms that give the same result.

Code that picks an algorithm or a chunk size from the size of the data passes its choice through `select_strategy`.
Tests and benchmarks name the strategy that they want with `force_strategies`, so they depend on no threshold.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Module state rather than a context variable, because worker threads make these decisions too.
_forced_strategies: dict[str, Any] = {}
_applied_decisions: set[str] = set()


def select_strategy(decision: str, preferred: T) -> T:
    """Return the strategy that is forced for `decision`, or else the `preferred` one."""
    if decision not in _forced_strategies:
        return preferred
    _applied_decisions.add(decision)
    forced: T = _forced_strategies[decision]
    return forced


@contextmanager
def force_strategies(**strategies: Any) -> Iterator[None]:
    """Force a strategy for each named decision, in all threads of this process.

    Raises:
        AssertionError: If the enclosed code never reaches one of the decisions. A test would otherwise compare an
            algorithm with itself.
    """
    previous = dict(_forced_strategies)
    _forced_strategies.update(strategies)
    _applied_decisions.difference_update(strategies.keys() - previous.keys())
    try:
        yield
    finally:
        _forced_strategies.clear()
        _forced_strategies.update(previous)
    unreached = sorted(strategies.keys() - _applied_decisions)
    if unreached:
        raise AssertionError(f"The forced decisions {unreached} were never reached.")
