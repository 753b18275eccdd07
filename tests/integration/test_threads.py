"""Results do not depend on the thread count, and global state is unchanged."""

import multiprocessing
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support import make_sample_data

import confint as ci
from confint._src.kernels.threads import parallel_map

DATA = make_sample_data(200_000, 40_000)
CALLS = [
    lambda: ci.ols("y ~ x * c", DATA),
    lambda: ci.ols("y ~ x + z", DATA, cluster="g"),
    lambda: ci.logit("b ~ x + z", DATA, cluster=DATA.g % 50, by="arm"),
    lambda: ci.quantreg("y ~ x + z", DATA, 0.7),
    lambda: ci.ols("y ~ x + z", DATA, vcov="HAC", time=DATA.index),
    lambda: ci.glm("k ~ z | g + c", DATA, "poisson", vcov="HC1"),
    lambda: ci.logit("b ~ z", DATA[:10_000]).bootstrap(method="percentile", resamples=99, seed=1),
    lambda: ci.ols("y ~ x * c", DATA[:5_000], cluster=DATA.g[:5_000] % 30).bootstrap("wild", seed=1),
]


def compute_result_bytes(call):
    result = call()
    return np.array([result.estimate, result.std_error, result.df, result.lower]).tobytes()


@pytest.mark.parametrize("call", CALLS)
def test_results_are_bitwise_identical_for_any_thread_count(call, monkeypatch):
    distinct_results = set()
    for thread_count in "125":
        monkeypatch.setenv("CONFINT_THREADS", thread_count)
        distinct_results.add(compute_result_bytes(call))
    assert len(distinct_results) == 1


def test_concurrent_calls_match_serial_results_and_preserve_settings():
    expected = [compute_result_bytes(call) for call in CALLS]
    expected_settings = (threadpoolctl.threadpool_info(), np.geterr())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(compute_result_bytes, CALLS * 2)) == expected * 2
    assert (threadpoolctl.threadpool_info(), np.geterr()) == expected_settings


@pytest.mark.parametrize("model", [ci.ols, ci.logit])
def test_design_matrix_is_not_materialized(model, monkeypatch):
    monkeypatch.setenv("CONFINT_THREADS", "2")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400_000, 20))
    y = rng.integers(0, 2, 400_000)
    model(y[:1000], x[:1000])
    tracemalloc.start()
    try:
        model(y, x)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < x.nbytes / 3


def test_thread_count_follows_environment_variables(monkeypatch):
    from confint._src.kernels.threads import get_thread_count

    monkeypatch.delenv("CONFINT_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_thread_count() == 1
    monkeypatch.setenv("CONFINT_THREADS", "3")
    assert get_thread_count() == 3


def compute_first_result_bytes(_):
    return compute_result_bytes(CALLS[0])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_child_processes_match_parent_after_thread_use(start_method, monkeypatch):
    monkeypatch.setenv("CONFINT_THREADS", "2")
    expected = compute_result_bytes(CALLS[0])
    with multiprocessing.get_context(start_method).Pool(2) as pool:
        assert pool.map_async(compute_first_result_bytes, range(4)).get(300) == [expected] * 4


@pytest.mark.parametrize("thread_count", [2, 4])
def test_parallel_map_preserves_order_and_respects_thread_limit(thread_count, monkeypatch):
    monkeypatch.setenv("CONFINT_THREADS", str(thread_count))

    def run_task(index):
        time.sleep(0.002 * (index % 3))
        if index in (40, 41):
            raise KeyError(index)
        return index, threading.get_ident(), list(parallel_map(lambda _: threading.get_ident(), range(3)))

    results = list(parallel_map(run_task, range(40)))
    assert [index for index, _, _ in results] == list(range(40))
    assert all(nested_thread_ids == [thread_id] * 3 for _, thread_id, nested_thread_ids in results)
    assert 1 < len({thread_id for _, thread_id, _ in results}) <= thread_count
    with pytest.raises(KeyError, match="40"):
        list(parallel_map(run_task, range(60)))


def test_fit_succeeds_after_main_thread_exits():
    script = """
import threading, numpy as np, confint as ci
x = np.random.default_rng(0).normal(size=(200_000, 6))
expected = ci.ols(x[:, 0], x[:, 1:]).lower
def fit_after_main_thread():
    threading.main_thread().join()
    print(np.array_equal(ci.ols(x[:, 0], x[:, 1:]).lower, expected))
threading.Thread(target=fit_after_main_thread).start()
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=True)
    assert completed.stdout.split() == ["True"], completed.stderr
