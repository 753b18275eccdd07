"""Quantiles and quantile regression, against linear programming and the binomial distribution."""

import pickle

import numpy as np
import pytest
from scipy import sparse, stats
from scipy.optimize import linprog
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies


def compute_pinball_loss(residuals, q, weights):
    return (weights * residuals * (q - (residuals < 0))).sum()


@pytest.mark.parametrize("n", [60, 700, 6000])
@pytest.mark.parametrize("kind", ["smooth", "heavy tails", "ties", "rare level", "mostly zeros", "two modes"])
@pytest.mark.parametrize("q", [0.2, 0.5, 0.85])
def test_quantreg_solution_is_vertex_with_minimum_loss(n, kind, q):
    rng = np.random.default_rng(n)
    x = np.c_[np.ones(n), rng.lognormal(size=n), rng.normal(size=n)]
    weights = rng.uniform(0.1, 2, n)
    y = x.sum(axis=1) + x[:, 1] * rng.standard_t(0.7 if kind == "heavy tails" else 5, n)
    if kind == "ties":
        x = x.round()
        y = y.round()
        weights = np.ones(n)
    if kind == "rare level":
        x[:, 2] = np.arange(n) % (n // 4) == 1
    if kind == "mostly zeros":
        y = np.where(rng.random(n) < 0.6, 0.0, np.abs(y))
    if kind == "two modes":
        y = y + 500 * (np.arange(n) % 2)
        weights = np.ones(n)
    minimum_loss = -linprog(
        -y, A_eq=sparse.csr_array(x.T), b_eq=np.zeros(3), bounds=np.c_[(q - 1) * weights, q * weights]
    ).fun
    with suppress_inference_warnings():
        residuals = y - x @ ci.quantreg(y, x[:, 1:], q, weights=weights).estimate
    assert_close(compute_pinball_loss(residuals, q, weights), minimum_loss, 1e-11)
    assert np.linalg.matrix_rank(x[np.abs(residuals) < 1e-10]) == 3


@pytest.mark.parametrize("q", [0.5, 0.95])
@pytest.mark.parametrize("options", [{}, {"weights": "w", "counts": "k"}, {"by": "arm"}])
def test_portnoy_koenker_preprocessing_matches_full_solve(q, options, blocks):
    data = make_sample_data(5000)
    data.loc[::7, "z"] = np.nan
    with force_strategies(quantile_solver="preprocessed"):
        preprocessed = ci.quantreg("y ~ x + z", data, q, **options)
    with force_strategies(quantile_solver="direct"):
        assert_results_equal(preprocessed, ci.quantreg("y ~ x + z", data, q, **options), 1e-7)


@pytest.mark.parametrize("seed", [1, 2])
def test_median_regression_minimizes_loss_at_boundary_of_zero_mass(seed):
    rng = np.random.default_rng(seed)
    probabilities = np.geomspace(1, 2e-4, 20)
    level = rng.choice(20, 100_000, p=probabilities / probabilities.sum())
    rng.normal(size=len(level) * (seed - 1))
    y = np.where(rng.random(len(level)) < 0.5, 0, rng.lognormal(level / 9, 2))
    with suppress_inference_warnings():
        fit = ci.quantreg("y ~ C(level)", {"y": y, "level": level}, density="Powell")
    medians = np.array([np.median(y[level == level_index]) for level_index in range(20)])
    assert_close(
        compute_pinball_loss(y - (fit.estimate[0] + np.r_[0, fit.estimate[1:]])[level], 0.5, 1),
        compute_pinball_loss(y - medians[level], 0.5, 1),
        1e-12,
    )


def test_high_leverage_row_on_both_adjacent_quantile_fits_has_no_density():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=(400, 2)), [[3e7, 0]]]
    noise = rng.normal(size=401)
    for slope in np.linspace(0, 30, 12):
        with pytest.warns(ci.InferenceWarning, match="No standard error for 'x0'"):
            ci.quantreg(slope * x[:, 0] + noise, x, density="Hendricks-Koenker")


@pytest.mark.parametrize("n", [300, 9000])
@pytest.mark.parametrize("outlier", [1e18, 9.97e36, 1e90])
def test_quantreg_is_invariant_to_outlier_magnitude(n, outlier):
    data = make_sample_data(n)
    expected, actual = (
        ci.quantreg("y ~ z", data.assign(y=data.y.mask(data.index == 10, value)), density="Hendricks-Koenker")
        for value in (99, outlier)
    )
    assert_results_equal(actual, expected, 1e-6)


def test_clustered_median_with_ties_is_sign_equivariant():
    rng = np.random.default_rng(3)
    clusters = np.arange(1000) // 50
    for _ in range(20):
        y = np.where(rng.normal(size=20)[clusters] < 0.06, -1.0, rng.normal(size=1000) > 1.3)
        with suppress_inference_warnings():
            original = ci.median(y, cluster=clusters)
            negated = ci.median(-y, cluster=clusters)
        assert_close([original.lower, original.upper], [-negated.upper, -negated.lower], atol=1e-9)


def test_multiple_quantiles_are_groups_with_shared_rows():
    data = make_sample_data(4000)
    fit = ci.quantreg("y ~ z", data, [0.25, 0.5], by="arm")
    assert fit.n == 4000
    assert list(fit.to_frame())[:3] == ["arm", "q", "term"]
    expected = ci.quantreg("y ~ z", data[data.arm == "old"], 0.25)
    assert_results_equal(fit["old", 0.25], expected)
    assert_results_equal(fit["old", 0.25].predict(data[:2]), expected.predict(data[:2]))
    assert_close(fit["old", 0.25].residuals(), expected.residuals(), atol=1e-9)
    for result in (ci.quantreg("y ~ 1", data, [0.25, 0.5], counts="k"), ci.quantile("y", data, [0.25, 0.5])):
        assert_close(result.covariance[0, 1] / result.std_error.prod(), 0.125 / np.sqrt(0.1875 * 0.25), 0.01)
    with pytest.raises(ci.InferenceError, match="Pick a quantile"):
        fit.predict(data)


def test_quantreg_notes_few_tail_rows():
    rng = np.random.default_rng(0)
    fit = ci.quantreg("y ~ x", {"x": rng.lognormal(size=50), "y": rng.normal(size=50)}, [0.5, 0.9])
    assert not fit[0.5].notes
    assert "rows in the tail" in fit[0.9].notes[0]


def test_ties_at_quantile_give_nan_standard_errors():
    data = make_sample_data(400)
    with pytest.warns(ci.InferenceWarning):
        assert np.isnan(ci.quantreg("k ~ arm", data).std_error).all()
    with pytest.warns(ci.InferenceWarning, match="'solo'"):
        fit = ci.quantreg("y ~ z + solo", data.assign(solo=data.index == 0))
    assert np.isnan(fit.std_error).tolist() == [False, False, True]


@pytest.mark.parametrize("q", [0.03, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("n", [1, 7, 40, 5000])
@pytest.mark.parametrize(("side", "alternative"), [("both", "two-sided"), ("lower", "greater"), ("upper", "less")])
def test_exact_interval_matches_scipy(q, n, side, alternative):
    x = np.random.default_rng(n).normal(size=n)
    result = ci.quantile(x, q=q, method="exact", side=side)
    expected = stats.quantile_test(x, p=q, alternative=alternative)
    lower, upper = expected.confidence_interval()
    assert (result.lower, result.upper) == (-np.inf if np.isnan(lower) else lower, np.inf if np.isnan(upper) else upper)
    assert_close(result.estimate, np.quantile(x, q))


def test_median_interval_matches_hettmansperger_sheather():
    x = np.sort(np.random.default_rng(0).normal(size=25))
    outer_coverage, inner_coverage = 1 - 2 * stats.binom.cdf([7, 8], 25, 0.5)
    fraction = (outer_coverage - 0.95) / (outer_coverage - inner_coverage)
    weight = 17 * fraction / (8 + 9 * fraction)
    result = ci.median(x)
    assert_close([result.lower, result.upper], [x[7] + weight * (x[8] - x[7]), x[17] + weight * (x[16] - x[17])])
    assert_close(ci.median(x, null=result.lower).p_value, 0.05, 1e-7)


@pytest.mark.parametrize("options", [{}, {"method": "exact"}, {"cluster": "g"}, {"weights": "w"}])
def test_quantile_counts_and_groups_match_expanded_and_subset_data(options):
    data = make_sample_data(300, 40)
    assert_results_equal(
        ci.quantile("y", data, 0.7, counts="k", **options),
        ci.quantile("y", data.loc[data.index.repeat(data.k)], 0.7, **options),
    )
    assert_results_equal(
        ci.quantile("y", data, [0.3, 0.7], by="arm", **options)["old", 0.7],
        ci.quantile("y", data[data.arm == "old"], 0.7, **options),
    )


def test_duplicate_rows_within_cluster_leave_interval_unchanged():
    x = np.random.default_rng(0).normal(size=2000)
    original = ci.median(x)
    duplicated = ci.median(x.repeat(5), cluster=np.arange(10_000) // 5)
    assert_close(
        [duplicated.lower, duplicated.upper], [original.lower, original.upper], atol=0.02 * original.std_error + 1e-3
    )


def test_pickle_stores_only_order_statistics_near_quantile():
    x = np.random.default_rng(0).normal(size=300_000)
    serialized = pickle.dumps(ci.median(x))
    assert len(serialized) < x.nbytes / 10
    assert_results_equal(pickle.loads(serialized).confint(0.999, "exact"), ci.median(x, level=0.999, method="exact"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.quantile("y", data, 95), "between 0 and 1"),
        (lambda data: ci.quantile("y", data, [0.5, 0.5]), "all different"),
        (lambda data: ci.median("y", data, "exact", cluster="g"), "cluster="),
        (lambda data: ci.quantreg("y ~ x", data, 0.99), "in the tail"),
        (lambda data: ci.quantreg("y ~ x", data, vcov="classical"), "classical"),
        (lambda data: ci.quantreg("I(2 * x) ~ x", data), "fitted exactly"),
    ],
)
def test_quantile_estimators_reject_invalid_input(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)


@pytest.mark.parametrize("options", [{"vcov": "CR1", "cluster": "t"}, {"vcov": "HAC", "time": "t", "lags": 0}])
@pytest.mark.parametrize("period_count", [2, 10])
def test_term_determined_by_one_period_has_nan_error_despite_nonzero_score(period_count, options):
    time = np.arange(900) % period_count
    data = {"y": np.random.default_rng(0).normal(size=900), "t": time, "one": (time == 0) * 1.0}
    with pytest.warns(ci.InferenceWarning, match="determines it"):
        fit = ci.quantreg("y ~ 0 + one + I(1 - one)", data, 0.3, **options)
    assert np.isnan(fit.std_error).tolist() == [True, period_count == 2]


@pytest.mark.parametrize("q", [0.01, 0.024, 0.03])
def test_clustered_interval_within_boundary_tie_equals_tied_value(q):
    rng = np.random.default_rng(0)
    x = rng.poisson(3, 30_000)
    clusters = rng.integers(50, size=30_000)
    for result in (ci.quantile(x, q=q, cluster=clusters), ci.quantile(-x, q=1 - q, cluster=clusters)):
        assert (result.lower, result.upper) == (0, 0)
