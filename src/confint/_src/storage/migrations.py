"""The conversions of a payload from each earlier format version to the next. They are pure functions of plain data."""

from collections.abc import Callable
from typing import Any

Payload = dict[str, Any]
Fields = dict[str, Any]

_ADJUSTMENT_BY_LABEL = {"max-t": "max_t", "Šidák": "sidak", "Bonferroni": "bonferroni", "Scheffé": "scheffe"}

# The fields of version 1 that follow from others, or that were never set.
_REMOVED_FIELDS = {
    "quadratic_forms": "whitened_covariance",
    "sandwich_sums": "influence",
    "function_loss": "refused_covariances",
    "curve_loss": "refused_covariances",
}


def _encode_message(text: str, severity: str) -> tuple[Any, ...]:
    """Encode a message of version 1, which has no code, as a diagnostic."""
    return "diagnostic", "stored_message", severity, "{text}", ("dict", ["text"], [text])


def _upgrade_version_1_fields(tag: str, fields: Fields) -> Fields:
    """Convert the fields of one record of version 1."""
    upgraded = {key: value for key, value in fields.items() if key != _REMOVED_FIELDS.get(tag)}
    if tag == "max_t_distribution":
        upgraded["adjustment"] = _ADJUSTMENT_BY_LABEL[upgraded.pop("name")]
    if tag == "coefficient_table":
        upgraded["method_details"] = "".join(upgraded["description"].partition(";")[1:])
    if tag == "diagnostics":
        _, keys, groups = upgraded["entries"]
        messages = [_encode_message(text, "warning" if is_warning else "note") for _, (text, is_warning) in keys]
        upgraded["entries"] = ("dict", messages, groups)
    for key, severity in (("failures", "not_estimable"), ("warnings", "warning")):
        if key in upgraded:
            _, groups, texts = upgraded[key]
            upgraded[key] = ("dict", groups, [_encode_message(text, severity) for text in texts])
    if "inherited_notes" in upgraded:
        texts = upgraded["inherited_notes"]
        texts = texts[1] if isinstance(texts, tuple) else texts  # a tuple is encoded as ("tuple", items)
        upgraded["inherited_notes"] = [_encode_message(text, "note") for text in texts]
    return upgraded


def upgrade_1_to_2(payload: Payload) -> Payload:
    """Replace printed text by identifiers and diagnostic records, and remove redundant fields."""
    records = [
        {"type": record["type"], "fields": _upgrade_version_1_fields(record["type"], record["fields"])}
        for record in payload["records"]
    ]
    return {"format_version": 2, "records": records}


MIGRATIONS: dict[int, Callable[[Payload], Payload]] = {1: upgrade_1_to_2}
