"""A fitted model's reference to its data, after pickling or mutation."""

import pickle

import pandas as pd
import pytest
from support import assert_close, assert_results_equal, make_sample_data

import confint as ci
from confint._src.base.strategies import force_strategies

NEW_DATA = pd.DataFrame({"x": [0.1, 1.0, 9.0], "z": [0.0, -2.0, 1.0]})


@pytest.mark.parametrize(
    "options", [{"vcov": "classical"}, {"vcov": "HC3"}, {"vcov": "CR1", "cluster": "g", "by": "arm"}]
)
def test_pickled_fit_excludes_data_and_supports_predict(options):
    data = make_sample_data(40_000)
    fit = ci.ols("y ~ bs(z, df=4) + c", data, **options)
    serialized = pickle.dumps(fit)
    loaded = pickle.loads(serialized)
    assert len(serialized) < len(data)
    assert len(serialized) < 1.1 * len(pickle.dumps(ci.ols("y ~ bs(z, df=4) + c", data[:10_000], **options)))
    assert str(loaded) == str(fit)
    assert_close(loaded.covariance, fit.covariance)
    assert_results_equal(loaded.predict(data[:5]), fit.predict(data[:5]))
    with pytest.raises(ci.InferenceError, match="pickled"):
        loaded.with_vcov("calibrated")


@pytest.mark.parametrize("is_copied", [True, False])
def test_mutated_data_gives_original_result_or_raises(sample_data, is_copied):
    columns = {name: sample_data[name].to_numpy(copy=True) for name in ("y", "x", "g")}
    with force_strategies(column_protection="copy" if is_copied else "checksum"):
        fit = ci.ols("y ~ x", columns)
    columns["x"][[3, 4]] = columns["x"][[4, 3]]
    with pytest.raises(ci.InferenceError, match="changed"):
        fit.with_vcov(cluster="g")
    if is_copied:
        assert_results_equal(fit.with_vcov("HC1"), ci.ols("y ~ x", sample_data, vcov="HC1"))
        return
    for operation in (lambda: fit.with_vcov("HC1"), fit.residuals, lambda: fit.predict(NEW_DATA)):
        with pytest.raises(ci.InferenceError, match="changed"):
            operation()
