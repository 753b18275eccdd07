"""First-stage strength under a fit's covariance, and Anderson-Rubin tests, which are valid with weak instruments.

In array shapes, G is the number of groups, C the number of candidate covariances, and k the number of instruments.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.covariance.contrast_covariance import compute_partition_covariances
from confint._src.covariance.estimators.default import CalibratedJackknife
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput
from confint._src.frame.dependence import SamplingUnits
from confint._src.intervals.instruments import AndersonRubinTest, compute_min_wald_statistic
from confint._src.intervals.wald import compute_hotelling_adjustment
from confint._src.model.coefficient_table import CoefficientTable, GroupBatchFit
from confint._src.solvers.solution import ModelSolution
from confint._src.solvers.two_stage import compute_residual_scale_ratio

_PSEUDOINVERSE_TOLERANCE = 1e-13
_MIN_DF_PER_INSTRUMENT = 3  # with fewer df, the calibrated covariance is pooled


class FirstStageDiagnostics(NamedTuple):
    """First-stage diagnostics of an instrumental-variables fit.

    Attributes:
        f: The first-stage F of each group. With several endogenous columns, the smallest conditional F.
        test: The Anderson-Rubin tests of all groups and endogenous columns.
        test_indices: Indices into `test`, or -1, of shape (endogenous columns, estimates).
        correlations: The correlation of each estimate with each endogenous coefficient of its group; same shape.
        ignores_clusters: For each group, whether the clusters carry no information on the first stage's error, so that
            rows were treated as independent instead.
    """

    f: FloatArray
    test: AndersonRubinTest
    test_indices: IntArray
    correlations: FloatArray
    ignores_clusters: BoolArray


class _InstrumentEffects(NamedTuple):
    """The coefficients of the orthonormalized instruments in one auxiliary regression.

    Attributes:
        values: Shape (G, k).
        covariances: Shape (C, G, k, k).
        df: The degrees of freedom of the covariance in each group.
    """

    values: FloatArray
    covariances: FloatArray
    df: FloatArray

    @staticmethod
    def from_stage(
        stage: ModelSolution, exogenous_count: int, covariance_spec: CovarianceSpec, clusters: SamplingUnits | None
    ) -> "_InstrumentEffects":
        """Extract the instruments' coefficients, which follow the `exogenous_count` exogenous ones in `stage`."""
        instruments = slice(exogenous_count, None)
        is_unaliased = stage.preconditioner.is_unaliased[:, instruments]
        aliased_diagonal = np.eye(stage.coefficient_count - exogenous_count) * ~is_unaliased[:, None]
        contrasts = stage.whitened_term_contrasts[:, instruments, instruments] + aliased_diagonal
        values = np.linalg.solve(contrasts, stage.term_coefficients[:, instruments, None])[:, :, 0]
        unit_contrasts = np.eye(stage.coefficient_count)[instruments] * is_unaliased[:, :, None]
        components = compute_partition_covariances(
            stage, covariance_spec, clusters, unit_contrasts, CovarianceOutput.MATRIX
        )
        one_way_components = [component for component in components if component.sums.is_one_way]
        candidates = [sum(component.sums.sign * component.covariance for component in components)]
        if len(components) > 1 and covariance_spec.estimator.is_default:
            candidates += [component.covariance for component in one_way_components]
        return _InstrumentEffects(
            values=np.asarray(values),
            covariances=np.array(candidates),
            df=np.min([component.df for component in one_way_components], axis=0),
        )

    def project_onto(self, projection: FloatArray) -> "_InstrumentEffects":
        """Project the coefficients, giving the orthogonal complement a variance to keep the covariances invertible."""
        dimension = projection.shape[-1]
        k = self.values.shape[1]
        covariances = projection[:, :, :k] @ self.covariances @ projection[:, :k]
        complement_variance = np.einsum("cgii->cg", covariances)[:, :, None, None] * (np.eye(dimension) - projection)
        return _InstrumentEffects(
            values=(projection[:, :, :k] @ self.values[:, :, None])[:, :, 0],
            covariances=covariances + complement_variance,
            df=self.df,
        )


def _compute_projections(
    model: ModelSolution, exogenous_count: int, first_stages: list[_InstrumentEffects], dimension: int
) -> FloatArray:
    """Compute, per endogenous column, the projection onto the instrument directions that the other columns do not use.

    Returns:
        Shape (endogenous columns, G, dimension, dimension), padded with zeros beyond k.
    """
    is_unaliased = model.stages[0].preconditioner.is_unaliased[:, exogenous_count:]
    padding = (0, dimension - is_unaliased.shape[1])
    onto_unaliased = np.eye(dimension) * np.pad(is_unaliased, [(0, 0), padding])[:, None]
    if len(first_stages) == 1:
        return np.asarray(onto_unaliased[None])
    is_column_unaliased = model.preconditioner.is_unaliased[:, exogenous_count:].T
    directions = np.array([stage.values for stage in first_stages]) * is_column_unaliased[:, :, None]
    directions = np.nan_to_num(directions / np.linalg.norm(directions, axis=2, keepdims=True))
    directions = np.pad(directions, [(0, 0), (0, 0), padding])
    onto_first_stages = np.linalg.pinv(directions.swapaxes(0, 1), _PSEUDOINVERSE_TOLERANCE) @ directions.swapaxes(0, 1)
    return np.asarray(onto_unaliased - onto_first_stages + directions[..., None] * directions[:, :, None])


def _pool_variances(covariances: FloatArray, projection: FloatArray, rank: FloatArray) -> FloatArray:
    """Replace each covariance V by its mean variance over the tested directions: tr(V projection) / rank * I."""
    mean_variance = np.einsum("cgij,gji->cg", covariances, projection) / rank
    return np.asarray(mean_variance[:, :, None, None] * np.eye(projection.shape[-1]))


def _compute_effective_rank(
    residual_effects: _InstrumentEffects, projection: FloatArray, rank: FloatArray, df: FloatArray
) -> FloatArray:
    """Compute the Satterthwaite df of a sum of squared coefficients with estimated covariance V.

    It is 1 / (tr(V²) / tr(V)² - 1 / df), limited to [1, rank]. The term 1 / df corrects for the noise in V.
    """
    covariance = projection @ residual_effects.covariances[0] @ projection
    inverse_rank = np.einsum("gij,gji->g", covariance, covariance) / np.einsum("gii->g", covariance) ** 2 - 1 / df
    return np.asarray(np.fmin(1 / np.maximum(inverse_rank, 1 / rank), rank).clip(min=1))


def _build_column_test(
    model: ModelSolution,
    endogenous_index: int,
    stage_effects: list[_InstrumentEffects],
    projection: FloatArray,
    covariance_spec: CovarianceSpec,
    std_error: FloatArray,
    estimate_indices: IntArray,
) -> AndersonRubinTest:
    """Build the Anderson-Rubin test and the first-stage F of one endogenous column x.

    The auxiliary regressions are those of the residual u, of x, and of u + scale * x. Their covariances give

        Cov(u, x) = (Var(u + scale * x) - Var(u) - scale² Var(x)) / (2 scale)

    The covariance of many coefficients from few clusters is singular or too noisy to invert. The variances are then
    pooled, which makes the first-stage F the effective F of Montiel Olea and Pflueger (2013).
    """
    stage_index = 1 + 2 * endogenous_index
    first_stage = model.stages[stage_index]
    rank = np.round(np.einsum("gii->g", projection))
    u = stage_effects[0].project_onto(projection)
    x = stage_effects[stage_index].project_onto(projection)
    combined = stage_effects[stage_index + 1].project_onto(projection)
    scale = compute_residual_scale_ratio(model, first_stage)[:, None, None]
    covariance_df = np.where(np.isnan(x.df), np.inf, x.df)
    shrinkage, joint_df = compute_hotelling_adjustment(covariance_df, rank, covariance_spec.has_satterthwaite_df)
    scalar_df = compute_hotelling_adjustment(covariance_df, 1, covariance_spec.has_satterthwaite_df)[1]
    is_singular = (compute_min_wald_statistic(x.values, x.covariances) == 0) & ~first_stage.is_perfect_fit
    is_noisy = covariance_spec.estimator.is_default & (_MIN_DF_PER_INSTRUMENT * rank > scalar_df)
    is_pooled = (rank > 1) & (is_singular | is_noisy)
    effective_rank = _compute_effective_rank(u, projection, rank, scalar_df)
    u_variance, x_variance, combined_variance = (
        np.where(is_pooled[:, None, None], _pool_variances(effects.covariances, projection, rank), effects.covariances)
        for effects in (u, x, combined)
    )
    cross_covariance = projection @ (combined_variance - u_variance - scale**2 * x_variance) @ projection / (2 * scale)
    f_statistic = np.where(
        np.einsum("cgii->g", x_variance) > 0, compute_min_wald_statistic(x.values, x_variance) / rank, np.nan
    )
    return AndersonRubinTest(
        np.array([u.values, x.values * std_error[:, None]]),
        np.array([u_variance, cross_covariance * std_error[:, None, None], x_variance * std_error[:, None, None] ** 2]),
        np.where(is_pooled, effective_rank, rank),
        np.where(is_pooled, scalar_df * effective_rank, joint_df),
        np.where(is_pooled, effective_rank / rank, shrinkage),
        np.where(first_stage.is_perfect_fit, np.inf, f_statistic),
        estimate_indices,
    )


def _build_part_tests(
    part: GroupBatchFit,
    coefficients: CoefficientTable,
    covariance_spec: CovarianceSpec,
    clusters: SamplingUnits | None,
    dimension: int,
) -> list[AndersonRubinTest]:
    """Build one test per endogenous column, for the groups in `part`."""
    model = part.solution
    exogenous_count = part.design.exogenous_count
    stage_effects = [
        _InstrumentEffects.from_stage(stage, exogenous_count, covariance_spec, clusters) for stage in model.stages
    ]
    projections = _compute_projections(model, exogenous_count, stage_effects[1::2], dimension)
    tests = []
    for endogenous_index, projection in enumerate(projections):
        estimate_indices = coefficients.get_estimate_indices(part)[:, exogenous_count + endogenous_index]
        std_error = coefficients.std_error[estimate_indices]
        tests.append(
            _build_column_test(
                model, endogenous_index, stage_effects, projection, covariance_spec, std_error, estimate_indices
            )
        )
    return tests


def compute_first_stage_diagnostics(
    parts: list[GroupBatchFit],
    coefficients: CoefficientTable,
    covariance_spec: CovarianceSpec,
    clusters: SamplingUnits | None,
) -> FirstStageDiagnostics:
    """Compute the first-stage F and the Anderson-Rubin tests of every group."""
    max_instrument_count = max(
        part.solution.stages[0].coefficient_count - part.design.exogenous_count for part in parts
    )
    max_endogenous_count = max(part.solution.coefficient_count - part.design.exogenous_count for part in parts)
    shape = (max_endogenous_count, len(coefficients.terms))
    f_statistics = np.full(len(coefficients.n), np.nan)
    test_indices = np.full(shape, -1)
    correlations = np.zeros(shape)
    if coefficients.lags is not None:
        covariance_spec = replace(covariance_spec, lags=int(coefficients.lags.max()))
    tests = []
    test_offset = 0
    is_unclustered = np.zeros(len(f_statistics), bool)
    for part, block in zip(parts, coefficients.covariance_blocks, strict=True):
        estimate_indices = coefficients.get_estimate_indices(part)
        groups = part.group_indices
        scales = np.sqrt(block.diagonal(axis1=1, axis2=2))
        part_tests = _build_part_tests(part, coefficients, covariance_spec, clusters, max_instrument_count)
        is_undefined = [
            np.isnan(test.first_stage_f) & (coefficients.std_error[test.estimate_indices] > 0) for test in part_tests
        ]
        if clusters is not None and np.any(is_undefined):
            unclustered_tests = _build_part_tests(
                part, coefficients, CovarianceSpec(CalibratedJackknife()), None, max_instrument_count
            )
            part_tests = [
                test.replace_tests(mask, fallback)
                for test, mask, fallback in zip(part_tests, is_undefined, unclustered_tests, strict=True)
            ]
            is_unclustered[groups] = np.any(is_undefined, axis=0)
        for endogenous_index, test in enumerate(part_tests):
            column = part.design.exogenous_count + endogenous_index
            is_unaliased = part.solution.preconditioner.is_unaliased[:, column]
            group_test_indices = np.where(is_unaliased, test_offset + np.arange(len(groups)), -1)
            test_indices[endogenous_index, estimate_indices] = group_test_indices[:, None]
            column_correlations = np.nan_to_num(block[:, column] / scales / scales[:, column, None])
            correlations[endogenous_index, estimate_indices] = column_correlations.clip(-1, 1)
            column_f = np.where(is_unaliased | (max_endogenous_count == 1), test.first_stage_f, np.nan)
            f_statistics[groups] = np.fmin(f_statistics[groups], column_f)
            tests.append(test)
            test_offset += len(groups)
    return FirstStageDiagnostics(
        f=f_statistics,
        test=AndersonRubinTest.concatenate_tests(tests),
        test_indices=test_indices,
        correlations=correlations,
        ignores_clusters=is_unclustered,
    )
