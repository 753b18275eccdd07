"""The scores and Hessians of a solution's rows and clusters, which are all that a covariance sees of a model.

A `ScoreProvider` is the `estfun` of R's sandwich package, and the solution's whitening matrix is its `bread`. Values
are in whitened coordinates, where the summed Hessian is the identity. So leaving a unit out moves a contrast c by about
cᵀ·score.

Shapes use p for the number of coefficients, m for the rows of a block and G for the units of a chunk.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock, get_shared_ones
from confint._src.solvers.solution import ModelSolution


class HessianDetail(IntEnum):
    """How much of each unit's Hessian a pass needs."""

    NONE = 0
    FACTORS = 1  # any U for which the Hessian is UᵀU
    OBSERVATIONS = 2  # a U with one row for each observation, with their residuals and precisions


class UnitScores(NamedTuple):
    """The whitened scores and Hessians of a chunk of G independent units, which are clusters or rows.

    Attributes:
        cluster_indices: The indices of the units, (G,).
        scores: (G, p).
        hessian_factors: U such that the unit's Hessian is UᵀU, (G, r, p), with r small where possible.
        residuals: If U has a row for each observation, the values for which the score is Uᵀ·residuals, (G, r).
        precisions: In the same case, each observation's weight divided by its response's variance, (G, r).
        multiplicities: The number of identical units that each represents, or None for one.
        jacobians: For estimating equations: see `RowDerivatives.factor_jacobians`.
    """

    cluster_indices: IntArray
    scores: FloatArray
    hessian_factors: FloatArray | None = None
    residuals: FloatArray | None = None
    precisions: FloatArray | None = None
    multiplicities: FloatArray | None = None
    jacobians: tuple[FloatArray, FloatArray | None] | None = None

    @property
    def copy_counts(self) -> FloatArray:
        """The number of identical units that each represents, (G,)."""
        return get_shared_ones(len(self.cluster_indices)) if self.multiplicities is None else self.multiplicities


@dataclass(frozen=True, eq=False)
class ScoreProvider(ABC):
    """The scores and Hessians of a solution, for single rows and summed over clusters.

    Sums may be in any coordinates that suit the provider, because only `whiten_sums` interprets them. A model with
    another kind of loss lists its provider in `selection.SCORE_PROVIDERS`.
    """

    solution: ModelSolution

    @abstractmethod
    def compute_row_scores(self, block: DesignBlock) -> FloatArray:
        """Compute the whitened, weighted scores of a block's rows, (p, m). The result may be a thread-local buffer."""

    @abstractmethod
    def factor_row_scores(self, block: DesignBlock) -> tuple[FloatArray, FloatArray]:
        """Return vectors, (p, m), and multipliers, (m,), whose products are the scores that `sum_segments` adds."""

    @abstractmethod
    def sum_segments(self, rows: BlockSource, detail: HessianDetail) -> list[FloatArray]:
        """Sum the scores, (G, p), and the Hessians, (G, p, p) or (G, 0), of each unit in the schedule of `rows`."""

    @abstractmethod
    def whiten_sums(
        self, indices: IntArray, group_indices: IntArray, sums: list[FloatArray], detail: HessianDetail
    ) -> UnitScores:
        """Build a chunk from the `sums` of the units at `indices`, which lie in the groups at `group_indices`."""

    @property
    def sum_to_zero(self) -> bool:
        """Whether the scores sum to zero at the estimate."""
        return self.solution.loss.scores_sum_to_zero

    @property
    def has_clipped_hessians(self) -> bool:
        """Whether the factors omit negative eigenvalues, so that their Hessians add up to more than the identity."""
        return False

    @property
    def has_rank_one_hessians(self) -> bool:
        """Whether `compute_rank_one_rows` is available. If not, `generate_row_units` is."""
        return False

    def compute_rank_one_rows(self, block: DesignBlock) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute z, (p, m), and g and h, (m,), for which a row's whitened score is g·z and its Hessian is h·zzᵀ."""
        raise NotImplementedError

    def generate_row_units(self, block: DesignBlock, detail: HessianDetail) -> Iterator[UnitScores]:
        """Yield chunks in which each row of `block` is one unit."""
        raise NotImplementedError

    def get_row_limit(self, detail: HessianDetail) -> float:
        """Return the cluster size below which `stack_rows` is better than summing first, or 0 if it never is."""
        return 0

    def stack_rows(self, indices: IntArray, rows: BlockSource, detail: HessianDetail) -> UnitScores:
        """Build a chunk from the `rows` of equally sized clusters, with one factor row for each observation."""
        raise NotImplementedError

    def has_unequal_precisions(self, cluster_indices: IntArray | None) -> bool:
        """Return whether observations differ in precision within a cluster, or may if `cluster_indices` is None."""
        return False

    def compute_within_row_meat(self) -> FloatArray | None:
        """Compute the part of the meat, (K, p, p), that grouping observations into rows hides; else None."""
        return None


def get_sum_shapes(solution: ModelSolution, detail: HessianDetail) -> list[tuple[int, ...]]:
    """Return the shapes of one unit's summed score and Hessian."""
    coefficient_count = solution.coefficient_count
    return [(coefficient_count,), (coefficient_count, coefficient_count) if detail else (0,)]


def select_group_values(group_values: FloatArray, group_indices: IntArray) -> FloatArray:
    """Select the entry of `group_values` for each unit, or the only entry if there is one group."""
    return group_values[0] if len(group_values) == 1 else group_values[group_indices]


def multiply_stacked(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute left @ right for a stack of matrices `left`, as a single product if `right` is one shared matrix."""
    if right.ndim == 3:
        return left @ right
    return (left.reshape(-1, left.shape[2]) @ right).reshape(*left.shape[:2], -1)
