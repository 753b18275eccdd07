"""The steps that every command shares: load the data, call the estimator, and print the result or an error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

import confint
from confint._src.base.errors import UnsupportedOptionError, reject_options, validate_choice
from confint._src.base.warning_filters import ignore_warnings

if TYPE_CHECKING:
    from confint._src.report.grid import FormattedTable


_DISTRIBUTION_SUGGESTIONS = {"normal": "norm", "exponential": "expon", "lognormal": "lognorm", "weibull": "weibull_min"}


def _load_data(file: str | None, read_options: dict[str, Any]) -> Any:
    """Open `file`, which is a path, a glob, a directory, `-` for standard input, or `example:NAME`."""
    if file and not file.startswith("example:"):
        return confint.read(sys.stdin.buffer if file == "-" else file, **read_options)
    reject_options("without a file to read.", **read_options)
    return file and confint.example(file.removeprefix("example:"))


def get_distribution(name: str) -> Any:
    """Look up a distribution in `scipy.stats` by name."""
    from scipy import stats

    distributions = {
        key: value for key, value in vars(stats).items() if isinstance(value, stats.rv_continuous | stats.rv_discrete)
    }
    with translate_errors():
        return distributions[validate_choice("distribution", name, distributions, _DISTRIBUTION_SUGGESTIONS)]


@contextmanager
def translate_errors() -> Iterator[None]:
    """Convert errors to one line on stderr, and suppress the warnings, which the result's notes repeat."""
    try:
        with ignore_warnings(confint.InferenceWarning):
            yield
    except confint.InferenceError as error:
        from confint._src.report.text import escape_control_characters

        raise click.ClickException(escape_control_characters(error)) from None
    except MemoryError:
        raise click.ClickException("There is not enough memory for this model. Use fewer rows or terms.") from None


@contextmanager
def _report_compilation() -> Iterator[None]:
    """Print a notice on a terminal if Numba compiles, which takes some seconds on first use on a machine."""
    from numba.core import event

    class CompilationListener(event.Listener):  # type: ignore[misc]
        """Prints the notice at most once."""

        is_pending = sys.stderr.isatty()

        def on_start(self, compile_event: Any) -> None:
            """Print the notice if it is pending."""
            if self.is_pending:
                self.is_pending = False
                is_cached = compile_event.data["dispatcher"].stats.cache_path is not None
                hint = "Later runs will not wait for this" if is_cached else "To keep the result, set NUMBA_CACHE_DIR"
                click.echo(f"Compiling for this machine. {hint}.", err=True)

        def on_end(self, _: object) -> None:
            """Ignore the end of a compilation."""

    with event.install_listener("numba:compile", CompilationListener()):
        yield


def _drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Omit the unset options so that their defaults apply, and convert tuples to lists."""
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if value not in (None, ())
    }


def _pop_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove `names` from `options`, and return those that are set."""
    return _drop_unset_options({name: options.pop(name, None) for name in names})


def run_estimator(estimator: str, *arguments: Any, file: str | None, output: str, **options: Any) -> None:
    """Call the named estimator on `file`, apply the post-estimation options, and print in the `output` format."""
    is_simulation = click.get_current_context().parent.info_name == "simulate"  # type: ignore[union-attr]
    simulation_options = _pop_options(options, "size", "universes", "seed") if is_simulation else {}
    plot_path = options.pop("plot", None)
    bootstrap_options = _pop_options(options, "bootstrap", "resamples", "seed", "bootstrap_method", "block")
    along = options.pop("along", None)
    has_marginal_effects = options.pop("marginal_effects", False)
    postestimation = _pop_options(options, "derive", "compare", "reference", "exp", "simultaneous")
    with translate_errors(), _report_compilation():
        if plot_path is None:
            reject_options("without --plot FILE.", along=along)
        if "compare" not in postestimation:
            reject_options("without --compare.", reference=postestimation.get("reference"))
        elif not options.get("by") and not isinstance(options.get("q"), tuple):
            raise UnsupportedOptionError("--compare needs groups. Name their column with --by.")
        if is_simulation:
            # A comma-separated list is for the simulation to compare. The initial fit takes a single value.
            for name in ("vcov", "method"):
                value = options.get(name) or ""
                if "," in value:
                    simulation_options[name] = value.split(",")
                    options[name] = simulation_options[name][-1] if name == "method" else None
        elif "bootstrap" not in bootstrap_options:
            reject_options("without --bootstrap.", **bootstrap_options)
        if has_marginal_effects:
            reject_options("with --marginal-effects, whose intervals come from the covariance.", **bootstrap_options)
        has_derived_terms = "derive" in postestimation or "compare" in postestimation
        if has_marginal_effects or has_derived_terms:  # --null applies to the quantities that are printed
            postestimation["null"] = options.pop("null", None)

        data = _load_data(file, _pop_options(options, "sheet", "separator", "decimal", "skip", "missing"))
        result = getattr(confint, estimator)(*arguments, data=data, **_drop_unset_options(options))
        if has_marginal_effects:
            result = result.marginal_effects(null=None if has_derived_terms else postestimation["null"])
        if is_simulation:
            result = result.simulate(simulation_options.pop("size"), **simulation_options)
        elif bootstrap_options:
            scheme = bootstrap_options.pop("bootstrap")
            interval_method = bootstrap_options.pop("bootstrap_method", None)
            result = result.bootstrap(None if scheme == "default" else scheme, interval_method, **bootstrap_options)
        result = _apply_postestimation(result, **postestimation)

        if plot_path is not None:
            _save_plot(result, plot_path, along)
        _print_result(result, output)


def _print_result(result: Any, output_format: str) -> None:
    """Print `result` to stdout. With CSV, which has only the rows, also print the title and footnotes to stderr."""
    from confint._src.report import exports, text
    from confint._src.results.rendering import build_result_report, format_result_table

    if output_format == "json":
        click.echo(exports.to_json(build_result_report(result)))
    elif output_format == "csv":
        click.echo(exports.to_csv(build_result_report(result)))
        table = format_result_table(result, max_rows=0)
        for message in (table.title, *table.footnotes):
            click.echo(text.escape_control_characters(message), err=True)
    else:
        click.echo(render_table(format_result_table(result), output_format))


def _apply_postestimation(
    result: Any,
    derive: list[str] | None = None,
    compare: str | None = None,
    reference: list[str] | None = None,
    exp: bool = False,
    simultaneous: bool = False,
    null: float | None = None,
) -> Any:
    """Apply --derive, --compare, --exp and --simultaneous, in that order."""
    if derive:
        result = result.derive(derive, null=null if compare is None else None)
    if compare is not None:
        result = result.compare(compare, None if reference is None else tuple(reference), null=null)
    if exp:
        result = result.exp()
    return result.confint(simultaneous=True) if simultaneous else result


def render_table(table: "FormattedTable", output_format: str) -> str:
    """Render `table` as "text", "markdown" or "latex"."""
    from confint._src.report import latex, markup, text

    return {"text": text.to_text, "markdown": markup.to_markdown, "latex": latex.to_latex}[output_format](table)


def _save_plot(result: Any, path: str, along: str | None) -> None:
    """Save a plot of `result` to `path`, or of the fitted values against the predictor `along`."""
    os.environ.setdefault("MPLBACKEND", "agg")
    from confint._src.report.plots.canvas import save_figure

    if along is not None and not isinstance(result, confint.Fit):
        raise UnsupportedOptionError(
            "--along plots the fit itself. Omit --bootstrap, --compare, --derive, --exp and --marginal-effects."
        )
    plot = result.plot() if along is None else result.plot(along)
    save_figure(plot[0] if isinstance(plot, tuple) else plot, path)
