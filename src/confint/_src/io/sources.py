"""Conversion of the caller's `data` and `X` arguments to data sources."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from confint._src.base.errors import InvalidInputError, format_value
from confint._src.columns.arrow_schemas import get_index_names
from confint._src.columns.tables import (
    AugmentedSource,
    DataSource,
    build_source_from_columns,
    build_source_from_pandas,
    get_frame_library,
)
from confint._src.columns.vectors import is_library_instance
from confint._src.formula.parser import Factor, parse_column_or_expression

_NUMBER_PATTERN = r"[-+]?\d+\.?\d*(e[-+]?\d+)?"
_SCALAR_OPTION_NAMES = ("offset", "exposure", "trials")  # these accept one number for all rows


def as_data_source(data: Any) -> DataSource:
    """Wrap a data frame, mapping, structured array, path or lazy query as a data source."""
    if isinstance(data, DataSource):
        return data
    if is_library_instance(data, "pandas", "DataFrame"):
        return build_source_from_pandas(data)
    if is_library_instance(data, "polars", "DataFrame"):
        return DataSource(data, data.columns, "polars")
    if is_library_instance(data, "pyarrow", "Table", "RecordBatch"):
        table = DataSource(data, data.column_names, "pyarrow")
        table.index_names = get_index_names(data.schema)
        return table
    if isinstance(data, Mapping):
        return build_source_from_columns(data)
    if isinstance(data, np.ndarray) and data.dtype.names:
        return DataSource(data, data.dtype.names)
    if isinstance(data, str | os.PathLike):
        from confint._src.io.files import read

        return read(data)
    if is_library_instance(data, "polars", "LazyFrame"):
        from confint._src.io.scanning import LazyFrameSource

        return LazyFrameSource(data)
    if is_library_instance(data, "dask.dataframe", "DataFrame"):
        from confint._src.io.dask_frames import DaskSource

        return DaskSource(data)
    description = "missing" if data is None else f"of type {type(data).__name__}"
    raise InvalidInputError(
        f"The data is {description}. Pass a pandas, Polars or "
        "Arrow table, a dict of arrays, a Dask DataFrame, or the path of a file or directory."
    )


def attach_input_columns(table: DataSource, inputs: Mapping[str, Any]) -> tuple[DataSource, dict[str, Factor]]:
    """Resolve per-row arguments, each of which is a column name, an expression or an array.

    Returns:
        The data source, with an additional column per array, and the factor of each argument, by name.
    """
    factors = {}
    for option_name, values in inputs.items():
        number_match = re.fullmatch(_NUMBER_PATTERN, str(values)) if np.isscalar(values) else None
        if number_match and option_name in _SCALAR_OPTION_NAMES and values not in table.keys:
            values = np.full(table.count_rows(), float(number_match[0]))
        if not isinstance(values, str):
            table = AugmentedSource(table, values, option_name)
            values = table.name
        factors[option_name] = parse_column_or_expression(values, table.keys)
    return table, factors


def is_unlabeled_array(data: Any) -> bool:
    """Return whether `data` is array-like and has no column names."""
    is_array_like = isinstance(data, list | tuple | range) or (
        hasattr(type(data), "__array__") and not hasattr(type(data), "columns")
    )
    return is_array_like and not getattr(getattr(data, "dtype", None), "names", None)


def build_source_from_matrix(x: Any, expected: Collection[str] = ()) -> DataSource:
    """Build a data source from the regressor matrix `x`.

    A data frame keeps its column names. The columns of an array get the `expected` names, or else x0, x1, ...
    """
    if (is_library_instance(x, "pandas", "Series") or is_library_instance(x, "polars", "Series")) and len(
        expected
    ) <= 1:
        return build_source_from_columns({"x0" if x.name in (None, "") else x.name: x}, get_frame_library(x))
    if is_library_instance(x, "scipy.sparse", "spmatrix", "sparray"):
        raise InvalidInputError(
            "X is a sparse matrix. Pass X.toarray(), or use a formula, which codes categories itself."
        )
    if not is_unlabeled_array(x):
        return as_data_source(x)

    try:
        matrix = x if is_library_instance(x, "numpy.ma", "MaskedArray") else np.asarray(x)
    except ValueError:
        raise InvalidInputError("The rows of X have different lengths. Give each one value for every column.") from None
    if matrix.dtype.kind in "US" and isinstance(x, list | tuple):
        matrix = np.array(x, dtype=object)
    if matrix.ndim not in (1, 2):
        raise InvalidInputError(
            f"X has shape {matrix.shape}. Pass a row for each observation and a column for each term."
        )
    columns = list(matrix.T) if matrix.ndim == 2 else [matrix]
    if expected and len(columns) != len(expected):
        raise InvalidInputError(
            f"The array has shape {matrix.shape}, but the model has {len(expected)} columns, starting with "
            f"{format_value(next(iter(expected)))}. Pass a row for each prediction and a column for each of those."
        )
    names = expected or [f"x{index}" for index in range(len(columns))]
    return build_source_from_columns(dict(zip(names, columns, strict=True)))
