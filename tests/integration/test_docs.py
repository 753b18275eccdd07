"""The manual's examples run, and their documented output matches the actual output."""

import re
import shlex

import pytest
from click.testing import CliRunner
from pages import PAGES, ROOT, run

import confint as ci
from confint.cli import main


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run_cli(command):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_examples_run_and_links_resolve(page):
    regenerated = run(page, lambda figure, path: figure.canvas.draw())
    assert regenerated == page.read_text(encoding="utf-8"), "the output has changed: run python tests/helpers/pages.py"
    for command in re.findall(r"^confint (.*)", "".join(extract_code_blocks(page, "sh")), re.MULTILINE):
        assert run_cli(command)
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()


def test_readme_output_matches_cli():
    [command] = re.findall(r"&& confint (.*)", extract_code_blocks(PAGES[0], "sh")[0])
    assert run_cli(command) == extract_code_blocks(PAGES[0], "text")[0]


@pytest.mark.parametrize("page", sorted((ROOT / "docs/examples").glob("*.md")), ids=lambda page: page.name)
def test_example_prose_numbers_appear_in_code_or_output(page):
    def extract_numbers(text):
        return set(re.findall(r"\d+(?:[.,]\d+)*", text))

    prose = re.sub(r"```.*?```|^Data: .*", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)
    code = "".join(extract_code_blocks(page, "python") + extract_code_blocks(page, "text"))
    assert extract_numbers(prose) <= extract_numbers(code) | extract_numbers(code.replace("_", ",")) | {"95"}


def test_reference_lists_all_public_names():
    names_by_page = [
        re.findall(r"^::: confint\S*\.(\w+)$", page.read_text(encoding="utf-8"), re.MULTILINE) for page in PAGES
    ]
    assert sorted(name for names in names_by_page for name in names) == sorted(ci.__all__)
