"""Each kind of failure raises its own subclass of `InferenceError`."""

import pickle

import pytest

import confint as ci
from confint._src.base.diagnostics import record_error

ERROR_CLASSES = [ci.InvalidInputError, ci.UnsupportedOptionError, ci.NotEstimableError, ci.ConvergenceError]
FAILURES = {
    "unknown column": (lambda data: ci.ols("y ~ absent", data), ci.InvalidInputError, "'absent'"),
    "level out of range": (lambda data: ci.mean("y", data, level=-1), ci.InvalidInputError, "level"),
    "unknown vcov": (lambda data: ci.ols("y ~ x", data, vcov="HC9"), ci.InvalidInputError, "'HC9'"),
    "negative weights": (lambda data: ci.ols("y ~ x", data, weights="z"), ci.InvalidInputError, "weights"),
    "response outside support": (lambda data: ci.glm("z ~ x", data, "poisson"), ci.InvalidInputError, "'z'"),
    "row covariance with clusters": (
        lambda data: ci.ols("y ~ x", data, vcov="HC1", cluster="g"),
        ci.UnsupportedOptionError,
        "cluster=",
    ),
    "lags without HAC": (lambda data: ci.ols("y ~ x", data, lags=2), ci.UnsupportedOptionError, "lags"),
    "trials with poisson": (
        lambda data: ci.glm("b ~ x", data, "poisson", trials="k"),
        ci.UnsupportedOptionError,
        "trials",
    ),
    "classical vcov without likelihood": (
        lambda data: ci.huber("y ~ x", data, vcov="classical"),
        ci.UnsupportedOptionError,
        "'classical'",
    ),
    "too few rows": (lambda data: ci.ols("y ~ x + z", data[:2]), ci.NotEstimableError, "rows|observations"),
    "single cluster": (lambda data: ci.ols("y ~ x", data.assign(g=0), cluster="g"), ci.NotEstimableError, "cluster"),
    "failure of every group": (
        lambda data: ci.ols("y ~ x + z", data[:4], by=[0, 0, 1, 1]),
        ci.NotEstimableError,
        "rows|observations",
    ),
    "equation without root": (
        lambda data: ci.solve(lambda theta, row: theta["a"] ** 2 + row["x"], data, {"a": 1.0}),
        ci.ConvergenceError,
        "converge|root|solution",
    ),
}


@pytest.mark.parametrize("error_class", ERROR_CLASSES)
def test_error_class_is_inference_error_and_keeps_class_through_pickle_and_diagnostic(error_class):
    error = error_class("The value {0} is invalid.")
    assert isinstance(error, ci.InferenceError)
    for restored in (pickle.loads(pickle.dumps(error)), record_error(error).build_error()):
        assert type(restored) is error_class
        assert str(restored) == str(error)


@pytest.mark.parametrize(("fit_model", "error_class", "message"), FAILURES.values(), ids=FAILURES)
def test_estimation_error_has_specific_class(sample_data, fit_model, error_class, message):
    with pytest.raises(error_class, match=message):
        fit_model(sample_data)


@pytest.mark.parametrize(
    ("operation", "error_class"),
    [
        (lambda fit: fit["unknown"], ci.InvalidInputError),
        (lambda fit: fit.test("x = 0", "x = 1"), ci.InvalidInputError),
        (lambda fit: fit.derive("log(z)"), ci.NotEstimableError),
        (lambda fit: fit.exp().test("x"), ci.UnsupportedOptionError),
        (lambda fit: fit.derive("x - z").confint(method="wald"), ci.UnsupportedOptionError),
    ],
)
def test_postestimation_error_has_specific_class(sample_data, operation, error_class):
    with pytest.raises(error_class):
        operation(ci.ols("y ~ x + z", sample_data))
