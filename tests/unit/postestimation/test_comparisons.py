"""Comparisons of groups with a reference group."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(300, 25)


def make_count_table(*counts):
    """Build a frequency table from (successes, trials) of the reference group and the comparison group."""
    (reference_successes, reference_trials), (successes, trials) = counts
    return pd.DataFrame(
        {
            "arm": list("aabb"),
            "y": [1, 0, 1, 0],
            "k": [reference_successes, reference_trials - reference_successes, successes, trials - successes],
        }
    )


def test_independent_means_match_welch(sample_data):
    actual = ci.mean("y", sample_data, by="c").compare(reference="north")
    for label in ("east", "south"):
        expected = stats.ttest_ind(
            sample_data.y[sample_data.c == label], sample_data.y[sample_data.c == "north"], equal_var=False
        )
        comparison = actual[label]
        assert_close(
            [comparison.lower, comparison.upper, comparison.df, comparison.p_value],
            [*expected.confidence_interval(), expected.df, expected.pvalue],
        )


@pytest.mark.parametrize("vcov", ["calibrated", "CR0", "CR2", "CR3"])
def test_shared_clusters_match_joint_regression(vcov, blocks):
    data = make_sample_data(150)
    options = {"cluster": "g", "vcov": vcov}
    actual = ci.ols("y ~ z", data, by="arm", **options).compare()
    # CR2 takes the square root of each cluster's matrix, which here is block diagonal too.
    joint = ci.ols("y ~ z * arm", data, **options)
    assert_results_equal(actual["old", "z"], joint["z:arm[T.old]"], 1e-6)
    assert_results_equal(
        ci.mean("y", data, by="arm", **options).compare()["old"], ci.ols("y ~ arm", data, **options)["arm[T.old]"], 1e-6
    )


@pytest.mark.parametrize(
    ("counts", "limits"),
    [
        (((48, 80), (56, 70)), (0.0524, 0.3339)),
        (((3, 10), (9, 10)), (0.1705, 0.8090)),
        (((0, 20), (0, 10)), (-0.1611, 0.2775)),
        (((0, 20), (10, 10)), (0.6791, 1.0)),
    ],
)
def test_proportion_difference_matches_newcombe_1998(counts, limits):
    actual = ci.proportion("y", make_count_table(*counts), counts="k", by="arm").compare()["b"]
    assert_close([actual.lower, actual.upper], limits, 0, 6e-5)


@pytest.mark.parametrize("kind", ["difference", "ratio", "odds-ratio"])
@pytest.mark.parametrize("method", ["wilson", "exact"])
@pytest.mark.parametrize("counts", [((1, 34), (7, 34)), ((0, 30), (4, 20)), ((9, 20), (15, 15)), ((5, 9), (0, 12))])
def test_proportion_comparison_is_symmetric_and_matches_p_value(kind, method, counts):
    proportions = ci.proportion("y", make_count_table(*counts), method, counts="k", by="arm")
    actual = proportions.compare(kind)["b"]
    swapped = proportions.compare(kind, "b")["a"]
    assert actual.lower <= actual.estimate <= actual.upper
    with np.errstate(divide="ignore"):
        assert_close(
            [actual.lower, actual.upper],
            (np.negative if kind == "difference" else np.reciprocal)([swapped.upper, swapped.lower]),
        )
    boundary_interval = actual.confint(1 - actual.p_value)
    assert (
        min(abs(limit - (kind != "difference")) for limit in (boundary_interval.lower, boundary_interval.upper)) < 1e-7
    )


def test_ratio_of_means_uses_log_scale(sample_data):
    means = ci.mean("x", sample_data, by="arm")
    actual = means.compare("ratio")["old"]
    relative_variances = (means.std_error / means.estimate) ** 2
    df = relative_variances.sum() ** 2 / (relative_variances**2 / means.df).sum()
    margin = stats.t.ppf(0.975, df) * relative_variances.sum() ** 0.5
    assert_close([actual.lower, actual.upper], means.estimate[1] / means.estimate[0] * np.exp([-margin, margin]))


def test_quantiles_are_compared_at_equal_probability():
    data = make_sample_data(400)
    actual = ci.quantile("x", data, [0.25, 0.5], by="arm").compare()
    assert_results_equal(actual["old", 0.5], ci.median("x", data, by="arm").compare()["old"])
    assert_close(actual["old", 0.25].estimate, np.diff(data.groupby("arm").x.quantile(0.25))[0])
    iqr = ci.quantile("x", data, [0.25, 0.75]).compare()[0.75]
    assert iqr.lower < iqr.estimate == pytest.approx(stats.iqr(data.x))


def test_invalid_comparison_raises(sample_data):
    means = ci.mean("y", sample_data, by="arm")
    for call, message in [
        (lambda: ci.ols("y ~ x", sample_data).compare(), "two groups"),
        (lambda: means.compare(reference="olde"), "Did you mean 'old'"),
        (lambda: means.compare("odds-ratio"), "compares proportions"),
        (lambda: ci.mean("y * (1 - 2 * (arm == 'old'))", sample_data, by="arm").compare("ratio"), "one sign"),
        (lambda: ci.ols("y ~ scale(x)", sample_data, by="arm").compare(), "its own"),
        (
            lambda: ci.ols(
                "y ~ c", sample_data[(sample_data.arm == "old") | (sample_data.c != "east")], by="arm"
            ).compare(),
            "reference levels",
        ),
    ]:
        with pytest.raises(ci.InferenceError, match=message):
            call()


def test_partial_reference_compares_within_other_column():
    data = make_sample_data(300)
    means = ci.mean("y", data, by=["c", "arm"])
    actual = means.compare(reference={"arm": "old"})
    assert len(actual) == 3
    for level, rows in data.groupby("c"):
        assert_results_equal(actual[level, "new"], ci.mean("y", rows, by="arm").compare(reference="old")["new"])
    with pytest.raises(ci.InferenceError, match="within the other columns"):
        means.compare(reference="old")


@pytest.mark.parametrize("level", [0.9, 0.95])
def test_p_values_match_intervals_with_ties(level):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        arm = np.arange(120) % 2
        data = {"arm": arm, "g": np.arange(120) // 10, "v": rng.poisson(3 + arm)}
        with suppress_inference_warnings():
            difference = ci.median("v", data, by="arm", cluster="g", level=level).compare()[1]
            median = ci.median(rng.integers(0, 8, 40), cluster=rng.integers(0, 12, 40), null=2.3, level=level)
        for result, null in ((difference, 0), (median, 2.3)):
            assert (result.p_value < 1 - level) == (null < result.lower or null > result.upper)


def test_reference_group_is_not_comparison_key():
    with pytest.raises(KeyError, match=r"The choices are 1, 'y'"):
        ci.mean("y", make_sample_data(60), by=np.arange(60) % 2).compare()[0]


def test_comparison_of_independent_means_names_welch(sample_data):
    means = ci.mean("y", sample_data, by="arm")
    assert means.method == "Student's t"
    assert means.compare().method == "Welch's t"


def test_comparison_method_keeps_cluster_column_name(sample_data):
    means = ci.mean("y", sample_data.rename(columns={"g": "Student's class"}), by="arm", cluster="Student's class")
    assert "Student's class" in means.compare().method


def test_labels_match_frame_columns(sample_data):
    means = ci.mean("y", sample_data.assign(df=sample_data.c), by=["arm", "df"])
    assert means.labels == means.to_frame()[["arm", "by_df", "term"]].to_dict("list")


def test_ratio_of_negative_medians_matches_positive():
    assert_results_equal(*(ci.median(expression, DATA, by="arm").compare("ratio") for expression in ("-x", "x")))
    with pytest.raises(ci.InferenceError, match="one sign"):
        ci.median("x * (1 - 2 * (arm == 'old'))", DATA, by="arm").compare("ratio")


def test_compare_quantiles_scales_to_many_groups():
    data = {"y": np.random.default_rng(0).normal(size=48_000), "g": np.arange(48_000) // 16}
    actual = ci.quantile("y", data, [0.4, 0.6], by="g").compare()
    assert_results_equal(actual[7, 0.6], ci.quantile("y", data, 0.6, by="g").compare()[7])
