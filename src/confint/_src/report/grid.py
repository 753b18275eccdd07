"""Results as tables of formatted cells, from which every human-readable format is rendered."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from confint._src.base.errors import format_count
from confint._src.report.numbers import (
    format_degrees_of_freedom,
    format_p_value,
    format_percentage,
    format_to_precision,
)
from confint._src.report.records import EstimateReport, SimulationReport, WaldTestReport

_STD_ERRORS_PER_INTERVAL = 4  # the approximate width of a 95% interval
_MAX_PRECISION_RATIO = 100  # aligning with a neighboring cell adds at most two digits


@dataclass(frozen=True)
class FormattedTable:
    """A table of plain-text cells. Each output format applies its escaping.

    Attributes:
        title: The line above the table.
        header: The column names.
        body: The rows.
        label_column_count: The number of leading columns that hold labels; the rest hold numbers.
        footer: Rows below the body, separated from it by a rule.
        footnotes: Footnotes below the table.
        omitted_row_count: The number of rows omitted from the middle of the body.
    """

    title: str
    header: Sequence[str]
    body: Sequence[Sequence[str]]
    label_column_count: int = 0
    footer: Sequence[Sequence[str]] = ()
    footnotes: Sequence[str] = ()
    omitted_row_count: int = 0

    @property
    def alignment(self) -> list[str]:
        """The alignment of each column: "left" for labels and "right" for numbers."""
        return ["left"] * self.label_column_count + ["right"] * (len(self.header) - self.label_column_count)

    @property
    def truncation_notice(self) -> str:
        """The line that replaces the omitted rows."""
        return f"... {self.omitted_row_count:,} more rows: see to_frame()"


class EstimateCells(NamedTuple):
    """The formatted values of one estimate."""

    estimate: str
    std_error: str
    df: str
    lower: str
    upper: str
    p_value: str


def format_estimate_cells(report: EstimateReport, index: int, neighbor_errors: Sequence[float] = ()) -> EstimateCells:
    """Format the estimate at `index`, with up to two more digits to match the standard errors in `neighbor_errors`."""
    estimate, std_error, df, lower, upper, p_value = report.values[:, index].tolist()
    scale = std_error if std_error > 0 else (upper - lower) / _STD_ERRORS_PER_INTERVAL
    scale = min([scale, *(error for error in neighbor_errors if error >= scale / _MAX_PRECISION_RATIO > 0)])
    estimate_text, error_text, lower_text, upper_text = format_to_precision([estimate, std_error, lower, upper], scale)
    return EstimateCells(
        estimate=estimate_text,
        std_error=error_text,
        df=format_degrees_of_freedom(df),
        lower=lower_text,
        upper=upper_text,
        p_value=format_p_value(p_value),
    )


def _select_displayed_rows(row_count: int, max_rows: int | None) -> Sequence[int]:
    """Select all row indices, or only the first and last ones if there are more than `max_rows`."""
    if max_rows is None or row_count <= max_rows:
        return range(row_count)
    return [*range(max_rows // 2), *range(row_count - max_rows // 2, row_count)]


def _format_footnotes(report: EstimateReport) -> list[str]:
    """Format the method, the counts of used and dropped rows, the fit's description and the notes."""
    dropped = "".join(f"; {count:,} dropped for {reason}" for reason, count in report.dropped_counts.items())
    row_summary = f"{format_count(report.n, 'row')} used{dropped}."
    return [
        format_method_footnote(report.method),
        *format_hypothesis_footnotes(report),
        row_summary,
        *report.facts,
        *format_note_footnotes(report.notes),
    ]


def format_method_footnote(method: str) -> str:
    """Format the description of a method as a footnote."""
    return f"Method: {method}."


def format_note_footnotes(notes: Sequence[str]) -> list[str]:
    """Format diagnostic messages as footnotes."""
    return [f"Note: {note}" for note in notes]


def format_hypothesis_footnotes(report: EstimateReport) -> list[str]:
    """Return a footnote on the side and the null value, unless both are the defaults."""
    sentences = [] if report.side == "both" else [f"One-sided {report.side} bound."]
    if report.null is not None and (sentences or report.null):
        alternative = {"both": "any other value", "lower": "greater values", "upper": "smaller values"}[report.side]
        sentences.append(f"The p value tests {report.null:zg} against {alternative}.")
    return [" ".join(sentences)] if sentences else []


def format_estimate_report(report: EstimateReport, max_rows: int | None = None) -> FormattedTable:
    """Format a table of estimates with at most `max_rows` rows, omitting the columns that do not apply."""
    row_count = report.values.shape[1]
    level = format_percentage(report.level)
    is_displayed = {
        "estimate": True,
        "std error": True,
        "df": np.isfinite(report.value_columns.df).any(),
        f"{level} lower": report.side != "upper",
        f"{level} upper": report.side != "lower",
        "p value": report.null is not None,
    }
    body = [
        [
            *(str(labels[row]) for labels in report.labels.values()),
            *([] if report.group_sizes is None else [f"{report.group_sizes[row]:,}"]),
            *itertools.compress(format_estimate_cells(report, row), is_displayed.values()),
        ]
        for row in _select_displayed_rows(row_count, max_rows)
    ]
    size_header = [] if report.group_sizes is None else ["n"]
    return FormattedTable(
        title=report.title,
        header=[*report.labels, *size_header, *itertools.compress(is_displayed, is_displayed.values())],
        body=body,
        label_column_count=len(report.labels),
        footnotes=_format_footnotes(report),
        omitted_row_count=row_count - len(body),
    )


def format_simulation_report(report: SimulationReport, max_rows: int | None = None) -> FormattedTable:
    """Format a table of simulation summaries with at most `max_rows` rows."""
    row_count = len(report.labels["term"])
    body = []
    for row in _select_displayed_rows(row_count, max_rows):
        summary = {name: float(values[row]) for name, values in report.summaries.items()}
        body.append(
            [
                *(str(labels[row]) for labels in report.labels.values()),
                *format_to_precision(
                    [summary[name] for name in ("truth", "bias", "sd", "std_error", "width")], summary["sd"]
                ),
                f"{summary['coverage']:.1%} ± {100 * summary['coverage_error']:.2f}",
                f"{summary['below']:.1%}",
                f"{summary['above']:.1%}",
                f"{summary['failed']:,.0f}",
            ]
        )
    description = (
        f"{format_count(report.replication_count, 'universe')}. The intervals are at {format_percentage(report.level)}."
    )
    return FormattedTable(
        title=report.title,
        header=[*report.labels, "truth", "bias", "sd", "mean se", "width", "coverage", "below", "above", "failed"],
        body=body,
        label_column_count=len(report.labels),
        footnotes=[format_method_footnote(report.method), description, *format_note_footnotes(report.notes)],
        omitted_row_count=row_count - len(body),
    )


def format_wald_test_report(report: WaldTestReport) -> FormattedTable:
    """Format a joint test as a table with one row."""
    cells = [
        f"{report.statistic:,.4g}",
        str(report.restrictions),
        format_degrees_of_freedom(report.df),
        format_p_value(report.p_value),
    ]
    return FormattedTable(
        title=f"Joint test: {'; '.join(report.hypotheses)}",
        header=["F", "restrictions", "df", "p value"],
        body=[cells],
        footnotes=[format_method_footnote(report.method), *format_note_footnotes(report.notes)],
    )
