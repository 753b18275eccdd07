"""One call of each estimator on the columns of `make_sample_data`, for tests that apply to all of them."""

from scipy import stats

import confint as ci

ESTIMATORS = {
    "mean": lambda data, **options: ci.mean("y", data, **options),
    "proportion": lambda data, **options: ci.proportion("arm", data, **options),
    "ratio": lambda data, **options: ci.ratio("y", "x", data, **options),
    "quantile": lambda data, **options: ci.quantile("y", data, [0.3, 0.6], **options),
    "ols": lambda data, **options: ci.ols("y ~ x + c", data, **options),
    "logit": lambda data, **options: ci.logit("b ~ z", data, **options),
    "glm": lambda data, **options: ci.glm("k ~ z", data, "poisson", exposure="x", **options),
    "huber": lambda data, **options: ci.huber("y ~ z", data, **options),
    "quantreg": lambda data, **options: ci.quantreg("y ~ z", data, 0.4, **options),
    "nls": lambda data, **options: ci.nls("y ~ top * exp(rate * z)", data, {"top": 1, "rate": -0.3}, **options),
}
ALL_ESTIMATORS = ESTIMATORS | {
    "negbin": lambda data, **options: ci.glm("I(k * b) ~ z", data, "negbin", **options),
    "gamma": lambda data, **options: ci.glm("x ~ z", data, "gamma", **options),
    "quantregs": lambda data, **options: ci.quantreg("y ~ z", data, [0.3, 0.5], **options),
    "mle": lambda data, **options: ci.mle(stats.norm, "y", data, **options),
    "absorbed": lambda data, **options: ci.ols("y ~ z | c + k", data, **options),
    "absorbed poisson": lambda data, **options: ci.glm("I(k * b) ~ z | g", data, "poisson", **options),
    "iv": lambda data, **options: ci.iv("y ~ [z ~ I(z + x)]", data, **options),
    "solve": lambda data, **options: ci.solve(
        lambda theta, row: [row["y"] - theta["m"] * row["x"]], data, {"m": 0}, **options
    ),
}
