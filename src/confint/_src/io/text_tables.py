"""Tables whose fields have no declared type: delimited text, and sheets of a workbook."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from confint._src.base.errors import (
    InvalidInputError,
    find_similar_names,
    format_unknown_name,
    format_value,
)
from confint._src.io.fields import LabelColumnParser, NumericColumnParser, format_option
from confint._src.io.grids import UNNAMED_FIRST_COLUMN, UntypedFile
from confint._src.io.scanning import Batch, ScannedSource, SchemaChangedError
from confint._src.io.summary_rows import SummaryRowCheck


class TextSource(ScannedSource):
    """Untyped files with one header. A column's type is inferred from its use and its values in all the files.

    Attributes:
        grids: The files, in row order.
        dialect: Their common dialect.
        text_columns: The columns that must be read as text, because some file holds more than plain numbers in them.
        numeric_parsers: The parser of each column that was read in its native type. It persists across scans.
        label_parsers: The parser of each column that was read as categorical. It persists across scans.
    """

    def __init__(self, files: Sequence[UntypedFile], source_name: str, paths: Sequence[str]) -> None:
        """Check that all the files have the separator and the header of the first."""
        first_file = files[0]
        for file in files:
            if file.dialect.separator != first_file.dialect.separator:
                raise InvalidInputError(
                    f"{file.source_name} has a different separator from {first_file.source_name}: "
                    f"{format_value(file.dialect.separator)}, not {format_value(first_file.dialect.separator)}. Save "
                    "the files with the same separator."
                )
            for position, (actual, expected) in enumerate(itertools.zip_longest(file.header, first_file.header), 1):
                if actual != expected:
                    mismatch = ", not ".join(format_value(name) if name else "absent" for name in (actual, expected))
                    raise InvalidInputError(
                        f"{file.source_name} has a different header from {first_file.source_name}: column {position} "
                        f"is {mismatch}. Save the files with the same columns."
                    )
        super().__init__(first_file.header, source_name, paths)
        self.grids = files
        self.estimated_row_count = sum(file.estimated_row_count for file in files)
        may_use_decimal_comma = any(file.dialect.may_use_decimal_comma for file in files)
        self.dialect = replace(first_file.dialect, may_use_decimal_comma=may_use_decimal_comma)
        self.index_names = [UNNAMED_FIRST_COLUMN]  # where pandas and R write the row labels
        self.text_columns: set[str] = set()
        self.numeric_parsers: dict[str, NumericColumnParser] = {}
        self.label_parsers: dict[str, LabelColumnParser] = {}

    def require_column(self, name: str) -> None:
        """Raise an InvalidInputError unless exactly one column is called `name`, with a hint about the header."""
        if name not in self.keys and not find_similar_names(name, list(self.keys)):
            skip_option = format_option("skip", 2)
            hint = f"If those are not the file's header, pass the number of lines above it with {skip_option}"
            if len(self.keys) == 1:
                hint += ", or pass its separator"
            raise InvalidInputError(f"{format_unknown_name('column', name, self.keys)} {hint}.")
        super().require_column(name)

    def _iterate_batches(self, numbers: Sequence[str], labels: Sequence[str]) -> Iterator[Batch]:
        """Yield the parsed batches of all the files. Raise `SchemaChangedError` if an inferred type changes."""
        dialect = self.dialect
        numeric_parsers = {
            name: self.numeric_parsers.setdefault(name, NumericColumnParser(name, dialect)) for name in numbers
        }
        label_parsers = {name: self.label_parsers.setdefault(name, LabelColumnParser(name, dialect)) for name in labels}
        parsers: list[NumericColumnParser | LabelColumnParser] = [*numeric_parsers.values(), *label_parsers.values()]
        observed_schemas = set()  # the scan is valid only if all batches were parsed with the same types
        preparsed_columns: set[str] = set()
        first_row = 0
        for file in self.grids:
            summary_check = SummaryRowCheck(file, labels)
            float_columns = [name for name in numbers if name not in self.text_columns]
            for raw_batch in file.iterate_batches(numbers, labels, float_columns):
                batch = Batch(
                    numbers={
                        name: dialect.mask_missing_numbers(parser.parse_batch(raw_batch.numbers[name], first_row))
                        for name, parser in numeric_parsers.items()
                    },
                    labels={
                        name: dialect.mask_missing_numbers(parser.parse_batch(raw_batch.labels[name]))
                        for name, parser in label_parsers.items()
                    },
                )
                preparsed_columns.update(name for name, values in raw_batch.numbers.items() if values.dtype.is_float())
                mistyped_columns = {name for name in preparsed_columns if numeric_parsers[name].kind != "number"}
                if mistyped_columns:
                    self.text_columns |= mistyped_columns
                    raise SchemaChangedError
                schema = tuple(parser.kind for parser in parsers)
                observed_schemas.add(schema)
                first_row += batch.row_count
                summary_check.add_batch(batch)
                if len(observed_schemas) == 1 and "ambiguous" not in schema:
                    yield batch
            summary_check.check_file()
        for parser in numeric_parsers.values():
            parser.raise_if_ambiguous()
        if len(observed_schemas) > 1:
            raise SchemaChangedError
