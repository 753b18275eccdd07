"""The sum over blocks of a loss of the linear predictor eta.

Shapes use K for the number of groups and p for the number of coefficients.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.products import accumulate_newton_sums
from confint._src.kernels.sparse import SparseBlock, accumulate_sparse_gram
from confint._src.losses.base import LinearPredictorLoss
from confint._src.solvers.objective import Objective, ObjectiveEvaluation
from confint._src.solvers.solution import build_loss_inputs, evaluate_row_loss_terms

_MIN_WARM_START_ROWS = 50_000
_WARM_START_ROWS_PER_COEFFICIENT = 1000

# The columns that follow the gradient in the sums of `accumulate_newton_sums`.
_LOSS_COLUMN = -3
_WEIGHT_COLUMN = -2
_EIGHTH_POWER_COLUMN = -1


@dataclass(frozen=True, eq=False)
class LinearPredictorObjective(Objective):
    """The sum of weight * loss(x'coefficients + offset) in each group, in the coordinates of the blocks.

    Attributes:
        design_matrix: The design matrix and the outcomes.
        loss: The loss of one row.
        nuisance: The loss's nuisance parameters, which are held fixed, of shape (K, nuisance parameter count).
        eta_scale: The unit in which a change in eta is measured, of shape (K,); None for 1.
    """

    design_matrix: BlockSource
    loss: LinearPredictorLoss
    nuisance: FloatArray | None = None
    eta_scale: FloatArray | None = None

    def evaluate(self, coefficients: FloatArray) -> ObjectiveEvaluation:
        """Sum the loss and its derivatives in one pass."""
        return self._sum_blocks(coefficients, np.zeros(coefficients.shape))[0]

    def evaluate_after_step(
        self, coefficients: FloatArray, steps: FloatArray
    ) -> tuple[ObjectiveEvaluation, FloatArray]:
        """Also compute the 8-norm of the steps' changes in eta, which bounds the change in any row."""
        scaled_steps = steps if self.eta_scale is None else steps / self.eta_scale[:, None]
        evaluation, eighth_power_sums = self._sum_blocks(coefficients, scaled_steps)
        return evaluation, eighth_power_sums ** (1 / 8)

    def _sum_blocks(self, coefficients: FloatArray, steps: FloatArray) -> tuple[ObjectiveEvaluation, FloatArray]:
        """Compute the evaluation and the sum of (x'step)^8 in each group."""
        # A block function may be sent to another process, so it must not refer to `self`, which holds the data.
        loss = self.loss
        nuisance = self.nuisance
        is_sparse = self.design_matrix.is_sparse

        def accumulate_block(block: DesignBlock, sums: FloatArray, hessians: FloatArray) -> None:
            """Add one block to `sums` and `hessians`."""
            terms = evaluate_row_loss_terms(loss, build_loss_inputs(block, coefficients, nuisance))
            dense_hessians = np.zeros((len(sums), 0, 0)) if is_sparse else hessians
            accumulate_newton_sums(block.x, block.weights, terms, steps, block.segments, sums, dense_hessians)
            if is_sparse:
                accumulate_sparse_gram(SparseBlock.from_dense(block.x), terms[2], block.segments, hessians)

        p = coefficients.shape[1]
        sums, hessians = self.design_matrix.reduce_blocks(accumulate_block, (p + 3,), (p, p))
        evaluation = ObjectiveEvaluation(
            value=sums[:, _LOSS_COLUMN].copy(),
            gradient=sums[:, :p],
            hessian=hessians,
            total_weight=sums[:, _WEIGHT_COLUMN],
        )
        return evaluation, sums[:, _EIGHTH_POWER_COLUMN]

    def select_subsample(self) -> Self | None:
        """Select a sixteenth of the rows of a single large group, unless the loss is quadratic."""
        rows = self.design_matrix
        is_useful = not self.is_quadratic and rows.group_sizes[0] > _MIN_WARM_START_ROWS
        if select_strategy("newton_start", "subsample" if is_useful else "constant") == "constant":
            return None
        subsample = rows.subsample_for_warm_start(_WARM_START_ROWS_PER_COEFFICIENT * rows.coefficient_count)
        return None if subsample is None else replace(self, design_matrix=subsample)

    @property
    def is_convex(self) -> bool:
        """Always True, because the curvature of a `LinearPredictorLoss` is nonnegative."""
        return True

    @property
    def is_quadratic(self) -> bool:
        """Whether the loss is quadratic in eta."""
        return self.loss.is_quadratic
