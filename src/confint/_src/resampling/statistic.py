"""Evaluation of a user's statistic on resamples that have the same container type as the data."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import InvalidInputError, NotEstimableError, format_list, format_value
from confint._src.base.progress import iterate_with_progress
from confint._src.base.warning_filters import ignore_warnings
from confint._src.columns.vectors import is_library_instance
from confint._src.resampling.batching import split_into_batches
from confint._src.resampling.bootstrap_plans import StratifiedPlan
from confint._src.resampling.jackknife import JackknifePlan
from confint._src.resampling.sources import Replicates
from confint._src.resampling.units import ResamplingUnits

_ROWS_PER_BATCH = 2**18
_MAX_VECTORIZED_BATCH_SIZE = 10_000
_MAX_SEQUENTIAL_BATCH_SIZE = 20
_VECTORIZATION_CHECK_RESAMPLES = 3
_VECTORIZATION_TOLERANCE = 1e-12
_EXTREME_TIE_FRACTION = 0.2  # a statistic that equals its estimate more often may be a maximum or minimum
_EXTREME_CHECK_RESAMPLES = 30


def _take_rows(data: Any, rows: IntArray) -> Any:
    """Select `rows` of `data` as a new object of the same type."""
    if isinstance(data, np.ndarray) or is_library_instance(data, "polars", "DataFrame", "Series"):
        return data[rows]
    if isinstance(data, Mapping):
        return {name: _take_rows(values, rows) for name, values in data.items()}
    if isinstance(data, list | tuple | range):
        return (tuple if isinstance(data, tuple) else list)(map(data.__getitem__, rows.tolist()))
    subset = data.take(rows)
    return subset.reset_index(drop=True) if is_library_instance(data, "pandas", "DataFrame", "Series") else subset


class _StatisticValues(NamedTuple):
    """The return value of a statistic, as vectors.

    Attributes:
        names: The name of each value, or None for a scalar.
        values: Shape (terms,).
        std_errors: Shape (terms,), if the statistic reports any.
    """

    names: list[str] | None
    values: FloatArray
    std_errors: FloatArray | None = None


def _flatten_result(result: Any) -> _StatisticValues:
    """Convert a number, an array, a mapping or a confint result to named values."""
    if isinstance(result, float):
        return _StatisticValues(None, np.array([result]))
    if hasattr(result, "std_error"):
        label_rows = zip(*result.labels.values(), strict=True)
        names = [", ".join(map(str, labels)) for labels in label_rows] if hasattr(result, "terms") else None
        return _StatisticValues(
            names=names, values=np.atleast_1d(result.estimate), std_errors=np.atleast_1d(result.std_error)
        )
    if isinstance(result, Mapping) or is_library_instance(result, "pandas", "Series"):
        names = [str(name) for name, _ in result.items()]
        return _StatisticValues(names, np.array([float(value) for _, value in result.items()]))
    values = np.asarray(result, np.float64)
    names = [str(list(index))[1:-1] for index in np.ndindex(values.shape)] if values.ndim else None
    return _StatisticValues(names, values.ravel())


@dataclass
class StatisticEvaluator:
    """A user's function and its data: the `ReplicateSource` that calls the function on each resample.

    Attributes:
        function: Maps a data set to a number, an array, a mapping or a confint result.
        data: The original data.
        units: The rows of each resampling unit.
        names: The names of the function's values, or None for a scalar.
        estimate: The values on the original data, of shape (terms,).
        std_errors: Their standard errors, if the function reports any.
        first_failure: The first exception that a resample raised, as text.
    """

    function: Callable[..., Any]
    data: Any
    units: ResamplingUnits
    names: list[str] | None = field(init=False)
    estimate: FloatArray = field(init=False)
    std_errors: FloatArray | None = field(init=False)
    first_failure: str | None = None

    def __post_init__(self) -> None:
        """Evaluate the function on the original data and validate its result."""
        result = self.function(_take_rows(self.data, np.sort(self.units.row_order)))
        if getattr(result, "n_clusters", None) and not self.units.is_clustered:
            raise InvalidInputError(
                "statistic returned a clustered result, but rows are resampled. Pass cluster= to bootstrap() too."
            )
        try:
            self.names, self.estimate, self.std_errors = _flatten_result(result)
        except (TypeError, ValueError):
            raise InvalidInputError(
                f"statistic returned {format_value(result)}, and must return a number, an array or a dict of numbers."
            ) from None
        if not len(self.estimate) or not np.isfinite(self.estimate).all():
            raise InvalidInputError(
                f"statistic returned {format_list(self.estimate)} on the original data, and must be finite. "
                "Drop the rows with missing values in the columns that it reads."
            )

    def compute_replicates(self, plan: StratifiedPlan | JackknifePlan) -> Replicates:
        """Evaluate the function on each replicate of `plan`.

        Raises:
            NotEstimableError: If the bootstrap replicates show that the function is a sample extreme.
        """
        if isinstance(plan, JackknifePlan):
            return Replicates(self._evaluate_jackknife(plan, np.arange(self.units.unit_count)), self.first_failure)
        values = self._evaluate_bootstrap(plan)
        self._reject_extreme_statistic(plan, values)
        return Replicates(values, self.first_failure)

    def compute_studentized_replicates(self, plan: StratifiedPlan) -> Replicates:
        """Evaluate the function and its standard errors on each replicate of `plan`.

        Raises:
            NotEstimableError: If the replicates show that the function is a sample extreme.
        """
        replicates = self.evaluate_with_std_errors(plan)
        self._reject_extreme_statistic(plan, replicates.values)
        return replicates._replace(first_failure=self.first_failure)

    def _evaluate_resample(self, units: IntArray) -> tuple[FloatArray, FloatArray | None]:
        """Evaluate one resample, and return its values and standard errors aligned with `estimate`; NaN if missing."""
        try:
            result = self.function(_take_rows(self.data, self.units.gather_rows(units)))
            names, values, std_errors = _flatten_result(result)
        except Exception as error:  # any exception counts as a failed resample, and the first is reported
            self.first_failure = self.first_failure or f"{type(error).__name__}: {error}"
            return np.full(len(self.estimate), np.nan), None
        if names == self.names:
            return values, std_errors
        # Match by name, because a resample may lack a category or order the categories differently.
        has_unique_names = len(set(names or [])) == len(values)
        index_by_name = {name: index for index, name in enumerate(names or [])} if has_unique_names else {}
        indices = [
            index_by_name.get(name, -1) if not name.isdecimal() or len(index_by_name) == len(self.estimate) else -1
            for name in self.names or [""]
        ]
        aligned_errors = None if std_errors is None else np.append(std_errors, np.nan)[indices]
        return np.append(values, np.nan)[indices], aligned_errors

    def _evaluate_resamples(self, resamples: Iterable[IntArray]) -> FloatArray:
        """Evaluate each array of unit indices in `resamples`, giving shape (resamples, terms)."""
        # Resamples that give NaN are counted and reported once, so their warnings are suppressed.
        with ignore_warnings(), np.errstate(all="ignore"):
            return np.array([self._evaluate_resample(units)[0] for units in resamples]).reshape(-1, len(self.estimate))

    def _evaluate_bootstrap(self, plan: StratifiedPlan) -> FloatArray:
        """Evaluate each resample of `plan`, giving shape (resamples, terms)."""
        is_vectorized = self._is_vectorized(plan)
        max_batch_size = _MAX_VECTORIZED_BATCH_SIZE if is_vectorized else _MAX_SEQUENTIAL_BATCH_SIZE
        batches = split_into_batches(
            plan.replicate_count, min(_ROWS_PER_BATCH / plan.rows_per_replicate, max_batch_size)
        )

        def evaluate_batch(batch: range) -> FloatArray:
            """Draw and evaluate the resamples in `batch`."""
            units = plan.draw_units(batch)
            return self._evaluate_vectorized(units) if is_vectorized else self._evaluate_resamples(units)

        return np.concatenate(list(iterate_with_progress(map(evaluate_batch, batches), len(batches))))

    def _evaluate_vectorized(self, units: IntArray) -> FloatArray:
        """Evaluate `units`, of shape (resamples, draws), in one call with axis=-1, or one by one if that raises."""
        with ignore_warnings(), np.errstate(all="ignore"):
            try:
                result = self.function(self.data[self.units.gather_rows(units)], axis=-1)
                return np.asarray(result, np.float64).reshape(len(units), 1)
            except Exception:
                return self._evaluate_resamples(units)

    def _is_vectorized(self, plan: StratifiedPlan) -> bool:
        """Check that the function accepts `axis` for a vector's resamples, and agrees with separate calls."""
        if not isinstance(self.data, np.ndarray) or self.data.ndim > 1 or self.names or self.units.is_clustered:
            return False
        try:
            has_axis = "axis" in inspect.signature(self.function).parameters
        except (TypeError, ValueError):
            return False
        units = plan.draw_units(range(_VECTORIZATION_CHECK_RESAMPLES))
        return has_axis and np.allclose(
            self._evaluate_vectorized(units), self._evaluate_resamples(units), rtol=_VECTORIZATION_TOLERANCE, atol=0
        )

    def _evaluate_jackknife(self, plan: JackknifePlan, units: IntArray) -> FloatArray:
        """Evaluate the sample of unit indices `units` without each group of `plan`, giving shape (groups, terms)."""
        return self._evaluate_resamples(units[plan.group_indices != group] for group in range(plan.replicate_count))

    def evaluate_with_std_errors(self, plan: StratifiedPlan) -> Replicates:
        """Evaluate each resample of `plan` with its standard errors: the function's, or else a jackknife's."""
        jackknife = plan.build_inner_jackknife()

        def compute_jackknife_errors(units: IntArray) -> FloatArray:
            """Compute the jackknife standard errors of the sample `units`."""
            return np.asarray(self._evaluate_jackknife(jackknife, units).std(axis=0) * np.sqrt(jackknife.scale))

        def evaluate_replicate(index: int) -> FloatArray:
            """Return one resample's values and standard errors, of shape (2, terms)."""
            units = plan.draw_units(range(index, index + 1))[0]
            with ignore_warnings():
                values, std_errors = self._evaluate_resample(units)
            if self.std_errors is None:
                return np.array([values, compute_jackknife_errors(units)])
            return np.array([values, np.full(len(values), np.nan) if std_errors is None else std_errors])

        results = iterate_with_progress(map(evaluate_replicate, range(plan.replicate_count)), plan.replicate_count)
        values, std_errors = np.array(list(results)).swapaxes(0, 1)
        original_errors = compute_jackknife_errors(plan.arrange_units()) if self.std_errors is None else self.std_errors
        return Replicates(values=values, first_failure=self.first_failure, std_errors=(std_errors, original_errors))

    def _reject_extreme_statistic(self, plan: StratifiedPlan, replicates: FloatArray) -> None:
        """Reject a statistic that behaves like a maximum or minimum.

        Its replicates lie on one side of the estimate, often equal it, and depend on which rows occur but not on their
        frequencies.
        """
        is_one_sided = ~((replicates > self.estimate).any(axis=0) & (replicates < self.estimate).any(axis=0))
        is_often_tied = (replicates == self.estimate).mean(axis=0) > _EXTREME_TIE_FRACTION
        for term in np.flatnonzero(is_one_sided & is_often_tied).tolist():
            differs = np.abs(replicates[:, term] - self.estimate[term]) > 0
            indices = np.flatnonzero(differs)[:_EXTREME_CHECK_RESAMPLES].tolist()
            deduplicated = self._evaluate_resamples(
                np.unique(plan.draw_units(range(index, index + 1))) for index in indices
            )
            if indices and np.array_equal(deduplicated[:, term], replicates[indices, term]):
                raise build_extreme_statistic_error(
                    "The statistic" if self.names is None else format_value(self.names[term])
                )


def build_extreme_statistic_error(statistic_name: str) -> NotEstimableError:
    """Build the error for a statistic that is a maximum or minimum."""
    return NotEstimableError(
        f"{statistic_name} is a maximum or minimum, or a function of them. No resample exceeds the range of the data, "
        "so the bootstrap is inconsistent for it. Estimate a less extreme quantile with quantile()."
    )
