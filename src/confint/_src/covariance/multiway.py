"""Multiway clustering: inclusion-exclusion over cluster dimensions (Cameron, Gelbach and Miller, 2011)."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import SandwichSums

_MIN_RELATIVE_VARIANCE = 1e-10  # relative to the largest one-way variance; anything smaller counts as not positive
_MIN_ONE_WAY_FRACTION = 0.1  # of the summed one-way covariances, which the default must reach in every direction
_EIGENVALUE_TOLERANCE = 1e-12


class SignedPartition(Protocol):
    """One term of the inclusion-exclusion sum."""

    @property
    def sign(self) -> int:
        """The sign of the term, 1 or −1."""

    @property
    def is_one_way(self) -> bool:
        """Whether the term is for one cluster dimension, rather than an intersection."""


def combine_multiway_errors(
    spec: CovarianceSpec, partitions: Sequence[SignedPartition], std_errors: Sequence[FloatArray]
) -> tuple[FloatArray, BoolArray]:
    """Combine the partitions' standard errors as √(Σ sign·std_error²), and flag variances that are not positive.

    The default covariance is never below a one-way result. Residuals may cancel in every cluster of one dimension and
    still show the error in another, so a NaN counts as zero.
    """
    pairs = list(zip(partitions, std_errors, strict=True))
    max_one_way_variance = np.fmax.reduce([std_error for partition, std_error in pairs if partition.is_one_way]) ** 2
    variance = sum(partition.sign * np.nan_to_num(std_error) ** 2 for partition, std_error in pairs)
    if spec.estimator.is_default:
        return np.sqrt(np.maximum(variance, max_one_way_variance)), np.zeros(max_one_way_variance.shape, bool)
    is_negative = variance < _MIN_RELATIVE_VARIANCE * max_one_way_variance
    return np.sqrt(np.where(is_negative | np.isnan(max_one_way_variance), np.nan, variance)), is_negative


def combine_multiway_covariances(
    spec: CovarianceSpec, partitions: Sequence[SignedPartition], covariances: Sequence[FloatArray]
) -> FloatArray:
    """Combine the partitions' covariance matrices, (..., q, q), as Σ sign·covariance.

    The default needs a valid covariance matrix, so it omits the intersections where the sum is not safely positive.
    """
    if len(partitions) == 1:
        return covariances[0]
    pairs = list(zip(partitions, covariances, strict=True))
    signed_sum = np.sum([partition.sign * covariance for partition, covariance in pairs], axis=0)
    if not spec.estimator.is_default:
        return np.asarray(signed_sum)
    one_way_sum = np.sum([covariance for partition, covariance in pairs if partition.is_one_way], axis=0)
    scales = np.sqrt(one_way_sum.diagonal(axis1=-2, axis2=-1))
    scales = np.where(scales > 0, scales, 1.0)
    scaled_excess = (signed_sum - _MIN_ONE_WAY_FRACTION * one_way_sum) / scales[..., None] / scales[..., None, :]
    min_eigenvalue = np.linalg.eigvalsh(np.nan_to_num(scaled_excess))[..., 0]
    return np.asarray(np.where(min_eigenvalue[..., None, None] >= -_EIGENVALUE_TOLERANCE, signed_sum, one_way_sum))


def combine_multiway_meat(spec: CovarianceSpec, partition_sums: Sequence[SandwichSums]) -> FloatArray:
    """Combine the partitions' meat matrices, (K, q, q), each multiplied by its small-sample factor."""
    if len(partition_sums) == 1:
        return partition_sums[0].meat
    scaled_meats = [
        sums.meat * spec.estimator.compute_unit_count_factor(sums.unit_counts)[:, None, None] for sums in partition_sums
    ]
    return combine_multiway_covariances(spec, partition_sums, scaled_meats)
