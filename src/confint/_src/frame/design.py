"""The metadata of a design matrix: column names, the levels of categorical factors and the state of transforms."""

import inspect
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import (
    BadValueError,
    InferenceError,
    InvalidInputError,
    format_unknown_name,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.formula.expressions import (
    StatefulTransformNode,
    TransformState,
    check_compared_levels,
)
from confint._src.formula.parser import MAX_COLUMNS, ContrastCoding, Factor, Formula
from confint._src.formula.transforms import BASIS_TRANSFORMS, SCALING_TRANSFORMS, Transform
from confint._src.formula.weighted_sample import WeightedSample, WeightedValues
from confint._src.frame.categorical_factors import prepare_categorical_factor
from confint._src.frame.model_frame import FrameSource, ModelFrame
from confint._src.kernels.columns import write_indicators

# The (factor, is_reduced) pairs whose columns are multiplied. A reduced categorical factor omits one level, because
# earlier columns span it.
FactorProduct = tuple[tuple[Factor, bool], ...]

# A text column gets a warning if it has more levels than the first threshold, and more than that fraction is numeric.
_NUMERIC_TEXT_LEVEL_THRESHOLD = 10
_NUMERIC_TEXT_FRACTION_THRESHOLD = 0.8
_NUMERIC_TEXT_PATTERN = r"\s*[-+$€£]?(\d+|\d*[.,]\d+\s*[^\d.]*)\s*"

_CONSTANT_CATEGORY = DiagnosticType(
    "constant_category", Severity.WARNING, "{factor} is always {level}, so it has no coefficient."
)
_NUMBERS_AS_TEXT = DiagnosticType(
    "numbers_as_text",
    Severity.WARNING,
    "{factor} holds numbers as text, so each of its {level_count:,} values is a category. Convert it to numbers or, "
    "if that is meant, write C({name}).",
)
_MISSING_REFERENCE_LEVEL = DiagnosticType(
    "missing_reference_level",
    Severity.NOT_ESTIMABLE,
    "Some level of {other_factors} has no rows at the reference level of {factor}, so its reference would not be "
    "used. Choose a level that all of them have.",
)
_UNUSED_REFERENCE_LEVEL = DiagnosticType(
    "unused_reference_level",
    Severity.NOT_ESTIMABLE,
    "{factor} gets a column for every level here, so its reference would not be used. Add the term {other_factors}, "
    "even if the effects absorb it.",
)


@dataclass(frozen=True)
class CategoryEncoding:
    """The encoding of one categorical factor.

    Attributes:
        levels: The levels that occur in the fitted rows.
        omitted_index: The index of the level that a reduced-rank coding omits.
        has_sum_coding: Whether the coding uses sum contrasts rather than treatment contrasts.
    """

    levels: list[Any]
    omitted_index: int
    has_sum_coding: bool

    def get_suffixes(self, is_reduced: bool) -> list[str]:
        """Return the suffix that each column adds to the factor's name."""
        if not is_reduced:
            return [f"[{level}]" for level in self.levels]
        prefix = "S." if self.has_sum_coding else "T."
        return [f"[{prefix}{level}]" for index, level in enumerate(self.levels) if index != self.omitted_index]

    def build_indicators(self, level_indices: IntArray, is_reduced: bool, out: FloatArray | None = None) -> FloatArray:
        """Build the dummy columns, of shape (column count, m), for m observations with the given level indices."""
        if out is None:
            out = np.empty((len(self.levels) - is_reduced, len(level_indices)))
        omitted_index = self.omitted_index if is_reduced else len(out)
        write_indicators(np.asarray(level_indices, np.int64), omitted_index, self.has_sum_coding, out)
        return out


@dataclass(frozen=True, eq=False)
class DesignInfo:
    """The description of a design matrix. It holds no data, so it applies to new rows and can be pickled.

    Attributes:
        formula: The parsed formula.
        categories: The encoding of each categorical factor.
        transforms: The fitted state of each stateful transform.
        first_stage: The first-stage design of an instrumental variables model.
    """

    formula: Formula
    categories: dict[Factor, CategoryEncoding] = field(default_factory=dict)
    transforms: TransformState = field(default_factory=dict)
    first_stage: "DesignInfo | None" = None

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is an intercept."""
        return self.formula.terms[:1] == ((),) and not self.formula.absorbed_factors

    @cached_property
    def interaction_terms(self) -> list[FactorProduct]:
        """The factor products in column order, without the intercept if fixed effects absorb it."""
        return _build_products(self.formula, frozenset(self.categories))[bool(self.formula.absorbed_factors) :]

    @cached_property
    def exogenous_count(self) -> int:
        """The number of exogenous columns, which precede the endogenous ones."""
        terms = self.formula.terms[: len(self.formula.terms) - self.formula.endogenous_count]
        return len(replace(self, formula=replace(self.formula, terms=terms)).names)

    def get_suffixes(self, factor: Factor, is_reduced: bool) -> list[str]:
        """Return the suffix that each column of `factor` adds to its name."""
        if factor in self.categories:
            return self.categories[factor].get_suffixes(is_reduced)
        return list(self.transforms[factor.node].suffixes) if isinstance(factor.node, StatefulTransformNode) else [""]

    @cached_property
    def term_column_counts(self) -> list[int]:
        """The column count of each product."""
        return [
            math.prod(len(self.get_suffixes(factor, is_reduced)) for factor, is_reduced in product)
            for product in self.interaction_terms
        ]

    def get_term_column_ranges(self) -> list[tuple[FactorProduct, range]]:
        """Return each product with the range of its column indices."""
        bounds = itertools.pairwise(itertools.accumulate(self.term_column_counts, initial=0))
        return [
            (product, range(start, stop)) for product, (start, stop) in zip(self.interaction_terms, bounds, strict=True)
        ]

    def find_interacted_categories(self) -> Iterator[tuple[Factor, FactorProduct, list[IntArray]]]:
        """Yield each category of an interaction that has an explicit reference, with each level's column indices."""
        for product, columns in self.get_term_column_ranges():
            if len(product) < 2 or not any(_has_explicit_reference(factor) for factor, _ in product):
                continue
            stride = 1
            for factor, is_reduced in product:
                width = len(self.get_suffixes(factor, is_reduced))
                if factor in self.categories and width > 1 and columns:
                    level_indices = np.arange(len(columns)) // stride % width
                    yield factor, product, [np.array(columns)[level_indices == index] for index in range(width)]
                stride *= width

    @cached_property
    def nonzeros_per_row(self) -> int:
        """The approximate number of nonzero entries per observation."""
        return sum(
            math.prod(
                len(self.get_suffixes(factor, is_reduced))
                for factor, is_reduced in product
                if factor not in self.categories
            )
            for product in self.interaction_terms
        )

    @cached_property
    def names(self) -> list[str]:
        """The column names. Within a product, the columns of the first factor vary fastest."""
        names = []
        for product in self.interaction_terms:
            names_by_factor = [
                [factor.name + suffix for suffix in self.get_suffixes(factor, is_reduced)]
                for factor, is_reduced in product
            ]
            combinations = itertools.product(*names_by_factor[::-1])
            names += [":".join(reversed(combination)) or "Intercept" for combination in combinations]
        return names


def multiply_factor_columns(factor_columns: Iterable[FloatArray]) -> FloatArray:
    """Compute all products of one column per factor, with the first factor varying fastest.

    Args:
        factor_columns: One array per factor, of shape (k_j, m) or (m,), or one value for all m observations.

    Returns:
        An array of shape (product of the k_j, m).
    """
    result, *remaining = map(np.atleast_2d, factor_columns)
    for columns in remaining:
        outer_product = columns[:, None] * result
        result = outer_product.reshape(-1, outer_product.shape[2])
    return result


@lru_cache(256)
def _build_products(formula: Formula, categorical: frozenset[Factor]) -> list[FactorProduct]:
    """Code each term with only the columns that the preceding terms do not span."""
    spanned: set[frozenset[Factor]] = set()
    products: list[FactorProduct] = []
    for term in formula.terms:
        categorical_factors = [factor for factor in term if factor in categorical]
        numeric_factors = frozenset(term) - categorical
        subterms: list[dict[Factor, bool]] = []
        for subset_size in range(len(categorical_factors) + 1):
            for subset in itertools.combinations(categorical_factors, subset_size):
                factors = numeric_factors | set(subset)
                if factors not in spanned:
                    spanned.add(factors)
                    _merge_subterm(subterms, dict.fromkeys(subset, True))
        for subterm in subterms:
            included = [factor for factor in term if factor in subterm or factor in numeric_factors]
            products.append(tuple((factor, subterm.get(factor, False)) for factor in included))
    return products


def _merge_subterm(subterms: list[dict[Factor, bool]], subterm: dict[Factor, bool]) -> None:
    """Add a subterm, which maps each categorical factor to whether it is reduced, merging where possible.

    A subterm P and the subterm P × (reduced factor) together span P × (full-rank factor).
    """
    for existing in subterms:
        extra_factors = [factor for factor in subterm if factor not in existing]
        if len(extra_factors) == 1 and subterm[extra_factors[0]] and existing.items() <= subterm.items():
            subterms.remove(existing)
            _merge_subterm(subterms, subterm | {extra_factors[0]: False})
            return
    subterms.append(subterm)


def fit_transform_state(formula: Formula, frame: FrameSource) -> TransformState:
    """Fit the stateful transforms of `formula` to the used rows, after checking the levels that it compares with."""
    state: dict[StatefulTransformNode, Transform] = {}
    for factor in formula.expression_factors:
        check_compared_levels(factor.node, frame.schema.columns)
    for node in formula.stateful_transforms:
        state[node] = _fit_transform(node, frame, state)
    return state


def build_design_info(formula: Formula, frame: FrameSource) -> DesignInfo:
    """Build the design of `formula` from the levels and values in the used rows."""
    state = fit_transform_state(formula, frame)
    categories = {}
    for factor in formula.factors:
        category = prepare_categorical_factor(factor, frame, state)
        if category is not None:
            present_levels = list(itertools.compress(category.levels, category.find_present_levels(frame).tolist()))
            categories[factor] = _build_category_encoding(factor, present_levels)
    if not categories and not state and formula.first_stage is None:
        return _get_stateless_design(formula)

    first_stage = None if formula.first_stage is None else build_design_info(formula.first_stage, frame)
    design = DesignInfo(formula, categories, state, first_stage)
    if formula.absorbed_factors:
        _check_references(design)
    column_count = sum(design.term_column_counts)
    if column_count > MAX_COLUMNS:
        raise InvalidInputError(
            f"The model has {column_count:,} columns; the limit is {MAX_COLUMNS:,}.{format_identifier_hint(design)}"
        )
    return design


@lru_cache(256)
def _get_stateless_design(formula: Formula) -> DesignInfo:
    """Return the cached design of a formula that has no categorical factor and no stateful transform."""
    return DesignInfo(formula)


def format_identifier_hint(design: DesignInfo) -> str:
    """Format a hint about the factor with the most levels if it explains the column count, or else return ""."""
    factor = max(design.categories, key=lambda factor: len(design.categories[factor].levels), default=None)
    if factor is None:
        return ""
    level_count = len(design.categories[factor].levels)
    if 2 * level_count < math.sqrt(sum(design.term_column_counts)):
        return ""
    return (
        f" {format_value(factor.name)} has {level_count:,} levels. If it is an identifier, leave it "
        "out, absorb it after a |, or use it as cluster=; if it holds numbers as text, convert it."
    )


def _fit_transform(node: StatefulTransformNode, frame: FrameSource, state: TransformState) -> Transform:
    """Fit one stateful transform to the used rows. `state` must contain the transforms nested in it."""

    def evaluate_argument(chunk: ModelFrame) -> WeightedValues:
        """Evaluate the transform's argument and the frequency weights in the used rows."""
        x = chunk.evaluate_expression(node.argument, state, chunk.row_indices)
        return WeightedValues(x, np.ones_like(x) if chunk.counts is None else chunk.select_used_rows(chunk.counts))

    sample = WeightedSample(frame, frame.cache_chunk_function(evaluate_argument))
    fit_function = (SCALING_TRANSFORMS | BASIS_TRANSFORMS)[node.kind]
    try:
        with np.errstate(all="ignore"):
            return fit_function(sample, *node.options, **dict(node.keywords))
    except BadValueError:
        raise
    except InferenceError as error:
        raise type(error)(f"Cannot compute {format_value(node.text)}: {error}") from None
    except (TypeError, ValueError):
        option_names = ", ".join(list(inspect.signature(fit_function).parameters)[1:]) or "none"
        raise InvalidInputError(
            f"The options in {format_value(node.text)} are not valid. {node.kind}() has: {option_names}."
        ) from None


def _build_category_encoding(factor: Factor, levels: list[Any]) -> CategoryEncoding:
    """Order the observed `levels` and choose the omitted one, according to the factor's C() options."""
    coding = factor.coding or ContrastCoding()
    if coding.levels is not None:
        for level in levels:
            if level not in coding.levels:
                raise InvalidInputError(
                    f"{format_value(factor.name)} does not list {format_value(level)}, which the data has. "
                    "Add it to levels=."
                )
        levels = sorted(levels, key=coding.levels.index)
    if coding.reference is None:
        return CategoryEncoding(
            levels, omitted_index=len(levels) - 1 if coding.has_sum_coding else 0, has_sum_coding=coding.has_sum_coding
        )
    if coding.reference not in levels:
        raise InvalidInputError(
            f"In {format_value(factor.name)}: {format_unknown_name('level', coding.reference, levels)}"
        )
    return CategoryEncoding(levels, omitted_index=levels.index(coding.reference), has_sum_coding=False)


def _check_references(design: DesignInfo) -> None:
    """Reject a design in which absorbed effects may make a factor's last level the reference, not the requested one."""
    for product in design.interaction_terms:
        for factor, _ in product:
            if _has_explicit_reference(factor) and not any(
                (factor, True) in other for other in design.interaction_terms
            ):
                raise describe_unused_reference(factor, product).build_error()


def _has_explicit_reference(factor: Factor) -> bool:
    return factor.coding is not None and factor.coding.reference is not None


def describe_unused_reference(factor: Factor, product: FactorProduct) -> Diagnostic:
    """Explain why another level of `factor` would become the reference in `product`."""
    other_factors = ":".join(other.name for other, _ in product if other is not factor) or "1"
    if (factor, True) in product:
        return _MISSING_REFERENCE_LEVEL(other_factors=format_value(other_factors), factor=format_value(factor.name))
    return _UNUSED_REFERENCE_LEVEL(factor=format_value(factor.name), other_factors=format_value(other_factors))


def generate_design_warnings(design: DesignInfo) -> Iterator[Diagnostic]:
    """Yield warnings about categorical terms that are probably unintended."""
    for factor, category in design.categories.items():
        level_count = len(category.levels)
        if level_count == 1 and any((factor, True) in product for product in design.interaction_terms):
            yield _CONSTANT_CATEGORY(factor=format_value(factor.name), level=format_value(category.levels[0]))
        if factor.coding is None and level_count > _NUMERIC_TEXT_LEVEL_THRESHOLD and _is_numeric_text(category.levels):
            yield (_NUMBERS_AS_TEXT(factor=format_value(factor.name), level_count=level_count, name=factor.name))


def _is_numeric_text(levels: list[Any]) -> bool:
    """Return whether most levels are strings that represent numbers."""
    match_count = sum(isinstance(level, str) and bool(re.fullmatch(_NUMERIC_TEXT_PATTERN, level)) for level in levels)
    return match_count > _NUMERIC_TEXT_FRACTION_THRESHOLD * len(levels)
