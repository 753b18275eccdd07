"""The nonlinear least squares loss, for a mean function written as an expression in columns and parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_list, format_value
from confint._src.blocks.design_block import DesignBlock
from confint._src.formula.expressions import (
    CallNode,
    ConstantNode,
    ExpressionNode,
    MembershipNode,
    VariableNode,
    get_variable_names,
)
from confint._src.losses.derivatives import ResidualDerivatives
from confint._src.losses.least_squares_response import CurveResponse
from confint._src.losses.response import MeanCurve
from confint._src.losses.traced import JaxLoss

RESPONSE_KEY = "the outcome"
# Functions whose derivatives can be NaN at an argument of zero or infinity.
_SINGULAR_FUNCTIONS = (np.power, np.sqrt, np.divide, np.multiply, np.log, np.exp)


class NonlinearLeastSquaresLoss(JaxLoss):
    """Half the squared difference between the mean function and the response, which is the last variable.

    Attributes:
        model: The expression tree of the mean function.
    """

    def __init__(self, model: ExpressionNode, start: Any, columns: list[str]) -> None:
        """Build the loss of the expression `model`, in the scalar parameters of `start` and the data's `columns`."""
        self.model = model
        super().__init__(self._compute_residual, "residual", start, dict.fromkeys([*columns, RESPONSE_KEY], ()))
        self.is_least_squares = True
        self.is_likelihood = True
        self.estimates_dispersion = True
        array_parameters = [name for name, shape in self.shapes.items() if shape]
        if array_parameters:
            raise InvalidInputError(
                f"start has an array for {format_list(array_parameters)}, and each parameter of nls() must be one "
                "number. For vectors, use minimize()."
            )

    @property
    def response_model(self) -> CurveResponse:
        """The least squares model whose mean is `model`."""
        curve = MeanCurve(
            expression=self.model, parameter_names=self.names, compute_residuals=self._compute_block_residuals
        )
        return CurveResponse(curve=curve)

    def _compute_residual(self, theta: Mapping[str, Any], row: Mapping[str, Any]) -> Any:
        """Compute one row's fitted value minus its response."""
        values = {name: theta[name] if name in theta else row[name] for name in get_variable_names(self.model)}
        return _evaluate_expression(self.model, values) - row[RESPONSE_KEY]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state, and rebuild from `model` the function that pickling omits."""
        self.__dict__.update(state, function=self._compute_residual)

    def _compute_block_residuals(
        self, theta: FloatArray, basis: FloatArray, block: DesignBlock
    ) -> tuple[FloatArray, FloatArray]:
        """Compute the fitted values minus the response, (m,), and their derivatives along `basis`, (p, m)."""
        residuals = np.empty(block.size)
        jacobians = np.empty((len(theta), block.size))
        for row_slice in self.split_block(block):
            derivatives = self.evaluate_derivatives(theta, basis, block.outcomes[:, row_slice])
            assert isinstance(derivatives, ResidualDerivatives)
            residuals[row_slice] = derivatives.residuals
            jacobians[:, row_slice] = derivatives.residual_jacobians
        return residuals, jacobians


def _evaluate_expression(node: ExpressionNode, values: Mapping[str, Any]) -> Any:
    """Evaluate an expression tree with JAX, given the `values` of its variables.

    Raises:
        UnsupportedOptionError: If the expression has an operation that has no JAX equivalent.
    """
    import jax.numpy as jnp

    if isinstance(node, VariableNode):
        return values[node.name]
    if isinstance(node, ConstantNode):
        return node.value
    if isinstance(node, CallNode):
        arguments = [_evaluate_expression(argument, values) for argument in node.arguments]
        if node.function is np.power and isinstance(arguments[1], float) and arguments[1].is_integer():
            arguments[1] = int(arguments[1])  # an integer power is differentiable at zero
        function = getattr(jnp, node.function.__name__)
        if node.function in _SINGULAR_FUNCTIONS:
            return _apply_with_safe_derivatives(function, arguments)
        return function(*arguments) * 1.0
    if isinstance(node, MembershipNode) and all(isinstance(value, int | float) for value in node.values):
        return jnp.isin(_evaluate_expression(node.argument, values), jnp.array(node.values)) * 1.0
    raise UnsupportedOptionError(f"{format_value(node.text)} is not available in nls(). Compute it as a column first.")


def _apply_with_safe_derivatives(function: Any, arguments: list[Any]) -> Any:
    """Apply `function`, with derivatives of 0 in place of NaN at its singular points.

    A value that involves 0^h or infinity, as at a dose of zero, is treated as a limit.
    """
    import jax
    import jax.numpy as jnp

    constant_arguments = (value if isinstance(value, int) else jax.lax.stop_gradient(value) for value in arguments)
    constant_result = function(*constant_arguments) * 1.0
    is_singular = ~jnp.isfinite(constant_result + 0 * sum(arguments))
    if function is jnp.sqrt or (function is jnp.power and not isinstance(arguments[1], int)):
        is_singular |= arguments[0] == 0
    safe_arguments = (value if isinstance(value, int) else jnp.where(is_singular, 1.0, value) for value in arguments)
    return jnp.where(is_singular, constant_result, function(*safe_arguments))
