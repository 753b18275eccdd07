"""Rendering of a formatted table as plain text."""

import textwrap
import unicodedata

from confint._src.report.grid import FormattedTable

_WRAP_WIDTH = 100
_HEADER_LINE_COUNT = 2  # the column names and the rule under them
_CONTROL_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")  # controls, surrogates, and line and paragraph separators
_BIDI_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def escape_control_characters(text: object) -> str:
    """Replace the control characters in str(text) by escape sequences, so that they are displayed, not interpreted."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in _CONTROL_CATEGORIES
        or unicodedata.bidirectional(character) in _BIDI_CONTROLS
        else character
        for character in str(text)
    )


def to_text(grid: FormattedTable) -> str:
    """Render `grid` with aligned columns, between its wrapped title and footnotes."""
    from tabulate import tabulate

    header, *rows = (
        [escape_control_characters(cell) for cell in row] for row in [grid.header, *grid.body, *grid.footer]
    )
    table_lines = tabulate(rows, header, disable_numparse=True, colalign=grid.alignment if rows else None).splitlines()
    if grid.footer:
        horizontal_rule = table_lines[1]
        table_lines.insert(_HEADER_LINE_COUNT + len(grid.body), horizontal_rule)
    if grid.omitted_row_count:
        table_lines.insert(_HEADER_LINE_COUNT + len(grid.body) // 2, grid.truncation_notice)
    wrapper = textwrap.TextWrapper(_WRAP_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    title, *footnotes = (wrapper.fill(escape_control_characters(line)) for line in [grid.title, *grid.footnotes])
    return "\n\n".join(filter(None, [title, "\n".join(table_lines), "\n".join(footnotes)]))
