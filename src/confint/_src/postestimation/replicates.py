"""Conversion of bootstrap replicates to intervals, with diagnostics for failed and degenerate resamples."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray, compute_column_norms
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import UnsupportedOptionError, emit_inference_warning, format_list, validate_choice
from confint._src.intervals.base import IntervalMethod, IntervalOptions
from confint._src.intervals.bootstrap import (
    BOOTSTRAP_METHOD_LABELS,
    BootstrapInterval,
    WildBootstrapInversionInterval,
    check_resample_count,
)
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.inference_table import InferenceTable, IntervalResult, ResultMetadata
from confint._src.resampling.batching import validate_integer
from confint._src.resampling.jackknife import JackknifeEstimates

MIN_UNSTUDENTIZED_UNITS = 30  # with fewer independent units, an unstudentized interval gets a note
_MAX_ONE_SIDED_FRACTION = 0.975  # of the replicates, on one side of the estimate
_STD_ERROR_QUANTILES = (0.05, 0.95)
_MAX_STD_ERROR_RATIO = 8  # between those two quantiles of the resamples' standard errors
FAILURE_WARNING_FRACTION = 0.01
_MAX_TIE_FRACTION = 0.5

_UNBOUNDED_BOOTSTRAP = DiagnosticType(
    "unbounded_bootstrap",
    Severity.NOTE,
    "The resamples do not bound the interval, as the units are too few or too alike: {terms}.",
)
_ONE_SIDED_REPLICATES = DiagnosticType(
    "one_sided_replicates",
    Severity.WARNING,
    "Nearly all resamples lie on one side of the estimate, so resampling changes what it means: {terms}. Note that "
    "rows and clusters repeat within a resample.",
)
_UNSTABLE_STD_ERROR = DiagnosticType(
    "unstable_std_error",
    Severity.WARNING,
    "The standard error varies over eightfold between resamples, so this interval is unreliable: {terms}.",
)
_FEW_BOOTSTRAP_UNITS = DiagnosticType(
    "few_bootstrap_units",
    Severity.NOTE,
    "With {count} independent units, this interval is often too narrow. A studentized one is less so.",
)
_FAILED_RESAMPLES = DiagnosticType(
    "failed_resamples",
    Severity.NOTE,
    "Up to {count:,} of {total:,} resamples gave no value, and are left out: {terms}.{cause}",
)
_MOSTLY_FAILED_RESAMPLES = DiagnosticType(
    "mostly_failed_resamples", Severity.WARNING, "No interval for {terms}: most resamples gave no value.{cause}"
)
_BOUNDARY_PROPORTION = DiagnosticType(
    "boundary_proportion",
    Severity.NOTE,
    "No interval for {terms}: it needs a proportion of 0 or 1, which no resample can change. Call compare() on the "
    "result itself, without the bootstrap.",
)
_INFINITE_REPLICATES = DiagnosticType(
    "infinite_replicates",
    Severity.NOTE,
    "Up to {count:,} resamples are infinite, which counts for the interval but not the standard error: {terms}.",
)
_DEGENERATE_BOOTSTRAP_INTERVAL = DiagnosticType(
    "degenerate_bootstrap_interval",
    Severity.WARNING,
    "So many resamples tie that the interval has no width, which is no measure of uncertainty: {terms}.",
)
_TIED_REPLICATES = DiagnosticType(
    "tied_replicates", Severity.NOTE, "Most resamples tie with the estimate, so the coverage is approximate: {terms}."
)
_BCA_BEYOND_REPLICATES = DiagnosticType(
    "bca_beyond_replicates",
    Severity.NOTE,
    "BCa needs a quantile beyond the most extreme resample, so use more resamples: {terms}.",
)


def validate_resample_count(resamples: object, options: IntervalOptions) -> int:
    """Validate `resamples` as an integer large enough for the confidence level in `options`, and return it."""
    resample_count = validate_integer("resamples", resamples, 2)
    check_resample_count(resample_count, options)
    return resample_count


@dataclass(frozen=True, eq=False)
class BootstrapDistribution:
    """A bootstrap distribution. Calling it with the name of a method builds that method's intervals.

    Attributes:
        terms: The name of each estimate.
        estimate: The estimates on the original data.
        values: The replicates, of shape (resamples, estimates); NaN where a resample failed.
        scheme: A description of the resampling scheme.
        interval_options: The interval options.
        unit_count: The number of independent units.
        is_estimable: Whether each estimate can have an interval.
        inherited_notes: Notes on why the others cannot, and any further notes to report.
        parameter_bounds: The bounds of the parameter space.
        jackknife: The jackknife estimates, for BCa.
        std_errors: The standard errors of the resamples and of the original data, for the studentized interval.
        inversion: The wild bootstrap's test-inversion interval.
        first_failure: The reason that the first failed resample failed.
    """

    terms: list[str]
    estimate: FloatArray
    values: FloatArray
    scheme: str
    interval_options: IntervalOptions
    unit_count: int
    is_estimable: BoolArray
    inherited_notes: Sequence[Diagnostic] = ()
    parameter_bounds: tuple[float, float] = (-np.inf, np.inf)
    jackknife: JackknifeEstimates | None = None
    std_errors: tuple[FloatArray, FloatArray] | None = None
    inversion: WildBootstrapInversionInterval | None = None
    first_failure: str | None = None

    def __call__(self, _: None, method: object) -> IntervalResult:
        """Build the interval method named `method`, and its diagnostics. The fitted-model argument is unused."""
        method = validate_choice("method", method, BOOTSTRAP_METHOD_LABELS)
        notes = Diagnostics(is_general=True)
        lacks_jackknife = method == "bca" and self.jackknife is None
        lacks_std_errors = method == "studentized" and not (self.std_errors or self.inversion)
        if lacks_jackknife or lacks_std_errors:
            raise UnsupportedOptionError(
                f"method={method!r} needs jackknife estimates or standard errors that this bootstrap did not compute. "
                f"Call bootstrap() again with method={method!r}."
            )
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(self.values)
            centered = np.where(is_finite, self.values - self.estimate, 0.0)
            centered = np.where(is_finite, centered - centered.sum(axis=0) / is_finite.sum(axis=0), 0.0)
            std_error = compute_column_norms(centered) / np.sqrt(is_finite.sum(axis=0) - 1)
            interval_method = self._build_interval_method(method, std_error, notes)
        lower, upper = interval_method.compute_interval(self.interval_options)
        extent = {"both": upper - lower, "lower": lower, "upper": upper}[self.interval_options.side]
        self._add_note(
            notes,
            _UNBOUNDED_BOOTSTRAP(),
            np.isinf(extent),
        )
        count_below = (self.values < self.estimate).sum(axis=0)
        count_above = (self.values > self.estimate).sum(axis=0)
        self._add_note(
            notes,
            _ONE_SIDED_REPLICATES(),
            (np.maximum(count_below, count_above) > _MAX_ONE_SIDED_FRACTION * len(self.values)) & self.is_estimable,
        )
        if self.std_errors is not None and method == "studentized":
            low_error, high_error = np.quantile(np.nan_to_num(self.std_errors[0]), _STD_ERROR_QUANTILES, axis=0)
            self._add_note(
                notes,
                _UNSTABLE_STD_ERROR(),
                (high_error > _MAX_STD_ERROR_RATIO * low_error) & self.is_estimable,
            )
        for note in self.inherited_notes:
            notes.add_diagnostic(note, [0])
        if self.unit_count < MIN_UNSTUDENTIZED_UNITS and method != "studentized":
            notes.add_diagnostic(
                _FEW_BOOTSTRAP_UNITS(count=self.unit_count),
                [0],
            )
        return IntervalResult(interval_method, notes, {})

    def _build_interval_method(self, method: str, std_error: FloatArray, notes: Diagnostics) -> IntervalMethod:
        """Build the interval method, and add notes on failed, infinite and tied replicates to `notes`."""
        undefined_df = np.full(len(std_error), np.nan)
        values = self.values
        scale = None
        if method == "studentized" and self.inversion is not None:
            return replace(
                self.inversion, std_error=np.where(np.isnan(self.inversion.contrast_norms), np.nan, std_error)
            )
        if method == "studentized" and self.std_errors is not None:
            values = (values - self.estimate) / self.std_errors[0]
            scale = self.std_errors[1]
        failure_counts = np.isnan(values).sum(axis=0) * self.is_estimable
        has_interval = self.is_estimable & (failure_counts <= len(values) / 2)
        interval_method = BootstrapInterval(
            self.estimate,
            np.where(has_interval, std_error, np.nan),
            undefined_df,
            np.where(has_interval, np.sort(values, axis=0), np.nan),
            method,
            self.scheme,
            self.parameter_bounds,
            None if self.jackknife is None else self.jackknife.compute_acceleration(),
            scale,
        )
        cause = f" The first: {self.first_failure.rstrip('.')}." if self.first_failure else ""
        self._add_note(
            notes,
            _FAILED_RESAMPLES(count=int(failure_counts.max()), total=len(values), cause=cause).with_warning(
                bool(failure_counts.max() > FAILURE_WARNING_FRACTION * len(values))
            ),
            (failure_counts > 0) & has_interval,
        )
        self._add_note(
            notes,
            _MOSTLY_FAILED_RESAMPLES(cause=cause),
            (failure_counts > 0) & ~has_interval,
        )
        infinite_counts = np.isinf(self.values).sum(axis=0) * has_interval
        self._add_note(
            notes,
            _INFINITE_REPLICATES(count=int(infinite_counts.max())),
            infinite_counts > 0,
        )
        lower, upper = interval_method.compute_interval(self.interval_options)
        self._add_note(
            notes,
            _DEGENERATE_BOOTSTRAP_INTERVAL(),
            lower == upper,
        )
        tie_fraction = (self.values == self.estimate).mean(axis=0)
        is_mostly_tied = (tie_fraction > _MAX_TIE_FRACTION) & (lower != upper) & has_interval
        self._add_note(notes, _TIED_REPLICATES(), is_mostly_tied)
        if method == "bca":
            tail = np.full(
                len(std_error), (1 - self.interval_options.level) / (2 if self.interval_options.side == "both" else 1)
            )
            adjusted_tail = np.minimum(
                interval_method.compute_quantile_levels(tail), 1 - interval_method.compute_quantile_levels(1 - tail)
            )
            self._add_note(
                notes,
                _BCA_BEYOND_REPLICATES(),
                (adjusted_tail * (len(values) + 1) < 1) & has_interval,
            )
        return interval_method

    def _add_note(self, notes: Diagnostics, diagnostic: Diagnostic, is_affected: BoolArray) -> None:
        """Add `diagnostic` to `notes` if any term is affected, with those terms as its value `terms`."""
        if is_affected.any():
            affected_terms = (term for term, flag in zip(self.terms, is_affected, strict=True) if flag)
            notes.add_diagnostic(diagnostic.with_values(terms=format_list(dict.fromkeys(affected_terms))), [0])

    def compute_unscaled_covariance(self, estimate_indices: IntArray) -> FloatArray:
        """Compute the centered cross-products of the selected replicates, over the resamples where all are finite.

        An estimate that has no finite replicate does not exclude any resample.
        """
        values = self.values[:, estimate_indices]
        has_finite_replicate = np.isfinite(values).any(axis=0)
        values = values[np.isfinite(values[:, has_finite_replicate]).all(axis=1)]
        centered = values - values.mean(axis=0)
        return np.asarray(centered.T @ centered)

    def transform_replicates(
        self, function: Callable[[FloatArray], FloatArray], jacobian: Any, terms: list[str], method: str
    ) -> "BootstrapDistribution":
        """Transform this distribution to that of a function of the estimates.

        Args:
            function: Maps shape (resamples, estimates) to (resamples, derived quantities).
            jacobian: Its derivative at the estimate, of shape (derived quantities, estimates).
            terms: The names of the derived quantities.
            method: The interval method, which must not be "studentized".
        """
        if method == "studentized":
            raise UnsupportedOptionError(
                "A studentized bootstrap has no standard errors for derived quantities. "
                "Call bootstrap() with method='bca', 'percentile' or 'basic'."
            )
        estimate = function(self.estimate[None])[0]
        inherited_notes = list(self.inherited_notes)
        is_boundary_proportion = (
            np.isin(self.estimate, self.parameter_bounds) & np.isfinite(self.parameter_bounds).all() & self.is_estimable
        )
        depends_on_boundary = (jacobian != 0) @ is_boundary_proportion
        if depends_on_boundary.any():
            names = format_list(dict.fromkeys(itertools.compress(terms, depends_on_boundary)))
            inherited_notes.append(_BOUNDARY_PROPORTION(terms=names))
            emit_inference_warning(format_diagnostic(inherited_notes[-1]))
        jackknife = self.jackknife
        return BootstrapDistribution(
            terms=terms,
            estimate=estimate,
            values=function(self.values),
            scheme=self.scheme,
            interval_options=self.interval_options,
            unit_count=self.unit_count,
            is_estimable=np.isfinite(estimate) & (abs(jacobian) @ ~self.is_estimable == 0) & ~depends_on_boundary,
            inherited_notes=inherited_notes,
            jackknife=None if jackknife is None else jackknife._replace(values=(jacobian @ jackknife.values.T).T),
            first_failure=self.first_failure,
        )

    def build_table(
        self, metadata: ResultMetadata, method: str, group_indices: IntArray, n: FloatArray, submodel_count: int = 1
    ) -> InferenceTable:
        """Build the inference table for `method`, and emit its warnings."""
        return InferenceTable(
            metadata=metadata,
            interval_options=self.interval_options,
            interval_result=self(None, method),
            terms=self.terms,
            group_indices=group_indices,
            n=n,
            covariance_source=self.compute_unscaled_covariance,
            interval_factory=self,
            method=method,
            submodel_count=submodel_count,
        ).emit_diagnostics()
