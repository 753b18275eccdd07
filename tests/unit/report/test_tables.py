"""Comparison tables and export to HTML, Markdown and LaTeX."""

import html
import pickle
import re
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt

import confint as ci
from confint.cli import main

LABELS = [
    "50%_&",
    "<b>bold</b> <script>",
    "[a](http://b.c) ![d](e) [f][g] [[h]]",
    "*x* _y_ `z` ~~w~~ a_b",
    r"a|b \| \\ \(x\) \input{x}",
    "$x^2$ #1 {} &amp; @me",
    "a--b---c ,, \"q\" 'r' !` ?`",
    "± × − σ α ² ≤ é ą 東京 Ж",
]


def parse_html_rows(document):
    """Extract the text of each cell of an HTML table."""
    cells = [
        re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in re.findall(r"<tr>(.*?)</tr>", document, re.DOTALL)
    ]
    return [[html.unescape(re.sub("</?span>", "", cell)) for cell in row] for row in cells]


def parse_numbers(cell):
    return [float(number) for number in re.findall(r"-?(?:inf|\d+\.?\d*)", cell)]


def make_labelled_result(labels):
    return ci.mean(
        "y", {"y": [1.0, 2.0, 4.0] * len(labels), "g": [label for label in labels for _ in range(3)]}, by="g"
    )


def test_table_aligns_terms_with_intervals(sample_data):
    first_fit = ci.ols("y ~ x", sample_data, level=0.9)
    second_fit = ci.logit("arm ~ c + x", sample_data, cluster="g", side="lower")
    table = ci.table({"A": first_fit, "B": second_fit})
    cells = parse_html_rows(table.to_html())
    row_indices = {row[0]: index for index, row in enumerate(cells)}
    assert cells[0] == ["term", "A", "B"]
    for column, fit in enumerate([first_fit, second_fit], 1):
        for estimate in fit:
            displayed_values = parse_numbers(
                cells[row_indices[estimate.term]][column] + cells[row_indices[estimate.term] + 1][column]
            )
            assert displayed_values == pytest.approx(
                [estimate.estimate, estimate.lower, estimate.upper], abs=estimate.std_error / 100
            )
    assert cells[row_indices[second_fit.terms[1]]][1] == ""
    assert cells[-4:] == [
        ["n", str(first_fit.n), str(second_fit.n)],
        ["clusters", "", str(second_fit.n_clusters)],
        ["R²", f"{first_fit.r_squared:.3f}", ""],
        ["log-likelihood", "", f"{second_fit.log_likelihood:.1f}"],
    ]
    assert "A – Brackets hold the 90% interval" in str(table)
    assert "B – Brackets hold the 95% lower bound" in str(table)
    assert "*" not in str(table)
    assert str(pickle.loads(pickle.dumps(table))) == str(
        ci.table(pickle.loads(pickle.dumps({"A": first_fit, "B": second_fit})))
    )


def test_table_selects_orders_and_renames_terms(sample_data):
    first_fit = ci.ols("y ~ x", sample_data)
    second_fit = ci.ols("y ~ I(2*x)", sample_data)
    names = {"x": "Dose", "I(2*x)": "Dose", "Intercept": "Constant"}
    cells = parse_html_rows(ci.table([first_fit, second_fit], terms=names, show="std_error", stars=True).to_html())
    assert [row[0] for row in cells[:5]] == ["term", "Dose", "", "Constant", ""]
    assert parse_numbers("".join(cells[2])) == pytest.approx(
        [first_fit["x"].std_error, first_fit["x"].std_error / 2], rel=0.01
    )
    assert cells[1][1].count("*") == sum(first_fit["x"].p_value < threshold for threshold in (0.05, 0.01, 0.001))


def test_groups_are_columns_for_regression_and_rows_for_mean(sample_data):
    fit = ci.ols("y ~ x", sample_data, by="arm")
    means = ci.mean("y", sample_data, by="arm")
    cells = parse_html_rows(ci.table(fit).to_html())
    assert cells[0] == ["term", "arm = new", "arm = old"]
    assert cells[-2] == ["n", str(fit["new"].n), str(fit["old"].n)]
    assert float(cells[3][2]) == pytest.approx(fit["old", "x"].estimate, abs=0.005)
    cells = parse_html_rows(ci.table([means, ci.median("y", sample_data, by="arm")]).to_html())
    assert cells[3][0] == "y, arm = old"
    assert float(cells[3][1]) == pytest.approx(means["old"].estimate, abs=0.005)


def test_table_rejects_invalid_arguments(sample_data):
    fit = ci.ols("y ~ x", sample_data)
    for message, call in {
        "got none": lambda: ci.table([]),
        "got str": lambda: ci.table([fit, "fit"]),
        "no term 'z'": lambda: ci.table([fit], terms=["z"]),
        "2 estimates named 'a'": lambda: ci.table([fit], terms={"x": "a", "Intercept": "a"}),
        "no show": lambda: ci.table([fit], show="t"),
        "needs p-values": lambda: ci.table([ci.mean("y", sample_data)], stars=True),
        "50 columns": lambda: ci.table([fit] * 51),
        "LaTeX label": lambda: fit.to_latex(label="a}b"),
    }.items():
        with pytest.raises(ci.InferenceError, match=message):
            call()


@pytest.mark.parametrize("output_format", ["html", "markdown"])
def test_labels_round_trip_through_markup(output_format):
    result = make_labelled_result(LABELS)
    render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render
    table = ci.table(dict.fromkeys(LABELS, result), title="1. <i>x</i>")
    documents = [
        item._repr_html_() if output_format == "html" else render(item.to_markdown()) for item in (result, table)
    ]
    assert [row[0] for row in parse_html_rows(documents[0])[1:]] == sorted(LABELS)
    assert parse_html_rows(documents[1])[0][1:] == LABELS
    allowed_tags = {"div", "table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", "p", "br", "span"}
    assert set(re.findall(r"<(\w+)", "".join(documents))) <= allowed_tags


def test_rows_are_truncated_in_notebook_but_not_in_exports():
    result = make_labelled_result([f"g{index:03}" for index in range(100)])
    assert "40 more rows" in result._repr_html_()
    for document in (result.to_html(), result.to_markdown(), result.to_latex()):
        assert len(set(re.findall(r"g\d{3}", document))) == 100


def test_latex_escapes_special_characters():
    document = make_labelled_result(LABELS).to_latex()
    for expected in (r"50\%\_\&", r"\textless{}b\textgreater{}", "a-{}-b-{}-{}-c", "\n{[}a{]}", "\n{*}x", r"$\sigma$"):
        assert expected in document


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_output_compiles(sample_data, tmp_path):
    fit = ci.ols("y ~ x", sample_data, side="upper")
    alphabet = ["".join(map(chr, range(start, start + 16))) for start in [*range(0, 1024, 16), *range(8192, 8816, 16)]]
    results = [
        make_labelled_result(LABELS + alphabet),
        fit,
        ci.mean("y", sample_data).simulate(3, 50, 1),
        ci.table(dict.fromkeys(LABELS[:4], fit)),
    ]
    body = "\n".join(item.to_latex(" ".join(LABELS), f"tab:{index}") for index, item in enumerate(results))
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "a.tex").write_text(source, encoding="utf-8")
    completed = subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert completed.returncode == 0, completed.stdout[-800:]
    assert b"Float too large" not in completed.stdout


@pytest.mark.parametrize("output_format", ["markdown", "latex"])
def test_cli_output_matches_export_methods(sample_data, output_format):
    def run_cli(command):
        return (
            CliRunner()
            .invoke(main, [*command.split(), "--format", output_format], sample_data.to_csv(), catch_exceptions=False)
            .stdout
        )

    assert run_cli("ols y~x -") == getattr(ci.ols("y~x", sample_data), f"to_{output_format}")() + "\n"
    simulation = ci.mean("y", sample_data).simulate(3, 100, 1)
    assert (
        run_cli("simulate mean y - --n 3 --universes 100 --seed 1")
        == getattr(simulation, f"to_{output_format}")() + "\n"
    )
    assert f"{ci.sample_size(margin=2, sd=15)}" in run_cli("sample-size --margin 2 --sd 15")


def test_row_shares_precision_unless_scales_differ():
    means = [ci.mean([100 - error, 100 + error]) for error in (0.5, 5, 5000)]
    assert re.findall(r"\b100\b[.0]*", str(ci.table(means))) == ["100.000", "100.000", "100"]
