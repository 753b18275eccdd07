"""A user-defined function as a loss, differentiated by JAX in float64 and compiled once per function."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    BadValueError,
    InvalidInputError,
    UnsupportedOptionError,
    format_list,
    format_unknown_name,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.kernels.threads import get_thread_buffer
from confint._src.losses.base import ParametricLoss
from confint._src.losses.derivatives import RowDerivatives
from confint._src.losses.response import LikelihoodResponse, ResponseModel

try:
    import jax
    import jax.numpy as jnp
    from jax.extend.core import jaxpr_as_fun

    from confint._src.losses.programs import CompiledDerivatives, TracedProgram, compile_derivatives
    from confint._src.losses.structure import compute_jaxpr_fingerprint, has_custom_derivatives, is_cacheable
except ImportError:
    raise UnsupportedOptionError(
        "This estimator gets its derivatives from JAX, which is not installed. Run: pip install jax"
    ) from None

MAX_PARAMETERS = 500
POLE_MAGNITUDE_RATIO = 1e6  # how much a quotient must exceed its reference value on both sides of a pole
_MIN_ROWS_FOR_LONG_BLOCKS = 300_000  # from this row count, the compiled blocks are longer

ShapesByName = dict[str, tuple[int, ...]]


class _FlatParameters(NamedTuple):
    """The `start` argument as one vector.

    Attributes:
        shapes: The shape of each parameter.
        names: The name of each entry of the vector, such as "beta[0]".
        values: The starting values.
    """

    shapes: ShapesByName
    names: list[str]
    values: FloatArray


def _flatten_start(start: Any) -> _FlatParameters:
    """Validate the `start` argument and concatenate its values.

    Raises:
        InvalidInputError: Unless `start` maps names to finite numbers, with 1 to `MAX_PARAMETERS` numbers in total.
    """
    if not isinstance(start, Mapping) or not start:
        raise InvalidInputError(
            f"start={format_value(start)} must name each parameter and its starting value, "
            "as in {'a': 0.0, 'b': 1.0}."
        )
    arrays = {}
    for name, value in start.items():
        try:
            arrays[name] = np.array(value, np.float64)
        except (TypeError, ValueError):
            arrays[name] = np.array(np.nan)
        if not isinstance(name, str) or not arrays[name].size or not np.isfinite(arrays[name]).all():
            raise InvalidInputError(
                f"start has the entry {format_value(name)}: {format_value(value)}. "
                "Each key must be a string, and each value must be finite numbers."
            )
    values = np.concatenate([array.ravel() for array in arrays.values()])
    if len(values) > MAX_PARAMETERS:
        raise InvalidInputError(f"start has {len(values):,} parameters; the limit is {MAX_PARAMETERS}.")
    return _FlatParameters(
        shapes={name: array.shape for name, array in arrays.items()},
        names=[f"{name}{list(index) or ''}" for name, array in arrays.items() for index in np.ndindex(array.shape)],
        values=values,
    )


def _unflatten_vector(vector: Any, shapes: ShapesByName) -> dict[str, Any]:
    """Split `vector` into consecutive named arrays with the given shapes."""
    stop_offsets = np.cumsum([int(np.prod(shape)) for shape in shapes.values()]).tolist()
    return {
        name: vector[stop - int(np.prod(shape)) : stop].reshape(shape)
        for (name, shape), stop in zip(shapes.items(), stop_offsets, strict=True)
    }


class _AccessTrackingMapping(Mapping[str, Any]):
    """The `theta` or `row` argument of the user's function. It records the keys read and explains missing ones.

    Attributes:
        kind: "parameter" or "column", for error messages.
        names: The valid keys.
        get_value: Returns the value of a key.
        accessed_keys: The keys that have been read, as an ordered set.
    """

    def __init__(self, kind: str, names: Any, get_value: Callable[[str], Any]) -> None:
        """Create a mapping in which no key has been read."""
        self.kind = kind
        self.names = names
        self.get_value = get_value
        self.accessed_keys: dict[str, None] = {}

    def __getitem__(self, name: str) -> Any:
        """Get the value of `name` and record the access. An unknown name raises InvalidInputError."""
        if not isinstance(name, str) or name not in self.names:
            raise InvalidInputError(format_unknown_name(self.kind, name, self.names))
        self.accessed_keys[name] = None
        return self.get_value(name)

    def __getattr__(self, name: str) -> Any:
        """Raise an error that explains the subscript syntax if `name` is a key."""
        if name in self.__dict__.get("names", ()):
            raise InvalidInputError(f"The function reads .{name}, but its arguments are mappings. Write [{name!r}].")
        raise AttributeError(name)

    def __contains__(self, name: object) -> bool:
        """Test whether `name` is a key, without recording an access."""
        return name in self.names

    def get(self, name: str, default: Any = None) -> Any:
        """Get the value of `name`, or `default` if it is not a key."""
        return self.__getitem__(name) if name in self.names else default

    def __iter__(self) -> Iterator[str]:
        """Iterate over the keys."""
        yield from self.names

    def __len__(self) -> int:
        """Count the keys."""
        return len(self.names)


class _ParameterMapping(_AccessTrackingMapping):
    """The `theta` argument. It is a pytree, so it can be passed to jax.jit, jax.grad and other transformations."""


jax.tree_util.register_pytree_node(
    _ParameterMapping,
    lambda theta: (tuple(theta.values()), tuple(theta)),
    lambda names, values: _ParameterMapping("parameter", names, dict(zip(names, values, strict=True)).__getitem__),
)


@cache
def _get_first_process_id() -> int:
    """Get the ID of the process that first called this function. A forked child inherits the cached value."""
    return os.getpid()


def _check_not_forked() -> None:
    """Raise BadValueError in a process that was forked after JAX was used, where JAX would deadlock."""
    if _get_first_process_id() != os.getpid():
        raise BadValueError(
            "This process was forked from one that had used JAX, which would hang here. Start new worker processes, "
            "as with multiprocessing.get_context('spawn') or joblib."
        )


@contextmanager
def _enter_tracing() -> Iterator[None]:
    """Enable float64 in this thread only, and translate JAX's tracing errors into instructions for the user."""
    _check_not_forked()
    try:
        with jax.enable_x64(True):
            yield
    except jax.errors.TracerBoolConversionError as error:
        raise InvalidInputError(
            "The function tests a value with Python's if, and, or, min or max, which cannot be differentiated. Write "
            "jnp.where(x > 0, a, b) for 'a if x > 0 else b', and jnp.maximum(a, b) for max(a, b), after "
            "'import jax.numpy as jnp'."
        ) from error
    except (
        jax.errors.TracerArrayConversionError,
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise InvalidInputError(
            "The function passes a value to NumPy, SciPy, math or float(), which cannot be differentiated. Use JAX's "
            "versions: 'import jax.numpy as jnp', then jnp.exp(x) for np.exp(x); jax.scipy has the special functions."
        ) from error
    except TypeError as error:
        if _AccessTrackingMapping.__name__ in str(error):
            raise InvalidInputError(
                "The function passes `row` whole to JAX, as a function under jax.jit does. Leave out jax.jit, as it "
                "is compiled anyway, or pass the columns that are needed: row['x']."
            ) from error
        if "custom_vjp" in str(error):
            raise InvalidInputError(
                "The function has a custom_vjp rule that cannot be differentiated again. Give it a custom_jvp rule."
            ) from error
        if "integer or boolean" not in str(error):
            raise
        raise InvalidInputError(
            "The function indexes with a column, and columns are floats. Add .astype(int)."
        ) from error


class EstimatingEquationsResponse(ResponseModel):
    """A model that only the user's estimating equations define."""

    def require_wild_bootstrap(self) -> None:
        """Raise UnsupportedOptionError, because the wild bootstrap requires the Hessian of a loss."""
        raise UnsupportedOptionError("The wild bootstrap cannot be used with estimating equations. Omit scheme=.")


class JaxLoss(ParametricLoss):
    """A loss that is defined by the user's `function(theta, row)`.

    Attributes:
        kind: What the function returns for one row: "loss", "density" (its log), "equations" or "residual".
        shapes: The shape of each parameter.
        columns: The shape of one row's value, for each column that the function reads.
        function: The function of two mappings. It is None after unpickling.
        code: The function's code object, as part of the cache key. It is None after unpickling.
        has_long_blocks: Whether to compile for long blocks. See `adapt_block_size`.
    """

    has_long_blocks = False

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        kind: str,
        start: Any,
        available_columns: ShapesByName,
        is_bare_array: bool = False,
    ) -> None:
        """Validate `function` and `start`, and find which of `available_columns` the function reads.

        If `is_bare_array`, the data is a plain array, and the function receives the row's value and not a mapping.
        """
        if not callable(function):
            raise InvalidInputError(
                f"The first argument is {format_value(function)}. It must be a function of (theta, row)."
            )
        self.kind = kind
        self.is_equations = kind == "equations"
        self.is_likelihood = kind == "density"
        self.shapes, self.names, self.start = _flatten_start(start)
        self.basis = np.eye(len(self.start))
        self.code = getattr(function, "__code__", None)
        mapping_function = (lambda theta, row: function(theta, *row.values())) if is_bare_array else function
        self.function: Callable[[Any, Any], Any] | None = mapping_function
        self.columns = self._find_used_columns(mapping_function, available_columns)

    @property
    def response_model(self) -> ResponseModel:
        """The model that the kind of function implies."""
        if self.is_equations:
            return EstimatingEquationsResponse()
        return LikelihoodResponse() if self.is_likelihood else ResponseModel()

    def _find_used_columns(self, function: Callable[[Any, Any], Any], available_columns: ShapesByName) -> ShapesByName:
        """Find the columns that `function` reads, by evaluating it on abstract values.

        Raises:
            InvalidInputError: If the function reads no column, or does not read every parameter.
        """
        theta = _ParameterMapping("parameter", self.shapes, jnp.zeros)
        row = _AccessTrackingMapping("column", available_columns, jnp.zeros)

        def evaluate_placeholders(placeholder: Any) -> Any:
            """Evaluate the function with the tracer `placeholder` broadcast to every parameter and column."""
            theta.get_value = lambda name: jnp.broadcast_to(placeholder, self.shapes[name])
            row.get_value = lambda name: jnp.broadcast_to(placeholder, available_columns[name])
            return self._convert_output(function(theta, row))

        with _enter_tracing():
            jax.eval_shape(evaluate_placeholders, np.float64(0))
        unused_parameters = [name for name in self.shapes if name not in theta.accessed_keys]
        if unused_parameters:
            raise InvalidInputError(
                f"The function never reads {format_list(unused_parameters)}, so the data cannot determine it. "
                "Remove it from start."
            )
        if not row.accessed_keys:
            raise InvalidInputError(
                "The function reads no column. It receives one row at a time; read a column as row['y']."
            )
        return {name: available_columns[name] for name in row.accessed_keys}

    def _convert_output(self, result: Any) -> Any:
        """Convert the function's return value to a float64 vector of equations, or a scalar. A log density is negated.

        Raises:
            InvalidInputError: If `result` is not numeric or has the wrong number of elements.
        """
        if isinstance(result, Mapping):
            components = list(result.values())
        elif isinstance(result, list | tuple):
            components = list(result)
        else:
            components = [result]
        if any(component is None or isinstance(component, str) for component in components) or not components:
            raise InvalidInputError(f"The function returned {format_value(result)}. It must return numbers.")
        vector = jnp.concatenate([jnp.ravel(jnp.asarray(component)).astype(jnp.float64) for component in components])
        if self.is_equations:
            if len(vector) != len(self.names):
                raise InvalidInputError(
                    f"The function returned {len(vector)} equations for {len(self.names)} parameters. "
                    "It must return one for each parameter in start."
                )
            return vector
        if len(vector) != 1:
            raise InvalidInputError(
                f"The function returned {len(vector)} numbers. It receives one row, and must return one number."
            )
        return -vector[0] if self.kind == "density" else vector[0]

    @cached_property
    def _program(self) -> TracedProgram:
        """The traced function. It is a snapshot, so later changes to variables that it reads do not affect this fit."""
        function = self.function
        assert function is not None

        def evaluate_flat(theta: Any, row: Any) -> Any:
            """Evaluate the function for a parameter vector and a row vector."""
            named_theta = _ParameterMapping("parameter", self.shapes, _unflatten_vector(theta, self.shapes).__getitem__)
            named_row = _AccessTrackingMapping("column", self.columns, _unflatten_vector(row, self.columns).__getitem__)
            return self._convert_output(function(named_theta, named_row))

        zero_row = np.zeros(sum(int(np.prod(shape)) for shape in self.columns.values()))
        with _enter_tracing():
            jaxpr = jax.jit(evaluate_flat).trace(self.start, zero_row).jaxpr
            derivative_text = ""
            if has_custom_derivatives(jaxpr):
                score_function = jaxpr_as_fun(jaxpr) if self.is_equations else jax.jacrev(jaxpr_as_fun(jaxpr))
                derivative_text = jax.jit(jax.jacfwd(score_function)).lower(self.start, zero_row).as_text()
            # A new object makes the key unique, which prevents a cache hit.
            unique_token = None if is_cacheable(jaxpr) and "callback" not in derivative_text else object()
            return TracedProgram((self.code, compute_jaxpr_fingerprint(jaxpr), derivative_text, unique_token), jaxpr)

    @cached_property
    def _compiled_derivatives(self) -> CompiledDerivatives:
        """The compiled derivatives."""
        derivative_form = select_strategy("traced_derivatives", "dense" if self.kind == "residual" else "predictors")
        with _enter_tracing():
            return compile_derivatives(
                self._program,
                kind="loss" if self.kind == "density" else self.kind,
                use_long_blocks=self.has_long_blocks,
                try_decomposition=derivative_form == "predictors",
            )

    def adapt_block_size(self, row_count: int) -> "JaxLoss":
        """Return a copy that shares the traced program but uses long blocks, if `row_count` is large."""
        preferred_length = "short" if row_count < _MIN_ROWS_FOR_LONG_BLOCKS else "long"
        if select_strategy("traced_block_length", preferred_length) == "short":
            return self
        long_block_loss = object.__new__(type(self))
        long_block_loss.__dict__.update(self.__dict__, _program=self._program, has_long_blocks=True)
        long_block_loss.__dict__.pop("_compiled_derivatives", None)
        return long_block_loss

    @property
    def block_size(self) -> int:
        """The number of rows for which the derivatives are compiled."""
        return self._compiled_derivatives.block_size

    @property
    def has_index_checks(self) -> bool:  # type: ignore[override]
        """Whether the function has a computed index, which `check_index_bounds` must check."""
        return self._compiled_derivatives.check_index_bounds is not None

    def check_index_bounds(self, values: FloatArray) -> None:
        """Raise BadValueError if an index is out of bounds in any row. JAX would clamp it silently."""
        message = self._call_with_padding(
            self._compiled_derivatives.check_index_bounds, self.start, self.basis, values
        )[0].get()
        if message:
            cause = message.partition("(`check`")[0].strip(" .\n")
            raise BadValueError(f"The function indexes past the end of an array ({cause}). Indices start from 0.")

    @property
    def may_be_nonsmooth(self) -> bool:  # type: ignore[override]
        """Whether the function or its gradient could be discontinuous in θ."""
        return self._compiled_derivatives.may_be_nonsmooth

    def has_pole_between(
        self, first_theta: FloatArray, second_theta: FloatArray, reference_theta: FloatArray, row: FloatArray
    ) -> bool:
        """Test whether a quotient changes sign between the two θ, and far exceeds its reference value at both."""
        with jax.enable_x64(True):
            quotients = [
                map(np.asarray, self._compiled_derivatives.compute_quotients(theta, row))
                for theta in (first_theta, second_theta, reference_theta)
            ]
        for first, second, reference in zip(*quotients, strict=True):
            changes_sign = first * second < 0
            is_large = np.minimum(abs(first), abs(second)) > POLE_MAGNITUDE_RATIO * abs(reference)
            if (changes_sign & is_large).any():
                return True
        return False

    def __getstate__(self) -> dict[str, Any]:
        """Get the state for a Dask worker, which traces and compiles the function again."""
        return {
            name: value for name, value in self.__dict__.items() if name not in ("_compiled_derivatives", "_program")
        }

    def _call_with_padding(
        self, compiled_function: Any, theta: FloatArray, basis: FloatArray, values: FloatArray
    ) -> Any:
        """Call `compiled_function` on `values` padded with copies of the last row, so that JAX compiles one shape."""
        _check_not_forked()
        row_count = values.shape[1]
        padded_values = get_thread_buffer("padded", len(values), self.block_size)
        padded_values[:, :row_count] = values
        padded_values[:, row_count:] = values[:, -1:]
        with jax.enable_x64(True):
            return compiled_function(theta, basis, padded_values)

    def evaluate_derivatives(self, theta: FloatArray, basis: FloatArray, values: FloatArray) -> RowDerivatives:
        """Evaluate each row's loss and derivatives at `theta`."""
        outputs = self._call_with_padding(self._compiled_derivatives.compute_arrays, theta, basis, values)
        return self._compiled_derivatives.build_derivatives(list(map(np.asarray, outputs)), basis, values.shape[1])
