"""Kernels that read the caller's columns in place, for any numeric dtype and stride."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils

from confint._src.base.arrays import BoolArray, FloatArray, IntArray, NumericArray
from confint._src.kernels.jit import jit_fastmath, jit_internal, jit_intrinsic, jit_strict, to_unsigned
from confint._src.kernels.ordering import compute_median_of_three
from confint._src.kernels.simd import (
    SIMD_WIDTH,
    load_vector_at_address,
    prefetch_address,
    store_vector,
    transpose_vectors,
)
from confint._src.kernels.threads import get_thread_buffer

_DTYPES = [np.dtype(name) for name in ("f8", "f4", "i8", "i4", "i2", "i1", "u1")]
DTYPE_CODES = {dtype: dtype_code for dtype_code, dtype in enumerate(_DTYPES)}
DTYPE_CODES[np.dtype(bool)] = DTYPE_CODES[np.dtype("u1")]
ALL_ROWS_INDEX = np.zeros(0, np.int64)
NO_CENTERS = np.zeros(0)

_FLOAT64_CODE = 0
_FLOAT64_BYTES = 8
_CACHE_LINE_BYTES = 64
_SCAN_TILE_SIZE = 512
_SCAN_BUFFER_ELEMENTS = 2**17
_STRIDED_TILE_SIZE = 64
_SENTINEL = 2**62  # exceeds every row index and stride
_CHECKSUM_DECAY = 0.999  # makes the checksum depend on the order of the tiles


def build_column_descriptors(columns: Sequence[NumericArray], target_rows: Sequence[int], row_count: int) -> IntArray:
    """Build a descriptor for each column: address, stride, dtype code, and the row of the block that it fills.

    The result has shape (column count, 4). The caller must keep the columns alive while it is in use.
    """
    if {column.shape for column in columns} - {(row_count,)}:  # kernels read by address, with no other check
        raise AssertionError("columns differ in length")
    descriptors = [
        (column.ctypes.data, column.strides[0], DTYPE_CODES[column.dtype], target_row)
        for column, target_row in zip(columns, target_rows, strict=True)
    ]
    return np.array(descriptors, np.int64).reshape(-1, 4)


def _emit_load(context: Any, builder: Any, address: Any, byte_offset: Any, scalar_type: Any) -> Any:
    """Emit an unaligned load of a `scalar_type` from address + byte_offset."""
    byte_pointer = builder.gep(builder.inttoptr(address, ir.IntType(8).as_pointer()), [byte_offset])
    return builder.load(builder.bitcast(byte_pointer, context.get_data_type(scalar_type).as_pointer()), align=1)


@jit_intrinsic
def _read_scalar(_: Any, address: Any, byte_offset: Any, scalar_class: Any) -> Any:
    """Read the value of type `scalar_class` at address + byte_offset."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_load(context, builder, arguments[0], arguments[1], scalar_class.dtype)

    return scalar_class.dtype(types.int64, types.int64, scalar_class), generate_ir


@jit_intrinsic
def _copy_as_float(
    _: Any, dtype_code: Any, address: Any, byte_offsets: Any, count: Any, out: Any, out_offset: Any
) -> Any:
    """Convert the values at address + byte_offsets[:count] to float64, and write them from out.flat[out_offset] on.

    Each dtype has a separate loop. Written as LLVM IR, the loops compile in a fraction of the time.
    """

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        code_value, address_value, offsets_value, count_value, out_value, out_offset_value = arguments
        offsets_pointer = context.make_array(byte_offsets)(context, builder, offsets_value).data
        out_pointer = context.make_array(out)(context, builder, out_value).data
        for code, scalar_type in enumerate(map(from_dtype, _DTYPES)):
            is_match = builder.icmp_signed("==", code_value, code_value.type(code))
            with builder.if_then(is_match), cgutils.for_range(builder, count_value) as loop:
                byte_offset = builder.load(builder.gep(offsets_pointer, [loop.index]))
                value = _emit_load(context, builder, address_value, byte_offset, scalar_type)
                destination = builder.gep(out_pointer, [builder.add(out_offset_value, loop.index)])
                builder.store(context.cast(builder, value, scalar_type, types.float64), destination)

    return types.void(types.int64, types.int64, byte_offsets, types.int64, out, types.int64), generate_ir


@jit_internal
def _warm_cache(address: int, byte_count: int) -> int:
    """Read a range of memory sequentially, which is far faster than a cache miss on each of its cache lines."""
    combined_bits = 0
    for byte_offset in range(0, byte_count, _CACHE_LINE_BYTES):
        combined_bits |= _read_scalar(address, byte_offset, np.uint8)
    return combined_bits


@jit_strict
def gather_column_rows(
    descriptors: IntArray, index: IntArray, start: int, stop: int, out: FloatArray, centers: FloatArray
) -> int:
    """Copy rows index[start:stop] of each column to `out`, or rows start to stop if index is `ALL_ROWS_INDEX`.

    Where it has no extra cost, a variable's entry of `centers` is subtracted during the copy, and then set to zero.

    Returns:
        An arbitrary value, which keeps the compiler from eliminating the reads that warm the cache.
    """
    tile_size = max(stop - start, 1)
    min_index = _SENTINEL
    max_index = 0
    combined_bits = 0
    for column in range(len(descriptors)):
        if descriptors[column, 1] > _FLOAT64_BYTES:  # columns of a row-major matrix share cache lines, so use tiles
            tile_size = _STRIDED_TILE_SIZE
    for row in range(to_unsigned(start), to_unsigned(stop if len(index) else start)):
        min_index = min(min_index, index[row])
        max_index = max(max_index, index[row])
    is_shuffled = (
        tile_size > _STRIDED_TILE_SIZE
        and 0 < max_index - min_index < 2 * tile_size
        and (index[start], index[stop - 1]) != (min_index, max_index)
    )
    byte_offsets = np.empty(tile_size, np.int64)
    cached_stride = _SENTINEL  # the stride for which `byte_offsets` was computed
    for tile_start in range(start, stop, tile_size):
        count = min(tile_size, stop - tile_start)
        out_start = tile_start - start
        next_column = 0
        for column in range(len(descriptors)):
            if column < next_column:
                continue
            address = descriptors[column, 0]
            stride = descriptors[column, 1]
            dtype_code = descriptors[column, 2]
            variable = descriptors[column, 3]
            if dtype_code == _FLOAT64_CODE and stride == _FLOAT64_BYTES and not len(index):
                center = centers[variable] if variable < len(centers) else 0.0
                for row in range(to_unsigned(count)):
                    value = _read_scalar(
                        address + _FLOAT64_BYTES * tile_start, _FLOAT64_BYTES * np.int64(row), np.float64
                    )
                    out[to_unsigned(variable), to_unsigned(out_start) + row] = value - center
                if variable < len(centers) and tile_start + count == stop:
                    centers[variable] = 0.0
                continue

            if stride != cached_stride or (len(index) and not column and out_start):
                for row in range(to_unsigned(count)):
                    byte_offsets[row] = stride * (index[to_unsigned(tile_start) + row] if len(index) else np.int64(row))
            if is_shuffled:
                combined_bits |= _warm_cache(address + stride * min_index, stride * (max_index - min_index))
            cached_stride = stride
            base_address = address if len(index) else address + stride * tile_start

            # Four adjacent float64 columns of a row-major matrix are copied together, by a SIMD transpose.
            next_column = column + 1
            while (
                next_column < min(column + SIMD_WIDTH, len(descriptors))
                and dtype_code == _FLOAT64_CODE == descriptors[next_column, 2]
                and count % SIMD_WIDTH == 0
            ):
                adjacent_address = address + _FLOAT64_BYTES * (next_column - column)
                if descriptors[next_column, 0] != adjacent_address or descriptors[next_column, 1] != stride:
                    break
                next_column += 1
            if next_column < column + SIMD_WIDTH:
                next_column = column
                _copy_as_float(dtype_code, base_address, byte_offsets, count, out, variable * out.shape[1] + out_start)
                continue
            for row in range(0, count, SIMD_WIDTH):
                vectors = transpose_vectors(
                    (
                        load_vector_at_address(base_address + byte_offsets[to_unsigned(row)]),
                        load_vector_at_address(base_address + byte_offsets[to_unsigned(row + 1)]),
                        load_vector_at_address(base_address + byte_offsets[to_unsigned(row + 2)]),
                        load_vector_at_address(base_address + byte_offsets[to_unsigned(row + 3)]),
                    )
                )
                for k in range(SIMD_WIDTH):
                    prefetch_address(base_address + byte_offsets[to_unsigned(row + k)] + tile_size * stride)
                    store_vector(
                        out, descriptors[to_unsigned(column + k), 3] * out.shape[1] + out_start + row, vectors[k]
                    )
    return combined_bits


@jit_fastmath
def _scan_floats(addresses: IntArray, start: int, stop: int, is_missing: BoolArray, out: FloatArray) -> None:
    """Update the summaries of `scan` for contiguous float64 columns. Each address is that of a column's row `start`."""
    hash_weights = np.empty(_SCAN_TILE_SIZE)  # pseudorandom, centered and nonzero
    for row in range(min(_SCAN_TILE_SIZE, stop - start)):
        hash_weights[row] = (row * row * 7919 + row * 104729 + 1) % 1000003 - 500001.5
    for column in range(len(addresses)):
        for tile_start in range(start, stop, _SCAN_TILE_SIZE):
            address = addresses[column] + _FLOAT64_BYTES * (tile_start - start)
            count = min(_SCAN_TILE_SIZE, stop - tile_start)
            checksum = 0.0
            absolute_sum = 0.0
            for row in range(count):
                value = _read_scalar(address, _FLOAT64_BYTES * row, np.float64)
                checksum += value * hash_weights[to_unsigned(row)]
                absolute_sum += abs(value)
            if not absolute_sum < np.inf:
                checksum = 0.0
                absolute_sum = 0.0
                nan_count = 0.0
                for row in range(count):
                    value = _read_scalar(address, _FLOAT64_BYTES * row, np.float64)
                    checksum += (value if abs(value) < np.inf else 0.0) * hash_weights[to_unsigned(row)]
                    absolute_sum += abs(value) if value == value else 0.0
                    nan_count += value != value
                    is_missing[to_unsigned(tile_start + row)] |= value != value
                out[column, 2] += nan_count
            out[column, 0] = _CHECKSUM_DECAY * out[column, 0] + checksum
            out[column, 1] += absolute_sum


def scan_column_values(descriptors: IntArray, start: int, stop: int, is_missing: BoolArray) -> FloatArray:
    """Summarize rows start to stop of each column, and flag in `is_missing` the rows that contain a NaN.

    Returns:
        Each column's checksum, sum of absolute values and NaN count, of shape (column count, 3).
    """
    descriptor_rows = descriptors.tolist()
    summaries = np.zeros((len(descriptors), 3))
    # Contiguous float64 columns are read in place, and the others through a buffer.
    copied_columns = [
        column
        for column, (_, stride, dtype_code, _) in enumerate(descriptor_rows)
        if (stride, dtype_code) != (_FLOAT64_BYTES, _FLOAT64_CODE)
    ]
    if copied_columns:
        chunk_size = _SCAN_TILE_SIZE * max(_SCAN_BUFFER_ELEMENTS // _SCAN_TILE_SIZE // len(copied_columns), 1)
    else:
        chunk_size = max(stop - start, 1)
    copied_descriptors = np.array(
        [[*descriptor_rows[column][:3], buffer_row] for buffer_row, column in enumerate(copied_columns)], np.int64
    )
    for chunk_start in range(start, stop, chunk_size):
        chunk_stop = min(chunk_start + chunk_size, stop)
        addresses = descriptors[:, 0] + _FLOAT64_BYTES * chunk_start
        if copied_columns:
            buffer = get_thread_buffer("scanned", len(copied_columns), chunk_stop - chunk_start + 8)
            gather_column_rows(copied_descriptors, ALL_ROWS_INDEX, chunk_start, chunk_stop, buffer, NO_CENTERS)
            addresses[copied_columns] = buffer.ctypes.data + buffer.strides[0] * copied_descriptors[:, 3]
        _scan_floats(addresses, chunk_start, chunk_stop, is_missing, summaries)
    return summaries


@jit_strict
def subtract_group_centers(x: FloatArray, centers: FloatArray, segments: IntArray) -> None:
    """Subtract centers[group index] from each observation of the block `x`, in place."""
    for j in range(centers.shape[1]):
        for segment in range(len(segments)):
            center = centers[segments[segment, 2], j]
            if center != 0:
                for row in range(to_unsigned(segments[segment, 0]), to_unsigned(segments[segment, 1])):
                    x[j, row] -= center


@jit_strict
def compute_ninthers(x: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Set out[group index] to a typical value of each variable of the block `x`.

    The value is Tukey's ninther, the median of three medians of three, of equally spaced observations of the segment.
    """
    rows = np.empty(9, np.uint64)
    for segment in range(len(segments)):
        for k in range(9):
            rows[k] = segments[segment, 0] + k * (segments[segment, 1] - segments[segment, 0]) // 9
        for j in range(out.shape[1]):
            out[segments[segment, 2], j] = compute_median_of_three(
                compute_median_of_three(x[j, rows[0]], x[j, rows[1]], x[j, rows[2]]),
                compute_median_of_three(x[j, rows[3]], x[j, rows[4]], x[j, rows[5]]),
                compute_median_of_three(x[j, rows[6]], x[j, rows[7]], x[j, rows[8]]),
            )


@jit_strict
def write_indicators(codes: IntArray, reference_code: int, is_sum_coded: bool, out: FloatArray) -> None:
    """Write an indicator variable to `out` for each code except `reference_code`.

    Observations at the reference level get 0 in every indicator, or −1 if `is_sum_coded`.
    """
    for j in range(len(out)):
        code = j + (j >= reference_code)
        reference_value = -1.0 if is_sum_coded else 0.0
        for row in range(to_unsigned(len(codes))):
            out[j, row] = 1.0 if codes[row] == code else reference_value if codes[row] == reference_code else 0.0
