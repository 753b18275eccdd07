"""Sequences of model frames. Only these classes determine where the chunks are stored and processed."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.base.progress import iterate_with_progress
from confint._src.blocks.streaming import memory
from confint._src.blocks.streaming.spill_file import SpillFile, SpillRecord
from confint._src.blocks.streaming.stacking import concatenate_chunks, take_chunk_rows
from confint._src.columns import layout
from confint._src.frame.model_frame import ModelFrame

Result = TypeVar("Result")
BucketFunction = Callable[[ModelFrame], IntArray]  # the bucket of each used row, or -1 to omit the row

_BYTES_PER_VALUE = 8
_CHUNKS_PER_BUCKET = 4
_MERGED_CHUNK_DIVISOR = 8  # records are merged into chunks of about the in-memory threshold divided by this


@dataclass(frozen=True, eq=False)
class ChunkCollection(ABC):
    """A sequence of chunks, each of which has at least one used row.

    Attributes:
        items: One backend-specific handle per chunk.
        recode: Converts a stored frame, given its chunk index, to the chunk that callers receive.
    """

    items: list[Any]
    recode: Callable[[ModelFrame, int], ModelFrame] | None = None

    @abstractmethod
    def map(self, visit: Callable[[ModelFrame], Result]) -> Iterator[Result]:
        """Apply a function to each chunk, and yield the results in order."""

    def reduce(self, visit: Callable[[ModelFrame], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """Apply a function to each chunk, and merge the results in a fixed order."""
        return reduce_pairwise(self.map(visit), merge)

    @abstractmethod
    def split(self, buckets: BucketFunction, count: int) -> list[Self]:
        """Partition the rows into one collection for each of `count` buckets."""

    @abstractmethod
    def regroup(self, buckets: BucketFunction, count: int) -> Self:
        """Repartition the rows into one chunk per bucket. Each bucket must be non-empty and fit in memory."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty collection, so that a function that is sent to a worker never includes the data."""
        return type(self), ([],)


def reduce_pairwise(values: Iterable[Result], merge: Callable[[Result, Result], Result]) -> Result:
    """Merge `values` in a binary tree. The order is fixed, and O(log n) partial results exist at a time."""
    pending: list[Result] = []
    for count, value in enumerate(values, 1):
        pending.append(value)
        trailing_zero_count = (count & -count).bit_length() - 1
        for _ in range(trailing_zero_count):
            pending[-2:] = [merge(*pending[-2:])]
    while len(pending) > 1:
        pending[-2:] = [merge(*pending[-2:])]
    return pending[0]


def partition_chunk(
    chunk: ModelFrame, assign_buckets: BucketFunction, bucket_count: int
) -> Iterator[tuple[int, ModelFrame]]:
    """Yield the index and the rows of each bucket that occurs in `chunk`."""
    order, sizes = layout.sort_rows_by_key(None, (assign_buckets(chunk) + 1).astype(np.int32), bucket_count + 1)
    offsets = sizes.cumsum()
    for bucket in np.flatnonzero(sizes[1:]).tolist():
        yield bucket, take_chunk_rows(chunk, order[offsets[bucket] : offsets[bucket + 1]])


def assign_memory_buckets(row_counts: IntArray, column_count: int, operation_name: str) -> IntArray:
    """Assign consecutive units, with the given `row_counts`, to buckets that fit in memory."""
    memory.check_memory_limit(_BYTES_PER_VALUE * column_count * int(row_counts.max()), operation_name)
    window_indices = (row_counts.cumsum() - row_counts) // (
        _CHUNKS_PER_BUCKET * memory.compute_chunk_row_count(column_count)
    )
    return np.cumsum(np.diff(window_indices, prepend=0) > 0)


class SpilledChunks(ChunkCollection):
    """Chunks that this process reads from a spill file. Each item is a list of records that form one chunk."""

    def map(self, visit: Callable[[ModelFrame], Result]) -> Iterator[Result]:
        """Load each chunk in order, and yield `visit` of it."""
        for chunk_index, records in enumerate(iterate_with_progress(self.items, len(self.items), "Computing")):
            yield visit(self._load_chunk(records, chunk_index))

    def _load_chunk(self, records: Sequence[SpillRecord], chunk_index: int) -> ModelFrame:
        """Read and concatenate the records of one chunk."""
        chunk = concatenate_chunks([record.get() for record in records])
        return chunk if self.recode is None else self.recode(chunk, chunk_index)

    def _spill_by_bucket(self, assign_buckets: BucketFunction, bucket_count: int) -> list[list[SpillRecord]]:
        """Write the rows to a new spill file, and return the records of each bucket."""
        spill_file = SpillFile()

        def spill_chunk(chunk: ModelFrame) -> list[tuple[int, SpillRecord]]:
            """Write one record for each bucket that occurs in `chunk`."""
            return [
                (bucket, spill_file.put(rows)) for bucket, rows in partition_chunk(chunk, assign_buckets, bucket_count)
            ]

        records_by_bucket: list[list[SpillRecord]] = [[] for _ in range(bucket_count)]
        for chunk_records in self.map(spill_chunk):
            for bucket, record in chunk_records:
                records_by_bucket[bucket].append(record)
        return records_by_bucket

    def split(self, buckets: BucketFunction, count: int) -> list[Self]:
        """Partition the rows into one collection per bucket."""

        def batch_records(records: list[SpillRecord]) -> list[list[SpillRecord]]:
            """Group consecutive records into chunks of similar size in bytes."""
            byte_offsets = np.cumsum([0, *(record.size for record in records[:-1])])
            window_indices = byte_offsets // max(memory.get_in_memory_threshold() // _MERGED_CHUNK_DIVISOR, 1)
            boundaries = [0, *(np.flatnonzero(np.diff(window_indices)) + 1).tolist(), len(records)]
            return [records[start:stop] for start, stop in itertools.pairwise(boundaries)]

        records_by_bucket = self._spill_by_bucket(buckets, count)
        return [replace(self, items=batch_records(records), recode=None) for records in records_by_bucket]

    def regroup(self, buckets: BucketFunction, count: int) -> Self:
        """Repartition the rows into one chunk per bucket."""
        return replace(self, items=self._spill_by_bucket(buckets, count), recode=None)
