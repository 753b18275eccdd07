"""An order-preserving parallel map, per-thread buffers, and control of the BLAS thread count."""

import contextvars
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, format_value

Task = TypeVar("Task")
Result = TypeVar("Result")

MIN_PARALLEL_ELEMENTS = 450_000  # number of elements read, below which threads cost more time than they save
_MAX_CACHED_BUFFER_ELEMENTS = 2**22
_PENDING_TASKS_PER_THREAD = 3
_CACHE_LINE_BYTES = 64
_FLOAT64_BYTES = 8
_CACHE_LINE_ELEMENTS = _CACHE_LINE_BYTES // _FLOAT64_BYTES


class _ThreadState(threading.local):
    """The state of one thread.

    Attributes:
        is_in_pool: Whether the tasks that this thread starts must be executed serially.
        buffers: The reusable buffers of `get_thread_buffer`, by name.
    """

    def __init__(self) -> None:
        self.is_in_pool = False
        self.buffers: dict[str, FloatArray] = {}


_thread_state = _ThreadState()


def get_thread_count() -> int:
    """Return CONFINT_THREADS if it is set, and otherwise the number of cores that this process may use.

    OMP_NUM_THREADS caps the number of cores, because process pools such as joblib's set it for their workers.

    Raises:
        InvalidInputError: If CONFINT_THREADS is not a positive integer.
    """
    setting = os.environ.get("CONFINT_THREADS", "").strip()
    if not setting:
        core_count = _count_cores()
        openmp_setting = os.environ.get("OMP_NUM_THREADS", "")
        return min(core_count, int(openmp_setting) or core_count) if openmp_setting.isdecimal() else core_count
    if not setting.isdecimal() or int(setting) < 1:
        raise InvalidInputError(
            f"CONFINT_THREADS is {format_value(setting)}. Set it to a positive integer, or unset it."
        )
    return int(setting)


@cache
def _count_cores() -> int:
    """Count the cores that the CPU affinity and a container's CPU quota allow."""
    import joblib

    return int(joblib.cpu_count())


@cache
def _get_pool(worker_count: int) -> ThreadPoolExecutor:
    """Return the shared pool of `worker_count` threads."""
    return ThreadPoolExecutor(
        worker_count, "confint", initializer=setattr, initargs=(_thread_state, "is_in_pool", True)
    )


def parallel_map(
    function: Callable[[Task], Result], tasks: Sequence[Task], element_count: float = math.inf, max_pending: int = 2**20
) -> Iterator[Result]:
    """Apply `function` to the tasks in parallel, and yield the results in order, with few of them buffered at a time.

    The calling thread executes tasks too, so short tasks finish before a worker has woken and have no overhead.
    Workers inherit the caller's `np.errstate`.

    Args:
        function: The function of one task.
        tasks: Its arguments.
        element_count: The approximate number of array elements that all the tasks read. Below `MIN_PARALLEL_ELEMENTS`,
            they are executed serially.
        max_pending: The maximum number of pending tasks, for tasks that need much memory.
    """
    is_serial = len(tasks) < 2 or element_count < MIN_PARALLEL_ELEMENTS or _thread_state.is_in_pool
    concurrency = 1 if is_serial else get_thread_count()
    if concurrency == 1:
        return map(function, tasks)
    return _map_with_pool(function, tasks, concurrency, min(_PENDING_TASKS_PER_THREAD * concurrency, max_pending))


def _map_with_pool(
    function: Callable[[Task], Result], tasks: Sequence[Task], concurrency: int, max_pending: int
) -> Iterator[Result]:
    """Yield the results in order. Until the next is ready, this thread executes tasks that no worker has started."""
    pending: dict[int, Future[Result]] = {}
    try:
        for next_index in range(len(tasks)):
            for index in range(next_index + len(pending), min(next_index + max_pending, len(tasks))):
                pending[index] = _submit_task(function, tasks[index], concurrency - 1)
            for index in pending:
                if pending[next_index].done():
                    break
                if pending[index].cancel():
                    pending[index] = _execute_in_current_thread(function, tasks[index])
            wait([pending[next_index]])
            yield pending.pop(next_index).result()
    finally:
        wait([future for future in pending.values() if not future.cancel()])


def _submit_task(function: Callable[[Task], Result], task: Task, worker_count: int) -> Future[Result]:
    """Submit a task to the pool.

    The pool rejects tasks after the main thread has returned. The future then stays pending, so that the calling
    thread executes the task.
    """
    try:
        return _get_pool(worker_count).submit(contextvars.copy_context().run, function, task)
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        return Future()


def _execute_in_current_thread(function: Callable[[Task], Result], task: Task) -> Future[Result]:
    """Execute a task now. An exception is stored in the future, so which one is raised does not depend on timing."""
    future: Future[Result] = Future()
    try:
        with disable_parallelism():
            future.set_result(function(task))
    except Exception as error:
        future.set_exception(error)
    return future


@contextmanager
def disable_parallelism() -> Iterator[None]:
    """Execute serially all tasks that this thread starts within the context."""
    was_in_pool = _thread_state.is_in_pool
    _thread_state.is_in_pool = True
    try:
        yield
    finally:
        _thread_state.is_in_pool = was_in_pool


def align_to_cache_line(buffer: FloatArray) -> FloatArray:
    """Return the view of `buffer` that starts at its first cache line boundary."""
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES // _FLOAT64_BYTES :]


def get_thread_buffer(name: str, row_count: int, column_count: int) -> FloatArray:
    """Return an uninitialized view of this thread's reusable buffer `name`, valid until that name is requested again.

    Allocating memory for each block would cost more than the arithmetic.
    """
    size = row_count * column_count
    buffer = _thread_state.buffers.get(name)
    if buffer is None or len(buffer) < size:
        buffer = align_to_cache_line(np.empty(size + _CACHE_LINE_ELEMENTS))
        if size <= _MAX_CACHED_BUFFER_ELEMENTS:
            _thread_state.buffers[name] = buffer
    return buffer[:size].reshape(row_count, column_count)


def split_range(count: int, max_size: int) -> list[tuple[int, int]]:
    """Split range(count) into nearly equal (start, stop) pairs of at most `max_size`, rounded up to a multiple of 8."""
    if count > max_size:
        range_count = math.ceil(count / max_size)
        step = _CACHE_LINE_ELEMENTS * math.ceil(count / range_count / _CACHE_LINE_ELEMENTS)
    else:
        step = max(count, 1)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def parallel_map_slices(
    function: Callable[[slice], Result], total: int, size: int = 2**18, cost: float = 1
) -> list[Result]:
    """Apply `function` to consecutive slices of rows, in parallel if there is enough work.

    Args:
        function: The function of one slice.
        total: The number of rows.
        size: The maximum length of a slice, as in `split_range`.
        cost: The cost of one row, in array elements read.
    """
    slices = [slice(start, stop) for start, stop in split_range(total, size)]
    return list(parallel_map(function, slices, cost * total))


class _SerialBlas:
    """A context that limits BLAS to one thread while any caller uses it from the pool, and then restores the setting.

    threadpoolctl ignores every thread except the one that last set a limit, until that thread exits a `with` block.
    The last caller to exit need not be the first that entered, so each change of the limit ends with such a block.

    Attributes:
        lock: Guards the other attributes.
        caller_count: The number of callers inside the context.
        limiter: The threadpoolctl limiter, which holds the original setting.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.caller_count = 0
        self.limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Limit BLAS to one thread within the context."""
        with self.lock:
            if self.caller_count == 0:
                self.limiter = _get_threadpool_controller().limit(limits=1, user_api="blas")
                with _get_threadpool_controller().limit():
                    pass
            self.caller_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.caller_count -= 1
                if self.caller_count == 0:
                    self.restore_limit()

    def restore_limit(self) -> None:
        """Restore the original BLAS thread count."""
        with self.limiter:
            pass


@cache
def _get_threadpool_controller() -> Any:
    """Return the process's threadpoolctl controller."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


serial_blas = _SerialBlas()


def _reset_after_fork() -> None:
    """Discard the parent's thread state in a forked child."""
    _count_cores.cache_clear()
    _get_pool.cache_clear()  # the parent's threads do not exist in the child
    if serial_blas.caller_count:
        serial_blas.restore_limit()
    serial_blas.lock = threading.Lock()
    serial_blas.caller_count = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
