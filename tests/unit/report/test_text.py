"""The text format of results and numbers."""

import numpy as np
import pytest
from support import make_sample_data

import confint as ci
from confint._src.report.numbers import format_to_precision

DATA = make_sample_data(300, 25)


def test_str_reports_options_and_row_counts(sample_data):
    sample_data.loc[0, "y"] = np.nan
    sample_data.loc[1, "w"] = 0
    text = str(ci.logit("arm ~ y", sample_data, weights="w", level=0.9, side="lower", cluster="g"))
    for expected in (
        "event is 'old'",
        "90% lower",
        "clustered by g",
        "58 rows used",
        "1 dropped for a missing value in 'y'",
        "9 clusters",
    ):
        assert expected in text
    assert "upper" not in text
    assert "\x1b" not in str(ci.mean("y", sample_data.assign(c=sample_data.c + "\x1b[2J"), by="c"))
    assert "more rows" in str(ci.ols("y ~ x", make_sample_data(99)).predict(make_sample_data(99)))


@pytest.mark.parametrize(
    ("values", "std_error", "expected"),
    [
        ([125.404993, 3.527051], 3.527051, ["125.40", "3.53"]),
        ([36667.9, 6610.3], 6610.3, ["36,668", "6,610"]),
        ([-0.00001, 0.5], 0.5, ["0.000", "0.500"]),
        ([1.23456e-9, 2e-11], 2e-11, ["1.2346e-09", "2.00e-11"]),
        ([np.inf, np.nan], np.nan, ["inf", "NaN"]),
    ],
)
def test_format_precision_follows_standard_error(values, std_error, expected):
    assert format_to_precision(values, std_error) == expected


def test_joint_test_renders_in_all_formats():
    result = ci.ols("y ~ c", DATA, vcov="classical").test("c")
    for text in (str(result), result.to_markdown(), result.to_latex(), result.to_html()):
        assert f"{result.statistic:.4g}" in text
        assert "297" in text
