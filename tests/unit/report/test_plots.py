"""Plots show the values stored in the results."""

import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib import pyplot
from support import assert_close

import confint as ci
from confint.cli import main


@pytest.fixture(autouse=True)
def _render_and_close_figures():
    """Check that every figure renders and that rcParams is unchanged."""
    pyplot.switch_backend("agg")
    pyplot.close("all")
    expected_settings = dict(matplotlib.rcParams)
    yield
    for figure_number in pyplot.get_fignums():
        pyplot.figure(figure_number).canvas.draw()
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == expected_settings


def get_interval_limits(ax, index=0):
    return np.array(ax.collections[index].get_segments())[:, :, 0].T


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def get_fitted_curve(ax):
    return next(line for line in ax.lines if line.get_zorder() == 4).get_data()


def test_coefficient_plot_shows_estimates_and_intervals(sample_data):
    fit = ci.ols("y ~ x + c", sample_data)
    _, ax = pyplot.subplots()
    assert fit.plot(ax=ax) is ax
    assert_close(get_interval_limits(ax), [fit.lower, fit.upper])
    assert_close(ax.lines[1].get_xdata(), fit.estimate)
    assert ax.lines[0].get_xdata() == [0, 0]
    assert tuple(label.get_text() for label in ax.get_yticklabels()) == fit.terms
    assert_close(get_interval_limits(fit.plot(terms="x")).ravel(), [fit["x"].lower, fit["x"].upper])


def test_plot_shows_one_series_per_group_or_fit(sample_data):
    fit = ci.ols("y ~ x", sample_data, by="arm")
    ax = fit.plot()
    assert get_legend_labels(ax) == ["arm = new", "arm = old"]
    assert_close(get_interval_limits(ax, 1), [fit["old"].lower, fit["old"].upper])
    ax = ci.table({"_a": fit["new"], "b": fit["new"].confint(0.5)}).plot()
    assert get_legend_labels(ax) == ["_a, 95% interval", "b, 50% interval"]
    assert "95% simultaneous interval" in fit.confint(simultaneous=True).plot().get_xlabel()


def test_plot_marks_infinite_limits_and_missing_estimates():
    with pytest.warns(ci.InferenceWarning):
        result = ci.mean("y", {"y": [1, 2, 4, 3], "g": list("aaab")}, by="g", side="lower")
    ax = result.plot()
    assert_close(get_interval_limits(ax).ravel(), [result.lower[0], ax.get_xlim()[1]])
    assert ">" in [line.get_marker() for line in ax.lines]
    assert [text.get_text() for text in ax.texts] == ["no estimate"]


def test_ratio_plot_uses_log_axis_with_decimal_labels():
    means = ci.mean("y", {"y": [0, 0.1, 0.2, 5.6, 5.7, 5.8], "g": list("aaabbb")}, by="g")
    ratios = means.exp()
    ax = ratios.plot()
    assert ax.get_xscale() == "log"
    assert {"1", "20", "100"} <= {label.get_text() for label in ax.get_xticklabels()}
    with pytest.raises(ci.InferenceError, match="Plot them separately"):
        ci.table([means, ratios]).plot()


def test_plot_limits_tick_count_and_estimate_count(sample_data):
    fit = ci.ols("y ~ x", sample_data, vcov="HC1")
    assert len(fit.predict({"x": np.arange(3000)}).plot().get_yticks()) == 25
    with pytest.raises(ci.InferenceError, match="up to 10,000"):
        fit.predict({"x": np.arange(10_001)}).plot()


def test_plot_labels_are_not_parsed_as_mathtext(sample_data):
    invalid_mathtext = r"$\nonsense{$"
    data = {
        invalid_mathtext: sample_data.arm + invalid_mathtext,
        "x": sample_data.x,
        f"y{invalid_mathtext}": sample_data.y,
    }
    fit = ci.ols(data.pop(f"y{invalid_mathtext}").rename(f"y{invalid_mathtext}"), pd.DataFrame(data))
    for ax in (
        fit.plot(),
        fit.plot("x"),
        fit.plot(invalid_mathtext),
        fit.plot_residuals(),
        ci.table({invalid_mathtext: fit, "b": fit}).plot(),
    ):
        ax.figure.canvas.draw()
        assert any(invalid_mathtext in text.get_text() for text in ax.findobj(matplotlib.text.Text))


def test_fit_plot_along_numeric_predictor_matches_predictions(sample_data, blocks):
    sample_data.loc[3, "y"] = np.nan
    sample_data["z"] = np.arange(len(sample_data)) ** 2
    fit = ci.ols("y ~ x * c + z", sample_data)
    used_rows = sample_data.drop(index=3)
    ax = fit.plot("x", method="normal")
    x, y = get_fitted_curve(ax)
    level = used_rows.c.mode()[0]
    z = np.quantile(used_rows.z, 0.5, method="inverted_cdf")
    new_data = pd.DataFrame({"x": x, "c": level, "z": z})
    band = fit.predict(new_data, "observation", method="normal")
    mean = fit.predict(new_data)
    assert_close(ax.lines[0].get_data(), [used_rows.x, used_rows.y])
    assert_close(y, mean.estimate)
    assert_close([line.get_ydata() for line in ax.lines[-2:]], [band.lower, band.upper])
    assert_close(np.unique(ax.collections[0].get_paths()[0].vertices[:, 1]), np.unique([mean.lower, mean.upper]))
    assert f"z = {z}" in ax.get_xlabel()
    assert f"c = {level}" in ax.get_xlabel()
    assert get_legend_labels(ax)[-1] == "95% prediction band (normal)"
    assert get_legend_labels(fit.plot("x"))[-1] == "95% prediction band (conformal)"
    assert get_legend_labels(ci.ols("y ~ x", sample_data[:15]).plot("x"))[-1] == "95% confidence band"


@pytest.mark.parametrize("kind", ["text", "numbers", "dates", "category", "boolean"])
def test_fit_plot_along_categorical_predictor_matches_group_means(sample_data, kind):
    codes = np.arange(len(sample_data)) % 3
    sample_data["k"] = {
        "text": np.array(list("abc"))[codes],
        "numbers": codes * 2.5,
        "dates": pd.to_datetime(codes, unit="D"),
        "category": pd.Categorical(codes, [2, 0, 1, 7]),
        "boolean": codes > 0,
    }[kind]
    term = "C(k)" if kind in ("numbers", "dates") else "k"
    assert_close(
        get_fitted_curve(ci.ols(f"y ~ {term}", sample_data).plot("k"))[1],
        sample_data.groupby("k", observed=True).y.mean(),
    )
    assert "k = " in ci.ols(f"y ~ x + {term}", sample_data).plot("x").get_xlabel()


def test_regression_plots_show_estimation_sample(sample_data, blocks):
    sample_data["count"] = np.arange(len(sample_data)) % 7
    sample_data["time"] = 1.0 + np.arange(len(sample_data)) % 3
    old_arm = sample_data[sample_data.arm == "old"]
    for fit, x, y in [
        (ci.logit("arm ~ x", sample_data), sample_data.x, sample_data.arm == "old"),
        (ci.ols("y ~ x", sample_data, by="arm", weights="time")["old"], old_arm.x, old_arm.y),
        (ci.ols(f"y ~ C(x > {sample_data.x.median()}) + x", sample_data), sample_data.x, sample_data.y),
        (ci.quantreg("y ~ x", sample_data, q=[0.25, 0.5])[0.5], sample_data.x, sample_data.y),
        (ci.nls("y ~ b0 + b1 * x", sample_data, start={"b0": 0, "b1": 0}), sample_data.x, sample_data.y),
        (ci.glm("count ~ x", sample_data, family="binomial", trials=10), sample_data.x, sample_data["count"] / 10),
        (ci.glm("count ~ x", sample_data, family="poisson", exposure="time"), sample_data.x, sample_data["count"]),
    ]:
        assert_close(fit.plot("x").lines[0].get_data(), [x, y])
        assert_close(fit.plot_residuals().lines[0].get_data(), [y - fit.residuals(), fit.residuals()])
    for exposure in ("time", sample_data.time.to_numpy()):
        fit = ci.glm("count ~ x", sample_data, family="poisson", exposure=exposure)
        x, y = get_fitted_curve(fit.plot("x"))
        assert_close(y, 2 * np.exp(fit.estimate[0] + fit.estimate[1] * x))
    assert not any("prediction" in label for label in get_legend_labels(ci.logit("arm ~ x", sample_data).plot("x")))


def test_residual_plot_includes_separated_rows(sample_data):
    sample_data["event"] = (sample_data.y > sample_data.y.median()) | (sample_data.c == sample_data.c[0])
    with pytest.warns(ci.InferenceWarning):
        fit = ci.logit("event ~ x + c", sample_data)
    assert_close(fit.plot_residuals().lines[0].get_xdata(), sample_data.event - fit.residuals())


def test_large_sample_is_plotted_as_density():
    x = np.random.default_rng(0).normal(size=(2, 20_000))
    fit = ci.ols(x[0] + x[1], x[0])
    for ax in (fit.plot("x0"), fit.plot_residuals()):
        assert ax.collections[0].get_array().sum() == 20_000
        assert max(len(line.get_xdata()) for line in ax.lines) <= 200


def test_plot_rejects_invalid_arguments(sample_data):
    fit = ci.ols("y ~ x", sample_data)
    for message, call in {
        "no predictor 'y'": lambda: fit.plot("y"),
        "Select a group": lambda: ci.ols("y ~ x", sample_data, by="arm").plot("x"),
        "needs the data": lambda: pickle.loads(pickle.dumps(fit)).plot_residuals(),
        "method= cannot": lambda: fit.plot(method="normal"),
        "terms= cannot": lambda: fit.plot("x", terms=["x"]),
        "no method": lambda: fit.plot("x", method="other"),
        "one matplotlib Axes": lambda: fit.plot(ax=3),
    }.items():
        with pytest.raises(ci.InferenceError, match=message):
            call()
    assert not pyplot.get_fignums()


def test_cli_saves_plot_file(sample_data, tmp_path):
    def run_cli(command, file_name):
        return CliRunner().invoke(main, [*command.split(), "--plot", str(tmp_path / file_name)], sample_data.to_csv())

    for index, command in enumerate(["mean y - --by c", "ols y~x - --along x", "proportion --successes 3 --n 9"]):
        assert run_cli(command, f"{index}.png").exit_code == 0
        assert (tmp_path / f"{index}.png").read_bytes().startswith(b"\x89PNG")
    for file_name in ("missing/a.png", "a.unknown", "bare"):
        assert "Cannot write the plot" in run_cli("mean y -", file_name).stderr


def test_span_extends_curve_beyond_data_range(sample_data):
    fit = ci.ols("y ~ x", sample_data)
    x, y = get_fitted_curve(fit.plot("x", span=(-20, 30)))
    assert (x[0], x[-1]) == (-20, 30)
    assert_close(y, fit.predict({"x": x}).estimate)
    for span in (3, (1, 1), (2, 1), (0, np.inf), ("a", "b"), (1, 2, 3)):
        with pytest.raises(ci.InferenceError, match="span"):
            fit.plot("x", span=span)
    with pytest.raises(ci.InferenceError, match="span"):
        fit.plot(span=(0, 1))
    with pytest.raises(ci.InferenceError, match="is categorical"):
        ci.ols("y ~ C(k)", {"y": sample_data["y"], "k": np.arange(len(sample_data["y"])) % 3}).plot("k", span=(0, 5))


def test_axis_label_reports_missing_prediction_band(sample_data):
    assert "No prediction band" in ci.ols("y ~ x", sample_data[:15]).plot("x").get_xlabel()
    assert ci.logit("I(y > 0) ~ x", sample_data).plot("x").get_xlabel() == "x"


def test_table_plot_omits_intercept_unless_requested_or_only_term(sample_data):
    def get_row_labels(table):
        return [label.get_text() for label in table.plot().get_yticklabels()]

    fits = [ci.ols("y ~ x", sample_data), ci.ols("y ~ 1", sample_data)]
    assert get_row_labels(ci.table(fits)) == ["x"]
    assert get_row_labels(ci.table(fits, terms=["Intercept", "x"])) == ["Intercept", "x"]
    assert get_row_labels(ci.table(fits[1:])) == ["Intercept"]


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data: ci.ols("y ~ x | c", data),
        lambda data: ci.iv("y ~ [x ~ I(x + z)]", data),
        lambda data: ci.glm("y ~ x", data, offset="z"),
    ],
)
def test_plots_show_observed_outcome(fit_model, sample_data):
    fit = fit_model(sample_data)
    fitted_values, residuals = fit.plot_residuals().lines[0].get_data()
    np.testing.assert_allclose(np.sort(fitted_values + residuals), np.sort(sample_data.y))


def test_nls_plots_name_response(sample_data):
    fit = ci.nls("log(w) ~ intercept + slope * x", sample_data, start={"intercept": 0, "slope": 0})
    assert fit.plot("x").get_ylabel() == "log(w)"
    assert fit.plot_residuals().get_xlabel() == "Fitted log(w)"


def test_gaussian_fit_with_array_offset_plots_at_median_offset(sample_data):
    figure = ci.glm("y ~ x", sample_data, offset=sample_data.w.to_numpy()).plot("x").figure
    assert "offset" in " ".join(text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text")))
