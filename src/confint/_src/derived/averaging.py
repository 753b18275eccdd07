"""Average marginal effects, and the influence of each independent unit on them.

A unit influences an average in two ways: directly, through its rows' effects, and indirectly, by moving the
coefficients. The two are correlated unless the model's mean is correctly specified. Shapes use m for the number of
effects and p for the number of coefficients.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import RandomAccessBlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock, get_shared_ones
from confint._src.columns import layout
from confint._src.columns.groups import factorize_codes, select_indexed_rows
from confint._src.derived.changes import PredictorChange
from confint._src.derived.effects import RowEffects
from confint._src.kernels.columns import ALL_ROWS_INDEX
from confint._src.kernels.levels import accumulate_level_sums, allocate_level_table
from confint._src.kernels.threads import get_thread_buffer, serial_blas
from confint._src.solvers.scores.selection import build_score_provider

_MIN_RELATIVE_VARIANCE = 1e-12  # relative to its uncentred terms; below this an effect counts as constant
# Threads contend for the GIL after each of a block's many NumPy calls, so the blocks are longer than usual.
_BLOCK_SIZE_FACTOR = 3


class SamplingPartition(NamedTuple):
    """One cluster partition, like a `ClusterPartition`.

    Attributes:
        cluster_codes: The cluster code of each row. If None, each copy of a row is a unit.
        is_shared: Whether other groups have the same units.
        sign: The sign in multiway inclusion-exclusion.
        is_one_way: Whether this is one cluster dimension, rather than an intersection.
    """

    cluster_codes: IntArray | None
    is_shared: bool
    sign: int = 1
    is_one_way: bool = True


class EffectInfluence(NamedTuple):
    """The units' influence under one cluster partition: m columns of direct influence, then m of indirect influence.

    Attributes:
        cross_products: The cross-products of the influence values, (2m, 2m).
        unit_count: The number of independent units.
        cluster_ids: The cluster codes, (G,). Empty unless other groups have the same clusters and some effect varies.
        values: The influence values of those clusters, (G, 2m).
    """

    cross_products: FloatArray
    unit_count: int
    cluster_ids: IntArray
    values: FloatArray

    @staticmethod
    def from_cross_products(cross_products: FloatArray, unit_count: int) -> "EffectInfluence":
        """Build a record without per-cluster values."""
        return EffectInfluence(cross_products, unit_count, np.zeros(0, np.int64), np.zeros((0, len(cross_products))))

    @property
    def has_variation(self) -> bool:
        """Whether any effect differs between the rows."""
        return bool(self.cross_products[: len(self.cross_products) // 2].any())


class AverageEffects(NamedTuple):
    """The average effects of one group."""

    estimates: FloatArray  # (m,)
    jacobian: FloatArray  # with respect to the coefficients, (m, p)
    partition_influences: list[EffectInfluence]  # one for each cluster partition

    @staticmethod
    def build_missing_effects(effect_count: int, coefficient_count: int, partition_count: int) -> "AverageEffects":
        """Build the NaN result of a group that has no fit."""
        zero_influence = EffectInfluence.from_cross_products(np.zeros((2 * effect_count, 2 * effect_count)), 0)
        return AverageEffects(
            estimates=np.full(effect_count, np.nan),
            jacobian=np.zeros((effect_count, coefficient_count)),
            partition_influences=[zero_influence] * partition_count,
        )


class _UnitSumAccumulator:
    """Accumulates each unit's sums of some variables, of which the weight is the first.

    Attributes:
        partition: The cluster partition.
        unit_codes: The unit code of each row, or None for independent rows that no other group shares.
        group_unit_codes: The sorted unit codes of this group, or None in the same case.
        sums: The sums, (units, variables); or, in that case, only their cross-products, (variables, variables).
    """

    def __init__(self, partition: SamplingPartition, rows: RandomAccessBlockSource, variable_count: int) -> None:
        """Allocate zero sums for the units of `rows`."""
        self.partition = partition
        has_shared_rows = partition.cluster_codes is None and partition.is_shared
        self.unit_codes = np.arange(rows.builder.size) if has_shared_rows else partition.cluster_codes
        self.group_unit_codes = (
            None
            if self.unit_codes is None
            else factorize_codes(select_indexed_rows(self.unit_codes, rows.row_indices))[1]
        )
        self.sums = np.zeros(
            (variable_count if self.group_unit_codes is None else len(self.group_unit_codes), variable_count)
        )

    def reduce_block(self, block: DesignBlock, variables: FloatArray) -> tuple[IntArray | slice, FloatArray]:
        """Reduce a block's `variables`, (variables, rows), to row indices of `sums` and the increments for them."""
        if self.partition.cluster_codes is None and block.counts is not None:
            variables = variables / np.sqrt(block.counts)
        if self.unit_codes is None or self.group_unit_codes is None:
            return slice(None), variables @ variables.T
        codes, unit_codes = factorize_codes(self.unit_codes[block.row_selector])
        sums = allocate_level_table(len(unit_codes), len(variables))
        accumulate_level_sums(variables, get_shared_ones(block.size), codes[None], ALL_ROWS_INDEX, 0, sums)
        return np.searchsorted(self.group_unit_codes, unit_codes), sums[:, : len(variables)]

    def compute_influence(self, mapping: FloatArray, row_count: int) -> EffectInfluence:
        """Convert the sums to influence values by the linear `mapping`, (2m, variables).

        Direct influence is scaled by √(G / (G − 1)) for G units, and is zero for an effect that is constant.
        """
        # Values are not finite where there is no estimate.
        mapping = np.nan_to_num(mapping, copy=False, nan=0.0, posinf=0.0, neginf=0.0)
        sums = np.nan_to_num(self.sums, copy=False, nan=0.0, posinf=0.0, neginf=0.0)
        effect_count = len(mapping) // 2
        gram = sums if self.group_unit_codes is None else sums.T @ sums
        unit_count = row_count if self.partition.cluster_codes is None else int(np.count_nonzero(sums[:, 0]))
        direct_mapping = mapping[:effect_count]
        centred_squares = ((direct_mapping @ gram) * direct_mapping).sum(axis=1)
        is_varying = centred_squares > _MIN_RELATIVE_VARIANCE * (gram.diagonal() * direct_mapping**2).sum(axis=1)
        direct_scales = is_varying * np.sqrt(unit_count / max(unit_count - 1, 1))
        mapping = mapping * np.r_[direct_scales, np.ones(effect_count)][:, None]
        influence = EffectInfluence.from_cross_products(mapping @ gram @ mapping.T, unit_count)
        if self.group_unit_codes is None or not (self.partition.is_shared and influence.has_variation):
            return influence
        return influence._replace(cluster_ids=self.group_unit_codes, values=sums @ mapping.T)


def compute_average_effects(
    model: RowEffects,
    predictors: list[PredictorChange],
    partitions: Sequence[SamplingPartition],
) -> AverageEffects:
    """Average the effects of `predictors` over one group's rows, with the units' influence under each partition."""
    solution = model.solution
    effect_count = sum(len(change.names) for change in predictors)
    score_start = 1 + effect_count  # the variables are the weight, the effects and the scores
    variable_count = score_start + solution.coefficient_count
    accumulators = [
        _UnitSumAccumulator(partition, as_random_access(solution.design_matrix), variable_count)
        for partition in partitions
    ]

    def reduce_block(block: DesignBlock) -> tuple[FloatArray, FloatArray, list[tuple[IntArray | slice, FloatArray]]]:
        """Return one block's weighted sums, summed Jacobian and increments for the accumulators."""
        variables = get_thread_buffer("effects", variable_count, block.size)
        block_jacobian = model(block, predictors, variables[1:score_start])
        variables[0] = 1.0
        block_sums = variables[:score_start] @ block.weights
        if accumulators:
            if solution.design_matrix.is_weighted:
                variables[:score_start] *= block.weights
            variables[score_start:] = build_score_provider(solution).compute_row_scores(
                solution.design_matrix.transform_block(block)
            )
        return block_sums, block_jacobian, [accumulator.reduce_block(block, variables) for accumulator in accumulators]

    weighted_sums = np.zeros(score_start)
    jacobian = np.zeros((effect_count, solution.coefficient_count))
    rows = replace(as_random_access(solution.design_matrix), centers=None, bases=None)
    rows = rows.replace_schedule(
        layout.build_sequential_schedule(rows.row_indices, rows.builder.size, _BLOCK_SIZE_FACTOR * rows.block_size)
    )
    with serial_blas():
        for block_sums, block_jacobian, increments in rows.map_blocks(reduce_block):
            weighted_sums = weighted_sums + block_sums
            jacobian = jacobian + block_jacobian
            for accumulator, (indices, increment) in zip(accumulators, increments, strict=True):
                accumulator.sums[indices] += increment

    total_weight = weighted_sums[0]
    means = weighted_sums[1:] / total_weight
    jacobian = model.restrict_to_estimable(jacobian / total_weight, predictors)
    mapping = np.zeros((2 * effect_count, variable_count))
    mapping[:effect_count, :score_start] = np.c_[-means, np.eye(effect_count)] / total_weight
    mapping[effect_count:, score_start:] = -jacobian @ solution.whitened_term_contrasts[0]
    influences = [accumulator.compute_influence(mapping, int(solution.n[0])) for accumulator in accumulators]
    return AverageEffects(estimates=means, jacobian=jacobian, partition_influences=influences)
