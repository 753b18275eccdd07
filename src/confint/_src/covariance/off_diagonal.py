"""The exact off-diagonal sum, Σ (b_g·b_h)² over g ≠ h, for rows and clusters alike.

`covariance.sums` defines the notation. If B has a row b for each of n units, the sum is ‖BBᵀ‖² = ‖BᵀB‖² minus its
g = h terms, so the cheaper of two Gram matrices gives it:

- The *column Gram* BᵀB is p×p, and costs n·p² for each contrast.
- The *unit Gram* BBᵀ is n×n. The contrasts only rescale the vectors b of rows, so q of them cost n²·(p + q) in total.
"""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.strategies import select_strategy
from confint._src.kernels.leverage import compute_segment_off_diagonal_sums
from confint._src.kernels.threads import parallel_map, serial_blas, split_range

MAX_NARROW_COLUMNS = 40  # up to this many columns, the column Gram is always used
DOMINANT_LEVERAGE = 0.5  # the threshold on |b|² / a for `UnitVectors.is_dominant`
_UNITS_PER_TILE = 512
_UNIT_GRAM_OVERHEAD = 2e6  # the fixed cost of one segment's unit Gram, in multiplications
_MIN_TASK_MULTIPLICATIONS = 10**8


class UnitVectors(NamedTuple):
    """The vectors b = √weight·t·z of n units, for each of q contrasts.

    Attributes:
        z: The directions, which the contrasts share, (p, n).
        t: The factor of each contrast, (q, n).
        weights: The weights, which include the number of copies of a unit, (n,).
        is_dominant: Whether a unit is paired explicitly, because subtracting its g = h term could cancel every digit.
    """

    z: FloatArray
    t: FloatArray
    weights: FloatArray
    is_dominant: BoolArray


def sum_off_diagonal(vectors: UnitVectors, segments: IntArray, is_requested: BoolArray) -> FloatArray:
    """Compute the off-diagonal sum among the units of each segment.

    Args:
        vectors: The units.
        segments: A table of S segments, whose first two columns are the start and stop indices of the units.
        is_requested: Which sums to compute, (S, q).

    Returns:
        The sums, (S, q), which are 0 where they are not requested.
    """
    p = len(vectors.z)
    if p <= MAX_NARROW_COLUMNS:
        return _sum_by_column_gram(vectors, segments, is_requested)
    n = (segments[:, 1] - segments[:, 0]).astype(np.float64)
    q = is_requested.sum(axis=1)
    is_unit_gram_cheaper = _UNIT_GRAM_OVERHEAD + n * n * (p + q) < n * q * p * p
    uses_unit_gram = np.broadcast_to(select_strategy("uses_unit_gram", is_unit_gram_cheaper), len(segments))
    sums = _sum_by_column_gram(vectors, segments, is_requested & ~uses_unit_gram[:, None])

    def fill_segment(segment: int) -> None:
        """Write the sums of one segment from its unit Gram."""
        units = slice(*segments[segment, :2])
        weights = vectors.t[is_requested[segment], units] ** 2 * vectors.weights[units]
        sums[segment, is_requested[segment]] = _sum_by_unit_gram(vectors.z[:, units], weights)

    with serial_blas():
        list(parallel_map(fill_segment, np.flatnonzero(uses_unit_gram).tolist()))
    return sums


def _sum_by_column_gram(vectors: UnitVectors, segments: IntArray, is_requested: BoolArray) -> FloatArray:
    """Compute `sum_off_diagonal` from M = Σ bbᵀ, with the contrasts, or else the segments, divided among threads."""
    z, t, weights, is_dominant = vectors
    sums = np.zeros(is_requested.shape)

    def fill_range(index: tuple[slice, slice]) -> None:
        """Write the sums of a range of segments and a range of contrasts."""
        segment_slice, contrast_slice = index
        mask = np.ascontiguousarray(is_requested[index])
        out = np.zeros(mask.shape)
        compute_segment_off_diagonal_sums(
            z, t[contrast_slice], weights, is_dominant, segments[segment_slice], mask, out
        )
        sums[index] = out

    has_shared_directions = len(t) > 1
    item_count = len(t) if has_shared_directions else len(segments)
    task_count = min(item_count, z.size * len(t) * len(z) // _MIN_TASK_MULTIPLICATIONS)
    everything = slice(None)
    if task_count < 2:
        fill_range((everything, everything))
    elif is_requested.any():
        ranges = [
            slice(item_count * task // task_count, item_count * (task + 1) // task_count) for task in range(task_count)
        ]
        tasks = [(everything, items) if has_shared_directions else (items, everything) for items in ranges]
        list(parallel_map(fill_range, tasks))
    return sums


def _sum_by_unit_gram(z: FloatArray, weights: FloatArray) -> FloatArray:
    """Compute Σ w_g·w_h·(z_g·z_h)² over g ≠ h for each row w of `weights`, (q, n), one tile of zᵀz at a time."""
    tiles = [slice(start, stop) for start, stop in split_range(z.shape[1], _UNITS_PER_TILE)]

    def sum_tile_pairs(tile_index: int) -> FloatArray:
        """Sum over the pairs within one tile, and between it and every earlier tile."""
        tile = tiles[tile_index]
        squared_products = np.square(z[:, tile].T @ z[:, tile])
        np.fill_diagonal(squared_products, 0.0)
        partner_sums = weights[:, tile] @ squared_products / 2
        for earlier_tile in tiles[:tile_index]:
            products = z[:, earlier_tile].T @ z[:, tile]
            partner_sums += weights[:, earlier_tile] @ np.square(products, out=products)
        return np.asarray(2 * np.vecdot(partner_sums, weights[:, tile]))

    return sum(parallel_map(sum_tile_pairs, range(len(tiles))[::-1]), np.zeros(len(weights)))
