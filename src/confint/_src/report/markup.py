"""Rendering of a formatted table as Markdown or HTML."""

import html
import re
from collections.abc import Sequence

from confint._src.report.grid import FormattedTable
from confint._src.report.text import escape_control_characters

# Characters that some Markdown dialect reads as markup or autolinks. An underscore inside a word is literal in all.
_MARKUP_PATTERN = re.compile(r"[`*{}|~^$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
# Brackets that could form a link, and backslashes. These become HTML entities, because \[ and \\( open math mode.
_ENTITY_PATTERN = re.compile(r"(\](?=[(\[:\]])|\\)")
_LIST_MARKER_PATTERN = re.compile(r"^(\d*)([-+=:]|(?<=\d)[.)])")


def _escape_markdown(text: str) -> str:
    """Escape inline Markdown and HTML syntax in `text`."""

    def escape_segment(segment: str) -> str:
        """Escape a segment that has no match of _ENTITY_PATTERN."""
        return html.escape(_MARKUP_PATTERN.sub(r"\\\g<0>", segment), quote=False)

    segments = _ENTITY_PATTERN.split(escape_control_characters(text))  # the matches are at odd indices
    return "".join(
        f"&#{ord(segment)};" if index % 2 else escape_segment(segment) for index, segment in enumerate(segments)
    )


def _escape_paragraph(text: str) -> str:
    """Escape `text` as a Markdown paragraph, including a leading list marker."""
    return _LIST_MARKER_PATTERN.sub(r"\1\\\2", _escape_markdown(text).strip())


def to_markdown(grid: FormattedTable) -> str:
    """Render `grid` as a pipe table, with its title and footnotes as paragraphs."""
    from tabulate import tabulate

    header, *rows = ([_escape_markdown(cell) for cell in row] for row in [grid.header, *grid.body, *grid.footer])
    table = tabulate(rows, header, "pipe", disable_numparse=True, colalign=grid.alignment if rows else None)
    return "\n\n".join(filter(None, [_escape_paragraph(grid.title), table, *map(_escape_paragraph, grid.footnotes)]))


def _escape_html(text: str) -> str:
    """Escape `text`, and wrap each dollar sign and backslash in a span: notebooks typeset no math across elements."""
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(escape_control_characters(text)))


def to_html(grid: FormattedTable) -> str:
    """Render `grid` as an HTML fragment."""

    def render_row(row: Sequence[str], tag: str = "td", style: str = "") -> str:
        """Render one table row, appending `style` to the CSS of each cell."""
        elements = (
            f'<{tag} style="text-align: {alignment}{style}">{_escape_html(cell)}</{tag}>'
            for cell, alignment in zip(row, grid.alignment, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    body = [render_row(row) for row in grid.body]
    if grid.omitted_row_count:
        notice = f'<tr><td colspan="{len(grid.header)}" style="text-align: left">{grid.truncation_notice}</td></tr>'
        body.insert(len(body) // 2, notice)
    footer = [
        render_row(row, style="" if index else "; border-top: 1px solid") for index, row in enumerate(grid.footer)
    ]
    caption = f'<caption style="caption-side: top; text-align: left">{_escape_html(grid.title)}</caption>'
    footnotes = "<br>".join(map(_escape_html, grid.footnotes))
    html_lines = [
        '<div class="confint tex2jax_ignore mathjax_ignore">',
        "<table>",
        caption if grid.title else "",
        f"<thead>{render_row(grid.header, 'th')}</thead>",
        "<tbody>",
        *body,
        "</tbody>",
        f"<tfoot>{''.join(footer)}</tfoot>" if footer else "",
        "</table>",
        f'<p style="font-size: smaller">{footnotes}</p>' if grid.footnotes else "",
        "</div>",
    ]
    return "\n".join(filter(None, html_lines))
