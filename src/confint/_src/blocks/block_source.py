"""The design matrix as a sequence of row blocks, with map and reduce over them. The n×p matrix is never built.

A `BlockSource` can be mapped and reduced, wherever its rows are. A `RandomAccessBlockSource` has its rows in
memory, so it can also select and reorder them. A function declares which it needs by its annotation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_builder import BlockBuilder, BufferLayout
from confint._src.blocks.design_block import DesignBlock, get_shared_ones
from confint._src.columns import layout
from confint._src.columns.groups import compute_total_weights, select_indexed_rows
from confint._src.columns.layout import BlockRange, BlockSchedule, BlockTask
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.columns import NO_CENTERS, compute_ninthers, subtract_group_centers
from confint._src.kernels.products import accumulate_weighted_sum, multiply_by_group_matrices
from confint._src.kernels.threads import get_thread_buffer, parallel_map

Result = TypeVar("Result")
Matrix = TypeVar("Matrix", bound="BlockSource")

CENTERING_ROW_COUNT = 9  # rows per group from which the centering values are taken
_MAX_CACHED_ELEMENTS = 2**17  # a matrix that is a single block of at most this size is cached

_TARGET_BLOCK_ELEMENTS = 2**18
_BLOCK_SIZE_UNIT = 512
_MIN_BLOCK_UNITS = 2
_MAX_BLOCK_UNITS = 96
_BLOCK_SIZE_OFFSET = 24

_MIN_WINDOW_ROWS_PER_GROUP = 64  # the mean segment length from which a windowed schedule is considered
_SPARSE_WIDTH_THRESHOLD = 60
_SPARSE_COLUMNS_PER_NONZERO = 12

_SUBSAMPLE_STRIDE = 128
_SUBSAMPLE_RUN_LENGTH = 8

_MAX_PARTITION_COUNT = 8
_TARGET_ACCUMULATOR_ELEMENTS = 2**20  # over all partitions
_SERIAL_ACCUMULATOR_ELEMENTS = 2**24  # an accumulator of this size or more is not duplicated


def compute_block_size(variable_count: int) -> int:
    """Compute the rows per block: enough to amortize the call overhead, and few enough to stay in the CPU cache.

    The result is never a power of two, because such strides cause cache conflicts.
    """
    unit_count = _TARGET_BLOCK_ELEMENTS // variable_count // _BLOCK_SIZE_UNIT
    return min(max(unit_count, _MIN_BLOCK_UNITS), _MAX_BLOCK_UNITS) * _BLOCK_SIZE_UNIT - _BLOCK_SIZE_OFFSET


def _select_block_size(buffer_layout: BufferLayout) -> int:
    """Select the maximum number of rows per block."""
    return select_strategy("block_size", compute_block_size(buffer_layout.row_count))


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockSource(ABC):
    """The design matrix of K groups that are fitted together, produced block by block.

    Blocks hold basis·(x − center), with a separate center and basis per group. In these coordinates, sums lose few
    digits to rounding. A function of a block or chunk may run in another process, so it must return or accumulate its
    results, and have no other effect.

    Attributes:
        buffer_layout: The variables of each block.
        group_count: The number of groups, K.
        group_sizes: The row count of each group, of shape (K,).
        centers: The centering values, of shape (K, p), or (K, p + 1) if the outcome is centered too.
        bases: The change of basis, of shape (K, p, p).
    """

    buffer_layout: BufferLayout
    group_count: int
    group_sizes: IntArray
    centers: FloatArray | None = None
    bases: FloatArray | None = None

    @property
    @abstractmethod
    def column_tolerances(self) -> FloatArray | None:
        """An error in each column's norm that its values do not reveal, of shape (K, p), or None if there is none."""

    @property
    @abstractmethod
    def is_single_block_group(self) -> BoolArray:
        """The mask of groups that are known to lie within one block."""

    @abstractmethod
    def map_blocks(self, visit: Callable[[DesignBlock], Result]) -> Iterator[Result]:
        """Apply a function to each block, and yield the results in block order."""

    @abstractmethod
    def reduce_blocks(self, visit: Callable[..., object], *shapes: tuple[int, ...]) -> list[FloatArray]:
        """Accumulate sums over all blocks, separately for each group.

        Args:
            visit: Called as `visit(block, *sums)`. It adds each segment's contribution to each sum at the
                segment's output index.
            *shapes: The shape of each sum for one group.

        Returns:
            One array of shape (K, *shape) per shape.
        """

    @abstractmethod
    def map_chunks(self, visit: Callable[["RandomAccessBlockSource"], Result]) -> Iterator[Result]:
        """Apply a function to each chunk of rows, as an in-memory matrix in the same coordinates."""

    @abstractmethod
    def map_group_chunks(
        self, select_rows: Callable[[DesignBlock], BoolArray], visit: Callable[["RandomAccessBlockSource"], Result]
    ) -> Iterator[Result]:
        """Apply a function to chunks that never split the rows of a group that `select_rows` flags.

        The other rows may be absent from the chunks.
        """

    @abstractmethod
    def select_group(self, group: int) -> "BlockSource":
        """Select the rows of one group."""

    @abstractmethod
    def drop_rows(self, dropped: Callable[["RandomAccessBlockSource"], BoolArray]) -> "BlockSource":
        """Remove the rows that `dropped` flags in a mask over each chunk's frame. Emptied groups keep their indices."""

    @abstractmethod
    def center_columns(self, outcome: bool) -> "BlockSource":
        """Center each regressor, and optionally the outcome, at a typical value. The model needs an intercept."""

    @abstractmethod
    def subsample_for_warm_start(self, min_row_count: int) -> "RandomAccessBlockSource | None":
        """Return a subsample that is much cheaper to read, or None, as for `min_row_count` rows or fewer."""

    @abstractmethod
    def load_into_memory(self, frame: ModelFrame) -> "RandomAccessBlockSource":
        """Return the same matrix with random access, given the result of its model frame's `load_into_memory`."""

    @property
    def design(self) -> DesignInfo:
        """The description of the design columns."""
        return self.buffer_layout.design

    @property
    def coefficient_count(self) -> int:
        """The number of regressors, p."""
        return self.buffer_layout.column_count

    @property
    def variable_count(self) -> int:
        """The number of regressors plus outcomes."""
        return self.buffer_layout.variable_count

    @property
    def outcome_count(self) -> int:
        """The number of response columns."""
        return self.variable_count - self.coefficient_count

    @property
    def has_weights(self) -> bool:
        """Whether the rows have sampling or precision weights."""
        return self.buffer_layout.weights_row is not None

    @property
    def has_counts(self) -> bool:
        """Whether the rows have frequency weights."""
        return self.buffer_layout.counts_row is not None

    @property
    def has_offset(self) -> bool:
        """Whether the linear predictor has a known part."""
        return self.buffer_layout.offset_row is not None

    @property
    def is_weighted(self) -> bool:
        """Whether the rows have weights or counts."""
        return self.has_weights or self.has_counts

    @property
    def block_size(self) -> int:
        """The maximum number of rows per block."""
        return _select_block_size(self.buffer_layout)

    @property
    def is_sparse(self) -> bool:
        """Whether the blocks are mostly zeros."""
        is_mostly_zero = (
            self.coefficient_count > _SPARSE_WIDTH_THRESHOLD
            and self.bases is None
            and _SPARSE_COLUMNS_PER_NONZERO * self.design.nonzeros_per_row < self.coefficient_count
        )
        return select_strategy("block_format", "sparse" if is_mostly_zero else "dense") == "sparse"

    def _copy_coordinates_to(self, rows: Matrix, groups: IntArray | slice) -> Matrix:
        """Return `rows` with the origins and bases of the given groups of this matrix."""
        origins = None if self.centers is None else self.centers[groups]
        bases = None if self.bases is None else self.bases[groups]
        return replace(rows, centers=origins, bases=bases)

    def _transform_coordinates(
        self, values: FloatArray, x: FloatArray, origins: FloatArray | None, segments: IntArray
    ) -> None:
        """Subtract `origins` from `values`, then apply the bases to its regressor view `x`, in place."""
        if origins is not None:
            subtract_group_centers(values, origins, segments)
        if self.bases is not None:
            transformed = get_thread_buffer("rebased", *x.shape)
            multiply_by_group_matrices(self.bases, x, segments, transformed)
            x[:] = transformed

    def transform_block(self, block: DesignBlock) -> DesignBlock:
        """Copy a block that has no origin or basis, and transform it to the coordinates of this matrix."""
        values = get_thread_buffer("moved", *block.values.shape)
        values[:] = block.values
        self._transform_coordinates(values, values[: self.coefficient_count], self.centers, block.segments)
        return block._replace(
            values=values, x=values[: self.coefficient_count], outcomes=values[self.coefficient_count :]
        )

    def compute_sample_sizes(self) -> FloatArray:
        """Compute the sample size n of each group: its row count, or the sum of its frequency weights."""
        if not self.has_counts:
            return self.group_sizes.astype(np.float64)
        return self._sum_counts(weighted=False)

    def sum_weights(self) -> FloatArray:
        """Sum weight × count in each group."""
        return self._sum_counts(weighted=True) if self.is_weighted else self.compute_sample_sizes()

    def _sum_counts(self, weighted: bool) -> FloatArray:
        """Sum the counts per group, multiplied by the weights if `weighted`, without building any block."""

        def sum_chunk(chunk: RandomAccessBlockSource) -> FloatArray:
            """Compute the sums of one in-memory chunk."""
            weights = chunk.builder.weights if weighted else None
            sums = np.zeros(len(chunk.schedule.sizes))
            for first_key, _, block_ranges in chunk.schedule.tasks:
                for start, stop, segments in block_ranges:
                    indexer = layout.get_row_indexer(chunk.schedule.order, start, stop)
                    total_weights = compute_total_weights(weights, chunk.builder.counts, indexer)
                    assert total_weights is not None
                    sums[first_key + segments[:, 3]] += np.add.reduceat(total_weights, segments[:, 0])
            return sums

        return sum(self.map_chunks(sum_chunk), np.zeros(len(self.group_sizes)))

    def compute_means(self) -> FloatArray:
        """Compute the weighted mean of each regressor and outcome per group, of shape (K, p + outcome count)."""
        [sums] = self.reduce_blocks(
            lambda block, out: accumulate_weighted_sum(block.values, block.weights, block.segments, out),
            (self.variable_count,),
        )
        return sums / self.sum_weights()[:, None]


@dataclass(frozen=True, eq=False)
class RandomAccessBlockSource(BlockSource):
    """A design matrix over in-memory columns, whose rows can be selected and reordered by index.

    Attributes:
        builder: The builder that writes each block.
        row_indices: The row indices in the data source, or None for all rows.
        group_codes: The group of each indexed row, or None if there is one group.
        schedule: The row order and the block boundaries.
        _cached_blocks: The cached block, if the matrix is a single small block.
    """

    builder: BlockBuilder
    row_indices: IntArray | None
    group_codes: IntArray | None
    schedule: BlockSchedule
    _cached_blocks: list[DesignBlock] = field(default_factory=list, init=False)
    buffer_layout: BufferLayout = field(init=False)
    group_sizes: IntArray = field(init=False)

    def __post_init__(self) -> None:
        """Take the layout from the builder, and the sizes from the schedule, which has one per key."""
        object.__setattr__(self, "buffer_layout", self.builder.layout)
        object.__setattr__(self, "group_sizes", self.schedule.sizes)

    @staticmethod
    def from_builder(
        builder: BlockBuilder, index: IntArray | None, groups: IntArray | None = None, count: int = 1
    ) -> "RandomAccessBlockSource":
        """Build the matrix of the indexed rows, with a block schedule that suits the number and size of the groups."""
        block_size = _select_block_size(builder.layout)
        if groups is None or count == 1:
            schedule = layout.build_sequential_schedule(index, builder.size, block_size)
            return RandomAccessBlockSource(builder, index, None, schedule, group_count=1)
        group_indices = np.arange(count)
        if count <= block_size // _MIN_WINDOW_ROWS_PER_GROUP and len(groups) > count * block_size:
            schedule = layout.build_windowed_schedule(index, groups, group_indices, block_size)
            if schedule.sizes.min() > block_size:
                return RandomAccessBlockSource(builder, index, groups, schedule, group_count=count)
        order, group_sizes = layout.sort_rows_by_key(index, groups, count)
        schedule = layout.build_sorted_schedule(order, group_sizes, group_indices, block_size)
        return RandomAccessBlockSource(builder, index, groups, schedule, group_count=count)

    @property
    def column_tolerances(self) -> FloatArray | None:
        """The builder's column tolerances."""
        return self.builder.column_tolerances

    def load_into_memory(self, frame: ModelFrame) -> "RandomAccessBlockSource":
        """Return the matrix itself."""
        return self

    @property
    def is_single_block_group(self) -> BoolArray:
        """The mask of groups that lie within one block."""
        return self.schedule.sizes <= self.block_size

    def map_chunks(self, visit: Callable[["RandomAccessBlockSource"], Result]) -> Iterator[Result]:
        """Apply a function to the matrix itself, which is a single chunk."""
        yield visit(self)

    def map_group_chunks(
        self, select_rows: Callable[[DesignBlock], BoolArray], visit: Callable[["RandomAccessBlockSource"], Result]
    ) -> Iterator[Result]:
        """Apply a function to the matrix itself, which splits no group."""
        return self.map_chunks(visit)

    def replace_schedule(self, schedule: BlockSchedule) -> "RandomAccessBlockSource":
        """Return the matrix with another schedule and the same coordinates. Sums are then per key of that schedule."""
        return replace(self, schedule=schedule)

    def replace_builder(self, builder: BlockBuilder) -> "RandomAccessBlockSource":
        """Return a matrix with the same rows and groups, and the columns of another builder."""
        return RandomAccessBlockSource.from_builder(builder, self.row_indices, self.group_codes, self.group_count)

    def select_source_rows(self, row_indices: IntArray, group: int = 0) -> "RandomAccessBlockSource":
        """Select rows of one group by their indices in the data source, in that group's coordinates."""
        return self._copy_coordinates_to(
            RandomAccessBlockSource.from_builder(self.builder, row_indices), slice(group, group + 1)
        )

    def _filter_rows(
        self, mask: BoolArray, group_codes: IntArray | None, group_count: int
    ) -> "RandomAccessBlockSource":
        """Select the rows where `mask` is true, without origins or bases. Both arrays match `row_indices`."""
        selected = np.flatnonzero(mask)
        index = selected if self.row_indices is None else self.row_indices[selected]
        return RandomAccessBlockSource.from_builder(
            self.builder, index, None if group_codes is None else group_codes[selected], group_count
        )

    def select_rows(self, indices: IntArray) -> "RandomAccessBlockSource":
        """Select rows of a single-group matrix by their indices within it."""
        return self.select_source_rows(indices if self.row_indices is None else self.row_indices[indices])

    def subsample_for_warm_start(self, min_row_count: int) -> "RandomAccessBlockSource | None":
        """Subsample one row in 16, in runs of eight, if there is a single group with more than `min_row_count` rows."""
        row_count = int(self.schedule.sizes[0])
        if self.group_count != 1 or row_count <= max(min_row_count, _SUBSAMPLE_STRIDE):
            return None
        run_starts = np.arange(0, row_count - _SUBSAMPLE_RUN_LENGTH, _SUBSAMPLE_STRIDE)
        return self.select_rows((run_starts[:, None] + np.arange(_SUBSAMPLE_RUN_LENGTH)).ravel())

    def select_group(self, group: int) -> "RandomAccessBlockSource":
        """Select the rows of one group."""
        if self.group_codes is None:
            return self
        order, offsets = self._rows_by_group
        return self.select_source_rows(order[offsets[group] : offsets[group + 1]], group)

    def select_groups(self, groups: IntArray) -> "RandomAccessBlockSource":
        """Select the rows of the given groups, which are renumbered from 0."""
        assert self.group_codes is not None
        new_group_indices = np.full(self.group_count, -1, np.int32)
        new_group_indices[groups] = np.arange(len(groups))
        codes = new_group_indices[self.group_codes]
        return self._copy_coordinates_to(self._filter_rows(codes >= 0, codes, len(groups)), groups)

    @cached_property
    def _rows_by_group(self) -> tuple[IntArray, IntArray]:
        """The row indices in the data source sorted by group, and the group offsets into them, of shape (K + 1,)."""
        assert self.group_codes is not None
        order, group_sizes = layout.sort_rows_by_key(self.row_indices, self.group_codes, self.group_count)
        return order, np.r_[0, group_sizes.cumsum()]

    def drop_rows(self, dropped: Callable[["RandomAccessBlockSource"], BoolArray]) -> "RandomAccessBlockSource":
        """Remove the rows that `dropped` flags in a mask over the data source. Emptied groups keep their indices."""
        is_retained = ~select_indexed_rows(dropped(self), self.row_indices)
        return self._copy_coordinates_to(
            self._filter_rows(is_retained, self.group_codes, self.group_count), slice(None)
        )

    def center_columns(self, outcome: bool) -> "RandomAccessBlockSource":
        """Center each regressor, and optionally the outcome, at a typical value. The model needs an intercept."""
        origins = np.zeros((self.group_count, self.coefficient_count + outcome))
        block_ranges = [block_range for task in self.schedule.tasks for block_range in task.block_ranges]
        # For small data, subsampling would cost more than reading every row.
        is_small = len(block_ranges) == 1 or self.schedule.sizes.max() <= 4 * CENTERING_ROW_COUNT
        subsample = self if is_small else self.replace_schedule(self._build_centering_schedule(block_ranges))
        for _ in subsample.map_blocks(lambda block: compute_ninthers(block.values, block.segments, origins)):
            pass
        origins[:, 0] = 0.0

        centered = replace(self, centers=origins)
        if self._cached_blocks:
            cached_block = self._cached_blocks.pop()
            centered._cached_blocks.append(cached_block)
            subtract_group_centers(cached_block.values, origins, cached_block.segments)
        return centered

    def _build_centering_schedule(self, block_ranges: list[BlockRange]) -> BlockSchedule:
        """Schedule `CENTERING_ROW_COUNT` evenly spaced rows per group: with several, from its longest segment."""
        if self.group_codes is None:
            indices = np.arange(CENTERING_ROW_COUNT) * self.schedule.sizes[0] // CENTERING_ROW_COUNT
            return layout.build_sequential_schedule(
                self.schedule.get_row_indices(indices), CENTERING_ROW_COUNT, CENTERING_ROW_COUNT
            )
        segments = np.concatenate([segments[:, :3] + (start, start, 0) for start, _, segments in block_ranges])
        longest_segments = np.empty((self.group_count, 3), np.int64)
        # In order of increasing length, the last assignment to a group is its longest segment.
        segments = segments[np.argsort(segments[:, 1] - segments[:, 0], kind="stable")]
        longest_segments[segments[:, 2]] = segments
        starts = longest_segments[:, :1]
        stops = longest_segments[:, 1:2]
        indices = (starts + (stops - starts) * np.arange(CENTERING_ROW_COUNT) // CENTERING_ROW_COUNT).ravel()
        order = self.schedule.get_row_indices(indices)
        return layout.build_sorted_schedule(
            order, np.full(self.group_count, CENTERING_ROW_COUNT), np.arange(self.group_count), self.block_size
        )

    def _build_block(self, block_range: BlockRange) -> DesignBlock:
        """Build one block in the coordinates of this matrix, or return the cached block."""
        if self._cached_blocks:
            return self._cached_blocks[0]
        builder = self.builder
        buffer_layout = builder.layout
        start, stop, segments = block_range
        size = stop - start
        tasks = self.schedule.tasks
        should_cache = (
            len(tasks) == 1 == len(tasks[0].block_ranges) and size * buffer_layout.row_count <= _MAX_CACHED_ELEMENTS
        )
        buffer = (
            np.empty((buffer_layout.row_count, size))
            if should_cache
            else get_thread_buffer("block", buffer_layout.row_count, size)
        )

        # With one group, the builder may subtract some origins while it copies. It zeroes those in this view.
        origins = self.centers
        pending_origins = NO_CENTERS
        if origins is not None and len(origins) == 1:
            origins = origins.copy()
            pending_origins = origins[0]
        builder.fill_block(self.schedule.order, start, stop, buffer, pending_origins)
        values = buffer[: buffer_layout.variable_count]
        x = buffer[: buffer_layout.column_count]
        self._transform_coordinates(values, x, origins, segments)

        weights = get_shared_ones(size) if buffer_layout.weights_row is None else buffer[buffer_layout.weights_row]
        counts = None if buffer_layout.counts_row is None else buffer[buffer_layout.counts_row]
        if counts is not None:
            weights = weights * counts
        offset = None if buffer_layout.offset_row is None else buffer[buffer_layout.offset_row]
        outcomes = values[buffer_layout.column_count :]
        block = DesignBlock(values, x, outcomes, weights, counts, offset, segments, self.schedule.order, start)
        if should_cache:
            self._cached_blocks.append(block)
        return block

    def collect_column(self, visit: Callable[[DesignBlock], FloatArray]) -> FloatArray:
        """Collect one value per row into a column of the data source's length, with 0 in the other rows."""
        values = np.zeros(self.builder.size)
        list(self.map_blocks(lambda block: values.__setitem__(block.row_selector, visit(block))))
        return values

    def _map_tasks(self, run_task: Callable[[BlockTask], Result]) -> Iterator[Result]:
        """Apply a function to each task, in parallel if the matrix is large.

        Without regressors, the loss itself may be expensive, so the matrix always counts as large.
        """
        element_count = self.schedule.sizes.sum() * self.builder.layout.row_count if self.coefficient_count else np.inf
        return parallel_map(run_task, self.schedule.tasks, element_count)

    def map_blocks(self, visit: Callable[[DesignBlock], Result]) -> Iterator[Result]:
        """Apply a function to each block in parallel, and yield the results in block order."""

        def run_task(task: BlockTask) -> list[Result]:
            """Apply the function to the blocks of one task."""
            with np.errstate(all="ignore"):
                return [visit(self._build_block(block_range)) for block_range in task.block_ranges]

        for results in self._map_tasks(run_task):
            yield from results

    def reduce_blocks(self, visit: Callable[..., object], *shapes: tuple[int, ...]) -> list[FloatArray]:
        """Accumulate sums over all blocks, separately for each key of the schedule."""

        tasks = self.schedule.tasks
        key_count = len(self.schedule.sizes)
        if len(tasks) == 1 and tasks[0].stop_key - tasks[0].start_key == key_count:
            return self._reduce_task(visit, shapes, tasks[0])
        results = [np.zeros((key_count, *shape)) for shape in shapes]
        for task, task_sums in zip(tasks, self._map_tasks(partial(self._reduce_task, visit, shapes)), strict=True):
            for result, task_sum in zip(results, task_sums, strict=True):
                result[task.start_key : task.stop_key] += task_sum
        return results

    @np.errstate(all="ignore")
    def _reduce_task(
        self, visit: Callable[..., object], shapes: Sequence[tuple[int, ...]], task: BlockTask
    ) -> list[FloatArray]:
        """Accumulate the sums over the blocks of one task."""
        key_count = task.stop_key - task.start_key
        sums = [np.zeros((key_count, *shape)) for shape in shapes]
        for block_range in task.block_ranges:
            visit(self._build_block(block_range), *sums)
        return sums

    def partition_blocks(self, accumulator_size: int) -> list["RandomAccessBlockSource"]:
        """Partition the blocks into consecutive ranges, each of which one thread processes sequentially.

        There are as many partitions as can each have a private accumulator of `accumulator_size` elements.
        """
        block_ranges = [block_range for task in self.schedule.tasks for block_range in task.block_ranges]
        min_count = 2 if accumulator_size < _SERIAL_ACCUMULATOR_ELEMENTS else 1
        max_count = int(np.clip(_TARGET_ACCUMULATOR_ELEMENTS // accumulator_size, min_count, _MAX_PARTITION_COUNT))
        if len(block_ranges) == 1:
            return [self]
        partition_count = min(len(block_ranges), max_count)
        boundaries = np.linspace(0, len(block_ranges), partition_count + 1).astype(int)
        tasks = [BlockTask(0, self.group_count, block_ranges[start:stop]) for start, stop in pairwise(boundaries)]
        return [self.replace_schedule(replace(self.schedule, tasks=[task])) for task in tasks]


def as_random_access(rows: BlockSource) -> RandomAccessBlockSource:
    """Narrow the type of a matrix that the estimator or the post-estimation method has loaded into memory."""
    assert isinstance(rows, RandomAccessBlockSource), "Call require_in_memory() or load_into_memory() first."
    return rows
