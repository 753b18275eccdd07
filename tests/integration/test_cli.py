"""The command-line interface."""

import csv
import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support import assert_close

import confint as ci
from confint import cli
from confint.cli import main

EXAMPLES = [
    command_line for command in [main, *main.commands.values()] for command_line in command.epilog.splitlines()[2:]
]


def run_cli(command_line, data=None):
    return CliRunner().invoke(main, shlex.split(command_line), data, catch_exceptions=False)


@pytest.mark.parametrize("command_line", EXAMPLES)
def test_help_examples_run(command_line):
    result = run_cli(command_line.strip().removeprefix("confint"))
    assert (result.exit_code, result.stderr) == (0, "")
    assert any(character.isdigit() for character in result.stdout)


def test_json_is_strict_and_matches_frame(sample_data):
    result = run_cli(
        "logit 'arm ~ x' - --event new --by c --by b --vcov HC1 --df inf --level 0.9 --null 1 --format json",
        sample_data.to_csv(),
    )
    actual = json.loads(result.stdout, parse_constant=pytest.fail)
    expected = ci.logit("arm ~ x", sample_data, "new", by=["c", "b"], vcov="HC1", df=float("inf"), level=0.9, null=1)
    assert list(actual) == ["estimates", "level", "n", "method", "notes", "title", "dropped"]
    assert list(actual["estimates"][0]) == list(expected.to_frame())
    assert actual["estimates"][0]["df"] is None
    assert_close(
        [[row["lower"], row["p_value"]] for row in actual["estimates"]], expected.to_frame()[["lower", "p_value"]]
    )


def test_csv_has_full_precision_and_escapes_labels(sample_data):
    sample_data["arm"] = "=" + sample_data.arm
    rows = list(
        csv.DictReader(run_cli("mean y - --by arm --null 0 --format csv", sample_data.to_csv()).stdout.splitlines())
    )
    assert [row["arm"] for row in rows] == ["'=new", "'=old"]
    assert_close([float(row["p_value"]) for row in rows], ci.mean("y", sample_data, by="arm", null=0).p_value, 1e-14)


@pytest.mark.parametrize(
    "command_line", ["mean delay example:flights", "ols y~x nowhere.csv", "mean x example:none", "proportion"]
)
def test_error_prints_single_line(command_line):
    result = run_cli(command_line)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)


def test_bootstrap_and_simulate_match_library(sample_data, tmp_path):
    actual = json.loads(
        run_cli(
            "ols y~x - --cluster g --bootstrap wild --resamples 99 --seed 1 --format json", sample_data.to_csv()
        ).stdout
    )
    assert_close(
        [row["lower"] for row in actual["estimates"]],
        ci.ols("y ~ x", sample_data, cluster="g").bootstrap("wild", None, 99, 1).lower,
    )
    assert "BCa" in run_cli("median y - --bootstrap", sample_data.to_csv()).stdout
    assert "without --bootstrap" in run_cli("mean y - --seed 1", sample_data.to_csv()).stderr
    command_line = (
        f"simulate mean y - --n 3 --universes 500 --seed 1 --method t,z --format json --plot {tmp_path}/out.png"
    )
    actual = json.loads(run_cli(command_line, sample_data.to_csv()).stdout)["estimates"]
    assert_close(
        [row["coverage"] for row in actual], ci.mean("y", sample_data).simulate(3, 500, 1, method=["t", "z"]).coverage
    )
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_help_does_not_import_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "confint", "ols", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Examples:" in process.stdout
    assert "numpy" not in process.stderr


def test_postestimation_options_match_library(sample_data):
    fit = ci.logit("arm ~ x + c", sample_data)
    means = ci.mean("x", sample_data, by=["arm", "b"])
    last_row = means.to_frame().iloc[-1]
    for command_line, expected in {
        "logit arm~x+c - --exp --simultaneous": fit.exp().confint(simultaneous=True),
        "logit arm~x+c - --marginal-effects": fit.marginal_effects(),
        "logit arm~x+c - --derive 2*x --derive x+Intercept --exp": fit.derive(["2*x", "x+Intercept"]).exp(),
        "mean x - --by arm --by b --compare": means.compare(),
        f"mean x - --by arm --by b --compare ratio --reference old --reference {last_row.b}": means.compare(
            "ratio", ("old", last_row.b)
        ),
    }.items():
        actual = json.loads(run_cli(f"{command_line} --format json", sample_data.to_csv()).stdout)["estimates"]
        assert_close([[row["lower"], row["p_value"]] for row in actual], expected.to_frame()[["lower", "p_value"]])
    assert "--by" in run_cli("mean x - --compare", sample_data.to_csv()).stderr
    assert "without --compare" in run_cli("mean x - --by arm --reference old", sample_data.to_csv()).stderr


@pytest.mark.parametrize(
    "command", ["proportion --successes 5 --successes 7 --n 10", "simulate mean x example:flights --n 5 --n 6"]
)
def test_command_rejects_repeated_option(command):
    result = CliRunner().invoke(cli.main, command.split())
    assert result.exit_code == 2
    assert "is given 2 times" in result.stderr


@pytest.mark.parametrize("output_format", ["csv", "json"])
def test_command_reports_event_and_dropped_rows(output_format):
    text = "answer,x\nYes,1\nno,2\nYes,3\nno,1\nno,\nYes,2\n"
    result = CliRunner().invoke(cli.main, ["logit", "answer~x", "-", "--format", output_format], input=text)
    assert "the event is 'no'" in result.output
    assert "a missing value in 'x'" in result.output
