"""Dispatch of a covariance to its passes over the data: by row, by cluster, or per cluster dimension."""

from dataclasses import replace

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.blocks.block_source import as_random_access
from confint._src.covariance import absorbed, by_cluster, by_row
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import TRACE_SUM_COUNT, CovarianceOutput, SandwichSums, concatenate_group_sums
from confint._src.frame.dependence import DependenceStructure, OneWayClusters, SamplingUnits, as_cluster_codes
from confint._src.solvers.scores.selection import build_score_provider
from confint._src.solvers.solution import ModelSolution


def accumulate_sandwich_sums(
    solution: ModelSolution,
    spec: CovarianceSpec,
    dependence: SamplingUnits | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> list[SandwichSums]:
    """Accumulate the sums of whitened unit-length `contrasts`, (K, q, p), with the estimator of `spec`."""
    # Complete separation leaves no rows. A model-based estimator reads none, and works on a stored solution too.
    if not spec.estimator.is_model_based and not solution.design_matrix.group_sizes.any():
        return [build_identity_sums(solution, contrasts, output)]
    return spec.estimator.accumulate_sums(solution, spec, dependence, contrasts, output)


def build_identity_sums(solution: ModelSolution, contrasts: FloatArray, output: CovarianceOutput) -> SandwichSums:
    """Build the sums of unit `contrasts`, (K, q, p), for a whitened meat that is the identity."""
    group_count, contrast_count, _ = contrasts.shape
    shape = (group_count, contrast_count)
    zeros = np.zeros(shape)
    forms_shape = (group_count, 3, contrast_count, contrast_count)
    return SandwichSums(
        meat=np.ones(shape) if output is CovarianceOutput.VARIANCES else contrasts @ contrasts.swapaxes(1, 2),
        satterthwaite_sums=np.zeros((group_count, TRACE_SUM_COUNT, contrast_count)),
        off_diagonal_sum=zeros,
        unit_leverage_share=zeros,
        unit_counts=solution.n,
        quadratic_forms=np.zeros(forms_shape) if output is CovarianceOutput.QUADRATIC_FORMS else None,
    )


def accumulate_partition_sums(
    solution: ModelSolution,
    spec: CovarianceSpec,
    dependence: SamplingUnits | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> list[SandwichSums]:
    """Accumulate the sums over independent units: once, or for each cluster dimension and intersection."""
    if not isinstance(dependence, DependenceStructure):
        return [_accumulate_partition(solution, spec, dependence, contrasts, output)]
    rows = as_random_access(solution.design_matrix)
    row_count = rows.group_sizes.sum()
    can_use_row_pass = not rows.has_counts
    partition_sums = []
    for partition in dependence.generate_partitions(rows.builder.size, rows.row_indices, rows.group_codes):
        partition_spec = spec if partition.is_one_way else replace(spec, df=np.inf)  # an intersection has no df
        cluster_codes = None if can_use_row_pass and partition.cluster_count == row_count else partition.cluster_codes
        sums = _accumulate_partition(solution, partition_spec, cluster_codes, contrasts, output)
        partition_sums.append(replace(sums, sign=partition.sign, is_one_way=partition.is_one_way))
    return partition_sums


def _accumulate_partition(
    solution: ModelSolution,
    spec: CovarianceSpec,
    clusters: OneWayClusters | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> SandwichSums:
    """Accumulate the sums over one set of independent units: `clusters`, or the rows if that is None."""
    if solution.fixed_effects is not None and (spec.leverage_exponent or spec.needs_traces):
        group_sums = [
            _accumulate_absorbed_group(
                solution.select_group(group_index), spec, as_cluster_codes(clusters), group_contrasts, output
            )
            for group_index, group_contrasts in enumerate(contrasts[:, None])
        ]
        return concatenate_group_sums(group_sums)
    sums = _dispatch_pass(solution, spec, clusters, contrasts, output)
    return add_hidden_unit_leverage(sums, solution, clusters, contrasts)


def add_hidden_unit_leverage(
    sums: SandwichSums, solution: ModelSolution, clusters: OneWayClusters | None, contrasts: FloatArray
) -> SandwichSums:
    """Add to `sums` the fraction of each contrast that one unit determines once the absorbed effects are counted."""
    if solution.fixed_effects is None:
        return sums
    projections = absorbed.find_single_unit_directions(solution, as_cluster_codes(clusters))
    fractions = contrasts @ projections @ contrasts.swapaxes(1, 2)
    sums.unit_leverage_share = sums.unit_leverage_share + fractions.diagonal(axis1=1, axis2=2)
    if sums.quadratic_forms is not None:
        sums.quadratic_forms[:, 2] += fractions
    return sums


def _dispatch_pass(
    solution: ModelSolution,
    spec: CovarianceSpec,
    clusters: OneWayClusters | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> SandwichSums:
    """Run the row pass for independent rows with rank-one Hessians, and the cluster pass otherwise."""
    if clusters is None and build_score_provider(solution).has_rank_one_hessians:
        return by_row.accumulate_row_sums(solution, spec, contrasts, output)
    return by_cluster.accumulate_cluster_sums(solution, spec, contrasts, output, clusters)


def _accumulate_absorbed_group(
    solution: ModelSolution,
    spec: CovarianceSpec,
    clusters: IntArray | None,
    contrasts: FloatArray,
    output: CovarianceOutput,
) -> SandwichSums:
    """Accumulate the sums of a single group, accounting for the leverage of its absorbed factors."""
    if not solution.design_matrix.group_sizes.any():
        return accumulate_sandwich_sums(solution, spec, None, contrasts, output)[0]
    plan = absorbed.FixedEffectLeveragePlan.from_solution(solution, spec, clusters)
    if plan.is_exact:
        dummy_solution, padded_contrasts = plan.expand_to_dummies(contrasts)
        return _dispatch_pass(dummy_solution, spec, clusters, padded_contrasts, output)
    sums = replace(_dispatch_pass(solution, spec, clusters, contrasts, output), has_approximate_leverage=True)
    # The rows' leverage under one factor is exact.
    if (clusters is not None or len(plan.non_nested_factors) > 1) and not plan.rules_out_high_leverage(contrasts, sums):
        sums = add_hidden_unit_leverage(sums, solution, clusters, contrasts)
    if clusters is not None:
        absorbed_fraction = contrasts @ plan.compute_absorbed_variance_form() @ contrasts.swapaxes(1, 2)
        sums.absorbed_variance_fraction = (
            absorbed_fraction.diagonal(axis1=1, axis2=2) if output is CovarianceOutput.VARIANCES else absorbed_fraction
        )
    return sums
