"""Counting sort of rows by a small integer key, and quicksort of values within segments.

With `np.argsort` and `np.lexsort` instead, weighted and grouped quantiles take 1.25 to 1.6 times as long.
"""

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.kernels.jit import jit_internal, jit_strict, to_signed, to_unsigned

_MAX_INSERTION_SORT_SIZE = 12
_MAX_STACK_DEPTH = 64
# Knuth's 64-bit linear congruential generator.
_LCG_MULTIPLIER = np.uint64(6364136223846793005)
_LCG_INCREMENT = np.uint64(1442695040888963407)


@jit_strict
def count_keys(keys: IntArray, counts: IntArray) -> None:
    """Add one to counts[key] for each of the `keys`."""
    for key in keys:
        counts[to_unsigned(key)] += 1


@jit_strict
def compute_bucket_offsets(counts: IntArray, start: int, offsets: IntArray) -> None:
    """Compute where each chunk's rows of each key begin in a stable sort whose output begins at `start`.

    `counts` and the output `offsets` have shape (chunk count, key count).
    """
    for key in range(counts.shape[1]):
        for chunk in range(len(counts)):
            offsets[chunk, key] = start
            start += counts[chunk, key]


@jit_strict
def scatter_to_buckets(
    keys: IntArray, index: IntArray, start: int, stop: int, offsets: IntArray, order: IntArray
) -> None:
    """Write each of the rows index[start:stop] to order[offsets[key]], and increment that offset.

    If `index` is empty, the rows are start to stop.
    """
    is_identity_index = len(index) == 0
    for position in range(start, stop):
        key = to_unsigned(keys[to_unsigned(position)])
        order[to_unsigned(offsets[key])] = position if is_identity_index else index[to_unsigned(position)]
        offsets[key] += 1


@jit_internal
def compute_median_of_three(a: float, b: float, c: float) -> float:
    """Compute the median of a, b and c."""
    return max(min(a, b), min(max(a, b), c))


@jit_internal
def _partition_range(
    values: FloatArray, payload: FloatArray, start: int, stop: int, pivot: float, include_equal: np.bool_
) -> int:
    """Move the values below `pivot`, and those equal to it if `include_equal`, to the front of values[start:stop].

    Return the index at which the others begin. No branch depends on a comparison, because half of such branches would
    be mispredicted.
    """
    boundary = to_unsigned(start)
    for i in range(to_unsigned(start), to_unsigned(stop)):
        value = values[i]
        values[i] = values[boundary]
        values[boundary] = value
        if len(payload):
            payload_value = payload[i]
            payload[i] = payload[boundary]
            payload[boundary] = payload_value
        boundary += to_unsigned(not value > pivot if include_equal else value < pivot)
    return to_signed(boundary)


@jit_strict
def sort_segments(values: FloatArray, payload: FloatArray, offsets: IntArray) -> None:
    """Sort each values[offsets[i] : offsets[i + 1]] in place, and permute `payload` with it unless that is empty.

    The order of a segment that contains a NaN is unspecified.
    """
    stack = np.empty((_MAX_STACK_DEPTH, 2), np.int64)
    random_state = np.uint64(1)
    for segment in range(len(offsets) - 1):
        start = offsets[segment]
        stop = offsets[segment + 1]
        depth = 0
        while True:
            if stop - start > _MAX_INSERTION_SORT_SIZE:
                candidate0 = candidate1 = candidate2 = 0.0
                for _ in range(3):  # pseudorandom pivots, so that no input order is slow
                    random_state = random_state * _LCG_MULTIPLIER + _LCG_INCREMENT
                    random_offset = (random_state >> np.uint64(33)) * np.uint64(stop - start) >> np.uint64(31)
                    candidate0 = candidate1
                    candidate1 = candidate2
                    candidate2 = values[start + np.int64(random_offset)]
                pivot = compute_median_of_three(candidate0, candidate1, candidate2)
                boundary = _partition_range(values, payload, start, stop, pivot, np.bool_(False))
                if boundary == start:  # the pivot is the minimum, so its ties need no further sorting
                    start = _partition_range(values, payload, start, stop, pivot, np.bool_(True))
                elif boundary - start < stop - boundary:  # push the longer range, which keeps the stack shallow
                    stack[depth, 0] = boundary
                    stack[depth, 1] = stop
                    stop = boundary
                    depth += 1
                else:
                    stack[depth, 0] = start
                    stack[depth, 1] = boundary
                    start = boundary
                    depth += 1
                continue
            for position in range(start + 1, stop):
                i = position
                while i > start and values[i - 1] > values[i]:
                    value = values[i]
                    values[i] = values[i - 1]
                    values[i - 1] = value
                    if len(payload):
                        payload_value = payload[i]
                        payload[i] = payload[i - 1]
                        payload[i - 1] = payload_value
                    i -= 1
            if not depth:
                break
            depth -= 1
            start = stack[depth, 0]
            stop = stack[depth, 1]


@jit_strict
def flag_present_codes(codes: IntArray, is_present: BoolArray) -> None:
    """Flag in `is_present` the codes that occur. Stop once all have occurred, which is often within the first rows."""
    absent_count = len(is_present)
    for row in range(len(codes)):
        code = to_unsigned(codes[row])
        if code < to_unsigned(len(is_present)):
            absent_count -= not is_present[code]
            is_present[code] = True
            if not absent_count:
                return
