"""The coefficient plot: a marker for each estimate, and a horizontal line for its interval."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import InvalidInputError, UnsupportedOptionError
from confint._src.report.columns import MAX_PLOTTED_COLUMNS, ResultColumn
from confint._src.report.plots.canvas import (
    FOREGROUND_COLOR,
    PLAIN_TEXT_OPTIONS,
    Axes,
    add_legend,
    prepare_axes,
    set_axes_labels,
    truncate_label,
)

_MAX_LABELED_ROWS = 60  # with more rows, the plot is dense and only some are labeled
_DENSE_LABEL_COUNT = 25
_DENSE_FIGURE_HEIGHT = 7  # inches
_MAX_FIGURE_HEIGHT = 16  # inches
_SERIES_SPREAD = 0.7  # the fraction of a row's height that its series occupy
_AXIS_MARGIN = 0.08  # as a fraction of the range of the values
_MAX_LOG10_LIMIT = 100
_MAX_LINEAR_TICK_RATIO = 6  # a log axis with a smaller ratio of its limits gets evenly spaced tick values
_MAX_SUBDECADE_TICK_RATIO = 2000  # and one with a larger ratio gets ticks only at powers of ten
_MARKERS = "osD^vPX*"
_COLORS = (FOREGROUND_COLOR, "#2a78b5", "#d9822b", "#3a8f5c", "#8e4a9e", "#b03a3a", "#7a7a7a", "#8a6d1d")


def plot_comparison_table(
    title: str, rows: Sequence[str], columns: Sequence[ResultColumn], keeps_intercept: bool, target_ax: Any
) -> Axes:
    """Plot the columns of a comparison table. Omit the intercept, unless `keeps_intercept` or it is the only row."""
    if len(columns) > MAX_PLOTTED_COLUMNS:
        raise UnsupportedOptionError(
            f"plot() supports at most {MAX_PLOTTED_COLUMNS} columns; the table has {len(columns)}. "
            "Pass fewer results or groups to table()."
        )
    plotted_rows = [row for row in rows if keeps_intercept or row != "Intercept"] or rows
    plotted_columns = []
    for column in columns:
        indices = {row: column.estimate_indices[row] for row in plotted_rows if row in column.estimate_indices}
        plotted_columns.append(replace(column, estimate_indices=indices))
    return plot_intervals(title, plotted_rows, plotted_columns, target_ax)


def plot_intervals(title: str, rows: Sequence[str], columns: Sequence[ResultColumn], target_ax: Any) -> Axes:
    """Plot each of `columns` as a series over the labeled `rows`, on `target_ax` or on a new figure."""
    is_ratio = columns[0].report.is_ratio
    series_count = len(columns)
    if any(column.report.is_ratio != is_ratio for column in columns):
        raise UnsupportedOptionError(
            "Only some of the results are ratios, which need a log axis. Plot them separately."
        )
    if not rows:
        raise InvalidInputError("There is nothing to plot: the result has no estimates.")
    series_values = [_stack_plotted_values(column) for column in columns]
    is_log_scale = is_ratio and not any((estimates < 0).any() for estimates, _, _ in series_values)
    nulls = [null for null in dict.fromkeys(column.report.null for column in columns) if null is not None]
    nulls = [null for null in nulls if null > 0 or not is_log_scale]
    if is_ratio and not nulls:
        nulls = [1.0]
    x_limits = _compute_axis_limits(np.concatenate([*series_values, nulls], axis=None), is_log_scale)

    is_dense = len(rows) > _MAX_LABELED_ROWS
    row_height = 0.14 + 0.12 * series_count
    ax = prepare_axes(
        target_ax, _DENSE_FIGURE_HEIGHT if is_dense else min(1.5 + len(rows) * row_height, _MAX_FIGURE_HEIGHT)
    )
    if is_log_scale:
        _configure_log_axis(ax, *x_limits)
    for null in nulls:
        ax.axvline(null, color="#777777", linestyle="--", linewidth=1, zorder=1)
    row_indices = {row: index for index, row in enumerate(rows)}
    handles = []
    for series_index, (column, values) in enumerate(zip(columns, series_values, strict=True)):
        y_offset = (series_index - (series_count - 1) / 2) * _SERIES_SPREAD / series_count
        y_positions = np.array([row_indices[row] for row in column.estimate_indices]) + y_offset
        handles.append(_draw_series(ax, y_positions, values, x_limits, series_index, is_dense))

    label_step = math.ceil(len(rows) / _DENSE_LABEL_COUNT) if is_dense else 1
    ax.set_yticks(
        range(0, len(rows), label_step), [truncate_label(row) for row in rows[::label_step]], **PLAIN_TEXT_OPTIONS
    )
    ax.set(xlim=x_limits, ylim=(len(rows) - 0.5, -0.5))
    ax.tick_params(axis="y", length=3 if is_dense else 0)
    has_one_interval_type = len({column.interval_description for column in columns}) == 1
    if series_count > 1:
        separators = np.arange(1, 0 if is_dense else len(rows)) - 0.5
        ax.hlines(separators, *x_limits, color="#e4e4e4", linewidth=0.6, zorder=0)
        labels = [
            column.name if has_one_interval_type else f"{column.name}, {column.interval_description}"
            for column in columns
        ]
        add_legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1))
    interval_description = columns[0].interval_description if has_one_interval_type else "interval"
    x_label = f"{'Ratio' if is_ratio else 'Estimate'} and {interval_description}"
    if is_log_scale:
        x_label += " (log scale)"
    footnotes = [f"{len(rows):,} rows, of which one in {label_step:,} is named"] if is_dense else []
    set_axes_labels(ax, title, x_label, footnotes=footnotes)
    return ax


def _stack_plotted_values(column: ResultColumn) -> FloatArray:
    """Stack the estimates and the lower and upper limits of the rows that `column` fills, to shape (3, rows)."""
    values = column.report.value_columns
    return np.array([values.estimate, values.lower, values.upper])[:, list(column.estimate_indices.values())]


def _compute_axis_limits(values: FloatArray, is_log_scale: bool) -> tuple[float, float]:
    """Compute axis limits that contain the finite `values` (the positive ones, on a log scale) with a margin."""
    values = values[np.isfinite(values)]
    if is_log_scale:
        values = np.log10(values[values > 0]).clip(-_MAX_LOG10_LIMIT, _MAX_LOG10_LIMIT)
    minimum = float(values.min()) if len(values) else 0.0
    maximum = float(values.max()) if len(values) else 0.0
    margin = _AXIS_MARGIN * (maximum - minimum) or 0.1 * abs(maximum) or 1.0
    if is_log_scale:
        return 10 ** (minimum - margin), 10 ** (maximum + margin)
    return minimum - margin, maximum + margin


def _configure_log_axis(ax: Axes, left: float, right: float) -> None:
    """Make the x axis logarithmic, with plain-number ticks suited to the limits `left` and `right`."""
    from matplotlib import ticker

    ax.set_xscale("log")
    if right / left < _MAX_LINEAR_TICK_RATIO:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    else:
        multiples = (1, 2, 5) if right / left < _MAX_SUBDECADE_TICK_RATIO else (1,)
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=multiples))
    ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def _draw_series(
    ax: Axes,
    y_positions: FloatArray,
    values: FloatArray,
    x_limits: tuple[float, float],
    series_index: int,
    is_dense: bool,
) -> Any:
    """Draw the estimates and limits in `values`, of shape (3, rows), and return the handle for the legend.

    A value outside `x_limits` gets an arrow at the edge. A missing interval is annotated, unless the plot is dense.
    """
    estimate, lower, upper = values
    left, right = x_limits
    color = _COLORS[series_index]
    has_interval = ~np.isnan(lower) & ~np.isnan(upper)
    is_visible = (left <= estimate) & (estimate <= right)
    ax.hlines(
        y_positions[has_interval],
        lower[has_interval].clip(left, right),
        upper[has_interval].clip(left, right),
        color=color,
        linewidth=0.5 if is_dense else 1.5,
        alpha=0.5 if is_dense else 1,
    )
    style: dict[str, Any] = {"color": color, "linestyle": "none", "markersize": 2 if is_dense else 5.5}
    [handle] = ax.plot(estimate[is_visible], y_positions[is_visible], marker=_MARKERS[series_index], **style)
    for is_outside, edge, arrow in ((values < left, left, "<"), (values > right, right, ">")):
        needs_arrow = is_outside.any(axis=0)
        if needs_arrow.any():
            ax.plot(np.full(needs_arrow.sum(), edge), y_positions[needs_arrow], marker=arrow, clip_on=False, **style)
    if not is_dense:
        for y_position, value in zip(y_positions[~has_interval], estimate[~has_interval], strict=True):
            _annotate_missing_interval(ax, value, y_position, x_limits, color)
    return handle


def _annotate_missing_interval(
    ax: Axes, estimate: float, y_position: float, x_limits: tuple[float, float], color: str
) -> None:
    """Write a note next to an estimate that has no interval, on the side toward the middle of the axis."""
    left, right = x_limits
    midpoint = math.sqrt(left * right) if ax.get_xscale() == "log" else (left + right) / 2
    is_right_of_midpoint = estimate > midpoint
    if math.isnan(estimate):
        text = "no estimate"
    elif math.isfinite(estimate):
        text = "no interval"
    else:
        text = f"{estimate:g}, no interval"
    ax.annotate(
        text,
        (left if math.isnan(estimate) else float(np.clip(estimate, left, right)), y_position),
        (-8 if is_right_of_midpoint else 8, 0),
        textcoords="offset points",
        ha="right" if is_right_of_midpoint else "left",
        va="center",
        color=color,
        fontsize="small",
        fontstyle="italic",
        annotation_clip=False,
    )
