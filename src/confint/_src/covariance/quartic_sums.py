"""tr Q² as a quartic form in the contrast, from one pass over rows or clusters.

`covariance.sums` and `covariance.quartic` define the notation. For a contrast with entries c, unit g has b_g = B_g·c
and q_g = cᵀD_g·c. With f_g copies of it,

    tr Q² = Σ f·q² + ‖M‖² − Σ f·|b|⁴        M = Σ f·bbᵀ.

q, |b|² and every entry of M are quadratic in c, so each term is a Gram matrix of pair coefficients.

If there are too many units for that, only those of highest leverage are collected. The others, a set R, add at most

    Σ_R a² + 2·max_R a·tr M,

where M is that of the collected units, because 0 ⪯ Q ⪯ diag(a) and Σ_R bbᵀ ⪯ max_R a·I. Adding that bound gives a
lower bound on the df, which is tight where the df are small, as they then rest on the collected units.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.blocks.design_block import DesignBlock
from confint._src.covariance.adjustments import compute_squared_column_norms
from confint._src.covariance.cluster_leverage import ClusterLeverageAdjuster
from confint._src.covariance.influential_units import ClusterFactors, build_row_vectors
from confint._src.covariance.quartic import (
    compute_monomial_coefficients,
    compute_pair_coefficients,
    count_pairs,
    list_pairs,
)
from confint._src.covariance.row_leverage import RowLeverageAdjuster
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE, TRACE_SUM_COUNT, SandwichSums
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import accumulate_gram
from confint._src.kernels.threads import serial_blas, split_range
from confint._src.solvers.scores.base import UnitScores

_MAX_MULTIPLICATIONS = 2e10  # limits the number of collected units
_MAX_STORED_ELEMENTS = 2**24  # of the collected units, and of the sums over them
_CHUNK_ELEMENTS = 2**20
_DOMINANT_SQUARED_NORM = 100  # a unit with ‖B‖² above this is paired explicitly, as subtracting |b|⁴ would lose digits
_RELATIVE_ROUNDING_ERROR = 16 * np.finfo(np.float64).eps  # of a form's value, relative to its largest coefficient


class _Clusters(NamedTuple):
    """The n collected clusters.

    Attributes:
        group_indices: (n,).
        copy_counts: f, (n,).
        b_maps: B, (n, p, q).
        q_coefficients: The pair coefficients of D, (n, d).
    """

    group_indices: IntArray
    copy_counts: FloatArray
    b_maps: FloatArray
    q_coefficients: FloatArray

    def compute_b_maps(self) -> FloatArray:
        """Return B, (n, p, q)."""
        return self.b_maps

    def compute_squared_map_norms(self) -> FloatArray:
        """Compute ‖B‖², (n,)."""
        return np.asarray(np.einsum("npq,npq->n", self.b_maps, self.b_maps))

    def sum_terms(self, pair_weights: FloatArray, group_count: int) -> tuple[FloatArray, FloatArray]:
        """Compute the pair matrices of Σ f·q² − Σ w·|b|⁴, (K, d, d), and the pair coefficients of Σ w·bbᵀ, (K, p², d).

        The weights w are `pair_weights`. The units must be sorted by group.
        """
        _, p, q = self.b_maps.shape
        diagonal = np.zeros((group_count, count_pairs(q), count_pairs(q)))
        gram = np.zeros((group_count, p * q, p * q))
        for units, segments in _split_units(self.group_indices, p * q):
            b_maps = self.b_maps[units]
            norm_coefficients = compute_pair_coefficients(b_maps.swapaxes(1, 2) @ b_maps)
            accumulate_gram(self.q_coefficients[units].T.copy(), self.copy_counts[units], segments, diagonal)
            accumulate_gram(norm_coefficients.T.copy(), -pair_weights[units], segments, diagonal)
            accumulate_gram(b_maps.reshape(-1, p * q).T.copy(), pair_weights[units], segments, gram)
        return diagonal, _convert_map_gram(gram, q)


class _Rows(NamedTuple):
    """The n collected rows, for which B = z·tᵀ and D = q_factor·t·tᵀ have rank one.

    Attributes:
        group_indices: (n,).
        copy_counts: f, (n,).
        z: The whitened regressors, scaled to give B, (n, p).
        t: (n, q).
        q_factors: (n,).
    """

    group_indices: IntArray
    copy_counts: FloatArray
    z: FloatArray
    t: FloatArray
    q_factors: FloatArray

    def compute_b_maps(self) -> FloatArray:
        """Compute B, (n, p, q)."""
        return self.z[:, :, None] * self.t[:, None]

    def compute_squared_map_norms(self) -> FloatArray:
        """Compute ‖B‖², (n,)."""
        return np.asarray(np.einsum("np,np->n", self.z, self.z) * np.einsum("nq,nq->n", self.t, self.t))

    def sum_terms(self, pair_weights: FloatArray, group_count: int) -> tuple[FloatArray, FloatArray]:
        """Compute the same as `_Clusters.sum_terms`, in about half the multiplications."""
        p = self.z.shape[1]
        left, right = list_pairs(self.t.shape[1])
        diagonal = np.zeros((group_count, len(left), len(left)))
        m_coefficients = np.zeros((len(left), group_count, p, p))
        for units, segments in _split_units(self.group_indices, len(left) + p):
            z = self.z[units].T.copy()
            t = self.t[units].T.copy()
            t_coefficients = t[left] * t[right] * np.where(left == right, 1.0, 2.0)[:, None]
            q_weights = self.copy_counts[units] * self.q_factors[units] ** 2
            norm_weights = pair_weights[units] * compute_observation_dot_products(z, z) ** 2
            accumulate_gram(t_coefficients, q_weights - norm_weights, segments, diagonal)
            for coefficients, out in zip(t_coefficients, m_coefficients, strict=True):
                accumulate_gram(z, coefficients * pair_weights[units], segments, out)
        return diagonal, m_coefficients.reshape(len(left), group_count, p * p).transpose(1, 2, 0).copy()


_Units = TypeVar("_Units", _Rows, _Clusters)


class _Remainder(NamedTuple):
    """What bounds the contribution of the units of one block or chunk that are not collected.

    Attributes:
        group_indices: The group index of each of its S segments.
        a_squared_forms: The matrices of a quadratic form that bounds Σ a² for unit contrasts, (S, q, q).
        max_a: A bound on a for unit contrasts, (S,).
    """

    group_indices: IntArray
    a_squared_forms: FloatArray
    max_a: FloatArray


def accumulate_row_quartic_form(adjuster: RowLeverageAdjuster) -> SandwichSums:
    """Compute tr Q² of independent rows as a quartic form in the weights of the adjuster's orthonormal contrasts."""
    solution = adjuster.solution
    _, q, p = adjuster.contrasts.shape
    row_count = solution.design_matrix.group_sizes.sum()
    min_leverage = _choose_min_leverage(adjuster.contrasts, row_count, count_pairs(q) * (p * p + count_pairs(q)), p + q)

    def collect_block(block: DesignBlock) -> tuple[_Rows, _Remainder | None]:
        """Collect one block's rows of high leverage, and bound the others."""
        adjusted = adjuster.adjust_block(block)
        t_squared_norms = compute_observation_dot_products(adjusted.t, adjusted.t)
        is_collected = adjusted.curvature * t_squared_norms >= min_leverage
        indices = np.flatnonzero(is_collected)
        a_factors = adjusted.a_factor[indices]
        complements = 1 - adjusted.leverage[indices]
        if solution.fixed_effects is None:
            b_factors = np.sqrt(a_factors * adjusted.curvature[indices])
            q_factors = a_factors * complements
        else:  # as in `by_row`, tr Q² is replaced by its upper bound, Σ a·q
            b_factors = np.zeros(len(indices))
            q_factors = a_factors * np.sqrt(np.maximum(complements, 0.0))
        rows = _Rows(
            group_indices=block.group_indices[indices],
            copy_counts=adjusted.frequencies[indices],
            z=build_row_vectors(adjuster, block, adjusted).z.T[indices] * b_factors[:, None],
            t=adjusted.t.T[indices],
            q_factors=q_factors,
        )
        if len(indices) == block.size:
            return rows, None
        max_a = np.where(is_collected, 0.0, adjusted.a_factor * t_squared_norms)
        weights = adjusted.frequencies * adjusted.a_factor * max_a
        return rows, _bound_remainder(block.group_indices, adjusted.t, weights, max_a)

    return _build_sums(solution.design_matrix.map_blocks(collect_block), adjuster.contrasts, solution.n)


def accumulate_cluster_quartic_form(adjuster: ClusterLeverageAdjuster) -> SandwichSums:
    """Compute tr Q² of clusters as a quartic form in the weights of the adjuster's orthonormal contrasts."""
    aggregator = adjuster.aggregator
    _, q, p = adjuster.contrasts.shape
    cost = (p * q) ** 2 + 2 * count_pairs(q) ** 2
    min_leverage = _choose_min_leverage(adjuster.contrasts, len(aggregator.group_indices), cost, p * q + count_pairs(q))

    def collect_chunk(chunk: UnitScores) -> tuple[_Clusters, _Remainder | None]:
        """Collect one chunk's clusters of high leverage, and bound the others."""
        adjusted = adjuster.adjust_chunk(chunk)
        assert adjusted.loadings is not None
        factors = ClusterFactors.from_chunk(adjuster, chunk, adjusted)
        is_collected = compute_squared_column_norms(adjusted.loadings).sum(axis=1) >= min_leverage
        a_forms = factors.adjusted_loadings.swapaxes(1, 2) @ factors.adjusted_loadings
        b_maps = factors.hessian_factors[is_collected].swapaxes(1, 2) @ factors.adjusted_loadings[is_collected]
        clusters = _Clusters(
            group_indices=factors.group_indices[is_collected],
            copy_counts=factors.copy_counts[is_collected],
            b_maps=b_maps,
            q_coefficients=compute_pair_coefficients(a_forms[is_collected] - b_maps.swapaxes(1, 2) @ b_maps),
        )
        if is_collected.all():
            return clusters, None
        # a = cᵀAc, so a² ≤ cᵀA²c and a ≤ ‖A‖.
        a_forms[is_collected] = 0.0
        max_a = np.linalg.norm(a_forms, axis=(1, 2))
        return clusters, _bound_remainder(
            factors.group_indices.repeat(q),
            a_forms.reshape(-1, q).T.copy(),
            factors.copy_counts.repeat(q),
            max_a.repeat(q),
        )

    return _build_sums(aggregator.map_chunks(collect_chunk), adjuster.contrasts, aggregator.count_units())


def _choose_min_leverage(contrasts: FloatArray, unit_count: int, cost_per_unit: int, elements_per_unit: int) -> float:
    """Choose the leverage from which units are collected, so that time and memory are bounded.

    The leverages within the span of `contrasts`, (K, q, p), sum to at most K·q, which bounds how many reach a value.
    `cost_per_unit` is twice the number of multiplications.
    """
    group_count, q, p = contrasts.shape
    if group_count * (p * q) ** 2 > _MAX_STORED_ELEMENTS:
        return np.inf
    affordable_count = min(2 * _MAX_MULTIPLICATIONS / cost_per_unit, _MAX_STORED_ELEMENTS / elements_per_unit)
    max_count = select_strategy("max_quartic_units", affordable_count)
    return -np.inf if unit_count <= max_count else group_count * q / max_count


def _build_segments(group_indices: IntArray) -> IntArray:
    """Build a segment for each run of equal `group_indices`, with the group index as its output index."""
    starts = np.flatnonzero(np.diff(group_indices, prepend=-1))
    stops = np.append(starts[1:], len(group_indices))
    return np.column_stack([starts, stops, group_indices[starts], group_indices[starts]]).astype(np.int64)


def _split_units(group_indices: IntArray, elements_per_unit: int) -> Iterator[tuple[slice, IntArray]]:
    """Yield the slice and the segments of each chunk of units."""
    for start, stop in split_range(len(group_indices), _CHUNK_ELEMENTS // elements_per_unit + 1):
        yield slice(start, stop), _build_segments(group_indices[start:stop])


def _bound_remainder(group_indices: IntArray, vectors: FloatArray, weights: FloatArray, a: FloatArray) -> _Remainder:
    """Compute Σ weight·vvᵀ over the columns v of `vectors`, and the maximum of `a`, for each run of `group_indices`."""
    segments = _build_segments(group_indices)
    segments[:, 3] = np.arange(len(segments))
    forms = np.zeros((len(segments), len(vectors), len(vectors)))
    accumulate_gram(vectors, weights, segments, forms)
    return _Remainder(group_indices=segments[:, 2], a_squared_forms=forms, max_a=np.maximum.reduceat(a, segments[:, 0]))


def _convert_map_gram(gram: FloatArray, q: int) -> FloatArray:
    """Convert Σ vec(B)·vec(B)ᵀ, (K, p·q, p·q), to the pair coefficients of Σ bbᵀ, (K, p², d)."""
    p = gram.shape[1] // q
    return compute_pair_coefficients(gram.reshape(-1, p, q, p, q).swapaxes(2, 3)).reshape(len(gram), p * p, -1)


def _select_units(units: _Units, indices: IntArray | BoolArray) -> _Units:
    """Select some of the collected units."""
    return type(units)._make(np.asarray(field)[indices] for field in units)


def _build_sums(
    chunks: Iterable[tuple[_Units, _Remainder | None]], contrasts: FloatArray, unit_counts: FloatArray
) -> SandwichSums:
    """Combine the chunks of a pass into sums that are zero except for the quartic form, if any unit is collected."""
    group_count, q, _ = contrasts.shape
    remainder_forms = np.zeros((group_count, q, q))
    max_a = np.zeros(group_count)
    collected = []
    for chunk_units, remainder in chunks:
        collected.append(chunk_units)
        if remainder is not None:
            np.add.at(remainder_forms, remainder.group_indices, remainder.a_squared_forms)
            np.maximum.at(max_a, remainder.group_indices, remainder.max_a)
    units = type(collected[0])._make(map(np.concatenate, zip(*collected, strict=True)))
    del collected

    sums = SandwichSums(
        meat=np.zeros((group_count, q, q)),
        satterthwaite_sums=np.zeros((group_count, TRACE_SUM_COUNT, q)),
        off_diagonal_sum=np.zeros((group_count, q)),
        unit_leverage_share=np.zeros((group_count, q)),
        unit_counts=unit_counts,
    )
    if not len(units.group_indices):
        return sums
    if group_count > 1:
        units = _select_units(units, np.argsort(units.group_indices, kind="stable"))
    with serial_blas():
        pair_matrices, trace_m = _sum_collected_units(units, group_count, contrasts.shape[2])

    # The excess is a quadratic form, which is multiplied by |c|² to make it quartic.
    squared_norm = compute_pair_coefficients(np.eye(q))
    excess = compute_pair_coefficients(remainder_forms) + 2 * max_a[:, None] * trace_m
    rounding_errors = _RELATIVE_ROUNDING_ERROR * np.abs(pair_matrices).max(axis=(1, 2))
    # tr Q is about 1 or more, and the trace of the excess bounds its values.
    is_exact = rounding_errors + excess @ squared_norm < INVERSE_DF_TOLERANCE / 2
    excess += np.where(is_exact, 0.0, rounding_errors)[:, None] * squared_norm
    sums.quartic_form = compute_monomial_coefficients(pair_matrices + excess[:, :, None] * squared_norm, q)
    sums.is_quartic_form_exact = is_exact
    return sums


def _sum_collected_units(units: _Units, group_count: int, p: int) -> tuple[FloatArray, FloatArray]:
    """Compute the pair matrices of tr Q² among `units`, (K, d, d), and the pair coefficients of tr M, (K, d)."""
    is_dominant = (units.compute_squared_map_norms() > _DOMINANT_SQUARED_NORM) & (units.copy_counts == 1)
    pair_matrices, m_coefficients = units.sum_terms(np.where(is_dominant, 0.0, units.copy_counts), group_count)
    pair_matrices += m_coefficients.swapaxes(1, 2) @ m_coefficients
    if is_dominant.any():
        dominant_units = _select_units(units, is_dominant)
        b_maps = _stack_by_group(dominant_units.compute_b_maps(), dominant_units.group_indices, group_count)
        flat_maps = b_maps.reshape(*b_maps.shape[:2], -1)
        dominant_coefficients = _convert_map_gram(flat_maps.swapaxes(1, 2) @ flat_maps, b_maps.shape[3])
        pair_matrices += 2 * dominant_coefficients.swapaxes(1, 2) @ m_coefficients
        for index in range(1, b_maps.shape[1]):
            # b_g·b_h = cᵀB_gᵀB_h·c for one dominant unit g and each earlier one h.
            products = compute_pair_coefficients(b_maps[:, index, None].swapaxes(2, 3) @ b_maps[:, :index])
            pair_matrices += 2 * products.swapaxes(1, 2) @ products
        m_coefficients += dominant_coefficients
    return pair_matrices, m_coefficients[:, :: p + 1].sum(axis=1)


def _stack_by_group(values: FloatArray, group_indices: IntArray, group_count: int) -> FloatArray:
    """Arrange `values`, which are sorted by group, as (K, largest group size, ...), padded with zeros."""
    offsets = np.arange(len(values)) - np.searchsorted(group_indices, group_indices)
    stacked = np.zeros((group_count, offsets.max() + 1, *values.shape[1:]))
    stacked[group_indices, offsets] = values
    return stacked
