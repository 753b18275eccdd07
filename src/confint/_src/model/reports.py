"""Conversion of selected estimates to the plain values that `report` formats and exports."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confint._src.base.errors import format_count
from confint._src.model.fit_statistics import describe_fit
from confint._src.model.selection import EstimateSelection
from confint._src.report import exports
from confint._src.report.records import EstimateReport


def build_estimate_report(selection: EstimateSelection, summary_sentences: Sequence[str] = ()) -> EstimateReport:
    """Collect the values of the selected estimates. `summary_sentences` become one paragraph under the table."""
    table = selection.table
    metadata = table.metadata
    options = table.interval_options
    return EstimateReport(
        title=metadata.title,
        labels=selection.label_columns,
        values=table.values[:, selection.indexer],
        group_sizes=table.n[selection.group_indices].astype(np.int64).tolist() if metadata.group_labels else None,
        level=options.level,
        side=options.side,
        null=options.null,
        method=table.effective_interval.describe_method(),
        n=selection.sample_size,
        dropped_counts=metadata.dropped_counts if selection.group_index is None else {},
        facts=[" ".join(summary_sentences)] if summary_sentences else [],
        notes=selection.notes,
        is_ratio=metadata.is_ratio,
        is_simultaneous=table.simultaneous_family is not None,
    )


def build_printed_report(selection: EstimateSelection) -> EstimateReport:
    """Build the report of any estimates, with the cluster count."""
    return build_estimate_report(selection, _describe_clusters(selection))


def build_fit_report(selection: EstimateSelection) -> EstimateReport:
    """Build the report of a regression's coefficients, with the cluster count and the fit statistics."""
    return build_estimate_report(selection, [*_describe_clusters(selection), *describe_fit(selection)])


def build_data_frame(selection: EstimateSelection) -> Any:
    """Copy the selected estimates to a data frame of the input's library, with the index of any predicted rows."""
    metadata = selection.table.metadata
    index = None if metadata.index is None else metadata.index[selection.indexer]
    return exports.to_frame(build_estimate_report(selection), metadata.frame_library, index)


def _describe_clusters(selection: EstimateSelection) -> list[str]:
    """Return the sentence that gives the number of clusters or time blocks, if there are any."""
    cluster_count = selection.cluster_count
    model = selection.table.root.model
    if cluster_count is None or model is None:
        return []
    unit_name = "cluster" if model.covariance_spec.cluster_names else "block"
    qualifier = " in the coarsest way" if model.covariance_spec.is_multiway else ""
    return [f"{format_count(cluster_count, unit_name)}{qualifier}."]
