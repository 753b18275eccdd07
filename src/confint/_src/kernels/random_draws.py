"""Random draws that depend only on a seed and a stream index, and therefore not on thread scheduling.

Each stream is a SplitMix64 generator (Steele, Lea and Flood, 2014), started from a hash of the two.
"""

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.kernels.jit import jit_strict, to_unsigned
from confint._src.kernels.simd import (
    broadcast_scalar,
    gather_vector,
    multiply_add_vectors,
    subtract_simd_vectors,
    sum_lanes,
)

_STATE_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_LOW_HALF_MASK = np.uint64(2**32 - 1)
_HALF_BITS = np.uint64(32)
_TILE_SIZE = 512
_UNROLLED_DRAWS = 16  # four vectors of four lanes
SAMPLING_BLOCK_SIZE = 2_048  # number of values that fit in the L1 cache


@jit_strict
def _mix_bits(word: np.uint64) -> np.uint64:
    """Apply the output function of SplitMix64."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@jit_strict
def _seed_stream(seed: int, stream_index: int) -> np.uint64:
    """Compute the initial state of a stream."""
    return _mix_bits(np.uint64(seed) ^ _mix_bits(np.uint64(stream_index + 1) * _STATE_INCREMENT))


@jit_strict
def _draw_integers(state: np.uint64, upper_bound: int, out: IntArray, count: int) -> np.uint64:
    """Draw `count` uniform integers below `upper_bound` into `out`, and return the new state.

    `count` is at most one tile, and each 64-bit word gives two draws. Lemire's (2019) rejection step makes them exactly
    unbiased. Rejection is rare, so it is deferred until after a loop that vectorizes.
    """
    bound = np.uint64(np.uint32(upper_bound))
    word_count = to_unsigned((count + 1) // 2)
    rejection_threshold = np.uint32((np.uint64(2**32) - bound) % bound)
    min_remainder = np.uint32(_LOW_HALF_MASK)
    for i in range(word_count):
        word = _mix_bits(state + to_unsigned(i + 1) * _STATE_INCREMENT)
        low_product = (word & _LOW_HALF_MASK) * bound
        high_product = (word >> _HALF_BITS) * bound
        out[i] = low_product >> _HALF_BITS
        out[word_count + i] = high_product >> _HALF_BITS
        min_remainder = min(min_remainder, np.uint32(low_product), np.uint32(high_product))
    next_state = state + word_count * _STATE_INCREMENT
    for i in range(count if min_remainder < rejection_threshold else 0):
        word = _mix_bits(state + to_unsigned(i % np.int64(word_count) + 1) * _STATE_INCREMENT)
        product = (word >> _HALF_BITS if i >= word_count else word & _LOW_HALF_MASK) * bound
        while np.uint32(product) < rejection_threshold:
            next_state += _STATE_INCREMENT
            product = (_mix_bits(next_state) >> _HALF_BITS) * bound
        out[i] = product >> _HALF_BITS
    return next_state


@jit_strict
def _draw_block_offsets(state: np.uint64, out: IntArray, count: int) -> np.uint64:
    """Draw `count` uniform integers below `SAMPLING_BLOCK_SIZE` into `out`, and return the new state.

    The bound is a power of two, so each 64-bit word gives four draws and none is rejected.
    """
    mask = np.uint64(SAMPLING_BLOCK_SIZE - 1)
    word_count = to_unsigned((count + 3) // 4)
    for i in range(word_count):
        word = _mix_bits(state + to_unsigned(i + 1) * _STATE_INCREMENT)
        for k in range(4):
            out[to_unsigned(k) * word_count + i] = (word >> np.uint64(16 * k)) & mask
    return state + word_count * _STATE_INCREMENT


@jit_strict
def draw_unit_indices(
    seed: int, first_stream: int, stratum_sizes: IntArray, draw_counts: IntArray, out: IntArray
) -> None:
    """Draw draw_counts[stratum] unit indices, with replacement, from each stratum of consecutive units.

    `out` has shape (resample count, sum of draw_counts), and its row i uses stream first_stream + i.
    """
    tile = np.empty(_TILE_SIZE, np.int64)
    for resample in range(len(out)):
        state = _seed_stream(seed, first_stream + resample)
        out_start = 0
        first_unit = 0
        for stratum in range(len(stratum_sizes)):
            for tile_start in range(0, draw_counts[stratum], _TILE_SIZE):
                count = min(_TILE_SIZE, draw_counts[stratum] - tile_start)
                out_offset = to_unsigned(out_start + tile_start)
                state = _draw_integers(state, stratum_sizes[stratum], tile, count)
                for i in range(to_unsigned(count)):
                    out[resample, out_offset + i] = first_unit + tile[i]
            out_start = out_start + draw_counts[stratum]
            first_unit = first_unit + stratum_sizes[stratum]


@jit_strict
def count_unit_occurrences(unit_indices: IntArray, out: NumericArray) -> None:
    """Count the occurrences of each unit in each resample. `out`, of shape (resamples, units), is zero on entry."""
    for resample in range(len(unit_indices)):
        for i in range(to_unsigned(unit_indices.shape[1])):
            out[resample, to_unsigned(unit_indices[resample, i])] += 1


@jit_strict
def draw_blocked_resample_moments(
    seed: int, first_stream: int, values: FloatArray, block_sizes: IntArray, draw_counts: IntArray, out: FloatArray
) -> None:
    """Draw resamples of `values`, and write the mean and the centered sum of squares of each to a row of `out`.

    Resample i takes draw_counts[i, block] values from each consecutive block. With a single block, the draws are those
    of `draw_unit_indices`.
    """
    indices = np.empty(_TILE_SIZE + _UNROLLED_DRAWS, np.int64)
    zero = broadcast_scalar(0.0)
    for resample in range(len(out)):
        state = _seed_stream(seed, first_stream + resample)
        center_index = -1  # of the first value drawn, which is subtracted from the others
        block_start = 0
        draw_count = 0
        sums0 = sums1 = sums2 = sums3 = (zero, zero)  # of the deviations, and of their squares
        for block in range(len(block_sizes)):
            block_values = values[block_start:]
            for tile_start in range(0, draw_counts[resample, block], _TILE_SIZE):
                count = min(_TILE_SIZE, draw_counts[resample, block] - tile_start)
                is_full_block = len(block_sizes) > 1 and block_sizes[block] == SAMPLING_BLOCK_SIZE
                if is_full_block:
                    state = _draw_block_offsets(state, indices, count)
                else:
                    state = _draw_integers(state, block_sizes[block], indices, count)
                center_index = block_start + indices[0] if center_index < 0 else center_index
                # Pad with zero deviations. The index may be negative: `gather_vector` then reads before `block_values`.
                for i in range(count, count + _UNROLLED_DRAWS - 1):
                    indices[i] = center_index - block_start
                center = broadcast_scalar(values[center_index])
                one = broadcast_scalar(1.0)
                for i in range(0, count, _UNROLLED_DRAWS):
                    deviations = subtract_simd_vectors(gather_vector(block_values, indices, i), center)
                    sums0 = multiply_add_vectors(sums0, (one, deviations), deviations)
                    deviations = subtract_simd_vectors(gather_vector(block_values, indices, i + 4), center)
                    sums1 = multiply_add_vectors(sums1, (one, deviations), deviations)
                    deviations = subtract_simd_vectors(gather_vector(block_values, indices, i + 8), center)
                    sums2 = multiply_add_vectors(sums2, (one, deviations), deviations)
                    deviations = subtract_simd_vectors(gather_vector(block_values, indices, i + 12), center)
                    sums3 = multiply_add_vectors(sums3, (one, deviations), deviations)
            block_start = block_start + block_sizes[block]
            draw_count = draw_count + draw_counts[resample, block]
        deviation_sum = sum_lanes(sums0[0]) + sum_lanes(sums1[0]) + sum_lanes(sums2[0]) + sum_lanes(sums3[0])
        sum_of_squares = sum_lanes(sums0[1]) + sum_lanes(sums1[1]) + sum_lanes(sums2[1]) + sum_lanes(sums3[1])
        out[resample, 0] = values[center_index] + deviation_sum / draw_count
        out[resample, 1] = max(sum_of_squares - deviation_sum * deviation_sum / draw_count, 0.0)


@jit_strict
def draw_wild_weights(
    seed: int, first_stream: int, unit_ids: IntArray, support_points: FloatArray, out: FloatArray
) -> None:
    """Draw wild bootstrap weights uniformly from `support_points`.

    out[i, j] depends only on stream first_stream + i and on unit_ids[j].
    """
    for resample in range(len(out)):
        state = _seed_stream(seed, first_stream + resample)
        for j in range(len(unit_ids)):
            word = _mix_bits(state + np.uint64(unit_ids[j] + 1) * _STATE_INCREMENT)
            out[resample, j] = support_points[((word >> _HALF_BITS) * np.uint64(len(support_points))) >> _HALF_BITS]
