"""Bootstrap fast paths against refitting on the same draws, interval methods against SciPy, and errors."""

import itertools
import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from estimator_cases import ESTIMATORS
from scipy import stats
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.kernels.random_draws import draw_wild_weights
from confint._src.resampling import batching, compiled, wild
from confint._src.resampling.bootstrap_plans import (
    GroupwisePlan,
    MultinomialPlan,
    StratifiedPlan,
    build_population,
)
from confint._src.resampling.units import RowUnits

VALUES = np.random.default_rng(3).lognormal(sigma=0.6, size=80)


def get_replicates(result):
    return result._table.interval_factory.values


def draw_indices(size, resample_count, resample_size=None, seed=5):
    plan = StratifiedPlan.from_population(build_population(np.arange(size)), resample_count, seed, resample_size)
    return plan.draw_units(range(resample_count))


def test_indices_are_uniform_and_streams_independent():
    indices = draw_indices(7, 2000, 501)
    assert stats.chisquare(np.bincount(indices.ravel())).pvalue > 1e-3
    for first, second in [
        (indices[:-1], indices[1:]),
        (indices[:, :-1], indices[:, 1:]),
        (indices[:-1, 2:], indices[1:, :-2]),
        (indices, draw_indices(7, 2000, 501, 6)),
    ]:
        assert stats.chisquare(np.bincount((7 * first + second).ravel())).pvalue > 1e-3


def test_indices_have_no_modulo_bias():
    """Without rejection, every third of 3·2³⁰ values would be twice as likely as the others."""
    plan = StratifiedPlan(RowUnits(np.zeros(0, int)), 1, 1, np.array([3 * 2**30]), np.array([30_000]))
    assert stats.chisquare(np.bincount(plan.draw_units(range(1))[0] % 3)).pvalue > 1e-3


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
@pytest.mark.parametrize("statistic", [np.mean, np.var, partial(np.std, ddof=1)])
@pytest.mark.parametrize("size", [80, 1301])
def test_compiled_moments_match_python_function(statistic, method, size):
    values = 1e3 + np.resize(VALUES, size)
    assert_results_equal(
        ci.bootstrap(statistic, values, method, 999, 1),
        ci.bootstrap(lambda sample_values: statistic(sample_values), values, method, 999, 1),
        1e-9,
    )


@pytest.mark.parametrize("take", [2_500, 9_001])
def test_large_resample_moments_have_exact_distribution(take):
    """All ones are in the last chunks, so the result depends on the allocation of draws to chunks."""
    values = (np.arange(9_001) >= 7_000) * 1.0
    means, sums_of_squares = compiled.draw_resample_moments(values, 1, take, 20_000)
    assert_close(sums_of_squares, take * means * (1 - means), 1e-10)
    edges = stats.binom.ppf(np.linspace(0, 1, 21), take, values.mean())
    actual = np.histogram(means * take, edges + 0.5)[0]
    probabilities = np.diff(stats.binom.cdf(edges, take, values.mean()))
    assert stats.chisquare(actual, 20_000 * probabilities).pvalue > 1e-3


def test_indices_within_chunk_are_uniform():
    values = np.arange(3 * 2048) % 2048 * 1.0
    means, sums_of_squares = compiled.draw_resample_moments(values, 2, len(values), 5_000)
    assert stats.kstest(means, stats.norm(values.mean(), values.std() / len(values) ** 0.5).cdf).pvalue > 1e-3
    assert_close(sums_of_squares.mean() / (len(values) - 1), values.var(), 1e-3)


def test_vectorized_statistic_matches_scalar_statistic():
    assert_results_equal(
        ci.bootstrap(stats.sem, VALUES, resamples=199, seed=1),
        ci.bootstrap(lambda sample_values: stats.sem(sample_values), VALUES, resamples=199, seed=1),
    )
    axis_ignored = ci.bootstrap(lambda sample_values, axis=None: sample_values.mean(), VALUES, resamples=199, seed=1)
    assert_results_equal(axis_ignored, ci.bootstrap(np.mean, VALUES, resamples=199, seed=1))


@pytest.mark.parametrize("statistic", [np.median, partial(np.quantile, q=0.3), partial(np.percentile, q=90)])
def test_quantile_replicates_have_exact_distribution(statistic):
    observations = np.array([1.0, 2, 4, 8, 16, 32])
    values, counts = np.unique(
        statistic(observations[list(itertools.product(range(6), repeat=6))], axis=1).round(9), return_counts=True
    )
    plan = StratifiedPlan.from_population(build_population(np.arange(6)), 400_000, 1)
    source = compiled.match_compiled_source(statistic)(None, observations)
    actual = source.draw_quantiles(plan).round(9)
    assert stats.chisquare([(actual == value).sum() for value in values], counts / counts.sum() * 400_000).pvalue > 1e-3


@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_intervals_match_scipy_on_same_replicates(method):
    actual = ci.bootstrap(np.std, VALUES, method, 50_000, 1)
    bootstrap_result = type("Result", (), {"bootstrap_distribution": get_replicates(actual)[:, 0]})
    expected = stats.bootstrap((VALUES,), np.std, method=method, n_resamples=0, bootstrap_result=bootstrap_result)
    assert_close(
        [actual.lower, actual.upper, actual.std_error], [*expected.confidence_interval, expected.standard_error], 1e-3
    )
    assert_close(ci.bootstrap(np.std, VALUES, method, 50_000, 1, null=actual.upper).p_value, 0.05, 1e-6)


def test_grouped_jackknife_estimates_acceleration():
    values = np.random.default_rng(0).lognormal(size=20_000)
    actual = ci.bootstrap(
        np.mean, values, resamples=99, seed=1
    )._table.interval_factory.jackknife.compute_acceleration()
    assert_close(actual, stats.skew(values) / 6 / 20_000**0.5, atol=0.003)


def test_studentized_interval_matches_definition():
    resamples = VALUES[draw_indices(80, 999, seed=batching.derive_seed(1))]
    pivots = np.sort((resamples.mean(axis=1) - VALUES.mean()) / stats.sem(resamples, axis=1))
    for actual in (
        ci.bootstrap(np.mean, VALUES, "studentized", 999, 1),
        ci.bootstrap(ci.mean, VALUES, "studentized", 999, 1),
        ci.mean(VALUES).bootstrap("pairs", "studentized", 999, 1),
    ):
        assert_close([actual.lower, actual.upper], VALUES.mean() - stats.sem(VALUES) * pivots[[974, 24]])
    with suppress_inference_warnings():
        assert_results_equal(
            ci.bootstrap(lambda sample_values: sample_values.mean(), VALUES[:20], "studentized", 99, 1),
            ci.bootstrap(np.mean, VALUES[:20], "studentized", 99, 1),
        )


@pytest.mark.parametrize(
    "options", [{}, {"cluster": "g", "weights": "w"}, {"by": "side"}, {"by": "side", "cluster": "g"}, {"counts": "k"}]
)
@pytest.mark.parametrize("estimator", ESTIMATORS.values(), ids=ESTIMATORS)
def test_pairs_bootstrap_matches_refit(estimator, options):
    data = make_sample_data(240, 40).assign(side=np.arange(240) % 2)
    data.loc[0, "y"] = data.loc[0, "b"] = data.loc[0, "k"] = data.loc[0, "arm"] = None
    with suppress_inference_warnings():
        actual = get_replicates(estimator(data, **options).bootstrap(method="percentile", resamples=39, seed=1))
    data = data.dropna()
    clusters = data.g.to_numpy() if "cluster" in options else None
    counts = data.k.to_numpy() if "counts" in options else None
    strata = data.side.to_numpy() if options == {"by": "side"} else None
    plan_type = GroupwisePlan if counts is None else MultinomialPlan
    plan = plan_type.from_population(
        build_population(np.arange(239), clusters, strata, counts), 39, batching.derive_seed(1)
    )
    for resample_index in (0, 38):
        resample = plan.draw_rows(range(resample_index, resample_index + 1))
        rows = data.iloc[resample.row_indices].assign(times=resample.counts if counts is not None else 1)
        with suppress_inference_warnings():
            assert_close(actual[resample_index], estimator(rows, **options | {"counts": "times"}).estimate, 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"by": "side", "weights": "w"},
        {"by": "side", "cluster": "g", "counts": "k"},
        {"counts": "k", "weights": "w"},
        {"cluster": ["g", "c"]},
        {"time": "t"},
    ],
)
@pytest.mark.parametrize("estimator", ["quantile", "ratio", "ols"])
def test_reweighting_matches_refit(estimator, options):
    data = make_sample_data(1400, 40).assign(
        side=np.arange(1400) % 2, t=np.arange(1400) // 3, y=lambda frame: frame.y.round(2)
    )
    data.loc[3, "y"] = None
    with suppress_inference_warnings():
        fit = ESTIMATORS[estimator](data, **options)
        with force_strategies(replicate_algorithm="reweighting"):
            reweighted = fit.bootstrap(method="bca", resamples=99, seed=1)
        with force_strategies(replicate_algorithm="refitting"):
            refitted = fit.bootstrap(method="bca", resamples=99, seed=1)
    np.testing.assert_allclose(get_replicates(reweighted), get_replicates(refitted), 1e-9)
    assert_results_equal(reweighted, refitted)


def test_bca_of_fit_matches_bca_of_function(sample_data):
    def compute_slope(rows):
        return np.polyfit(rows.x, rows.y, 1)[0]

    for cluster in (None, "g"):
        assert_results_equal(
            ci.ols("y ~ x", sample_data, cluster=cluster)["x"].bootstrap(resamples=499, seed=2),
            ci.bootstrap(compute_slope, sample_data, resamples=499, seed=2, cluster=cluster),
        )


def test_resamples_preserve_basis_and_reference_level(sample_data):
    scaled, unscaled = (
        ci.ols(f"y ~ {term}", sample_data).bootstrap(resamples=99, seed=1) for term in ("scale(x)", "x")
    )
    assert_close(scaled.std_error[1], unscaled.std_error[1] * sample_data.x.std())
    sample_data["c"] = sample_data.c.mask(sample_data.index < 2, "a rare reference")
    with pytest.warns(ci.InferenceWarning, match=r"gave no value.*'c\[T.east\]'"):
        values = get_replicates(ci.ols("y ~ x + c", sample_data).bootstrap(resamples=199, seed=1))
    lacks_reference = ~(draw_indices(60, 199, seed=batching.derive_seed(1)) < 2).any(axis=1)
    assert (np.isnan(values) == np.outer(lacks_reference, [1, 0, 1, 1, 1])).all()


@pytest.mark.parametrize("clusters", [8, 25, None])
def test_wild_bootstrap_matches_refit_under_null(clusters):
    data = make_sample_data(90, clusters or 9)
    cluster_codes = data.g.to_numpy() if clusters else np.arange(90)
    x = np.c_[np.ones(90), data.z, data.x]
    y = data.y.to_numpy()
    signs = np.empty((299, cluster_codes.max() + 1))
    draw_wild_weights(
        batching.derive_seed(1),
        0,
        np.arange(cluster_codes.max() + 1),
        wild.WEBB if clusters == 8 else wild.RADEMACHER,
        signs,
    )
    loadings = np.linalg.pinv(x)[2]

    def compute_t_statistic(outcome, null):
        beta = np.linalg.lstsq(x, outcome)[0]
        return (beta[2] - null) / np.linalg.norm(np.bincount(cluster_codes, loadings * (outcome - x @ beta)))

    def compute_p_value(null):
        fitted = x[:, :2] @ np.linalg.lstsq(x[:, :2], y - null * x[:, 2])[0] + null * x[:, 2]
        return (
            1
            + sum(
                abs(compute_t_statistic(fitted + weights[cluster_codes] * (y - fitted), null))
                >= abs(compute_t_statistic(y, null))
                for weights in signs
            )
        ) / 300

    actual = ci.ols("y ~ z + x", data, cluster=clusters and "g", null=0.3)["x"].bootstrap("wild", resamples=299, seed=1)
    assert_close(actual.p_value, compute_p_value(0.3))
    assert ("Webb" in actual.method) == (clusters == 8)
    for limit, outward_step in ((actual.lower, -1e-6), (actual.upper, 1e-6)):
        assert compute_p_value(limit + outward_step) <= 0.05 + 1e-12 < compute_p_value(limit - outward_step)
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    assert_close(get_replicates(actual)[:, 0], actual.estimate + signs[:, cluster_codes] * residuals @ loadings)


@pytest.mark.parametrize("name", ["mean", "proportion", "ratio", "logit", "huber", "quantreg", "nls"])
def test_wild_bootstrap_std_error_matches_sandwich(name):
    fit = ESTIMATORS[name](make_sample_data(400, 80), cluster="g", vcov="CR0")
    assert_close(fit.bootstrap("wild", "percentile", 4999, 1).std_error, fit.std_error, 0.05)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: {name: frame[name].to_numpy() for name in frame},
    ],
)
def test_resamples_preserve_data_type_and_structure(sample_data, convert):
    data = convert(sample_data.assign(row=sample_data.index, layer=sample_data.g % 2))
    sizes = sample_data.g.value_counts()

    def compute_cluster_statistics(rows):
        assert type(rows) is type(data)
        assert (pd.Series(np.asarray(rows["g"])).value_counts() % sizes).fillna(0).eq(0).all()
        return {"mean": np.mean(np.asarray(rows["y"])), "sd": np.std(np.asarray(rows["y"]))}

    def compute_structure_statistics(rows):
        return [
            np.mean(np.asarray(rows["c"]) == "east"),
            np.mean(np.diff(np.asarray(rows["row"]).reshape(-1, 6)) % 60 == 1),
        ]

    actual = ci.bootstrap(compute_cluster_statistics, data, resamples=49, seed=1, cluster="g", strata="layer")
    assert actual.terms == ("mean", "sd")
    assert np.isfinite(get_replicates(actual)).all()
    with suppress_inference_warnings():
        assert (
            get_replicates(ci.bootstrap(compute_structure_statistics, data, "basic", 49, strata="c"))[:, 0] == 1 / 3
        ).all()
        assert (get_replicates(ci.bootstrap(compute_structure_statistics, data, "basic", 49, block=6))[:, 1] == 1).all()


def test_bootstrap_has_no_side_effects_and_ignores_thread_count(monkeypatch):
    def compute_trimmed_mean_in_place(values):
        values.sort()
        return values[10:-10].mean()

    observations = np.r_[VALUES, np.nan]
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    replicate_bytes = set()
    assert "1 dropped" in str(ci.bootstrap(compute_trimmed_mean_in_place, observations, resamples=99))
    assert (observations[:-1] == VALUES).all()
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
    data = make_sample_data(9000)
    for thread_count in "13":
        monkeypatch.setenv("CONFINT_THREADS", thread_count)
        results = [ci.bootstrap(np.mean, data.y, seed=1), ci.ols("y ~ x", data).bootstrap(resamples=299, seed=1)]
        replicate_bytes.add(b"".join(get_replicates(result).tobytes() for result in results))
    assert len(replicate_bytes) == 1


def test_studentized_interval_is_valid_for_sorted_rows():
    values = np.sort(np.random.default_rng(0).normal(size=200))
    actual = ci.bootstrap(lambda sample_values: sample_values.mean(), values, "studentized", 199, 1)
    assert_close(actual.upper - actual.lower, 4 * stats.sem(values), 0.4)


def test_grouped_bootstrap_has_per_group_acceleration_and_finite_replicates():
    values = np.r_[1.0, 3, np.zeros(10)]
    single_group, many_groups = (
        ci.mean(np.tile(values, group_count), by=np.arange(12 * group_count) // 12).bootstrap(resamples=99, seed=1)
        for group_count in (1, 60)
    )
    assert_close(
        many_groups._table.interval_factory.jackknife.compute_acceleration(),
        single_group._table.interval_factory.jackknife.compute_acceleration()[0],
    )
    assert np.isfinite(get_replicates(many_groups)).all()
    assert any("12 independent units" in note for note in many_groups.notes)


def test_vector_types_and_proportion_bounds():
    for vector in ([*VALUES, None], pl.Series([*VALUES, None]), pd.Series([*VALUES, None])):
        assert_results_equal(
            ci.bootstrap(np.std, vector, resamples=99, seed=1), ci.bootstrap(np.std, VALUES, resamples=99, seed=1)
        )
    assert (
        ci.bootstrap(
            lambda sample_values: np.mean([len(item) for item in sample_values]),
            [[1], [1, 2], [3, 4, 5]] * 20,
            resamples=99,
        ).estimate
        == 2
    )
    assert ci.proportion(np.arange(30) < 2).bootstrap(method="basic", seed=1).lower == 0
    assert np.isnan(ci.proportion(np.zeros(40, bool)).bootstrap("wild").upper)


def test_small_strata_do_not_bias_std_error():
    actual = ci.bootstrap(np.mean, VALUES, resamples=4999, seed=1, strata=np.arange(80) // 2)
    assert_close(actual.std_error, np.sqrt((np.diff(VALUES.reshape(40, 2)) ** 2).sum()) / 80, 0.04)


def test_shifted_bootstrap_distribution_warns(sample_data):
    with pytest.warns(ci.InferenceWarning, match="one side of the estimate"):
        ci.bootstrap(lambda rows: rows.x.nunique(), sample_data, "percentile", 99, 1)


def test_failed_resamples_are_counted():
    def compute_mean_or_raise(values):
        if (values == VALUES[0]).sum() > 2:
            raise ZeroDivisionError("too many")
        return values.mean()

    failure_count = ((draw_indices(80, 999, seed=batching.derive_seed(1)) == 0).sum(axis=1) > 2).sum()
    with pytest.warns(ci.InferenceWarning, match=f"{failure_count} of 999.*ZeroDivisionError: too many"):
        assert np.isfinite(ci.bootstrap(compute_mean_or_raise, VALUES, resamples=999, seed=1).lower)


@pytest.mark.parametrize("method", ["percentile", "basic", "bca", "studentized"])
@pytest.mark.parametrize("statistic", [np.median, lambda sample_values: np.median(sample_values)])
@pytest.mark.parametrize("ones", [5, 17])
def test_ties_produce_note(method, statistic, ones):
    method = "bca" if (method, statistic) == ("studentized", np.median) else method  # this combination raises
    with suppress_inference_warnings():
        actual = ci.bootstrap(statistic, np.arange(40.0) // (40 - ones), method, 99, 1)
    assert actual.notes


def test_bootstrap_result_supports_standard_methods(sample_data):
    actual = ci.ols("y ~ x", sample_data, by="arm").bootstrap(resamples=499, seed=1)
    assert (actual.n, actual["old"].n, actual["old"].terms) == (60, 30, ("Intercept", "x"))
    assert_close(actual.covariance, np.cov(get_replicates(actual).T))
    assert_results_equal(
        pickle.loads(pickle.dumps(actual)).confint(0.9, "basic"),
        ci.ols("y ~ x", sample_data, by="arm", level=0.9).bootstrap("pairs", "basic", 499, 1),
    )
    assert_close(ci.proportion(successes=550, n=1000).bootstrap(seed=1).std_error, 0.01573, 0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: ci.bootstrap(np.max, VALUES), "maximum or minimum"),
        (
            lambda data: ci.bootstrap(lambda sample_values: 2 * sample_values.min() + 1, VALUES, resamples=199),
            "maximum or minimum",
        ),
        (
            lambda data: ci.bootstrap(lambda rows: {"m": rows.y.mean(), "range": np.ptp(rows.y)}, data, resamples=199),
            "'range' is a maximum",
        ),
        (lambda data: ci.bootstrap(partial(np.quantile, q=1), VALUES, resamples=199), "maximum or minimum"),
        (lambda data: ci.bootstrap(np.mean, VALUES, resamples=10**12), "limit"),
        (lambda data: ci.bootstrap(np.mean, VALUES, resamples=20), "39 resamples or more"),
        (lambda data: ci.bootstrap(np.mean, VALUES, seed=-1), "seed"),
        (lambda data: ci.bootstrap(np.mean, [1.0]), "single row"),
        (lambda data: ci.bootstrap(np.mean, []), "no rows"),
        (lambda data: ci.bootstrap(np.mean, (VALUES, VALUES)), "tuple of samples"),
        (lambda data: ci.bootstrap(np.mean, VALUES, cluster=np.arange(9)), "9 values"),
        (lambda data: ci.bootstrap(np.mean, VALUES, block=50), "over half"),
        (lambda data: ci.bootstrap(len, data, cluster="g", block=3), "cluster= cannot"),
        (lambda data: ci.bootstrap(len, data, cluster="g", strata="c"), "several strata"),
        (lambda data: ci.bootstrap(lambda sample_values: "text", VALUES), "must return a number"),
        (lambda data: ci.bootstrap(lambda sample_values: np.nan, VALUES), "on the original data"),
        (lambda data: ci.bootstrap(np.mean, VALUES, "basic").confint(method="bca"), "again"),
        (lambda data: ci.bootstrap(np.mean, VALUES, resamples=99).confint(0.999), "resamples or more"),
        (lambda data: ci.bootstrap(len, {"a": VALUES, "b": 1}), "different lengths"),
        (lambda data: ci.bootstrap(partial(np.quantile, q=0.999), VALUES), "maximum or minimum"),
        (lambda data: ci.bootstrap(np.median, VALUES, "studentized"), "no jackknife"),
        (lambda data: ci.bootstrap(lambda rows: ci.mean("y", rows, cluster="g"), data), "Pass cluster="),
        (lambda data: ci.median(VALUES).bootstrap("wild"), "quantile"),
        (lambda data: ci.mean(VALUES).bootstrap("wild", "bca"), "bca"),
        (lambda data: ci.mean("y", data, counts="k").bootstrap("wild"), "counts="),
        (lambda data: ci.ols("y ~ x", data).predict(data).bootstrap(), "own result"),
        (lambda data: pickle.loads(pickle.dumps(ci.mean(VALUES))).bootstrap(), "pickled"),
    ],
)
def test_invalid_arguments_raise(sample_data, call, message):
    with pytest.raises(ci.InferenceError, match=message):
        call(sample_data)


def test_constant_data_is_robust_to_rounding():
    values = np.full(100, 0.1)
    with pytest.warns(ci.InferenceWarning, match="gave no value"):
        actual = ci.bootstrap(np.mean, values, "studentized", 99, 1)
    assert np.isnan([actual.lower, actual.upper]).all()
    for statistic in (np.mean, np.std):
        with pytest.warns(ci.InferenceWarning, match="no width"):
            assert len(ci.bootstrap(statistic, values, "bca", 999, 1).notes) == 1


def test_degenerate_proportion_comparison_is_nan():
    data = {"y": np.r_[np.arange(200) < 6, np.zeros(10), np.arange(50) < 9], "g": np.repeat(list("abc"), [200, 10, 50])}
    with pytest.warns(ci.InferenceWarning, match="no width"):
        actual = ci.proportion("y", data, by="g").bootstrap(resamples=999, seed=1)
    with pytest.warns(ci.InferenceWarning, match="proportion of 0 or 1"):
        compared = actual.compare()
    assert np.isnan([compared["b"].lower, compared["b"].p_value]).all()
    assert compared["c"].lower < 0.15 < compared["c"].upper
    with pytest.warns(ci.InferenceWarning, match="proportion of 0 or 1"):
        assert np.isnan(actual.compare("ratio", reference="c")["b"].upper)


@pytest.mark.parametrize(("events", "has_note"), [(9, True), (10, False)])
def test_wild_bootstrap_of_rare_event_adds_note(events, has_note):
    actual = ci.proportion(np.arange(100) < events).bootstrap("wild", resamples=99, seed=1)
    assert any("too narrow" in note for note in actual.notes) == has_note


def test_failed_group_does_not_trigger_few_units_note():
    y = np.random.default_rng(0).normal(size=101)
    with pytest.warns(ci.InferenceWarning):
        actual = ci.mean(y, by=np.arange(101) // 50).bootstrap(resamples=999, seed=1)
    assert not any("independent units" in note for note in actual.notes)


@pytest.mark.parametrize("unit", [1e90, 1e-90])
def test_resampling_is_scale_equivariant(unit):
    x, y = np.random.default_rng(0).normal(size=(2, 200))
    for scheme in ("pairs", "wild"):
        unscaled, scaled = (
            ci.ols(y * factor, x / factor)["x0"].bootstrap(scheme, resamples=199, seed=1) for factor in (1, unit)
        )
        assert_close(np.array([scaled.std_error, scaled.lower]) / unit**2, [unscaled.std_error, unscaled.lower])
    unscaled, scaled = (ci.ols(y * factor, x / factor)["x0"].simulate(10, 50, seed=1) for factor in (1, unit))
    assert_close(scaled.sd / unit**2, unscaled.sd)


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: ci.mean("y", data, by="c"),
        lambda data: ci.mean("y", data, by="c", counts="k")["north"],
        lambda data: ci.ols("y ~ x + C(g == 39)", data, by="c", cluster="g", weights="w"),
        lambda data: ci.ols("y ~ x", data, by="arm", cluster=["g", "c"]),
        lambda data: ci.ratio("y", "b", data, by="c", counts="k", weights="w"),
        lambda data: ci.ratio("y", "I(g == 3)", data, cluster="g"),
        lambda data: ci.ratio("y", "z + 1", data),
        lambda data: ci.ratio("y", data.b * (data.c != "east"), data, by="c")["north"],
        lambda data: ci.ols("y ~ x + I(x + 1e-7 * z)", data, by=np.arange(1500) // 749),
    ],
)
def test_reweighted_bootstrap_matches_refitting(fit_model):
    with suppress_inference_warnings():
        result = fit_model(make_sample_data(1500, 40))
        actual = result.bootstrap(resamples=199, seed=1)
        with force_strategies(replicate_algorithm="refitting"):
            expected = result.bootstrap(resamples=199, seed=1)
        assert_results_equal(actual, expected)
    assert actual.notes == expected.notes
