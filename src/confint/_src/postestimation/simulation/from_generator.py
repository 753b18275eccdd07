"""Simulation of estimators on data from a user-defined data-generating process."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import (
    InferenceError,
    InferenceWarning,
    InvalidInputError,
    NotEstimableError,
    format_list,
    format_value,
)
from confint._src.base.progress import iterate_with_progress
from confint._src.base.warning_filters import ignore_warnings
from confint._src.columns.vectors import is_library_instance
from confint._src.model.term_lookup import match_term_name
from confint._src.postestimation.refitting import FIELD_COUNT
from confint._src.postestimation.simulation.study import SimulationStudy, report_failed_replications
from confint._src.resampling.batching import check_resampling_size

EstimateKey = tuple[Any, ...]  # an estimate's group labels, followed by its term

MAX_INITIAL_FAILURES = 200  # an estimator with no success up to this replication index stops the simulation


class _Reference(NamedTuple):
    """An estimator's first successful result, and the keys of its estimates that `truth` refers to."""

    result: Any
    target_keys: list[EstimateKey]


def simulate_estimators(
    estimator: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]],
    draw: Callable[[np.random.Generator], Any],
    truth: Any,
    replication_count: int,
    seed: int,
    *,
    result_type: type[Any],
) -> SimulationStudy:
    """Apply each estimator to `replication_count` data sets from `draw`.

    Args:
        estimator: A function of the data, or several by name.
        draw: Generates the data of one replication.
        truth: The public argument, not yet validated.
        replication_count: The number of replications.
        seed: The result of `derive_seed`.
        result_type: The class of the results that an estimator must return.
    """
    estimators = dict(estimator) if isinstance(estimator, Mapping) else {"": estimator}
    truth = truth.to_dict() if is_library_instance(truth, "pandas", "Series") else truth
    true_values = _validate_true_values(truth)
    check_resampling_size("universes", replication_count, len(true_values) * len(estimators), 1)

    statistics = np.full((FIELD_COUNT, replication_count, len(estimators), len(true_values)), np.nan)
    first_error = None
    references: dict[str, _Reference] = {}
    for replication in iterate_with_progress(range(replication_count), replication_count):
        data = draw(np.random.default_rng([seed, replication]))
        for estimator_index, (name, function) in enumerate(estimators.items()):
            is_last_estimator = estimator_index == len(estimators) - 1
            try:
                with ignore_warnings(InferenceWarning):
                    result = function(data if is_last_estimator else copy.deepcopy(data))
            except InferenceError as error:
                first_error = first_error or str(error)
                if replication == MAX_INITIAL_FAILURES and name not in references:
                    raise NotEstimableError(
                        f"estimator failed in the first {MAX_INITIAL_FAILURES} replications. {first_error}"
                    ) from None
                continue
            if not isinstance(result, result_type):
                raise InvalidInputError(
                    f"estimator returned {type(result).__name__}, and must return a result of confint."
                )
            if name not in references:
                first_reference = next(iter(references.values()), None)
                target_keys = _select_target_keys(result, truth, len(true_values), first_reference)
                references[name] = _Reference(result, target_keys)
            statistics[:, replication, estimator_index] = _extract_statistics(
                result, references[name].target_keys, isinstance(truth, Mapping)
            )

    values = statistics.reshape(FIELD_COUNT, replication_count, -1)
    notes = report_failed_replications(values, first_error)
    first_result, target_keys = next(iter(references.values()))
    labels = {"estimator": [name for name in estimators for _ in target_keys]} if isinstance(estimator, Mapping) else {}
    is_scalar = np.ndim(first_result.estimate) == 0 and not labels
    for label_index, label_name in enumerate(first_result.labels):
        labels[label_name] = [key[label_index] for key in target_keys] * len(estimators)
    return SimulationStudy(
        title="Simulation",
        labels=labels,
        truth=np.tile(true_values, len(estimators)),
        values=values,
        is_scalar=is_scalar,
        frame_library="pandas",
        level=first_result.level,
        method="; ".join(dict.fromkeys(reference.result.method for reference in references.values())),
        n=first_result.n,
        notes=tuple(notes),
    )


def _validate_true_values(truth: Any) -> FloatArray:
    """Convert the `truth` argument to a nonempty vector of finite numbers, or raise InvalidInputError."""
    try:
        true_values = np.array(list(truth.values()) if isinstance(truth, Mapping) else truth, np.float64, ndmin=1)
    except (TypeError, ValueError):
        true_values = np.array([np.nan])
    if true_values.ndim > 1 or not len(true_values) or not np.isfinite(true_values).all():
        raise InvalidInputError(f"truth={format_value(truth)} must be a number, a list of numbers or a dict of them.")
    return true_values


def _get_estimate_keys(result: Any) -> list[EstimateKey]:
    """Get the key of each estimate in `result`."""
    return list(zip(*result.labels.values(), strict=True))


def _select_target_keys(result: Any, truth: Any, truth_count: int, reference: _Reference | None) -> list[EstimateKey]:
    """Select the keys of the estimates that `truth` refers to.

    Args:
        result: An estimator's first successful result.
        truth: The `truth` argument.
        truth_count: The number of values in `truth`.
        reference: The first estimator's result and target keys, if there is an earlier one. A list of true values
            follows that order, and `result` must then have the same terms.
    """
    keys = _get_estimate_keys(result)
    terms = [key[-1] for key in keys]
    if reference and reference.result.level != result.level:
        raise InvalidInputError(
            f"The estimators have the levels {reference.result.level:g} and {result.level:g}. "
            "Pass the same level= to each."
        )
    if isinstance(truth, Mapping):
        for name in truth:
            if sum(match_term_name(name, terms)) != 1:
                raise InvalidInputError(
                    f"truth names {format_value(name)}, which is not one of the terms ({format_list(terms)})."
                )
        return [keys[match_term_name(name, terms).index(True)] for name in truth]
    if truth_count != len(keys):
        raise InvalidInputError(
            f"truth has {truth_count} values for the terms {format_list(terms)}. Pass one for each, or a dict."
        )
    if reference and truth_count > 1 and set(keys) != set(reference.target_keys):
        raise InvalidInputError(
            f"The estimators have different terms ({format_list(terms)} in one). Pass truth as a dict."
        )
    return reference.target_keys if reference and truth_count > 1 else keys


def _extract_statistics(result: Any, target_keys: list[EstimateKey], match_by_name: bool) -> FloatArray:
    """Extract the estimate, standard error and confidence limits of each target, with shape (4, target count).

    A target that `result` lacks is NaN. Without `match_by_name`, all targets are NaN if `result` does not have
    exactly the expected terms, as when a replication lacks a factor level.
    """
    key_indices = {key: index for index, key in enumerate(_get_estimate_keys(result))}
    statistics = np.array([result.estimate, result.std_error, result.lower, result.upper]).reshape(FIELD_COUNT, -1)
    is_comparable = match_by_name or set(key_indices) == set(target_keys)
    # Index -1 selects the appended column of NaN.
    column_indices = [key_indices.get(key, -1) if is_comparable else -1 for key in target_keys]
    return np.asarray(np.column_stack([statistics, np.full(FIELD_COUNT, np.nan)])[:, column_indices])
