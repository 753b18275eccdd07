"""Results as each release pickled them, with the outputs that they must go on giving.

`python tests/helpers/stored.py NAME` writes the installed release's file. Existing files never change.
"""

import contextlib
import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from support import make_sample_data, suppress_inference_warnings

import confint as ci

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "stored"
VALUE_NAMES = ("estimate", "std_error", "df", "lower", "upper", "p_value")
FIT_STATISTICS = ("sigma", "r_squared", "dispersion", "df_residual", "log_likelihood", "first_stage_f", "hessian")
INTERVAL_METHODS = ("wald", "t", "z", "skew", "exact", "jeffreys", "percentile", "basic", "anderson-rubin")
NEW_ROWS = {
    "x": [0.5, 2.0],
    "z": [0.0, 1.0],
    "c": ["east", "north"],
    "g": [0, 1],
    "w": [1.0, 2.0],
    "k": [1, 2],
    "arm": ["new", "old"],
}


def make_data():
    data = make_sample_data(120, 12)
    generator = np.random.default_rng(1)
    data["t"] = np.arange(len(data))
    data["day"] = pd.date_range("2024-01-01", periods=4)[data.t % 4]
    data["instrument"] = 0.4 * data.z + generator.normal(size=len(data))
    data["visits"] = generator.negative_binomial(2, 0.4, len(data))
    data["firm"] = generator.integers(5, size=len(data))
    data["separated"] = data.b * (data.c != "east")
    data["gappy"] = data.x.where(data.t % 10 > 0)
    return data


def build_single_estimates(data):
    return {
        "mean": ci.mean("y", data, null=1),
        "mean by group": ci.mean("y", data, by=["arm", "day"], side="lower"),
        "mean with clusters": ci.mean("gappy", data, by="arm", cluster="g", weights="w"),
        "mean with time": ci.mean("y", data, time="t"),
        "mean by skew": ci.mean("x", data, method="skew", by="arm"),
        "mean with known sd": ci.mean("y", data, sd=2),
        "mean with bounds": ci.mean("b", data, method="bernstein", bounds=(0, 1)),
        "proportion": ci.proportion("b", data, by="arm", null=0.5),
        "proportion with weights": ci.proportion("arm", data, weights="w", cluster="g"),
        "proportion of totals": ci.proportion(successes=3, n=40, method="exact"),
        "median": ci.median("y", data, by="arm"),
        "quantiles": ci.quantile("y", data, q=[0.25, 0.75], cluster="g", counts="k"),
        "ratio": ci.ratio("y", "x", data, by="arm"),
    }


def build_fits(data):
    import jax.numpy as jnp
    from scipy import stats

    def compute_log_cosh(theta, row):
        residual = row["y"] - theta["a"] - theta["b"] * row["z"]
        return jnp.logaddexp(residual, -residual)

    transforms = "scale(x) + center(w) + poly(z, 2) + I(c == 'east') + where(x > 1, log(x), 0) + I(k in [1, 3])"
    return {
        "ols": ci.ols("y ~ log(x) + z * c", data),
        "ols with transforms": ci.ols(f"y ~ {transforms}", data, cluster="g"),
        "ols with splines": ci.ols("y ~ bs(z, df=4) + ns(x, df=2) + cr(w, df=3, constraints='center')", data),
        "ols with codings": ci.ols("y ~ C(c, Treatment('south')) + C(k, Sum) + C(x > 1)", data, vcov="HC3"),
        "ols on arrays": ci.ols(data.y, data[["x", "z"]], vcov="classical", weights=data.w),
        "ols by group": ci.ols("y ~ scale(x) + c", data, by="arm", cluster="g"),
        "ols with two-way clusters": ci.ols("y ~ x + z", data, cluster=["g", "firm"]),
        "ols with CR2": ci.ols("y ~ x + z", data, cluster="g", vcov="CR2", weights="w"),
        "ols with HAC": ci.ols("y ~ x + z", data, time="t", vcov="HAC"),
        "ols with collinearity": ci.ols("y ~ x + I(2 * x) + z", data, df=np.inf),
        "ols with absorbed effects": ci.ols("y ~ x + z | g + c", data, cluster="firm"),
        "iv": ci.iv("y ~ x + [z ~ instrument]", data),
        "iv by Anderson-Rubin": ci.iv("y ~ [z ~ instrument + w] | c", data, method="anderson-rubin", vcov="HC1"),
        "logit": ci.logit("b ~ z + c", data, cluster="g"),
        "logit by group": ci.logit("b ~ z", data, by="arm"),
        "logit with separation": ci.logit("separated ~ z + c", data),
        "probit": ci.glm("b ~ z", data, "binomial", "probit", vcov="classical"),
        "cloglog": ci.glm("b ~ z", data, "binomial", "cloglog", trials="k"),
        "poisson": ci.glm("visits ~ z", data, "poisson", exposure="w"),
        "poisson with absorbed effects": ci.glm("visits ~ z | g", data, "poisson"),
        "negbin": ci.glm("visits ~ z", data, "negbin"),
        "gamma": ci.glm("x ~ z", data, "gamma", vcov="classical"),
        "huber": ci.huber("y ~ x + z", data),
        "quantreg": ci.quantreg("y ~ x + z", data),
        "quantreg at several q": ci.quantreg("y ~ z", data, q=[0.25, 0.5], cluster="g"),
        "nls": ci.nls("y ~ a * exp(r * z)", data, start={"a": 1.0, "r": -0.3}),
        "mle": ci.mle(stats.gamma, "x", data, fixed={"loc": 0}),
        "mle of a discrete distribution": ci.mle(stats.poisson, "visits", data, vcov="classical"),
        "minimize": ci.minimize(compute_log_cosh, data, {"a": 0.0, "b": 0.0}, cluster="g"),
        "solve": ci.solve(
            lambda theta, row: [row["y"] - theta["m"], row["x"] * theta["r"] - row["y"]], data, {"m": 0.0, "r": 1.0}
        ),
    }


def build_derived_results(data, results):
    ols = results["ols"]
    logit = results["logit"]
    pairs = ols.bootstrap(resamples=99, seed=1)
    return {
        "contrasts": ols.derive({"difference": "z - log(x)", "sum": "z + log(x)"}),
        "quotient": ols.derive(lambda b: b["z"] / b["log(x)"]),
        "iv contrast": results["iv"].derive("z - x"),
        "odds ratios": logit.exp(),
        "transform": logit["z"].transform(lambda value: -100 * value),
        "marginal effects": logit.marginal_effects().confint(simultaneous=True),
        "marginal effects by group": results["ols by group"].marginal_effects(),
        "marginal effects of a curve": results["nls"].marginal_effects(),
        "simultaneous ratios": logit.confint(simultaneous=True).exp(),
        "profile": results["probit"].confint(method="profile"),
        "difference of means": results["mean with clusters"].compare(),
        "ratio of ratios": results["ratio"].compare("ratio"),
        "odds ratio": ci.proportion("b", data, by="arm").compare("odds-ratio"),
        "difference of medians": results["median"].compare(),
        "term": ols["z"],
        "group": results["ols by group"]["new"],
        "term in every group": results["ols by group"]["Intercept"],
        "prediction": ols.predict(data[5:8]),
        "prediction of a probability": logit.predict(NEW_ROWS),
        "prediction of a count": results["poisson"].predict(NEW_ROWS),
        "conformal prediction": ols.predict(NEW_ROWS, "observation"),
        "textbook prediction": results["ols on arrays"].predict(data[["x", "z"]][:2], "observation"),
        "pairs bootstrap": pairs,
        "bootstrapped contrast": pairs.derive("z - log(x)"),
        "wild bootstrap": results["ols with CR2"].bootstrap("wild", resamples=99, seed=1),
        "block bootstrap": results["mean with time"].bootstrap(resamples=99, seed=1),
        "bootstrap of a statistic": ci.bootstrap(np.median, data.y.to_numpy(), resamples=99, seed=1),
        "simulation": results["mean"].simulate(10, 20, seed=1),
        "simulation of a fit": results["ols with HAC"]
        .with_vcov("HC1", time=None)
        .simulate(30, 20, seed=1, vcov=["HC1", "HC3"]),
        "test": ols.test("c"),
        "table": ci.table({"first": ols, "second": results["huber"]}),
    }


def collect_values(result):
    return [np.ravel(getattr(result, name)).tolist() for name in VALUE_NAMES]


def list_operations(result):
    """Map a name to a function that computes each output of a result, as plain data."""
    if isinstance(result, ci.Test):
        return {"values": lambda: [result.statistic, result.restrictions, result.df, result.p_value]}
    if isinstance(result, ci.Simulation):
        return {"values": lambda: result.to_frame().select_dtypes("number").to_numpy(float).tolist()}
    if isinstance(result, ci.Table):
        return {"cells": lambda: [line for line in result.to_markdown().splitlines() if line.startswith("|")]}
    terms = list(result.to_frame()["term"])
    contrast = f"2 * Q({terms[-1]!r}) - Q({terms[0]!r})"
    operations = {
        "values": lambda: collect_values(result),
        "labels": lambda: (
            result.to_frame().drop(columns=list(VALUE_NAMES)).reset_index().astype(str).to_numpy().tolist()
        ),
        "sizes": lambda: [result.level, result.n, result.n_clusters or 0, len(result.notes)],
        "covariance": lambda: result.covariance.tolist(),
        "level": lambda: collect_values(result.confint(0.8)),
        "simultaneous": lambda: collect_values(result.confint(simultaneous=True)),
        "contrast": lambda: collect_values(result.derive(contrast)),
        "test": lambda: result.test(f"{contrast} = 0.1").p_value,
        "exp": lambda: collect_values(result.exp()),
    }
    for method in INTERVAL_METHODS:
        operations[f"method {method}"] = lambda method=method: collect_values(result.confint(method=method))
    if isinstance(result, ci.Estimates):
        operations["comparison"] = lambda: collect_values(result.compare())
    if isinstance(result, ci.Fit):
        operations["prediction"] = lambda: collect_values(result.predict(NEW_ROWS))
        operations["observation"] = lambda: collect_values(result.predict(NEW_ROWS, "observation"))
        for name in FIT_STATISTICS:
            operations[name] = lambda name=name: np.asarray(getattr(result, name)).tolist()
    return operations


def collect_outputs(result):
    """Compute every output that the result does not refuse."""
    outputs = {}
    for name, compute_output in list_operations(result).items():
        with suppress_inference_warnings(), contextlib.suppress(ci.InferenceError):
            outputs[name] = compute_output()
    return outputs


def build_corpus():
    """Pickle each result before and after its operations have filled any caches, and record the outputs."""
    data = make_data()
    with suppress_inference_warnings():
        results = build_single_estimates(data) | build_fits(data)
        pickles = {name: pickle.dumps(result, 4) for name, result in results.items()}
        derived_results = build_derived_results(data, results)
    pickles |= {name: pickle.dumps(result, 4) for name, result in derived_results.items()}
    for name, result in (results | derived_results).items():
        collect_outputs(result)
        pickles[f"{name}, after use"] = pickle.dumps(result, 4)
    return {name: (content, collect_outputs(pickle.loads(content))) for name, content in pickles.items()}


if __name__ == "__main__":
    corpus = build_corpus()
    with lzma.open(FIXTURE_DIRECTORY / f"{sys.argv[1]}.pickle.xz", "xb") as file:
        pickle.dump(corpus, file, 4)
