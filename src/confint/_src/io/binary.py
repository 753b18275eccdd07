"""Parquet and Arrow files, which declare their columns' types. Polars reads the values, and PyArrow the types."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from confint._src.base.errors import (
    InvalidInputError,
    format_value,
)
from confint._src.columns.arrow_schemas import get_index_names, get_pandas_metadata, has_fixed_offset
from confint._src.io.fields import CsvDialect, LabelColumnParser
from confint._src.io.scanning import LazyFrameSource, translate_read_errors

_PARTITION_DIALECT = CsvDialect(separator="/", decimal=None, missing=("",))


class BinarySource(LazyFrameSource):
    """Parquet or Arrow IPC files with one schema."""

    def __init__(
        self, file_format: str, sources: Sequence[Any], source_name: str, paths: list[str], is_expanded: bool
    ) -> None:
        """Open the files.

        `is_expanded` says that `paths` come from a glob or a directory, whose subdirectories may be named key=value.
        """
        self.file_format = file_format
        self.sources = list(sources)
        self.converters: dict[str, Callable[[pl.Series], Any]] = {}
        self.schema = self._read_common_schema([format_value(path) for path in paths] or [source_name])
        is_partitioned = is_expanded and all("=" in Path(path).parent.name for path in paths)
        directories = Path(paths[0]).parent.parts if is_partitioned else ()
        keys = [directory.partition("=")[0] for directory in directories if "=" in directory]
        self.partition_keys = [] if set(keys) <= set(self.schema.names) else keys
        has_offsets = any(map(has_fixed_offset, self.schema.types))
        super().__init__(self._scan_with_pyarrow() if has_offsets else self._scan_with_polars(), source_name, paths)
        self.is_sliceable = not has_offsets
        self.duplicate_names = [name for name in self.partition_keys if name in self.schema.names]
        self.index_names = get_index_names(self.schema)

    @contextmanager
    def _open_file(self, source: Any) -> Iterator[Any]:
        """Open a path or a stream's content with PyArrow."""
        with pa.memory_map(source) if isinstance(source, str) else _open_in_memory(source) as file:
            yield parquet.ParquetFile(file) if self.file_format == "Parquet" else pa.ipc.open_file(file)

    def _read_common_schema(self, names: list[str]) -> Any:
        """Read the first file's Arrow schema, and check that the others have the same columns and types."""
        schemas = []
        for source, name in zip(self.sources, names, strict=True):
            with translate_read_errors(name):
                try:
                    with self._open_file(source) as file:
                        schemas.append(file.schema_arrow if self.file_format == "Parquet" else file.schema)
                except TypeError:  # pandas cannot restore its own categories of intervals
                    raise InvalidInputError(
                        f"{name} has a categorical column of intervals, as from pd.cut, which cannot be read. Save "
                        "that column as text."
                    ) from None
                except pa.ArrowException as error:
                    raise InvalidInputError(
                        f"Cannot read {name}: it is truncated or corrupt ({str(error).rstrip('.')}). Save or copy it "
                        "again."
                    ) from None
        expected_types = _get_polars_types(schemas[0])
        for schema, name in zip(schemas[1:], names[1:], strict=True):
            types = _get_polars_types(schema)
            for column in expected_types | types:
                if expected_types.get(column) != types.get(column):
                    raise InvalidInputError(
                        f"Column {format_value(column)} is {expected_types.get(column, 'absent')} in {names[0]} and "
                        f"{types.get(column, 'absent')} in {name}. Save the files with the same schema."
                    )
        return schemas[0]

    def _scan_with_polars(self) -> pl.LazyFrame:
        """Scan the files with Polars, reading partition keys as text."""
        scan: Any = pl.scan_parquet if self.file_format == "Parquet" else pl.scan_ipc
        key_types = dict.fromkeys(self.partition_keys, pl.String) or None
        return scan(self.sources, glob=False, hive_partitioning=bool(key_types), hive_schema=key_types)  # type: ignore[no-any-return]

    def _scan_with_pyarrow(self) -> pl.LazyFrame:
        """Scan files with UTC offsets, which Polars cannot open. Their timestamps are converted to UTC."""
        from pyarrow import dataset

        file_format = dataset.ParquetFileFormat() if self.file_format == "Parquet" else dataset.IpcFileFormat()
        key_schema = pa.schema([(key, pa.string()) for key in self.partition_keys])
        schema = pa.unify_schemas([_replace_offsets(self.schema), key_schema])
        if isinstance(self.sources[0], str):
            partitioning = dataset.partitioning(key_schema, flavor="hive")
            files = dataset.dataset(self.sources, schema, file_format, partitioning=partitioning)
        else:
            files = dataset.FileSystemDataset(
                [file_format.make_fragment(_open_in_memory(self.sources[0]))], schema, file_format
            )
        return pl.scan_pyarrow_dataset(files)

    def _build_column_expression(self, index: int) -> pl.Expr:
        """Build the expression that selects the column at `index`, with its partition type or category order."""
        name, polars_type = list(self.query.collect_schema().items())[index]
        column = pl.nth(index)
        if name in self.partition_keys:
            return self._parse_partition_key(name, column)
        if hasattr(polars_type, "ext_storage"):
            return column.ext.storage()
        categories = self._read_categories(name) if polars_type == pl.Categorical else None
        return column if categories is None else column.cast(pl.Enum(categories))

    def _parse_partition_key(self, name: str, column: pl.Expr) -> pl.Expr:
        """Convert directory names to numbers only if all are canonical, so that the code 01001 keeps its zero."""
        if get_pandas_metadata(self.schema, name).get("numpy_type") in ("str", "string", "object"):
            return column
        values = self.query.select(column.unique()).collect(engine="streaming").to_series().drop_nulls()
        if values.str.to_lowercase().is_in(["true", "false"]).all():
            return column.str.to_lowercase() == "true"
        if values.str.contains(r"^\d{4}-\d\d-\d\d$").all():
            return column.str.to_date("%Y-%m-%d")
        return column.cast(LabelColumnParser(name, _PARTITION_DIALECT).parse_batch(values).dtype)

    def _read_categories(self, name: str) -> list[Any] | None:
        """Read the levels of a saved category, or None if their order is undeclared or differs between the files."""
        declared_type = self.schema.field(name).type if name in self.schema.names else None
        if not isinstance(declared_type, pa.DictionaryType) or not (
            declared_type.ordered or self.schema.pandas_metadata
        ):
            return None
        orders = set()
        for source in self.sources:
            with self._open_file(source) as file:
                if self.file_format == "Parquet":
                    batches = [
                        next(file.iter_batches(1, [index], [name]), None) for index in range(file.num_row_groups)
                    ]
                else:
                    batches = [file.get_batch(index) for index in range(min(file.num_record_batches, 1))]
                orders |= {tuple(batch[name].dictionary.to_pylist()) for batch in batches if batch is not None}
        return list(orders.pop()) or None if len(orders) == 1 else None

    def restore_type(self, name: str, column: pl.Series) -> Any:
        """Return a column in the type that it was saved with."""
        if name not in self.converters:
            self.converters[name] = self._build_converter(name, column.dtype)
        return self.converters[name](column)

    def _build_converter(self, name: str, polars_type: pl.DataType) -> Callable[[pl.Series], Any]:
        """Build the function that restores numeric categories, periods, intervals and UTC offsets."""
        metadata = get_pandas_metadata(self.schema, name)
        arrow_type = self.schema.field(name).type if name in self.schema.names else None
        is_category = metadata.get("pandas_type") == "categorical" or isinstance(arrow_type, pa.DictionaryType)
        is_category = is_category and not polars_type.is_nested()  # which is rejected as a label
        is_extension = str(metadata.get("numpy_type")).startswith(("period", "interval"))
        if isinstance(polars_type, pl.Enum | pl.Categorical) or not (
            is_category or is_extension or has_fixed_offset(arrow_type)
        ):
            return lambda column: column
        import pandas as pd

        if is_category:
            category_type = pd.CategoricalDtype(self._read_categories(name))
            return lambda column: column.to_pandas().astype(category_type)
        if is_extension:
            extension_type = pd.api.types.pandas_dtype(metadata["numpy_type"])
            return lambda column: pd.Series(extension_type.__from_arrow__(column.to_arrow()))
        return lambda column: column.to_arrow().cast(arrow_type).to_pandas()


def _open_in_memory(source: Any) -> Any:
    """Open a stream's content, which is bytes or a temporary file."""
    return pa.BufferReader(
        source if isinstance(source, bytes) else mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_READ)
    )


def _replace_offsets(schema: Any) -> Any:
    """Return `schema` with each fixed UTC offset replaced by UTC."""
    fields = (
        field.with_type(pa.timestamp(field.type.unit, "UTC")) if has_fixed_offset(field.type) else field
        for field in schema
    )
    return pa.schema(fields)


def _get_polars_types(schema: Any) -> dict[str, Any]:
    """Return the types as Polars has them, in which Arrow's several kinds of string or dictionary are one."""
    return dict(pl.Schema(_replace_offsets(schema)))
