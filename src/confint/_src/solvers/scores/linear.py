"""The scores of a loss of one linear predictor."""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.groups import select_indexed_rows
from confint._src.kernels.factorizations import compute_pivoted_cholesky
from confint._src.kernels.products import accumulate_gram, accumulate_weighted_sum
from confint._src.solvers.scores.base import (
    HessianDetail,
    ScoreProvider,
    UnitScores,
    get_sum_shapes,
    multiply_stacked,
    select_group_values,
)
from confint._src.solvers.solution import WeightedRowDerivatives

_MIN_ROWS_TO_SUM_SCORES = 8  # smaller clusters are processed row by row


class LinearPredictorScores(ScoreProvider):
    """The scores gradient·x and Hessians curvature·xxᵀ of a `LinearPredictorLoss`. Sums are whitened afterwards."""

    def compute_row_derivatives(self, block: DesignBlock) -> WeightedRowDerivatives:
        """Compute each row's weighted gradient and curvature in the linear predictor."""
        return self.solution.compute_row_derivatives(block)

    @property
    def has_rank_one_hessians(self) -> bool:
        """True."""
        return True

    def compute_rank_one_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute the whitened regressors, and the weighted gradient and curvature."""
        whitened = self.solution.whiten_regressors(block)
        derivatives = self.compute_row_derivatives(block)
        return whitened, derivatives.gradient, derivatives.curvature

    def compute_row_scores(self, block: DesignBlock) -> FloatArray:
        """Multiply the whitened regressors by the gradient."""
        whitened, gradient, _ = self.compute_rank_one_rows(block)
        return np.multiply(whitened, gradient, out=whitened)

    def factor_row_scores(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Return the regressors and the gradient."""
        return block.x, self.compute_row_derivatives(block).gradient

    def sum_segments(self, rows: BlockSource, detail: HessianDetail) -> list[FloatArray]:
        """Sum the scores and Hessians in the coordinates of the blocks."""

        def accumulate_block(block: DesignBlock, scores: FloatArray, hessians: FloatArray) -> None:
            """Add one block's rows to `scores` and `hessians`."""
            gradient, curvature, _ = self.compute_row_derivatives(block)
            accumulate_weighted_sum(block.x, gradient, block.segments, scores)
            if detail:
                accumulate_gram(block.x, curvature, block.segments, hessians)

        return rows.reduce_blocks(accumulate_block, *get_sum_shapes(self.solution, detail))

    def whiten_sums(
        self, indices: IntArray, group_indices: IntArray, sums: list[FloatArray], detail: HessianDetail
    ) -> UnitScores:
        """Whiten the sums, and factorize the Hessians."""
        scores, hessians = sums
        whitening = select_group_values(self.solution.whitening_matrix, group_indices).swapaxes(-1, -2)
        scores = multiply_stacked(scores[:, None], whitening)[:, 0]
        if not detail:
            return UnitScores(indices, scores)
        # The Hessians are whitened first, because the pivots must have comparable scales.
        half_whitened = multiply_stacked(hessians, whitening)
        factors = np.zeros(hessians.shape)
        compute_pivoted_cholesky(multiply_stacked(half_whitened.swapaxes(1, 2), whitening), factors)
        return UnitScores(indices, scores, factors)

    def get_row_limit(self, detail: HessianDetail) -> float:
        """Return the limit, which for factors is p: fewer rows give a smaller factor than their summed Hessian."""
        if detail == HessianDetail.NONE:
            return _MIN_ROWS_TO_SUM_SCORES
        return self.solution.coefficient_count if detail == HessianDetail.FACTORS else np.inf

    def stack_rows(self, indices: IntArray, rows: BlockSource, detail: HessianDetail) -> UnitScores:
        """Build a chunk whose factors have the rows √curvature·z."""
        solution = self.solution

        def compute_row_values(block: DesignBlock) -> list[FloatArray]:
            """Return only the scores, or else the whitened regressors, gradient, √curvature and precision."""
            gradient, curvature, inputs = self.compute_row_derivatives(block)
            if not detail:
                return [(solution.whiten_regressors(block) * gradient).T.copy()]
            precision = block.weights.copy() if block.counts is None else block.weights / block.counts
            if detail == HessianDetail.OBSERVATIONS:
                precision /= solution.linear_predictor_loss.compute_variance(inputs)
            return [solution.whiten_regressors(block).T.copy(), gradient.copy(), np.sqrt(curvature), precision]

        arrays = [
            block_arrays[0] if len(block_arrays) == 1 else np.concatenate(block_arrays)
            for block_arrays in zip(*rows.map_blocks(compute_row_values), strict=True)
        ]
        row_vectors, *row_scalars = (array.reshape(len(indices), -1, *array.shape[1:]) for array in arrays)
        if not detail:
            scores = row_vectors[:, 0] if row_vectors.shape[1] == 1 else np.einsum("grp->gp", row_vectors)
            return UnitScores(indices, scores)
        gradient, curvature_sqrt, precision = row_scalars
        scores = np.einsum("gr,grp->gp", gradient, row_vectors)
        row_vectors *= curvature_sqrt[:, :, None]
        residuals = np.divide(gradient, curvature_sqrt, out=np.zeros_like(curvature_sqrt), where=curvature_sqrt > 0)
        return UnitScores(
            cluster_indices=indices,
            scores=scores,
            hessian_factors=row_vectors,
            residuals=residuals,
            precisions=precision,
        )

    def has_unequal_precisions(self, cluster_indices: IntArray | None) -> bool:
        """Compare the precisions, weight / variance, given the cluster index of each row that is used."""
        rows = self.solution.design_matrix
        if not self.solution.linear_predictor_loss.has_constant_variance:
            return True
        if not rows.has_weights or cluster_indices is None:
            return rows.has_weights
        rows = as_random_access(rows)
        weights = rows.builder.weights
        assert weights is not None
        row_weights = select_indexed_rows(weights, rows.row_indices)
        last_weight_by_cluster = np.empty(cluster_indices.max(initial=0) + 1)
        last_weight_by_cluster[cluster_indices] = row_weights
        return not np.array_equal(last_weight_by_cluster[cluster_indices], row_weights)

    def compute_within_row_meat(self) -> FloatArray | None:
        """Compute Σ w²·v·zzᵀ, for weights w, within-row variation v and whitened regressors z."""
        solution = self.solution
        loss = solution.linear_predictor_loss
        if not loss.has_grouped_rows(solution.design_matrix.outcome_count):
            return None

        def accumulate_block(block: DesignBlock, meat: FloatArray) -> None:
            """Add one block's rows to `meat`."""
            squared_weights = block.weights**2 / (1.0 if block.counts is None else block.counts)
            variation = loss.compute_within_row_variation(solution.build_loss_inputs(block))
            accumulate_gram(solution.whiten_regressors(block), squared_weights * variation, block.segments, meat)

        shape = (solution.coefficient_count, solution.coefficient_count)
        return solution.design_matrix.reduce_blocks(accumulate_block, shape)[0]
