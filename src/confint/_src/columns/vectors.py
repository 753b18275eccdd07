"""Conversion of one column from any library to a numeric array or to categorical codes."""

import numbers
import sys
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from confint._src.base.arrays import BoolArray, IntArray, NumericArray
from confint._src.base.errors import InvalidInputError, format_value
from confint._src.base.forking import has_lost_polars_threads
from confint._src.columns.arrow_schemas import has_fixed_offset, is_text_type
from confint._src.kernels.columns import DTYPE_CODES
from confint._src.kernels.ordering import flag_present_codes
from confint._src.kernels.threads import parallel_map_slices

MAX_LEVELS = 100_000  # of a categorical column
HASH_MULTIPLIER = 0x5851F42D4C957F2D  # an odd 64-bit multiplier for hashing

# Detection of identifier columns from subsamples.
_TYPE_SUBSAMPLE_SIZE = 100
_FIRST_LEVEL_SUBSAMPLE_SIZE = 2_000
_MAX_IDENTIFIER_ROWS_PER_LEVEL = 4

# Arrow strings are factorized in parallel if the column is long and a subsample has few unique values.

# Integers are encoded by subtracting their minimum if their range and magnitude are within these bounds.
_EXTRA_OFFSET_RANGE = 256  # in addition to the row count
_MAX_INT32 = 2**31 - 1
_OFFSET_ORIGIN_LIMIT = 2**52

_MIN_PACKED_SORT_INDEX_BITS = 12
_INT64_VALUE_BITS = 63


@dataclass(frozen=True)
class CategoricalColumn:
    """A categorical column.

    Attributes:
        codes: The index in `levels` of each row's value, or −1 where it is missing.
        levels: The unique values.
        is_inferred: Whether the column is text that neither its type nor C() declares to be categorical.
    """

    codes: IntArray
    levels: list[Any]
    is_inferred: bool = False

    def __len__(self) -> int:
        """Return the row count."""
        return len(self.codes)


Column: TypeAlias = NumericArray | CategoricalColumn
# The codes, and a function that returns the levels as an array of any library.
_LazyEncoding: TypeAlias = tuple[IntArray, Callable[[], Any]]


def is_library_instance(value: object, library: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of a named class, without importing a library that is not yet imported."""
    return library in sys.modules and isinstance(value, _get_library_classes(library, class_names))


@cache
def _get_library_classes(library: str, class_names: tuple[str, ...]) -> tuple[type, ...]:
    """Look up classes by name in the module `library`."""
    module = import_module(library)  # blocks if another thread is still importing it
    return tuple(getattr(module, name) for name in class_names)


def as_vector(values: Any, name: str) -> Any:
    """Convert an array-like to a pandas Series, a Polars Series or a one-dimensional NumPy array."""
    if (type(values) is np.ndarray and values.ndim == 1) or is_library_instance(values, "pandas", "Series"):
        return values
    if is_library_instance(values, "polars", "Series"):
        return _copy_to_pandas(values) if has_lost_polars_threads() else values
    if is_library_instance(values, "pyarrow", "Array", "ChunkedArray"):
        return _convert_arrow_array(values)
    if is_library_instance(values, "pandas", "Index", "Categorical") or (hasattr(values, "isna") and values.ndim == 1):
        return sys.modules["pandas"].Series(values)
    if isinstance(values, Mapping | set | frozenset | str | bytes) or not hasattr(values, "__len__"):
        raise InvalidInputError(
            f"{format_value(name)} has type {type(values).__name__}. Pass an array, with a value for each row."
        )
    if is_library_instance(values, "numpy.ma", "MaskedArray"):
        return as_vector(np.where(np.ma.getmaskarray(values), None, values.data.astype(object)), name)

    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidInputError(
            f"{format_value(name)} holds sequences of different lengths. Pass one value per row."
        ) from None
    if array.dtype.kind in "US" and isinstance(values, list | tuple):
        array = np.array(values, dtype=object)  # NumPy would turn a NaN among strings into the text 'nan'
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise InvalidInputError(
            f"{format_value(name)} has shape {array.shape}. Pass one column, with a value for each row."
        )
    return array


def _copy_to_pandas(series: Any) -> Any:
    """Convert a Polars Series without using Polars' threads."""
    import pandas as pd

    categories = series.dtype.categories.to_list() if str(series.dtype).startswith("Enum") else None
    return pd.Series(series.to_list(), dtype=None if categories is None else pd.CategoricalDtype(categories))


def _convert_arrow_array(values: Any) -> Any:
    """Convert an Arrow array to a Polars Series, or to a pandas Series where Polars cannot be used."""
    import polars as pl

    arrow_type = values.type
    is_dictionary = hasattr(arrow_type, "index_type")
    if is_dictionary and getattr(arrow_type.value_type, "storage_type", arrow_type.value_type).num_fields:
        raise InvalidInputError(
            f"An Arrow column has type {arrow_type}, as from pd.cut. Convert its categories to text."
        )
    is_non_text_dictionary = is_dictionary and not is_text_type(arrow_type.value_type)
    is_extension = hasattr(arrow_type, "extension_name")
    if is_non_text_dictionary or is_extension or has_fixed_offset(arrow_type) or has_lost_polars_threads():
        return values.to_pandas()
    series = pl.Series(values)
    if getattr(arrow_type, "ordered", False):
        combined = values.combine_chunks() if hasattr(values, "chunks") else values
        return series.cast(pl.String).cast(pl.Enum(pl.Series(combined.dictionary).cast(pl.String)))
    return series


def convert_column(vector: Any, name: str) -> Column:
    """Convert a vector to a numeric or categorical column, according to its type.

    A numeric column has NaN for missing values, and is not copied where that is possible.
    """
    dtype = vector.dtype
    if is_library_instance(vector, "polars", "Series"):
        if dtype.is_float():
            return _cast_to_kernel_dtype(vector.to_numpy())
        if dtype.is_temporal():
            raise _build_non_numeric_error(name, dtype)
        if not (dtype.is_numeric() or dtype.to_python() in (bool, type(None))):
            return replace(encode_categorical(vector, name), is_inferred=str(dtype) == "String")
        has_numpy_equivalent = not vector.null_count() and not dtype.is_decimal() and "128" not in str(dtype)
        return _cast_to_kernel_dtype((vector if has_numpy_equivalent else vector.cast(float)).to_numpy())

    if dtype.kind in "biuf":
        if isinstance(vector, np.ndarray):
            return _cast_to_kernel_dtype(vector)
        array = vector.values if isinstance(dtype, np.dtype) else vector.to_numpy(float, na_value=np.nan)
        return _cast_to_kernel_dtype(array)
    if dtype.kind in "mMc":
        raise _build_non_numeric_error(name, dtype)
    labels = encode_categorical(vector, name)
    is_inferred = dtype.name != "category"
    if is_inferred and all(isinstance(level, numbers.Real | Decimal | np.bool_) for level in labels.levels):
        return np.array([*labels.levels, np.nan], dtype=float)[labels.codes]
    if is_inferred and labels.levels and hasattr(labels.levels[0], "isoformat"):
        raise _build_non_numeric_error(name, type(labels.levels[0]).__name__)
    return replace(labels, is_inferred=is_inferred)


def _build_non_numeric_error(name: str, dtype: object) -> InvalidInputError:
    """Build the error for a column of dates, durations or complex numbers."""
    return InvalidInputError(
        f"Column {format_value(name)} has type {dtype}, which is not a real number. Convert it to one in a unit of "
        f"your choice, such as days since a start, or write C({name}) in a formula to treat each value as a category."
    )


def _cast_to_kernel_dtype(array: NumericArray) -> NumericArray:
    """Cast `array` to float64, unless the kernels can read its dtype."""
    return array if array.dtype in DTYPE_CODES else array.astype(np.float64)


def encode_categorical(vector: Any, name: str) -> CategoricalColumn:
    """Encode a vector as a categorical column, with its levels in their declared order or else sorted."""
    codes, levels = encode_ordered_levels(vector, name)
    return CategoricalColumn(codes, as_list(levels))


def encode_ordered_levels(vector: Any, name: str) -> tuple[IntArray, Any]:
    """Encode a vector like `encode_categorical`, with the levels as an array: a long list of timestamps is slow."""
    codes, get_levels = _encode_vector(vector, name, ordered=True)
    return codes, get_levels()


def as_list(values: Any) -> list[Any]:
    """Convert a NumPy, pandas or Polars array to a list of Python objects."""
    return values.to_list() if is_library_instance(values, "polars", "Series") else values.tolist()  # type: ignore[no-any-return]


def check_level_count(name: str, count: int) -> None:
    """Reject a categorical column whose level count exceeds `MAX_LEVELS`."""
    if count > MAX_LEVELS:
        raise InvalidInputError(
            f"{format_value(name)} has over {MAX_LEVELS:,} levels, which is the limit. If it is an identifier, leave "
            "it out or use it as cluster=; if it holds numbers as text, convert it."
        )


def check_sampled_level_count(vector: Any, name: str, coded: bool) -> None:
    """Reject an identifier column as a categorical term from subsamples, before all of its values are sorted.

    `coded` is true if the column is declared categorical, so that it is checked even if it is numeric.
    """
    row_count = len(vector)
    if row_count <= MAX_LEVELS:
        return
    rows = getattr(vector, "iloc", vector)
    if not coded and not isinstance(
        convert_column(rows[:: row_count // _TYPE_SUBSAMPLE_SIZE], name), CategoricalColumn
    ):
        return
    for subsample_size in (_FIRST_LEVEL_SUBSAMPLE_SIZE, 3 * MAX_LEVELS):
        codes = encode_identifiers(rows[:: row_count // subsample_size + 1], name)
        level_count = np.count_nonzero(np.bincount(codes + 1)[1:])
        if level_count < len(codes) / _MAX_IDENTIFIER_ROWS_PER_LEVEL:
            return
    check_level_count(name, int(level_count))


def encode_identifiers(vector: Any, name: str) -> IntArray:
    """Assign a code to each unique value, where neither the values nor their order matter. Some codes may be unused."""
    return _encode_vector(vector, name, ordered=False)[0]


def _encode_vector(vector: Any, name: str, ordered: bool) -> _LazyEncoding:
    """Encode a vector of any library. If `ordered`, the codes follow the declared or sorted order of the levels."""
    if is_library_instance(vector, "polars", "Series"):
        return _encode_polars(vector, name, ordered)
    if isinstance(vector.dtype, np.dtype) and vector.dtype.kind in "biuf":
        return _encode_numbers(np.asarray(vector), ordered)
    if vector.dtype.name == "category":
        categories = vector.cat.categories
        return np.array(vector.array.codes, np.int32), lambda: categories
    if is_library_instance(getattr(vector.dtype, "pyarrow_dtype", None), "pyarrow", "DictionaryType"):
        return _encode_polars(_convert_arrow_array(vector.array.__arrow_array__()), name, ordered)

    try:
        codes, levels = _factorize_with_pandas(vector if vector.dtype.kind != "S" else vector.astype(str))
    except (TypeError, NotImplementedError):
        raise InvalidInputError(
            f"Column {format_value(name)} holds lists or other containers. Use one value per row."
        ) from None
    if levels.inferred_type == "string" and _has_unnormalized_text(levels.to_numpy(object)):
        merged_codes, levels = levels.str.normalize("NFC").factorize()
        codes = np.append(merged_codes, -1).astype(np.int32)[codes]
    if not ordered:
        return codes, lambda: levels

    try:
        order = levels.argsort()
    except TypeError:
        example_by_type = {type(level).__name__: level for level in levels}
        examples = " and ".join(f"{format_value(level)} ({type_name})" for type_name, level in example_by_type.items())
        raise InvalidInputError(
            f"Column {format_value(name)} mixes types: {examples}. Convert it to one type."
        ) from None
    ranks = np.full(len(order) + 1, -1, np.int32)  # the last entry maps the missing code −1 to itself
    ranks[order] = np.arange(len(order))
    parallel_map_slices(lambda rows: ranks.take(codes[rows], out=codes[rows]), len(codes))
    return codes, lambda: levels[order]


def _has_unnormalized_text(labels: Iterable[str]) -> bool:
    """Return whether some label could have a canonically equivalent spelling among the others, which it must join."""
    return not unicodedata.is_normalized("NFC", "\n".join(labels))


def _factorize_with_pandas(vector: Any) -> tuple[IntArray, Any]:
    """Return codes in order of first appearance, and a pandas Index of the unique values."""
    import pandas as pd

    codes, levels = pd.factorize(vector)
    return codes.astype(np.int32), pd.Index(levels, tupleize_cols=False)


def _encode_polars(series: Any, name: str, ordered: bool) -> _LazyEncoding:
    """Encode a Polars Series, as `_encode_vector` does."""
    import polars as pl

    dtype = series.dtype
    if dtype.is_nested() or dtype == pl.Object:
        raise InvalidInputError(f"Column {format_value(name)} has type {dtype}. Use one number or label per row.")
    if (dtype.is_float() or (dtype.is_integer() and not series.null_count())) and "128" not in str(dtype):
        return _encode_numbers(series.to_numpy(), ordered)
    if dtype == pl.Date and not series.null_count():
        codes, get_days = _encode_numbers(series.to_physical().to_numpy(), ordered)
        return codes, lambda: pl.Series(get_days(), dtype=pl.Int32).cast(pl.Date)

    if dtype == pl.Enum:
        levels = dtype.categories
        codes = series.to_physical()
    elif dtype in (pl.String, pl.Categorical):
        levels = series.unique(maintain_order=not ordered).drop_nulls().cast(pl.String)
        non_ascii_levels = levels.filter(levels.str.len_bytes() > levels.str.len_chars())
        if _has_unnormalized_text(non_ascii_levels.to_list()):
            series = series.cast(pl.String).str.normalize("NFC")
            levels = levels.str.normalize("NFC").unique(maintain_order=True)
        levels = levels.sort() if ordered else levels
        codes = series.cast(pl.Enum(levels)).to_physical()
    else:
        levels = series.unique().drop_nulls().sort()
        codes = series.rank("dense") - 1
    return np.array(codes.cast(pl.Int32).fill_null(-1).to_numpy()), lambda: levels


def build_occurrence_mask(codes: IntArray, count: int) -> BoolArray:
    """Return the mask of the codes in `range(count)` that occur in `codes`."""
    is_present = np.zeros(count, bool)
    flag_present_codes(codes, is_present)
    return is_present


def _encode_numbers(values: NumericArray, ordered: bool) -> _LazyEncoding:
    """Encode numbers by subtraction if they are integers in a range of about the row count, and else by sorting."""
    row_count = len(values)
    if row_count:
        extrema = np.array(
            parallel_map_slices(lambda rows: (values[rows].min(), values[rows].max()), row_count), values.dtype
        )
        minimum = extrema.min()
        maximum = extrema.max()
        max_range = min(row_count + _EXTRA_OFFSET_RANGE, _MAX_INT32)
        is_narrow = float(maximum) - float(minimum) <= max_range and abs(float(minimum)) < _OFFSET_ORIGIN_LIMIT
        if is_narrow and (values.dtype.kind != "f" or np.array_equal(values, np.floor(values))):
            return _encode_integer_range(values, int(minimum), int(maximum), ordered)
    codes, levels = factorize_sorted_values(values)
    if len(levels) and levels[-1] != levels[-1]:  # NaN sorts last
        codes[codes == len(levels) - 1] = -1
        levels = levels[:-1]
    return codes, lambda: levels


def _encode_integer_range(values: NumericArray, minimum: int, maximum: int, ordered: bool) -> _LazyEncoding:
    """Encode integer values by their offset from `minimum`. Unless `ordered`, gaps remain and no levels are given."""
    offsets = np.empty(len(values), np.int32)
    subtract = partial(np.subtract, dtype=np.int64, casting="unsafe")
    parallel_map_slices(lambda rows: subtract(values[rows], minimum, out=offsets[rows]), len(values))
    if not ordered:
        return offsets, lambda: values[:0]
    is_present = build_occurrence_mask(offsets, maximum - minimum + 1)
    if is_present.all() and values.dtype.kind in "iu":
        return offsets, lambda: np.arange(minimum, maximum + 1, dtype=values.dtype)
    codes = offsets if is_present.all() else (np.cumsum(is_present, dtype=np.int32) - 1)[offsets]
    levels = (np.flatnonzero(is_present) + minimum).astype(values.dtype)
    return codes, lambda: levels


def factorize_sorted_values(values: NumericArray) -> tuple[IntArray, NumericArray]:
    """Return each value's index among the sorted unique values, and those values.

    Integers are sorted with their indices packed into the low bits. With `np.unique` instead, a fit that is clustered
    by sparse identifiers takes about 1.5 times as long.
    """
    index_bits = len(values).bit_length()
    can_pack = values.dtype.kind == "i" and index_bits >= _MIN_PACKED_SORT_INDEX_BITS
    minimum = int(values.min()) if can_pack else 0
    if not can_pack or (int(values.max()) - minimum) >> (_INT64_VALUE_BITS - index_bits):
        unique_values, inverse = np.unique(values, return_inverse=True)
        return inverse.astype(np.int32), unique_values

    # A sort is many times faster than an argsort, so each value carries its row index in its lowest bits.
    packed = np.subtract(values, minimum, dtype=np.int64)
    packed <<= index_bits
    packed |= np.arange(len(values))
    packed.sort()
    sorted_keys = packed >> index_bits
    is_first = np.ones(len(values), bool)
    codes = np.empty(len(values), np.int32)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    packed &= 2**index_bits - 1
    codes[packed] = is_first.cumsum(dtype=np.int32) - 1
    return codes, (sorted_keys[is_first] + minimum).astype(values.dtype)
