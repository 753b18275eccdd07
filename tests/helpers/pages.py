"""Runs the manual's code blocks.

`python tests/helpers/pages.py [PAGE...]` rewrites their output and pictures.
A `text` block straight after a `python` block is what that prints. A picture straight after either is what it draws.
"""

import contextlib
import io
import re
import sys
from pathlib import Path

from matplotlib import pyplot

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_EXAMPLE = re.compile(
    r"(?P<block>```python\n(?P<code>.*?)```\n)(?P<output>\n```text\n.*?```\n)?(?P<link>\n!\[[^]]*]\((?P<picture>[^)]+)\))?",
    re.DOTALL,
)


def run(page, save):
    """The page's text with the output of today's code. `save(figure, path)` gets each picture."""
    names = {}

    def renewed(example):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(example["code"], names)
        if example["picture"]:
            [number] = pyplot.get_fignums()
            save(pyplot.figure(number), page.parent / example["picture"])
        pyplot.close("all")
        output = f"\n```text\n{printed.getvalue()}```\n" if example["output"] else ""
        return example["block"] + output + (example["link"] or "")

    pyplot.switch_backend("agg")
    pyplot.close("all")
    return _EXAMPLE.sub(renewed, page.read_text(encoding="utf-8"))


def save_small(figure, path):
    from PIL import Image

    figure.savefig(path, dpi=100)
    Image.open(path).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


if __name__ == "__main__":
    for page in [*map(Path, sys.argv[1:])] or PAGES:
        page.write_text(run(page, save_small), encoding="utf-8")
