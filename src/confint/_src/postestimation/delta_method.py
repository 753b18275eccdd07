"""The delta method: functions g(θ) of a table's estimates θ, with covariance G Var(θ) Gᵀ for the Jacobian G of g."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import (
    NotEstimableError,
    emit_inference_warning,
    format_list,
)
from confint._src.intervals.base import IntervalMethod, IntervalOptions
from confint._src.intervals.instruments import WeakInstrumentInterval
from confint._src.intervals.proportions import ProportionInterval
from confint._src.intervals.transformed import TransformedInterval
from confint._src.intervals.wald import WaldInterval
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.inference_table import (
    InferenceTable,
    IntervalResult,
    Linearization,
)
from confint._src.postestimation.contrast_components import Accuracy
from confint._src.postestimation.replicates import BootstrapDistribution

BOUNDARY_PROPORTION_REASON = (
    "a proportion of 0 or 1 has a standard error of zero, which says nothing of its error (compare() allows for that)"
)

WALD_APPROXIMATION = DiagnosticType(
    "wald_approximation",
    Severity.NOTE,
    "This rests on standard errors alone, so it is less accurate than the intervals that it is derived from. "
    "compare() and transform() keep their method.",
)
_UNDEFINED_INTERVAL = DiagnosticType(
    "undefined_interval",
    Severity.WARNING,
    "No interval for {terms}: {reason}, or it needs an estimate or a standard error that is missing.",
)


def get_function_name(function: object) -> str | None:
    """Return the name of a user's function, or None if it is anonymous."""
    name = getattr(function, "__name__", None)
    return None if name == "<lambda>" else name


def build_sparse_jacobian(values: Any, row_indices: Any, column_indices: Any, shape: tuple[int, int]) -> Any:
    """Build a CSR matrix from its entries in coordinate format."""
    from scipy.sparse import csr_array

    coordinates = (np.asarray(row_indices, np.int64), np.asarray(column_indices, np.int64))
    return csr_array((np.asarray(values, np.float64), coordinates), shape)


def describe_standard_errors(
    linearization: Linearization, df: FloatArray, accuracy: Accuracy, is_two_sample: bool = False
) -> str:
    """Describe the source of the standard errors of derived estimates, which compare two groups if `is_two_sample`."""
    interval = linearization.parent.root.interval_result.interval
    is_linear = linearization.is_linear_in_root
    while isinstance(interval, TransformedInterval):
        interval = interval.inner
        is_linear = False
    description = interval.describe_two_sample_method() if is_two_sample else interval.describe_method()
    if not interval.is_symmetric:
        distribution = "t" if np.isfinite(df).any() else "z"
        description = f"{distribution}, from the standard errors of {description}"
    if accuracy is not Accuracy.EXACT:
        caveat = "a lower bound" if accuracy is Accuracy.BOUNDED_DF else "approximate"
        description += f" ({caveat}, as a pickle holds no data)"
    if not is_linear:
        description += ", by the delta method"
    return description


def _count_source_rows(linearization: Linearization) -> FloatArray:
    """Count the rows in all groups that the derived estimates depend on, as an array of shape (1,)."""
    root = linearization.parent.root
    estimate_indices = np.unique(linearization.jacobian.indices)
    for ancestor in linearization.list_chain()[1:]:
        estimate_indices = np.unique(ancestor.jacobian[estimate_indices].indices)
    first_submodel_groups = np.unique(root.group_indices[estimate_indices] // root.submodel_count) * root.submodel_count
    return np.asarray(root.n[first_submodel_groups].sum(keepdims=True))


def depends_on_boundary_proportion(parent: InferenceTable, jacobian: Any) -> BoolArray:
    """Return the mask of the derived estimates that depend on a proportion of 0 or 1."""
    is_proportion = isinstance(parent.root.interval_result.interval, ProportionInterval)
    is_boundary_proportion = (parent.columns.std_error == 0) & is_proportion
    return np.asarray(abs(jacobian) @ is_boundary_proportion > 0)


@dataclass(frozen=True)
class DeltaMethodSpec:
    """The specification of a table of estimates that are derived from those of `linearization.parent`.

    Attributes:
        linearization: The parent table and the Jacobian.
        title: The title of the new table.
        terms: The name of each derived estimate, or None if they are only numbered.
        group_indices: The parent's group index of each derived estimate, or None if the new table has no groups.
        interval_options: The confidence level, side and null value.
        is_ratio: Whether the derived estimates are ratios.
        noncomparable_terms: As in `ResultMetadata`. If None, it is inherited from the parent.
        has_explicit_null: As in `ResultMetadata`.
        untested_terms: As in `ResultMetadata`.
    """

    linearization: Linearization
    title: str
    terms: list[str] | None
    group_indices: IntArray | None
    interval_options: IntervalOptions
    is_ratio: bool = False
    noncomparable_terms: dict[str, str] | None = None
    has_explicit_null: bool = False
    untested_terms: frozenset[str] = frozenset()

    def build_wald_interval(
        self, estimate: FloatArray, description_suffix: str = "", *, is_two_sample: bool = False
    ) -> WaldInterval | WeakInstrumentInterval:
        """Build delta-method intervals around `estimate`, widened for weak instruments if the fit's are.

        `description_suffix` is appended to the method's description, which is that of a comparison of two groups if
        `is_two_sample`.
        """
        # These imports load scipy.sparse, which a plain fit does not need.
        from scipy.sparse import diags_array

        from confint._src.postestimation.contrasts import propagate_linearization
        from confint._src.postestimation.weak_instruments import build_weak_instrument_interval

        is_finite = np.isfinite(estimate)
        covariance = propagate_linearization(
            self.linearization, diags_array(is_finite.astype(np.float64), format="csr")
        )
        df = np.where(is_finite, covariance.df, np.nan)
        description = describe_standard_errors(self.linearization, df, covariance.accuracy, is_two_sample)
        wald_interval = WaldInterval(
            estimate=np.where(is_finite, estimate, np.nan),
            std_error=np.where(is_finite, covariance.std_error, np.nan),
            df=df,
            description=description + description_suffix,
        )
        fit_interval = self.linearization.parent.root.interval_result.interval
        if isinstance(fit_interval, WeakInstrumentInterval):
            return build_weak_instrument_interval(self.linearization, wald_interval, fit_interval)
        return wald_interval

    def _inherit_noncomparable_terms(self) -> dict[str, str]:
        """Map each derived term that uses a noncomparable term of the parent to the parent's reason."""
        parent = self.linearization.parent
        reasons = parent.metadata.noncomparable_terms
        if not reasons or self.terms is None or parent.terms is None:
            return {}
        entries = zip(*self.linearization.jacobian.tocoo().coords, strict=True)
        term_pairs = ((self.terms[row], parent.terms[column]) for row, column in entries)
        return {term: reasons[parent_term] for term, parent_term in term_pairs if parent_term in reasons}

    def build_table(self, interval: IntervalMethod, notes: Diagnostics) -> InferenceTable:
        """Build the derived table, with `notes` added to the parent's notes on the groups that it uses."""
        from confint._src.postestimation.contrasts import DerivedCovariance  # loads scipy.sparse

        parent = self.linearization.parent
        metadata = replace(
            parent.metadata,
            title=self.title,
            is_ratio=self.is_ratio,
            index=None,
            noncomparable_terms=self._inherit_noncomparable_terms()
            if self.noncomparable_terms is None
            else self.noncomparable_terms,
            has_explicit_null=self.has_explicit_null,
            untested_terms=self.untested_terms,
        )
        used_indices = self.linearization.jacobian.indices
        used_groups = np.unique(parent.group_indices[used_indices])
        inherited_notes = parent.interval_result.diagnostics.select_terms(parent.iterate_terms(used_indices))
        if self.group_indices is None:
            metadata = replace(metadata, group_labels={})
            groups = np.zeros(len(interval.estimate), np.int64)
            failures = {}
            n = _count_source_rows(self.linearization)
            parent_notes = inherited_notes.select_groups(used_groups).list_notes(
                parent.metadata.get_group_label if parent.metadata.group_labels else None
            )
            all_notes = Diagnostics({diagnostic: [0] for diagnostic in parent_notes})
        else:
            groups = self.group_indices
            failures = parent.interval_result.failures
            n = parent.n
            all_notes = inherited_notes.select_groups(np.union1d(used_groups, self.group_indices))
        for diagnostic, note_groups in notes.entries.items():
            all_notes.add_diagnostic(diagnostic, note_groups)
        return InferenceTable(
            metadata=metadata,
            interval_options=self.interval_options,
            interval_result=IntervalResult(interval=interval, diagnostics=all_notes, failures=failures),
            terms=self.terms,
            group_indices=groups,
            n=n,
            covariance_source=None if parent.covariance_source is None else DerivedCovariance(self.linearization),
            submodel_count=1 if self.group_indices is None else parent.submodel_count,
            linearization=self.linearization,
        )

    def build_checked_table(
        self, interval: IntervalMethod, reason: str, notes: Diagnostics | None = None
    ) -> InferenceTable:
        """Build the derived table, and warn about estimates that have no interval.

        Args:
            interval: The interval method.
            reason: Why an estimate may have no interval, other than a missing value in the parent.
            notes: Additional diagnostics.

        Raises:
            NotEstimableError: If the only estimate has no interval although all its inputs are finite.
        """
        table = self.build_table(interval, notes or Diagnostics())
        lacks_interval = np.isnan(table.columns.lower) & ~table.is_in_failed_group
        if not lacks_interval.any():
            return table
        assert self.terms is not None
        names = format_list(dict.fromkeys(self.terms[index] for index in np.flatnonzero(lacks_interval)))
        if len(lacks_interval) == 1:
            inputs = self.linearization.parent.columns
            input_indices = self.linearization.jacobian.indices
            if np.isfinite([inputs.estimate[input_indices], inputs.std_error[input_indices]]).all():
                raise NotEstimableError(f"{names} has no interval: {reason}.")
        diagnostic = _UNDEFINED_INTERVAL(terms=names, reason=reason)
        table.interval_result.diagnostics.add_diagnostic(diagnostic, np.unique(table.group_indices[lacks_interval]))
        emit_inference_warning(format_diagnostic(diagnostic))
        return table

    def build_bootstrap_table(self, function: Callable[[FloatArray], FloatArray]) -> InferenceTable | None:
        """Apply `function` to the parent's bootstrap replicates. Return None if the parent is not a bootstrap."""
        parent = self.linearization.parent
        if not isinstance(parent.interval_factory, BootstrapDistribution):
            return None
        assert self.terms is not None
        with np.errstate(all="ignore"):
            replicates = parent.interval_factory.transform_replicates(
                function, self.linearization.jacobian, self.terms, parent.method
            )
        # Only the metadata and the groups of this table are used, so its interval method is a placeholder.
        template = self.build_table(
            WaldInterval(replicates.estimate, replicates.estimate, replicates.estimate, ""), Diagnostics()
        )
        return replace(replicates, interval_options=self.interval_options).build_table(
            template.metadata, parent.method, template.group_indices, template.n, template.submodel_count
        )
