"""Detection of the total, subtotal and average rows of spreadsheets, which would otherwise count as data.

A label alone proves nothing, as a company may be called Total. So a labelled row is rejected only if some column
confirms the label. Without a known label, the first or last row is rejected if it is a sum beyond coincidence.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from confint._src.base.errors import (
    InvalidInputError,
    format_value,
)
from confint._src.io.grids import UntypedFile
from confint._src.io.scanning import Batch, iterate_query_batches

_TOTAL_WORDS = (
    "total totals totale totalt totalen totaal subtotal sum summe summa somme suma all overall gesamt insgesamt "
    "gesamtsumme gesamtergebnis ergebnis razem итого всего 合计 合計 总计 総計"
)
_MEAN_WORDS = "mean average avg mittelwert durchschnitt moyenne promedio"
_SUMMARY_WORDS = f"{_TOTAL_WORDS} {_MEAN_WORDS}".split()
_SUMMARY_PATTERN = re.compile(rf"(?i)\b({'|'.join(_SUMMARY_WORDS)})\b")
_MAX_LABEL_WORD_COUNT = 4
_HEAD_ROW_COUNT = 1_000  # in which to look for the first subtotal
_TAIL_ROW_COUNT = 10  # in which to look for a total, as notes may follow it
# Relative differences between a total and the sum of its summands.
_EXACT_TOLERANCE = 1e-9
_ROUNDED_TOLERANCE = 1e-3
_LOOSE_TOLERANCE = 0.05
# Thresholds that make a coincidental match unlikely. Terms are the nonzero values in a sum.
_MIN_EXACT_TERMS = 3
_MIN_INTERIOR_TERMS = 4
_MIN_TERMS_WITH_SUBTOTALS = 6  # two subtotals of two values each
_MIN_ROUNDED_TERMS = 12
_MIN_ROUNDED_RATIO = 3  # of the total to its largest term
_MIN_DISTINCTIVE_INTEGER = 100
_MAX_SHEET_ROWS = 2**20  # a longer file is no spreadsheet's, and is checked only for labelled rows


@dataclass(frozen=True)
class _ColumnTotals:
    """Running totals of the values in one column that a summary row could summarize."""

    total: float = 0.0
    count: int = 0
    nonzero_count: int = 0
    largest: float = 0.0  # in magnitude

    def add_values(self, values: pl.Series) -> "_ColumnTotals":
        """Return the totals after adding the finite `values`."""
        values = values.filter(values.is_finite())
        return _ColumnTotals(
            total=self.total + float(values.sum()),
            count=self.count + len(values),
            nonzero_count=self.nonzero_count + int((values != 0).sum()),
            largest=max(self.largest, float(values.abs().max() or 0)),  # type: ignore[arg-type]
        )

    def matches_sum(self, value: float, tolerance: float) -> bool:
        """Return whether `value` is nonzero and equals the sum, within the relative `tolerance`."""
        return value != 0 and abs(self.total - value) <= tolerance * abs(value)

    def matches_exact_total(self, value: float) -> bool:
        """Return whether `value` is, beyond coincidence, the total or (if there are subtotals) half of it."""
        is_distinctive = (
            _has_several_digits(value) and self.nonzero_count >= _MIN_EXACT_TERMS and abs(value) > self.largest
        )
        is_half = self.nonzero_count >= _MIN_TERMS_WITH_SUBTOTALS and self.matches_sum(2 * value, _EXACT_TOLERANCE)
        return is_distinctive and (is_half or self.matches_sum(value, _EXACT_TOLERANCE))

    def matches_labelled_total(self, value: float, *, is_at_edge: bool) -> bool:
        """Return whether `value`, in a row with a summary label, is the total. See `_Candidate` for `is_at_edge`."""
        if abs(value) <= self.largest:  # as when the summands have both signs
            return (
                is_at_edge
                and not value.is_integer()
                and self.nonzero_count >= 2
                and self.matches_sum(value, _EXACT_TOLERANCE)
            )
        if is_at_edge:
            return self.matches_sum(value, _LOOSE_TOLERANCE) or self.matches_exact_total(value)
        is_distinctive = _has_several_digits(value) or (
            self.nonzero_count >= _MIN_INTERIOR_TERMS and abs(value) > 2 * self.largest
        )
        return is_distinctive and self.matches_sum(value, _EXACT_TOLERANCE)

    def matches_unlabelled_total(self, value: float) -> bool:
        """Return whether `value` is the total beyond coincidence, without the evidence of a label."""
        has_many_terms = self.nonzero_count >= _MIN_ROUNDED_TERMS and abs(value) >= _MIN_ROUNDED_RATIO * self.largest
        return (has_many_terms and self.matches_sum(value, _ROUNDED_TOLERANCE)) or self.matches_exact_total(value)

    def matches_mean(self, value: float) -> bool:
        """Return whether `value` is the mean to its last decimal. A whole number may be so by chance."""
        if self.count < 2 or value.is_integer() or abs(value) == self.largest:
            return False
        decimal_count = len(f"{value:.9f}".rstrip("0").partition(".")[2])
        return abs(self.total / self.count - value) <= 0.5 * 10.0**-decimal_count


def _has_several_digits(value: float) -> bool:
    """Return whether `value` has enough digits to make a coincidental match unlikely."""
    return abs(value) >= _MIN_DISTINCTIVE_INTEGER or not value.is_integer()


class _Candidate(NamedTuple):
    """A row with a summary label."""

    row_index: int
    label: str
    summarized_rows: range  # the rows that it could summarize
    is_unique: bool  # no other row has the label, as it would if that were a category
    is_at_edge: bool  # it is unique and among the first or last rows, so that a rough total is sufficient evidence


@dataclass
class _ColumnScan:
    """The first and last value of a column, and the values between them."""

    end_values: list[float]
    interior_totals: _ColumnTotals


class SummaryRowCheck:
    """Detects summary rows in one file, from its batches as they are read."""

    def __init__(self, file: UntypedFile, label_columns: Sequence[str]) -> None:
        """Start the check. `label_columns` are the columns in use as groups or categories."""
        self.file = file
        self.label_columns = label_columns
        self.row_count = 0
        self.scans: dict[str, _ColumnScan] = {}

    def add_batch(self, batch: Batch) -> None:
        """Add a batch's float columns to the running totals."""
        first_row = self.row_count
        self.row_count += batch.row_count
        for name, column in batch.numbers.items():
            if column.dtype.is_float() and first_row < _MAX_SHEET_ROWS:
                scan = self.scans.setdefault(name, _ColumnScan([], _ColumnTotals()))
                values = pl.concat([pl.Series(scan.end_values, dtype=column.dtype), column.filter(column.is_finite())])
                scan.end_values = values.to_list() if len(values) <= 2 else [values[0], values[-1]]
                scan.interior_totals = scan.interior_totals.add_values(values[1:-1])

    def check_file(self) -> None:
        """Raise an error if a row summarizes others. Call it after the last batch."""
        head_labels = []
        if self.file.may_contain(_SUMMARY_WORDS, slice(_HEAD_ROW_COUNT)):
            head_labels = self._check_first_rows()
        if self.file.may_contain(_SUMMARY_WORDS, slice(-_TAIL_ROW_COUNT, None)):
            self._check_last_rows(head_labels)
        for name, scan in self.scans.items() if self.row_count <= _MAX_SHEET_ROWS else ():
            for position, value, other_value in zip(
                ("first", "last"), scan.end_values, scan.end_values[::-1], strict=False
            ):
                if scan.interior_totals.add_values(pl.Series([other_value])).matches_unlabelled_total(value):
                    raise InvalidInputError(
                        f"The {position} value of {format_value(name)} in {self.file.source_name}, {value:g}, is the "
                        "sum of the others. If that row is a total, delete it. Otherwise load the file into a frame."
                    )

    def _check_first_rows(self) -> list[str]:
        """Check the first labelled rows, and return the summary labels that precede the last rows."""
        head = self.file.scan_text().head(_HEAD_ROW_COUNT).collect()
        labelled = self._find_labelled_rows(head)
        if labelled.is_empty():
            return []
        indices = labelled["index"].to_list()
        labels = labelled["label"].to_list()
        is_unique = labels.count(labels[0]) == 1
        if indices[0] > 0:
            self._check_row(head, _Candidate(indices[0], labels[0], range(indices[0]), is_unique, is_at_edge=False))
        else:
            self._check_row(head, _Candidate(0, labels[0], range(1, self.row_count), is_unique, is_at_edge=is_unique))
            for start, stop, label in zip(indices, indices[1:3], labels, strict=False):  # subtotals above their rows
                self._check_row(head, _Candidate(start, label, range(start + 1, stop), False, is_at_edge=False))
        if not is_unique and len(head) == self.row_count:
            self._check_total_level(head, labelled.filter(pl.col("label") == labels[0]))
        return [label for index, label in labelled.rows() if index < self.row_count - _TAIL_ROW_COUNT]

    def _check_total_level(self, rows: pl.DataFrame, labelled: pl.DataFrame) -> None:
        """Reject a level such as Total in long data, if its rows together add up to all the others."""
        numbers = rows.select(self.file.dialect.parse_numbers(pl.all()))
        is_labelled = pl.int_range(len(rows), eager=True).is_in(labelled["index"].to_list())
        for name, column in zip(self.file.header, numbers, strict=True):
            total = float(column.filter(is_labelled).sum())
            totals = _ColumnTotals().add_values(column.filter(~is_labelled))
            if (
                _has_several_digits(total)
                and totals.count > len(labelled)
                and totals.matches_sum(total, _EXACT_TOLERANCE)
            ):
                raise self._build_error(labelled["index"][0], labelled["label"][0], name, "sum")

    def _check_last_rows(self, earlier_labels: list[str]) -> None:
        """Check the first and the last labelled row among the file's last rows."""
        tail = self.file.scan_text().tail(_TAIL_ROW_COUNT).collect(engine="streaming")
        labelled = self._find_labelled_rows(tail)
        labels = [*earlier_labels, *labelled["label"]]
        for index, label in labelled.head(1).rows() + labelled.slice(1).tail(1).rows():
            row_index = self.row_count - len(tail) + index
            is_unique = labels.count(label) == 1
            candidate = _Candidate(row_index, label, range(row_index), is_unique, is_at_edge=is_unique)
            self._check_row(tail, candidate, first_index=row_index - index)

    def _find_labelled_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the index and label of each row with a summary word, unless that is a repeated level in use."""
        fields = rows.with_row_index("index").unpivot(index="index", variable_name="column", value_name="label")
        label = pl.col("label")
        columns_in_use = [rows.columns[self.file.header.index(name)] for name in self.label_columns]
        is_level = pl.col("column").is_in(columns_in_use) & label.is_duplicated()
        candidates = fields.filter(label.str.to_lowercase().str.contains_any(_SUMMARY_WORDS))
        is_match = [
            len(text.split()) <= _MAX_LABEL_WORD_COUNT and bool(_SUMMARY_PATTERN.search(text))
            for text in candidates["label"]
        ]
        if not any(is_match):
            return candidates.clear()
        matches = candidates.filter(pl.Series(is_match))
        return matches.filter(~is_level).select("index", "label").unique("index", keep="first").sort("index")

    def _check_row(self, rows: pl.DataFrame, candidate: _Candidate, first_index: int = 0) -> None:
        """Raise an error if a number in the candidate's row summarizes its column. `rows` start at `first_index`."""
        numbers = self.file.dialect.parse_numbers(pl.all())
        row = rows.select(numbers).row(candidate.row_index - first_index, named=True)
        values = {name: value for name, value in row.items() if value}
        if not values or len(candidate.summarized_rows) < 2:
            return
        totals = dict.fromkeys(values, _ColumnTotals())
        query = self.file.scan_text().slice(candidate.summarized_rows.start, len(candidate.summarized_rows))
        for frame in iterate_query_batches(query.select(*values).select(numbers), len(values)):
            totals = {name: totals[name].add_values(frame[name]) for name in values}
        words = candidate.label.lower().split()
        is_mean_label = any(word in _MEAN_WORDS.split() for word in words)
        may_be_mean = candidate.is_unique and (is_mean_label or len(words) == 1)  # a pivot table's All is a mean
        for name, value in values.items():
            column_name = self.file.header[rows.columns.index(name)]
            if not is_mean_label and totals[name].matches_labelled_total(value, is_at_edge=candidate.is_at_edge):
                raise self._build_error(candidate.row_index, candidate.label, column_name, "sum")
            if may_be_mean and totals[name].matches_mean(value):
                raise self._build_error(candidate.row_index, candidate.label, column_name, "mean")

    def _build_error(self, row_index: int, label: str, column_name: str, statistic: str) -> InvalidInputError:
        """Build the error for a row whose value in `column_name` is the `statistic` of other rows."""
        position = {0: "The first row", self.row_count - 1: "The last row"}.get(
            row_index, f"Data row {row_index + 1:,}"
        )
        return InvalidInputError(
            f"{position} of {self.file.source_name} is labelled {format_value(label)}, and its "
            f"{format_value(column_name)} is the {statistic} of other rows. Delete the totals and averages, or they "
            "would count as data. If it is data, load the file into a frame."
        )
