"""Instrumental variables regression by two-stage least squares."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from confint._src.base.argument_types import ColumnLike, ColumnSelector, DataLike
from confint._src.base.diagnostics import DiagnosticType, Severity
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, validate_choice
from confint._src.estimators.common import EstimationOptions
from confint._src.estimators.model import CoefficientIntervalFactory, RegressionSpec
from confint._src.intervals.instruments import STRONG_FIRST_STAGE_F, WEAK_FIRST_STAGE_F, WeakInstrumentInterval
from confint._src.losses.squared import TwoStageLoss
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import IntervalResult
from confint._src.results.fit import Fit

METHODS = ("guarded", "anderson-rubin", "wald")
MAX_INSTRUMENTS_AT_BASE_THRESHOLD = 4  # with more, the threshold for a strong first stage grows in proportion
OVERIDENTIFICATION_ALPHA = 0.05  # an empty Anderson-Rubin set at this significance level gets a note

_INSTRUMENTS_IN_SINGLE_CLUSTERS = DiagnosticType(
    "instruments_in_single_clusters",
    Severity.NOTE,
    "Single clusters determine the instruments' effects, so they are judged as if rows were independent.",
)
_OVERIDENTIFICATION_REJECTED = DiagnosticType(
    "overidentification_rejected",
    Severity.NOTE,
    "At 95%, the Anderson-Rubin test rejects every value: the instruments disagree, so some may be invalid.",
)
_COLLINEAR_INSTRUMENT = DiagnosticType(
    "collinear_instrument",
    Severity.NOTE,
    "Left out as collinear with other terms or absorbed effects: the instrument {terms}.",
)
_WEAK_INSTRUMENTS_IGNORED = DiagnosticType(
    "weak_instruments_ignored",
    Severity.WARNING,
    "The instruments are weak (first-stage F under {threshold}), so the intervals may be far too narrow. "
    "method='guarded' allows for that.",
)
_WEAK_INSTRUMENTS = DiagnosticType(
    "weak_instruments",
    Severity.NOTE,
    "The instruments are weak (first-stage F under {threshold}). The intervals allow for that, and the standard "
    "errors do not.",
)


def iv(
    formula: str,
    data: DataLike,
    *,
    method: str | None = None,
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
    null: float = 0.0,
) -> Fit:
    """Fit an instrumental variables regression by two-stage least squares.

    The other arguments are those of `ols`.

    Args:
        formula: Such as "y ~ x + [price ~ tax + cost]". The endogenous terms and their instruments are in square
            brackets. Factors after `|` are absorbed.
        data: A data frame, a dict of arrays or a file path.
        method: "guarded", the default, widens the Wald interval to contain the Anderson-Rubin (1949) interval unless
            the instruments are strong. "anderson-rubin", for one endogenous column, is valid for arbitrarily weak
            instruments. "wald" is the conventional interval, and the default with any `vcov` but "calibrated".

    Returns:
        A `Fit`. Its `first_stage_f` measures the strength of the instruments.

    Raises:
        InvalidInputError: If `formula` has no instruments or an argument is invalid.
        NotEstimableError: If the model is not identified.

    Examples:
        >>> import confint as ci
        >>> import numpy as np
        >>> tax, confounder, noise = np.random.default_rng(0).normal(size=(3, 500))
        >>> price = tax + confounder
        >>> data = {"tax": tax, "price": price, "y": 2 * price + confounder + noise}
        >>> round(ci.iv("y ~ [price ~ tax]", data)["price"].estimate)
        2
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
    method = None if method is None else validate_choice("method", method, METHODS)
    if not isinstance(formula, str):
        raise InvalidInputError("iv() takes a formula, as in iv('y ~ x + [price ~ tax]', data).")
    model = RegressionSpec.from_arguments(options, formula, data, intercept=None, loss=TwoStageLoss())
    return model.fit_groups(
        f"Two-stage least squares: {model.description}",
        model.make_response_preparer(TwoStageLoss()),
        factory_type=InstrumentalVariableIntervalFactory,
        method=method,
    )


@dataclass(frozen=True)
class InstrumentalVariableIntervalFactory(CoefficientIntervalFactory):
    """Interval factory for two-stage least squares, with weak-instrument diagnostics."""

    def __call__(self, model: FittedModel, method: str | None) -> IntervalResult:
        """Build the intervals and diagnostics for `method`, which is one of `METHODS` or None for the default."""
        wald, notes, failures = super().__call__(model, "wald")
        table = model.coefficient_table
        first_stage_f, test, test_indices, correlations, is_unclustered = model.first_stage
        default_method = "guarded" if model.covariance_spec.estimator.is_default else "wald"
        method = validate_choice("method", method or default_method, METHODS)
        is_anderson_rubin = method == "anderson-rubin"
        is_valid = ~np.isin(np.arange(len(first_stage_f)), list(failures))
        if is_anderson_rubin and len(test_indices) > 1:
            raise UnsupportedOptionError(
                "method='anderson-rubin' is for one endogenous column, and the model has several. Use 'guarded'."
            )

        notes.add_diagnostic(
            _INSTRUMENTS_IN_SINGLE_CLUSTERS().with_warning(is_anderson_rubin),
            np.flatnonzero(is_unclustered & is_valid),
        )
        for batch_fit in model.batches:
            first_stage = batch_fit.solution.stages[0]
            exogenous_count = batch_fit.design.exogenous_count
            assert batch_fit.design.first_stage is not None
            notes.add_term_diagnostics(
                _COLLINEAR_INSTRUMENT(),
                ~first_stage.preconditioner.is_unaliased[:, exogenous_count:] & is_valid[batch_fit.group_indices, None],
                batch_fit.design.first_stage.names[exogenous_count:],
                batch_fit.group_indices,
            )
        weak_groups = np.flatnonzero((first_stage_f < WEAK_FIRST_STAGE_F) & is_valid)
        if method == "wald":
            notes.add_diagnostic(_WEAK_INSTRUMENTS_IGNORED(threshold=WEAK_FIRST_STAGE_F), weak_groups)
            return IntervalResult(wald, notes, failures)
        notes.add_diagnostic(_WEAK_INSTRUMENTS(threshold=WEAK_FIRST_STAGE_F), weak_groups)

        is_strong = test.first_stage_f >= STRONG_FIRST_STAGE_F * np.maximum(
            test.instrument_count / MAX_INSTRUMENTS_AT_BASE_THRESHOLD, 1
        )
        needs_inversion = (~is_strong | is_anderson_rubin) & (table.std_error[test.estimate_indices] > 0)
        if not needs_inversion.any():
            return IntervalResult(wald, notes, failures)
        test_count = len(needs_inversion)
        with np.errstate(all="ignore"):
            lower_limits = test.invert_test(np.arange(test_count), np.full(test_count, OVERIDENTIFICATION_ALPHA))[0]
        has_empty_set = np.isnan(lower_limits) & needs_inversion
        rejected_groups = np.unique(table.group_indices[test.estimate_indices[has_empty_set]])
        notes.add_diagnostic(
            _OVERIDENTIFICATION_REJECTED().with_warning(is_anderson_rubin),
            rejected_groups[is_valid[rejected_groups]],
        )

        active_test_indices = np.where(needs_inversion[test_indices] & (table.std_error > 0), test_indices, -1)
        replaces_wald = np.isin(np.arange(len(table.terms)), test.estimate_indices[needs_inversion]) & is_anderson_rubin
        if is_anderson_rubin:
            description = f"Anderson-Rubin interval, from {wald.describe_method()}"
        else:
            description = f"{wald.describe_method()}, widened to hold the Anderson-Rubin interval"
        interval = WeakInstrumentInterval(
            wald.estimate, wald.std_error, wald.df, test, active_test_indices, correlations, replaces_wald, description
        )
        return IntervalResult(interval, notes, failures)
