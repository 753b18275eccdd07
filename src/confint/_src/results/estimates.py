"""`Estimate` and `Estimates`: immutable views of the rows of an `InferenceTable`."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, overload

import numpy as np

from confint._src.base.argument_types import (
    ColumnLike,
    ColumnSelector,
    ElementwiseFunction,
    GroupArgument,
    QuantityArgument,
    QuantityCollection,
    Seed,
    TermsArgument,
)
from confint._src.base.arrays import FloatArray, IntArray
from confint._src.model import reports
from confint._src.model.fitted_model import KEEP_CURRENT
from confint._src.model.inference_table import InferenceTable
from confint._src.model.key_lookup import KeyTarget, contains_key, resolve_key
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.bootstrapping import bootstrap_fitted_result
from confint._src.postestimation.comparison_table import plot_estimates
from confint._src.postestimation.comparisons import compare_groups
from confint._src.postestimation.derived_quantities import derive_quantities
from confint._src.postestimation.interval_updates import update_covariance, update_intervals
from confint._src.postestimation.simulation.from_fit import simulate_fitted_result
from confint._src.postestimation.transformation import transform_estimates
from confint._src.report.grid import FormattedTable, format_estimate_report
from confint._src.report.records import EstimateReport
from confint._src.results.rendering import DisplayMixin
from confint._src.results.simulation import Simulation, wrap_study
from confint._src.results.wald_test import Test

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Result(DisplayMixin):
    """Base class of every result: an immutable view of some estimates of an `InferenceTable`.

    The slots hold the fields of an `EstimateSelection`. Methods pass that to `model` and `postestimation`, which do all
    the computation.
    """

    __slots__ = ("_estimate_indices", "_group_index", "_table")
    _table: InferenceTable
    _estimate_indices: IntArray | slice
    _group_index: int | None

    def __init__(
        self, table: InferenceTable, estimate_indices: IntArray | slice = slice(None), group: int | None = None
    ) -> None:
        """Create a view of the estimates of `table` at `estimate_indices`, which belong to `group` if it is given."""
        object.__setattr__(self, "_table", table)
        object.__setattr__(self, "_estimate_indices", estimate_indices)
        object.__setattr__(self, "_group_index", group)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        """Reject every assignment."""
        raise AttributeError(f"Results are immutable, so {name} cannot be set.")

    def __deepcopy__(self, memo: object) -> Self:
        """Return the result itself, because it is immutable."""
        return self

    @property
    def _selection(self) -> EstimateSelection:
        """The estimates that this result is a view of."""
        return EstimateSelection(self._table, self._estimate_indices, self._group_index)

    @property
    def labels(self) -> dict[str, Sequence[Hashable]]:
        """The columns of `to_frame()` that identify each estimate: the `by` columns, then `term`."""
        return self._selection.label_columns

    @property
    def level(self) -> float:
        """The confidence level of the intervals."""
        return self._table.interval_options.level

    @property
    def n(self) -> int:
        """The number of rows used, each with its frequency count. With `by=`, `result[group].n` is one group's."""
        return self._selection.sample_size

    @property
    def method(self) -> str:
        """A description of the interval method."""
        return self._table.effective_interval.describe_method()

    @property
    def notes(self) -> tuple[str, ...]:
        """Diagnostic messages: which values are missing and why, and where the approximations are unreliable."""
        return self._selection.notes

    @property
    def n_clusters(self) -> int | None:
        """The number of clusters or time blocks, or None without any. Under multiway clustering, the smallest count."""
        return self._selection.cluster_count

    @property
    def covariance(self) -> FloatArray:
        """The covariance matrix of the estimates. Its diagonal is `std_error**2`."""
        return self._selection.compute_covariance()

    def confint(self, level: float | None = None, method: str | None = None, simultaneous: bool | None = None) -> Self:
        """Recompute the confidence intervals. Omitted options keep their current values.

        Args:
            level: The confidence level.
            method: Another of the estimator's interval methods. A likelihood has "profile" and "wald".
            simultaneous: True for intervals with familywise coverage `level`, and p-values adjusted to match.

        Returns:
            A result of the same type, with the same estimates.

        Raises:
            InvalidInputError: If an option is invalid.
            UnsupportedOptionError: If the method or level is unavailable for this result.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights"))
            >>> fit.confint(0.99, simultaneous=True).level
            0.99
        """
        table = update_intervals(self._selection, level, method, simultaneous)
        return type(self)(table, self._estimate_indices, self._group_index)

    @overload
    def derive(self, quantity: QuantityCollection, /, *, null: float | None = None) -> "Estimates": ...
    @overload
    def derive(self, quantity: QuantityArgument, /, *, null: float | None = None) -> "Estimate | Estimates": ...
    def derive(
        self, quantity: QuantityArgument | QuantityCollection, /, *, null: float | None = None
    ) -> "Estimate | Estimates":
        """Estimate a function of the estimates, with its confidence interval.

        With `by=`, term names give the quantity in each group, and group labels give one quantity across groups.

        Args:
            quantity: An expression such as `"a / b"`, a function such as `lambda b: b["a"] / b["b"]`, a list of
                quantities, or a dict of named ones.
            null: The value that `p_value` tests. By default it is 0 for a linear contrast, and other quantities
                have no p-value.

        Returns:
            An `Estimate` for one quantity. `Estimates` for a list or a dict, or for a result with several groups.

        Raises:
            InvalidInputError: If a name is unknown or ambiguous.
            NotEstimableError: If a single quantity has no interval.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay + hour", ci.example("flights"))
            >>> ratio = fit.derive("hour / dep_delay")
        """
        derived = EstimateSelection(derive_quantities(self._selection, quantity, null), group_index=self._group_index)
        is_collection = isinstance(quantity, list | tuple | Mapping)
        return Estimates(*derived) if is_collection or derived.is_grouped else Estimate(*derived)

    def test(self, *hypotheses: str) -> Test:
        """Test several restrictions jointly with a Wald test.

        Args:
            *hypotheses: Equations such as `"a = 0", "b = 1"` or `"a = b = c"`, or a factor name such as `"region"`
                for all its terms.

        Returns:
            The F statistic, its degrees of freedom and the p-value.

        Raises:
            InvalidInputError: If a term is unknown, or the restrictions are contradictory.
            UnsupportedOptionError: If the estimates are ratios, the instruments are weak, or no group is selected.
            NotEstimableError: If the covariance of the restrictions is singular or undefined.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay + hour", ci.example("flights"))
            >>> fit.test("dep_delay = 1", "hour = 0").restrictions
            2
        """
        from confint._src.postestimation.wald_test import compute_wald_test  # loads scipy.sparse

        return Test(**vars(compute_wald_test(self._selection, hypotheses)))

    def with_vcov(
        self,
        vcov: str | None = KEEP_CURRENT,
        *,
        cluster: ColumnSelector | None = KEEP_CURRENT,
        time: ColumnLike | None = KEEP_CURRENT,
        lags: int | None = KEEP_CURRENT,
        df: float | str | None = KEEP_CURRENT,
    ) -> Self:
        """Change the covariance estimator without refitting. Omitted options are kept, and None clears one.

        Args:
            vcov: The name of the covariance estimator.
            cluster: The cluster column or columns.
            time: The time column.
            lags: The lag count of the HAC estimator.
            df: The degrees of freedom, or the name of the rule that sets them.

        Returns:
            A result of the same type, with the same estimates.

        Raises:
            InvalidInputError: If an option is invalid, or the data has changed.
            UnsupportedOptionError: If the options conflict, the result is derived, or the data is unavailable.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights"))
            >>> clustered = fit.with_vcov(cluster="date")
        """
        table = update_covariance(self._table, vcov, cluster, time, lags, df)
        return type(self)(table, self._estimate_indices, self._group_index)

    def simulate(
        self,
        n: int,
        universes: int = 10_000,
        seed: Seed = None,
        *,
        vcov: str | Sequence[str] | None = None,
        method: str | Sequence[str] | None = None,
    ) -> Simulation:
        """Simulate the coverage of these intervals, with the data as the population and the estimates as the truth.

        Args:
            n: The size of each simulated sample: rows, or clusters if there are clusters.
            universes: The number of replications.
            seed: An integer, for reproducible results.
            vcov: A covariance estimator, or a list to compare on the same replications.
            method: An interval method, or a list to compare on the same replications.

        Returns:
            The coverage study.

        Raises:
            InvalidInputError: If an option is invalid.
            UnsupportedOptionError: If the result cannot be refitted to resamples.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights"))
            >>> study = fit.simulate(50, universes=200, seed=1)
        """
        is_scalar = isinstance(self, Estimate)
        study = simulate_fitted_result(
            self._table, self._selection.indices, self.labels, is_scalar, n, universes, seed, vcov, method
        )
        return wrap_study(study)

    def to_frame(self) -> Any:
        """Convert the result to a data frame of the input's frame library, or of pandas if it had none.

        Returns:
            The `by` columns, `term`, `estimate`, `std_error`, `df`, `lower`, `upper` and `p_value`.

        Examples:
            >>> import confint as ci
            >>> frame = ci.ols("arr_delay ~ dep_delay", ci.example("flights")).to_frame()
        """
        return reports.build_data_frame(self._selection)

    def plot(self, ax: "Axes | None" = None, *, terms: TermsArgument | None = None) -> "Axes":
        """Plot each estimate as a point with its confidence interval.

        Args:
            ax: The Matplotlib axes to draw on.
            terms: The terms to show, in order. A dict also renames them.

        Returns:
            The axes.

        Raises:
            InvalidInputError: If a term is unknown.
            UnsupportedOptionError: If there are more than 10,000 estimates, or Matplotlib is not installed.

        Examples:
            >>> import confint as ci
            >>> ax = ci.mean("arr_delay", ci.example("flights"), by="origin").plot()
        """
        return plot_estimates(self._selection, terms, ax)

    def _build_report(self) -> EstimateReport:
        """Collect the values to print or export."""
        return reports.build_printed_report(self._selection)

    def _format_table(self, max_rows: int | None = None, /) -> FormattedTable:
        """Format the result as a table, abbreviated to `max_rows` rows if that is given."""
        return format_estimate_report(self._build_report(), max_rows)

    def _select_values(self, column: FloatArray) -> FloatArray:
        """Return one of the table's columns at the selected estimates, as a read-only array."""
        values = column[self._estimate_indices]
        values.flags.writeable = False
        return values


class Estimate(Result):
    """One estimate with its confidence interval."""

    __slots__ = ()

    def bootstrap(
        self,
        scheme: str | None = None,
        method: str | None = None,
        resamples: int = 9999,
        seed: Seed = None,
        *,
        block: int | None = None,
    ) -> "Estimate":
        """Compute a bootstrap confidence interval. `Estimates.bootstrap` describes the options in full.

        Args:
            scheme: "pairs", "wild" or "block".
            method: "bca", "studentized", "percentile" or "basic".
            resamples: The number of resamples.
            seed: An integer, for reproducible results.
            block: For "block", the block length in periods.

        Returns:
            The same estimate with a bootstrap interval.

        Raises:
            InvalidInputError: If an option is invalid.
            UnsupportedOptionError: If an option does not apply to this result.

        Examples:
            >>> import confint as ci
            >>> delay = ci.mean("arr_delay", ci.example("flights").head(200)).bootstrap(seed=1)
        """
        table = bootstrap_fitted_result(self._table, self._selection.indices, scheme, method, resamples, seed, block)
        return Estimate(table, group=self._group_index)

    def exp(self) -> "Estimate":
        """Exponentiate a logarithm to an odds ratio or a rate ratio.

        Returns:
            The estimate and its confidence limits exponentiated, with the same p-value.

        Raises:
            UnsupportedOptionError: If the estimate is already a ratio.

        Examples:
            >>> import confint as ci
            >>> ratio = ci.ols("log(distance) ~ hour", ci.example("flights"))["hour"].exp()
        """
        return self.transform(np.exp)

    def transform(self, function: ElementwiseFunction) -> "Estimate":
        """Map the estimate and its confidence limits through a function.

        Args:
            function: Any function that is monotone across the interval.

        Returns:
            The transformed estimate, with the same p-value.

        Raises:
            InvalidInputError: If `function` is not callable or not monotone.

        Examples:
            >>> import confint as ci
            >>> hours = ci.mean("arr_delay", ci.example("flights")).transform(lambda minutes: minutes / 60)
        """
        return Estimate(transform_estimates(self._selection, function), group=self._group_index)

    @property
    def term(self) -> str:
        """The name of the quantity."""
        return self._selection.terms[0]

    @property
    def estimate(self) -> float:
        """The point estimate."""
        return float(self._select_values(self._table.columns.estimate)[0])

    @property
    def std_error(self) -> float:
        """The standard error of `estimate`."""
        return float(self._select_values(self._table.columns.std_error)[0])

    @property
    def df(self) -> float:
        """The degrees of freedom: infinite for a z interval, NaN for a method that has none."""
        return float(self._select_values(self._table.columns.df)[0])

    @property
    def lower(self) -> float:
        """The lower confidence limit, which may be infinite. NaN if the data gives none: see `notes`."""
        return float(self._select_values(self._table.columns.lower)[0])

    @property
    def upper(self) -> float:
        """The upper confidence limit, which may be infinite. NaN if the data gives none: see `notes`."""
        return float(self._select_values(self._table.columns.upper)[0])

    @property
    def p_value(self) -> float:
        """The p-value of the test of `null`, which agrees with the interval. NaN if there is no null."""
        return float(self._select_values(self._table.columns.p_value)[0])


class Estimates(Result):
    """Several estimates with their confidence intervals, as read-only arrays that are aligned with `terms`.

    Index by term or position. With `by=`, index by a group's label, by term, or by label and then term.
    """

    __slots__ = ()

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each estimate. With `by=`, names repeat in each group."""
        return tuple(self._selection.terms)

    @property
    def estimate(self) -> FloatArray:
        """The point estimates."""
        return self._select_values(self._table.columns.estimate)

    @property
    def std_error(self) -> FloatArray:
        """The standard errors of `estimate`."""
        return self._select_values(self._table.columns.std_error)

    @property
    def df(self) -> FloatArray:
        """The degrees of freedom: infinite for a z interval, NaN for a method that has none."""
        return self._select_values(self._table.columns.df)

    @property
    def lower(self) -> FloatArray:
        """The lower confidence limits, which may be infinite. NaN where the data gives none: see `notes`."""
        return self._select_values(self._table.columns.lower)

    @property
    def upper(self) -> FloatArray:
        """The upper confidence limits, which may be infinite. NaN where the data gives none: see `notes`."""
        return self._select_values(self._table.columns.upper)

    @property
    def p_value(self) -> FloatArray:
        """The p-values of the tests of `null`, which agree with the intervals. NaN if there is no null."""
        return self._select_values(self._table.columns.p_value)

    def bootstrap(
        self,
        scheme: str | None = None,
        method: str | None = None,
        resamples: int = 9999,
        seed: Seed = None,
        *,
        block: int | None = None,
    ) -> "Estimates":
        """Compute bootstrap confidence intervals. Clusters, if there are any, are the resampling units.

        Args:
            scheme: "pairs" resamples units and refits. "wild" flips the signs of their residuals. "block" resamples
                blocks of consecutive periods, and is the default with `time=`.
            method: "bca" (the default for pairs), "studentized" (for the others), "percentile" or "basic".
            resamples: The number of resamples.
            seed: An integer, for reproducible results.
            block: For "block", the block length in periods. By default, it is chosen from the data.

        Returns:
            The same estimates with bootstrap intervals.

        Raises:
            InvalidInputError: If an option is invalid.
            UnsupportedOptionError: If an option does not apply to this result.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights").head(200))
            >>> wild = fit.bootstrap("wild", seed=1)
        """
        table = bootstrap_fitted_result(self._table, self._selection.indices, scheme, method, resamples, seed, block)
        return Estimates(table, group=self._group_index)

    def exp(self) -> "Estimates":
        """Exponentiate logarithms to odds ratios or rate ratios.

        Returns:
            The estimates and their confidence limits exponentiated, with the same p-values.

        Raises:
            UnsupportedOptionError: If the estimates are already ratios.

        Examples:
            >>> import confint as ci
            >>> ratios = ci.ols("log(distance) ~ hour", ci.example("flights")).exp()
        """
        return self.transform(np.exp)

    def transform(self, function: ElementwiseFunction) -> "Estimates":
        """Map the estimates and their confidence limits through a function.

        Args:
            function: Any function that is monotone across each interval.

        Returns:
            The transformed estimates, with the same p-values.

        Raises:
            InvalidInputError: If `function` is not callable, or not monotone in one direction for all the estimates.

        Examples:
            >>> import confint as ci
            >>> delays = ci.mean("arr_delay", ci.example("flights"), by="origin")
            >>> hours = delays.transform(lambda minutes: minutes / 60)
        """
        return Estimates(transform_estimates(self._selection, function), group=self._group_index)

    def compare(
        self, kind: str = "difference", reference: GroupArgument = None, *, null: float | None = None
    ) -> "Estimates":
        """Compare each `by=` group with a reference group. Groups that share clusters are compared within them.

        Args:
            kind: "difference", "ratio" or "odds-ratio".
            reference: The label of the reference group; by default the first. With several `by` columns,
                `reference={"arm": "control"}` compares arms within each group of the other columns.
            null: The difference or ratio that `p_value` tests, such as a non-inferiority margin. By default it is 0
                for a difference and 1 for a ratio.

        Returns:
            One comparison for each term of each other group.

        Raises:
            InvalidInputError: If `kind`, `reference` or `null` is invalid.
            UnsupportedOptionError: If there are fewer than two groups, or `kind` does not apply to the estimates.
            NotEstimableError: If the reference has no estimate, or a term is not comparable between groups.

        Examples:
            >>> import confint as ci
            >>> differences = ci.mean("arr_delay", ci.example("flights"), by="origin").compare(reference="JFK")
        """
        return Estimates(compare_groups(self._selection, kind, reference, null))

    def __len__(self) -> int:
        """Return the number of estimates."""
        return self._selection.estimate_count

    def __iter__(self) -> Iterator[Estimate]:
        """Iterate over the individual estimates."""
        selection = self._selection
        return (Estimate(*selection.select_estimate(index)) for index in selection.indices.tolist())

    def __contains__(self, key: object) -> bool:
        """Return whether `key` is a valid index."""
        return contains_key(self._selection, key)

    def __getitem__(self, key: Hashable) -> Any:
        """Select by term, position, group label, or group label followed by term.

        Args:
            key: A term or a position. With `by=`, a group's label, a term, or a tuple of the label and a term.

        Returns:
            An `Estimate` for one estimate, a `Fit` for one group of a `Fit`, and otherwise `Estimates`. The class
            depends on the data, so it is not annotated.

        Raises:
            KeyError: If no estimate matches. The error is also an `InvalidInputError`.

        Examples:
            >>> import confint as ci
            >>> fit = ci.ols("arr_delay ~ dep_delay", ci.example("flights"), by="origin")
            >>> fit["JFK", "dep_delay"].term
            'dep_delay'
        """
        match = resolve_key(self._selection, key)
        if match.target is KeyTarget.GROUP:
            return self._wrap_group(match.selection)
        return Estimate(*match.selection) if match.target is KeyTarget.ESTIMATE else Estimates(*match.selection)

    def _wrap_group(self, selection: EstimateSelection) -> Result:
        """Wrap the estimates of one group in a result."""
        return Estimate(*selection) if selection.estimate_count == 1 else Estimates(*selection)
