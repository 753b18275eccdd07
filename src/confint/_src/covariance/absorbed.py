"""The leverage of absorbed factors.

A factor that is nested in the clusters has no leverage that matters. The others are expanded to dummies where that is
cheap, which gives exactly the regression with dummies. Otherwise their leverage is approximated.
"""

from dataclasses import dataclass, replace

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource, RandomAccessBlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.blocks.levels import (
    DemeanedBlockBuilder,
    DummyAugmentedBlockBuilder,
    FactorColumnNames,
    FixedEffectLevels,
)
from confint._src.columns.groups import compute_total_weights, factorize_pairs, select_indexed_rows
from confint._src.covariance.in_memory_aggregation import InMemoryClusterAggregator
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import TRACE_M, SandwichSums
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import accumulate_gram
from confint._src.solvers.effects import compute_fixed_effect_rank, fit_level_coefficients
from confint._src.solvers.preconditioning import Preconditioner
from confint._src.solvers.scores.base import HessianDetail, UnitScores
from confint._src.solvers.scores.linear import LinearPredictorScores
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution, WeightedRowDerivatives

_ALWAYS_EXPANDED_LEVELS = 40  # up to this many levels are expanded whatever the row count
MAX_EXPANDED_LEVELS = 500  # the most levels that are ever expanded
_MAX_EXPANSION_WORK = 2.5e9  # rows × columns²
_HIGH_LEVERAGE = 0.3  # a unit with less leverage than this, excluding the effects, determines no direction by itself
_MIN_SUBSAMPLED_ROWS = 500_000
_SUBSAMPLE_COUNT = 128  # a power of two
_UNIT_BIT_MASK = 7  # the bits of a subsample's index that always come from the unit
_SAMPLED_LEVEL_COUNTS = range(256, 2048)  # of a second factor: fewer are cheap, and more are solved iteratively
_RUN_LENGTH = 64  # adjacent rows that enter a subsample together, as they often share levels
_ZERO_EIGENVALUE = 1e-10
_MIN_EXPANDED_LEVERAGE_TOLERANCE = 1e-8


def is_dummy_expansion_cheap(level_count: int, solution: ModelSolution) -> bool:
    """Return whether expanding `level_count` absorbed levels to dummy columns is affordable."""
    work = solution.design_matrix.group_sizes[0] * float(level_count + solution.coefficient_count) ** 2
    return level_count <= _ALWAYS_EXPANDED_LEVELS or (
        level_count <= select_strategy("max_expanded_levels", MAX_EXPANDED_LEVELS) and work <= _MAX_EXPANSION_WORK
    )


@dataclass(frozen=True)
class FixedEffectLeveragePlan:
    """How the leverage of one group's absorbed factors is restored.

    Attributes:
        solution: The solution of a single group.
        cluster_codes: The cluster code of each row, or None for independent rows.
        nested_factors: The factors that are treated as nested in the clusters.
        non_nested_factors: The other factors.
        is_exact: Whether expanding those other factors to dummies is affordable and gives the exact leverage.
    """

    solution: ModelSolution
    cluster_codes: IntArray | None
    nested_factors: list[FactorColumnNames]
    non_nested_factors: list[FactorColumnNames]
    is_exact: bool

    @staticmethod
    def from_solution(
        solution: ModelSolution, spec: CovarianceSpec, clusters: IntArray | None
    ) -> "FixedEffectLeveragePlan":
        """Classify the absorbed factors as nested or crossed, and decide whether to expand the crossed ones."""
        assert solution.fixed_effects is not None
        levels = solution.fixed_effects.levels
        rows = as_random_access(solution.design_matrix)
        nested = [] if clusters is None else levels.find_nested_factors(clusters, rows.row_indices)
        first_group = solution.fixed_effects.first_group_index
        level_counts = {factor: int(levels.count_levels(factor, first_group, 1)[0]) for factor in levels.factors}

        def is_cheap(factors: list[FactorColumnNames]) -> bool:
            """Return whether expanding all of `factors` is affordable."""
            return is_dummy_expansion_cheap(sum(level_counts[factor] for factor in factors), solution)

        # CR2 takes a square root of the residuals' covariance, in which a nested factor counts if precisions differ.
        is_unequal_cr2 = spec.estimator.uses_precisions and build_score_provider(solution).has_unequal_precisions(None)
        if is_unequal_cr2 and is_cheap(levels.factors):
            nested = []
        crossed = [factor for factor in levels.factors if factor not in nested]
        is_exact = is_cheap(crossed) and not (is_unequal_cr2 and nested)
        return FixedEffectLeveragePlan(
            solution=solution,
            cluster_codes=clusters,
            nested_factors=nested,
            non_nested_factors=crossed,
            is_exact=is_exact,
        )

    def expand_to_dummies(self, contrasts: FloatArray) -> tuple[ModelSolution, FloatArray]:
        """Return the solution with dummies for the crossed factors, and whitened `contrasts`, (..., p), for it."""
        solution = self._build_dummy_solution()
        dummy_count = solution.coefficient_count - self.solution.coefficient_count
        return solution, np.concatenate([np.zeros((*contrasts.shape[:-1], dummy_count)), contrasts], axis=-1)

    def _build_dummy_solution(self) -> ModelSolution:
        """Build the solution whose first columns are the crossed factors' dummies, demeaned by the nested factors."""
        solution = replace(self.solution, fixed_effects=None)
        rows = as_random_access(self.solution.design_matrix)
        if not self.non_nested_factors:
            return solution
        levels = FixedEffectLevels.from_design_matrix(rows, self.non_nested_factors, zeroed=False)
        dummy_count = int(levels.factor_offsets[-1])
        column_count = dummy_count + solution.coefficient_count
        builder: DummyAugmentedBlockBuilder | DemeanedBlockBuilder = DummyAugmentedBlockBuilder(rows.builder, levels)
        precisions = _get_precisions(rows)
        weighted_builder: DummyAugmentedBlockBuilder | DemeanedBlockBuilder = DummyAugmentedBlockBuilder(
            rows.builder.replace_outcomes(weights=precisions), levels
        )
        total_weights = compute_total_weights(precisions, rows.builder.counts, rows.row_indices)
        level_weights = sum(
            np.bincount(select_indexed_rows(codes, rows.row_indices), total_weights, dummy_count)
            for codes in levels.codes
        )
        if self.nested_factors:
            nested_levels = FixedEffectLevels.from_design_matrix(rows, self.nested_factors, zeroed=False)
            effects = fit_level_coefficients(
                RandomAccessBlockSource.from_builder(weighted_builder, rows.row_indices), nested_levels, dummy_count
            ).values
            builder = DemeanedBlockBuilder(builder, nested_levels.codes, effects, dummy_count)
            weighted_builder = DemeanedBlockBuilder(weighted_builder, nested_levels.codes, effects, dummy_count)

        scales = np.asarray(level_weights) ** -0.5
        scaled_gram = _compute_gram(
            RandomAccessBlockSource.from_builder(weighted_builder, rows.row_indices), dummy_count
        ) * np.outer(scales, scales)
        eigenvalues, eigenvectors = np.linalg.eigh(scaled_gram)
        is_unaliased = eigenvalues > _ZERO_EIGENVALUE
        inverse_roots = np.where(is_unaliased, np.abs(eigenvalues), np.inf) ** -0.5
        whitening, bases = np.zeros((2, 1, column_count, column_count))
        whitening[0, :dummy_count, :dummy_count] = (eigenvectors * inverse_roots).T * scales
        whitening[:, dummy_count:, dummy_count:] = solution.whitening_matrix
        bases[0] = np.eye(column_count)
        bases[:, dummy_count:, dummy_count:] = np.eye(solution.coefficient_count) if rows.bases is None else rows.bases
        return replace(
            solution,
            attached_design_matrix=replace(
                RandomAccessBlockSource.from_builder(builder, rows.row_indices),
                bases=None if rows.bases is None else bases,
            ),
            preconditioner=Preconditioner(
                np.zeros((1, column_count)),
                np.zeros(1),
                np.c_[is_unaliased[None], solution.preconditioner.is_unaliased],
            ),
            working_coefficients=np.pad(solution.working_coefficients, [(0, 0), (dummy_count, 0)]),
            term_coefficients=np.pad(solution.term_coefficients, [(0, 0), (dummy_count, 0)]),
            whitening_matrix=whitening,
            leverage_tolerance=np.maximum(solution.leverage_tolerance, _MIN_EXPANDED_LEVERAGE_TOLERANCE),
        )

    def rules_out_high_leverage(self, contrasts: FloatArray, sums: SandwichSums) -> bool:
        """Return whether the sums of `contrasts` show that no cluster has high leverage, using |H_g·c|² ≤ |b_g|²."""
        if self.cluster_codes is None or not sums.satterthwaite_sums.any():
            return False
        min_eigenvalue = np.linalg.eigvalsh(contrasts[0].T @ contrasts[0])[0]
        return bool(
            sums.satterthwaite_sums[0, TRACE_M].sum() + sums.unit_leverage_share.sum()
            < _HIGH_LEVERAGE**2 * min_eigenvalue
        )

    def compute_absorbed_variance_form(self) -> FloatArray:
        """Compute the (p, p) matrix A of the variance that the crossed effects remove from the cluster scores.

        For a unit contrast c, cᵀAc is approximately the fraction of its variance that is removed. A sums, over the
        levels, what the level's mean removes from each cluster that the level intersects.
        """
        solution = self.solution
        rows = as_random_access(solution.design_matrix)
        assert solution.fixed_effects is not None
        assert self.cluster_codes is not None
        levels = solution.fixed_effects.levels
        level_weights = solution.fixed_effects.level_coefficients.weights
        form = np.zeros((solution.coefficient_count, solution.coefficient_count))
        for factor in self.non_nested_factors:
            factor_codes = levels.codes[levels.factors.index(factor)]
            pair_codes, pair_levels, _ = factorize_pairs(
                select_indexed_rows(factor_codes, rows.row_indices),
                select_indexed_rows(self.cluster_codes, rows.row_indices),
            )
            aggregator = InMemoryClusterAggregator(
                provider=_CurvatureWeightedRegressors(solution),
                row_cluster_indices=pair_codes,
                group_indices=np.zeros(len(pair_levels), np.int64),
                cluster_ids=pair_levels,
                hessian_detail=HessianDetail.NONE,
            )

            def sum_outer_products(chunk: UnitScores, pair_levels: IntArray = pair_levels) -> FloatArray:
                """Sum the outer products of (level, cluster) sums, each divided by its level's weight."""
                return np.asarray(chunk.scores.T / level_weights[pair_levels[chunk.cluster_indices]] @ chunk.scores)

            form += sum(aggregator.map_chunks(sum_outer_products))
        return form


def find_single_unit_directions(solution: ModelSolution, clusters: IntArray | None) -> FloatArray:
    """Find the whitened directions that a single row or cluster determines in the model with dummies.

    Demeaning spreads a unit's column over the other rows of its levels, which hides its unit leverage. So the columns
    are demeaned again without each unit of high leverage, and the null space of their Gram matrix is collected.

    Returns:
        For each group, a matrix that is zero exactly on the other directions, of shape (groups, p, p).
    """
    assert solution.fixed_effects is not None
    rows = as_random_access(solution.design_matrix)
    levels = solution.fixed_effects.levels
    projections = np.zeros((rows.group_count, solution.coefficient_count, solution.coefficient_count))
    if clusters is not None and len(levels.find_nested_factors(clusters, rows.row_indices)) == len(levels.factors):
        return projections  # demeaning stays within the clusters, and hides nothing
    unit_codes = np.arange(rows.builder.size) if clusters is None else clusters
    if _has_two_identifying_subsamples(solution, unit_codes if clusters is not None else unit_codes // _RUN_LENGTH):
        return projections
    for group_index, unit in _find_high_leverage_units(solution, clusters):
        projections[group_index] += _project_on_null_space(solution, group_index, is_dropped=unit_codes == unit)
    return projections


def _project_on_null_space(solution: ModelSolution, group_index: int, is_dropped: BoolArray) -> FloatArray:
    """Compute the projection on the whitened directions that one group's other rows leave undetermined."""
    assert solution.fixed_effects is not None
    rows = as_random_access(solution.design_matrix)
    weighted = replace(
        rows.select_group(group_index), builder=rows.builder.replace_outcomes(weights=_get_precisions(rows))
    )
    other_rows = weighted.drop_rows(lambda _: is_dropped)
    gram = np.zeros((rows.coefficient_count, rows.coefficient_count))
    if other_rows.group_sizes.any():
        levels = FixedEffectLevels.from_design_matrix(other_rows, solution.fixed_effects.levels.factors)
        effects = fit_level_coefficients(replace(other_rows, bases=None), levels, rows.coefficient_count).values
        demeaned = DemeanedBlockBuilder(other_rows.builder, levels.codes, effects, rows.coefficient_count)
        gram = _compute_gram(replace(other_rows, builder=demeaned), rows.coefficient_count)
    whitening = solution.whitening_matrix[group_index]
    eigenvalues, eigenvectors = np.linalg.eigh(whitening @ gram @ whitening.T)
    return np.asarray((eigenvectors * (eigenvalues < _ZERO_EIGENVALUE)) @ eigenvectors.T)


def _has_two_identifying_subsamples(solution: ModelSolution, unit_codes: IntArray) -> bool:
    """Return whether two small, disjoint sets of units each determine every term, so that no unit is indispensable.

    For a large fit, this saves the pass that finds the leverages, which adds 40% to the time of CR1.
    """
    if solution.design_matrix.group_count > 1 or solution.n[0] < _MIN_SUBSAMPLED_ROWS:
        return False
    assert solution.fixed_effects is not None
    levels = solution.fixed_effects.levels
    subsample_indices = unit_codes & (_SUBSAMPLE_COUNT - 1)
    if len(levels.keys) > 1 and len(levels.keys[1]) in _SAMPLED_LEVEL_COUNTS:
        # The effects' equations are as large as the second factor, so take more units and only some of its levels.
        subsample_indices &= _UNIT_BIT_MASK
        subsample_indices |= levels.codes[1] & (_SUBSAMPLE_COUNT - 1 - _UNIT_BIT_MASK)
    projections = (_project_on_null_space(solution, 0, is_dropped=subsample_indices != index) for index in range(2))
    aliased_count = solution.coefficient_count - solution.rank[0]
    return all(round(np.trace(projection)) == aliased_count for projection in projections)


def _find_high_leverage_units(solution: ModelSolution, clusters: IntArray | None) -> list[tuple[int, int]]:
    """List the (group index, row index or cluster code) of each unit whose leverage exceeds `_HIGH_LEVERAGE`."""
    rows = as_random_access(solution.design_matrix)

    def compute_row_leverage(block: DesignBlock) -> FloatArray:
        """Compute the leverage of each row of `block`; without clusters, 0 for a row with several copies."""
        whitened_rows = solution.whiten_regressors(block)
        is_unit = True if clusters is not None or block.counts is None else block.counts == 1
        return np.asarray(
            compute_observation_dot_products(whitened_rows, whitened_rows)
            * solution.compute_row_derivatives(block).curvature
            * is_unit
        )

    row_leverage = select_indexed_rows(rows.collect_column(compute_row_leverage), rows.row_indices)
    if clusters is None:
        indices = np.flatnonzero(row_leverage > _HIGH_LEVERAGE)
        group_indices = np.zeros_like(indices) if rows.group_codes is None else rows.group_codes[indices]
        row_indices = indices if rows.row_indices is None else rows.row_indices[indices]
        return list(zip(group_indices.tolist(), row_indices.tolist(), strict=True))

    # A cluster's leverage is the largest eigenvalue of its whitened Hessian, whose trace is the sum over its rows.
    aggregator = InMemoryClusterAggregator.from_solution(solution, clusters)
    if np.bincount(aggregator.row_cluster_indices, row_leverage).max() <= _HIGH_LEVERAGE:
        return []

    def select_high_leverage(chunk: UnitScores) -> IntArray:
        """Return the indices of the high-leverage clusters in `chunk`."""
        assert chunk.hessian_factors is not None
        candidates = np.flatnonzero((chunk.hessian_factors**2).sum(axis=(1, 2)) > _HIGH_LEVERAGE)
        leverages = np.linalg.svd(chunk.hessian_factors[candidates], compute_uv=False)[:, 0] ** 2
        return np.asarray(chunk.cluster_indices[candidates[leverages > _HIGH_LEVERAGE]])

    indices = np.concatenate(list(aggregator.map_chunks(select_high_leverage)))
    return list(zip(aggregator.group_indices[indices].tolist(), aggregator.cluster_ids[indices].tolist(), strict=True))


class _CurvatureWeightedRegressors(LinearPredictorScores):
    """Provides curvature·x in place of the scores, so that an aggregator sums that."""

    def compute_row_derivatives(self, block: DesignBlock) -> WeightedRowDerivatives:
        """Compute the derivatives, with the gradient replaced by the curvature."""
        derivatives = super().compute_row_derivatives(block)
        return derivatives._replace(gradient=derivatives.curvature)


def _compute_gram(rows: BlockSource, column_count: int) -> FloatArray:
    """Compute XᵀWX for the first `column_count` columns of a single group."""

    def accumulate_block(block: DesignBlock, gram: FloatArray) -> None:
        """Add one block's rows to `gram`."""
        accumulate_gram(block.x[:column_count], block.weights, block.segments, gram)

    return np.asarray(rows.reduce_blocks(accumulate_block, (column_count, column_count))[0][0])


def _get_precisions(rows: RandomAccessBlockSource) -> FloatArray | None:
    """Return the rows' precisions if they are set, and otherwise their weights."""
    return rows.builder.weights if rows.builder.absorption_weights is None else rows.builder.absorption_weights


def compute_nested_rank(solution: ModelSolution, cluster_dimensions: list[IntArray]) -> FloatArray:
    """Compute the rank that CR1 does not count, (K,): that of the factors nested in any dimension, minus 1.

    The 1 is the constant, which CR1 does count.
    """
    assert solution.fixed_effects is not None
    levels = solution.fixed_effects.levels
    rows = as_random_access(solution.design_matrix)
    nested = list(
        dict.fromkeys(
            factor
            for clusters in cluster_dimensions
            for factor in levels.find_nested_factors(clusters, rows.row_indices)
        )
    )
    if len(nested) == len(levels.factors):
        return solution.fixed_effects.rank - 1
    if len(nested) > 1:
        return (
            compute_fixed_effect_rank(
                FixedEffectLevels.from_design_matrix(rows, nested), rows.row_indices, rows.group_count
            )[0]
            - 1
        )
    if not nested:
        return np.zeros(rows.group_count)
    return (
        levels.count_levels(nested[0], solution.fixed_effects.first_group_index, rows.group_count).astype(np.float64)
        - 1
    )
