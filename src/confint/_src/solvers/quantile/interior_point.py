"""In-memory quantile regression: the Frisch-Newton interior-point method, followed by a move to an optimal vertex.

Throughout, `x` holds the regressors, of shape (p, n), `y` the outcome, of shape (n,), and `q` is the quantile level.
See Portnoy and Koenker (1997).
"""

import numpy as np

from confint._src.base.arrays import FloatArray
from confint._src.base.errors import ConvergenceError
from confint._src.kernels.interior import take_interior_point_steps
from confint._src.kernels.leverage import compute_observation_dot_products

_MAX_ITERATIONS = 2_000  # about 15 are typical, but a quantile at the edge of many tied outcomes may need hundreds
_MAX_ITERATIONS_PER_CALL = 50
_MAX_OPERATIONS_PER_CALL = 2e9  # the compiled kernel cannot be interrupted
_SCALE_SAMPLE_SIZE = 512
_OUTCOME_CLIP_RATIO = 1e10  # relative to the scale of the outcome
_MIN_RELATIVE_GAP = 1e-15  # relative to the scale of the outcome
_INITIAL_SLACK = 0.3  # relative to the scale of the residuals
_UNIQUE_VERTEX_RATIO = 1e-3  # the move to the vertex, relative to the distance of the next nearest row
_ORTHOGONALITY_TOLERANCE = 1e-9


def estimate_residual_scale(residuals: FloatArray) -> float:
    """Estimate a scale of the residuals that outliers do not inflate and ties do not reduce to zero."""
    magnitudes = np.abs(residuals[:: len(residuals) // _SCALE_SAMPLE_SIZE + 1])
    middle = len(magnitudes) // 2
    return float(np.partition(magnitudes, middle)[middle] or magnitudes.mean() or np.abs(residuals).max())


def solve_interior_point(x: FloatArray, y: FloatArray, q: float, beta: FloatArray, tolerance: float) -> FloatArray:
    """Run the interior-point method from `beta`, with extreme outcomes clipped.

    Only the sign of an extreme residual affects the solution, so clipping preserves the other rows' precision. The
    fit is repeated without clipping if a fitted value approaches its clipped outcome.
    """
    limit = _OUTCOME_CLIP_RATIO * estimate_residual_scale(y)
    clipped = np.clip(y, -limit, limit)
    coefficients = _run_frisch_newton(x, clipped, q, beta, tolerance)
    if (np.abs(coefficients @ x)[clipped != y] < limit / 2).all():
        return coefficients
    return _run_frisch_newton(x, y, q, beta, tolerance)


def _run_frisch_newton(x: FloatArray, y: FloatArray, q: float, beta: FloatArray, tolerance: float) -> FloatArray:
    """Find coefficients whose loss is within `tolerance` times the residual scale of the minimum.

    The dual problem has a variable a in [0, 1] for each row, with x a = (1 - q) x 1. Each residual is u - v for
    nonnegative slacks u and v, and at the optimum a v = (1 - a) u = 0.
    """
    residuals = y - beta @ x
    x = np.ascontiguousarray(x)
    beta = beta.copy()
    scale = estimate_residual_scale(residuals)
    min_gap = _MIN_RELATIVE_GAP * estimate_residual_scale(y)
    duals = np.array([np.full(len(y), 1 - q), np.full(len(y), q)])
    slacks = np.maximum([-residuals, residuals], 0.0) + _INITIAL_SLACK * scale
    operations_per_iteration = x.size * (len(x) + 20)
    iterations_per_call = int(np.clip(_MAX_OPERATIONS_PER_CALL / operations_per_iteration, 1, _MAX_ITERATIONS_PER_CALL))
    for _ in range(_MAX_ITERATIONS // iterations_per_call + 4):
        target_gap = max(tolerance * scale, min_gap)
        duality_gap = take_interior_point_steps(x, q, duals, slacks, beta, target_gap, iterations_per_call)
        if duality_gap <= target_gap:
            scale = estimate_residual_scale(y - beta @ x)
        if duality_gap <= max(tolerance * scale, min_gap):
            return beta
    raise ConvergenceError("The quantile regression did not converge. Check the data for extreme values.")


def move_to_vertex(x: FloatArray, y: FloatArray, q: float, beta: FloatArray) -> FloatArray:
    """Move from `beta` to coefficients that interpolate p rows, without increasing the loss.

    Each move keeps the rows interpolated so far, follows a non-ascending direction, and stops at the next row.
    """
    p = len(x)
    row_norms = np.sqrt(compute_observation_dot_products(x, x))
    residuals = y - beta @ x
    if len(y) > p:  # if the minimum is unique, the p nearest rows are almost interpolated already
        distances = np.abs(residuals) / row_norms
        *nearest_rows, next_row = np.argpartition(distances, p)[: p + 1]
        norms = row_norms[nearest_rows]
        step, rank = _interpolate_rows(x[:, nearest_rows] / norms, residuals[nearest_rows] / norms)
        if rank == p and np.linalg.norm(step) < _UNIQUE_VERTEX_RATIO * distances[next_row]:
            return beta + step

    projector = np.eye(p)  # onto the directions that leave the interpolated rows unchanged
    interpolated_rows = []
    negative_gradient = x @ (q - (residuals < 0))
    for _ in range(p):
        direction = projector @ (projector @ negative_gradient)
        if np.linalg.norm(direction) <= _ORTHOGONALITY_TOLERANCE * np.linalg.norm(negative_gradient):
            direction = projector[projector.diagonal().argmax()]
        slopes = direction @ x / np.linalg.norm(direction)
        can_cross = np.abs(slopes) > _ORTHOGONALITY_TOLERANCE * row_norms
        if not can_cross.any():  # none of these rows constrains the direction
            projector = projector - np.outer(direction, direction) / (direction @ direction)
            continue
        distances = np.where(can_cross, residuals / slopes, np.inf)
        forward_distances = np.where(distances >= 0, distances, np.inf)
        row = int(forward_distances.argmin() if np.isfinite(forward_distances.min()) else np.abs(distances).argmin())
        beta = beta + distances[row] * direction / np.linalg.norm(direction)
        residuals = residuals - distances[row] * slopes
        normal = projector @ (projector @ x[:, row])
        projector = projector - np.outer(normal, normal) / (normal @ normal)
        interpolated_rows.append(row)
    if not interpolated_rows:
        return beta
    norms = row_norms[interpolated_rows]
    step, _ = _interpolate_rows(x[:, interpolated_rows] / norms, (y - beta @ x)[interpolated_rows] / norms)
    return beta + step


def _interpolate_rows(x: FloatArray, residuals: FloatArray) -> tuple[FloatArray, int]:
    """Compute the minimum-norm step that makes `residuals` zero, and the rank of `x`."""
    step, _, rank, _ = np.linalg.lstsq(x.T, residuals)
    return np.asarray(step, np.float64), int(rank)
