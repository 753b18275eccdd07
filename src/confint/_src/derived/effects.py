"""The contract for marginal effects: how a regression's prediction changes with each predictor, in each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from confint._src.base.arrays import FloatArray
from confint._src.blocks.design_block import DesignBlock
from confint._src.derived.changes import PredictorChange
from confint._src.formula.parser import Factor
from confint._src.frame.model_frame import ModelFrame
from confint._src.solvers.solution import ModelSolution


@dataclass(frozen=True)
class RowEffects(ABC):
    """The m marginal effects of a model with p coefficients, in each row.

    Attributes:
        frame: The model frame.
        solution: The solution of a single group.
    """

    frame: ModelFrame
    solution: ModelSolution

    @abstractmethod
    def __call__(self, block: DesignBlock, predictors: list[PredictorChange], effects: FloatArray) -> FloatArray:
        """Write the effects in a block's n rows to `effects`, (m, n). Return their weighted sum's Jacobian, (m, p)."""

    def restrict_to_estimable(self, jacobian: FloatArray, predictors: list[PredictorChange]) -> FloatArray:
        """Give NaN rows in `jacobian` to the effects that depend on aliased coefficients. By default there are none."""
        return jacobian

    def is_effect_absorbed(self, subject: str | Factor) -> bool:
        """Return whether fixed effects absorb some of the effect of `subject`. By default there are none."""
        return False
