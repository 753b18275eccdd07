"""Type aliases for the arguments of the public functions.

Only type checkers import pandas, Polars, Arrow and Dask. At run time, `Any` stands in for their classes.
"""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import dask.dataframe as dd
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    LibraryVector: TypeAlias = pd.Series | pd.Index | pd.Categorical | pl.Series | pa.Array | pa.ChunkedArray
    LibraryFrame: TypeAlias = pd.DataFrame | pl.DataFrame | pa.Table | pa.RecordBatch
    LazyFrame: TypeAlias = pl.LazyFrame | dd.DataFrame
else:
    LibraryVector = Any
    LibraryFrame = Any
    LazyFrame = Any


class SupportsFetchColumns(Protocol):
    """A data source of confint's own, such as `confint.read` returns."""

    def fetch_columns(self, numbers: Sequence[str], labels: Sequence[str], /) -> object:
        """Load the named columns."""


# One value per row, or one row of values per row for a matrix.
ArrayLike: TypeAlias = NDArray[Any] | Sequence[Any] | LibraryVector
# One variable: the name of a column, or its values. Some arguments also accept an expression in the columns.
ColumnLike: TypeAlias = str | ArrayLike
# One or more variables: a `ColumnLike`, a list of them, a matrix or a data frame.
ColumnSelector: TypeAlias = ColumnLike | LibraryFrame
# Named columns: a data frame, a lazy query, a mapping of arrays, a structured array or a path.
DataLike: TypeAlias = (
    LibraryFrame | LazyFrame | Mapping[Any, Any] | NDArray[Any] | str | os.PathLike[str] | SupportsFetchColumns
)
# A nonnegative integer or a generator. None draws entropy from the system.
Seed: TypeAlias = int | np.integer[Any] | np.random.Generator | None
# A function of the estimates, which it looks up by name.
EstimateFunction: TypeAlias = Callable[[Mapping[str, float]], float | np.floating[Any]]
# An expression in the names of estimates, or a function of them.
QuantityArgument: TypeAlias = str | EstimateFunction
# Several quantities, optionally with their names.
QuantityCollection: TypeAlias = (
    list[str] | list[QuantityArgument] | tuple[QuantityArgument, ...] | Mapping[str, QuantityArgument]
)
# A function of one number, or an elementwise function of an array.
ElementwiseFunction: TypeAlias = Callable[[Any], Any]
# A group's label, which is a tuple if there are several `by` columns, or the labels in some of those columns.
GroupArgument: TypeAlias = Hashable | Mapping[str, Hashable]
# The terms to show, in order. A mapping also gives their display names.
TermsArgument: TypeAlias = str | Iterable[str] | Mapping[str, str]
