"""Forward-mode differentiation of expression trees."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.columns.vectors import Column
from confint._src.formula.expressions import (
    CallNode,
    ConstantNode,
    ExpressionNode,
    MembershipNode,
    TransformState,
    VariableNode,
    evaluate_expression_tree,
    get_variable_names,
    walk_expression_tree,
)

# The partial derivatives of f(a) or f(a, b) with respect to each argument. Unlisted functions are step functions.
_PARTIAL_DERIVATIVES: dict[Any, Callable[..., tuple[Any, ...]]] = {
    np.add: lambda a, b: (1.0, 1.0),
    np.subtract: lambda a, b: (1.0, -1.0),
    np.multiply: lambda a, b: (b, a),
    np.divide: lambda a, b: (1 / b, -a / b / b),
    np.power: lambda a, b: (b * a ** (b - 1), a**b * np.log(a)),
    np.negative: lambda a: (-1.0,),
    np.positive: lambda a: (1.0,),
    np.log: lambda a: (1 / a,),
    np.log2: lambda a: (1 / (a * np.log(2)),),
    np.log10: lambda a: (1 / (a * np.log(10)),),
    np.log1p: lambda a: (1 / (1 + a),),
    np.exp: lambda a: (np.exp(a),),
    np.exp2: lambda a: (np.exp2(a) * np.log(2),),
    np.expm1: lambda a: (np.exp(a),),
    np.sqrt: lambda a: (0.5 / np.sqrt(a),),
    np.square: lambda a: (2 * a,),
    np.abs: lambda a: (np.sign(a),),
    np.sin: lambda a: (np.cos(a),),
    np.cos: lambda a: (-np.sin(a),),
    np.tan: lambda a: (np.cos(a) ** -2,),
    np.arcsin: lambda a: ((1 - a * a) ** -0.5,),
    np.arccos: lambda a: (-((1 - a * a) ** -0.5),),
    np.arctan: lambda a: (1 / (1 + a * a),),
    np.sinh: lambda a: (np.cosh(a),),
    np.cosh: lambda a: (np.sinh(a),),
    np.tanh: lambda a: (np.cosh(a) ** -2,),
    np.arcsinh: lambda a: ((1 + a * a) ** -0.5,),
    np.minimum: lambda a, b: (a < b, a >= b),
    np.maximum: lambda a, b: (a >= b, a < b),
    np.clip: lambda a, low, high: ((low <= a) & (a < high), a < low, a >= high),
    np.where: lambda condition, a, b: (0.0, condition != 0, condition == 0),
}


def find_discontinuous_variables(node: ExpressionNode) -> set[str]:
    """Return the names of the variables in which the expression may be discontinuous."""
    step_nodes = (
        subnode
        for subnode in walk_expression_tree(node)
        if isinstance(subnode, MembershipNode)
        or (isinstance(subnode, CallNode) and subnode.function not in _PARTIAL_DERIVATIVES)
    )
    return {name for step_node in step_nodes for name in get_variable_names(step_node)}


def differentiate_expression(
    node: ExpressionNode, columns: Mapping[str, Column], state: TransformState
) -> tuple[FloatArray, dict[str, Any]]:
    """Evaluate an expression and its derivatives by the chain rule.

    Returns:
        The values, which may be non-finite, and the derivative with respect to each variable, by name.
        A variable that enters only through step functions is omitted.
    """
    if isinstance(node, ConstantNode | VariableNode | MembershipNode):
        return evaluate_expression_tree(node, columns, state), {node.name: 1.0} if isinstance(
            node, VariableNode
        ) else {}
    if not isinstance(node, CallNode):
        values, inner_gradient = differentiate_expression(node.argument, columns, state)
        transform = state[node]
        return transform(values), {
            name: transform.compute_derivative(values) * inner for name, inner in inner_gradient.items()
        }

    differentiated_arguments = (differentiate_expression(argument, columns, state) for argument in node.arguments)
    arguments, inner_gradients = zip(*differentiated_arguments, strict=True)
    gradient: dict[str, Any] = {}
    with np.errstate(all="ignore"):
        partials = _PARTIAL_DERIVATIVES[node.function](*arguments) if node.function in _PARTIAL_DERIVATIVES else ()
        for partial, inner_gradient in zip(partials, inner_gradients, strict=False):
            for name, inner in inner_gradient.items():
                # A zero factor overrides a non-finite one, because a branch that is not taken may be undefined.
                is_zero = (partial == 0) | (inner == 0)
                gradient[name] = gradient.get(name, 0.0) + np.where(is_zero, 0.0, partial * inner)
        return np.asarray(node.function(*arguments), np.float64), gradient
