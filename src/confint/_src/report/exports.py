"""Machine-readable exports of a result at full precision: data frames, JSON and CSV."""

import csv
import io
import json
import math
from typing import Any

import numpy as np

from confint._src.report.records import EstimateReport, SimulationReport
from confint._src.report.text import escape_control_characters

_FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one of these


def to_frame(report: EstimateReport | SimulationReport, library: str, index: Any) -> Any:
    """Copy `report` to a frame of `library`: "polars", "pyarrow", or otherwise pandas, which alone uses `index`."""
    columns = {
        name: column.copy() if isinstance(column, np.ndarray) else list(column)
        for name, column in report.columns.items()
    }
    if library == "polars":
        import polars as pl

        return pl.DataFrame(columns)
    if library == "pyarrow":
        import pyarrow as pa

        return pa.table(columns)
    import pandas as pd

    return pd.DataFrame(columns, index=index)


def _build_records(report: EstimateReport | SimulationReport) -> list[tuple[Any, ...]]:
    """Transpose the columns of `report` to rows of Python values."""
    columns = (column.tolist() if isinstance(column, np.ndarray) else column for column in report.columns.values())
    return list(zip(*columns, strict=True))


def to_json(report: EstimateReport | SimulationReport) -> str:
    """Serialize `report` as strict JSON, in which NaN and the infinities become null."""
    rows = [
        [None if isinstance(value, float) and not math.isfinite(value) else value for value in record]
        for record in _build_records(report)
    ]
    content: dict[str, Any] = {
        "estimates": [dict(zip(report.columns, row, strict=True)) for row in rows],
        "level": report.level,
        "n": report.n,
        "method": report.method,
        "notes": report.notes,
        "title": report.title,
    }
    if isinstance(report, EstimateReport):
        content["dropped"] = report.dropped_counts
    return json.dumps(content, indent=2, allow_nan=False, default=str)


def _format_csv_field(value: Any) -> Any:
    """Replace NaN by "", and prefix an apostrophe to a label that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return "" if value != value else value
    return (
        f"'{escape_control_characters(value)}"
        if value.lstrip().startswith(_FORMULA_PREFIXES)
        else escape_control_characters(value)
    )


def to_csv(report: EstimateReport | SimulationReport) -> str:
    """Serialize `report` as CSV, with a header row and no final newline."""
    buffer = io.StringIO()
    rows = [report.columns, *_build_records(report)]
    csv.writer(buffer, lineterminator="\n").writerows(map(_format_csv_field, row) for row in rows)
    return buffer.getvalue().removesuffix("\n")
