"""Resolution of the names in a quantity to the estimates of a table, and linearization in those estimates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    InvalidInputError,
    format_list,
    format_unknown_name,
    format_value,
)
from confint._src.base.lazy import cached_property
from confint._src.derived.quantities import CallableQuantity, ExpressionQuantity, Quantity
from confint._src.model.inference_table import (
    InferenceTable,
)
from confint._src.model.term_lookup import UnknownKeyError, match_term_name
from confint._src.postestimation.delta_method import build_sparse_jacobian


class NameBinding(NamedTuple):
    """The estimates that the names in some quantities refer to.

    Attributes:
        indices_by_name: The estimate indices of each name, with −1 where a group lacks the term.
        is_per_group: Whether each name has an index for each of K groups. Otherwise the quantities use only group
            labels, and each name has a single index.
    """

    indices_by_name: dict[str, IntArray]
    is_per_group: bool


@dataclass(frozen=True)
class TermResolver:
    """Resolves the names in an expression: term names and, if each group has one estimate, group labels.

    Attributes:
        table: The table of estimates.
        estimate_indices: The indices of the estimates that names may refer to.
    """

    table: InferenceTable
    estimate_indices: IntArray

    @cached_property
    def group_indices(self) -> IntArray:
        """The sorted indices of the K groups that the estimates belong to."""
        return np.unique(self.table.group_indices[self.estimate_indices])

    @cached_property
    def indices_by_term(self) -> dict[str, IntArray]:
        """For each term, its estimate index in each group, of shape (K,), with −1 where a group lacks it."""
        names = self.table.terms
        indices_by_term: dict[str, IntArray] = {}
        group_positions = np.searchsorted(self.group_indices, self.table.group_indices[self.estimate_indices])
        for estimate_index, group_position in zip(self.estimate_indices.tolist(), group_positions, strict=True):
            name = str(estimate_index) if names is None else names[estimate_index]
            if name not in indices_by_term:
                indices_by_term[name] = np.full(len(self.group_indices), -1)
            indices_by_term[name][group_position] = estimate_index
        return indices_by_term

    @cached_property
    def indices_by_label(self) -> dict[str, int]:
        """For each group label, the index of its estimate. Empty unless each group has exactly one estimate."""
        group_labels = self.table.metadata.group_labels
        if not group_labels or len(self.group_indices) < len(self.estimate_indices):
            return {}
        groups = self.table.group_indices[self.estimate_indices].tolist()
        names = (", ".join(str(values[group]) for values in group_labels.values()) for group in groups)
        return dict(zip(names, self.estimate_indices.tolist(), strict=True))

    @cached_property
    def valid_names(self) -> list[str]:
        """All valid names: the terms, then the group labels."""
        return [*self.indices_by_term, *self.indices_by_label]

    def resolve_name(self, name: str) -> str:
        """Return the valid name that matches `name`, or raise `UnknownKeyError`."""
        is_match = match_term_name(str(name), self.valid_names)
        if not any(is_match):
            message = format_unknown_name("term or group" if self.indices_by_label else "term", name, self.valid_names)
            if len(self.group_indices) > 1 and not self.indices_by_label:
                message += " To name groups, select a term first, as in fit['x'].derive('a - b')."
            raise UnknownKeyError(message)
        return self.valid_names[is_match.index(True)]

    def parse_quantity(self, quantity: Any) -> Quantity:
        """Convert an expression or a function to a `Quantity`."""
        if isinstance(quantity, str):
            return ExpressionQuantity.from_text(quantity, self.valid_names, self.resolve_name)
        if not callable(quantity):
            raise InvalidInputError(
                f"{format_value(quantity)} is neither an expression, such as 'a / b', nor a function."
            )
        return CallableQuantity(
            quantity,
            self.resolve_name,
            iteration_keys=list(self.indices_by_label if len(self.indices_by_label) > 1 else self.indices_by_term),
        )

    def bind_names(self, quantities: list[Quantity]) -> NameBinding:
        """Find the estimates that the names in `quantities` refer to.

        Raises:
            InvalidInputError: If a name that is used is both a term and a group label.
        """
        first_indices = {name: indices[0] for name, indices in self.indices_by_term.items()} | self.indices_by_label
        point = {name: float(self.table.columns.estimate[index]) for name, index in first_indices.items()}
        used_names = {name for quantity in quantities for name in quantity.find_referenced_names(point)}
        used_labels = {name: self.indices_by_label[name] for name in used_names & self.indices_by_label.keys()}
        ambiguous_names = used_labels.keys() & self.indices_by_term.keys()
        if ambiguous_names:
            raise InvalidInputError(
                f"{format_list(ambiguous_names)} names both a term and a group. Rename one of the two."
            )
        if used_labels:
            self.table.check_comparable(np.array(list(used_labels.values())))
        if self.indices_by_label and len(used_labels) == len(used_names):
            label_indices = {name: np.array([index]) for name, index in self.indices_by_label.items()}
            return NameBinding(label_indices, is_per_group=False)
        label_indices = {name: np.full(len(self.group_indices), index) for name, index in used_labels.items()}
        return NameBinding(self.indices_by_term | label_indices, is_per_group=True)

    def gather_values(
        self, indices_by_name: dict[str, IntArray]
    ) -> tuple[dict[str, FloatArray], dict[str, FloatArray]]:
        """Return the estimates and the standard errors of each name, with NaN for a group that lacks it."""
        # The index −1 selects the appended NaN.
        estimates = np.append(self.table.columns.estimate, np.nan)
        std_errors = np.append(self.table.columns.std_error, np.nan)
        estimates_by_name = {name: estimates[indices] for name, indices in indices_by_name.items()}
        std_errors_by_name = {name: std_errors[indices] for name, indices in indices_by_name.items()}
        return estimates_by_name, std_errors_by_name

    def linearize_quantities(
        self, quantities: list[Quantity], indices_by_name: dict[str, IntArray]
    ) -> tuple[FloatArray, Any]:
        """Compute the values of `quantities`, in order of group and then quantity, and their sparse Jacobian."""
        estimates, std_errors = self.gather_values(indices_by_name)
        quantity_values = []
        entries: list[tuple[Any, ...]] = [(np.zeros(0),) * 3]  # (derivatives, row indices, column indices)
        for quantity_index, quantity in enumerate(quantities):
            value, gradient = quantity.compute_values_and_gradients(estimates, std_errors)
            # 0 * x is NaN for an input x that is not finite.
            is_finite = np.isfinite(value + sum(0 * estimates[name] for name in gradient))
            quantity_values.append(np.where(is_finite, value, np.nan))
            rows = np.arange(len(value)) * len(quantities) + quantity_index
            entries += [(derivative, rows, indices_by_name[name].clip(0)) for name, derivative in gradient.items()]
        estimate = np.array(quantity_values).T.ravel()
        derivatives, row_indices, column_indices = map(np.concatenate, zip(*entries, strict=True))
        return estimate, build_sparse_jacobian(
            derivatives, row_indices, column_indices, (len(estimate), len(self.table.group_indices))
        )
