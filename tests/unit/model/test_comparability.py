"""Terms whose meaning differs between groups cannot be compared."""

import pytest
from support import assert_results_equal, make_sample_data

import confint as ci

DATA = make_sample_data(300, 25)


def test_compare_rejects_group_dependent_terms():
    data = DATA[(DATA.arm == "old") | (DATA.c != "east")]
    fit = ci.ols("y ~ c + z + scale(x)", data, by="arm")
    for call in [
        lambda: fit["Intercept"].compare(),
        lambda: fit["scale(x)"].exp().compare(),
        lambda: fit.marginal_effects().compare(),
        lambda: fit.derive("z + c[T.south]").compare(),
        lambda: fit["c[T.south]"].derive("old - new"),
        lambda: fit["c[T.south]"].test("old = new"),
        lambda: ci.ols("y ~ scale(x)", data, by="arm").bootstrap(resamples=199, seed=1).compare(),
        lambda: ci.ols("y ~ z * scale(x)", data, by="arm")["z"].compare(),
        lambda: ci.ols("y ~ 0 + C(b) + c", data, by="arm")["C(b)[1]"].compare(),
    ]:
        with pytest.raises(ci.InferenceError, match="means different things"):
            call()
    assert "Not every term means the same" in ci.table(fit).to_html()
    unscaled = ci.ols("y ~ c + z + x", data, by="arm")
    assert_results_equal(fit["z"].compare(), unscaled["z"].compare(), 1e-6)
    assert_results_equal(fit.marginal_effects()["x"].compare(), unscaled["x"].compare(), 1e-6)
    assert len(ci.quantreg("y ~ scale(x)", DATA, [0.25, 0.75]).compare()) == 2
