"""Decorators that compile kernels: without the GIL, on first use, and cached on disk where a directory is writable."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def _compile_with_cache(function: FunctionT, **options: Any) -> FunctionT:
    """Wrap `function` in a Numba dispatcher with the best disk cache that is available."""
    make_decorator = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)
    try:
        from confint._src.kernels.compile_cache import install_cache

        dispatcher = make_decorator()(function)
        install_cache(dispatcher, function)
    except (ImportError, AttributeError, TypeError, RuntimeError):  # Numba's private interface has changed
        try:
            dispatcher = make_decorator(cache=True)(function)
        except RuntimeError:  # no directory is writable, so each process compiles
            dispatcher = make_decorator()(function)
    return cast(FunctionT, dispatcher)


def jit_strict(function: FunctionT) -> FunctionT:
    """Compile a loop whose floating-point operations are evaluated exactly as written."""
    return _compile_with_cache(function, fastmath=False)


def jit_fastmath(function: FunctionT) -> FunctionT:
    """Compile a loop whose sums may be reassociated across SIMD lanes. NaN and infinity keep their semantics."""
    return _compile_with_cache(function, fastmath={"reassoc", "contract", "nsz"})


def jit_internal(function: FunctionT) -> FunctionT:
    """Compile a function that only other kernels can call, which saves compiling its Python wrapper."""
    options = {"error_model": "numpy", "fastmath": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(FunctionT, numba.njit(**options)(function))


def jitable(function: FunctionT) -> FunctionT:
    """Register an elementwise function that kernels can call on scalars, and Python on arrays."""
    return cast(FunctionT, numba.extending.register_jitable(error_model="numpy", fastmath=False)(function))


def jit_intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a Numba intrinsic: a machine operation that Numba lacks, callable from kernels.

    `definition` receives the typing context and the Numba types of the arguments. It returns the signature, and a
    function of (context, builder, signature, arguments) that generates the LLVM IR.
    """
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))


# Unsigned indices skip the check for negative indices, which would prevent vectorization.
to_unsigned = cast(Callable[[Any], int], numba.uint64)
# Passing an integer literal would compile another specialization of the callee, for that one value.
to_signed = cast(Callable[[Any], int], numba.int64)
