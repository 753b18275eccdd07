"""Wald intervals, estimate ± t·std_error, and the reference distributions of Wald tests."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Chebyshev
from scipy.special import ndtri, stdtr, stdtrit

from confint._src.base.arrays import FloatArray
from confint._src.intervals.base import IntervalMethod
from confint._src.kernels.threads import parallel_map_slices

_ELEMENTS_PER_TASK = 2**14
_MIN_INTERPOLATED_COUNT = 400  # for fewer values, building the series costs more than it saves
_CHEBYSHEV_DEGREE = 40
_CONVERGENCE_TERM_COUNT = 4
_CONVERGENCE_TOLERANCE = 1e-13
_QUANTILE_ROUNDING_ERROR = 2e-15


def _apply_in_parallel(function: Callable[..., FloatArray], *arrays: FloatArray) -> FloatArray:
    """Apply an expensive elementwise function to arrays of equal length, in parallel if they are long."""
    if len(arrays[0]) <= _ELEMENTS_PER_TASK:
        return function(*arrays)

    def apply_to_slice(rows: slice) -> FloatArray:
        """Apply `function` to one slice of the arrays."""
        return function(*(array[rows] for array in arrays))

    return np.concatenate(parallel_map_slices(apply_to_slice, len(arrays[0]), _ELEMENTS_PER_TASK, np.inf))


def compute_t_critical_value(tail: FloatArray | float, df: FloatArray) -> FloatArray:
    """Compute the value that a t variable with `df` degrees of freedom exceeds with probability `tail`.

    With z the normal quantile, log(t / z) is smooth in 1 / df. Many values are therefore evaluated from a Chebyshev
    series, if that converges to rounding error. `df` and the result have shape (m,), to which `tail` broadcasts.
    With `stdtrit` alone, 200,000 predictions take four times as long.
    """
    if len(df) < _MIN_INTERPOLATED_COUNT or np.ndim(tail):
        return np.asarray(-stdtrit(df, tail))
    min_df = np.fmin.reduce(df)
    max_df = np.fmax.reduce(df)
    if min_df == max_df:
        return np.where(np.isnan(df), np.nan, -stdtrit(min_df, tail))
    with np.errstate(all="ignore"):
        z = -float(ndtri(tail))
        series = Chebyshev.interpolate(
            lambda inverse_df: np.log(-stdtrit(1 / inverse_df, tail) / z), _CHEBYSHEV_DEGREE, (1 / max_df, 1 / min_df)
        )
    has_converged = min_df > 0 and np.abs(series.coef[-_CONVERGENCE_TERM_COUNT:]).max() < _CONVERGENCE_TOLERANCE
    if not has_converged:
        return _apply_in_parallel(lambda df_chunk: -stdtrit(df_chunk, tail), df)
    series = series.trim(_QUANTILE_ROUNDING_ERROR * (1 + abs(series.coef[0])))
    return _apply_in_parallel(lambda df_chunk: z * np.exp(series(1 / df_chunk)), df)


def compute_hotelling_adjustment(
    dfs: FloatArray, count: FloatArray | int, small_sample: bool, rank: float = np.inf
) -> tuple[FloatArray, FloatArray]:
    """Compute the factor that gives the mean of q squared t statistics an F distribution, and its denominator df.

    With Satterthwaite df, the covariance is treated as a Wishart matrix with η df, their harmonic mean, which makes the
    statistic Hotelling's T² (Pustejovsky and Tipton, 2018). That has η − q + 1 denominator df. η² / (η + q − 1) is
    equal to first order, and retains power where unbalanced clusters bring η close to q. As q approaches the maximum
    rank, Hotelling's factor applies:

        factor = min(η / (η + q − 1), 1 − (q − 1) / rank)        df = η·factor

    Args:
        dfs: The df of the t statistics, along the last axis.
        count: q.
        small_sample: Whether `dfs` are Satterthwaite df. Otherwise the factor is 1 and the df is their minimum.
        rank: The maximum rank that the covariance can have.

    Returns:
        The factor and the denominator df, each with the shape of `dfs` without its last axis.
    """
    if not small_sample:
        return np.ones(dfs.shape[:-1]), dfs.min(axis=-1)
    with np.errstate(divide="ignore"):
        wishart_df = np.maximum(np.isfinite(dfs).sum(axis=-1), count) / (1 / dfs).sum(axis=-1)
    shrinkage = np.minimum(1 / (1 + (count - 1) / wishart_df), 1 - (count - 1) / rank)
    return shrinkage, wishart_df * shrinkage


@dataclass(frozen=True, eq=False)
class WaldInterval(IntervalMethod):
    """The interval estimate ± t·std_error. `description` names the method in reports."""

    description: str

    def compute_limits(self, alpha: FloatArray | float, sides: int) -> tuple[FloatArray, FloatArray]:
        """Compute estimate ± t·std_error, for the t quantile with upper tail alpha / sides."""
        margin = compute_t_critical_value(alpha / sides, self.df) * self.std_error
        return self.estimate - margin, self.estimate + margin

    def compute_p_value(self, null: float, side: str, level: float) -> FloatArray:
        """Compute the p-value of t = (estimate − null) / std_error. It is NaN where the standard error is zero."""
        t = (self.estimate - null) / np.where(self.std_error > 0, self.std_error, np.nan)
        if side == "both":
            return 2 * _apply_in_parallel(stdtr, self.df, -np.abs(t))
        return _apply_in_parallel(stdtr, self.df, -t if side == "lower" else t)

    @property
    def is_symmetric(self) -> bool:
        """Always True."""
        return True

    def describe_method(self) -> str:
        """Return the stored description."""
        return self.description
