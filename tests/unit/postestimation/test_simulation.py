"""Simulation matches refitting on the same samples and exactly known coverage."""

import pickle
import sys

import matplotlib
import numpy as np
import pytest
from estimator_cases import ESTIMATORS
from scipy import stats
from support import assert_close, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.progress import iterate_with_progress
from confint._src.resampling import batching
from confint._src.resampling.bootstrap_plans import StratifiedPlan, build_population

matplotlib.use("agg")
POPULATION = make_sample_data(3000, 600)
MEAN_ESTIMATORS = {
    "z": lambda data, **options: ci.mean("y", data, "z", side="lower", **options),
    "bernstein": lambda data, **options: ci.mean("y", data, "bernstein", bounds=(-99, 99), **options),
    "skew": lambda data, **options: ci.mean("x", data, "skew", level=0.9, **options),
}


@pytest.mark.parametrize(
    ("name", "cluster"),
    [*((name, cluster) for name in ESTIMATORS for cluster in (None, "g")), *((name, None) for name in MEAN_ESTIMATORS)],
)
def test_replications_match_refitting_on_same_samples(name, cluster):
    estimator = (ESTIMATORS | MEAN_ESTIMATORS)[name]
    n = 25 if cluster else 90
    simulation = estimator(POPULATION, cluster=cluster).simulate(n, 30, seed=1)
    population = build_population(np.arange(3000), cluster and POPULATION.g.to_numpy())
    plan = StratifiedPlan.from_population(population, 30, batching.derive_seed(1), draw_count=n)
    for index in (0, 29):
        resample = plan.draw_rows(range(index, index + 1))
        with suppress_inference_warnings():
            expected = estimator(POPULATION.iloc[resample.row_indices].assign(g=resample.draw_indices), cluster=cluster)
        assert_close(
            [simulation.estimates[index], simulation.lower[index], simulation.upper[index]],
            [expected.estimate, expected.lower, expected.upper],
            1e-5,
        )


def test_coverage_matches_exact_binomial_coverage():
    simulation = ci.proportion(successes=100_000, n=1_000_000).simulate(30, 20_000, 1, method=["wald", "exact"])
    for method in ("wald", "exact"):
        with suppress_inference_warnings():
            intervals = [ci.proportion(successes=success_count, n=30, method=method) for success_count in range(31)]
        probabilities = stats.binom.pmf(np.arange(31), 30, 0.1)
        method_result = simulation[method]
        assert_close(method_result.below, probabilities @ [interval.upper < 0.1 for interval in intervals], atol=0.01)
        assert_close(
            method_result.coverage,
            probabilities @ [interval.lower <= 0.1 <= interval.upper for interval in intervals],
            atol=4 * method_result.coverage_error,
        )
        assert_close(
            [method_result.sd, method_result.width],
            [0.003**0.5, probabilities @ [interval.upper - interval.lower for interval in intervals]],
            0.02,
        )
        assert isinstance(method_result.bias, float)


def test_covariance_types_share_replications():
    fit = ci.ols("y ~ x", POPULATION, cluster="g")
    simulation = fit.simulate(20, 500, 1, vcov=["classical", "CR1", "calibrated"])
    assert list(simulation.to_frame())[:2] == ["vcov", "term"]
    assert_close(simulation["CR1"].lower, fit.with_vcov("CR1").simulate(20, 500, 1).lower)
    assert simulation["classical"]["Intercept"].coverage < simulation["calibrated"]["Intercept"].coverage
    assert str(pickle.loads(pickle.dumps(simulation))) == str(simulation)


def test_simulate_supports_groups_and_warns_on_small_population(sample_data):
    with pytest.warns(ci.InferenceWarning, match="flatter"):
        simulation = ci.mean("y", sample_data, by="arm").simulate(10, 4000, 1)
    assert_close(simulation.sd, sample_data.groupby("arm").y.std(ddof=0) / 10**0.5, 0.05)
    group_simulation = ci.mean("y", POPULATION, by="arm")["old"].simulate(10, 99, 1)
    assert_close(group_simulation.lower, ci.mean("y", POPULATION[POPULATION.arm == "old"]).simulate(10, 99, 1).lower)


@pytest.mark.parametrize("estimator", [ci.mean, lambda x: ci.mean(x, method="skew")])
def test_failed_replications_are_counted(estimator):
    with pytest.warns(ci.InferenceWarning, match="gave no interval"):
        simulation = estimator(np.arange(1000) < 100).simulate(5, 2000, 1)
    assert simulation.failed == np.isnan(simulation.lower).sum()
    assert_close(simulation.failed / 2000, 0.9**5, 0.06)


def test_simulate_accepts_custom_estimator_and_generator():
    def generate_data(rng):
        return rng.normal(3, 1, 4)

    simulation = ci.simulate(
        {"t": ci.mean, "z": lambda x: ci.mean(x, method="z")}, generate_data, truth=3, universes=1500, seed=1
    )
    assert_close(simulation.coverage, [0.95, 2 * stats.t.cdf(1.96, 3) - 1], atol=0.03)
    assert_close(simulation["t"].estimates[:9], ci.simulate(ci.mean, generate_data, 3, 9, 1).estimates)
    slopes = ci.simulate(
        lambda data: ci.ols("y ~ x", data),
        lambda rng: {"x": generate_data(rng), "y": generate_data(rng)},
        {"x": 0},
        50,
        1,
    )
    assert (slopes.terms, slopes.lower.shape) == (("x",), (50, 1))


def test_compared_estimators_align_by_term_and_keep_groups():
    def generate_data(rng):
        return make_sample_data(seed=rng.integers(2**30))

    simulation = ci.simulate(
        {"a": lambda data: ci.ols("y ~ x + z", data), "b": lambda data: ci.ols("y ~ z + x", data)},
        generate_data,
        [1, 0.5, -1],
        20,
        1,
    )
    assert_close(simulation["a"].lower, simulation["b"].lower)
    grouped = ci.simulate(lambda data: ci.mean("z", data, by="arm"), generate_data, [0, 0], 20, 1)
    assert_close(grouped["old"].estimates, grouped.estimates[:, 1])
    fit = ci.ols("y ~ x", POPULATION, vcov="HC2", df="satterthwaite")
    assert_close(fit.simulate(20, 20, 1, vcov="HC2").lower, fit.simulate(20, 20, 1).lower)


@pytest.mark.parametrize("estimator", [ESTIMATORS["proportion"], ESTIMATORS["ols"], MEAN_ESTIMATORS["z"]])
def test_plot_marks_non_covering_intervals(estimator):
    simulation = estimator(POPULATION).simulate(40, 300, 1)
    last_term = simulation[simulation.terms[-1]]
    _, intervals = simulation.plot()
    excludes_truth = (last_term.lower[:100] > last_term.truth) | (last_term.upper[:100] < last_term.truth)
    assert len(intervals.collections[1].get_segments()) == excludes_truth.sum() > 0
    matplotlib.pyplot.close("all")


def test_progress_bar_is_shown_only_on_terminal(monkeypatch, capsys):
    clock = iter(range(0, 999, 2))
    monkeypatch.setattr("confint._src.base.progress.time", type("Clock", (), {"monotonic": clock.__next__}))
    assert (list(iterate_with_progress(range(3), 3)), capsys.readouterr().err) == ([0, 1, 2], "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert list(iterate_with_progress(range(3), 3)) == [0, 1, 2]
    assert "%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.mean("y", data).simulate(500, 10**10), "limit"),
        (lambda data: ci.mean("y", data).simulate(10**11, 2), "limit"),
        (lambda data: ci.mean("y", data).simulate(2.5), "must be an integer"),
        (lambda data: ci.ols("y ~ x", data).simulate(2, 9), "No replication.*2 rows cannot"),
        (lambda data: ci.mean("y", data).simulate(9, vcov="CR1"), "needs cluster"),
        (lambda data: ci.mean("y", data).simulate(9, method=["t", "hoeffding"]), "needs bounds"),
        (lambda data: ci.simulate(np.mean, lambda rng: rng.random(9), 0.5), "result of confint"),
        (lambda data: ci.simulate(ci.mean, lambda rng: [1, 1], 0.5), "first 200"),
        (lambda data: ci.simulate(ci.mean, lambda rng: rng.random(9), [1, 2]), "one for each"),
        (lambda data: ci.simulate(ci.mean, lambda rng: rng.random(9), {"m": 1}), "not one of the terms"),
    ],
)
def test_simulate_rejects_invalid_input(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)
