"""The model frame: the columns that a call uses, validated, with incomplete rows masked.

A `FrameSource` is a model frame as a sequence of chunks, and a `ModelFrame` is one chunk in memory. Code that is
written as functions of one chunk plus reductions therefore serves both in-memory and streamed data.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.errors import (
    InvalidInputError,
    format_count,
    format_value,
)
from confint._src.columns.groups import GroupAssignment, compute_total_weights, select_indexed_rows
from confint._src.columns.tables import DataSource
from confint._src.columns.vectors import (
    CategoricalColumn,
    Column,
    convert_column,
    encode_categorical,
)
from confint._src.formula.expressions import (
    ExpressionNode,
    TransformState,
    evaluate_expression_tree,
    get_variable_names,
    take_column_rows,
)
from confint._src.frame.column_checks import (
    are_equal_up_to_rounding,
    check_lengths,
    filter_numeric_columns,
    scan_columns,
)
from confint._src.frame.dependence import (
    InMemorySamplingUnits,
    SamplingUnits,
)
from confint._src.frame.observation_options import ObservationOptions

T = TypeVar("T")

_CHANGED_DATA_MESSAGE = "The data has changed since the fit. Fit again, or fit on a copy that you leave as it is."


class FrameSource(ABC):
    """The rows of a model frame as a sequence of chunks, which share their levels and group codes.

    A function of a chunk may run in another process, so it must have no effect but its result or an exception.

    Attributes:
        source: The data source.
        dropped_counts: The number of dropped rows per reason.
    """

    source: DataSource
    dropped_counts: dict[str, int]

    @property
    @abstractmethod
    def schema(self) -> "ModelFrame":
        """A chunk that gives the types and levels of the columns. It may have no rows."""

    @property
    @abstractmethod
    def row_count(self) -> int:
        """The number of used rows."""

    @property
    @abstractmethod
    def group_count(self) -> int:
        """The number of `by=` groups, K, which is 1 without `by=`."""

    @property
    @abstractmethod
    def group_labels(self) -> dict[str, list[Any]]:
        """For each `by=` column, the label of each group."""

    @property
    @abstractmethod
    def sampling_units(self) -> SamplingUnits | None:
        """The clusters or the dependence structure, or None for independent rows."""

    @abstractmethod
    def reduce_chunks(self, summarize: Callable[["ModelFrame"], T], merge: Callable[[T, T], T]) -> T:
        """Make one pass: summarize each chunk, and merge the summaries of consecutive chunks."""

    @abstractmethod
    def cache_chunk_function(self, compute: Callable[["ModelFrame"], T]) -> Callable[["ModelFrame"], T]:
        """Return a function that equals `compute` on this frame's chunks and reuses a result in memory."""

    @abstractmethod
    def set_offset(self, compute_offset: "ChunkColumn | None") -> None:
        """Set the known part of the linear predictor."""

    @abstractmethod
    def count_observations(self) -> FloatArray:
        """Count the used rows of each group, or sum their frequency weights. The shape is (K,)."""

    @abstractmethod
    def load_into_memory(self, operation_name: str) -> "ModelFrame":
        """Return all rows as one chunk, for an operation that needs more than reductions.

        Raises:
            UnsupportedOptionError: If the rows cannot be loaded. The message names `operation_name`.
        """

    @abstractmethod
    def verify_checksums(self) -> None:
        """Raise an InvalidInputError if the caller has modified columns that the frame refers to."""

    @abstractmethod
    def encode_sampling_units(self, options: ObservationOptions) -> SamplingUnits | None:
        """Encode other cluster and time variables for the same rows.

        Raises:
            InvalidInputError: If the data source has changed, or a variable is missing in a used row.
        """

    def check_chunks(self, check: Callable[["ModelFrame"], None]) -> None:
        """Make one pass with a function that raises an exception for an invalid chunk."""
        self.reduce_chunks(check, lambda _left, _right: None)

    def reduce_column(self, compute_column: "ChunkColumn", operation: np.ufunc) -> float:
        """Reduce a column over the used rows in one pass, with an `operation` such as `np.minimum`."""
        return float(
            self.reduce_chunks(lambda chunk: operation.reduce(chunk.select_used_rows(compute_column(chunk))), operation)
        )

    def reduce_group_sums(self, compute_column: "ChunkColumn") -> FloatArray:
        """Sum count × value over the used rows of each group in one pass. The shape is (K,)."""
        return self.reduce_chunks(lambda chunk: chunk.sum_by_group(compute_column(chunk)), np.add)


@dataclass
class ModelFrame(FrameSource):
    """Validated columns in memory, like R's model frame. As a `FrameSource`, it is its own single chunk.

    Incomplete rows are masked rather than removed, so every column keeps the length of the data source.

    Attributes:
        source: The data source.
        size: The row count of the data source, including dropped rows.
        columns: The columns read in their native type.
        labels: The columns read as categorical.
        row_indices: The indices of the used rows, or None if no row is dropped.
        weights: The weights, of shape (size,).
        counts: The frequency weights, of shape (size,).
        offset: The known part of the linear predictor, of shape (size,).
        clusters: The cluster codes or the dependence structure.
        groups: The `by=` group of each used row.
        dropped_counts: The number of dropped rows per reason.
        checksums: The scan summary of the numeric columns, if they were too large to copy.
        incomplete_columns: The names of the columns that have missing values.
    """

    source: DataSource
    size: int
    columns: dict[str, Column]
    labels: dict[str, CategoricalColumn]
    row_indices: IntArray | None = None
    weights: FloatArray | None = None
    counts: FloatArray | None = None
    offset: NumericArray | None = None
    clusters: InMemorySamplingUnits | None = None
    groups: GroupAssignment | None = None
    dropped_counts: dict[str, int] = field(default_factory=dict)
    checksums: FloatArray | None = None
    incomplete_columns: Sequence[str] = ()

    @property
    def schema(self) -> "ModelFrame":
        """The frame itself."""
        return self

    @property
    def row_count(self) -> int:
        """The number of used rows."""
        return self.size if self.row_indices is None else len(self.row_indices)

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return 1 if self.groups is None else self.groups.count

    @property
    def group_labels(self) -> dict[str, list[Any]]:
        """For each `by=` column, the label of each group."""
        return {} if self.groups is None else self.groups.labels

    @property
    def group_codes(self) -> IntArray:
        """The group index of each used row, which is 0 without `by=`."""
        return np.zeros(self.row_count, np.int32) if self.groups is None else self.groups.codes

    @property
    def sampling_units(self) -> InMemorySamplingUnits | None:
        """The cluster codes or the dependence structure."""
        return self.clusters

    @property
    def expanded_column_count(self) -> int:
        """The column count, where a categorical column counts once per level."""
        all_columns = [*self.columns.values(), *self.labels.values()]
        return sum(len(column.levels) if isinstance(column, CategoricalColumn) else 1 for column in all_columns)

    def reduce_chunks(self, summarize: Callable[["ModelFrame"], T], merge: Callable[[T, T], T]) -> T:
        """Summarize the single chunk."""
        return summarize(self)

    def cache_chunk_function(self, compute: Callable[["ModelFrame"], T]) -> Callable[["ModelFrame"], T]:
        """Call `compute` once, and return a function that returns its result."""
        result = compute(self)
        return lambda _: result

    def set_offset(self, compute_offset: "ChunkColumn | None") -> None:
        """Compute and store the offset."""
        self.offset = None if compute_offset is None else compute_offset(self)

    def count_observations(self) -> FloatArray:
        """Count the used rows of each group, or sum their frequency weights."""
        return self.sum_by_group(None)

    def select_used_rows(self, column: NumericArray) -> NumericArray:
        """Select the used rows from a column of shape (size,)."""
        return select_indexed_rows(column, self.row_indices)

    def expand_group_values(self, group_values: NumericArray) -> NumericArray:
        """Give each row its group's value. Without `by=`, the result has shape (1,) and broadcasts."""
        if self.groups is None:
            return group_values
        return self.expand_to_all_rows(group_values[self.groups.codes], self.row_indices)

    def evaluate_expression(self, node: ExpressionNode, state: TransformState, index: IntArray | None) -> FloatArray:
        """Evaluate an expression on the indexed rows."""
        inputs = {
            name: self.columns[name] if index is None else take_column_rows(self.columns[name], index)
            for name in get_variable_names(node)
        }
        return evaluate_expression_tree(node, inputs, state)

    def expand_to_all_rows(self, values: NumericArray, index: IntArray | None, fill_value: float = 0) -> NumericArray:
        """Expand values of the indexed rows to shape (size,), with the given fill value in the other rows."""
        if index is None:
            return values
        column = np.full(self.size, fill_value, values.dtype)
        column[index] = values
        return column

    def select_rows(self, rows: IntArray, groups: GroupAssignment, counts: FloatArray | None) -> "ModelFrame":
        """Copy the given rows into a frame with new groups. `counts`, if given, replaces their frequency weights."""
        weights = None if self.weights is None else self.weights[rows]
        original_counts = None if self.counts is None else self.counts[rows]
        return ModelFrame(
            source=self.source,
            size=len(rows),
            columns={name: take_column_rows(column, rows) for name, column in self.columns.items()},
            labels={name: CategoricalColumn(column.codes[rows], column.levels) for name, column in self.labels.items()},
            weights=weights,
            counts=original_counts if counts is None else counts,
            groups=groups,
        )

    def compute_total_weights(self) -> FloatArray | None:
        """Return weight × count of the used rows, or None if they have neither."""
        return compute_total_weights(self.weights, self.counts, self.row_indices)

    def sum_by_group(self, column: NumericArray | None) -> FloatArray:
        """Sum count × value over the used rows of each group. With `column=None`, every value is 1."""
        values = None if column is None else select_indexed_rows(column, self.row_indices)
        if self.counts is not None:
            values = select_indexed_rows(self.counts, self.row_indices) * (1.0 if values is None else values)
        groups = self.groups
        if groups is not None:
            sums = groups.sizes if values is None else np.bincount(groups.codes, values, groups.count)
            return sums.astype(float)
        if values is None:
            return np.array([self.row_count], np.float64)
        total = np.count_nonzero(values) if values.dtype == bool else values.sum(dtype=np.float64)
        return np.array([total], np.float64)

    def load_into_memory(self, operation_name: str) -> "ModelFrame":
        """Return the frame itself."""
        return self

    def verify_checksums(self) -> None:
        """Raise InvalidInputError if the caller has modified columns that were too large to copy."""
        if self.checksums is not None:
            checksums = scan_columns(filter_numeric_columns(self.columns), self.size)[1]
            if not np.array_equal(self.checksums, checksums, equal_nan=True):
                raise InvalidInputError(_CHANGED_DATA_MESSAGE)

    def encode_sampling_units(self, options: ObservationOptions) -> InMemorySamplingUnits | None:
        """Encode other cluster and time variables for the same rows.

        The data source is read again, and must not have changed since the fit.
        """
        typed_vectors, label_vectors = self.source.fetch_columns(self.columns, [*self.labels, *options.columns])
        current_columns = [convert_column(typed_vectors[name], name) for name in self.columns]
        current_columns += [encode_categorical(label_vectors[name], name) for name in self.labels]
        stored_columns = [*self.columns.values(), *self.labels.values()]
        for stored, current in zip(stored_columns, current_columns, strict=True):
            arrays = (column.codes if isinstance(column, CategoricalColumn) else column for column in (stored, current))
            if not are_equal_up_to_rounding(*arrays):
                self.source.require_fixed_row_order("with_vcov() with another column")
                raise InvalidInputError(_CHANGED_DATA_MESSAGE)

        sampling_units, named_columns = options.encode_sampling_units(self.source, label_vectors)
        check_lengths([("the data", range(self.size)), *named_columns])
        for name, column in named_columns:
            missing_count = int(np.count_nonzero(select_indexed_rows(column.codes, self.row_indices) < 0))
            if missing_count:
                raise InvalidInputError(
                    f"{format_value(name)} is missing in {format_count(missing_count, 'row')} that the fit used. Fit "
                    "again with it, which drops them."
                )
        return sampling_units


ChunkColumn: TypeAlias = Callable[[ModelFrame], NumericArray]  # computes a column of shape (chunk.size,)
ChunkResponse: TypeAlias = Callable[[ModelFrame], Sequence[NumericArray]]  # computes the columns that a loss reads
