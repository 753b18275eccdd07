"""The absorbed fixed effects of a solution."""

from dataclasses import dataclass, replace

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_builder import BlockBuilder, DesignBlockBuilder
from confint._src.blocks.design_block import DesignBlock
from confint._src.blocks.levels import DemeanedBlockBuilder, FixedEffectLevels
from confint._src.solvers.effects import LevelCoefficients

_MAX_REGRESSOR_LEVERAGE_FRACTION = 0.99  # keeps the approximate leverage for several factors below 1


@dataclass(frozen=True, eq=False)
class FixedEffectsFit:
    """The fitted fixed effects of a batch of groups.

    Attributes:
        levels: The level codes of the absorbed factors.
        level_coefficients: The level coefficients for each regressor, then for the outcome (for a likelihood, the
            working one).
        rank: The rank of the dummy variables in each group.
        is_rank_exact: Whether `rank` is exact rather than an upper bound.
        components: The connected component of each level of the first two factors.
        first_group_index: The index of this object's first group in the original batch.
    """

    levels: FixedEffectLevels
    level_coefficients: LevelCoefficients
    rank: FloatArray
    is_rank_exact: bool
    components: IntArray | None
    first_group_index: int = 0

    def select_group(self, group: int) -> "FixedEffectsFit":
        """Select one group."""
        return replace(self, rank=self.rank[group : group + 1], first_group_index=self.first_group_index + group)

    def compute_leverage(self, block: DesignBlock, curvature: FloatArray, regressor_leverage: FloatArray) -> FloatArray:
        """Compute each row's total leverage, which is exact for one factor or a balanced design.

        h = 1 - prod over factors of (1 - curvature / level weight) + regressor_leverage
        """
        complement = np.prod(
            1 - curvature / self.level_coefficients.weights[self.levels.codes[:, block.row_indices]], axis=0
        )
        if len(self.levels.factors) != 1:
            regressor_leverage = np.minimum(regressor_leverage, _MAX_REGRESSOR_LEVERAGE_FRACTION * complement)
        return np.asarray(1 - complement + regressor_leverage)

    def demean_new_rows(self, builder: DesignBlockBuilder) -> BlockBuilder:
        """Subtract the fixed effects from the regressors of new rows, and add the outcome's effects to the offset.

        The offset is NaN for levels that the fit did not use or did not connect.
        """
        frame = builder.frame
        effects = self.level_coefficients.values
        codes = self.levels.find_level_codes(frame, builder.row_indices, self.first_group_index)
        is_disconnected = False if self.components is None else self.components[codes[0]] != self.components[codes[1]]
        is_nonestimable = (codes < 0).any(axis=0) | is_disconnected
        offset = np.where(is_nonestimable, np.nan, effects[codes, builder.layout.column_count].sum(axis=0))
        if frame.offset is not None:
            offset = offset + frame.offset
        return DemeanedBlockBuilder(
            builder.replace_outcomes(offset=offset), codes.clip(0), effects, builder.layout.column_count
        )
