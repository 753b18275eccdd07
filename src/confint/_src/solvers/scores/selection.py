"""The choice of score provider for a solution."""

from functools import cache

from confint._src.losses.base import LinearPredictorLoss, Loss, ParametricLoss
from confint._src.solvers.scores.base import ScoreProvider
from confint._src.solvers.scores.linear import LinearPredictorScores
from confint._src.solvers.scores.parametric import ParametricScores
from confint._src.solvers.solution import ModelSolution

# The provider for each kind of loss. A loss uses the entry of its nearest base class.
SCORE_PROVIDERS: dict[type[Loss], type[ScoreProvider]] = {
    LinearPredictorLoss: LinearPredictorScores,
    ParametricLoss: ParametricScores,
}


@cache
def _select_provider_class(loss_class: type) -> type[ScoreProvider]:
    """Select the entry of `SCORE_PROVIDERS` for `loss_class`."""
    return next(SCORE_PROVIDERS[base] for base in loss_class.__mro__ if base in SCORE_PROVIDERS)


def build_score_provider(solution: ModelSolution) -> ScoreProvider:
    """Build the provider of the scores of `solution`."""
    loss_class: type = type(solution.loss)
    return _select_provider_class(loss_class)(solution)
