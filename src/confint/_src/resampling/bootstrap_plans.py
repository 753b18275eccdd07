"""Plans that draw units with replacement: rows or clusters within strata, blocks of periods, or multiway clusters."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray, NumericArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import InvalidInputError, format_count
from confint._src.columns.groups import factorize_codes
from confint._src.kernels.random_draws import count_unit_occurrences, draw_unit_indices
from confint._src.resampling.batching import split_into_batches, validate_integer
from confint._src.resampling.jackknife import JackknifePlan
from confint._src.resampling.plans import FrequencyPlan
from confint._src.resampling.units import ResampleBatch, ResamplingUnits, RowUnits, build_cluster_units

MAX_JACKKNIFE_GROUPS = 500  # keeps the cost of a jackknife linear in the number of rows
_MAX_INNER_JACKKNIFE_GROUPS = 25  # for the standard error within each resample
_DRAWS_PER_BATCH = 2**19
_MIN_SAMPLING_FRACTION = 0.01  # floor on the estimated size of a pigeonhole resample, relative to the data
_MIN_STRATUM_CORRECTION = 1.02  # a smaller correction of the standard error for small strata is not applied

_SMALL_STRATA = DiagnosticType(
    "small_strata", Severity.NOTE, "The strata are small, so the resamples' deviations are multiplied by {factor:.2f}."
)


class Population(NamedTuple):
    """The units that a bootstrap draws from.

    Attributes:
        units: The units, sorted by stratum.
        stratum_sizes: The number of units in each stratum.
        sample_sizes: The number of observations in each stratum: its units, or the sum of their counts.
    """

    units: ResamplingUnits
    stratum_sizes: IntArray
    sample_sizes: IntArray


def build_population(
    rows: IntArray, clusters: IntArray | None = None, strata: IntArray | None = None, counts: FloatArray | None = None
) -> Population:
    """Sort `rows` into strata of units. The other arrays are aligned with `rows`, and clusters ignore `counts`.

    Raises:
        InvalidInputError: If a cluster has rows in more than one stratum.
    """
    stratum_codes = np.zeros(len(rows), np.int32) if strata is None else factorize_codes(strata)[0]
    if clusters is None:
        row_order = slice(None) if strata is None else np.argsort(stratum_codes, kind="stable")
        stratum_sizes = np.bincount(stratum_codes)
        return Population(
            units=RowUnits(rows[row_order], None if counts is None else counts[row_order]),
            stratum_sizes=stratum_sizes,
            sample_sizes=stratum_sizes if counts is None else np.bincount(stratum_codes, counts).astype(np.int64),
        )
    order = np.lexsort([clusters, stratum_codes])
    starts = np.flatnonzero(np.diff(clusters[order], prepend=-1) | np.diff(stratum_codes[order], prepend=-1))
    if len(starts) > len(factorize_codes(clusters)[1]):
        raise InvalidInputError("A cluster has rows in several strata. cluster= must be nested within strata=.")
    stratum_sizes = np.bincount(stratum_codes[order][starts])
    units = build_cluster_units(rows[order], np.diff(starts, append=len(rows)))
    return Population(units=units, stratum_sizes=stratum_sizes, sample_sizes=stratum_sizes)


def validate_block_length(block: object, unit_count: int, unit_name: str) -> int:
    """Validate `block=` as an integer from 1 to half of `unit_count`, and return it."""
    block_length = validate_integer("block", block, 1)
    if 2 * block_length > unit_count:
        raise InvalidInputError(
            f"block={block_length} is over half of the {format_count(unit_count, unit_name)}. "
            f"Use a shorter block, such as block={unit_count ** (1 / 3):.0f}."
        )
    return block_length


@dataclass(frozen=True, eq=False)
class BootstrapPlan(FrequencyPlan):
    """A plan that draws with replacement from each of several strata.

    Attributes:
        units: The rows of each unit.
        replicate_count: The number of resamples.
        seed: Determines every resample, together with the resample's index.
        stratum_sizes: The size of each stratum.
        draws_per_stratum: The number of draws from each stratum.
    """

    units: ResamplingUnits
    replicate_count: int
    seed: int
    stratum_sizes: IntArray
    draws_per_stratum: IntArray

    @classmethod
    def from_population(
        cls, population: Population, replicate_count: int, seed: int, draw_count: int | None = None
    ) -> Self:
        """Build a plan that makes `draw_count` draws per stratum, or by default as many as it has observations."""
        sample_sizes = population.sample_sizes
        return cls(
            units=population.units,
            replicate_count=replicate_count,
            seed=seed,
            stratum_sizes=population.stratum_sizes,
            draws_per_stratum=sample_sizes if draw_count is None else np.full(len(sample_sizes), draw_count),
        )

    @property
    @abstractmethod
    def independent_unit_counts(self) -> IntArray:
        """The number of independent draws: one count, or one per stratum if each has its own estimates."""

    @property
    def unit_name(self) -> str:
        """The noun for what is drawn."""
        return "cluster" if self.units.is_clustered else "row"

    def describe_sample_size(self, draw_count: int) -> str:
        """Describe a resample of `draw_count` draws per stratum, as in "20 rows for each group"."""
        suffix = " for each group" if len(self.stratum_sizes) > 1 else ""
        return f"{format_count(draw_count, self.unit_name)}{suffix}"

    def _draw_indices(self, replicates: range, draws_per_stratum: IntArray) -> IntArray:
        """Draw indices into the concatenated strata, of shape (replicates, sum of draws_per_stratum)."""
        indices = np.empty((len(replicates), draws_per_stratum.sum()), np.int64)
        draw_unit_indices(self.seed, replicates.start, self.stratum_sizes, draws_per_stratum, indices)
        return indices

    def _get_unit_strata(self) -> IntArray:
        """Return the stratum of each unit."""
        return np.arange(len(self.stratum_sizes)).repeat(self.stratum_sizes)

    def arrange_units(self) -> IntArray:
        """Order the original units like those of a resample: at random within each stratum."""
        return np.lexsort([np.random.default_rng(self.seed).random(self.units.unit_count), self._get_unit_strata()])

    def build_jackknife(self) -> JackknifePlan:
        """Build the jackknife for the BCa acceleration: leave-one-out or, with many units, of random groups."""
        unit_count = self.units.unit_count
        group_count = min(unit_count, MAX_JACKKNIFE_GROUPS)
        groups = _assign_contiguous_groups(unit_count, group_count)
        strata = self._get_unit_strata()[np.searchsorted(groups, np.arange(group_count))]
        if group_count < unit_count:
            groups[self.arrange_units()] = groups.copy()
        return JackknifePlan(self.units, group_count, groups, strata)


def _assign_contiguous_groups(unit_count: int, group_count: int) -> IntArray:
    """Assign consecutive units to `group_count` groups of nearly equal size."""
    return np.arange(unit_count) * group_count // unit_count


@dataclass(frozen=True, eq=False)
class StratifiedPlan(BootstrapPlan):
    """The bootstrap of rows or clusters, within one or more strata that all contribute to the same estimates."""

    @property
    def scale(self) -> float:
        """The factor (N - 1) / (N - H) for N units in H strata, or 1 if that is negligible.

        Drawing n from n shrinks a stratum's variance by (n - 1) / n, which matters with many small strata.
        """
        unit_count = self.units.unit_count
        scale = (unit_count - 1) / max(unit_count - len(self.stratum_sizes), 1)
        return scale if np.sqrt(scale) > _MIN_STRATUM_CORRECTION else 1.0

    @property
    def scale_notes(self) -> list[Diagnostic]:
        """The note on the correction for small strata."""
        return [_SMALL_STRATA(factor=np.sqrt(self.scale))]

    @property
    def is_simple_random_sample(self) -> bool:
        """Whether single rows are drawn independently from one stratum."""
        return not self.units.is_clustered and len(self.stratum_sizes) == 1

    @property
    def independent_unit_counts(self) -> IntArray:
        """The total number of draws, of shape (1,)."""
        return np.array([self.draws_per_stratum.sum()])

    @property
    def rows_per_replicate(self) -> float:
        """The expected number of rows in a resample."""
        return float(self.draws_per_stratum.sum() * len(self.units.row_order) / self.units.unit_count)

    def draw_units(self, replicates: range) -> IntArray:
        """Draw the unit indices of each resample, of shape (replicates, draws)."""
        return self._draw_indices(replicates, self.draws_per_stratum)

    def draw_weights(self, replicates: range) -> NumericArray:
        """Draw the frequency of each unit in each resample, of shape (replicates, units).

        The dtype is uint16 where possible, which keeps the frequencies of millions of units in the CPU cache.
        """
        unit_count = self.units.unit_count
        fits_uint16 = (self.draws_per_stratum <= self.stratum_sizes).all()
        frequencies: NumericArray = np.zeros((len(replicates), unit_count), np.uint16 if fits_uint16 else np.float64)
        for batch in split_into_batches(len(replicates), _DRAWS_PER_BATCH / unit_count):
            batch_slice = slice(batch.start, batch.stop)
            count_unit_occurrences(self.draw_units(replicates[batch_slice]), frequencies[batch_slice])
        return frequencies

    def draw_rows(self, replicates: range) -> ResampleBatch:
        """Draw these resamples as concatenated rows, in the order of the draws and without forming frequencies."""
        unit_indices = self.draw_units(replicates)
        resample_count, draw_count = unit_indices.shape
        return self.units.expand_draws(
            unit_indices.ravel(),
            resample_indices=np.arange(resample_count).repeat(draw_count),
            draw_indices=np.tile(np.arange(draw_count), resample_count),
        )

    def build_inner_jackknife(self) -> JackknifePlan:
        """Build the jackknife for the standard error within a resample. Its units are the positions of the draws."""
        positions = np.arange(self.units.unit_count)
        group_count = min(len(positions), _MAX_INNER_JACKKNIFE_GROUPS)
        return JackknifePlan(RowUnits(positions), group_count, positions % group_count)


@dataclass(frozen=True, eq=False)
class GroupwisePlan(StratifiedPlan):
    """Separate bootstraps of the `by=` groups: each is a stratum that has its own estimates."""

    @property
    def scale(self) -> float:
        """1, because no estimate pools several strata."""
        return 1.0

    @property
    def independent_unit_counts(self) -> IntArray:
        """The number of draws from each group."""
        return self.draws_per_stratum

    def build_jackknife(self) -> JackknifePlan:
        """Build a jackknife that deletes from all groups at once."""
        if len(self.stratum_sizes) == 1:
            return super().build_jackknife()
        unit_count = self.units.unit_count
        group_count = min(int(self.stratum_sizes.max()), MAX_JACKKNIFE_GROUPS)
        stratum_offsets = self.stratum_sizes.cumsum() - self.stratum_sizes
        index_in_stratum = np.arange(unit_count) - stratum_offsets.repeat(self.stratum_sizes)
        groups = np.empty(unit_count, np.int64)
        groups[self.arrange_units()] = index_in_stratum % group_count
        return JackknifePlan(self.units, group_count, groups)


@dataclass(frozen=True, eq=False)
class MultinomialPlan(BootstrapPlan):
    """The bootstrap of rows that have counts: each `by=` group's counts are redrawn from a multinomial distribution."""

    @property
    def independent_unit_counts(self) -> IntArray:
        """The number of draws from each group."""
        return self.draws_per_stratum

    def draw_weights(self, replicates: range) -> FloatArray:
        """Draw the count of each row in each resample, of shape (replicates, rows)."""
        assert self.units.counts is not None
        counts_by_stratum = np.split(self.units.counts, self.stratum_sizes.cumsum()[:-1])
        probabilities = [counts / counts.sum() for counts in counts_by_stratum]
        frequencies = np.empty((len(replicates), self.units.unit_count))
        for resample_frequencies, replicate in zip(frequencies, replicates, strict=True):
            rng = np.random.default_rng([self.seed, replicate])
            strata = zip(self.draws_per_stratum, probabilities, strict=True)
            resample_frequencies[:] = np.concatenate([rng.multinomial(*stratum) for stratum in strata])
        return frequencies


@dataclass(frozen=True, eq=False)
class CircularBlockPlan(StratifiedPlan):
    """The circular block bootstrap (Politis and Romano, 1992) of a single stratum of units in time order.

    Attributes:
        block_length: The number of consecutive units that are drawn together, wrapping around at the end.
    """

    block_length: int = 1

    @property
    def unit_name(self) -> str:
        """The noun for what is drawn."""
        return "period"

    @property
    def is_simple_random_sample(self) -> bool:
        """False, because consecutive draws are dependent."""
        return False

    @property
    def independent_unit_counts(self) -> IntArray:
        """The number of complete blocks in a resample, of shape (1,)."""
        return self.draws_per_stratum // self.block_length

    def draw_units(self, replicates: range) -> IntArray:
        """Draw the unit indices of each resample, of shape (replicates, draws). The last block is truncated."""
        unit_count = self.units.unit_count
        block_counts = -(-self.draws_per_stratum // self.block_length)  # ceiling division
        blocks = self._draw_indices(replicates, block_counts)[:, :, None] + np.arange(self.block_length)
        indices = blocks.reshape(len(replicates), -1)[:, : self.draws_per_stratum[0]]
        np.subtract(indices, unit_count, out=indices, where=indices >= unit_count)
        return indices

    def arrange_units(self) -> IntArray:
        """Return the original units in time order."""
        return np.arange(self.units.unit_count)

    def build_jackknife(self) -> JackknifePlan:
        """Build a jackknife that deletes consecutive units."""
        return self._build_block_jackknife(self.units, MAX_JACKKNIFE_GROUPS)

    def build_inner_jackknife(self) -> JackknifePlan:
        """Build a jackknife that deletes consecutive draws of a resample."""
        return self._build_block_jackknife(RowUnits(self.arrange_units()), _MAX_INNER_JACKKNIFE_GROUPS)

    def _build_block_jackknife(self, units: ResamplingUnits, max_group_count: int) -> JackknifePlan:
        """Build a jackknife whose groups are at least one block long."""
        group_count = min(units.unit_count // self.block_length, max_group_count)
        return JackknifePlan(units, group_count, _assign_contiguous_groups(units.unit_count, group_count))


@dataclass(frozen=True, eq=False)
class PigeonholePlan(BootstrapPlan):
    """The pigeonhole bootstrap for multiway clustering (Owen, 2007).

    The clusters of each dimension are drawn independently, and a row's frequency is the product of its clusters'
    frequencies. The plan's units are the rows, and its strata are the dimensions.

    Attributes:
        cluster_dimensions: For each dimension, the cluster code of each row.
    """

    cluster_dimensions: tuple[IntArray, ...]

    @classmethod
    def from_dimensions(
        cls, rows: IntArray, dimensions: list[IntArray], replicate_count: int, seed: int, draw_count: int | None
    ) -> Self:
        """Build a plan that draws `draw_count` clusters per dimension, or by default as many as each has."""
        cluster_codes = tuple(factorize_codes(dimension)[0] for dimension in dimensions)
        cluster_counts = np.array([codes.max() + 1 for codes in cluster_codes], np.int64)
        return cls(
            units=RowUnits(rows),
            replicate_count=replicate_count,
            seed=seed,
            stratum_sizes=cluster_counts,
            draws_per_stratum=cluster_counts if draw_count is None else np.full_like(cluster_counts, draw_count),
            cluster_dimensions=cluster_codes,
        )

    @property
    def unit_name(self) -> str:
        """The noun for what is drawn."""
        return "cluster"

    @property
    def independent_unit_counts(self) -> IntArray:
        """The number of draws in the dimension that has the fewest, of shape (1,)."""
        return np.array([self.draws_per_stratum.min()])

    @property
    def rows_per_replicate(self) -> float:
        """The approximate number of rows in a resample."""
        sampling_fraction = float(np.prod(self.draws_per_stratum / self.stratum_sizes))
        return self.units.unit_count * max(sampling_fraction, _MIN_SAMPLING_FRACTION)

    def describe_sample_size(self, draw_count: int) -> str:
        """Describe a resample of `draw_count` clusters per dimension."""
        return f"{format_count(draw_count, self.unit_name)} in each way"

    def _draw_dimension_frequencies(self, replicates: range) -> list[FloatArray]:
        """Draw, for each dimension, the frequency of each row's cluster, of shape (replicates, rows)."""
        frequencies = np.zeros((len(replicates), self.stratum_sizes.sum()))
        count_unit_occurrences(self._draw_indices(replicates, self.draws_per_stratum), frequencies)
        offsets = self.stratum_sizes.cumsum() - self.stratum_sizes
        return [frequencies[:, offset + codes] for offset, codes in zip(offsets, self.cluster_dimensions, strict=True)]

    def draw_weights(self, replicates: range) -> FloatArray:
        """Draw the frequency of each row in each resample, of shape (replicates, rows)."""
        return np.asarray(np.prod(self._draw_dimension_frequencies(replicates), axis=0))

    def draw_rows(self, replicates: range) -> ResampleBatch:
        """Draw these resamples as concatenated rows, with a distinct code for each copy of a cluster."""
        row_count = self.units.unit_count
        dimension_frequencies = self._draw_dimension_frequencies(replicates)
        batch = self.expand_weights(np.prod(dimension_frequencies, axis=0))
        flat_indices = batch.resample_indices * row_count + np.searchsorted(self.units.row_order, batch.row_indices)
        # A row's copy index is a mixed-radix number with one digit per dimension.
        row_copy = np.arange(len(flat_indices)) - np.searchsorted(flat_indices, flat_indices)
        unit_columns = []
        for frequencies, codes, draw_count in zip(
            dimension_frequencies, self.cluster_dimensions, self.draws_per_stratum, strict=True
        ):
            row_copy, cluster_copy = np.divmod(row_copy, frequencies.ravel()[flat_indices].astype(np.int64))
            unit_columns.append(codes[flat_indices % row_count].astype(np.int64) * draw_count + cluster_copy)
        return batch._replace(draw_indices=np.column_stack(unit_columns))

    def build_jackknife(self) -> JackknifePlan:
        """Build a jackknife over the dimension with the fewest clusters."""
        group_count = min(int(self.stratum_sizes.min()), MAX_JACKKNIFE_GROUPS)
        cluster_codes = self.cluster_dimensions[int(self.stratum_sizes.argmin())]
        return JackknifePlan(self.units, group_count, cluster_codes % group_count)
