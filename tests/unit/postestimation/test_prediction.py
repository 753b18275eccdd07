"""Predictions and their intervals at new rows."""

import definitions
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE

NEW_DATA = pd.DataFrame({"x": [0.1, 1.0, 9.0], "z": [0.0, -2.0, 1.0]})


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"cluster": "g", "vcov": "CR2"}, {"weights": "w"}])
@pytest.mark.parametrize(("n", "outlier_scale"), [(40, 1), (40, 1e4), (3000, 1)])
def test_prediction_df_from_quartic_form_match_direct_df(n, outlier_scale, options):
    data = make_sample_data(n)
    new_data = make_sample_data(400, seed=1)
    data.loc[0, "x"] *= outlier_scale
    with suppress_inference_warnings():
        fit = ci.ols("y ~ x + z", data, **options)
        with force_strategies(uses_quartic_form=True):
            actual = fit.predict(new_data)
        with force_strategies(uses_quartic_form=False):
            expected = fit.predict(new_data)
    assert outlier_scale > 1 or fit._table.model.serializable_quadratic_forms[0].has_exact_df.all()
    assert actual.notes == expected.notes
    assert_close(1 / actual.df, 1 / expected.df, 0, INVERSE_DF_TOLERANCE)


@pytest.mark.parametrize(
    ("vcov", "cluster"), [("calibrated", None), ("HC4", None), ("calibrated", "g"), ("CR1", "g"), ("CR2", "g")]
)
@pytest.mark.parametrize(("model", "outcome"), [(ci.ols, "y"), (ci.logit, "b")])
def test_prediction_matches_contrast_definition(sample_data, model, outcome, vcov, cluster, blocks):
    x = np.c_[np.ones(60), sample_data.x, sample_data.z]
    new_design = np.c_[np.ones(3), NEW_DATA]
    is_logistic = model is ci.logit
    beta, gradient, curvature = definitions.fit(
        x, sample_data[outcome].to_numpy(), sample_data.w.to_numpy(), is_logistic
    )
    covariance, df = definitions.robust(
        vcov, x, gradient, curvature, cluster and sample_data.g, new_design, not is_logistic, sample_data.w.to_numpy()
    )
    result = model(
        f"{outcome} ~ x + z", sample_data, vcov=vcov, cluster=cluster, weights="w", df="satterthwaite"
    ).predict(NEW_DATA)
    margin = stats.t.ppf(0.975, df) * np.sqrt(covariance.diagonal())
    inverse_link = expit if is_logistic else np.asarray
    assert_close(
        [result.lower, result.estimate, result.upper],
        inverse_link(new_design @ beta + np.outer([-1, 0, 1], margin)),
        1e-5,
    )
    assert_close(
        result.covariance[0, 1] / result.std_error[:2].prod(),
        covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1]),
        1e-6,
    )


@pytest.mark.parametrize("cluster", [None, "g"])
def test_prediction_df_is_lower_bound_above_size_limit(sample_data, cluster):
    fit = ci.ols("y ~ x + z", sample_data, cluster=cluster)
    exact = fit.predict(sample_data)
    with force_strategies(max_exact_df_multiplications=0):
        bounded = fit.predict(sample_data)
    assert_close(bounded.std_error, exact.std_error)
    assert (bounded.df <= exact.df).all()
    assert "lower bound" in bounded.notes[0]


def test_normal_prediction_interval_matches_closed_form(sample_data):
    x = np.c_[np.ones(60), sample_data.x, sample_data.z]
    new_design = np.c_[np.ones(3), NEW_DATA]
    beta, [rss], *_ = np.linalg.lstsq(x, sample_data.y)
    margin = stats.t.ppf(0.95, 57) * np.sqrt(
        rss / 57 * (1 + (new_design @ np.linalg.inv(x.T @ x) * new_design).sum(axis=1))
    )
    fit = ci.ols("y ~ x + z", sample_data, level=0.9)
    for band in (
        fit.predict(NEW_DATA, "observation", method="normal"),
        fit.with_vcov("classical").predict(NEW_DATA, "observation"),
    ):
        assert_close([band.lower, band.upper], [new_design @ beta - margin, new_design @ beta + margin])
    assert_close([fit.sigma, fit.r_squared], [np.sqrt(rss / 57), 1 - rss / sample_data.y.var() / 59])
    assert_close(fit.residuals(), sample_data.y - x @ beta)
    assert_close(fit.log_likelihood, stats.norm.logpdf(sample_data.y, x @ beta, np.sqrt(rss / 60)).sum())


def test_predict_preserves_row_order_and_validates_new_data(sample_data):
    fit = ci.ols("y ~ scale(x) + c", sample_data)
    result = fit.predict(
        {"x": [sample_data.x[0], np.nan, sample_data.x[1]], "c": [sample_data.c[0], "unseen", sample_data.c[1]]}
    )
    assert_close(result.estimate[[0, 2]], (sample_data.y - fit.residuals())[:2])
    assert np.isnan(result.estimate[1])
    assert len(fit.predict(sample_data.head(0))) == 0
    assert len(ci.ols("y ~ 1", sample_data).predict(sample_data)) == 60
    assert fit.predict(sample_data[10:12]).to_frame().index.tolist() == [10, 11]
    assert ci.ols("y ~ 0 + x", sample_data).predict({"x": [0]}).upper == 0
    assert_results_equal(
        ci.ols(sample_data.y, sample_data[["x", "z"]].to_numpy()).predict(NEW_DATA.to_numpy()),
        ci.ols("y ~ x + z", sample_data).predict(NEW_DATA),
    )
    for new_data, message in [
        ({"x": [1], "c": ["west"]}, "no level 'west'"),
        ({"x": ["a"], "c": ["east"]}, "holds labels"),
        ({"x": [1], "c": [3]}, "no level 3"),
        ({"x": [1]}, "no column 'c'"),
        (np.ones((1, 2)), "no column names"),
    ]:
        with pytest.raises(ci.InferenceError, match=message):
            fit.predict(new_data)


def test_non_estimable_predictions_are_nan(sample_data):
    with suppress_inference_warnings():
        fit = ci.ols(
            "y ~ x + twice + solo", sample_data.assign(twice=2 * sample_data.x + 1, solo=sample_data.index == 5)
        )
    with pytest.warns(ci.InferenceWarning):
        result = fit.predict({"x": [1, 1, 1], "twice": [3, 4, 3], "solo": [0, 0, 1]})
    assert_results_equal(result[0], ci.ols("y ~ x", sample_data.drop(5)).predict({"x": [1]})[0], 1e-6)
    assert np.isnan(result.estimate).tolist() == [False, True, False]
    assert np.isnan(result.std_error).tolist() == [False, True, True]


def test_levels_and_transforms_are_learned_per_group():
    data = make_sample_data(300)
    data = data[(data.arm == "old") | (data.c != "east")]
    for formula in ("y ~ x + c", "y ~ scale(x) + c"):
        fit = ci.ols(formula, data, by=["arm", "b"], cluster="g")
        for label, group_data in data.groupby(["arm", "b"]):
            expected = ci.ols(formula, group_data, cluster="g")
            assert (fit[label].terms, fit[label].n, fit[label].n_clusters) == (
                expected.terms,
                expected.n,
                expected.n_clusters,
            )
            assert_results_equal(fit[label], expected)
            assert_results_equal(fit.predict(group_data), expected.predict(group_data))
            assert_close([fit[label].sigma, *fit[label].residuals()], [expected.sigma, *expected.residuals()])


def test_predict_broadcasts_scalar_columns():
    rng = np.random.default_rng(0)
    fit = ci.ols("y ~ x + kind", {"y": rng.normal(size=40), "x": rng.normal(size=40), "kind": ["old", "new"] * 20})
    expected = fit.predict({"x": [1, 2], "kind": ["old", "old"]}).lower
    assert_close(fit.predict({"kind": "old", "x": [1, 2]}).lower, expected)
    assert_close(fit.predict({"x": 1, "kind": "old"}).lower, expected[:1])
