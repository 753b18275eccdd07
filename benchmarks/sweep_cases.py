"""The calls that sweep.py times. Throughout, p is the regressor count."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from scipy import stats
from speed_data import build_formula

import confint as ci


def get_table(table, p):
    """Return the table unchanged, as the default input of a case."""
    return table


class Case(NamedTuple):
    """A timed call of confint, and the equivalent call of a peer.

    Attributes:
        call: confint's call, a function of the prepared input and p.
        peer: The peer's call, or None.
        prepare: The untimed function of the table and p that builds the input.
        prepare_peer: The same for the peer, if its input differs.
        dummy_count: The number of columns that a category adds to the design matrix, if it is large.
        has_slow_peer: Whether the peer is timed on a tenth as many rows as usual.
    """

    call: Callable
    peer: Callable | None = None
    prepare: Callable = get_table
    prepare_peer: Callable | None = None
    dummy_count: int = 0
    has_slow_peer: bool = False


class FitWithData(NamedTuple):
    """The input of a post-estimation call."""

    fit: object
    table: pd.DataFrame


def build_confint_call(estimator, response="y", suffix="", **options):
    """Build the call that fits a regression. `suffix` is appended to the formula."""
    return lambda table, p: estimator(build_formula(response, p) + suffix, table, **options)


def build_statsmodels_call(model_name, response="y", suffix="", get_fit_options=None, weights=None, **options):
    """Build the call that fits a statsmodels regression, by default with HC1.

    `get_fit_options` maps the table to the arguments of `fit`. `weights` is a column name.
    """

    def call(table, p):
        import statsmodels.formula.api as smf

        model_options = options if weights is None else options | {"weights": table[weights]}
        fit_options = {"cov_type": "HC1"} if get_fit_options is None else get_fit_options(table)
        model = getattr(smf, model_name)(build_formula(response, p) + suffix, table, **model_options)
        return model.fit(**fit_options).conf_int()

    return call


def build_statsmodels_clustered_call(get_groups):
    """Build the call of clustered least squares. `get_groups` maps the table to its cluster codes."""
    return build_statsmodels_call(
        "ols", get_fit_options=lambda table: {"cov_type": "cluster", "cov_kwds": {"groups": get_groups(table)}}
    )


def build_statsmodels_likelihood_call(model_name, response):
    """Build the call of a maximum likelihood model with HC1, without its convergence report."""
    return build_statsmodels_call(model_name, response, get_fit_options=lambda _: {"cov_type": "HC1", "disp": 0})


def fit_statsmodels_gamma(table, p):
    """Fit a gamma regression with the log link."""
    from statsmodels.genmod import families

    return build_statsmodels_call("glm", "size", family=families.Gamma(families.links.Log()))(table, p)


def prepare_statsmodels_fit(table, p):
    """Fit least squares with HC1, as the input of a prediction."""
    import statsmodels.formula.api as smf

    return FitWithData(fit=smf.ols(build_formula("y", p), table).fit(cov_type="HC1"), table=table)


def build_formula_case(suffix, dummy_count=0):
    """Build the case of least squares with `suffix` appended to the formula."""
    return Case(
        call=build_confint_call(ci.ols, suffix=suffix),
        peer=build_statsmodels_call("ols", suffix=suffix),
        dummy_count=dummy_count,
    )


def build_cluster_case(column, **options):
    """Build the case of least squares that is clustered by `column`."""
    return Case(
        call=build_confint_call(ci.ols, cluster=column, **options),
        peer=build_statsmodels_clustered_call(lambda table: pd.factorize(table[column])[0]),
    )


def build_array_case(convert_regressors):
    """Build the case of least squares on arrays. `convert_regressors` sets the memory layout and dtype of X."""

    def prepare_arrays(table, p):
        return table.y.to_numpy(), convert_regressors(table.iloc[:, :p].to_numpy())

    def call_statsmodels(arrays, _):
        import statsmodels.api as sm

        y, x = arrays
        return sm.OLS(y, sm.add_constant(x, has_constant="add")).fit(cov_type="HC1").conf_int()

    return Case(call=lambda arrays, _: ci.ols(*arrays), peer=call_statsmodels, prepare=prepare_arrays)


@cache
def get_temporary_directory():
    """Get the directory of the data files, which is deleted at exit."""
    return tempfile.TemporaryDirectory()


def build_file_case(file_format):
    """Build the case of least squares on a file, which the peer reads with pandas."""

    def prepare_file(table, p):
        path = Path(get_temporary_directory().name, f"{len(table)}-{p}.{file_format}")
        if not path.exists():
            getattr(pl.from_pandas(table.iloc[:, : p + 1]), f"write_{file_format}")(path)
        return path

    def call_statsmodels(path, p):
        return build_statsmodels_call("ols")(getattr(pd, f"read_{file_format}")(path), p)

    return Case(call=build_confint_call(ci.ols), peer=call_statsmodels, prepare=prepare_file)


def build_postestimation_case(operation, estimator=ci.ols, response="y", **options):
    """Build the case that calls `operation(fit, table)` on a new fit, which has no cached results."""

    def prepare_fit(table, p):
        return FitWithData(fit=build_confint_call(estimator, response, **options)(table, p), table=table)

    return Case(call=lambda inputs, _: operation(inputs.fit, inputs.table), prepare=prepare_fit)


def compute_residual(theta, row):
    """Compute one row's residual in a linear model."""
    return row["y"] - theta["a"] - row["X"] @ theta["b"]


def compute_squared_loss(theta, row):
    """Compute one row's least-squares loss."""
    return compute_residual(theta, row) ** 2


def compute_normal_equations(theta, row):
    """Compute one row's least-squares estimating equations."""
    residual = compute_residual(theta, row)
    return [residual, residual * row["X"]]


def build_custom_estimator_case(estimator, function):
    """Build the case of least squares as a user-defined loss or as estimating equations."""
    return Case(
        call=lambda arrays, p: estimator(function, arrays, {"a": 0.0, "b": np.zeros(p)}),
        prepare=lambda table, p: {"y": table.y.to_numpy(), "X": table.iloc[:, :p].to_numpy()},
    )


STATSMODELS_HAC_CALL = build_statsmodels_call(
    "ols", get_fit_options=lambda _: {"cov_type": "HAC", "cov_kwds": {"maxlags": 8}}
)

REGRESSION_CASES = {
    "ols": build_formula_case(""),
    "ols, Polars": Case(build_confint_call(ci.ols), prepare=lambda table, p: pl.from_pandas(table.iloc[:, : p + 1])),
    "ols, C array": build_array_case(np.ascontiguousarray),
    "ols, Fortran array": build_array_case(np.asfortranarray),
    "ols, float32": build_array_case(lambda x: np.ascontiguousarray(x, np.float32)),
    "ols, integers": build_array_case(lambda x: np.ascontiguousarray(10 * x, np.int64)),
    "ols, Parquet": build_file_case("parquet"),
    "ols, CSV": build_file_case("csv"),
    "ols, 5 levels": build_formula_case(" + c5"),
    "ols, 500 levels": build_formula_case(" + c500", dummy_count=500),
    "ols, interactions": build_formula_case(" + c5 * x0 + x0:x1"),
    "ols, missing values": build_formula_case(" + I(incomplete**2)"),
    "ols, ill-conditioned": build_formula_case(" + collinear"),
    "ols, weights": Case(build_confint_call(ci.ols, weights="w"), build_statsmodels_call("wls", weights="w")),
    "ols, string clusters": build_cluster_case("id"),
    "ols, clusters of 2": build_cluster_case("pair"),
    "ols, clusters of 100,000": build_cluster_case("large_cluster"),
    "ols, CR2": build_cluster_case("g", vcov="CR2"),
    "ols, two-way": Case(
        build_confint_call(ci.ols, cluster=["g", "h"]),
        build_statsmodels_clustered_call(lambda table: table[["g", "h"]].to_numpy()),
    ),
    "ols, time": Case(build_confint_call(ci.ols, time="t"), STATSMODELS_HAC_CALL),
    "ols, HAC": Case(build_confint_call(ci.ols, time="t", vcov="HAC", lags=8), STATSMODELS_HAC_CALL),
    "ols, absorbed": Case(build_confint_call(ci.ols, suffix=" | g + c5", cluster="g")),
    "iv": Case(build_confint_call(ci.iv, suffix=" + [size ~ I(size + z)]")),
    "logit": Case(build_confint_call(ci.logit, "event"), build_statsmodels_likelihood_call("logit", "event")),
    "logit, rare events": Case(
        build_confint_call(ci.logit, "rare"), build_statsmodels_likelihood_call("logit", "rare")
    ),
    "probit": Case(
        build_confint_call(ci.glm, "event", family="binomial", link="probit"),
        build_statsmodels_likelihood_call("probit", "event"),
    ),
    "Poisson": Case(
        build_confint_call(ci.glm, "count", family="poisson"), build_statsmodels_likelihood_call("poisson", "count")
    ),
    "Poisson, absorbed": Case(build_confint_call(ci.glm, "count", " | g + c5", family="poisson", cluster="g")),
    "gamma": Case(build_confint_call(ci.glm, "size", family="gamma"), fit_statsmodels_gamma),
    "negative binomial": Case(
        build_confint_call(ci.glm, "count", family="negbin"),
        build_statsmodels_likelihood_call("negativebinomial", "count"),
        has_slow_peer=True,
    ),
    "huber": Case(
        build_confint_call(ci.huber), build_statsmodels_call("rlm", get_fit_options=lambda _: {}), has_slow_peer=True
    ),
    "quantreg": Case(
        build_confint_call(ci.quantreg),
        build_statsmodels_call("quantreg", get_fit_options=lambda _: {}),
        has_slow_peer=True,
    ),
    "minimize": build_custom_estimator_case(ci.minimize, compute_squared_loss),
    "solve": build_custom_estimator_case(ci.solve, compute_normal_equations),
    "predict": build_postestimation_case(lambda fit, table: fit.predict(table))._replace(
        peer=lambda inputs, _: inputs.fit.get_prediction(inputs.table).conf_int(), prepare_peer=prepare_statsmodels_fit
    ),
    "predict, observation": build_postestimation_case(lambda fit, table: fit.predict(table, "observation")),
    "with_vcov": build_postestimation_case(lambda fit, _: fit.with_vcov("CR1", cluster="g")),
    "derive": build_postestimation_case(lambda fit, _: fit.derive("x0 / x1")),
    "test": build_postestimation_case(lambda fit, _: fit.test("x0", "x1")),
    "simultaneous": build_postestimation_case(lambda fit, _: fit.confint(simultaneous=True)),
    "marginal_effects": build_postestimation_case(lambda fit, _: fit.marginal_effects(), ci.logit, "event"),
    "residuals": build_postestimation_case(lambda fit, _: fit.residuals()),
    "bootstrap, 199 pairs": build_postestimation_case(lambda fit, _: fit.bootstrap(resamples=199, seed=1)),
    "bootstrap, 199 wild": build_postestimation_case(
        lambda fit, _: fit.bootstrap("wild", resamples=199, seed=1), cluster="g"
    ),
    "simulate, 100 of 1,000": build_postestimation_case(lambda fit, _: fit.simulate(1000, 100, seed=1)),
    "exp": build_postestimation_case(lambda fit, _: fit.exp(), ci.logit, "event"),
    "to_frame": build_postestimation_case(lambda fit, _: fit.to_frame()),
    "table": build_postestimation_case(lambda fit, _: str(ci.table([fit, fit]))),
    "print": build_postestimation_case(lambda fit, _: str(fit), ci.logit, "event"),
}
# These run at only one value of p.
FIXED_WIDTH_CASES = {
    "mean": Case(
        lambda table, _: ci.mean("y", table), lambda table, _: stats.ttest_1samp(table.y, 0).confidence_interval()
    ),
    "mean, clusters of 2": Case(lambda table, _: ci.mean("y", table, cluster="pair")),
    "mean, 100,000 groups": Case(
        lambda table, _: ci.mean("y", table, by="small_group"),
        lambda table, _: table.groupby("small_group").y.agg(["mean", "sem"]),
    ),
    "compare, 100,000 groups": Case(
        lambda means, _: means.compare(), prepare=lambda table, _: ci.mean("y", table, by="small_group")
    ),
    "ols, 100,000 groups": Case(lambda table, _: ci.ols("y ~ x0 + x1", table, by="small_group")),
    "proportion": Case(
        lambda table, _: ci.proportion("event", table),
        lambda table, _: stats.binomtest(int(table.event.sum()), len(table)).proportion_ci(method="wilson"),
    ),
    "ratio": Case(lambda table, _: ci.ratio("y", "size", table, cluster="g")),
    "median": Case(
        lambda table, _: ci.median("y", table), lambda table, _: stats.quantile_test(table.y).confidence_interval()
    ),
    "median, 100,000 groups": Case(lambda table, _: ci.median("y", table, by="small_group")),
    "sample_size": Case(lambda table, _: ci.sample_size(margin=len(table) ** -0.5, sd=1)),
    "bootstrap of a function, 199": Case(
        lambda table, _: ci.bootstrap(lambda y: y.std(), table.y.to_numpy(), resamples=199)
    ),
    "mle": Case(lambda table, _: ci.mle(stats.gamma, "size", table, fixed={"loc": 0})),
    "nls": Case(lambda table, _: ci.nls("size ~ a * exp(b * x0)", table, {"a": 1, "b": 0})),
    "profile": build_postestimation_case(lambda fit, _: fit["x0"].confint(method="profile"), ci.logit, "event"),
}
