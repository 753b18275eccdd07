"""Means, proportions, ratios and sample sizes, against SciPy, published values and coverage guarantees."""

import math

import definitions
import numpy as np
import pytest
from scipy import stats
from support import assert_close, assert_results_equal, suppress_inference_warnings

import confint as ci

MEAN_METHODS = [
    {"method": "t"},
    {"method": "z"},
    {"method": "skew"},
    {"sd": 2.0},
    {"method": "chebyshev", "sd": 2.0},
    {"method": "chebyshev", "bounds": (-20, 20)},
    {"method": "hoeffding", "bounds": (-20, 20)},
    {"method": "bernstein", "bounds": (-20, 20)},
    {"method": "bernstein", "bounds": (-20, 20), "sd": 2.0},
]
PROPORTION_METHODS = ["wilson", "wald", "exact", "jeffreys", "chebyshev", "hoeffding"]


def get_limits(result):
    return result.lower, result.upper


@pytest.mark.parametrize(("side", "alternative"), [("both", "two-sided"), ("lower", "greater"), ("upper", "less")])
def test_default_mean_interval_matches_student_t(sample_data, side, alternative):
    actual = ci.mean("y", sample_data, side=side, null=1, level=0.9)
    expected = stats.ttest_1samp(sample_data.y, 1, alternative=alternative)
    assert_close(
        [*get_limits(actual), actual.p_value, actual.df], [*expected.confidence_interval(0.9), expected.pvalue, 59]
    )
    assert_results_equal(actual, ci.mean("y", sample_data, side=side, level=0.9, cluster=np.arange(60)))


def test_margins_match_formulas():
    x = np.linspace(0, 1, 2000) ** 2
    log_term = math.log(40)
    for options, margin in [
        ({"sd": 0.3}, 1.959963984540054 * 0.3 / math.sqrt(2000)),
        ({"method": "chebyshev", "sd": 0.3}, 0.03),
        ({"method": "chebyshev", "bounds": (0, 1)}, 0.05),
        ({"method": "hoeffding", "bounds": (0, 2)}, 2 * math.sqrt(log_term / 4000)),
        (
            {"method": "bernstein", "bounds": (0, 1)},
            x.std(ddof=1) * math.sqrt(math.log(80) / 1000) + 7 * math.log(80) / 5997,
        ),
    ]:
        assert_close(get_limits(ci.mean(x, **options)), [x.mean() - margin, x.mean() + margin])
    margin = ci.mean(x, method="bernstein", bounds=(0, 1), sd=0.3).upper - x.mean()
    assert_close(2000 * margin**2 / (2 * 0.09 + 2 * margin / 3), log_term)


def test_hall_transformation_maps_limits_to_t_quantiles(sample_data):
    actual = ci.mean("x", sample_data, method="skew")
    gamma = stats.skew(sample_data.x)
    n = len(sample_data)
    t = (actual.estimate - np.array(get_limits(actual))) / actual.std_error
    assert_close(
        t + gamma * t**2 / (3 * n**0.5) + gamma**2 * t**3 / (27 * n) + gamma / (6 * n**0.5),
        stats.t.ppf([0.975, 0.025], 59),
    )


@pytest.mark.parametrize("side", ["both", "lower", "upper"])
@pytest.mark.parametrize(
    ("estimator", "column", "options"),
    [(ci.mean, "y", options) for options in MEAN_METHODS]
    + [(ci.proportion, "b", {"method": method}) for method in PROPORTION_METHODS],
)
def test_p_value_at_confidence_limit_is_alpha(sample_data, estimator, column, options, side):
    result = estimator(column, sample_data, side=side, level=0.9, **options)
    assert math.isnan(result.p_value)
    assert_close(
        estimator(
            column, sample_data, side=side, null=result.upper if side == "upper" else result.lower, **options
        ).p_value,
        0.1,
        1e-7,
    )


@pytest.mark.parametrize("options", MEAN_METHODS)
def test_mean_supports_counts_and_groups(sample_data, options):
    assert_results_equal(
        ci.mean("y", sample_data, counts="k", **options),
        ci.mean(sample_data.y.repeat(sample_data.k).to_numpy(), **options),
    )
    assert_results_equal(
        ci.mean("y", sample_data, by="c", **options)["south"],
        ci.mean(sample_data.y[sample_data.c == "south"], **options),
    )


def test_confint_method_matches_direct_fit(sample_data):
    assert_results_equal(ci.mean("y", sample_data).confint(0.8, "skew"), ci.mean("y", sample_data, "skew", level=0.8))
    assert_results_equal(
        ci.proportion(successes=3, n=9).confint(method="exact"), ci.proportion(successes=3, n=9, method="exact")
    )


def test_known_bounds_or_sd_allow_zero_sample_variance():
    assert_close(
        get_limits(ci.mean([1] * 50, method="hoeffding", bounds=(0, 1))), [1 - math.sqrt(math.log(40) / 100), 1]
    )
    assert_close(get_limits(ci.mean([3.0], sd=1)), stats.norm.interval(0.95, 3))


def test_mean_is_accurate_at_large_offset():
    actual = ci.mean(1e15 + np.array([0, 8, 16] * 1000))
    assert actual.estimate == 1e15 + 8
    assert_close(actual.std_error, stats.sem([0, 8, 16] * 1000), 1e-13)


def test_high_skewness_adds_note(sample_data):
    assert "skew" in ci.mean("x**3", sample_data).notes[0]
    assert not ci.mean("z", sample_data).notes


def test_skewness_note_uses_cluster_count():
    y = np.random.default_rng(0).exponential(size=3000)
    row_indices = np.arange(3000)
    assert "bootstrap(method='studentized')" in ci.mean(y, cluster=row_indices % 15).notes[0]
    assert not ci.mean(y, cluster=row_indices % 100).notes
    assert not ci.mean(y).notes


@pytest.mark.parametrize("method", ["wilson", "exact"])
@pytest.mark.parametrize(("k", "n"), [(0, 20), (1, 29), (81, 263), (20, 20), (5, 10**9)])
def test_proportion_intervals_match_scipy(k, n, method):
    lower, upper = stats.binomtest(k, n).proportion_ci(method=method)
    assert_close(get_limits(ci.proportion(successes=k, n=n, method=method)), [lower, upper], 1e-8, 2e-12)


def test_jeffreys_interval_matches_beta_posterior():
    assert_close(get_limits(ci.proportion(successes=3, n=20, method="jeffreys")), stats.beta.interval(0.95, 3.5, 17.5))


@pytest.mark.parametrize("method", ["exact", "chebyshev", "hoeffding"])
def test_finite_sample_methods_cover_at_every_p(method):
    intervals = np.array([get_limits(ci.proportion(successes=k, n=25, method=method)) for k in range(26)])
    for p in np.linspace(0.001, 0.999, 200):
        assert stats.binom.pmf(np.arange(26), 25, p) @ ((intervals[:, 0] <= p) & (p <= intervals[:, 1])) >= 0.95


def test_event_specifications_are_equivalent(sample_data):
    expected = ci.proportion(successes=30, n=60)
    for actual in [
        ci.proportion("arm", sample_data),
        ci.proportion("arm == 'new'", sample_data),
        ci.proportion(sample_data.arm == "old"),
        ci.proportion([1, 2] * 30, event=2),
    ]:
        assert_results_equal(actual, expected)
    assert ci.proportion("c", sample_data, event="east").estimate == 1 / 3


def test_clustered_proportion_uses_effective_sample_size(sample_data):
    actual = ci.proportion("b", sample_data, cluster="g")
    mean = ci.mean("b", sample_data, cluster="g")
    for limit in get_limits(actual):
        n = mean.estimate * (1 - mean.estimate) / mean.std_error**2
        assert_close(abs(limit - mean.estimate) / math.sqrt(limit * (1 - limit) / n), stats.t.ppf(0.975, mean.df))
    assert_results_equal(ci.proportion("b", sample_data, cluster="g", method="wald"), mean)
    assert_close(
        get_limits(ci.proportion(sample_data.b * 0, cluster=sample_data.g)), get_limits(ci.proportion(successes=0, n=9))
    )


def test_zero_width_wald_interval_warns():
    with pytest.warns(ci.InferenceWarning, match="no width"):
        ci.proportion(successes=0, n=20, method="wald")


@pytest.mark.parametrize("cluster", [None, "g"])
def test_ratio_matches_definition(sample_data, cluster):
    sample_data["visits"] = sample_data.k - 1  # some rows have revenue and no visit
    ratio = sample_data.y.sum() / sample_data.visits.sum()
    membership = np.eye(60) if cluster is None else np.eye(9)[sample_data.g].T
    scores = membership @ (sample_data.y - ratio * sample_data.visits)
    hessians = membership @ sample_data.visits
    actual = ci.ratio("y", "visits", sample_data, cluster=cluster)
    assert_close(
        [actual.estimate, actual.std_error, actual.df],
        [ratio, *definitions.calibrated(scores[:, None], hessians[:, None, None], np.ones(1))],
        1e-7,
    )
    assert_close(
        actual.with_vcov("CR0" if cluster else "HC0").std_error, np.linalg.norm(scores) / sample_data.visits.sum()
    )


def test_ratio_reduces_to_mean_and_is_sign_invariant(sample_data):
    assert_results_equal(
        ci.ratio(sample_data.y, np.ones(60), weights=sample_data.w, cluster=sample_data.g),
        ci.mean("y", sample_data, weights="w", cluster="g"),
    )
    sample_data["net"] = sample_data.z + 1.5
    actual = ci.ratio("y", "net", sample_data, vcov="HC0")
    assert_close(
        actual.std_error,
        np.linalg.norm(sample_data.y - sample_data.y.sum() / sample_data.net.sum() * sample_data.net)
        / sample_data.net.sum(),
    )
    assert_results_equal(ci.ratio("-y", "-net", sample_data), ci.ratio("y", "net", sample_data))
    with suppress_inference_warnings():
        assert_results_equal(
            ci.ratio("y", "net", sample_data, by="arm")["old"],
            ci.ratio("y", "net", sample_data[sample_data.arm == "old"]),
        )
    with pytest.warns(ci.InferenceWarning, match="from zero"):
        ci.ratio("y", "z", sample_data)


@pytest.mark.parametrize("method", PROPORTION_METHODS)
def test_proportion_sample_size_is_minimal(method):
    n = ci.sample_size(margin=0.03, p=0.5, method=method)
    sufficient_width, insufficient_width = (
        np.ptp(get_limits(ci.proportion(successes=sample_size // 2, n=sample_size, method=method)))
        for sample_size in (n + n % 2, n - 2 + n % 2)
    )
    assert sufficient_width <= 0.06 < insufficient_width


def test_sample_sizes_match_textbook_values():
    assert ci.sample_size(margin=0.03, p=0.5, method="wald") == 1068
    assert ci.sample_size(margin=0.05, p=0.5, method="chebyshev") == 2000
    assert ci.sample_size(margin=5, sd=15, method="z") == 35
    assert ci.sample_size(margin=5, sd=15) == next(
        n for n in range(2, 99) if stats.t.ppf(0.975, n - 1) * 15 <= 5 * n**0.5
    )
    assert ci.sample_size(margin=0.1, bounds=(0, 1), method="hoeffding") == 185


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.mean([]), "no rows"),
        (lambda data: ci.mean([np.nan, None]), "No row is left"),
        (lambda data: ci.mean([1.0]), "1 row cannot"),
        (lambda data: ci.mean([0.1] * 7), "Every value of 'x' is 0.1"),
        (lambda data: ci.mean([1, 2, np.inf]), "inf in row 2"),
        (lambda data: ci.mean(np.ones((3, 2))), "shape"),
        (lambda data: ci.mean("y"), "no data"),
        (lambda data: ci.mean("c", data), "holds labels"),
        (lambda data: ci.mean("y", data, "hoeffding"), "needs bounds"),
        (lambda data: ci.mean("y", data, "hoeffding", bounds=(0, 1)), "outside bounds"),
        (lambda data: ci.mean("y", data, bounds=(-99, 99)), "bounds= cannot"),
        (lambda data: ci.mean("y", data, "t", sd=1), "sd= cannot"),
        (lambda data: ci.mean("y", data, "z", df=3), "df= cannot"),
        (lambda data: ci.mean("y", data, sd=1, cluster="g"), "cluster="),
        (lambda data: ci.mean("y", data, "skew", weights="w"), "weights="),
        (lambda data: ci.proportion("k", data), "must be 0 or 1"),
        (lambda data: ci.proportion(["yes", "N/A", "yes"]), "missing value"),
        (lambda data: ci.mean(data, "y"), "column comes first"),
        (lambda data: ci.proportion(55, 100), "successes="),
        (lambda data: ci.proportion("c", data), "event="),
        (lambda data: ci.proportion("arm", data, event="New"), "Did you mean 'new'"),
        (lambda data: ci.proportion("b", data, "exact", cluster="g"), "cluster="),
        (lambda data: ci.proportion(successes=5, n=4), "from 0 to n"),
        (lambda data: ci.proportion(successes=1, n=4, by="c"), "by= cannot"),
        (lambda data: ci.proportion("b", data, null=50), "not a proportion"),
        (lambda data: ci.ratio("y", "0 * x", data), "is zero"),
        (lambda data: ci.ratio("y", "x", data, vcov="classical"), "classical"),
        (lambda data: ci.sample_size(margin=0.1), "needs sd="),
        (lambda data: ci.sample_size(margin=3, p=0.5), "pass 0.03"),
        (lambda data: ci.sample_size(margin=1e-12, sd=1), "more than"),
    ],
)
def test_scalar_estimators_reject_invalid_input(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)


@pytest.mark.parametrize(("probability", "log_weight_sd"), [(0.01, 1.0), (0.03, 1.5), (0.1, 1.0)])
def test_weighted_rare_event_interval_has_nominal_coverage(probability, log_weight_sd):
    rng = np.random.default_rng(1)
    replication_ids = np.arange(4000).repeat(150)
    weights = rng.lognormal(0, log_weight_sd, len(replication_ids))
    with suppress_inference_warnings():
        actual = ci.proportion(rng.random(len(replication_ids)) < probability, weights=weights, by=replication_ids)
    coverage = np.mean((actual.lower <= probability) & (probability <= actual.upper))
    assert 0.93 < coverage < 0.985, coverage


def test_oversampled_event_interval_matches_wald_width():
    event = np.arange(1000) < 500
    actual = ci.proportion(event, weights=np.where(event, 1, 1000.0))
    assert_close(actual.upper - actual.lower, 2 * 1.96 * actual.std_error, 0.01)


@pytest.mark.parametrize("successes", [999, 1000])
@pytest.mark.parametrize("n", [10**9, 10**12])
def test_exact_proportion_approaches_poisson_limits(successes, n):
    result = ci.proportion(successes=successes, n=n, method="exact")
    assert_close([result.lower, result.upper], stats.gamma.ppf([0.025, 0.975], [successes, successes + 1]) / n, 1e-6)
