"""A selection of the estimates in an `InferenceTable`, which is the state of every result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import format_diagnostic
from confint._src.model.inference_table import InferenceTable
from confint._src.report.records import ValueColumns


class EstimateSelection(NamedTuple):
    """Some of the estimates in a table.

    Attributes:
        table: The table that holds the estimates.
        indexer: The increasing indices of the selected estimates, or a slice of them.
        group_index: The index of the group if the estimates were selected as those of one group, else None.
    """

    table: InferenceTable
    indexer: IntArray | slice = slice(None)
    group_index: int | None = None

    @property
    def indices(self) -> IntArray:
        """The indices of the selected estimates in `table`."""
        if isinstance(self.indexer, slice):
            return np.arange(*self.indexer.indices(len(self.table.group_indices)))
        return self.indexer

    @property
    def group_indices(self) -> IntArray:
        """The group index of each selected estimate."""
        return self.table.group_indices[self.indexer]

    @property
    def estimate_count(self) -> int:
        """The number of selected estimates."""
        return len(self.group_indices)

    @property
    def is_grouped(self) -> bool:
        """Whether the table has labeled groups, and the selection is not restricted to one of them."""
        return bool(self.table.metadata.group_labels) and self.group_index is None

    @property
    def group_name(self) -> str:
        """The name of the selected group, such as "origin = JFK", or "" if no group is selected."""
        return self.table.metadata.format_group_name(self.group_index)

    @property
    def title(self) -> str:
        """The title of the table, followed by the name of the selected group."""
        return ", ".join(filter(None, [self.table.metadata.title, self.group_name]))

    @property
    def terms(self) -> list[str]:
        """The term name of each selected estimate, or its index as text if the estimates are unnamed."""
        terms = self.table.terms
        return [str(index) if terms is None else terms[index] for index in self.indices.tolist()]

    @property
    def label_columns(self) -> dict[str, Sequence[Any]]:
        """The `by` columns, then "term". A `by` column that has the name of another column gets the prefix "by_"."""
        group_labels = self.table.metadata.group_labels
        groups = self.group_indices.tolist() if group_labels else []
        columns: dict[str, Sequence[Any]] = {}
        for name, labels in group_labels.items():
            column_name = f"by_{name}" if name in ("term", *ValueColumns._fields) else name
            columns[column_name] = [labels[group] for group in groups]
        return columns | {"term": self.terms}

    @property
    def sample_size(self) -> int:
        """The number of rows used in the selected group or in all groups, each with its frequency count."""
        if self.group_index is None:
            return int(self.table.n.sum() / self.table.submodel_count)
        return int(self.table.n[self.group_index])

    @property
    def cluster_count(self) -> int | None:
        """The number of clusters or time blocks in the selected group or in all groups, or None if there are none."""
        model = self.table.root.model
        if model is None or model.covariance_spec.cluster_label is None:
            return None
        if not model.covariance_spec.estimator.has_independent_units:
            return None
        total_count, counts_by_group = model.cluster_counts
        if self.group_index is None:
            return total_count
        if model.covariance_spec.time_name is None:
            return int(counts_by_group[self.group_index // model.submodel_count])
        return int(model.coefficient_table.unit_counts[self.group_index])

    @property
    def notes(self) -> tuple[str, ...]:
        """The diagnostic messages of the selected group, or of all groups."""
        return tuple(map(format_diagnostic, self.table.list_notes(self.group_index, self.indices)))

    def compute_covariance(self) -> FloatArray:
        """Compute the covariance matrix D R D, from the correlations R and the diagonal D of standard errors."""
        std_errors = self.table.columns.std_error[self.indexer]
        return np.asarray(self.table.compute_correlations(self.indices) * np.outer(std_errors, std_errors))

    def select_estimate(self, estimate_index: int) -> "EstimateSelection":
        """Select the single estimate at `estimate_index` in `table`."""
        table = self.table
        group_index = int(table.group_indices[estimate_index]) if table.metadata.group_labels else None
        return EstimateSelection(table, slice(estimate_index, estimate_index + 1), group_index)

    def select_group(self, group_index: int) -> "EstimateSelection":
        """Select the estimates of one group among those that are selected. There may be none."""
        indices = self.table.get_estimate_indices(group_index)
        if not isinstance(self.indexer, slice):  # a slice of a grouped selection is the whole table
            is_selected = self.indexer.take(self.indexer.searchsorted(indices), mode="clip") == indices
            indices = indices.compress(is_selected)
        return EstimateSelection(self.table, indices, group_index)

    def split_by_group(self) -> "list[EstimateSelection]":
        """Split a grouped selection into one selection per group, in order of appearance."""
        return [self.select_group(group_index) for group_index in dict.fromkeys(self.group_indices.tolist())]
