"""Standard errors and confidence intervals for any estimator, where 95% means 95%.

>>> import confint as ci
>>> fit = ci.ols("arr_delay ~ hour + distance", ci.example("flights"), cluster="date")
>>> fit["hour"].lower, fit["hour"].upper  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING

from confint._src.base import forking  # noqa: F401 (it must observe every fork)
from confint._src.base.errors import (
    ConvergenceError,
    InferenceError,
    InferenceWarning,
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
)
from confint._src.storage.legacy_finder import install_legacy_finder

if TYPE_CHECKING:
    from confint._src.estimators.bootstrapping import bootstrap
    from confint._src.estimators.general import minimize, mle, nls, solve
    from confint._src.estimators.glm import glm, logit
    from confint._src.estimators.instruments import iv
    from confint._src.estimators.means import mean
    from confint._src.estimators.proportions import proportion
    from confint._src.estimators.quantiles import median, quantile
    from confint._src.estimators.ratios import ratio
    from confint._src.estimators.regression import huber, ols, quantreg
    from confint._src.estimators.sample_size import sample_size
    from confint._src.estimators.simulating import simulate
    from confint._src.io.examples import example
    from confint._src.io.files import read
    from confint._src.results.estimates import Estimate, Estimates
    from confint._src.results.fit import Fit
    from confint._src.results.simulation import Simulation
    from confint._src.results.table import Table, table
    from confint._src.results.wald_test import Test

__all__ = [
    "ConvergenceError",
    "Estimate",
    "Estimates",
    "Fit",
    "InferenceError",
    "InferenceWarning",
    "InvalidInputError",
    "NotEstimableError",
    "Simulation",
    "Table",
    "Test",
    "UnsupportedOptionError",
    "bootstrap",
    "example",
    "glm",
    "huber",
    "iv",
    "logit",
    "mean",
    "median",
    "minimize",
    "mle",
    "nls",
    "ols",
    "proportion",
    "quantile",
    "quantreg",
    "ratio",
    "read",
    "sample_size",
    "simulate",
    "solve",
    "table",
]

# Each name is imported when first used, so that `import confint` and `confint --help` do not wait for NumPy and Numba.
_MODULES = {
    "io.examples": "example",
    "io.files": "read",
    "estimators.general": "minimize mle nls solve",
    "estimators.glm": "glm logit",
    "estimators.instruments": "iv",
    "estimators.means": "mean",
    "estimators.sample_size": "sample_size",
    "estimators.proportions": "proportion",
    "estimators.quantiles": "median quantile",
    "estimators.ratios": "ratio",
    "estimators.regression": "huber ols quantreg",
    "results.estimates": "Estimate Estimates",
    "results.fit": "Fit",
    "results.simulation": "Simulation",
    "results.wald_test": "Test",
    "results.table": "Table table",
    "estimators.bootstrapping": "bootstrap",
    "estimators.simulating": "simulate",
    "storage.decoding": "_restore_result",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}

install_legacy_finder()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version("confint")
        if name not in _HOMES:
            raise AttributeError(f"module 'confint' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"confint._src.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
