"""The figure of the coverage study. Marker shape and fill distinguish the intervals, so it is legible in greyscale."""

from matplotlib.figure import Figure

MIN_PLOTTED_COVERAGE = 70  # a lower coverage is drawn in the left margin, with its value
MARGIN_START = MIN_PLOTTED_COVERAGE - 4
MARGIN_SPACING = 2.2
NOMINAL_COVERAGE = 95
ACCEPTABLE_COVERAGE = 93
MARKER_STYLES = {
    "classical": {"marker": "x", "color": "0.4", "markersize": 5.5},
    "HC1, CR1 or HAC": {"marker": "s", "color": "#b35806", "markerfacecolor": "none", "markersize": 7.5},
    "default": {"marker": "o", "color": "#08306b", "markersize": 5},
}


def draw_figure(results_by_section):
    """Draw a row for each design, with its coverages on the left and its relative widths on the right."""
    labels = [label for title, results in results_by_section.items() for label in (title, *results)]
    figure = Figure(figsize=(10, 1.2 + 0.19 * len(labels)), layout="constrained")
    coverage_axes, width_axes = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2))
    for results in results_by_section.values():
        for name, result in results.items():
            draw_row(coverage_axes, width_axes, labels.index(name), result)
    coverage_axes.set_yticks(range(len(labels)), labels, fontsize=8.5)
    for label in coverage_axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in results_by_section else "normal")
    coverage_axes.axvline(NOMINAL_COVERAGE, color="black", linewidth=0.9, zorder=1)
    coverage_axes.axvline(ACCEPTABLE_COVERAGE, color="0.4", linewidth=0.9, linestyle=":", zorder=1)
    width_axes.axvline(1, color="black", linewidth=0.9, zorder=1)
    coverage_axes.set(xlim=(MARGIN_START - 0.5, 100), ylim=(len(labels), -1), xticks=[70, 75, 80, 85, 90, 93, 95, 100])
    coverage_axes.set_xlabel("Coverage of nominal 95% intervals (%)")
    width_axes.set(xlim=(-0.06, None), xlabel="Width relative to the default")
    for axes in (coverage_axes, width_axes):
        axes.tick_params(left=False, top=True, labeltop=True, labelsize=8.5)
        axes.spines[["left", "right"]].set_visible(False)
    handles = [
        coverage_axes.plot([], [], linestyle="", label=name, **style)[0] for name, style in MARKER_STYLES.items()
    ]
    figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False, title="* a real population")
    return figure


def draw_row(coverage_axes, width_axes, row, result):
    """Draw one design's first two baselines and its default."""
    for axes in (coverage_axes, width_axes):
        axes.axhline(row, color="0.9", linewidth=0.6, zorder=0)
    margin_position = MARGIN_START
    for summary, style in zip([*result.baselines[:2], result.default], MARKER_STYLES.values(), strict=True):
        if summary is None:
            continue
        width_axes.plot(summary.median_width / result.default.median_width, row, **style)
        if summary.coverage >= MIN_PLOTTED_COVERAGE:
            coverage_axes.plot(summary.coverage, row, **style)
        else:
            coverage_axes.plot(margin_position, row, **style)
            text = f"{summary.coverage:.0f}"
            coverage_axes.text(margin_position + 0.5, row, text, fontsize=7.5, verticalalignment="center")
            margin_position += MARGIN_SPACING
