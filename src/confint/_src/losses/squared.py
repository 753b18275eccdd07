"""Quadratic losses: least squares, and the ratio of two totals."""

from confint._src.base.arrays import FloatArray
from confint._src.blocks.block_source import BlockSource
from confint._src.kernels.jit import jit_strict
from confint._src.losses.base import LinearPredictorLoss, LossInputs
from confint._src.losses.least_squares_response import InstrumentedResponse, LinearResponse


@jit_strict
def _compute_squared_derivatives(eta: FloatArray, y: FloatArray, out: FloatArray) -> None:
    """Write the loss (η − y)² / 2, its gradient and its curvature to `out`, of shape (3, n)."""
    for row in range(len(eta)):
        residual = eta[row] - y[row]
        out[0, row] = 0.5 * residual * residual
        out[1, row] = residual
        out[2, row] = 1.0


class SquaredLoss(LinearPredictorLoss):
    """The least squares loss (y − η)² / 2."""

    response_model = LinearResponse()
    is_quadratic = True
    is_location_equivariant = True
    is_least_squares = True
    is_likelihood = True
    estimates_dispersion = True

    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and curvature to `out`."""
        _compute_squared_derivatives(inputs.eta, inputs.outcomes[0], out)

    def locate_normal_equations(self, rows: BlockSource) -> tuple[slice, int] | None:
        """Locate XᵀWX and XᵀWy in the cross-products."""
        return slice(rows.coefficient_count), rows.coefficient_count


class TwoStageLoss(SquaredLoss):
    """The least squares loss in the second stage of two-stage least squares."""

    response_model = InstrumentedResponse()
    is_instrumented = True

    def locate_normal_equations(self, rows: BlockSource) -> None:
        """Return None, because the second stage's cross-products do not determine an instrumented fit."""


@jit_strict
def _compute_ratio_derivatives(eta: FloatArray, outcomes: FloatArray, out: FloatArray) -> None:
    """Write the loss, gradient and curvature of `RatioLoss` to `out`, of shape (3, n)."""
    for row in range(len(eta)):
        numerator = outcomes[0, row]
        gradient = outcomes[1, row] * eta[row] - numerator
        curvature = outcomes[-1, row]
        out[0, row] = 0.5 * eta[row] * (gradient - numerator)
        out[1, row] = gradient
        out[2, row] = curvature


class RatioLoss(LinearPredictorLoss):
    """The loss x·η²/2 − y·η, whose sum is minimised at η = Σy / Σx.

    The response columns are y, x and, if some x are negative, a nonnegative column with the same total as x that
    serves as the curvature.
    """

    is_quadratic = True

    def compute_derivatives(self, inputs: LossInputs, out: FloatArray) -> None:
        """Write each row's loss, gradient and curvature to `out`."""
        _compute_ratio_derivatives(inputs.eta, inputs.outcomes, out)

    def locate_normal_equations(self, rows: BlockSource) -> tuple[slice, int] | None:
        """Locate Σx and Σy, which are the cross-products with the intercept unless a basis has rescaled it."""
        return (slice(2, 3), 1) if rows.outcome_count == 2 and rows.bases is None else None
