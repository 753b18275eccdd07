"""Comparison of each group with a reference group."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.errors import (
    InvalidInputError,
    NotEstimableError,
    UnsupportedOptionError,
    format_unknown_name,
    format_value,
    validate_choice,
)
from confint._src.intervals.base import IntervalMethod
from confint._src.intervals.mover import MoverInterval, compute_odds
from confint._src.intervals.transformed import TransformedInterval
from confint._src.model.inference_table import InferenceTable, Linearization
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.delta_method import DeltaMethodSpec, build_sparse_jacobian


class _ComparisonKind(NamedTuple):
    """A way to compare an estimate a with its reference b.

    Attributes:
        title: The start of the result's title.
        compare: Computes the comparison from a and b.
        link: The function h for which the comparison is h(a) - h(b), or for a ratio exp(h(a) - h(b)).
        link_derivative: The derivative of h.
        is_ratio: Whether the comparison is a ratio.
    """

    title: str
    compare: Callable[[FloatArray, FloatArray], FloatArray]
    link: Callable[[FloatArray], FloatArray]
    link_derivative: Callable[[FloatArray], FloatArray]
    is_ratio: bool


_COMPARISON_KINDS = {
    "difference": _ComparisonKind(
        title="Difference from", compare=np.subtract, link=np.positive, link_derivative=np.ones_like, is_ratio=False
    ),
    "ratio": _ComparisonKind(
        title="Ratio to",
        compare=np.divide,
        link=lambda value: np.log(np.abs(value)),
        link_derivative=np.reciprocal,
        is_ratio=True,
    ),
    "odds-ratio": _ComparisonKind(
        title="Odds ratio to",
        compare=lambda a, b: compute_odds(a) / compute_odds(b),
        link=lambda value: np.log(compute_odds(value)),
        link_derivative=lambda value: 1 / (value * (1 - value)),
        is_ratio=True,
    ),
}


class _ComparisonPairs(NamedTuple):
    """The indices of the estimates to compare, the index of each one's reference, and the reference group's label."""

    compared_indices: IntArray
    reference_indices: IntArray
    reference_label: Any


def compare_groups(selection: EstimateSelection, kind: str, reference: object, null: float | None) -> InferenceTable:
    """Compare each estimate a with the reference group's estimate b, as a - b, a / b or odds(a) / odds(b).

    A bootstrap parent gives bootstrap intervals. Symmetric intervals give Wald intervals, on the log scale for ratios.
    Others are combined by the method of variance estimates recovery (MOVER; Zou and Donner 2008).

    Args:
        selection: The estimates to compare, including those of the reference group.
        kind: "difference", "ratio" or "odds-ratio".
        reference: The reference group's label, a mapping from `by` column to label, or None for the first group.
        null: The value to test, or None for no effect.
    """
    if isinstance(kind, str):
        kind = kind.replace("_", "-").replace(" ", "-")
    kind = validate_choice("kind", kind, _COMPARISON_KINDS)
    comparison = _COMPARISON_KINDS[kind]
    parent = selection.table
    compared_indices, reference_indices, reference_label = _pair_estimates(parent, selection.indices, reference)
    pair_count = len(compared_indices)
    a = parent.columns.estimate[compared_indices]
    b = parent.columns.estimate[reference_indices]
    if kind == "odds-ratio":
        _validate_proportions(np.r_[a, b])
    no_effect = 1.0 if comparison.is_ratio else 0.0
    null = parent.resolve_null("compare", null, no_effect)
    assert null is not None
    if comparison.is_ratio and null <= 0:
        raise InvalidInputError(f"null={null:g} must be positive with kind={kind!r}. Equal groups have a ratio of 1.")

    def compare_replicates(replicates: FloatArray) -> FloatArray:
        """Map each row of the parent's estimates to a row of comparisons."""
        return comparison.compare(replicates[:, compared_indices], replicates[:, reference_indices])

    def build_derivation(factor: FloatArray | float, is_linear: bool) -> DeltaMethodSpec:
        """Specify the comparisons, with `factor` times the Jacobian of link(a) - link(b)."""
        assert parent.terms is not None
        derivatives = np.r_[factor * comparison.link_derivative(a), -factor * comparison.link_derivative(b)]
        row_indices = np.tile(np.arange(pair_count), 2)
        column_indices = np.r_[compared_indices, reference_indices]
        jacobian = build_sparse_jacobian(
            derivatives, row_indices, column_indices, (pair_count, len(parent.group_indices))
        )
        return DeltaMethodSpec(
            linearization=Linearization(parent, jacobian, is_linear=is_linear),
            title=f"{comparison.title} {format_value(reference_label)}: {parent.metadata.title}",
            terms=[parent.terms[index] for index in compared_indices.tolist()],
            group_indices=parent.group_indices[compared_indices],
            interval_options=parent.interval_options._replace(null=null),
            is_ratio=comparison.is_ratio,
            has_explicit_null=null != no_effect,
        )

    with np.errstate(all="ignore"):
        estimate = comparison.compare(a, b)
        inverse_link_derivative = estimate if comparison.is_ratio else 1.0
        derivation = build_derivation(inverse_link_derivative, is_linear=not comparison.is_ratio)
        bootstrap_table = derivation.build_bootstrap_table(compare_replicates)
        if bootstrap_table is not None:
            return bootstrap_table
        group_interval = parent.interval_result.interval
        link_estimate = comparison.link(a) - comparison.link(b)
        if comparison.is_ratio:
            link_estimate = np.where(estimate > 0, link_estimate, np.nan)
        link_interval = build_derivation(1.0, is_linear=True).build_wald_interval(link_estimate, is_two_sample=True)
        std_error = link_interval.std_error * inverse_link_derivative
        interval: IntervalMethod
        if group_interval.is_symmetric and comparison.is_ratio:
            interval = TransformedInterval(
                estimate=estimate,
                std_error=std_error,
                df=link_interval.df,
                inner=link_interval,
                function=np.exp,
                null=np.log(null),
                is_increasing=True,
                description_suffix=", on the log scale",
            )
        elif group_interval.is_symmetric:
            interval = link_interval
        elif group_interval.is_serializable:
            interval = MoverInterval(
                estimate=np.where(a * b < 0, np.nan, np.abs(estimate)) if comparison.is_ratio else estimate,
                std_error=std_error,
                df=np.full(pair_count, np.nan),
                first=replace(group_interval.select_estimates(compared_indices), estimate=a),
                second=replace(group_interval.select_estimates(reference_indices), estimate=b),
                correlation=_compute_pair_correlations(parent, compared_indices, reference_indices),
                kind=kind,
            )
        else:
            raise UnsupportedOptionError(
                "compare() does not support profile or transformed intervals. Call it before "
                "confint(method='profile') or transform()."
            )
    if comparison.is_ratio:
        return derivation.build_checked_table(interval, "a ratio needs two estimates of one sign that are not zero")
    return derivation.build_checked_table(interval, "it has no standard error")


def _validate_proportions(estimates: FloatArray) -> None:
    """Raise `UnsupportedOptionError` if one of the `estimates` is outside [0, 1]."""
    invalid_values = estimates[(estimates < 0) | (estimates > 1)]
    if invalid_values.size:
        raise UnsupportedOptionError(
            f"kind='odds-ratio' compares proportions, and the estimate {invalid_values[0]:g} is outside [0, 1]. "
            "Use kind='ratio'."
        )


def _pair_estimates(parent: InferenceTable, estimate_indices: IntArray, reference: Any) -> _ComparisonPairs:
    """Pair each estimate with the reference estimate of the same term and the same labels in the other `by` columns."""
    group_labels = parent.metadata.group_labels
    groups = parent.group_indices[estimate_indices].tolist()
    if len(set(groups)) < 2:
        raise UnsupportedOptionError(
            "compare() needs two groups or more, from by=. To compare terms, use derive('a - b')."
        )
    assert parent.terms is not None
    if isinstance(reference, Mapping):
        compared_columns = [validate_choice("reference", name, group_labels) for name in reference]
        reference = tuple(reference.values())
    elif parent.submodel_count > 1 and np.ptp(parent.group_indices[estimate_indices] // parent.submodel_count):
        # The last column identifies the quantile. Quantiles are compared with each other only within one group of rows.
        compared_columns = list(group_labels)[:-1]
    else:
        compared_columns = list(group_labels)
    labels = [tuple(group_labels[name][group] for name in compared_columns) for group in groups]
    if reference is None:
        reference_label = labels[int(np.argmin(groups))]
    else:
        reference_label = _resolve_reference_label(reference, labels, compared_columns)

    stratum_columns = [values for name, values in group_labels.items() if name not in compared_columns]
    match_keys = {
        index: (parent.terms[index], *(values[group] for values in stratum_columns))
        for index, group in zip(estimate_indices.tolist(), groups, strict=True)
    }
    reference_by_key = {
        key: index for (index, key), label in zip(match_keys.items(), labels, strict=True) if label == reference_label
    }
    display_label = reference_label[0] if len(reference_label) == 1 else reference_label
    if np.isnan(parent.columns.estimate[list(reference_by_key.values())]).all():
        raise NotEstimableError(
            f"The reference group {format_value(display_label)} has no estimate. Name another with reference=."
        )
    parent.check_comparable(estimate_indices)
    pairs = np.array(
        [
            (index, reference_by_key[key])
            for index, key in match_keys.items()
            if reference_by_key.get(key, index) != index
        ]
    )
    if not len(pairs):
        raise NotEstimableError(
            f"No other group has a term of {format_value(display_label)}, so there is nothing to compare."
        )
    return _ComparisonPairs(compared_indices=pairs[:, 0], reference_indices=pairs[:, 1], reference_label=display_label)


def _resolve_reference_label(reference: Any, labels: list[tuple[Any, ...]], columns: list[str]) -> tuple[Any, ...]:
    """Return the element of `labels` that equals `reference`, either directly or when converted to strings."""
    requested_label = reference if isinstance(reference, tuple) else (reference,)
    labels_by_key = {tuple(map(str, label)): label for label in labels} | {label: label for label in labels}
    is_hashable = all(isinstance(component, Hashable) for component in requested_label)
    if columns and is_hashable and requested_label in labels_by_key:
        return labels_by_key[requested_label]
    valid_labels = dict.fromkeys(label[0] if len(label) == 1 else label for label in labels)
    hint = " To compare within the other columns, pass reference={column: label}." if len(columns) > 1 else ""
    raise InvalidInputError(format_unknown_name("group", reference, valid_labels) + hint)


def _compute_pair_correlations(
    parent: InferenceTable, compared_indices: IntArray, reference_indices: IntArray
) -> FloatArray:
    """Compute the correlation of each estimate with its reference. It is 0 without shared clusters or rows."""
    model = parent.root.model
    row_groups = parent.group_indices // parent.submodel_count
    pair_count = len(compared_indices)
    if (
        model is not None
        and not model.has_shared_clusters
        and (row_groups[compared_indices] != row_groups[reference_indices]).all()
    ):
        return np.zeros(pair_count)
    estimate_indices, positions = np.unique(np.r_[compared_indices, reference_indices], return_inverse=True)
    return parent.compute_correlations(estimate_indices)[positions[:pair_count], positions[pair_count:]]
