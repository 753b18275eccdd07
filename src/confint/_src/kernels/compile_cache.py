"""A cache of compiled kernels, built on private parts of Numba. `jit` uses the public cache if those change.

The public cache watches only a kernel's own file, and initializes the whole compiler before it loads anything, which
is a third of a short run's time. Compiled code needs only the runtime.
"""

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


def install_cache(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Give this cache to the Numba dispatcher of `function`.

    Raises:
        AttributeError: If Numba lacks a private attribute that the cache uses.
        RuntimeError: If no cache directory is writable.
    """
    if not hasattr(dispatcher, "_cache"):
        raise AttributeError("Numba's dispatcher has no attribute '_cache'.")
    dispatcher._cache = _KernelCache(function)


@cache
def _compute_source_digest() -> str:
    """Hash the modules of this package, any of which a kernel may have compiled into it."""
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(source).hexdigest()[:12]


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.initialize_runtime = rtsys.initialize
        self.read_overload = self._load_overload
        file_name = f"{self._impl.filename_base}.{_compute_source_digest()}"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_name, self._impl.locator.get_source_stamp())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load compiled code, or return None so that it is compiled again."""
        try:
            self.initialize_runtime(context)
            return self.read_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise any type
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):  # a full disk or a damaged index only costs the next run time
            super().save_overload(signature, compiled)
