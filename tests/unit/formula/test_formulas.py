"""Formula parsing: design matrices match formulaic, and invalid or ambiguous formulas are rejected."""

import formulaic
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.blocks.block_builder import DesignBlockBuilder
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.formula.parser import parse_model_formula
from confint._src.frame.building import build_model_frame
from confint._src.frame.design import build_design_info
from confint._src.frame.observation_options import ObservationOptions
from confint._src.io.sources import as_data_source

DATA = make_sample_data(90).assign(
    flag=lambda data: data.z > 0, **{"odd name": lambda data: data.w**2, "a.b": lambda data: data.w**3}
)


def build_design_matrix(text, data=DATA):
    formula = parse_model_formula(text, list(data))
    model_frame = build_model_frame(as_data_source(data), *formula.columns, ObservationOptions())
    design = build_design_info(formula, model_frame)
    blocks = RandomAccessBlockSource.from_builder(DesignBlockBuilder(design, model_frame, [], None), None).map_blocks(
        lambda block: block.x.T.copy()
    )
    return design.names, np.concatenate(list(blocks))


def assert_matches_formulaic(rhs):
    names, values = build_design_matrix(f"y ~ {rhs}")
    expected = formulaic.model_matrix(f"y ~ {rhs}", DATA).rhs
    assert names == list(expected.columns)
    assert_close(values, expected.to_numpy(float), 1e-9, 1e-12)


@pytest.mark.parametrize(
    "rhs",
    [
        "1",
        "0 + x",
        "x + z + x",
        "x - 1",
        "c * arm",
        "c:arm",
        "0 + c + arm",
        "c / x",
        "x %in% c",
        "(x + z + c) ** 2",
        "x * z - x:z",
        "flag + C(g)",
        "C(flag) + C(z > 0.5)",
        "log(x) + np.exp(z) + I(x / w) + {x * z}",
        "scale(x) + center(z) + standardize(w) + I(scale(z) ** 2)",
        "poly(x, 3) + poly(z, degree=2, raw=True)",
        "c:poly(x, 2)",
        "bs(x, df=6)",
        "0 + bs(z, knots=[-0.5, 0.4], degree=2, include_intercept=True)",
        "cr(z, df=4)",
        "cr(z, df=4, constraints='center')",
        "C(c, Treatment('south')) + C(arm, contr.treatment(base='old'))",
        "C(c, Sum) * x",
        "C(c, levels=['south', 'east', 'north'])",
        "`odd name` + log(`odd name`) + Q('a.b')",
        "I(c == 'east') + I((x > 1) & (z < 0))",
    ],
)
def test_design_matrix_matches_formulaic(rhs, blocks):
    assert_matches_formulaic(rhs)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.booleans(),
    st.lists(
        st.lists(st.sampled_from(["x", "z", "c", "arm", "C(k)"]), min_size=1, max_size=3, unique=True),
        min_size=1,
        max_size=4,
    ),
)
def test_interaction_coding_matches_formulaic(intercept, terms):
    assert_matches_formulaic(" + ".join([str(int(intercept)), *map(":".join, terms)]))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.sampled_from([*"xzc120.+-*:/()|~`^,[]{}'", " ", "**", "log(", "C(", "I(", "poly(", "=="]), max_size=9)
)
def test_arbitrary_formula_fits_or_raises_inference_error(tokens):
    try:
        with suppress_inference_warnings():
            fit = ci.ols("y ~ " + "".join(tokens), DATA[["y", "x", "z", "c"]])
    except ci.InvalidInputError:
        return
    assert len(fit.terms) == len(fit.estimate) > 0


def test_dot_expands_to_unused_columns(sample_data):
    assert ci.ols("y ~ . - c - arm", sample_data, cluster="g", weights="w", counts="k").terms == (
        "Intercept",
        "x",
        "z",
        "b",
    )
    assert ci.ols("log(x) ~ . + I(z**2)", sample_data[["x", "y", "z"]]).terms == ("Intercept", "y", "I(z ** 2)")
    assert ci.ols("y ~ .", sample_data[["y", "x"]].assign(**{"odd name": sample_data.z})).terms == (
        "Intercept",
        "x",
        "odd name",
    )


def test_natural_splines_extrapolate_linearly(sample_data):
    fit = ci.ols("y ~ ns(z, 4)", sample_data)
    assert len(fit) == 5
    assert_close(np.diff(fit.predict({"z": [10.0, 20, 30]}).estimate, 2), 0, atol=1e-9)
    assert_close(
        ci.ols("y ~ ns(z, df=1)", sample_data).residuals(), ci.ols("y ~ z", sample_data).residuals(), atol=1e-12
    )


@pytest.mark.parametrize("term", ["poly(x, 2)", "bs(x, df=5)", "ns(x, 3)", "scale(x)"])
def test_stateful_transforms_use_complete_rows_and_counts(sample_data, term):
    sample_data.loc[sample_data.x.idxmax(), "y"] = np.nan
    assert_results_equal(
        ci.ols(f"y ~ {term}", sample_data, counts="k"),
        ci.ols(f"y ~ {term}", sample_data.loc[sample_data.index.repeat(sample_data.k)].dropna()),
        1e-6,
    )


def test_arithmetic_uses_float64(sample_data):
    sample_data["small"] = (sample_data.index + 60).astype("int8")
    assert_results_equal(
        ci.ols("y ~ I(small * small)", sample_data),
        ci.ols("y ~ I(small * small)", sample_data.astype({"small": float})),
    )


def test_where_evaluates_branches_on_selected_rows(sample_data):
    assert_close(
        build_design_matrix("y ~ 0 + where(z > 0, log(z), 0)", sample_data)[1][:, 0],
        np.log(sample_data.z.where(sample_data.z > 0, 1)),
    )


def test_float32_comparison_uses_float32_precision():
    data = {"x": np.array([0.1, 0.1, 0.2, 0.05, 0.3], np.float32), "y": [1, 2, 4, 3, 7]}
    assert [ci.proportion(condition, data).estimate for condition in ("x == 0.1", "x > 0.1", "x in [0.2]")] == [
        0.4,
        0.4,
        0.2,
    ]
    assert_close(ci.ols("y ~ I(x > 0.1)", data).estimate, [2, 3.5])


def test_numeric_strings_emit_warning(sample_data):
    with pytest.warns(ci.InferenceWarning, match="numbers as text"):
        ci.ols("y ~ t", sample_data.assign(t=(sample_data.index % 12 / 10).astype(str)))


def test_term_lookup_ignores_whitespace(sample_data):
    fit = ci.ols("y ~ I(x**2) + C(c, Treatment('south'))", sample_data)
    assert fit["I(x**2)"].estimate == fit.estimate[1]
    assert fit['C(c,Treatment("south"))[T.east]'].estimate == fit.estimate[2]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x^2", r"I\(x\*\*2\)"),
        ("y ~ x*x", r"I\(x\*\*2\)"),
        ("y ~ I(x^2)", r"\*\* for a power"),
        ("y - z ~ x", r"I\(y - z\)"),
        ("y + z ~ x", "not one column"),
        ("y ~ 2:x", "by a number"),
        ("y ~ x / 1000", r"I\(x / 1000\)"),
        ("y ~ . - xx", "no column 'xx'"),
        ("y ~ x * z - x:Z", "no column 'Z'"),
        ("y ~ factor(g)", r"C\(x\)"),
        ("y ~ I(x - x.mean())", "center"),
        ("y ~ lgo(x)", "function 'lgo'"),
        ("y ~ log(z)", r"'log\(z\)' is nan where z is -"),
        ("y ~ I(1 / b)", "is inf where b is 0"),
        ("y ~ log(c)", "holds labels"),
        ("y ~ I(c == 'Nort')", "Did you mean 'north'"),
        ("y ~ I(x > 1 & z < 0)", "parentheses"),
        ("y ~ C(c, Treatment('west'))", "no level 'west'"),
        ("y ~ poly(b, 2)", "3 distinct values"),
        ("y ~ poly(x, k)", "never your variables"),
        ("y ~ bs(x, dof=4)", "df, knots"),
        ("y ~ log(poly(x, 2))", "several columns"),
        ("y ~ I(__import__('os').getpid())", "not available"),
        ("y ~ x + y", "both sides"),
        ("x + z", "no outcome"),
        ("y ~ (x", "Cannot read"),
        ("y ~ 0", "no terms"),
        ("y ~ X", "Did you mean 'x'"),
        ("c ~ x", "holds labels"),
        ("y ~ " + "*".join(f"x{index}" for index in range(40)), "5,000 terms"),
        ("y ~ " + "x + " * 30_000 + "x", "100,000"),
        ("y ~ I(" + "-" * 150 + "x)", "100 deep"),
    ],
    ids=lambda text: text[:40],
)
def test_ols_rejects_invalid_formula(sample_data, formula, message):
    with pytest.raises(ci.InferenceError, match=message):
        ci.ols(formula, sample_data)


@pytest.mark.parametrize("name", ["dose_\u00b5g", "m\u00b2", "Zu\u0308rich"])
@pytest.mark.parametrize("term", ["log(`{}`)", "log({})", "{{log({})}}"])
def test_column_name_preserves_code_points(name, term, sample_data):
    assert_close(
        ci.ols(f"y ~ {term.format(name)}", sample_data.rename(columns={"x": name})).estimate,
        ci.ols("y ~ log(x)", sample_data).estimate,
    )


@pytest.mark.parametrize(("name", "hint"), [("lag", None), ("asinh", "arcsinh"), ("LOG", "log"), ("sum", None)])
def test_unknown_function_suggests_only_synonym(name, hint, sample_data):
    with pytest.raises(ci.InvalidInputError, match="no function") as error:
        ci.ols(f"y ~ {name}(x)", sample_data)
    assert ("Did you mean" not in str(error.value)) if hint is None else (f"mean {hint!r}" in str(error.value))


@pytest.mark.parametrize("condition", [f"id == {2**60 + 3}", f"id > {2**60 + 3}", "id % 2 == 0", "id == other"])
def test_condition_rejects_integers_that_float64_rounds(condition):
    data = {"id": 2**60 + np.arange(20), "other": 2**60 + np.arange(20)[::-1]}
    with pytest.raises(ci.InvalidInputError, match=r"rounds integers above 2\*\*53"):
        ci.proportion(condition, data)
    assert ci.proportion("id > 1e18", data).estimate == 1
