"""Absorbed fixed effects, compared with the equivalent dummy-variable model."""

import pickle
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies

RNG = np.random.default_rng(3)
DATA = make_sample_data(300, 15).assign(year=RNG.integers(0, 6, 300), shop=RNG.integers(0, 40, 300), t=np.arange(300))
DATA["firm"] = DATA.g * 3 + RNG.integers(0, 3, 300)
DATA["n"] = RNG.poisson(np.exp(0.3 * DATA.z + RNG.normal(size=45)[DATA.firm]))
COVARIANCE_OPTIONS = [{"vcov": name} for name in ("calibrated", "classical", "HC1", "HC2", "HC4")]
COVARIANCE_OPTIONS += [{"vcov": name, "cluster": "g"} for name in ("calibrated", "CR0", "CR2", "CR3")]
COVARIANCE_OPTIONS += [
    {"weights": "w"},
    {"counts": "k"},
    {"weights": "w", "cluster": "g", "vcov": "CR2"},
    {"weights": "w", "cluster": "g"},
]
COVARIANCE_OPTIONS += [{"time": "t"}, {"time": "t", "vcov": "HAC", "lags": 2}, {"cluster": ["g", "year"]}]


def fit_absorbed_and_dummies(model, formula, factors, data=DATA, **options):
    dummies = " + ".join(":".join(f"C({name})" for name in factor.split(":")) for factor in factors.split(" + "))
    with suppress_inference_warnings():
        return model(f"{formula} | {factors}", data, **options), model(f"{formula} + {dummies}", data, **options)


def assert_terms_match(actual, expected, rtol=1e-6):
    for term in actual.terms:
        assert_results_equal(actual[term], expected[term], rtol)


@pytest.mark.parametrize("options", COVARIANCE_OPTIONS, ids=str)
@pytest.mark.parametrize("factors", ["firm", "firm + year", "shop + firm + arm:year"])
def test_ols_matches_dummies(factors, options):
    actual, expected = fit_absorbed_and_dummies(ci.ols, "y ~ x * z + c", factors, **options)
    assert_terms_match(actual, expected)
    assert_close(
        [actual.df_residual, actual.r_squared, actual.sigma], [expected.df_residual, expected.r_squared, expected.sigma]
    )
    assert_close(actual.residuals(), expected.residuals(), 0, 1e-8)


@pytest.mark.parametrize("options", [COVARIANCE_OPTIONS[index] for index in (0, 1, 2, 5, 7, 9, 10)], ids=str)
@pytest.mark.parametrize("factors", ["firm", "firm + year"])
def test_poisson_matches_dummies(factors, options):
    assert (DATA.groupby("firm").n.sum() == 0).any()
    actual, expected = fit_absorbed_and_dummies(ci.glm, "n ~ x + z", factors, family="poisson", exposure="w", **options)
    assert_terms_match(actual, expected, 1e-5)
    assert "weights" in options or actual.log_likelihood == pytest.approx(expected.log_likelihood)


def test_poisson_separated_term_matches_dummies():
    data = DATA.assign(rare=(DATA.n == 0) & (DATA.index % 7 == 0))
    actual, expected = fit_absorbed_and_dummies(ci.glm, "n ~ z + rare", "firm + year", data, family="poisson")
    assert actual["rare"].estimate == -np.inf
    assert_results_equal(actual["z"], expected["z"], 1e-5)


@pytest.mark.parametrize("preconditioner", ["diagonal", "sparse"])
@pytest.mark.parametrize("factors", ["firm + shop", "firm + shop + year"])
def test_iterative_solvers_match_dense_solver(factors, preconditioner, blocks):
    expected = ci.ols(f"y ~ x + z | {factors}", DATA, weights="w", cluster="g", vcov="CR0")
    iteration_limit = 500 if preconditioner == "diagonal" else 0
    with force_strategies(level_system="iterative", iterations_before_sparse_factorization=iteration_limit):
        assert_results_equal(ci.ols(f"y ~ x + z | {factors}", DATA, weights="w", cluster="g", vcov="CR0"), expected)


def test_chain_connected_panel_matches_first_differences():
    rng = np.random.default_rng(0)
    worker = np.arange(9000) // 3
    firm = worker + np.arange(9000) % 3 // 2
    x, noise = rng.normal(size=(2, 9000))
    y = 2 * x + rng.normal(size=3001).cumsum()[firm] + noise
    fit = ci.ols("y ~ x | worker + firm", {"y": y, "x": x, "worker": worker, "firm": firm}, vcov="classical")
    # A worker's third row is the only link between two firms, so only the first two identify the slope.
    expected = ci.ols("y ~ 0 + x", {"y": y[::3] - y[1::3], "x": x[::3] - x[1::3]}, vcov="classical")
    assert_results_equal(fit, expected, 1e-6)


@pytest.mark.parametrize("strategy", ["dense", "iterative"])
def test_collinear_columns_are_dropped_and_named(strategy):
    data = DATA.assign(size=1e6 + DATA.firm * 0.1, age=DATA.year - 0.3 * DATA.firm, mix=DATA.x + DATA.shop)
    with force_strategies(level_system=strategy):
        with pytest.warns(ci.InferenceWarning, match="'size', 'age', 'mix': collinear with the absorbed"):
            fit = ci.ols("y ~ size + x + age + mix | firm + year + shop", data, vcov="HC0")
        assert_close(fit["x"].std_error, ci.ols("y ~ x | firm + year + shop", data, vcov="HC0")["x"].std_error, 1e-6)


def test_disconnected_components_reduce_rank_and_predict_nan():
    data = DATA.assign(shop=DATA.shop % 5 + 5 * (DATA.g % 3))
    actual, expected = fit_absorbed_and_dummies(ci.ols, "y ~ x", "firm + shop", data)
    assert actual.df_residual == expected.df_residual == 300 - 1 - (data.firm.nunique() + 15 - 3)
    for fit in (actual, pickle.loads(pickle.dumps(actual))):
        with suppress_inference_warnings():
            assert np.isnan(fit.predict({"x": [1, 1], "firm": [0, 0], "shop": [0, 5]}).estimate).tolist() == [
                False,
                True,
            ]


def test_cr1_counts_only_non_nested_effects():
    actual, unadjusted = (ci.ols("y ~ x | firm + year", DATA, cluster="g", vcov=name) for name in ("CR1", "CR0"))
    assert_close((actual.std_error / unadjusted.std_error) ** 2, 15 / 14 * 299 / (300 - 1 - 6))


@pytest.mark.parametrize(
    "model", [ci.ols, lambda formula, data, **options: ci.glm(formula, data, "poisson", exposure="w", **options)]
)
def test_predict_matches_dummies(model):
    data = DATA.assign(n=DATA.n + 1)
    actual, expected = fit_absorbed_and_dummies(model, "n ~ x + z", "firm + year", data)
    with suppress_inference_warnings():
        assert_results_equal(actual.predict(data), expected.predict(data), 1e-5)
        assert_close(pickle.loads(pickle.dumps(actual)).predict(data).estimate, expected.predict(data).estimate, 1e-6)
        assert_close(actual.predict(data, "observation").estimate, expected.predict(data).estimate, 1e-6)
    with pytest.raises(ci.InferenceError, match="no level 99"):
        actual.predict(data.assign(year=99), "observation")


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"vcov": "CR1", "cluster": "g"}])
def test_grouped_fit_matches_subset_fit(options, blocks):
    with suppress_inference_warnings():
        for model in (ci.ols, lambda *arguments, **options: ci.glm(*arguments, family="poisson", **options)):
            fits = model("n ~ z | firm + year", DATA, by="arm", **options)
            assert_results_equal(fits["old"], model("n ~ z | firm + year", DATA[DATA.arm == "old"], **options), 1e-5)


@pytest.mark.parametrize(
    ("options", "rtol"),
    [({}, 1e-9), ({"vcov": "HC3"}, 1e-9), ({"cluster": "shop"}, 0.05), ({"cluster": "shop", "vcov": "CR2"}, 0.05)],
)
def test_approximation_above_level_limit_is_accurate_and_reported(options, rtol):
    data = DATA.assign(pair=np.arange(300) // 2)
    exact = ci.ols("y ~ w + z | pair", data, **options)
    with force_strategies(max_expanded_levels=0):
        actual = ci.ols("y ~ w + z | pair", data, **options)
    assert_close(actual.std_error, exact.std_error, rtol)
    assert (actual.df < 1.15 * exact.df).all()
    assert "approximated" in actual.method
    assert "approximated" not in exact.method


def test_postestimation_matches_dummies():
    actual, expected = fit_absorbed_and_dummies(ci.ols, "y ~ x * z", "firm + year", cluster="g")
    assert_results_equal(actual.derive("x + z"), expected.derive("x + z"), 1e-6)
    with suppress_inference_warnings():
        assert_results_equal(actual.marginal_effects()["x"], expected.marginal_effects()["x"], 1e-6)
        for scheme, method in (("wild", None), ("pairs", "percentile")):
            assert_results_equal(*(fit["x"].bootstrap(scheme, method, 99, seed=1) for fit in (actual, expected)), 1e-6)
        assert actual.simulate(15, 20, seed=1).failed.max() == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ci.logit("b ~ x | firm", DATA), "incidental parameters"),
        (lambda: ci.huber("y ~ x | firm", DATA), "Only ols"),
        (lambda: ci.ols("y ~ 1 | firm", DATA), "nothing to estimate"),
        (lambda: ci.ols("y ~ x | log(firm)", DATA), "cannot be absorbed"),
        (lambda: ci.ols("y ~ x | firm | year", DATA), "too many parts"),
        (lambda: ci.ols("y ~ x | frim", DATA), "Did you mean 'firm'"),
        (lambda: ci.ols("y ~ x | t", DATA), "cannot give"),
    ],
)
def test_invalid_formula_raises(call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call()


def test_pipe_inside_term_is_not_separator():
    data = pd.DataFrame({"y": DATA.y, "a|b": DATA.x, "z": DATA.z, "the firm": DATA.firm})
    assert ci.ols("y ~ `a|b` + I((z > 0) | (z < -1)) | `the firm`", data).terms == ("a|b", "I((z > 0) | (z < -1))")


@pytest.mark.parametrize("vcov", ["calibrated", "CR2", "CR3"])
def test_single_treated_unit_has_nan_std_error(vcov):
    rng = np.random.default_rng(0)
    data = {"u": np.arange(6000) // 600, "t": np.arange(6000) % 600, "x": rng.normal(size=6000)}
    data |= {"y": rng.poisson(5, 6000), "one": np.arange(6000) == 7, "late": (data["u"] == 0) & (data["t"] >= 300)}
    with pytest.warns(ci.InferenceWarning, match="a single cluster determines"):
        fits = [
            ci.glm("y ~ x + late | u + t", data, family=family, cluster="u", vcov=vcov)
            for family in ("gaussian", "poisson")
        ]
    with pytest.warns(ci.InferenceWarning, match="a single row determines"):
        fits.append(ci.ols("y ~ x + one | u + t", data))
    for fit in fits:
        assert np.isnan(fit.std_error).tolist() == [False, True]
        assert "approximated" in fit.method
    assert np.isfinite(ci.ols("y ~ I((u < 2) & (t >= 300)) | u + t", data, cluster="u", vcov=vcov).std_error).all()


def test_event_study_requires_main_effect_for_reference():
    data = {"u": np.arange(200) // 5, "t": np.arange(200) % 5, "y": np.random.default_rng(0).normal(size=200)}
    data["treated"] = data["u"] < 10
    with pytest.raises(ci.InferenceError, match="Add the term 'treated'"):
        ci.ols("y ~ treated:C(t, Treatment(2)) | u + t", data)
    with pytest.warns(ci.InferenceWarning, match="collinear"):
        fit = ci.ols("y ~ treated + treated:C(t, Treatment(2)) | u + t", data)
    assert [term[-2] for term in fit.terms[1:]] == list("0134")
    assert np.isfinite(fit.std_error[1:]).all()


@pytest.mark.parametrize("factors", ["firm", "firm + year"])
def test_grouped_fit_is_scale_invariant(factors):
    scale = np.where(DATA.arm == "new", 1e13, 1.0)
    # A single factor needs no level system.
    with force_strategies(level_system="iterative") if "+" in factors else nullcontext():
        fits = ci.ols(f"y ~ x | {factors}", DATA.assign(x=DATA.x * scale, y=DATA.y * scale), by="arm", vcov="HC1")
        assert_results_equal(fits, ci.ols(f"y ~ x | {factors}", DATA, by="arm", vcov="HC1"))


def make_panel(unit_count, period_count):
    generator = np.random.default_rng(0)
    unit, period = np.divmod(np.arange(unit_count * period_count), period_count)
    panel = pd.DataFrame({"unit": unit, "period": period, "treated": (unit < unit_count // 2) * 1})
    panel["x"] = generator.normal(size=len(unit))
    panel["instrument"] = panel.x + generator.normal(size=len(unit))
    panel["y"] = generator.poisson(5, len(unit))
    return panel


@pytest.mark.parametrize("dependence", [{"cluster": "period"}, {"time": "period"}])
@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data, **options: ci.ols("y ~ x | treated", data, **options),
        lambda data, **options: ci.glm("y ~ x | treated", data, "poisson", **options),
        lambda data, **options: ci.iv("y ~ [x ~ instrument] | treated", data, **options),
    ],
)
def test_predict_uses_dependence_from_with_vcov(fit_model, dependence):
    panel = make_panel(10, 20)
    assert_results_equal(
        fit_model(panel).with_vcov(**dependence).predict(panel[:3]), fit_model(panel, **dependence).predict(panel[:3])
    )


@pytest.mark.parametrize("by", [None, "half"])
@pytest.mark.parametrize(
    ("condition", "options"),
    [
        ("treated == 1 and period == 5", {"time": "period", "vcov": "HAC", "lags": 2}),
        ("unit < 2 and period > 5", {"cluster": "pair", "vcov": "CR1"}),
        ("unit < 2 and period > 5", {"cluster": ["pair", "period"], "vcov": "CR0"}),
        ("unit < 2 and period == 5", {"vcov": "HC1"}),
    ],
)
def test_named_covariance_nan_pattern_matches_dummies(condition, options, by):
    panel = make_panel(40, 12)
    panel = panel.assign(policy=panel.eval(condition) * 1, half=panel.unit % 2, pair=panel.unit // 2)
    with suppress_inference_warnings():
        absorbed_fit = ci.ols("y ~ x + policy | unit + period", panel, by=by, **options)
        dummy_fit = ci.ols("y ~ x + policy + C(unit) + C(period)", panel, by=by, **options)
    assert np.isfinite(absorbed_fit["x"].std_error).all()
    assert np.array_equal(np.isnan(absorbed_fit["policy"].std_error), np.isnan(dummy_fit["policy"].std_error))
    assert np.isnan(absorbed_fit["policy"].std_error).all() or (by is None and options["vcov"] == "HC1")


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ C(treated):C(period, Treatment(2)) | unit + period",
        "y ~ C(period, Treatment(2)) + treated:C(period, Treatment(2)) | unit",
        "y ~ C(unit) + C(period) + treated:C(period, Treatment(2))",
    ],
)
def test_ols_rejects_reference_that_collinearity_replaces(formula):
    with pytest.raises(ci.InferenceError, match="its reference would not be used"):
        ci.ols(formula, make_panel(10, 6))


@pytest.mark.parametrize("options", [{}, {"cluster": "period"}, {"cluster": "period", "vcov": "CR1"}])
@pytest.mark.parametrize("zero_group", [0, 1])
def test_poisson_all_zero_group_has_nan_estimate(zero_group, options):
    panel = make_panel(10, 12)
    panel.loc[panel.treated == zero_group, "y"] = 0
    with suppress_inference_warnings():
        fit = ci.glm("y ~ x | unit", panel, "poisson", by="treated", **options)
    expected = ci.glm("y ~ x | unit", panel[panel.treated != zero_group], "poisson", **options)
    assert_results_equal(fit[1 - zero_group], expected)
    assert np.isnan(fit.estimate[zero_group])


def test_poisson_drops_zero_row_linking_two_components():
    panel = make_panel(12, 6)
    panel["period"] += 6 * panel.treated
    link = pd.DataFrame({"unit": [0], "period": [0], "x": [0.3], "y": [0]})
    fit = ci.glm("y ~ x | unit + period", pd.concat([panel, link], ignore_index=True), "poisson")
    assert_results_equal(fit, ci.glm("y ~ x | unit + period", panel, "poisson"))


def test_poisson_converges_on_sparsely_connected_panel():
    generator = np.random.default_rng(0)
    worker = np.arange(100_000) // 5
    home = generator.integers(2_000, size=20_000)[worker]
    firm = np.where(generator.random(len(worker)) < 0.04, generator.integers(2_000, size=len(worker)), home)
    data = {"y": generator.poisson(1, len(worker)), "x": generator.normal(size=len(worker)), "worker": worker}
    slope = ci.glm("y ~ x | worker + firm", data | {"firm": firm}, "poisson", cluster="firm")["x"]
    assert abs(slope.estimate) < 4 * slope.std_error < 0.02


def test_event_study_rejects_arm_without_reference_period():
    panel = make_panel(10, 6)
    formula = "y ~ treated + treated:C(period, Treatment(2)) | unit + period"
    for data in (panel.query("treated == 0 or period != 2"), panel.astype({"treated": "category"})):
        with pytest.raises(ci.InferenceError, match="its reference would not be used"):
            ci.ols(formula, data)


def test_nested_categories_keep_explicit_reference():
    with suppress_inference_warnings():
        fit = ci.ols("y ~ C(treated, Treatment(1)) / C(unit)", make_panel(6, 6))
    assert np.isfinite(fit["C(treated, Treatment(1))[T.0]"].estimate)


def test_parallel_absorption_matches_single_task():
    data = make_sample_data(3000).assign(unit=np.arange(3000) // 5)
    expected = ci.ols("y ~ x | unit + g", data, weights="w")
    with force_strategies(level_product_task_count=4):
        assert_results_equal(ci.ols("y ~ x | unit + g", data, weights="w"), expected, 1e-10)
