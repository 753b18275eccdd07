"""The `Family` contract, with a GLM family that the library does not define."""

import pickle

import definitions
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import expit
from support import assert_close, make_sample_data

import confint as ci
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE
from confint._src.losses import registry
from confint._src.losses.family import Family
from confint._src.losses.glm import GlmResponse, LogLinkLoss
from confint._src.losses.links import LOG_LINK
from confint._src.losses.poisson import FAMILY as POISSON_FAMILY

DATA = make_sample_data(160, 16)
DATA["failures"] = np.random.default_rng(1).geometric(expit(-0.5 - 0.4 * DATA.z)) - 1
CONTRAST = np.array([0.0, 1.0, -2.0])
CONTRAST_EXPRESSION = "w - 2 * z"

parametrize_clusters = pytest.mark.parametrize("cluster", [None, "g"])


class GeometricResponse(GlmResponse):
    """The number of failures before the first success, with V(μ) = μ(1 + μ)."""

    support = POISSON_FAMILY.support

    def compute_variance_function_sqrt(self, eta):
        return np.sqrt(np.exp(eta) * (1 + np.exp(eta)))


class GeometricLoss(LogLinkLoss):
    """The loss (y + 1)·log(1 + μ) − y·η. It has no entry in `RECORD_TYPES`, so a pickle refers to this class."""

    response_type = GeometricResponse
    is_convex = True

    def compute_observed_derivatives(self, inputs, out):
        y = inputs.outcomes[0]
        out[0] = (y + 1) * np.logaddexp(0, inputs.eta) - y * inputs.eta
        out[1] = (y + 1) * expit(inputs.eta) - y
        out[2] = (y + 1) * expit(inputs.eta) * expit(-inputs.eta)

    def compute_expected_curvature(self, inputs):
        return expit(inputs.eta)

    def compute_variance(self, inputs):
        return np.exp(inputs.eta) * (1 + np.exp(inputs.eta))

    def compute_log_density(self, inputs):
        y = inputs.outcomes[0]
        return y * inputs.eta - (y + 1) * np.logaddexp(0, inputs.eta)


FAMILY = Family("geometric", "Geometric", {LOG_LINK: GeometricLoss}, GeometricResponse.support)


@pytest.fixture(autouse=True)
def _register_family(monkeypatch):
    monkeypatch.setitem(registry._FAMILY_BY_NAME, FAMILY.name, FAMILY)


def fit_model(data=DATA, **options):
    return ci.glm("failures ~ w + z", data, FAMILY.name, **options)


def fit_by_definition(data):
    """Return the design matrix, and the root of the score equations Σ x·(y − μ) / (1 + μ) = 0."""
    x = np.c_[np.ones(len(data)), data.w, data.z]
    y = data.failures.to_numpy()

    def compute_score(coefficients):
        mean = np.exp(x @ coefficients)
        return x.T @ ((y - mean) / (1 + mean))

    return x, optimize.root(compute_score, np.zeros(3), tol=1e-13).x


def assert_matches_definition(result, data, cluster, contrasts):
    x, coefficients = fit_by_definition(data)
    y = data.failures.to_numpy()
    mean = np.exp(x @ coefficients)
    gradient = (mean - y) / (1 + mean)
    curvature = (y + 1) * mean / (1 + mean) ** 2
    clusters = None if cluster is None else data[cluster]
    covariance, df = definitions.robust("calibrated", x, gradient, curvature, clusters, contrasts, least_squares=False)
    assert_close(result.estimate, contrasts @ coefficients, 1e-7)
    assert_close(result.std_error, np.sqrt(covariance.diagonal()), 1e-7)
    assert_close(1 / np.asarray(result.df), 1 / df, 0, INVERSE_DF_TOLERANCE)


@parametrize_clusters
def test_custom_family_matches_definition(cluster, blocks):
    assert_matches_definition(fit_model(cluster=cluster), DATA, cluster, np.eye(3))


def test_custom_family_gives_likelihood_and_inverse_fisher_information():
    fit = fit_model(vcov="classical")
    x, coefficients = fit_by_definition(DATA)
    mean = np.exp(x @ coefficients)
    assert_close(fit.covariance, np.linalg.inv(x.T * (mean / (1 + mean)) @ x), 1e-7)
    assert_close(fit.log_likelihood, stats.geom.logpmf(DATA.failures + 1, 1 / (1 + mean)).sum())


@parametrize_clusters
def test_derive_uses_custom_family(cluster):
    assert_matches_definition(fit_model(cluster=cluster).derive(CONTRAST_EXPRESSION), DATA, cluster, CONTRAST[None])


@parametrize_clusters
def test_custom_family_matches_definition_in_each_group(cluster):
    fit = fit_model(cluster=cluster, by="arm")
    for group, rows in DATA.groupby("arm"):
        assert_matches_definition(fit[group], rows, cluster, np.eye(3))
        assert_matches_definition(fit.derive(CONTRAST_EXPRESSION)[group], rows, cluster, CONTRAST[None])


@parametrize_clusters
def test_pickled_fit_keeps_custom_family(cluster):
    restored = pickle.loads(pickle.dumps(fit_model(cluster=cluster)))
    assert_matches_definition(restored, DATA, cluster, np.eye(3))
    assert_matches_definition(restored.derive(CONTRAST_EXPRESSION), DATA, cluster, CONTRAST[None])
    x, coefficients = fit_by_definition(DATA)
    assert_close(restored.predict(DATA[:5]).estimate, np.exp(x[:5] @ coefficients), 1e-7)


def test_custom_family_rejects_response_outside_support():
    with pytest.raises(ci.InvalidInputError, match="family='geometric'"):
        fit_model(DATA.assign(failures=DATA.failures - 1))
