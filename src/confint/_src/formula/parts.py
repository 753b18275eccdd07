"""Splitting of a formula at its bar and its square brackets: `y ~ x + [endogenous ~ instruments] | absorbed`."""

import itertools
import re
from typing import NamedTuple

from confint._src.base.errors import (
    InvalidInputError,
    format_value,
)

QUOTED_TEXT_PATTERN = r"""`[^`]*`|'[^']*'|"[^"]*\""""
_NAME_PATTERN = r"(?:`[^`]+`|[^\W\d][\w.]*)"
_ABSORBED_COLUMN_PATTERN = rf"\s*(?:C\(\s*({_NAME_PATTERN})\s*\)|({_NAME_PATTERN}))\s*"
_SYNTAX_HINT = "The syntax is 'y ~ x + [price ~ tax] | firm + year'."


class FormulaParts(NamedTuple):
    """The parts of a formula.

    Attributes:
        response: The text of the response.
        terms: The text of the exogenous terms.
        instrument_parts: The texts of the endogenous terms and of the instruments, if there are any.
        absorbed_factors: The column names of each absorbed factor.
    """

    response: str
    terms: str
    instrument_parts: tuple[str, str] | None
    absorbed_factors: tuple[tuple[str, ...], ...]


def _mask_nested_text(text: str) -> str:
    """Replace the characters that are quoted, or inside parentheses or braces, with underscores."""
    characters = list(re.sub(QUOTED_TEXT_PATTERN, lambda match: "_" * len(match[0]), text))
    depth = 0
    for index, character in enumerate(characters):
        depth += (character in "({") - (character in ")}")
        characters[index] = "_" if depth else character
    return "".join(characters)


def _split_top_level(text: str, separator_pattern: str) -> list[str]:
    """Split `text` at each one-character separator that is outside quotes, parentheses and braces."""
    separator_indices = [match.start() for match in re.finditer(separator_pattern, _mask_nested_text(text))]
    return [text[start + 1 : stop] for start, stop in itertools.pairwise([-1, *separator_indices, len(text)])]


def split_formula_parts(text: str) -> FormulaParts | None:
    """Split a formula into its parts, or return None if it has neither absorbed factors nor instruments."""
    if not re.search(r"[|\[]", text) or not re.search(r"~.*(\||\[.*~)", _mask_nested_text(text), re.DOTALL):
        return None
    model_text, *absorbed_texts = _split_top_level(text, r"\|")
    if len(absorbed_texts) > 1 or (absorbed_texts and len(_split_top_level(absorbed_texts[0], "~")) > 1):
        raise InvalidInputError(
            f"{format_value(text)} has too many parts: only one | is allowed, with no ~ after it. {_SYNTAX_HINT}"
        )

    outcome, *right_sides = _split_top_level(model_text, "~")
    terms = "~".join(right_sides)
    instrumented = None
    if len(right_sides) > 1:
        match = re.search(r"(?:^|\+)\s*\[([^~]+)~([^~]+)\]\s*(?=$|[-+])", _mask_nested_text(terms))
        if match is None or len(right_sides) > 2:
            raise InvalidInputError(
                f"{format_value(text)} must have one part in square brackets, added to the other terms. {_SYNTAX_HINT}"
            )
        instrumented = terms[slice(*match.span(1))], terms[slice(*match.span(2))]
        terms = (terms[: match.start()].strip() or "1") + " " + terms[match.end() :]
    factors = (
        _parse_absorbed_factor(factor_text)
        for absorbed_text in absorbed_texts
        for factor_text in _split_top_level(absorbed_text, r"\+")
    )
    return FormulaParts(
        response=outcome, terms=terms, instrument_parts=instrumented, absorbed_factors=tuple(dict.fromkeys(factors))
    )


def _parse_absorbed_factor(text: str) -> tuple[str, ...]:
    """Return the column names of one absorbed factor, such as `firm:year`."""
    matches = [re.fullmatch(_ABSORBED_COLUMN_PATTERN, column_text) for column_text in _split_top_level(text, "[:^]")]
    if not all(matches):
        raise InvalidInputError(
            f"{format_value(text.strip())} cannot be absorbed. After the |, write columns joined by +, and firm:year "
            "for a level for each combination."
        )
    return tuple(dict.fromkeys((match[1] or match[2]).strip("`") for match in matches if match))
