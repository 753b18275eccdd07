"""The delete-a-group jackknife, as a resampling plan, and the BCa acceleration from its estimates."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.resampling.plans import FrequencyPlan
from confint._src.resampling.units import ResamplingUnits

_INFLUENCE_TOLERANCE = 1e-14  # relative to the estimate; a smaller influence value is rounding error


class JackknifeEstimates(NamedTuple):
    """The estimates of a jackknife.

    Attributes:
        values: The estimates without each group, up to an additive constant, of shape (groups, terms).
        strata: The stratum of each group, sorted.
        multiplicities: The multiplicity of each group.
    """

    values: FloatArray
    strata: IntArray
    multiplicities: FloatArray

    def compute_acceleration(self) -> FloatArray:
        """Compute the BCa acceleration of each term (Efron, 1987): a sixth of the skewness of its linear part.

        With multiplicity w_g for group g, in a stratum of total multiplicity m:

            u_g = (1 - 1 / m) (stratum mean of values - values_g)
            acceleration = sum(w u^3) / (6 sum(w u^2)^1.5)

        Non-finite values are excluded.
        """
        is_finite = np.isfinite(self.values)
        weights = self.multiplicities[:, None] * is_finite
        values = np.where(is_finite, self.values, 0.0)
        stratum_starts = np.flatnonzero(np.diff(self.strata, prepend=-1))
        stratum_sizes = np.add.reduceat(weights, stratum_starts)
        with np.errstate(all="ignore"):
            means = np.add.reduceat(weights * values, stratum_starts) / stratum_sizes
            group_counts = np.diff(stratum_starts, append=len(values))
            deviations = means.repeat(group_counts, 0) - values
            influence = np.nan_to_num(deviations * (1 - 1 / stratum_sizes).repeat(group_counts, 0))
            influence[np.abs(influence) <= _INFLUENCE_TOLERANCE * np.abs(values)] = 0.0
            influence /= np.abs(influence).max(axis=0)
            third_moment = (weights * influence**3).sum(axis=0)
            second_moment = (weights * influence**2).sum(axis=0)
            return np.asarray(np.nan_to_num(third_moment / (6 * second_moment**1.5)))


@dataclass(frozen=True, eq=False)
class JackknifePlan(FrequencyPlan):
    """A delete-a-group jackknife: replicate g omits the units of group g.

    If every group is one unit that has a count, a single copy of that unit is omitted.

    Attributes:
        units: The rows of each unit.
        replicate_count: The number of groups, G.
        group_indices: The group of each unit.
        strata: The stratum of each group, sorted. None is a single stratum.
    """

    units: ResamplingUnits
    replicate_count: int
    group_indices: IntArray
    strata: IntArray | None = None

    @property
    def scale(self) -> float:
        """The factor G - 1, which applies to a single stratum of units without counts."""
        return self.replicate_count - 1

    @property
    def _is_leave_one_out(self) -> bool:
        """Whether every group is one unit."""
        return self.replicate_count == len(self.group_indices)

    @cached_property
    def _deleted_counts(self) -> FloatArray:
        """The number of copies of each unit that are deleted with its group."""
        counts = self.units.counts
        return np.ones(len(self.group_indices)) if counts is None or self._is_leave_one_out else counts

    def draw_weights(self, replicates: range) -> FloatArray:
        """Compute the unit frequencies after deleting each of these groups, of shape (replicates, units)."""
        is_deleted = self.group_indices == np.array(replicates)[:, None]
        counts = 1.0 if self.units.counts is None else self.units.counts
        return np.asarray(counts - is_deleted * self._deleted_counts)

    def attach_estimates(self, estimates: FloatArray) -> JackknifeEstimates:
        """Attach the strata and multiplicities of the groups to `estimates`, of shape (groups, terms)."""
        counts = self.units.counts
        return JackknifeEstimates(
            values=estimates,
            strata=np.zeros(self.replicate_count, np.int64) if self.strata is None else self.strata,
            multiplicities=counts if counts is not None and self._is_leave_one_out else np.ones(self.replicate_count),
        )
