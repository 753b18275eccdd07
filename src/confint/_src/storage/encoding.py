"""From a result to a payload of builtins and NumPy arrays.

    {"format_version": 2, "records": [{"type": tag, "fields": {key: value}}, ...]}

Each record follows those that it refers to, so the last is the result. A value is a list of values, a tuple whose first
item says what it stands for, or anything else as it is. That includes the user's labels and index.

    ("record", index)               ("tuple", values)         ("dict", keys, values)
    ("diagnostic", code, severity, template, a dict of values)
    ("label", a label that is itself a sequence)
    ("method", record, name)        ("function", name)        ("numpy_function", name)
    ("csr_array", data, indices, indptr, shape)
    ("b_spline", knots, coefficients, degree)                 ("piecewise_polynomial", coefficients, breakpoints)
"""

import inspect
from typing import Any

import numpy as np

from confint._src.base.diagnostics import Diagnostic
from confint._src.storage.schema import FORMAT_VERSION, FUNCTIONS, METHODS, RECORD_TYPES, parse_fields

_PACKAGE_PREFIX = "confint._src."
_SCALAR_TYPES = {str, int, float, bool, type(None)}
_TAG_BY_CLASS_PATH = {record_type.class_path: tag for tag, record_type in RECORD_TYPES.items()}
_NAME_BY_METHOD = {method: name for name, method in METHODS.items()}
_NAME_BY_FUNCTION = {function: name for name, function in FUNCTIONS.items()}


def encode_result(result: object) -> dict[str, Any]:
    """Build the payload of a result."""
    encoder = Encoder()
    encoder.encode_value(result)
    return {"format_version": FORMAT_VERSION, "records": encoder.records}


class Encoder:
    """Collects the records of an object graph. An object that is referred to twice gets one record."""

    def __init__(self) -> None:
        self.records: list[dict[str, Any]] = []
        self._references: dict[int, tuple[object, tuple[str, int]]] = {}  # holding the object keeps its id unique

    def encode_value(self, value: Any) -> Any:
        """Encode any value, adding the records that it needs."""
        if type(value) is list:
            return value if set(map(type, value)) <= _SCALAR_TYPES else list(map(self.encode_value, value))
        if type(value) is tuple:
            return "tuple", self.encode_value(list(value))
        if type(value) is dict:
            return "dict", self.encode_value(list(value)), self.encode_value(list(value.values()))
        if type(value) is Diagnostic:
            values = self.encode_value(dict(value.values))
            return "diagnostic", value.code, value.severity.value, value.template, values
        if isinstance(value, np.ufunc) or value is np.where or value is np.clip:
            return "numpy_function", value.__name__
        module_name = type(value).__module__
        if module_name.startswith("scipy."):
            return _encode_scipy_object(value)
        if module_name.startswith("confint.") or inspect.isroutine(value):
            return self.encode_object(value)
        return ("label", value) if isinstance(value, tuple | list) else value

    def encode_object(self, value: Any) -> tuple[Any, ...]:
        """Encode one of confint's own instances, methods or functions."""
        if inspect.ismethod(value):
            return "method", self.encode_object(value.__self__), _NAME_BY_METHOD[value.__name__]
        if inspect.isfunction(value):
            return "function", _NAME_BY_FUNCTION[_get_path(value)]
        if id(value) not in self._references:
            tag, fields = self.read_fields(value)
            encoded_fields = {key: self.encode_value(field) for key, field in fields.items()}
            self._references[id(value)] = (value, ("record", len(self.records)))
            self.records.append({"type": tag, "fields": encoded_fields})
        return self._references[id(value)][1]

    def read_fields(self, value: Any) -> tuple[str, dict[str, Any]]:
        """Return an instance's type tag and its stored fields.

        A class's `__getstate__` may compute the summaries that stand in for its rows.
        """
        tag = _TAG_BY_CLASS_PATH[_get_path(type(value))]
        attributes = parse_fields(RECORD_TYPES[tag].fields)
        if RECORD_TYPES[tag].constructor:
            return tag, {key: getattr(value, attribute) for key, attribute in attributes.items()}
        state = value._asdict() if hasattr(value, "_asdict") else value.__getstate__() or {}
        if isinstance(state, tuple):  # the class has slots
            state = state[1]
        return tag, {key: state[attribute] for key, attribute in attributes.items() if attribute in state}


def _get_path(definition: Any) -> str:
    return f"{definition.__module__.removeprefix(_PACKAGE_PREFIX)}.{definition.__qualname__}"


def _encode_scipy_object(value: Any) -> tuple[Any, ...]:
    """Encode a sparse matrix or a spline, whose own pickles name SciPy's private modules."""
    if hasattr(value, "tocsr"):
        matrix = value.tocsr()
        return "csr_array", matrix.data, matrix.indices, matrix.indptr, matrix.shape
    if hasattr(value, "t"):
        return "b_spline", value.t, value.c, value.k
    return "piecewise_polynomial", value.c, value.x
