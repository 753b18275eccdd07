"""Leverage adjustment of a cluster's score s: multiplication by (I − H_g) to the power 0, −½ or −1.

With H_g = UᵀU, the work is done on P = UUᵀ, which is small when the cluster is. Directions in which P has eigenvalue 1
are determined by this cluster only: they are omitted, and reported. Shapes use G for the clusters in a chunk and r for
the rows of U.
"""

import math
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.kernels.cluster_adjustments import adjust_low_leverage_clusters, solve_by_neumann_series
from confint._src.solvers.scores.base import UnitScores

_MAX_SERIES_ELEMENTS = (
    15_000  # r × q, above which a power series for the square root is slower than an eigendecomposition
)
_MIN_PRECISION = 1e-300  # avoids 0 / 0 in a cluster whose precisions are all zero
_MIN_RELATIVE_PRECISION = 1e-12
_QUADRATURE_SPACING = 0.4  # in arsinh(τ / scale)
_QUADRATURE_RANGE = 2000  # the upper limit of τ times the smallest relative precision
_NEAR_SINGULAR_DETERMINANT = 1e-4  # below this, I − H_g is inverted by SVD


class AdjustedClusters(NamedTuple):
    """The adjusted quantities of each cluster and contrast c, with v the adjusted direction.

    Attributes:
        influence: The influence values vᵀs, (G, q).
        adjusted_loadings: The adjusted loadings Uv, (G, r, q).
        q_diagonal: The diagonal of Q, vᵀH_g v − |H_g v|², (G, q).
        unit_leverage_loadings: Uc within the directions that only this cluster determines, or None if there are none.
        loadings: The unadjusted loadings Uc, (G, r, q).
    """

    influence: FloatArray
    adjusted_loadings: FloatArray
    q_diagonal: FloatArray
    unit_leverage_loadings: FloatArray | None
    loadings: FloatArray | None = None


def compute_squared_column_norms(matrices: FloatArray) -> FloatArray:
    """Compute the squared norm of each column of (G, r, q) `matrices`, as (G, q)."""
    return np.asarray(np.einsum("grq,grq->gq", matrices, matrices))


def _transpose(matrices: FloatArray) -> FloatArray:
    """Transpose each matrix of a stack."""
    return matrices.swapaxes(-1, -2)


def _decompose_complement(gram: FloatArray, tolerance: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the eigenvalues of I − gram with zeros replaced by 1, the eigenvectors, and a 0/1 mask of the zeros."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    has_unit_leverage = 1 - eigenvalues < np.reshape(tolerance, (-1, 1))
    return np.where(has_unit_leverage, 1.0, 1 - eigenvalues), eigenvectors, has_unit_leverage.astype(np.float64)


def adjust_for_cluster_leverage(
    chunk: UnitScores, raw_influence: FloatArray, loadings: FloatArray, power: float, tolerance: FloatArray
) -> AdjustedClusters:
    """Apply (I − H_g)^(−power) as v = c + Uᵀφ(P)Uc, with φ(x) = ((1 − x)^−power − 1) / x.

    Args:
        chunk: The clusters' scores s and factors U.
        raw_influence: cᵀs, (G, q).
        loadings: Uc, (G, r, q).
        power: 0, ½ or 1.
        tolerance: The distance from 1 within which a leverage counts as 1.
    """
    factors = chunk.hessian_factors
    assert factors is not None
    if power == 0.5 and loadings[0].size > _MAX_SERIES_ELEMENTS:
        return _adjust_by_eigendecomposition(factors, chunk.scores, raw_influence, loadings, power, tolerance)
    is_adjusted = np.empty(len(factors), bool)
    adjusted_loadings = np.empty(loadings.shape)
    q_diagonal = np.zeros(raw_influence.shape)
    influence = raw_influence.copy()
    scores = np.ascontiguousarray(chunk.scores)
    adjust_low_leverage_clusters(
        np.ascontiguousarray(factors), scores, loadings, power, is_adjusted, influence, adjusted_loadings, q_diagonal
    )
    if is_adjusted.all():
        return AdjustedClusters(
            influence=influence, adjusted_loadings=adjusted_loadings, q_diagonal=q_diagonal, unit_leverage_loadings=None
        )

    is_pending = ~is_adjusted
    tolerances = np.broadcast_to(tolerance, is_adjusted.shape)[is_pending]
    fallback = _adjust_by_eigendecomposition(
        factors[is_pending], scores[is_pending], raw_influence[is_pending], loadings[is_pending], power, tolerances
    )
    influence[is_pending] = fallback.influence
    adjusted_loadings[is_pending] = fallback.adjusted_loadings
    q_diagonal[is_pending] = fallback.q_diagonal
    unit_leverage_loadings = None
    if fallback.unit_leverage_loadings is not None:
        unit_leverage_loadings = np.zeros(loadings.shape)
        unit_leverage_loadings[is_pending] = fallback.unit_leverage_loadings
    return AdjustedClusters(
        influence=influence,
        adjusted_loadings=adjusted_loadings,
        q_diagonal=q_diagonal,
        unit_leverage_loadings=unit_leverage_loadings,
    )


def _adjust_by_eigendecomposition(
    factors: FloatArray,
    scores: FloatArray,
    raw_influence: FloatArray,
    loadings: FloatArray,
    power: float,
    tolerance: FloatArray,
) -> AdjustedClusters:
    """Compute `adjust_for_cluster_leverage` from the eigendecomposition of P, which handles eigenvalues of 1."""
    one_minus_leverage, eigenvectors, unit_mask = _decompose_complement(factors @ _transpose(factors), tolerance)
    rotated_loadings = _transpose(eigenvectors) @ loadings
    multiplier = (1 - unit_mask) * one_minus_leverage**-power
    phi = multiplier / (1 + np.sqrt(one_minus_leverage)) if power == 0.5 else multiplier * power
    rotated_scores = _transpose(factors @ scores[:, :, None]) @ eigenvectors
    influence = raw_influence + (rotated_scores @ (phi[:, :, None] * rotated_loadings))[:, 0]
    scaled_loadings = multiplier[:, :, None] * rotated_loadings
    return AdjustedClusters(
        influence=influence,
        adjusted_loadings=eigenvectors @ scaled_loadings,
        q_diagonal=compute_squared_column_norms(np.sqrt(one_minus_leverage)[:, :, None] * scaled_loadings),
        unit_leverage_loadings=unit_mask[:, :, None] * rotated_loadings if unit_mask.any() else None,
    )


def adjust_with_unequal_precisions(chunk: UnitScores, loadings: FloatArray, tolerance: FloatArray) -> AdjustedClusters:
    """Apply CR2 (Bell and McCaffrey, 2002) to clusters whose rows differ in precision W.

        Uv = Φ·B^−½·Uc        Φ = W⁻¹        B = Φ(I − UUᵀ)Φ

    B has a row for each observation, so it is never formed. B^−½ = (2/π) ∫ (B + τ²)⁻¹ dτ, and for each τ the inverse
    is a diagonal matrix plus one of rank p. The trapezoid rule in arsinh τ converges geometrically.
    """
    factors = chunk.hessian_factors
    precisions = chunk.precisions
    assert factors is not None
    assert precisions is not None
    assert chunk.residuals is not None
    max_precisions = np.maximum(precisions.max(axis=1, keepdims=True), _MIN_PRECISION)
    precisions = np.maximum(precisions / max_precisions, _MIN_RELATIVE_PRECISION)[:, :, None]
    is_tall = factors.shape[1] > factors.shape[2]
    gram = _transpose(factors) @ factors if is_tall else factors @ _transpose(factors)
    one_minus_leverage, eigenvectors, unit_mask = _decompose_complement(gram, tolerance)
    unit_leverage_loadings = None
    if unit_mask.any():  # B is singular along W·(those directions), so its pseudo-inverse ignores that part of Uc
        basis = (factors @ eigenvectors if is_tall else eigenvectors) * unit_mask[:, None, :]
        unit_leverage_loadings = _transpose(basis) @ loadings
        null_basis = precisions * basis
        loadings = loadings - null_basis @ (np.linalg.pinv(null_basis) @ loadings)

    scale = math.sqrt(one_minus_leverage.min()) * (float(precisions.min()) ** 0.5 if unit_mask.any() else 1.0)
    last_node = math.asinh(_QUADRATURE_RANGE / (scale * precisions.min()))
    correction = np.zeros(loadings.shape)
    weighted_loadings = precisions * loadings
    for node in np.arange(_QUADRATURE_SPACING / 2, last_node, _QUADRATURE_SPACING):
        damping = 1 / (1 + (scale * math.sinh(node) * precisions) ** 2)
        if is_tall:
            damped_factors = damping * factors
            system = np.eye(factors.shape[2]) - _transpose(factors) @ damped_factors
            integrand = damped_factors @ np.linalg.solve(system, _transpose(damped_factors) @ weighted_loadings)
        else:
            system = np.eye(factors.shape[1]) - damping * gram
            integrand = np.linalg.solve(system, damping * (gram @ (damping * weighted_loadings)))
        correction += (2 / math.pi * _QUADRATURE_SPACING * scale * math.cosh(node)) * integrand

    adjusted_loadings = loadings + correction
    if is_tall:
        b_squared_norms = compute_squared_column_norms(_transpose(factors) @ adjusted_loadings)
    else:
        b_squared_norms = np.sum(adjusted_loadings * (gram @ adjusted_loadings), axis=1)
    return AdjustedClusters(
        influence=np.einsum("gr,grq->gq", chunk.residuals, adjusted_loadings),
        adjusted_loadings=adjusted_loadings,
        q_diagonal=compute_squared_column_norms(adjusted_loadings) - b_squared_norms,
        unit_leverage_loadings=unit_leverage_loadings,
    )


def adjust_estimating_equations(
    chunk: UnitScores, contrast_columns: FloatArray, power: float, tolerance: FloatArray
) -> AdjustedClusters:
    """Adjust the scores of estimating equations, whose Jacobians H_g need not be symmetric.

    Leaving cluster g out moves the estimate by (I − H_g)⁻¹·s, in one Newton step. `contrast_columns` is (p, q).
    """
    assert chunk.jacobians is not None
    left_factors, right_factors = chunk.jacobians
    is_solved = np.empty(len(chunk.scores), bool)
    if right_factors is None:
        steps = np.array(chunk.scores, order="C")
        solve_by_neumann_series(np.ascontiguousarray(_transpose(left_factors)), is_solved, steps)
    else:  # Woodbury's identity
        steps = np.einsum("gip,gp->gi", right_factors, chunk.scores)
        solve_by_neumann_series(np.einsum("gip,gjp->gij", right_factors, left_factors), is_solved, steps)
        steps = chunk.scores + np.einsum("gi,gip->gp", steps, left_factors)

    pending_indices = np.flatnonzero(~is_solved)
    jacobians = _transpose(left_factors[pending_indices])
    if right_factors is not None:
        jacobians = jacobians @ right_factors[pending_indices]
    systems = np.eye(len(contrast_columns)) - jacobians
    scores = chunk.scores[pending_indices, :, None]
    is_singular = np.abs(np.linalg.det(systems)) < _NEAR_SINGULAR_DETERMINANT
    steps[pending_indices[~is_singular]] = np.linalg.solve(systems[~is_singular], scores[~is_singular])[:, :, 0]
    unit_leverage_loadings = None
    if is_singular.any():
        left_vectors, singular_values, right_vectors = np.linalg.svd(systems[is_singular])
        has_unit_leverage = singular_values[:, :, None] < tolerance
        rotated_steps = _transpose(left_vectors) @ scores[is_singular] / singular_values[:, :, None]
        rotated_steps = np.where(has_unit_leverage, 0.0, rotated_steps)
        steps[pending_indices[is_singular]] = (_transpose(right_vectors) @ rotated_steps)[:, :, 0]
        unit_leverage_loadings = np.zeros((len(steps), *contrast_columns.shape))
        unit_leverage_loadings[pending_indices[is_singular]] = has_unit_leverage * (right_vectors @ contrast_columns)
    influence = (steps if power else chunk.scores) @ contrast_columns
    return AdjustedClusters(
        influence=influence,
        adjusted_loadings=influence[:, :0],
        q_diagonal=influence[:, :0],
        unit_leverage_loadings=unit_leverage_loadings,
    )
