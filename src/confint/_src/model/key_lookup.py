"""Lookup of the estimates that a subscript refers to: a position, a term, a group label, or a label and a term."""

from collections.abc import Hashable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import IntArray
from confint._src.base.errors import format_count, format_unknown_name
from confint._src.model.selection import EstimateSelection
from confint._src.model.term_lookup import UnknownKeyError, match_term_name

_MAX_SUGGESTED_GROUPS = 10_000  # group labels that are searched for a near match to an unknown key


class KeyTarget(Enum):
    """What a key refers to."""

    ESTIMATE = auto()  # one estimate
    GROUP = auto()  # all terms of one group
    TERM = auto()  # one term in all groups


class KeyMatch(NamedTuple):
    """The estimates that a key refers to."""

    target: KeyTarget
    selection: EstimateSelection


def resolve_key(selection: EstimateSelection, key: object) -> KeyMatch:
    """Find the estimates of `selection` that `key` refers to. A group label takes precedence over a term.

    Raises:
        UnknownKeyError: If there are none.
    """
    if not selection.is_grouped or selection.table.terms is None:
        return _resolve_estimate_key(selection, key)
    if isinstance(key, tuple) and len(key) == len(selection.table.metadata.group_labels) + 1:
        group_match = _resolve_group_or_term_key(selection, key[:-1])
        return _resolve_estimate_key(group_match.selection, key[-1])
    return _resolve_group_or_term_key(selection, key)


def contains_key(selection: EstimateSelection, key: object) -> bool:
    """Check whether `key` refers to some estimates of `selection`."""
    try:
        resolve_key(selection, key)
    except UnknownKeyError:
        return False
    return True


def _resolve_estimate_key(selection: EstimateSelection, key: object) -> KeyMatch:
    """Find the estimate at the position `key`, or the first whose term is `key`."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        estimate_count = selection.estimate_count
        if not -estimate_count <= key < estimate_count:
            raise UnknownKeyError(
                f"Position {key} is out of range: the result has {format_count(estimate_count, 'estimate')}."
            )
        return KeyMatch(KeyTarget.ESTIMATE, selection.select_estimate(int(selection.indices[key])))
    term_indices = _find_term_indices(selection, key)
    if not len(term_indices):
        raise UnknownKeyError(format_unknown_name("term", key, dict.fromkeys(selection.terms)))
    return KeyMatch(KeyTarget.ESTIMATE, selection.select_estimate(int(term_indices[0])))


def _resolve_group_or_term_key(selection: EstimateSelection, key: object) -> KeyMatch:
    """Find the group whose label is `key`, or else the estimates of the term `key` in all groups."""
    table = selection.table
    label = key if isinstance(key, tuple) else (key,)
    is_hashable = all(isinstance(component, Hashable) for component in label)
    group_index = table.group_indices_by_label.get(label) if is_hashable else None
    if group_index is not None:
        group_selection = selection.select_group(group_index)
        if group_selection.estimate_count:
            return KeyMatch(KeyTarget.GROUP, group_selection)
    term_indices = _find_term_indices(selection, key)
    if not len(term_indices):
        groups = np.unique(selection.group_indices)[:_MAX_SUGGESTED_GROUPS].tolist()
        valid_keys = [*map(table.metadata.get_group_label, groups), *dict.fromkeys(selection.terms)]
        raise UnknownKeyError(format_unknown_name("group or term", key, valid_keys))
    return KeyMatch(KeyTarget.TERM, EstimateSelection(table, term_indices))


def _find_term_indices(selection: EstimateSelection, key: object) -> IntArray:
    """Return the table indices of the selected estimates whose term is `key`. There may be none."""
    is_match = match_term_name(key, selection.terms) if isinstance(key, str) else []
    return selection.indices.compress(is_match)
