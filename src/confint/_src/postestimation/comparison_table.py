"""Alignment of the terms of several results, as the columns of a table or the series of a coefficient plot."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from confint._src.base.argument_types import TermsArgument
from confint._src.base.errors import (
    InferenceError,
    InvalidInputError,
    UnsupportedOptionError,
    format_unknown_name,
    format_value,
)
from confint._src.model.fit_statistics import GroupFit
from confint._src.model.reports import build_estimate_report
from confint._src.model.selection import EstimateSelection
from confint._src.model.term_lookup import UnknownKeyError, match_term_name
from confint._src.report.columns import MAX_PLOTTED_COLUMNS, ResultColumn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 50
MAX_TABLE_ESTIMATES = 10_000  # per result


class TableEntry(NamedTuple):
    """One of the results to compare.

    Attributes:
        name: The header of its column.
        selection: Its estimates.
        is_name_explicit: Whether the caller chose `name`. Otherwise the name of a selected group is appended to it.
        has_fit_statistics: Whether its footer may have R² or the log-likelihood.
    """

    name: str
    selection: EstimateSelection
    is_name_explicit: bool
    has_fit_statistics: bool


class AlignedColumns(NamedTuple):
    """The row labels of a table, and the columns with their estimates assigned to those rows."""

    row_names: list[str]
    columns: list[ResultColumn]


def build_table_columns(entries: Sequence[TableEntry], terms: TermsArgument | None, stars: bool) -> AlignedColumns:
    """Build a column for each entry, or for each of its groups if they have several terms.

    Args:
        entries: The results to compare.
        terms: The terms to show, or None for all.
        stars: Whether the table marks significance, which requires p-values.
    """
    if not isinstance(stars, bool | np.bool_):
        raise InvalidInputError(f"stars={format_value(stars)} must be True or False.")
    columns: list[ResultColumn] = []
    for entry in entries:
        table = entry.selection.table
        if stars and table.interval_options.null is None:
            raise UnsupportedOptionError(f"stars=True needs p-values, and {table.metadata.title} has no null=.")
        _check_estimate_count(entry.selection)
        is_split = _has_several_terms_per_group(entry.selection)
        selections = entry.selection.split_by_group() if is_split else [entry.selection]
        if len(columns) + len(selections) > MAX_COLUMNS:
            raise UnsupportedOptionError(
                f"table() supports at most {MAX_COLUMNS} columns; got at least {len(columns) + len(selections):,}. "
                "Pass fewer results or groups, or use to_frame()."
            )
        for selection in selections:
            group_name = selection.group_name if is_split or not entry.is_name_explicit else ""
            header = " ".join(filter(None, [entry.name, group_name]))
            columns.append(_build_column(header, selection, _format_footer(selection, entry.has_fit_statistics)))
    return _assign_rows(columns, terms)


def plot_estimates(selection: EstimateSelection, terms: TermsArgument | None, ax: "Axes | None") -> "Axes":
    """Plot a series per group if a few groups have several terms, and otherwise a row per estimate."""
    from confint._src.report.plots.intervals import plot_intervals  # imports Matplotlib

    _check_estimate_count(selection)
    has_few_groups = len(np.unique(selection.group_indices)) <= MAX_PLOTTED_COLUMNS
    is_split = has_few_groups and _has_several_terms_per_group(selection)
    series_selections = selection.split_by_group() if is_split else [selection]
    aligned = _assign_rows([_build_column(series.group_name, series, {}) for series in series_selections], terms)
    return plot_intervals(selection.title, aligned.row_names, aligned.columns, ax)


def _check_estimate_count(selection: EstimateSelection) -> None:
    """Raise `UnsupportedOptionError` if `selection` has more than MAX_TABLE_ESTIMATES estimates."""
    if selection.estimate_count > MAX_TABLE_ESTIMATES:
        raise UnsupportedOptionError(
            f"Tables and plots support up to {MAX_TABLE_ESTIMATES:,} estimates per result; got "
            f"{selection.estimate_count:,}. Select a group or a term, or use to_frame()."
        )


def _has_several_terms_per_group(selection: EstimateSelection) -> bool:
    """Check whether `selection` is grouped, and some group has more than one term."""
    return selection.is_grouped and len(np.unique(selection.group_indices)) < selection.estimate_count


def _build_column(header: str, selection: EstimateSelection, footer: dict[str, str]) -> ResultColumn:
    """Build a column whose estimates are labeled by group and term. `_assign_rows` later maps them to table rows."""
    metadata = selection.table.metadata
    terms = selection.terms
    if selection.is_grouped:
        group_names = [metadata.format_group_name(group) for group in selection.group_indices.tolist()]
    else:
        group_names = [""] * len(terms)
    report = replace(build_estimate_report(selection), labels={"group": group_names, "term": terms})
    reasons = [metadata.noncomparable_terms[term] for term in terms if term in metadata.noncomparable_terms]
    if reasons and selection.group_index is not None:
        report = replace(report, notes=[*report.notes, f"Not every term means the same in all groups: {reasons[0]}."])
    return ResultColumn(name=header, report=report, estimate_indices={}, statistics=footer)


def _format_footer(selection: EstimateSelection, has_fit_statistics: bool) -> dict[str, str]:
    """Format the footer cells of a column. A statistic that does not apply is ""."""
    cluster_count = selection.cluster_count
    cells = {
        "n": f"{selection.sample_size:,}",
        "clusters": "" if cluster_count is None else f"{cluster_count:,}",
        "R²": "",
        "log-likelihood": "",
    }
    if has_fit_statistics:
        with contextlib.suppress(InferenceError):  # raised for a group with no fit, or for data that has changed
            cells |= _format_goodness_of_fit(GroupFit.from_selection(selection, "table()"))
    return cells


def _format_goodness_of_fit(fit: GroupFit) -> dict[str, str]:
    """Format the cell for R² if the fit has one, or else for its log-likelihood if it has one."""
    r_squared = fit.compute_r_squared()
    if math.isfinite(r_squared):
        return {"R²": f"{r_squared:.3f}"}
    log_likelihood = fit.compute_log_likelihood()
    return {"log-likelihood": f"{log_likelihood:z,.1f}"} if math.isfinite(log_likelihood) else {}


def _resolve_terms(terms: TermsArgument | None, known_terms: list[str]) -> dict[str, str]:
    """Map each term that the `terms` argument selects, in order, to its display name."""
    if terms is None:
        return {term: term for term in known_terms}
    keys = [terms] if isinstance(terms, str) or not isinstance(terms, Iterable) else list(terms)
    if not keys:
        raise InvalidInputError("terms= is empty. Name the terms to show, or omit it to show all.")
    display_names = {}
    for key in keys:
        is_match = match_term_name(key, known_terms)
        if not any(is_match):
            raise UnknownKeyError(format_unknown_name("term", key, known_terms))
        term = known_terms[is_match.index(True)]
        display_names[term] = str(terms[key]) if isinstance(terms, Mapping) else term
    return display_names


def _assign_rows(columns: list[ResultColumn], terms: TermsArgument | None) -> AlignedColumns:
    """Assign the estimates of each column to rows. Terms that have the same display name share a row."""
    known_terms = list(dict.fromkeys(term for column in columns for term in column.report.labels["term"]))
    display_names = _resolve_terms(terms, known_terms)
    rows_by_name: dict[str, list[str]] = {name: [] for name in display_names.values()}
    title_names_term = len(rows_by_name) == 1 and terms is None and len(columns) == 1
    assigned_columns = []
    for column in columns:
        labels = column.report.labels
        assignments = []
        for estimate_index, (group, term) in enumerate(zip(labels["group"], labels["term"], strict=True)):
            if term in display_names:
                row = group if group and title_names_term else ", ".join(filter(None, [display_names[term], group]))
                rows_by_name[display_names[term]].append(row)
                assignments.append((row, estimate_index))
        for row, count in Counter(row for row, _ in assignments).most_common(1):
            if count > 1:
                raise InvalidInputError(
                    f"One result has {count} estimates named {format_value(row)}. Give them distinct names in terms=."
                )
        assigned_columns.append(replace(column, estimate_indices=dict(assignments)))
    row_names = list(dict.fromkeys(row for rows in rows_by_name.values() for row in rows))
    return AlignedColumns(row_names=row_names, columns=assigned_columns)
