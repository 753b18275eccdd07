"""Functions of named estimates, given as expressions or as Python callables: their values and partial derivatives."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InferenceError, InvalidInputError, format_value
from confint._src.derived.differences import compute_central_difference
from confint._src.formula import expressions
from confint._src.formula.differentiation import differentiate_expression, find_discontinuous_variables
from confint._src.formula.parser import check_formula_length
from confint._src.formula.parts import QUOTED_TEXT_PATTERN

EstimateNameResolver = Callable[[str], str]  # resolves a name as written to the estimate's name, or raises
EstimateArrays = Mapping[str, FloatArray]  # each estimate's values in several groups or resamples

# The finite-difference step is the larger of the first two, or the third if both are zero.
_STEP_PER_STANDARD_ERROR = 1e-3
_STEP_PER_ESTIMATE = 1e-6
_FALLBACK_STEP = 1e-6


@dataclass(frozen=True)
class ExpressionQuantity:
    """A quantity that is given as an expression.

    Attributes:
        node: The expression tree.
        names: The estimate's name for each variable of the expression.
    """

    node: expressions.ExpressionNode
    names: dict[str, str]

    @staticmethod
    def from_text(text: str, known_names: Sequence[str], resolve_name: EstimateNameResolver) -> "ExpressionQuantity":
        """Check the length of `text` and parse it."""
        check_formula_length(text)
        return ExpressionQuantity.parse_expression(text, known_names, resolve_name, text)

    @staticmethod
    def parse_expression(
        text: str, known_names: Sequence[str], resolve_name: EstimateNameResolver, display_text: str
    ) -> "ExpressionQuantity":
        """Parse the expression `text`. Error messages quote `display_text`.

        Raises:
            InvalidInputError: If the expression names no estimate or is not differentiable.
        """
        quoted_text = f"Q({text!r})" if text in known_names else quote_terms(text, known_names)
        node = expressions.build_expression_tree(expressions.parse_python_syntax(quoted_text))
        names = {name: resolve_name(name) for name in expressions.get_variable_names(node)}
        if not names:
            raise InvalidInputError(
                f"{format_value(display_text)} names no estimate. Put a name that is a number in `backticks`."
            )
        if find_discontinuous_variables(node) or any(
            isinstance(child, expressions.StatefulTransformNode) for child in expressions.walk_expression_tree(node)
        ):
            raise InvalidInputError(
                f"{format_value(display_text)} is not a smooth function of the estimates, so it has no standard error. "
                "To test an equation, use test()."
            )
        return ExpressionQuantity(node, names)

    @property
    def is_linear(self) -> bool:
        """Whether the expression is affine in the estimates."""
        return _is_linear(self.node)

    def find_referenced_names(self, point: Mapping[str, float]) -> list[str]:
        """List the estimates that the expression uses, which do not depend on `point`."""
        return list(self.names.values())

    def compute_values(self, estimates: EstimateArrays) -> FloatArray:
        """Evaluate the expression in each group or resample."""
        return self.compute_values_and_gradients(estimates, estimates)[0]

    def compute_values_and_gradients(
        self, estimates: EstimateArrays, errors: EstimateArrays
    ) -> tuple[FloatArray, dict[str, FloatArray]]:
        """Evaluate the expression and its exact partial derivative in each estimate. `errors` is not used."""
        columns = {variable: estimates[name] for variable, name in self.names.items()}
        values, variable_derivatives = differentiate_expression(self.node, columns, {})
        derivatives: dict[str, FloatArray] = {}
        for variable, derivative in variable_derivatives.items():
            name = self.names[variable]
            derivatives[name] = derivatives.get(name, 0.0) + derivative + np.zeros(len(values))
        return values, derivatives


def _is_linear(node: expressions.ExpressionNode) -> bool:
    """Return whether the expression `node` is affine in its variables."""
    if not isinstance(node, expressions.CallNode) or not expressions.get_variable_names(node):
        return True
    is_varying = [bool(expressions.get_variable_names(argument)) for argument in node.arguments]
    is_constant_multiple = node.function is np.multiply and not all(is_varying)
    has_constant_divisor = node.function is np.divide and not is_varying[1]
    is_additive = node.function in (np.add, np.subtract, np.negative, np.positive)
    return (is_constant_multiple or has_constant_divisor or is_additive) and all(map(_is_linear, node.arguments))


def quote_terms(text: str, known_names: Sequence[str]) -> str:
    """Wrap known terms such as `region[T.south]`, `log(x)` and `x:z` in Q(), so that they need no backticks."""
    compact_text = "".join(text.split())
    terms = [
        name for name in known_names if re.match(r"[^\W\d][\w.]*[(\[:]", name) and "".join(name.split()) in compact_text
    ]
    terms.sort(key=len, reverse=True)
    term_patterns = (r"\s*".join(map(re.escape, re.findall(r"\w+|\S", term))) for term in terms)
    pattern = "|".join(
        [*(rf"(?<![\w.:])({term_pattern})(?![\w\[:])" for term_pattern in term_patterns), QUOTED_TEXT_PATTERN]
    )
    return re.sub(
        pattern, lambda match: match[0] if match.lastindex is None else f"Q({terms[match.lastindex - 1]!r})", text
    )


def find_factor_terms(factor: str, known_names: Sequence[str]) -> list[str]:
    """Find the terms of a factor with several columns. `stage` also matches the terms of `C(stage)`."""
    escaped_name = re.escape(factor.strip())
    pattern = rf"{escaped_name}|C\({escaped_name}(,[^:]*)?\)"
    base_names = {term: re.sub(r"\[[^\]]*\]", "", term) for term in known_names if "[" in term}
    return [term for term, base_name in base_names.items() if re.fullmatch(pattern, base_name)]


def parse_restrictions(
    text: Any, known_names: Sequence[str], resolve_name: EstimateNameResolver
) -> list[ExpressionQuantity]:
    """Parse a hypothesis such as `a = b = c` into the expressions that are zero if it holds.

    An expression without `=` is compared with 0, and a factor's name stands for each of its columns.

    Raises:
        InvalidInputError: If `text` is not a string, is an inequality, lists several equations or has an empty side.
    """
    if not isinstance(text, str):
        raise InvalidInputError(f"The hypothesis {format_value(text)} must be text, such as 'a = 0' or 'a = 2 * b'.")
    check_formula_length(text)
    factor_terms = [] if text in known_names else find_factor_terms(text, known_names)
    if factor_terms:
        return [ExpressionQuantity.parse_expression(term, known_names, resolve_name, text) for term in factor_terms]
    quoted_text = f"Q({text!r})" if text in known_names else quote_terms(text, known_names)
    sides = re.sub(
        rf"{QUOTED_TEXT_PATTERN}|((?<![<>!=])==?)", lambda match: "\0" if match[1] else match[0], quoted_text
    ).split("\0")
    if len(sides) == 1 and re.search("[<>]|!=", re.sub(QUOTED_TEXT_PATTERN, "", quoted_text)):
        raise InvalidInputError(
            f"{format_value(text)} is not an equation. For a one-sided test, fit with side= and use derive()."
        )
    if any("," in side and "(" not in side for side in (re.sub(QUOTED_TEXT_PATTERN, "", side) for side in sides)):
        raise InvalidInputError(
            f"{format_value(text)} contains several equations. "
            "Pass each as a separate argument, as in test('a = 0', 'b = 0')."
        )
    if not all(side.strip() for side in sides):
        raise InvalidInputError(f"{format_value(text)} lacks a side. Write it like 'a = 0'.")
    pairs = zip(sides, sides[1:] or ["0"], strict=False)
    return [
        ExpressionQuantity.parse_expression(f"({left}) - ({right})", [], resolve_name, text) for left, right in pairs
    ]


class _EstimateLookup(Mapping[str, float]):
    """The argument of a `derive()` callable, which records the estimates that are read.

    Attributes:
        values_by_name: The value for each name. An estimate may have two names.
        resolve_name: The resolver of any other name.
        iteration_keys: One name for each estimate.
        accessed_names: The names that were read, as an ordered set.
    """

    def __init__(self, values: Mapping[str, float], resolve_name: EstimateNameResolver, keys: Sequence[str]) -> None:
        """Wrap `values`, with no name read yet."""
        self.values_by_name = values
        self.resolve_name = resolve_name
        self.iteration_keys = keys
        self.accessed_names: dict[str, None] = {}

    def __getitem__(self, name: str) -> float:
        """Return an estimate, and record that it was read."""
        name = name if name in self.values_by_name else self.resolve_name(name)
        self.accessed_names[name] = None
        return np.float64(self.values_by_name[name])

    def __iter__(self) -> Iterator[str]:
        """Iterate over one name for each estimate."""
        return iter(self.iteration_keys)

    def __len__(self) -> int:
        """Return the number of estimates."""
        return len(self.iteration_keys)


@dataclass(frozen=True)
class CallableQuantity:
    """A quantity that is given as a Python function of a mapping of the estimates.

    Attributes:
        function: The user's callable.
        resolve_name: The resolver of names that are not exact.
        iteration_keys: One name for each estimate.
    """

    function: Callable[[Mapping[str, float]], Any]
    resolve_name: EstimateNameResolver
    iteration_keys: Sequence[str]
    is_linear = False

    def find_referenced_names(self, point: Mapping[str, float]) -> list[str]:
        """List the estimates that the function reads at `point`."""
        return self._call_function(point)[1]

    def _call_function(self, point: Mapping[str, float]) -> tuple[float, list[str]]:
        """Return the function's value at `point`, or NaN outside its domain, and the names that it read.

        Raises:
            InvalidInputError: If the function cannot take a mapping or does not return one number.
        """
        lookup = _EstimateLookup(point, self.resolve_name, self.iteration_keys)
        try:
            with np.errstate(all="ignore"):
                value = self.function(lookup)
        except (ValueError, ArithmeticError) as error:
            if isinstance(error, InferenceError):
                raise
            value = np.nan
        except (TypeError, AttributeError) as error:
            raise InvalidInputError(
                f"The function failed ({error}). It receives one mapping of the estimates, "
                "as in lambda b: b['x'] / b['z']."
            ) from error
        if np.ndim(value) or not hasattr(value, "__float__"):
            raise InvalidInputError(f"The function returned {format_value(value)}. It must return one number.")
        return float(value), list(lookup.accessed_names)

    def compute_values(self, estimates: EstimateArrays) -> FloatArray:
        """Evaluate the function in each group or resample."""
        return np.array([self._call_function(point)[0] for point in _split_points(estimates)])

    def compute_values_and_gradients(
        self, estimates: EstimateArrays, errors: EstimateArrays
    ) -> tuple[FloatArray, dict[str, FloatArray]]:
        """Evaluate the function and its partial derivatives, with steps scaled by the standard `errors`.

        Central differences D(h) are combined by Richardson extrapolation: (4·D(h / 2) − D(h)) / 3.
        """
        values = self.compute_values(estimates)
        derivatives: dict[str, FloatArray] = {}
        for index, point in enumerate(_split_points(estimates)):
            for name in self._call_function(point)[1]:
                error_step = _STEP_PER_STANDARD_ERROR * errors[name][index]
                step = float(np.fmax(error_step, _STEP_PER_ESTIMATE * abs(point[name]))) or _FALLBACK_STEP
                evaluate = partial(self._compute_displaced_value, point, name)
                coarse = compute_central_difference(evaluate, step)
                fine = compute_central_difference(evaluate, step / 2)
                derivatives.setdefault(name, np.zeros(len(values)))[index] = (4 * fine - coarse) / 3
        return values, derivatives

    def _compute_displaced_value(self, point: dict[str, float], name: str, displacement: float) -> float:
        """Evaluate the function at `point`, with `displacement` added to the estimate `name`."""
        return self._call_function(point | {name: point[name] + displacement})[0]


def _split_points(estimates: EstimateArrays) -> list[dict[str, float]]:
    """Split arrays of estimates into one mapping of scalars for each group or resample."""
    return [dict(zip(estimates, values, strict=True)) for values in zip(*estimates.values(), strict=True)]


Quantity = ExpressionQuantity | CallableQuantity
