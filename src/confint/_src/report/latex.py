"""Rendering of a formatted table as LaTeX, which needs booktabs and no other package."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from confint._src.base.errors import InvalidInputError, format_value
from confint._src.report.grid import FormattedTable
from confint._src.report.text import escape_control_characters

_ROWS_PER_PAGE = 36  # a float cannot break across pages, so a longer table continues in another float
_MAX_SMALL_FONT_WIDTH = 76  # characters; a wider table is set in \footnotesize
_COLUMN_PADDING = 2  # characters
_GREEK_COMMANDS = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "  # noqa: SIM905
        "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega".split(),
        strict=True,
    )
)
_MATH_COMMANDS = {"±": "pm", "×": "times", "÷": "div", "≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∞": "infty"}
_MATH_COMMANDS |= {"~": "sim", "√": "surd", "→": "to", "·": "cdot", "\N{MICRO SIGN}": "mu"}
_SUPERSCRIPTS = dict(zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁻ᵀ", "0123456789-T", strict=True))
_TEXT_COMMANDS = {"\\": "backslash", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar", "`": "asciigrave"}
_TEXT_COMMANDS |= {"'": "quotesingle", "–": "endash", "—": "emdash"}
_ESCAPES = (
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ they would be parsed as its options
    | {character: rf"\text{name}{{}}" for character, name in _TEXT_COMMANDS.items()}
    | {character: rf"$\{name}$" for character, name in (_GREEK_COMMANDS | _MATH_COMMANDS).items()}
    | {character: f"$^{{{base}}}$" for character, base in _SUPERSCRIPTS.items()}
    | {"−": "$-$", '"': r"\texttt{\char34}", "\N{NO-BREAK SPACE}": "~"}
)
_NATIVE_CHARACTERS = "ßæÆøØœŒłŁ¡¿£€¥°§©…\u2018\u2019“”"
_COMBINING_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"


def _is_supported(character: str) -> bool:
    """Check whether pdflatex can typeset `character` in its default fonts."""
    is_accented = character <= "ž" and unicodedata.normalize("NFD", character)[-1] in _COMBINING_ACCENTS
    return character.isascii() or character in _ESCAPES or character in _NATIVE_CHARACTERS or is_accented


def _escape_text(text: str) -> str:
    """Escape `text` for LaTeX.

    Unsupported scripts are kept for XeLaTeX and LuaLaTeX. pdflatex would fail on them, so it gets their code points.
    """
    segments = []
    for is_supported, group in itertools.groupby(
        unicodedata.normalize("NFC", escape_control_characters(text)), _is_supported
    ):
        characters = "".join(group)
        if is_supported:
            escaped = "".join(_ESCAPES.get(character, character) for character in characters)
            segments.append(re.sub(r"([-,])(?=\1)", r"\1{}", escaped))  # breaks the ligatures -- and ,,
        else:
            code_points = " ".join(f"U+{ord(character):04X}" for character in characters)
            segments.append(rf"\ifdefined\Umathchar{{{characters}}}\else{{[{code_points}]}}\fi{{}}")
    return "".join(segments)


def _escape_number(text: str) -> str:
    """Escape a numeric cell, with typographic minus and infinity signs."""
    return _escape_text(re.sub(r"(?<!e)-", "−", text).replace("inf", "∞"))


def to_latex(grid: FormattedTable, caption: str | None = None, label: str | None = None) -> str:
    """Render `grid` as one `table` environment per page. `caption` is plain text that replaces the title."""
    if label is not None and not (isinstance(label, str) and re.fullmatch(r"[\w:.-]+", label, re.ASCII)):
        raise InvalidInputError(
            f"label={format_value(label)} is not a valid LaTeX label. Use ASCII letters, digits and any of : . _ -"
        )

    def render_row(row: Sequence[str], label_count: int = grid.label_column_count) -> str:
        """Render one row, of which the first `label_count` cells are text and the rest are numbers."""
        return " & ".join([*map(_escape_text, row[:label_count]), *map(_escape_number, row[label_count:])]) + r" \\"

    columns = zip(grid.header, *grid.body, *grid.footer, strict=True)
    width = sum(max(map(len, column)) + _COLUMN_PADDING for column in columns)
    font_size = r"\small" if width <= _MAX_SMALL_FONT_WIDTH else r"\footnotesize\setlength{\tabcolsep}{3pt}"
    column_spec = "".join(alignment[0] for alignment in grid.alignment)
    title = grid.title if caption is None else caption
    source_lines = []
    for start in range(0, max(len(grid.body), 1), _ROWS_PER_PAGE):
        is_last_page = start + _ROWS_PER_PAGE >= len(grid.body)
        source_lines += [r"\begin{table}[htbp]", r"\centering"]
        if start:
            source_lines.append(r"(continued)\par\smallskip")
        elif title or label:
            label_command = rf"\label{{{label}}}" if label else ""
            source_lines.append(rf"\caption{{{_escape_text(title)}}}{label_command}\smallskip")
        source_lines += [font_size, rf"\begin{{tabular}}{{{column_spec}}}", r"\toprule"]
        source_lines += [render_row(grid.header, len(grid.header)), r"\midrule"]
        source_lines += map(render_row, grid.body[start : start + _ROWS_PER_PAGE])
        if is_last_page and grid.footer:
            source_lines += [r"\midrule", *map(render_row, grid.footer)]
        source_lines += [r"\bottomrule", r"\end{tabular}"]
        if is_last_page and grid.footnotes:
            source_lines += [r"\par\smallskip", r"\begin{minipage}{0.9\linewidth}\footnotesize\raggedright"]
            source_lines += [*(rf"{_escape_text(footnote)}\par" for footnote in grid.footnotes), r"\end{minipage}"]
        source_lines.append(r"\end{table}")
    return "\n".join(source_lines)
