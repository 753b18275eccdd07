"""The `ResamplingPlan` contract: each replicate is a vector of weights, one for each unit."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from confint._src.base.arrays import IntArray, NumericArray
from confint._src.base.diagnostics import Diagnostic
from confint._src.resampling.units import ResampleBatch, ResamplingUnits


class ResamplingPlan(Protocol):
    """A sequence of replicates, each of which is a weight for every unit.

    Attributes:
        replicate_count: The number of replicates.
    """

    replicate_count: int

    @property
    def scale(self) -> float:
        """The factor that converts the variance among the replicates to the variance of the estimate."""
        return 1.0

    @property
    def scale_notes(self) -> list[Diagnostic]:
        """The notes to report if `scale` is not 1."""
        return []

    def draw_weights(self, replicates: range) -> NumericArray:
        """Draw the weights of these replicates, of shape (replicates, units). They need not be integers.

        A replicate's weights depend only on its index, so ranges may be drawn in any order and on any thread.
        """
        ...


class RowWeightPlan(ResamplingPlan, Protocol):
    """A plan whose weights are nonnegative and apply to the rows of each unit, so that any model can be refitted.

    Attributes:
        units: The rows of each unit.
    """

    units: ResamplingUnits

    @property
    def rows_per_replicate(self) -> float:
        """The approximate number of rows that `draw_rows` returns for each replicate."""
        return len(self.units.row_order)

    def draw_rows(self, replicates: range) -> ResampleBatch:
        """Draw these replicates as concatenated rows."""
        return self.expand_weights(self.draw_weights(replicates))

    def expand_weights(self, weights: NumericArray) -> ResampleBatch:
        """Convert weights of shape (replicates, units) to weighted rows. A unit of zero weight is omitted."""
        resample_indices, unit_indices = np.nonzero(weights)
        batch = self.units.expand_draws(unit_indices, resample_indices, draw_indices=unit_indices)
        multipliers = weights if self.units.counts is None else weights / self.units.counts
        return batch._replace(weights=multipliers[batch.resample_indices, batch.draw_indices])


class FrequencyPlan(RowWeightPlan):
    """A plan whose weights are integers: the number of copies of each unit."""

    def expand_weights(self, weights: NumericArray) -> ResampleBatch:
        """Convert frequencies of shape (replicates, units) to copies of the rows, or to their new counts."""
        resample_indices, unit_indices = np.nonzero(weights)
        frequencies = weights[resample_indices, unit_indices]
        if self.units.counts is not None:
            batch = self.units.expand_draws(unit_indices, resample_indices, draw_indices=unit_indices)
            return batch._replace(counts=frequencies)
        copy_counts = frequencies.astype(np.int64)
        drawn_units = unit_indices.repeat(copy_counts)
        return self.units.expand_draws(drawn_units, resample_indices.repeat(copy_counts), np.arange(len(drawn_units)))


@dataclass(eq=False)
class SubsetPlan(RowWeightPlan):
    """Selected replicates of another plan.

    Attributes:
        parent: The other plan.
        replicate_indices: The indices of the selected replicates in `parent`.
    """

    parent: RowWeightPlan
    replicate_indices: IntArray

    def __post_init__(self) -> None:
        """Take the units from `parent`."""
        self.units = self.parent.units
        self.replicate_count = len(self.replicate_indices)

    def draw_weights(self, replicates: range) -> NumericArray:
        """Draw the weights of these replicates from `parent`, of shape (replicates, units)."""
        indices = self.replicate_indices[replicates.start : replicates.stop].tolist()
        return np.concatenate([self.parent.draw_weights(range(index, index + 1)) for index in indices])

    def expand_weights(self, weights: NumericArray) -> ResampleBatch:
        """Convert weights to rows, as `parent` does."""
        return self.parent.expand_weights(weights)
