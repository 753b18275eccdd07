"""Standard errors of any number of contrasts at O(p²) each, from a few p×p matrices and without the data."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.columns import layout
from confint._src.covariance.contrast_covariance import (
    ContrastCovariance,
    combine_partition_covariances,
    finalize_contrast_covariance,
)
from confint._src.covariance.multiway import combine_multiway_meat
from confint._src.covariance.passes import accumulate_sandwich_sums
from confint._src.covariance.quartic import build_pair_matrix, count_monomials, count_pairs, evaluate_quartic_form
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import Q_SQUARED_SUM, TRACE_Q, TRACE_SUM_COUNT, CovarianceOutput, SandwichSums
from confint._src.frame.dependence import SamplingUnits
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import multiply_by_group_matrices
from confint._src.kernels.threads import get_thread_buffer
from confint._src.solvers.solution import ModelSolution

_MIN_SQUARED_NORM = 1e-300  # avoids 0 / 0 for a zero contrast

# Limits on the quartic forms, which cap the time and size of a pickle.
_MAX_QUARTIC_PARAMETERS = 40
_MAX_QUARTIC_COEFFICIENTS = 250_000  # over all groups
_QUARTIC_OVERHEAD_CONTRASTS = 64  # the fixed cost of a quartic form, as a number of contrasts in a covariance pass


@dataclass(frozen=True)
class CovarianceQuadraticForms:
    """The quadratic forms that give the sandwich sums of any contrast, in the notation of `covariance.sums`.

    Σ influence², tr Q and the fraction that one unit determines are quadratic in the contrast, and therefore exact.
    tr Q² is quartic. Until `add_quartic_forms` it is replaced by a quadratic form that bounds it from above, which
    gives a lower bound on the df.

    Attributes:
        partition_sums: The sums of each cluster partition, with the identity matrix as the contrasts.
    """

    partition_sums: list[SandwichSums]

    @staticmethod
    def from_solution(
        solution: ModelSolution, spec: CovarianceSpec, dependence: SamplingUnits | None
    ) -> "CovarianceQuadraticForms":
        """Accumulate the quadratic forms from the data."""
        partition_sums = _accumulate_forms(solution, spec, dependence, CovarianceOutput.QUADRATIC_FORMS)
        empty = np.zeros((len(solution.n), 0))
        return CovarianceQuadraticForms(
            [
                replace(sums, satterthwaite_sums=empty, off_diagonal_sum=empty, unit_leverage_share=empty)
                for sums in partition_sums
            ]
        )

    def add_quartic_forms(
        self, solution: ModelSolution, spec: CovarianceSpec, dependence: SamplingUnits | None
    ) -> "CovarianceQuadraticForms":
        """Return these forms with tr Q² as a quartic form, unless the df do not use it or a size limit is exceeded."""
        group_count, coefficient_count = solution.term_coefficients.shape
        if (
            not spec.has_satterthwaite_df
            or not 0 < coefficient_count <= _MAX_QUARTIC_PARAMETERS
            or group_count * count_monomials(coefficient_count) > _MAX_QUARTIC_COEFFICIENTS
        ):
            return self
        quartic_sums = _accumulate_forms(solution, spec, dependence, CovarianceOutput.QUARTIC_FORM)
        return CovarianceQuadraticForms(
            [
                replace(sums, quartic_form=quartic.quartic_form, is_quartic_form_exact=quartic.is_quartic_form_exact)
                for sums, quartic in zip(self.partition_sums, quartic_sums, strict=True)
            ]
        )

    def is_quartic_form_cheaper(self, contrast_count: int) -> bool:
        """Return whether a single group's df cost less from a quartic form than from a pass with the contrasts.

        In units of p²/2 multiplications, with n units, m contrasts and d = p(p + 1)/2, the pass costs m·n. The form
        costs about 4d·(n + d) to build and m·d to evaluate.
        """
        n = float(self.unit_counts[0])
        d = count_pairs(self.partition_sums[0].meat.shape[2])
        form_cost = 4 * d * (n + d) + contrast_count * d + _QUARTIC_OVERHEAD_CONTRASTS * n
        return select_strategy("uses_quartic_form", form_cost < contrast_count * n)

    @cached_property
    def _pair_matrices(self) -> list[FloatArray | None]:
        """The first group's quartic form in each partition, as the matrix that `evaluate_quartic_form` takes."""
        return [
            None if sums.quartic_form is None else build_pair_matrix(sums.quartic_form[0], sums.meat.shape[2])
            for sums in self.partition_sums
        ]

    @property
    def has_exact_df(self) -> BoolArray:
        """Whether each group's Satterthwaite df are exact, rather than a lower bound, (K,)."""
        is_exact = np.ones(len(self.partition_sums[0].meat), bool)
        for sums in self.partition_sums:
            if sums.is_one_way:
                is_exact &= sums.is_quartic_form_exact
        return is_exact

    def compute_whitened_covariance(self, spec: CovarianceSpec) -> FloatArray:
        """Compute the combined meat, (K, p, p), which gives the correlations of whitened contrasts."""
        with np.errstate(all="ignore"):
            return combine_multiway_meat(spec, self.partition_sums)

    def project_meat(self, spec: CovarianceSpec, contrasts: FloatArray) -> FloatArray:
        """Compute the meat, (K, q, q), of whitened `contrasts`, (K, q, p).

        The partitions are combined after the projection, because whether their signed sum is positive definite depends
        on the subspace.
        """
        projected_sums = [
            replace(sums, meat=contrasts @ sums.meat @ contrasts.swapaxes(1, 2)) for sums in self.partition_sums
        ]
        return combine_multiway_meat(spec, projected_sums)

    @property
    def unit_counts(self) -> FloatArray:
        """The number of independent units in each group, summed over the partitions."""
        return np.asarray(sum(sums.unit_counts for sums in self.partition_sums))

    def select_group(self, group: int) -> "CovarianceQuadraticForms":
        """Select the quadratic forms of one group."""

        def select_group(sums: SandwichSums) -> SandwichSums:
            """Slice every array field of `sums` to the group."""
            arrays: dict[str, Any] = {
                name: value[group : group + 1] for name, value in vars(sums).items() if isinstance(value, np.ndarray)
            }
            return replace(sums, **arrays)

        return CovarianceQuadraticForms(list(map(select_group, self.partition_sums)))

    def evaluate_groups(
        self, solution: ModelSolution, spec: CovarianceSpec, contrasts: FloatArray
    ) -> list[ContrastCovariance]:
        """Compute the standard errors and df of whitened `contrasts`, (K, q, p), for each group in turn."""
        return [
            self.select_group(group).compute_contrast_covariance(solution.select_group(group), spec, rows.T.copy())
            for group, rows in enumerate(contrasts)
        ]

    def compute_contrast_covariance(
        self, solution: ModelSolution, spec: CovarianceSpec, contrasts: FloatArray
    ) -> ContrastCovariance:
        """Compute the standard error and df of each column of whitened `contrasts`, (p, q), in a single group."""
        squared_norms = compute_observation_dot_products(contrasts, contrasts)
        segments = layout.build_single_segment(contrasts.shape[1])
        product_buffer = get_thread_buffer("image", *contrasts.shape)
        norms = np.sqrt(squared_norms)[None]
        squared_norms = np.maximum(squared_norms, _MIN_SQUARED_NORM)

        def evaluate_form(matrix: FloatArray, is_needed: bool = True) -> FloatArray:
            """Compute cᵀ·matrix·c / |c|² for each contrast c, from the lower triangle of the symmetric `matrix`."""
            if not is_needed or not matrix.any():
                return np.zeros(norms.shape)
            multiply_by_group_matrices(
                (np.tril(matrix) + np.tril(matrix, -1))[None], contrasts, segments, product_buffer
            )
            return np.asarray(compute_observation_dot_products(contrasts, product_buffer) / squared_norms)[None]

        def evaluate_trace_q_squared(sums: SandwichSums, pair_matrix: FloatArray | None) -> FloatArray:
            """Compute tr Q² from an exact quartic form, or else the least of its stored upper bounds."""
            assert sums.quadratic_forms is not None
            bound_matrix = sums.quadratic_forms[0, 1]
            if pair_matrix is None:
                return evaluate_form(bound_matrix, spec.has_satterthwaite_df)
            values = evaluate_quartic_form(pair_matrix, contrasts / np.sqrt(squared_norms))
            return values if np.all(sums.is_quartic_form_exact) else np.fmin(evaluate_form(bound_matrix), values)

        def evaluate_partition(sums: SandwichSums, pair_matrix: FloatArray | None) -> ContrastCovariance:
            """Compute the standard errors and df under one cluster partition."""
            assert sums.quadratic_forms is not None
            trace_sums = np.zeros((1, TRACE_SUM_COUNT, contrasts.shape[1]))
            trace_sums[:, TRACE_Q] = evaluate_form(sums.quadratic_forms[0, 0], spec.needs_traces)
            trace_sums[:, Q_SQUARED_SUM] = evaluate_trace_q_squared(sums, pair_matrix)  # includes the off-diagonal sum
            contrast_sums = replace(
                sums,
                absorbed_variance_fraction=None
                if sums.absorbed_variance_fraction is None
                else evaluate_form(sums.absorbed_variance_fraction[0]),
                meat=evaluate_form(sums.meat[0]),
                satterthwaite_sums=trace_sums,
                off_diagonal_sum=np.zeros(norms.shape),
                unit_leverage_share=evaluate_form(sums.quadratic_forms[0, 2]),
                min_variance=None if sums.min_variance is None else evaluate_form(sums.min_variance[0]),
            )
            return finalize_contrast_covariance(solution, spec, contrast_sums, norms)

        return combine_partition_covariances(
            spec, list(map(evaluate_partition, self.partition_sums, self._pair_matrices))
        )


def _accumulate_forms(
    solution: ModelSolution, spec: CovarianceSpec, dependence: SamplingUnits | None, output: CovarianceOutput
) -> list[SandwichSums]:
    """Accumulate the sums of each partition, with the identity matrix as the contrasts."""
    group_count, coefficient_count = solution.term_coefficients.shape
    identities = np.tile(np.eye(coefficient_count), (group_count, 1, 1))
    with np.errstate(all="ignore"):
        return accumulate_sandwich_sums(solution, spec, dependence, identities, output)
