"""The replications of a simulation study, and their summaries."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, NumericArray, compute_column_norms
from confint._src.base.errors import NotEstimableError, emit_inference_warning, format_count, format_unknown_name
from confint._src.base.lazy import cached_property
from confint._src.model.term_lookup import UnknownKeyError, match_term_name
from confint._src.postestimation.refitting import LOWER_FIELD
from confint._src.postestimation.replicates import FAILURE_WARNING_FRACTION
from confint._src.report.records import SimulationReport

_MIN_PLOTTED_REPLICATIONS = 2


@dataclass(frozen=True, eq=False)
class SimulationStudy:
    """The estimates and intervals of m quantities in R replications.

    Attributes:
        title: The heading of the printed table.
        labels: The label columns: any compared estimators, covariances and methods, the `by` columns, then "term".
        truth: The true values, of shape (m,).
        values: The estimates, standard errors, and lower and upper limits, of shape (4, R, m).
        is_scalar: Whether the study is of a single estimate.
        frame_library: The data frame library for exports.
        level: The confidence level of the intervals.
        method: A description of the interval method.
        n: The size of each sample, if known.
        notes: Diagnostic messages.
    """

    title: str
    labels: dict[str, list[Any]]
    truth: FloatArray
    values: FloatArray
    is_scalar: bool
    frame_library: str
    level: float
    method: str
    n: int | None
    notes: tuple[str, ...]

    @property
    def replication_count(self) -> int:
        """The number of replications, R."""
        return int(self.values.shape[1])

    @cached_property
    def summaries(self) -> dict[str, NumericArray]:
        """Each summary by name, as a read-only array of shape (m,). Replications without an interval are excluded."""
        estimates, std_errors, lower, upper = self.values
        is_valid = ~np.isnan(lower) & ~np.isnan(upper) & np.isfinite(estimates)
        valid_count = is_valid.sum(axis=0)

        def compute_mean(values: NumericArray, mask: BoolArray = is_valid) -> FloatArray:
            """Average `values` over the replications where `mask` is true."""
            return np.asarray(np.sum(values, axis=0, where=mask) / mask.sum(axis=0))

        with np.errstate(all="ignore"):
            bias = compute_mean(estimates - self.truth)
            deviations = np.where(is_valid, estimates - self.truth - bias, 0.0)
            below = compute_mean(upper < self.truth)
            above = compute_mean(lower > self.truth)
            coverage = 1 - below - above
            summaries = {
                "truth": self.truth.copy(),
                "bias": bias,
                "sd": compute_column_norms(deviations) / np.sqrt(valid_count - 1),
                "std_error": compute_mean(std_errors, is_valid & np.isfinite(std_errors)),
                "coverage": coverage,
                "coverage_error": np.sqrt(coverage * (1 - coverage) / valid_count),
                "below": below,
                "above": above,
                "width": compute_mean(upper - lower),
                "failed": len(is_valid) - valid_count,
            }
        for values in summaries.values():
            values.flags.writeable = False
        return summaries

    def select_quantities(self, key: object) -> "SimulationStudy":
        """Select the quantities that have the label `key`. The label columns are searched from last to first."""
        for column_name, labels in reversed(self.labels.items()):
            mask = match_term_name(key, labels)
            if any(mask):
                return replace(
                    self,
                    labels={name: list(itertools.compress(column, mask)) for name, column in self.labels.items()},
                    truth=self.truth[mask],
                    values=self.values[:, :, mask],
                    is_scalar=sum(mask) == 1 and (column_name == "term" or len(set(self.labels["term"])) == 1),
                )
        known_labels = dict.fromkeys(label for column in self.labels.values() for label in column)
        raise UnknownKeyError(format_unknown_name("term, group or variant", key, known_labels))

    def build_report(self) -> SimulationReport:
        """Collect the summaries as plain values for formatting and export."""
        return SimulationReport(
            title=self.title,
            labels=dict(self.labels),
            summaries=self.summaries,
            level=self.level,
            method=self.method,
            n=self.n,
            replication_count=self.replication_count,
            notes=self.notes,
        )

    def plot_quantity(self, key: object, axes: Any) -> tuple[Any, Any]:
        """Plot the last quantity that has the label `key`, or the last of all for None, on a pair of axes."""
        from confint._src.report.plots.simulation import plot_simulation

        study = self if key is None else self.select_quantities(key)
        summary = {name: float(values[-1]) for name, values in study.summaries.items()}
        if self.replication_count - summary["failed"] < _MIN_PLOTTED_REPLICATIONS:
            raise NotEstimableError(
                f"There is nothing to plot: term={study.labels['term'][-1]!r} has an interval in fewer than "
                f"{_MIN_PLOTTED_REPLICATIONS} replications."
            )
        label = ", ".join(str(values[-1]) for values in reversed(study.labels.values()))
        return plot_simulation(label, study.values[:, :, -1], summary, self.level, axes)


def report_failed_replications(values: FloatArray, cause: str | None) -> list[str]:
    """Return a note on the replications that gave no interval, and warn if they exceed 1%.

    Args:
        values: Estimates, standard errors, and lower and upper limits, of shape (4, replications, estimates).
        cause: The reason for the first failure.

    Raises:
        NotEstimableError: If no replication gave an interval.
    """
    failure_counts = np.isnan(values[LOWER_FIELD]).sum(axis=0)
    replication_count = len(values[LOWER_FIELD])
    cause = f" The first: {cause.rstrip('.')}." if cause else ""
    if failure_counts.min() == replication_count:
        raise NotEstimableError(f"No replication gave an interval.{cause}")
    max_failures = format_count(failure_counts.max(), "universe")
    note = f"Up to {max_failures} gave no interval, and the summaries leave them out.{cause}"
    if failure_counts.max() > FAILURE_WARNING_FRACTION * replication_count:
        emit_inference_warning(note)
    return [note] if failure_counts.any() else []
