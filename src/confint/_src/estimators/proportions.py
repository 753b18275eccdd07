"""The proportion of rows with an event."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Unpack, overload

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.arrays import FloatArray
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
    reject_options,
    validate_choice,
    validate_number,
)
from confint._src.estimators import single
from confint._src.estimators.common import EstimationOptions, Submodel
from confint._src.formula.parser import INTERCEPT_ONLY_FORMULA
from confint._src.frame import outcomes
from confint._src.frame.model_frame import FrameSource
from confint._src.frame.observation_options import ObservationOptions
from confint._src.intervals.proportions import (
    APPROXIMATE_PROPORTION_METHODS,
    PROPORTION_METHOD_LABELS,
    SMALL_EVENT_COUNT,
    ProportionInterval,
    build_binomial_interval,
)
from confint._src.losses.squared import SquaredLoss
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable, IntervalResult
from confint._src.results.estimates import Estimate, Estimates

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this
PRIOR_EVENT_COUNT = 0.5  # pseudo-events of typical weight that shrink the effective sample size
SHRINKAGE_EVENT_COUNT = 15  # at this event count, shrinkage can at most halve the effective sample size

_DEGENERATE_WALD_INTERVAL = DiagnosticType(
    "degenerate_wald_interval",
    Severity.WARNING,
    "All rows agree, so the Wald interval has no width and no meaning. Use method='wilson'.",
)
_FEW_EVENTS_FOR_WALD = DiagnosticType(
    "few_events_for_wald",
    Severity.NOTE,
    "The Wald interval is too narrow with under {min_count} of either outcome. Use method='wilson'.",
)
_UNKNOWN_CLUSTER_CORRELATION = DiagnosticType(
    "unknown_cluster_correlation",
    Severity.NOTE,
    "All rows agree, so the correlation within clusters cannot be estimated. Each cluster counts as one row.",
)


@overload
def proportion(
    x: ColumnLike | None = None,
    data: DataLike | None = None,
    method: str = "wilson",
    *,
    successes: int | None = None,
    n: int | None = None,
    event: Hashable | None = None,
    by: None = None,
    **options: Unpack[single.SharedOptions],
) -> Estimate: ...
@overload
def proportion(
    x: ColumnLike | None = None,
    data: DataLike | None = None,
    method: str = "wilson",
    *,
    successes: int | None = None,
    n: int | None = None,
    event: Hashable | None = None,
    by: ColumnSelector,
    **options: Unpack[single.SharedOptions],
) -> Estimates: ...
def proportion(
    x: ColumnLike | None = None,
    data: DataLike | None = None,
    method: str = "wilson",
    *,
    successes: int | None = None,
    n: int | None = None,
    event: Hashable | None = None,
    vcov: str | None = "calibrated",
    cluster: ColumnSelector | None = None,
    time: ColumnLike | None = None,
    lags: int | None = None,
    weights: ColumnLike | None = None,
    counts: ColumnLike | None = None,
    by: ColumnSelector | None = None,
    df: float | str | None = None,
    level: float = 0.95,
    side: str = "both",
    null: float | None = None,
) -> Estimate | Estimates:
    """Estimate the proportion of rows with an event, or of `successes` in `n` trials.

    The other arguments are those of `ols`. With clusters or weights, the binomial interval is computed at an
    effective sample size.

    Args:
        x: An array or a column of 0 and 1, booleans or labels; or a condition such as "delay > 15".
        data: A data frame, a dict of arrays or a file path.
        method: "wilson", "wald" or "jeffreys"; or, valid at every sample size, "exact", "chebyshev" or "hoeffding".
        successes: The number of events, in place of `x`.
        n: The number of trials, with `successes`.
        event: The label to count. Of two labels, the default is the later in sorted order.

    Returns:
        An `Estimate`, or `Estimates` with `by`.

    Raises:
        InvalidInputError: If neither `x` nor `successes` is passed, the counts are not integers with 0 <= successes <=
            n, or `null` is outside [0, 1].
        UnsupportedOptionError: If both are passed, or `method` conflicts with another argument.

    Examples:
        >>> import confint as ci
        >>> result = ci.proportion(successes=30, n=100)
        >>> round(result.lower, 3), round(result.upper, 3)
        (0.219, 0.396)
    """
    options = EstimationOptions.from_arguments(
        level=level,
        side=side,
        null=null,
        vcov=vcov,
        cluster=cluster,
        time=time,
        lags=lags,
        df=df,
        weights=weights,
        counts=counts,
        by=by,
    )
    validate_choice("method", method, PROPORTION_METHOD_LABELS)
    if options.interval_options.null is not None and not 0 <= options.interval_options.null <= 1:
        raise InvalidInputError(f"null={null} is not a proportion. Pass a value from 0 to 1.")
    if x is None:
        if successes is None or n is None:
            raise InvalidInputError("proportion() needs values, as in proportion('late', data), or successes= and n=.")
        reject_options(
            "with successes= and n=, which leave no rows to apply it to.",
            data=data,
            event=event,
            cluster=cluster,
            time=time,
            weights=weights,
            counts=counts,
            by=by,
            vcov=None if options.covariance_spec.estimator.is_default else vcov,
            df=df,
        )
        success_count = validate_number("successes", successes)
        trial_count = validate_number("n", n, positive=True)
        are_integers = success_count.is_integer() and trial_count.is_integer()
        if not (are_integers and 0 <= success_count <= trial_count <= MAX_EXACT_INTEGER):
            raise InvalidInputError(
                f"successes={successes} and n={n} must be whole numbers, with successes from 0 to n."
            )
        # Represent the totals as at most two rows with frequency weights.
        outcome_counts = ((False, trial_count - success_count), (True, success_count))
        frequencies = {outcome: count for outcome, count in outcome_counts if count}
        options = replace(options, observation_options=ObservationOptions(counts=list(frequencies.values())))
        x = "proportion"
        data = {"proportion": list(frequencies)}
    else:
        reject_options("together with values. Pass the values, or successes= and n=.", successes=successes, n=n)

    frame, [factor] = single.read_inputs(options, data, x=x)
    event_label = outcomes.resolve_event_level(factor, frame, event, many=True)
    term_name = factor.name if event_label is None else f"{factor.name}[{event_label}]"
    if successes is not None:
        title = f"Proportion: {success_count:,.0f} of {trial_count:,.0f}"
    elif event_label is None:
        title = f"Proportion of rows where {factor.name}"
    else:
        title = f"Proportion of rows where {factor.name} is {format_value(event_label)}"

    def fit_frame(options: EstimationOptions, frame: FrameSource) -> InferenceTable:
        """Fit the model frame or a resample."""
        flag_events = outcomes.prepare_event_mask(factor, frame, event_label)
        model = options.fit_submodels(
            INTERCEPT_ONLY_FORMULA,
            frame,
            Submodel(SquaredLoss(), lambda chunk: [flag_events(chunk)]),
            names=[term_name],
        )
        interval_factory = ProportionIntervalFactory(
            successes=frame.reduce_group_sums(flag_events), n=model.n, effective_sizes=single.compute_kish_sizes(frame)
        )
        return options.build_table(title, model, interval_factory, method=method)

    return single.wrap_estimates(options.run_estimation(fit_frame, frame))


@dataclass(frozen=True)
class ProportionIntervalFactory:
    """Interval factory for proportions. Every field has shape (group count,).

    Attributes:
        successes: The number of events.
        n: The number of rows.
        effective_sizes: Kish's effective sample size: the number of equally weighted rows with the same precision.
    """

    successes: FloatArray
    n: FloatArray
    effective_sizes: FloatArray

    @property
    def minority_count(self) -> FloatArray:
        """The count of the rarer outcome in each group."""
        return np.minimum(self.successes, self.n - self.successes)

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the intervals and diagnostics for `method`, as documented in `proportion`."""
        method = validate_choice("method", method, PROPORTION_METHOD_LABELS)
        non_iid_option = single.find_non_iid_option(model)
        if not non_iid_option:
            inference = IntervalResult(
                build_binomial_interval(self.successes / self.n, self.n, method), Diagnostics(), {}
            )
        elif method in APPROXIMATE_PROPORTION_METHODS:
            inference = self._build_effective_size_interval(model, method)
        else:
            raise UnsupportedOptionError(
                f"method={method!r} is for independent rows of equal weight, so it cannot be used with "
                f"{non_iid_option}. Use 'wilson', 'jeffreys' or 'wald'."
            )
        if method == "wald":
            minority_count = self.minority_count
            inference.diagnostics.add_diagnostic(_DEGENERATE_WALD_INTERVAL(), np.flatnonzero(minority_count == 0))
            inference.diagnostics.add_diagnostic(
                _FEW_EVENTS_FOR_WALD(min_count=SMALL_EVENT_COUNT),
                np.flatnonzero((minority_count > 0) & (minority_count < SMALL_EVENT_COUNT)),
            )
        return inference

    def _shrink_effective_sizes(self, proportions: FloatArray, effective_sizes: FloatArray) -> FloatArray:
        """Shrink effective sample sizes that rest on few events down towards Kish's.

        A few events may all have small weights by chance, so half an event of typical weight is added to them. Many
        events with small weights are a feature of the design, so the lower bound rises with the event count.
        """
        event_counts = proportions * (1 - proportions) * self.effective_sizes
        with np.errstate(all="ignore"):
            inverse_size_sums = event_counts / effective_sizes + PRIOR_EVENT_COUNT / self.effective_sizes
            shrunk_sizes = (event_counts + PRIOR_EVENT_COUNT) / inverse_size_sums
            lower_bounds = effective_sizes / (1 + (SHRINKAGE_EVENT_COUNT / self.minority_count) ** 2)
            return np.clip(shrunk_sizes, lower_bounds, effective_sizes)

    def _build_effective_size_interval(self, model: FittedModel, method: str) -> IntervalResult:
        """Build the binomial interval at the sample size that has the estimated variance (Korn and Graubard, 1998)."""
        table = model.coefficient_table
        proportions = np.where(self.successes == 0, 0.0, np.where(self.successes == self.n, 1.0, table.estimate))
        effective_sizes, df = single.compute_effective_sizes(model, self.effective_sizes)
        notes = table.diagnostics.copy()
        if model.is_weighted:
            shrunk_sizes = self._shrink_effective_sizes(proportions, effective_sizes)
            effective_sizes = np.where(table.is_perfect_fit, effective_sizes, shrunk_sizes)
        if method != "wald" and model.covariance_spec.cluster_label is not None:
            notes.add_diagnostic(
                _UNKNOWN_CLUSTER_CORRELATION(),
                np.flatnonzero(table.is_perfect_fit),
            )
        interval = ProportionInterval(proportions, table.std_error, df, effective_sizes, method, table.description)
        return IntervalResult(interval, notes, dict(table.failures))
