"""The table of estimates that one call produces. Every result is a view of some of its estimates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import (
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
    emit_inference_warning,
    format_value,
    validate_choice,
    validate_number,
)
from confint._src.base.lazy import cached_property
from confint._src.covariance.specification import CovarianceSpec
from confint._src.frame.design import DesignInfo
from confint._src.frame.model_frame import ModelFrame
from confint._src.intervals.base import IntervalMethod, IntervalOptions, PrecomputedInterval
from confint._src.intervals.instruments import WEAK_FIRST_STAGE_F, WeakInstrumentInterval
from confint._src.intervals.simultaneous import MAX_CORRELATED_ESTIMATES, MaxTDistribution, SimultaneousInterval
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import MAX_COVARIANCE_DIMENSION, FittedModel
from confint._src.report.records import ValueColumns

# The rows of `InferenceTable.values`, in the order of `ValueColumns`.
ESTIMATE_ROW = 0
STD_ERROR_ROW = 1
DF_ROW = 2
LOWER_ROW = 3
UPPER_ROW = 4
P_VALUE_ROW = 5

_CONFIDENCE_SET_SHAPE = DiagnosticType("confidence_set_shape", Severity.NOTE, "For {term}, {description}")


class TableKind(Enum):
    """The source of a table's estimates. The comments give the provenance fields of `InferenceTable` that are set."""

    FIT = auto()  # an estimator's direct result: `model`, `interval_factory` and `refit`
    DERIVED = auto()  # functions of another table's estimates: `linearization`
    BOOTSTRAP = auto()  # `interval_factory`, which is the bootstrap distribution
    PREDICTION = auto()  # none of those fields


class IntervalResult(NamedTuple):
    """An interval method with its diagnostics.

    Attributes:
        interval: Holds the estimates, and computes confidence limits and p-values.
        diagnostics: The diagnostic messages.
        failures: The reason for each group that has no estimates, by group index.
    """

    interval: IntervalMethod
    diagnostics: Diagnostics
    failures: dict[int, Diagnostic]


class IntervalFactory(Protocol):
    """An estimator's factory of interval methods."""

    def __call__(self, model: Any, method: Any, /) -> IntervalResult:
        """Build the interval method named `method` from a fitted model."""
        ...


@dataclass(frozen=True)
class ResultMetadata:
    """Metadata about the call that produced a result.

    Attributes:
        title: The title of the printed table.
        frame_library: The data frame library of the input.
        dropped_counts: The number of dropped rows, by reason.
        group_labels: For each `by` column, the label of each group.
        index: For predictions, the pandas index of the new rows.
        is_ratio: Whether the estimates are ratios.
        noncomparable_terms: The terms whose meaning differs between groups, each with the reason.
        has_explicit_null: Whether the caller passed `null=` for these derived estimates.
        untested_terms: The terms to which the default null does not apply.
    """

    title: str
    frame_library: str
    dropped_counts: dict[str, int] = field(default_factory=dict)
    group_labels: dict[str, list[Any]] = field(default_factory=dict)
    index: Any = None
    is_ratio: bool = False
    noncomparable_terms: dict[str, str] = field(default_factory=dict)
    has_explicit_null: bool = False
    untested_terms: frozenset[str] = frozenset()

    def get_group_label(self, group: int) -> Any:
        """Return a group's label: a scalar for one `by` column, else a tuple."""
        labels = tuple(values[group] for values in self.group_labels.values())
        return labels[0] if len(labels) == 1 else labels

    def format_group_name(self, group: int | None) -> str:
        """Format a group as text such as "origin = JFK". Return an empty string for None."""
        if group is None:
            return ""
        return ", ".join(f"{name} = {labels[group]}" for name, labels in self.group_labels.items())


class Linearization(NamedTuple):
    """The linearization of m derived estimates in the k estimates of their parent, for the delta method.

    Attributes:
        parent: The parent table.
        jacobian: The sparse Jacobian, of shape (m, k).
        covariate_variance: Any additional variance of the derived estimates that does not come from the parent.
        covariate_df: The degrees of freedom of `covariate_variance`.
        is_linear: Whether the derived estimates are exactly linear in the parent's.
    """

    parent: "InferenceTable"
    jacobian: Any
    covariate_variance: Any = None
    covariate_df: FloatArray | float = np.inf
    is_linear: bool = True

    def list_chain(self) -> "list[Linearization]":
        """List this linearization and those of its ancestors. The parent of the last is the root table."""
        parent_linearization = self.parent.linearization
        return [self] if parent_linearization is None else [self, *parent_linearization.list_chain()]

    @property
    def is_linear_in_root(self) -> bool:
        """Whether the derived estimates are exactly linear in those of the root table."""
        return all(linearization.is_linear for linearization in self.list_chain())

    def compute_root_jacobian(self) -> Any:
        """Compute the sparse Jacobian in the estimates of the root table, by the chain rule."""
        jacobian = self.jacobian
        for ancestor in self.list_chain()[1:]:
            jacobian = jacobian @ ancestor.jacobian
        return jacobian


@dataclass(frozen=True, eq=False, kw_only=True)
class InferenceTable:
    """An immutable table of m estimates, one for each (group, term), with their interval method and provenance.

    `columns` has the numbers. `kind` says whether they are those of a fit, of derived quantities, of a bootstrap or of
    predictions, and so which of `model`, `interval_factory`, `refit` and `linearization` are set.

    Attributes:
        metadata: The metadata of the call.
        interval_options: The confidence level, side and null value.
        interval_result: The pointwise interval method, the diagnostics and the failed groups.
        terms: The name of each estimate, or None if the estimates are only numbered.
        group_indices: The group index of each estimate, of shape (m,).
        n: The sample size of each group.
        covariance_source: Maps estimate indices to a matrix that has those estimates' correlations once it is
            normalized. None for conformal predictions, and for more predictions than a covariance matrix may have.
        model: For a fit, the fitted model.
        interval_factory: For a fit or a bootstrap, builds another interval method.
        method: The `method=` option.
        submodel_count: The number of submodels, which is the number of groups of estimates for each group of rows.
        refit: For a fit that has its data, repeats the estimation on other rows.
        is_quiet: Whether failures are left to the caller, instead of raising or warning.
        linearization: For derived estimates, their parent table and Jacobian.
        simultaneous_family: The indices of the estimates with simultaneous intervals, or the max-t distribution of a
            family that they belong to.
        rank: An upper bound on the dimension that the estimates span, where that is far below m.
    """

    metadata: ResultMetadata
    interval_options: IntervalOptions
    interval_result: IntervalResult
    terms: Sequence[str] | None
    group_indices: IntArray
    n: FloatArray
    covariance_source: Callable[[IntArray], FloatArray] | None = None
    model: FittedModel | None = None
    interval_factory: IntervalFactory | None = None
    method: Any = None
    submodel_count: int = 1
    refit: Callable[[ModelFrame, DesignInfo, CovarianceSpec], "InferenceTable"] | None = None
    is_quiet: bool = False
    linearization: Linearization | None = None
    simultaneous_family: IntArray | MaxTDistribution | None = None
    rank: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to store. An interval method that needs the data or user code is replaced by its output."""
        state = self.__dict__ | {"refit": None}
        interval = self.interval_result.interval
        if interval.is_serializable:
            return state
        effective_interval = PrecomputedInterval(
            estimate=interval.estimate,
            std_error=interval.std_error,
            df=interval.df,
            interval_options=self.interval_options,
            limits_and_p_values=self.values[LOWER_ROW:],
            description=self.effective_interval.describe_method(),
        )
        pointwise_interval = effective_interval
        if self.max_t_distribution is not None:  # Simultaneous limits are not the pointwise limits for any options.
            pointwise_interval = replace(effective_interval, interval_options=None)
        return state | {
            "interval_result": self.interval_result._replace(interval=pointwise_interval),
            "effective_interval": effective_interval,
        }

    @property
    def kind(self) -> TableKind:
        """The source of the estimates."""
        if self.model is not None:
            return TableKind.FIT
        if self.linearization is not None:
            return TableKind.DERIVED
        return TableKind.PREDICTION if self.interval_factory is None else TableKind.BOOTSTRAP

    @cached_property
    def effective_interval(self) -> IntervalMethod:
        """The interval method, at a stricter pointwise level if the intervals are simultaneous."""
        if self.max_t_distribution is None:
            return self.interval_result.interval
        return SimultaneousInterval.from_pointwise_interval(self.interval_result.interval, self.max_t_distribution)

    @cached_property
    def max_t_distribution(self) -> MaxTDistribution | None:
        """The distribution of the maximum t statistic of the simultaneous family, or None for pointwise intervals."""
        family = self.simultaneous_family
        if not isinstance(family, np.ndarray):
            return family
        interval = self.interval_result.interval
        with np.errstate(all="ignore"):
            lower, _ = interval.compute_interval(self.interval_options)
        has_interval = np.isfinite(interval.estimate) & ~np.isnan(lower) & ~self.is_in_failed_group
        indices = family[has_interval[family]]
        if len(indices) < 2:
            return None
        if (
            len(indices) > MAX_CORRELATED_ESTIMATES
            or self.covariance_source is None
            or interval.is_finite_sample_valid
            or not np.isfinite(interval.std_error[indices]).all()
        ):
            return MaxTDistribution.from_conservative_bound(len(indices), self.rank)
        is_classical = self.model is not None and self.model.covariance_spec.estimator.is_model_based
        shares_variance_estimate = is_classical and not np.ptp(self.group_indices[indices])
        common_df = float(interval.df[indices[0]]) if shares_variance_estimate else np.inf
        side_count = 2 if self.interval_options.side == "both" else 1
        return MaxTDistribution.from_correlations(self.compute_correlations(indices), side_count, common_df)

    @property
    def is_in_failed_group(self) -> BoolArray:
        """For each estimate, whether its group failed."""
        return np.isin(self.group_indices, list(self.interval_result.failures))

    def check_comparable(self, estimate_indices: IntArray) -> None:
        """Raise `NotEstimableError` if one of these estimates has a term that is not comparable between groups."""
        noncomparable_terms = self.metadata.noncomparable_terms
        if not noncomparable_terms:
            return
        terms = self.terms or []
        for index in estimate_indices.tolist():
            term = terms[index]
            if term in noncomparable_terms:
                raise NotEstimableError(
                    f"{format_value(term)} means different things in the groups: {noncomparable_terms[term]}."
                )

    def compute_correlations(self, estimate_indices: IntArray) -> FloatArray:
        """Compute the correlation matrix of these estimates. An undefined correlation is 0."""
        if len(estimate_indices) == 1:
            return np.ones((1, 1))
        if self.covariance_source is None and len(self.root.group_indices) <= MAX_COVARIANCE_DIMENSION:
            raise UnsupportedOptionError(
                "Conformal intervals have no covariance. Predict the mean, or pass method='normal'."
            )
        if len(estimate_indices) > MAX_COVARIANCE_DIMENSION or self.covariance_source is None:
            raise UnsupportedOptionError(
                f"The covariance matrix is limited to results with up to {MAX_COVARIANCE_DIMENSION:,} estimates; got "
                f"{max(len(estimate_indices), len(self.root.group_indices)):,}."
            )
        matrix = self.covariance_source(estimate_indices)
        with np.errstate(all="ignore"):
            scales = np.where(matrix.diagonal() > 0, matrix.diagonal() ** -0.5, 0.0)
        matrix = np.nan_to_num(matrix) * np.outer(scales, scales)
        np.fill_diagonal(matrix, 1.0)
        return np.asarray(matrix)

    @cached_property
    def values(self) -> FloatArray:
        """A read-only array of shape (6, m), with a row for each field of `ValueColumns`."""
        interval = self.effective_interval
        options = self.interval_options
        values = np.empty((len(ValueColumns._fields), len(self.group_indices)))
        with np.errstate(all="ignore"):
            values[ESTIMATE_ROW] = interval.estimate
            values[STD_ERROR_ROW] = interval.std_error
            values[DF_ROW] = interval.df
            values[LOWER_ROW], values[UPPER_ROW] = interval.compute_interval(options)
            if options.null is None:
                values[P_VALUE_ROW] = np.nan
            else:
                values[P_VALUE_ROW] = interval.compute_p_value(options.null, options.side, options.level)
        if self.metadata.untested_terms and self.terms is not None:
            values[P_VALUE_ROW, [term in self.metadata.untested_terms for term in self.terms]] = np.nan
        if self.interval_result.failures:
            values[:, self.is_in_failed_group] = np.nan
        values.flags.writeable = False
        return values

    @cached_property
    def columns(self) -> ValueColumns:
        """The rows of `values`, by name."""
        return ValueColumns(*self.values)

    @cached_property
    def _indices_sorted_by_group(self) -> tuple[IntArray, IntArray]:
        """The estimate indices in stable order of group, and the group index of each."""
        order = self.group_indices.argsort(kind="stable")
        return order, self.group_indices[order]

    def get_estimate_indices(self, group: int) -> IntArray:
        """Return the indices of one group's estimates, by binary search because callers loop over all groups."""
        order, sorted_groups = self._indices_sorted_by_group
        start, stop = sorted_groups.searchsorted(np.array([group, group + 1], sorted_groups.dtype))
        return order[start:stop]

    @cached_property
    def group_indices_by_label(self) -> dict[tuple[Any, ...], int]:
        """The index of each group, keyed by its tuple of labels and also by those labels as strings."""
        labels = list(zip(*self.metadata.group_labels.values(), strict=True))
        indices_by_text = {tuple(map(str, label)): group for group, label in enumerate(labels)}
        return indices_by_text | {label: group for group, label in enumerate(labels)}

    @property
    def root(self) -> "InferenceTable":
        """The table at the start of the chain of derivations."""
        return self if self.linearization is None else self.linearization.parent.root

    @property
    def has_explicit_null(self) -> bool:
        """Whether the caller chose a null other than "no effect"."""
        default_nulls = (None, 1.0 if self.metadata.is_ratio else 0.0)
        return self.metadata.has_explicit_null or (
            self.kind is not TableKind.DERIVED and self.interval_options.null not in default_nulls
        )

    def resolve_null(self, operation_name: str, null: object, default: float | None) -> float | None:
        """Return the null for estimates that are derived from these.

        Args:
            operation_name: The public method that derives them.
            null: Its `null=` argument, or None if that was not passed.
            default: The value of "no effect" for the derived estimates, or None if they have none.

        Raises:
            InvalidInputError: If `default` would silently replace a null that the caller passed earlier.
        """
        if null is not None:
            return validate_number("null", null)
        if default is not None and self.has_explicit_null:
            earlier_null = f"null={self.interval_options.null:g}"
            raise InvalidInputError(
                f"{earlier_null} applies to the estimates that {operation_name}() starts from, not to the ones that it "
                f"computes. Pass the value to test for those, as in {operation_name}(..., {earlier_null}), or "
                f"null={default:g} for no effect."
            )
        return default

    def reject_weak_instruments(self, operation_name: str, estimate_indices: IntArray | slice) -> None:
        """Reject an operation that relies on standard errors alone if these estimates have weak instruments."""
        interval = self.root.interval_result.interval
        model = self.root.model
        if not isinstance(interval, WeakInstrumentInterval) or model is None:
            return
        if (model.first_stage.f[self.group_indices[estimate_indices]] < WEAK_FIRST_STAGE_F).any():
            raise UnsupportedOptionError(
                f"The instruments are weak (first-stage F under {WEAK_FIRST_STAGE_F}), so {operation_name} would be "
                "falsely precise. The fit's intervals and p-values, and derive(), are robust to weak instruments. To "
                "proceed regardless, fit with method='wald'."
            )

    def require_model(self, operation_name: str) -> FittedModel:
        """Return the model of a fit. For another kind of table, raise an error that names `operation_name`."""
        if self.model is None:
            hint = " Call it on the fit, and then derive() or compare()." if self.kind is TableKind.DERIVED else ""
            raise UnsupportedOptionError(
                f"{operation_name} requires an estimator's own result; got a {self.kind.name.lower()} result.{hint}"
            )
        return self.model

    def iterate_terms(self, estimate_indices: IntArray) -> Iterator[str]:
        """Yield the terms of some estimates. Predictions have none."""
        if self.terms is not None:
            yield from (self.terms[index] for index in estimate_indices.tolist())

    def list_notes(self, group: int | None = None, estimate_indices: IntArray | None = None) -> list[Diagnostic]:
        """List the diagnostics of one group, or of all for None, that concern the given estimates or any."""
        diagnostics = self._diagnostics_at_level
        if estimate_indices is not None:
            diagnostics = diagnostics.select_terms(self.iterate_terms(estimate_indices))
        return diagnostics.list_notes(self.metadata.get_group_label if self.metadata.group_labels else None, group)

    @cached_property
    def _diagnostics_at_level(self) -> Diagnostics:
        """The interval method's diagnostics, plus those that depend on the requested level."""
        notes = self.interval_result.diagnostics.copy()
        if self.kind is TableKind.DERIVED:
            return notes
        with np.errstate(all="ignore"):
            descriptions = self.effective_interval.describe_confidence_sets(self.interval_options)
        for index, description in descriptions.items():
            assert self.terms is not None
            notes.add_diagnostic(
                _CONFIDENCE_SET_SHAPE(term=format_value(self.terms[index]), description=description),
                self.group_indices[[index]],
            )
        return notes

    def emit_diagnostics(self) -> "InferenceTable":
        """Raise if every group failed; otherwise emit the warnings and return this table. Do neither if `is_quiet`."""
        if self.is_quiet:
            return self
        failures = self.interval_result.failures
        if len(failures) == len(self.n):
            failure = failures[0]
            if self.metadata.group_labels:
                label = format_value(self.metadata.get_group_label(0))
                failure = failure.embed_in("No group has an estimate. In {label}: {message}", label=label)
            raise failure.build_error()
        for group, failure in sorted(failures.items()):
            self.interval_result.diagnostics.add_diagnostic(failure.embed_in("No estimate. {message}"), [group])
        _ = self.values  # Evaluate eagerly, so that the call returns a complete result.
        if self.interval_result.diagnostics.entries:
            for diagnostic in self.list_notes():
                if diagnostic.is_warning:
                    emit_inference_warning(format_diagnostic(diagnostic))
        return self

    def with_interval_options(
        self, options: IntervalOptions, method: str | None, model: FittedModel | None
    ) -> "InferenceTable":
        """Return a copy with other intervals.

        Args:
            options: The confidence level, side and null value.
            method: The name of another interval method, or None to keep the current one.
            model: `self.model`, or the same fit with another covariance.

        Raises:
            UnsupportedOptionError: If `method` is passed for derived estimates.
            InvalidInputError: If `method` is unknown. Predictions have only their current method.
        """
        if model is self.model and method is None:
            return replace(self, interval_options=options)
        if self.kind is TableKind.DERIVED:
            raise UnsupportedOptionError(
                f"method={format_value(method)} cannot be applied to a derived result. Set the method of the result "
                "that it is derived from, and derive again."
            )
        if self.kind is TableKind.PREDICTION:
            validate_choice("method", method, [self.method])
            return replace(self, interval_options=options)
        assert self.interval_factory is not None
        method = self.method if method is None else method
        updated_table = replace(
            self,
            interval_options=options,
            interval_result=self.interval_factory(model, method),
            covariance_source=self.covariance_source if model is None else model.compute_unscaled_covariance,
            model=model,
            method=method,
        )
        return updated_table.emit_diagnostics()
