"""The extra variance of derived estimates that are averages over the sampled covariates.

Such an estimate has two sources of error: the sampling of the covariates (the sampling part), and the estimation of
the model's coefficients (the coefficient part). Both come from the same units, so they are correlated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.covariance.estimators.default import CalibratedJackknife
from confint._src.covariance.multiway import combine_multiway_covariances, combine_multiway_errors
from confint._src.covariance.specification import CovarianceSpec
from confint._src.derived.averaging import EffectInfluence, SamplingPartition

_DEFAULT_COVARIANCE = CovarianceSpec(CalibratedJackknife())
_MAX_DENSE_SIZE_RATIO = 3  # of the dense influence matrix to its stored entries
_EIGENVALUE_TOLERANCE = 1e-12  # relative to the largest eigenvalue


class InfluenceGramFactors(NamedTuple):
    """The Gram matrix left·rightᵀ of the influence values of m estimates, for one partition into clusters.

    Its 2m rows are the sampling parts of all estimates, followed by their coefficient parts.

    Attributes:
        sign: The partition's sign in the multiway inclusion-exclusion sum.
        is_one_way: Whether the partition is a single cluster dimension, rather than an intersection.
        left: A dense or sparse array: the Gram matrix itself, or the influence values.
        right: The identity in the first case, and the same influence values in the second.
    """

    sign: int
    is_one_way: bool
    left: Any
    right: Any

    @staticmethod
    def from_influences(partition: SamplingPartition, groups: Sequence[EffectInfluence]) -> "InfluenceGramFactors":
        """Build the factors from each group's influence values under `partition`."""
        left, right = _factor_gram(groups, partition.is_shared)
        return InfluenceGramFactors(sign=partition.sign, is_one_way=partition.is_one_way, left=left, right=right)

    def compute_products(self, weights: Any, full_matrix: bool) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute the products of the two parts, for the linear combinations `weights` of shape (q, m).

        Returns:
            Sampling with sampling, coefficient with sampling, and coefficient with coefficient. Each has shape (q, q)
            if `full_matrix`, and otherwise is the diagonal.
        """
        sampling_rows = slice(weights.shape[1])
        coefficient_rows = slice(weights.shape[1], None)

        def compute_bilinear_form(left_rows: slice, right_rows: slice) -> FloatArray:
            """Compute weights · Gram[left_rows, right_rows] · weightsᵀ, or its diagonal."""
            left = weights @ self.left[left_rows]
            right = weights @ self.right[right_rows]
            return np.asarray(sparse.coo_array(left @ right.T).toarray() if full_matrix else (left * right).sum(axis=1))

        return (
            compute_bilinear_form(sampling_rows, sampling_rows),
            compute_bilinear_form(coefficient_rows, sampling_rows),
            compute_bilinear_form(coefficient_rows, coefficient_rows),
        )


def _factor_gram(groups: Sequence[EffectInfluence], shares_clusters: bool) -> tuple[Any, Any]:
    """Return `left` and `right` for the joint Gram matrix of `groups`, dense or sparse depending on their size."""
    if len(groups) == 1:
        return groups[0].cross_products, np.eye(len(groups[0].cross_products))
    # Reorder so that the sampling parts of all groups precede their coefficient parts.
    is_coefficient_part = np.concatenate([np.arange(2).repeat(len(group.cross_products) // 2) for group in groups])
    order = np.argsort(is_coefficient_part, kind="stable")
    identity = sparse.eye_array(len(order), format="csr")[order]
    if not shares_clusters:
        return sparse.block_diag([sparse.csr_array(group.cross_products) for group in groups], format="csr")[
            order
        ], identity
    cluster_ids = np.unique(np.concatenate([group.cluster_ids for group in groups]))
    cluster_indices = [np.searchsorted(cluster_ids, group.cluster_ids) for group in groups]
    stored_count = sum(group.values.size for group in groups)
    if len(order) ** 2 < len(order) * len(cluster_ids) < _MAX_DENSE_SIZE_RATIO * stored_count:
        dense_influence = np.zeros((len(cluster_ids), len(order)))
        column_stops = np.cumsum([len(group.cross_products) for group in groups])
        for group, indices, stop in zip(groups, cluster_indices, column_stops, strict=True):
            dense_influence[indices, stop - len(group.cross_products) : stop] = group.values
        return (dense_influence.T @ dense_influence)[np.ix_(order, order)], np.eye(len(order))
    values = sparse.block_diag([sparse.csr_array(group.values) for group in groups], format="csr")
    cluster_indicators = sparse.eye_array(len(cluster_ids), format="csr")[np.concatenate(cluster_indices)]
    influence = sparse.csr_array(values.T @ cluster_indicators)[order]
    return influence, influence


@dataclass(frozen=True, eq=False)
class CovariateSamplingVariance:
    """The sampling part of the variance of averaged estimates, and its correlation with the coefficient part.

    Attributes:
        partitions: The Gram factors of each partition into clusters.
        within_group_variance: If each group has separate time blocks, the variance to use for combinations within a
            single group.
        group_indices: The group index of each estimate.
    """

    partitions: list[InfluenceGramFactors]
    within_group_variance: "CovariateSamplingVariance | None" = None
    group_indices: IntArray | None = None

    def _compute_products(self, weights: Any, full_matrix: bool) -> tuple[list[FloatArray], FloatArray]:
        """Compute the sampling products of each partition, and all three products summed over cluster dimensions."""
        partition_products = [gram.compute_products(weights, full_matrix) for gram in self.partitions]
        one_way_products = [
            products for gram, products in zip(self.partitions, partition_products, strict=True) if gram.is_one_way
        ]
        return [products[0] for products in partition_products], np.sum(one_way_products, axis=0)

    def _compute_sampling_error(self, weights: Any) -> FloatArray:
        """Compute the sampling part's standard error and its correlation with the coefficient part, of shape (2, q)."""
        partition_variances, one_way_sums = self._compute_products(weights, False)
        sampling_squares, cross_products, coefficient_squares = one_way_sums
        partition_errors = [np.sqrt(np.maximum(variance, 0.0)) for variance in partition_variances]
        std_error, _ = combine_multiway_errors(_DEFAULT_COVARIANCE, self.partitions, partition_errors)
        variance_product = sampling_squares * coefficient_squares
        correlation = np.where(variance_product > 0, cross_products / np.sqrt(variance_product), 0.0).clip(-1, 1)
        result = np.array([std_error, correlation])
        if self.within_group_variance is None or self.group_indices is None:
            return result
        group_indicators = sparse.eye_array(self.group_indices.max() + 1, format="csr")[self.group_indices]
        spans_groups = ((abs(weights) @ group_indicators) > 0).sum(axis=1) > 1
        return np.where(spans_groups, result, self.within_group_variance._compute_sampling_error(weights))

    def add_to_std_error(
        self, weights: Any, std_error: FloatArray, df: FloatArray, sampling_df: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Add the sampling part to the coefficient part's `std_error` and `df`, for the combinations `weights`.

        Both parts come from the same units, so their df do not add as in Welch's formula. With s the coefficient
        part's fraction of the variance, 1 / total_df = s² / df + (1 − s²) / sampling_df, which lies between the two.

        Returns:
            The total standard errors and df, each of shape (q,).
        """
        sampling_error, correlation = self._compute_sampling_error(weights)
        s = np.where(sampling_error > 0, std_error**2 / (std_error**2 + sampling_error**2), 1.0)
        total_variance = std_error**2 + sampling_error**2 + 2 * correlation * std_error * sampling_error
        total_df = np.where(s < 1, 1 / (s**2 / df + (1 - s**2) / sampling_df), df)
        return np.sqrt(np.maximum(total_variance, 0.0)), total_df

    def add_to_covariance(self, weights: Any, coefficient_covariance: FloatArray) -> FloatArray:
        """Add the sampling part to `coefficient_covariance`, of shape (q, q), for the combinations `weights`.

        Sets of combinations that are uncorrelated with the rest are processed separately.
        """
        from scipy.sparse.csgraph import connected_components

        if (
            self.within_group_variance is not None
            and self.group_indices is not None
            and len(np.unique(self.group_indices[weights.indices])) == 1
        ):
            return self.within_group_variance.add_to_covariance(weights, coefficient_covariance)
        partition_covariances, one_way_sums = self._compute_products(weights, True)
        sampling_covariance = combine_multiway_covariances(_DEFAULT_COVARIANCE, self.partitions, partition_covariances)
        matrices = np.nan_to_num([coefficient_covariance, sampling_covariance, *one_way_sums])
        total = coefficient_covariance + matrices[1]
        component_count, component_labels = connected_components(matrices.any(axis=0), directed=False)
        for component in range(component_count):
            indices = np.flatnonzero(component_labels == component)
            cross_covariance = _compute_cross_covariance(*matrices[:, indices[:, None], indices])
            total[np.ix_(indices, indices)] += cross_covariance + cross_covariance.T
        return np.asarray(total)


def _compute_cross_covariance(
    coefficient_covariance: FloatArray,
    sampling_covariance: FloatArray,
    sampling_gram: FloatArray,
    cross_gram: FloatArray,
    coefficient_gram: FloatArray,
) -> FloatArray:
    """Compute the covariance between the two parts, given that they are correlated as their influence values are.

        R = coefficient_gram^(-1/2) · cross_gram · sampling_gram^(-1/2)
        cross_covariance = coefficient_covariance^(1/2) · R · sampling_covariance^(1/2)

    The square roots are symmetric, and are taken in coordinates where the two covariances sum to the identity. The
    result is then invariant to how the combinations are parametrized, and the total is positive semidefinite.
    """
    total = coefficient_covariance + sampling_covariance
    std_errors = np.sqrt(np.abs(total.diagonal()))
    scales = np.where(std_errors > 0, 1 / std_errors, 0.0)
    total_correlation = total * np.outer(scales, scales)
    whitening = _compute_matrix_power(total_correlation, -0.5) * scales
    unwhitening = std_errors[:, None] * _compute_matrix_power(total_correlation, 0.5)
    coefficient_covariance, sampling_covariance, sampling_gram, cross_gram, coefficient_gram = (
        whitening @ matrix @ whitening.T
        for matrix in (coefficient_covariance, sampling_covariance, sampling_gram, cross_gram, coefficient_gram)
    )
    correlations = (
        _compute_matrix_power(coefficient_gram, -0.5) @ cross_gram @ _compute_matrix_power(sampling_gram, -0.5)
    )
    coefficient_root = _compute_matrix_power(coefficient_covariance, 0.5)
    sampling_root = _compute_matrix_power(sampling_covariance, 0.5)
    return np.asarray(unwhitening @ coefficient_root @ correlations @ sampling_root @ unwhitening.T)


def _compute_matrix_power(covariance: FloatArray, exponent: float) -> FloatArray:
    """Raise `covariance` to `exponent`, treating eigenvalues at the level of rounding error as zero."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_nonzero = eigenvalues > _EIGENVALUE_TOLERANCE * max(eigenvalues[-1], 0.0)
    return np.asarray(
        (eigenvectors[:, is_nonzero] * eigenvalues[is_nonzero] ** exponent) @ eigenvectors[:, is_nonzero].T
    )
