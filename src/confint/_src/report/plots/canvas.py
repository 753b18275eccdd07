"""Shared plotting helpers: axes, colors, and labels that are never parsed as math."""

import textwrap
from collections.abc import Sequence
from typing import Any

from confint._src.base.errors import InvalidInputError, UnsupportedOptionError, format_value
from confint._src.report.text import escape_control_characters

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
except ImportError:
    raise UnsupportedOptionError("Plots need matplotlib, which is not installed. Run: pip install matplotlib") from None

__all__ = [
    "FILL_COLOR",
    "FOREGROUND_COLOR",
    "PLAIN_TEXT_OPTIONS",
    "Axes",
    "add_legend",
    "prepare_axes",
    "pyplot",
    "save_figure",
    "set_axes_labels",
    "truncate_label",
]

FOREGROUND_COLOR = "#222222"
FILL_COLOR = "#b5c4d6"
PLAIN_TEXT_OPTIONS: dict[str, Any] = {"parse_math": False, "usetex": False}

_FIGURE_WIDTH = 7.5  # inches
_CHARACTERS_PER_INCH = 10
_MIN_WRAP_WIDTH = 24  # characters
_MAX_LABEL_LINES = 3
_SAVED_DPI = 150


def prepare_axes(ax: Any, height: float = 4.8) -> Axes:
    """Validate and style `ax`, or create the axes of a new figure `height` inches tall if it is None."""
    if ax is None:
        ax = pyplot.subplots(figsize=(_FIGURE_WIDTH, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        message = f"ax= must be one matplotlib Axes, or None; got {type(ax).__name__}."
        if isinstance(ax, str):
            message += " To select terms, pass terms=. Only a Fit can be plotted along a predictor."
        raise InvalidInputError(message)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def truncate_label(text: str, max_length: int = 48) -> str:
    """Truncate the middle of a long label, because either its start or its end may distinguish it from others."""
    text = escape_control_characters(text)
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def set_axes_labels(ax: Axes, title: str, x_label: str, y_label: str = "", footnotes: Sequence[str] = ()) -> None:
    """Set the title and the axis labels, with `footnotes` under the x label."""
    width_inches = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi
    wrap_width = max(int(width_inches * _CHARACTERS_PER_INCH), _MIN_WRAP_WIDTH)

    def wrap_text(text: str) -> list[str]:
        """Wrap `text` to the width of the axes."""
        return textwrap.wrap(escape_control_characters(text), wrap_width, max_lines=_MAX_LABEL_LINES, placeholder=" …")

    ax.set_title("\n".join(wrap_text(title)), fontsize="medium", **PLAIN_TEXT_OPTIONS)
    ax.set_xlabel("\n".join(line for text in (x_label, *footnotes) for line in wrap_text(text)), **PLAIN_TEXT_OPTIONS)
    ax.set_ylabel(truncate_label(y_label), **PLAIN_TEXT_OPTIONS)


def add_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **layout_options: Any) -> None:
    """Add a legend with literal `labels`. `layout_options` are passed to matplotlib."""
    legend_box = ax.legend(handles, [""] * len(labels), fontsize="small", edgecolor="none", **layout_options)
    # Set the labels afterwards, because matplotlib hides an entry whose label starts with an underscore.
    for text, label in zip(legend_box.get_texts(), labels, strict=True):
        text.set(text=truncate_label(label), **PLAIN_TEXT_OPTIONS)


def save_figure(ax: Any, path: str) -> None:
    """Write the figure of `ax` to `path` and close it. Use this only for a figure that confint created."""
    try:
        ax.figure.savefig(path, dpi=_SAVED_DPI, format=path.rpartition(".")[2])
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"Cannot write the plot to {format_value(path)}: {error}") from None
    finally:
        pyplot.close(ax.figure)
