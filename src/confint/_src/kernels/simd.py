"""SIMD intrinsics for kernels.

A `SimdVector` value is a vector of `SIMD_WIDTH` floats. A native-width vector has `NATIVE_SIMD_WIDTH` floats, as many
as the processor's widest register holds. A register tile is a tuple of vectors.

Matrix products are fast only if a tile of sums stays in registers, which Numba's automatic vectorizer does not arrange.
These intrinsics let a kernel state it explicitly, and LLVM maps them to the processor's instructions. Offsets are flat
element offsets into C-ordered arrays, and are not bounds-checked.
"""

from functools import reduce
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import models, register_model

from confint._src.kernels.jit import jit_intrinsic

SIMD_WIDTH = 4
_HOST_FEATURES = binding.get_host_cpu_features().flatten() if config.ENABLE_AVX else ""
HAS_MASKED_LOADS = "+avx512f" in (_HOST_FEATURES if config.CPU_FEATURES is None else config.CPU_FEATURES)
NATIVE_SIMD_WIDTH = 8 if HAS_MASKED_LOADS else SIMD_WIDTH
REGISTER_TILE_WIDTH = 3 * SIMD_WIDTH

_IR_VECTOR = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)
_IR_INT32 = ir.IntType(32)
_IR_BYTE_POINTER = ir.IntType(8).as_pointer()
_FLOAT64_ALIGNMENT = 8
_PREFETCH_FOR_READ = 0
_PREFETCH_MAX_LOCALITY = 3
_PREFETCH_DATA_CACHE = 1


class SimdVector(types.Type):  # type: ignore[misc]
    """The Numba type of a SIMD vector of `width` float64 values."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"confint.Lanes{width}")


class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """The data model that represents `SimdVector` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, ir.VectorType(ir.DoubleType(), vector_type.width))


register_model(SimdVector)(_SimdVectorModel)
_VECTOR_TYPE = SimdVector(SIMD_WIDTH)
_NATIVE_VECTOR_TYPE = SimdVector(NATIVE_SIMD_WIDTH)


def _emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector_type: SimdVector = _VECTOR_TYPE
) -> Any:
    """Emit a pointer to the vector that starts at array.flat[offset]."""
    data_pointer = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data_pointer, [offset]), context.get_value_type(vector_type).as_pointer())


def _emit_intrinsic_call(builder: Any, name: str, arguments: Any) -> Any:
    """Emit a call to an LLVM intrinsic whose arguments and result all have the same type."""
    value_type = arguments[0].type
    function_type = ir.FunctionType(value_type, [value_type] * len(arguments))
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@jit_intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector that starts at array.flat[offset]."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, array, *arguments), align=_FLOAT64_ALIGNMENT)

    return _VECTOR_TYPE(array, types.intp), generate_ir


@jit_intrinsic
def load_vector_at_address(_: Any, address: Any) -> Any:
    """Load the vector at a memory address, which need not be aligned."""

    def generate_ir(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _IR_VECTOR.as_pointer()), align=1)

    return _VECTOR_TYPE(types.int64), generate_ir


@jit_intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store a vector from array.flat[offset] on."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _emit_vector_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], pointer, align=_FLOAT64_ALIGNMENT)

    return types.void(array, types.intp, _VECTOR_TYPE), generate_ir


@jit_intrinsic
def load_register_tile(_: Any, array: Any, offset: Any, template: Any) -> Any:
    """Load the register tile that starts at array.flat[offset], with the same type as the tile `template`."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, array, arguments[0], arguments[1], template.dtype)
        vectors = [
            builder.load(builder.gep(pointer, [_IR_INT32(k)]), align=_FLOAT64_ALIGNMENT) for k in range(len(template))
        ]
        return context.make_tuple(builder, template, vectors)

    return template(array, types.intp, template), generate_ir


@jit_intrinsic
def make_zero_register_tile(_: Any, template: Any) -> Any:
    """Create a register tile with a zero vector for each entry of the tuple `template`."""
    tile_type = types.UniTuple(_VECTOR_TYPE, len(template))
    return tile_type(template), lambda context, *_: context.get_constant_null(tile_type)


@jit_intrinsic
def store_register_tile(_: Any, array: Any, offset: Any, tile: Any) -> Any:
    """Store a register tile from array.flat[offset] on."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _emit_vector_pointer(context, builder, array, arguments[0], arguments[1], tile.dtype)
        for k, vector in enumerate(cgutils.unpack_tuple(builder, arguments[2])):
            builder.store(vector, builder.gep(pointer, [_IR_INT32(k)]), align=_FLOAT64_ALIGNMENT)

    return types.void(array, types.intp, tile), generate_ir


def _emit_broadcast(builder: Any, ir_vector_type: Any, value: Any) -> Any:
    """Emit a vector that has `value` in every lane."""
    vector = ir.Constant(ir_vector_type, None)
    for lane in range(ir_vector_type.count):
        vector = builder.insert_element(vector, value, _IR_INT32(lane))
    return vector


def _define_broadcast(vector_type: SimdVector) -> Any:
    """Return the signature and the IR generator of an intrinsic that broadcasts a float to `vector_type`."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, context.get_value_type(vector_type), *arguments)

    return vector_type(types.float64), generate_ir


@jit_intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Broadcast a float to every lane of a vector."""
    return _define_broadcast(_VECTOR_TYPE)


@jit_intrinsic
def broadcast_scalar_native(_: Any, value: Any) -> Any:
    """Broadcast a float to every lane of a native-width vector."""
    return _define_broadcast(_NATIVE_VECTOR_TYPE)


@jit_intrinsic
def load_native_vector(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load the native-width vector that starts at array.flat[offset].

    If `HAS_MASKED_LOADS`, the lanes from `count` on read no memory and are zero. Otherwise `count` must cover every
    lane.
    """

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array_value, offset_value, count_value = arguments
        pointer = _emit_vector_pointer(context, builder, array, array_value, offset_value, _NATIVE_VECTOR_TYPE)
        if not HAS_MASKED_LOADS:
            return builder.load(pointer, align=_FLOAT64_ALIGNMENT)
        lane_indices = ir.Constant(ir.VectorType(count_value.type, NATIVE_SIMD_WIDTH), list(range(NATIVE_SIMD_WIDTH)))
        mask = builder.icmp_signed("<", lane_indices, _emit_broadcast(builder, lane_indices.type, count_value))
        zeros = context.get_constant_null(_NATIVE_VECTOR_TYPE)
        operands = [pointer, _IR_INT32(_FLOAT64_ALIGNMENT), mask, zeros]
        function_type = ir.FunctionType(zeros.type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.masked.load.v{NATIVE_SIMD_WIDTH}f64.p0"
        )
        return builder.call(function, operands)

    return _NATIVE_VECTOR_TYPE(array, types.intp, types.intp), generate_ir


@jit_intrinsic
def narrow_vector(_: Any, vector: Any) -> Any:
    """Reduce a native-width vector to four lanes that have the same sum."""

    def generate_ir(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        subvectors = []
        for first_lane in range(0, NATIVE_SIMD_WIDTH, SIMD_WIDTH):
            lane_indices = ir.Constant(
                ir.VectorType(_IR_INT32, SIMD_WIDTH), [*range(first_lane, first_lane + SIMD_WIDTH)]
            )
            subvectors.append(builder.shuffle_vector(arguments[0], arguments[0], lane_indices))
        return reduce(builder.fadd, subvectors)

    return _VECTOR_TYPE(_NATIVE_VECTOR_TYPE), generate_ir


@jit_intrinsic
def multiply_simd_vectors(_: Any, a: Any, b: Any) -> Any:
    """Compute a·b in each lane, for two vectors of either width."""
    return a(a, a), lambda _context, builder, _, arguments: builder.fmul(*arguments)


@jit_intrinsic
def add_simd_vectors(_: Any, a: Any, b: Any) -> Any:
    """Compute a + b in each lane."""
    return _VECTOR_TYPE(_VECTOR_TYPE, _VECTOR_TYPE), lambda _context, builder, _, arguments: builder.fadd(*arguments)


@jit_intrinsic
def subtract_simd_vectors(_: Any, a: Any, b: Any) -> Any:
    """Compute a − b in each lane."""
    return _VECTOR_TYPE(_VECTOR_TYPE, _VECTOR_TYPE), lambda _context, builder, _, arguments: builder.fsub(*arguments)


@jit_intrinsic
def transpose_vectors(_: Any, vectors: Any) -> Any:
    """Transpose a 4 × 4 matrix that is held as a tuple of four vectors."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def emit_shuffle(first: Any, second: Any, *lane_indices: int) -> Any:
            mask = ir.Constant(ir.VectorType(_IR_INT32, SIMD_WIDTH), list(lane_indices))
            return builder.shuffle_vector(first, second, mask)

        row0, row1, row2, row3 = cgutils.unpack_tuple(builder, arguments[0])
        interleaved_pairs = [
            (emit_shuffle(row0, row1, i, i + 4, i + 2, i + 6), emit_shuffle(row2, row3, i, i + 4, i + 2, i + 6))
            for i in (0, 1)
        ]
        columns = [emit_shuffle(*pair, i, i + 1, i + 4, i + 5) for i in (0, 2) for pair in interleaved_pairs]
        return context.make_tuple(builder, vectors, columns)

    return vectors(vectors), generate_ir


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    """Emit a prefetch of the memory at a byte pointer."""
    function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _IR_INT32, _IR_INT32, _IR_INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    options = [_IR_INT32(_PREFETCH_FOR_READ), _IR_INT32(_PREFETCH_MAX_LOCALITY), _IR_INT32(_PREFETCH_DATA_CACHE)]
    builder.call(function, [pointer, *options])


@jit_intrinsic
def prefetch_element(_: Any, array: Any, offset: Any) -> Any:
    """Start to load array.flat[offset] into the cache."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _emit_vector_pointer(context, builder, array, *arguments)
        _emit_prefetch(builder, builder.bitcast(pointer, _IR_BYTE_POINTER))

    return types.void(array, types.intp), generate_ir


@jit_intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start to load the memory at an address into the cache."""

    def generate_ir(_context: Any, builder: Any, _: Any, arguments: Any) -> None:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], _IR_BYTE_POINTER))

    return types.void(types.int64), generate_ir


@jit_intrinsic
def gather_vector(_: Any, array: Any, indices: Any, offset: Any) -> Any:
    """Load array[indices[offset : offset + 4]] by scalar loads, as a gather instruction is slower on many CPUs."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        data_pointer = context.make_array(array)(context, builder, arguments[0]).data
        indices_pointer = context.make_array(indices)(context, builder, arguments[1]).data
        first_index_pointer = builder.gep(indices_pointer, [arguments[2]])
        vector = ir.Constant(_IR_VECTOR, None)
        for lane in range(SIMD_WIDTH):
            index = builder.load(builder.gep(first_index_pointer, [_IR_INT32(lane)]))
            vector = builder.insert_element(vector, builder.load(builder.gep(data_pointer, [index])), _IR_INT32(lane))
        return vector

    return _VECTOR_TYPE(array, indices, types.intp), generate_ir


@jit_intrinsic
def multiply_add_vectors(_: Any, sums: Any, factors: Any, multiplier: Any) -> Any:
    """Compute the register tile of sums[i] + factors[i]·multiplier, for two tiles and a vector."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        sum_vectors = cgutils.unpack_tuple(builder, arguments[0])
        factor_vectors = cgutils.unpack_tuple(builder, arguments[1])
        results = [
            _emit_intrinsic_call(builder, f"llvm.fmuladd.v{multiplier.width}f64", [factor, arguments[2], addend])
            for addend, factor in zip(sum_vectors, factor_vectors, strict=True)
        ]
        return context.make_tuple(builder, sums, results)

    return sums(sums, factors, multiplier), generate_ir


@jit_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Sum the four lanes of a vector."""

    def generate_ir(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        lanes = [builder.extract_element(arguments[0], _IR_INT32(lane)) for lane in range(SIMD_WIDTH)]
        return builder.fadd(builder.fadd(lanes[0], lanes[2]), builder.fadd(lanes[1], lanes[3]))

    return types.float64(_VECTOR_TYPE), generate_ir


@jit_intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute the scalar a·b + c with a single rounding."""
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda _context, builder, _, arguments: _emit_intrinsic_call(builder, "llvm.fma.f64", arguments)
