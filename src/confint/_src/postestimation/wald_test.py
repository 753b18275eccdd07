"""The joint Wald test of several restrictions on the estimates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import chdtrc, fdtrc

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import (
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
    format_list,
    format_value,
)
from confint._src.derived.quantities import Quantity, parse_restrictions
from confint._src.intervals.instruments import WeakInstrumentInterval
from confint._src.intervals.wald import WaldInterval, compute_hotelling_adjustment, compute_t_critical_value
from confint._src.model.inference_table import InferenceTable, Linearization, TableKind
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.contrast_components import Accuracy
from confint._src.postestimation.contrasts import compute_combination_covariance, get_directly_solved_model
from confint._src.postestimation.delta_method import (
    BOUNDARY_PROPORTION_REASON,
    WALD_APPROXIMATION,
    depends_on_boundary_proportion,
    describe_standard_errors,
)
from confint._src.postestimation.term_resolution import TermResolver
from confint._src.postestimation.weak_instruments import build_weak_instrument_interval
from confint._src.report.records import WaldTestReport

MAX_RESTRICTIONS = 1_000
_MIN_EIGENVALUE_RATIO = 1e-11  # at or below this, the covariance of the restrictions is singular
_MIN_SINGULAR_VALUE = 1e-11  # at or below this, a combination of unit-length restrictions is redundant
_CONSISTENCY_TOLERANCE = 1e-8  # the relative disagreement that redundant restrictions may have
_LOW_POWER_DF = 2  # denominator df below this get a note

_LOW_POWER = DiagnosticType(
    "low_power", Severity.NOTE, "There are few degrees of freedom for so many equations, so the test has little power."
)


class _Restrictions(NamedTuple):
    """Some restrictions g(θ) = 0, m in all.

    Attributes:
        discrepancies: g at the estimates, of shape (m,).
        linearization: The Jacobian of g there.
    """

    discrepancies: FloatArray
    linearization: Linearization


class _PrincipalAxes(NamedTuple):
    """Uncorrelated restrictions, q in all, that are equivalent to the original ones.

    Attributes:
        interval: Their discrepancies, standard errors and df, each of shape (q,).
        jacobian: Their dense Jacobian, with q rows.
        accuracy: Whether the values are those from before any pickling.
        max_rank: An upper bound on the rank of their covariance.
    """

    interval: WaldInterval
    jacobian: FloatArray
    accuracy: Accuracy
    max_rank: float


def compute_wald_test(selection: EstimateSelection, hypotheses: Sequence[Any]) -> WaldTestReport:
    """Test `hypotheses` about the selected estimates jointly. They may also be passed as one list.

    The restrictions are rotated to q uncorrelated ones, with t statistics t_1, ..., t_q. Then

        F = shrinkage * mean(t_j^2)

    is referred to F(q, df), where the shrinkage and df come from an approximation by Hotelling's T² distribution.
    """
    is_one_list = len(hypotheses) == 1 and isinstance(hypotheses[0], list | tuple)
    hypotheses = tuple(hypotheses[0] if is_one_list else hypotheses)
    restrictions = _linearize_hypotheses(selection, hypotheses)
    axes = _rotate_to_principal_axes(restrictions, hypotheses)
    axis_df = axes.interval.df
    restriction_count = len(axis_df)

    model = selection.table.root.model
    uses_satterthwaite = model is not None and model.covariance_spec.has_satterthwaite_df
    adjustment = compute_hotelling_adjustment(axis_df, restriction_count, uses_satterthwaite, axes.max_rank)
    shrinkage, df = map(float, adjustment)
    statistic = shrinkage * float(np.mean(_compute_t_statistics(axes, restrictions.linearization) ** 2))
    if np.isinf(df):
        p_value = chdtrc(restriction_count, restriction_count * statistic)
    else:
        p_value = fdtrc(restriction_count, df, statistic)
    return WaldTestReport(
        hypotheses=hypotheses,
        statistic=statistic,
        restrictions=restriction_count,
        df=df,
        p_value=float(p_value),
        method=f"Wald test; {describe_standard_errors(restrictions.linearization, axis_df, axes.accuracy)}",
        notes=_collect_notes(selection, restrictions.linearization.jacobian.indices, df),
    )


def _linearize_hypotheses(selection: EstimateSelection, hypotheses: tuple[str, ...]) -> _Restrictions:
    """Parse `hypotheses`, and evaluate their equations and derivatives at the estimates."""
    table = selection.table
    if table.metadata.is_ratio:
        raise UnsupportedOptionError(
            "Ratios are tested on the log scale. Call test() before exp(), or on compare()'s differences."
        )
    resolver = TermResolver(table, selection.indices)
    table.reject_weak_instruments("test()", selection.indexer)
    equations: list[Quantity] = [
        equation
        for text in hypotheses
        for equation in parse_restrictions(text, resolver.valid_names, resolver.resolve_name)
    ]
    if not 0 < len(equations) <= MAX_RESTRICTIONS:
        raise InvalidInputError(
            f"test() takes from 1 to {MAX_RESTRICTIONS:,} equations, as in test('a = 0', 'b = 1'); "
            f"got {len(equations):,}."
        )
    binding = resolver.bind_names(equations)
    if binding.is_per_group and len(resolver.group_indices) > 1:
        first_label = format_value(table.metadata.get_group_label(int(resolver.group_indices[0])))
        raise UnsupportedOptionError(
            f"Each group has its own test. Select a group, as in fit[{first_label}].test(...), or use group labels in "
            "the hypotheses."
        )
    with np.errstate(all="ignore"):
        discrepancies, jacobian = resolver.linearize_quantities(equations, binding.indices_by_name)
    if not np.isfinite(discrepancies).all() or not np.isfinite(jacobian.data).all():
        raise NotEstimableError(f"{format_list(hypotheses)} needs a term that has no finite estimate. See the notes.")
    if depends_on_boundary_proportion(table, jacobian).any():
        raise NotEstimableError(f"{format_list(hypotheses)} cannot be tested: {BOUNDARY_PROPORTION_REASON}.")
    is_linear = all(equation.is_linear for equation in equations)
    return _Restrictions(discrepancies, Linearization(table, jacobian, is_linear=is_linear))


def _rotate_to_principal_axes(restrictions: _Restrictions, hypotheses: tuple[str, ...]) -> _PrincipalAxes:
    """Rotate the restrictions to the principal axes of their covariance.

    The axes do not depend on how the equations are written, and along them the squared t statistics add.

    Raises:
        NotEstimableError: If that covariance is singular.
    """
    discrepancies, linearization = restrictions
    table = linearization.parent
    root_jacobian = linearization.compute_root_jacobian()
    basis = _orthonormalize_restrictions(_whiten_restrictions(table.root, root_jacobian), discrepancies, hypotheses)
    covariance = compute_combination_covariance(table, basis @ linearization.jacobian, joint=True).unscaled_covariance
    assert covariance is not None
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(covariance))
    rotation = eigenvectors.T @ basis
    axis_jacobian = rotation @ linearization.jacobian
    axis_covariance = compute_combination_covariance(table, axis_jacobian)
    max_rank = _compute_max_rank(table.root, root_jacobian)
    is_singular = eigenvalues[0] <= _MIN_EIGENVALUE_RATIO * eigenvalues[-1]
    if not (axis_covariance.std_error > 0).all() or is_singular or len(rotation) > max_rank:
        raise NotEstimableError(
            f"The data cannot test {len(discrepancies)} equations at once: some combination of them has no standard "
            "error, as when there are too few clusters, or one row or cluster determines it. Test fewer."
        )
    interval = WaldInterval(
        estimate=rotation @ discrepancies, std_error=axis_covariance.std_error, df=axis_covariance.df, description=""
    )
    return _PrincipalAxes(
        interval=interval, jacobian=axis_jacobian, accuracy=axis_covariance.accuracy, max_rank=max_rank
    )


def _compute_t_statistics(axes: _PrincipalAxes, linearization: Linearization) -> FloatArray:
    """Compute the t statistic of each axis. With weak instruments, it has the p-value of the widened interval."""
    t_statistics = axes.interval.estimate / axes.interval.std_error
    table = linearization.parent
    fit_interval = table.root.interval_result.interval
    if not isinstance(fit_interval, WeakInstrumentInterval):
        return t_statistics
    axis_linearization = linearization._replace(jacobian=sparse.csr_array(axes.jacobian))
    widened_interval = build_weak_instrument_interval(axis_linearization, axes.interval, fit_interval)
    with np.errstate(all="ignore"):
        p_values = widened_interval.compute_p_value(0.0, "both", table.interval_options.level)
    return np.where(p_values > 0, compute_t_critical_value(p_values / 2, axes.interval.df), t_statistics)


def _collect_notes(selection: EstimateSelection, tested_indices: IntArray, df: float) -> tuple[str, ...]:
    """Return the notes of the tested estimates, and those of a test with `df` denominator degrees of freedom."""
    table = selection.table
    notes = table.list_notes(selection.group_index, tested_indices)
    has_weak_instrument_interval = isinstance(table.root.interval_result.interval, WeakInstrumentInterval)
    keeps_method = table.kind is TableKind.BOOTSTRAP or has_weak_instrument_interval
    if not table.interval_result.interval.is_symmetric and not keeps_method:
        notes.append(WALD_APPROXIMATION())
    if df < _LOW_POWER_DF:
        notes.append(_LOW_POWER())
    return tuple(map(format_diagnostic, notes))


def _compute_max_rank(root: InferenceTable, jacobian: Any) -> float:
    """Bound the rank of the restrictions' covariance by the number of independent units, minus one for each group.

    `jacobian` is in the estimates of `root`, which is not derived. The bound applies under the default covariance or
    Satterthwaite df, and is infinite otherwise.
    """
    model = root.model
    if model is None:
        return np.inf
    is_calibrated = model.covariance_spec.estimator.is_default
    if not (is_calibrated or model.covariance_spec.has_satterthwaite_df):
        return np.inf
    groups = np.unique(root.group_indices[jacobian.indices])
    _, first_submodel_positions = np.unique(groups // model.submodel_count, return_index=True)
    unit_counts = model.coefficient_table.unit_counts[groups[first_submodel_positions]]
    rank = np.maximum(unit_counts - 1, 1).sum()
    if len(unit_counts) > 1 and model.has_shared_clusters:
        total_cluster_count, _ = model.cluster_counts
        return float(min(rank, total_cluster_count - 1))
    return float(rank)


def _whiten_restrictions(root: InferenceTable, jacobian: Any) -> FloatArray:
    """Express the restrictions as row vectors whose inner products are roughly proportional to their covariance.

    `jacobian` is in the estimates of `root`, which is not derived.
    """
    estimate_indices = np.unique(jacobian.indices)
    model = get_directly_solved_model(root)
    weights = jacobian[:, estimate_indices].toarray()
    groups = root.group_indices[estimate_indices]
    if model is None or not len(estimate_indices) or np.ptp(groups):
        return np.asarray(weights * np.nan_to_num(root.columns.std_error[estimate_indices], nan=1.0))
    batch_index, member_index = model.batch_locations[int(groups[0])]
    term_indices = estimate_indices - model.coefficient_table.group_offsets[groups[0]]
    solution = model.covariance_batches[batch_index].solution
    return np.asarray(weights @ solution.whitened_term_contrasts[member_index, term_indices])


def _orthonormalize_restrictions(
    vectors: FloatArray, discrepancies: FloatArray, hypotheses: tuple[str, ...]
) -> FloatArray:
    """Return the (q, m) matrix that maps m restrictions to q orthonormal ones, dropping those that are redundant.

    Args:
        vectors: The whitened restrictions, one per row.
        discrepancies: The difference between the two sides of each restriction at the estimates, of shape (m,).
        hypotheses: The text of the hypotheses, for error messages.

    Raises:
        InvalidInputError: If a restriction is constant, or the restrictions contradict each other.
    """
    norms = np.linalg.norm(vectors, axis=1)
    if not norms.all():
        raise InvalidInputError(
            f"An equation in {format_list(hypotheses)} does not vary with the estimates. Remove it."
        )
    left_vectors, singular_values, _ = np.linalg.svd(vectors / norms[:, None], full_matrices=False)
    is_independent = singular_values > _MIN_SINGULAR_VALUE
    range_basis = left_vectors[:, is_independent]
    scaled_discrepancies = discrepancies / norms
    projection_residuals = scaled_discrepancies - range_basis @ (scaled_discrepancies @ range_basis)
    if np.abs(projection_residuals).max() > _CONSISTENCY_TOLERANCE * np.abs(scaled_discrepancies).max():
        raise InvalidInputError(f"The equations {format_list(hypotheses)} contradict each other. Remove one.")
    return np.asarray((range_basis / singular_values[is_independent]).T / norms)
