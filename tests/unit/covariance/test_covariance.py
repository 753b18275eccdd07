"""Covariance estimators, compared with their brute-force definitions on every code path."""

import definitions
import numpy as np
import pandas as pd
import pytest
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies

HC_TYPES = ["calibrated", "HC0", "HC1", "HC2", "HC3", "HC4", "HC5"]
CR_TYPES = ["calibrated", "CR0", "CR1", "CR2", "CR3"]
VCOV_CLUSTER_PAIRS = [(name, None) for name in HC_TYPES] + [(name, "g") for name in CR_TYPES]
MODELS = [(ci.ols, "y"), (ci.logit, "b")]


def assert_matches_definition(
    fit, name, x, y, weights=1.0, clusters=None, logistic=False, terms=slice(None), df_tolerance=1e-9
):
    beta, gradient, curvature = definitions.fit(x, np.asarray(y), np.ones(len(x)) * np.asarray(weights), logistic)
    contrasts = np.eye(len(beta))[terms]
    covariance, df = definitions.robust(
        name, x, gradient, curvature, clusters, contrasts, not logistic, np.asarray(weights)
    )
    assert_close(fit.estimate, beta, 1e-7, 1e-10)
    assert_close(fit.covariance[terms, terms], covariance, 1e-6, 1e-8 * covariance.max())
    assert_close(1 / fit.df[terms], 1 / df, 1e-6, df_tolerance)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(("name", "cluster"), VCOV_CLUSTER_PAIRS)
@pytest.mark.parametrize(("model", "outcome"), MODELS)
def test_covariance_matches_definition(sample_data, model, outcome, name, cluster, weights, blocks):
    fit = model(f"{outcome} ~ x + z", sample_data, vcov=name, cluster=cluster, weights=weights, df="satterthwaite")
    x = np.c_[np.ones(len(sample_data)), sample_data.x, sample_data.z]
    assert_matches_definition(
        fit,
        name,
        x,
        sample_data[outcome],
        sample_data.w if weights else 1,
        cluster and sample_data.g,
        model is ci.logit,
        df_tolerance=7e-7,
    )


@pytest.mark.parametrize("cluster", [None, "g"])
def test_calibrated_matches_documented_formula(sample_data, cluster):
    x = np.c_[np.ones(len(sample_data)), sample_data.x, sample_data.z]
    _, gradient, curvature = definitions.fit(x, sample_data.b.to_numpy(), np.ones(len(sample_data)), True)
    membership = np.eye(len(sample_data)) if cluster is None else np.eye(9)[sample_data.g].T
    scores = membership @ (x * gradient[:, None])
    hessians = np.einsum("gn,n,ni,nj->gij", membership, curvature, x, x)
    fit = ci.logit("b ~ x + z", sample_data, cluster=cluster)
    assert_close(
        np.c_[fit.std_error, fit.df],
        [definitions.calibrated(scores, hessians, contrast) for contrast in np.eye(3)],
        1e-7,
    )


@pytest.mark.parametrize("name", CR_TYPES)
@pytest.mark.parametrize("weights", [None, "w"])
def test_unbalanced_clusters_match_definition(name, weights, monkeypatch, blocks):
    data = make_sample_data(400, 150)
    data.loc[200:320, "g"] = 7
    with force_strategies(max_cluster_sum_elements=0, caches_cluster_factors=False, contrast_batch_size=3):
        fit = ci.ols("y ~ x + z + w", data, vcov=name, cluster="g", weights=weights, df="satterthwaite")
    assert_matches_definition(
        fit,
        name,
        np.c_[np.ones(400), data.x, data.z, data.w],
        data.y,
        data.w if weights else 1,
        data.g,
        df_tolerance=7e-7,
    )


@pytest.mark.parametrize("name", CR_TYPES)
@pytest.mark.parametrize("weights", [None, "w"])
def test_slope_errors_with_cluster_dummies_match_definition(name, weights):
    data = make_sample_data(90, 6)
    with pytest.warns(ci.InferenceWarning, match="single cluster"):
        fit = ci.ols("y ~ x + z + C(g)", data, vcov=name, cluster="g", weights=weights, df="satterthwaite")
    x = np.c_[np.ones(90), data.x, data.z, np.eye(6)[data.g][:, 1:]]
    assert_matches_definition(fit, name, x, data.y, data.w if weights else 1, data.g, terms=slice(1, 3))
    assert np.isnan(fit.std_error[[0, 3, 4, 5, 6, 7]]).all()


@pytest.mark.parametrize("kind", ["dense", "dummies"])
def test_wide_design_matches_definition(kind):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(700, 45)) if kind == "dense" else np.eye(46)[np.arange(700) % 46][:, 1:]
    y = rng.normal(size=700)
    assert_matches_definition(ci.ols(y, x), "calibrated", np.c_[np.ones(700), x], y, df_tolerance=7e-7)


def test_high_leverage_rows_match_definition():
    rng = np.random.default_rng(2)
    x = np.c_[rng.standard_t(2, 3000), np.arange(3000) < 4]
    y = rng.normal(size=3000)
    assert_matches_definition(ci.ols(y, x), "calibrated", np.c_[np.ones(3000), x], y, df_tolerance=7e-7)


@pytest.mark.parametrize("cluster", [None, "row"])
def test_leverage_near_one_is_numerically_stable(sample_data, cluster):
    """In the limit, the slope's jackknife variance comes from the one row, so it has one degree of freedom."""
    sample_data.loc[0, "x"] = 1e6
    fit = ci.ols("y ~ x", sample_data.assign(row=sample_data.index), cluster=cluster)
    assert_close(fit["x"].df, 1, 1e-4)
    assert_close(
        fit["Intercept"].df, ci.ols("y ~ x", sample_data.assign(x=sample_data.x.clip(upper=1e4)))["Intercept"].df, 1e-2
    )


@pytest.mark.parametrize(("name", "cluster"), [*VCOV_CLUSTER_PAIRS, ("classical", None)])
@pytest.mark.parametrize(("model", "outcome"), MODELS)
class TestInvariance:
    def test_counts_match_repeated_rows(self, sample_data, model, outcome, name, cluster):
        formula = f"{outcome} ~ scale(x) + z"
        options = {"vcov": name, "cluster": cluster, "weights": "w"}
        counted = model(formula, sample_data, counts="k", **options)
        repeated = model(formula, sample_data.loc[sample_data.index.repeat(sample_data.k)], **options)
        assert_results_equal(counted, repeated, 1e-6)
        assert counted.n == repeated.n

    def test_fit_is_invariant_to_order_scale_shift_and_weight_scale(self, sample_data, model, outcome, name, cluster):
        transformed = sample_data.assign(x=sample_data.x * 1e-30, z=sample_data.z + 1e6, w=sample_data.w * 1e40).sample(
            frac=1, random_state=0
        )
        original_fit, transformed_fit = (
            model(f"{outcome} ~ x + z", frame, vcov=name, cluster=cluster, weights="w")
            for frame in (sample_data, transformed)
        )
        for field in ("estimate", "std_error", "lower"):
            assert_close(getattr(original_fit, field)[1:], getattr(transformed_fit, field)[1:] * [1e-30, 1], 1e-6)

    def test_grouped_fit_matches_subset_fit(self, model, outcome, name, cluster, blocks):
        data = make_sample_data(240)
        options = {"vcov": name, "cluster": cluster, "weights": "w"}
        grouped = model(f"{outcome} ~ x + z", data, by="c", **options)
        for label, subset in data.groupby("c"):
            assert_results_equal(grouped[label], model(f"{outcome} ~ x + z", subset, **options), 1e-5)


def test_singleton_clusters_match_unclustered(sample_data):
    for row_vcov, cluster_vcov in [
        ("calibrated", "calibrated"),
        ("HC0", "CR0"),
        ("HC1", "CR1"),
        ("HC2", "CR2"),
        ("HC3", "CR3"),
    ]:
        assert_close(
            ci.ols("y ~ x", sample_data, vcov=row_vcov).covariance,
            ci.ols("y ~ x", sample_data, vcov=cluster_vcov, cluster=sample_data.index).covariance,
        )


def test_cr3_matches_jackknife(sample_data):
    full_fit = ci.ols("y ~ x", sample_data, cluster="g", vcov="CR3")
    deviations = np.array(
        [
            ci.ols("y ~ x", sample_data[sample_data.g != cluster_id]).estimate - full_fit.estimate
            for cluster_id in range(9)
        ]
    )
    assert_close(full_fit.covariance, deviations.T @ deviations)


def test_shared_cluster_correlation_matches_joint_regression(sample_data):
    for name in CR_TYPES:
        means = ci.mean("y", sample_data, by="arm", cluster="g", vcov=name)
        joint = ci.ols("y ~ 0 + arm", sample_data, cluster="g", vcov=name)
        assert_close(means.covariance[0, 1] / means.std_error.prod(), joint.covariance[0, 1] / joint.std_error.prod())
    assert ci.mean("y", sample_data, by="arm").covariance[0, 1] == 0


@pytest.mark.parametrize("cluster", [None, "g"])
def test_sandwich_matches_bread_and_meat(sample_data, cluster):
    fit = ci.ols("y ~ x + c", sample_data, cluster=cluster, weights="w")
    bread = np.linalg.inv(fit.hessian)
    assert_close(bread @ fit.score_covariance @ bread, fit.with_vcov("CR0" if cluster else "HC0").covariance, 1e-7)
    assert_close(
        ci.ols("y ~ x", sample_data).hessian,
        [[len(sample_data), sample_data.x.sum()], [sample_data.x.sum(), (sample_data.x**2).sum()]],
    )


def test_with_vcov_keeps_and_clears_options(sample_data):
    fit = ci.ols("y ~ x", sample_data, cluster="g", df=5, level=0.9)
    assert_results_equal(fit.with_vcov("CR1"), ci.ols("y ~ x", sample_data, cluster="g", df=5, level=0.9, vcov="CR1"))
    assert_results_equal(
        fit.with_vcov("hc3", cluster=None, df=None), ci.ols("y ~ x", sample_data, vcov="HC3", level=0.9)
    )
    assert_results_equal(
        fit.with_vcov(cluster=sample_data.c), ci.ols("y ~ x", sample_data, cluster="c", df=5, level=0.9)
    )
    assert_results_equal(fit["x"].with_vcov(df=None), ci.ols("y ~ x", sample_data, cluster="g", level=0.9)["x"])
    with pytest.raises(ci.InferenceError, match="cluster=None"):
        fit.with_vcov("HC1")
    with pytest.raises(ci.InferenceError, match="missing in 1 row"):
        fit.with_vcov(cluster=sample_data.c.mask(sample_data.index == 3))


@pytest.mark.parametrize(("name", "cluster"), VCOV_CLUSTER_PAIRS)
def test_term_determined_by_single_unit_has_nan_std_error(name, cluster):
    data = make_sample_data(120, 30)
    data["solo"] = (data.index == 40) if cluster is None else (data.g == 0)
    with pytest.warns(ci.InferenceWarning, match="'solo'.*classical"):
        fit = ci.ols("y ~ z + solo", data, vcov=name, cluster=cluster)
    assert np.isfinite(fit.estimate).all()
    assert np.isnan(fit.std_error).tolist() == [False, False, True]


def test_constant_level_has_nan_interval():
    data = pd.DataFrame({"c": list("aaabbb"), "y": [2.1, 2.1, 2.1, 1, 5, 3]})
    with suppress_inference_warnings():
        fit = ci.ols("y ~ 0 + c", data)
    assert np.isnan(fit["c[a]"].lower)
    assert_results_equal(fit["c[b]"], ci.mean([1, 5, 3]))


@pytest.mark.parametrize("logistic", [False, True])
@pytest.mark.parametrize(
    ("clustered", "strategies"),
    [
        (False, {"wide_row_contrasts": "joint"}),
        (False, {"wide_row_contrasts": "separate"}),
        (True, {"caches_cluster_factors": True}),
        (True, {"caches_cluster_factors": False, "contrast_batch_size": 15}),
    ],
)
def test_high_cardinality_factor_matches_definition_on_sparse_path(logistic, clustered, strategies):
    data = make_sample_data(1600, 120).assign(level=np.arange(1600) % 70)
    with force_strategies(block_size=1000, **strategies):
        fit = (ci.logit if logistic else ci.ols)("b ~ x + C(level)", data, cluster="g" if clustered else None)
    assert fit._table.model.batches[0].solution.design_matrix.is_sparse
    x = np.c_[np.ones(1600), data.x, np.eye(70)[data.level][:, 1:]]
    beta, gradient, curvature = definitions.fit(x, data.b.to_numpy(), np.ones(1600), logistic)
    terms = np.eye(71)[:4]
    covariance, df = definitions.robust("calibrated", x, gradient, curvature, data.g if clustered else None, terms)
    assert_close(fit.estimate, beta, 1e-7, 1e-10)
    assert_close(fit.covariance[:4, :4], covariance, 1e-7)
    assert_close(1 / fit.df[:4], 1 / df, 0, 1e-6)


def test_outlying_level_does_not_reduce_precision_of_other_levels():
    level = np.arange(1501) % 71
    noise = np.random.default_rng(0).normal(size=1501)
    fit = ci.ols("y ~ C(l)", {"l": level, "y": noise * np.where(level == 40, 1e7, 1)}, vcov="HC0")
    reference_noise = noise[level == 0]
    assert_close(fit.covariance[1, 2], reference_noise.var() / len(reference_noise), 1e-8)
