"""Null values for the p-values of derived quantities."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from support import assert_close

import confint as ci
from confint.cli import main

OPERATIONS = {
    "difference": lambda data, **options: ci.mean("x", data, by="arm").compare(**options),
    "ratio": lambda data, **options: ci.mean("x", data, by="arm").compare("ratio", **options),
    "odds ratio": lambda data, **options: ci.proportion("b", data, by="arm").compare("odds-ratio", **options),
    "contrast": lambda data, **options: ci.ols("y ~ x + z", data).derive(["x - z"], **options),
    "quotient": lambda data, **options: ci.ols("y ~ x + z", data).derive(["x / z"], **options),
    "marginal effect": lambda data, **options: ci.logit("b ~ z", data).marginal_effects(**options),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_p_value_at_confidence_limit_is_alpha(operation, sample_data):
    limit = OPERATIONS[operation](sample_data).upper[0]
    assert_close(OPERATIONS[operation](sample_data, null=limit).p_value, 0.05, 1e-6)


def test_derived_quantity_does_not_replace_explicit_null(sample_data):
    fit = ci.ols("y ~ x", sample_data, by="arm", null=1)
    for call in (
        fit.compare,
        fit.marginal_effects,
        lambda: fit.derive("2 * x"),
        fit["x"].transform(np.negative).compare,
    ):
        with pytest.raises(ci.InferenceError, match=r"null=-?1 applies to the estimates"):
            call()
    assert_close(fit.compare(null=0).p_value, ci.ols("y ~ x", sample_data, by="arm").compare().p_value)


def test_default_null_of_ratio_is_not_explicit(sample_data):
    ratios = ci.mean("x", sample_data, by="c").compare("ratio")
    assert np.isfinite(ratios.derive("north - south").p_value).all()


def test_command_applies_null_to_comparison(sample_data):
    arguments = ["mean", "x", "-", "--by", "arm", "--compare", "--null", "-0.5", "--side", "lower", "--format", "json"]
    [row] = json.loads(CliRunner().invoke(main, arguments, input=sample_data.to_csv()).stdout)["estimates"]
    assert_close(row["p_value"], ci.mean("x", sample_data, by="arm", side="lower").compare(null=-0.5).p_value)


@pytest.mark.parametrize("convert", [lambda fit: fit, lambda fit: fit.bootstrap(resamples=199, seed=1)])
def test_only_linear_contrasts_get_default_null(convert, sample_data):
    fit = convert(ci.ols("y ~ x + z", sample_data))
    derived = fit.derive({"slope": "x", "quotient": "x / z"})
    for result in (derived, derived.exp(), derived.confint(0.9)):
        assert_close(result["slope"].p_value, fit["x"].p_value, 1e-6)
        assert np.isnan(result["quotient"].p_value)
