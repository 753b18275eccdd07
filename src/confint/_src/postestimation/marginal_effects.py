"""The average marginal effects of a fit."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.diagnostics import DiagnosticType, Severity, format_diagnostic
from confint._src.base.errors import NotEstimableError, UnsupportedOptionError, format_list
from confint._src.derived.averaging import AverageEffects, SamplingPartition, compute_average_effects
from confint._src.derived.changes import build_column_change, find_discontinuous_predictors
from confint._src.formula.expressions import get_variable_names
from confint._src.formula.parser import parse_column_or_expression
from confint._src.frame.dependence import DependenceStructure, as_cluster_codes
from confint._src.losses.capabilities import CurvatureType
from confint._src.model.comparability import find_noncomparable_effects
from confint._src.model.diagnostic_log import Diagnostics
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import InferenceTable, Linearization
from confint._src.model.regression_function import build_regression_function
from confint._src.postestimation.delta_method import DeltaMethodSpec

_EFFECTS_UNDER_SEPARATION = DiagnosticType(
    "effects_under_separation", Severity.WARNING, "The fit has separation, so its marginal effects have no interval."
)
_BINARY_EFFECT = DiagnosticType(
    "binary_effect", Severity.NOTE, "For {predictors}, the effect is the difference between 1 and 0."
)
_EFFECT_OMITS_STEPS = DiagnosticType(
    "effect_omits_steps", Severity.NOTE, "The effect of {predictors} leaves out the steps and categories made from it."
)
_EFFECT_AT_FIXED_OFFSET = DiagnosticType(
    "effect_at_fixed_offset", Severity.NOTE, "The effect of {predictors} holds the offset or exposure fixed."
)
_PARTLY_ABSORBED_EFFECT = DiagnosticType(
    "partly_absorbed_effect", Severity.NOTE, "The absorbed effects include a part of the effect of {predictors}."
)


class _GroupMarginalEffects(NamedTuple):
    """The index of one group, the names of its marginal effects, and their estimates and Jacobian."""

    group_index: int
    names: list[str]
    average_effects: AverageEffects


def _build_shared_samplings(model: FittedModel) -> list[SamplingPartition]:
    """Describe the units of which the predictors are a sample, for each partition that the groups share.

    The list is empty under any covariance but the default, because those treat the predictors as fixed.
    """
    if not model.covariance_spec.estimator.is_default:
        return []
    row_count = model.n.sum() / model.submodel_count
    has_submodels = model.submodel_count > 1
    samplings = []
    for cluster_codes, cluster_count, sign, is_one_way in model.partitions:
        if cluster_count == row_count:  # One cluster per row is equivalent to no clusters, which is faster.
            samplings.append(SamplingPartition(None, has_submodels, sign, is_one_way))
        else:
            samplings.append(
                SamplingPartition(as_cluster_codes(cluster_codes), model.has_dependent_groups, sign, is_one_way)
            )
    return samplings or [SamplingPartition(None, has_submodels)]


def _build_group_samplings(model: FittedModel) -> list[SamplingPartition]:
    """Describe each group's separate sampling units, if they differ: its time blocks consist of its periods only."""
    frame = model.require_rows("marginal_effects()")
    dependence = model.dependence
    if (
        not model.covariance_spec.estimator.is_default
        or model.covariance_spec.time_name is None
        or frame.groups is None
    ):
        return []
    assert isinstance(dependence, DependenceStructure)
    partitions = dependence.generate_partitions(frame.size, frame.row_indices, frame.groups.codes)
    return [
        SamplingPartition(as_cluster_codes(cluster_codes), model.submodel_count > 1, sign, is_one_way)
        for cluster_codes, _, sign, is_one_way in partitions
    ]


def _add_covariate_variance(
    linearization: Linearization,
    row_groups: IntArray,
    group_averages: Sequence[AverageEffects],
    samplings: list[SamplingPartition],
    shared_count: int,
) -> Linearization:
    """Add the variance from sampling the predictors to `linearization`.

    Args:
        linearization: The Jacobian of the marginal effects in the coefficients.
        row_groups: For each marginal effect, the index of its group of rows.
        group_averages: The marginal effects of each group.
        samplings: The sampling units under each partition.
        shared_count: The number of leading `samplings` that all groups share. Any others are specific to each group.
    """
    from confint._src.model.covariate_variance import CovariateSamplingVariance, InfluenceGramFactors

    if not any(variation.has_variation for averages in group_averages for variation in averages.partition_influences):
        return linearization
    grams = [
        InfluenceGramFactors.from_influences(
            sampling, [averages.partition_influences[index] for averages in group_averages]
        )
        for index, sampling in enumerate(samplings)
    ]
    all_shared = shared_count == len(samplings)
    one_way_indices = [
        index
        for index, sampling in enumerate(samplings)
        if sampling.is_one_way and (index >= shared_count or all_shared)
    ]
    unit_counts = [
        min(averages.partition_influences[index].unit_count for index in one_way_indices) for averages in group_averages
    ]
    group_grams = grams[shared_count:]
    covariate_variance = CovariateSamplingVariance(
        grams[:shared_count], CovariateSamplingVariance(group_grams) if group_grams else None, row_groups
    )
    effect_counts = [len(averages.estimates) for averages in group_averages]
    return linearization._replace(
        covariate_variance=covariate_variance, covariate_df=np.repeat(unit_counts, effect_counts) - 1.0
    )


def _compute_group_effects(
    model: FittedModel, groups: IntArray, samplings: list[SamplingPartition], notes: Diagnostics
) -> Iterator[_GroupMarginalEffects]:
    """Yield the average marginal effects of each of `groups`, in batch order, and add diagnostics to `notes`."""
    assert model.predictors is not None
    frame = model.require_rows("marginal_effects()")
    get_column_change = functools.cache(functools.partial(build_column_change, frame))
    requested_groups = set(groups.tolist())
    offset_expressions = filter(None, model.predictors.offsets.values())
    offset_columns = {
        name
        for text in offset_expressions
        for name in get_variable_names(parse_column_or_expression(text, frame.columns).node)
    }
    for members, design, solution, _ in model.batches:
        member_indices = {group: index for index, group in enumerate(members.tolist()) if group in requested_groups}
        if not member_indices:
            continue
        if samplings:
            solution = solution.with_curvature(
                CurvatureType.OBSERVED
            )  # Under CR0, the scores are those of the loss itself.
        regression_function = build_regression_function(solution)
        row_effects = regression_function.build_row_effects(design, frame)
        changes = regression_function.list_changes(design, frame, model.predictors.numeric_columns, get_column_change)
        names = [name for change in changes for name in change.names]
        if not names:
            raise NotEstimableError("The model has no predictor that varies, so it has no marginal effects.")

        batch_groups = list(member_indices)
        binary_predictors = [change.subject for change in changes if change.names == [change.subject] and change.values]
        if binary_predictors:
            notes.add_diagnostic(_BINARY_EFFECT(predictors=format_list(binary_predictors)), batch_groups)
        step_predictors = find_discontinuous_predictors(design, changes)
        if step_predictors:
            diagnostic = _EFFECT_OMITS_STEPS(predictors=format_list(step_predictors))
            notes.add_diagnostic(diagnostic, batch_groups)
        offset_predictors = [change.subject for change in changes if change.subject in offset_columns]
        if offset_predictors:
            notes.add_diagnostic(_EFFECT_AT_FIXED_OFFSET(predictors=format_list(offset_predictors)), batch_groups)

        for group, member_index in member_indices.items():
            if solution.separation_limits is not None and solution.separation_limits[member_index].any():
                if len(groups) == 1:
                    remedy = "Pool or remove the levels and terms that its notes name."
                    raise NotEstimableError(f"{format_diagnostic(_EFFECTS_UNDER_SEPARATION())} {remedy}")
                notes.add_diagnostic(_EFFECTS_UNDER_SEPARATION(), [group])
                averages = AverageEffects.build_missing_effects(len(names), solution.coefficient_count, len(samplings))
            else:
                group_effects = replace(row_effects, solution=solution.select_group(member_index))
                averages = compute_average_effects(group_effects, changes, samplings)
                absorbed_names = [
                    name
                    for change in changes
                    if group_effects.is_effect_absorbed(change.subject)
                    for name in change.names
                ]
                if absorbed_names:
                    notes.add_diagnostic(_PARTLY_ABSORBED_EFFECT(predictors=format_list(absorbed_names)), [group])
                has_only_steps = np.isin(names, step_predictors) & ~averages.jacobian.any(axis=1)
                averages.jacobian[np.isin(names, absorbed_names) | has_only_steps] = np.nan
            yield _GroupMarginalEffects(group_index=group, names=names, average_effects=averages)


def compute_marginal_effects(base: InferenceTable, estimate_indices: IntArray, null: float | None) -> InferenceTable:
    """Compute the average marginal effects of the groups that `estimate_indices` belong to, by the delta method.

    Under the default covariance, the standard errors include the variance from sampling the predictors.
    """
    from scipy import sparse

    null = base.resolve_null("marginal_effects", null, 0.0)
    model = base.require_model("marginal_effects()").load_into_memory("marginal_effects()")
    if model.predictors is None:
        raise UnsupportedOptionError(
            "marginal_effects() is for regressions. A user-defined loss or distribution defines no prediction."
        )
    has_absorbed_effects = model.batches[0].solution.fixed_effects is not None
    model.loss.response_model.require_marginal_effects(has_absorbed_effects)
    solved_groups = np.setdiff1d(
        base.group_indices[estimate_indices], np.array(list(base.interval_result.failures), np.int64)
    )
    group_offsets = model.coefficient_table.group_offsets
    shared_samplings = _build_shared_samplings(model)
    samplings = shared_samplings + _build_group_samplings(model)
    notes = Diagnostics()
    with np.errstate(all="ignore"):
        records = sorted(
            _compute_group_effects(model, solved_groups, samplings, notes), key=lambda record: record.group_index
        )
    if not records:
        raise NotEstimableError("This group has no fit, so it has no marginal effects. See its notes.")
    group_averages = [record.average_effects for record in records]
    terms = [name for record in records for name in record.names]
    effect_groups = np.repeat([record.group_index for record in records], [len(record.names) for record in records])

    def embed_jacobian(group: int, jacobian: FloatArray) -> sparse.csr_array:
        """Shift a group's Jacobian to that group's columns among the coefficients of all groups."""
        block = sparse.csr_array(jacobian)
        return sparse.csr_array(
            (block.data, block.indices + group_offsets[group], block.indptr), (len(jacobian), group_offsets[-1])
        )

    jacobian_blocks = [embed_jacobian(record.group_index, record.average_effects.jacobian) for record in records]
    linearization = Linearization(base, sparse.vstack(jacobian_blocks, format="csr"), is_linear=False)
    linearization = _add_covariate_variance(
        linearization, effect_groups // model.submodel_count, group_averages, samplings, len(shared_samplings)
    )
    derivation = DeltaMethodSpec(
        linearization=linearization,
        title=f"Average marginal effects: {base.metadata.title}",
        terms=terms,
        group_indices=effect_groups,
        interval_options=base.interval_options._replace(null=null),
        has_explicit_null=null != 0,
        noncomparable_terms=find_noncomparable_effects([batch.design for batch in model.batches], set(terms)),
    )
    estimates = np.concatenate(
        [
            np.where(np.isfinite(averages.jacobian).all(axis=1), averages.estimates, np.nan)
            for averages in group_averages
        ]
    )
    interval = derivation.build_wald_interval(
        estimates, ", including the sampling of the predictors" if samplings else ""
    )
    return derivation.build_checked_table(
        interval,
        "its slope is not finite in some row, or it is collinear with other terms, absorbed or made of steps",
        notes,
    )
