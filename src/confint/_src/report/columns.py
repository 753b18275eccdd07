"""Formatting of several results side by side, with their terms aligned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from confint._src.report.grid import (
    FormattedTable,
    format_estimate_cells,
    format_hypothesis_footnotes,
    format_method_footnote,
    format_note_footnotes,
)
from confint._src.report.numbers import format_percentage
from confint._src.report.records import EstimateReport

MAX_PLOTTED_COLUMNS = 8  # the number of distinct markers and colors in a plot
_SIGNIFICANCE_THRESHOLDS = (0.05, 0.01, 0.001)  # for one, two and three stars


@dataclass(frozen=True)
class ResultColumn:
    """One result in a comparison table.

    Attributes:
        name: The column header.
        report: The result's values.
        estimate_indices: Maps the label of each table row that this column fills to the index of an estimate in
            `report`.
        statistics: The formatted footer cells, by name.
    """

    name: str
    report: EstimateReport
    estimate_indices: dict[str, int]
    statistics: dict[str, str]

    @property
    def interval_description(self) -> str:
        """The level and type of the intervals, such as "95% interval" or "90% lower bound"."""
        interval_type = "interval" if self.report.side == "both" else f"{self.report.side} bound"
        qualifier = "simultaneous " if self.report.is_simultaneous else ""
        return f"{format_percentage(self.report.level)} {qualifier}{interval_type}"


def format_comparison_table(
    title: str, rows: Sequence[str], columns: Sequence[ResultColumn], show: str, stars: bool
) -> FormattedTable:
    """Format a comparison table. Under each estimate is its interval or standard error, as `show` specifies."""
    body: list[Sequence[str]] = []
    for row in rows:
        std_errors = [
            float(column.report.value_columns.std_error[column.estimate_indices[row]])
            for column in columns
            if row in column.estimate_indices
        ]
        cell_pairs = (_format_cell_pair(column, row, std_errors, show, stars) for column in columns)
        body += zip((row, ""), *cell_pairs, strict=True)
    statistic_names = dict.fromkeys(name for column in columns for name in column.statistics)
    footer = [[name, *(column.statistics[name] for column in columns)] for name in statistic_names]
    footnotes = _merge_footnotes(columns, [_format_column_footnotes(column, show, stars) for column in columns])
    if stars:
        entries = (f"{'*' * count} p < {threshold}" for count, threshold in enumerate(_SIGNIFICANCE_THRESHOLDS, 1))
        footnotes.append(f"Stars: {', '.join(entries)}.")
    return FormattedTable(
        title=title,
        header=["term", *(column.name for column in columns)],
        body=body,
        label_column_count=1,
        footer=[row for row in footer if any(row[1:])],
        footnotes=footnotes,
    )


def _format_cell_pair(
    column: ResultColumn, row: str, row_std_errors: list[float], show: str, stars: bool
) -> tuple[str, str]:
    """Format the estimate of `column` in `row`, and the interval or standard error under it."""
    if row not in column.estimate_indices:
        return "", ""
    index = column.estimate_indices[row]
    values = column.report.value_columns
    cells = format_estimate_cells(column.report, index, row_std_errors)
    star_text = "".join("*" for threshold in _SIGNIFICANCE_THRESHOLDS if stars and values.p_value[index] < threshold)
    opening = "(" if math.isinf(values.lower[index]) else "["
    closing = ")" if math.isinf(values.upper[index]) else "]"
    uncertainty = f"{opening}{cells.lower}, {cells.upper}{closing}" if show == "interval" else f"({cells.std_error})"
    return cells.estimate + star_text, uncertainty


def _format_column_footnotes(column: ResultColumn, show: str, stars: bool) -> list[list[str]]:
    """Format the footnotes of `column` by category: notation, title, method, dropped rows and notes."""
    report = column.report
    notation = (
        f"Brackets hold the {column.interval_description}."
        if show == "interval"
        else "Parentheses hold the standard error."
    )
    return [
        [notation],
        [f"{report.title}."],
        [format_method_footnote(report.method), *(format_hypothesis_footnotes(report) if stars else [])],
        [f"Rows dropped: {count:,} for {reason}." for reason, count in report.dropped_counts.items()],
        format_note_footnotes(report.notes),
    ]


def _join_names(names: list[str]) -> str:
    """Join `names` with commas, or with semicolons if any name contains a comma."""
    return ("; " if any("," in name for name in names) else ", ").join(names)


def _merge_footnotes(columns: Sequence[ResultColumn], column_footnotes: list[list[list[str]]]) -> list[str]:
    """Deduplicate the footnotes, and prefix each with the columns that it applies to unless it applies to all."""
    names_by_footnote: dict[str, list[str]] = {}
    for category in zip(*column_footnotes, strict=True):
        for column, footnotes in zip(columns, category, strict=True):
            for footnote in dict.fromkeys(footnotes):
                names_by_footnote.setdefault(footnote, []).append(column.name)
    return [
        footnote if len(names) == len(columns) else f"{_join_names(names)} – {footnote}"
        for footnote, names in names_by_footnote.items()
    ]
