"""The sum over rows of a `ParametricLoss`, for a single group."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import NotEstimableError, format_list
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns.groups import select_indexed_rows
from confint._src.losses.base import ParametricLoss
from confint._src.losses.derivatives import SummedDerivatives
from confint._src.solvers.objective import Objective, ObjectiveEvaluation

_LARGE_SAMPLE_ROW_COUNT = 20_000
_WARM_START_ROWS_PER_PARAMETER = 1000
_MAX_REPRESENTATIVE_ROWS = 2_048
_MAX_FORMATTED_PARAMETERS = 6
_MIN_REPORTED_LOADING = 0.1  # relative to the largest loading


@dataclass(frozen=True, eq=False)
class ParametricObjective(Objective):
    """The weighted sum of the rows' losses or estimating equations, with K = 1.

    Attributes:
        design_matrix: The rows, whose outcomes are the variables of the loss.
        loss: The loss of one row, initialized for these rows.
        total_weight: The sum of weight * count, of shape (1,).
    """

    design_matrix: BlockSource
    loss: ParametricLoss
    total_weight: FloatArray

    def evaluate(self, coefficients: FloatArray) -> ObjectiveEvaluation:
        """Sum the loss and its derivatives in the parameters."""
        return self.evaluate_in_basis(coefficients, np.eye(coefficients.shape[1])[None])

    def evaluate_in_basis(self, coefficients: FloatArray, bases: FloatArray) -> ObjectiveEvaluation:
        """Differentiate each row along the basis, and sum over the rows in one pass."""
        sums = _sum_derivatives(self.design_matrix, self.loss, coefficients[0], bases[0])
        return ObjectiveEvaluation(
            value=None if self.loss.is_equations else np.array([sums.loss]),
            gradient=sums.score[None],
            hessian=sums.hessian[None],
            information=sums.information[None],
            gradient_covariance=sums.score_outer_product[None],
            value_magnitude=np.array([sums.absolute_loss_sum]),
            total_weight=self.total_weight,
            has_rank_one_hessians=np.array([not sums.dense_indicator]),
        )

    def select_subsample(self) -> Self | None:
        """Select a sixteenth of the rows, or return None if the sample is small."""
        min_row_count = max(_LARGE_SAMPLE_ROW_COUNT, _WARM_START_ROWS_PER_PARAMETER * len(self.loss.names))
        rows = self.design_matrix.subsample_for_warm_start(min_row_count)
        return None if rows is None else replace(self, design_matrix=rows, total_weight=rows.sum_weights())

    def format_coefficients(self, coefficients: FloatArray) -> str:
        """Format the first few parameters as "name = value"."""
        assignments = [f"{name} = {value:.4g}" for name, value in zip(self.loss.names, coefficients, strict=True)]
        return ", ".join(assignments[:_MAX_FORMATTED_PARAMETERS])

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return int(self.design_matrix.group_sizes[0])

    @property
    def is_large_sample(self) -> bool:
        """Whether a pass is costly enough to skip a check whose outcome the solver's last step implies."""
        return self.row_count > _LARGE_SAMPLE_ROW_COUNT


def _sum_derivatives(
    rows: BlockSource, loss: ParametricLoss, theta: FloatArray, basis: FloatArray
) -> SummedDerivatives:
    """Sum the loss at `theta`, and its derivatives along the columns of `basis`, over all rows."""

    def evaluate_block(block: DesignBlock) -> list[SummedDerivatives]:
        """Evaluate the sums for each slice of the block that the loss handles at once."""
        return [
            loss.evaluate_derivatives(theta, basis, block.outcomes[:, span]).sum_over_rows(block.weights[span])
            for span in loss.split_block(block)
        ]

    def evaluate_chunk(chunk: BlockSource) -> SummedDerivatives:
        """Evaluate the sums for one chunk of the data."""
        return _add_sums(sums for block_sums in chunk.map_blocks(evaluate_block) for sums in block_sums)

    return _add_sums(rows.map_chunks(evaluate_chunk))


def _add_sums(terms: Iterable[SummedDerivatives]) -> SummedDerivatives:
    """Add the sums field by field, in order."""
    return functools.reduce(lambda left, right: SummedDerivatives(*map(operator.add, left, right)), terms)


def build_unidentified_error(
    objective: ParametricObjective, loadings: FloatArray, theta: FloatArray
) -> NotEstimableError:
    """Build the error for a direction that the data do not identify, given each parameter's loading on it."""
    loss = objective.loss
    loadings = np.nan_to_num(np.abs(loadings), nan=1.0)
    threshold = _MIN_REPORTED_LOADING * loadings.max()
    names = format_list(name for name, loading in zip(loss.names, loadings, strict=True) if loading >= threshold)
    subject = "The equations barely change" if loss.is_equations else "The loss is flat"
    return NotEstimableError(
        f"{subject} along {names} at the last iterate ({objective.format_coefficients(theta)}), so there is no "
        "interval. These parameters may be redundant, may diverge to infinity, or may enter only through steps or "
        "corners. Fix or merge them, or try another start=."
    )


def select_representative_rows(rows: BlockSource, loss: ParametricLoss) -> FloatArray:
    """Select evenly spaced rows, together with the rows of the first variable's minimum and maximum.

    Returns:
        The values, of shape (variables, m), where m is at most the row count that the loss evaluates at once.
    """
    max_row_count = min(loss.block_size, _MAX_REPRESENTATIVE_ROWS)
    sampling_fraction = (max_row_count - 2) / int(rows.group_sizes[0])

    def select_indices(variable: FloatArray, count: int) -> IntArray:
        """Select `count` evenly spaced indices and those of the extremes of `variable`."""
        evenly_spaced = np.linspace(0, len(variable) - 1, min(len(variable), count)).astype(np.int64)
        return np.unique(np.r_[evenly_spaced, variable.argmin(), variable.argmax()])

    def sample_chunk(chunk: RandomAccessBlockSource) -> FloatArray:
        """Copy the selected rows of one chunk."""
        first_variable = select_indexed_rows(chunk.builder.outcomes[0], chunk.row_indices)
        selected = chunk.select_rows(select_indices(first_variable, round(sampling_fraction * len(first_variable))))
        return np.concatenate(list(selected.map_blocks(lambda block: block.outcomes.copy())), axis=1)

    values = np.concatenate(list(rows.map_chunks(sample_chunk)), axis=1)
    return values if values.shape[1] <= max_row_count else values[:, select_indices(values[0], max_row_count - 2)]
