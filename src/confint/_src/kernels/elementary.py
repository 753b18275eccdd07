"""The exponential and log(1 + x) for kernels, without calls or branches, so that a loop over rows vectorizes.

With NumPy's ufuncs or the C library instead, large logit and Poisson fits take 1.2 to 1.5 times as long.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from confint._src.kernels.jit import jit_intrinsic

_DOUBLE = ir.DoubleType()
_INT64 = ir.IntType(64)
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023
_ROUNDING_SHIFT = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_LN2_HIGH = 6.93147180369123816490e-01  # its integer multiples are exact
_LN2_LOW = 1.90821492927058770002e-10
_MIN_EXP_ARGUMENT = -750.0  # underflows to zero
_MAX_EXP_ARGUMENT = 710.0  # overflows to infinity
_EXP_COEFFICIENTS = [1 / math.factorial(power) for power in range(2, 14)]
_ARTANH_COEFFICIENTS = [2 / power for power in range(3, 35, 2)]


def _emit_multiply_add(builder: Any, *operands: Any) -> Any:
    """Emit a·b + c for three operands, each an LLVM value or a Python float."""
    function = builder.module.declare_intrinsic("llvm.fmuladd", [_DOUBLE], ir.FunctionType(_DOUBLE, [_DOUBLE] * 3))
    return builder.call(function, [_DOUBLE(operand) if isinstance(operand, float) else operand for operand in operands])


def _emit_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    """Emit Σ coefficients[i]·xⁱ. Even and odd powers are summed separately, as two independent dependency chains."""
    x_squared = builder.fmul(x, x)
    partial_sums = []
    for alternate_coefficients in (coefficients[0::2], coefficients[1::2]):
        value = alternate_coefficients[-1]
        for coefficient in alternate_coefficients[-2::-1]:
            value = _emit_multiply_add(builder, value, x_squared, coefficient)
        partial_sums.append(value)
    even_sum, odd_sum = partial_sums
    return _emit_multiply_add(builder, odd_sum, x, even_sum)


@jit_intrinsic
def simd_exp(_: Any, x: Any) -> Any:
    """Compute exp(x) = 2ᵏ·exp(r), with an integer k, |r| ≤ log(2) / 2, and the Taylor series for exp(r)."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        [x] = arguments
        for comparison, limit in (("<", _DOUBLE(_MIN_EXP_ARGUMENT)), (">", _DOUBLE(_MAX_EXP_ARGUMENT))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        shifted_k = _emit_multiply_add(builder, x, 1 / math.log(2), _ROUNDING_SHIFT)
        k = builder.fsub(shifted_k, _DOUBLE(_ROUNDING_SHIFT))
        r = _emit_multiply_add(builder, k, -_LN2_LOW, _emit_multiply_add(builder, k, -_LN2_HIGH, x))
        higher_terms = _emit_polynomial(builder, r, _EXP_COEFFICIENTS)
        value = builder.fadd(_DOUBLE(1.0), _emit_multiply_add(builder, builder.fmul(r, r), higher_terms, r))
        # Apply 2ᵏ as two factors, because it may be out of range where the result is not.
        shift_bits = int(np.float64(_ROUNDING_SHIFT).view("i8"))
        exponent_sum = builder.add(builder.bitcast(shifted_k, _INT64), _INT64(2 * _EXPONENT_BIAS - shift_bits))
        first_exponent = builder.lshr(exponent_sum, _INT64(1))
        for exponent in (first_exponent, builder.sub(exponent_sum, first_exponent)):
            value = builder.fmul(value, builder.bitcast(builder.shl(exponent, _INT64(_MANTISSA_BITS)), _DOUBLE))
        return value

    return types.float64(types.float64), generate_ir


@jit_intrinsic
def simd_log1p(_: Any, x: Any) -> Any:
    """Compute log(1 + x) for 0 ≤ x ≤ 1 only, as 2·artanh(s) with s = x / (2 + x). The first term, 2s, is x − s·x."""

    def generate_ir(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        [x] = arguments
        s = builder.fdiv(x, builder.fadd(_DOUBLE(2.0), x))
        s_squared = builder.fmul(s, s)
        higher_terms = _emit_polynomial(builder, s_squared, _ARTANH_COEFFICIENTS)
        return _emit_multiply_add(builder, s, _emit_multiply_add(builder, s_squared, higher_terms, builder.fneg(x)), x)

    return types.float64(types.float64), generate_ir
