"""From the `vcov`, `lags` and `df` arguments to a `CovarianceSpec`. No other module compares covariance names."""

from dataclasses import replace
from typing import Any, Literal

from confint._src.base.errors import (
    InvalidInputError,
    UnsupportedOptionError,
    format_value,
    reject_options,
    validate_choice,
    validate_number,
)
from confint._src.covariance.estimators.classical import Classical
from confint._src.covariance.estimators.cluster_robust import CR0, CR1, CR2, CR3
from confint._src.covariance.estimators.default import CalibratedJackknife, NominalSandwich, OneStepJackknife
from confint._src.covariance.estimators.hac import Hac
from confint._src.covariance.estimators.heteroskedastic import HC0, HC1, HC2, HC3, HC4, HC5
from confint._src.covariance.specification import DEFAULT_VCOV_NAME, CovarianceEstimator, CovarianceSpec
from confint._src.losses.base import Loss
from confint._src.losses.capabilities import Capability

# The estimators that `vcov` can name. The first stands for the default until the loss is known.
_NAMED_ESTIMATORS = (CalibratedJackknife, Classical, HC0, HC1, HC2, HC3, HC4, HC5, CR0, CR1, CR2, CR3, Hac)
ESTIMATORS_BY_NAME: dict[str, CovarianceEstimator] = {estimator.name: estimator() for estimator in _NAMED_ESTIMATORS}

# The default is the first of these that suits the loss and the dependence.
_DEFAULT_ESTIMATORS = (NominalSandwich(), CalibratedJackknife(), OneStepJackknife())


def parse_estimator(vcov: object) -> CovarianceEstimator:
    """Return the estimator that the `vcov` argument names, in any letter case.

    Raises:
        InvalidInputError: If there is none.
    """
    return ESTIMATORS_BY_NAME[DEFAULT_VCOV_NAME if vcov is None else validate_choice("vcov", vcov, ESTIMATORS_BY_NAME)]


def parse_covariance_spec(
    vcov: object, cluster_names: tuple[str, ...], time_name: str | None, lags: object, df: object
) -> CovarianceSpec:
    """Validate the covariance arguments, and build their specification.

    Raises:
        InvalidInputError: If an argument is invalid.
        UnsupportedOptionError: If an argument conflicts with `vcov`.
    """
    estimator = parse_estimator(vcov)
    if time_name is not None and not estimator.accepts_time:
        raise UnsupportedOptionError(
            f"vcov={estimator.name!r} cannot be used with time=. "
            "Use the default or 'HAC', or leave out the time (time=None)."
        )
    estimator.validate_dependence(CovarianceSpec(estimator, cluster_names, time_name))
    if cluster_names and not estimator.accepts_clusters:
        raise UnsupportedOptionError(
            f"vcov={estimator.name!r} treats rows as independent, so it cannot be used with cluster=. "
            "Use the default or 'CR0' to 'CR3', or leave out the clusters (cluster=None)."
        )
    return CovarianceSpec(estimator, cluster_names, time_name, _parse_lags(lags, estimator), _parse_df(df, estimator))


def _parse_lags(lags: object, estimator: CovarianceEstimator) -> int | None:
    """Validate the `lags` argument."""
    if lags is None:
        return None
    if not estimator.accepts_lags:
        reject_options("without vcov='HAC'. The default for time= works on blocks, and needs none.", lags=lags)
    lag_count = validate_number("lags", lags)
    if lag_count < 0 or lag_count % 1:
        raise InvalidInputError(f"lags={format_value(lags)} must be a whole number from 0 up.")
    return int(lag_count)


def _parse_df(df: object, estimator: CovarianceEstimator) -> float | Literal["satterthwaite"] | None:
    """Validate the `df` argument."""
    if not isinstance(df, str):
        return None if df is None else validate_number("df", df, positive=True, infinite=True)
    validate_choice("df", df, ["satterthwaite"])
    if not estimator.accepts_satterthwaite:
        raise UnsupportedOptionError(
            f"df='satterthwaite' is for other covariances. Leave it out with vcov={estimator.name!r}."
        )
    return "satterthwaite"


def resolve_covariance_spec(spec: CovarianceSpec, loss: Loss) -> CovarianceSpec:
    """Select the default estimator that suits `loss`, or check that `loss` supports the named one.

    Raises:
        UnsupportedOptionError: If `vcov` or `df` is not defined for `loss`.
    """
    capabilities = loss.capabilities
    estimator = spec.estimator
    if estimator.is_default:
        has_clusters = bool(spec.cluster_names)
        has_time = spec.time_name is not None
        estimator = next(
            candidate
            for candidate in _DEFAULT_ESTIMATORS
            if candidate.required_capabilities <= capabilities
            and (candidate.accepts_clusters or not has_clusters)
            and (candidate.accepts_time or not has_time)
        )
    missing_capabilities = estimator.required_capabilities - capabilities
    if Capability.LIKELIHOOD in missing_capabilities:
        raise UnsupportedOptionError(
            f"vcov={estimator.name!r} needs a model of the errors, and this estimator has none. Leave it out."
        )
    if missing_capabilities:
        raise UnsupportedOptionError(
            f"vcov={estimator.name!r} has no meaning for this estimator. Use the default, or HC3 or CR3."
        )
    if spec.df == "satterthwaite" and Capability.SYMMETRIC_HESSIAN not in capabilities:
        raise UnsupportedOptionError(
            "df='satterthwaite' has no meaning for estimating equations. Leave it out, or give a number."
        )
    return spec if estimator == spec.estimator else replace(spec, estimator=estimator)


def replace_estimator(spec: CovarianceSpec, vcov: object) -> CovarianceSpec:
    """Build the specification of `vcov` with those options of `spec` that it takes, to compare it on the same data.

    An estimator for independent rows ignores the clusters and the time.
    """
    estimator = parse_estimator(vcov)
    is_for_independent_rows = not (estimator.accepts_clusters or estimator.accepts_time)
    has_no_df_option = spec.df == "satterthwaite" and estimator.is_model_based
    return parse_covariance_spec(
        vcov,
        cluster_names=() if is_for_independent_rows else spec.cluster_names,
        time_name=None if is_for_independent_rows else spec.time_name,
        lags=spec.lags if estimator.accepts_lags else None,
        df=None if has_no_df_option else spec.df,
    )


def restore_covariance_spec(name: str, estimator_name: str, **options: Any) -> CovarianceSpec:
    """Restore a stored specification. `estimator_name` matters only if `name` is that of the default."""
    estimator = ESTIMATORS_BY_NAME[name]
    if estimator.is_default:
        estimator = next(candidate for candidate in _DEFAULT_ESTIMATORS if candidate.name == estimator_name)
    return CovarianceSpec(estimator, **options)
