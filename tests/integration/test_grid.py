"""The support matrix: every combination of estimator, option, data source and operation.

An operation raises InferenceError if a rule in `REFUSALS` applies to it, and succeeds otherwise.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter, methodcaller
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
from estimator_cases import ALL_ESTIMATORS
from support import assert_results_equal, make_sample_data, suppress_inference_warnings

import confint as ci
from confint._src.base.strategies import force_strategies
from confint._src.covariance.parser import ESTIMATORS_BY_NAME

# The first group of by="part" has a single row. Each group of by="part" or by="arm" has one value of "arm".
DATA = make_sample_data(120, 20).assign(part=lambda data: np.where(data.index == 7, "a single row", data.arm))
OPTIONS = {
    "counts": {"counts": "k", "side": "lower", "null": 0.5},
    "cluster": {"cluster": "g", "weights": "w"},
    "by": {"by": "part"},
    "by_cluster": {"by": "part", "cluster": "g"},
    "by_multiway": {"by": "part", "cluster": ["g", "c"]},
    "by_time": {"by": "part", "time": np.arange(120) // 2, "weights": "w"},
}


def quote_first_term(result):
    return f"Q({result.to_frame().term.iloc[0]!r})"


FIT_STATISTICS = {"hessian", "score_covariance", "sigma", "dispersion", "log_likelihood", "r_squared", "df_residual"}
OPERATIONS = {
    "str": str,
    **{name: attrgetter(name) for name in ["covariance", "n_clusters", "notes", "used", *sorted(FIT_STATISTICS)]},
    **{name: methodcaller(name) for name in ["to_frame", "residuals", "confint", "marginal_effects"]},
    "predict": methodcaller("predict", DATA[:9]),
    "predict_normal": methodcaller("predict", DATA[:9], "observation", method="normal"),
    "predict_conformal": methodcaller("predict", DATA[:9], "observation", level=0.8),
    "profile": methodcaller("confint", method="profile"),
    "simultaneous": methodcaller("confint", simultaneous=True),
    "exp": lambda result: pickle.dumps(result.exp().confint(simultaneous=True)),
    "compare": lambda result: result.compare().confint(simultaneous=True),
    "compare_ratio": lambda result: result.compare("ratio").covariance,
    "derive": lambda result: result.derive(f"{quote_first_term(result)} ** 2").covariance,
    "test": lambda result: result.test(f"{quote_first_term(result)} = 1"),
    "wild": methodcaller("bootstrap", "wild", resamples=39, seed=1),
    "simulate": methodcaller("simulate", 30, 3, 1),
}
VCOV_OPERATIONS = {name: methodcaller("with_vcov", name) for name in ESTIMATORS_BY_NAME}

PREDICTIONS = {"predict", "predict_normal", "predict_conformal"}
COMPARISONS = {"compare", "compare_ratio"}
FIT_OPERATIONS = FIT_STATISTICS | PREDICTIONS | {"used", "residuals", "marginal_effects"}
ROW_VCOVS = {"classical", "HC0", "HC1", "HC2", "HC3", "HC4", "HC5"}
CLUSTER_VCOVS = {"CR0", "CR1", "CR2", "CR3"}

SUMMARIES = {"mean", "proportion", "ratio", "quantile"}  # these return an Estimate or Estimates, not a Fit
SEVERAL_QUANTILES = {"quantile", "quantregs"}
CUSTOM_LOSSES = {"mle", "solve"}
LEAST_SQUARES = {"ols", "absorbed", "nls"}
PROFILED = {"ols", "absorbed", "nls", "logit", "glm", "negbin", "gamma", "mle"}
NO_ERROR_MODEL = {"ratio", "huber", "quantreg", "quantregs", "solve"}


@dataclass(frozen=True)
class Case:
    """A result: `variant` is "original", "pickled", "streamed", "first_group", "last_group" or a vcov name."""

    estimator: str
    options: dict
    variant: str = "original"

    def has_option(self, *names):
        return any(name in self.options for name in names)

    @property
    def is_multiway(self):
        return isinstance(self.options.get("cluster"), list)

    @property
    def has_several_groups(self):
        """Whether the result has several by= groups or several quantiles."""
        is_selected = self.variant in ("first_group", "last_group")
        return (self.has_option("by") or self.estimator in SEVERAL_QUANTILES) and not is_selected

    @property
    def is_single_row_defined(self):
        """Whether the group of one row has an interval, which needs a method that uses no standard error."""
        uses_covariance = self.has_option("cluster", "time") or self.variant in ESTIMATORS_BY_NAME
        return self.estimator in ("proportion", "quantile") and not uses_covariance

    @property
    def is_failed_group(self):
        return self.variant == "first_group" and not self.is_single_row_defined


class Refusal(NamedTuple):
    reason: str
    operations: set[str]
    applies_to: Callable[[Case], bool]


def match_estimators(*names):
    return lambda case: case.estimator in names


def match_pickled(*names):
    return lambda case: case.estimator in names and case.variant == "pickled"


REFUSALS = [
    # Covariance estimators
    Refusal("needs cluster=", CLUSTER_VCOVS, lambda case: not case.has_option("cluster")),
    Refusal("needs time=", {"HAC"}, lambda case: not case.has_option("time")),
    Refusal("assumes independent rows", ROW_VCOVS, lambda case: case.has_option("cluster", "time")),
    Refusal("needs a model of the errors", {"classical"}, match_estimators(*NO_ERROR_MODEL)),
    Refusal("needs scalar leverages", {"HC4", "HC5"}, match_estimators("nls", *CUSTOM_LOSSES)),
    Refusal("needs a symmetric Hessian", {"HC2", "CR2"}, match_estimators("solve")),
    # Estimators
    Refusal("has no profile likelihood", {"profile"}, lambda case: case.estimator not in PROFILED),
    Refusal("has no response", PREDICTIONS | {"residuals", "marginal_effects"}, match_estimators(*CUSTOM_LOSSES)),
    Refusal("needs normal errors", {"predict_normal"}, lambda case: case.estimator not in LEAST_SQUARES),
    Refusal("a new outcome is 0 or 1", {"predict_conformal"}, match_estimators("logit")),
    Refusal("the errors depend on the regressors", {"predict_conformal"}, match_estimators("iv")),
    Refusal("needs the absorbed effects' errors", {"marginal_effects"}, match_estimators("absorbed poisson")),
    Refusal("has no scores of a loss to multiply", {"wild"}, match_estimators("quantile", "solve", "iv")),
    # Options
    Refusal("needs one multiplier per unit", {"wild"}, lambda case: case.has_option("counts") or case.is_multiway),
    Refusal("null= is ambiguous", COMPARISONS | {"marginal_effects"}, lambda case: case.has_option("null")),
    # Pickled results, which hold no rows
    Refusal(
        "needs the rows",
        {"score_covariance", "used", "residuals", "marginal_effects", "profile", "wild", "simulate"},
        match_pickled(*ALL_ESTIMATORS),
    ),
    Refusal("needs the rows for another curvature", {"hessian"}, match_pickled("huber", "quantreg")),
    Refusal("needs the rows for Pearson residuals", {"dispersion"}, match_pickled("gamma")),
    # Groups
    Refusal("needs several groups", COMPARISONS, lambda case: not case.has_several_groups),
    Refusal("needs one group", FIT_STATISTICS | {"test"}, lambda case: case.has_several_groups),
    Refusal(
        "needs one quantile",
        PREDICTIONS | {"residuals"},
        lambda case: case.estimator == "quantregs" and case.has_several_groups,
    ),
    # Degenerate data
    Refusal(
        "the reference group has no estimate",
        COMPARISONS,
        lambda case: case.options.get("by") == "part" and not case.is_single_row_defined,
    ),
    Refusal(
        "the group has no estimate",
        FIT_STATISTICS | {"residuals", "marginal_effects", "simulate"},
        lambda case: case.is_failed_group,
    ),
    Refusal("one row has no standard error", {"test"}, lambda case: case.variant == "first_group"),
    Refusal(
        "a proportion of 0 or 1 has no standard error",
        {"derive", "test"},
        lambda case: case.estimator == "proportion" and case.variant.endswith("_group") and not case.is_failed_group,
    ),
    Refusal(
        "the groups' only coefficients have opposite signs",
        {"compare_ratio"},
        lambda case: case.estimator == "absorbed poisson" and case.options.get("by") == "arm",
    ),
    Refusal(
        "one cluster of c determines the intercept",
        {"test"},
        lambda case: case.estimator == "ols" and case.is_multiway,
    ),
]


def is_defined(case, operation_name):
    """Whether the result's class has the operation."""
    if case.estimator not in SUMMARIES:
        return True
    return operation_name not in FIT_OPERATIONS and (operation_name not in COMPARISONS or case.has_several_groups)


def find_refusal(case, operation_name):
    """Return the reason that the operation is expected to raise, or None if it is expected to succeed."""
    return next((rule.reason for rule in REFUSALS if operation_name in rule.operations and rule.applies_to(case)), None)


def run_operations(case, result, operations):
    """Check each of `operations` against the support matrix, and return the outputs of those that succeed."""
    outputs = {}
    mismatches = []
    for name, operation in operations.items():
        if not is_defined(case, name):
            with pytest.raises(AttributeError):
                operation(result)
            continue
        reason = find_refusal(case, name)
        try:
            outputs[name] = operation(result)
        except ci.InferenceError as error:
            if reason is None:
                mismatches.append(f"{name} raised: {error}")
        else:
            if reason is not None:
                mismatches.append(f"{name} succeeded, but is expected to raise: {reason}")
    assert not mismatches, f"For the {case.variant} result: {mismatches}"
    return outputs


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("estimator", ALL_ESTIMATORS)
def test_operations_match_support_matrix(estimator, options):
    case = Case(estimator, options)
    with suppress_inference_warnings():
        result = ALL_ESTIMATORS[estimator](DATA, **options)
        variants = {"original": result, "pickled": pickle.loads(pickle.dumps(result))}
        if "by" in options:
            labels = result.to_frame().loc[:, :"term"].iloc[:, :-1]
            variants["first_group"] = result[tuple(labels.iloc[0])]
            variants["last_group"] = result[tuple(labels.iloc[-1])]
        for name, vcov_result in run_operations(case, result, VCOV_OPERATIONS).items():
            assert not np.isnan(vcov_result.lower).all()
            if name in ("classical", "HC1", "CR2", "HAC"):
                variants[name] = vcov_result
        for variant, variant_result in variants.items():
            run_operations(replace(case, variant=variant), variant_result, OPERATIONS)


def extract_numbers(output):
    if isinstance(output, ci.Test):
        return np.array([output.statistic, output.p_value])
    if hasattr(output, "lower") and not isinstance(output, str | bytes):
        return np.array([output.lower, output.upper])
    return np.asarray(output if isinstance(output, np.ndarray | float | int) else [], float)


@pytest.mark.parametrize("options", [{"weights": "w"}, {"cluster": "g", "by": "arm"}], ids=str)
@pytest.mark.parametrize("estimator", ALL_ESTIMATORS)
def test_data_sources_match_support_matrix_and_give_equal_results(estimator, options, tmp_path):
    fit_model = ALL_ESTIMATORS[estimator]
    frame = pl.from_pandas(DATA)
    frame.write_csv(tmp_path / "data.csv")
    with force_strategies(in_memory_threshold=2**10, chunk_row_count=70), suppress_inference_warnings():
        reference = fit_model(DATA, **options)
        expected_outputs = run_operations(Case(estimator, options), reference, OPERATIONS)
        for source in (frame, frame.to_arrow(), DATA.to_dict("list"), frame.lazy()):
            assert_results_equal(fit_model(source, **options), reference, 1e-5)
        streamed = fit_model(tmp_path / "data.csv", **options)
        actual_outputs = run_operations(Case(estimator, options, "streamed"), streamed, OPERATIONS)
    # The random draws of a bootstrap or a simulation depend on the cluster numbering.
    for name in expected_outputs.keys() - {"wild", "simulate"}:
        expected = extract_numbers(expected_outputs[name])
        tolerance = 1e-7 * abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(extract_numbers(actual_outputs[name]), expected, 1e-4, tolerance, err_msg=name)
