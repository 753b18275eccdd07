"""`Simulation`: the performance of an estimator and its intervals over many samples with known true values."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.lazy import cached_property
from confint._src.postestimation.refitting import ESTIMATE_FIELD, LOWER_FIELD, UPPER_FIELD
from confint._src.postestimation.simulation.study import SimulationStudy
from confint._src.report import exports, grid
from confint._src.report.records import SimulationReport
from confint._src.results.rendering import DisplayMixin

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(DisplayMixin):
    """The result of a simulation study.

    Summaries are floats for a single `Estimate`, and otherwise arrays aligned with `terms`. Index by a term, or by the
    name of a covariance or method that was compared. Replications (`universes`) that gave no interval are counted in
    `failed`, and are excluded from the other summaries.

    Attributes:
        level: The confidence level of the intervals.
        method: A description of the interval method.
        n: The size of each sample, if known.
        notes: Diagnostic messages.

    Examples:
        >>> import confint as ci
        >>> simulation = ci.mean("arr_delay", ci.example("flights")).simulate(n=500, universes=200, seed=1)
        >>> simulation.universes
        200
    """

    _title: str
    _labels: dict[str, list[Any]]  # the `by` columns, "vcov" and "method" if compared, then "term"
    _truth: FloatArray  # shape (terms,)
    _values: FloatArray  # estimate, std_error, lower and upper, of shape (4, replications, terms)
    _is_scalar: bool  # whether summaries are scalars
    _frame_library: str  # the data frame library that `to_frame` uses
    level: float
    method: str
    n: int | None = None
    notes: tuple[str, ...] = field(default=())

    def __post_init__(self) -> None:
        """Make the replications read-only."""
        self._values.flags.writeable = False

    def _get_replications(self, field_index: int) -> FloatArray:
        """Get one field of every replication, without the axis of the terms for a single estimate."""
        values: FloatArray = self._values[field_index]
        return values[:, 0] if self._is_scalar else values

    def _get_summary(self, name: str) -> float | NumericArray:
        """Get a summary of each term, or a number for a single estimate."""
        values = self._study.summaries[name]
        return values.item(0) if self._is_scalar else values

    @cached_property
    def _study(self) -> SimulationStudy:
        """The study that computes the summaries."""
        return SimulationStudy(
            title=self._title,
            labels=self._labels,
            truth=self._truth,
            values=self._values,
            is_scalar=self._is_scalar,
            frame_library=self._frame_library,
            level=self.level,
            method=self.method,
            n=self.n,
            notes=self.notes,
        )

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each quantity."""
        return tuple(self._labels["term"])

    @property
    def universes(self) -> int:
        """The number of replications, that is, of samples drawn."""
        return self._study.replication_count

    @property
    def estimates(self) -> FloatArray:
        """The estimates, with a row per replication and a column per term."""
        return self._get_replications(ESTIMATE_FIELD)

    @property
    def lower(self) -> FloatArray:
        """The lower confidence limit in each replication."""
        return self._get_replications(LOWER_FIELD)

    @property
    def upper(self) -> FloatArray:
        """The upper confidence limit in each replication."""
        return self._get_replications(UPPER_FIELD)

    @property
    def truth(self) -> float | FloatArray:
        """The true value, which the intervals should contain."""
        return self._get_summary("truth")

    @property
    def bias(self) -> float | FloatArray:
        """The mean estimate minus the true value."""
        return self._get_summary("bias")

    @property
    def sd(self) -> float | FloatArray:
        """The standard deviation of the estimates, which is the true standard error."""
        return self._get_summary("sd")

    @property
    def std_error(self) -> float | FloatArray:
        """The mean of the reported standard errors."""
        return self._get_summary("std_error")

    @property
    def coverage(self) -> float | FloatArray:
        """The proportion of intervals that contain the true value."""
        return self._get_summary("coverage")

    @property
    def coverage_error(self) -> float | FloatArray:
        """The Monte Carlo standard error of `coverage`."""
        return self._get_summary("coverage_error")

    @property
    def below(self) -> float | FloatArray:
        """The proportion of intervals that lie entirely below the true value."""
        return self._get_summary("below")

    @property
    def above(self) -> float | FloatArray:
        """The proportion of intervals that lie entirely above the true value."""
        return self._get_summary("above")

    @property
    def width(self) -> float | FloatArray:
        """The mean width of the intervals."""
        return self._get_summary("width")

    @property
    def failed(self) -> int | IntArray:
        """The number of replications that gave no interval."""
        return cast("int | IntArray", self._get_summary("failed"))

    def __getitem__(self, key: Hashable) -> "Simulation":
        """Select by term, group, covariance or method. The label columns are searched from last to first."""
        return wrap_study(self._study.select_quantities(key))

    def to_frame(self) -> Any:
        """Export the summaries as a data frame.

        Returns:
            A frame with a row per term, and columns for the labels and the summaries.

        Examples:
            >>> import confint as ci
            >>> simulation = ci.mean("arr_delay", ci.example("flights")).simulate(n=500, universes=200, seed=1)
            >>> len(simulation.to_frame())
            1
        """
        return exports.to_frame(self._build_report(), self._frame_library, None)

    def plot(self, term: Hashable = None, ax: "Sequence[Axes] | None" = None) -> "tuple[Axes, Axes]":
        """Plot one term's sampling distribution with its normal approximation, and the first 100 intervals.

        Args:
            term: The term to plot. The default is the last.
            ax: A pair of matplotlib axes to draw on. The default is a new figure.

        Returns:
            The axes of the distribution and of the intervals.

        Raises:
            NotEstimableError: If `term` has fewer than two intervals.
            InferenceError: If `term` is unknown, `ax` is not a pair, or matplotlib is not installed.

        Examples:
            >>> import confint as ci
            >>> simulation = ci.mean("arr_delay", ci.example("flights")).simulate(n=500, universes=200, seed=1)
            >>> distribution_ax, interval_ax = simulation.plot()
        """
        return self._study.plot_quantity(term, ax)

    def _build_report(self) -> SimulationReport:
        """Collect the summaries as plain values for formatting and export."""
        return self._study.build_report()

    def _format_table(self, max_rows: int | None = None, /) -> grid.FormattedTable:
        """Format the summaries as a table of at max_rows `most` rows."""
        return grid.format_simulation_report(self._build_report(), max_rows)


def wrap_study(study: SimulationStudy) -> Simulation:
    """Wrap a study in the public result class."""
    return Simulation(
        _title=study.title,
        _labels=study.labels,
        _truth=study.truth,
        _values=study.values,
        _is_scalar=study.is_scalar,
        _frame_library=study.frame_library,
        level=study.level,
        method=study.method,
        n=study.n,
        notes=study.notes,
    )
