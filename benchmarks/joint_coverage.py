"""Simulate the coverage of simultaneous intervals and of conformal prediction, and the size of joint tests.

python benchmarks/joint_coverage.py [--samples N] [--only simultaneous|tests|conformal]
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

import confint as ci

CLUSTER_COUNT = 15
BALANCED_CLUSTERS = np.repeat(np.arange(CLUSTER_COUNT), 20)
UNBALANCED_CLUSTERS = np.repeat(np.arange(CLUSTER_COUNT), [4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 30, 36, 80])
CLUSTER_LAYOUTS = {"balanced, 20 rows each": BALANCED_CLUSTERS, "unbalanced, 4 to 80 rows": UNBALANCED_CLUSTERS}
TERMS = ["x0", "x1", "x2", "x3", "x4"]
EQUATION_COUNTS = (2, 3, 5)
TEST_ALPHA = 0.05
PREDICTION_GRID = np.linspace(0, 3, 201)[1::2]
TOP_FIFTH = slice(-len(PREDICTION_GRID) // 5, None)


def format_percentages(indicators):
    """Format the mean over samples of each column of `indicators`, as a percentage."""
    return [f"{100 * fraction:.1f}" for fraction in np.mean(indicators, axis=0)]


def fit_clustered_sample(rng, clusters):
    """Regress y on five independent regressors. Each column has intraclass correlation 0.5."""
    data = {name: rng.normal(size=CLUSTER_COUNT)[clusters] + rng.normal(size=len(clusters)) for name in ["y", *TERMS]}
    return ci.ols("y ~ " + " + ".join(TERMS), data | {"g": clusters}, cluster="g")


# Families of intervals. Each function draws a sample, and returns its estimates and their true values.


def sample_coefficients(rng):
    """Estimate the coefficients of correlated regressors, under heteroskedasticity."""
    x = rng.normal(size=(60, 5)) + rng.normal(size=(60, 1))
    return ci.ols((0.5 + np.abs(x[:, 0])) * rng.normal(size=60), x), 0.0


def sample_clustered_coefficients(rng):
    """Estimate coefficients with unbalanced clusters."""
    return fit_clustered_sample(rng, UNBALANCED_CLUSTERS), 0.0


def sample_mean_differences(rng):
    """Compare five means with a control, where the smaller arms have the larger variances."""
    arm = np.repeat(np.arange(6), [10, 15, 20, 25, 30, 40])
    return ci.mean("y", {"y": (2 - arm / 4) * rng.normal(size=len(arm)), "arm": arm}, by="arm").compare(), 0.0


def sample_proportion_differences(rng):
    """Compare four proportions with a control."""
    data = {"y": rng.random(200) < 0.3, "arm": np.arange(200) % 5}
    return ci.proportion("y", data, by="arm").compare(), 0.0


def sample_confidence_band(rng):
    """Predict a quadratic mean on a grid, under heteroskedasticity."""
    x = rng.uniform(-1, 1, 100)
    grid = np.linspace(-1, 1, 25)
    fit = ci.ols("y ~ x + I(x**2)", {"x": x, "y": x**2 + (1 + x / 2) * rng.normal(size=100)})
    return fit.predict({"x": grid}), grid**2


INTERVAL_FAMILIES = {
    "6 coefficients, unequal variance, n = 60": sample_coefficients,
    "6 coefficients, 15 unbalanced clusters": sample_clustered_coefficients,
    "5 means against a control, n = 10 to 40": sample_mean_differences,
    "4 proportions against a control, n = 40": sample_proportion_differences,
    "a parabola at 25 points, n = 100": sample_confidence_band,
}


def simulate_simultaneous_coverage(rng, sample_count):
    """Yield the header and rows of the table of how often all intervals of a family cover together."""

    def check_joint_coverage(sample_estimates):
        pointwise, true_values = sample_estimates(rng)
        results = (pointwise, pointwise.confint(simultaneous=True))
        return [np.all((result.lower <= true_values) & (true_values <= result.upper)) for result in results]

    yield "Intervals", "pointwise", "simultaneous"
    for name, sample_estimates in INTERVAL_FAMILIES.items():
        yield name, *format_percentages([check_joint_coverage(sample_estimates) for _ in range(sample_count)])


def simulate_test_sizes(rng, sample_count):
    """Yield the header and rows of the table of how often joint tests reject a true null hypothesis."""

    def check_rejections(clusters):
        default_fit = fit_clustered_sample(rng, clusters)
        fits = (default_fit.with_vcov("CR1"), default_fit)
        return [[fit.test(*TERMS[:count]).p_value < TEST_ALPHA for fit in fits] for count in EQUATION_COUNTS]

    yield f"{CLUSTER_COUNT} clusters", "Equations", "CR1", "default"
    for name, clusters in CLUSTER_LAYOUTS.items():
        rejections = np.array([check_rejections(clusters) for _ in range(sample_count)])
        for index, equation_count in enumerate(EQUATION_COUNTS):
            yield name, equation_count, *format_percentages(rejections[:, index])


def draw_normal(rng, x):
    """Draw a linear response with standard normal errors."""
    return x + rng.normal(size=len(x))


def draw_skewed(rng, x):
    """Draw a linear response with exponential errors, whose scale grows with x."""
    return x + (0.2 + x) * rng.exponential(size=len(x))


def draw_overdispersed_counts(rng, x):
    """Draw negative binomial counts."""
    return rng.poisson(np.exp(1 + x) * rng.gamma(4, 0.25, len(x)))


def draw_rare_counts(rng, x):
    """Draw Poisson counts whose mean is at most about 1."""
    return rng.poisson(0.05 * np.exp(x))


class PredictionDesign(NamedTuple):
    """A response model and a sample size. Counts are fitted by Poisson regression, and other responses by OLS."""

    draw_response: Callable
    n: int
    is_count: bool = False


PREDICTION_DESIGNS = {
    "OLS: normal, equal variance, n = 39": PredictionDesign(draw_normal, n=39),
    "OLS: skewed, sd grows with x, n = 60": PredictionDesign(draw_skewed, n=60),
    "OLS: skewed, sd grows with x, n = 500": PredictionDesign(draw_skewed, n=500),
    "Poisson: overdispersed, n = 200": PredictionDesign(draw_overdispersed_counts, n=200, is_count=True),
    "Poisson: rare events, n = 500": PredictionDesign(draw_rare_counts, n=500, is_count=True),
}


def simulate_prediction_coverage(rng, sample_count):
    """Yield the header and rows of the table of how often prediction intervals cover new observations."""

    def compute_coverages(design):
        x = rng.uniform(0, 3, design.n)
        data = {"x": x, "y": design.draw_response(rng, x)}
        new_y = design.draw_response(rng, PREDICTION_GRID)
        fit = ci.glm("y ~ x", data, "poisson") if design.is_count else ci.ols("y ~ x", data)
        coverages = []
        for method in ["conformal"] if design.is_count else ["conformal", "normal"]:
            prediction = fit.predict({"x": PREDICTION_GRID}, "observation", method=method)
            is_covered = (prediction.lower <= new_y) & (new_y <= prediction.upper)
            coverages += [is_covered.mean(), is_covered[TOP_FIFTH].mean()]
        return coverages

    yield "New observations", "conformal", "conformal, top fifth of x", "normal", "normal, top fifth of x"
    for name, design in PREDICTION_DESIGNS.items():
        yield name, *format_percentages([compute_coverages(design) for _ in range(sample_count)])


# A study's position is its seed.
STUDIES = {
    "simultaneous": simulate_simultaneous_coverage,
    "tests": simulate_test_sizes,
    "conformal": simulate_prediction_coverage,
}


def main():
    """Run the selected studies, and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2_000)
    parser.add_argument("--only", choices=STUDIES)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ci.InferenceWarning)
    for seed, (name, simulate_study) in enumerate(STUDIES.items()):
        if arguments.only in (None, name):
            headers, *rows = simulate_study(np.random.default_rng(seed), arguments.samples)
            print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
