"""Data sources that Polars reads in batches. Each is read once: into memory if it is small, else into a spill file."""

import itertools
import os
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import polars as pl

from confint._src.base.errors import (
    InferenceError,
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
)
from confint._src.base.forking import require_polars_threads
from confint._src.base.progress import iterate_with_progress
from confint._src.base.strategies import select_strategy
from confint._src.blocks.streaming import memory
from confint._src.blocks.streaming.chunked_source import ChunkedSource
from confint._src.blocks.streaming.chunks import ChunkCollection, SpilledChunks
from confint._src.blocks.streaming.spill_file import SpillFile
from confint._src.columns.tables import DataSource, FrameLibrary
from confint._src.frame.model_frame import ModelFrame

# Steps in a query plan after which Polars does not guarantee the row order.
_UNORDERED_STEP = re.compile(
    r"(?m)maintain_order: false|^[A-Z ]*JOIN\b|SORT BY (?!.*maintain_order: true)|"
    r"\.(unique|value_counts|mode|shuffle|sample\w*)\("
)
_CORRUPT_FILE_KEYWORDS = ("par1", "footer", "end of", "eof", "incomplete", "malformed")
_BYTES_PER_VALUE = 8
_BATCHES_PER_SLICE = 8


class SchemaChangedError(Exception):
    """A later batch showed that earlier ones were read with the wrong type. The updated source must be read again."""


class Batch(NamedTuple):
    """Consecutive rows of a source.

    Attributes:
        numbers: The columns that are read in their native type, by name.
        labels: The columns that are read as categorical, by name.
    """

    numbers: dict[str, pl.Series]
    labels: dict[str, pl.Series]

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return max(map(len, (self.numbers | self.labels).values()), default=0)

    @property
    def size(self) -> float:
        """The estimated size in bytes, counting at least a float64 per value."""
        columns = (*self.numbers.values(), *self.labels.values())
        return sum(max(column.estimated_size(), _BYTES_PER_VALUE * len(column)) for column in columns)


class _LoadedSource(DataSource):
    """Batches concatenated in memory."""

    def __init__(self, batches: Sequence[Batch], source: "ScannedSource") -> None:
        """Concatenate `batches` and restore the column types that `source` declares."""

        def concatenate_columns(mappings: list[dict[str, pl.Series]]) -> dict[str, Any]:
            """Concatenate each column over the batches."""
            return {
                name: source.restore_type(name, pl.concat([columns[name] for columns in mappings]))
                for name in mappings[0]
            }

        numbers = concatenate_columns([batch.numbers for batch in batches])
        labels = concatenate_columns([batch.labels for batch in batches])
        super().__init__((numbers, labels), numbers | labels, source.frame_library)

    def _load_vectors(self, numbers: Collection[str], labels: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return all the loaded columns."""
        return self.source[0], self.source[1]


@contextmanager
def translate_read_errors(source_name: str) -> Iterator[None]:
    """Convert Polars and I/O errors to an InvalidInputError that names the source."""
    require_polars_threads()
    try:
        yield
    except pl.exceptions.NoDataError:
        raise InvalidInputError(f"{source_name} is empty. It needs a header line and rows of data.") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "utf-8" in cause.lower() or "utf8" in cause.lower():
            cause = "it is not UTF-8 text. Save it as 'CSV UTF-8' or as Parquet"
        elif any(keyword in cause.lower() for keyword in _CORRUPT_FILE_KEYWORDS):
            cause = f"it is truncated or corrupt ({cause.rstrip('.')}). Save or copy it again"
        raise InvalidInputError(f"Cannot read {source_name}: {cause.rstrip('.')}.") from None


def iterate_query_batches(query: pl.LazyFrame, column_count: int) -> Iterator[pl.DataFrame]:
    """Yield the query's rows in at least one batch, so that an empty result still has its schema."""
    is_empty = True
    for frame in query.collect_batches(chunk_size=memory.compute_chunk_row_count(column_count), engine="streaming"):
        is_empty = False
        yield frame
    if is_empty:
        yield pl.DataFrame(schema=query.collect_schema())


def _iterate_slices(query: pl.LazyFrame, row_count: int, column_count: int) -> Iterator[pl.DataFrame]:
    """Yield batches by slicing a query of known length, which stops Polars from reading far ahead."""
    batch_size = memory.compute_chunk_row_count(column_count)
    slice_size = _BATCHES_PER_SLICE * batch_size
    for start in range(0, row_count, slice_size):
        yield from query.slice(start, slice_size).collect().iter_slices(batch_size)


def _get_file_fingerprint(path: str) -> tuple[int, ...]:
    """Return the file's size, modification time and inode."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ino


class ScannedSource(ChunkedSource):
    """A data source that is read sequentially in batches.

    Attributes:
        row_count: The exact row count, or 0 if it is unknown.
        estimated_row_count: An estimate that is used when `row_count` is unknown.
        source_name: The source's name in error messages.
        fingerprints: The fingerprint of each file when it was opened, by path.
    """

    row_count = 0
    estimated_row_count = 0.0

    def __init__(
        self, names: Collection[str], source_name: str, paths: Sequence[str], library: FrameLibrary = "pandas"
    ) -> None:
        """Record the column names and the fingerprints of `paths`."""
        super().__init__(None, names, library)
        self.source_name = source_name
        self.fingerprints = {path: _get_file_fingerprint(path) for path in paths}

    @abstractmethod
    def _iterate_batches(self, numbers: Sequence[str], labels: Sequence[str]) -> Iterator[Batch]:
        """Yield these columns in row order. May raise `SchemaChangedError`."""

    def restore_type(self, name: str, column: pl.Series) -> Any:
        """Return a column in the type that it was saved with, which may be one that only pandas has."""
        return column

    def _check_unchanged(self) -> None:
        """Raise an InvalidInputError if a file has changed since it was opened."""
        for path, fingerprint in self.fingerprints.items():
            if _get_file_fingerprint(path) != fingerprint:
                raise InvalidInputError(
                    f"{format_value(path)} has changed since it was opened. Repeat the call once the file is "
                    "completely written."
                )

    def _read_batches(self, numbers: Sequence[str], labels: Sequence[str]) -> Iterator[Batch]:
        """Yield the batches with progress reporting, and check the files before and after."""
        with translate_read_errors(self.source_name):
            self._check_unchanged()
            batch_size = memory.compute_chunk_row_count(len({*numbers, *labels}))
            batch_count = -(-self.row_count // batch_size) or None
            batches = self._iterate_batches(list(dict.fromkeys(numbers)), list(dict.fromkeys(labels)))
            yield from iterate_with_progress(batches, batch_count, "Reading")
            self._check_unchanged()

    def load_columns(self, numbers: Sequence[str], labels: Sequence[str], what: str) -> DataSource:
        """Load the columns into memory. `what` names the operation in the error if they do not fit."""
        memory.check_memory_limit(_BYTES_PER_VALUE * self.row_count * len({*numbers, *labels}), what)
        while True:
            with suppress(SchemaChangedError):
                buffered = []
                byte_count = 0.0
                for batch in self._read_batches(numbers, labels):
                    byte_count += batch.size
                    memory.check_memory_limit(byte_count, what)
                    buffered.append(batch)
                return _LoadedSource(buffered, self)

    def split_into_chunks(
        self, numbers: Sequence[str], labels: Sequence[str], read: Callable[[DataSource], ModelFrame], always: bool
    ) -> DataSource | ChunkCollection:
        """Load the columns if they fit and `always` is false. Otherwise spill `read` of each batch as a chunk."""
        row_count = self.row_count or self.estimated_row_count
        must_spill = (
            always or _BYTES_PER_VALUE * row_count * len({*numbers, *labels}) > memory.get_in_memory_threshold()
        )
        byte_limit = -1 if select_strategy("spills_batches", must_spill) else memory.get_in_memory_threshold()
        while True:
            with suppress(SchemaChangedError):
                batches = self._read_batches(numbers, labels)
                buffered = []
                byte_count = 0.0
                for batch in batches:
                    buffered.append(batch)
                    byte_count += batch.size
                    if byte_count > byte_limit:
                        break
                else:
                    return _LoadedSource(buffered, self)
                first_batches = (buffered.pop(0) for _ in range(len(buffered)))
                return self._spill_batches(itertools.chain(first_batches, batches), read)

    def _spill_batches(
        self, batches: Iterator[Batch], build_frame: Callable[[DataSource], ModelFrame]
    ) -> ChunkCollection:
        """Write the model frame of each batch to a spill file."""
        spill_storage = SpillFile()
        items = []
        first_row = 0
        for batch in batches:
            try:
                chunk = build_frame(_LoadedSource([batch], self))
            except InferenceError as error:
                if not first_row:
                    raise
                raise type(error)(
                    f"In the chunk that starts at row {first_row:,}, with rows numbered from its start: {error}"
                ) from None
            items.append([spill_storage.put(chunk)])
            first_row += batch.row_count
        return SpilledChunks(items)


class LazyFrameSource(ScannedSource):
    """A LazyFrame, or the scan of some files, whose columns already have their types."""

    is_sliceable = True  # a range of rows can be read without those before it

    def __init__(
        self, query: pl.LazyFrame, source_name: str = "the LazyFrame", paths: Sequence[str] | None = None
    ) -> None:
        """Wrap `query`. `paths` is None for a caller's LazyFrame, whose rows are not counted in advance."""
        with translate_read_errors(source_name):
            library: FrameLibrary = "polars" if paths is None else "pandas"
            super().__init__(query.collect_schema().names(), source_name, paths or (), library)
            self.query = query
            self.row_count = 0 if paths is None else query.select(pl.len()).collect().item()

    def require_fixed_row_order(self, subject: str) -> None:
        """Reject matching `subject` with the rows by position if the query plan does not fix their order."""
        plan = re.sub(r'"[^"]*"', "", self.query.explain(optimized=False)) if self.frame_library == "polars" else ""
        if _UNORDERED_STEP.search(plan):
            raise UnsupportedOptionError(
                f"{subject} is matched with the rows by position, but the LazyFrame groups, joins, sorts or samples "
                "them, so their order can differ between executions. Pass data.collect() as the data."
            )

    def _build_column_expression(self, index: int) -> pl.Expr:
        """Build the expression that selects the column at `index`."""
        return pl.nth(index)

    def _iterate_batches(self, numbers: Sequence[str], labels: Sequence[str]) -> Iterator[Batch]:
        """Yield these columns in row order."""
        names = list(dict.fromkeys([*numbers, *labels]))
        index_by_name = {name: index for index, name in enumerate(self.keys)}
        query = self.query.select([self._build_column_expression(index_by_name[name]) for name in names])
        if self.row_count and self.is_sliceable:
            frames = _iterate_slices(query, self.row_count, len(names))
        else:
            frames = iterate_query_batches(query, len(names))
        for frame in frames:
            columns = dict(zip(names, frame, strict=True))
            yield Batch({name: columns[name] for name in numbers}, {name: columns[name] for name in labels})
