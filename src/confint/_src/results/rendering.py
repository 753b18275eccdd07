"""The output formats shared by every result that can be formatted as a table."""

from typing import Any, Protocol, Self

from confint._src.report import latex, markup, text
from confint._src.report.grid import FormattedTable
from confint._src.report.records import EstimateReport, SimulationReport
from confint._src.storage.decoding import restore_result
from confint._src.storage.encoding import encode_result

_MAX_DISPLAYED_ROWS = 60


class _Exportable(Protocol):
    """A result that can be exported as JSON or CSV."""

    def _build_report(self) -> EstimateReport | SimulationReport:
        """Collect the values to print or export."""
        ...


class DisplayMixin:
    """A mixin that renders a result as text, Markdown, LaTeX or HTML.

    Printing and notebooks show only the first and last rows of a long table. The `to_` methods write every row.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a versioned payload of plain data, which holds no rows."""
        return restore_result, (encode_result(self),)

    def __copy__(self) -> Self:
        """Return the result itself, which is immutable. A copy through the payload would lose the rows."""
        return self

    def _format_table(self, max_rows: int | None = None, /) -> FormattedTable:
        """Format the result as a table of at most `max_rows` rows, or of all rows if `max_rows` is None."""
        raise NotImplementedError

    def to_markdown(self) -> str:
        """Render the result as Markdown.

        Returns:
            A pipe table, with the title above it and the method and notes below.

        Examples:
            >>> import confint as ci
            >>> markdown = ci.mean([1.0, 2.0, 4.0]).to_markdown()
        """
        return markup.to_markdown(self._format_table())

    def to_latex(self, caption: str | None = None, label: str | None = None) -> str:
        """Render the result as LaTeX.

        Args:
            caption: Plain text that replaces the title.
            label: The table's LaTeX label, for cross-references.

        Returns:
            A `table` environment, which needs the booktabs package.

        Raises:
            InvalidInputError: If `label` has a character other than ASCII letters, digits, ":", ".", "_" and "-".

        Examples:
            >>> import confint as ci
            >>> source = ci.mean([1.0, 2.0, 4.0]).to_latex(caption="Mean score", label="tab:score")
        """
        return latex.to_latex(self._format_table(), caption, label)

    def to_html(self) -> str:
        """Render the result as HTML.

        Returns:
            An HTML fragment with the table and its notes.

        Examples:
            >>> import confint as ci
            >>> fragment = ci.mean([1.0, 2.0, 4.0]).to_html()
        """
        return markup.to_html(self._format_table())

    def _repr_html_(self) -> str:
        """Render the result for a notebook, truncating a long table."""
        return markup.to_html(self._format_table(_MAX_DISPLAYED_ROWS))

    def __repr__(self) -> str:
        """Render the result as plain text, truncating a long table."""
        return text.to_text(self._format_table(_MAX_DISPLAYED_ROWS))


def format_result_table(result: DisplayMixin, max_rows: int | None = None) -> FormattedTable:
    """Format any result as a table of at most `max_rows` rows, for a caller that renders it itself."""
    return result._format_table(max_rows)


def build_result_report(result: _Exportable) -> EstimateReport | SimulationReport:
    """Collect the values of estimates or of a simulation, for a caller that exports them."""
    return result._build_report()
