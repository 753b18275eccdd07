"""A Dask DataFrame as chunks. The caller's scheduler runs the block functions on the workers that hold the rows."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import cloudpickle
import dask
import numpy as np
from pandas.api.types import is_string_dtype

from confint._src.base.errors import InferenceError, InvalidInputError, UnsupportedOptionError, format_value
from confint._src.blocks.streaming.chunked_source import ChunkedSource
from confint._src.blocks.streaming.chunks import BucketFunction, ChunkCollection, partition_chunk, reduce_pairwise
from confint._src.blocks.streaming.stacking import concatenate_chunks, take_chunk_rows
from confint._src.columns.tables import DataSource, build_source_from_pandas
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.threads import disable_parallelism

Result = TypeVar("Result")


class DaskSource(ChunkedSource):
    """A Dask DataFrame, whose partitions are computed again on every pass."""

    is_volatile = True

    def __init__(self, frame: Any) -> None:
        """Wrap `frame` without computing it."""
        super().__init__(frame, frame.columns.tolist())

    def load_columns(self, numbers: Sequence[str], labels: Sequence[str], operation_name: str) -> DataSource:
        """Raise an InferenceError, because a Dask DataFrame is never collected implicitly."""
        raise UnsupportedOptionError(
            f"{operation_name} needs its rows in memory at once, and a Dask DataFrame is never collected implicitly. "
            "If they fit, pass data[columns].compute()."
        )

    def split_into_chunks(
        self, numbers: Sequence[str], labels: Sequence[str], read: Callable[[DataSource], ModelFrame], always: bool
    ) -> ChunkCollection:
        """Return one lazy chunk per partition, which `read` converts to a model frame."""
        declared_types = {self.keys[name]: self.source.dtypes[self.keys[name]] for name in labels}

        def open_partition(frame: Any, index: int) -> ModelFrame:
            """Validate a partition and build its model frame."""
            try:
                _check_partition_types(frame, declared_types)
                return read(build_source_from_pandas(frame))
            except InferenceError as error:
                raise type(error)(f"In partition {index:,}: {error}") from None

        partitions = self.source[[self.keys[name] for name in dict.fromkeys([*numbers, *labels])]].to_delayed()
        return _DaskChunks([(partition, index) for index, partition in enumerate(partitions)], open_item=open_partition)


def _check_partition_types(partition: Any, declared_types: dict[Any, Any]) -> None:
    """Reject labels that are text in some partitions only, which would make 7 and "7" two clusters."""
    for name, declared_type in declared_types.items():
        column = partition[name]
        values = column.cat.categories if column.dtype.name == "category" else column.dropna()
        if declared_type.name == "category":  # Dask has a placeholder for categories that it does not know
            is_known = "__UNKNOWN_CATEGORIES__" not in declared_type.categories
            declared_type = declared_type.categories.dtype if is_known else np.dtype(object)
        if declared_type.name != "object" and len(values) and is_string_dtype(values) != is_string_dtype(declared_type):
            raise InvalidInputError(
                f"Column {format_value(name)} has type {column.dtype}, and the frame declares {declared_type}. Convert "
                "it to one type in all the partitions."
            )


class _OpaqueFunction:
    """A function that Dask does not traverse. It is single-threaded, because the scheduler already uses the cores."""

    def __init__(self, function: Callable[..., Any] | bytes) -> None:
        """Wrap a function or its pickle."""
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the function once, with everything that it refers to."""
        pickled = self.function if isinstance(self.function, bytes) else cloudpickle.dumps(self.function)
        return _OpaqueFunction, (pickled,)

    def call_function(self, *arguments: Any) -> Any:
        """Call the function, unpickling it on first use."""
        function = self.function
        if isinstance(function, bytes):
            function = pickle.loads(function)
            self.function = function
        with disable_parallelism(), np.errstate(all="ignore"):
            return function(*arguments)


def _execute_task(function: _OpaqueFunction, *arguments: Any) -> Any:
    """Call `function` as a Dask task."""
    return function.call_function(*arguments)


def _delay_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a delayed version of `function`, which is one node of the graph however many tasks call it."""
    function_node = dask.delayed(_OpaqueFunction(function), traverse=False, pure=False)
    build_task = dask.delayed(_execute_task, pure=False)
    return lambda *arguments: build_task(function_node, *arguments)


@dataclass(frozen=True, eq=False)
class _DaskChunks(ChunkCollection):
    """Chunks that are computed by Dask tasks.

    Attributes:
        open_item: Builds a model frame. Each item is a tuple of its arguments.
        row_filter: Returns the mask of a chunk's rows to keep, which may be none.
    """

    open_item: Callable[..., ModelFrame] = lambda *frames: concatenate_chunks(
        [frame for frame in frames if frame is not None]
    )
    row_filter: Callable[[ModelFrame], Any] | None = None

    def _build_tasks(self, function: Callable[[ModelFrame], Any]) -> list[Any]:
        """Build one task per chunk. It returns [function(chunk)], or [] if the chunk has no rows."""
        # Local variables keep `self`, and with it the data, out of the pickled closure.
        open_item = self.open_item
        recode = self.recode
        row_filter = self.row_filter

        def process_chunk(index: int, *item: Any) -> list[Any]:
            """Build the chunk, filter its rows and apply `function`."""
            chunk = open_item(*item) if recode is None else recode(open_item(*item), index)
            if row_filter is None:
                return [function(chunk)]
            row_indices = np.flatnonzero(row_filter(chunk))
            return [function(take_chunk_rows(chunk, row_indices))] if len(row_indices) else []

        build_task = _delay_function(process_chunk)
        return [build_task(index, *item) for index, item in enumerate(self.items)]

    def map(self, visit: Callable[[ModelFrame], Result]) -> Iterator[Result]:
        """Apply `visit` to each chunk, and yield the results in order."""
        return (result for results in dask.compute(*self._build_tasks(visit)) for result in results)

    def reduce(self, visit: Callable[[ModelFrame], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """Apply `visit` to each chunk, and merge the results pairwise on the workers."""
        merge_tasks = _delay_function(lambda left, right: [merge(*left, *right)] if left and right else left or right)
        result: Result = reduce_pairwise(self._build_tasks(visit), merge_tasks).compute()[0]
        return result

    def split(self, buckets: BucketFunction, count: int) -> list[Self]:
        """Return one chunk collection for each of the `count` buckets."""

        def build_row_filter(bucket: int) -> Callable[[ModelFrame], Any]:
            """Build the filter that keeps the rows of `bucket`."""
            return lambda chunk: buckets(chunk) == bucket

        return [replace(self, row_filter=build_row_filter(bucket)) for bucket in range(count)]

    def regroup(self, buckets: BucketFunction, count: int) -> Self:
        """Shuffle the rows into one chunk for each of the `count` buckets."""
        tasks = self._build_tasks(lambda chunk: dict(partition_chunk(chunk, buckets, count)))
        select_bucket = _delay_function(lambda results, bucket: results[0].get(bucket) if results else None)
        return type(self)([tuple(select_bucket(task, bucket) for task in tasks) for bucket in range(count)])
