"""The calls that speed.py times. Each goes from data to intervals, and returns its estimates and standard errors.

Throughout, n is the row count and p the regressor count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
from scipy import stats
from speed_data import build_formula, list_regressors, make_design_matrix, make_panel, make_table

import confint as ci

FIXEST_LIBRARIES = ("fereg", "pyfixest")
SCIPY_BATCH_ELEMENTS = 2**22  # suits the CPU cache
SIMULATION_BATCH_SIZE = 1000


@dataclass
class Workload:
    """One row of the speed table.

    Attributes:
        name: The label of the row.
        target: The required ratio of the fastest peer's time to confint's.
        ours: The timed call of confint.
        peers: The timed call of each other library, by distribution name.
        comparable: Where confint's default is timed against a peer's nearest covariance, the call of confint that must
            agree with the peers.
        tolerance: The largest allowed difference from a peer, in standard errors.
    """

    name: str
    target: float
    ours: Callable
    peers: dict[str, Callable]
    comparable: Callable | None = None
    tolerance: float = 1e-4


class Regression(NamedTuple):
    """The regression of one response of `make_table` on its p regressors."""

    response: str
    n: int
    p: int

    @property
    def formula(self):
        """The model formula."""
        return build_formula(self.response, self.p)

    @property
    def table(self):
        """The data, which are generated on first use."""
        return make_table(self.n, self.p)


def fit_regression(estimator, regression, **options):
    """Fit `regression` with one of confint's estimators."""
    return estimator(regression.formula, regression.table, **options)


get_cached_fit = cache(fit_regression)


def build_confint_call(estimator, regression, **options):
    """Build the call that fits `regression` with one of confint's estimators."""

    def call():
        fit = fit_regression(estimator, regression, **options)
        return fit.estimate, fit.std_error

    return call


def build_fixest_call(library, regression, family=None, **options):
    """Build a call of fereg or pyfixest, which copies no data and stores it only if the covariance requires that."""
    options |= {"copy_data": False, "store_data": "CRV3" in options["vcov"]}

    def call():
        module = import_module(library)
        if family == "poisson":
            result = module.fepois(regression.formula, regression.table, **options)
        elif family:
            result = module.feglm(regression.formula, regression.table, family=family, **options)
        else:
            result = module.feols(regression.formula, regression.table, **options)
        fits = result.to_list() if "split" in options else [result]
        for fit in fits:
            fit.confint()
        return np.concatenate([fit.coef() for fit in fits]), np.concatenate([fit.se() for fit in fits])

    return call


def build_statsmodels_call(estimator_name, regression, cov_type):
    """Build a call of statsmodels' formula interface."""

    def call():
        import statsmodels.formula.api as smf

        options = {"cov_kwds": {"groups": regression.table.g}} if cov_type == "cluster" else {}
        if estimator_name != "ols":
            options["disp"] = 0
        fit = getattr(smf, estimator_name)(regression.formula, regression.table).fit(cov_type=cov_type, **options)
        fit.conf_int()
        return fit.params, fit.bse

    return call


def build_regression_peers(regression, vcov, statsmodels_cov_type=None, libraries=FIXEST_LIBRARIES, **options):
    """Build the calls of the fixest `libraries`, and that of statsmodels if it has a matching covariance."""
    peers = {library: build_fixest_call(library, regression, vcov=vcov, **options) for library in libraries}
    if statsmodels_cov_type:
        peers["statsmodels"] = build_statsmodels_call(options.get("family", "ols"), regression, statsmodels_cov_type)
    return peers


def build_glum_call(family, regression):
    """Build a call of glum, without a penalty and with robust standard errors."""

    def call():
        from glum import GeneralizedLinearRegressor

        x = regression.table[list_regressors(regression.p)]
        y = regression.table[regression.response]
        model = GeneralizedLinearRegressor(family=family, alpha=0, robust=True)
        coefficients = model.fit(x, y, store_covariance_matrix=True).coef_table()
        return coefficients["coef"], coefficients["se"]

    return call


def build_quantile_call(module_name, regression, q):
    """Build a call of the function `quantreg`, which has the same interface in pyqreg and statsmodels."""

    def call():
        fit = import_module(module_name).quantreg(regression.formula, regression.table).fit(q)
        return fit.params, fit.bse

    return call


def build_custom_loss_call(n, p, includes_compilation=False, **options):
    """Build the call that fits a logistic regression as a user-defined loss."""

    def compute_loss(theta, row):
        import jax.numpy as jnp

        eta = row["X"] @ theta["beta"]
        return jnp.logaddexp(0, eta) - row["y"] * eta

    def call():
        if includes_compilation:
            import jax

            from confint._src.losses.programs import compile_derivatives

            compile_derivatives.cache_clear()
            jax.clear_caches()
        data = {"X": make_design_matrix(n, p), "y": make_table(n, p).event}
        fit = ci.minimize(compute_loss, data, {"beta": np.zeros(p + 1)}, **options)
        return fit.estimate, fit.std_error

    return call


def build_delicatessen_call(n, p):
    """Build the call that fits a logistic regression by delicatessen's estimating equations."""

    def call():
        from delicatessen import MEstimator
        from delicatessen.estimating_equations import ee_regression

        x = make_design_matrix(n, p)
        y = make_table(n, p).event.to_numpy()
        fit = MEstimator(lambda theta: ee_regression(theta, x, y, "logistic"), np.zeros(p + 1))
        fit.estimate()
        fit.confidence_intervals()
        return fit.theta, np.sqrt(fit.variance.diagonal())

    return call


def build_bootstrap_calls(statistic, n, method, resample_count=9999):
    """Build confint's bootstrap and SciPy's. Each returns the two confidence limits, and the standard error twice."""
    x = np.random.default_rng(n).lognormal(size=n)

    def call_confint():
        result = ci.bootstrap(statistic, x, method, resample_count, seed=1)
        return np.array([result.lower, result.upper]), np.full(2, result.std_error)

    def call_scipy():
        batch_size = SCIPY_BATCH_ELEMENTS // n
        result = stats.bootstrap((x,), statistic, method=method, n_resamples=resample_count, batch=batch_size, rng=1)
        return result.confidence_interval, np.full(2, result.standard_error)

    return call_confint, {"scipy": call_scipy}


def build_pairs_bootstrap_calls(regression, resample_count):
    """Build confint's pairs bootstrap and a NumPy loop. Each returns the lower limits and the standard errors."""

    def call_confint():
        result = fit_regression(ci.ols, regression).bootstrap(method="percentile", resamples=resample_count, seed=1)
        return result.lower, result.std_error

    def call_numpy():
        x = make_design_matrix(regression.n, regression.p)
        y = regression.table[regression.response].to_numpy()
        rng = np.random.default_rng(1)
        replicates = []
        for _ in range(resample_count):
            rows = rng.integers(regression.n, size=regression.n)
            resampled_x = x[rows]
            replicates.append(np.linalg.solve(resampled_x.T @ resampled_x, resampled_x.T @ y[rows]))
        return np.quantile(replicates, 0.025, axis=0), np.std(replicates, axis=0)

    return call_confint, {"numpy": call_numpy}


def build_simulation_calls(n, replication_count):
    """Build calls that return the coverage of the t interval for a mean flight delay, and its Monte Carlo error."""
    delays = ci.example("flights")["arr_delay"].drop_nulls().to_numpy().astype(float)
    population_mean = delays.mean()

    def call_confint():
        simulation = ci.mean(delays).simulate(n, replication_count, seed=1)
        return np.array([simulation.coverage]), np.array([simulation.coverage_error])

    def call_numpy():
        rng = np.random.default_rng(1)
        covered_count = 0
        for _ in range(replication_count // SIMULATION_BATCH_SIZE):
            samples = delays[rng.integers(len(delays), size=(SIMULATION_BATCH_SIZE, n))]
            margin = stats.t.ppf(0.975, n - 1) * samples.std(axis=1, ddof=1) / n**0.5
            covered_count += np.count_nonzero(np.abs(samples.mean(axis=1) - population_mean) <= margin)
        coverage = covered_count / replication_count
        return coverage, np.sqrt(coverage * (1 - coverage) / replication_count)

    return call_confint, {"numpy": call_numpy}


def build_prediction_calls(regression, interval):
    """Build the prediction of n / 2 new rows, whose peer is the fit itself. No cached result survives between calls."""

    def call_confint():
        fit = get_cached_fit(ci.ols, regression)
        for cached_attribute in ("quadratic_forms", "_conformal_models"):
            vars(fit._table.model).pop(cached_attribute, None)
        fit.predict(make_table(regression.n // 2, regression.p), interval)
        return fit.estimate, fit.std_error

    return call_confint, {"confint": build_confint_call(ci.ols, regression)}


def build_marginal_effect_calls(regression):
    """Build calls that compute the average marginal effects of a logit that is already fitted."""

    @cache
    def get_statsmodels_fit():
        import statsmodels.formula.api as smf

        return smf.logit(regression.formula, regression.table).fit(disp=0, cov_type="HC0")

    def call_confint():
        effects = get_cached_fit(ci.logit, regression, vcov="HC0").marginal_effects()
        return effects.estimate, effects.std_error

    def call_statsmodels():
        effects = get_statsmodels_fit().get_margeff(dummy=True)
        return effects.margeff, effects.margeff_se

    return call_confint, {"statsmodels": call_statsmodels}


def build_fixed_effect_calls(n, p, is_well_connected):
    """Build calls that absorb worker and firm effects, and cluster by worker."""
    formula = build_formula("y", p) + " | worker + firm"

    def call_confint():
        fit = ci.ols(formula, make_panel(n, p, is_well_connected), vcov="CR1", cluster="worker")
        return fit.estimate, fit.std_error

    def build_peer_call(library):
        def call():
            options = {"vcov": {"CRV1": "worker"}, "copy_data": False, "store_data": False}
            fit = import_module(library).feols(formula, make_panel(n, p, is_well_connected), **options)
            fit.confint()
            return fit.coef(), fit.se()

        return call

    libraries = FIXEST_LIBRARIES if is_well_connected else ["fereg"]  # pyfixest does not converge on the other panel
    return call_confint, {library: build_peer_call(library) for library in libraries}


def compute_interquartile_mean(x):
    """Compute the mean of the middle half of x, a statistic for which confint has no fast path."""
    return np.sort(x)[len(x) // 4 : -len(x) // 4].mean()


def workloads(n=2_000_000, p=20):
    """Build the rows of the speed table. n and p are the size of the large regressions."""
    large_linear = Regression("y", n, p)
    large_binary = Regression("event", n, p)
    large_counts = Regression("count", n, p)
    small_linear = Regression("y", 1000, 5)
    small_binary = Regression("event", 1000, 5)
    grouped_linear = Regression("y", 200_000, 3)
    medium_n = n // 10
    medium_p = p // 2
    medium_linear = Regression("y", medium_n, medium_p)
    size = f"{n / 1e6:g}M × {p}"
    hc2_call = build_confint_call(ci.ols, large_linear, vcov="HC2")
    return [
        Workload(f"OLS, {size}, HC2", 4, hc2_call, build_regression_peers(large_linear, "HC2", "HC2")),
        Workload(
            f"OLS, {size}, default against HC2",
            3,
            build_confint_call(ci.ols, large_linear),
            build_regression_peers(large_linear, "HC2", libraries=["fereg"]),
            comparable=hc2_call,
        ),
        Workload(
            f"OLS, {size}, CR1, 1,000 clusters",
            3,
            build_confint_call(ci.ols, large_linear, vcov="CR1", cluster="g"),
            build_regression_peers(large_linear, {"CRV1": "g"}, "cluster"),
        ),
        Workload(
            f"OLS, {size}, default against CRV3",
            4,
            build_confint_call(ci.ols, large_linear, cluster="g"),
            build_regression_peers(large_linear, {"CRV3": "g"}, libraries=["fereg"]),
            comparable=build_confint_call(ci.ols, large_linear, vcov="CR3", cluster="g"),
            tolerance=1e-3,  # fereg scales by G / (G − 1)
        ),
        Workload(
            f"logit, {size}, HC1",
            4,
            build_confint_call(ci.logit, large_binary, vcov="HC1"),
            build_regression_peers(large_binary, "HC1", "HC1", family="logit")
            | {"glum": build_glum_call("binomial", large_binary)},
            tolerance=1e-3,
        ),
        Workload(
            f"Poisson, {size}, HC1",
            4,
            build_confint_call(ci.glm, large_counts, family="poisson", vcov="HC1"),
            build_regression_peers(large_counts, "HC1", "HC1", family="poisson")
            | {"glum": build_glum_call("poisson", large_counts)},
            tolerance=1e-3,
        ),
        Workload(
            f"quantile regression, {medium_n // 1000:,}k × {medium_p}",
            3,
            build_confint_call(ci.quantreg, medium_linear, q=0.75),
            {
                "pyqreg2": build_quantile_call("pyqreg", medium_linear, 0.75),
                "statsmodels": build_quantile_call("statsmodels.formula.api", medium_linear, 0.75),
            },
            tolerance=0.1,  # the peers estimate the density with kernels
        ),
        Workload(
            f"custom loss, {medium_n // 1000:,}k × {medium_p + 1}, default against HC0",
            10,
            build_custom_loss_call(medium_n, medium_p),
            {"delicatessen": build_delicatessen_call(medium_n, medium_p)},
            comparable=build_custom_loss_call(medium_n, medium_p, vcov="HC0"),
            tolerance=1e-2,  # delicatessen differentiates numerically
        ),
        Workload(
            "custom loss, including compilation",
            3,
            build_custom_loss_call(medium_n, medium_p, includes_compilation=True),
            {"delicatessen": build_delicatessen_call(medium_n, medium_p)},
            comparable=build_custom_loss_call(medium_n, medium_p, vcov="HC0"),
            tolerance=1e-2,
        ),
        Workload(
            "OLS, 1,000 × 5, default against HC1",
            3,
            build_confint_call(ci.ols, small_linear),
            build_regression_peers(small_linear, "HC1", "HC1"),
            comparable=build_confint_call(ci.ols, small_linear, vcov="HC1"),
        ),
        Workload(
            "logit, 1,000 × 5, default against HC1",
            3,
            build_confint_call(ci.logit, small_binary),
            build_regression_peers(small_binary, "HC1", "HC1", family="logit")
            | {"glum": build_glum_call("binomial", small_binary)},
            comparable=build_confint_call(ci.logit, small_binary, vcov="HC1"),
            tolerance=5e-3,  # statsmodels omits the factor n / (n − p)
        ),
        Workload(
            "1,000 groups of 200 × 3, default against HC1",
            30,
            build_confint_call(ci.ols, grouped_linear, by="g"),
            build_regression_peers(grouped_linear, "HC1", libraries=["fereg"], split="g"),
            comparable=build_confint_call(ci.ols, grouped_linear, by="g", vcov="HC1"),
        ),
        Workload(
            f"two absorbed effects, {size}, CR1",
            2,
            *build_fixed_effect_calls(n, p, is_well_connected=True),
            tolerance=1e-2,
        ),
        Workload(
            f"absorbed, poorly connected, {n / 2e6:g}M × 3",
            1,
            *build_fixed_effect_calls(n // 2, 3, is_well_connected=False),
            tolerance=1e-2,
        ),
        Workload("predicting n / 2 means, against the fit", 0.5, *build_prediction_calls(large_linear, "mean")),
        Workload(
            "predicting n / 2 observations, against the fit", 0.5, *build_prediction_calls(large_linear, "observation")
        ),
        Workload(
            f"marginal effects of a logit, {n / 2e6:g}M × {p}",
            5,
            *build_marginal_effect_calls(Regression("event", n // 2, p)),
        ),
        # These agree within their Monte Carlo error.
        Workload("BCa for a mean, n = 20k", 25, *build_bootstrap_calls(np.mean, 20_000, "bca"), tolerance=0.2),
        Workload(
            "percentile for a median, n = 20k",
            100,
            *build_bootstrap_calls(np.median, 20_000, "percentile"),
            tolerance=0.2,
        ),
        Workload(
            "BCa for a Python function, n = 200",
            1,
            *build_bootstrap_calls(compute_interquartile_mean, 200, "bca"),
            tolerance=0.2,
        ),
        Workload(
            "pairs for OLS, 10k × 10, 999 resamples",
            5,
            *build_pairs_bootstrap_calls(Regression("y", 10_000, 10), 999),
            tolerance=0.5,
        ),
        Workload("1M replications of a mean, n = 500", 4, *build_simulation_calls(500, 1_000_000), tolerance=5),
    ]
