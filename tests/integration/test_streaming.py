"""Data streamed in chunks gives the same results as in-memory data."""

import os
import pickle
import tracemalloc

import cloudpickle
import numpy as np
import polars as pl
import pytest
from streaming_cases import (
    ESTIMATORS,
    assert_results_close,
    assert_streamed_fit_matches,
)
from support import assert_close, assert_results_equal, make_uneven_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.blocks.streaming.streamed_frame import StreamedModelFrame

OPTIONS = [
    {},
    {"cluster": "g", "weights": "w"},
    {"cluster": "user", "counts": "k", "by": "arm"},
    {"by": "era", "weights": "w", "vcov": "HC3"},
]


@pytest.fixture(scope="module")
def frame():
    return make_uneven_data()


@pytest.fixture(scope="module")
def parquet_path(frame, tmp_path_factory):
    parquet_path = tmp_path_factory.mktemp("data") / "d.parquet"
    frame.to_parquet(parquet_path)
    return parquet_path


@pytest.fixture(autouse=True)
def _limit_memory(monkeypatch):
    """Use chunks of 130 rows, with a memory limit that is just sufficient to load the used columns."""
    monkeypatch.setenv("CONFINT_MEMORY", "400kB")
    with force_strategies(in_memory_threshold=2**12, chunk_row_count=130):
        yield


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_streamed_estimator_matches_in_memory(name, options, frame, parquet_path):
    assert_streamed_fit_matches(lambda data: ESTIMATORS[name](data, **options), frame, parquet_path)


@pytest.mark.parametrize("name", ["ols", "logit"])
@pytest.mark.parametrize("vcov", ["classical", "HC0", "HC1", "HC2", "HC4", "HC5"])
def test_streamed_row_covariances_match_in_memory(name, vcov, frame, parquet_path, blocks):
    df = None if vcov == "classical" else "satterthwaite"
    assert_streamed_fit_matches(lambda data: ESTIMATORS[name](data, vcov=vcov, df=df, by="arm"), frame, parquet_path)


@pytest.mark.parametrize("memory_limit", [2**12, 2**15, 2**20], ids=["sorted", "mixed", "summed"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("vcov", ["calibrated", "CR0", "CR1", "CR2", "CR3"])
def test_streamed_cluster_covariances_match_in_memory(vcov, weights, memory_limit, frame, parquet_path):
    with force_strategies(in_memory_threshold=memory_limit, spills_batches=True):
        actual, expected = assert_streamed_fit_matches(
            lambda data: ESTIMATORS["ols"](data, vcov=vcov, weights=weights, cluster="user"), frame, parquet_path
        )
    assert actual.n_clusters == expected.n_clusters


@pytest.mark.parametrize("by", ["g", ["era", "arm"]], ids=str)
def test_streamed_groups_keep_separate_levels_and_failures(by, frame, parquet_path):
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ x + c", data, by=by, cluster="user"), frame, parquet_path
    )
    assert actual.terms == expected.terms
    np.testing.assert_allclose(actual.covariance, expected.covariance, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"cluster": "g"}, {"by": "arm"}], ids=str)
@pytest.mark.parametrize("formula", ["b ~ z + I(b * (z > 1))", "b ~ z + I(2 * z) + x", "b ~ I(b + z / 100)"])
def test_streamed_separation_and_collinearity_match_in_memory(formula, options, frame, parquet_path):
    assert_streamed_fit_matches(lambda data: ci.logit(formula, data, **options), frame, parquet_path)


def test_gzip_csv_and_lazy_frame_are_streamed(frame, tmp_path):
    frame.to_csv(tmp_path / "d.csv.gz", index=False)
    for source in (tmp_path / "d.csv.gz", pl.from_pandas(frame).lazy()):
        with suppress_inference_warnings():
            actual = ci.ols("y ~ x + c", source, cluster="user", by="era")
            assert isinstance(actual._table.model.frame, StreamedModelFrame)
            assert_results_equal(actual, ci.ols("y ~ x + c", frame, cluster="user", by="era"), 2e-6)


def test_enum_level_order_is_preserved(frame):
    dtypes = {"c": pl.Enum(["south", "west", "north", "east"]), "arm": pl.Enum(["old", "new"])}
    polars_frame = pl.from_pandas(frame).cast(dtypes)
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ c", data, by="arm"), polars_frame, polars_frame.lazy()
    )
    assert actual.terms == expected.terms


def test_distinct_cluster_values_have_distinct_keys():
    for values in ([-1, 1, -2, 0, 2**62], [-1.5, 1.5, -1.0, 1.0, 1e300], ["7", "007", "", "a", "A"]):
        polars_frame = pl.DataFrame({"y": np.sin(np.arange(1000)), "g": values * 200})
        assert (
            assert_streamed_fit_matches(
                lambda data: ci.mean("y", data, cluster="g"), polars_frame, polars_frame.lazy()
            )[0].n_clusters
            == 5
        )


@pytest.mark.parametrize("cluster", [None, "user"])
def test_streamed_postestimation_matches_in_memory(cluster, frame, parquet_path):
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ x + c", data, cluster=cluster), frame, parquet_path
    )
    for operation in (
        lambda fit: fit.with_vcov("CR2", cluster="g"),
        lambda fit: fit.with_vcov("CR1", cluster="g").bootstrap("wild", resamples=199, seed=1),
        lambda fit: fit.with_vcov("HC1", cluster=None),
        lambda fit: fit.predict(frame.dropna().head(3)),
        lambda fit: fit.predict(frame.dropna().head(3), "observation"),
        lambda fit: fit.derive("x / Intercept"),
        lambda fit: fit.marginal_effects(),
        lambda fit: fit.bootstrap(resamples=199, seed=1),
        lambda fit: pickle.loads(pickle.dumps(fit)),
    ):
        with suppress_inference_warnings():
            assert_results_close(operation(actual), operation(expected))
    for name in ("hessian", "score_covariance", "log_likelihood", "r_squared", "used"):
        assert_close(getattr(actual, name), getattr(expected, name), 1e-7, 1e-9)
    assert_close(actual.residuals(), expected.residuals(), atol=1e-9)
    assert_close(actual.test("x = 0", "Intercept = 1").p_value, expected.test("x = 0", "Intercept = 1").p_value, 1e-5)


def test_streamed_profile_and_group_postestimation_match_in_memory(frame, parquet_path):
    actual, expected = assert_streamed_fit_matches(lambda data: ci.logit("b ~ z + c", data), frame, parquet_path)
    assert_results_equal(actual.confint(method="profile"), expected.confint(method="profile"), 2e-6)
    assert_results_equal(actual.marginal_effects(), expected.marginal_effects(), 2e-6)
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.mean("y", data, by="arm", cluster="user"), frame, parquet_path
    )
    assert_results_equal(actual.compare(), expected.compare(), 2e-6)
    assert_results_equal(actual.confint(simultaneous=True), expected.confint(simultaneous=True), 2e-6)
    with suppress_inference_warnings():
        assert_close(actual.simulate(15, 50, seed=1).estimates, expected.simulate(15, 50, seed=1).estimates)


IN_MEMORY_METHODS = {
    "A quantile": lambda data: ci.median("y", data, by="arm"),
    "Huber": lambda data: ci.huber("y ~ x", data),
    "Quantile regression": lambda data: ci.quantreg("y ~ x", data),
    "for its knots": lambda data: ci.ols("y ~ ns(x, 3)", data),
    "an array": lambda data: ci.mean("y", data, weights=np.arange(600.0)),
    "several columns": lambda data: ci.ols("y ~ x", data, cluster=["g", "user"]),
    "time=": lambda data: ci.ols("y ~ x", data, time="g"),
    "Absorbing": lambda data: ci.ols("y ~ x | c", data, cluster="g"),
    "iv": lambda data: ci.iv("y ~ [b ~ z]", data),
    "with_vcov.. with time": lambda data: ci.ols("y ~ x", data, cluster="user").with_vcov(
        "HAC", cluster=None, time="g"
    ),
    "with_vcov.* several": lambda data: ci.ols("y ~ x", data, vcov="HC1").with_vcov("CR1", cluster=["g", "user"]),
    "marginal_effects": lambda data: ci.logit("b ~ z", data, vcov="HC1").marginal_effects(),
    "bootstrap": lambda data: ci.mean("y", data).bootstrap(resamples=199, seed=1),
}


@pytest.mark.parametrize("method_name", IN_MEMORY_METHODS)
def test_in_memory_methods_load_all_rows_or_raise(method_name, frame, parquet_path, monkeypatch):
    with suppress_inference_warnings():
        assert_results_equal(IN_MEMORY_METHODS[method_name](parquet_path), IN_MEMORY_METHODS[method_name](frame))
    monkeypatch.setenv("CONFINT_MEMORY", "10kB")
    with pytest.raises(
        ci.InferenceError, match=f"{method_name}.* needs its rows in memory at once.*10.0 KB is allowed"
    ):
        IN_MEMORY_METHODS[method_name](parquet_path)


@pytest.mark.parametrize(
    ("fit_model", "message"),
    [
        (
            lambda data: ci.ols("y ~ bad", data),
            "In the chunk that starts at row 520, with rows numbered from its start: 'bad' is inf in row 79 ",
        ),
        (
            lambda data: ci.ols("y ~ empty", data),
            "No row is left, after dropping 600 for a missing value in 'y', 'empty'",
        ),
        (lambda data: ci.ols("y ~ log(z)", data), "'log.z.' is nan where z is -"),
        (lambda data: ci.ols("y ~ I(c == 'nroth')", data), "Did you mean 'north'"),
        (lambda data: ci.logit("k ~ x", data), "'k' holds [23], and must be 0 or 1"),
        (lambda data: ci.glm("k ~ x", data, "binomial", trials="b"), "successes in [01] trials"),
        (lambda data: ci.glm("k ~ x", data, "poisson", exposure="z"), "exposure= holds -"),
        (lambda data: ci.ols("y ~ poly(k, 5)", data), "requires 6 distinct values, and the data has 3"),
        (lambda data: ci.glm("z ~ x", data, "poisson"), "'z' holds -"),
        (lambda data: ci.mean("x", data, bounds=(0, 1), method="hoeffding"), "outside bounds"),
        (lambda data: ci.mean("c", data), "holds labels"),
    ],
)
def test_invalid_values_are_detected_in_any_chunk(fit_model, message, frame):
    polars_frame = pl.from_pandas(frame.assign(bad=np.r_[np.ones(599), np.inf], empty=np.nan))
    with pytest.raises(ci.InferenceError, match=message):
        fit_model(polars_frame.lazy())


def test_identifier_column_is_rejected_before_full_scan(parquet_path, monkeypatch):
    monkeypatch.setattr("confint._src.columns.vectors.MAX_LEVELS", 50)
    with pytest.raises(ci.InferenceError, match=r"'user' has over 50 levels.*identifier"):
        ci.ols("y ~ user", parquet_path)


def test_file_modified_after_fit_is_detected(frame, tmp_path):
    parquet_path = tmp_path / "d.parquet"
    frame.to_parquet(parquet_path)
    fit = ci.ols("y ~ x", parquet_path)
    frame.assign(y=frame.y + 1).to_parquet(parquet_path)
    assert_results_equal(fit.with_vcov("HC1"), ci.ols("y ~ x", frame, vcov="HC1"))
    for operation in (fit.residuals, lambda: fit.with_vcov("CR1", cluster="g")):
        with pytest.raises(ci.InferenceError, match="has changed"):
            operation()


@pytest.mark.parametrize("column", ["x", "w", "arm", "user"])
def test_lazy_frame_permuted_after_fit_is_detected(column, frame):
    source = [pl.from_pandas(frame[["y", "x", "w", "arm", "user", "k"]].dropna())]
    lazy_frame = source[0].lazy().map_batches(lambda _: source[0], projection_pushdown=False, predicate_pushdown=False)
    fit = ci.ols("y ~ x + C(arm)", lazy_frame, weights="w", cluster="user")
    assert len(fit.residuals()) == fit.n
    source[0] = source[0].with_columns(pl.col(column).shuffle(0))
    for operation in (fit.marginal_effects, lambda: fit.with_vcov("CR1", cluster="k"))[: 1 if column == "user" else 2]:
        with pytest.raises(ci.InferenceError, match="has changed"):
            operation()


def test_streaming_leaves_no_temporary_files(parquet_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    fit = ci.ols("y ~ x", parquet_path, cluster="user")
    assert fit._table.model.frame.chunks.items
    assert not os.listdir(tmp_path)


def test_peak_memory_is_independent_of_row_count():
    rng = np.random.default_rng(0)
    peaks = []
    for row_count in (40_000, 100_000, 1_000_000):
        data = pl.DataFrame(
            {"b": rng.random(row_count) < 0.3, "x": rng.normal(size=row_count), "g": rng.integers(2, size=row_count)}
        )
        tracemalloc.start()
        with force_strategies(chunk_row_count=20_000):
            ci.logit("b ~ x", data.lazy(), by="g")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: ci.ols("y ~ C(where(row < 300, k, k / 2))", data),
        lambda data: ci.ols("y ~ C(row > 400)", data, by="arm"),
        lambda data: ci.ols("y ~ poly(floor(row / 130), 3)", data),
        lambda data: ci.proportion("I(row > 400)", data, event=1),
        lambda data: ci.glm("y ~ z", data, offset="log(x)"),
    ],
    ids=["integer and float levels", "one level per chunk", "one value per chunk", "event", "gaussian offset"],
)
def test_streamed_expression_matches_in_memory_when_chunks_differ(fit_model, frame):
    polars_frame = pl.from_pandas(frame.assign(row=np.arange(len(frame))))
    actual, expected = assert_streamed_fit_matches(fit_model, polars_frame, polars_frame.lazy())
    assert actual._table.terms == expected._table.terms


def test_pickled_design_matrix_builds_chunks_without_holding_rows(parquet_path):
    rows = (
        ci.glm("visits ~ scale(z)", parquet_path, "poisson", exposure="x")
        ._table.model.batches[0]
        .solution.design_matrix
    )
    worker_rows = pickle.loads(cloudpickle.dumps(rows))
    assert not worker_rows.stream.chunks.items
    for chunk in rows.stream.chunks.map(lambda chunk: chunk):
        assert_close(
            worker_rows.build_chunk_matrix(chunk).compute_means(), rows.build_chunk_matrix(chunk).compute_means()
        )


def test_with_vcov_accepts_cluster_array_on_streamed_file(sample_data, tmp_path):
    sample_data.to_parquet(tmp_path / "data.parquet")
    with force_strategies(in_memory_threshold=2**10, chunk_row_count=50):
        actual = ci.ols("y ~ x", tmp_path / "data.parquet").with_vcov(cluster=sample_data.g.to_numpy())
    assert_close(actual.std_error, ci.ols("y ~ x", sample_data, cluster="g").std_error)
