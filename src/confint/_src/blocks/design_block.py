"""One block of rows of the design matrix, as a pass over the data receives it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.columns import layout


class DesignBlock(NamedTuple):
    """A block of m observations, stored with one array row per variable.

    The arrays may be views of a reused thread buffer: read them, but do not modify or retain them.

    Attributes:
        values: The regressors followed by the outcomes, of shape (p + outcome count, m).
        x: The regressors, of shape (p, m).
        outcomes: The outcomes, of shape (outcome count, m).
        weights: Weight × count, of shape (m,).
        counts: The frequency weights, of shape (m,).
        offset: The known part of the linear predictor, of shape (m,).
        segments: One row (start, stop, group index, output index) per contiguous range of one key.
        order: The row order of the schedule; empty for the identity order.
        start: The offset of the block in `order`.
    """

    values: FloatArray
    x: FloatArray
    outcomes: FloatArray
    weights: FloatArray
    counts: FloatArray | None
    offset: FloatArray | None
    segments: IntArray
    order: IntArray
    start: int

    @property
    def size(self) -> int:
        """The number of observations."""
        return len(self.weights)

    @property
    def row_indices(self) -> IntArray:
        """The row indices of the observations in the data source."""
        return layout.get_row_indices(self.order, self.start, self.start + self.size)

    @property
    def pass_slice(self) -> slice:
        """The range of the observations in the order of the pass."""
        return slice(self.start, self.start + self.size)

    @property
    def row_selector(self) -> IntArray | slice:
        """The row indices of the observations in the data source, as a slice if possible."""
        return layout.get_row_indexer(self.order, self.start, self.start + self.size)

    @property
    def group_indices(self) -> IntArray:
        """The group index of each observation."""
        return np.repeat(self.segments[:, 2], self.segments[:, 1] - self.segments[:, 0])

    def expand_to_rows(self, values: FloatArray) -> FloatArray:
        """Expand per-group values to the observations. With one segment, the leading axis has length 1."""
        group_indices = self.segments[:, 2]
        if len(self.segments) == 1:
            return values[group_indices]
        return np.repeat(values[group_indices], self.segments[:, 1] - self.segments[:, 0], axis=0)


def get_shared_ones(size: int) -> FloatArray:
    """Return a view of a shared array of ones, which must not be modified."""
    return _allocate_ones(max(size - 1, 1).bit_length())[:size]


@lru_cache(24)
def _allocate_ones(log2_size: int) -> FloatArray:
    """Allocate and cache an array of 2^log2_size ones."""
    return np.ones(2**log2_size)
