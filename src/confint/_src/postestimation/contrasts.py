"""Standard errors and df of linear combinations Lθ of a table's estimates.

Near its estimate, every derived quantity is such a combination. Throughout, `weights` is the sparse matrix L, with one
row per combination and one column per estimate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from confint._src.base.arrays import BoolArray, FloatArray, IntArray
from confint._src.covariance.contrast_covariance import compute_contrast_covariance
from confint._src.covariance.sums import MIN_NEGLIGIBLE_DF, CovarianceOutput
from confint._src.model.fitted_model import FittedModel
from confint._src.model.inference_table import DF_ROW, ESTIMATE_ROW, STD_ERROR_ROW, InferenceTable, Linearization
from confint._src.postestimation.contrast_components import (
    Accuracy,
    CombinationCovariance,
    GroupComponents,
    find_used_batches,
    mask_zero_curvature,
)
from confint._src.postestimation.dependent_contrasts import combine_within_clusters


def compute_combination_covariance(table: InferenceTable, weights: Any, joint: bool = False) -> CombinationCovariance:
    """Compute the standard errors and df of linear combinations of the estimates in `table`.

    Args:
        table: A table of k estimates.
        weights: A sparse matrix of shape (m, k). A combination that uses a missing estimate gets NaN.
        joint: Whether to compute the cross products of the combinations too.
    """
    weights = sparse.csr_array(weights, copy=True)
    weights.eliminate_zeros()
    linearization = table.linearization
    # A combination of a fit's coefficients may have a standard error even if none of them has one. A derived estimate
    # without a standard error has no linearization, so there the standard error is required too.
    required_values = table.values[ESTIMATE_ROW]
    if linearization is not None:
        required_values = required_values + table.values[STD_ERROR_ROW]
    is_undefined = ~np.isfinite(abs(weights) @ required_values)
    weights.data[is_undefined.repeat(np.diff(weights.indptr))] = 0.0
    weights.eliminate_zeros()
    with np.errstate(all="ignore"):
        if linearization is None:
            covariance = _combine_direct_estimates(table, weights, joint)
        else:
            covariance = propagate_linearization(linearization, weights, joint)
    return _finalize_covariance(table, covariance, is_undefined)


def propagate_linearization(linearization: Linearization, weights: Any, joint: bool = False) -> CombinationCovariance:
    """Combine derived estimates by the chain rule, and add any variance that does not come from their parent."""
    covariance = compute_combination_covariance(linearization.parent, weights @ linearization.jacobian, joint)
    noise = linearization.covariate_variance
    if noise is None:
        return covariance
    noise_df = _compute_min_df(weights, np.broadcast_to(linearization.covariate_df, weights.shape[1]))
    with np.errstate(all="ignore"):
        std_error, df = noise.add_to_std_error(weights, covariance.std_error, covariance.df, noise_df)
        products = (
            None
            if covariance.unscaled_covariance is None
            else noise.add_to_covariance(weights, covariance.unscaled_covariance)
        )
    total = CombinationCovariance(
        std_error=std_error, df=df, unscaled_covariance=products, accuracy=covariance.accuracy
    )
    return _finalize_covariance(linearization.parent, total, np.isnan(std_error))


def _finalize_covariance(
    table: InferenceTable, covariance: CombinationCovariance, is_undefined: BoolArray
) -> CombinationCovariance:
    """Set undefined combinations to NaN, and apply any df that the fit requested: a number, or a z interval's."""
    std_error = np.where(is_undefined, np.nan, covariance.std_error)
    df = covariance.df
    root = table.root
    if root.model is not None:
        interval_df = root.interval_result.interval.df
        requested_df = root.model.covariance_spec.df
        if isinstance(requested_df, float):
            df = np.full(len(df), requested_df)
        elif (
            np.isinf(interval_df).any()
            and not np.isfinite(interval_df).any()
            and np.isfinite(root.model.coefficient_table.df).any()
        ):
            df = np.full(len(df), np.inf)
    df = np.where(np.isnan(std_error), np.nan, np.where(np.isnan(df), np.inf, df))
    return covariance._replace(std_error=std_error, df=df)


def _combine_direct_estimates(table: InferenceTable, weights: Any, joint: bool) -> CombinationCovariance:
    """Combine estimates that are not derived, by the most accurate method that applies."""
    model = table.model
    if model is None:
        return _combine_from_covariance_matrix(table, weights, joint)
    components = GroupComponents.from_weights(table, weights)
    combination_count = weights.shape[0]
    solved_model = get_directly_solved_model(table)
    # If each component is a single estimate, its standard error and df are already known.
    has_only_single_terms = len(components.combination_indices) == weights.nnz
    if components.has_dependent_components(model, joint):
        is_clustered = solved_model is not None and model.covariance_spec.cluster_label is not None
        if is_clustered and (model.frame is not None or model.shared_cluster_forms):
            return combine_within_clusters(model, components, combination_count, joint)
        covariance = _combine_from_covariance_matrix(table, weights, joint)
        unit_counts = model.coefficient_table.unit_counts[components.group_indices]
        is_approximate = (
            is_clustered and min(unit_counts.min(), np.nanmin(covariance.df, initial=np.inf)) < MIN_NEGLIGIBLE_DF
        )
        return covariance._replace(accuracy=Accuracy.APPROXIMATE if is_approximate else Accuracy.EXACT)
    if solved_model and (
        not has_only_single_terms or (joint and solved_model.batches[0].solution.coefficient_count > 1)
    ):
        return _combine_from_solutions(solved_model, components, combination_count, joint)
    if not has_only_single_terms:
        return _combine_from_covariance_matrix(table, weights, joint)
    term_errors, term_df = table.values[STD_ERROR_ROW : DF_ROW + 1, weights.indices]
    variances = (weights.data * term_errors) ** 2
    std_error, df = _add_independent_variances(components.combination_indices, variances, term_df, combination_count)
    products = _combine_from_covariance_matrix(table, weights, joint).unscaled_covariance if joint else None
    return CombinationCovariance(std_error=std_error, df=df, unscaled_covariance=products)


def get_directly_solved_model(table: InferenceTable) -> FittedModel | None:
    """Return the fitted model if the estimates are the coefficients of its solutions, else None.

    For example, the estimates of a sample quantile are not.
    """
    model = table.model
    if model is None:
        return None
    is_same = np.array_equal(
        table.interval_result.interval.std_error, model.coefficient_table.std_error, equal_nan=True
    )
    return model if is_same else None


def _add_independent_variances(
    combination_indices: IntArray, variances: FloatArray, df: FloatArray, combination_count: int
) -> tuple[FloatArray, FloatArray]:
    """Compute the standard error and Welch-Satterthwaite df of sums of independent components.

    With v_i and df_i the variance and df of the components of one combination (Satterthwaite 1946; Welch 1947):

        std_error = sqrt(sum(v_i))        df = 1 / sum((v_i / sum(v))^2 / df_i)

    The three arrays have one element per component. The results have shape (combination_count,).
    """
    total_variances = np.bincount(combination_indices, variances, combination_count)
    inverse_df_terms = np.nan_to_num((variances / total_variances[combination_indices]) ** 2 / df)
    return np.sqrt(total_variances), 1 / np.bincount(combination_indices, inverse_df_terms, combination_count)


def _compute_min_df(weights: Any, df: FloatArray) -> FloatArray:
    """Compute, for each combination, the minimum `df` of the estimates that it uses."""
    min_df = np.full(weights.shape[0], np.inf)
    combination_indices = np.arange(weights.shape[0]).repeat(np.diff(weights.indptr))
    np.fmin.at(min_df, combination_indices, df[weights.indices])
    return min_df


def _combine_from_covariance_matrix(table: InferenceTable, weights: Any, joint: bool) -> CombinationCovariance:
    """Compute L V Lᵀ from the covariance matrix V of the estimates. Each df is the minimum over the estimates used."""
    estimate_indices = np.unique(weights.indices)
    correlations = table.compute_correlations(estimate_indices) if len(estimate_indices) else np.zeros((0, 0))
    term_errors, term_df = table.values[STD_ERROR_ROW : DF_ROW + 1, estimate_indices]
    used_weights = weights[:, estimate_indices]
    scaled_weights = used_weights @ sparse.diags_array(np.nan_to_num(term_errors), format="csr")
    left_product = scaled_weights @ correlations
    variances = np.maximum(scaled_weights.multiply(left_product).sum(axis=1), 0)
    std_error = np.sqrt(variances) + 0 * (used_weights @ term_errors)  # The second term propagates NaN.
    return CombinationCovariance(
        std_error=std_error,
        df=_compute_min_df(used_weights, term_df),
        unscaled_covariance=scaled_weights @ left_product.T if joint else None,
    )


def _compute_batch_covariance(
    model: FittedModel, batch_index: int, selected_member: int | None, weights: FloatArray, joint: bool
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the standard errors, df and cross products of the contrasts of one batch.

    Args:
        model: The fitted model.
        batch_index: The index of the batch.
        selected_member: The only member of the batch to use, or None for all K of them.
        weights: The contrasts, of shape (K, S, p) for S slots.
        joint: Whether the cross products are needed. If not, the third result is meaningless.

    Returns:
        Arrays of shapes (K, S), (K, S) and (K, S, S).
    """
    solution = model.covariance_batches[batch_index].solution
    spec = model.covariance_spec
    if selected_member is not None:
        solution = solution.select_group(selected_member)
    contrasts = weights @ solution.whitened_term_contrasts
    if model.frame is None and not spec.estimator.is_model_based:
        forms = model.quadratic_forms[batch_index]
        if selected_member is not None:
            forms = forms.select_group(selected_member)
        covariances = forms.evaluate_groups(solution, spec, contrasts)
        std_error = np.concatenate([covariance.std_error for covariance in covariances])
        df = np.concatenate([covariance.df for covariance in covariances])
        products = forms.project_meat(spec, contrasts)
    else:
        covariance = compute_contrast_covariance(
            solution,
            spec,
            model.dependence,
            contrasts,
            CovarianceOutput.MATRIX if joint else CovarianceOutput.VARIANCES,
        )
        std_error = covariance.std_error
        df = covariance.df
        norms = np.linalg.norm(contrasts, axis=2)
        products = covariance.sums.meat * norms[:, None] * norms[:, :, None] if joint else norms
    std_error = mask_zero_curvature(solution, weights, std_error)
    if joint:  # Rescale to the standard errors, so that the products of several groups can be added.
        ratios = std_error**2 / products.diagonal(axis1=1, axis2=2)
        mean_ratios = np.nansum(ratios, axis=1) / np.maximum((ratios >= 0).sum(axis=1), 1)
        products = products * mean_ratios[:, None, None]
    return std_error, df, products


def _combine_from_solutions(
    model: FittedModel, components: GroupComponents, combination_count: int, joint: bool
) -> CombinationCovariance:
    """Combine independent groups. Each component is a separate contrast, with a separate calibration."""
    component_errors, component_df = np.empty((2, len(components.combination_indices)))
    products = np.zeros((combination_count, combination_count)) if joint else None
    has_bounded_df = False
    for batch_index in find_used_batches(model, components):
        batch_components = components.collect_batch(model, model.covariance_batches[batch_index])
        component_indices, member_indices, slots, factors, weights = batch_components
        used_members = np.unique(member_indices)
        selected_member = None
        if len(weights) != 1 and not np.ptp(member_indices):  # Only one of the batch's groups is used.
            selected_member = int(member_indices[0])
            weights = weights[selected_member : selected_member + 1]
            member_indices = member_indices - selected_member
        slot_errors, slot_df, blocks = _compute_batch_covariance(model, batch_index, selected_member, weights, joint)
        component_errors[component_indices] = slot_errors[member_indices, slots] * factors
        component_df[component_indices] = slot_df[member_indices, slots]
        if model.frame is None and model.covariance_spec.has_satterthwaite_df:
            has_bounded_df |= not model.quadratic_forms[batch_index].has_exact_df[used_members].all()
        if products is None:
            continue
        for member_index in np.unique(member_indices).tolist():
            is_in_group = member_indices == member_index
            group_slots = slots[is_in_group]
            group_factors = factors[is_in_group]
            block = blocks[member_index][np.ix_(group_slots, group_slots)] * np.outer(group_factors, group_factors)
            combination_indices = components.combination_indices[component_indices[is_in_group]]
            products[np.ix_(combination_indices, combination_indices)] += block
    is_lower_bound = has_bounded_df and bool((component_df < MIN_NEGLIGIBLE_DF).any())
    std_error, df = _add_independent_variances(
        components.combination_indices, component_errors**2, component_df, combination_count
    )
    return CombinationCovariance(
        std_error=std_error,
        df=df,
        unscaled_covariance=products,
        accuracy=Accuracy.BOUNDED_DF if is_lower_bound else Accuracy.EXACT,
    )


@dataclass(frozen=True, eq=False)
class DerivedCovariance:
    """The covariance of derived estimates up to normalization, computed on demand from `linearization`."""

    linearization: Linearization

    def __call__(self, estimate_indices: IntArray) -> FloatArray:
        """Compute the submatrix of the estimates at `estimate_indices`."""
        selection_matrix = sparse.eye_array(self.linearization.jacobian.shape[0], format="csr")[estimate_indices]
        products = propagate_linearization(self.linearization, selection_matrix, joint=True).unscaled_covariance
        assert products is not None
        return products
