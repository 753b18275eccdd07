"""Maximum likelihood for SciPy distributions and log densities."""

import definitions
import jax
import numpy as np
import pytest
from scipy import special, stats
from support import assert_close, assert_results_equal

import confint as ci
from confint._src.losses.distribution import ScipyDistributionLoss


@pytest.mark.parametrize("true_scale", [1, 1e-8])
def test_gamma_mle_matches_definition(true_scale):
    x = np.random.default_rng(0).gamma(2, true_scale, 30)
    fit = ci.mle(stats.gamma, x, fixed={"loc": 0})
    (a, scale) = fit.estimate
    u = x / fit.estimate[1]
    assert_close([a, scale], stats.gamma.fit(x, floc=0)[::2], 1e-7)
    scores = np.c_[special.digamma(a) - np.log(u), a - u]  # The scale score is multiplied by scale.
    hessians = np.array([[[special.polygamma(1, a), 1], [1, 2 * u_i - a]] for u_i in u])
    bread = np.linalg.inv(hessians.sum(axis=0))
    assert_close(fit.with_vcov("classical").std_error, np.sqrt(bread.diagonal()) * [1, scale], 1e-7)
    cholesky_factor = np.linalg.cholesky(bread)
    eigenvalues, eigenvectors = np.linalg.eigh(cholesky_factor.T @ hessians @ cholesky_factor)
    assert eigenvalues.min() < 0
    clipped = eigenvectors * eigenvalues.clip(0)[:, None] @ eigenvectors.swapaxes(1, 2)
    eigenvalues, eigenvectors = np.linalg.eigh(clipped.sum(axis=0))
    rescaling = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
    expected = [
        definitions.calibrated(scores @ cholesky_factor, rescaling @ clipped @ rescaling, contrast)
        for contrast in cholesky_factor
    ]
    assert_close(np.c_[fit.std_error / [1, scale], fit.df], expected, 1e-6)
    assert_close(fit.log_likelihood, stats.gamma.logpdf(x, a, 0, scale).sum())


@pytest.mark.parametrize(
    ("family", "true_parameters", "fixed"),
    [
        (stats.t, {"df": 3, "loc": 1e6, "scale": 2}, {}),
        (stats.cauchy, {"loc": -5, "scale": 1e-5}, {}),
        (stats.beta, {"a": 0.3, "b": 40}, {"loc": 0, "scale": 1}),
        (stats.weibull_min, {"c": 9, "scale": 3e7}, {"loc": 0}),
        (stats.genpareto, {"c": 0.4, "scale": 1}, {"loc": 0}),
        (stats.poisson, {"mu": 0.01}, {}),
        (stats.nbinom, {"n": 2.5, "p": 0.01}, {}),
        (stats.binom, {"p": 0.999}, {"n": 20}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_mle_selects_default_start(family, true_parameters, fixed):
    fit = ci.mle(family, family.rvs(**true_parameters, **fixed, size=1000, random_state=0), fixed=fixed, level=0.999)
    assert fit.terms == tuple(true_parameters)
    assert (fit.lower < list(true_parameters.values())).all()
    assert (list(true_parameters.values()) < fit.upper).all()
    assert_close(fit.std_error, fit.with_vcov("classical").std_error, 0.3)


@pytest.mark.parametrize(
    "options", [{}, {"vcov": "classical", "counts": "k"}, {"cluster": "g", "weights": "w"}, {"by": "c"}]
)
def test_distribution_mle_matches_log_density_mle(sample_data, options):
    def compute_log_density(theta, row):
        return jax.scipy.stats.logistic.logpdf(row["y"], theta["loc"], theta["scale"])

    assert_results_equal(
        ci.mle(stats.logistic, "y", sample_data, **options),
        ci.mle(compute_log_density, sample_data, start={"loc": 0, "scale": 9}, **options),
        1e-5,
    )


def test_mle_detects_rare_values_in_large_sample():
    assert_close(ci.mle(stats.poisson, np.r_[0, 1, 1, np.zeros(99_997)], vcov="HC0").estimate, 2e-5, 1e-6)


@pytest.mark.parametrize("name", ["t", "truncnorm", "vonmises", "genextreme", "beta", "skewnorm", "johnsonsu"])
def test_distribution_loss_matches_negative_log_density(name):
    family = getattr(stats, name)
    x = np.array([1.3, 1.9, 2.6])
    shapes = [0.1, 3.0][: family.numargs]
    points = np.array([[*shapes, 1, 2], [*shapes, 1.3, 0.1], [*shapes, 1, -2], [*-np.array(shapes), 1, 2]])
    with np.errstate(all="ignore"):
        expected = [-family.logpdf(x, *point) for point in points]
        np.testing.assert_allclose(
            ScipyDistributionLoss(family, None, None)._compute_losses(points, x), expected, 1e-13
        )


def test_t_mle_rejects_light_tailed_data():
    with pytest.raises(ci.InferenceError, match=r"'df'.*infinity"):
        ci.mle(stats.t, np.random.default_rng(0).normal(size=400).clip(-2, 2), start={"df": 5})
