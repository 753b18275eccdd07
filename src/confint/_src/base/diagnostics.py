"""Diagnostics: the notes, warnings and failures of a result, as records with codes.

Code that detects a condition declares a `DiagnosticType` beside the check, and calls it with the values. Only
`format_diagnostic` turns a record into text, so nothing depends on the wording of a message.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from confint._src.base.errors import (
    ConvergenceError,
    InferenceError,
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
)

_RAISED_ERROR_CODE = "raised_error"


class Severity(Enum):
    """The consequence of a diagnostic. The last four are failures, which leave a group without estimates."""

    NOTE = "note"
    WARNING = "warning"
    INVALID_INPUT = "invalid_input"
    UNSUPPORTED = "unsupported"
    NOT_ESTIMABLE = "not_estimable"
    NOT_CONVERGED = "not_converged"


_ERROR_CLASSES: dict[Severity, type[InferenceError]] = {
    Severity.INVALID_INPUT: InvalidInputError,
    Severity.UNSUPPORTED: UnsupportedOptionError,
    Severity.NOT_ESTIMABLE: NotEstimableError,
    Severity.NOT_CONVERGED: ConvergenceError,
}


class Diagnostic(NamedTuple):
    """One occurrence of a condition. Equal records are reported as one note.

    Attributes:
        code: The identifier of the condition, such as "collinear_terms".
        severity: Its consequence.
        template: The message, with a `str.format` field for each value. It is kept so that a stored result needs no
            catalog of earlier releases' messages.
        values: The name and value of each field.
    """

    code: str
    severity: Severity
    template: str
    values: tuple[tuple[str, object], ...] = ()

    @property
    def is_warning(self) -> bool:
        """Whether it is issued as an `InferenceWarning`, besides being listed in the notes."""
        return self.severity is not Severity.NOTE

    def build_error(self) -> InferenceError:
        """Build the error that a failure raises if no group has an estimate."""
        return _ERROR_CLASSES[self.severity](format_diagnostic(self))

    def with_warning(self, is_warning: bool) -> "Diagnostic":
        """Return a copy that is a warning or only a note."""
        return self._replace(severity=Severity.WARNING if is_warning else Severity.NOTE)

    def embed_in(self, template: str, **values: object) -> "Diagnostic":
        """Return the same condition with its message as the field `message` of another `template`."""
        return self._replace(template=template, values=(("message", self), *values.items()))

    def with_values(self, **values: object) -> "Diagnostic":
        """Return a copy with further `values`."""
        return self._replace(values=(*self.values, *values.items()))


@dataclass(frozen=True)
class DiagnosticType:
    """A condition that can be reported, with the fields of `Diagnostic`."""

    code: str
    severity: Severity
    template: str

    def __call__(self, **values: object) -> Diagnostic:
        """Build the record of one occurrence, with a value for each field of the template."""
        return Diagnostic(self.code, self.severity, self.template, tuple(values.items()))


def record_error(error: InferenceError) -> Diagnostic:
    """Record an error that leaves some groups without estimates. Its traceback, and so its arrays, are not kept."""
    severities = (severity for severity, error_class in _ERROR_CLASSES.items() if isinstance(error, error_class))
    return Diagnostic(_RAISED_ERROR_CODE, next(severities, Severity.NOT_ESTIMABLE), "{text}", (("text", str(error)),))


def format_diagnostic(diagnostic: Diagnostic) -> str:
    """Format the message of `diagnostic`. A value that is itself a diagnostic is formatted first.

    A failure is made a full sentence, unless it is the message of an error, which already is one.
    """
    values = {
        name: format_diagnostic(value) if isinstance(value, Diagnostic) else value for name, value in diagnostic.values
    }
    message = diagnostic.template.format_map(values).strip()
    if diagnostic.severity not in _ERROR_CLASSES or diagnostic.code == _RAISED_ERROR_CODE:
        return message
    return f"{message[0].upper()}{message[1:].rstrip('.')}."
