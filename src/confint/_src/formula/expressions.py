"""Parsing and evaluation of expressions in columns. They are interpreted, and never executed as Python code."""

import ast
import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    BadValueError,
    InvalidInputError,
    format_count,
    format_list,
    format_unknown_name,
    format_value,
)
from confint._src.columns.vectors import CategoricalColumn, Column
from confint._src.formula.transforms import BASIS_TRANSFORMS, SCALING_TRANSFORMS, Transform

MAX_DEPTH = 100

_UNARY_FUNCTION_NAMES = (
    "log log2 log10 log1p exp exp2 expm1 sqrt square abs sign floor ceil sin cos tan arcsin arccos arctan"
    " sinh cosh tanh arcsinh"
)
# The implementation and the argument count of each function that a formula may call.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    **{name: (getattr(np, name), 1) for name in _UNARY_FUNCTION_NAMES.split()},
    **{name: (getattr(np, name), 2) for name in ("minimum", "maximum", "power")},
    "clip": (np.clip, 3),
    "where": (np.where, 3),
    "I": (np.positive, 1),
}
_FUNCTION_SYNONYMS = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh")},
    **dict.fromkeys(("pmin", "fmin"), "minimum"),
    **dict.fromkeys(("pmax", "fmax"), "maximum"),
    "ln": "log",
    "pow": "power",
    "ceiling": "ceil",
    "absolute": "abs",
    "ifelse": "where",
    "centre": "center",
    "standardise": "standardize",
}
_MAX_LITERAL_MAGNITUDE = 1e308
_ROUNDED_INTEGER_RANGE = (2.0**53, 2.0**64)  # magnitudes at which float64 rounds a 64-bit integer
_NUMERIC_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
_LOGICAL_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.BitAnd: np.logical_and,
    ast.And: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Or: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Not: np.logical_not,
}
_COMPARISONS = (np.equal, np.less, np.less_equal, np.greater, np.greater_equal)
_NAMED_CONSTANTS = {"np.pi": math.pi, "np.e": math.e}


@dataclass(frozen=True)
class VariableNode:
    """A reference to a column."""

    name: str


@dataclass(frozen=True)
class ConstantNode:
    """A numeric constant."""

    value: Any


@dataclass(frozen=True)
class CallNode:
    """An elementwise function or operator.

    Attributes:
        function: The NumPy function.
        arguments: The argument nodes.
        text: The source text, for error messages.
        is_logical: Whether the arguments must be boolean.
    """

    function: Callable[..., Any]
    arguments: tuple["ExpressionNode", ...]
    text: str
    is_logical: bool = False


@dataclass(frozen=True)
class MembershipNode:
    """A test of whether `argument`, which may be categorical, is one of `values`."""

    argument: "ExpressionNode"
    values: tuple[Any, ...]
    text: str


@dataclass(frozen=True)
class StatefulTransformNode:
    """A transform whose state is fitted to the estimation rows and reused for prediction.

    Attributes:
        kind: The name of the transform, such as "scale" or "bs".
        argument: The node to transform.
        options: The positional options.
        keywords: The keyword options, as (name, value) pairs.
        text: The source text, for error messages.
    """

    kind: str
    argument: "ExpressionNode"
    options: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    text: str


ExpressionNode = VariableNode | ConstantNode | CallNode | MembershipNode | StatefulTransformNode
TransformState = Mapping[StatefulTransformNode, Transform]


def parse_python_syntax(text: str) -> ast.expr:
    """Parse `text` into a Python syntax tree, in which `quoted names` and dotted.names are plain names.

    Names keep their code points. Python itself would normalize them, and read the micro sign as the Greek letter mu.
    """
    name_by_placeholder: dict[str, str] = {}

    def substitute_placeholder(match: re.Match[str]) -> str:
        """Replace a name that is backquoted or not NFKC-normalized with a valid identifier."""
        backquoted_name, identifier = match.groups()
        is_normalized = identifier is None or unicodedata.is_normalized("NFKC", identifier)
        if backquoted_name is None and is_normalized:
            return match[0]
        placeholder = f"_quoted_{len(name_by_placeholder)}_"
        name_by_placeholder[placeholder] = identifier or backquoted_name
        return f" {placeholder} "

    class Names(ast.NodeTransformer):
        """A transformer that restores the original names."""

        def visit_Name(self, node: ast.Name) -> ast.expr:
            """Replace a placeholder with the name that it represents."""
            return ast.Name(name_by_placeholder.get(node.id, node.id))

        def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
            """Collapse an attribute of a name into one dotted name."""
            prefix = self.visit(node.value)
            return ast.Name(f"{prefix.id}.{node.attr}") if isinstance(prefix, ast.Name) else node

    try:
        source = re.sub(r"""'[^']*'|"[^"]*"|`([^`]*)`|([^\W\d][\w\u0300-\u036f]*)""", substitute_placeholder, text)
        tree: ast.expr = Names().visit(ast.parse(source.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InvalidInputError(
            f"Cannot read the expression {format_value(text)}. Check its parentheses, and put `backticks` around names "
            "that contain spaces or symbols."
        ) from None
    return tree


def evaluate_literal_option(node: ast.expr) -> Any:
    """Evaluate an option inside a formula as a hashable literal. Lists and sets become tuples."""
    try:
        value = ast.literal_eval(node)
        value = tuple(value) if isinstance(value, list | set) else value
        hash(value)
    except (ValueError, TypeError):
        raise InvalidInputError(
            f"{format_value(ast.unparse(node))} must be a literal number, string or list: a formula can reference the "
            "data's columns, never your variables."
        ) from None
    return value


def build_expression_tree(node: ast.expr, depth: int = 0) -> ExpressionNode:
    """Convert a Python syntax tree to an expression tree, rejecting any construct that the manual does not list."""
    if depth > MAX_DEPTH:
        raise InvalidInputError(f"An expression is nested more than {MAX_DEPTH} deep. Compute it as a column instead.")

    def build_operation(operator: ast.AST, *operands: ast.expr) -> ExpressionNode:
        """Build the node that applies `operator` to `operands`."""
        arguments = tuple(build_expression_tree(operand, depth + 1) for operand in operands)
        operator_type = type(operator)
        is_logical = operator_type in _LOGICAL_OPERATORS
        if operator_type not in _NUMERIC_OPERATORS and not is_logical:
            hint = "Write ** for a power." if operator_type is ast.BitXor else "Compute it as a column instead."
            raise InvalidInputError(f"The operator in {format_value(ast.unparse(node))} is not available. {hint}")
        function = _LOGICAL_OPERATORS[operator_type] if is_logical else _NUMERIC_OPERATORS[operator_type]
        return CallNode(function, arguments, ast.unparse(node), is_logical)

    match node:
        case ast.Name(id=name):
            return ConstantNode(_NAMED_CONSTANTS[name]) if name in _NAMED_CONSTANTS else VariableNode(name)
        case ast.Constant(value=int() | float() as value) if abs(value) < _MAX_LITERAL_MAGNITUDE:
            return ConstantNode(float(value))
        case ast.BinOp():
            return build_operation(node.op, node.left, node.right)
        case ast.UnaryOp():
            return build_operation(node.op, node.operand)
        case ast.BoolOp(values=[first, *remaining]):
            second = remaining[0] if len(remaining) == 1 else ast.BoolOp(node.op, remaining)
            return build_operation(node.op, first, second)
        case ast.Compare(ops=[_, _, *_]):
            for comparator in node.comparators:
                if isinstance(comparator, ast.BinOp) and type(comparator.op) in _LOGICAL_OPERATORS:
                    raise InvalidInputError(
                        f"{format_value(ast.unparse(node))} is ambiguous. Put parentheses around each comparison."
                    )
            head = ast.Compare(node.left, node.ops[:1], node.comparators[:1])
            tail = ast.Compare(node.comparators[0], node.ops[1:], node.comparators[1:])
            return build_operation(ast.And(), head, tail)
        case ast.Compare(left=left, ops=[operator], comparators=[right]):
            if isinstance(operator, ast.NotEq | ast.NotIn):
                negated_operator = ast.Eq() if isinstance(operator, ast.NotEq) else ast.In()
                return build_operation(ast.Not(), ast.Compare(left, [negated_operator], [right]))
            if isinstance(operator, ast.Eq) and isinstance(left, ast.Constant):  # move the constant to the right
                constant = left
                left = right
                right = constant
            if isinstance(operator, ast.In) or (isinstance(operator, ast.Eq) and isinstance(right, ast.Constant)):
                right_value = evaluate_literal_option(right)
                members = right_value if isinstance(right_value, tuple) else (right_value,)
                return MembershipNode(build_expression_tree(left, depth + 1), members, ast.unparse(node))
            return build_operation(operator, left, right)
        case ast.Call(func=ast.Name(id=name)):
            return _build_call(name, node, depth)
    raise InvalidInputError(
        f"{format_value(ast.unparse(node))} is not available in a formula, which supports columns, numbers, "
        "arithmetic, comparisons and the documented functions. Compute it as a column instead."
    )


def _build_call(name: str, node: ast.Call, depth: int) -> ExpressionNode:
    """Build the node for a call of the function `name`, which may have the prefix `np.` or `numpy.`."""
    text = ast.unparse(node)
    name = re.sub(r"^(np|numpy)\.", "", name)
    if name == "Q" and len(node.args) == 1 and not node.keywords:
        return VariableNode(str(evaluate_literal_option(node.args[0])))
    if name == "C" or (name in BASIS_TRANSFORMS and depth):
        raise InvalidInputError(
            f"{format_value(text)} expands to several columns, so it cannot be nested in another expression. Make it a "
            "separate term."
        )
    if (name in SCALING_TRANSFORMS or name in BASIS_TRANSFORMS) and node.args:
        keywords = tuple((str(keyword.arg), evaluate_literal_option(keyword.value)) for keyword in node.keywords)
        return StatefulTransformNode(
            kind=name,
            argument=build_expression_tree(node.args[0], depth + 1),
            options=tuple(map(evaluate_literal_option, node.args[1:])),
            keywords=keywords,
            text=text,
        )
    if name.rpartition(".")[2] in ("mean", "std", "sd"):
        raise InvalidInputError(
            f"{format_value(text)} depends on the rows on which it is evaluated. Use center(x) or scale(x), which "
            "store the fit's values for prediction."
        )
    if name in ("factor", "as.factor", "ordered", "i"):
        raise InvalidInputError(f"There is no function {format_value(name)}. For a category, write C(x).")
    if name in ("offset", "cbind"):
        raise InvalidInputError(
            f"There is no function {format_value(name)}. Use the option {'trials' if name == 'cbind' else name}= of "
            "glm()."
        )
    if name not in FUNCTIONS:
        raise InvalidInputError(
            format_unknown_name(
                "function", name, ["C", "I", *SCALING_TRANSFORMS, *BASIS_TRANSFORMS, *FUNCTIONS], _FUNCTION_SYNONYMS
            )
        )
    function, argument_count = FUNCTIONS[name]
    if len(node.args) != argument_count or node.keywords:
        raise InvalidInputError(
            f"{format_value(text)} is not valid: {name} takes {format_count(argument_count, 'positional argument')} "
            "and no keyword arguments."
        )
    return CallNode(function, tuple(build_expression_tree(argument, depth + 1) for argument in node.args), text)


def walk_expression_tree(node: ExpressionNode) -> Iterator[ExpressionNode]:
    """Yield every node of the tree in post-order, so that each follows its arguments."""
    if isinstance(node, CallNode):
        for argument in node.arguments:
            yield from walk_expression_tree(argument)
    elif isinstance(node, MembershipNode | StatefulTransformNode):
        yield from walk_expression_tree(node.argument)
    yield node


@functools.lru_cache(4096)
def get_variable_names(node: ExpressionNode) -> tuple[str, ...]:
    """Return the unique names of the columns that the expression reads, in order of appearance."""
    return tuple(
        dict.fromkeys(subnode.name for subnode in walk_expression_tree(node) if isinstance(subnode, VariableNode))
    )


def is_condition(node: ExpressionNode) -> bool:
    """Return whether the expression is boolean."""
    if isinstance(node, CallNode) and node.function is np.positive:
        return is_condition(node.arguments[0])
    with np.errstate(all="ignore"):
        return isinstance(node, MembershipNode) or (
            isinstance(node, CallNode) and node.function(*np.ones(len(node.arguments))).dtype == bool
        )


def check_compared_levels(node: ExpressionNode, columns: Mapping[str, Column]) -> None:
    """Reject a comparison with a level that its column lacks, which is a misspelling and would give only zeros."""
    for subnode in walk_expression_tree(node):
        if not isinstance(subnode, MembershipNode) or not isinstance(subnode.argument, VariableNode):
            continue
        column = columns[subnode.argument.name]
        if not isinstance(column, CategoricalColumn):
            continue
        for value in subnode.values:
            if value not in column.levels:
                raise InvalidInputError(
                    f"In {format_value(subnode.text)}: {format_unknown_name('level', value, column.levels)}"
                )


def evaluate_expression_tree(node: ExpressionNode, columns: Mapping[str, Column], state: TransformState) -> FloatArray:
    """Evaluate an expression in float64, rejecting non-finite results.

    Returns:
        An array of shape (n,), or (k, n) for a transform with k output columns, or () for a constant.
    """
    with np.errstate(all="ignore"):
        return _evaluate_node(node, columns, state)


def _evaluate_node(node: ExpressionNode, columns: Mapping[str, Column], state: TransformState) -> FloatArray:
    """Evaluate an expression recursively. The caller suppresses floating-point warnings."""
    if isinstance(node, ConstantNode):
        return np.array(node.value)
    if isinstance(node, VariableNode):
        column = columns[node.name]
        if isinstance(column, CategoricalColumn):
            raise BadValueError(
                f"Column {format_value(node.name)} holds labels ({format_list(column.levels, 3)}) where numbers are "
                "required. Convert it to numbers, or compare it with a label, as in I(name == 'label')."
            )
        return np.asarray(column, np.float64)
    if isinstance(node, MembershipNode):
        return _evaluate_membership(node, columns, state)
    if isinstance(node, StatefulTransformNode):
        return state[node](_evaluate_node(node.argument, columns, state))
    if node.function is np.where:
        return _evaluate_conditional(node, columns, state)

    arguments = [_evaluate_node(argument, columns, state) for argument in node.arguments]
    if node.function in _COMPARISONS:
        if _select_comparison_dtype(node.arguments, columns) is np.float32:
            arguments = [argument.astype(np.float32) for argument in arguments]
        _check_exact_integers(node, np.broadcast_arrays(*arguments)[0][arguments[0] == arguments[1]])
    elif node.function is np.mod:
        _check_exact_integers(node, arguments[0])
    if node.is_logical and any(((argument != 0) & (argument != 1)).any() for argument in arguments):
        raise InvalidInputError(
            f"{format_value(node.text)} requires boolean operands. Put parentheses around each comparison."
        )

    values: FloatArray = np.asarray(node.function(*arguments), np.float64)
    if not np.isfinite(values).all():
        row = np.flatnonzero(~np.isfinite(values))[0]
        inputs = [(name, columns[name]) for name in get_variable_names(node)]
        input_text = ", ".join(
            f"{name} is {column[row]:g}" for name, column in inputs if not isinstance(column, CategoricalColumn)
        )
        location = f" where {input_text}" if input_text else ""
        raise BadValueError(
            f"{format_value(node.text)} is {values.flat[row]}{location}. Remove such rows, or use a transform that is "
            "finite for every value."
        )
    return values


def _evaluate_membership(node: MembershipNode, columns: Mapping[str, Column], state: TransformState) -> FloatArray:
    """Evaluate a membership test as 0 or 1 per row."""
    if isinstance(node.argument, VariableNode):
        column = columns[node.argument.name]
        if isinstance(column, CategoricalColumn):
            return np.array([level in node.values for level in column.levels], np.float64)[column.codes]
    if not all(isinstance(value, int | float) for value in node.values):
        raise InvalidInputError(
            f"{format_value(node.text)} compares a numeric value with non-numeric literals. Remove the quotes from the "
            "numbers."
        )
    members = np.array(node.values, _select_comparison_dtype([node.argument], columns))
    argument = _evaluate_node(node.argument, columns, state)
    is_member = np.isin(argument, members)
    if np.abs(members).max(initial=0) >= _ROUNDED_INTEGER_RANGE[0]:
        _check_exact_integers(node, argument[is_member])
    return is_member.astype(np.float64)


def _check_exact_integers(node: CallNode | MembershipNode, operands: FloatArray) -> None:
    """Reject a result that depends on the digits which float64 drops from large integers, such as identifiers."""
    magnitudes = np.abs(operands)
    is_rounded = (magnitudes >= _ROUNDED_INTEGER_RANGE[0]) & (magnitudes <= _ROUNDED_INTEGER_RANGE[1])
    if is_rounded.any():
        raise BadValueError(
            f"{format_value(node.text)} depends on the last digits of {operands[is_rounded][0]:.6g}, but formulas "
            "compute in float64, which rounds integers above 2**53. Compute it as a column instead."
        )


def _select_comparison_dtype(operands: Sequence[ExpressionNode], columns: Mapping[str, Column]) -> type[Any]:
    """Select float32 to compare a float32 column with a constant, so that its 0.1 equals 0.1, and else float64."""
    column_operands = [columns[node.name] for node in operands if isinstance(node, VariableNode)]
    has_computed_operand = any(get_variable_names(node) and not isinstance(node, VariableNode) for node in operands)
    if len(column_operands) != 1 or has_computed_operand:
        return np.float64
    return np.float32 if getattr(column_operands[0], "dtype", None) == np.float32 else np.float64


def _evaluate_conditional(node: CallNode, columns: Mapping[str, Column], state: TransformState) -> FloatArray:
    """Evaluate where(condition, a, b) with each branch on its rows only, so that where(x > 0, log(x), 0) is valid."""
    condition = _evaluate_node(node.arguments[0], columns, state) != 0
    if condition.ndim == 0:
        return _evaluate_node(node.arguments[1 if condition else 2], columns, state)
    values = np.empty(len(condition))
    for branch, mask in zip(node.arguments[1:], (condition, ~condition), strict=True):
        values[mask] = _evaluate_node(
            branch, {name: take_column_rows(columns[name], mask) for name in get_variable_names(branch)}, state
        )
    return values


def take_column_rows(column: Column, rows: Any) -> Column:
    """Index a numeric or categorical column by `rows`."""
    return replace(column, codes=column.codes[rows]) if isinstance(column, CategoricalColumn) else column[rows]
