"""The wild bootstrap: each unit's score is multiplied by a random weight, and the regressors stay fixed.

Imposing that a contrast c lies δ below its estimate changes unit g's score to s_g + δ·H_g c, where H_g is the unit's
Hessian. Each resample's estimate is therefore linear in δ and its squared standard error is quadratic, so five
coefficients give its t statistic at any null value.
"""

from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.progress import iterate_with_progress
from confint._src.covariance.aggregation import ClusterAggregator, ClusterScoreCache
from confint._src.kernels.random_draws import draw_wild_weights
from confint._src.kernels.threads import parallel_map, serial_blas
from confint._src.resampling.batching import split_into_batches
from confint._src.resampling.plans import ResamplingPlan
from confint._src.solvers.scores.base import UnitScores

RADEMACHER = np.array([-1.0, 1.0])
WEBB = np.array([-1.0, 1.0, -(0.5**0.5), 0.5**0.5, -(1.5**0.5), 1.5**0.5])
MAX_WEBB_UNITS = 12  # up to this count, Rademacher weights give too few distinct resamples

_CONTRAST_ELEMENTS_PER_TASK = 256
_WEIGHTS_PER_TASK = 2**26
_MIN_RESAMPLES_PER_TASK = 256
_MAX_OUTPUT_ELEMENTS_PER_TASK = 2**18
_WEIGHTS_PER_BATCH = 2**18
_MIN_RESAMPLES_PER_BATCH = 16


class WildBootstrapCoefficients(NamedTuple):
    """The coefficients in δ of B resamples, for q contrasts of unit length.

    Attributes:
        scaled_std_error: The standard error on the original data, of shape (q,).
        shift: Shape (B, q). A resample's estimate moves by shift + δ·slope.
        slope: Shape (B, q).
        variance_coefficients: Shape (3, B, q). Its squared standard error is V[0] + 2δ·V[1] + δ²·V[2].
    """

    scaled_std_error: FloatArray
    shift: FloatArray
    slope: FloatArray
    variance_coefficients: FloatArray


@dataclass(frozen=True, eq=False)
class WildPlan(ResamplingPlan):
    """Random multipliers of the units' scores, with mean 0 and variance 1.

    Attributes:
        replicate_count: The number of resamples.
        seed: Determines every multiplier, together with the resample's index and the unit's identifier.
        unit_ids: The identifier of each unit. Units with the same identifier have the same multiplier.
        uses_webb_weights: Whether the multipliers have Webb's (2023) six values, instead of Rademacher's two.
    """

    replicate_count: int
    seed: int
    unit_ids: IntArray
    uses_webb_weights: bool = False

    def restrict_to_sample(self, clustering: ClusterAggregator) -> "WildPlan":
        """Restrict the plan to the clusters of one sample, with Webb's weights if they are few."""
        has_few_units = len(clustering.group_indices) <= MAX_WEBB_UNITS
        return replace(self, unit_ids=clustering.cluster_ids, uses_webb_weights=has_few_units)

    def select_units(self, unit_indices: IntArray | slice) -> "WildPlan":
        """Select the units at `unit_indices`, which keep their multipliers."""
        return replace(self, unit_ids=self.unit_ids[unit_indices].astype(np.int64))

    def draw_weights(self, replicates: range) -> FloatArray:
        """Draw the multipliers, of shape (replicates, units)."""
        weights = np.empty((len(replicates), len(self.unit_ids)))
        support = WEBB if self.uses_webb_weights else RADEMACHER
        draw_wild_weights(self.seed, replicates.start, self.unit_ids.astype(np.int64, copy=False), support, weights)
        return weights


class _WildSums(NamedTuple):
    """Sums over units for B resamples and q contrasts of p coefficients.

    A unit has multiplier v and score s. For each contrast c, b = H_g c, d0 = cᵀs and d1 = cᵀb.

    Attributes:
        scores: Σ v·s, of shape (B, p).
        linear: Σ v·(b, d0·b, d1·b), of shape (B, 3, q, p).
        quadratic: Σ v²·(d0², d0·d1, d1²), of shape (B, 3, q).
        b_grams: Σ bbᵀ, of shape (q, p, p).
        variances: Σ d0², of shape (q,).
    """

    scores: FloatArray
    linear: FloatArray
    quadratic: FloatArray
    b_grams: FloatArray
    variances: FloatArray


def _accumulate_sums(
    clustering: ClusterAggregator, cache: ClusterScoreCache, plan: WildPlan, resamples: range, contrasts: FloatArray
) -> _WildSums:
    """Accumulate the sums over units for these resamples of `plan`, and for `contrasts` of shape (q, p)."""
    q, p = contrasts.shape
    resample_count = len(resamples)

    def sum_chunk(chunk: UnitScores) -> list[FloatArray]:
        """Compute the sums over one chunk of units, with the terms in v and in v² each packed in one array."""
        assert chunk.hessian_factors is not None
        linear_terms = np.empty((len(chunk.scores), 1 + 3 * q, p))
        s = np.negative(chunk.scores, out=linear_terms[:, 0])
        b = linear_terms[:, 1 : 1 + q]
        np.matmul((chunk.hessian_factors @ contrasts.T).swapaxes(1, 2), chunk.hessian_factors, out=b)
        d0 = s @ contrasts.T
        d1 = np.einsum("gqp,qp->gq", b, contrasts)
        np.multiply(d0[:, :, None], b, out=linear_terms[:, 1 + q : 1 + 2 * q])
        np.multiply(d1[:, :, None], b, out=linear_terms[:, 1 + 2 * q :])
        quadratic_terms = np.hstack([d0 * d0, d0 * d1, d1 * d1])
        linear_sums = np.empty((resample_count, linear_terms[0].size))
        quadratic_sums = np.empty((resample_count, quadratic_terms.shape[1]))
        chunk_plan = plan.select_units(chunk.cluster_indices)
        for batch in split_into_batches(resample_count, max(_WEIGHTS_PER_BATCH / len(s), _MIN_RESAMPLES_PER_BATCH)):
            batch_slice = slice(batch.start, batch.stop)
            v = chunk_plan.draw_weights(resamples[batch_slice])
            np.matmul(v, linear_terms.reshape(len(s), -1), out=linear_sums[batch_slice])
            quadratic_sums[batch_slice] = (
                (v * v) @ quadratic_terms if plan.uses_webb_weights else quadratic_terms.sum(0)
            )
        return [linear_sums, quadratic_sums, b.transpose(1, 2, 0) @ b.swapaxes(0, 1), (d0 * d0).sum(axis=0)]

    linear_sums, quadratic_sums, b_grams, variances = reduce(
        lambda totals, addends: list(map(iadd, totals, addends)), cache.map_chunks(clustering.map_chunks, sum_chunk)
    )
    return _WildSums(
        scores=linear_sums[:, :p],
        linear=linear_sums[:, p:].reshape(resample_count, 3, q, p),
        quadratic=quadratic_sums.reshape(resample_count, 3, q),
        b_grams=b_grams,
        variances=variances,
    )


def compute_wild_bootstrap(
    clustering: ClusterAggregator, plan: WildPlan, contrasts: FloatArray
) -> WildBootstrapCoefficients:
    """Compute the wild bootstrap coefficients for unit-length, whitened `contrasts` of shape (q, p).

    `plan` is restricted to the units of `clustering`. In the notation of `_WildSums`, with m_0 = Σ v·s,
    m_1 = Σ v·b and w_i = Σ v·d_i·b:

        shift = cᵀm_0        slope = cᵀm_1
        V[i + j] = Σ v²·d_i·d_j + m_iᵀ(Σ bbᵀ)m_j - m_iᵀw_j - m_jᵀw_i

    The work is split into tasks of a few hundred resamples and contrasts, which bounds the time and memory of each.
    """
    q, p = contrasts.shape
    resample_count = plan.replicate_count
    unit_count = len(clustering.group_indices)
    result = WildBootstrapCoefficients(
        scaled_std_error=np.empty(q),
        shift=np.empty((resample_count, q)),
        slope=np.empty((resample_count, q)),
        variance_coefficients=np.empty((3, resample_count, q)),
    )
    resamples_per_task = max(_WEIGHTS_PER_TASK / unit_count, _MIN_RESAMPLES_PER_TASK)
    tasks = [
        (contrast_batch, resample_batch)
        for contrast_batch in split_into_batches(q, _CONTRAST_ELEMENTS_PER_TASK / p)
        for resample_batch in split_into_batches(
            resample_count, min(resamples_per_task, _MAX_OUTPUT_ELEMENTS_PER_TASK / p / len(contrast_batch))
        )
    ]
    cache = ClusterScoreCache(len(tasks) > 1)

    def compute_task(task: tuple[range, range]) -> None:
        """Fill `result` for one batch of contrasts and one batch of resamples."""
        contrast_batch, resample_batch = task
        columns = slice(contrast_batch.start, contrast_batch.stop)
        rows = slice(resample_batch.start, resample_batch.stop)
        sums = _accumulate_sums(clustering, cache, plan, resample_batch, contrasts[columns])
        m = (sums.scores[:, None], sums.linear[:, 0])
        w = (sums.linear[:, 1], sums.linear[:, 2])
        result.scaled_std_error[columns] = np.sqrt(sums.variances)
        result.shift[rows, columns] = np.vecdot(m[0], contrasts[columns])
        result.slope[rows, columns] = np.vecdot(m[1], contrasts[columns])
        m_times_gram = [(m_i.swapaxes(0, 1) @ sums.b_grams).swapaxes(0, 1) for m_i in m]
        for i, j in ((0, 0), (0, 1), (1, 1)):
            cross_terms = np.vecdot(m_times_gram[i], m[j]) - np.vecdot(m[i], w[j]) - np.vecdot(m[j], w[i])
            result.variance_coefficients[i + j, rows, columns] = sums.quadratic[:, i + j] + cross_terms

    with serial_blas():
        compute_task(tasks[0])
        # With a single chunk of units, the only parallelism available is across tasks.
        parallel_work = np.inf if len(cache.chunks) == 1 else 0
        for _ in iterate_with_progress(parallel_map(compute_task, tasks[1:], parallel_work), len(tasks) - 1):
            pass
    return result
