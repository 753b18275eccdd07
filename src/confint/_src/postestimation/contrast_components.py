"""The components of linear combinations Lθ. A component is the part of one combination that lies in one group."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.model.coefficient_table import GroupBatchFit
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable
from confint._src.solvers.solution import ModelSolution


class Accuracy(IntEnum):
    """What a result that was pickled without its rows lacks, in increasing order."""

    EXACT = 0
    BOUNDED_DF = 1  # the df are a lower bound
    APPROXIMATE = 2  # the standard errors differ too


class CombinationCovariance(NamedTuple):
    """The sampling variability of m linear combinations.

    Attributes:
        std_error: The standard errors, of shape (m,).
        df: The degrees of freedom, of shape (m,).
        unscaled_covariance: If requested, an (m, m) matrix with the correlations of the combinations, on approximately
            the scale of their covariance.
        accuracy: Whether these are the values from before any pickling.
    """

    std_error: FloatArray
    df: FloatArray
    unscaled_covariance: FloatArray | None = None
    accuracy: Accuracy = Accuracy.EXACT


class BatchComponents(NamedTuple):
    """The components in one batch of groups, as multiples of distinct contrasts.

    Attributes:
        component_indices: The indices of the components.
        member_indices: For each component, the index of its group among the batch's members.
        contrast_indices: For each component, the index of its contrast among those of its group.
        multipliers: For each component, the multiple of that contrast that it is.
        weights: The distinct contrasts, of shape (member count, slot count, term count), padded with zeros.
    """

    component_indices: IntArray
    member_indices: IntArray
    contrast_indices: IntArray
    multipliers: FloatArray
    weights: FloatArray


@dataclass(frozen=True)
class GroupComponents:
    """The components of all combinations, in order of combination.

    Attributes:
        combination_indices: The combination index of each component.
        group_indices: The group index of each component.
        weights: The CSR matrix of the combinations, with sorted indices.
        end_offsets: The end offset of each component's entries in `weights.data`.
    """

    combination_indices: IntArray
    group_indices: IntArray
    weights: Any
    end_offsets: IntArray

    @staticmethod
    def from_weights(table: InferenceTable, weights: Any) -> "GroupComponents":
        """Split each row of `weights` by group. This sorts the indices of `weights` in place."""
        weights.sort_indices()
        combination_indices = np.arange(weights.shape[0]).repeat(np.diff(weights.indptr))
        groups = table.group_indices[weights.indices]
        last_entries = np.flatnonzero(np.diff(combination_indices, append=-1) | np.diff(groups, append=-1))
        return GroupComponents(
            combination_indices=combination_indices[last_entries],
            group_indices=groups[last_entries],
            weights=weights,
            end_offsets=last_entries + 1,
        )

    def has_dependent_components(self, model: FittedModel, joint: bool) -> bool:
        """Return whether components of one combination, or of any if `joint`, share clusters or rows across groups."""
        is_combined = (
            np.ones_like(self.combination_indices[1:], bool) if joint else np.diff(self.combination_indices) == 0
        )
        crosses_groups = is_combined & (np.diff(self.group_indices) != 0)
        if not crosses_groups.any() or not model.has_dependent_groups:
            return False
        has_same_rows = np.diff(self.group_indices // model.submodel_count) == 0
        return model.has_shared_clusters or joint or bool((crosses_groups & has_same_rows).any())

    def collect_batch(self, model: FittedModel, batch: GroupBatchFit) -> BatchComponents:
        """Collect the components in `batch`.

        Components that differ only by a factor share one contrast, as those of a reference group do.
        """
        member_by_group = np.full(len(model.n), -1)
        member_by_group[batch.group_indices] = np.arange(len(batch.group_indices))
        component_indices = np.flatnonzero(member_by_group[self.group_indices] >= 0)

        # Expand the sparse entries into one dense row per component.
        entry_components = np.arange(len(self.end_offsets)).repeat(np.diff(self.end_offsets, prepend=0))
        is_in_batch = member_by_group[self.group_indices[entry_components]] >= 0
        entry_terms = self.weights.indices - model.coefficient_table.group_offsets[self.group_indices[entry_components]]
        entry_rows = np.searchsorted(component_indices, entry_components[is_in_batch])
        dense_weights = np.zeros((len(component_indices), len(batch.terms)))
        dense_weights[entry_rows, entry_terms[is_in_batch]] = self.weights.data[is_in_batch]

        # Divide each row by its entry of largest magnitude, then deduplicate within each group.
        factors = dense_weights[np.arange(len(component_indices)), np.abs(dense_weights).argmax(axis=1)]
        keys = np.c_[member_by_group[self.group_indices[component_indices]], dense_weights / factors[:, None]]
        distinct_keys, key_codes = np.unique(keys, axis=0, return_inverse=True)
        key_members = distinct_keys[:, 0].astype(np.int64)
        key_slots = np.arange(len(key_members)) - np.searchsorted(key_members, key_members)
        contrast_weights = np.zeros((len(batch.group_indices), key_slots.max(initial=0) + 1, len(batch.terms)))
        contrast_weights[key_members, key_slots] = distinct_keys[:, 1:]
        return BatchComponents(
            component_indices=component_indices,
            member_indices=key_members[key_codes.ravel()],
            contrast_indices=key_slots[key_codes.ravel()],
            multipliers=factors,
            weights=contrast_weights,
        )


def mask_zero_curvature(solution: ModelSolution, weights: FloatArray, std_error: FloatArray) -> FloatArray:
    """Replace the standard error by NaN for each contrast that uses a term with zero curvature."""
    if solution.has_zero_curvature is None:
        return std_error
    return np.where(((weights != 0) & solution.has_zero_curvature[:, None]).any(axis=2), np.nan, std_error)


def find_used_batches(model: FittedModel, components: GroupComponents) -> list[int]:
    """Return the sorted indices of the batches that hold a component, after verifying the data if it will be read."""
    if model.frame is not None and not model.covariance_spec.estimator.is_model_based:
        model.require_frame("A function of several coefficients")
    return sorted({model.batch_locations[group][0] for group in np.unique(components.group_indices).tolist()})
