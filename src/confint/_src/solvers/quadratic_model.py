"""The trust region's quadratic model of an objective, in coordinates that whiten its curvature."""

from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.solvers.objective import PointEvaluation

_ZERO_RELATIVE_CURVATURE = 1e-22  # curvature below this fraction of the parameters' diagonal curvature counts as zero
_MIN_PARAMETER_SCALE = 1e-150
NONZERO_CURVATURE = 0.5  # separates whitened curvatures near 0 from those near -1 or 1
_HESSIAN_SWITCH_DECREMENT = 0.01  # relative to the value's magnitude
_MIN_HESSIAN_EIGENVALUE = 0.01
_MAX_DAMPING_ITERATIONS = 50
_RADIUS_SLACK = 1.05


class QuadraticModel(NamedTuple):
    """A quadratic model of the loss, in a basis where its curvature has magnitude 1, or less if the loss is flat.

    Attributes:
        basis: The basis vectors as columns, of shape (p, p).
        score: The gradient along `basis`.
        hessian: The Hessian along `basis`.
        curvature: The ascending eigenvalues, along `basis`, of the matrix that was whitened: each near -1, 0 or 1.
        scales: The square root of each parameter's diagonal curvature.
        mean_score_variance: The mean variance of the scores. A step whose length is its square root is one standard
            error.
        evaluation_basis: The basis in which the loss was evaluated.
        change_of_basis: The change of basis, with `basis` = `evaluation_basis` @ `change_of_basis`.
    """

    basis: FloatArray
    score: FloatArray
    hessian: FloatArray
    curvature: FloatArray
    scales: FloatArray
    mean_score_variance: float
    evaluation_basis: FloatArray
    change_of_basis: FloatArray


def build_model(
    evaluation: PointEvaluation, matrix: FloatArray, theta: FloatArray, basis: FloatArray
) -> QuadraticModel:
    """Build the quadratic model that whitens `matrix`, the Hessian or information evaluated along `basis`."""
    equilibration = np.sqrt(np.abs(matrix).max(axis=1) if not matrix.diagonal().all() else np.abs(matrix.diagonal()))
    equilibration[equilibration == 0] = 1.0
    symmetric = (matrix + matrix.T) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric / np.outer(equilibration, equilibration))
    # factor' factor is the equilibrated matrix with its eigenvalues made positive, in the original units.
    factor = np.sqrt(np.abs(eigenvalues))[:, None] * eigenvectors.T * equilibration
    row_norms = np.linalg.norm(basis, axis=1)
    inverse_basis = np.linalg.inv(basis / row_norms[:, None]) / row_norms
    scales = np.linalg.norm(factor @ inverse_basis, axis=0)
    fallback_scales = np.sqrt(evaluation.value_magnitude or 1.0) / np.maximum(np.abs(theta), 1.0)
    scales = np.where(scales > _MIN_PARAMETER_SCALE, scales, fallback_scales)
    ridge = np.sqrt(_ZERO_RELATIVE_CURVATURE) * scales[:, None] * basis
    transform = np.linalg.inv(np.linalg.qr(np.vstack([factor, ridge]), mode="r"))
    curvature, axes = np.linalg.eigh(transform.T @ symmetric @ transform)
    transform = transform @ axes
    return QuadraticModel(
        basis=basis @ transform,
        score=evaluation.gradient @ transform,
        hessian=transform.T @ evaluation.hessian @ transform,
        curvature=curvature,
        scales=scales,
        mean_score_variance=float(np.trace(transform.T @ evaluation.gradient_covariance @ transform)) / len(theta),
        evaluation_basis=basis,
        change_of_basis=transform,
    )


def select_model(evaluation: PointEvaluation, theta: FloatArray, basis: FloatArray) -> QuadraticModel:
    """Build the model from the Hessian near a minimum, and elsewhere from the information, which is more reliable."""
    model = build_model(evaluation, evaluation.information, theta, basis)
    if (
        model.score @ model.score < _HESSIAN_SWITCH_DECREMENT * evaluation.value_magnitude
        and not np.array_equal(evaluation.hessian, evaluation.information)
        and np.linalg.eigvalsh(model.hessian)[0] > _MIN_HESSIAN_EIGENVALUE
    ):
        return build_model(evaluation, evaluation.hessian, theta, basis)
    return model


def solve_subproblem(score: FloatArray, metric: FloatArray, radius: float) -> tuple[FloatArray, float]:
    """Minimize score'u + |u|^2 / 2 subject to |metric u| <= radius, and return u and |metric u|."""
    _, singular_values, axes = np.linalg.svd(metric)
    rotated_score = axes @ score
    damping = 0.0
    for _ in range(_MAX_DAMPING_ITERATIONS):
        components = singular_values * rotated_score / (1 + damping * singular_values**2)
        length = float(np.linalg.norm(components))
        if length <= _RADIUS_SLACK * radius:
            break
        derivative = ((components / length) ** 2 / (damping + singular_values**-2)).sum()
        damping += (np.divide(length, radius) - 1) / derivative
    return -(rotated_score / (1 + damping * singular_values**2)) @ axes, length
