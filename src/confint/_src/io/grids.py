"""The interface of one file whose fields have no declared type: delimited text, or a sheet of a workbook."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import polars as pl

from confint._src.io.fields import CsvDialect
from confint._src.io.scanning import Batch

UNNAMED_FIRST_COLUMN = "column 1"


class UntypedFile(Protocol):
    """A text file or a worksheet.

    Attributes:
        source_name: The file's name in error messages.
        header: The column names.
        dialect: How the file formats its values.
        estimated_row_count: An estimate from the file size, or 0 if there is none.
    """

    source_name: str
    header: list[str]
    dialect: CsvDialect
    estimated_row_count: float

    def iterate_batches(
        self, numbers: Sequence[str], labels: Sequence[str], float_columns: Sequence[str]
    ) -> Iterator[Batch]:
        """Read these columns as text, except those of `float_columns` that hold only numbers in this file."""

    def scan_text(self) -> pl.LazyFrame:
        """Scan every column as text, with the rows of `iterate_batches`."""

    def may_contain(self, words: Sequence[str], rows: slice) -> bool:
        """Return False if a fast check shows that these first or last rows contain none of the lowercase `words`."""


def build_header(names: Sequence[str | None]) -> list[str]:
    """Trim the column names, and name each blank one by its position."""
    return [(name or "").strip() or f"column {index + 1}" for index, name in enumerate(names)]
