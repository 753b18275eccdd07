"""Plots of a fitted curve over its data, and of residuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.report.plots.canvas import (
    FOREGROUND_COLOR,
    PLAIN_TEXT_OPTIONS,
    Axes,
    add_legend,
    prepare_axes,
    set_axes_labels,
    truncate_label,
)

_MAX_SCATTER_POINTS = 5_000  # more points are drawn as a density
_MAX_LARGE_MARKER_POINTS = 300
_DENSITY_X_BINS = 140
_DENSITY_Y_BINS = 100
_MIN_INTEGER_BIN_RANGE = 10
_MAX_MEAN_BINS = 20
_MIN_RESIDUAL_BINS = 3
_MIN_ROWS_PER_RESIDUAL_BIN = 15
_JITTER = 0.25  # of the distance between levels
_LEVEL_MEAN_OFFSET = 0.15  # moves an observed proportion off its level's interval
_MAX_UNROTATED_TICK_CHARACTERS = 50  # over all tick labels
_MAX_TICK_LABEL_LENGTH = 24
_LEGEND_ROW_HEIGHT = 0.06  # as a fraction of the y range
_MAX_BAR_WIDTH = 13  # points; wider than the marker, which would hide a short interval
_TOTAL_BAR_WIDTH = 300  # points
_BAND_COLOR = "#2a78b5"
_BIN_MEAN_COLOR = "#a8321f"

LegendEntries = dict[str, Any]  # matplotlib handles by label


class ScatterData(NamedTuple):
    """The coordinates of the observations, and their weights if any."""

    x: FloatArray
    y: FloatArray
    weights: FloatArray | None


class PredictionCurve(NamedTuple):
    """A fit evaluated on a grid of one predictor.

    Attributes:
        x: The grid, which is 0, 1, ... for a categorical predictor.
        levels: The name of each grid point, for a categorical predictor.
        estimate: The fitted mean at each grid point.
        bands: Lower and upper limits by label: the confidence band, and then optionally the prediction band.
        has_fixed_predictors: Whether there are other predictors, which are fixed in the curve but vary in the data.
    """

    x: FloatArray
    levels: Sequence[str] | None
    estimate: FloatArray
    bands: dict[str, tuple[FloatArray, FloatArray]]
    has_fixed_predictors: bool


def plot_curve(
    scatter: ScatterData,
    curve: PredictionCurve,
    title: str,
    x_label: str,
    y_label: str,
    footnotes: Sequence[str],
    target_ax: Any,
) -> Axes:
    """Plot `curve` and its bands over the observations, on `target_ax` or on a new figure."""
    ax = prepare_axes(target_ax)
    jittered = scatter
    if curve.levels is not None:
        jittered = scatter._replace(x=scatter.x + np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(scatter.x)))
    entries = _draw_observations(ax, jittered)
    if ((scatter.y == 0) | (scatter.y == 1)).all():  # a scatter of binary outcomes is hard to read without bin means
        x_means, y_means = _compute_bin_means(scatter, _MAX_MEAN_BINS if curve.levels is None else len(scatter.x))
        x_offset = 0 if curve.levels is None else _LEVEL_MEAN_OFFSET
        label = "observed proportion in all rows" if curve.has_fixed_predictors else "observed proportion"
        [entries[label]] = ax.plot(x_means - x_offset, y_means, "x", color=_BIN_MEAN_COLOR, zorder=5)
    if curve.levels is None:
        entries |= _draw_bands(ax, curve)
        if (scatter.x == np.rint(scatter.x)).all() and ax.get_xscale() == "linear":  # integers, such as years
            ax.locator_params(axis="x", integer=True)
    else:
        entries |= _draw_level_intervals(ax, curve)
        needs_rotation = sum(map(len, curve.levels)) > _MAX_UNROTATED_TICK_CHARACTERS
        rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if needs_rotation else {}
        ax.set_xticks(
            curve.x,
            [truncate_label(level, _MAX_TICK_LABEL_LENGTH) for level in curve.levels],
            **rotation,
            **PLAIN_TEXT_OPTIONS,
        )
        ax.set_xlim(-0.6, len(curve.x) - 0.4)
    _add_legend_and_labels(ax, entries, title, x_label, y_label, footnotes)
    return ax


def plot_residuals(scatter: ScatterData, title: str, response_name: str, target_ax: Any) -> Axes:
    """Plot residuals against fitted values, with their bin means, on `target_ax` or on a new figure."""
    ax = prepare_axes(target_ax)
    entries = _draw_observations(ax, scatter)
    ax.axhline(0, color=FOREGROUND_COLOR, linestyle="--", linewidth=1)
    bin_count = min(len(scatter.x) // _MIN_ROWS_PER_RESIDUAL_BIN, _MAX_MEAN_BINS)
    if bin_count >= _MIN_RESIDUAL_BINS:
        x_means, y_means = _compute_bin_means(scatter, bin_count)
        [entries["mean in bins"]] = ax.plot(x_means, y_means, "o-", color=_BIN_MEAN_COLOR, markersize=4, linewidth=1.5)
    _add_legend_and_labels(ax, entries, title, f"Fitted {response_name}", "Residual", [])
    return ax


def _add_legend_and_labels(
    ax: Axes, entries: LegendEntries, title: str, x_label: str, y_label: str, footnotes: Sequence[str]
) -> None:
    """Label the plot, and extend the y axis for the legend: automatic placement is slow with a million points."""
    bottom, top = ax.get_ylim()
    legend_row_count = (len(entries) + 1) // 2
    ax.set_ylim(bottom, top + (top - bottom) * _LEGEND_ROW_HEIGHT * legend_row_count)
    add_legend(ax, list(entries.values()), list(entries), loc="upper left", ncols=2, borderaxespad=0.2)
    set_axes_labels(ax, title, x_label, y_label, footnotes)


def _draw_bands(ax: Axes, curve: PredictionCurve) -> LegendEntries:
    """Draw the fit along a numeric predictor, with a shaded confidence band and a dashed prediction band."""
    [fit_handle] = ax.plot(curve.x, curve.estimate, color=FOREGROUND_COLOR, linewidth=1.5, zorder=4)
    entries: LegendEntries = {"fit": fit_handle}
    for index, (label, (lower, upper)) in enumerate(curve.bands.items()):
        if index == 0:
            entries[label] = ax.fill_between(curve.x, lower, upper, color=_BAND_COLOR, alpha=0.4, linewidth=0, zorder=3)
        else:
            entries[label] = ax.plot(curve.x, np.c_[lower, upper], "--", color=_BAND_COLOR, linewidth=1.3, zorder=3)[0]
    return entries


def _draw_level_intervals(ax: Axes, curve: PredictionCurve) -> LegendEntries:
    """Draw the fit at each level, with a thick confidence interval and a dashed prediction interval."""
    [fit_handle] = ax.plot(
        curve.x, curve.estimate, "o", color=FOREGROUND_COLOR, markerfacecolor="white", markersize=5, zorder=4
    )
    entries: LegendEntries = {"fit": fit_handle}
    bar_width = min(_MAX_BAR_WIDTH, _TOTAL_BAR_WIDTH / len(curve.x))
    for index, (label, (lower, upper)) in enumerate(curve.bands.items()):
        is_prediction = index > 0
        style: dict[str, Any] = (
            {"color": _BAND_COLOR, "linestyle": "--"}
            if is_prediction
            else {"color": FOREGROUND_COLOR, "linewidth": bar_width}
        )
        entries[label] = ax.vlines(curve.x, lower, upper, zorder=3 - index / 2, **style)
        if is_prediction:
            ax.plot(curve.x, np.c_[lower, upper], "_", color=_BAND_COLOR, markersize=12, markeredgewidth=1.5)
    return entries


def _draw_observations(ax: Axes, scatter: ScatterData) -> LegendEntries:
    """Draw the observations as a scatter plot, or as a two-dimensional histogram if there are many."""
    if len(scatter.x) <= _MAX_SCATTER_POINTS:
        is_sparse = len(scatter.x) <= _MAX_LARGE_MARKER_POINTS
        marker_size = 4 if is_sparse else 2.5
        alpha = 0.8 if is_sparse else 0.45
        [handle] = ax.plot(
            scatter.x, scatter.y, "o", color="#808080", markersize=marker_size, alpha=alpha, markeredgewidth=0
        )
        return {"data": handle}
    from matplotlib import colors, patches

    x_bins, x_edges = _assign_bins(scatter.x, _DENSITY_X_BINS)
    y_bins, y_edges = _assign_bins(scatter.y, _DENSITY_Y_BINS)
    shape = (len(y_edges) - 1, len(x_edges) - 1)
    density = np.bincount(y_bins * shape[1] + x_bins, scatter.weights, shape[0] * shape[1]).reshape(shape)
    colormap = colors.LinearSegmentedColormap.from_list("density", ["#dedede", "#686868"])
    mesh = ax.pcolormesh(x_edges, y_edges, np.ma.masked_equal(density, 0), cmap=colormap, norm="log", rasterized=True)
    mesh.sticky_edges.x.clear()
    mesh.sticky_edges.y.clear()
    ax.autoscale_view()
    return {f"{len(scatter.x):,} rows (darker is denser)": patches.Patch(color="#aaaaaa")}


def _assign_bins(values: FloatArray, bin_count: int) -> tuple[IntArray, FloatArray]:
    """Return each value's bin index, and the edges. Integer data gets an integer bin width, which avoids aliasing."""
    start = float(values.min())
    value_range = float(values.max()) - start
    bin_width = value_range / bin_count or 1.0
    if value_range >= _MIN_INTEGER_BIN_RANGE and (values == np.rint(values)).all():
        bin_width = float(np.ceil(bin_width))
        start -= 0.5
    else:
        start -= bin_width / 2
    bin_indices = ((values - start) / bin_width).astype(np.int64)
    return bin_indices, start + bin_width * np.arange(bin_indices.max() + 2)


def _compute_bin_means(scatter: ScatterData, bin_count: int) -> tuple[FloatArray, FloatArray]:
    """Compute the weighted means of x and y in bins of about equal row counts. Tied values of x share a bin."""
    sorted_x = np.sort(scatter.x)
    edges = np.unique(sorted_x[np.linspace(0, len(sorted_x), bin_count, endpoint=False).astype(np.int64)])
    bin_indices = np.searchsorted(edges, scatter.x, "right") - 1
    weights = np.ones(len(bin_indices)) if scatter.weights is None else scatter.weights
    bin_weights = np.bincount(bin_indices, weights)
    x_means = np.bincount(bin_indices, weights * scatter.x) / bin_weights
    y_means = np.bincount(bin_indices, weights * scatter.y) / bin_weights
    return x_means, y_means
