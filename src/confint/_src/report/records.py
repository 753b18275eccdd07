"""Results as plain values, independent of the output format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from confint._src.base.arrays import FloatArray


class ValueColumns(NamedTuple):
    """The numeric columns of m estimates, each of shape (m,)."""

    estimate: FloatArray
    std_error: FloatArray
    df: FloatArray
    lower: FloatArray
    upper: FloatArray
    p_value: FloatArray


@dataclass(frozen=True)
class EstimateReport:
    """The estimates of a result, with everything needed to describe them.

    Attributes:
        title: The heading of the result.
        labels: The label columns: those of `by=`, then "term".
        values: Shape (6, estimates), with a row for each field of `ValueColumns`.
        group_sizes: For a grouped result, the sample size of each estimate's group.
        level: The confidence level.
        side: "both", "lower" or "upper".
        null: The null value of the p-values, if there are any.
        method: A description of the interval method.
        n: The number of rows used.
        dropped_counts: The number of rows dropped, by reason.
        facts: Further sentences that describe the fit.
        notes: Diagnostic messages.
        is_ratio: Whether the estimates are ratios, which are plotted on a log axis.
        is_simultaneous: Whether the intervals are simultaneous.
    """

    title: str
    labels: dict[str, Sequence[Any]]
    values: FloatArray
    group_sizes: Sequence[int] | None
    level: float
    side: str
    null: float | None
    method: str
    n: int
    dropped_counts: dict[str, int]
    facts: Sequence[str]
    notes: Sequence[str]
    is_ratio: bool = False
    is_simultaneous: bool = False

    @property
    def value_columns(self) -> ValueColumns:
        """The rows of `values`, by name."""
        return ValueColumns(*self.values)

    @property
    def columns(self) -> dict[str, Any]:
        """The label columns followed by the numeric columns, by name."""
        return self.labels | self.value_columns._asdict()


@dataclass(frozen=True)
class SimulationReport:
    """The summaries of a simulation.

    Attributes:
        title: The heading of the simulation.
        labels: The label columns, ending with "term".
        summaries: Each summary by name, with one value per term.
        level: The confidence level.
        method: A description of the interval method.
        n: The size of each sample, if known.
        replication_count: The number of replications.
        notes: Diagnostic messages.
    """

    title: str
    labels: dict[str, Sequence[Any]]
    summaries: dict[str, FloatArray]
    level: float
    method: str
    n: int | None
    replication_count: int
    notes: Sequence[str]

    @property
    def columns(self) -> dict[str, Any]:
        """The label columns followed by the summaries, by name."""
        return self.labels | self.summaries


@dataclass(frozen=True, repr=False)
class WaldTestReport:
    """The outcome of a Wald test in F form. `confint.Test` documents the attributes."""

    hypotheses: tuple[str, ...]
    statistic: float
    restrictions: int
    df: float
    p_value: float
    method: str
    notes: tuple[str, ...]
