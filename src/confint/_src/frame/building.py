"""Construction of an in-memory model frame from a data source."""

from collections.abc import Iterable, Sequence

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, format_list
from confint._src.base.strategies import select_strategy
from confint._src.columns.groups import GroupAssignment, build_group_assignment, select_indexed_rows
from confint._src.columns.tables import DataSource
from confint._src.columns.vectors import (
    CategoricalColumn,
    Column,
    check_sampled_level_count,
    convert_column,
    encode_categorical,
)
from confint._src.frame.column_checks import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    check_lengths,
    check_magnitude,
    filter_numeric_columns,
    scan_columns,
)
from confint._src.frame.model_frame import ModelFrame
from confint._src.frame.observation_options import ObservationOptions, get_option_vector

_MAX_COPIED_VALUES = 2**18  # data with at most this many numeric values is copied; larger data is checksummed
_MAX_TOTAL_COUNT = 2**53  # float64 represents every integer up to this value


def build_model_frame(
    table: DataSource,
    typed_names: Sequence[str],
    label_names: Sequence[str],
    options: ObservationOptions,
    *,
    terms: Sequence[str] = (),
    allow_empty: bool = False,
    is_chunk: bool = False,
) -> ModelFrame:
    """Read and validate the named columns and those of the options, and mask the incomplete rows.

    Args:
        table: The data source.
        typed_names: The columns to read in their native type.
        label_names: The columns to read as categorical.
        options: The weights, counts, clusters, groups and times.
        terms: The columns that get one design column per level if categorical, so that their level count is limited.
        allow_empty: Whether a frame without used rows is returned rather than rejected.
        is_chunk: Whether `table` is one chunk of a stream. Its weights are then not normalized, and its
            clusters get keys that are consistent across chunks.
    """
    weight_options = {
        name: option
        for name, option in (("weights", options.weights), ("counts", options.counts))
        if option is not None
    }
    by_options = options.group_variables
    typed_vectors, label_vectors = table.fetch_columns(*options.extend_column_names(typed_names, label_names))
    if not by_options:
        for name in terms:
            is_label = name in label_names
            check_sampled_level_count(label_vectors[name] if is_label else typed_vectors[name], name, is_label)

    columns = {name: convert_column(typed_vectors[name], name) for name in typed_names}
    label_columns = {name: encode_categorical(label_vectors[name], name) for name in label_names}
    by_columns = {
        name: encode_categorical(get_option_vector(table, label_vectors, "by", option), name)
        for name, option in by_options.items()
    }
    weight_columns = {
        name: _validate_weights(name, convert_column(get_option_vector(table, typed_vectors, name, option), name))
        for name, option in weight_options.items()
    }
    named_columns: list[tuple[str, Column]] = [*columns.items(), *label_columns.items(), *by_columns.items()]
    for name, option in weight_options.items():
        named_columns.append((option if isinstance(option, str) else name, weight_columns[name]))
    clusters, unit_columns = options.encode_sampling_units(table, label_vectors, is_chunk)
    named_columns += unit_columns
    row_count = check_lengths(named_columns) if named_columns else table.count_rows()
    if row_count == 0 and not allow_empty:
        raise build_no_rows_error({})

    frame = ModelFrame(table, row_count, columns, label_columns, clusters=clusters)
    numeric_count = len(filter_numeric_columns(columns))
    preferred_protection = "copy" if row_count * numeric_count <= _MAX_COPIED_VALUES else "checksum"
    is_copied = select_strategy("column_protection", preferred_protection) == "copy"
    if is_copied:
        frame.columns = {
            name: column if isinstance(column, CategoricalColumn) else column.copy() for name, column in columns.items()
        }
        named_columns[: len(columns)] = frame.columns.items()
    summary = _drop_incomplete_rows(frame, named_columns, weight_columns.values())
    if row_count == sum(frame.dropped_counts.values()):
        if allow_empty:
            return frame
        raise build_no_rows_error(frame.dropped_counts)

    if not is_copied:
        frame.checksums = summary[:numeric_count]
    frame.counts = weight_columns.get("counts")
    frame.weights = weight_columns.get("weights")
    frame.groups = build_group_assignment(by_columns, frame.row_indices) if by_columns else None
    if frame.weights is not None and not is_chunk:
        normalized_weights = _normalize_weights(select_indexed_rows(frame.weights, frame.row_indices), frame.groups)
        frame.weights = frame.expand_to_all_rows(normalized_weights, frame.row_indices)
    return frame


def build_no_rows_error(dropped: dict[str, int]) -> InvalidInputError:
    """Build the error for data without usable rows, from the number of dropped rows per reason."""
    if not dropped:
        return InvalidInputError("The data has no rows. Check the file or the filter that made it.")
    reasons = " and ".join(f"{count:,} for {reason}" for reason, count in dropped.items())
    return InvalidInputError(f"No row is left, after dropping {reasons}. Leave out the columns that are empty.")


def format_missing_reason(column_names: Sequence[str]) -> str:
    """Format the reason for dropping rows that have a missing value in one of the named columns."""
    return f"a missing value in {format_list(dict.fromkeys(column_names), 5)}"


def _normalize_weights(weights: FloatArray, groups: GroupAssignment | None) -> FloatArray:
    """Divide the weights by the maximum in their group, so that no power of them overflows."""
    if groups is None:
        return weights / float(weights.max())
    group_maxima = np.zeros(groups.count)
    np.maximum.at(group_maxima, groups.codes, weights)
    return weights / group_maxima[groups.codes]


def _validate_weights(name: str, column: Column) -> FloatArray:
    """Validate the option `name`, "weights" or "counts", and return a float64 copy of its column."""
    if isinstance(column, CategoricalColumn):
        raise InvalidInputError(f"{name}= holds labels ({format_list(column.levels, 3)}). It needs numbers.")
    values = column.astype(np.float64)
    is_invalid = (values < 0) | np.isinf(values)
    if name == "counts":
        is_invalid |= (np.floor(values) < values) | (np.nancumsum(values) > _MAX_TOTAL_COUNT)
    if is_invalid.any():
        constraint = (
            "whole numbers from 0 up, with a total under 9e15; for other amounts use weights="
            if name == "counts"
            else "finite, and 0 or more"
        )
        raise InvalidInputError(f"{name}= holds {values[is_invalid][0]:g}. The {name} must be {constraint}.")
    return values


def _drop_incomplete_rows(
    frame: ModelFrame, named_columns: list[tuple[str, Column]], weight_columns: Iterable[FloatArray]
) -> FloatArray:
    """Mask the rows with a missing value or a zero weight, by setting `frame.row_indices` and `frame.dropped_counts`.

    Returns:
        The summary of the numeric columns, as from `scan_columns`.
    """
    numeric_columns = [(name, column) for name, column in named_columns if not isinstance(column, CategoricalColumn)]
    is_dropped, summary = scan_columns([column for _, column in numeric_columns], frame.size)
    column_summaries = summary.tolist()
    incomplete_names = [
        name for (name, _), (_, _, nan_count) in zip(numeric_columns, column_summaries, strict=True) if nan_count
    ]
    for name, column in named_columns:
        if isinstance(column, CategoricalColumn) and column.codes.min(initial=0) < 0:
            is_dropped |= column.codes < 0
            incomplete_names.append(name)
    incomplete_count = np.count_nonzero(is_dropped) if incomplete_names else 0
    if incomplete_count:
        frame.incomplete_columns = incomplete_names
        frame.dropped_counts[format_missing_reason(incomplete_names)] = int(incomplete_count)

    for weights in weight_columns:
        is_dropped |= weights == 0
        zero_weight_count = np.count_nonzero(is_dropped) - incomplete_count
        if zero_weight_count:
            frame.dropped_counts["a weight or count of zero"] = int(zero_weight_count)
    if frame.dropped_counts:
        frame.row_indices = np.flatnonzero(~is_dropped)

    for (name, column), (_, absolute_sum, _) in zip(numeric_columns, column_summaries, strict=True):
        if absolute_sum > MAX_MAGNITUDE or 0 < absolute_sum < MIN_MAGNITUDE * frame.size:
            check_magnitude(name, column, frame.row_indices)
    return summary
