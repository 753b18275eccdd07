"""Indexing and immutability of results."""

import numpy as np
import pytest

import confint as ci


def test_result_indexing_by_group_and_term(sample_data):
    fit = ci.ols("y ~ x", sample_data, by="arm")
    assert list(fit.to_frame()) == ["arm", "term", "estimate", "std_error", "df", "lower", "upper", "p_value"]
    assert fit["old", "x"].estimate == fit["old"]["x"].estimate == fit["x"]["old"].estimate == fit.estimate[3]
    assert [
        type(result) for result in (fit["old"], fit["x"], fit["old"][-1], ci.mean("y", sample_data, by=np.zeros(60)))
    ] == [
        ci.Fit,
        ci.Estimates,
        ci.Estimate,
        ci.Estimates,
    ]
    assert [estimate.term for estimate in fit] == list(fit.terms)
    assert "z" not in fit
    with pytest.raises(KeyError, match="Did you mean 'old'"):
        fit["olde"]
    with pytest.raises(ci.InferenceError, match="own sigma"):
        _ = fit.sigma


def test_results_are_immutable(sample_data):
    fit = ci.ols("y ~ x", sample_data)
    with pytest.raises(AttributeError):
        fit.level = 0.9
    with pytest.raises(ValueError, match="read-only"):
        fit.estimate[0] = 0
    fit.covariance[0, 0] = -1
    assert fit.covariance[0, 0] > 0
