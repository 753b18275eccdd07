"""The arguments that give one value per row: weights, counts, clusters, groups and time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from confint._src.base.errors import InvalidInputError, format_list
from confint._src.base.lazy import cached_property
from confint._src.columns.cluster_keys import compute_cluster_keys
from confint._src.columns.tables import DataSource, get_series_name
from confint._src.columns.vectors import (
    CategoricalColumn,
    encode_identifiers,
    encode_ordered_levels,
)
from confint._src.frame.dependence import (
    MAX_CLUSTER_DIMENSIONS,
    InMemorySamplingUnits,
    build_sampling_units,
)
from confint._src.frame.time_index import TimeIndex

_MAX_OPTION_NAME_COUNT = 8


@dataclass(frozen=True)
class ObservationOptions:
    """The keyword arguments that give one value per row. Each is a column name, an array, or None."""

    weights: Any = None
    counts: Any = None
    cluster: Any = None
    by: Any = None
    time: Any = None

    @cached_property
    def group_variables(self) -> dict[str, Any]:
        """The `by=` variables, as a mapping from display name to column name or array."""
        if self.by is None:
            return {}
        names = _parse_column_names(self.by)
        if names:
            return {name: name for name in names}
        return {get_series_name(self.by, "group"): self.by}

    @cached_property
    def cluster_dimensions(self) -> list[Any]:
        """The cluster dimensions: one column name or array per clustering variable."""
        cluster = self.cluster
        if hasattr(cluster, "columns"):
            dimensions = [cluster[name] for name in cluster.columns]
        elif isinstance(cluster, np.ndarray) and cluster.ndim == 2:
            dimensions = list(cluster.T)
        elif isinstance(cluster, list | tuple) and any(
            np.ndim(element) for element in cluster[:MAX_CLUSTER_DIMENSIONS]
        ):
            dimensions = list(cluster) if len(cluster) <= MAX_CLUSTER_DIMENSIONS else [cluster]
        elif cluster is None:
            dimensions = []
        else:
            dimensions = _parse_column_names(cluster) or [cluster]
        if len(dimensions) > MAX_CLUSTER_DIMENSIONS:
            raise InvalidInputError(f"cluster= has {len(dimensions):,} columns; the limit is {MAX_CLUSTER_DIMENSIONS}.")
        return dimensions

    @property
    def dependence_names(self) -> tuple[tuple[str, ...], str | None]:
        """The display names of the cluster dimensions, and that of the time variable if there is one."""
        names = [
            option if isinstance(option, str) else get_series_name(option, "the given array")
            for option in [*self.cluster_dimensions, self.time]
        ]
        return tuple(names[:-1]), None if self.time is None else names[-1]

    @property
    def columns(self) -> list[str]:
        """The names of all columns that the options refer to."""
        return _filter_column_names(
            [self.weights, self.counts, *self.cluster_dimensions, self.time, *self.group_variables.values()]
        )

    def extend_column_names(
        self, typed_names: Sequence[str], label_names: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """Append the options' columns to the names to read in their native type and the names to read as labels."""
        option_label_names = _filter_column_names([*self.group_variables.values(), *self.cluster_dimensions, self.time])
        option_typed_names = _filter_column_names([self.weights, self.counts])
        return [*typed_names, *option_typed_names], [*label_names, *option_label_names]

    @property
    def in_memory_requirement(self) -> str | None:
        """A description of an option that cannot be applied chunk by chunk, or None if all can."""
        if self.time is not None:
            return "time="
        if len(self.cluster_dimensions) > 1:
            return "cluster= with several columns"
        return "A call with an array for an option, in place of a column's name," if self.has_arrays else None

    @property
    def has_arrays(self) -> bool:
        """Whether some option is an array, which is matched with the rows by position."""
        options = [self.weights, self.counts, self.time, *self.cluster_dimensions, *self.group_variables.values()]
        return any(option is not None and not isinstance(option, str) for option in options)

    def encode_sampling_units(
        self, table: DataSource, vectors: dict[str, Any], use_global_keys: bool = False
    ) -> tuple[InMemorySamplingUnits | None, list[tuple[str, CategoricalColumn]]]:
        """Encode the cluster and time variables.

        Args:
            table: The data source, with which array options are aligned.
            vectors: The fetched label columns, by name.
            use_global_keys: Whether to give clusters keys that are consistent across the chunks of a stream.

        Returns:
            The sampling units, and the (name, codes) pair of each variable.
        """
        encode_clusters = compute_cluster_keys if use_global_keys else encode_identifiers
        cluster_codes = [
            encode_clusters(get_option_vector(table, vectors, "cluster", dimension), "cluster")
            for dimension in self.cluster_dimensions
        ]
        named_columns = [
            (dimension if isinstance(dimension, str) else "cluster", CategoricalColumn(codes, []))
            for dimension, codes in zip(self.cluster_dimensions, cluster_codes, strict=True)
        ]
        if self.time is None:
            return build_sampling_units(cluster_codes, None), named_columns

        if not isinstance(self.time, str):
            names = _parse_column_names(self.time)
            if len(names) > 1 and set(names) <= table.keys.keys():
                raise InvalidInputError(
                    f"time= takes one column, not {format_list(names, 3)}. Combine them into a date."
                )
        name = self.time if isinstance(self.time, str) else "time"
        time_index = TimeIndex.from_categorical(
            *encode_ordered_levels(get_option_vector(table, vectors, "time", self.time), name), name
        )
        return build_sampling_units(cluster_codes, time_index), [
            *named_columns,
            (name, CategoricalColumn(time_index.periods, [])),
        ]


def _filter_column_names(options: Iterable[Any]) -> list[str]:
    """Return the options that are column names rather than arrays or None."""
    return [option for option in options if isinstance(option, str)]


def _parse_column_names(option: Any) -> list[str]:
    """Return the column names in one option. A list of strings that is long or has duplicates is an array of labels."""
    is_short_list = isinstance(option, list | tuple) and len(option) <= _MAX_OPTION_NAME_COUNT
    candidates = list(option) if is_short_list else [option]
    return candidates if len(set(_filter_column_names(candidates))) == len(candidates) else []


def get_option_vector(table: DataSource, vectors: dict[str, Any], name: str, option: Any) -> Any:
    """Return the fetched column that `option` names or, if it is an array, align it with the rows of `table`."""
    return vectors[option] if isinstance(option, str) else table.align_vector(option, name)
