"""The rules for what text is a number or a date, shared by files and frames.

The patterns are valid both in Python and in Polars.
"""

import re
from collections.abc import Sequence
from typing import Any

from confint._src.base.errors import (
    InvalidInputError,
    format_list,
    format_value,
)

_CURRENCY_SIGNS = "$€£"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_DIGITS_WITH_MARKS = r"(?:[.,][.,'\s]*)?\d[\d.,'\s]*"
_LEADING_GROUP = r"^[-+]?[1-9]\d{0,2}"  # the digits that can precede a thousands separator

# Text that a reader would take for a number, such as "$1,200", "(3.5)", "12%" or "<0.1".
FORMATTED_NUMBER = (
    rf"^[-+(−<>\x22]?\s*[{_CURRENCY_SIGNS}]?\s*-?{_DIGITS_WITH_MARKS}{_EXPONENT}\s*[%{_CURRENCY_SIGNS})\x22-]?$"
)
NUMBER_DECORATION = rf"[{_CURRENCY_SIGNS}%\s']"  # the characters of such text that do not affect its digits
PLAIN_NUMBER = rf"^[-+]?(\d+\.?\d*|\.\d+){_EXPONENT}$"
DECIMAL_COMMA_NUMBER = rf"^[-+]?\d+(,\d+)?{_EXPONENT}$"
UNAMBIGUOUS_DECIMAL_COMMA_NUMBER = r"^[-+]?[\d.]+,(\d{1,2}|\d{4,})$"
DIGITS_AND_POINTS = r"^[-+]?[\d.]+$"
DIGITS_AND_MARKS = r"^[-+]?[\d.,]+$"
INTEGER_BELOW_THOUSAND = rf"{_LEADING_GROUP}$"
# Text that commonly stands for a missing value.
PLACEHOLDER = r"(?i)^(n/?a|#n/a|null|nan|missing|[-.?]+|#div/0!|#value!)$"
MAX_BINS = 10  # up to so many labels such as "<5" and ">10" are bins, and more are censored measurements

_TIME = r"\d+:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?(Z| ?[-+]\d\d:?\d\d| UTC)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
DATE_PATTERNS = tuple(
    rf"^{date}([ T]{_TIME})?$"
    for date in (
        r"[12]\d{3}[-/.][01]?\d[-/.][0-3]?\d",
        r"[0-3]?\d([-/][0-3]?\d[-/]\d\d|[-/.][0-3]?\d[-/.][12]\d{3})",
        rf"([0-3]?\d[- ]?{_MONTH}[- ]?|{_MONTH} [0-3]?\d,? )\d\d(\d\d)?",
    )
)
_DATE_OR_DURATION = re.compile("|".join([*DATE_PATTERNS, r"^\d+:\d\d:\d\d(\.\d+)?$"]))
_NUMBER_UNLESS_VERSION = re.compile(r"(?!.*\.(\d{1,2}\.|\d+\.\d{1,2}$))" + FORMATTED_NUMBER)  # not 1.2.0


def build_ambiguous_mark_pattern(marks: str) -> str:
    """Build the pattern of numbers such as 1.234, where one of `marks` may be a decimal or a thousands mark."""
    return rf"{_LEADING_GROUP}[{marks}]\d{{3}}$"


def build_grouped_number_pattern(thousands_mark: str, decimal_mark: str) -> str:
    """Build the pattern of numbers with thousands separators, such as 1,234,567.8."""
    return rf"{_LEADING_GROUP}([{thousands_mark}]\d{{3}})+([{decimal_mark}]\d*)?$"


def is_dominant_type(match_count: int, other_count: int, placeholder_count: int = 0) -> bool:
    """Return whether a text column looks like one type, such as numbers, from counts of its distinct values.

    It does if the values that match the type are the majority, or are the only ones besides placeholders.
    """
    return match_count > (other_count + placeholder_count if other_count else 0)


def _is_mostly_matched(values: list[str], pattern: re.Pattern[str]) -> bool:
    """Return whether all of a few distinct values match, or most of many. "1", "2" and "3+" are categories."""
    match_count = sum(pattern.match(value) is not None for value in values)
    other_count = len(values) - match_count
    return is_dominant_type(match_count, other_count) and (not other_count or len(values) > MAX_BINS)


def check_inferred_category(name: str, levels: Sequence[Any]) -> None:
    """Reject a text predictor that holds dates or formatted numbers, as each value would become a category.

    Digits alone, such as postal codes, stay categories if their type is text.
    """
    if not all(isinstance(level, str) for level in levels):
        return
    texts = [level.strip() for level in levels]
    values = [text for text in texts if text and not re.match(PLACEHOLDER, text)]
    as_category = f"write C({name}) in the formula to treat each value as a category"
    if _is_mostly_matched(values, _DATE_OR_DURATION):
        raise InvalidInputError(
            f"Column {format_value(name)} holds dates or times ({format_list(values, 3)}), which are not real numbers. "
            f"Convert it to a number in a unit of your choice, such as days since a start date, or {as_category}."
        )
    if not _is_mostly_matched(values, _NUMBER_UNLESS_VERSION):
        return
    unparsable = [text for text in texts if not re.match(PLAIN_NUMBER, text)]
    is_binned = len(texts) <= MAX_BINS and any(text.startswith(("<", ">")) for text in unparsable)
    if unparsable and not is_binned:
        raise InvalidInputError(
            f"Column {format_value(name)} looks numeric, but is text and holds {format_value(unparsable[0])}. Convert "
            f"it to numbers without units, or {as_category}."
        )
