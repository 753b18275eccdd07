"""The first pass over a chunked source, which determines its levels, groups and dropped rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import InvalidInputError, format_value
from confint._src.blocks.streaming.chunked_source import ChunkedSource
from confint._src.blocks.streaming.chunks import ChunkCollection
from confint._src.blocks.streaming.fingerprint import Fingerprint, combine_fingerprints, compute_fingerprint
from confint._src.blocks.streaming.stacking import take_chunk_rows
from confint._src.blocks.streaming.streamed_frame import SourceReader, StreamedModelFrame
from confint._src.columns.groups import GroupAssignment, select_indexed_rows
from confint._src.columns.tables import DataSource
from confint._src.columns.vectors import CategoricalColumn, check_level_count
from confint._src.frame.building import build_model_frame, build_no_rows_error, format_missing_reason
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.frame.observation_options import ObservationOptions

_ColumnKey = tuple[str, str]  # the model frame's attribute, "columns" or "labels", and the column name

_MISSING_VALUE_REASON = ""  # placeholder until the columns with missing values are known for all chunks


def build_chunked_model_frame(
    table: ChunkedSource,
    numeric_names: Sequence[str],
    categorical_names: Sequence[str],
    options: ObservationOptions,
    terms: Sequence[str],
    in_memory_operation: str | None,
    force_streaming: bool = False,
    expected: Fingerprint | None = None,
) -> FrameSource:
    """Build a streamed model frame, or an in-memory one if the columns are small or an operation requires it.

    Args:
        table: The data source.
        numeric_names: The columns to read as values.
        categorical_names: The columns to read as categories.
        options: The weights, counts, clusters, groups and time.
        terms: The columns that are terms of the formula by themselves.
        in_memory_operation: The name of the operation that needs all rows in memory, if any.
        force_streaming: Whether to stream even small data.
        expected: The fingerprint that the data must match if it is loaded into memory.
    """
    typed_names, raw_names = options.extend_column_names(numeric_names, categorical_names)
    for name in (*typed_names, *raw_names):
        table.require_column(name)
    if options.has_arrays:
        table.require_fixed_row_order("An array for an option")
    in_memory_operation = in_memory_operation or options.in_memory_requirement
    encoded_names = list(dict.fromkeys([*categorical_names, *options.group_variables]))

    def read_chunk(source: DataSource) -> ModelFrame:
        """Build the model frame of one chunk, with chunk-local codes and no reference to its source."""
        chunk = build_model_frame(
            source, numeric_names, encoded_names, options, terms=terms, allow_empty=True, is_chunk=True
        )
        for (attribute, name), column in _get_categorical_columns(chunk).items():
            if attribute == "columns" or name in categorical_names:
                check_level_count(name, len(column.levels))
        return replace(chunk, source=DataSource({}, []))

    data = (
        table.split_into_chunks(typed_names, raw_names, read_chunk, force_streaming)
        if in_memory_operation is None
        else table.load_columns(typed_names, raw_names, in_memory_operation)
    )
    if isinstance(data, DataSource):
        if expected is not None:
            actual = compute_fingerprint(read_chunk(data))
            if not actual.with_clusters.matches(expected.with_clusters):
                raise InvalidInputError("The data has changed since it was first read. Fit again.")
        return replace(build_model_frame(data, numeric_names, categorical_names, options, terms=terms), source=table)

    scan = _scan_schema(table, data, categorical_names, [*typed_names, *raw_names])
    reread = partial(
        build_chunked_model_frame, table, numeric_names, categorical_names, terms=terms, force_streaming=True
    )

    def load_rows(operation_name: str) -> ModelFrame:
        """Load the same rows into memory."""
        frame = reread(options, in_memory_operation=operation_name, expected=scan.get_fingerprint())
        return frame.load_into_memory(operation_name)

    reader = SourceReader(
        load_rows=load_rows,
        stream_with_cluster=lambda cluster: reread(replace(options, cluster=cluster), in_memory_operation=None),
        get_fingerprint=scan.get_fingerprint,
    )
    return StreamedModelFrame(
        source=table,
        reader=reader,
        chunks=scan.chunks,
        empty_chunk=scan.empty_chunk,
        group_sizes=scan.group_sizes,
        labels_by_column=scan.group_labels,
        dropped_counts=scan.dropped_counts,
    )


def _get_categorical_columns(chunk: ModelFrame) -> dict[_ColumnKey, CategoricalColumn]:
    """Collect the categorical columns of `chunk.columns` and `chunk.labels`."""
    return {
        (attribute, name): column
        for attribute in ("columns", "labels")
        for name, column in getattr(chunk, attribute).items()
        if isinstance(column, CategoricalColumn)
    }


class _ChunkSummary(NamedTuple):
    """The result of the first pass over one chunk."""

    empty_chunk: ModelFrame  # no rows, but the chunk's levels, groups and dropped-row counts
    row_counts: IntArray  # per group of the chunk
    max_weights: FloatArray  # per group of the chunk
    fingerprint: Fingerprint | None


class _SchemaScan(NamedTuple):
    """The result of the first pass over all chunks, with the fields that `StreamedModelFrame` documents."""

    chunks: ChunkCollection
    empty_chunk: ModelFrame
    group_sizes: IntArray
    group_labels: dict[str, list[Any]]
    dropped_counts: dict[str, int]
    get_fingerprint: Callable[[], Fingerprint]


def _summarize_chunk(chunk: ModelFrame, is_volatile: bool) -> _ChunkSummary:
    """Summarize one chunk, with a fingerprint if the source can change between passes."""
    groups = chunk.group_codes
    row_counts = np.bincount(groups) if chunk.groups else np.array([len(groups)])
    max_weights = np.zeros(len(row_counts))
    if chunk.weights is not None:
        np.maximum.at(max_weights, groups, select_indexed_rows(chunk.weights, chunk.row_indices))
    return _ChunkSummary(
        empty_chunk=replace(
            take_chunk_rows(chunk, np.zeros(0, np.int64)),
            dropped_counts=chunk.dropped_counts,
            incomplete_columns=chunk.incomplete_columns,
        ),
        row_counts=row_counts,
        max_weights=max_weights,
        fingerprint=compute_fingerprint(chunk) if is_volatile else None,
    )


class _LevelUnion:
    """The union of the chunks' levels.

    Attributes:
        code_by_level: The code of each level, in order of first occurrence.
        code_maps: For each chunk index, the array that maps its local codes to those of the union.
        has_common_order: Whether all chunks with levels list the same ones, in which case their order is retained.
    """

    def __init__(self) -> None:
        """Create an empty union."""
        self.code_by_level: dict[Any, int] = {}
        self.code_maps: dict[int, IntArray] = {}
        self.has_common_order = True

    def add_levels(self, chunk_index: int, levels: list[Any]) -> None:
        """Register the levels of one chunk."""
        codes = self.code_by_level
        self.has_common_order = self.has_common_order and (not codes or not levels or list(codes) == levels)
        self.code_maps[chunk_index] = np.array([codes.setdefault(level, len(codes)) for level in levels], np.int32)

    def finalize_levels(self, sort_key: Any = None) -> list[Any]:
        """Return the levels in final order, and update `code_maps`. A trailing -1 preserves the missing code."""
        levels = list(self.code_by_level) if self.has_common_order else sorted(self.code_by_level, key=sort_key)
        ranks = np.empty(len(levels), np.int32)
        ranks[[self.code_by_level[level] for level in levels]] = np.arange(len(levels))
        self.code_maps = {index: np.append(ranks[codes], np.int32(-1)) for index, codes in self.code_maps.items()}
        return levels


def _build_mixed_type_error(name: str) -> InvalidInputError:
    """Build the error for a column whose type differs between chunks."""
    return InvalidInputError(
        f"Column {format_value(name)} has one type in some rows and another later. Convert it to one type."
    )


def _scan_schema(
    table: ChunkedSource, chunks: ChunkCollection, categorical_names: Sequence[str], column_order: list[str]
) -> _SchemaScan:
    """Make the first pass, and give the non-empty chunks common level and group codes."""
    level_unions: dict[_ColumnKey, _LevelUnion] = {}
    group_union = _LevelUnion()
    dropped_counts = Counter[str]()
    incomplete_columns: set[str] = set()
    group_statistics: dict[int, tuple[IntArray, FloatArray]] = {}
    fingerprints: dict[int, Fingerprint] = {}
    first_chunk: ModelFrame | None = None
    for chunk_index, summary in enumerate(chunks.map(partial(_summarize_chunk, is_volatile=table.is_volatile))):
        chunk = summary.empty_chunk
        categorical_columns = _get_categorical_columns(chunk)
        dropped_counts.update(
            {
                _MISSING_VALUE_REASON if reason == format_missing_reason(chunk.incomplete_columns) else reason: count
                for reason, count in chunk.dropped_counts.items()
            }
        )
        incomplete_columns.update(chunk.incomplete_columns)
        for key, column in categorical_columns.items():
            attribute, name = key
            level_unions.setdefault(key, _LevelUnion()).add_levels(chunk_index, column.levels)
            if attribute == "columns" or name in categorical_names:
                check_level_count(name, len(level_unions[key].code_by_level))
        if summary.row_counts.any():
            first_chunk = first_chunk or chunk
            for _, name in categorical_columns.keys() ^ _get_categorical_columns(first_chunk).keys():
                raise _build_mixed_type_error(name)
            chunk_groups = list(zip(*chunk.groups.labels.values(), strict=True)) if chunk.groups else [()]
            group_union.add_levels(chunk_index, chunk_groups)
            group_statistics[chunk_index] = (summary.row_counts, summary.max_weights)
            if summary.fingerprint is not None:
                fingerprints[chunk_index] = summary.fingerprint
    dropped_by_reason = {
        reason or format_missing_reason(sorted(incomplete_columns, key=column_order.index)): dropped_counts[reason]
        for reason in sorted(dropped_counts)
    }
    if first_chunk is None:
        raise build_no_rows_error(dropped_by_reason)

    levels: dict[_ColumnKey, list[Any]] = {}
    for key in _get_categorical_columns(first_chunk):
        try:
            levels[key] = level_unions[key].finalize_levels()
        except TypeError:
            raise _build_mixed_type_error(key[1]) from None
    by_names = list(first_chunk.groups.labels) if first_chunk.groups else []
    rank_maps = [{level: rank for rank, level in enumerate(levels["labels", name])} for name in by_names]
    group_keys = group_union.finalize_levels(
        lambda group_key: [ranks[level] for ranks, level in zip(rank_maps, group_key, strict=True)]
    )
    row_counts = np.zeros(len(group_keys), np.int64)
    max_weights = np.zeros(len(group_keys))
    for chunk_index, (chunk_row_counts, chunk_max_weights) in group_statistics.items():
        group_indices = group_union.code_maps[chunk_index][:-1]
        row_counts[group_indices] = row_counts[group_indices] + chunk_row_counts
        max_weights[group_indices] = np.maximum(max_weights[group_indices], chunk_max_weights)

    recodings = {
        key: (levels[key], level_unions[key].code_maps)
        for key in levels
        if key[0] == "columns" or key[1] in categorical_names
    }
    recoder = _ChunkRecoder(list(group_statistics), recodings, group_union.code_maps, max_weights, fingerprints)
    chunks = replace(chunks, items=[chunks.items[chunk_index] for chunk_index in group_statistics])
    group_labels = {name: [group_key[index] for group_key in group_keys] for index, name in enumerate(by_names)}
    return _SchemaScan(
        chunks=replace(chunks, recode=recoder),
        empty_chunk=replace(recoder, fingerprints={})(first_chunk, 0),
        group_sizes=row_counts,
        group_labels=group_labels,
        dropped_counts=dropped_by_reason,
        get_fingerprint=cache(
            lambda: combine_fingerprints(list(fingerprints.values() or chunks.map(compute_fingerprint)))
        ),
    )


@dataclass(frozen=True)
class _ChunkRecoder:
    """Converts a chunk as it was read to the codes and the weight scale that all chunks share.

    Attributes:
        source_indices: The index in the source of each non-empty chunk. The dictionaries use these as keys.
        recodings: For each categorical column, its levels and each chunk's map from local to global codes.
        group_code_maps: Each chunk's map from local to global group codes.
        max_weights: The maximum weight in each group.
        fingerprints: Each chunk's fingerprint, if every pass rereads the source.
    """

    source_indices: list[int]
    recodings: dict[_ColumnKey, tuple[list[Any], dict[int, IntArray]]]
    group_code_maps: dict[int, IntArray]
    max_weights: FloatArray
    fingerprints: dict[int, Fingerprint]

    def __call__(self, chunk: ModelFrame, chunk_index: int) -> ModelFrame:
        """Check that `chunk` has not changed, and return a recoded copy."""
        source_index = self.source_indices[chunk_index]
        categorical_columns = _get_categorical_columns(chunk)
        if self.fingerprints and not compute_fingerprint(chunk).matches(self.fingerprints[source_index]):
            raise InvalidInputError(
                "The data has changed between two passes. Leave its files as they are during a fit, and give any "
                "random step a seed, or persist() the frame first."
            )
        chunk = replace(chunk, columns=dict(chunk.columns), labels={})
        for (attribute, name), (levels, code_maps) in self.recodings.items():
            column = categorical_columns[attribute, name]
            codes = column.codes if column.levels == levels else code_maps[source_index][column.codes]
            getattr(chunk, attribute)[name] = replace(column, codes=codes, levels=levels)
        if chunk.groups is not None:
            group_codes = self.group_code_maps[source_index][chunk.groups.codes]
            chunk.groups = GroupAssignment(group_codes, {}, len(self.max_weights))
        if chunk.weights is not None:
            scaled_weights = select_indexed_rows(chunk.weights, chunk.row_indices) / self.max_weights[chunk.group_codes]
            chunk.weights = chunk.expand_to_all_rows(scaled_weights, chunk.row_indices)
        return chunk
