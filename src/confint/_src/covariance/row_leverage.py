"""Leverage adjustment of independent rows.

A row's Hessian has rank one, so leaving the row out only divides its score by 1 − leverage.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.blocks.design_block import DesignBlock, get_shared_ones
from confint._src.covariance.specification import CovarianceSpec
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import multiply_by_group_matrices
from confint._src.kernels.sparse import SparseBlock, compute_sparse_quadratic_forms, multiply_sparse_block
from confint._src.kernels.threads import get_thread_buffer
from confint._src.solvers.scores.base import ScoreProvider
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution

_MAX_SPARSE_FORM_LEVERAGE = 0.9  # above this the form cancels, and 1 − leverage would magnify its rounding error
_NEAR_UNIT_LEVERAGE = 0.999  # above this a block is checked for rows with leverage 1


class AdjustedRows(NamedTuple):
    """The leverage-adjusted quantities of one copy of each of a block's n rows, in the notation of `covariance.sums`.

    Attributes:
        z: The whitened regressors, (p, n). May be empty for a sparse block, which is always wide.
        nonzero_entries: The nonzero entries of a sparse block.
        t: cᵀz for each contrast c, (q, n).
        squared_norms: |z|², (n,).
        leverage: curvature·|z|², plus the leverage of absorbed factors.
        curvature: The second derivative of the loss in the linear predictor.
        a_factor: The factor in a = scale·t².
        squared_influence_factor: The factor in influence² = square·t².
        frequencies: The number of copies of each row.
        unit_leverage_curvature: The curvature of rows with leverage 1, and 0 for the others; None if there are no such
            rows.
    """

    z: FloatArray
    nonzero_entries: SparseBlock | None
    t: FloatArray
    squared_norms: FloatArray
    leverage: FloatArray
    curvature: FloatArray
    a_factor: FloatArray
    squared_influence_factor: FloatArray
    frequencies: FloatArray
    unit_leverage_curvature: FloatArray | None

    def compute_pair_weights(self, rows: IntArray | slice = slice(None)) -> FloatArray:
        """Compute the weight with which each row adds t²·zzᵀ to M, given that b = √(a·curvature)·z."""
        return self.frequencies[rows] * self.a_factor[rows] * self.curvature[rows]


@dataclass(frozen=True)
class RowLeverageAdjuster:
    """Applies a covariance's leverage adjustment to blocks of rows.

    Attributes:
        solution: The fitted model.
        covariance_spec: The covariance specification.
        contrasts: Whitened unit-length contrasts, (K, q, p).
        is_sparse: Whether blocks are processed through their nonzero entries.
        max_relative_leverage: If the exponent varies by row: each group's largest n·h / p, or NaN if unused, (K,).
    """

    solution: ModelSolution
    covariance_spec: CovarianceSpec
    contrasts: FloatArray
    is_sparse: bool
    max_relative_leverage: FloatArray | None = None

    @cached_property
    def provider(self) -> ScoreProvider:
        """The source of the rows' scores and Hessians."""
        return build_score_provider(self.solution)

    @cached_property
    def inverse_hessians(self) -> FloatArray:
        """The inverse Hessians, (K, p, p)."""
        return self.solution.whitening_matrix.swapaxes(1, 2) @ self.solution.whitening_matrix

    @cached_property
    def whitening_map(self) -> FloatArray:
        """The contribution of each design column to the whitened regressors, (K, p, p)."""
        return self.solution.whitening_matrix.swapaxes(1, 2).copy()

    @cached_property
    def contrast_map(self) -> FloatArray:
        """The contribution of each design column to cᵀz for each contrast c, (K, p, q)."""
        return self.whitening_map @ self.contrasts.swapaxes(1, 2)

    def compute_leverage(
        self, block: DesignBlock, entries: SparseBlock | None
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray]:
        """Compute each row's whitened regressors z, leverage, gradient, curvature and |z|².

        If `entries` is given, z may be empty.
        """
        if entries is None:
            z, gradient, curvature = self.provider.compute_rank_one_rows(block)
            squared_norms = compute_observation_dot_products(z, z)
        else:
            z = block.x[:0]
            gradient, curvature, _ = self.solution.compute_row_derivatives(block)
            squared_norms = np.empty(block.size)
            compute_sparse_quadratic_forms(self.inverse_hessians, entries, block.segments, squared_norms)
            if (squared_norms * curvature).max() > _MAX_SPARSE_FORM_LEVERAGE:
                z = self.compute_whitened_rows(block, entries)
                squared_norms = compute_observation_dot_products(z, z)
        if block.counts is not None:
            gradient = gradient / block.counts
            curvature = curvature / block.counts
        leverage = squared_norms * curvature
        if self.solution.fixed_effects is not None and (
            self.covariance_spec.leverage_exponent or self.covariance_spec.needs_traces
        ):
            leverage = self.solution.fixed_effects.compute_leverage(block, curvature, leverage)
        return z, leverage, gradient, curvature, squared_norms

    def _extract_entries(self, block: DesignBlock) -> SparseBlock | None:
        """Extract the block's nonzero entries, or return None if the design is dense."""
        return SparseBlock.from_dense(block.x) if self.is_sparse else None

    def compute_whitened_rows(self, block: DesignBlock, entries: SparseBlock) -> FloatArray:
        """Compute the whitened regressors of a sparse block, (p, n), in a thread-local buffer."""
        whitened_rows = get_thread_buffer("whitened", *block.x.shape)
        multiply_sparse_block(self.whitening_map, entries, block.segments, whitened_rows)
        return whitened_rows

    def project_on_contrasts(self, block: DesignBlock, z: FloatArray, entries: SparseBlock | None) -> FloatArray:
        """Compute t = cᵀz for each contrast c and row, (q, n), in a thread-local buffer."""
        t = get_thread_buffer("contrasts", self.contrasts.shape[1], block.size)
        if entries is None:
            multiply_by_group_matrices(self.contrasts, z, block.segments, t)
        else:
            multiply_sparse_block(self.contrast_map, entries, block.segments, t)
        return t

    def adjust_block(self, block: DesignBlock, needs_contrasts: bool = True) -> AdjustedRows:
        """Adjust the block's rows for leverage. Without `needs_contrasts`, t = cᵀz may be left empty.

        The squared score is divided by (1 − leverage)^(2·power), unless the estimator has an exponent for each row.
        """
        solution = self.solution
        entries = self._extract_entries(block)
        z, leverage, gradient, curvature, squared_norms = self.compute_leverage(block, entries)
        divisor = 1 - leverage
        squared_gradient = gradient * gradient
        unit_leverage_curvature = None
        if leverage.max() > _NEAR_UNIT_LEVERAGE:
            has_unit_leverage = divisor < block.expand_to_rows(solution.leverage_tolerance)
            if has_unit_leverage.any():
                unit_leverage_curvature = np.where(has_unit_leverage, curvature, 0.0)
                curvature = np.where(has_unit_leverage, 0.0, curvature)
                divisor[has_unit_leverage] = 1.0
                squared_gradient[has_unit_leverage] = 0.0
        if self.max_relative_leverage is not None:
            relative_leverage = leverage * block.expand_to_rows(solution.n / solution.parameter_count)
            divisor **= self.covariance_spec.estimator.compute_row_exponents(
                relative_leverage, block.expand_to_rows(self.max_relative_leverage)
            )
        elif self.covariance_spec.leverage_exponent == 1:
            divisor *= divisor
        needs_projection = needs_contrasts or unit_leverage_curvature is not None
        return AdjustedRows(
            z=z,
            nonzero_entries=entries,
            t=self.project_on_contrasts(block, z, entries) if needs_projection else z[:0],
            squared_norms=squared_norms,
            leverage=leverage,
            curvature=curvature,
            a_factor=curvature / divisor if self.covariance_spec.leverage_exponent else curvature,
            squared_influence_factor=squared_gradient / divisor
            if self.covariance_spec.leverage_exponent
            else squared_gradient,
            frequencies=get_shared_ones(block.size) if block.counts is None else block.counts,
            unit_leverage_curvature=unit_leverage_curvature,
        )

    def prepare_row_exponents(self) -> "RowLeverageAdjuster":
        """Return the adjuster with what the estimator needs for an exponent that varies by row, if it has one."""
        estimator = self.covariance_spec.estimator
        if not estimator.has_row_exponents:
            return self
        max_leverage = self._compute_max_leverage() if estimator.needs_max_leverage else np.nan
        return replace(self, max_relative_leverage=max_leverage * self.solution.n / self.solution.parameter_count)

    def _compute_max_leverage(self) -> FloatArray:
        """Compute the largest leverage of each group, (K,), in one pass."""

        def compute_segment_maxima(block: DesignBlock) -> tuple[IntArray, FloatArray]:
            """Return the group index and the maximum leverage of each segment."""
            leverage = self.compute_leverage(block, self._extract_entries(block))[1]
            return block.segments[:, 2], np.maximum.reduceat(leverage, block.segments[:, 0])

        max_leverage = np.zeros(len(self.contrasts))
        for group_indices, maxima in self.solution.design_matrix.map_blocks(compute_segment_maxima):
            max_leverage[group_indices] = np.maximum(max_leverage[group_indices], maxima)
        return max_leverage
