"""The marginal effects of a model with a linear predictor, with analytic derivatives in the coefficients."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.groups import select_indexed_rows
from confint._src.columns.vectors import CategoricalColumn
from confint._src.derived.changes import PredictorChange, build_counterfactual_column
from confint._src.derived.effects import RowEffects
from confint._src.formula.differentiation import differentiate_expression
from confint._src.formula.expressions import (
    VariableNode,
    get_variable_names,
    is_condition,
)
from confint._src.formula.parser import Factor, Formula
from confint._src.frame.categorical_factors import evaluate_categorical_factor
from confint._src.frame.design import DesignInfo, FactorProduct, multiply_factor_columns
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.threads import get_thread_buffer
from confint._src.solvers.solution import ModelSolution
from confint._src.solvers.within import count_unabsorbed_columns


class _RowDifference(NamedTuple):
    """A prediction, or a difference of predictions, in each of n rows, with its weighted sum's gradient.

    Attributes:
        effects: The values, (n,).
        gradient_weights: The row weights that multiply x to give the gradient in columns that do not involve the
            subject, (n,).
        subject_gradient: The gradient in the columns that do, (p,).
    """

    effects: FloatArray
    gradient_weights: FloatArray
    subject_gradient: FloatArray


def _is_subject(factor: Factor, subject: str | Factor) -> bool:
    """Return whether `factor` is `subject` itself, rather than a function of it."""
    return factor is subject or factor.node == VariableNode(str(subject))


@dataclass(frozen=True)
class LinearPredictorEffects(RowEffects):
    """The marginal effects of a model whose prediction is a function of η = x·θ.

    Attributes:
        design: The description of the model matrix.
        level_encodings: For each categorical factor, the rows' codes and the design's level index for each code.
        terms_by_subject: For each subject, the interaction terms that contain it, with their columns.
    """

    design: DesignInfo
    level_encodings: dict[Factor, tuple[IntArray, IntArray]]
    terms_by_subject: dict[str | Factor, list[tuple[FactorProduct, slice]]]

    @staticmethod
    def from_design(design: DesignInfo, frame: ModelFrame, solution: ModelSolution) -> "LinearPredictorEffects":
        """Encode the categorical factors, and index the design's terms by subject."""
        encodings = {}
        for factor, category in design.categories.items():
            labels = evaluate_categorical_factor(
                factor, frame, design.transforms, as_random_access(solution.design_matrix).row_indices
            )
            assert labels is not None
            index_by_level = {level: index for index, level in enumerate(category.levels)}
            encodings[factor] = labels.codes, np.array([index_by_level.get(level, 0) for level in labels.levels])
        terms_by_subject: dict[Any, list[tuple[FactorProduct, slice]]] = defaultdict(list)
        for term, columns in design.get_term_column_ranges():
            subjects = {subject for factor, _ in term for subject in (factor, *get_variable_names(factor.node))}
            for subject in subjects if columns else ():
                terms_by_subject[subject].append((term, slice(columns.start, columns.stop)))
        return LinearPredictorEffects(
            frame=frame, solution=solution, design=design, level_encodings=encodings, terms_by_subject=terms_by_subject
        )

    def is_effect_absorbed(self, subject: str | Factor) -> bool:
        """Return whether fixed effects absorb part of the effect. They do not if the fit kept all of its main term."""
        if self.solution.fixed_effects is None:
            return False
        frame = self.frame
        is_unaliased = self.solution.preconditioner.is_unaliased[0]
        terms = self.terms_by_subject[subject]
        factors = {factor for term, _ in terms for factor, _ in term}
        subject_factors = {factor for factor in factors if _is_subject(factor, subject)}
        for term, columns in terms:
            if len(term) == 1 and term[0][0] in subject_factors and is_unaliased[columns].all():
                return False
        if subject_factors:
            return any(self._is_factor_absorbed(factor, frame) for factor in subject_factors)
        name = str(subject)
        for factor in factors:
            is_continuous_function = name in get_variable_names(factor.node) and not self._is_discrete(factor)
            if is_continuous_function and self._is_factor_absorbed(factor, frame):
                return True
        column = frame.columns[name]
        if isinstance(column, CategoricalColumn):  # an irregular numeric coding is absorbed only if all levels are
            frame = replace(frame, columns={**frame.columns, name: np.sin(column.codes)})
        return self._is_factor_absorbed(Factor(name, VariableNode(name)), frame)

    def _is_discrete(self, factor: Factor) -> bool:
        """Return whether `factor` is categorical or a condition."""
        return factor in self.level_encodings or is_condition(factor.node)

    def _is_factor_absorbed(self, factor: Factor, frame: ModelFrame) -> bool:
        """Return whether fixed effects absorb a numeric factor, or any contrast of a category, as the only term."""
        formula = Formula(None, ((), (factor,)), absorbed_factors=self.design.formula.absorbed_factors)
        categories = {factor: self.design.categories[factor]} if factor in self.level_encodings else {}
        rows = as_random_access(self.solution.design_matrix)
        full_rank = (
            len(np.unique(select_indexed_rows(self.level_encodings[factor][0], rows.row_indices))) - 1
            if categories
            else 1
        )
        return count_unabsorbed_columns(rows, DesignInfo(formula, categories, self.design.transforms), frame) < max(
            full_rank, 1
        )

    def _evaluate_factor(
        self, factor: Factor, is_reduced: bool, row_indices: IntArray, subject: str | Factor, value: Any
    ) -> tuple[FloatArray, Any]:
        """Compute the factor's columns with `subject` set to `value`, and their derivative in it, if any."""
        is_subject = _is_subject(factor, subject)
        category = self.design.categories.get(factor)
        if category is not None:
            codes, level_indices = self.level_encodings[factor]
            row_levels = np.array([category.levels.index(value)]) if is_subject else level_indices[codes[row_indices]]
            return category.build_indicators(row_levels, is_reduced), None
        if is_subject and value is not None:
            return np.full((1, 1), value), None
        columns = {
            name: build_counterfactual_column(self.frame, name, row_indices, value if name == subject else None)
            for name in get_variable_names(factor.node)
        }
        values, derivatives = differentiate_expression(factor.node, columns, self.design.transforms)
        return values, derivatives.get(str(subject))

    def _evaluate_term(
        self, term: FactorProduct, row_indices: IntArray, subject: str | Factor, value: Any
    ) -> FloatArray:
        """Compute the term's columns with `subject` set to `value` or, if that is None, their derivatives in it."""
        if value is None and len(term) == 1 and isinstance(term[0][0].node, VariableNode):
            return np.ones((1, 1))
        evaluated_factors = (
            self._evaluate_factor(factor, is_reduced, row_indices, subject, value) for factor, is_reduced in term
        )
        factor_values, derivatives = zip(*evaluated_factors, strict=True)
        if value is not None:
            return multiply_factor_columns(factor_values)
        product_rule_terms = [
            multiply_factor_columns([*factor_values[:index], derivative, *factor_values[index + 1 :]])
            for index, derivative in enumerate(derivatives)
            if derivative is not None
        ]
        return np.asarray(sum(product_rule_terms)) if product_rule_terms else 0 * multiply_factor_columns(factor_values)

    def _compute_contribution(
        self, row_indices: IntArray, subject: str | Factor, value: Any
    ) -> tuple[FloatArray, Callable[[FloatArray, float], FloatArray]]:
        """Compute what the terms with `subject` add to η at `value` or, if that is None, the derivative of η in it.

        Returns:
            The contribution, and a function from row weights and their total to the weighted sums of those columns.
        """
        coefficients = self.solution.term_coefficients[0]
        term_values = [
            (columns, self._evaluate_term(term, row_indices, subject, value))
            for term, columns in self.terms_by_subject[subject]
        ]

        def sum_columns(weights: FloatArray, total_weight: float) -> FloatArray:
            """Compute the weighted sum of each column that involves the subject, (p,), with zero for the others."""
            sums = np.zeros(len(coefficients))
            for columns, values in term_values:
                sums[columns] = values @ weights if values.shape[1] > 1 else values[:, 0] * total_weight
            return sums

        contributions = [np.dot(coefficients[columns], values) for columns, values in term_values]
        return reduce(np.add, contributions or [np.zeros(1)]), sum_columns

    def _compute_differences(
        self, block: DesignBlock, row_indices: IntArray, linear_predictor: FloatArray, change: PredictorChange
    ) -> Iterator[_RowDifference]:
        """Yield the prediction at each value of `change` after the first, minus that at the reference value."""
        link = self.solution.loss.response_model.link
        coefficients = self.solution.term_coefficients[0]
        observed_contributions = (
            np.dot(coefficients[columns], block.x[columns]) for _, columns in self.terms_by_subject[change.subject]
        )
        remainder = reduce(np.subtract, observed_contributions, linear_predictor)

        def predict_at(value: Any) -> _RowDifference:
            """Predict with the subject set to `value` in every row."""
            contribution, sum_columns = self._compute_contribution(row_indices, change.subject, value)
            counterfactual = remainder + contribution
            weights = block.weights * link.compute_mean_derivative(counterfactual)
            return _RowDifference(
                effects=link.compute_mean(counterfactual),
                gradient_weights=weights,
                subject_gradient=sum_columns(weights, weights.sum()),
            )

        reference = predict_at(change.values[0])
        for value in change.values[1:]:
            yield _RowDifference(
                *(changed - baseline for changed, baseline in zip(predict_at(value), reference, strict=True))
            )

    def __call__(self, block: DesignBlock, predictors: list[PredictorChange], effects: FloatArray) -> FloatArray:
        """Write each row's m effects to `effects`, (m, n), and return their weighted sum's Jacobian, (m, p)."""
        link = self.solution.loss.response_model.link
        coefficients = self.solution.term_coefficients[0]
        row_indices = block.row_indices
        linear_predictor = coefficients @ block.x + (0.0 if block.offset is None else block.offset)
        mean_derivative = link.compute_mean_derivative(linear_predictor)
        weighted_curvature = block.weights * link.compute_mean_second_derivative(linear_predictor)
        weighted_derivative = block.weights * mean_derivative
        derivative_sum = weighted_derivative.sum()
        curvature_column_sums = block.x @ weighted_curvature

        jacobian = np.empty((len(effects), len(coefficients)))
        # Parts of the Jacobian that are weighted sums of the observed x are deferred to a single matrix product.
        uses_observed_column = np.ones(jacobian.shape, bool)
        deferred_weights = get_thread_buffer("deferred_weights", *effects.shape)
        deferred_indices: list[int] = []
        effect_index = 0
        for change in predictors:
            if change.values:
                for _, columns in self.terms_by_subject[change.subject]:
                    uses_observed_column[effect_index : effect_index + len(change.names), columns] = False
                for difference in self._compute_differences(block, row_indices, linear_predictor, change):
                    effects[effect_index] = difference.effects
                    deferred_weights[len(deferred_indices)] = difference.gradient_weights
                    jacobian[effect_index] = difference.subject_gradient
                    deferred_indices.append(effect_index)
                    effect_index += 1
                continue
            predictor_derivative, sum_columns = self._compute_contribution(row_indices, change.subject, None)
            np.multiply(mean_derivative, predictor_derivative, out=effects[effect_index])
            jacobian[effect_index] = sum_columns(weighted_derivative, derivative_sum)
            if len(predictor_derivative) == 1:
                jacobian[effect_index] += predictor_derivative * curvature_column_sums
            else:
                np.multiply(weighted_curvature, predictor_derivative, out=deferred_weights[len(deferred_indices)])
                deferred_indices.append(effect_index)
            effect_index += 1
        deferred_sums = deferred_weights[: len(deferred_indices)] @ block.x.T
        jacobian[deferred_indices] += uses_observed_column[deferred_indices] * deferred_sums
        return jacobian

    def restrict_to_estimable(self, jacobian: FloatArray, predictors: list[PredictorChange]) -> FloatArray:
        """Zero the aliased columns of the effects' Jacobian, and give NaN rows to effects that are not estimable.

        An effect is estimable if its gradient is orthogonal to every vanishing combination of the columns. A term
        that is aliased as a whole is out of the model, so it counts only for the predictors that it contains.

        Args:
            jacobian: Of shape (effects, p), with a column for every coefficient.
            predictors: The changes, in the order of the effects.
        """
        preconditioner = self.solution.preconditioner
        is_kept = preconditioner.is_unaliased[0]
        if is_kept.all():
            return jacobian
        is_in_omitted_term = np.zeros(len(is_kept), bool)
        for _, columns in self.design.get_term_column_ranges():
            is_in_omitted_term[columns] = not is_kept[columns].any()
        restricted = np.where(is_kept, jacobian, 0.0)
        centred = jacobian - jacobian[:, :1] * preconditioner.centers
        subjects = [change.subject for change in predictors for _ in change.names]
        for index, subject in enumerate(subjects):
            is_ignored = is_in_omitted_term.copy()
            for _, subject_columns in self.terms_by_subject[subject]:
                is_ignored[subject_columns] = False
            reduced_model = replace(preconditioner, is_unaliased=preconditioner.is_unaliased | is_ignored)
            if reduced_model.find_nonestimable_rows(centred[index, :, None], 0)[0]:
                restricted[index] = np.nan
        return restricted
