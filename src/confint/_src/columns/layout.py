"""Block schedules: the order in which a pass reads the rows, and the boundaries of its blocks.

Every row has a key, such as its group or cluster, and a pass accumulates one sum per key. A segment is a contiguous
range of a block's rows that share a key. A block's segment table has one row per segment, with the columns
(start, stop, group index, output index). Start and stop are relative to the block, and the output index is the key
minus the first key of the block's task.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.kernels.columns import ALL_ROWS_INDEX
from confint._src.kernels.ordering import compute_bucket_offsets, count_keys, scatter_to_buckets
from confint._src.kernels.threads import parallel_map, split_range

_MAX_BLOCKS_PER_TASK = 12
_MIN_TASK_COUNT = 8  # if there are that many blocks
_REMAINING_BLOCKS_DIVISOR = 4  # a task takes at most a quarter of the remaining blocks

_MIN_SORT_CHUNK_SIZE = 2**18
_MIN_SORT_ROWS_PER_KEY = 4
_MAX_SORT_CHUNK_COUNT = 8


class BlockRange(NamedTuple):
    """One block: the range from `start` to `stop` of the schedule's order, and the block's segment table."""

    start: int
    stop: int
    segments: IntArray


class BlockTask(NamedTuple):
    """Blocks that one thread processes sequentially. Their keys are in `range(start_key, stop_key)`."""

    start_key: int
    stop_key: int
    block_ranges: list[BlockRange]


@dataclass(frozen=True)
class BlockSchedule:
    """The schedule of one pass over the rows.

    The tasks depend only on the data, never on the thread count, so sums are always added in the same order.

    Attributes:
        order: The row indices in the data source, in pass order; empty for all rows in their original order.
        tasks: The units of parallel work.
        sizes: The row count of each key.
    """

    order: IntArray
    tasks: list[BlockTask]
    sizes: IntArray

    def get_row_indices(self, indices: IntArray) -> IntArray:
        """Map indices into the pass order to row indices in the data source."""
        return self.order[indices] if len(self.order) else indices


def get_row_indices(order: IntArray, start: int, stop: int) -> IntArray:
    """Return the row indices in the data source of the range from `start` to `stop` of `order`."""
    return order[start:stop] if len(order) else np.arange(start, stop)


def get_row_indexer(order: IntArray, start: int, stop: int) -> IntArray | slice:
    """Return the same rows as `get_row_indices`, but as a slice if `order` is the identity."""
    return order[start:stop] if len(order) else slice(start, stop)


def build_single_segment(size: int) -> IntArray:
    """Build the segment table of a block that is a single segment of `size` rows."""
    return np.array([[0, size, 0, 0]])


def build_sequential_schedule(index: IntArray | None, size: int, block: int) -> BlockSchedule:
    """Schedule the indexed rows, or else all `size` rows, in order under one key, with `block` rows per block."""
    row_count = size if index is None else len(index)
    block_ranges = [
        BlockRange(start, stop, build_single_segment(stop - start)) for start, stop in split_range(row_count, block)
    ]
    tasks = [BlockTask(0, 1, batch) for batch in _split_into_batches(block_ranges)]
    return BlockSchedule(ALL_ROWS_INDEX if index is None else index, tasks, np.array([row_count]))


def _split_into_batches(block_ranges: list[BlockRange]) -> list[list[BlockRange]]:
    """Split the blocks into one batch per task. Batches shrink towards the end, so that threads finish together."""
    block_count = len(block_ranges)
    max_batch_size = max(1, min(_MAX_BLOCKS_PER_TASK, block_count // _MIN_TASK_COUNT))
    boundaries = [0]
    while boundaries[-1] < block_count:
        remaining_count = block_count - boundaries[-1]
        batch_size = max(1, min(max_batch_size, remaining_count // _REMAINING_BLOCKS_DIVISOR))
        boundaries.append(boundaries[-1] + batch_size)
    return [block_ranges[start:stop] for start, stop in pairwise(boundaries)]


def sort_rows_by_key(index: IntArray | None, keys: IntArray, key_count: int) -> tuple[IntArray, IntArray]:
    """Sort the indexed rows by `keys`, which is aligned with `index`, with a stable parallel counting sort.

    Returns:
        The sorted row indices, and the row count of each key, of shape (key_count,).
    """
    order = np.empty(len(keys), np.int64)
    chunk_size = max(_MIN_SORT_CHUNK_SIZE, _MIN_SORT_ROWS_PER_KEY * key_count, len(keys) // _MAX_SORT_CHUNK_COUNT + 1)
    key_sizes = _sort_row_ranges(order, index, keys, key_count, split_range(len(keys), chunk_size))
    return order, key_sizes


def _sort_row_ranges(
    order: IntArray, index: IntArray | None, keys: IntArray, key_count: int, row_ranges: list[tuple[int, int]]
) -> IntArray:
    """Sort the union of adjacent `row_ranges` by key into the same range of `order`. Return each key's row count."""
    sizes = np.zeros((len(row_ranges), key_count), np.int64)
    write_offsets = np.empty((len(row_ranges), key_count), np.int64)
    row_indices = ALL_ROWS_INDEX if index is None else index
    chunk_indices = range(len(row_ranges))
    list(parallel_map(lambda chunk: count_keys(keys[slice(*row_ranges[chunk])], sizes[chunk]), chunk_indices))
    compute_bucket_offsets(sizes, row_ranges[0][0] if row_ranges else 0, write_offsets)
    list(
        parallel_map(
            lambda chunk: scatter_to_buckets(keys, row_indices, *row_ranges[chunk], write_offsets[chunk], order),
            chunk_indices,
        )
    )
    return np.asarray(sizes[0] if len(sizes) == 1 else sizes.sum(axis=0))


def build_sorted_schedule(order: IntArray, sizes: IntArray, group_indices: IntArray, block: int) -> BlockSchedule:
    """Schedule rows that are already sorted by key. A key that fits in one block is never split between two.

    Args:
        order: The row indices, sorted by key.
        sizes: The row count of each key.
        group_indices: The group of each key.
        block: The maximum number of rows per block.
    """
    key_stops = np.cumsum(sizes)
    boundaries = [0]
    while boundaries[-1] < len(order):
        max_stop = boundaries[-1] + block
        last_key = int(np.searchsorted(key_stops, max_stop, "right")) - 1
        can_stop_at_key = last_key >= 0 and key_stops[last_key] > boundaries[-1]
        boundaries.append(int(key_stops[last_key]) if can_stop_at_key else max_stop)

    block_ranges = []
    for start, stop in pairwise(boundaries):
        keys = np.arange(np.searchsorted(key_stops, start, "right"), np.searchsorted(key_stops, stop) + 1)
        segment_sizes = np.diff(np.minimum(key_stops[keys], stop), prepend=start)
        block_ranges.append(BlockRange(start, stop, _build_segment_table(keys, segment_sizes, group_indices)))
    return BlockSchedule(order, [_build_task(batch) for batch in _split_into_batches(block_ranges)], sizes)


def build_windowed_schedule(
    index: IntArray | None, keys: IntArray, group_indices: IntArray, window_size: int
) -> BlockSchedule:
    """Schedule rows with few keys, sorting only within windows of adjacent rows so that memory is read sequentially."""
    order = np.empty(len(keys), np.int64)

    def sort_window(row_range: tuple[int, int]) -> tuple[IntArray, BlockRange]:
        """Sort one window, and return its row count per key and its block."""
        sizes = _sort_row_ranges(order, index, keys, len(group_indices), [row_range])
        return sizes, BlockRange(*row_range, _build_segment_table(np.arange(len(sizes)), sizes, group_indices))

    sorted_windows = list(parallel_map(sort_window, split_range(len(order), window_size)))
    block_ranges = [block_range for _, block_range in sorted_windows]
    tasks = [_build_task(batch) for batch in _split_into_batches(block_ranges)]
    return BlockSchedule(order, tasks, np.sum([sizes for sizes, _ in sorted_windows], axis=0))


def _build_segment_table(keys: IntArray, sizes: IntArray, group_indices: IntArray) -> IntArray:
    """Build a block's segment table from the row count of each key, with the key itself as the output index."""
    keys = keys[sizes > 0]
    sizes = sizes[sizes > 0]
    stops = np.cumsum(sizes)
    return np.column_stack([stops - sizes, stops, group_indices[keys], keys]).astype(np.int64)


def _build_task(block_ranges: list[BlockRange]) -> BlockTask:
    """Build a task, shifting the output indices of its blocks in place so that they start at 0."""
    first_key = min(int(block_range.segments[0, 3]) for block_range in block_ranges)
    last_key = max(int(block_range.segments[-1, 3]) for block_range in block_ranges)
    for block_range in block_ranges:
        block_range.segments[:, 3] -= first_key
    return BlockTask(first_key, last_key + 1, block_ranges)
