"""Estimation of functions of a table's estimates, by the delta method or from bootstrap replicates."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import (
    InvalidInputError,
    emit_inference_warning,
    format_list,
)
from confint._src.derived.quantities import Quantity
from confint._src.intervals.instruments import WeakInstrumentInterval
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.inference_table import (
    InferenceTable,
    Linearization,
)
from confint._src.model.selection import EstimateSelection
from confint._src.postestimation.delta_method import (
    BOUNDARY_PROPORTION_REASON,
    WALD_APPROXIMATION,
    DeltaMethodSpec,
    depends_on_boundary_proportion,
    get_function_name,
)
from confint._src.postestimation.term_resolution import TermResolver

# The check for nonlinearity.
_MAX_PROBED_TERMS = 100
_PROBE_STEP_IN_STD_ERRORS = 2
_MAX_RELATIVE_LINEARIZATION_ERROR = 0.5

_NONLINEAR_QUANTITY = DiagnosticType(
    "nonlinear_quantity",
    Severity.WARNING,
    "The delta method is inaccurate for {terms}, which is far from linear within the estimates' intervals. Derive it "
    "from bootstrap(), or use transform().",
)


def _get_quantity_name(quantity: Any, position: int) -> str:
    """Return an expression's text or a function's name. Anonymous functions are named f, f1, f2, ... by position."""
    if isinstance(quantity, str):
        return quantity
    return get_function_name(quantity) or f"f{position or ''}"


def _assign_quantity_names(argument: Any) -> Mapping[Any, Any]:
    """Convert the argument of `derive()` to a nonempty mapping from name to expression or function."""
    if isinstance(argument, Mapping):
        definitions = argument
    else:
        sequence = argument if isinstance(argument, list | tuple) else [argument]
        definitions = {_get_quantity_name(quantity, position): quantity for position, quantity in enumerate(sequence)}
        if len(definitions) < len(sequence):
            raise InvalidInputError("derive() got two quantities that share one name. Pass a dict with distinct names.")
    if not definitions:
        raise InvalidInputError("derive() needs at least one quantity, such as 'a / b'.")
    return definitions


def derive_quantities(selection: EstimateSelection, argument: object, null: float | None) -> InferenceTable:
    """Estimate functions of the selected estimates, by the delta method or from their bootstrap replicates.

    Args:
        selection: The estimates that the functions may use.
        argument: An expression or a function, or a list or a dict of them.
        null: The value to test, or None for the default.
    """
    parent = selection.table
    definitions = _assign_quantity_names(argument)
    quantity_count = len(definitions)
    resolver = TermResolver(parent, selection.indices)
    quantities = [resolver.parse_quantity(definition) for definition in definitions.values()]
    indices_by_name, is_per_group = resolver.bind_names(quantities)
    with np.errstate(all="ignore"):
        estimate, jacobian = resolver.linearize_quantities(quantities, indices_by_name)
    keeps_groups = is_per_group or selection.group_index is not None
    groups = resolver.group_indices.repeat(quantity_count) if keeps_groups else None
    terms = list(map(str, definitions)) * (len(estimate) // quantity_count)
    is_linear = all(quantity.is_linear for quantity in quantities)

    # The default null of a contrast is zero. A ratio or a product has no default null.
    nonlinear_terms = frozenset(
        str(name) for name, quantity in zip(definitions, quantities, strict=True) if not quantity.is_linear
    )
    has_contrast = len(nonlinear_terms) < quantity_count and (
        parent.interval_options.null is not None or not is_per_group
    )
    derivation = DeltaMethodSpec(
        linearization=Linearization(parent, jacobian, is_linear=is_linear),
        title=f"Derived from: {parent.metadata.title}",
        terms=terms,
        group_indices=groups,
        interval_options=parent.interval_options._replace(
            null=parent.resolve_null("derive", null, 0.0 if has_contrast else None)
        ),
        has_explicit_null=null not in (None, 0),
        untested_terms=nonlinear_terms if null is None else frozenset(),
    )

    def evaluate_quantities(replicates: FloatArray) -> FloatArray:
        """Map each row of the parent's estimates to a row of derived estimates."""
        padded = np.c_[replicates, np.full(len(replicates), np.nan)]
        inputs = {name: padded[:, indices].ravel() for name, indices in indices_by_name.items()}
        return np.stack([quantity.compute_values(inputs) for quantity in quantities], axis=1).reshape(
            len(replicates), -1
        )

    bootstrap_table = derivation.build_bootstrap_table(evaluate_quantities)
    if bootstrap_table is not None:
        return bootstrap_table

    interval = derivation.build_wald_interval(estimate)
    uses_boundary_proportion = depends_on_boundary_proportion(parent, jacobian)
    has_zero_gradient = (abs(jacobian).sum(axis=1) == 0) & (not is_linear)
    interval = replace(
        interval, std_error=np.where(has_zero_gradient | uses_boundary_proportion, np.nan, interval.std_error)
    )

    notes = Diagnostics()
    nonlinear_indices = _find_nonlinear_estimates(
        quantities, *resolver.gather_values(indices_by_name), interval.std_error
    )
    if len(nonlinear_indices):
        names = format_list(dict.fromkeys(terms[index] for index in nonlinear_indices))
        diagnostic = _NONLINEAR_QUANTITY(terms=names)
        notes.add_diagnostic(diagnostic, [0] if groups is None else np.unique(groups[nonlinear_indices]))
        emit_inference_warning(format_diagnostic(diagnostic))
    if not parent.interval_result.interval.is_symmetric and not isinstance(interval, WeakInstrumentInterval):
        notes.add_diagnostic(WALD_APPROXIMATION(), [0] if groups is None else np.unique(groups))
    reason = (
        BOUNDARY_PROPORTION_REASON
        if uses_boundary_proportion.any()
        else "it is not finite at the estimates, or has no slope there"
    )
    return derivation.build_checked_table(interval, reason, notes)


def _find_nonlinear_estimates(
    quantities: list[Quantity],
    input_estimates: dict[str, FloatArray],
    input_errors: dict[str, FloatArray],
    std_errors: FloatArray,
) -> IntArray:
    """Return the indices of the derived estimates, in order of group and then quantity, that are far from linear."""
    errors_by_quantity = std_errors.reshape(-1, len(quantities)).T
    with np.errstate(all="ignore"):
        is_nonlinear = [
            _detect_nonlinearity(quantity, input_estimates, input_errors, std_error)
            for quantity, std_error in zip(quantities, errors_by_quantity, strict=True)
        ]
    return np.flatnonzero(np.transpose(is_nonlinear))


def _detect_nonlinearity(
    quantity: Quantity,
    input_estimates: dict[str, FloatArray],
    input_errors: dict[str, FloatArray],
    std_error: FloatArray,
) -> BoolArray:
    """Return, for each group, whether `quantity` is far from its tangent within two standard errors of one input.

    It is far if the linearization error exceeds both half of the linear change and the quantity's `std_error`.
    """
    is_nonlinear = np.zeros(len(std_error), bool)
    if quantity.is_linear:
        return is_nonlinear
    value, gradient = quantity.compute_values_and_gradients(input_estimates, input_errors)
    for name in itertools.islice(gradient, _MAX_PROBED_TERMS):
        step_size = _PROBE_STEP_IN_STD_ERRORS * np.nan_to_num(input_errors[name])
        for step in (step_size, -step_size):
            linear_change = gradient[name] * step
            perturbed_value = quantity.compute_values(input_estimates | {name: input_estimates[name] + step})
            linearization_error = np.abs(perturbed_value - value - linear_change)
            tolerance = np.maximum(_MAX_RELATIVE_LINEARIZATION_ERROR * np.abs(linear_change), std_error)
            is_nonlinear |= ~(linearization_error <= tolerance)  # NaN counts as nonlinear.
    return is_nonlinear & (std_error > 0)
