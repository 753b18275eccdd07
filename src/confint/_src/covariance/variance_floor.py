"""The lower bound on the default covariance when rows are grouped observations, such as binomial trials.

The sandwich sees only the variation between rows. With few rows that can be small by chance, even though the trials
within the rows prove a larger sampling error. Their variation is the part of the ungrouped data's meat that grouping
removes. It is zero for single trials, and it is the binomial variance for many.
"""

import numpy as np
from scipy.special import stdtridf, stdtrit

from confint._src.base.arrays import FloatArray
from confint._src.data.blocked_matrix import DesignBlock
from confint._src.kernels.products import accumulate_gram
from confint._src.losses.base import LinearPredictorLoss
from confint._src.solvers.solution import ModelSolution

MATCHED_PROBABILITY = 0.975  # the quantile at which the df reproduce the wider of the two intervals
MAX_DF = 1e6


def compute_within_row_meat(solution: ModelSolution) -> FloatArray | None:
    """Compute sum(w_i^2 v_i z_i z_i'), for weights w, within-row variation v and whitened regressors z.

    Returns:
        A matrix for each group, of shape (groups, p, p), or None if the rows are not grouped.
    """
    loss = solution.loss
    if not isinstance(loss, LinearPredictorLoss) or not loss.has_grouped_rows(solution.design_matrix.outcome_count):
        return None

    def accumulate_block(block: DesignBlock, meat: FloatArray) -> None:
        squared_weights = block.weights**2 / (1.0 if block.counts is None else block.counts)
        variation = solution.linear_predictor_loss.compute_within_row_variation(solution.build_loss_inputs(block))
        accumulate_gram(solution.whiten_regressors(block), squared_weights * variation, block.segments, meat)

    return solution.design_matrix.reduce_blocks(
        accumulate_block, (solution.coefficient_count, solution.coefficient_count)
    )[0]


def apply_floor(std_error: FloatArray, df: FloatArray, min_std_error: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Raise standard errors to `min_std_error`, with the df that give the wider of two 95% intervals.

        t(new df) * min_std_error = max(t(df) * std_error, z * min_std_error)

    Returns:
        The standard errors and the df, in the shape of the arguments.
    """
    is_raised = std_error < min_std_error
    critical_values = stdtrit(df[is_raised], MATCHED_PROBABILITY) * (std_error / min_std_error)[is_raised]
    is_normal = critical_values <= stdtrit(MAX_DF, MATCHED_PROBABILITY)
    new_df = df.copy()
    new_df[is_raised] = np.where(is_normal, np.inf, stdtridf(MATCHED_PROBABILITY, critical_values))
    return np.where(is_raised, min_std_error, std_error), new_df
