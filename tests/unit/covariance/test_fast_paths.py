"""The fast paths of the covariance and of its Satterthwaite df match their definitions."""

import definitions
import numpy as np
import pytest
from support import assert_close, make_sample_data

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.covariance.off_diagonal import UnitVectors, sum_off_diagonal
from confint._src.covariance.sums import INVERSE_DF_TOLERANCE


def compute_reference_errors_and_df(name, x, y, clusters=None):
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    covariance, df = definitions.robust(name, x, -residuals, np.ones(len(y)), clusters)
    return np.sqrt(covariance.diagonal()), df


@pytest.mark.parametrize("vcov", ["calibrated", "CR2", "CR3", "CR0"])
@pytest.mark.parametrize("p", [2, 13])
def test_small_clusters_match_definition_for_all_sizes_and_leverages(vcov, p):
    rng = np.random.default_rng(p)
    clusters = rng.permutation(np.repeat(np.arange(45), np.arange(45) % 15 + 1))
    x = rng.normal(size=(len(clusters), p)) * np.where(clusters == 7, 12, 1)[:, None]
    y = rng.normal(size=len(x))
    fit = ci.ols(y, x, cluster=clusters, vcov=vcov, df="satterthwaite")
    expected_errors, expected_df = compute_reference_errors_and_df(vcov, np.c_[np.ones(len(y)), x], y, clusters)
    assert_close(fit.std_error, expected_errors, 1e-11)
    assert_close(1 / fit.df, 1 / expected_df, 0, INVERSE_DF_TOLERANCE)


@pytest.mark.parametrize("contrast_count", [1, 50])
@pytest.mark.parametrize("uses_unit_gram", [False, True])
def test_off_diagonal_sum_matches_pairwise_sum(contrast_count, uses_unit_gram):
    rng = np.random.default_rng(contrast_count)
    z = rng.normal(size=(45, 800))
    t = rng.normal(size=(contrast_count, 800))
    is_dominant = np.arange(800) % 700 == 3
    weights = rng.uniform(0.5, 2, 800) * np.where(is_dominant, 1e12, 1)
    segments = np.array([[0, 130, 0, 0], [130, 130, 1, 1], [130, 800, 2, 2]])
    is_requested = np.tile(np.arange(contrast_count) % 3 != 1, (3, 1))
    with force_strategies(uses_unit_gram=uses_unit_gram):
        actual = sum_off_diagonal(UnitVectors(z, t, weights, is_dominant), segments, is_requested)
    squared_products = (z.T @ z) ** 2 * (1 - np.eye(800))
    expected = [
        [a @ squared_products[start:stop, start:stop] @ a for a in (weights * t * t)[:, start:stop]]
        for start, stop in segments[:, :2]
    ]
    assert_close(actual, expected * is_requested, 1e-12)


@pytest.mark.parametrize("contrasts", ["joint", "separate"])
@pytest.mark.parametrize("vcov", ["calibrated", "HC4"])
def test_wide_groups_across_blocks_match_definition(vcov, contrasts):
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(700, 42)), rng.lognormal(size=700), rng.random(700) < 0.1]
    y = rng.normal(size=700)
    groups = np.digitize(rng.permutation(700), [100, 400])
    with force_strategies(block_size=128, wide_row_contrasts=contrasts):
        fit = ci.ols(y, x, by=groups, vcov=vcov, df="satterthwaite")
    for group in range(3):
        is_member = groups == group
        _, expected_df = compute_reference_errors_and_df(vcov, np.c_[np.ones(700), x][is_member], y[is_member])
        assert_close(1 / fit[group].df, 1 / expected_df, 0, INVERSE_DF_TOLERANCE)


@pytest.mark.parametrize("vcov", ["calibrated", "CR2"])
@pytest.mark.parametrize("cluster_count", [12, 150])
@pytest.mark.parametrize("caches_factors", [False, True])
@pytest.mark.parametrize("uses_unit_gram", [False, True])
def test_wide_clusters_match_definition(vcov, cluster_count, caches_factors, uses_unit_gram, monkeypatch):
    rng = np.random.default_rng(cluster_count)
    x = rng.normal(size=(600, 44))
    cluster_ids = rng.integers(cluster_count, size=600)
    y = rng.normal(size=600)
    if not caches_factors:
        monkeypatch.setattr("confint._src.covariance.adjustments._MAX_SERIES_ELEMENTS", 0)
    with force_strategies(caches_cluster_factors=caches_factors, uses_unit_gram=uses_unit_gram, contrast_batch_size=20):
        fit = ci.ols(y, x, vcov=vcov, cluster=cluster_ids)
    expected_errors, expected_df = compute_reference_errors_and_df(vcov, np.c_[np.ones(600), x], y, cluster_ids)
    assert_close(fit.std_error, expected_errors, 1e-10)
    assert_close(1 / fit.df, 1 / expected_df, 0, INVERSE_DF_TOLERANCE / 4)


def test_high_cardinality_factor_matches_definition():
    data = make_sample_data(330).assign(level=np.arange(330) % 66)
    fit = ci.ols("y ~ z + C(level)", data)
    expected_errors, expected_df = compute_reference_errors_and_df(
        "calibrated", np.c_[np.ones(330), data.z, np.eye(66)[data.level, 1:]], data.y.to_numpy()
    )
    assert_close(fit.std_error, expected_errors)
    assert_close(1 / fit.df, 1 / expected_df, 0, INVERSE_DF_TOLERANCE)


def test_small_variance_term_keeps_precision_with_large_variance_terms():
    rng = np.random.default_rng(0)
    level = np.arange(600) % 6
    y = rng.normal(size=600) * np.where(level < 2, 1e-6, 1.0)
    fit = ci.ols("y ~ C(level)", {"y": y, "level": level}, vcov="HC2")
    assert_close(fit.std_error[1], np.sqrt((y[level == 0].var(ddof=1) + y[level == 1].var(ddof=1)) / 100))
