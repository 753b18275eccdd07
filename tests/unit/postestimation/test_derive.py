"""Functions of estimates, joint tests and transforms, compared with definitions and with refitting."""

import math
import pickle

import numpy as np
import pytest
from definitions import fit as fit_by_definition
from definitions import robust
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.formula.differentiation import differentiate_expression
from confint._src.formula.expressions import FUNCTIONS, build_expression_tree, parse_python_syntax

DATA = make_sample_data(300, 25)

COVARIANCE_OPTIONS = [{}, {"vcov": "HC1"}, {"vcov": "classical"}, {"cluster": "g"}, {"cluster": "g", "vcov": "CR2"}]


@pytest.mark.parametrize("options", [*COVARIANCE_OPTIONS, {"weights": "w", "counts": "k"}])
def test_contrast_matches_reparameterized_model(sample_data, options, blocks):
    actual = ci.ols("y ~ x + z", sample_data, **options).derive("x + 2 * z")
    assert_results_equal(actual, ci.ols("y ~ x + I(z - 2 * x)", sample_data, **options)["x"], 1e-6)


@pytest.mark.parametrize("clustered", [False, True])
def test_delta_method_matches_calibrated_definition(sample_data, clustered):
    x = np.c_[np.ones(len(sample_data)), sample_data.x, sample_data.z]
    (_, a, b), gradient, curvature = fit_by_definition(x, sample_data.y.to_numpy(), np.ones(len(sample_data)), False)
    jacobian = np.array([[0, 1 / b, -a / b**2]])
    variance, df = robust("calibrated", x, gradient, curvature, sample_data.g if clustered else None, jacobian)
    fit = ci.ols("y ~ x + z", sample_data, cluster="g" if clustered else None)
    with suppress_inference_warnings():
        for quantity in ("x / z", lambda estimates: estimates["x"] / estimates["z"]):
            actual = fit.derive(quantity)
            assert_close([actual.estimate, actual.std_error, actual.df], [a / b, variance[0, 0] ** 0.5, df[0]], 1e-5)
            assert math.isnan(actual.p_value)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"sign", "floor", "ceil", "where"}))
def test_function_derivatives_match_finite_differences(name):
    node = build_expression_tree(
        parse_python_syntax(f"{name}({', '.join(['a', 'b', 'a + b'][: FUNCTIONS[name][1]])}) / b - a ** b")
    )
    point = {"a": np.array([0.3, 0.8]), "b": np.array([0.6, 0.5])}
    for variable, derivative in differentiate_expression(node, point, {})[1].items():
        forward, backward = (
            differentiate_expression(node, point | {variable: point[variable] + step}, {})[0] for step in (1e-6, -1e-6)
        )
        assert_close(derivative, (forward - backward) / 2e-6, 1e-6)


def test_derive_accepts_any_term_name(sample_data):
    sample_data = sample_data.assign(**{"a b": sample_data.w, "c": sample_data.c.replace("south", "s`o'u]")})
    fit = ci.ols("y ~ log(x) * z + c + log(`a b`)", sample_data)
    for term in fit.terms:
        assert_results_equal(fit.derive(term), fit[term])
        assert_results_equal(fit.derive(f"1 * Q({term!r})"), fit[term])
    assert_close(fit.derive("log( x ):z - log(x) + c[T.north]").estimate, fit.estimate @ [0, -1, 0, 1, 0, 0, 1])
    assert_results_equal(fit.derive("`log(a b)` + 0"), fit["log(`a b`)"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("xx + z", "Did you mean 'x'"),
        ("__import__('os').getcwd()", "not available"),
        ("x > z", "not a smooth"),
        ("1 + 2", "names no estimate"),
        ("log(z)", "not finite"),
        (3, "neither an expression"),
        (lambda first, second: first, "one mapping"),
        (lambda estimates: [estimates["x"]], "one number"),
    ],
)
def test_invalid_quantity_raises(sample_data, text, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols("y ~ x + z", sample_data).derive(text)


def test_near_zero_denominator_warns(sample_data):
    with pytest.warns(ci.InferenceWarning, match="delta method is inaccurate"):
        ci.ols("y ~ x + z + w", sample_data).derive("x / w")


def test_derive_resolves_terms_within_groups_and_labels_across_groups(sample_data):
    fits = ci.ols("y ~ x + z", sample_data, by="arm")
    assert_results_equal(
        fits.derive("x - z")["old"], ci.ols("y ~ x + z", sample_data[sample_data.arm == "old"]).derive("x - z")
    )
    assert_results_equal(fits["old"].derive("x - z"), fits.derive("x - z")["old"])
    assert_results_equal(fits["x"].derive("old - new"), fits.compare()["old", "x"])
    assert fits.derive({"sum": "x + z", "twice": "2 * x"}).terms == ("sum", "twice") * 2


def test_derive_supports_chaining_and_pickling(sample_data):
    fit = ci.ols("y ~ x + z", sample_data, cluster="g")
    derived = fit.derive({"a": "x + z", "b": "x - z"})
    assert_results_equal(derived.derive("(a + b) / 2"), fit["x"])
    assert_close(pickle.loads(pickle.dumps(fit)).derive("x + z").std_error, derived["a"].std_error)
    cr1_fit = fit.with_vcov("CR1")
    jacobian = np.array([[0, 1, 1], [0, 1, -1]])
    assert_close(cr1_fit.derive(["x + z", "x - z"]).covariance, jacobian @ cr1_fit.covariance @ jacobian.T)


def test_derive_propagates_bootstrap_replicates(sample_data):
    def compute_ratio(rows):
        return np.divide(*ci.ols("y ~ x + z", rows).estimate[1:])

    actual = ci.ols("y ~ x + z", sample_data).bootstrap(method="percentile", resamples=199, seed=1).derive("x / z")
    expected = ci.bootstrap(compute_ratio, sample_data, "percentile", 199, seed=1)
    assert_close([actual.lower, actual.upper], [expected.lower, expected.upper])


@pytest.mark.parametrize("options", COVARIANCE_OPTIONS)
def test_single_equation_matches_t_test(sample_data, options):
    fit = ci.ols("y ~ x + z", sample_data, **options)
    result = fit.test("x = -z")
    contrast = fit.derive("x + z")
    assert_close(
        [result.statistic, result.df, result.p_value],
        [(contrast.estimate / contrast.std_error) ** 2, contrast.df, contrast.p_value],
        1e-6,
    )


@pytest.mark.parametrize("options", COVARIANCE_OPTIONS)
def test_joint_test_is_invariant_to_parameterization(sample_data, options):
    fit = ci.ols("y ~ x + z + c", sample_data, **options)
    results = [
        fit.test("c"),
        fit.test("c[T.north] = c[T.south] == 0"),
        fit.test("c[T.north] + 1000 * c[T.south]", "c[T.north]", "c[T.south] = 0"),
        ci.ols("y ~ x + z + C(c, Sum)", sample_data, **options).test("C(c, Sum)"),
        ci.ols("y ~ x + z + C(c, Sum)", sample_data, **options).test("c"),
    ]
    assert_close(
        [[result.p_value, result.df, result.restrictions] for result in results],
        [[results[0].p_value, results[0].df, 2]] * 5,
        1e-5,
    )


def test_classical_joint_test_matches_anova(sample_data):
    result = ci.ols("y ~ c", sample_data, vcov="classical").test("c")
    assert_close([result.statistic, result.p_value], stats.f_oneway(*(rows.y for _, rows in sample_data.groupby("c"))))
    assert (result.restrictions, result.df) == (2, 57)


def test_invalid_hypotheses_raise(sample_data):
    fit = ci.ols("y ~ x + z + w + k", sample_data.assign(g=sample_data.index % 3), cluster="g", vcov="CR1")
    for hypotheses, message in [
        (["x = 0", "x = 1"], "contradict"),
        (["x", "z", "w"], "too few clusters"),
        (["x > 0"], "not an equation"),
        ([], "from 1 to"),
    ]:
        with pytest.raises(ci.InferenceError, match=message):
            fit.test(*hypotheses)
    with pytest.raises(ci.InferenceError, match="Each group"):
        ci.ols("y ~ x", sample_data, by="arm").test("x")


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
def test_transform_maps_limits_and_preserves_p_value(side):
    fit = ci.logit("b ~ x + z", make_sample_data(200), side=side)
    increasing = fit.exp()
    decreasing = fit.transform(lambda x: math.exp(-x))
    assert_close(
        [increasing.estimate, increasing.lower, increasing.upper], np.exp([fit.estimate, fit.lower, fit.upper])
    )
    assert_close([decreasing.lower, decreasing.upper], np.exp([-fit.upper, -fit.lower]))
    assert_close([increasing.p_value, decreasing.p_value], [fit.p_value] * 2)
    assert_close(increasing.confint(0.8).lower, np.exp(fit.confint(0.8).lower))
    assert_results_equal(pickle.loads(pickle.dumps(decreasing)), decreasing)
    assert_results_equal(fit["z"].exp(), increasing["z"])


@pytest.mark.parametrize(
    ("function", "message"), [(np.square, "not monotone"), (np.log, "not defined"), (2, "a function")]
)
def test_transform_rejects_non_monotone_function(function, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.mean([-1.0, 0.5, 1.5]).transform(function)


@pytest.mark.parametrize("items", [3, 8, 10])
def test_balanced_cluster_joint_test_matches_hotelling(items):
    y = np.random.default_rng(items).normal(size=(10, items))
    data = {"y": y.ravel(), "item": np.tile(np.arange(items), 10), "person": np.arange(10).repeat(items)}
    with suppress_inference_warnings():
        actual = ci.ols("y ~ C(item)", data, cluster="person").test("C(item)")
    differences = y[:, 1:] - y[:, :1]
    q = items - 1
    t_squared = 10 * differences.mean(axis=0) @ np.linalg.solve(np.cov(differences.T), differences.mean(axis=0))
    assert_close([actual.statistic, actual.df], [t_squared * (10 - q) / (9 * q), 10 - q], 1e-6)


def test_joint_test_rejects_as_many_equations_as_clusters():
    rng = np.random.default_rng(0)
    data = {name: rng.normal(size=200) for name in "yabcde"} | {"g": np.arange(200) % 5}
    with suppress_inference_warnings(), pytest.raises(ci.InferenceError, match="cannot test 5 equations"):
        ci.ols("y ~ a + b + c + d + e", data, cluster="g").test(*"abcde")


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "g"}, {"cluster": ["g", "t"]}, {"time": "t"}, {"time": "t", "vcov": "HAC"}]
)
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z | c"])
def test_group_inference_matches_subset_fit(formula, options):
    data = make_sample_data(900, 30).assign(side=np.arange(900) % 3, t=np.arange(900) // 9)
    grouped = ci.ols(formula, data, by="side", **options)[1]
    subset_fit = ci.ols(formula, data[data.side == 1], **options)
    assert_close(grouped.derive("x - 2 * z").std_error, subset_fit.derive("x - 2 * z").std_error)
    assert_close(grouped.test("x", "z").statistic, subset_fit.test("x", "z").statistic, 1e-6)


def test_pickled_classical_fit_preserves_derive():
    fit = ci.ols("y ~ x", make_sample_data(90).assign(side=np.arange(90) % 3), by="side", vcov="classical")
    assert_results_equal(pickle.loads(pickle.dumps(fit))[0].derive("x + Intercept"), fit[0].derive("x + Intercept"))


def test_derive_callable_iterates_over_each_estimate_once(sample_data):
    means = ci.mean("y", sample_data, by="c")
    assert_close(
        means.derive(lambda estimates: sum(estimates.values()) / len(estimates)).estimate, means.estimate.mean()
    )
    assert_close(means["east"].derive(lambda estimates: sum(estimates.values())).estimate, means["east"].estimate)
    assert_close(
        means.derive(lambda estimates: estimates["y"] - np.mean(list(estimates.values()))).estimate,
        means.estimate - means.estimate.mean(),
    )


@pytest.mark.parametrize(
    ("operation", "kind"),
    [
        (lambda fit: fit.derive("2 * x"), "derived"),
        (lambda fit: fit.bootstrap(method="percentile", resamples=199, seed=1), "bootstrap"),
        (lambda fit: fit.predict({"x": [0.0]}), "prediction"),
    ],
)
def test_with_vcov_error_names_kind_of_result(sample_data, operation, kind):
    result = operation(ci.ols("y ~ x", sample_data))
    with pytest.raises(ci.UnsupportedOptionError, match=f"got a {kind} result"):
        result.with_vcov("HC1")


def test_derive_rejects_name_shared_by_term_and_group():
    with pytest.raises(ci.InferenceError, match="both a term and a group"):
        ci.mean("b", {"g": list("aaabbb"), "b": [1, 2, 3, 5, 6, 8]}, by="g").derive("b - a")


def test_zero_proportion_rejects_derive_and_test():
    proportions = ci.proportion("y", {"y": [0, 1, 0, 0] * 8, "arm": [*"ab"] * 16}, by="arm")
    for call in (lambda: proportions.derive("a - b"), lambda: proportions.test("a = b")):
        with pytest.raises(ci.InferenceError, match=r"compare\(\) allows for that"):
            call()


def test_derive_warns_of_nonlinearity_with_many_groups():
    data = {"y": np.random.default_rng(0).normal(size=2000), "g": np.arange(2000) // 10}
    with pytest.warns(ci.InferenceWarning, match="delta method is inaccurate"):
        ci.mean("y", data, by="g").derive("1 / y")


def test_invalid_functions_and_equations_raise():
    fit = ci.ols("y ~ x", DATA)
    for call, message in [
        (lambda: fit.derive(lambda estimates: estimates.x), "one mapping"),
        (lambda: fit.derive([np.mean, np.mean]), "one name"),
        (lambda: fit.transform(lambda first, second: first), "one number"),
        (lambda: fit.test("x ="), "lacks a side"),
        (lambda: fit.test("x = 0, Intercept = 0"), "several equations"),
    ]:
        with pytest.raises(ci.InferenceError, match=message):
            call()
