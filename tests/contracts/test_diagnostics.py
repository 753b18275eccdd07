"""`format_diagnostic` substitutes values once, so braces in a user's names are text."""

import pickle

import numpy as np
import pytest

import confint as ci
from confint._src.base.diagnostics import DiagnosticType, Severity, format_diagnostic

CONSTANT_COLUMN = DiagnosticType("constant_column", Severity.NOTE, "The column {name} is constant.")

parametrize_column_names = pytest.mark.parametrize("name", ["{name}", "{message}", "{0}", "{}", "{{x}}", "a{", "a}"])


@parametrize_column_names
def test_format_diagnostic_keeps_braces_in_value(name):
    assert format_diagnostic(CONSTANT_COLUMN(name=name)) == f"The column {name} is constant."


@parametrize_column_names
def test_format_diagnostic_keeps_braces_in_embedded_diagnostic(name):
    diagnostic = CONSTANT_COLUMN(name=name).embed_in("In {group}: {message}", group=name)
    assert format_diagnostic(diagnostic) == f"In {name}: The column {name} is constant."


@parametrize_column_names
def test_dropped_row_summary_keeps_braces_in_column_name(sample_data, name):
    sample_data[name] = sample_data.z.mask(sample_data.index == 0)
    fit = ci.ols(f"y ~ Q({name!r})", sample_data)
    for result in (fit, pickle.loads(pickle.dumps(fit))):
        assert f"a missing value in {name!r}" in str(result)


@parametrize_column_names
def test_collinearity_warning_keeps_braces_in_column_name(sample_data, name):
    sample_data[name] = 2 * sample_data.x
    with pytest.warns(ci.InferenceWarning) as records:
        fit = ci.ols(sample_data.y, sample_data[["x", name]])
    assert name in str(records[0].message)
    assert any(name in note for note in pickle.loads(pickle.dumps(fit)).notes)


@parametrize_column_names
def test_failed_group_warning_keeps_braces_in_group_label(sample_data, name):
    sample_data[name] = np.where(sample_data.index == 0, name, "other")
    with pytest.warns(ci.InferenceWarning) as records:
        ci.ols("y ~ x", sample_data, by=name)
    assert name in str(records[0].message)


def test_low_df_note_appears_only_with_its_terms(sample_data):
    data = sample_data.assign(rare=np.arange(len(sample_data)) < 3)
    fit = ci.ols("y ~ x + z + rare", data)
    [note] = fit.notes
    assert "'rare'" in note
    assert fit["rare"].notes == fit.derive("rare - x").notes == fit.derive("2 * rare").notes == (note,)
    assert fit["x"].notes == fit.derive("x - z").notes == fit.test("x = z").notes == ()
