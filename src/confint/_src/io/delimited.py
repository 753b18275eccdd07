"""Reading a delimited text file: detection of its separator and header, and validation of its rows."""

import contextlib
import csv
import mmap
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, Any

import polars as pl

from confint._src.base.errors import (
    InvalidInputError,
    format_count,
    format_value,
)
from confint._src.io.fields import LITERAL_NA, CsvDialect, format_option, has_decimal_comma_field
from confint._src.io.grids import build_header
from confint._src.io.scanning import Batch, SchemaChangedError, iterate_query_batches

FileSource = str | bytes | IO[bytes]
# Polars has no error type for this. The text only selects among the diagnoses of a read that has already failed.
_POLARS_QUOTED_FIELD_ERROR = 'could not parse `"'
_QUOTED_PATTERN = '"[^"]*"'
_MAX_SNIFFED_FIELD_LENGTH = 10_000  # far below the limit of the csv module, which is a global setting
_MAX_FIELD_BYTES = 100  # on average, in the last rows
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")  # gzip and Zstandard
_CANDIDATE_SEPARATORS = ",;\t|"
_SNIFFED_LINE_COUNT = 50
_FLOAT_SAMPLE_ROW_COUNT = 1000  # rows that decide whether Polars parses a column as floats
_NA_SAMPLE_ROW_COUNT = 100  # values that decide whether NA can be a label
_RECORD_SIZE_FACTOR = 4  # memory of a raw text field, relative to a number
_FIRST_LINE_HEADER_BONUS = 1.5  # in rows with a consistent field count


class DelimitedFile:
    """A CSV file, or a text file with another separator.

    Attributes:
        line_terminator: The character that ends a line.
        skip: The number of lines above the header.
        parses_floats: Whether Polars parses numeric columns while reading, which is faster.
    """

    def __init__(self, source: FileSource, source_name: str, dialect: CsvDialect, skip: int | None) -> None:
        """Read the first lines. Detect the separator if `dialect` has none, and the header if `skip` is None."""
        self.source = source
        self.source_name = source_name
        first_line = skip or 0
        self.line_terminator = "\n"
        lines = _read_first_lines(source, "\n", first_line + _SNIFFED_LINE_COUNT)
        if lines and "\r" in re.sub(_QUOTED_PATTERN, "", lines[0] or "").partition('"')[0].strip():
            self.line_terminator = "\r"
            lines = _read_first_lines(source, "\r", first_line + _SNIFFED_LINE_COUNT)
        if 0 < len(lines) <= first_line:
            raise InvalidInputError(
                f"skip={first_line} skips all of {source_name}, which has {format_count(len(lines), 'line')}. Pass the "
                "number of lines above the header."
            )

        separators = dialect.separator or _CANDIDATE_SEPARATORS
        separator, header_index = _detect_separator_and_header(lines[first_line:], source_name, separators)
        self.separator = dialect.separator or separator
        self.skip = header_index if skip is None else skip
        rows = csv.reader((line + "\n" for line in _sanitize_lines(lines)[self.skip :]), delimiter=self.separator)
        self.header = build_header(next(rows) or [""])
        may_use_decimal_comma = self.separator == ";" or has_decimal_comma_field(field for row in rows for field in row)
        self.dialect = CsvDialect(self.separator, dialect.decimal, dialect.missing, may_use_decimal_comma)

        data_lines = lines[self.skip + 1 :]
        mean_length = sum(len(line or "") + 1 for line in data_lines) / max(len(data_lines), 1)
        can_estimate = isinstance(source, str) and mean_length
        self.estimated_row_count = os.path.getsize(str(source)) / mean_length if can_estimate else 0.0
        # Polars can parse the numbers only if they have a single possible format.
        self.parses_floats = not may_use_decimal_comma and dialect.decimal != "," and not dialect.custom_missing_markers

    def _scan_all_rows(self, numeric_indices: Sequence[int] = ()) -> pl.LazyFrame:
        """Scan the rows below the header, with the columns at `numeric_indices` as floats and the others as text."""
        schema = {
            str(index): pl.Float64 if index in numeric_indices else pl.String for index in range(len(self.header))
        }
        options: dict[str, Any] = {
            "separator": self.separator,
            "eol_char": self.line_terminator,
            "skip_lines": self.skip,
        }
        column_options: dict[str, Any] = {"new_columns": list(schema), "schema_overrides": list(schema.values())}
        null_values = {str(index): "NA" for index in numeric_indices if self._is_interior_column(index)} or None
        return pl.scan_csv(
            self.source, infer_schema=False, glob=False, null_values=null_values, **options, **column_options
        )

    def _is_interior_column(self, index: int) -> bool:
        """Return whether a column is neither the first nor the last.

        Only there may Polars read NA as null: in the first or last column, null suggests a blank or a short row.
        """
        return 0 < index < len(self.header) - 1

    def _scan_data_rows(self, numeric_indices: Sequence[int] = ()) -> pl.LazyFrame:
        """Scan the rows without the blank ones, except in a single column, where they are its missing values."""
        if len(self.header) == 1:
            return self._scan_all_rows(numeric_indices)
        is_first_filled = (
            pl.nth(0).is_not_null() if 0 in numeric_indices else pl.nth(0).str.strip_chars().fill_null("") != ""
        )
        are_others_filled = (pl.nth(index).is_not_null() for index in range(1, len(self.header)))
        return self._scan_all_rows(numeric_indices).filter(pl.any_horizontal(is_first_filled, *are_others_filled))

    def _find_numeric_columns(self, names: Sequence[str]) -> list[int]:
        """Return the indices of those of `names` whose first rows are all numbers."""
        head = self._scan_all_rows().head(_FLOAT_SAMPLE_ROW_COUNT).collect() if names else pl.DataFrame()
        columns = {index: head.to_series(index) for index in map(self.header.index, names)}
        columns |= {
            index: text.filter(text != "NA") for index, text in columns.items() if self._is_interior_column(index)
        }
        return [
            index for index, text in columns.items() if text.cast(float, strict=False).null_count() == text.null_count()
        ]

    def iterate_batches(
        self, numbers: Sequence[str], labels: Sequence[str], float_columns: Sequence[str]
    ) -> Iterator[Batch]:
        """Yield these columns as text, except those of `float_columns` that hold only numbers.

        A row with the wrong field count is an error, because it would assign values to the wrong columns.
        """
        names = list(dict.fromkeys([*numbers, *labels]))
        may_have_short_rows = False
        numeric_indices = []
        columns = [pl.nth(self.header.index(name)).alias(name) for name in names]
        try:
            numeric_indices = self._find_numeric_columns(
                [name for name in float_columns if name not in labels] if self.parses_floats else []
            )
            query = self._scan_data_rows(numeric_indices).select(*columns, pl.nth(-1).is_null().alias(""))
            pending_na: dict[str, pl.Series] = {}
            for frame in iterate_query_batches(query, len(names)):
                frame = frame.with_columns(self._protect_quoted_na(name, frame[name], pending_na) for name in names)
                may_have_short_rows = may_have_short_rows or frame[""].any()
                yield Batch({name: frame[name] for name in numbers}, {name: frame[name] for name in labels})
        except pl.exceptions.PolarsError as error:
            if numeric_indices:
                self.parses_floats = False
                raise SchemaChangedError from None
            self._check_quotes(is_unclosed=_POLARS_QUOTED_FIELD_ERROR in str(error))
            self._check_field_counts()
            raise
        if (may_have_short_rows and len(self.header) > 1) or self._ends_with_separator():
            self._check_field_counts()

    def scan_text(self) -> pl.LazyFrame:
        """Scan every column as text."""
        return self._scan_data_rows()

    def may_contain(self, words: Sequence[str], rows: slice) -> bool:
        """Return False if a fast check shows that these first or last rows contain none of the lowercase `words`."""
        if self._read_bytes(slice(4)).startswith(_COMPRESSION_SIGNATURES):
            return True
        if rows.stop is None:
            byte_count = _MAX_FIELD_BYTES * len(self.header) * -rows.start
            lines = pl.Series([self._read_bytes(slice(-byte_count, None)).decode(errors="ignore")])
        else:
            lines = _scan_lines(self.source, self.line_terminator).slice(self.skip + 1, rows.stop).collect().to_series()
        return lines.str.to_lowercase().str.contains_any(list(words)).any()

    def _read_bytes(self, span: slice) -> bytes:
        """Read a byte range of the file."""
        with open(self.source, "rb") if isinstance(self.source, str) else contextlib.nullcontext(self.source) as file:
            return file[span] if isinstance(file, bytes) else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)[span]

    def _ends_with_separator(self) -> bool:
        """Return whether the last byte is a separator. Polars ignores an extra empty field at the end of the file."""
        return self._read_bytes(slice(-1, None)) == self.separator.encode()

    def _protect_quoted_na(self, name: str, text: pl.Series, pending: dict[str, pl.Series]) -> pl.Series:
        """Mark the label "NA", which R writes in quotes to tell it from a missing value.

        Args:
            name: The column.
            text: Its next batch, in which Polars has removed the quotes.
            pending: For each column, whether each NA that is still to come is quoted. It is updated.
        """
        if text.dtype != pl.String or "NA" in self.dialect.custom_missing_markers:
            return text
        indices = (text == "NA").arg_true()
        if indices.is_empty():
            return text
        if name not in pending:
            pending[name] = self._find_quoted_na(name)
        is_quoted = pending[name].head(len(indices))
        pending[name] = pending[name].slice(len(indices))
        return text.clone().scatter(indices.filter(is_quoted), LITERAL_NA) if is_quoted.any() else text

    def _find_quoted_na(self, name: str) -> pl.Series:
        """Return, for each NA in a column of labels, whether it is quoted. The result is empty if none can be."""
        index = self.header.index(name)
        lines = _scan_lines(self.source, self.line_terminator).slice(self.skip + 1)
        first_match = lines.filter(pl.nth(0).str.contains('"NA"', literal=True)).head(1).collect(engine="streaming")
        if first_match.is_empty() or self._is_numeric_column(index):
            return pl.Series(dtype=pl.Boolean)
        separator = f"\\x{ord(self.separator):02x}"
        field = f'(?:{_QUOTED_PATTERN}|[^{separator}"])*'
        na_field = pl.col("text").str.extract(f'^(?:{field}{separator}){{{index}}}("NA"|NA)(?:{separator}|\r?$)')
        records = pl.concat(rows.filter(na_field.is_not_null()) for rows in self._iterate_records())
        records = records.filter(pl.col("index") > self.skip + 1)
        quotes_every_field = records["text"].str.contains(f"^(?:(?:{_QUOTED_PATTERN})+(?:{separator}|\r?$))+$")
        if len(records) and quotes_every_field.all() and not self.dialect.custom_missing_markers:
            raise InvalidInputError(
                f'Column {format_value(name)} of {self.source_name} contains "NA", and every field is quoted, so '
                "that could be a label or a missing value. For a missing value, pass "
                f"{format_option('missing', 'NA')}; for a label, missing=''."
            )
        return records.select(na_field == '"NA"').to_series()

    def _is_numeric_column(self, index: int) -> bool:
        """Return whether the first values of a column other than NA are numbers, so that NA is no label there."""
        values = (
            self._scan_all_rows()
            .select(pl.nth(index))
            .filter(pl.nth(0) != "NA")
            .filter(pl.nth(0) != "")
            .head(_NA_SAMPLE_ROW_COUNT)
        )
        is_number = self.dialect.parse_numbers(pl.nth(0)).is_not_null()
        is_boolean = pl.nth(0).str.to_lowercase().is_in(["true", "false"])
        return bool(values.select((is_number | is_boolean).all()).collect(engine="streaming").item())

    def _check_quotes(self, is_unclosed: bool) -> None:
        """Diagnose a failed read: raise if a line has a quote inside a field, such as an inch mark, or an open one."""
        lines = _scan_lines(self.source, self.line_terminator).with_row_index(offset=1).slice(self.skip)
        unbalanced_lines = lines.filter(pl.nth(1).str.count_matches('"', literal=True) % 2 == 1)
        field_character = f'[^\\x{ord(self.separator):02x}"]'
        for line_number, text in unbalanced_lines.head(1).collect(engine="streaming").rows():
            if re.search(f'{field_character}"', re.sub(f"(?<!{field_character})({_QUOTED_PATTERN})+", "", text)):
                raise InvalidInputError(
                    f"Line {line_number:,} of {self.source_name} has a quotation mark inside a field that is not "
                    "quoted. Quote the field and double the quotation mark, or remove it."
                )
            if is_unclosed:
                raise InvalidInputError(
                    f"Line {line_number:,} of {self.source_name} opens a quote that is never closed at the end of its "
                    "field. Close the quote, or remove it."
                )

    def _iterate_records(self) -> Iterator[pl.DataFrame]:
        """Yield the `index` of each row's first line and its raw `text`, joining lines while a quote is open."""
        lines = _scan_lines(self.source, self.line_terminator).with_row_index(offset=1).slice(self.skip)
        lines = lines.select("index", pl.nth(1).fill_null("").alias("text"))
        text = pl.col("text")
        quote_count = text.str.count_matches('"', literal=True)
        row_number = (quote_count.cum_sum() % 2 == 0).shift(fill_value=True).cum_sum().alias("row")
        unclosed = pl.DataFrame(schema=lines.collect_schema())
        for batch in iterate_query_batches(lines, _RECORD_SIZE_FACTOR * len(self.header)):
            rows = pl.concat([unclosed, batch])
            if rows["text"].str.contains('"', literal=True).any():
                rows = rows.group_by(row_number, maintain_order=True).agg(pl.col("index").first(), text.str.join(" "))
                unclosed = rows.drop("row").filter(quote_count % 2 == 1)
                rows = rows.drop("row").filter(quote_count % 2 == 0)
            yield rows
        for line_number, _ in unclosed.rows():
            raise InvalidInputError(
                f"Line {line_number:,} of {self.source_name} opens a quote that is never closed. Close the quote or, "
                "if the file is truncated, copy it again."
            )

    def _check_field_counts(self) -> None:
        """Reject a row with another number of fields than the header. Separators in quotes are not counted."""
        text = pl.col("text")
        field_count = text.str.count_matches(self.separator, literal=True) + 1
        for records in self._iterate_records():
            rows = records.with_columns(text.str.replace_all(_QUOTED_PATTERN, "_"))
            ragged_rows = rows.filter(field_count != len(self.header)).filter(
                text.str.strip_chars(f" \r{self.separator}") != ""
            )
            for line_number, count in ragged_rows.select("index", field_count).head(1).rows():
                raise InvalidInputError(
                    f"Line {line_number:,} of {self.source_name} has {format_count(count, 'field')}, and the header "
                    f"has {len(self.header)}. Give every row a field for each column, and quote values that contain "
                    f"the separator. If the file is truncated, copy it again. If line {self.skip + 1} is not its "
                    f"header, pass the number of lines above the header with {format_option('skip', 2)}."
                )


def _scan_lines(source: FileSource, line_terminator: str) -> pl.LazyFrame:
    """Scan the raw lines as one text column."""
    options: dict[str, Any] = {
        "separator": "\0",
        "quote_char": None,
        "eol_char": line_terminator,
        "truncate_ragged_lines": True,
    }
    return pl.scan_csv(source, has_header=False, infer_schema=False, glob=False, **options)


def _read_first_lines(source: FileSource, line_terminator: str, count: int) -> list[str | None]:
    """Read the first `count` raw lines. An empty line is None."""
    return _scan_lines(source, line_terminator).head(count).collect().to_series().to_list()


def _sanitize_lines(lines: list[str | None]) -> list[str]:
    """Prepare the first lines for the csv module, which rejects long fields such as geometries or documents."""

    def shorten_field(match: re.Match[str]) -> str:
        """Replace a long field by a placeholder with the same number of line breaks."""
        is_long = len(match[0]) > _MAX_SNIFFED_FIELD_LENGTH
        return '"_' + "\n" * match[0].count("\n") + '"' if is_long else match[0]

    text = "\n".join((line or "").lstrip("\ufeff").replace("\r", "").replace("\n", " ") for line in lines)
    if len(text) > csv.field_size_limit():
        text = re.sub(f'(?:{_QUOTED_PATTERN})+(?:"[^"]*$)?|"[^"]*$|[^,;\t|"\n]+', shorten_field, text)
    return text.split("\n")[: len(lines)]


def _detect_separator_and_header(lines: list[str | None], source_name: str, separators: str) -> tuple[str, int]:
    """Return the one of `separators` that gives the most consistent field count, and the header's line index."""
    text_lines = [line + "\n" for line in _sanitize_lines(lines)]
    filled_indices = [index for index, line in enumerate(text_lines) if line.strip(",;\t| \n")]
    if not filled_indices:
        raise InvalidInputError(f"{source_name} is empty. It needs a header line and rows of data.")
    first_index = filled_indices[0]
    candidates = []
    for separator in separators:
        reader = csv.reader(text_lines, delimiter=separator)
        rows = {}
        line_index = 0
        with contextlib.suppress(csv.Error):  # under the wrong separator, a quote may never close
            for row in reader:
                rows[line_index] = row
                line_index = reader.line_num
        rows = {index: row for index, row in rows.items() if index in filled_indices}
        field_count, consistent_row_count = Counter(map(len, rows.values())).most_common(1)[0] if rows else (1, 0)
        # A title has too few fields, or only its first one filled.
        table_indices = [index for index, row in rows.items() if len(row) >= field_count > 1 and any(row[1:])]
        if not table_indices:
            continue
        header_index = table_indices[0]
        previous_row = rows.get(header_index - 1, [])
        # Above a row that has numbers, a line that is one field short is not a title, but the header of ragged rows.
        if len(previous_row) == field_count - 1 > 1 and all(previous_row) and any(map(_is_number, rows[header_index])):
            header_index -= 1
        elif field_count == 2 == len(rows.get(first_index, ())) and all(map(_is_number, rows[header_index])):
            header_index = first_index
        score = consistent_row_count + _FIRST_LINE_HEADER_BONUS * (header_index == first_index)
        priority = (score, separator != ",")  # a comma loses ties
        candidates.append((priority, separator, header_index))
    if not candidates:
        return ",", first_index
    _, separator, header_index = max(candidates, key=lambda candidate: candidate[0])
    if separator == "," and header_index > first_index and all(map(_is_number, text_lines[header_index].split(","))):
        return ";", first_index  # one column of numbers with decimal commas
    return separator, header_index


def _is_number(text: str) -> bool:
    """Return whether `text` is a decimal number without an exponent."""
    return text.strip().lstrip("-+").replace(".", "", 1).isdecimal()
