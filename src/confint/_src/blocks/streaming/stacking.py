"""Row selection and concatenation for chunks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.columns.vectors import CategoricalColumn
from confint._src.formula.expressions import take_column_rows
from confint._src.frame.model_frame import ModelFrame

_PER_ROW_ATTRIBUTES = ("weights", "counts", "clusters")


def take_chunk_rows(chunk: ModelFrame, indices: IntArray) -> ModelFrame:
    """Copy the rows at `indices`, which count only the used rows of `chunk`."""
    rows = indices if chunk.row_indices is None else chunk.row_indices[indices]
    columns = {name: take_column_rows(column, rows) for name, column in chunk.columns.items()}
    labels = {name: take_column_rows(column, rows) for name, column in chunk.labels.items()}
    row_attributes: Any = {
        name: getattr(chunk, name)[rows] for name in _PER_ROW_ATTRIBUTES if getattr(chunk, name) is not None
    }
    groups = chunk.groups and replace(chunk.groups, codes=chunk.groups.codes[indices])
    return ModelFrame(
        chunk.source, len(rows), columns, cast(dict[str, CategoricalColumn], labels), groups=groups, **row_attributes
    )


def concatenate_chunks(chunks: Sequence[ModelFrame]) -> ModelFrame:
    """Concatenate row selections from the chunks of one stream, which share their levels and group codes."""
    first = chunks[0]
    if len(chunks) == 1:
        return first

    def concatenate_columns(columns: list[Any]) -> Any:
        """Concatenate arrays or categorical columns, or return None if the column is absent."""
        if isinstance(columns[0], CategoricalColumn):
            return CategoricalColumn(np.concatenate([column.codes for column in columns]), columns[0].levels)
        return None if columns[0] is None else np.concatenate(columns)

    columns = {name: concatenate_columns([chunk.columns[name] for chunk in chunks]) for name in first.columns}
    labels = {name: concatenate_columns([chunk.labels[name] for chunk in chunks]) for name in first.labels}
    row_attributes = {
        name: concatenate_columns([getattr(chunk, name) for chunk in chunks]) for name in _PER_ROW_ATTRIBUTES
    }
    group_codes = [chunk.groups.codes for chunk in chunks if chunk.groups]
    groups = first.groups and replace(first.groups, codes=concatenate_columns(group_codes))
    return ModelFrame(
        first.source, sum(chunk.size for chunk in chunks), columns, labels, groups=groups, **row_attributes
    )
