"""Per-row derivatives of a parametric loss.

In the shapes, n is the number of rows, which is the last axis, p is the number of parameters, and K is the number
of linear predictors. Most losses depend on their parameters through a few linear predictors, and then no row's
p × p Hessian is formed.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.columns import layout
from confint._src.kernels.factorizations import factor_positive_parts, orthonormalize_factored_forms
from confint._src.kernels.products import (
    accumulate_gram,
    accumulate_outer_products,
    accumulate_symmetric_cross_products,
    accumulate_weighted_sum,
    assign_sequential_outputs,
    compute_weighted_block_sum,
)
from confint._src.kernels.threads import get_thread_buffer


class SummedDerivatives(NamedTuple):
    """Weighted sums over rows, with derivatives along the columns of a basis.

    Attributes:
        loss: The sum of the losses.
        absolute_loss_sum: The sum of the absolute losses, which sets the scale of the rounding error.
        score: The sum of the scores, of shape (p,).
        hessian: The sum of the Hessians, or the Jacobian for estimating equations, of shape (p, p).
        score_outer_product: The sum of the outer products of the scores.
        information: A positive semidefinite approximation of the Hessian if there is one, else the Hessian.
        dense_indicator: Zero if every row's loss is convex in a single linear predictor.
    """

    loss: float
    absolute_loss_sum: float
    score: FloatArray
    hessian: FloatArray
    score_outer_product: FloatArray
    information: FloatArray
    dense_indicator: float


@dataclass
class RowDerivatives(ABC):
    """The losses and derivatives of n rows.

    Attributes:
        losses: Shape (n,).
    """

    losses: FloatArray

    @abstractmethod
    def compute_scores(self) -> FloatArray:
        """Get the scores, of shape (p, n). The result may be a view of a reusable thread buffer."""

    @abstractmethod
    def add_hessians(self, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
        """Add each segment's weighted sum of Hessians to `out`, at that segment's output index."""

    def factor_hessians(self) -> FloatArray:
        """Compute the `factor_positive_parts` of each row's Hessian. This applies to losses, not equations."""
        raise NotImplementedError

    def factor_jacobians(self) -> tuple[FloatArray, FloatArray | None]:
        """Factor each row's Jacobian of the estimating equations as VᵀZ, where V and Z have few rows.

        Returns:
            V and Z, both of shape (n, K, p). Z is None if it is the identity.
        """
        raise NotImplementedError

    def _get_factored_scores(self) -> tuple[FloatArray, FloatArray | float]:
        """Get vectors of shape (p, n), and the per-row multipliers that turn them into the scores."""
        return self.compute_scores(), 1.0

    def sum_over_rows(self, weights: FloatArray) -> SummedDerivatives:
        """Sum the losses and derivatives over the rows, with `weights` of shape (n,)."""
        vectors, multipliers = self._get_factored_scores()
        weighted_losses = weights * self.losses
        single_segment = layout.build_single_segment(len(weights))
        parameter_count = len(vectors)
        score = np.zeros((1, parameter_count))
        hessian, outer_products = np.zeros((2, 1, parameter_count, parameter_count))
        weighted_multipliers = weights * multipliers
        accumulate_weighted_sum(vectors, weighted_multipliers, single_segment, score)
        accumulate_gram(vectors, weighted_multipliers * multipliers, single_segment, outer_products)
        self.add_hessians(weights, single_segment, hessian)
        return SummedDerivatives(
            loss=weighted_losses.sum(),
            absolute_loss_sum=np.abs(weighted_losses).sum(),
            score=score[0],
            hessian=hessian[0],
            score_outer_product=outer_products[0],
            information=hessian[0],
            dense_indicator=1.0,
        )


def _move_rows_first(array: FloatArray) -> FloatArray:
    """Copy an array of shape (a, b, n) to a C-contiguous array of shape (n, a, b)."""
    return np.array(array.transpose(2, 0, 1), order="C")


@dataclass
class DenseDerivatives(RowDerivatives):
    """Derivatives with respect to θ directly.

    Attributes:
        gradients: The scores, of shape (p, n).
        hessians: The Hessians, of shape (p, p, n). Entry j is the derivative of the scores along direction j.
    """

    gradients: FloatArray
    hessians: FloatArray

    def compute_scores(self) -> FloatArray:
        """Get the stored scores."""
        return self.gradients

    def add_hessians(self, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
        """Add each segment's weighted sum of the stored Hessians to `out`."""
        segment_sums = np.zeros((len(segments), len(self.hessians) ** 2))
        accumulate_weighted_sum(
            self.hessians.reshape(segment_sums.shape[1], -1), weights, assign_sequential_outputs(segments), segment_sums
        )
        out[segments[:, 3]] += segment_sums.reshape(-1, *out.shape[1:]).swapaxes(1, 2)

    def factor_hessians(self) -> FloatArray:
        """Factor the positive part of each row's Hessian."""
        return factor_positive_parts(_move_rows_first(self.hessians))

    def factor_jacobians(self) -> tuple[FloatArray, None]:
        """Get each row's transposed Jacobian as V, with the identity as Z."""
        return _move_rows_first(self.hessians), None


@dataclass
class ResidualDerivatives(DenseDerivatives):
    """Derivatives of half a squared residual.

    Attributes:
        residuals: Shape (n,).
        residual_jacobians: The derivatives of the residuals, of shape (p, n).
    """

    residuals: FloatArray
    residual_jacobians: FloatArray

    def sum_over_rows(self, weights: FloatArray) -> SummedDerivatives:
        """Sum over the rows, with the Gauss-Newton matrix as `information`."""
        gauss_newton = np.zeros((1, *self.hessians.shape[:2]))
        accumulate_gram(self.residual_jacobians, weights, layout.build_single_segment(len(weights)), gauss_newton)
        return super().sum_over_rows(weights)._replace(information=gauss_newton[0])


@dataclass
class PredictorDerivatives(RowDerivatives):
    """Derivatives of a loss that depends on θ through K linear predictors.

    Attributes:
        gradients: The first derivatives of the loss in the predictors, of shape (K, n).
        hessians: The second derivatives, of shape (K, K, n).
        predictor_jacobians: The derivatives of the predictors along the basis, of shape (K, p, n). A view of a thread
            buffer.
    """

    gradients: FloatArray
    hessians: FloatArray
    predictor_jacobians: FloatArray

    def _combine_predictors(self, coefficients: FloatArray) -> FloatArray:
        """Compute the sum over k of coefficients[k] * z[k], in a thread buffer of shape (p, n)."""
        out = get_thread_buffer("mixed", *self.predictor_jacobians.shape[1:])
        compute_weighted_block_sum(coefficients, self.predictor_jacobians, out)
        return out

    def compute_scores(self) -> FloatArray:
        """Compute the scores by the chain rule."""
        return self._combine_predictors(self.gradients)

    def _get_factored_scores(self) -> tuple[FloatArray, FloatArray | float]:
        """Avoid forming the scores if there is a single predictor."""
        return (
            (self.predictor_jacobians[0], self.gradients[0])
            if len(self.predictor_jacobians) == 1
            else super()._get_factored_scores()
        )

    def add_hessians(self, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
        """Add each segment's weighted sum of ZᵀHZ to `out`, where H is a row's Hessian in the predictors."""
        if len(self.predictor_jacobians) == 1:
            accumulate_gram(self.predictor_jacobians[0], weights * self.hessians[0, 0], segments, out)
            return
        for predictor_gradient, hessian_row in zip(self.predictor_jacobians, self.hessians, strict=True):
            accumulate_symmetric_cross_products(
                predictor_gradient, self._combine_predictors(hessian_row), weights, segments, out
            )

    def factor_hessians(self) -> FloatArray:
        """Factor the positive part of each row's Hessian, within the span of that row's predictors."""
        if len(self.predictor_jacobians) == 1:
            return _move_rows_first(self.predictor_jacobians * np.sqrt(np.maximum(self.hessians[0], 0)))
        span_bases = _move_rows_first(self.predictor_jacobians)
        reduced_hessians = _move_rows_first(self.hessians)
        orthonormalize_factored_forms(span_bases, reduced_hessians)
        return np.asarray(factor_positive_parts(reduced_hessians) @ span_bases)

    def sum_over_rows(self, weights: FloatArray) -> SummedDerivatives:
        """Sum over the rows, and record whether every row is convex in a single predictor."""
        return (
            super()
            .sum_over_rows(weights)
            ._replace(dense_indicator=float(len(self.predictor_jacobians) > 1 or self.hessians.min() < 0))
        )


@dataclass
class EquationPredictorDerivatives(RowDerivatives):
    """Derivatives of estimating equations that depend on θ through K linear predictors.

    Attributes:
        values: The values of the equations, of shape (p, n).
        equation_jacobians: Their derivatives in the predictors, of shape (K, p, n).
        predictor_jacobians: As in `PredictorDerivatives`.
    """

    values: FloatArray
    equation_jacobians: FloatArray
    predictor_jacobians: FloatArray

    def compute_scores(self) -> FloatArray:
        """Get the values of the equations."""
        return self.values

    def add_hessians(self, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
        """Add each segment's weighted sum of Jacobians to `out`."""
        for equation_derivatives, predictor_gradient in zip(
            self.equation_jacobians, self.predictor_jacobians, strict=True
        ):
            accumulate_outer_products(equation_derivatives, predictor_gradient, weights, segments, out)

    def factor_jacobians(self) -> tuple[FloatArray, FloatArray]:
        """Get `equation_jacobians` as V and `predictor_jacobians` as Z, with the rows first."""
        return _move_rows_first(self.equation_jacobians), _move_rows_first(self.predictor_jacobians)
