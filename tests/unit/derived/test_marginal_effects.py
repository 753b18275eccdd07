"""Marginal effects, compared with finite differences of predictions."""

import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(300, 25).assign(t=lambda data: (data.arm == "new") * 1)
MODELS = {
    "ols": lambda formula, **options: ci.ols(f"y ~ {formula}", DATA, **options),
    "probit": lambda formula, **options: ci.glm(f"b ~ {formula}", DATA, "binomial", "probit", **options),
    "poisson": lambda formula, **options: ci.glm(f"k ~ {formula}", DATA, "poisson", exposure="w", **options),
    "quantreg": lambda formula, **options: ci.quantreg(f"y ~ {formula}", DATA, **options),
}


@pytest.mark.parametrize("formula", ["log(x) * c + z * t", "ns(x, 3) + poly(z, 2):t + C(c, Sum) + scale(x):z"])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_effects_match_average_prediction_differences(model, formula, blocks):
    fit = model(formula, weights="w", counts="k")

    def compute_average_prediction(**changed):
        return np.average(fit.predict(DATA.assign(**changed)).estimate, weights=DATA.w * DATA.k)

    actual = fit.marginal_effects()
    name = "c" if "Sum" not in formula else "C(c, Sum)"
    expected = {
        variable: (
            compute_average_prediction(**{variable: DATA[variable] + 1e-6})
            - compute_average_prediction(**{variable: DATA[variable] - 1e-6})
        )
        / 2e-6
        for variable in "xz"
    }
    expected |= {
        f"{name}[T.{level}]": compute_average_prediction(c=level) - compute_average_prediction(c="east")
        for level in ("north", "south")
    }
    expected["t"] = compute_average_prediction(t=1) - compute_average_prediction(t=0)
    assert set(actual.terms) == set(expected)
    assert_close([actual[term].estimate for term in expected], list(expected.values()), 1e-6, 1e-9)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"vcov": "HC1"}])
def test_linear_model_effects_match_coefficients(options):
    fit = ci.ols("y ~ x + c + I(z > 0)", DATA, **options)
    for effect in fit.marginal_effects():
        assert_results_equal(effect, fit[effect.term], 1e-6)


def test_explicit_vcov_matches_delta_method():
    fit = ci.logit("b ~ z * t", DATA, vcov="HC0")

    def compute_probability(coefficients, treatment):
        return 1 / (
            1
            + np.exp(
                -coefficients["Intercept"]
                - coefficients["z"] * DATA.z
                - treatment * (coefficients["t"] + coefficients["z:t"] * DATA.z)
            )
        )

    expected = {
        "z": lambda coefficients: np.mean(
            compute_probability(coefficients, DATA.t)
            * (1 - compute_probability(coefficients, DATA.t))
            * (coefficients["z"] + coefficients["z:t"] * DATA.t)
        ),
        "t": lambda coefficients: np.mean(compute_probability(coefficients, 1) - compute_probability(coefficients, 0)),
    }
    assert_results_equal(fit.marginal_effects(), fit.derive(expected), 1e-6)


@pytest.mark.parametrize("cluster", [None, "g"])
def test_default_std_error_includes_predictor_mean_variance(cluster, blocks):
    fit = ci.ols("y ~ x * z", DATA, cluster=cluster)
    fixed = fit.derive(f"x + `x:z` * {DATA.z.mean()}")
    x = np.c_[np.ones(len(DATA)), DATA.x, DATA.z, DATA.x * DATA.z]
    influence = (x * (DATA.y - x @ fit.estimate).to_numpy()[:, None]) @ np.linalg.solve(
        x.T @ x, [0, 1, 0, DATA.z.mean()]
    )
    components = DATA.assign(d=influence, u=fit["x:z"].estimate * (DATA.z - DATA.z.mean()) / len(DATA))[["d", "u"]]
    coefficient_influence, mean_influence = (components.groupby(DATA.g).sum() if cluster else components).to_numpy().T
    mean_std_error = np.sqrt(mean_influence @ mean_influence * len(mean_influence) / (len(mean_influence) - 1))
    correlation = (
        coefficient_influence
        @ mean_influence
        / np.sqrt((coefficient_influence @ coefficient_influence) * (mean_influence @ mean_influence))
    )
    actual = fit.marginal_effects()["x"]
    assert_close(
        actual.std_error**2,
        fixed.std_error**2 + mean_std_error**2 + 2 * correlation * mean_std_error * fixed.std_error,
        1e-6,
    )
    assert fixed.df <= actual.df <= len(mean_influence) - 1


def make_nonlinear_data(row_count, seed=3):
    """Generate data whose mean every model below misspecifies; `z` is correlated within cluster column `b`."""
    rng = np.random.default_rng(seed)
    first_cluster = rng.integers(row_count // 10, size=row_count)
    second_cluster = rng.integers(row_count // 8, size=row_count)
    x = rng.uniform(-1, 1, row_count) + rng.uniform(-1, 1, row_count)[first_cluster]
    z = rng.normal(size=row_count) + rng.normal(size=row_count)[second_cluster]
    y = x + 2 * x * z + x * z**2 + rng.normal(size=row_count)
    columns = {
        "arm": rng.integers(2, size=row_count),
        "w": rng.uniform(1, 2, row_count),
        "copies": rng.integers(1, 4, row_count),
    }
    return pd.DataFrame(
        {"a": first_cluster, "b": second_cluster, "x": x, "z": z, "y": y, "k": rng.poisson(1 + 6 * (x > 0))} | columns
    )


MISSPECIFIED_MODELS = {
    "poisson": lambda data, **options: ci.glm("k ~ x", data, "poisson", weights="w", **options),
    "ols": lambda data, **options: ci.ols("y ~ x * z", data, **options),
    "absorbed": lambda data, **options: ci.ols("y ~ x * z | arm", data, **options),
    "curve": lambda data, **options: ci.nls("k ~ p * exp(q * x)", data, {"p": 3, "q": 0.5}, **options),
}


@pytest.mark.parametrize("model", MISSPECIFIED_MODELS.values(), ids=MISSPECIFIED_MODELS)
def test_default_std_error_approximates_jackknife(model):
    data = make_nonlinear_data(6000).assign(a=lambda frame: frame.a % 100)
    jackknife_estimates = [
        model(data[data.a != cluster_id], vcov="HC0").marginal_effects()["x"].estimate for cluster_id in range(100)
    ]
    assert_close(
        model(data, cluster="a").marginal_effects()["x"].std_error, np.sqrt(99 * np.var(jackknife_estimates)), 0.03
    )


def test_averaging_variance_uses_all_cluster_dimensions():
    data = make_nonlinear_data(2000).assign(y=lambda frame: frame.x * frame.z * 3 + 1e-3 * frame.y)
    actual = ci.ols("y ~ x * z", data, cluster=["a", "b"]).marginal_effects()["x"]
    assert_close(actual.std_error, 3 * ci.mean("z", data, cluster=["a", "b"], vcov="CR1").std_error, 0.01)


@pytest.mark.parametrize("cluster", ["b", ["a", "b"]])
def test_averaging_covariance_spans_groups_with_shared_clusters(cluster):
    data = make_nonlinear_data(2000).assign(y=lambda frame: frame.x * frame.z * 3 + 1e-3 * frame.y)
    effects = ci.ols("y ~ x * z", data, cluster=cluster, by="arm").marginal_effects()["x"]
    means = ci.mean("z", data, cluster=cluster, by="arm")
    assert_close(effects.compare().std_error, 3 * means.compare().std_error, 0.02)
    assert_close(effects.covariance, 9 * np.asarray(means.covariance), 0.03)


def test_averaging_covariance_spans_quantiles():
    data = make_nonlinear_data(2000).assign(y=lambda frame: frame.x * frame.z * 3 + 1e-3 * frame.y)
    covariance = np.asarray(
        ci.quantreg("y ~ x * z", data, [0.3, 0.6], counts="copies").marginal_effects()["x"].covariance
    )
    assert_close(covariance, np.full((2, 2), 9 * ci.mean("z", data, counts="copies", vcov="HC1").std_error ** 2), 0.01)


@pytest.mark.parametrize("cluster", [None, "a", ["a", "b"]])
def test_default_is_shift_invariant_and_counts_match_repeated_rows(cluster, blocks):
    data = make_nonlinear_data(300)
    repeated = data.loc[data.index.repeat(data.copies)].assign(x=lambda frame: frame.x + 1000)
    actual, expected = (
        MISSPECIFIED_MODELS["poisson"](frame, cluster=cluster, counts=counts)
        for frame, counts in [(data, "copies"), (repeated, None)]
    )
    assert_results_equal(actual.marginal_effects(), expected.marginal_effects(), 1e-5)


def test_nls_effects_match_equivalent_ols():
    nls_fit = ci.nls("y ~ a + p * x + q * x * t", DATA, {"a": 0, "p": 0, "q": 0})
    assert_results_equal(nls_fit.marginal_effects(), ci.ols("y ~ x + x:t", DATA).marginal_effects(), 1e-5)


def test_grouped_fits_empty_cells_and_step_terms():
    fits = ci.logit("b ~ z + x", DATA, by="arm")
    assert_results_equal(
        fits.marginal_effects()["old"], ci.logit("b ~ z + x", DATA[DATA.arm == "old"]).marginal_effects(), 1e-3
    )
    with suppress_inference_warnings():
        empty_cell_effects = ci.ols(
            "y ~ z + c * arm", DATA[(DATA.c != "south") | (DATA.arm != "old")]
        ).marginal_effects()
    assert [term for term in empty_cell_effects.terms if np.isnan(empty_cell_effects[term].estimate)] == [
        "c[T.south]",
        "arm[T.old]",
    ]
    assert "leaves out the steps" in ci.ols("y ~ z + I(z > 0)", DATA).marginal_effects().notes[-1]


def test_partly_absorbed_and_step_effects_are_nan():
    data = make_nonlinear_data(300).assign(
        d=lambda frame: frame.a % 2, kind=lambda frame: np.array(["p", "q", "r"])[frame.a % 3]
    )
    with suppress_inference_warnings():
        actual = ci.ols("y ~ x + x:d + x:kind + floor(z) + w | a", data, by="arm").marginal_effects()[1]
    assert {term for term in actual.terms if np.isfinite(actual[term].estimate)} == {"x", "w"}
    assert any("absorbed effects include" in note for note in actual.notes)


@pytest.mark.parametrize("cluster", [None, "a"])
def test_grouped_effects_use_per_group_time_blocks(cluster):
    data = make_nonlinear_data(400).assign(t=np.arange(400) // 2)
    actual = ci.ols("y ~ x * z", data, time="t", cluster=cluster, by="arm").marginal_effects()[0]
    expected = ci.ols("y ~ x * z", data[data.arm == 0], time="t", cluster=cluster).marginal_effects()
    assert_results_equal(actual, expected, 1e-6)
    assert_close(actual.covariance, expected.covariance, 1e-6)


@pytest.mark.parametrize(
    ("terms", "expected_nan_terms"),
    [
        ("x + I(age**2)", {"age"}),
        ("x + x:I(a > 9) + x:I(z > 0)", {"I(a > 9)"}),
        ("x + C(copies) + x:C(arm)", set()),
        ("x + x:C(third)", {"C(third)[T.1]", "C(third)[T.2]"}),
        ("x * C(part)", {"C(part)[T.1]", "C(part)[T.2]"}),
        ("x + x:C(part)", {"C(part)[T.1]", "C(part)[T.2]"}),
        ("x + x:np.log(price)", {"price"}),
        ("x + x:far", set()),
    ],
)
def test_only_absorbed_effects_are_nan(terms, expected_nan_terms):
    data = make_nonlinear_data(400).assign(
        age=lambda frame: frame.a + frame.b + 2000, third=lambda frame: frame.b % 3, unit=lambda frame: frame.a
    )
    data["part"] = np.where(data.a < 5, 0, 1 + (data.z > data.z.median()))
    data["price"] = np.exp(0.1 * data.a + 0.2 * data.b)
    data["far"] = 1e7 * data.a + data.z
    with suppress_inference_warnings():
        actual = ci.ols(f"y ~ {terms} | unit + b", data.assign(y=data.y.mask(data.w < 1.1))).marginal_effects()
    assert {term for term in actual.terms if np.isnan(actual[term].estimate)} == expected_nan_terms


def test_joint_test_of_effects_is_invariant_to_parameterization():
    with suppress_inference_warnings():
        actual = ci.ols(
            "y ~ x * z", make_nonlinear_data(300).assign(a=lambda frame: frame.a % 6), cluster="a"
        ).marginal_effects()
    # The coefficient covariance is scaled by the mean calibration factor, which varies slightly by equation.
    assert_close(actual.test("x = 2", "z = 0").statistic, actual.test("x + z = 2", "x - 30 * z = 2").statistic, 1e-3)


def test_exposure_is_fixed_and_infinite_derivative_raises():
    assert "exposure fixed" in ci.glm("k ~ w", DATA, "poisson", exposure="w").marginal_effects().notes[-1]
    with pytest.raises(ci.InferenceError, match="not finite"):
        ci.ols("y ~ sqrt(u)", DATA.assign(u=DATA.k - 1)).marginal_effects()


@pytest.mark.parametrize("formula", ["y ~ x + kind", "y ~ x * kind"])
def test_single_level_group_retains_other_effects(formula):
    data = make_sample_data(120).assign(side=np.arange(120) % 2, kind=np.where(np.arange(120) % 4 == 3, "b", "a"))
    with suppress_inference_warnings():
        actual = ci.ols(formula, data, by="side").marginal_effects()
    assert actual.terms == ("x", "x", "kind[T.b]")
    assert_results_equal(actual[0, "x"], ci.ols("y ~ x", data[data.side == 0]).marginal_effects()["x"])


@pytest.mark.parametrize("estimator", [ci.ols, ci.logit])
def test_marginal_effects_of_nested_categories_are_nan_unless_estimable(estimator):
    generator = np.random.default_rng(0)
    state = generator.integers(4, size=600)
    data = {"state": np.array(list("abcd"))[state], "region": np.where(state < 2, "N", "S")}
    data |= {"x": generator.normal(size=600) + 50, "y": generator.random(600) < 0.3 + 0.1 * state}
    expected = estimator("y ~ x + state", data).marginal_effects()
    with suppress_inference_warnings():
        nested = estimator("y ~ x + region + state", data).marginal_effects()
        without_region = estimator("y ~ x + state + region", data).marginal_effects()
    # Under a nonlinear link, moving southern rows to state b depends on the effect of the region too.
    for term in ("x", "state[T.b]") if estimator is ci.ols else ("x",):
        assert_results_equal(nested[term], expected[term], 1e-6)
    assert np.isnan([nested[term].estimate for term in ("region[T.S]", "state[T.c]", "state[T.d]")]).all()
    assert_close(without_region.estimate[:-1], expected.estimate)
