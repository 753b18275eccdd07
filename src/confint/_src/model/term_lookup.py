"""Lookup of a term by its name."""

import re
from collections.abc import Sequence
from typing import Any

from confint._src.base.errors import InvalidInputError


class UnknownKeyError(InvalidInputError, KeyError):
    """An unknown term, group or position. Unlike a plain `KeyError`, it prints its message without quotes."""

    __str__ = InvalidInputError.__str__


def _normalize_name(term: object) -> str:
    """Remove whitespace and backticks, and convert double quotes to single quotes."""
    return re.sub(r"[\s`]", "", str(term)).replace('"', "'")


def match_term_name(key: object, names: Sequence[Any]) -> list[bool]:
    """Return the mask of the `names` that equal `key`: exactly, or else ignoring whitespace and quoting.

    The mask is all False unless exactly one distinct name matches.
    """
    is_match = [isinstance(key, str | int | float) and name == key for name in names]
    if isinstance(key, str) and not any(is_match):
        is_match = [_normalize_name(name) == _normalize_name(key) for name in names]
    matched_names = {name for name, matched in zip(names, is_match, strict=True) if matched}
    return is_match if len(matched_names) == 1 else [False] * len(names)
