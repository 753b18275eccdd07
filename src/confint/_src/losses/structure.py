"""Static analysis of the jaxpr of a function of (θ, row).

It determines whether the function may be non-smooth, whether it can be cached, and whether it depends on θ only
through a few linear predictors, as most losses do. As in JAX, an "equation" is one operation of a jaxpr, and an
"atom" is a variable or a literal.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, Var, jaxpr_as_fun

# A decomposition is used if it has fewer predictors than parameters and at most the first count, or if it has at most
# half as many predictors as parameters and at most the second count.
SMALL_PREDICTOR_COUNT = 4
MAX_PREDICTOR_COUNT = 12

# Primitives that are affine in all their inputs jointly, in any single input, and in the first input only.
_JOINTLY_AFFINE = {"add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "concatenate", "stack", "unstack", "split"}
_JOINTLY_AFFINE |= {"rev", "slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "copy", "select_n"}
_JOINTLY_AFFINE |= {"convert_element_type"}
_AFFINE_IN_ONE_INPUT = {"mul", "dot_general"}
_AFFINE_IN_FIRST_INPUT = {"div", "dynamic_slice", "gather"}
# Primitives whose derivative is continuous wherever it is finite. Any other could produce a non-differentiable point,
# as in sqrt(r²).
_SMOOTH_PRIMITIVES = _JOINTLY_AFFINE | _AFFINE_IN_ONE_INPUT | _AFFINE_IN_FIRST_INPUT
_SMOOTH_PRIMITIVES |= {"jit", "integer_pow", "square", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"}
_SMOOTH_PRIMITIVES |= {"sinh", "cosh", "sin", "cos", "atan", "asinh", "erf", "erfc", "lgamma", "digamma"}
# JAX functions with a derivative rule that are smooth, although their implementation uses other primitives.
_SMOOTH_RULES = ("logaddexp", "_logaddexp")
_RECOGNISED_PRIMITIVES = {"custom_jvp_call", "custom_vjp_call", *_SMOOTH_PRIMITIVES} | {
    value.name
    for module in (jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, Primitive)
}
_JAX_DIRECTORY = str(Path(jax.__file__).parent)


class PredictorDecomposition(NamedTuple):
    """The decomposition function(θ, row) = outer(inner(θ, row), row).

    Attributes:
        inner: Computes the linear predictors. It is affine in θ.
        outer: Computes the function from the predictors and the row.
        predictor_count: The number of predictors.
    """

    inner: Callable[[Any, Any], Any]
    outer: Callable[[Any, Any], Any]
    predictor_count: int


def _filter_variables(atoms: Any, variables: set[Any]) -> list[Any]:
    """Select the atoms that are in `variables`, in their order."""
    return [atom for atom in atoms if isinstance(atom, Var) and atom in variables]


def _is_affine(equation: Any, dependent_variables: set[Any]) -> bool:
    """Test whether `equation` is affine in those of its inputs that are in `dependent_variables`."""
    name = equation.primitive.name
    input_indices = [
        index for index, atom in enumerate(equation.invars) if _filter_variables([atom], dependent_variables)
    ]
    if any(output.aval.dtype != np.float64 for output in equation.outvars):
        return False
    if name == "jit":
        body = equation.params["jaxpr"].jaxpr
        _, nonlinear_equations = _partition_equations(body, {body.invars[index] for index in input_indices})
        return not nonlinear_equations
    return (
        name in _JOINTLY_AFFINE
        or (name in _AFFINE_IN_ONE_INPUT and len(input_indices) == 1)
        or (name in _AFFINE_IN_FIRST_INPUT and input_indices == [0])
    )


def _partition_equations(jaxpr: Any, inputs: set[Any]) -> tuple[list[Any], list[Any]]:
    """Partition the equations that depend on `inputs` into those whose results are affine in them, and the rest."""
    dependent_variables = set(inputs)
    nonlinear_variables: set[Any] = set()
    affine_equations = []
    nonlinear_equations = []
    for equation in jaxpr.eqns:
        if not _filter_variables(equation.invars, dependent_variables):
            continue
        if not _filter_variables(equation.invars, nonlinear_variables) and _is_affine(equation, dependent_variables):
            affine_equations.append(equation)
        else:
            nonlinear_equations.append(equation)
            nonlinear_variables.update(equation.outvars)
        dependent_variables.update(equation.outvars)
    return affine_equations, nonlinear_equations


def _get_subjaxprs(equation: Any) -> list[Any]:
    """Get the jaxprs that `equation` calls."""
    parameters = (
        item for value in equation.params.values() for item in (value if isinstance(value, tuple) else [value])
    )
    return [parameter for parameter in parameters if isinstance(parameter, Jaxpr | ClosedJaxpr)]


def _get_nested_equations(equation: Any) -> list[Any]:
    """Get the top-level equations of the jaxprs that `equation` calls."""
    return [nested_equation for subjaxpr in _get_subjaxprs(equation) for nested_equation in subjaxpr.eqns]


def _walk_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every equation of `jaxpr` and, recursively, of the jaxprs that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for subjaxpr in _get_subjaxprs(equation):
            yield from _walk_equations(subjaxpr)


def uses_primitive(closed_jaxpr: Any, *names: str) -> bool:
    """Test whether the name of any primitive in `closed_jaxpr` contains one of `names`."""
    return any(name in equation.primitive.name for equation in _walk_equations(closed_jaxpr) for name in names)


def compute_jaxpr_fingerprint(closed_jaxpr: Any) -> tuple[str, bytes]:
    """Compute the jaxpr's text without memory addresses, and a digest of the constants, which it omits or rounds."""
    digest = hashlib.sha256()
    subjaxprs = [subjaxpr for equation in _walk_equations(closed_jaxpr) for subjaxpr in _get_subjaxprs(equation)]
    for program in [closed_jaxpr, *subjaxprs]:
        jaxpr = getattr(program, "jaxpr", program)
        atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
        literals = [atom.val for atom in atoms if not isinstance(atom, Var)]
        for value in [*getattr(program, "consts", ()), *literals]:
            is_prng_key = jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(value) if is_prng_key else value).tobytes())
    return re.sub(r"0x[0-9a-f]+", "", str(closed_jaxpr)), digest.digest()


def _get_builtin_rule_name(equation: Any) -> str | None:
    """Get the name of the custom_jvp function that `equation` calls, if JAX defines both it and its rule."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    try:
        body_info = equation.params["call_jaxpr"].jaxpr.debug_info
        rule_source = equation.params["jvp_jaxpr_fun"].debug_info.func_src_info
        # These modules wrap a user's rule, as in lax.custom_root.
        is_wrapper = "custom_derivatives" in rule_source or "control_flow" in rule_source
        is_builtin = _JAX_DIRECTORY in body_info.func_src_info and _JAX_DIRECTORY in rule_source and not is_wrapper
        return body_info.func_name if is_builtin else None
    except (AttributeError, KeyError, TypeError):  # these parameters are private to JAX
        return None


def may_be_nonsmooth(closed_jaxpr: Any) -> bool:
    """Test whether an equation that depends on θ could make the function or its gradient discontinuous."""

    def is_nonsmooth(equation: Any) -> bool:
        """Test whether `equation` is not known to be smooth."""
        has_discrete_output = any(
            getattr(output.aval, "dtype", None) not in (np.float64, np.float32) for output in equation.outvars
        )
        is_smooth_primitive = (
            equation.primitive.name in _SMOOTH_PRIMITIVES
            and not has_discrete_output
            and not any(map(is_nonsmooth, _get_nested_equations(equation)))
        )
        return not is_smooth_primitive and _get_builtin_rule_name(equation) not in _SMOOTH_RULES

    theta = closed_jaxpr.jaxpr.invars[0]
    _, nonlinear_equations = _partition_equations(closed_jaxpr.jaxpr, {theta})
    return any(map(is_nonsmooth, nonlinear_equations))


def build_quotient_function(closed_jaxpr: Any) -> Any:
    """Build the function of (θ, row) that returns a list of the results of the jaxpr's divisions and powers."""
    jaxpr = closed_jaxpr.jaxpr
    outputs = [
        equation.outvars[0] for equation in jaxpr.eqns if equation.primitive.name in ("div", "pow", "integer_pow")
    ]
    return _extract_function(closed_jaxpr, jaxpr.invars, outputs)


def has_custom_derivatives(closed_jaxpr: Any) -> bool:
    """Test whether the user defined a derivative rule, so that the equations do not determine the derivatives."""
    return any(
        equation.primitive.name.startswith("custom_") and not _get_builtin_rule_name(equation)
        for equation in _walk_equations(closed_jaxpr)
    )


def is_cacheable(closed_jaxpr: Any) -> bool:
    """Test whether every primitive is recognised, so that the text and derivative rules identify the function.

    Any other primitive may hold Python code that the text does not show, as a callback or `lax.custom_root` does.
    """
    return all(equation.primitive.name in _RECOGNISED_PRIMITIVES for equation in _walk_equations(closed_jaxpr))


def _count_elements(variables: Any) -> int:
    """Count the array elements in all of `variables`."""
    return sum(variable.aval.size for variable in variables)


def decompose_by_predictors(closed_jaxpr: Any) -> PredictorDecomposition | None:
    """Decompose a function of (θ, row) into linear predictors and a function of them.

    Returns:
        The decomposition, or None unless the predictors are few, and fewer than the parameters.
    """
    jaxpr = closed_jaxpr.jaxpr
    theta, row = jaxpr.invars
    affine_equations, nonlinear_equations = _partition_equations(jaxpr, {theta})
    affine_variables = {theta, *(output for equation in affine_equations for output in equation.outvars)}
    consumed_atoms = [*jaxpr.outvars, *(atom for equation in nonlinear_equations for atom in equation.invars)]
    # The predictors, as an ordered set, start as the affine values that the rest of the function reads. Replace them
    # by the inputs that they are computed from whenever that adds no elements: y·η and η are one predictor.
    predictors = dict.fromkeys(_filter_variables(consumed_atoms, affine_variables))
    for equation in affine_equations[::-1]:
        outputs = _filter_variables(equation.outvars, set(predictors))
        inputs = dict.fromkeys(_filter_variables(equation.invars, affine_variables))
        if outputs and _count_elements(inputs.keys() - predictors.keys()) <= _count_elements(outputs):
            predictors = {variable: None for variable in predictors if variable not in outputs} | inputs

    parameter_count = theta.aval.size
    predictor_count = _count_elements(predictors)
    predictor_limit = max(
        min(SMALL_PREDICTOR_COUNT, parameter_count - 1), min(MAX_PREDICTOR_COUNT, parameter_count // 2)
    )
    if jaxpr.effects or not 0 < predictor_count <= predictor_limit:
        return None
    inner = _extract_function(closed_jaxpr, [theta, row], list(predictors))
    outer = _extract_function(closed_jaxpr, [*predictors, row], jaxpr.outvars)
    if outer is None:
        return None
    shapes = [variable.aval.shape for variable in predictors]
    stop_offsets = np.cumsum([variable.aval.size for variable in predictors])
    return PredictorDecomposition(
        inner=lambda theta, row: jnp.concatenate([jnp.ravel(predictor) for predictor in inner(theta, row)]),
        outer=lambda eta, row: outer(*map(jnp.reshape, jnp.split(eta, stop_offsets[:-1]), shapes), row)[0],
        predictor_count=predictor_count,
    )


def _extract_function(closed_jaxpr: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Extract the function that computes `outputs` from `inputs`, which are atoms of `closed_jaxpr`.

    Returns None if a required equation would also recompute one of `inputs`.
    """
    required_variables = {atom for atom in outputs if isinstance(atom, Var)} - set(inputs)
    reversed_equations = []
    for equation in closed_jaxpr.jaxpr.eqns[::-1]:
        if _filter_variables(equation.outvars, required_variables):
            if _filter_variables(equation.outvars, set(inputs)):
                return None
            reversed_equations.append(equation)
            required_variables |= {atom for atom in equation.invars if isinstance(atom, Var)} - set(inputs)
    jaxpr = closed_jaxpr.jaxpr.replace(invars=inputs, outvars=outputs, eqns=reversed_equations[::-1])
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, closed_jaxpr.consts))
