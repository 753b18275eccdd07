"""Batching of `by=` groups that can be fitted together. Each group must get the design of a separate fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np

from confint._src.base.arrays import BoolArray, IntArray
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource
from confint._src.blocks.streaming.streamed_frame import StreamedModelFrame
from confint._src.blocks.streaming.streamed_source import StreamedBlockSource
from confint._src.columns.groups import GroupAssignment
from confint._src.columns.vectors import build_occurrence_mask
from confint._src.formula.parser import Formula
from confint._src.frame.categorical_factors import CategoricalFactor, prepare_categorical_factor
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ChunkResponse, FrameSource, ModelFrame

_MAX_BATCH_MATRIX_ELEMENTS = 2**22  # over the p×p matrices of all groups in a batch
_MAX_GROUP_LEVEL_PAIRS = 2**28


@dataclass(frozen=True)
class GroupBatch(ABC):
    """Groups that share a design.

    Attributes:
        group_indices: The indices of the groups.
        frame: A frame whose used rows are those of these groups.
    """

    group_indices: IntArray
    frame: FrameSource

    @abstractmethod
    def build_design_matrix(self, design: DesignInfo, compute_response: ChunkResponse) -> BlockSource:
        """Build the design matrix of the batch, whose group k is `group_indices[k]`."""


@dataclass(frozen=True)
class _InMemoryBatch(GroupBatch):
    """A batch of the in-memory `full_frame`. The group codes of `frame` are indices into `group_indices`."""

    frame: ModelFrame
    full_frame: ModelFrame

    def build_design_matrix(self, design: DesignInfo, compute_response: ChunkResponse) -> RandomAccessBlockSource:
        """Build the design matrix of the batch."""
        row_indices = self.frame.row_indices
        builder = DesignBlockBuilder(design, self.full_frame, compute_response(self.full_frame), row_indices)
        group_codes = None if self.frame.groups is None else self.frame.groups.codes
        return RandomAccessBlockSource.from_builder(builder, row_indices, group_codes, len(self.group_indices))


@dataclass(frozen=True)
class _StreamedBatch(GroupBatch):
    """A batch of a streamed frame. Its chunks keep the group codes of the whole frame."""

    frame: StreamedModelFrame

    def build_design_matrix(self, design: DesignInfo, compute_response: ChunkResponse) -> StreamedBlockSource:
        """Build the design matrix of the batch."""
        return StreamedBlockSource.from_frame(self.frame, design, compute_response, self.group_indices)


def build_group_batches(formula: Formula, frame: FrameSource, together: bool) -> list[GroupBatch]:
    """Partition the groups into batches that share a design. Unless `together`, every group is a separate batch."""
    if frame.schema.groups is None:
        return _split_frame(frame, [np.zeros(1, np.int64)])
    if together:
        design_codes, column_count = _classify_group_designs(formula, frame)
    else:
        design_codes = np.arange(frame.group_count)
        column_count = 1
    sorted_groups = np.argsort(design_codes, kind="stable")
    sorted_codes = design_codes[sorted_groups]
    rank_in_design = np.arange(frame.group_count) - np.searchsorted(sorted_codes, sorted_codes)
    rank_in_batch = rank_in_design % max(1, _MAX_BATCH_MATRIX_ELEMENTS // column_count**2)
    return _split_frame(frame, np.split(sorted_groups, np.flatnonzero(rank_in_batch == 0)[1:]))


@singledispatch
def _split_frame(frame: FrameSource, groups_by_batch: list[IntArray]) -> list[GroupBatch]:
    """Build one batch for each array of ascending group indices. Each type of frame registers its implementation."""
    raise NotImplementedError(f"No batch type is registered for {type(frame).__name__}.")


@_split_frame.register
def _split_in_memory_frame(frame: ModelFrame, groups_by_batch: list[IntArray]) -> list[GroupBatch]:
    """Build batches that share the columns of `frame`."""
    if len(groups_by_batch) == 1:
        return [_InMemoryBatch(groups_by_batch[0], frame, full_frame=frame)]
    group_codes = frame.group_codes
    row_batch_indices = _assign_batch_indices(groups_by_batch)[group_codes]
    order = np.argsort(row_batch_indices, kind="stable")
    rows_by_batch = np.split(order, np.cumsum(np.bincount(row_batch_indices))[:-1])
    member_indices = np.empty(frame.group_count, np.int32)  # the index of each group within its batch
    batches: list[GroupBatch] = []
    for group_indices, rows in zip(groups_by_batch, rows_by_batch, strict=True):
        member_indices[group_indices] = np.arange(len(group_indices))
        batch_frame = replace(
            frame,
            row_indices=rows if frame.row_indices is None else frame.row_indices[rows],
            groups=GroupAssignment(member_indices[group_codes[rows]], {}, len(group_indices)),
        )
        batches.append(_InMemoryBatch(group_indices, batch_frame, full_frame=frame))
    return batches


@_split_frame.register
def _split_streamed_frame(frame: StreamedModelFrame, groups_by_batch: list[IntArray]) -> list[GroupBatch]:
    """Build batches whose passes read only their own rows."""
    frames = [frame] if len(groups_by_batch) == 1 else frame.split_groups(_assign_batch_indices(groups_by_batch))
    return [
        _StreamedBatch(group_indices, batch_frame)
        for group_indices, batch_frame in zip(groups_by_batch, frames, strict=True)
    ]


def _assign_batch_indices(groups_by_batch: list[IntArray]) -> IntArray:
    """Return the batch index of each group."""
    batch_sizes = [len(group_indices) for group_indices in groups_by_batch]
    batch_indices = np.empty(sum(batch_sizes), np.int32)
    batch_indices[np.concatenate(groups_by_batch)] = np.repeat(np.arange(len(batch_sizes)), batch_sizes)
    return batch_indices


def _classify_group_designs(formula: Formula, frame: FrameSource) -> tuple[IntArray, int]:
    """Return a code per group that is equal only for equal designs, and the approximate column count of a design."""
    group_count = frame.group_count
    column_count = len(formula.terms)
    stages = [formula] if formula.first_stage is None else [formula, formula.first_stage]
    if any(stage.stateful_transforms for stage in stages):
        return np.arange(group_count), column_count

    design_codes: IntArray = np.zeros(group_count, np.int64)
    for factor in dict.fromkeys(factor for stage in stages for factor in stage.factors):
        category = prepare_categorical_factor(factor, frame, {})
        if category is None:
            continue
        is_present = category.find_present_levels(frame)
        level_count = int(np.count_nonzero(is_present))
        if group_count * level_count > _MAX_GROUP_LEVEL_PAIRS:
            return np.arange(group_count), column_count
        has_level = _find_levels_by_group(frame, category, is_present)
        if not has_level.all():
            signatures = np.column_stack([design_codes, np.packbits(has_level, axis=1)])
            design_codes = np.unique(signatures, axis=0, return_inverse=True)[1]
        column_count += level_count
    return design_codes.ravel(), column_count


def _find_levels_by_group(frame: FrameSource, category: CategoricalFactor, is_present: BoolArray) -> BoolArray:
    """Find which of the present levels occur in each group, as a mask of shape (K, present level count)."""
    level_ranks = np.cumsum(is_present) - 1
    level_count = int(np.count_nonzero(is_present))

    def find_chunk_pairs(chunk: ModelFrame) -> BoolArray:
        """Find the (group, level) pairs of one chunk."""
        codes = chunk.select_used_rows(category.compute_codes(chunk))
        pair_codes = chunk.group_codes.astype(np.int64) * level_count + level_ranks[codes]
        return build_occurrence_mask(pair_codes, chunk.group_count * level_count)

    has_pair: BoolArray = frame.reduce_chunks(find_chunk_pairs, np.logical_or)
    return has_pair.reshape(frame.group_count, level_count)
