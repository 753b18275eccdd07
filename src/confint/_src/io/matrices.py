"""A data source for user-defined functions, in which a 2-D array is one column with a vector per row."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from confint._src.columns.tables import DataSource, get_frame_library
from confint._src.columns.vectors import is_library_instance
from confint._src.io.sources import as_data_source, is_unlabeled_array

BARE_ARRAY_NAME = "x"  # the column name of data that is a single unlabeled array


class MatrixColumnSource(DataSource):
    """A data source that exposes each element of a vector-valued column as a scalar column, named like `X[0]`.

    Attributes:
        is_unlabeled_array: Whether the data is a single unlabeled array, which becomes the column `x`.
        base_source: The underlying data source.
        shapes: The shape of one row of each column; () for a scalar column.
        element_columns: The element columns that `flatten_columns` has registered, by name.
    """

    def __init__(self, data: Any) -> None:
        """Wrap `data`, which is an array or anything that `as_data_source` accepts."""
        self.is_unlabeled_array = is_unlabeled_array(data)
        table = as_data_source({BARE_ARRAY_NAME: data} if self.is_unlabeled_array else data)
        self.base_source = table
        super().__init__(
            table.source,
            table.keys,
            get_frame_library(data) if self.is_unlabeled_array else table.frame_library,
            table.index,
        )
        self.duplicate_names = table.duplicate_names
        self.shapes = {name: self._get_row_shape(name) for name in table.keys}
        self.element_columns: dict[str, Any] = {}

    def _get_row_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of one row of the column `name`."""
        values = self.source[self.base_source.keys[name]] if isinstance(self.source, Mapping) else ()
        if isinstance(values, list | tuple) and len(values) and isinstance(values[0], list | tuple | np.ndarray):
            return np.shape(values[0])
        return tuple(getattr(values, "shape", ())[1:])

    def flatten_columns(self, column_names: Iterable[str]) -> list[str]:
        """Register every element of the named columns as a column that can be fetched, and return their names."""
        element_names = []
        for column_name in column_names:
            if not self.shapes[column_name]:
                element_names.append(column_name)
                continue
            values = self.source[self.base_source.keys[column_name]]
            matrix = values if is_library_instance(values, "pandas", "DataFrame") else np.asarray(values)
            for element_index in np.ndindex(self.shapes[column_name]):
                name = f"{column_name}{list(element_index)}"
                element_names.append(name)
                self.keys[name] = name
                if isinstance(matrix, np.ndarray):
                    self.element_columns[name] = matrix[:, *element_index]
                else:
                    self.element_columns[name] = matrix.iloc[:, element_index[0]]
                    if self.index is None:
                        self.index = matrix.index
        return element_names

    def _load_vectors(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Load the scalar columns from the underlying source, and add the requested element columns."""
        scalar_names = [name for name in numbers if name not in self.element_columns]
        typed_vectors, label_vectors = self.base_source._load_vectors(scalar_names, labels)
        element_vectors = {
            name: self.align_vector(self.element_columns[name], name)
            for name in numbers
            if name in self.element_columns
        }
        return typed_vectors | element_vectors, label_vectors
