"""The plot of a simulation: the sampling distribution of an estimate, and some of its intervals."""

from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError
from confint._src.report.numbers import format_percentage
from confint._src.report.plots.canvas import FILL_COLOR, FOREGROUND_COLOR, PLAIN_TEXT_OPTIONS, pyplot
from confint._src.report.text import escape_control_characters

_MISS_COLOR = "#c0392b"
_COVER_MARKER_COLOR = "#5f7590"
_MAX_PLOTTED_INTERVALS = 100
_HISTOGRAM_QUANTILES = (0.0005, 0.9995)
_MIN_HALF_RANGE = 3.5  # in standard errors, on each side of the true value
_BIN_COUNT_EXPONENT = 0.4
_MIN_BIN_COUNT = 15
_MAX_BIN_COUNT = 90
_LATTICE_CHECK_COUNT = 20_000  # the number of estimates inspected for ties
_LATTICE_DIGITS = 12  # significant digits to which tied estimates agree
_MAX_LATTICE_DISTINCT_FRACTION = 0.5
_DENSITY_POINT_COUNT = 400
_AXIS_MARGIN = 0.04  # as a fraction of the range of the values


def plot_simulation(
    label: str, values: FloatArray, summary: dict[str, float], level: float, axes_pair: Any
) -> tuple[Any, Any]:
    """Plot one term's sampling distribution and intervals, on `axes_pair` or on a new figure.

    `values` has shape (4, replications): the estimate, the standard error, and the lower and upper limits.
    """
    if axes_pair is None:
        _, axes_pair = pyplot.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    if np.shape(axes_pair) != (2,):
        raise InvalidInputError(
            f"ax= must be a pair of axes, for the distribution and for the intervals; got shape {np.shape(axes_pair)}."
        )
    distribution_ax, intervals_ax = axes_pair
    estimates, _, lower, _ = values
    is_valid = np.isfinite(estimates) & ~np.isnan(lower)
    _draw_distribution(distribution_ax, estimates[is_valid], summary)
    _draw_intervals(intervals_ax, values[:, np.flatnonzero(is_valid)[:_MAX_PLOTTED_INTERVALS]], summary, level)
    for ax in axes_pair:
        ax.set_xlabel(escape_control_characters(label), **PLAIN_TEXT_OPTIONS)
        ax.set_yticks([])
        ax.spines[["top", "right", "left"]].set_visible(False)
    return distribution_ax, intervals_ax


def _draw_distribution(ax: Any, estimates: FloatArray, summary: dict[str, float]) -> None:
    """Draw a histogram of `estimates`, with a normal density centered on the true value."""
    truth = summary["truth"]
    has_std_error = summary["std_error"] > 0
    sd = summary["std_error"] if has_std_error else summary["sd"] or 1.0
    left, right = np.quantile(estimates, _HISTOGRAM_QUANTILES)
    left = min(left, truth - _MIN_HALF_RANGE * sd)
    right = max(right, truth + _MIN_HALF_RANGE * sd)
    bin_count = int(np.clip(len(estimates) ** _BIN_COUNT_EXPONENT, _MIN_BIN_COUNT, _MAX_BIN_COUNT))
    bin_width = (right - left) / bin_count
    decimals = _LATTICE_DIGITS - int(np.log10(max(abs(left), abs(right))))
    distinct = np.unique(estimates[:_LATTICE_CHECK_COUNT].round(decimals))
    if 1 < len(distinct) < _MAX_LATTICE_DISTINCT_FRACTION * min(len(estimates), _LATTICE_CHECK_COUNT):
        # The estimates lie on a lattice, as a proportion does. Give every bin the same number of lattice points.
        spacing = float(np.median(np.diff(distinct)))
        bin_width = spacing * max(round(bin_width / spacing), 1)
        left = distinct[0] - spacing * (np.ceil((distinct[0] - left) / spacing) + 0.5)
    edges = np.arange(left, right + bin_width, bin_width)
    density = np.histogram(estimates, edges)[0] / len(estimates) / bin_width
    ax.stairs(density, edges, fill=True, color=FILL_COLOR, label="estimates")
    grid = np.linspace(left, right, _DENSITY_POINT_COUNT)
    normal_density = np.exp(-0.5 * ((grid - truth) / sd) ** 2) / (sd * np.sqrt(2 * np.pi))
    normal_label = "normal, with the mean\nstandard error" if has_std_error else "normal, with their sd"
    ax.plot(grid, normal_density, color=FOREGROUND_COLOR, label=normal_label)
    ax.axvline(truth, color=FOREGROUND_COLOR, linestyle="--", linewidth=1, label="truth")
    ax.set_title(f"Estimates in {len(estimates):,} universes")
    ax.legend(frameon=False, loc="upper right", fontsize="small")


def _draw_intervals(ax: Any, values: FloatArray, summary: dict[str, float], level: float) -> None:
    """Draw one interval per replication, highlighting those that do not contain the true value."""
    estimates, _, lower, upper = values
    truth = summary["truth"]
    x_values = np.r_[estimates, lower, upper, truth]
    x_values = x_values[np.isfinite(x_values)]
    margin = _AXIS_MARGIN * (x_values.max() - x_values.min()) or 1.0
    left = x_values.min() - margin
    right = x_values.max() + margin
    rows = np.arange(len(estimates))
    is_miss = (lower > truth) | (upper < truth)
    lower = lower.clip(left, None)
    upper = upper.clip(None, right)
    for mask, line_color, line_width, marker, marker_color, marker_size in (
        (~is_miss, FILL_COLOR, 1.2, ".", _COVER_MARKER_COLOR, 2.5),
        (is_miss, _MISS_COLOR, 1.8, "x", _MISS_COLOR, 5),
    ):
        ax.hlines(rows[mask], lower[mask], upper[mask], color=line_color, linewidth=line_width)
        ax.plot(estimates[mask], rows[mask], marker, color=marker_color, markersize=marker_size)
    ax.axvline(truth, color=FOREGROUND_COLOR, linestyle="--", linewidth=1)
    ax.set(xlim=(left, right), ylim=(len(rows), -1))
    ax.set_title(
        f"{format_percentage(level)} intervals: {is_miss.sum()} of these {len(rows)} miss (×); "
        f"{summary['coverage']:.1%} of all cover"
    )
