"""Type inference for text columns: numbers, booleans or labels. It uses the whole column, batch by batch."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from confint._src.base.errors import (
    InvalidInputError,
    format_value,
)
from confint._src.columns.text_patterns import (
    DATE_PATTERNS,
    DECIMAL_COMMA_NUMBER,
    DIGITS_AND_MARKS,
    DIGITS_AND_POINTS,
    FORMATTED_NUMBER,
    INTEGER_BELOW_THOUSAND,
    NUMBER_DECORATION,
    PLACEHOLDER,
    UNAMBIGUOUS_DECIMAL_COMMA_NUMBER,
    build_ambiguous_mark_pattern,
    build_grouped_number_pattern,
    is_dominant_type,
)

# The patterns on which type inference depends. Examples are kept for each combination of matches.
_EXAMPLE_PATTERNS = (
    FORMATTED_NUMBER,
    PLACEHOLDER,
    DECIMAL_COMMA_NUMBER,
    INTEGER_BELOW_THOUSAND,
    build_ambiguous_mark_pattern(".,"),
    r"\.",
    ",",
    r"\d",
)
_MAX_EXAMPLE_COUNT = 5_000  # distinct values per combination
LITERAL_NA = "\0NA"  # sentinel for the label "NA", until the missing values have been identified
DEFAULT_MISSING_MARKERS = ("", "NA")
_LABEL_TYPES = (pl.Int64, pl.Float64, pl.String)


@dataclass(frozen=True)
class CsvDialect:
    """How a file formats its values.

    Attributes:
        separator: The field separator.
        decimal: The decimal mark, or None unless the caller specified it.
        missing: The missing-value markers: `DEFAULT_MISSING_MARKERS`, then the caller's.
        may_use_decimal_comma: Whether the file has semicolons or decimal commas, so a point may separate thousands.
    """

    separator: str
    decimal: str | None
    missing: tuple[str, ...]
    may_use_decimal_comma: bool = False

    @property
    def custom_missing_markers(self) -> tuple[str, ...]:
        """The missing-value markers that the caller specified."""
        return self.missing[len(DEFAULT_MISSING_MARKERS) :]

    def normalize_text(self, text: pl.Series) -> pl.Series:
        """Strip padding, replace missing-value markers by null, and restore the label "NA"."""
        text = text.str.strip_chars_end("\0").str.strip_chars()  # fixed-width exports pad with NUL
        is_missing = text.is_in(self.missing)
        text = text.set(is_missing, None) if is_missing.any() else text
        is_literal = (text == LITERAL_NA).fill_null(False)
        return text.set(is_literal, "NA") if is_literal.any() else text

    def parse_numbers(self, text: pl.Expr) -> pl.Expr:
        """Parse whatever looks like a number, ignoring currency signs and thousands separators. Others are null."""
        digits = text.str.replace_all(NUMBER_DECORATION, "")
        has_decimal_comma = self.decimal == "," or (self.may_use_decimal_comma and self.decimal is None)
        with_comma = digits.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
        if has_decimal_comma:
            digits = pl.when(digits.str.contains(",") | (self.decimal == ",")).then(with_comma).otherwise(digits)
        values = digits.str.replace_all(",", "").cast(pl.Float64, strict=False)
        return values.replace([math.inf, -math.inf], None).fill_nan(None)

    def mask_missing_numbers(self, values: pl.Series) -> pl.Series:
        """Replace by null the numbers that equal a missing-value marker, however they were formatted."""
        if not self.custom_missing_markers or not values.dtype.is_numeric():
            return values
        markers = _parse_floats(pl.Series(self.missing), self.decimal).drop_nulls().to_list()
        return values.set(values.cast(pl.Float64).is_in(markers).fill_null(False), None)


def _parse_floats(text: pl.Series, decimal_mark: str | None) -> pl.Series:
    """Parse numbers, with null for other text. If `decimal_mark` is given, the other mark may separate thousands."""
    if decimal_mark is None:
        return text.cast(pl.Float64, strict=False)
    thousands_mark = "." if decimal_mark == "," else ","
    has_thousands_mark = text.str.contains(thousands_mark, literal=True)
    if has_thousands_mark.any():
        is_grouped = text.str.contains(build_grouped_number_pattern(thousands_mark, decimal_mark))
        text = text.set(has_thousands_mark & ~is_grouped, None).str.replace_all(thousands_mark, "", literal=True)
    if decimal_mark == ",":
        text = text.str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False)


class LabelColumnParser:
    """Parses a categorical column, keeping 007 distinct from 7. Labels that are all canonical numbers sort as numbers.

    Attributes:
        kind: The index in `_LABEL_TYPES` of the narrowest type that represents all labels so far.
        date_examples: An example of each date format that has occurred.
        dates: The distinct labels, if they are dates.
    """

    def __init__(self, name: str, dialect: CsvDialect) -> None:
        """Start with the narrowest type."""
        self.name = name
        self.dialect = dialect
        self.kind = 0
        self.date_examples: dict[str, str] = {}
        self.dates = pl.Series(dtype=pl.String)

    def parse_batch(self, text: pl.Series) -> pl.Series:
        """Convert a batch to the narrowest type that preserves the text of all labels so far."""
        if self.kind == 0:
            values = text.cast(pl.Int64, strict=False)
            if _are_canonical_integers(values, text, self.dialect):
                return values
        text = self.dialect.normalize_text(text)
        while _LABEL_TYPES[self.kind] != pl.String:
            values = text.cast(_LABEL_TYPES[self.kind], strict=False)
            if values.cast(pl.String).str.strip_suffix(".0").eq_missing(text.str.strip_suffix(".0")).all():
                return values
            self.kind += 1
        self._check_date_formats(text.drop_nulls())
        return text

    def _check_date_formats(self, text: pl.Series) -> None:
        """Reject dates in several formats, which would make two labels of one day."""
        if self.date_examples or any(text.head(1).str.contains(pattern).any() for pattern in DATE_PATTERNS):
            distinct = pl.concat([self.dates, text]).unique(maintain_order=True)
            self.dates = distinct.head(_MAX_EXAMPLE_COUNT)
            normalized = distinct.str.replace(r"[ T]00:00(:00(\.0+)?)?$", "").str.replace_all(r"(^|[-/.])0?", "-")
            for duplicate in normalized.filter(normalized.is_duplicated()).head(1):
                self.date_examples = {example: example for example in distinct.filter(normalized == duplicate)}
            for pattern in DATE_PATTERNS:
                for example in distinct.filter(distinct.str.contains(pattern)).head(1):
                    self.date_examples.setdefault(pattern, example)
        if len(self.date_examples) > 1:
            examples = " and ".join(map(format_value, list(self.date_examples.values())[:2]))
            raise InvalidInputError(
                f"Column {format_value(self.name)} contains dates in several formats ({examples}), so one day could "
                "count as two labels. Write all of them as YYYY-MM-DD, as in 2024-03-31."
            )


def _are_canonical_integers(values: pl.Series, text: pl.Series, dialect: CsvDialect) -> bool:
    """Return whether formatting `values` reproduces `text`. Only those with a leading zero or sign are formatted."""
    if dialect.custom_missing_markers or values.null_count() > text.null_count():
        return False
    has_prefix = text < "1"
    return (values.filter(has_prefix).cast(pl.String) == text.filter(has_prefix)).all()


class NumericColumnParser:
    """Parses a column as numbers or booleans if every value is one, and as text if few are. Otherwise it is an error.

    Attributes:
        kind: The type inferred so far: "number", "decimal_comma", "boolean", "text" or "ambiguous".
        examples: The `row` and `text` of values for each combination of `_EXAMPLE_PATTERNS`. They determine `kind`.
        error_message: The explanation, if `kind` is "ambiguous".
    """

    def __init__(self, name: str, dialect: CsvDialect) -> None:
        """Start by assuming that the column is numeric."""
        self.name = name
        self.dialect = dialect
        self.kind = "number"
        self.examples = pl.DataFrame(schema={"row": pl.UInt64, "text": pl.String})
        self.error_message: str | None = None

    def parse_batch(self, text: pl.Series, first_row: int) -> pl.Series:
        """Convert a batch to the type inferred so far. `first_row` is the number of preceding rows."""
        if text.dtype != pl.String:
            return text
        text = self.dialect.normalize_text(text)
        values = self._convert_text(text)
        has_decimal_comma = self.kind == "decimal_comma"
        is_numeric = has_decimal_comma or (
            self.kind == "number" and not self._may_points_separate_thousands(text.head(_MAX_EXAMPLE_COUNT))
        )
        if not is_numeric or values.null_count() > text.null_count() or (has_decimal_comma and _has_mark(text, ".")):
            self._add_examples(text, first_row)
            return self._convert_text(text)
        if len(self.examples) < _MAX_EXAMPLE_COUNT and not self.error_message:
            self._add_examples(text.head(_MAX_EXAMPLE_COUNT), first_row)
        return values

    def _convert_text(self, text: pl.Series) -> pl.Series:
        """Convert `text` according to `kind`."""
        if self.kind in ("number", "decimal_comma"):
            return _parse_floats(text, "," if self.kind == "decimal_comma" else self.dialect.decimal)
        return text.str.to_lowercase() == "true" if self.kind == "boolean" else text

    def _may_points_separate_thousands(self, text: pl.Series) -> bool:
        """Return whether every point in `text` could be a thousands separator."""
        if not self.dialect.may_use_decimal_comma or self.dialect.decimal:
            return False
        return text.filter(text.str.contains(".", literal=True)).str.contains(build_ambiguous_mark_pattern(".")).all()

    def _add_examples(self, text: pl.Series, first_row: int) -> None:
        """Add the distinct values of `text` to the examples, and infer the type again."""
        indices = text.arg_unique()
        examples = pl.DataFrame({"row": indices.cast(pl.UInt64) + first_row + 1, "text": text.gather(indices)})
        examples = pl.concat([self.examples, examples.drop_nulls()]).unique("text", keep="first", maintain_order=True)
        if len(examples) > 2 * _MAX_EXAMPLE_COUNT:
            matches = [examples["text"].str.contains(pattern).alias(pattern) for pattern in _EXAMPLE_PATTERNS]
            matches.append(_parse_floats(examples["text"], self.dialect.decimal).is_null().alias("unparsed"))
            ranks = pl.DataFrame(matches).select(pl.int_range(pl.len()).over(pl.struct(pl.all())))
            examples = examples.filter(ranks.to_series() < _MAX_EXAMPLE_COUNT)
        self.examples = examples
        self.kind, self.error_message = self._infer_kind(examples["text"])

    def _infer_kind(self, distinct: pl.Series) -> tuple[str, str | None]:
        """Infer `kind` and `error_message` from the text of the examples."""
        dialect = self.dialect
        name = format_value(self.name)
        if (
            self._may_points_separate_thousands(distinct)
            and _has_mark(distinct, ".")
            and distinct.str.contains(DIGITS_AND_POINTS).all()
        ):
            example = format_value(distinct.filter(distinct.str.contains(".", literal=True))[0])
            return "ambiguous", (
                f"Column {name} holds {example}, and in a file with semicolons or decimal commas that point may "
                f"separate thousands. Specify the decimal mark with {format_option('decimal', ',')}."
            )
        unparsed = self.examples.filter(_parse_floats(distinct, dialect.decimal).is_null())
        if unparsed.is_empty():
            return "number", None
        is_boolean = distinct.str.to_lowercase().is_in(["true", "false"])
        if is_boolean.all():
            return "boolean", None
        if is_boolean.any() and distinct.filter(~is_boolean).str.contains(PLACEHOLDER).all():
            row, value = self.examples.filter(~is_boolean).row(0)
            return "ambiguous", (
                f"Column {name} is true or false, but data row {row:,} holds {format_value(value)}. If that is a "
                f"missing value, declare it with {format_option('missing', value)}."
            )
        if dialect.separator != "," and not dialect.decimal and _are_decimal_comma_numbers(distinct):
            return "decimal_comma", None
        number_count = int(distinct.str.contains(FORMATTED_NUMBER).sum())
        placeholder_count = int(distinct.str.contains(PLACEHOLDER).sum())
        if not is_dominant_type(number_count, len(distinct) - number_count - placeholder_count, placeholder_count):
            return "text", None
        return "ambiguous", self._describe_unparsed_values(distinct, unparsed)

    def _describe_unparsed_values(self, distinct: pl.Series, unparsed: pl.DataFrame) -> str:
        """Build the error message for a mostly numeric column, of which the examples `unparsed` are not numbers."""
        dialect = self.dialect
        name = format_value(self.name)
        invalid = unparsed.filter(~pl.col("text").str.contains(DECIMAL_COMMA_NUMBER))
        may_mix_marks = dialect.may_use_decimal_comma and invalid.is_empty() and not dialect.decimal
        if may_mix_marks and _has_mark(distinct, ",") and _has_mark(distinct, "."):
            examples = (self.examples.filter(pl.col("text").str.contains(mark, literal=True)).row(0) for mark in ",.")
            description = " and ".join(f"{format_value(value)} in data row {row:,}" for row, value in examples)
            return (
                f"Column {name} holds {description}. Use one decimal mark or, if the other separates thousands, "
                f"specify the decimal mark with {format_option('decimal', ',')}."
            )
        row, value = (unparsed if invalid.is_empty() or dialect.decimal else invalid).row(0)
        if value == self.name:
            hint = (
                "The header is repeated, as when files are concatenated. Delete it there, or pass the files as a glob."
            )
        elif value.startswith('"'):
            hint = "Remove the space between the separator and the quote."
        elif dialect.decimal and re.fullmatch(DIGITS_AND_MARKS, value):
            hint = f"That does not agree with decimal={format_value(dialect.decimal)}."
        elif value.startswith("#") or not any(map(str.isdigit, value)):
            hint = f"If that is a missing value, declare it with {format_option('missing', value)}."
        elif "," in value and not dialect.decimal:
            decimal_option = format_option("decimal", ".")
            hint = f"Specify the decimal mark with {decimal_option}; the other may separate thousands."
        else:
            hint = "Write numbers without units, and missing values as NA or an empty field."
        return (
            f"Column {name} looks numeric, but data row {row:,} holds {format_value(value)}. {hint} If the values are "
            f"categories, write C({self.name}) in the formula."
        )

    def raise_if_ambiguous(self) -> None:
        """Raise an InvalidInputError if the type is ambiguous. Call it after the last batch."""
        if self.error_message:
            raise InvalidInputError(self.error_message)


def format_option(name: str, value: object) -> str:
    """Format an option of `read` as it is written in Python and on the command line."""
    return f"ci.read(path, {name}={format_value(value)}) or --{name}"


def has_decimal_comma_field(fields: Iterable[str]) -> bool:
    """Return whether some field is a number whose comma cannot be a thousands separator."""
    return any(re.fullmatch(UNAMBIGUOUS_DECIMAL_COMMA_NUMBER, field.strip()) for field in fields)


def _has_mark(text: pl.Series, mark: str) -> bool:
    """Return whether any value contains `mark`."""
    return text.str.contains(mark, literal=True).any()


def _are_decimal_comma_numbers(distinct: pl.Series) -> bool:
    """Return whether every value parses with a decimal comma, and some comma cannot be a thousands separator."""
    with_comma = distinct.filter(distinct.str.contains(",", literal=True))
    return (
        distinct.str.contains(DECIMAL_COMMA_NUMBER).all()
        and not with_comma.str.contains(build_ambiguous_mark_pattern(",")).all()
    )
