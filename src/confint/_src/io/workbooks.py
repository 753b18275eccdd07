"""A sheet of an Excel or OpenDocument workbook."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import polars as pl

from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_list,
    format_unknown_name,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.base.warning_filters import ignore_warnings
from confint._src.io.fields import CsvDialect, format_option
from confint._src.io.grids import build_header
from confint._src.io.scanning import Batch

try:
    import python_calamine as calamine
except ImportError:
    raise UnsupportedOptionError(
        "Reading a workbook requires python-calamine, which is not installed. Run: pip install python-calamine openpyxl"
    ) from None

_SNIFFED_ROW_COUNT = 50

Cells = list[list[Any]]  # rows from A1 on, with "" in empty and error cells


class WorkbookSheet:
    """A column of numeric cells is read as numbers. Any other is read as text, and follows the rules of a CSV file."""

    estimated_row_count = 0.0

    def __init__(self, path: str, sheet: str | None, dialect: CsvDialect, skip: int | None) -> None:
        """Load the worksheet and locate its header row and columns."""
        self.source_name = format_value(path)
        self.dialect = replace(dialect, separator="\t")
        try:
            with calamine.load_workbook(path) as workbook:
                worksheet = _select_worksheet(
                    workbook, sheet, self.source_name, load_merged_cells=not _is_open_document(path)
                )
                cells = worksheet.to_python(skip_empty_area=False)
                merged_ranges = _read_merged_ranges(worksheet, path)
        except (calamine.CalamineError, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InvalidInputError(f"Cannot read {self.source_name} as a workbook: {cause}. Save it again.") from None
        header_index = _find_header(cells, skip or 0, self.source_name) if skip is None or skip >= len(cells) else skip
        _fill_merged_cells(cells, merged_ranges, header_index)
        column_indices = _find_table_columns(cells[header_index:])
        self.header = build_header([self._format_cell(cells[header_index][index]) for index in column_indices])
        rows = cells[header_index + 1 :]
        if len(column_indices) > 1:  # in a single column, blank rows are its missing values
            table_span = slice(column_indices[0], column_indices[-1] + 1)
            rows = [row for row in rows if not all(map(_is_blank, row[table_span]))]
        self.columns = [[row[index] for row in rows] for index in column_indices]
        self.uncalculated_cells = {
            self.header[column_indices.index(column_index)]: reference
            for column_index, reference in _find_uncalculated_formulas(path, worksheet.name).items()
            if column_index in column_indices
        }

    def iterate_batches(
        self, numbers: Sequence[str], labels: Sequence[str], float_columns: Sequence[str]
    ) -> Iterator[Batch]:
        """Yield the whole sheet as one batch, as text except for the all-numeric columns of `float_columns`."""
        for name in (*numbers, *labels):
            self._check_column(name)
        numeric_columns = {name: self._read_column(name, as_numbers=name in float_columns) for name in numbers}
        yield Batch(numeric_columns, {name: self._read_column(name, as_numbers=False) for name in labels})

    def scan_text(self) -> pl.LazyFrame:
        """Scan every column as text."""
        return self._text.lazy()

    def may_contain(self, words: Sequence[str], rows: slice) -> bool:
        """Return whether the text cells of `rows` contain any of the lowercase `words`."""
        text = "\n".join(cell for cells in self.columns for cell in cells[rows] if isinstance(cell, str)).lower()
        return any(word in text for word in words)

    @cached_property
    def _text(self) -> pl.DataFrame:
        """All columns as text, named by their index."""
        return pl.DataFrame({str(index): self._format_cells(cells) for index, cells in enumerate(self.columns)})

    def _check_column(self, name: str) -> None:
        """Reject a column that has uncalculated formulas, or mixes dates with numbers."""
        if name in self.uncalculated_cells:
            raise InvalidInputError(
                f"Cell {self.uncalculated_cells[name]} of {self.source_name}, in column {format_value(name)}, contains "
                "a formula that was saved without being calculated. Open the workbook in a spreadsheet application, "
                "recalculate it and save it."
            )
        cells = self.columns[self.header.index(name)]
        cell_types = set(map(type, cells))
        if cell_types & {datetime.date, datetime.datetime} and cell_types & {int, float}:
            example = next(cell for cell in cells if isinstance(cell, int | float))
            raise InvalidInputError(
                f"Column {format_value(name)} of {self.source_name} mixes dates with numbers such as {example:g}. Give "
                "all its cells one format."
            )

    def _read_column(self, name: str, *, as_numbers: bool) -> pl.Series:
        """Read a column as floats if `as_numbers` is true and all its cells are numeric, else as text."""
        cells = self.columns[self.header.index(name)]
        numbers = _read_numeric_cells(cells) if as_numbers else None
        return self._format_cells(cells) if numbers is None else numbers

    def _format_cells(self, cells: Sequence[Any]) -> pl.Series:
        """Format a column's cells as a CSV file would have them."""
        numbers = _read_numeric_cells(cells)
        if numbers is None:
            return pl.Series(list(map(self._format_cell, cells)), dtype=pl.String)
        text = numbers.cast(pl.String).str.strip_suffix(".0")
        return text.str.replace(".", self.dialect.decimal or ".", literal=True)

    def _format_cell(self, cell: Any) -> str:
        """Write a cell as a CSV file would have it, with all its digits."""
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0").replace(".", self.dialect.decimal or ".")
        if isinstance(cell, datetime.timedelta):
            minutes, seconds = divmod(cell.total_seconds(), 60)
            return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
        text = str(cell)
        return text.removesuffix(" 00:00:00") if text[:1].isdigit() else text


def _read_numeric_cells(cells: Sequence[Any]) -> pl.Series | None:
    """Return the cells as numbers, or None if some cell holds anything else."""
    values = [None if cell == "" else cell for cell in cells]
    is_numeric = set(map(type, values)) <= {int, float, type(None)}
    return pl.Series(values, dtype=pl.Float64) if is_numeric else None


def _is_open_document(path: str) -> bool:
    """Return whether `path` names an OpenDocument spreadsheet."""
    return path.lower().endswith(".ods")


def _is_blank(cell: Any) -> bool:
    """Return whether a cell is empty or holds only whitespace."""
    return isinstance(cell, str) and not cell.strip()


def _select_worksheet(workbook: Any, name: str | None, source_name: str, *, load_merged_cells: bool) -> Any:
    """Return the named sheet, or else the only visible one that has cells."""
    if name is not None:
        if name not in workbook.sheet_names:
            raise InvalidInputError(f"In {source_name}: {format_unknown_name('sheet', name, workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells)
    visible_sheets = [
        workbook.get_sheet_by_name(metadata.name, load_merged_cells=load_merged_cells)
        for metadata in workbook.sheets_metadata
        if metadata.visible == calamine.SheetVisibleEnum.Visible and metadata.typ == calamine.SheetTypeEnum.WorkSheet
    ]
    filled_sheets = [sheet for sheet in visible_sheets if sheet.width]
    if not filled_sheets:
        raise InvalidInputError(
            f"{source_name} is empty in all its visible sheets. It needs a header line and rows of data."
        )
    if len(filled_sheets) > 1:
        names = [sheet.name for sheet in filled_sheets]
        raise InvalidInputError(
            f"{source_name} has several sheets ({format_list(names)}). Select one with "
            f"{format_option('sheet', names[0])}."
        )
    return filled_sheets[0]


def _read_merged_ranges(worksheet: Any, path: str) -> list[Any]:
    """Return the merged cell ranges. Reject an OpenDocument file that has cells merged across rows."""
    if not _is_open_document(path):
        return list(worksheet.merged_cell_ranges or ())
    with zipfile.ZipFile(path) as archive:  # the reader has no ranges for this format
        if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
            raise InvalidInputError(
                f"{format_value(path)} has cells that are merged across rows. Save it as .xlsx, or unmerge them."
            )
    return []


def _fill_merged_cells(cells: Cells, merged_ranges: list[Any], header_index: int) -> None:
    """Copy the value of a range that is merged across data rows, which only its first cell holds, to each row."""
    for (first_row, column_index), (last_row, _) in merged_ranges:
        if first_row > header_index and column_index < len(cells[0]):
            for row in cells[first_row + 1 : last_row + 1]:
                row[column_index] = cells[first_row][column_index]


def _find_header(cells: Cells, skip: int, source_name: str) -> int:
    """Find the first row that fills most of the table's width. A title fills few cells."""
    filled_rows = ((index, [not _is_blank(cell) for cell in cells[index]]) for index in range(skip, len(cells)))
    is_filled = dict(itertools.islice((row for row in filled_rows if any(row[1])), _SNIFFED_ROW_COUNT))
    if not is_filled:
        raise InvalidInputError(f"{source_name} is empty. It needs a header line and rows of data.")
    # The table is the block of adjoining columns that has the most cells. Notes stand beyond an empty column.
    cell_counts = [sum(column) for column in zip(*is_filled.values(), strict=True)]
    blocks = [
        list(block) for _, block in itertools.groupby(range(len(cell_counts)), lambda index: cell_counts[index] > 0)
    ]
    table_columns = max(blocks, key=lambda block: sum(cell_counts[index] for index in block))
    widths = {index: sum(row[column] for column in table_columns) for index, row in is_filled.items()}
    table_width = max(widths.values())
    min_width = min(table_width, max(2, table_width // 2 + 1))
    return next(index for index, width in widths.items() if width >= min_width)


def _find_table_columns(rows: Cells) -> list[int]:
    """Find the columns from the header row's first name to its last, and filled ones that adjoin them.

    Notes and statistics beside the table have no name, and an empty column sets them apart.
    """
    is_filled = [not all(_is_blank(row[index]) for row in rows) for index in range(len(rows[0]))]
    named_indices = [index for index, cell in enumerate(rows[0]) if not _is_blank(cell)] or [0]
    first = named_indices[0]
    last = named_indices[-1]
    while first > 0 and is_filled[first - 1]:
        first -= 1
    while last + 1 < len(is_filled) and is_filled[last + 1]:
        last += 1
    return [index for index in range(first, last + 1) if is_filled[index]]


def _find_uncalculated_formulas(path: str, sheet_name: str) -> dict[int, str]:
    """Find a cell in each column whose formulas all hold 0, which programs such as XlsxWriter save for no result."""
    if not path.lower().endswith((".xlsx", ".xlsm")):
        return {}
    with zipfile.ZipFile(path) as archive:
        xml_names = [name for name in archive.namelist() if name.endswith(".xml")]
        workbook_documents = (archive.read(name) for name in xml_names if name.endswith("workbook.xml"))
        if not any(re.search(rb'fullCalcOnLoad="(1|true)"', document) for document in workbook_documents):
            return {}
        if not any(
            re.search(rb"f>\s*<(\w+:)?v>0</", archive.read(name)) for name in xml_names if "worksheets/" in name
        ):
            return {}
    import openpyxl

    references: dict[int, str] = {}
    calculated_columns = set()
    with (
        ignore_warnings(),
        closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as values,
    ):
        for formula_row, value_row in zip(formulas[sheet_name].rows, values[sheet_name].values, strict=True):
            for cell, value in zip(formula_row, value_row, strict=True):
                if cell.data_type == "f" and value == 0:
                    references.setdefault(cell.column - 1, cell.coordinate)
                elif cell.data_type == "f" and value is not None:
                    calculated_columns.add(cell.column - 1)
    return {index: reference for index, reference in references.items() if index not in calculated_columns}
