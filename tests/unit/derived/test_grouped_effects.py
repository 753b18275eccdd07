"""The marginal effects of a group do not depend on the other groups."""

import numpy as np
from support import assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci

DATA = make_sample_data(300, 25)


def test_separated_group_does_not_affect_other_marginal_effects():
    data = DATA.assign(s=np.where(DATA.arm == "old", (DATA.b == 0) & (DATA.z > 1), DATA.z > 0) * 1)
    with suppress_inference_warnings():
        actual = ci.logit("b ~ x + s", data, by="arm").marginal_effects()
    assert_results_equal(actual["new"], ci.logit("b ~ x + s", data[data.arm == "new"]).marginal_effects(), 1e-6)
    assert np.isnan(actual["old"].lower).all()


def test_small_group_does_not_affect_other_marginal_effect_df():
    actual = ci.ols("y ~ x * z", DATA.assign(small=DATA.index < 7), by="small").marginal_effects()
    assert_results_equal(actual[False], ci.ols("y ~ x * z", DATA[7:]).marginal_effects(), 1e-6)
