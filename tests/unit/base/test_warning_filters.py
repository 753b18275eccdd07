"""Warning filters that apply to one thread."""

import threading
import warnings

import pytest

from confint._src.base.warning_filters import ignore_warnings


def test_ignore_warnings_affects_only_its_thread_and_restores_filters():
    expected_filters = list(warnings.filters)
    has_entered = threading.Event()
    may_exit = threading.Event()

    def ignore_until_released():
        with ignore_warnings():
            has_entered.set()
            may_exit.wait()
            warnings.warn("ignored", stacklevel=1)

    thread = threading.Thread(target=ignore_until_released)
    thread.start()
    has_entered.wait()
    with pytest.raises(UserWarning):  # the test suite turns warnings into errors
        warnings.warn("raised", stacklevel=1)
    with ignore_warnings():
        may_exit.set()
        thread.join()
    assert warnings.filters == expected_filters
