"""What any release pickled still opens, prints and gives the same numbers."""

import copy
import lzma
import pickle
import pickletools

import numpy as np
import pytest
import scipy.stats
from stored import FIXTURE_DIRECTORY, NEW_ROWS, list_operations
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies

CORPUS = {
    f"{path.name.partition('.pickle')[0]}: {name}": entry
    for path in sorted(FIXTURE_DIRECTORY.glob("*.pickle.xz"))
    for name, entry in pickle.loads(lzma.decompress(path.read_bytes())).items()
}
# Operations that the changelog lists as corrected: the default null after an explicit one, and tests after iv().
CORRECTED_OPERATIONS = {
    "8aa21fc: mean": ["contrast"],
    "8aa21fc: proportion": ["contrast", "comparison"],
    "8aa21fc: iv": ["test"],
    "8aa21fc: iv by Anderson-Rubin": ["test"],
    "8aa21fc: iv contrast": ["test"],
}
# Version 0 embeds SciPy's own pickle of a spline. SciPy 1.18 cannot read those that 1.17 wrote.
NEEDS_EARLIER_SCIPY = pytest.mark.xfail(
    np.lib.NumpyVersion(scipy.__version__) >= "1.18.0", reason="SciPy's spline pickles changed", strict=True
)
CORPUS_CASES = [
    pytest.param(name, marks=[NEEDS_EARLIER_SCIPY] if name.startswith("8aa21fc: ols with splines") else [])
    for name in CORPUS
]
FIRST_CORPUS = pickle.loads((FIXTURE_DIRECTORY / "0.1.0.pickle").read_bytes())


@pytest.mark.parametrize("is_pickled_again", [False, True])
@pytest.mark.parametrize("name", CORPUS_CASES)
def test_stored_result_gives_recorded_outputs(name, is_pickled_again):
    content, expected_outputs = CORPUS[name]
    result = pickle.loads(content)
    if is_pickled_again:
        result = pickle.loads(pickle.dumps(result))
    assert str(result)
    operations = list_operations(result)
    for operation, expected in expected_outputs.items():
        if operation in CORRECTED_OPERATIONS.get(name.removesuffix(", after use"), ()):
            continue
        with suppress_inference_warnings():
            actual = operations[operation]()
        if operation in ("labels", "cells"):
            assert actual == expected
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12, err_msg=operation)


@pytest.mark.parametrize("name", FIRST_CORPUS)
def test_first_stored_results_give_recorded_limits(name):
    content, expected = FIRST_CORPUS[name]
    result = pickle.loads(content)
    if isinstance(result, ci.Test | ci.Simulation):
        assert_close(result.p_value if isinstance(result, ci.Test) else result.coverage, expected[0])
        return
    results = [result, result.confint(0.9)]
    if isinstance(result, ci.Fit):
        results.append(result.predict(NEW_ROWS, "observation" if name == "absorbed" else "mean"))
    assert_close(
        np.concatenate([np.ravel([part.estimate, part.lower, part.upper]) for part in results]), expected, 1e-6
    )


def test_copy_keeps_rows(sample_data):
    assert len(copy.copy(ci.ols("y ~ x", sample_data)).residuals()) == len(sample_data)


def test_old_module_paths_hold_no_code():
    with pytest.raises(ImportError):
        from confint.data.sample import Sample  # noqa: F401


@pytest.mark.parametrize(
    ("estimator", "formula", "options"),
    [
        (ci.ols, "y ~ x + z + c", {}),
        (ci.ols, "y ~ x + z", {"cluster": "g"}),
        (ci.ols, "y ~ x + z", {"cluster": ["g", "c"]}),
        (ci.ols, "y ~ x + z", {"cluster": "g", "vcov": "CR2", "weights": "w"}),
        (ci.ols, "y ~ x + z | c", {"cluster": "g"}),
        (ci.ols, "y ~ x + z", {"by": "arm"}),
        (ci.ols, "y ~ x + z", {"by": "arm", "cluster": "g"}),
        (ci.ols, "y ~ x + z | c", {"by": "arm"}),
        (ci.ols, "y ~ x + z", {"counts": "k", "weights": "w"}),
        (ci.ols, "y ~ x + z", {"vcov": "HC4", "df": "satterthwaite"}),
        (ci.ols, "y ~ x + z + c + bs(w, df=8)", {"cluster": "g"}),
        (ci.ols, "y ~ x + z + c + bs(w, df=8)", {"by": "arm"}),
        (ci.logit, "b ~ x + z", {}),
        (ci.quantreg, "y ~ x + z", {}),
    ],
)
def test_pickled_fit_keeps_exact_df(sample_data, estimator, formula, options):
    with suppress_inference_warnings():
        fit = estimator(formula, sample_data, **options)
        restored = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fit))))
        assert_results_equal(restored.derive("x - z"), fit.derive("x - z"))
        assert restored.derive("x - z").method == fit.derive("x - z").method
        if "by" not in options:
            assert_close(restored.test("x", "z").p_value, fit.test("x", "z").p_value)
        if "|" not in formula:
            assert_results_equal(restored.predict(sample_data[:5]), fit.predict(sample_data[:5]))


def make_normal_data(row_count, column_count):
    """Make a response y and regressors x0, x1, ..., all standard normal, and 20 clusters g."""
    names = ["y", *(f"x{index}" for index in range(column_count))]
    data = dict(zip(names, np.random.default_rng(0).normal(size=(len(names), row_count)), strict=True))
    return f"y ~ {' + '.join(names[1:])}", data | {"g": np.arange(row_count) % 20}


@pytest.mark.parametrize("cluster", [None, "g"])
@pytest.mark.parametrize("row_count", [50, 400])
def test_pickled_fit_with_40_coefficients_keeps_exact_df(row_count, cluster):
    formula, data = make_normal_data(row_count, 39)
    with suppress_inference_warnings():
        fit = ci.ols(formula, data, cluster=cluster)
        restored = pickle.loads(pickle.dumps(fit))
        assert_results_equal(restored.derive("x0 - x1"), fit.derive("x0 - x1"))
        assert restored.derive("x0 - x1").method == fit.derive("x0 - x1").method
        assert_close(restored.test("x0", "x1").p_value, fit.test("x0", "x1").p_value)
        assert_results_equal(restored.predict(data), fit.predict(data))


@pytest.mark.parametrize("cluster", [None, "g"])
def test_pickled_wide_fit_reports_lower_bound_on_df(cluster):
    fit = ci.ols(*make_normal_data(200, 40), cluster=cluster)
    contrast = pickle.loads(pickle.dumps(fit)).derive("x0 - x1")
    assert_close(contrast.std_error, fit.derive("x0 - x1").std_error)
    assert contrast.df < fit.derive("x0 - x1").df
    assert "lower bound" in contrast.method


@pytest.mark.parametrize("options", [{}, {"cluster": "pair"}, {"by": "arm"}, {"counts": "k"}])
def test_pickled_large_fit_bounds_df_from_influential_units(options, blocks):
    data = make_sample_data(4000).assign(pair=np.arange(4000) // 2, rare=(np.arange(4000) % 200 == 0) * 1.0)
    with suppress_inference_warnings():
        fit = ci.ols("y ~ z + rare", data, **options)
    with force_strategies(max_quartic_units=500):
        restored = pickle.loads(pickle.dumps(fit))
    for expression in ["z + rare", "12 * z + rare", "z + Intercept"]:
        actual = restored.derive(expression)
        expected = fit.derive(expression)
        assert np.all(1 / actual.df >= 1 / expected.df)
        assert_close(actual.upper - actual.lower, expected.upper - expected.lower, 0.005)


@pytest.mark.parametrize("options", [{"counts": "k"}, {"cluster": "g"}])
def test_pickled_general_loss_keeps_exact_df(sample_data, options):
    with suppress_inference_warnings():
        fit = ci.mle(scipy.stats.norm, "y", sample_data, **options)
        assert_results_equal(pickle.loads(pickle.dumps(fit)).derive("loc / scale"), fit.derive("loc / scale"))


def test_pickled_fit_keeps_df_with_approximate_absorbed_leverage():
    data = make_sample_data(1800, 40).assign(unit=np.arange(1800) % 600)
    for cluster in (None, "g"):
        with suppress_inference_warnings():
            fit = ci.ols("y ~ x + z | unit", data, cluster=cluster)
            assert_results_equal(pickle.loads(pickle.dumps(fit)).derive("x - z"), fit.derive("x - z"))


@pytest.mark.parametrize("cluster", [None, "g"])
def test_pickle_size_does_not_grow_with_row_count(cluster):
    sizes = [len(pickle.dumps(ci.logit("b ~ x + z + c", make_sample_data(n), cluster=cluster))) for n in (500, 20_000)]
    assert sizes[1] < 1.01 * sizes[0]


def test_prediction_note_gives_cause_of_missing_interval_beside_dropped_row(sample_data):
    data = sample_data.assign(is_first=sample_data.index == 0)
    with suppress_inference_warnings():
        fit = ci.ols("y ~ x + is_first", data)
        complete_notes = fit.predict(data[:1]).notes
        incomplete_notes = fit.predict(data[:2].assign(x=[data.x[0], np.nan])).notes
    assert complete_notes
    assert set(complete_notes) < set(incomplete_notes)


@pytest.mark.parametrize("seed", range(28, 34))
def test_pickled_multiway_fit_gives_same_joint_test(seed):
    rng = np.random.default_rng(seed)
    data = dict(
        zip("yxz", rng.normal(size=(3, 120)), strict=True), c=rng.integers(0, 12, 120), t=rng.integers(0, 9, 120)
    )
    fit = ci.ols("y ~ x + z", data, cluster=["c", "t"])
    assert_close(pickle.loads(pickle.dumps(fit)).test("x", "z").p_value, fit.test("x", "z").p_value)


def test_leverage_point_leaves_df_of_other_pickled_contrasts(sample_data):
    with suppress_inference_warnings():
        fit = ci.ols("y ~ x + z", sample_data.assign(x=np.r_[1e4, sample_data.x[1:]]))
        expected = fit.derive("Intercept + z").df
        actual = pickle.loads(pickle.dumps(fit)).derive("Intercept + z").df
    assert 0.8 * expected < actual <= expected * (1 + 1e-6)


@pytest.mark.parametrize("name", CORPUS_CASES)
def test_pickle_names_only_restore_function(name):
    content = pickle.dumps(pickle.loads(CORPUS[name][0]), 2)
    names = {argument for opcode, argument, _ in pickletools.genops(content) if opcode.name == "GLOBAL"}
    assert {name for name in names if name.startswith(("confint", "scipy"))} == {"confint _restore_result"}
