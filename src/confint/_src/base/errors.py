"""The exceptions and the warning that confint raises, with shared message formatting and option validation."""

import difflib
import math
import numbers
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_MAX_VALUE_LENGTH = 80
_ELLIPSIS = "..."
_MAX_LISTED_CHOICES = 14
# These two bound the time of the search for a similar name.
_MAX_SEARCHED_NAMES = 10_000
_MAX_SEARCHED_NAME_LENGTH = 200


class InferenceError(ValueError):
    """The input is invalid, or the data do not determine a result. The message gives the value, cause and remedy."""

    __module__ = "confint"


class InvalidInputError(InferenceError):
    """An argument, a formula, a file or a value in the data is invalid."""

    __module__ = "confint"


class UnsupportedOptionError(InferenceError):
    """A valid option or method does not apply to this estimator, result or data source."""

    __module__ = "confint"


class NotEstimableError(InferenceError):
    """The data do not determine the estimate or its standard error."""

    __module__ = "confint"


class ConvergenceError(InferenceError):
    """An iterative solver did not reach a solution."""

    __module__ = "confint"


class BadValueError(InvalidInputError):
    """An invalid value that the caller must correct. Unlike the failure of one group, it aborts the whole call."""


class InferenceWarning(UserWarning):
    """Some terms or groups have no result. The others are reported, and the result's notes give the cause."""

    __module__ = "confint"


def emit_inference_warning(message: str) -> None:
    """Issue an `InferenceWarning` that is attributed to the first stack frame outside this package."""
    package_directory = str(Path(__file__).parents[2]) + os.sep
    frame: FrameType | None = sys._getframe()
    stack_level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package_directory):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, InferenceWarning, stacklevel=stack_level)


def format_value(value: object) -> str:
    """Format a user's value for a message: quoted if it is a string, and truncated to 80 characters."""
    text = repr(str(value)) if isinstance(value, str) else str(value)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS


def format_list(values: Iterable[object], max_count: int = 8) -> str:
    """Format the first `max_count` values as a comma-separated list, followed by the number omitted."""
    items = list(values)
    text = ", ".join(format_value(item) for item in items[:max_count])
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"


def format_count(count: float, noun: str) -> str:
    """Format a count with its noun, as in "1 row" and "1,200 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,.0f} {noun}{suffix}"


def find_similar_names(
    name: object, valid_names: Sequence[object], synonyms: Mapping[str, str] | None = None
) -> list[object]:
    """Find the valid names that `format_unknown_name` would suggest for `name`, the best one first."""
    names_by_key = {str(valid_name).casefold(): valid_name for valid_name in valid_names[:_MAX_SEARCHED_NAMES]}
    key = str(name).casefold()[:_MAX_SEARCHED_NAME_LENGTH]
    if synonyms is None:
        matches = difflib.get_close_matches(key, names_by_key, n=1)
    else:
        matches = [candidate for candidate in (key, synonyms.get(key, "")) if candidate in names_by_key]
    return [names_by_key[match] for match in matches]


def format_unknown_name(
    kind: str, name: object, valid_names: Iterable[object], synonyms: Mapping[str, str] | None = None
) -> str:
    """Format the message for a name that does not exist, and suggest the most similar valid name.

    Pass `synonyms` where a similar name has a different meaning, as "log" and "lag" do. The only suggestions are then
    those synonyms and a change of letter case.
    """
    names = list(valid_names)
    matches = find_similar_names(name, names, synonyms)
    hint = f" Did you mean {format_value(matches[0])}?" if matches else ""
    return f"There is no {kind} {format_value(name)}.{hint} The choices are {format_list(names, _MAX_LISTED_CHOICES)}."


def validate_choice(
    option: str, value: object, choices: Collection[str], synonyms: Mapping[str, str] | None = None
) -> str:
    """Return the entry of `choices` that equals `value`, ignoring letter case.

    Raises:
        InvalidInputError: If there is none. The message is that of `format_unknown_name`.
    """
    for choice in choices:
        if isinstance(value, str) and value.casefold() == choice.casefold():
            return choice
    raise InvalidInputError(format_unknown_name(option, value, choices, synonyms))


def validate_number(option: str, value: object, *, positive: bool = False, infinite: bool = False) -> float:
    """Validate the value of a numeric option, and convert it to a float.

    Args:
        option: The option's name, for the error message.
        value: The value received. A bool is rejected.
        positive: Whether it must exceed zero.
        infinite: Whether positive infinity is allowed.

    Raises:
        InvalidInputError: If `value` is not a real number that satisfies these constraints.
    """
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        float_value = float(value)
        has_valid_magnitude = math.isfinite(float_value) or (infinite and float_value == math.inf)
        if has_valid_magnitude and (float_value > 0 or not positive):
            return float_value
    constraint = "positive" if positive else "finite"
    raise InvalidInputError(f"{option}={format_value(value)} cannot be used: {option} must be a {constraint} number.")


def reject_options(reason: str, **options: object) -> None:
    """Reject options that do not apply, so that none is silently ignored.

    Raises:
        UnsupportedOptionError: For the first of the `options` that is not None. `reason` completes the message.
    """
    for name, value in options.items():
        if value is not None:
            raise UnsupportedOptionError(f"{name}= cannot be used {reason}")
