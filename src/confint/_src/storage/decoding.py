"""From a payload, as `encoding` describes it, to a result."""

from typing import Any

import numpy as np

from confint._src.base.diagnostics import Diagnostic, Severity
from confint._src.base.errors import UnsupportedOptionError
from confint._src.storage.migrations import MIGRATIONS, Payload
from confint._src.storage.schema import (
    FORMAT_VERSION,
    FUNCTIONS,
    METHODS,
    RECORD_TYPES,
    RecordType,
    load_definition,
    parse_fields,
)


def _restore_result(payload: Payload) -> Any:
    """Restore a result. Every pickle names this function as `confint._restore_result`, so that name is permanent.

    Raises:
        UnsupportedOptionError: If a later release of confint wrote the payload.
    """
    version = payload["format_version"]
    if version > FORMAT_VERSION:
        raise UnsupportedOptionError(
            f"This result is stored in format version {version}, and this release of confint reads up to version "
            f"{FORMAT_VERSION}. Upgrade confint."
        )
    for earlier_version in range(version, FORMAT_VERSION):
        payload = MIGRATIONS[earlier_version](payload)
    instances: list[Any] = []
    for record in payload["records"]:
        fields = {key: _decode_value(value, instances) for key, value in record["fields"].items()}
        instances.append(_build_instance(RECORD_TYPES[record["type"]], fields))
    return instances[-1]


_restore_result.__module__ = "confint"
restore_result = _restore_result


def _build_instance(record_type: RecordType, fields: dict[str, Any]) -> Any:
    """Build an instance without running its constructor, which may need rows."""
    record_class = load_definition(record_type.class_path)
    attributes = parse_fields(record_type.fields)
    state = dict.fromkeys(record_type.detached.split()) | {attributes[key]: value for key, value in fields.items()}
    if record_type.constructor:
        return load_definition(record_type.constructor)(**state)
    if issubclass(record_class, tuple):
        return record_class(**state)
    instance = object.__new__(record_class)
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
    else:
        for attribute, value in state.items():
            object.__setattr__(instance, attribute, value)
    return instance


def _decode_value(value: Any, instances: list[Any]) -> Any:
    """Decode a value, given the instances of the earlier records."""
    if type(value) is list:
        has_encoded_items = not set(map(type, value)).isdisjoint((list, tuple))
        return [_decode_value(item, instances) for item in value] if has_encoded_items else value
    if type(value) is not tuple:
        return value
    match value:
        case "record", index:
            return instances[index]
        case "tuple", items:
            return tuple(_decode_value(items, instances))
        case "dict", keys, items:
            return dict(zip(_decode_value(keys, instances), _decode_value(items, instances), strict=True))
        case "diagnostic", code, severity, template, values:
            return Diagnostic(code, Severity(severity), template, tuple(_decode_value(values, instances).items()))
        case "label", label:
            return label
        case "method", owner, name:
            return getattr(_decode_value(owner, instances), METHODS[name])
        case "function", name:
            return load_definition(FUNCTIONS[name])
        case "numpy_function", name:
            return getattr(np, name)
    return _decode_scipy_object(*value)


def _decode_scipy_object(kind: str, *parts: Any) -> Any:
    if kind == "csr_array":
        from scipy.sparse import csr_array

        return csr_array(parts[:3], shape=parts[3])
    from scipy.interpolate import BSpline, PPoly

    return (BSpline if kind == "b_spline" else PPoly)(*parts)
