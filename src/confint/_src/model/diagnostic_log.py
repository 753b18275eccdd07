"""The diagnostics of a result, by group. Groups with equal records share one note."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from confint._src.base.arrays import BoolArray, IntArray
from confint._src.base.diagnostics import Diagnostic, DiagnosticType, Severity
from confint._src.base.errors import format_list, format_value

_MAX_NOTE_COUNT = 20
_MAX_LABELS_PER_NOTE = 5

_MORE_NOTES = DiagnosticType(
    "more_notes", Severity.NOTE, "{count:,} more notes are on single groups: see result[group].notes."
)


@dataclass
class Diagnostics:
    """A collection of diagnostics.

    Attributes:
        entries: For each diagnostic, the indices of the groups that it applies to.
        is_general: Whether they apply to the whole result instead of particular groups.
    """

    entries: dict[Diagnostic, list[int]] = field(default_factory=dict)
    is_general: bool = False

    def add_diagnostic(self, diagnostic: Diagnostic, groups: IntArray | Sequence[int]) -> None:
        """Record `diagnostic` for `groups`, unless there are none."""
        if len(groups):
            self.entries.setdefault(diagnostic, []).extend(np.asarray(groups).tolist())

    def add_term_diagnostics(
        self, diagnostic: Diagnostic, flags: BoolArray, names: list[str], groups: IntArray, *, is_local: bool = False
    ) -> None:
        """Add one note for each distinct set of flagged terms.

        Args:
            diagnostic: The record, which lacks only the value `terms`.
            flags: A mask of shape (K, p), for K groups and p terms.
            names: The p term names.
            groups: The K group indices.
            is_local: Whether the note concerns only those terms, so that `select_terms` may omit it.
        """
        if not np.count_nonzero(flags):
            return
        affected_rows = np.flatnonzero(flags.any(axis=1))
        # Rows sort far faster as byte strings.
        packed = np.ascontiguousarray(np.packbits(flags[affected_rows], axis=1))
        byte_strings = packed.view(f"S{packed.shape[1]}")
        _, first_rows, pattern_codes = np.unique(byte_strings, return_index=True, return_inverse=True)
        for code, pattern in enumerate(flags[affected_rows[first_rows]]):
            flagged_names = tuple(itertools.compress(names, pattern))
            record = diagnostic.with_values(terms=format_list(flagged_names))
            if is_local:
                record = record.with_values(local_terms=flagged_names)
            self.add_diagnostic(record, groups[affected_rows[pattern_codes.ravel() == code]])

    def select_terms(self, names: Iterable[str]) -> "Diagnostics":
        """Omit the local notes that concern none of `names`. The others are no longer local."""
        selected = Diagnostics(is_general=self.is_general)
        name_set: set[str] | None = None
        for diagnostic, groups in self.entries.items():
            values = dict(diagnostic.values)
            local_terms = values.pop("local_terms", None)
            if isinstance(local_terms, tuple):
                name_set = set(names) if name_set is None else name_set
                if name_set.isdisjoint(local_terms):
                    continue
            selected.add_diagnostic(diagnostic._replace(values=tuple(values.items())), groups)
        return selected

    def copy(self) -> "Diagnostics":
        """Return an independent copy."""
        return Diagnostics({key: list(groups) for key, groups in self.entries.items()}, self.is_general)

    def select_groups(self, groups: IntArray) -> "Diagnostics":
        """Return the notes that apply to `groups`."""
        selected_groups = set(groups.tolist())
        entries = {}
        for key, entry_groups in self.entries.items():
            retained_groups = [group for group in entry_groups if self.is_general or group in selected_groups]
            if retained_groups:
                entries[key] = retained_groups
        return Diagnostics(entries, self.is_general)

    def list_notes(
        self, get_label: Callable[[int], object] | None, selected_group: int | None = None
    ) -> list[Diagnostic]:
        """List the diagnostics to report, warnings first.

        Args:
            get_label: Maps a group index to its label. If it is given and no group is selected, each message is
                prefixed with the labels of its groups.
            selected_group: The only group to report on, or None for all.
        """
        notes = []
        for diagnostic, groups in sorted(self.entries.items(), key=lambda entry: not entry[0].is_warning):
            if not self.is_general and get_label is not None and selected_group is None:
                notes.append(diagnostic.embed_in("{groups}: {message}", groups=_format_groups(groups, get_label)))
            elif self.is_general or selected_group is None or selected_group in groups:
                notes.append(diagnostic)
        if len(notes) > _MAX_NOTE_COUNT:
            return [*notes[:_MAX_NOTE_COUNT], _MORE_NOTES(count=len(notes) - _MAX_NOTE_COUNT)]
        return notes


def _format_groups(groups: list[int], get_label: Callable[[int], object]) -> str:
    """Format the labels of the first few `groups`."""
    noun = "Groups" if len(groups) > 1 else "Group"
    labels = ", ".join(format_value(get_label(group)) for group in groups[:_MAX_LABELS_PER_NOTE])
    omitted_count = len(groups) - _MAX_LABELS_PER_NOTE
    return f"{noun} {labels} and {omitted_count:,} more" if omitted_count > 0 else f"{noun} {labels}"
