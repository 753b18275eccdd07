"""Seeds, size limits and batching, shared by the bootstrap and by simulation."""

import numpy as np

from confint._src.base.argument_types import Seed
from confint._src.base.errors import InvalidInputError, format_value

MAX_RESULTS = 50_000_000  # resamples × estimates
MAX_ROWS = 10**12  # resamples × rows
MAX_OPERATIONS = 10 * MAX_ROWS  # resamples × units × terms × estimates
MAX_ROWS_PER_RESAMPLE = 200_000_000
_INTEGER_UPPER_BOUND = 1e18  # exclusive; within the range of int64


def derive_seed(seed: Seed) -> int:
    """Derive a 63-bit integer from `seed`, or from system entropy if it is None.

    NumPy's global random state is neither read nor changed.
    """
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    if seed is not None and (not isinstance(seed, int | np.integer) or isinstance(seed, bool) or seed < 0):
        raise InvalidInputError(f"seed={format_value(seed)} must be a nonnegative integer or a NumPy Generator.")
    seed_sequence = np.random.SeedSequence(None if seed is None else int(seed))
    return int(seed_sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def validate_integer(option_name: str, value: object, minimum: int) -> int:
    """Validate that `value` is an integer (or an integer-valued float) of at least `minimum`, and return an int."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | np.number)
        or not minimum <= value < _INTEGER_UPPER_BOUND
        or float(value) % 1
    ):
        raise InvalidInputError(f"{option_name}={format_value(value)} must be an integer of at least {minimum}.")
    return int(value)


def check_resampling_size(
    option_name: str, resample_count: int, estimate_count: int, row_count: float, operation_count: float = 0
) -> None:
    """Reject, before any work starts, a request that would exhaust memory or not finish.

    `estimate_count`, `row_count` and `operation_count` are per resample. `option_name` names the argument that set
    `resample_count`.
    """
    for size, limit, description in (
        (resample_count * estimate_count, MAX_RESULTS, f"{option_name} × estimates"),
        (resample_count * row_count, MAX_ROWS, f"{option_name} × rows"),
        (resample_count * operation_count, MAX_OPERATIONS, f"{option_name} × units × terms × estimates"),
        (row_count, MAX_ROWS_PER_RESAMPLE, "the row count of one resample"),
    ):
        if size > limit:
            raise InvalidInputError(
                f"With {option_name}={resample_count:,}, {description} is {size:,.0f}; the limit is {limit:,}. "
                f"Reduce {option_name} or the size of each resample."
            )


def split_into_batches(item_count: int, batch_size: float) -> list[range]:
    """Split range(item_count) into consecutive ranges of max(int(batch_size), 1) items; the last may be shorter."""
    step = max(int(batch_size), 1)
    return [range(start, min(start + step, item_count)) for start in range(0, item_count, step)]
