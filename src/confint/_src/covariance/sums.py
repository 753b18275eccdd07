"""The sums of one pass over rows or clusters, and the Satterthwaite degrees of freedom that follow from them.

Coordinates are whitened (H = I) and a contrast c has unit length. Unit g, a row or a cluster, has score s_g, Hessian
H_g and a leverage-adjusted direction v_g. Define

    influence_g = v_gᵀs_g        a_g = v_gᵀH_g v_g        b_g = H_g v_g        q_g = a_g − |b_g|².

The matrix Q has q_g on its diagonal and −b_g·b_h off it, and df = (tr Q)² / tr Q² (Bell and McCaffrey, 2002). Five
*trace sums* are cheap: Σ q, Σ q², Σ |b|², Σ |b|⁴ and Σ a·|b|².

The rest of tr Q² is the *off-diagonal sum*, Σ (b_g·b_h)² over g ≠ h, which costs O(p²) for each unit and contrast.
With M = Σ bbᵀ it is ‖M‖² − Σ |b|⁴, and ‖M‖² lies between (tr M)² / rank and Σ a·|b|². So it is computed only where
those bounds leave 1/df uncertain, and then only from the units whose a_g is large enough to matter.

Array shapes in this package use K for the number of `by=` groups, p for coefficients and q for contrasts.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray
from confint._src.kernels.jit import jit_strict

# The indices of the trace sums, in the order in which the kernels write them.
TRACE_Q = 0  # Σ q
Q_SQUARED_SUM = 1  # Σ q²
TRACE_M = 2  # Σ |b|²
B_FOURTH_SUM = 3  # Σ |b|⁴
M_NORM_BOUND = 4  # Σ a·|b|²
TRACE_SUM_COUNT = 5

# An error in 1/df that moves the confidence limits by less than 1e-6 of the interval's width.
INVERSE_DF_TOLERANCE = 7e-7
MIN_NEGLIGIBLE_DF = 1000  # a lower bound on the df of at least this is not reported as a bound
_DOMINANCE_RATIO = 10  # of Σ |b|² to Σ q, above which one unit nearly determines the contrast


class CovarianceOutput(Enum):
    """The output that a covariance pass computes."""

    VARIANCES = 1
    MATRIX = 2
    QUADRATIC_FORMS = 3  # the matrix, and quadratic forms that give any contrast's standard error without the data
    QUARTIC_FORM = 4  # only tr Q² as a quartic form; the same as MATRIX if the df are not Satterthwaite's


@dataclass
class SandwichSums:
    """The sandwich sums of each group and contrast.

    Attributes:
        meat: The meat: sums of squared influence values, (K, q), or of their products, (K, q, q).
        satterthwaite_sums: The five trace sums, (K, 5, q).
        off_diagonal_sum: The off-diagonal sum, (K, q).
        unit_leverage_share: The fraction of the contrast that lies in directions that a single unit determines, (K, q).
        unit_counts: The number of independent units, (K,).
        quadratic_forms: The quadratic forms for tr Q, a bound on tr Q² and `unit_leverage_share`, (K, 3, q, q).
        sign: The sign of these sums in multiway inclusion-exclusion.
        is_one_way: Whether the sums are for one cluster dimension, rather than an intersection.
        lags: The HAC lag count, (K,).
        nested_rank: The rank of the absorbed factors that CR1 does not count.
        absorbed_variance_fraction: The fraction of the variance that absorbed effects remove from cluster scores,
            shaped like the meat.
        min_variance: The minimum variance for grouped rows, shaped like the meat.
        has_approximate_leverage: Whether the leverage of absorbed factors is approximated.
        quartic_form: The coefficients of tr Q², (K, m), as `covariance.quartic` orders them.
        is_quartic_form_exact: Whether that form is within the tolerance, rather than an upper bound, (K,).
    """

    meat: FloatArray
    satterthwaite_sums: FloatArray
    off_diagonal_sum: FloatArray
    unit_leverage_share: FloatArray
    unit_counts: FloatArray
    quadratic_forms: FloatArray | None = None
    sign: int = 1
    is_one_way: bool = True
    lags: FloatArray | None = None
    nested_rank: FloatArray | float = 0.0
    absorbed_variance_fraction: FloatArray | None = None
    min_variance: FloatArray | None = None
    has_approximate_leverage: bool = False
    quartic_form: FloatArray | None = None
    is_quartic_form_exact: BoolArray | bool = False


@jit_strict
def _fill_lower_bounds(
    trace_sums: FloatArray, rank: FloatArray, lower_bounds: FloatArray, is_uncertain: BoolArray
) -> None:
    """Write the results of `bound_off_diagonal_sum` to `lower_bounds` and `is_uncertain`."""
    for group in range(len(trace_sums)):
        for contrast in range(trace_sums.shape[2]):
            trace_q = trace_sums[group, TRACE_Q, contrast]
            trace_m = trace_sums[group, TRACE_M, contrast]
            diagonal_sum = trace_sums[group, B_FOURTH_SUM, contrast]
            min_squared_norm = trace_m * trace_m / rank[group]
            lower_bounds[group, contrast] = 0.0 if min_squared_norm < diagonal_sum else min_squared_norm - diagonal_sum
            bound_gap = trace_sums[group, M_NORM_BOUND, contrast] - min_squared_norm
            is_loose = bound_gap > INVERSE_DF_TOLERANCE * trace_q * trace_q
            has_dominant_unit = trace_m > _DOMINANCE_RATIO * trace_q
            is_uncertain[group, contrast] = (is_loose and rank[group] > 1) or has_dominant_unit


def bound_off_diagonal_sum(trace_sums: FloatArray, rank: FloatArray) -> tuple[FloatArray, BoolArray]:
    """Compute the lower bound on the off-diagonal sum, and flag where it is not accurate enough; both (K, q).

    With one parameter the bound is exact, up to rounding.
    """
    shape = trace_sums.shape[::2]
    lower_bounds = np.empty(shape)
    is_uncertain = np.empty(shape, bool)
    _fill_lower_bounds(np.ascontiguousarray(trace_sums), rank, lower_bounds, is_uncertain)
    return lower_bounds, is_uncertain


def compute_negligible_threshold(trace_sums: FloatArray) -> FloatArray:
    """Compute the threshold on a below which units may be omitted from the off-diagonal sum, (K, q).

    Omitting all of them changes ‖M‖² by at most 2·threshold·tr M, which moves 1/df by half its tolerance.
    """
    return INVERSE_DF_TOLERANCE / 4 * trace_sums[:, TRACE_Q] ** 2 / trace_sums[:, TRACE_M]


def compute_q_traces(sums: SandwichSums) -> tuple[FloatArray, FloatArray]:
    """Compute tr Q and tr Q², each (K, q)."""
    return sums.satterthwaite_sums[:, TRACE_Q], sums.satterthwaite_sums[:, Q_SQUARED_SUM] + sums.off_diagonal_sum


def compute_satterthwaite_df(trace_q: FloatArray, trace_q_squared: FloatArray) -> FloatArray:
    """Compute df = max(1, (tr Q)² / tr Q²) (Satterthwaite, 1946)."""
    return np.maximum(trace_q**2 / trace_q_squared, 1.0)


def concatenate_group_sums(group_sums: list[SandwichSums]) -> SandwichSums:
    """Concatenate the sums of groups that were accumulated separately."""
    if len(group_sums) == 1:
        return group_sums[0]
    field_names = ["meat", "satterthwaite_sums", "off_diagonal_sum", "unit_leverage_share", "unit_counts"]
    if group_sums[0].quadratic_forms is not None:
        field_names.append("quadratic_forms")
    arrays = (np.concatenate([getattr(sums, name) for sums in group_sums]) for name in field_names)
    combined = SandwichSums(*arrays)  # type: ignore[arg-type]
    combined.absorbed_variance_fraction = np.concatenate(
        [
            0 * sums.meat if sums.absorbed_variance_fraction is None else sums.absorbed_variance_fraction
            for sums in group_sums
        ]
    )
    combined.has_approximate_leverage = any(sums.has_approximate_leverage for sums in group_sums)
    quartic_forms = [sums.quartic_form for sums in group_sums if sums.quartic_form is not None]
    if quartic_forms:
        missing_form = np.full_like(quartic_forms[0], np.nan)
        combined.quartic_form = np.concatenate(
            [missing_form if sums.quartic_form is None else sums.quartic_form for sums in group_sums]
        )
        combined.is_quartic_form_exact = np.hstack([sums.is_quartic_form_exact for sums in group_sums])
    return combined
