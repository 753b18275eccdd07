"""A GLM family whose observed curvature can be negative, here the inverse Gaussian with the log link."""

import numpy as np
import pytest
from scipy.optimize import minimize

import confint as ci
from confint._src.losses import registry
from confint._src.losses.base import LossInputs
from confint._src.losses.family import Family
from confint._src.losses.gamma import GammaResponse
from confint._src.losses.glm import GlmLoss, LogLinkLoss
from confint._src.losses.links import LOG_LINK


class InverseGaussianLoss(LogLinkLoss):
    response_type = GammaResponse  # its support and Pearson dispersion are the same
    estimates_dispersion = True

    def compute_observed_derivatives(self, inputs, out):
        inverse_mean = np.exp(-inputs.eta)
        ratio = inputs.outcomes[0] * inverse_mean
        out[0] = (ratio - 1) ** 2 / (2 * inputs.outcomes[0])
        out[1] = (1 - ratio) * inverse_mean
        out[2] = (2 * ratio - 1) * inverse_mean

    def compute_variance(self, inputs):
        return np.exp(3 * inputs.eta)

    def compute_expected_curvature(self, inputs):
        return np.exp(-inputs.eta)


@pytest.fixture
def family_name(monkeypatch):
    family = Family("inverse_gaussian", "Inverse Gaussian", {LOG_LINK: InverseGaussianLoss}, GammaResponse.support)
    monkeypatch.setitem(registry._FAMILY_BY_NAME, family.name, family)
    return family.name


@pytest.mark.parametrize("seed", range(20))
def test_nonconvex_family_matches_definition_under_expected_curvature(family_name, seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(60), rng.normal(size=60)]
    y = rng.wald(np.exp(x @ [0.2, 0.3]), 0.5)
    data = {"y": y, "x": x[:, 1], "g": np.arange(60) // 3}
    fit = ci.glm("y ~ x", data, family_name, cluster="g", vcov="CR3")

    def compute_loss(coefficients):
        return ((y / np.exp(x @ coefficients) - 1) ** 2 / (2 * y)).sum()

    np.testing.assert_allclose(fit.estimate, minimize(compute_loss, fit.estimate + 0.05, tol=1e-9).x, atol=1e-5)
    mean = np.exp(x @ fit.estimate)
    scores = (x * ((mean - y) / mean**2)[:, None]).reshape(20, 3, 2).sum(axis=1)
    hessians = (x[:, :, None] * x[:, None] / mean[:, None, None]).reshape(20, 3, 2, 2).sum(axis=1)
    influence = np.linalg.solve(hessians.sum(axis=0) - hessians, scores[:, :, None])[:, :, 0]
    np.testing.assert_allclose(fit.std_error, np.linalg.norm(influence, axis=0), rtol=1e-6)
    np.testing.assert_allclose(fit.dispersion, ((y - mean) ** 2 / mean**3).sum() / 58, rtol=1e-6)


@pytest.mark.parametrize("family", registry.FAMILIES, ids=lambda family: family.name)
def test_loss_that_claims_convexity_has_nonnegative_curvature(family):
    responses = [0.0, 0.3, 1.0] if family.name == "binomial" else [0.0, 0.01, 1.0, 50.0]
    y, eta = (
        grid.ravel()
        for grid in np.meshgrid(list(filter(family.support.contains_value, responses)), np.linspace(-5, 5, 41))
    )
    for link in family.loss_constructors:
        loss = family.build_loss(link)
        derivatives = np.empty((3, len(y)))
        is_glm = isinstance(loss, GlmLoss) and loss.is_convex
        compute = loss.compute_observed_derivatives if is_glm else loss.compute_derivatives
        compute(LossInputs(y[None].copy(), eta, np.full((1, 1), 0.5)), derivatives)
        assert (derivatives[2] >= 0).all()
