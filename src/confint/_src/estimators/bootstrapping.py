"""The nonparametric bootstrap of an arbitrary statistic."""

from collections.abc import Callable
from typing import Any

from numpy.typing import ArrayLike

from confint._src.base.argument_types import Seed
from confint._src.base.errors import (
    InvalidInputError,
    format_value,
    validate_choice,
)
from confint._src.intervals.base import IntervalOptions
from confint._src.intervals.bootstrap import BOOTSTRAP_METHOD_LABELS
from confint._src.postestimation.replicates import validate_resample_count
from confint._src.postestimation.statistic_bootstrap import bootstrap_statistic
from confint._src.resampling.batching import derive_seed
from confint._src.resampling.inputs import load_resampling_data
from confint._src.results.estimates import Estimate, Estimates


def bootstrap(
    statistic: Callable[..., Any],
    data: object,
    method: str = "bca",
    resamples: int = 9999,
    seed: Seed = None,
    *,
    cluster: str | ArrayLike | None = None,
    strata: str | ArrayLike | None = None,
    block: int | None = None,
    level: float = 0.95,
    side: str = "both",
    null: float | None = None,
) -> Estimate | Estimates:
    """Compute a bootstrap confidence interval for any function of the data.

    Args:
        statistic: Receives a resample of the same type as `data`. Returns a number, an array or a dict of numbers.
        data: An array, a data frame or a dict of arrays, whose rows are resampled. A file is loaded as a Polars frame.
        method: "bca", "percentile", "basic" or "studentized".
        resamples: The number of resamples.
        seed: An integer, for reproducible results.
        cluster: A column or an array. Entire clusters are resampled.
        strata: A column or an array. Each stratum keeps its size.
        block: For rows in time order, the length of the blocks of consecutive rows that are resampled together.
        level: The confidence level.
        side: "both", or "lower" or "upper" for a one-sided confidence limit.
        null: The null value that `p_value` tests.

    Returns:
        An `Estimate` if `statistic` returns a number, and otherwise `Estimates`.

    Raises:
        InvalidInputError: If an argument is invalid, or `statistic` does not return finite numbers.
        UnsupportedOptionError: If `block` is combined with `cluster` or `strata`, or `method` does not apply.
        NotEstimableError: If `statistic` is a sample extreme, or a stratum has fewer than two rows or clusters.

    Examples:
        >>> import confint as ci
        >>> import numpy as np
        >>> ci.bootstrap(np.mean, np.arange(21.0), seed=1).estimate
        10.0
    """
    interval_options = IntervalOptions.from_arguments(level, side, null)
    method = validate_choice("method", method, BOOTSTRAP_METHOD_LABELS)
    resample_count = validate_resample_count(resamples, interval_options)
    if not callable(statistic):
        raise InvalidInputError(f"statistic={format_value(statistic)} must be a function, such as np.mean.")
    table, is_scalar = bootstrap_statistic(
        statistic,
        load_resampling_data(data, cluster, strata),
        method=method,
        resample_count=resample_count,
        seed=derive_seed(seed),
        block=block,
        interval_options=interval_options,
    )
    return Estimate(table) if is_scalar else Estimates(table)
