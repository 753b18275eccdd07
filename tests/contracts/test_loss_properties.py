"""Properties that every built-in loss must satisfy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from scipy import special, stats
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci
from confint._src.losses import base, binomial, gamma, glm, negative_binomial, poisson, robust, squared
from confint._src.losses.capabilities import CurvatureType
from confint._src.losses.registry import FAMILIES, get_family
from confint._src.storage.schema import RECORD_TYPES, load_definition


@dataclass
class LossCase:
    loss: base.LinearPredictorLoss
    estimator: Callable
    outcome: str
    formula: Callable  # reference loss as a function of (y, η, nuisance)
    is_scale_equivariant: bool = False  # whether coefficients scale with the outcome


def make_glm_estimator(name, link=None):
    return partial(ci.glm, family=name, link=link)


def compute_huber_loss(y, eta, scale):
    absolute_residual = jnp.abs(y - eta)
    threshold = 1.345 * scale
    return jnp.where(
        absolute_residual <= threshold, absolute_residual**2 / 2, threshold * (absolute_residual - threshold / 2)
    )


CASES = {
    "squared": LossCase(
        squared.SquaredLoss(),
        make_glm_estimator("gaussian"),
        "y",
        lambda y, eta, _: (y - eta) ** 2 / 2,
        is_scale_equivariant=True,
    ),
    "logit": LossCase(
        binomial.LogitLoss(), make_glm_estimator("binomial"), "b", lambda y, eta, _: jnp.logaddexp(0, eta) - y * eta
    ),
    "probit": LossCase(
        binomial.ProbitLoss(),
        make_glm_estimator("binomial", "probit"),
        "b",
        lambda y, eta, _: -log_ndtr((2 * y - 1) * eta),
    ),
    "cloglog": LossCase(
        binomial.CloglogLoss(),
        make_glm_estimator("binomial", "cloglog"),
        "b",
        lambda y, eta, _: (1 - y) * jnp.exp(eta) - y * jnp.log(-jnp.expm1(-jnp.exp(eta))),
    ),
    "poisson": LossCase(
        poisson.PoissonLoss(), make_glm_estimator("poisson"), "count", lambda y, eta, _: jnp.exp(eta) - y * eta
    ),
    "negbin": LossCase(
        negative_binomial.NegativeBinomialLoss(),
        make_glm_estimator("negbin"),
        "count",
        lambda y, eta, a: (y + 1 / a) * jnp.log1p(a * jnp.exp(eta)) - y * eta,
    ),
    "gamma": LossCase(
        gamma.GammaLoss(), make_glm_estimator("gamma"), "amount", lambda y, eta, _: y * jnp.exp(-eta) + eta
    ),
    "huber": LossCase(
        robust.HuberLoss(curvature="observed"), ci.huber, "y", compute_huber_loss, is_scale_equivariant=True
    ),
    "pinball": LossCase(robust.PinballLoss(0.4), partial(ci.quantreg, q=0.4), "y", None, is_scale_equivariant=True),
}
parametrize_all_losses = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
parametrize_smooth_losses = pytest.mark.parametrize("case", list(CASES.values())[:-1], ids=list(CASES)[:-1])

FAMILY_LINKS = {
    f"{family.name}-{link.name}": (family, link) for family in FAMILIES for link in family.loss_constructors
}
LINKS = {link.name: link for _, link in FAMILY_LINKS.values()}
parametrize_links = pytest.mark.parametrize("link", LINKS.values(), ids=LINKS)


def make_loss_data(row_count=120):
    data = make_sample_data(row_count, 15)
    rng = np.random.default_rng(1)
    data["amount"] = rng.gamma(2, np.exp(0.5 * data.z))
    data["count"] = rng.poisson(data.amount)
    return data


def compute_loss_derivatives(case, y, eta):
    out = np.empty((3, len(eta)))
    with np.errstate(all="ignore"):
        case.loss.compute_derivatives(base.LossInputs(np.array([y], float), eta, np.array([[0.7], [0.8]])), out)
    return out


@pytest.mark.parametrize(("family", "link"), FAMILY_LINKS.values(), ids=FAMILY_LINKS)
def test_registered_loss_is_consistent_stored_and_tested(family, link):
    loss = family.build_loss(link)
    assert get_family(family.name.upper()) is family
    assert family.resolve_link(link.name) is link
    assert loss.response_model.link is loss.link is link
    assert loss.response_model.support == family.support
    assert type(loss) in {type(case.loss) for case in CASES.values()}
    assert type(loss) in {load_definition(record.class_path) for record in RECORD_TYPES.values()}


def test_registry_suggests_name_for_synonym():
    with pytest.raises(ci.InvalidInputError, match="Did you mean 'negbin'"):
        get_family("nbinom")
    with pytest.raises(ci.InvalidInputError, match="Did you mean 'logit'"):
        get_family("binomial").resolve_link("logistic")


@pytest.mark.parametrize(("name", "valid", "invalid"), [("poisson", 0, -1), ("negbin", 0, -0.5), ("gamma", 1e-300, 0)])
def test_family_rejects_response_outside_support(name, valid, invalid):
    assert get_family(name).support.contains_value(valid)
    with pytest.raises(ci.InvalidInputError, match=f"'y' holds {invalid}, and family='{name}'"):
        ci.glm("y ~ 1", {"y": [2, 3, invalid]}, name)


@parametrize_links
def test_link_derivatives_match_finite_differences(link):
    eta = np.linspace(-4, 3, 120)
    for function, derivative in [
        (link.compute_mean, link.compute_mean_derivative),
        (link.compute_mean_derivative, link.compute_mean_second_derivative),
    ]:
        assert_close(derivative(eta), (function(eta + 1e-6) - function(eta - 1e-6)) / 2e-6, 1e-6, 1e-9)


@parametrize_links
def test_link_inverts_mean(link):
    eta = np.linspace(0.1, 2, 20)
    assert_close(link.apply_link(link.compute_mean(eta)), eta)
    assert_close(link.compute_mean_power(eta, 0.5), np.sqrt(link.compute_mean(eta)))


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog"])
def test_probability_second_derivative_is_zero_in_tails(name):
    with np.errstate(over="ignore"):
        assert_close(LINKS[name].compute_mean_second_derivative(np.array([-1e6, -800, 800, 1e6])), 0, 0, 1e-300)


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "poisson", "gamma"])
def test_response_information_matches_expected_curvature(name):
    loss = CASES[name].loss.with_curvature(CurvatureType.EXPECTED)
    eta = np.linspace(-3, 2, 30)
    derivatives = np.empty((3, len(eta)))
    loss.compute_derivatives(base.LossInputs(np.ones((1, len(eta))), eta, np.zeros((0, 1))), derivatives)
    assert_close(loss.response_model.compute_information(eta), derivatives[2])


@pytest.mark.parametrize(
    ("loss", "method", "message"),
    [
        (binomial.LogitLoss(), None, "event or not"),
        (squared.TwoStageLoss(), "normal", "correlated with the regressors"),
        (gamma.GammaLoss(), "normal", "least squares"),
        (robust.PinballLoss(0.5), "normal", "least squares"),
    ],
)
def test_response_model_rejects_undefined_prediction_interval(loss, method, message):
    with pytest.raises(ci.UnsupportedOptionError, match=message):
        loss.response_model.select_prediction_method(method, is_classical=True)


@parametrize_smooth_losses
def test_derivatives_match_finite_differences(case):
    y = make_loss_data()[case.outcome]
    eta = np.linspace(-4, 3, 120)
    finite_differences = (
        compute_loss_derivatives(case, y, eta + 1e-6) - compute_loss_derivatives(case, y, eta - 1e-6)
    ) / 2e-6
    assert_close(compute_loss_derivatives(case, y, eta)[1:], finite_differences[:2], 1e-6, 1e-8)


@parametrize_smooth_losses
@pytest.mark.parametrize("magnitude", [40, 300, 700, 1e6, 1e30])
def test_derivatives_handle_extreme_linear_predictors(case, magnitude):
    """Where exp(η) overflows, the loss must be inf or NaN so that the line search rejects the step."""
    y = make_loss_data()[case.outcome]
    for eta in (np.full(120, magnitude), np.full(120, -magnitude)):
        loss, gradient, curvature = compute_loss_derivatives(case, y, eta)
        overflow = isinstance(case.loss, glm.LogLinkLoss) and magnitude > 700
        is_valid = np.isfinite(loss) & np.isfinite(gradient) & (curvature >= 0) & np.isfinite(curvature)
        assert (is_valid | (overflow & ~(loss < np.inf))).all()


@parametrize_all_losses
@pytest.mark.parametrize("options", [{}, {"vcov": "HC1"}, {"cluster": "g"}, {"weights": "w"}])
class TestInvariance:
    def test_counts_match_repeated_rows(self, case, options):
        data = make_loss_data()
        formula = f"{case.outcome} ~ x + z"
        assert_results_equal(
            case.estimator(formula, data, counts="k", **options),
            case.estimator(formula, data.loc[data.index.repeat(data.k)], **options),
            1e-6,
        )

    def test_fit_is_invariant_to_row_order_and_scale(self, case, options, blocks):
        data = make_loss_data()
        outcome_scale = 1e-9 if case.is_scale_equivariant else 1
        transformed = data.assign(
            x=data.x * 1e12, z=data.z + 1e4, w=data.w * 1e-5, y=(data.y + 1e3) * outcome_scale
        ).sample(frac=1, random_state=0)
        original_fit, transformed_fit = (
            case.estimator(f"{case.outcome} ~ x + z", table, **options) for table in (data, transformed)
        )
        for field in ("estimate", "std_error", "upper"):
            assert_close(
                getattr(original_fit, field)[1:], getattr(transformed_fit, field)[1:] * [1e12, 1] / outcome_scale, 1e-5
            )

    def test_grouped_fit_matches_separate_fits(self, case, options, blocks):
        data = make_loss_data(240)
        formula = f"{case.outcome} ~ x + z"
        grouped_fit = case.estimator(formula, data, by="arm", **options)
        for label, group_data in data.groupby("arm"):
            separate_fit = case.estimator(formula, group_data, **options)
            assert_results_equal(grouped_fit[label], separate_fit, 1e-5)
            assert_results_equal(grouped_fit[label].predict(group_data[:3]), separate_fit.predict(group_data[:3]), 1e-5)


@parametrize_all_losses
def test_collinear_column_does_not_change_estimates(case):
    with pytest.warns(ci.InferenceWarning, match="collinear"):
        fit = case.estimator(f"{case.outcome} ~ x + I(3 * x) + z", make_loss_data())
    assert_results_equal(fit["z"], case.estimator(f"{case.outcome} ~ x + z", make_loss_data())["z"], 1e-6)


@parametrize_smooth_losses
def test_builtin_loss_matches_minimize(case):
    data = make_loss_data()
    formula = f"{case.outcome} ~ x + z"
    option_sets = [{"vcov": "HC0"}, {"vcov": "HC1", "counts": "k"}, {"vcov": "CR0", "cluster": "g"}]
    if case.estimator is not ci.huber:  # Huber's leverages assign a small curvature to clipped rows.
        option_sets += [
            {},
            {"counts": "k", "weights": "w"},
            {"cluster": "g"},
            {"vcov": "HC2"},
            {"vcov": "CR3", "cluster": "g"},
        ]

    def compute_loss(theta, row):
        return case.formula(
            row[case.outcome], theta["a"] + theta["b"] * row["x"] + theta["c"] * row["z"], row["nuisance"]
        )

    for options in option_sets:
        built_in = case.estimator(formula, data, **options)
        data["nuisance"] = np.nan_to_num(built_in.sigma if case.estimator is ci.huber else built_in.dispersion)
        assert_results_equal(ci.minimize(compute_loss, data, {"a": 0, "b": 0, "c": 0}, **options), built_in, 1e-5)


def test_log_likelihood_and_negbin_dispersion_match_scipy():
    data = make_loss_data()
    poisson_fit, negbin_fit = (ci.glm("count ~ z", data, name) for name in ("poisson", "negbin"))
    assert_close(
        poisson_fit.log_likelihood, stats.poisson.logpmf(data["count"], poisson_fit.predict(data).estimate).sum()
    )
    mean = negbin_fit.predict(data).estimate
    log_likelihoods = [
        stats.nbinom.logpmf(data["count"], 1 / alpha, 1 / (1 + alpha * mean)).sum()
        for alpha in negbin_fit.dispersion * np.array([1, 0.9999, 1.0001])
    ]
    assert_close(negbin_fit.log_likelihood, log_likelihoods[0])
    assert log_likelihoods[0] > max(log_likelihoods[1:])
    binomial_fit = ci.glm("I(b * (k - 1)) ~ z", data, "binomial", "cloglog", trials="k")
    assert_close(
        binomial_fit.log_likelihood,
        stats.binom.logpmf(data.b * (data.k - 1), data.k, binomial_fit.predict(data).estimate).sum(),
    )


@pytest.mark.parametrize("alpha", [1e-5, 3e-3, 4e-3, 0.08, 1.0, 500.0])
def test_dispersion_score_matches_log_likelihood_derivative(alpha):
    y = np.array([0, 1, 1, 2.5, 7, 0, 63, 64, 63, 1000, 7.0])
    mean = np.linspace(0.3, 40, len(y))
    alphas = np.where(np.arange(len(y)) < 5, alpha, 2 * alpha)
    size = 1 / alphas
    size_derivative = (
        special.digamma(y + size) - special.digamma(size) - np.log1p(mean / size) + (mean - y) / (size + mean)
    )
    np.testing.assert_allclose(
        negative_binomial._compute_dispersion_scores(y, mean, alphas),
        -size * size_derivative,
        rtol=1e-9,
        atol=1e-14 * size.max(),
    )
