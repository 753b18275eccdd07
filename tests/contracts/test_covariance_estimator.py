"""The `CovarianceEstimator` contract, with an estimator that the library does not define."""

import pickle

import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_results_equal

import confint as ci
from confint._src.covariance.estimators.sandwich import SandwichEstimator
from confint._src.covariance.parser import ESTIMATORS_BY_NAME

FORMULA = "y ~ x + z"
CONTRAST = np.array([0.0, 1.0, -2.0])
CONTRAST_EXPRESSION = "x - 2 * z"

parametrize_clusters = pytest.mark.parametrize("cluster", [None, "g"])


class ScaledJackknife(SandwichEstimator):
    """(G − 1) / G · Σ (θ₋g − θ)(θ₋g − θ)ᵀ over G units, with G − 1 degrees of freedom."""

    name = "scaled-jackknife"
    leverage_exponent = 1.0
    accepts_clusters = True

    def compute_unit_count_factor(self, unit_counts):
        return (unit_counts - 1) / unit_counts

    def compute_df(self, solution, spec, sums):
        return sums.unit_counts - 1


@pytest.fixture(autouse=True)
def _register_estimator(monkeypatch):
    monkeypatch.setitem(ESTIMATORS_BY_NAME, ScaledJackknife.name, ScaledJackknife())


def fit_model(data, **options):
    return ci.ols(FORMULA, data, vcov=ScaledJackknife.name, **options)


def compute_jackknife_by_refitting(data, cluster):
    """Return the coefficients, their covariance and the df, from one least-squares fit without each unit."""
    x = np.c_[np.ones(len(data)), data.x, data.z]
    y = data.y.to_numpy()
    units = np.arange(len(data)) if cluster is None else data[cluster].to_numpy()
    coefficients = np.linalg.lstsq(x, y)[0]
    deviations = np.array([np.linalg.lstsq(x[units != unit], y[units != unit])[0] for unit in np.unique(units)])
    deviations -= coefficients
    unit_count = len(deviations)
    return coefficients, (unit_count - 1) / unit_count * deviations.T @ deviations, unit_count - 1


def assert_matches_definition(result, data, cluster, contrasts):
    coefficients, covariance, df = compute_jackknife_by_refitting(data, cluster)
    std_errors = np.sqrt(np.diag(contrasts @ covariance @ contrasts.T))
    assert_close(result.estimate, contrasts @ coefficients)
    assert_close(result.std_error, std_errors)
    assert_close(result.df, df)
    assert_close(result.upper, contrasts @ coefficients + stats.t.ppf(0.975, df) * std_errors)


@parametrize_clusters
def test_custom_estimator_matches_definition(sample_data, cluster, blocks):
    fit = fit_model(sample_data, cluster=cluster)
    assert_matches_definition(fit, sample_data, cluster, np.eye(3))
    assert_close(fit.covariance, compute_jackknife_by_refitting(sample_data, cluster)[1])
    assert ScaledJackknife.name in fit.method
    assert_results_equal(ci.ols(FORMULA, sample_data, cluster=cluster).with_vcov(ScaledJackknife.name), fit)


@parametrize_clusters
def test_derive_uses_custom_estimator(sample_data, cluster):
    derived = fit_model(sample_data, cluster=cluster).derive(CONTRAST_EXPRESSION)
    assert_matches_definition(derived, sample_data, cluster, CONTRAST[None])


@parametrize_clusters
def test_custom_estimator_matches_definition_in_each_group(sample_data, cluster):
    fit = fit_model(sample_data, cluster=cluster, by="arm")
    for group, rows in sample_data.groupby("arm"):
        assert_matches_definition(fit[group], rows, cluster, np.eye(3))
        assert_matches_definition(fit.derive(CONTRAST_EXPRESSION)[group], rows, cluster, CONTRAST[None])


@parametrize_clusters
def test_pickled_fit_keeps_custom_estimator(sample_data, cluster):
    fit = fit_model(sample_data, cluster=cluster)
    restored = pickle.loads(pickle.dumps(fit))
    assert restored.method == fit.method
    assert_matches_definition(restored, sample_data, cluster, np.eye(3))
    assert_matches_definition(restored.derive(CONTRAST_EXPRESSION), sample_data, cluster, CONTRAST[None])


def test_custom_estimator_rejects_undeclared_option(sample_data):
    with pytest.raises(ci.UnsupportedOptionError, match="vcov='scaled-jackknife' cannot be used with time="):
        fit_model(sample_data.assign(t=sample_data.index), time="t")
