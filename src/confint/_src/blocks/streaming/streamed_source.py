"""The model matrix of a stream. Each chunk becomes an in-memory matrix in common coordinates, and sums are added."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import CENTERING_ROW_COUNT, BlockSource, RandomAccessBlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.blocks.streaming.chunks import assign_memory_buckets
from confint._src.blocks.streaming.streamed_frame import StreamedModelFrame
from confint._src.columns.groups import factorize_codes
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ChunkResponse, ModelFrame

Result = TypeVar("Result")


def add_elementwise(left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
    """Add two sequences of equal length element by element."""
    return [left_value + right_value for left_value, right_value in zip(left, right, strict=True)]


def locate_rows_in_chunk(rows: RandomAccessBlockSource, chunk: ModelFrame) -> IntArray | slice:
    """Return the indices of `rows` among the used rows of `chunk`."""
    if rows.row_indices is None or rows.row_indices is chunk.row_indices:
        return slice(None)
    return rows.row_indices if chunk.row_indices is None else np.searchsorted(chunk.row_indices, rows.row_indices)


def _get_group_codes(rows: RandomAccessBlockSource) -> IntArray:
    """Return the group code of each row, which is 0 if there are no groups."""
    return np.zeros(int(rows.schedule.sizes[0]), np.int32) if rows.group_codes is None else rows.group_codes


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamedBlockSource(BlockSource):
    """A design matrix that is built chunk by chunk in every pass.

    Attributes:
        stream: The streamed model frame.
        build_raw_matrix: Builds the matrix of one chunk. Its centers and bases are replaced by those of this matrix.
    """

    stream: StreamedModelFrame
    build_raw_matrix: Callable[[ModelFrame], RandomAccessBlockSource]

    @staticmethod
    def from_frame(
        stream: StreamedModelFrame, design: DesignInfo, compute_response: ChunkResponse, members: IntArray
    ) -> "StreamedBlockSource":
        """Build the matrix of the groups whose indices are `members`."""
        group_count = len(members)
        has_all_groups = group_count == stream.group_count
        member_order = np.argsort(members).astype(np.int32)
        sorted_members = members[member_order]

        def build_raw_matrix(chunk: ModelFrame) -> RandomAccessBlockSource:
            """Build the matrix of the rows of `chunk` in the selected groups."""
            index = chunk.row_indices
            groups = None
            if chunk.groups is not None:
                groups = chunk.groups.codes
                ranks = groups
                if not has_all_groups:
                    ranks = np.searchsorted(sorted_members, groups).clip(max=group_count - 1)
                    is_member = sorted_members[ranks] == groups
                    if not is_member.all():
                        index = np.flatnonzero(is_member) if index is None else index[is_member]
                        ranks = ranks[is_member]
                groups = member_order[ranks]
            builder = DesignBlockBuilder(design, stream.attach_offset(chunk), compute_response(chunk), index)
            return RandomAccessBlockSource.from_builder(builder, index, groups, group_count)

        return StreamedBlockSource(
            group_count=group_count,
            stream=stream,
            build_raw_matrix=build_raw_matrix,
            buffer_layout=build_raw_matrix(stream.schema).buffer_layout,
            group_sizes=stream.group_sizes[members],
        )

    @property
    def column_tolerances(self) -> None:
        """None, because no fixed effects are subtracted from streamed columns."""

    def build_chunk_matrix(self, chunk: ModelFrame) -> RandomAccessBlockSource:
        """Build the matrix of `chunk` in this matrix's coordinates."""
        return replace(self.build_raw_matrix(chunk), centers=self.centers, bases=self.bases)

    def load_into_memory(self, frame: ModelFrame) -> RandomAccessBlockSource:
        """Build the matrix of the chunk that has all rows."""
        return self.build_chunk_matrix(frame)

    def map_chunks(self, visit: Callable[[RandomAccessBlockSource], Result]) -> Iterator[Result]:
        """Apply a function to the matrix of each chunk that has rows."""

        def process_chunk(chunk: ModelFrame) -> list[Result]:
            """Return the chunk's result in a list, which is empty if the chunk has no rows."""
            rows = self.build_chunk_matrix(chunk)
            return [visit(rows)] if rows.schedule.tasks else []

        return (result for results in self.stream.chunks.map(process_chunk) for result in results)

    def map_blocks(self, visit: Callable[[DesignBlock], Result]) -> Iterator[Result]:
        """Apply a function to each block of each chunk, in order."""
        return (result for results in self.map_chunks(lambda rows: list(rows.map_blocks(visit))) for result in results)

    def reduce_blocks(self, visit: Callable[..., object], *shapes: tuple[int, ...]) -> list[FloatArray]:
        """Accumulate per-group sums of the given `shapes` over all chunks."""
        return self.stream.chunks.reduce(
            lambda chunk: self.build_chunk_matrix(chunk).reduce_blocks(visit, *shapes), add_elementwise
        )

    @property
    def is_single_block_group(self) -> BoolArray:
        """False for every group, since any group can span several chunks."""
        return np.zeros(self.group_count, bool)

    def map_group_chunks(
        self, select_rows: Callable[[DesignBlock], BoolArray], visit: Callable[[RandomAccessBlockSource], Result]
    ) -> Iterator[Result]:
        """Repartition the flagged rows so that no group spans chunks, and apply a function to each chunk."""

        def flag_chunk_rows(chunk: ModelFrame) -> tuple[IntArray, BoolArray]:
            """Return the group code of each used row, and whether the row is selected."""
            rows = self.build_chunk_matrix(chunk)
            is_selected = np.zeros(chunk.size, bool)
            for row_indices in rows.map_blocks(lambda block: block.row_indices[select_rows(block)]):
                is_selected[row_indices] = True
            groups = np.zeros(chunk.row_count, np.int32)
            groups[locate_rows_in_chunk(rows, chunk)] = _get_group_codes(rows)
            return groups, is_selected if chunk.row_indices is None else is_selected[chunk.row_indices]

        def count_selected_rows(chunk: ModelFrame) -> IntArray:
            """Count the selected rows of each group."""
            groups, is_selected = flag_chunk_rows(chunk)
            return np.bincount(groups[is_selected], minlength=self.group_count)

        sizes = self.stream.chunks.reduce(count_selected_rows, operator.add)
        buckets = np.full(self.group_count, -1)
        if not sizes.any():
            return iter(())
        buckets[sizes > 0] = assign_memory_buckets(
            sizes[sizes > 0], self.stream.column_count, "Satterthwaite's df, for influential rows,"
        )

        def assign_buckets(chunk: ModelFrame) -> IntArray:
            """Return the bucket of each used row, or -1 if it is not selected."""
            groups, is_selected = flag_chunk_rows(chunk)
            return np.where(is_selected, buckets[groups], -1)

        regrouped = self.stream.chunks.regroup(assign_buckets, buckets.max() + 1)
        return regrouped.map(lambda chunk: visit(self.build_chunk_matrix(chunk)))

    def select_group(self, group: int) -> BlockSource:
        """Select the rows of one group."""
        if self.group_count == 1:
            return self
        rows = replace(
            self,
            build_raw_matrix=lambda chunk: self.build_raw_matrix(chunk).select_group(group),
            group_count=1,
            group_sizes=self.group_sizes[[group]],
        )
        return self._copy_coordinates_to(rows, slice(group, group + 1))

    def drop_rows(self, dropped: Callable[[RandomAccessBlockSource], BoolArray]) -> BlockSource:
        """Remove the rows for which `dropped` is true."""

        def build_filtered_matrix(chunk: ModelFrame) -> RandomAccessBlockSource:
            """Build the matrix of the remaining rows of `chunk`."""
            return self.build_chunk_matrix(chunk).drop_rows(dropped)

        sizes: IntArray = self.stream.chunks.reduce(lambda chunk: build_filtered_matrix(chunk).schedule.sizes, np.add)
        return replace(self, build_raw_matrix=build_filtered_matrix, group_sizes=sizes)

    def center_columns(self, outcome: bool) -> BlockSource:
        """Center each group by the first chunk with `CENTERING_ROW_COUNT` of its rows, or else the one with most."""

        def compute_centers(rows: RandomAccessBlockSource) -> tuple[IntArray, IntArray, FloatArray | None]:
            """Return the groups that occur in a chunk, their capped row counts and their centers."""
            codes, groups = factorize_codes(_get_group_codes(rows))
            centers = (
                RandomAccessBlockSource.from_builder(rows.builder, rows.row_indices, codes, len(groups))
                .center_columns(outcome)
                .centers
            )
            return groups, np.minimum(rows.schedule.sizes[groups], CENTERING_ROW_COUNT), centers

        centers = np.zeros((self.group_count, self.coefficient_count + outcome))
        max_row_counts = np.zeros(self.group_count, np.int64)
        for groups, row_counts, chunk_centers in self.map_chunks(compute_centers):
            assert chunk_centers is not None
            has_more_rows = row_counts > max_row_counts[groups]
            centers[groups[has_more_rows]] = chunk_centers[has_more_rows]
            max_row_counts[groups[has_more_rows]] = row_counts[has_more_rows]
            if (max_row_counts == np.minimum(self.group_sizes, CENTERING_ROW_COUNT)).all():
                break
        return replace(self, centers=centers)

    def subsample_for_warm_start(self, min_row_count: int) -> None:
        """Return no subsample, because reading some rows of every chunk costs about as much as reading all."""
