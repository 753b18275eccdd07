"""The statistics that stateful transforms are fitted from, as reductions over chunks of values."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray

T = TypeVar("T")

_PRECHECK_ROW_COUNT = 1000  # distinct values are first counted in this many rows of a chunk, to avoid sorting all


class ChunkReducer(Protocol):
    """The methods of a `FrameSource` that do not depend on the type of a chunk."""

    def reduce_chunks(self, summarize: Callable[[Any], T], merge: Callable[[T, T], T]) -> T:
        """Make one pass: summarize each chunk, and merge the summaries of consecutive chunks."""

    def cache_chunk_function(self, compute: Callable[[Any], T]) -> Callable[[Any], T]:
        """Return a function that equals `compute`, and that reuses a result that is in memory."""


class WeightedValues(NamedTuple):
    """The values x of one chunk and their frequency weights w, both of shape (m,)."""

    x: FloatArray
    counts: FloatArray


class PolynomialRecurrence(NamedTuple):
    """The recurrence p[k + 1] = ((x − centers[k])·p[k] − norms[k − 1]·p[k − 1]) / norms[k].

    It starts from p[−1] = 0 and p[0] = constant.
    """

    constant: float
    centers: list[float]
    norms: list[float]


class _PolynomialValues(NamedTuple):
    """Two consecutive polynomials, evaluated at the values x of one chunk."""

    x: FloatArray
    counts: FloatArray
    previous: FloatArray
    current: FloatArray

    def sum_shifted_squares(self, origin: float) -> float:
        """Compute sum(w (x − origin) current^2)."""
        return float((self.counts * (self.x - origin) * self.current**2).sum())

    def sum_squares(self) -> float:
        """Compute sum(w current^2)."""
        return float((self.counts * self.current**2).sum())

    def increase_degree(self, center: float, lag_coefficient: float) -> "_PolynomialValues":
        """Apply one step of the recurrence, without its normalization."""
        unnormalized = (self.x - center) * self.current - lag_coefficient * self.previous
        return self._replace(previous=self.current, current=unnormalized)

    def normalize(self, norm: float) -> "_PolynomialValues":
        """Divide the current polynomial by `norm`."""
        return self._replace(current=self.current / norm)


@dataclass(frozen=True)
class WeightedSample:
    """The values x of one variable with frequency weights w, in memory or in chunks.

    Attributes:
        chunks: The chunks.
        get_values: Returns the values of one chunk.
    """

    chunks: ChunkReducer
    get_values: Callable[[Any], WeightedValues]

    def _reduce(self, summarize: Callable[[FloatArray, FloatArray], T], merge: Callable[[T, T], T]) -> T:
        """Merge `summarize(x, w)` over the chunks, in one pass."""
        return self.chunks.reduce_chunks(lambda chunk: summarize(*self.get_values(chunk)), merge)

    def find_first_value(self) -> float:
        """Find the value of the first row."""
        return float(self._reduce(lambda x, _: x[0], lambda left, _: left))

    def sum_counts(self) -> float:
        """Compute sum(w)."""
        return float(self._reduce(lambda _, counts: counts.sum(), operator.add))

    def compute_mean(self) -> float:
        """Compute sum(w x) / sum(w), about the first value so that a constant variable has no rounding error."""
        origin = self.find_first_value()
        shifted_sum = self._reduce(lambda x, counts: (counts * (x - origin)).sum(), operator.add)
        return float(origin + shifted_sum / self.sum_counts())

    def compute_root_mean_square(self, center: float, ddof: int) -> float:
        """Compute sqrt(sum(w (x − center)^2) / (sum(w) − ddof))."""
        sum_of_squares = self._reduce(lambda x, counts: (counts * (x - center) ** 2).sum(), operator.add)
        return float(np.sqrt(sum_of_squares / (self.sum_counts() - ddof)))

    def count_distinct_values(self, max_count: int) -> int:
        """Count the distinct values, up to `max_count`."""

        def find_distinct_values(x: FloatArray, _: FloatArray) -> FloatArray:
            """Find up to `max_count` distinct values of one chunk."""
            values = np.unique(x[:_PRECHECK_ROW_COUNT])
            return (values if len(values) >= max_count else np.unique(x))[:max_count]

        return len(self._reduce(find_distinct_values, lambda left, right: np.union1d(left, right)[:max_count]))

    def collect_values(self) -> WeightedValues:
        """Collect all values, for a transform in `KNOT_BASED_TRANSFORMS`, whose frame is therefore in memory."""
        return self._reduce(
            WeightedValues, lambda left, right: WeightedValues(*map(np.concatenate, zip(left, right, strict=True)))
        )

    def fit_orthonormal_polynomials(self, degree: int) -> PolynomialRecurrence:
        """Fit polynomials with sum(w p[j] p[k]) = 1 if j = k and else 0, by the Stieltjes procedure."""
        chunks = self.chunks
        constant = self.sum_counts() ** -0.5
        origin = self.find_first_value()

        def evaluate_constant(chunk: Any) -> _PolynomialValues:
            """Evaluate p[−1] and p[0]."""
            x, counts = self.get_values(chunk)
            return _PolynomialValues(x, counts, previous=np.zeros_like(x), current=np.full_like(x, constant))

        evaluate = chunks.cache_chunk_function(evaluate_constant)
        centers = []
        norms = []
        norm = 0.0
        for _ in range(degree):
            sum_shifted_squares = partial(_PolynomialValues.sum_shifted_squares, origin=origin)
            center = origin + chunks.reduce_chunks(_compose(sum_shifted_squares, evaluate), operator.add)
            increase_degree = partial(_PolynomialValues.increase_degree, center=center, lag_coefficient=norm)
            evaluate = chunks.cache_chunk_function(_compose(increase_degree, evaluate))
            norm = float(np.sqrt(chunks.reduce_chunks(_compose(_PolynomialValues.sum_squares, evaluate), operator.add)))
            evaluate = chunks.cache_chunk_function(_compose(partial(_PolynomialValues.normalize, norm=norm), evaluate))
            centers.append(center)
            norms.append(norm)
        return PolynomialRecurrence(constant=constant, centers=centers, norms=norms)


def _compose(outer: Callable[[_PolynomialValues], T], inner: Callable[[Any], _PolynomialValues]) -> Callable[[Any], T]:
    """Compose a function of polynomial values with the function that evaluates them on a chunk."""
    return lambda chunk: outer(inner(chunk))
