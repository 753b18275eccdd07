"""Standard errors, degrees of freedom and covariances of a solution's contrasts, under any covariance specification."""

from dataclasses import dataclass, replace

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.covariance.multiway import combine_multiway_errors, combine_multiway_meat
from confint._src.covariance.passes import accumulate_sandwich_sums
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput, SandwichSums, compute_q_traces, compute_satterthwaite_df
from confint._src.covariance.variance_floor import apply_floor
from confint._src.frame.dependence import SamplingUnits
from confint._src.kernels.jit import jit_fastmath, jit_strict
from confint._src.solvers.solution import ModelSolution

_MIN_CONTRAST_NORM = 1e-300  # avoids 0 / 0 for a zero contrast
_MAX_ABSORBED_VARIANCE_FRACTION = 0.75


@dataclass(frozen=True)
class ContrastCovariance:
    """The standard error and df of each group and contrast, as arrays of shape (K, q).

    Attributes:
        std_error: The standard errors.
        df: The degrees of freedom.
        has_unit_leverage: Whether one row or cluster determines the contrast, so that no robust standard error exists.
        has_zero_variance: Whether every residual that affects the contrast is zero.
        sums: The sandwich sums, whose meat gives the correlations of the contrasts.
        has_negative_variance: Whether the multiway cluster variance is negative.
    """

    std_error: FloatArray
    df: FloatArray
    has_unit_leverage: BoolArray
    has_zero_variance: BoolArray
    sums: SandwichSums
    has_negative_variance: BoolArray | bool = False

    @property
    def covariance(self) -> FloatArray:
        """The covariance matrices, (K, q, q): the meat rescaled so that its diagonal is the squared standard errors."""
        with np.errstate(all="ignore"):
            scales = np.nan_to_num(self.std_error / np.sqrt(self.sums.meat.diagonal(axis1=1, axis2=2)), posinf=0.0)
        return np.asarray(self.sums.meat * scales[:, None] * scales[:, :, None])


@jit_fastmath
def _fill_unit_contrasts(contrasts: FloatArray, unit_contrasts: FloatArray, norms: FloatArray) -> None:
    """Write each contrast's Euclidean norm to `norms`, and the contrast divided by it to `unit_contrasts`."""
    for group in range(len(contrasts)):
        for contrast in range(contrasts.shape[1]):
            squared_norm = 0.0
            for column in range(contrasts.shape[2]):
                squared_norm += contrasts[group, contrast, column] * contrasts[group, contrast, column]
            norm = np.sqrt(squared_norm)
            norms[group, contrast] = norm
            for column in range(contrasts.shape[2]):
                divisor = _MIN_CONTRAST_NORM if norm < _MIN_CONTRAST_NORM else norm
                unit_contrasts[group, contrast, column] = contrasts[group, contrast, column] / divisor


def normalize_contrasts(contrasts: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `contrasts`, (K, q, p), scaled to unit length, and their norms, (K, q). A zero contrast stays zero."""
    unit_contrasts = np.empty(contrasts.shape)
    norms = np.empty(contrasts.shape[:2])
    _fill_unit_contrasts(np.ascontiguousarray(contrasts), unit_contrasts, norms)
    return unit_contrasts, norms


def compute_partition_covariances(
    solution: ModelSolution,
    spec: CovarianceSpec,
    dependence: SamplingUnits | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> list[ContrastCovariance]:
    """Compute the covariance of whitened `contrasts`, (K, q, p), for each cluster dimension and intersection."""
    if dependence is None:
        spec = spec.estimator.simplify_spec(solution, spec)
    unit_contrasts, norms = normalize_contrasts(contrasts)
    with np.errstate(all="ignore"):
        partition_sums = accumulate_sandwich_sums(solution, spec, dependence, unit_contrasts, output)
        return [finalize_contrast_covariance(solution, spec, sums, norms) for sums in partition_sums]


def compute_contrast_covariance(
    solution: ModelSolution,
    spec: CovarianceSpec,
    dependence: SamplingUnits | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> ContrastCovariance:
    """Compute the standard errors, df and correlations of whitened `contrasts` of shape (K, q, p)."""
    return combine_partition_covariances(
        spec, compute_partition_covariances(solution, spec, dependence, contrasts, output)
    )


def combine_partition_covariances(spec: CovarianceSpec, partitions: list[ContrastCovariance]) -> ContrastCovariance:
    """Combine the results of several cluster dimensions and their intersections, with the smallest one-way df."""
    if len(partitions) == 1:
        return partitions[0]
    one_way_partitions = [partition for partition in partitions if partition.sums.is_one_way]
    has_unit_leverage = np.any([partition.has_unit_leverage for partition in one_way_partitions], axis=0)
    is_missing = np.all([np.isnan(partition.std_error) for partition in one_way_partitions], axis=0)
    partition_sums = [partition.sums for partition in partitions]
    std_error, is_negative = combine_multiway_errors(
        spec, partition_sums, [partition.std_error for partition in partitions]
    )
    sums = replace(
        one_way_partitions[0].sums,
        unit_counts=np.min([partition.sums.unit_counts for partition in one_way_partitions], axis=0),
        has_approximate_leverage=any(partition.sums.has_approximate_leverage for partition in partitions),
    )
    if sums.meat.ndim == 3:
        sums.meat = combine_multiway_meat(spec, partition_sums)
    return ContrastCovariance(
        std_error=np.where(has_unit_leverage, np.nan, std_error),
        df=np.fmin.reduce([partition.df for partition in one_way_partitions]),
        has_unit_leverage=has_unit_leverage,
        has_zero_variance=is_missing & ~has_unit_leverage,
        sums=sums,
        has_negative_variance=is_negative & ~has_unit_leverage,
    )


@jit_strict
def _fill_standard_errors(
    meat: FloatArray,
    factors: FloatArray,
    norms: FloatArray,
    is_perfect_fit: BoolArray,
    score_tolerance: FloatArray,
    has_unit_leverage: BoolArray,
    has_zero_variance: BoolArray,
) -> None:
    """Overwrite `factors` with the standard errors, norm·√factor·√meat, and fill `has_zero_variance`.

    A variance counts as zero if √meat is at most `score_tolerance`.
    """
    for group in range(len(factors)):
        for contrast in range(factors.shape[1]):
            norm = norms[group, contrast]
            scale = 0.0 if is_perfect_fit[group] or norm == 0 else norm * np.sqrt(factors[group, contrast])
            meat_sqrt = 0.0 if meat[group, contrast] < 0 else np.sqrt(meat[group, contrast])
            is_zero = meat_sqrt <= score_tolerance[group] and scale > 0 and not has_unit_leverage[group, contrast]
            has_zero_variance[group, contrast] = is_zero
            factors[group, contrast] = np.nan if has_unit_leverage[group, contrast] or is_zero else scale * meat_sqrt


def finalize_contrast_covariance(
    solution: ModelSolution, spec: CovarianceSpec, sums: SandwichSums, norms: FloatArray
) -> ContrastCovariance:
    """Convert the sums of unit contrasts to the standard errors and df of contrasts with these `norms`, (K, q).

    The variance is norm²·factor·meat, with the factor of the estimator.
    """
    estimator = spec.estimator
    meat = _get_diagonal(sums.meat)
    retained_fraction: FloatArray | float = 1.0
    if sums.absorbed_variance_fraction is not None:
        retained_fraction = 1 - np.minimum(
            _get_diagonal(sums.absorbed_variance_fraction), _MAX_ABSORBED_VARIANCE_FRACTION
        )
        meat = meat / retained_fraction ** (1 if estimator.is_trace_calibrated else 2 * spec.leverage_exponent)

    std_error = np.empty(norms.shape)  # holds the variance factors until the kernel overwrites them
    std_error[:] = estimator.compute_unit_count_factor(sums.unit_counts)[:, None] * estimator.compute_model_factor(
        solution, sums
    )
    has_zero_variance = np.empty(norms.shape, bool)
    has_unit_leverage = sums.unit_leverage_share > solution.leverage_tolerance[:, None]
    score_tolerance = np.full(len(std_error), -1.0) if estimator.is_model_based else solution.score_tolerance
    _fill_standard_errors(
        meat.copy(), std_error, norms, solution.is_perfect_fit, score_tolerance, has_unit_leverage, has_zero_variance
    )

    if spec.has_satterthwaite_df:
        df = np.maximum(compute_satterthwaite_df(*compute_q_traces(sums)) * retained_fraction, 1.0)
    elif isinstance(spec.df, float):
        df = np.full(norms.shape, spec.df)
    else:
        df = estimator.compute_df(solution, spec, sums)[:, None] + np.zeros(norms.shape)
    df[norms == 0] = np.inf
    if sums.min_variance is not None:
        min_variance = _get_diagonal(sums.min_variance)
        std_error[has_zero_variance & (min_variance > 0)] = 0.0
        has_zero_variance &= min_variance <= 0
        std_error, matched_df = apply_floor(std_error, df, norms * np.sqrt(min_variance))
        df = matched_df if spec.has_satterthwaite_df else df
    return ContrastCovariance(
        std_error=std_error, df=df, has_unit_leverage=has_unit_leverage, has_zero_variance=has_zero_variance, sums=sums
    )


def _get_diagonal(values: FloatArray) -> FloatArray:
    """Return the diagonals of (K, q, q) matrices, or `values` itself if its shape is (K, q)."""
    return values if values.ndim == 2 else values.diagonal(axis1=1, axis2=2)
