"""Behaviour specific to generalised linear models and Huber regression."""

import pickle

import definitions
import numpy as np
import pytest
from scipy import optimize, stats
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci


@pytest.fixture
def data():
    data = make_sample_data(150)
    return data.assign(events=np.random.default_rng(0).negative_binomial(2, 1 / (1 + data.w * np.exp(0.4 * data.z))))


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_exposure_and_offset_forms_are_equivalent(data, family, blocks):
    fit = ci.glm("events ~ z", data, family, exposure="w")
    for options in ({"offset": "log(w)"}, {"offset": np.log(data.w)}, {"exposure": "w * x", "offset": "-log(x)"}):
        assert_results_equal(ci.glm("events ~ z", data, family, **options), fit, 1e-6)
    expected = data.w * np.exp(fit.estimate[0] + fit.estimate[1] * data.z)
    assert_close(pickle.loads(pickle.dumps(fit)).predict(data).estimate, expected, 1e-7)
    assert_close(fit.predict(data, exposure=np.ones(150)).estimate, expected / data.w, 1e-7)
    assert_close(fit.residuals(), data.events - expected, 1e-6, 1e-6)
    assert ci.glm("events ~ .", data[["events", "z", "w"]], family, exposure="w").terms == fit.terms
    with pytest.raises(ci.InferenceError, match="offset was an array"):
        ci.glm("events ~ z", data, family, offset=np.log(data.w)).predict(data)


def test_glm_handles_large_offset_without_intercept(data):
    small_offset_fit = ci.glm("events ~ 0 + arm + z", data, "poisson", offset="x")
    large_offset_fit = ci.glm("I(events * 1e9) ~ 0 + arm + z", data, "poisson", offset="x - 500")
    assert_close(large_offset_fit.estimate - small_offset_fit.estimate, [500 + np.log(1e9)] * 2 + [0], atol=1e-7)
    assert_results_equal(ci.glm("y ~ z", data, offset="x"), ci.ols("I(y - x) ~ z", data))
    assert_close(
        ci.glm("y ~ z", data, offset="x").predict(data).estimate,
        ci.ols("I(y - x) ~ z", data).predict(data).estimate + data.x,
    )


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_grouped_binomial_matches_clustered_bernoulli_rows(data, link):
    data["n"] = data.events + data.k
    bernoulli_rows = data.loc[data.index.repeat(data.n)].assign(
        row=lambda frame: frame.index, hit=lambda frame: frame.groupby(level=0).cumcount() < frame.events
    )
    grouped_fit = ci.glm("events ~ z", data, "binomial", link, trials="n")
    assert_results_equal(grouped_fit, ci.glm("hit ~ z", bernoulli_rows, "binomial", link, cluster="row"), 1e-6)
    assert_results_equal(
        grouped_fit.with_vcov("classical"), ci.glm("hit ~ z", bernoulli_rows, "binomial", link, vcov="classical"), 1e-6
    )


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_count_model_detects_separation(data, family):
    data["u"] = data.x
    data["v"] = data.x + (data.events == 0) * (data.index % 3 == 0)  # Only v - u causes separation.
    with pytest.warns(ci.InferenceWarning, match="Separation"):
        fit = ci.glm("events ~ z + u + v", data, family)
    assert fit.estimate[2:].tolist() == [np.inf, -np.inf]
    assert_results_equal(fit["z"], ci.glm("events ~ z + u", data[data.u == data.v], family)["z"], 1e-6)


def test_underdispersed_negbin_reduces_to_poisson(data):
    fit = ci.glm("k ~ z", data, "negbin")
    assert fit.dispersion == 0
    assert_results_equal(fit, ci.glm("k ~ z", data, "poisson"))


def test_negbin_finds_global_maximum_beyond_poisson_boundary():
    x = np.array([0.3, 2.7, -1, -1.6, 1, 1, -0.5, -0.1, -0.3, 0.5, -0.4, 0.7])
    y = [1, 331, 0, 0, 19, 31, 0, 3, 1, 0, 1, 14]

    def compute_negative_log_likelihood(theta):
        return -stats.nbinom.logpmf(y, 1 / theta[2], 1 / (1 + theta[2] * np.exp(theta[0] + theta[1] * x))).sum()

    fit = ci.glm(y, x, "negbin")
    optimum = optimize.minimize(compute_negative_log_likelihood, [1, 2, 0.5], method="Nelder-Mead", tol=1e-9)
    assert_close([*fit.estimate, fit.dispersion, fit.log_likelihood], [*optimum.x, -optimum.fun], 1e-5)


@pytest.mark.parametrize("log_mean", [0, 6, 12, 16])
def test_negbin_converges_on_poisson_counts(log_mean):
    rng = np.random.default_rng(log_mean)
    x = rng.normal(size=4000)
    fit = ci.glm(rng.poisson(np.exp(log_mean + x)), x, "negbin", by=np.arange(4000) // 100)
    assert_close(fit["x0"].estimate, 1, 0.4)


def test_scalar_trials_and_exposure_are_broadcast(data):
    assert_results_equal(
        ci.glm("k ~ z", data, "binomial", trials=5), ci.glm("k ~ z", data.assign(n=5), "binomial", trials="n")
    )
    fit = ci.glm("events ~ z", data, "poisson", exposure="w")
    assert_results_equal(fit.predict(data, exposure=1), fit.predict(data.assign(w=1)))


def test_huber_matches_definition(data):
    data.loc[:9, "y"] = 1e12
    fit = ci.huber("y ~ x + z", data)
    x = np.c_[np.ones(150), data.x, data.z]
    residuals = fit.residuals()
    assert_close(fit.sigma, np.median(np.abs(residuals)) / 0.6745, 1e-7)
    clipped = residuals.clip(-1.345 * fit.sigma, 1.345 * fit.sigma)
    assert_close(x.T @ clipped, 0, atol=1e-5)
    covariance, df = definitions.robust("calibrated", x, clipped, np.where(clipped == residuals, 1, 1 / 150))
    assert_close([fit.std_error, fit.df], [np.sqrt(covariance.diagonal()), df], 1e-6)
    assert_results_equal(ci.huber("z ~ x", data, k=1e6), ci.ols("z ~ x", data), 1e-6)


def test_huber_term_with_all_rows_clipped_has_nan_std_error(data):
    data.loc[:1, "y"] = [-99, 99]
    with pytest.warns(ci.InferenceWarning, match="No standard error for 'pair'"):
        fit = ci.huber("y ~ z + pair", data.assign(pair=data.index < 2), vcov="HC0")
    assert np.isnan(fit.std_error).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.glm("y ~ z", data, "poisson"), "0 or more"),
        (lambda data: ci.glm("events ~ z", data, "gamma"), "above 0"),
        (lambda data: ci.glm("I(0 * k) ~ z", data, "poisson"), "same value"),
        (lambda data: ci.glm("events ~ z", data, "poison"), "Did you mean 'poisson'"),
        (lambda data: ci.glm("events ~ z", data, "poisson", "probit"), "poisson link"),
        (lambda data: ci.glm("events ~ z", data, "poisson", trials="k"), "trials= cannot"),
        (lambda data: ci.glm("b ~ z", data, "binomial", exposure="w"), "exposure= cannot"),
        (lambda data: ci.glm("events ~ z", data, "poisson", exposure="b"), "above 0"),
        (lambda data: ci.glm("events ~ z", data, "binomial", trials="k"), "no more successes"),
        (
            lambda data: ci.glm("events ~ z", data, "poisson").predict(data, "observation", method="normal"),
            "least squares",
        ),
        (lambda data: ci.glm("events ~ z", data, "poisson").predict(data, exposure="w"), "had none"),
        (lambda data: ci.huber("y ~ z", data, vcov="classical"), "classical"),
        (lambda data: ci.huber("I(x > 3) ~ z", data), "no scale"),
        (lambda data: ci.huber("I(0 * y) ~ z", data), "no scale"),
    ],
)
def test_glm_and_huber_reject_invalid_input(data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(data)


def test_saturated_models_have_classical_intervals():
    table = {"events": [11, 23], "exposed": [1, 0], "size": [800, 3011]}
    poisson_fit = ci.glm("events ~ exposed", table, "poisson", exposure="size", vcov="classical")
    assert_close(poisson_fit["exposed"].std_error, np.sqrt(1 / 11 + 1 / 23))
    binomial_fit = ci.glm("events ~ exposed", table, "binomial", trials="size", vcov="classical")
    assert_close(binomial_fit["exposed"].std_error, np.sqrt(1 / 11 + 1 / 23 + 1 / 789 + 1 / 2988))
    assert poisson_fit.notes == binomial_fit.notes == ()
    with pytest.raises(ci.InferenceError, match="or 2 with vcov='classical'"):
        ci.glm("events ~ exposed", table, "poisson")


@pytest.mark.parametrize(("counts", "has_note"), [([40, 0, 35, 52], False), ([2, 1, 1, 3], True)])
def test_few_events_note_counts_events(counts, has_note):
    fit = ci.glm("y ~ x", {"y": counts, "x": [1, 2, 3, 4]}, "poisson", vcov="classical")
    assert any("events" in note for note in fit.notes) == has_note


def test_grouped_binomial_interval_is_at_least_binomial():
    table = {"k": [100, 150, 151, 214], "n": [500] * 4, "a": [0, 1, 0, 1], "b": [0, 0, 1, 1]}
    fit = ci.glm("k ~ a + b", table, "binomial", trials="n")
    classical = fit.with_vcov("classical")
    for derive_result in (lambda fit: fit, lambda fit: fit.derive("a - b"), lambda fit: fit.predict(table)):
        actual = derive_result(fit)
        expected = derive_result(classical)
        assert np.all(actual.std_error > 0.99 * expected.std_error)
        assert np.all(actual.upper - actual.lower > 0.99 * (expected.upper - expected.lower))


def test_single_trials_have_no_variance_floor(data):
    assert_results_equal(ci.glm("b ~ z", data, "binomial", trials=1), ci.logit("b ~ z", data))


def test_comparison_of_groups_that_share_clusters_is_at_least_binomial():
    table = {"k": [100, 110, 105, 150, 163, 156], "n": [500] * 6, "arm": list("aaabbb"), "site": [1, 2, 3] * 2}
    fit = ci.glm("k ~ 1", table, "binomial", trials="n", by="arm", cluster="site")
    assert_close(fit.compare().std_error, fit.with_vcov("classical", cluster=None).compare().std_error, 0.01)


def test_grouped_binomial_with_zero_residuals_has_binomial_error():
    fit = ci.glm("k ~ x", {"k": [10, 10, 20, 20], "x": [0, 0, 1, 1]}, "binomial", trials=100)
    assert_close(fit.std_error, fit.with_vcov("classical").std_error)


def test_bootstrap_rejects_saturated_model():
    fit = ci.glm("k ~ x", {"k": [10, 20], "x": [0, 1]}, "poisson", vcov="classical")
    with pytest.raises(ci.InferenceError, match="no residual degrees of freedom"):
        fit.bootstrap()
