"""Loading of the data that a user's statistic is resampled from, in the container type that it was passed in."""

import os
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray, NumericArray
from confint._src.base.errors import InferenceError, InvalidInputError, UnsupportedOptionError, format_list
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.tables import AugmentedSource, DataSource
from confint._src.columns.vectors import CategoricalColumn, as_vector, convert_column, is_library_instance
from confint._src.frame.building import build_model_frame
from confint._src.frame.dependence import DependenceStructure
from confint._src.frame.observation_options import ObservationOptions
from confint._src.io.sources import as_data_source, is_unlabeled_array

_MAX_AMBIGUOUS_LIST_LENGTH = 3  # a list of up to this many sequences is more likely separate samples than rows


class ResamplingData(NamedTuple):
    """The input of the bootstrap.

    Attributes:
        data: The data in memory, as the statistic receives it.
        row_indices: The rows to resample.
        cluster_codes: The cluster of each of those rows, if any.
        cluster_name: The display name of the clusters, if any.
        stratum_codes: The stratum of each of those rows, if any.
        dropped_counts: The number of dropped rows, by reason.
    """

    data: Any
    row_indices: IntArray
    cluster_codes: IntArray | None
    cluster_name: str | None
    stratum_codes: IntArray | None
    dropped_counts: dict[str, int]


def load_resampling_data(data: Any, cluster: Any, strata: Any) -> ResamplingData:
    """Load `data` into memory, and determine the rows to resample with their clusters and strata.

    Raises:
        InvalidInputError: If `data` is a tuple of samples, or its columns differ in length.
        UnsupportedOptionError: If `cluster` has several columns.
    """
    options = ObservationOptions(cluster=cluster, by=strata)
    if (
        isinstance(data, str | os.PathLike | DataSource)
        or is_library_instance(data, "polars", "LazyFrame")
        or is_library_instance(data, "dask.dataframe", "DataFrame")
    ):
        import polars as pl

        source = as_data_source(data)
        label_names = options.columns
        value_names = [name for name in source.keys if name not in label_names]
        value_columns, label_columns = source.fetch_columns(value_names, label_names)
        data = pl.DataFrame(
            {name: (label_columns if name in label_names else value_columns)[name] for name in source.keys}
        )
    if (
        isinstance(data, list | tuple)
        and data
        and isinstance(data[0], Sized)
        and (isinstance(data, tuple) or len(data) <= _MAX_AMBIGUOUS_LIST_LENGTH)
    ):
        raise InvalidInputError(
            "data is a tuple of samples, or a short list of them. "
            "Pass a dict of arrays, and strata= if the samples are independent."
        )

    numeric_names: list[str] = []
    table = DataSource({}, []) if is_unlabeled_array(data) else as_data_source(data)
    if as_numeric_vector(data) is not None:
        # As a column of the model frame, a vector has its missing values dropped.
        table = AugmentedSource(table, data, "x")
        numeric_names = [table.name]
    columns = data.values() if isinstance(data, Mapping) else [data]
    lengths = {len(column) if isinstance(column, Sized) else 1 for column in columns}
    if len(lengths) != 1:
        raise InvalidInputError(
            f"The columns of data have different lengths ({format_list(sorted(lengths))}). "
            "Each needs a value for every row."
        )
    if is_library_instance(data, "pandas", "Series") and table.index is None:
        table.index = data.index
    table = AugmentedSource(table, np.broadcast_to(0.0, lengths.pop()), "rows")
    frame = build_model_frame(table, [*numeric_names, table.name], [], options)
    if isinstance(data, Mapping):
        data = {
            name: table.align_vector(column, name) if is_library_instance(column, "pandas", "Series") else column
            for name, column in data.items()
        }
    if isinstance(frame.clusters, DependenceStructure):
        raise UnsupportedOptionError(
            f"bootstrap() of a function supports one cluster column; got cluster={list(options.dependence_names[0])}. "
            "For multiway clustering, call bootstrap() on an estimator's result."
        )
    return ResamplingData(
        data=data,
        row_indices=select_indexed_rows(np.arange(frame.size), frame.row_indices),
        cluster_codes=None if frame.clusters is None else select_indexed_rows(frame.clusters, frame.row_indices),
        cluster_name=None if cluster is None else options.dependence_names[0][0],
        stratum_codes=None if frame.groups is None else frame.groups.codes,
        dropped_counts=frame.dropped_counts,
    )


def as_numeric_vector(data: Any) -> NumericArray | None:
    """Convert `data` to an array if it is a one-dimensional vector of numbers, and otherwise return None."""
    if not is_unlabeled_array(data) or len(getattr(data, "shape", (0,))) != 1:
        return None
    if len(data) and isinstance(next(iter(data)), Sized):
        return None
    try:
        column = convert_column(as_vector(data, "x"), "x")
    except InferenceError:
        return None
    return None if isinstance(column, CategoricalColumn) else column
