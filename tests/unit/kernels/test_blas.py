"""BLAS is limited to one thread for any calling thread, and its thread count is restored afterwards."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

import confint as ci
from confint._src.kernels.threads import _get_threadpool_controller, serial_blas


def get_blas_thread_counts():
    return [library["num_threads"] for library in _get_threadpool_controller().select(user_api="blas").info()]


def test_last_context_exit_restores_thread_counts():
    initial_counts = get_blas_thread_counts()
    first_context = serial_blas()
    second_context = serial_blas()
    with ThreadPoolExecutor(1) as executor:
        first_context.__enter__()
        executor.submit(second_context.__enter__).result()
        first_context.__exit__(None, None, None)
        assert set(get_blas_thread_counts()) == {1}
        executor.submit(second_context.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == initial_counts


def test_worker_thread_is_bit_identical_and_can_set_limits():
    rng = np.random.default_rng(0)
    y = rng.normal(size=1500)
    x = rng.normal(size=(1500, 150))

    def get_limited_thread_counts():
        with threadpool_limits(1, "blas"):
            return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    expected = ci.ols(y, x)
    with ThreadPoolExecutor(1) as executor:
        assert np.array_equal(executor.submit(ci.ols, y, x).result().lower, expected.lower)
        assert executor.submit(get_limited_thread_counts).result() == {1}
