"""Makes the module paths in version 0 pickles importable, so that plain `pickle.loads` reaches their migration.

This module is imported with `confint`, so it imports nothing heavy.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LEGACY_PACKAGES = [
    "covariance",
    "data",
    "estimators",
    "fitting",
    "intervals",
    "losses",
    "report",
    "resampling",
    "results",
]


class _LegacyFinder:
    """Serves an empty module for each path of version 0. Its attributes come from `legacy_v0`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        if package != "confint" or not 1 <= len(parts) <= 2 or parts[0] not in _LEGACY_PACKAGES:
            return None
        return ModuleSpec(name, self, is_package=len(parts) == 1)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def get_attribute(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            from confint._src.storage.legacy_v0 import get_legacy_global

            return get_legacy_global(f"{module.__name__.removeprefix('confint.')}.{name}")

        module.__dict__["__getattr__"] = get_attribute


def install_legacy_finder() -> None:
    """Add the finder after all others."""
    sys.meta_path.append(_LegacyFinder())
