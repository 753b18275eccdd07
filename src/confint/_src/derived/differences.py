"""Finite-difference derivatives, for functions that have no analytic ones."""

from collections.abc import Callable
from typing import TypeVar

from confint._src.base.arrays import FloatArray

ValueT = TypeVar("ValueT", float, FloatArray)


def compute_central_difference(evaluate: Callable[[float], ValueT], step: float) -> ValueT:
    """Approximate f'(0) by (f(h) − f(−h)) / 2h, whose truncation error is O(h²).

    Args:
        evaluate: The function f of a displacement from the point of differentiation. It returns a number or an array.
        step: The step h.
    """
    return (evaluate(step) - evaluate(-step)) / (2 * step)
