"""The scores of a loss, or of estimating equations, in arbitrary parameters."""

from collections.abc import Iterator

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.factorizations import factor_positive_parts
from confint._src.kernels.products import accumulate_weighted_sum
from confint._src.kernels.threads import get_thread_buffer
from confint._src.losses.derivatives import PredictorDerivatives, RowDerivatives
from confint._src.solvers.scores.base import HessianDetail, ScoreProvider, UnitScores, get_sum_shapes, multiply_stacked


class ParametricScores(ScoreProvider):
    """The scores of a `ParametricLoss` in one group. Derivatives are taken along the whitened axes.

    The jackknife needs each unit's Hessian to be positive semidefinite, so negative eigenvalues are set to zero.
    Estimating equations have Jacobians in place of Hessians, and are multiplied by the solution's bread.
    """

    def _generate_derivatives(self, block: DesignBlock) -> Iterator[tuple[slice, RowDerivatives]]:
        """Yield each slice of the block's rows that the loss evaluates at once, with its unweighted derivatives."""
        loss = self.solution.parametric_loss
        coefficients = self.solution.working_coefficients[0]
        basis = self.solution.whitening_matrix[0].T
        for row_slice in loss.split_block(block):
            yield row_slice, loss.evaluate_derivatives(coefficients, basis, block.outcomes[:, row_slice])

    @property
    def has_clipped_hessians(self) -> bool:
        """Whether there are Hessians, rather than Jacobians."""
        return self.solution.breads is None

    @property
    def has_rank_one_hessians(self) -> bool:
        """Whether the loss is convex in a single linear predictor at every row."""
        return self.solution.has_rank_one_hessians

    def compute_rank_one_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute the whitened Jacobian of the predictor, and the weighted gradient and curvature in it."""
        whitened = get_thread_buffer("whitened", self.solution.coefficient_count, block.size)
        terms = get_thread_buffer("terms", 2, block.size)
        gradient, curvature = terms
        for row_slice, derivatives in self._generate_derivatives(block):
            assert isinstance(derivatives, PredictorDerivatives)
            whitened[:, row_slice] = derivatives.predictor_jacobians[0]
            gradient[row_slice] = derivatives.gradients[0]
            curvature[row_slice] = derivatives.hessians[0, 0]
        terms *= block.weights
        return whitened, gradient, curvature

    def factor_row_scores(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Return the unweighted scores, before any bread, and the weights."""
        scores = get_thread_buffer("whitened", self.solution.coefficient_count, block.size)
        for row_slice, derivatives in self._generate_derivatives(block):
            scores[:, row_slice] = derivatives.compute_scores()
        return scores, block.weights

    def compute_row_scores(self, block: DesignBlock) -> FloatArray:
        """Multiply the scores by the weights, and by the bread of estimating equations."""
        scores, weights = self.factor_row_scores(block)
        scores *= weights
        return scores if self.solution.breads is None else self.solution.breads[0] @ scores

    def sum_segments(self, rows: BlockSource, detail: HessianDetail) -> list[FloatArray]:
        """Sum the whitened scores and Hessians."""

        def accumulate_block(block: DesignBlock, scores: FloatArray, hessians: FloatArray) -> None:
            """Add one block's rows to `scores` and `hessians`."""
            for row_slice, derivatives in self._generate_derivatives(block):
                segments = block.segments.copy()
                segments[:, :2] = segments[:, :2].clip(row_slice.start, row_slice.stop) - row_slice.start
                segments = segments[segments[:, 0] < segments[:, 1]]
                accumulate_weighted_sum(derivatives.compute_scores(), block.weights[row_slice], segments, scores)
                if detail:
                    derivatives.add_hessians(block.weights[row_slice], segments, hessians)

        return rows.reduce_blocks(accumulate_block, *get_sum_shapes(self.solution, detail))

    def whiten_sums(
        self, indices: IntArray, group_indices: IntArray, sums: list[FloatArray], detail: HessianDetail
    ) -> UnitScores:
        """Factorize the positive parts of the Hessians, or apply the bread of estimating equations."""
        scores, hessians = sums
        if self.solution.breads is not None:
            return self._apply_bread(indices, scores, (hessians.swapaxes(1, 2), None) if detail else None)
        return UnitScores(indices, scores, factor_positive_parts(hessians) if detail else None)

    def generate_row_units(self, block: DesignBlock, detail: HessianDetail) -> Iterator[UnitScores]:
        """Yield the scores and Hessians of one copy of each row."""
        is_weighted = self.solution.design_matrix.is_weighted
        weights = block.weights if block.counts is None else block.weights / block.counts
        for row_slice, derivatives in self._generate_derivatives(block):
            indices = block.start + np.arange(row_slice.start, row_slice.stop)
            units = self._build_row_units(indices, derivatives, weights[row_slice] if is_weighted else None, detail)
            yield units._replace(multiplicities=None if block.counts is None else block.counts[row_slice].copy())

    def _build_row_units(
        self, indices: IntArray, derivatives: RowDerivatives, weights: FloatArray | None, detail: HessianDetail
    ) -> UnitScores:
        """Build a chunk in which each row of `derivatives` is one unit."""
        scores = derivatives.compute_scores()
        scores = (scores if weights is None else scores * weights).T.copy()
        if self.solution.breads is None:
            factors = derivatives.factor_hessians() if detail else None
            if factors is not None and weights is not None:
                factors = factors * np.sqrt(weights[:, None, None])
            return UnitScores(indices, scores, factors)
        if not detail:
            return self._apply_bread(indices, scores, None)
        left_factors, right_factors = derivatives.factor_jacobians()
        if weights is not None:
            left_factors = left_factors * weights[:, None, None]
        return self._apply_bread(indices, scores, (left_factors, right_factors))

    def _apply_bread(
        self, indices: IntArray, scores: FloatArray, jacobians: tuple[FloatArray, FloatArray | None] | None
    ) -> UnitScores:
        """Build a chunk of estimating equations, multiplying scores and Jacobians (leftᵀ·right) by the bread."""
        assert self.solution.breads is not None
        bread = self.solution.breads[0].T
        if jacobians is not None:
            left_factors, right_factors = jacobians
            jacobians = (multiply_stacked(left_factors, bread), right_factors)
        return UnitScores(indices, scores @ bread, jacobians=jacobians)
