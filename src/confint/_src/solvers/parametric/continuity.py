"""A finite-difference check that a `ParametricLoss` is differentiable near its estimate.

Derivatives omit the contribution of discontinuities in the loss or its scores. To detect them, each row's loss and
scores are evaluated at five equally spaced points on a line through the estimate. When the interval is halved, their
fourth difference decreases by a factor of 16 if they are smooth, is unchanged at a jump, and increases at a pole.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import EPSILON, FloatArray
from confint._src.base.errors import NotEstimableError
from confint._src.solvers.parametric.objective import ParametricObjective, select_representative_rows

_NEGLIGIBLE_ROUGHNESS = 1e-3  # relative to a typical score
_MAX_SMOOTH_ROUGHNESS = 1e-2  # relative to a typical score
_PROBE_STANDARD_ERRORS = 3  # the half-length of the probe line, in standard errors of the representative rows
_MAX_SUBDIVISIONS = 16
_MAX_TRUNCATIONS = 4
_GRID_POINT_COUNT = 17
_GRID_OFFSET = 1e-3  # keeps the grid off the estimate, which may itself be a non-differentiable point
_CANDIDATE_DIRECTION_COUNT = 100
_PERFECT_FIT_LOSS_RATIO = 1e-20  # relative to the mean squared outcome
_ROUNDING_PERTURBATION = 1e-10  # relative to the parameters
_MIN_SCALE = 1e-300
_MIN_JUMP_FRACTION = 0.05  # of the fourth difference
_POLE_GROWTH_FACTOR = 1e3  # relative to the largest value on the grid
_MIN_POLE_DISTANCE = 0.05
_MIN_POLE_ROW_FRACTION = 0.75
_BISECTION_TOLERANCE = 3e-14


class _ProbeInterval(NamedTuple):
    """An interval of the probe line.

    Attributes:
        roughness: The largest scaled fourth difference.
        roughness_index: The index of that difference: the row, and the component (0 for the loss, then the scores).
        lower_bound: The lower endpoint.
        upper_bound: The upper endpoint.
        values: The losses and scores at five equally spaced points, each of shape (rows, components).
    """

    roughness: float
    roughness_index: tuple[int, int]
    lower_bound: float
    upper_bound: float
    values: list[FloatArray]


def build_probe_direction(dimension: int) -> FloatArray:
    """Build a direction whose components are all nonzero and in no simple ratio."""
    magnitudes = 1 + np.sqrt(np.arange(2, dimension + 2)) % 1
    return np.asarray(magnitudes * (-1) ** np.arange(dimension) / np.sqrt(2 * dimension))


def select_balanced_step(basis: FloatArray) -> FloatArray:
    """Select a step of unit length in `basis` that changes every parameter, as a jump may involve only one."""
    candidates = np.random.default_rng(0).normal(size=(len(basis), _CANDIDATE_DIRECTION_COUNT))
    r_factor = np.linalg.qr(basis.T).R  # invariant to the rotation of the basis, which depends on rounding error
    steps = r_factor.T * np.sign(r_factor.diagonal()) @ (candidates / np.linalg.norm(candidates, axis=0))
    relative_changes = np.abs(steps) / np.linalg.norm(basis, axis=1, keepdims=True)
    return np.asarray(steps[:, relative_changes.min(axis=0).argmax()])


def check_differentiability(
    objective: ParametricObjective, theta: FloatArray, basis: FloatArray, probe_step: FloatArray
) -> None:
    """Check that the loss and the scores have no jump within `probe_step`, about one standard error, of `theta`.

    Raises:
        NotEstimableError: If they have one.
    """
    if objective.loss.may_be_nonsmooth:
        row_values = select_representative_rows(objective.design_matrix, objective.loss)
        subsample_step = _PROBE_STANDARD_ERRORS * probe_step * np.sqrt(objective.row_count / row_values.shape[1])
        _check_line(objective, row_values, theta, basis, subsample_step)


def _check_line(
    objective: ParametricObjective, row_values: FloatArray, theta: FloatArray, basis: FloatArray, probe_step: FloatArray
) -> None:
    """Search the line theta + position * probe_step, for positions in [-1, 1], for a jump.

    A pole or extreme curvature is not a jump but can hide one, so the line is then truncated and searched again.
    """
    loss = objective.loss

    def evaluate_at(position: float, origin: FloatArray = theta) -> FloatArray:
        """Evaluate the loss and the scores, of shape (rows, components), at one position on the line."""
        derivatives = loss.evaluate_derivatives(origin + position * probe_step, basis, row_values)
        return np.vstack([derivatives.losses, derivatives.compute_scores()]).T

    center = evaluate_at(_GRID_OFFSET)
    if loss.is_least_squares and center[:, 0].mean() < _PERFECT_FIT_LOSS_RATIO * np.mean(row_values[-1] ** 2):
        return  # the residuals are so small that their rounding error would be mistaken for jumps
    scales = np.r_[np.std(center[:, 0]), np.sqrt(np.mean(center[:, 1:] ** 2, axis=0))] + _MIN_SCALE
    # In a nearly perfect fit, rounding causes jumps about as large as the effect of the parameters' last digits.
    perturbed = evaluate_at(_GRID_OFFSET, theta * (1 + _ROUNDING_PERTURBATION * build_probe_direction(len(theta))))
    max_changes = np.nan_to_num(np.abs(perturbed - center), posinf=0.0).max(axis=0)
    rounding_errors = 64 * EPSILON / _ROUNDING_PERTURBATION * max_changes
    scales = np.maximum(scales, rounding_errors / _NEGLIGIBLE_ROUGHNESS)

    bounds = [-1.0, 1.0]
    for _ in range(_MAX_TRUNCATIONS + 1):
        positions = np.linspace(bounds[0], bounds[1], _GRID_POINT_COUNT) + _GRID_OFFSET
        grid_values = [evaluate_at(position) for position in positions]
        interval = _find_roughest_interval(evaluate_at, positions, grid_values, scales)
        if interval is None:
            return
        row, component = interval.roughness_index
        min_jump = max(_MIN_JUMP_FRACTION * interval.roughness * scales[component], rounding_errors[component])
        low, high, endpoint_values = _locate_jump(evaluate_at, interval, min_jump)
        grid_maximum = np.fmax.reduce([abs(values[interval.roughness_index]) for values in grid_values])
        is_pole = not np.abs(endpoint_values).max() <= _POLE_GROWTH_FACTOR * grid_maximum
        is_jump = abs(endpoint_values[1] - endpoint_values[0]) > min_jump and np.isfinite(endpoint_values).all()
        if is_jump and not is_pole and abs(low) > _MIN_POLE_DISTANCE:
            # Where the width of a sigmoid crosses zero, the pole is bounded and appears as a jump in most rows.
            row_has_jump = np.abs(evaluate_at(high) - evaluate_at(low))[:, 0] > _NEGLIGIBLE_ROUGHNESS * scales[0]
            affects_most_rows = bool(np.mean(row_has_jump) > _MIN_POLE_ROW_FRACTION)
            low_theta = theta + low * probe_step
            high_theta = theta + high * probe_step
            is_pole = affects_most_rows and loss.has_pole_between(low_theta, high_theta, theta, row_values[:, row])
        if is_jump and not is_pole:
            subject = (
                "The equations are step functions" if loss.is_equations else "The loss is a non-differentiable function"
            )
            raise NotEstimableError(
                f"{subject} of the parameters near {objective.format_coefficients(theta)}, so standard errors cannot "
                "be computed from derivatives. For quantiles, use quantile() or quantreg(). Otherwise, smooth the "
                "function over at least one standard error."
            )
        if not is_pole and interval.roughness < _MAX_SMOOTH_ROUGHNESS:
            return
        bounds[int(low > 0)] = low / 2


def _find_roughest_interval(
    evaluate_at: Callable[[float], FloatArray], positions: FloatArray, grid_values: list[FloatArray], scales: FloatArray
) -> _ProbeInterval | None:
    """Subdivide the roughest interval repeatedly, so that smooth curvature cannot outweigh a jump.

    Returns:
        The roughest remaining interval, or None if every fourth difference is negligible.
    """

    def measure_interval(low: float, high: float, values: list[FloatArray]) -> _ProbeInterval:
        """Find the largest scaled fourth difference of five equally spaced values."""
        differences = np.abs(values[0] + values[4] - 4 * (values[1] + values[3]) + 6 * values[2]) / scales
        differences[~np.isfinite(differences)] = 0.0
        row, component = divmod(int(differences.argmax()), len(scales))
        roughness = float(differences[row, component])
        return _ProbeInterval(
            roughness=roughness, roughness_index=(row, component), lower_bound=low, upper_bound=high, values=values
        )

    def split_interval(interval: _ProbeInterval) -> list[_ProbeInterval]:
        """Split an interval into two halves, reusing its five values."""
        points = np.linspace(interval.lower_bound, interval.upper_bound, 9)
        values = [evaluate_at(points[index]) if index % 2 else interval.values[index // 2] for index in range(9)]
        return [measure_interval(points[0], points[4], values[:5]), measure_interval(points[4], points[8], values[4:])]

    # The central interval, from index 6, covers a function that is undefined a short distance away on both sides.
    intervals = [
        measure_interval(positions[start], positions[start + 4], grid_values[start : start + 5])
        for start in (0, 4, 6, 8, 12)
    ]
    for remaining_splits in range(_MAX_SUBDIVISIONS, -1, -1):
        intervals = sorted(intervals, key=lambda interval: -interval.roughness)[: remaining_splits + 1]
        if intervals[0].roughness < _NEGLIGIBLE_ROUGHNESS:
            return None
        if remaining_splits:
            intervals[:1] = split_interval(intervals[0])
    return intervals[0]


def _locate_jump(
    evaluate_at: Callable[[float], FloatArray], interval: _ProbeInterval, min_jump: float
) -> tuple[float, float, FloatArray]:
    """Bisect toward the roughest value's largest deviation from its linear trend, stopping below `min_jump`.

    Returns:
        The lower and upper positions of the final bracket, and the two values there.
    """
    low = interval.lower_bound
    high = interval.upper_bound
    initial_values = np.array([values[interval.roughness_index] for values in interval.values])
    endpoint_values = initial_values[[0, 4]]
    slope = 4 * float(np.median(np.diff(initial_values))) / (high - low)
    while (
        high - low > _BISECTION_TOLERANCE
        and abs(endpoint_values[1] - endpoint_values[0]) + abs(slope) * (high - low) > min_jump
    ):
        midpoint = (low + high) / 2
        value = evaluate_at(midpoint)[interval.roughness_index]
        lower_deviation = abs(value - endpoint_values[0] - slope * (midpoint - low))
        upper_deviation = abs(endpoint_values[1] - value - slope * (high - midpoint))
        if lower_deviation > upper_deviation:
            high = midpoint
            endpoint_values[1] = value
        else:
            low = midpoint
            endpoint_values[0] = value
    return low, high, endpoint_values
