"""The designs of the coverage study: an estimator, its data, and the intervals that are compared."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import coverage_data as data
import jax.numpy as jnp
import numpy as np
from coverage_data import build_population
from scipy import stats

import confint as ci

ROW_BASELINES = ("classical", "HC1")
CLUSTER_BASELINES = ("classical", "CR1")
TIME_BASELINES = ("classical", "HAC")
ROBUST_ROW_BASELINES = (None, "HC1")
ROBUST_CLUSTER_BASELINES = (None, "CR1")
SLOW_REPLICATION_COUNT = 2_000  # for the expensive designs
HALL_ALTERNATIVE = {'`method="skew"`': {"method": "skew"}}


@dataclass(frozen=True)
class Design:
    """One row of the coverage study.

    Attributes:
        estimator: The function of a table and options that returns the one estimate of interest.
        generate_data: A generator of `coverage_data`. It returns a population if `n` is given, and else one sample.
        n: The number of rows or clusters that each sample draws from the population.
        replication_count: The number of samples.
        dependence: The options that declare clusters or time.
        baselines: The covariances that are compared with the default. None marks one that the estimator lacks.
        baseline_method: The interval method of the baselines, if it is not the default one.
        is_derived: Whether the estimate is a derived quantity, which has no `simulate` method.
        alternatives: By label, other options or another `Design`, for a design in which the default undercovers.
    """

    estimator: Callable
    generate_data: Callable
    n: int | None = None
    replication_count: int = 10_000
    dependence: dict = field(default_factory=dict)
    baselines: tuple = ROW_BASELINES
    baseline_method: str | None = None
    is_derived: bool = False
    alternatives: dict = field(default_factory=dict)


def build_clustered_design(*arguments, baselines=CLUSTER_BASELINES, **options):
    """Build a `Design` that is clustered by the column g."""
    return Design(*arguments, dependence={"cluster": "g"}, baselines=baselines, **options)


def add_bell_mccaffrey_baseline(designs):
    """Add the strongest baseline for regressions: HC2 or CR2, with Satterthwaite df."""
    return {
        name: replace(design, baselines=(*design.baselines, "CR2" if design.dependence else "HC2"))
        for name, design in designs.items()
    }


def build_slope_estimator(estimator, formula="y ~ x", **fixed_options):
    """Build the estimator of the coefficient of x."""
    return lambda table, **options: estimator(formula, table, **fixed_options, **options)["x"]


def build_likelihood_estimator(distribution, parameter, **fixed_parameters):
    """Build the maximum likelihood estimator of one parameter of a SciPy distribution."""
    return lambda table, **options: ci.mle(distribution, "y", table, fixed=fixed_parameters, **options)[parameter]


def estimate_growth_rate(table, **options):
    """Estimate b in y = a·exp(b·x), by nonlinear least squares."""
    return ci.nls("y ~ a * exp(b * x)", table, {"a": 1, "b": 0}, **options)["b"]


def estimate_log_cosh_slope(table, **options):
    """Estimate the slope that minimises the log-cosh loss."""

    def compute_loss(theta, row):
        residual = row["y"] - theta["a"] - theta["b"] * row["x"]
        return jnp.logaddexp(residual, -residual)

    return ci.minimize(compute_loss, table, {"a": 0, "b": 0}, **options)["b"]


def estimate_multiplicative_slope(table, **options):
    """Estimate b in y = exp(a + b·x)·error, from the moment conditions with instruments 1 and tanh(x)."""

    def compute_moments(theta, row):
        residual = row["y"] * jnp.exp(-theta["a"] - theta["b"] * row["x"]) - 1
        return residual, residual * jnp.tanh(row["x"])

    return ci.solve(compute_moments, table, {"a": 0, "b": 0}, **options)["b"]


def build_difference_estimator(estimator):
    """Build the estimator of a difference between two arms.

    The default is `compare`. The baselines regress on the arm, which under "classical" gives the pooled t interval.
    """

    def estimate_difference(table, by, **options):
        if options:
            return estimate_ols_slope(table, by=by, **options)
        return estimator("y", table, by=[by, "x"]).compare(reference={"x": 0})

    return estimate_difference


def estimate_risk_difference(table, **options):
    """Estimate the average marginal effect of x in a logit model."""
    return ci.logit("y ~ x", table, **options).marginal_effects()["x"]


def build_mean_bootstrap_alternative(generate_data, n, **options):
    """Build the alternative that is the studentized bootstrap of a mean."""

    def bootstrap_mean(table):
        return estimate_mean(table, **options).bootstrap(method="studentized", resamples=999, seed=1)

    return {"studentized bootstrap": Design(bootstrap_mean, generate_data, n)}


def build_sd_bootstrap_alternative(generate_data, n):
    """Build the alternative that is the studentized bootstrap of a standard deviation."""

    def bootstrap_sd(table):
        return ci.bootstrap(np.std, table["y"], method="studentized", resamples=199, seed=1)

    return {"studentized bootstrap of `np.std`": Design(bootstrap_sd, generate_data, n)}


estimate_mean = partial(ci.mean, "y")
estimate_proportion = partial(ci.proportion, "y")
estimate_ratio = partial(ci.ratio, "y", "x")
estimate_median = partial(ci.median, "y")
estimate_top_decile = partial(ci.quantile, "y", q=0.9)
estimate_ols_slope = build_slope_estimator(ci.ols)
estimate_huber_slope = build_slope_estimator(ci.huber)
estimate_iv_slope = build_slope_estimator(ci.iv, "y ~ [x ~ z]")
estimate_poisson_slope = build_slope_estimator(ci.glm, family="poisson")
estimate_negbin_slope = build_slope_estimator(ci.glm, family="negbin")
estimate_gamma_shape = build_likelihood_estimator(stats.gamma, "a", loc=0)

SECTIONS = {
    "Means, proportions and quantiles": {
        "mean: normal, n = 10": Design(estimate_mean, build_population(data.draw_normal), 10),
        "mean: flight delays*, n = 500": Design(estimate_mean, data.load_flights, 500),
        "mean: flight delays*, n = 50": Design(
            estimate_mean,
            data.load_flights,
            50,
            alternatives=HALL_ALTERNATIVE | build_mean_bootstrap_alternative(data.load_flights, 50),
        ),
        "mean: lognormal, n = 20": Design(
            estimate_mean,
            build_population(data.draw_lognormal),
            20,
            alternatives=HALL_ALTERNATIVE | build_mean_bootstrap_alternative(build_population(data.draw_lognormal), 20),
        ),
        "mean: flight delays*, 15 days as clusters": build_clustered_design(
            estimate_mean,
            data.load_flights,
            15,
            SLOW_REPLICATION_COUNT,
            alternatives=build_mean_bootstrap_alternative(data.load_daily_flights, 15, weights="w"),
        ),
        "proportion: flights 2 hours late*, n = 100": Design(
            partial(ci.proportion, "y > 120"), data.load_flights, 100, baseline_method="wald"
        ),
        "proportion: 15 clusters of 10": build_clustered_design(
            estimate_proportion, build_population(data.draw_binary, 10), 15, baseline_method="wald"
        ),
        "ratio: diamond price per carat*, n = 50": Design(
            estimate_ratio, data.load_diamonds, 50, baselines=ROBUST_ROW_BASELINES
        ),
        "median: lognormal, n = 50": Design(estimate_median, build_population(data.draw_log_linear), 50),
        "median: 20 clusters of 10": build_clustered_design(
            estimate_median, build_population(data.draw_heteroskedastic, 10), 20
        ),
        "quantile 0.9: wages*, n = 100": Design(estimate_top_decile, data.load_wages, 100),
        "quantile 0.9: lognormal weights, n = 100": Design(
            partial(estimate_top_decile, weights="w"), data.generate_weighted_population, 100
        ),
    },
    "Least squares": add_bell_mccaffrey_baseline(
        {
            "ols: normal, equal variance, n = 30": Design(estimate_ols_slope, build_population(data.draw_normal), 30),
            "ols: lognormal x, sd ∝ x, n = 100": Design(
                estimate_ols_slope, build_population(data.draw_proportional_sd, transform_regressor=np.exp), 100
            ),
            "ols: 3 of 30 treated, at twice the sd": Design(estimate_ols_slope, data.sample_few_treated),
            "ols: diamond price on weight*, n = 100": Design(estimate_ols_slope, data.load_diamonds, 100),
            "ols: 10 unbalanced clusters, 3 treated": build_clustered_design(
                estimate_ols_slope, data.sample_unbalanced_clusters
            ),
            "ols: lognormal x, sd ∝ x, 20 clusters of 10": build_clustered_design(
                estimate_ols_slope, build_population(data.draw_proportional_sd, 10, np.exp), 20
            ),
        }
    ),
    "Generalised linear models": add_bell_mccaffrey_baseline(
        {
            "logit: any hospital stay*, n = 100": Design(
                build_slope_estimator(ci.logit), data.load_hospital_stays, 100
            ),
            "probit: misspecified link, n = 50": Design(
                build_slope_estimator(ci.glm, family="binomial", link="probit"), build_population(data.draw_binary), 50
            ),
            "cloglog: misspecified link, 20 clusters of 10": build_clustered_design(
                build_slope_estimator(ci.glm, family="binomial", link="cloglog"),
                build_population(data.draw_binary, 10),
                20,
            ),
            "Poisson: doctor visits*, n = 100": Design(estimate_poisson_slope, data.load_doctor_visits, 100),
            "Poisson: overdispersed, n = 50": Design(
                estimate_poisson_slope, build_population(data.draw_overdispersed), 50
            ),
            "negbin: doctor visits*, n = 100": Design(estimate_negbin_slope, data.load_doctor_visits, 100),
            "gamma: wages on schooling*, n = 50": Design(
                build_slope_estimator(ci.glm, family="gamma"), data.load_wages, 50
            ),
        }
    ),
    "Huber and quantile regression": {
        "huber: unequal variance, n = 50": Design(
            estimate_huber_slope, build_population(data.draw_heteroskedastic), 50, baselines=ROBUST_ROW_BASELINES
        ),
        "huber: unequal variance, 20 clusters of 10": build_clustered_design(
            estimate_huber_slope,
            build_population(data.draw_heteroskedastic, 10),
            20,
            baselines=ROBUST_CLUSTER_BASELINES,
        ),
        "quantreg 0.5: unequal variance, n = 50": Design(
            build_slope_estimator(ci.quantreg),
            build_population(data.draw_heteroskedastic),
            50,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
        "quantreg 0.5: unequal variance, 20 clusters of 10": build_clustered_design(
            build_slope_estimator(ci.quantreg),
            build_population(data.draw_heteroskedastic, 10),
            20,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_CLUSTER_BASELINES,
        ),
        "quantreg 0.75: diamonds*, n = 100": Design(
            build_slope_estimator(ci.quantreg, q=0.75),
            data.load_diamonds,
            100,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
        "quantreg 0.9: unequal variance, n = 200": Design(
            build_slope_estimator(ci.quantreg, q=0.9),
            build_population(data.draw_heteroskedastic),
            200,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
        "quantreg 0.9: unequal variance, lognormal x, n = 50": Design(
            build_slope_estimator(ci.quantreg, q=0.9),
            build_population(data.draw_heteroskedastic, transform_regressor=np.exp),
            50,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
    },
    "User-defined estimators": {
        "mle: gamma shape, n = 50": Design(
            estimate_gamma_shape, build_population(data.draw_gamma), 50, SLOW_REPLICATION_COUNT
        ),
        "mle: normal scale of lognormal data, n = 100": Design(
            build_likelihood_estimator(stats.norm, "scale"),
            build_population(data.draw_log_linear),
            100,
            SLOW_REPLICATION_COUNT,
            alternatives=build_sd_bootstrap_alternative(build_population(data.draw_log_linear), 100),
        ),
        "nls: growth, sd ∝ mean, n = 50": Design(
            estimate_growth_rate, build_population(data.draw_exponential_growth), 50, SLOW_REPLICATION_COUNT
        ),
        "minimize: log-cosh, unequal variance, n = 50": Design(
            estimate_log_cosh_slope,
            build_population(data.draw_heteroskedastic),
            50,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
        "solve: multiplicative errors, n = 50": Design(
            estimate_multiplicative_slope,
            build_population(data.draw_log_linear),
            50,
            SLOW_REPLICATION_COUNT,
            baselines=ROBUST_ROW_BASELINES,
        ),
    },
    "Time, panels and instruments": {
        "mean: autocorrelation 0.7, n = 200": Design(
            estimate_mean, data.sample_time_series, dependence={"time": "t"}, baselines=TIME_BASELINES
        ),
        "ols: autocorrelation 0.7, n = 200": Design(
            estimate_ols_slope, data.sample_time_series, dependence={"time": "t"}, baselines=TIME_BASELINES
        ),
        "ols: 15 × 12 two-way clusters": Design(
            estimate_ols_slope,
            data.sample_two_way_clusters,
            dependence={"cluster": ["g", "h"]},
            baselines=CLUSTER_BASELINES,
        ),
        "ols: difference in differences, 4 of 20 treated": build_clustered_design(
            build_slope_estimator(ci.ols, "y ~ x | g + t"),
            data.sample_treated_panel,
            replication_count=SLOW_REPLICATION_COUNT,
        ),
        "Poisson: 30 absorbed units of 5 rows": build_clustered_design(
            build_slope_estimator(ci.glm, "y ~ x | g", family="poisson"),
            data.sample_count_panel,
            replication_count=SLOW_REPLICATION_COUNT,
        ),
        "iv: first-stage F near 5, n = 200": Design(estimate_iv_slope, data.build_iv_population(5, 200), 200),
        "iv: first-stage F near 50, n = 200": Design(estimate_iv_slope, data.build_iv_population(50, 200), 200),
        "iv: mothers' work on family size*, n = 5,000": Design(
            estimate_iv_slope, data.load_fertility, 5_000, SLOW_REPLICATION_COUNT
        ),
    },
    "Derived quantities": {
        "compare: means of 10 and 30, sd 2 and 1": Design(
            build_difference_estimator(ci.mean), data.sample_heteroskedastic_arms
        ),
        "compare: proportions of 0.15 in 25 and 75": Design(
            build_difference_estimator(ci.proportion), data.sample_binary_arms
        ),
        "marginal effect: hospital stay*, n = 100": Design(
            estimate_risk_difference, data.load_hospital_stays, 100, is_derived=True
        ),
    },
}
