"""The units that a resampling plan weights, which are rows or entire clusters, and their expansion to rows."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.lazy import cached_property


class ResampleBatch(NamedTuple):
    """The rows of several resamples, concatenated. Every field has one entry per drawn row.

    Attributes:
        row_indices: The row's index in the data.
        resample_indices: The index of the row's resample within the batch.
        draw_indices: The index of the row's draw, so a cluster drawn twice counts as two clusters. With multiway
            clustering there is one column per dimension.
        counts: If given, replaces the row's frequency weight (`counts=`).
        weights: If given, multiplies the row's weight (`weights=`).
    """

    row_indices: IntArray
    resample_indices: IntArray
    draw_indices: IntArray
    counts: FloatArray | None = None
    weights: FloatArray | None = None

    def select_rows(self, is_selected: BoolArray) -> "ResampleBatch":
        """Select the drawn rows where `is_selected` is true."""
        return ResampleBatch._make(None if values is None else values[is_selected] for values in self)


@dataclass(frozen=True, eq=False)
class ResamplingUnits(ABC):
    """A partition of the resampled rows into units.

    Attributes:
        row_order: The row indices, sorted by unit.
        counts: The frequency weight of each unit, if a replicate's weights replace those instead of multiplying them.
    """

    is_clustered: ClassVar[bool]
    row_order: IntArray
    counts: FloatArray | None = None

    @property
    @abstractmethod
    def unit_count(self) -> int:
        """The number of units."""

    @abstractmethod
    def gather_rows(self, unit_indices: IntArray) -> IntArray:
        """Return the row indices of these units, concatenated in that order."""

    @abstractmethod
    def repeat_per_row(self, values: IntArray, unit_indices: IntArray) -> IntArray:
        """Repeat values[i] once for each row of the unit unit_indices[i]."""

    def expand_draws(self, unit_indices: IntArray, resample_indices: IntArray, draw_indices: IntArray) -> ResampleBatch:
        """Expand three arrays with one entry per drawn unit to one entry per drawn row."""
        return ResampleBatch(
            row_indices=self.gather_rows(unit_indices),
            resample_indices=self.repeat_per_row(resample_indices, unit_indices),
            draw_indices=self.repeat_per_row(draw_indices, unit_indices),
        )


@dataclass(frozen=True, eq=False)
class RowUnits(ResamplingUnits):
    """Units of one row each."""

    is_clustered = False

    @property
    def unit_count(self) -> int:
        """The number of rows."""
        return len(self.row_order)

    @cached_property
    def _has_identity_order(self) -> bool:
        """Whether `row_order` is the identity, which saves one of a resample's two random-access gathers."""
        return np.array_equal(self.row_order, np.arange(len(self.row_order)))

    def gather_rows(self, unit_indices: IntArray) -> IntArray:
        """Return the row indices of these units, in the shape of `unit_indices`."""
        return unit_indices if self._has_identity_order else self.row_order[unit_indices]

    def repeat_per_row(self, values: IntArray, unit_indices: IntArray) -> IntArray:
        """Return `values`, which already has one entry per row."""
        return values


@dataclass(frozen=True, eq=False)
class SingletonClusterUnits(RowUnits):
    """Clusters that have one row each, and so need no expansion to rows."""

    is_clustered = True


@dataclass(frozen=True, eq=False, kw_only=True)
class ClusterUnits(ResamplingUnits):
    """Units that are entire clusters or periods.

    Attributes:
        cluster_sizes: The row count of each cluster.
    """

    is_clustered = True
    cluster_sizes: IntArray

    @property
    def unit_count(self) -> int:
        """The number of clusters."""
        return len(self.cluster_sizes)

    @cached_property
    def _end_offsets(self) -> IntArray:
        """The exclusive end offset of each cluster in `row_order`."""
        return self.cluster_sizes.cumsum()

    def gather_rows(self, unit_indices: IntArray) -> IntArray:
        """Return the row indices of these clusters, concatenated in that order."""
        sizes = self.cluster_sizes[unit_indices]
        offsets = np.repeat(self._end_offsets[unit_indices] - sizes.cumsum(), sizes)
        positions: IntArray = offsets + np.arange(sizes.sum())
        return self.row_order[positions]

    def repeat_per_row(self, values: IntArray, unit_indices: IntArray) -> IntArray:
        """Repeat values[i] once for each row of the cluster unit_indices[i]."""
        return values.repeat(self.cluster_sizes[unit_indices])


def build_cluster_units(row_order: IntArray, cluster_sizes: IntArray) -> ResamplingUnits:
    """Build the units for consecutive clusters of `row_order` with the given row counts."""
    if len(cluster_sizes) == len(row_order):
        return SingletonClusterUnits(row_order)
    return ClusterUnits(row_order, cluster_sizes=cluster_sizes)
