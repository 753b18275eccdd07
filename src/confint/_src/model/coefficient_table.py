"""The coefficient table: an estimate, standard error and df for each group and term, with their diagnostics."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.covariance.contrast_covariance import ContrastCovariance, compute_contrast_covariance
from confint._src.covariance.specification import CovarianceSpec, UnitSummary
from confint._src.covariance.sums import CovarianceOutput
from confint._src.frame.dependence import SamplingUnits, unpack_sampling_units
from confint._src.frame.design import DesignInfo, generate_design_warnings
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.solvers.solution import ModelSolution

# Thresholds beyond which a diagnostic note is added.
_MIN_RELIABLE_DF = 4
_DF_ROUNDING_TOLERANCE = 1e-6
_PANEL_ROWS_PER_PERIOD = 2  # with this many rows per period on average, the data may be a panel

_POSSIBLE_PANEL = DiagnosticType(
    "possible_panel",
    Severity.NOTE,
    "Rows far apart in time count as independent. If this is a panel, whose units may have lasting shocks of their "
    "own, add cluster= for the unit.",
)
_SINGLE_CLUSTER = DiagnosticType(
    "single_cluster",
    Severity.NOT_ESTIMABLE,
    "there is a single cluster of {units!r}, so the variance between clusters cannot be estimated. "
    "At least 2 are needed",
)
_LOW_DF = DiagnosticType(
    "low_df",
    Severity.NOTE,
    "Under {min_df} effective degrees of freedom for {terms}: a few {units} dominate the variance, so the coverage is "
    "approximate.",
)
_ZERO_CURVATURE = DiagnosticType(
    "zero_curvature",
    Severity.WARNING,
    "No standard error for {terms}: the Hessian is singular, because too few distinct outcomes lie near the fit.",
)
_LEVERAGE_OVERFLOW = DiagnosticType(
    "leverage_overflow",
    Severity.WARNING,
    "No standard error for {terms}: under {vcov}, its leverage makes it overflow.",
)
_COLLINEAR_TERMS = DiagnosticType(
    "collinear_terms",
    Severity.WARNING,
    "No estimate for {terms}: collinear with {other_terms}. The others are those of the model without it.",
)
_SEPARATION = DiagnosticType(
    "separation",
    Severity.WARNING,
    "Separation: the outcome is predicted perfectly in some rows, so there is no finite estimate for {terms} (±inf, "
    "or NaN where the sign is undetermined too). Any other terms come from the remaining rows.",
)
_UNIT_LEVERAGE = DiagnosticType(
    "unit_leverage",
    Severity.WARNING,
    "No robust standard error for {terms}: a single {unit} determines it, and leaves no residual to show its error. "
    "{hint}",
)
_ZERO_VARIANCE = DiagnosticType(
    "zero_variance",
    Severity.WARNING,
    "No standard error for {terms}: the residuals that affect it {state}, so its variance cannot be estimated.",
)
_NEGATIVE_VARIANCE = DiagnosticType(
    "negative_variance",
    Severity.WARNING,
    "No standard error for {terms}: under {vcov}, its variance over several columns of clusters is negative or zero. "
    "The default vcov has one.",
)


class GroupBatchFit(NamedTuple):
    """A batch of groups that share a design and were fitted together.

    Attributes:
        group_indices: The indices of the groups.
        design: Their common design.
        solution: The solver output for all of them.
        terms: The term names.
    """

    group_indices: IntArray
    design: DesignInfo
    solution: ModelSolution
    terms: list[str]


@dataclass(frozen=True, eq=False)
class CoefficientTable:
    """The m coefficients of K groups under one covariance specification, in order of group and then term.

    Attributes:
        terms: The name of each coefficient.
        group_indices: The group index of each coefficient, of shape (m,).
        group_offsets: The index of each group's first coefficient, followed by m, of shape (K + 1,).
        estimate: The coefficients, of shape (m,).
        std_error: Their standard errors, of shape (m,).
        df: Their degrees of freedom, of shape (m,).
        n: The sample size of each group, of shape (K,).
        unit_counts: The number of independent units (rows, clusters or time blocks) of each group, of shape (K,).
        is_perfect_fit: Whether each group is fitted perfectly, of shape (K,).
        covariance_blocks: For each batch, one matrix per member that has its coefficients' correlations once it is
            normalized.
        description: A description of the interval method.
        method_details: The end of that description, on any lag count or approximation.
        diagnostics: The diagnostic messages.
        failures: The reason for each group that has no estimates, by group index.
        lags: Under HAC, the lag count of each group that has a fit; else None.
    """

    terms: list[str]
    group_indices: IntArray
    group_offsets: IntArray
    estimate: FloatArray
    std_error: FloatArray
    df: FloatArray
    n: FloatArray
    unit_counts: FloatArray
    is_perfect_fit: BoolArray
    covariance_blocks: list[FloatArray]
    description: str
    method_details: str
    diagnostics: Diagnostics
    failures: dict[int, Diagnostic]
    lags: FloatArray | None

    def get_estimate_indices(self, batch: GroupBatchFit) -> IntArray:
        """Return the indices of a batch's coefficients, of shape (member count, term count)."""
        return self.group_offsets[batch.group_indices, None] + np.arange(len(batch.terms))


def build_coefficient_table(
    batches: list[GroupBatchFit],
    failures: dict[int, Diagnostic],
    n: FloatArray,
    spec: CovarianceSpec,
    clusters: SamplingUnits | None,
) -> CoefficientTable:
    """Compute the coefficient table of solved batches under a covariance specification.

    Args:
        batches: The solved groups.
        failures: The reason for each group that is in no batch. These groups get the terms of the widest batch.
        n: The sample size of each group.
        spec: The covariance specification.
        clusters: The dependence structure, or None for independent rows.
    """
    group_count = len(n)
    terms, term_counts = _list_terms(batches, group_count)
    starts = np.zeros(group_count + 1, np.int64)
    term_counts.cumsum(out=starts[1:])

    values = np.full((3, starts[-1]), np.nan)
    unit_counts = np.zeros(group_count)
    is_perfect_fit = np.zeros(group_count, bool)
    notes = Diagnostics()
    failures = dict(failures)
    batch_sums = []
    for batch in batches:
        solution = batch.solution
        members = batch.group_indices
        covariance = compute_contrast_covariance(
            solution, spec, clusters, solution.whitened_term_contrasts, CovarianceOutput.MATRIX
        )
        batch_failures = solution.failures | _find_single_cluster_failures(spec, solution, covariance)
        failures |= {int(members[member_index]): reason for member_index, reason in batch_failures.items()}
        batch_values = _stack_coefficient_values(batch, covariance)
        values[:, starts[members, None] + np.arange(len(batch.terms))] = batch_values
        unit_counts[members] = covariance.sums.unit_counts
        is_perfect_fit[members] = solution.is_perfect_fit
        batch_sums.append(covariance.sums)
        _add_batch_notes(batch, spec, covariance, batch_values, build_success_mask(len(members), batch_failures), notes)
    estimate, std_error, df = values

    description = spec.describe_method(normal=not np.isfinite(df).any() and not np.isnan(df).all())
    description += batches[0].solution.loss.description_suffix
    batch_lags = [sums.lags for sums in batch_sums if sums.lags is not None]
    lags = np.concatenate(batch_lags) if batch_lags else None
    units = UnitSummary(dependence=clusters, n=n, unit_counts=unit_counts, lags=lags)
    method_details = spec.estimator.describe_tuning(spec, units)
    _add_panel_note(spec, units, notes)
    for diagnostic, is_affected in spec.estimator.generate_diagnostics(spec, units):
        notes.add_diagnostic(diagnostic, np.flatnonzero(is_affected & build_success_mask(group_count, failures)))
    if any(sums.has_approximate_leverage for sums in batch_sums):
        method_details += "; the leverage of the absorbed effects is approximated from the sizes of their levels"
    if any(batch.solution.fixed_effects and not batch.solution.fixed_effects.is_rank_exact for batch in batches):
        method_details += "; the rank of the absorbed effects is an upper bound"
    return CoefficientTable(
        terms=terms,
        group_indices=np.arange(group_count).repeat(term_counts),
        group_offsets=starts,
        estimate=estimate,
        std_error=std_error,
        df=df,
        n=n,
        unit_counts=unit_counts,
        is_perfect_fit=is_perfect_fit,
        covariance_blocks=[sums.meat for sums in batch_sums],
        description=description + method_details,
        method_details=method_details,
        diagnostics=notes,
        failures=failures,
        lags=lags,
    )


def _list_terms(batches: list[GroupBatchFit], group_count: int) -> tuple[list[str], IntArray]:
    """Return the term names of all groups, concatenated, and the number of terms in each group."""
    widest_names = max((batch.terms for batch in batches), key=len)
    if len(batches) == 1:
        return widest_names * group_count, np.full(group_count, len(widest_names))
    names_by_group = {group: batch.terms for batch in batches for group in batch.group_indices.tolist()}
    name_lists = [names_by_group.get(group, widest_names) for group in range(group_count)]
    return list(chain.from_iterable(name_lists)), np.fromiter(map(len, name_lists), np.int64, group_count)


def _add_panel_note(spec: CovarianceSpec, units: UnitSummary, notes: Diagnostics) -> None:
    """Add a note for `time=` without `cluster=` if the data may be a panel."""
    _, time_index = unpack_sampling_units(units.dependence)
    if time_index is not None and not spec.cluster_names:
        notes.add_diagnostic(
            _POSSIBLE_PANEL(),
            np.flatnonzero(units.n >= _PANEL_ROWS_PER_PERIOD * len(time_index.times)),
        )


def _find_single_cluster_failures(
    spec: CovarianceSpec, solution: ModelSolution, covariance: ContrastCovariance
) -> dict[int, Diagnostic]:
    """Return a failure reason for each member of the batch that has only one cluster.

    A group that separation leaves with one cluster does not fail. Its remaining terms are reported as determined by
    that cluster.
    """
    if spec.cluster_label is None:
        return {}
    has_single_cluster = (covariance.sums.unit_counts == 1) & (
        solution.separation_limits is None or ~solution.separation_limits.any(axis=1)
    )
    failure = _SINGLE_CLUSTER(units=spec.cluster_label)
    return dict.fromkeys(np.flatnonzero(has_single_cluster).tolist(), failure)


def _find_estimable_terms(solution: ModelSolution) -> BoolArray:
    """Return the mask, of shape (member count, term count), of terms that are neither aliased nor separated."""
    if solution.separation_limits is None:
        return solution.preconditioner.is_unaliased
    is_estimable: BoolArray = solution.preconditioner.is_unaliased & (solution.separation_limits == 0)
    return is_estimable


def _stack_coefficient_values(batch: GroupBatchFit, covariance: ContrastCovariance) -> FloatArray:
    """Stack estimate, standard error and df into shape (3, member count, term count).

    An undefined value is NaN. The estimate of a separated term is its limit, ±inf or NaN.
    """
    solution = batch.solution
    values = np.array([solution.term_coefficients, covariance.std_error, covariance.df])
    is_estimable = _find_estimable_terms(solution)
    has_std_error = np.isfinite(covariance.std_error) & is_estimable
    if solution.has_zero_curvature is not None:
        has_std_error = has_std_error & ~solution.has_zero_curvature
    if np.count_nonzero(has_std_error) < has_std_error.size:
        values[0, ~is_estimable] = np.nan
        values[1:, ~has_std_error] = np.nan
    if solution.separation_limits is not None:
        values[0] = np.where(solution.separation_limits != 0, solution.separation_limits, values[0])
    return values


def build_success_mask(group_count: int, failures: Collection[int]) -> BoolArray:
    """Build a mask of shape (group_count,) that is False at the indices in `failures`."""
    is_valid = ~np.zeros(group_count, bool)
    if failures:
        is_valid[list(failures)] = False
    return is_valid


def _get_unit_names(spec: CovarianceSpec) -> tuple[str, str]:
    """Return the singular and plural name of the independent unit."""
    if spec.cluster_names:
        return "cluster", "clusters"
    if spec.time_name is None:
        return "row", "rows"
    return "block of time", "blocks of time"


def _add_term_note(notes: Diagnostics, batch: GroupBatchFit, diagnostic: Diagnostic, flags: BoolArray) -> None:
    """Add `diagnostic` with the names of the terms that `flags` marks in each group."""
    notes.add_term_diagnostics(diagnostic, flags, batch.terms, batch.group_indices)


def _add_batch_notes(
    batch: GroupBatchFit,
    spec: CovarianceSpec,
    covariance: ContrastCovariance,
    values: FloatArray,
    is_valid: BoolArray,
    notes: Diagnostics,
) -> None:
    """Add the diagnostics of one batch. `values` stacks estimate, std_error and df; `is_valid` excludes failures."""
    _, std_error, df = values
    for diagnostic in generate_design_warnings(batch.design):
        notes.add_diagnostic(diagnostic, batch.group_indices[is_valid])
    for member_index, diagnostic in batch.solution.warnings.items():
        notes.add_diagnostic(diagnostic, batch.group_indices[[member_index]])
    if np.count_nonzero(np.isnan(std_error)):
        _add_missing_std_error_notes(batch, spec, covariance, is_valid[:, None], notes)
    if spec.has_satterthwaite_df:
        has_low_df = df < _MIN_RELIABLE_DF - _DF_ROUNDING_TOLERANCE
        if np.count_nonzero(has_low_df):
            diagnostic = _LOW_DF(min_df=_MIN_RELIABLE_DF, units=_get_unit_names(spec)[1])
            is_affected = has_low_df & is_valid[:, None] & (std_error > 0)
            notes.add_term_diagnostics(diagnostic, is_affected, batch.terms, batch.group_indices, is_local=True)


def _add_missing_std_error_notes(
    batch: GroupBatchFit, spec: CovarianceSpec, covariance: ContrastCovariance, is_valid: BoolArray, notes: Diagnostics
) -> None:
    """Add the reasons why some terms have no standard error. `is_valid` has shape (member count, 1)."""
    solution = batch.solution
    is_estimable = _find_estimable_terms(solution) & is_valid
    add_note = partial(_add_term_note, notes, batch)
    unit_name, _ = _get_unit_names(spec)
    if solution.has_zero_curvature is not None:
        add_note(
            _ZERO_CURVATURE(),
            solution.has_zero_curvature & is_estimable,
        )
        is_estimable = is_estimable & ~solution.has_zero_curvature
    add_note(
        _LEVERAGE_OVERFLOW(vcov=spec.name),
        np.isinf(covariance.std_error) & is_estimable,
    )
    if not _find_estimable_terms(solution).all():
        separation_limits = (
            np.zeros(is_estimable.shape) if solution.separation_limits is None else solution.separation_limits
        )
        collinear_terms = "the absorbed effects or earlier terms" if solution.fixed_effects else "earlier terms"
        add_note(
            _COLLINEAR_TERMS(other_terms=collinear_terms),
            ~solution.preconditioner.is_unaliased & (separation_limits == 0) & is_valid,
        )
        add_note(
            _SEPARATION(),
            (separation_limits != 0) & is_valid,
        )
    hint = solution.loss.response_model.classical_hint if spec.time_name is None else ""
    add_note(
        _UNIT_LEVERAGE(unit=unit_name, hint=hint),
        covariance.has_unit_leverage & is_estimable,
    )
    residual_state = "are all zero" if spec.cluster_label is None else f"cancel in every {unit_name}"
    add_note(
        _ZERO_VARIANCE(state=residual_state),
        covariance.has_zero_variance & is_estimable,
    )
    add_note(
        _NEGATIVE_VARIANCE(vcov=spec.name),
        covariance.has_negative_variance & is_estimable,
    )
