"""The predictor η of a fitted regression as a function of the rows: linear in the coefficients, or a curve.

Predictions, residuals, conformal intervals and marginal effects are written against `RegressionFunction`. Shapes use p
for the number of coefficients and m for the rows of a block.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, NumericArray
from confint._src.blocks.block_source import as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.derived.changes import PredictorChange, list_predictor_changes
from confint._src.derived.curve_effects import NonlinearCurveEffects
from confint._src.derived.effects import RowEffects
from confint._src.derived.linear_effects import LinearPredictorEffects
from confint._src.frame import outcomes
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.kernels.products import multiply_by_group_matrices
from confint._src.kernels.threads import get_thread_buffer
from confint._src.losses.response import MeanCurve
from confint._src.solvers.solution import ModelSolution, build_loss_inputs

ColumnChangeLookup = Callable[[str], PredictorChange]


class FittedRows(NamedTuple):
    """The inputs of a leave-one-out Newton step for m rows of the fit.

    Attributes:
        whitened_rows: The derivatives of η in whitened coordinates, of shape (p, m).
        eta: The predictor, of shape (m,).
        gradient: The loss's weighted gradient in η, summed over a row's copies, of shape (m,).
        curvature: Its weighted curvature, likewise.
    """

    whitened_rows: FloatArray
    eta: FloatArray
    gradient: FloatArray
    curvature: FloatArray


@dataclass(frozen=True, eq=False)
class RegressionFunction(ABC):
    """The predictor η at the coefficients of `solution`. Methods that take a block need a solution of one group."""

    solution: ModelSolution

    @abstractmethod
    def build_new_outcomes(self, numeric_columns: Sequence[str], frame: ModelFrame) -> list[NumericArray]:
        """Build the outcome columns that the blocks of new rows need. `numeric_columns` are the numeric predictors."""

    @abstractmethod
    def evaluate_new_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Compute η at new rows that are centred like the fit's, and its contrasts in whitened coordinates.

        Returns:
            η of shape (m,), and the contrasts of shape (p, m), which may be a view of a thread's reusable buffer.
        """

    @abstractmethod
    def evaluate_fitted_rows(self, block: DesignBlock) -> FittedRows:
        """Compute η and the loss's derivatives at rows of the fit."""

    @abstractmethod
    def project_rows(self, direction: FloatArray, block: DesignBlock) -> FloatArray:
        """Compute direction·z for each row, of shape (m,), where z is the derivative of η in whitened coordinates."""

    @abstractmethod
    def compute_residuals(self) -> FloatArray:
        """Compute the response minus its fitted value in every row of the table, with 0 for the unused rows."""

    @abstractmethod
    def list_changes(
        self, design: DesignInfo, frame: ModelFrame, numeric_columns: Sequence[str], get_change: ColumnChangeLookup
    ) -> list[PredictorChange]:
        """List the changes of the predictors that have a marginal effect. `get_change` gives that of a column."""

    @abstractmethod
    def build_row_effects(self, design: DesignInfo, frame: ModelFrame) -> RowEffects:
        """Build the function that computes each row's marginal effects."""


class LinearRegressionFunction(RegressionFunction):
    """The predictor η = x·θ + offset."""

    def build_new_outcomes(self, numeric_columns: Sequence[str], frame: ModelFrame) -> list[NumericArray]:
        """Return no columns, because the design matrix holds the predictors."""
        return []

    def evaluate_new_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Compute η and the whitened regressors."""
        solution = self.solution
        preconditioner = solution.preconditioner
        bases = np.eye(solution.coefficient_count) if preconditioner.bases is None else preconditioner.bases
        contrasts = get_thread_buffer("whitened", *block.x.shape)
        multiply_by_group_matrices(solution.whitening_matrix @ bases, block.x, block.segments, contrasts)
        eta = build_loss_inputs(block, (solution.working_coefficients[:, None] @ bases)[:, 0], None).eta
        return eta + preconditioner.response_centers[0], contrasts

    def evaluate_fitted_rows(self, block: DesignBlock) -> FittedRows:
        """Evaluate the loss's own derivatives."""
        derivatives = self.solution.compute_row_derivatives(block)
        return FittedRows(
            whitened_rows=self.solution.whiten_regressors(block),
            eta=derivatives.inputs.eta,
            gradient=derivatives.gradient,
            curvature=derivatives.curvature,
        )

    def project_rows(self, direction: FloatArray, block: DesignBlock) -> FloatArray:
        """Compute (directionᵀR)x for the whitening matrix R, which avoids whitening the rows."""
        return np.asarray(direction @ self.solution.whitening_matrix[0] @ block.x)

    def compute_residuals(self) -> FloatArray:
        """Compute y − g⁻¹(η)."""
        return self.solution.compute_residuals()

    def list_changes(
        self, design: DesignInfo, frame: ModelFrame, numeric_columns: Sequence[str], get_change: ColumnChangeLookup
    ) -> list[PredictorChange]:
        """List a change for each predictor of the formula."""
        return list_predictor_changes(design, frame, get_change)

    def build_row_effects(self, design: DesignInfo, frame: ModelFrame) -> RowEffects:
        """Build the effects of the design's terms, through the inverse link."""
        return LinearPredictorEffects.from_design(design, frame, self.solution)


@dataclass(frozen=True, eq=False)
class CurveRegressionFunction(RegressionFunction):
    """The predictor of nonlinear least squares. The outcome columns are the columns of `curve`, then the response."""

    curve: MeanCurve

    def _compute_curve_residuals(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Compute η minus the response, of shape (m,), and its derivatives in whitened coordinates, (p, m)."""
        solution = self.solution
        return self.curve.compute_residuals(solution.term_coefficients[0], solution.whitening_matrix[0].T, block)

    def build_new_outcomes(self, numeric_columns: Sequence[str], frame: ModelFrame) -> list[NumericArray]:
        """Return the curve's columns, and a response of zero."""
        return [*outcomes.get_numeric_columns(numeric_columns, frame), np.broadcast_to(0.0, frame.size)]

    def evaluate_new_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Compute the residuals from a response of zero, which equal η."""
        return self._compute_curve_residuals(block)

    def evaluate_fitted_rows(self, block: DesignBlock) -> FittedRows:
        """Evaluate the Gauss-Newton approximation, in which a row's curvature is its weight."""
        residuals, whitened_rows = self._compute_curve_residuals(block)
        return FittedRows(
            whitened_rows=whitened_rows,
            eta=residuals + block.outcomes[-1],
            gradient=residuals * block.weights,
            curvature=block.weights,
        )

    def project_rows(self, direction: FloatArray, block: DesignBlock) -> FloatArray:
        """Differentiate the curve, and project its derivatives."""
        return direction @ self._compute_curve_residuals(block)[1]

    def compute_residuals(self) -> FloatArray:
        """Compute y − η."""
        return as_random_access(self.solution.design_matrix).collect_column(
            lambda block: -self._compute_curve_residuals(block)[0]
        )

    def list_changes(
        self, design: DesignInfo, frame: ModelFrame, numeric_columns: Sequence[str], get_change: ColumnChangeLookup
    ) -> list[PredictorChange]:
        """List a change for each column of the curve."""
        return list(map(get_change, numeric_columns))

    def build_row_effects(self, design: DesignInfo, frame: ModelFrame) -> RowEffects:
        """Build the effects of the curve's columns."""
        return NonlinearCurveEffects(frame=frame, solution=self.solution, curve=self.curve)


def build_regression_function(solution: ModelSolution) -> RegressionFunction:
    """Bind the predictor that the response model of `solution` describes to the estimated coefficients."""
    curve = solution.loss.response_model.curve
    return LinearRegressionFunction(solution) if curve is None else CurveRegressionFunction(solution, curve)
