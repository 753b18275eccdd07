"""What an Arrow schema says of its columns that Polars does not keep: pandas' types and index, and UTC offsets."""

import re
from typing import Any


def get_index_names(schema: Any) -> list[str]:
    """Return the columns in which pandas saved a frame's index."""
    return [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]


def get_pandas_metadata(schema: Any, name: str) -> dict[str, Any]:
    """Return pandas' description of a column, which is empty if pandas did not save it."""
    columns = (schema.pandas_metadata or {}).get("columns", ())
    return next((column for column in columns if column.get("field_name") == name), {})


def has_fixed_offset(arrow_type: Any) -> bool:
    """Return whether this is a timestamp with a UTC offset such as +05:30 in place of a named time zone."""
    return bool(re.match("[-+]", getattr(arrow_type, "tz", None) or ""))


def is_text_type(arrow_type: Any) -> bool:
    """Return whether this is any of Arrow's string types."""
    return str(arrow_type) in ("string", "large_string", "string_view")
