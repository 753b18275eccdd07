"""Estimate the coverage and the width of nominal 95% intervals, with confint's own simulation.

python benchmarks/interval_coverage.py [--only WORD] [--universes N] [--seed N]

It prints the tables of docs/coverage.md. Without options it also writes docs/coverage.png.
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from coverage_designs import SECTIONS, SLOW_REPLICATION_COUNT, Design
from coverage_figure import draw_figure
from tabulate import tabulate

import confint as ci

FIGURE_PATH = Path(__file__).parents[1] / "docs" / "coverage.png"
SAMPLES_PER_BATCH = 50
MIN_BATCH_COUNT = 2
MIN_REPORTED_PERCENT = 0.05
DEFAULT_VCOV = "calibrated"
BASELINE_HEADERS = ("classical", "HC1 / CR1 / HAC", "HC2 / CR2")


class CoverageSummary(NamedTuple):
    """The simulated behaviour of one kind of interval.

    Attributes:
        coverage: The percentage of samples whose interval contains the true value. A missing interval does not.
        monte_carlo_error: The standard error of `coverage`.
        median_width: The median width. The mean would be infinite if any interval were unbounded.
        failed_percent: The percentage of samples with no interval.
        unbounded_percent: The percentage of samples with an unbounded interval.
    """

    coverage: float
    monte_carlo_error: float
    median_width: float
    failed_percent: float
    unbounded_percent: float


class DesignResult(NamedTuple):
    """The summaries of one `Design`. `baselines` has None wherever the design's baselines do."""

    default: CoverageSummary
    baselines: list[CoverageSummary | None]
    alternatives: dict[str, CoverageSummary]


def summarize_simulation(simulation):
    """Summarise the intervals of a `Simulation`."""
    coverage = np.mean((simulation.lower <= simulation.truth) & (simulation.truth <= simulation.upper))
    widths = simulation.upper - simulation.lower
    return CoverageSummary(
        coverage=100 * coverage,
        monte_carlo_error=100 * np.sqrt(coverage * (1 - coverage) / widths.size),
        median_width=np.nanmedian(widths),
        failed_percent=100 * np.isnan(widths).mean(),
        unbounded_percent=100 * np.isinf(widths).mean(),
    )


def build_baseline_options(design, vcov):
    """Build the estimator's options for one baseline. The classical one ignores the dependence."""
    if vcov == "classical":
        return {"vcov": vcov}
    return {"vcov": vcov, **design.dependence} | ({"df": "satterthwaite"} if vcov == "HC2" else {})


def simulate_from_result(design, population, seed):
    """Summarise each covariance by the result's `simulate`, which fits a sample once for all that share options."""

    def simulate_covariances(vcovs, **options):
        result = design.estimator(population, **design.dependence, **options)
        simulation = result.simulate(design.n, design.replication_count, seed, vcov=vcovs)
        return {vcov: summarize_simulation(simulation[vcov]) for vcov in vcovs}

    baselines = [vcov for vcov in design.baselines if vcov]
    if design.baseline_method:
        return simulate_covariances([DEFAULT_VCOV]) | simulate_covariances(baselines, method=design.baseline_method)
    if "HC2" in baselines:
        baselines.remove("HC2")
        return simulate_covariances([DEFAULT_VCOV, *baselines]) | simulate_covariances(["HC2"], df="satterthwaite")
    return simulate_covariances([DEFAULT_VCOV, *baselines])


def simulate_from_sampler(design, draw_sample, true_value, seed):
    """Summarise each covariance by `ci.simulate`. Each draw is a batch of samples, which `by=` fits separately."""

    def draw_batch(rng):
        samples = [draw_sample(rng) for _ in range(SAMPLES_PER_BATCH)]
        columns = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
        return columns | {"sample": np.arange(SAMPLES_PER_BATCH).repeat(len(samples[0]["y"]))}

    options_by_vcov = {DEFAULT_VCOV: design.dependence}
    options_by_vcov |= {vcov: build_baseline_options(design, vcov) for vcov in design.baselines if vcov}
    batch_count = max(design.replication_count // SAMPLES_PER_BATCH, MIN_BATCH_COUNT)
    summaries = {}
    for vcov, options in options_by_vcov.items():
        estimator = partial(design.estimator, by="sample", **options)
        simulation = ci.simulate(estimator, draw_batch, [true_value] * SAMPLES_PER_BATCH, batch_count, seed)
        summaries[vcov] = summarize_simulation(simulation)
    return summaries


def build_row_sampler(population, n):
    """Build the function that draws n rows of the population, with replacement."""
    columns = {name: np.asarray(population[name]) for name in getattr(population, "columns", population)}

    def draw_sample(rng):
        rows = rng.integers(len(columns["y"]), size=n)
        return {name: values[rows] for name, values in columns.items()}

    return draw_sample


def simulate_alternative(design, population, alternative, seed):
    """Summarise an alternative. Other options get the default's samples; a `Design` is fitted one sample at a time."""
    if isinstance(alternative, Design):
        draw_sample = build_row_sampler(alternative.generate_data(np.random.default_rng(seed)), alternative.n)
        true_value = design.estimator(population).estimate
        replication_count = min(design.replication_count, SLOW_REPLICATION_COUNT)
        simulation = ci.simulate(alternative.estimator, draw_sample, true_value, replication_count, seed)
    else:
        simulation = design.estimator(population, **alternative).simulate(design.n, design.replication_count, seed)
    return summarize_simulation(simulation)


def simulate_design(design, seed):
    """Simulate the default, the baselines and the alternatives of one design."""
    population = design.generate_data(np.random.default_rng(seed)) if design.n else None
    if population is None:
        summaries = simulate_from_sampler(design, design.generate_data, 0.0, seed)
    elif design.is_derived:
        true_value = design.estimator(population).estimate
        summaries = simulate_from_sampler(design, build_row_sampler(population, design.n), true_value, seed)
    else:
        summaries = simulate_from_result(design, population, seed)
    return DesignResult(
        default=summaries[DEFAULT_VCOV],
        baselines=[summaries.get(vcov) for vcov in design.baselines],
        alternatives={
            label: simulate_alternative(design, population, alternative, seed)
            for label, alternative in design.alternatives.items()
        },
    )


def format_comparison(summary, default):
    """Format a coverage, followed by the width relative to the default's."""
    return "" if summary is None else f"{summary.coverage:.1f} ({summary.median_width / default.median_width:.2f})"


def format_default(summary):
    """Format the default's coverage, with its Monte Carlo error and any failed or unbounded intervals."""
    percent_by_label = {"failed": summary.failed_percent, "unbounded": summary.unbounded_percent}
    notes = [
        f"{percent:.1f}% {label}" for label, percent in percent_by_label.items() if percent >= MIN_REPORTED_PERCENT
    ]
    return "; ".join([f"**{summary.coverage:.1f}** ± {summary.monte_carlo_error:.1f}", *notes])


def print_table(title, headers, rows):
    """Print a Markdown heading and table."""
    print(f"### {title}\n\n{tabulate(rows, headers, 'github', disable_numparse=True)}\n", flush=True)


def print_section(title, results):
    """Print the baselines and the default of each design in a section."""
    rows = [
        [
            name,
            *(format_comparison(baseline, result.default) for baseline in result.baselines),
            format_default(result.default),
        ]
        for name, result in results.items()
    ]
    baseline_count = max(len(result.baselines) for result in results.values())
    print_table(title, ["Design", *BASELINE_HEADERS[:baseline_count], "default"], rows)


def print_alternatives(results):
    """Print the alternatives of the designs that have any."""
    rows = [
        [name, f"{result.default.coverage:.1f}", label, format_comparison(summary, result.default)]
        for name, result in results.items()
        for label, summary in result.alternatives.items()
    ]
    if rows:
        print_table("Other methods", ["Design", "default", "Method", "Its coverage"], rows)


def main():
    """Simulate the selected designs, and print each section as it finishes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the designs whose name contains this text")
    parser.add_argument("--universes", type=int, help="override the replication count of every design")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ci.InferenceWarning)
    results_by_section = {}
    for title, designs in SECTIONS.items():
        results = {}
        for name, design in designs.items():
            if arguments.only in name:
                replication_count = arguments.universes or design.replication_count
                results[name] = simulate_design(replace(design, replication_count=replication_count), arguments.seed)
        if results:
            print_section(title, results)
        results_by_section[title] = results
    print_alternatives({name: result for results in results_by_section.values() for name, result in results.items()})
    if arguments == parser.parse_args([]):
        draw_figure(results_by_section).savefig(FIGURE_PATH, dpi=110)


if __name__ == "__main__":
    main()
