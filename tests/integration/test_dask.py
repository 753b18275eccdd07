"""A Dask DataFrame on real worker processes."""

import os
import pickle

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from streaming_cases import ESTIMATORS, assert_streamed_fit_matches
from support import assert_close, assert_results_equal, make_uneven_data, suppress_inference_warnings

import confint as ci


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def worker_client(client):
    with dask.config.set(scheduler=client):
        yield client


@pytest.fixture(scope="module")
def frame():
    return make_uneven_data()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ols", {}),
        ("ols", {"cluster": "user", "weights": "w", "vcov": "CR2"}),
        ("learned", {"cluster": "user", "counts": "k"}),
        ("logit", {"cluster": "g", "by": "era"}),
        ("ratio", {"by": "arm"}),
        ("minimize", {}),
        ("nls", {"cluster": "g"}),
    ],
    ids=str,
)
def test_distributed_fit_matches_in_memory(name, options, frame, worker_client):
    actual, expected = assert_streamed_fit_matches(
        lambda data: ESTIMATORS[name](data, **options), frame, dd.from_pandas(frame, npartitions=3)
    )
    assert_results_equal(pickle.loads(pickle.dumps(actual)), expected, 2e-6)


def test_distributed_postestimation_matches_in_memory(frame, worker_client):
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ x", data, cluster="g", by="arm"), frame, dd.from_pandas(frame, npartitions=2)
    )
    for operation in (
        lambda fit: fit.compare(),
        lambda fit: fit["new"].derive("x + Intercept"),
        lambda fit: fit.predict(frame.dropna().head(3)),
    ):
        assert_results_equal(operation(actual), operation(expected), 2e-6)
    actual, expected = assert_streamed_fit_matches(
        lambda data: ci.logit("b ~ z", data), frame, dd.from_pandas(frame, npartitions=2)
    )
    assert_close(actual.log_likelihood, expected.log_likelihood)
    assert_results_equal(actual["z"].confint(method="profile"), expected["z"].confint(method="profile"), 2e-6)


def test_distributed_separation_matches_in_memory(frame, worker_client):
    assert_streamed_fit_matches(
        lambda data: ci.logit("b ~ z + I(b * (z > 1))", data), frame, dd.from_pandas(frame, npartitions=2)
    )


def test_worker_crash_does_not_change_result(frame, worker_client, tmp_path):
    def read_partition(partition_index):
        """Read one partition; terminate the worker on the third read of the last partition."""
        with open(tmp_path / f"{partition_index}", "ab") as log:
            log.write(b".")
            read_count = log.tell()
        if (partition_index, read_count) == (3, 3) and distributed.get_worker():
            os._exit(1)
        return frame.iloc[150 * partition_index : 150 * (partition_index + 1)]

    initial_workers = set(worker_client.nthreads())
    assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ x + c", data, cluster="g"),
        frame,
        dd.from_map(read_partition, range(4), meta=frame.iloc[:0]),
    )
    assert initial_workers - set(worker_client.nthreads())


def test_workers_return_only_summaries(monkeypatch):
    rng = np.random.default_rng(0)
    result_sizes = []
    compute = dask.base.compute
    large_frame = pd.DataFrame(
        {"y": rng.normal(size=200_000), "x": rng.normal(size=200_000), "g": np.arange(200_000) % 20}
    )

    def compute_and_record_size(*arguments, **options):
        result = compute(*arguments, **options)
        result_sizes.append(len(pickle.dumps(result)))
        return result

    monkeypatch.setattr(dask, "compute", compute_and_record_size)
    monkeypatch.setattr(dask.base, "compute", compute_and_record_size)
    for cluster in (None, "g"):
        assert_streamed_fit_matches(
            lambda data, cluster=cluster: ci.ols("y ~ x", data, cluster=cluster),
            large_frame,
            dd.from_pandas(large_frame, npartitions=4),
        )
    assert 0 < max(result_sizes) < 10_000


def test_many_clusters_and_empty_partitions_match_in_memory(frame, monkeypatch):
    monkeypatch.setenv("CONFINT_MEMORY", "400kB")
    partitions = dd.from_pandas(frame, npartitions=6)
    assert_streamed_fit_matches(
        lambda data: ci.ols("y ~ x + c", data, cluster="user"),
        frame[frame.era == "now"],
        partitions[partitions.era == "now"],
    )


def test_operations_requiring_collection_raise(frame):
    partitions = dd.from_pandas(frame, npartitions=2)
    for call in (
        lambda: ci.median("y", partitions),
        lambda: ci.ols("y ~ x", partitions).residuals(),
        lambda: ci.bootstrap(len, partitions),
        lambda: ci.ols(frame.y, partitions),
    ):
        with suppress_inference_warnings(), pytest.raises(ci.UnsupportedOptionError, match="never collected"):
            call()


def test_with_vcov_accepts_new_cluster_column(frame):
    fit = ci.ols("y ~ x", dd.from_pandas(frame, npartitions=4))
    assert_results_equal(fit.with_vcov("CR1", cluster="user"), ci.ols("y ~ x", frame, vcov="CR1", cluster="user"))
    with pytest.raises(ci.InferenceError, match="a cluster is missing"):
        fit.with_vcov("CR1", cluster="c")


@pytest.mark.parametrize("column", ["y", "w", "g"])
def test_data_change_between_passes_raises(column, frame):
    rng = np.random.default_rng(0)
    partitions = dd.from_pandas(frame, npartitions=2)
    noisy = partitions.map_partitions(lambda partition: partition.assign(**{column: rng.random(len(partition))}))
    with pytest.raises(ci.InferenceError, match="changed between two passes"):
        ci.ols("y ~ x", noisy, weights="w", cluster="g")


def test_mixed_partition_dtypes_raise():
    partitions = [
        pd.DataFrame({"y": [1.0, 2, 4], "x": pd.Series(values, dtype=object)})
        for values in ([1, 2, 3], ["a", "b", "a"])
    ]
    with dask.config.set({"dataframe.convert-string": False}), pytest.raises(ci.InferenceError, match="one type"):
        ci.ols("y ~ x", dd.from_map(lambda index: partitions[index], range(2), meta=partitions[0].iloc[:0]))
