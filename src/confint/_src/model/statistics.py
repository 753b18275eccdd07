"""Statistics of a solution: residuals, scales, the likelihood and the factors of the sandwich."""

from collections.abc import Callable

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.covariance.estimators.cluster_robust import CR0
from confint._src.covariance.estimators.heteroskedastic import HC0
from confint._src.covariance.multiway import combine_multiway_meat
from confint._src.covariance.passes import accumulate_sandwich_sums
from confint._src.covariance.specification import CovarianceSpec
from confint._src.covariance.sums import CovarianceOutput
from confint._src.frame.dependence import SamplingUnits
from confint._src.losses.capabilities import CurvatureType
from confint._src.solvers.solution import ModelSolution, compute_group_log_likelihood


def compute_solution_log_likelihood(solution: ModelSolution, require_data: Callable[[], object]) -> FloatArray:
    """Compute the maximized log-likelihood of each group, or NaN if the model has no full likelihood.

    Args:
        solution: The solution of a batch of groups.
        require_data: Raises an error if the data is unavailable. It is called only if the model needs the data.
    """

    def sum_log_densities() -> FloatArray:
        """Sum the log densities of each group's rows."""
        require_data()
        return compute_group_log_likelihood(
            solution.design_matrix, solution.linear_predictor_loss, solution.working_coefficients, solution.nuisance
        )

    return solution.loss.response_model.compute_log_likelihood(solution, sum_log_densities)


def compute_summed_hessian(solution: ModelSolution) -> FloatArray:
    """Compute one group's summed Hessian, of shape (p, p), with weights scaled to mean 1 and NaN for aliased terms."""
    with np.errstate(all="ignore"):
        solution = solution.with_curvature(CurvatureType.OBSERVED)
        score_transform, term_transform = _invert_whitening(solution)
        return _pad_aliased_terms(solution, score_transform @ term_transform * (solution.n / solution.total_weight))


def compute_score_covariance(
    solution: ModelSolution, fit_spec: CovarianceSpec, clusters: SamplingUnits | None
) -> FloatArray:
    """Compute one group's summed outer products of scores, of shape (p, p), with NaN for aliased terms.

    This is the meat of the HAC sandwich if `fit_spec` is HAC, else of CR0 with `clusters` and of HC0 without.
    """
    if not fit_spec.estimator.has_independent_units:
        spec = fit_spec
    elif clusters is None:
        spec = CovarianceSpec(HC0())
    else:
        spec = CovarianceSpec(CR0(), ("cluster",))
    with np.errstate(all="ignore"):
        solution = solution.with_curvature(spec.estimator.curvature_type)
        sums = accumulate_sandwich_sums(
            solution, spec, clusters, np.eye(solution.coefficient_count)[None], CovarianceOutput.MATRIX
        )
        whitened_meat = combine_multiway_meat(spec, sums)[0]
        is_unaliased = solution.preconditioner.is_unaliased[0]
        score_transform, _ = _invert_whitening(solution)
        meat = score_transform @ whitened_meat[is_unaliased][:, is_unaliased] @ score_transform.T
        return _pad_aliased_terms(solution, meat * (solution.n / solution.total_weight) ** 2)


def _invert_whitening(solution: ModelSolution) -> tuple[FloatArray, FloatArray]:
    """Return two matrices over the unaliased terms.

    The first maps whitened scores to the scores of the loss. The second maps coefficients to whitened coordinates.
    """
    is_unaliased = solution.preconditioner.is_unaliased[0]
    term_transform = _invert_with_row_scaling(solution.whitened_term_contrasts[0][is_unaliased][:, is_unaliased])
    score_transform = term_transform.T if solution.breads is None else _invert_with_row_scaling(solution.breads[0])
    return score_transform, term_transform


def _invert_with_row_scaling(matrix: FloatArray) -> FloatArray:
    """Invert a matrix, scaling its rows to unit length first for numerical stability."""
    row_norms = np.linalg.norm(matrix, axis=1)
    return np.asarray(np.linalg.inv(matrix / row_norms[:, None]) / row_norms)


def _pad_aliased_terms(solution: ModelSolution, matrix: FloatArray) -> FloatArray:
    """Expand a matrix over the unaliased terms to shape (p, p), with NaN for the aliased terms."""
    padded = np.full((solution.coefficient_count, solution.coefficient_count), np.nan)
    is_unaliased = solution.preconditioner.is_unaliased[0]
    padded[np.ix_(is_unaliased, is_unaliased)] = matrix
    return padded
