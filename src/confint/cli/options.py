"""The options that commands share. Their names match the keyword arguments of the Python API."""

from collections.abc import Callable

import click

Command = Callable[..., None]


def _parse_df(_context: click.Context, _option: click.Parameter, text: str | None) -> float | str | None:
    """Convert --df to a float if it is numeric, and otherwise return it unchanged."""
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


level_option = click.option("--level", type=float, help="Coverage of the intervals.  [default: 0.95]")
bounds_option = click.option("--bounds", type=(float, float), metavar="A B", help="Least and greatest possible value.")
event_option = click.option(
    "--event", metavar="LABEL", help="The value that counts as the event.  [default: the later one]"
)
format_option = click.option(
    "--format",
    "output",
    type=click.Choice(["text", "json", "csv", "markdown", "latex"], case_sensitive=False),
    default="text",
    show_default=True,
)
_SHARED_OPTIONS = [
    click.option("--vcov", metavar="NAME", help="calibrated (the default), classical, HC0 to HC5, CR0 to CR3, or HAC."),
    click.option(
        "--cluster", metavar="COLUMN", multiple=True, help="Rows of one cluster may be dependent. May be repeated."
    ),
    click.option("--time", metavar="COLUMN", help="Rows that are near in time may be dependent."),
    click.option("--lags", type=int, help="For --vcov HAC.  [default: chosen from the data]"),
    click.option("--weights", metavar="COLUMN", help="Sampling or precision weights."),
    click.option("--counts", metavar="COLUMN", help="How many times each row occurs."),
    click.option("--by", metavar="COLUMN", multiple=True, help="One result for each group. May be repeated."),
    click.option("--df", metavar="DF", callback=_parse_df, help="Degrees of freedom: a number, inf or satterthwaite."),
    level_option,
    click.option("--side", metavar="SIDE", help="both (the default), or lower or upper for that bound alone."),
    click.option("--null", type=float, help="The value that the p-value tests."),
    format_option,
    click.option("--plot", metavar="FILE", help="Save a plot, such as out.png or out.pdf."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    click.option("--separator", metavar="CHAR", help="The field separator of a text file.  [default: detected]"),
    click.option("--decimal", metavar="MARK", help=". or , as the decimal mark. The other may separate thousands."),
    click.option("--skip", metavar="LINES", type=int, help="The number of lines before the header."),
    click.option("--missing", metavar="TEXT", multiple=True, help="Another text for a missing value, such as n/a."),
]


def add_shared_options(command: Command) -> Command:
    """Decorate `command` with the options that every estimator accepts."""
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


def format_examples(*commands: str) -> str:
    """Format example commands as a help epilog that click does not rewrap."""
    return "\b\nExamples:\n" + "\n".join(f"  confint {command}" for command in commands)


def _parse_assignments(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, float] | None:
    """Parse comma-separated NAME=VALUE pairs, or return None if there are none."""
    try:
        pairs = [pair.split("=") for text in texts for pair in text.split(",")]
        value_by_name = {name.strip(): float(value) for name, value in pairs}
    except ValueError:
        raise click.BadParameter("write it as a=1,b=0.5") from None
    if len(value_by_name) < len(pairs):
        raise click.BadParameter("a name is given twice")
    return value_by_name or None


def _unwrap_single_quantile(_context: click.Context, _option: click.Parameter, values: tuple[float, ...]) -> object:
    """Return a single --q as a scalar, and otherwise the tuple."""
    return values[0] if len(values) == 1 else values


def build_parameter_option(name: str, help: str) -> Callable[[Command], Command]:
    """Build a repeatable option that takes NAME=VALUE pairs."""
    return click.option(name, metavar="NAME=VALUE,...", multiple=True, callback=_parse_assignments, help=help)


q_option = click.option(
    "--q",
    type=float,
    multiple=True,
    callback=_unwrap_single_quantile,
    help="The quantile. May be repeated.  [default: 0.5]",
)
quantile_method_option = click.option("--method", metavar="NAME", help="interpolated (the default) or exact.")

_SEED_OPTION = click.Option(["--seed"], type=int, help="The seed of the random draws.")
BOOTSTRAP_OPTIONS = [
    click.Option(
        ["--bootstrap"],
        is_flag=False,
        flag_value="default",
        metavar="[SCHEME]",
        help="Use pairs, wild or, the default with --time, block.",
    ),
    click.Option(["--bootstrap-method"], metavar="NAME", help="bca, percentile, basic or studentized."),
    click.Option(["--block"], type=int, help="For the block bootstrap, the block length in periods."),
    click.Option(["--resamples"], type=int, help="For --bootstrap.  [default: 9999]"),
    _SEED_OPTION,
]
DERIVED_OPTIONS = [
    click.Option(["--derive"], metavar="EXPR", multiple=True, help="A function of the terms. May be repeated."),
    click.Option(
        ["--compare"],
        is_flag=False,
        flag_value="difference",
        metavar="[KIND]",
        help="With --by: each group's difference (the default), ratio or odds-ratio to a reference.",
    ),
    click.Option(["--reference"], metavar="LABEL", multiple=True, help="For --compare.  [default: the first group]"),
    click.Option(["--exp"], is_flag=True, help="Exponentiate, for odds ratios and rate ratios."),
    click.Option(["--simultaneous"], is_flag=True, help="Simultaneous confidence intervals."),
]
REGRESSION_OPTIONS = [
    click.Option(["--marginal-effects"], is_flag=True, help="Average slopes and differences of the expected outcome."),
    click.Option(["--along"], metavar="COLUMN", help="Make --plot show the fit along this predictor."),
]
SIMULATION_OPTIONS = [
    click.Option(["--n", "size"], type=int, required=True, help="The rows, or clusters, in each sample."),
    click.Option(["--universes"], type=int, help="How many samples to draw.  [default: 10000]"),
    _SEED_OPTION,
]
