"""JAX compilation of the derivatives of a traced function of flat (θ, row), for blocks of a fixed size."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core import jaxpr_as_fun

from confint._src.base.arrays import FloatArray
from confint._src.blocks.block_source import compute_block_size
from confint._src.columns import layout
from confint._src.kernels.products import multiply_by_group_matrices
from confint._src.kernels.threads import get_thread_buffer
from confint._src.losses.derivatives import (
    DenseDerivatives,
    EquationPredictorDerivatives,
    PredictorDerivatives,
    ResidualDerivatives,
    RowDerivatives,
)
from confint._src.losses.structure import (
    PredictorDecomposition,
    build_quotient_function,
    decompose_by_predictors,
    may_be_nonsmooth,
    uses_primitive,
)

# These reduce both compile time and run time. Blocks are already distributed over threads, so XLA need not split them.
_XLA_OPTIONS = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
MAX_CACHED_PROGRAMS = 64

# Forward mode is more precise when parameters are strongly correlated, and costs little if they are few.
MAX_FORWARD_MODE_PARAMETERS = 4
MAX_FORWARD_MODE_RESIDUAL_PARAMETERS = 8

# The block size is the number of rows with this many derivative elements, within the limits below.
TARGET_BLOCK_ELEMENTS = 2**17
MIN_DENSE_BLOCK_ROWS = 8
MIN_PREDICTOR_BLOCK_ROWS = 256
MAX_COMPILED_BLOCK_ROWS = 12_300
LONG_BLOCK_FACTOR = 2


@dataclass(frozen=True)
class TracedProgram:
    """A traced function of flat (θ, row).

    Attributes:
        key: The cache key. Two keys are equal only if the operations and their constants are.
        closed_jaxpr: The closed jaxpr.
    """

    key: tuple[Any, ...]
    closed_jaxpr: Any = field(compare=False)


class CompiledDerivatives(NamedTuple):
    """The compiled functions of one program.

    Attributes:
        compute_arrays: Computes the derivative arrays from θ, a basis and a block of values.
        build_derivatives: Builds `RowDerivatives` from the outputs of `compute_arrays`, the basis, and the number of
            rows that are not padding.
        check_index_bounds: Checks index bounds, with the arguments of `compute_arrays`. None unless the function has a
            computed index.
        block_size: The number of rows in a block.
        may_be_nonsmooth: Whether the function or its gradient could be discontinuous in θ.
        compute_quotients: Computes the results of the function's divisions and powers from (θ, row).
    """

    compute_arrays: Callable[..., Any]
    build_derivatives: Callable[[list[FloatArray], FloatArray, int], RowDerivatives]
    check_index_bounds: Callable[..., Any] | None
    block_size: int
    may_be_nonsmooth: bool
    compute_quotients: Callable[..., Any]


def _differentiate_along_basis(function: Any, theta: Any, basis: Any) -> Any:
    """Compute function(theta) and its directional derivative along each column of `basis`.

    The rows of the data stay on the last axis, so XLA's inner loops run over rows.
    """
    return jax.vmap(lambda direction: jax.jvp(function, (theta,), (direction,)), 1, (None, 0))(basis)


def _build_dense_derivatives(function: Any, kind: str, use_forward_mode: bool) -> Any:
    """Build the function of (θ, basis, values) that gives the fields of `DenseDerivatives` or `ResidualDerivatives`."""

    def evaluate_block(theta: Any, basis: Any, values: Any) -> Any:
        """Compute the value and the first two derivatives in every row."""

        def map_over_rows(row_function: Any) -> Any:
            """Convert a function of (θ, row) to a function of θ that evaluates every row."""
            return lambda theta: jax.vmap(row_function, (None, 1), -1)(theta, values)

        def compute_value_and_gradient(theta: Any) -> Any:
            """Compute each row's value and its gradient along the basis."""
            if use_forward_mode:
                return _differentiate_along_basis(map_over_rows(function), theta, basis)
            value, gradient = map_over_rows(jax.value_and_grad(function))(theta)
            return value, basis.T @ gradient

        if kind == "equations":
            return jnp.zeros(values.shape[1]), *_differentiate_along_basis(map_over_rows(function), theta, basis)
        (value, gradient), (_, hessian) = _differentiate_along_basis(compute_value_and_gradient, theta, basis)
        if kind == "residual":
            loss = value**2 / 2
            loss_gradient = value * gradient
            loss_hessian = gradient[:, None] * gradient + value * hessian
            return loss, loss_gradient, loss_hessian, value, gradient
        return value, gradient, hessian

    return evaluate_block


def _build_predictor_derivatives(decomposition: PredictorDecomposition, kind: str) -> Any:
    """Build the function of (θ, basis, values) that differentiates with respect to the linear predictors.

    Its outputs are the value, the first and second derivatives in the predictors, and then each predictor's
    gradient in θ. It ignores the basis, which `_read_derivatives` applies.
    """

    def evaluate_row(theta: Any, _: Any, row: Any) -> Any:
        """Compute the outputs for one row."""

        def compute_value_and_gradient(eta: Any) -> Any:
            """Compute the loss and its gradient in `eta`, or zero and the estimating equations."""
            if kind == "equations":
                return jnp.zeros(()), decomposition.outer(eta, row)
            return jax.value_and_grad(decomposition.outer)(eta, row)

        eta, pullback = jax.vjp(lambda theta: decomposition.inner(theta, row), theta)
        unit_vectors = np.eye(decomposition.predictor_count)
        if decomposition.predictor_count == 1:
            (value, gradient), (_, hessian) = jax.jvp(compute_value_and_gradient, (eta,), (unit_vectors[0],))
            return value, gradient, hessian[None], *pullback(unit_vectors[0])
        (value, gradient), pushforward = jax.linearize(compute_value_and_gradient, eta)
        hessian = jnp.stack([pushforward(unit_vector)[1] for unit_vector in unit_vectors])
        return value, gradient, hessian, *(pullback(unit_vector)[0] for unit_vector in unit_vectors)

    return jax.vmap(evaluate_row, (None, None, 1), -1)


def _read_derivatives(
    result_type: Callable[..., RowDerivatives],
    predictor_count: int,
    outputs: list[FloatArray],
    basis: FloatArray,
    row_count: int,
) -> RowDerivatives:
    """Build a `result_type` from the first `row_count` rows of a compiled function's outputs.

    The last `predictor_count` outputs are the predictors' gradients in θ, which are transformed to `basis`.
    """
    fields = [np.array(output[..., :row_count], order="C") for output in outputs[: len(outputs) - predictor_count]]
    if not predictor_count:
        return result_type(*fields)
    buffer = get_thread_buffer("along", predictor_count * len(basis), row_count)
    predictor_gradients = buffer.reshape(predictor_count, len(basis), row_count)
    transposed_basis = basis.T.copy()
    for output, out in zip(outputs[-predictor_count:], predictor_gradients, strict=True):
        multiply_by_group_matrices(transposed_basis[None], output, layout.build_single_segment(row_count), out)
    return result_type(*fields, predictor_gradients)


def _compile_block_function(function: Any, parameter_count: int, variable_count: int, block_size: int) -> Any:
    """Compile a function of (θ, basis, values) for float64 blocks of `block_size` rows."""
    shapes = [(parameter_count,), (parameter_count, parameter_count), (variable_count, block_size)]
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes))
    try:
        return lowered.compile(_XLA_OPTIONS)
    except jax.errors.JaxRuntimeError:  # the available options differ between XLA versions
        return lowered.compile()


def _divide_rounding_up(numerator: int, denominator: int) -> int:
    """Compute the ceiling of numerator / denominator in integer arithmetic."""
    return -(-numerator // denominator)


@lru_cache(MAX_CACHED_PROGRAMS)
def compile_derivatives(
    program: TracedProgram, kind: str, use_long_blocks: bool, try_decomposition: bool
) -> CompiledDerivatives:
    """Compile the derivatives of `program`.

    Args:
        program: The traced function.
        kind: "loss", "equations", or "residual" for a function whose square is minimised.
        use_long_blocks: Doubles the block size. That needs fewer calls, but small data would be mostly padding.
        try_decomposition: Whether to look for linear predictors, whose derivatives are cheaper than dense ones.
    """
    jaxpr = program.closed_jaxpr
    parameter_count, variable_count = (abstract_value.size for abstract_value in jaxpr.in_avals)

    def evaluate_row(theta: Any, row: Any) -> Any:
        """Evaluate the traced function for one row."""
        return jaxpr_as_fun(jaxpr)(theta, row)[0]

    decomposition = decompose_by_predictors(jaxpr) if try_decomposition else None
    if decomposition is not None:
        evaluate_block = _build_predictor_derivatives(decomposition, kind)
        read_outputs = partial(
            _read_derivatives,
            EquationPredictorDerivatives if kind == "equations" else PredictorDerivatives,
            decomposition.predictor_count,
        )
        elements_per_row = decomposition.predictor_count * parameter_count
        min_block_size = MIN_PREDICTOR_BLOCK_ROWS
    else:
        forward_mode_limit = MAX_FORWARD_MODE_RESIDUAL_PARAMETERS if kind == "residual" else MAX_FORWARD_MODE_PARAMETERS
        use_forward_mode = parameter_count <= forward_mode_limit and not uses_primitive(jaxpr, "custom_vjp")
        evaluate_block = _build_dense_derivatives(evaluate_row, kind, use_forward_mode)
        read_outputs = partial(_read_derivatives, ResidualDerivatives if kind == "residual" else DenseDerivatives, 0)
        elements_per_row = parameter_count * parameter_count
        min_block_size = MIN_DENSE_BLOCK_ROWS

    max_block_size = min(max(TARGET_BLOCK_ELEMENTS // elements_per_row, min_block_size), MAX_COMPILED_BLOCK_ROWS)
    if use_long_blocks:
        max_block_size *= LONG_BLOCK_FACTOR
    # Divide each block of the data evenly among the calls.
    data_block_size = compute_block_size(variable_count)
    call_count = _divide_rounding_up(data_block_size, max_block_size)
    block_size = _divide_rounding_up(data_block_size, call_count)

    check_indices = None
    if uses_primitive(jaxpr, "dynamic_slice", "gather"):
        checked_function = checkify.checkify(
            lambda theta, _, values: jax.vmap(evaluate_row, (None, 1))(theta, values), checkify.index_checks
        )
        check_indices = _compile_block_function(checked_function, parameter_count, variable_count, block_size)
    return CompiledDerivatives(
        compute_arrays=_compile_block_function(evaluate_block, parameter_count, variable_count, block_size),
        build_derivatives=read_outputs,
        check_index_bounds=check_indices,
        block_size=block_size,
        may_be_nonsmooth=may_be_nonsmooth(jaxpr),
        compute_quotients=build_quotient_function(jaxpr),
    )
