"""Parsing of a formula into its outcome and terms.

The formulaic package parses the grammar. Input that it would misinterpret is rejected.
"""

import ast
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from confint._src.base.errors import (
    InvalidInputError,
    format_unknown_name,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.formula import expressions
from confint._src.formula.expressions import (
    ExpressionNode,
    StatefulTransformNode,
    VariableNode,
    evaluate_literal_option,
)
from confint._src.formula.parts import FormulaParts, split_formula_parts

MAX_FORMULA_LENGTH = 100_000
MAX_COLUMNS = 5_000
MAX_INTERACTION_ORDER = 10

# formulaic enumerates every product of a power before it removes duplicates, so their count is limited too.
_ENUMERATED_PRODUCTS_PER_TERM = 100
_NAME_PATTERN = r"[^\W\d]\w*"
_ADDITIVE_FORMULA_PATTERN = re.compile(
    rf"\s*{_NAME_PATTERN}\s*~\s*(?:1|(?:[01]\s*\+\s*)?{_NAME_PATTERN}(?:\s*\+\s*{_NAME_PATTERN})*)\s*"
)


@dataclass(frozen=True)
class ContrastCoding:
    """The options of C().

    Attributes:
        has_sum_coding: Whether to use sum contrasts rather than treatment contrasts.
        reference: The reference level, if one is specified.
        levels: The order of the levels, if one is specified.
    """

    has_sum_coding: bool = False
    reference: Any = None
    levels: tuple[Any, ...] | None = None


@dataclass(frozen=True, eq=False)
class Factor:
    """One named expression of a formula. It has a `coding` if C() declares it categorical."""

    name: str
    node: ExpressionNode
    coding: ContrastCoding | None = None


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula.

    Attributes:
        response: The response, if there is one.
        terms: The terms, each a product of factors. The intercept is the empty product.
        removed_columns: The columns that the text names but no term reads. They must exist nevertheless.
        absorbed_factors: The column names of each absorbed factor. These factors replace the intercept.
        first_stage: The formula of the exogenous terms followed by the instruments.
        endogenous_count: The number of endogenous terms, which are last in `terms`.
    """

    response: Factor | None
    terms: tuple[tuple[Factor, ...], ...]
    removed_columns: tuple[str, ...] = ()
    absorbed_factors: tuple[tuple[str, ...], ...] = ()
    first_stage: "Formula | None" = None
    endogenous_count: int = 0

    @cached_property
    def factors(self) -> list[Factor]:
        """The unique factors of the terms, in order of appearance."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @cached_property
    def columns(self) -> tuple[list[str], list[str]]:
        """The names of the columns that the terms read in their native type, and of those that they read as labels."""
        typed_names: list[str] = []
        label_names = []
        for factor in self.factors:
            if factor.coding and isinstance(factor.node, VariableNode):
                label_names.append(factor.node.name)
            else:
                typed_names.extend(expressions.get_variable_names(factor.node))
        label_names.extend(name for column_names in self.absorbed_factors for name in column_names)
        return list(dict.fromkeys(typed_names)), list(dict.fromkeys(label_names))

    @cached_property
    def untransformed_columns(self) -> list[str]:
        """The names of the columns that are factors without any transformation."""
        return [factor.node.name for factor in self.factors if isinstance(factor.node, VariableNode)]

    def expand_absorbed_factors(self) -> "Formula":
        """Return the same model with dummy variables instead of absorbed factors.

        The dummies come first, so that a term that is collinear with them is aliased, as it is with absorption.
        """
        factor_by_name = {
            name: Factor(f"C({name})", VariableNode(name), ContrastCoding())
            for column_names in self.absorbed_factors
            for name in column_names
        }
        dummy_terms = tuple(
            tuple(factor_by_name[name] for name in column_names) for column_names in self.absorbed_factors
        )
        first_stage = self.first_stage and self.first_stage.expand_absorbed_factors()
        return replace(self, terms=((), *dummy_terms, *self.terms[1:]), absorbed_factors=(), first_stage=first_stage)

    @cached_property
    def expression_factors(self) -> list[Factor]:
        """The factors that are expressions rather than column names."""
        return [factor for factor in self.factors if not isinstance(factor.node, VariableNode)]

    @cached_property
    def stateful_transforms(self) -> list[StatefulTransformNode]:
        """The stateful transforms, each after those nested in it."""
        nodes = (node for factor in self.expression_factors for node in expressions.walk_expression_tree(factor.node))
        return list(dict.fromkeys(node for node in nodes if isinstance(node, StatefulTransformNode)))


INTERCEPT_ONLY_FORMULA = Formula(None, ((),))


@lru_cache(256)
def build_additive_formula(outcome: str | None, names: tuple[str, ...], intercept: bool) -> Formula:
    """Build the additive formula that has one term per named column."""
    _check_term_count(len(names))
    terms = tuple((Factor(name, VariableNode(name)),) for name in names)
    outcome_factor = None if outcome is None else Factor(outcome, VariableNode(outcome))
    return Formula(outcome_factor, ((), *terms) if intercept else terms)


def parse_column_or_expression(text: str, column_names: Collection[str]) -> Factor:
    """Parse `text` as a column name or, failing that, as an expression such as `delay > 15`."""
    if text in column_names or not re.search(r"[-+*/%<>=(`~&|]|\b(and|or|not|in)\b", text):
        return Factor(text, VariableNode(text))
    return Factor(text, parse_column_expression(text, column_names))


def parse_column_expression(text: str, column_names: Collection[str]) -> ExpressionNode:
    """Parse an expression that must read at least one column. `column_names` is used only in the error message."""
    check_formula_length(text)
    node = expressions.build_expression_tree(expressions.parse_python_syntax(text))
    if not expressions.get_variable_names(node):
        raise InvalidInputError(format_unknown_name("column", text, column_names))
    return node


def check_formula_length(text: str) -> None:
    """Reject a formula of more than `MAX_FORMULA_LENGTH` characters."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise InvalidInputError(
            f"The formula has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}. Write `.` for all other "
            "columns, or pass y and X as arrays."
        )


def parse_model_formula(text: str, unused: Sequence[str]) -> Formula:
    """Parse a model formula.

    Args:
        text: The formula.
        unused: The columns that no option of the call names. `.` expands to those that the formula does not name.
    """
    check_formula_length(text)
    return _parse_cached(text, tuple(unused) if "." in text else ())


@lru_cache(256)
def _parse_cached(text: str, unused: tuple[str, ...]) -> Formula:
    """Parse and validate a formula, with the same arguments as `parse` in hashable form."""
    parts = split_formula_parts(text)
    if parts is not None:
        return _parse_multipart_formula(text, parts, unused)
    if _ADDITIVE_FORMULA_PATTERN.fullmatch(text):
        # The most common kind of formula avoids importing formulaic, which takes almost a second.
        outcome, *names = re.findall(r"\w+", text)
        column_names = tuple(dict.fromkeys(name for name in names if name not in ["0", "1"]))
        formula = build_additive_formula(outcome, column_names, names[0] != "0")
    else:
        formula = _parse_with_formulaic(text, unused)
    assert formula.response is not None
    if not formula.terms:
        raise InvalidInputError(
            f"{format_value(text)} has no terms. Add a column, or write y ~ 1 for an intercept-only model."
        )
    if any(factor.node == formula.response.node for factor in formula.factors):
        raise InvalidInputError(
            f"{format_value(formula.response.name)} is on both sides of {format_value(text)}. Remove it from the "
            "right-hand side."
        )
    return formula


def _parse_multipart_formula(text: str, parts: FormulaParts, unused: tuple[str, ...]) -> Formula:
    """Parse a formula that has absorbed factors, instruments, or both."""

    def parse_right_side(right_side: str, dot_columns: tuple[str, ...] = ()) -> Formula:
        """Parse one list of terms as a formula with the shared outcome."""
        return _parse_cached(f"{parts.response} ~ {right_side}", dot_columns)

    iv_formulas = [parse_right_side(right_side) for right_side in parts.instrument_parts or ()]
    iv_names = {name for formula in iv_formulas for names in formula.columns for name in names}
    reserved_names = iv_names.union(*parts.absorbed_factors)
    model = parse_right_side(parts.terms, tuple(name for name in unused if name not in reserved_names))
    exogenous = model.terms if not parts.absorbed_factors or () in model.terms else ((), *model.terms)
    if not iv_formulas:
        if exogenous == ((),):
            raise InvalidInputError(
                f"{format_value(text)} has nothing to estimate but the absorbed effects. Add a term."
            )
        return replace(model, terms=exogenous, absorbed_factors=parts.absorbed_factors)

    # Factors compare by identity, so all parts must share one object per name.
    factor_by_name = {factor.name: factor for formula in (*iv_formulas, model) for factor in formula.factors}
    endogenous, instruments = (
        tuple(tuple(factor_by_name[factor.name] for factor in term) for term in formula.terms if term)
        for formula in iv_formulas
    )
    for endogenous_term, exogenous_term in itertools.product(endogenous, (*exogenous, *instruments)):
        if set(endogenous_term) == set(exogenous_term):
            name = ":".join(factor.name for factor in endogenous_term)
            raise InvalidInputError(
                f"{format_value(name)} is endogenous in {format_value(text)}, and is also an instrument or an "
                "exogenous term. Remove one of the two."
            )
    excluded_instruments = (term for term in instruments if term not in exogenous)
    return replace(
        model,
        terms=(*exogenous, *endogenous),
        absorbed_factors=parts.absorbed_factors,
        first_stage=Formula(None, (*exogenous, *excluded_instruments), absorbed_factors=parts.absorbed_factors),
        endogenous_count=len(endogenous),
    )


def _parse_with_formulaic(text: str, unused: tuple[str, ...]) -> Formula:
    """Parse a single-part formula with formulaic, and sort its terms by interaction order."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    parser = DefaultFormulaParser(feature_flags={"all"})
    try:
        tokens = _tokenize_formula(parser, text)
        tree = parser.get_ast_from_tokens(tokens, context={})
        outcome = _parse_outcome(text, tree)
        excluded_names = set(expressions.get_variable_names(outcome.node))
        # `.` includes a column that the right side names directly, so that `. - x` works, but not one in an expression.
        for token in tokens:
            if token.kind.value == "python":
                excluded_names.update(expressions.get_variable_names(_parse_factor(token).node))
        dot_columns = [name for name in unused if name not in excluded_names]
        _count_terms(text, tree.args[1], len(dot_columns))
        context = {"__formulaic_variables_available__": dot_columns, "__formulaic_variables_used_lhs__": []}
        parsed_terms = parser.get_terms_from_ast(tree, context=context).rhs
    except (FormulaicError, SyntaxError, RecursionError, MemoryError) as error:
        cause = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("\n")[0].rstrip(".")
        raise InvalidInputError(
            f"Cannot read the formula {format_value(text)}: {cause}. The syntax is 'y ~ x + log(z)', with `backticks` "
            "around names that contain spaces or symbols."
        ) from None

    explicit_factors = {token.token: _parse_factor(token) for token in tokens if token.kind.value in ("name", "python")}
    factors = {name: Factor(name, VariableNode(name)) for name in dot_columns} | explicit_factors
    terms = []
    for term in parsed_terms:
        literals = [factor.expr for factor in term.factors if factor.eval_method.value == "literal"]
        if literals not in ([], ["1"]):
            raise InvalidInputError(
                f"{format_value(str(term))} multiplies a term by a number. Write I({literals[0]} * x)."
            )
        terms.append(tuple(factors[factor.expr] for factor in term.factors if factor.expr not in literals))
    if max(map(len, terms), default=0) > MAX_INTERACTION_ORDER:
        raise InvalidInputError(
            f"{format_value(text)} has an interaction of more than {MAX_INTERACTION_ORDER} factors, which is the "
            "limit. Use fewer factors."
        )

    used_names = {name for term in terms for factor in term for name in expressions.get_variable_names(factor.node)}
    explicit_names = (
        name for factor in explicit_factors.values() for name in expressions.get_variable_names(factor.node)
    )
    removed_names = tuple(name for name in explicit_names if name not in used_names)
    return Formula(outcome, tuple(sorted(terms, key=len)), removed_names)


def _tokenize_formula(parser: Any, text: str) -> list[Any]:
    """Tokenize with formulaic, escaping the characters that its use of Python's parser would change or reject."""

    def escape_character(match: re.Match[str]) -> str:
        """Escape a non-ASCII character that is a combining mark or that NFKC normalization changes."""
        character = match[0]
        is_stable = unicodedata.is_normalized("NFKC", character) and not unicodedata.combining(character)
        return character if is_stable else f"_escaped_{ord(character)}_"

    tokens = list(parser.get_tokens(re.sub(r"[^\s\x00-\x7f]", escape_character, text)))
    for token in tokens:
        token.token = re.sub(r"_escaped_(\d+)_", lambda match: chr(int(match[1])), token.token)
    return tokens


def _get_operator_symbol(tree: Any) -> str | None:
    """Return the operator at the root of a formulaic syntax tree, or None for a leaf."""
    return tree.operator.symbol if hasattr(tree, "operator") else None


def _parse_outcome(text: str, tree: Any) -> Factor:
    """Parse the left side of the syntax tree, which must be a single factor."""
    if _get_operator_symbol(tree) != "~" or len(tree.args) != 2:
        raise InvalidInputError(
            f"{format_value(text)} has no outcome. Write the outcome, then ~, then the terms: 'y ~ x + z'."
        )
    left = tree.args[0]
    if _get_operator_symbol(left) is not None or left.kind.value not in ("name", "python"):
        left_text = text.partition("~")[0].strip()
        raise InvalidInputError(
            f"The outcome {format_value(left_text)} is not one column. For arithmetic, write I({left_text})."
        )
    return _parse_factor(left)


def _count_terms(text: str, tree: Any, dot_count: int) -> int:
    """Compute an upper bound on the number of terms that `tree` expands to, where `.` has `dot_count` terms.

    Operators that look like arithmetic but would act on terms, as in `x**2` or `2*x`, are rejected.
    """
    summand_term_count = 0
    while _get_operator_symbol(tree) in ("+", "-") and len(tree.args) == 2:  # a long sum would overflow the stack
        summand_term_count += _count_terms(text, tree.args[1], dot_count)
        tree = tree.args[0]
    symbol = _get_operator_symbol(tree)
    if symbol in ("|", "~"):
        raise InvalidInputError(
            f"{format_value(text)} has a misplaced {symbol}. The syntax is 'y ~ x + [e ~ z] | firm'."
        )

    operands = getattr(tree, "args", ())
    operand_counts = [_count_terms(text, operand, dot_count) for operand in operands]
    literals = [
        operand.token for operand in operands if _get_operator_symbol(operand) is None and operand.kind.value == "value"
    ]
    if symbol in ("*", "/", ":") and set(literals) - {"1"}:
        raise InvalidInputError(
            f"In the formula {format_value(text)}, {symbol} forms an interaction and does not scale by a number. Write "
            f"I(x {symbol.replace(':', '*')} {literals[0]})."
        )
    if symbol in ("**", "^"):
        base, power = (getattr(operand, "token", "x") for operand in operands)
        if operand_counts[0] == 1 or not power.isdecimal() or not 1 <= int(power) <= MAX_INTERACTION_ORDER:
            raise InvalidInputError(
                f"In a formula, {symbol} expands a sum of terms to its interactions (up to order "
                f"{MAX_INTERACTION_ORDER}) and does not raise values to a power, so {format_value(text)} is invalid. "
                f"For a power, write I({base}**{power})."
            )
        _check_term_count(operand_counts[0] ** int(power) // _ENUMERATED_PRODUCTS_PER_TERM)
        term_count = sum(math.comb(operand_counts[0], order) for order in range(1, int(power) + 1))
    elif symbol in ("*", ":"):
        if symbol is not None and len({getattr(operand, "token", id(operand)) for operand in operands}) == 1:
            name = tree.args[0].token
            raise InvalidInputError(
                f"{name}{symbol}{name} reduces to {name} in a formula. For its square, write I({name}**2)."
            )
        term_count = math.prod(operand_counts) + (sum(operand_counts) if symbol == "*" else 0)
    elif symbol == ".":
        term_count = dot_count
    else:
        term_count = sum(operand_counts) or 1
    _check_term_count(summand_term_count + term_count)
    return summand_term_count + term_count


def _check_term_count(term_count: int) -> None:
    """Reject a model of more than `MAX_COLUMNS` terms."""
    if term_count > MAX_COLUMNS:
        raise InvalidInputError(
            f"The formula expands to more than {MAX_COLUMNS:,} terms, which is the limit. Use fewer terms."
        )


def _parse_factor(token: Any) -> Factor:
    """Parse a formulaic token that is a column name, a C() call or another expression."""
    if token.kind.value == "name":
        return Factor(token.token, VariableNode(token.token))
    tree = expressions.parse_python_syntax(token.token)
    match tree:
        case ast.Call(func=ast.Name(id="C"), args=[argument, *_]):
            factor = Factor(token.token, expressions.build_expression_tree(argument, 1), _parse_contrast_coding(tree))
        case _:
            factor = Factor(token.token, expressions.build_expression_tree(tree))
    if not expressions.get_variable_names(factor.node):
        raise InvalidInputError(
            f"The term {format_value(factor.name)} references no column. Use a column in it, or remove it."
        )
    return factor


def _parse_contrast_coding(call: ast.Call) -> ContrastCoding:
    """Parse the contrast and `levels=` arguments of a C() call."""
    options = {keyword.arg: keyword.value for keyword in call.keywords}
    levels = evaluate_literal_option(options.pop("levels")) if "levels" in options else None
    contrasts = call.args[1:]
    if "contrasts" in options:
        contrasts.append(options.pop("contrasts"))
    if not options and (levels is None or (isinstance(levels, tuple) and len(set(levels)) == len(levels))):
        match contrasts:
            case [] | [ast.Name(id="Treatment" | "contr.treatment")]:
                return ContrastCoding(levels=levels)
            case [
                ast.Name(id="Sum" | "contr.sum") | ast.Call(func=ast.Name(id="Sum" | "contr.sum"), args=[], keywords=[])
            ]:
                return ContrastCoding(has_sum_coding=True, levels=levels)
            case [ast.Call(func=ast.Name(id="Treatment" | "contr.treatment"), args=positional, keywords=keywords)]:
                arguments = [*positional, *(keyword.value for keyword in keywords)]
                if len(arguments) <= 1 and all(keyword.arg in ("reference", "base") for keyword in keywords):
                    return ContrastCoding(
                        reference=evaluate_literal_option(arguments[0]) if arguments else None, levels=levels
                    )
    raise InvalidInputError(
        f"{format_value(ast.unparse(call))} is not available. Write C(x), C(x, Treatment('reference level')), C(x, "
        "Sum) or C(x, levels=[...]) with distinct levels."
    )
