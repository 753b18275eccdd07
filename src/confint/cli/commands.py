"""The commands of the command-line interface. The docstring of each command is its help text."""

import json
from collections import Counter
from typing import Any

import click

import confint
from confint.cli import options
from confint.cli.execution import get_distribution, render_table, run_estimator, translate_errors
from confint.cli.options import format_examples


class _Command(click.Command):
    """A command that rejects a repeated option, of which click would silently keep the last."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse `args`, and raise UsageError if a single-valued option occurs more than once."""
        _, _, given_parameters = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(given_parameters).items():
            if count > 1 and isinstance(parameter, click.Option) and not parameter.multiple and not parameter.is_flag:
                raise click.UsageError(f"{parameter.opts[0]} is given {count} times, and takes one value.", ctx)
        return super().parse_args(ctx, args)


class _Group(click.Group):
    """A command group whose commands reject repeated options."""

    command_class = _Command


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=format_examples(
        'ols "arr_delay ~ hour + distance" example:flights --cluster date',
        "mean arr_delay example:flights --by origin",
        "proportion --successes 550 --n 1000",
    ),
)
@click.version_option(package_name="confint")
def main() -> None:
    """Standard errors and confidence intervals, where 95% means 95%.

    FILE is a CSV, Excel, Parquet or Arrow file, a folder, a quoted glob, - for standard input, or example:flights.
    """


@main.command(
    epilog=format_examples(
        'ols "arr_delay ~ hour + distance" example:flights --cluster date',
        'ols "arr_delay ~ poly(hour, 2) + origin" example:flights --vcov HC3 --format json',
    )
)
@click.argument("formula")
@click.argument("file")
@options.add_shared_options
def ols(formula: str, **option_values: Any) -> None:
    """Least-squares regression."""
    run_estimator("ols", formula, **option_values)


@main.command(
    epilog=format_examples('iv "arr_delay ~ distance + [dep_delay ~ hour] | origin" example:flights --cluster date')
)
@click.argument("formula")
@click.argument("file")
@click.option("--method", metavar="NAME", help="guarded (the default), anderson-rubin or wald.")
@options.add_shared_options
def iv(formula: str, **option_values: Any) -> None:
    """Two-stage least squares."""
    run_estimator("iv", formula, **option_values)


@main.command(epilog=format_examples('logit "I(arr_delay > 15) ~ hour + origin" example:flights --cluster date'))
@click.argument("formula")
@click.argument("file")
@options.event_option
@options.add_shared_options
def logit(formula: str, **option_values: Any) -> None:
    """Logistic regression."""
    run_estimator("logit", formula, **option_values)


@main.command(
    epilog=format_examples(
        "mean arr_delay example:flights --by origin --cluster date",
        "mean hour example:flights --method hoeffding --bounds 0 24",
    )
)
@click.argument("column")
@click.argument("file")
@click.option("--method", metavar="NAME", help="t (the default), z, skew, chebyshev, hoeffding or bernstein.")
@click.option("--sd", type=float, help="The population's standard deviation, if known.")
@options.bounds_option
@options.add_shared_options
def mean(column: str, **option_values: Any) -> None:
    """The mean of a column."""
    run_estimator("mean", column, **option_values)


@main.command(
    epilog=format_examples(
        "proportion --successes 550 --n 1000 --method exact",
        'proportion "arr_delay > 15" example:flights --by origin',
        "proportion carrier example:flights --event UA",
    )
)
@click.argument("column", required=False)
@click.argument("file", required=False)
@click.option("--successes", type=int, help="With --n, instead of COLUMN and FILE.")
@click.option("--n", type=int, help="The number of trials.")
@click.option("--method", metavar="NAME", help="wilson (the default), wald, exact, jeffreys, chebyshev or hoeffding.")
@options.event_option
@options.add_shared_options
def proportion(column: str | None, **option_values: Any) -> None:
    """The share of rows with an event."""
    run_estimator("proportion", column, **option_values)


@main.command(epilog=format_examples("ratio arr_delay distance example:flights --cluster date"))
@click.argument("numerator")
@click.argument("denominator")
@click.argument("file")
@options.add_shared_options
def ratio(numerator: str, denominator: str, **option_values: Any) -> None:
    """The total of one column over the total of another."""
    run_estimator("ratio", numerator, denominator, **option_values)


@main.command(
    epilog=format_examples(
        'glm "I(arr_delay > 15) ~ hour" example:flights --family binomial --link probit',
        'glm "maximum(dep_delay, 0) ~ origin" example:flights --family poisson --cluster date',
    )
)
@click.argument("formula")
@click.argument("file")
@click.option("--family", metavar="NAME", help="gaussian (the default), binomial, poisson, gamma or negbin.")
@click.option("--link", metavar="NAME", help="For binomial: logit (the default), probit or cloglog.")
@click.option("--offset", metavar="COLUMN", help="A known part of the linear predictor.")
@click.option("--exposure", metavar="COLUMN", help="The time or size to which the mean is proportional.")
@click.option("--trials", metavar="COLUMN", help="For binomial: the trials in each row.")
@options.event_option
@options.add_shared_options
def glm(formula: str, **option_values: Any) -> None:
    """A generalised linear model."""
    run_estimator("glm", formula, **option_values)


@main.command(epilog=format_examples('huber "arr_delay ~ hour + distance" example:flights'))
@click.argument("formula")
@click.argument("file")
@click.option("--k", type=float, help="Residuals beyond this many scales count linearly.  [default: 1.345]")
@options.add_shared_options
def huber(formula: str, **option_values: Any) -> None:
    """Regression that outliers in the outcome move little."""
    run_estimator("huber", formula, **option_values)


@main.command(epilog=format_examples('quantreg "arr_delay ~ hour + distance" example:flights --q 0.5 --q 0.9'))
@click.argument("formula")
@click.argument("file")
@options.q_option
@click.option("--density", metavar="NAME", help="Hendricks-Koenker or Powell.  [default: the more cautious]")
@options.add_shared_options
def quantreg(formula: str, **option_values: Any) -> None:
    """Quantile regression."""
    run_estimator("quantreg", formula, **option_values)


@main.command(epilog=format_examples('nls "dep_delay ~ a * exp(b * hour)" example:flights --start a=1,b=0.1'))
@click.argument("formula")
@click.argument("file")
@options.build_parameter_option("--start", "Each parameter's first guess.")
@options.add_shared_options
def nls(formula: str, **option_values: Any) -> None:
    """Nonlinear least squares."""
    run_estimator("nls", formula, start=option_values.pop("start") or {}, **option_values)


@main.command(epilog=format_examples("mle gamma distance example:flights --fixed loc=0"))
@click.argument("family")
@click.argument("column")
@click.argument("file")
@options.build_parameter_option("--fixed", "Parameters to hold at known values.")
@options.build_parameter_option("--start", "First guesses, which are rarely needed.")
@options.add_shared_options
def mle(family: str, column: str, **option_values: Any) -> None:
    """Maximum likelihood, for a distribution in scipy.stats."""
    run_estimator("mle", get_distribution(family), column, **option_values)


@main.command(epilog=format_examples("quantile arr_delay example:flights --q 0.9 --by origin"))
@click.argument("column")
@click.argument("file")
@options.q_option
@options.quantile_method_option
@options.add_shared_options
def quantile(column: str, **option_values: Any) -> None:
    """A quantile of a column."""
    run_estimator("quantile", column, **option_values)


@main.command(epilog=format_examples("median arr_delay example:flights --cluster date"))
@click.argument("column")
@click.argument("file")
@options.quantile_method_option
@options.add_shared_options
def median(column: str, **option_values: Any) -> None:
    """The median of a column."""
    run_estimator("median", column, **option_values)


@main.command(
    "sample-size", epilog=format_examples("sample-size --margin 0.03 --p 0.5", "sample-size --margin 2 --sd 15")
)
@click.option("--margin", type=float, required=True, help="Half the width of the interval.")
@click.option("--sd", type=float, help="For a mean: the expected standard deviation.")
@click.option("--p", type=float, help="For a proportion: the expected proportion.")
@options.bounds_option
@click.option("--method", metavar="NAME", help="A method of mean or of proportion.")
@options.level_option
@options.format_option
def sample_size(output: str, **option_values: Any) -> None:
    """The smallest n whose interval is narrow enough."""
    with translate_errors():
        required_size = confint.sample_size(
            **{name: value for name, value in option_values.items() if value is not None}
        )
    from confint._src.report.grid import FormattedTable

    output_by_format = {
        "text": str(required_size),
        "json": json.dumps({"n": required_size}),
        "csv": f"n\n{required_size}",
    }
    click.echo(
        output_by_format.get(output)
        or render_table(FormattedTable("Sample size", ["n"], [[f"{required_size:,}"]]), output)
    )


@main.group(
    epilog=format_examples(
        "simulate mean arr_delay example:flights --n 500 --universes 100000",
        'simulate ols "arr_delay ~ hour" example:flights --n 50 --vcov classical,HC1,calibrated',
    )
)
def simulate() -> None:
    """See what an estimator's intervals cover, with FILE as the population.

    --vcov and --method may list several names, which are compared on the same samples.
    """


# Register each estimator under `simulate` before adding the options that a simulation does not accept.
for _name, _command in main.commands.items():
    if _command not in (simulate, sample_size):
        _parameters = [parameter for parameter in _command.params if parameter.name not in ("successes", "n", "null")]
        simulate.add_command(
            _Command(
                _name,
                callback=_command.callback,
                params=[*_parameters, *options.SIMULATION_OPTIONS],
                help=_command.help,
            )
        )
        _command.params += [*options.BOOTSTRAP_OPTIONS, *options.DERIVED_OPTIONS]
    if _command in (ols, logit, glm, huber, quantreg, iv, nls):
        _command.params += options.REGRESSION_OPTIONS
