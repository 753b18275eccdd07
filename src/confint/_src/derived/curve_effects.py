"""The marginal effects of a nonlinear curve, with finite-difference derivatives in the parameters."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.design_block import DesignBlock
from confint._src.derived.changes import PredictorChange, build_counterfactual_column
from confint._src.derived.differences import compute_central_difference
from confint._src.derived.effects import RowEffects
from confint._src.formula.differentiation import differentiate_expression
from confint._src.formula.expressions import (
    get_variable_names,
)
from confint._src.losses.response import MeanCurve

_RELATIVE_PARAMETER_STEP = 1e-5
_MIN_PARAMETER_SCALE = 1e-3  # times the norm of the parameter's whitened contrast, for estimates near zero


@dataclass(frozen=True)
class NonlinearCurveEffects(RowEffects):
    """The marginal effects of a model whose prediction is an expression in columns and parameters.

    Attributes:
        curve: The prediction.
    """

    curve: MeanCurve

    def _compute_effects(
        self, row_indices: IntArray, estimates: FloatArray, predictors: list[PredictorChange]
    ) -> FloatArray:
        """Compute each row's effects, (m, n), with the parameters set to `estimates`."""
        parameters = {name: np.array(value) for name, value in zip(self.curve.parameter_names, estimates, strict=True)}

        def evaluate_curve(subject: Any, value: Any) -> tuple[FloatArray, dict[str, Any]]:
            """Compute the prediction and its derivatives with `subject` set to `value`."""
            columns = {
                name: build_counterfactual_column(self.frame, name, row_indices, value if name == subject else None)
                for name in get_variable_names(self.curve.expression)
                if name not in parameters
            }
            return differentiate_expression(self.curve.expression, columns | parameters, {})

        derivatives = evaluate_curve(None, None)[1]

        def compute_effect(change: PredictorChange) -> Any:
            """Compute the difference from 0 to 1 of a binary column, or the derivative of any other."""
            if change.values:
                return evaluate_curve(change.subject, 1.0)[0] - evaluate_curve(change.subject, 0.0)[0]
            return derivatives.get(str(change.subject), 0.0)

        return np.array([np.broadcast_to(compute_effect(change), len(row_indices)) for change in predictors])

    def __call__(self, block: DesignBlock, predictors: list[PredictorChange], effects: FloatArray) -> FloatArray:
        """Write each row's effects to `effects`, and return their weighted sum's Jacobian by central differences."""
        estimates = self.solution.term_coefficients[0]
        row_indices = block.row_indices
        min_scales = np.linalg.norm(self.solution.whitened_term_contrasts[0], axis=1) * _MIN_PARAMETER_SCALE
        steps = _RELATIVE_PARAMETER_STEP * np.fmax(np.abs(estimates), min_scales)

        def compute_displaced_effects(direction: FloatArray, displacement: float) -> FloatArray:
            """Compute each row's effects with the parameters moved by `displacement` along `direction`."""
            return self._compute_effects(row_indices, estimates + displacement * direction, predictors)

        summed_derivatives = [
            compute_central_difference(partial(compute_displaced_effects, direction), step) @ block.weights
            for direction, step in zip(np.eye(len(estimates)), steps.tolist(), strict=True)
        ]
        effects[:] = self._compute_effects(row_indices, estimates, predictors)
        return np.column_stack(summed_derivatives)
