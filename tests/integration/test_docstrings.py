"""The examples in the docstrings run, and their documented output matches the actual output."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest
from matplotlib import pyplot

import confint

PACKAGE_DIRECTORY = Path(confint.__file__).parent
PROMPT = ">>> "
SOURCES = {path: path.read_text(encoding="utf-8") for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))}


def find_doctests(path):
    module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")
    # With empty globals, an example must import every name that it uses.
    docstrings = doctest.DocTestFinder().find(import_module(module_name), globs={})
    return [docstring for docstring in docstrings if docstring.examples]


DOCTESTS = [case for path, source in SOURCES.items() if PROMPT in source for case in find_doctests(path)]


@pytest.mark.parametrize("case", DOCTESTS, ids=lambda case: case.name.removeprefix("confint._src."))
def test_docstring_example_gives_documented_output(case):
    pyplot.switch_backend("agg")
    report = []
    try:
        results = doctest.DocTestRunner(verbose=False).run(case, out=report.append)
    finally:
        pyplot.close("all")
    assert results.failed == 0, "".join(report)


def test_every_docstring_example_is_collected():
    prompt_count = sum(source.count(PROMPT) for source in SOURCES.values())
    assert sum(len(case.examples) for case in DOCTESTS) == prompt_count > 0
