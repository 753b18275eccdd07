"""`table`: a comparison of several results, as a table or as a coefficient plot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from confint._src.base.argument_types import TermsArgument
from confint._src.base.errors import InvalidInputError, validate_choice
from confint._src.postestimation.comparison_table import TableEntry, build_table_columns
from confint._src.report.columns import ResultColumn, format_comparison_table
from confint._src.report.grid import FormattedTable
from confint._src.results.estimates import Result
from confint._src.results.fit import Fit
from confint._src.results.rendering import DisplayMixin

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Table(DisplayMixin):
    """Several results side by side, as `table` returns them. It holds their numbers but none of their data."""

    _title: str
    _row_names: list[str]  # the row labels
    _columns: list[ResultColumn]
    _show: str  # "interval" or "std_error"
    _has_stars: bool
    _has_selected_terms: bool  # whether the caller selected the terms

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot each estimate with its interval, using a different marker for each column.

        The intercept is omitted unless `terms` named it: its meaning differs between models, and it is often much
        larger than the slopes.

        Args:
            ax: The matplotlib axes to draw on. The default is a new figure.

        Returns:
            The axes.

        Raises:
            UnsupportedOptionError: If there are more than 8 columns, only some results are ratios, or Matplotlib is
                not installed.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ hour", ci.example("flights"))
            >>> ax = ci.table([fit]).plot()
        """
        from confint._src.report.plots.intervals import plot_comparison_table  # loads Matplotlib

        return plot_comparison_table(self._title, self._row_names, self._columns, self._has_selected_terms, ax)

    def _format_table(self, max_rows: int | None = None, /) -> FormattedTable:
        """Format the comparison. It is never truncated, so `max_rows` is ignored."""
        return format_comparison_table(self._title, self._row_names, self._columns, self._show, self._has_stars)


def table(
    fits: Result | Iterable[Result] | Mapping[Any, Result],
    *,
    terms: TermsArgument | None = None,
    show: str = "interval",
    stars: bool = False,
    title: str = "",
) -> Table:
    """Arrange several results side by side, with their terms aligned.

    Args:
        fits: A list of results, or a dict whose keys are the column headers. With `by=`, a regression gives a column
            per group, and a single quantity such as a mean gives a row per group.
        terms: The terms to show, in order. A dict also renames them.
        show: What to show under each estimate: "interval" or "std_error".
        stars: Whether to mark p-values under 0.05, 0.01 and 0.001.
        title: The line above the table, and its caption.

    Returns:
        A `Table`, which can be printed, plotted, or rendered as Markdown, LaTeX or HTML.

    Raises:
        InvalidInputError: If `fits` holds anything but results, an option is invalid, or a term is unknown.
        UnsupportedOptionError: If `stars` is set for a result without p-values, or there are more than 50 columns or
            more than 10,000 estimates in a result.

    Examples:
        >>> import confint as ci
        >>> flights = ci.example("flights")
        >>> short = ci.ols("arr_delay ~ hour", flights)
        >>> long = ci.ols("arr_delay ~ hour + distance", flights)
        >>> comparison = ci.table({"short": short, "long": long}, show="std_error")
    """
    show = validate_choice("show", show, ("interval", "std_error"))
    aligned = build_table_columns(_build_entries(fits), terms, stars)
    return Table(
        _title=str(title),
        _row_names=aligned.row_names,
        _columns=aligned.columns,
        _show=show,
        _has_stars=stars,
        _has_selected_terms=terms is not None,
    )


def _build_entries(fits: object) -> list[TableEntry]:
    """Validate `fits`, and name each result by its key in a dict or its number in a list."""
    if isinstance(fits, Mapping):
        named_results = [(str(name), result) for name, result in fits.items()]
    elif isinstance(fits, Result | str) or not isinstance(fits, Iterable):
        named_results = [("", fits)]
    else:
        named_results = [(f"({number})", result) for number, result in enumerate(fits, 1)]
    invalid_types = [type(result).__name__ for _, result in named_results if not isinstance(result, Result)]
    if invalid_types or not named_results:
        received = invalid_types[0] if invalid_types else "none"
        raise InvalidInputError(f"fits must be a list or a dict of results, such as those of ols(); got {received}.")
    return [
        TableEntry(
            name=name,
            selection=result._selection,
            is_name_explicit=isinstance(fits, Mapping),
            has_fit_statistics=isinstance(result, Fit),
        )
        for name, result in named_results
    ]
