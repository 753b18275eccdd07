"""Data sources: named columns of equal length, from any supported library or file."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from confint._src.base.errors import (
    InvalidInputError,
    format_count,
    format_unknown_name,
    format_value,
)
from confint._src.columns.vectors import as_vector, is_library_instance

FrameLibrary = Literal["pandas", "polars", "pyarrow"]


class DataSource:
    """A uniform interface to a data frame or a mapping of columns.

    Attributes:
        source: The caller's object.
        frame_library: The data frame library in which results are returned.
        index: The pandas index with which separately passed Series are aligned, if there is one.
        keys: The source's key of each column, by the column's name as a string.
        duplicate_names: The names that several columns share.
        index_names: The columns that store a saved row index, which `.` and X exclude.
    """

    index_names: Collection[str] = ()

    def __init__(
        self, source: Any, names: Collection[Any], library: FrameLibrary = "pandas", index: Any = None
    ) -> None:
        """Wrap `source`, whose columns have the keys `names`."""
        self.source = source
        self.frame_library = library
        self.index = index
        self.keys = {str(name): name for name in names}
        self.duplicate_names = [] if len(self.keys) == len(names) else _find_duplicate_names(names)

    def require_column(self, name: str) -> None:
        """Raise an InferenceError unless exactly one column is called `name`."""
        if name in getattr(self.index, "names", ()) and name not in self.keys:
            raise InvalidInputError(
                f"{format_value(name)} is the frame's index, not a column. Pass data.reset_index()."
            )
        if name not in self.keys:
            raise InvalidInputError(format_unknown_name("column", name, self.keys))
        if name in self.duplicate_names:
            raise InvalidInputError(f"Several columns are named {format_value(name)}. Rename or drop all but one.")

    def require_fixed_row_order(self, subject: str) -> None:
        """Reject matching `subject` with the rows by position if their order can differ between two reads."""

    def count_rows(self) -> int:
        """Return the row count, which may require loading the first column."""
        if not self.keys:
            return 0 if self.index is None else len(self.index)
        first_name = next(iter(self.keys))
        label_vectors = self._load_vectors([], [first_name])[1]
        return len(label_vectors[first_name])

    def fetch_columns(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Validate column names and load their vectors.

        Args:
            numbers: The columns to read in their native type.
            labels: The columns to read as categorical.

        Returns:
            Two mappings from name to vector, one per argument. They may contain additional columns.
        """
        for name in (*numbers, *labels):
            self.require_column(name)
        return self._load_vectors(numbers, labels)

    def _load_vectors(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Load the vectors for `fetch_columns`, without validating the names."""
        vectors = {name: self._get_vector(name) for name in labels}
        vectors |= {name: self._get_numeric_vector(name) for name in numbers if name not in vectors}
        return vectors, vectors

    def _get_numeric_vector(self, name: str) -> Any:
        """Return a column, as the underlying array if it is a numeric column of a pandas DataFrame.

        pandas takes longer to construct a Series than a small fit takes to use it.
        """
        source = self.source
        if self.index is not None and hasattr(type(source), "_get_column_array") and self.index is source.index:
            column_index = source.columns.get_loc(self.keys[name])
            values = source._get_column_array(column_index) if isinstance(column_index, int) else None
            if type(values) is np.ndarray and values.dtype.kind in "biuf":
                return values
        return self._get_vector(name)

    def _get_vector(self, name: str) -> Any:
        """Return a column, aligned with the rows."""
        values = self.source[self.keys[name]]
        if self.index is not None and self.index is getattr(self.source, "index", None):
            return values
        return self.align_vector(values, name)

    def align_vector(self, values: Any, name: str) -> Any:
        """Convert an array to a vector in row order. A pandas Series is aligned by its index."""
        vector = as_vector(values, name)
        if (
            type(vector) is np.ndarray
            or not is_library_instance(vector, "pandas", "Series")
            or not is_library_instance(values, "pandas", "Series")
        ):
            return vector
        index = vector.index
        if self.index is None:
            if np.array_equal(index, np.arange(len(index))):
                return vector
            raise InvalidInputError(
                f"{format_value(name)} is a pandas Series with an index of its own, but the data has no index to "
                "match it with. Make it a column of the data or, if its rows are in the data's order, pass its "
                ".to_numpy()."
            )
        if index.is_(self.index) or index.equals(self.index):
            return vector
        if index.is_unique and self.index.isin(index).all():
            return vector.reindex(self.index)
        raise InvalidInputError(
            f"{format_value(name)} is a pandas Series ({format_count(len(index), 'row')}) whose index does not match "
            f"the data's ({format_count(len(self.index), 'row')}). Make it a column of the data or, if its rows are "
            "in the data's order, pass its .to_numpy()."
        )


class AugmentedSource(DataSource):
    """A data source with one additional column, which the caller passed as a separate array.

    Attributes:
        base_source: The underlying data source.
        name: The unique name of the additional column.
        values: Its values.
    """

    def __init__(self, table: DataSource, values: Any, default: str = "y") -> None:
        """Add `values` to `table`, under its Series name or else `default`."""
        table.require_fixed_row_order("An array beside the data")
        self.name = get_series_name(values, default)
        self.index_names = table.index_names
        while self.name in table.keys:
            self.name += "_"
        index = table.index
        if is_library_instance(values, "pandas", "Series") and index is None and isinstance(table.source, Mapping):
            index = values.index
        super().__init__(table.source, [*table.keys, self.name], table.frame_library, index)
        self.duplicate_names = table.duplicate_names
        self.base_source = table
        self.values = values

    def _load_vectors(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Load the columns of the underlying source, and add the additional column to both mappings."""
        typed_names = [name for name in numbers if name != self.name]
        label_names = [name for name in labels if name != self.name]
        typed_vectors, label_vectors = self.base_source._load_vectors(typed_names, label_names)
        additional_vector = {self.name: self.align_vector(self.values, self.name)}
        return typed_vectors | additional_vector, label_vectors | additional_vector


def get_series_name(values: object, default: str) -> str:
    """Return the name of a Series, or `default` if it has none."""
    name = getattr(values, "name", None)
    return name if isinstance(name, str) and name else default


def _find_duplicate_names(names: Collection[Any]) -> list[str]:
    """Return the names that occur more than once after conversion to strings."""
    return [name for name, count in Counter(map(str, names)).items() if count > 1]


def build_source_from_columns(columns: Mapping[Any, Any], library: FrameLibrary | None = None) -> DataSource:
    """Build a data source from separate arrays. The first pandas Series among them determines the row order."""
    index = next((values.index for values in columns.values() if is_library_instance(values, "pandas", "Series")), None)
    return DataSource(columns, list(columns), library or "pandas", index)


def build_source_from_pandas(frame: Any) -> DataSource:
    """Build a data source from a pandas DataFrame."""
    labels = frame.columns
    # pandas converts Arrow strings to a list through NumPy, which takes a twentieth of a small fit.
    is_arrow = getattr(labels.dtype, "storage", None) == "pyarrow"
    names = labels.array.__arrow_array__().to_pylist() if is_arrow else labels.tolist()
    return DataSource(frame, names, "pandas", frame.index)


def get_frame_library(values: object) -> FrameLibrary:
    """Return the data frame library in which results for this data are returned."""
    package = type(values).__module__.partition(".")[0]
    if package == "polars":
        return "polars"
    return "pyarrow" if package == "pyarrow" else "pandas"
