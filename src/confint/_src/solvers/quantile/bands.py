"""Exact quantile regression on many rows, by the preprocessing of Portnoy and Koenker (1997).

A row whose residual has a known sign adds only a linear term to the loss, so all such rows can be aggregated into one
pseudo-observation. The other rows, in a band around the fitted values, form the active set. If every aggregated row
has the assumed sign at the solution of the reduced problem, that solution is exact. The band can be narrow because
Newton steps, with a Hessian estimated from the density of rows in the band, first bring the fit close to the solution.

Throughout, `q` is the quantile level, `x` holds weighted, whitened regressors of shape (p, m), and `y` holds weighted
outcomes of shape (m,).
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.base.lazy import cached_property
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import BlockSource, as_random_access
from confint._src.blocks.design_block import DesignBlock
from confint._src.kernels.interior import classify_residual_signs, flag_threshold_crossings
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import accumulate_weighted_sum, compute_linear_predictor
from confint._src.kernels.threads import get_thread_buffer, parallel_map
from confint._src.solvers.preconditioning import compute_newton_step
from confint._src.solvers.quantile.interior_point import move_to_vertex, solve_interior_point
from confint._src.solvers.solution import ModelSolution

_MAX_NEWTON_STEPS = 5
_MAX_RECENTERINGS = 3
_BAND_GROWTH_FACTOR = 3
_MAX_DIRECT_BANDS = 4  # a sample of at most this many bands is solved without preprocessing
_MAX_DIRECT_ROWS = 1_000  # a sample of this size is always solved without preprocessing
_RELATIVE_RIDGE = 0.01  # relative to the mean diagonal element of the Hessian
_MIN_RELATIVE_RADIUS = 1e-12  # relative to the norm of the coefficients
_MAX_STEP_TO_RADIUS_RATIO = 1e3
_EXACT_TOLERANCE = 1e-9
_START_TOLERANCE = 1e-3
_TIE_MARGIN_FACTOR = 1.001
_TIE_MARGIN_FRACTION = 1e-3
_REFERENCE_DISTANCE_LEVEL = 0.9  # the quantile of the distances that scales the margin for ties
_COST_PER_ELEMENT = 100
_MIN_DIVISOR = 1e-300

# A block's contribution to an active set: x, y, spreads, the negative gradient and the misclassified row count.
_BlockContribution = tuple[FloatArray, FloatArray, FloatArray, FloatArray, int]


class QuantileFit(NamedTuple):
    """A fitted quantile: the coefficients in the blocks' coordinates, and each row's fitted value."""

    coefficients: FloatArray
    fitted_values: FloatArray


class _PassRequest(NamedTuple):
    """A request for a pass that classifies the rows.

    Attributes:
        q: The quantile level.
        beta: The coefficients at the center of the band.
        half_width: The half-width of the band for a row of unit spread.
        fitted_values: The output array for each row's fitted value.
        row_classes: Each row's class, which the pass updates: 1 above the band, -1 below it, and 0 within it.
    """

    q: float
    beta: FloatArray
    half_width: float
    fitted_values: FloatArray
    row_classes: IntArray


class _ActiveSet(NamedTuple):
    """The result of a pass: the rows within the band, each multiplied by its weight, and a summary of the others.

    Attributes:
        beta: The coefficients at the center of the band.
        half_width: The half-width of the band for a row of unit spread.
        x: The regressors of the rows in the band.
        y: Their outcomes.
        fitted_value_scales: The standard errors of their fitted values, up to a common factor.
        inactive_negative_gradient: The negative gradient of the loss of all other rows.
        misclassified_count: The number of rows that are not on their previously assumed side.
    """

    beta: FloatArray
    half_width: float
    x: FloatArray
    y: FloatArray
    fitted_value_scales: FloatArray
    inactive_negative_gradient: FloatArray
    misclassified_count: int

    def compute_step(self, q: float) -> FloatArray:
        """Compute the Newton step, with a ridge for directions that the band lacks, such as a rare category's."""
        hessian = self.x / (2 * self.half_width * self.fitted_value_scales) @ self.x.T
        hessian += _RELATIVE_RIDGE * np.trace(hessian) / len(hessian) * np.eye(len(hessian))
        negative_gradient = self.inactive_negative_gradient + self.x @ (q - (self.y < self.beta @ self.x))
        is_unaliased = np.ones((1, len(negative_gradient)), bool)
        return np.asarray(compute_newton_step(hessian[None], -negative_gradient[None], is_unaliased).step[0])

    def solve_reduced_problem(self, q: float) -> FloatArray | None:
        """Solve with the rows outside the band aggregated into one pseudo-observation with a large positive residual.

        Returns:
            The coefficients, or None if the fit approaches the pseudo-observation or moves far from the band.
        """
        if self.half_width == np.inf:
            return _solve_exactly(self.x, self.y, q, np.zeros(len(self.beta)))
        radius = 4 * self.half_width * np.sqrt(len(self.beta))
        gradient_norm = np.linalg.norm(self.inactive_negative_gradient)
        if not radius > _MIN_RELATIVE_RADIUS * np.linalg.norm(self.beta):  # rounding error would hide the step
            return None
        x = np.column_stack([self.x, self.inactive_negative_gradient / q])
        y = np.append(self.y, (self.beta @ self.inactive_negative_gradient + radius * gradient_norm) / q)
        beta = _solve_exactly(x, y, q, self.beta)
        step = beta - self.beta
        if (
            step @ self.inactive_negative_gradient <= radius * gradient_norm / 2
            and np.linalg.norm(step) < _MAX_STEP_TO_RADIUS_RATIO * radius
        ):
            return beta
        return None


def _solve_exactly(x: FloatArray, y: FloatArray, q: float, start: FloatArray) -> FloatArray:
    """Solve an in-memory problem by the interior-point method, and move to a vertex."""
    return move_to_vertex(x, y, q, solve_interior_point(x, y, q, start, _EXACT_TOLERANCE))


@dataclass(frozen=True, eq=False)
class PortnoyKoenkerSolver:
    """The quantile regression solver for one group's rows.

    Every `beta` is in the whitened coordinates of the least-squares fit, over its unaliased columns.

    Attributes:
        least_squares_solution: The least-squares solution for the same rows.
    """

    least_squares_solution: ModelSolution

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return int(self.least_squares_solution.design_matrix.group_sizes[0])

    @cached_property
    def whitening_matrix(self) -> FloatArray:
        """The map from the blocks' columns to the whitened, unaliased columns."""
        return np.asarray(
            self.least_squares_solution.whitening_matrix[0, self.least_squares_solution.preconditioner.is_unaliased[0]]
        )

    @cached_property
    def band_size(self) -> int:
        """The row count of the subsample and of a band, such that one Newton step from the former is in the latter."""
        return int(3 * np.sqrt(len(self.whitening_matrix) * self.row_count))

    @property
    def _step_cost(self) -> int:
        """The cost of one step on an active set, as a number of elements read."""
        return _COST_PER_ELEMENT * self.band_size * len(self.whitening_matrix)

    def fit_quantiles(self, levels: Sequence[float]) -> list[QuantileFit]:
        """Fit quantile levels that are all near `levels[0]`, sharing the passes over the rows."""
        zero_start = np.zeros(len(self.whitening_matrix))
        is_small = self.row_count <= max(_MAX_DIRECT_BANDS * self.band_size, _MAX_DIRECT_ROWS)
        if select_strategy("quantile_solver", "direct" if is_small else "preprocessed") == "direct":
            x, y = self._load_rows(self.least_squares_solution.design_matrix)
            cost = _COST_PER_ELEMENT * x.size
            return list(parallel_map(lambda q: self._build_fit(_solve_exactly(x, y, q, zero_start)), levels, cost))

        start = solve_interior_point(
            *self._subsample[:2], levels[0], zero_start, _START_TOLERANCE * self.row_count / self.band_size
        )
        sides = np.zeros(self.row_count, np.int8)
        width = self._estimate_band_width(start, self.band_size)
        [band] = self._classify_rows([_PassRequest(levels[0], start, width, np.empty(self.row_count), sides)])
        outside_sum = self._row_scales_and_regressor_sum[1] - band.x.sum(axis=1)
        initial_bands = [
            band._replace(inactive_negative_gradient=band.inactive_negative_gradient + (q - levels[0]) * outside_sum)
            for q in levels
        ]
        searches = [
            self._search_quantile(q, initial_band, sides.copy())
            for q, initial_band in zip(levels, initial_bands, strict=True)
        ]
        states = dict(zip(searches, parallel_map(next, searches, self._step_cost), strict=True))
        while True:
            requests = {search: state for search, state in states.items() if isinstance(state, _PassRequest)}
            if not requests:
                return [state for state in states.values() if isinstance(state, QuantileFit)]
            tasks = [
                partial(search.send, band)
                for search, band in zip(requests, self._classify_rows([*requests.values()]), strict=True)
            ]
            states.update(zip(requests, parallel_map(call, tasks, self._step_cost), strict=True))

    def _build_fit(self, beta: FloatArray) -> QuantileFit:
        """Convert `beta` to the blocks' coordinates and compute the fitted values."""
        coefficients = beta @ self.whitening_matrix
        return QuantileFit(
            coefficients,
            np.concatenate(
                list(self.least_squares_solution.design_matrix.map_blocks(lambda block: coefficients @ block.x))
            ),
        )

    def _load_rows(self, rows: BlockSource) -> tuple[FloatArray, FloatArray]:
        """Load the weighted, whitened regressors and the weighted outcomes into memory."""
        values = np.concatenate(list(rows.map_blocks(lambda block: block.values * block.weights)), axis=1)
        return self.whitening_matrix @ values[:-1], values[-1]

    @cached_property
    def _row_scales_and_regressor_sum(self) -> tuple[FloatArray, FloatArray]:
        """Each row's spread (its fitted value's standard error, up to a factor), and the regressors' weighted sum."""
        spreads = np.empty(self.row_count)

        def accumulate_block(block: DesignBlock, regressor_sum: FloatArray) -> None:
            """Write the block's spreads and add its whitened regressors to `regressor_sum`."""
            whitened = self.least_squares_solution.whiten_regressors(block)
            np.sqrt(compute_observation_dot_products(whitened, whitened) + _MIN_DIVISOR, out=spreads[block.pass_slice])
            accumulate_weighted_sum(whitened, block.weights, block.segments, regressor_sum)

        [regressor_sum] = self.least_squares_solution.design_matrix.reduce_blocks(
            accumulate_block, (self.least_squares_solution.coefficient_count,)
        )
        return spreads, regressor_sum[0, self.least_squares_solution.preconditioner.is_unaliased[0]]

    @cached_property
    def _subsample(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """A subsample's `x` and `y`, multiplied by the sampling weights, and those weights.

        Sampling is proportional to the spread, so that rare categories are included. The draw affects only the speed,
        so it uses a fixed seed.
        """
        spreads = self._row_scales_and_regressor_sum[0]
        stratum_width = spreads.sum() / self.band_size
        thresholds = (np.arange(self.band_size) + np.random.default_rng(0).random(self.band_size)) * stratum_width
        is_sampled = np.zeros(self.row_count, bool)
        flag_threshold_crossings(spreads, thresholds, is_sampled)
        indices = np.flatnonzero(is_sampled)
        x, y = self._load_rows(as_random_access(self.least_squares_solution.design_matrix).select_rows(indices))
        sampling_weights = np.maximum(stratum_width / spreads[indices], 1.0)
        return x * sampling_weights, y * sampling_weights, sampling_weights

    def _estimate_band_width(self, beta: FloatArray, band_size: float) -> float:
        """Estimate the half-width of a band that holds about `band_size` rows and any that nearly tie with them."""
        x, y, sampling_weights = self._subsample
        distances = np.abs(y - beta @ x) / (np.sqrt(compute_observation_dot_products(x, x)) + _MIN_DIVISOR)
        order = distances.argsort()
        cumulative_weights = sampling_weights[order].cumsum()
        if 2 * band_size > cumulative_weights[-1]:
            return np.inf
        ranks = np.searchsorted(cumulative_weights, [band_size, _REFERENCE_DISTANCE_LEVEL * cumulative_weights[-1]])
        boundary_distance, reference_distance = distances[order[ranks]]
        tie_margin = _TIE_MARGIN_FRACTION * reference_distance * band_size / self.row_count
        return float(_TIE_MARGIN_FACTOR * boundary_distance + tie_margin) + _MIN_DIVISOR

    def _search_quantile(
        self, q: float, band: _ActiveSet, sides: IntArray
    ) -> Generator[_PassRequest | QuantileFit, _ActiveSet, None]:
        """Solve one level from an initial `band`: yield pass requests, receive their results, then yield the fit."""
        band_size = self.band_size
        recentering_count = 0
        fitted_values = np.empty(self.row_count)

        def build_request(beta: FloatArray, width: float = 0.0) -> _PassRequest:
            """Request a band around `beta`. A `width` of 0 is estimated from the current `band_size`."""
            width = width or self._estimate_band_width(beta, band_size)
            return _PassRequest(q=q, beta=beta, half_width=width, fitted_values=fitted_values, row_classes=sides)

        while True:
            step = band.compute_step(q)
            for _ in range(_MAX_NEWTON_STEPS if band.half_width < np.inf else 0):
                if not step @ step > band.half_width**2 * max(len(step) / 12, 0.6):
                    break  # the step would change the sign of no residual outside the band
                next_band = yield build_request(band.beta + step)
                next_step = next_band.compute_step(q)
                if not next_step @ next_step < step @ step / 2:
                    band = yield build_request(band.beta, band.half_width)
                    break
                band = next_band
                step = next_step
            beta = band.solve_reduced_problem(q)
            if beta is not None:
                verification = yield build_request(beta, band.half_width)
                if not verification.misclassified_count:
                    break
                if verification.misclassified_count < band_size / 10 and recentering_count < _MAX_RECENTERINGS:
                    recentering_count += 1
                    band = verification
                    continue
            band_size *= _BAND_GROWTH_FACTOR
            band = yield build_request(band.beta)
        yield QuantileFit(verification.beta @ self.whitening_matrix, fitted_values)

    def _classify_rows(self, requests: list[_PassRequest]) -> list[_ActiveSet]:
        """Build the active set of every request in a single pass over the rows."""
        rows = self.least_squares_solution.design_matrix
        request_coefficients = [(request.beta @ self.whitening_matrix)[None] for request in requests]

        def classify_block(block: DesignBlock, request: _PassRequest, coefficients: FloatArray) -> _BlockContribution:
            """Classify one block's rows for one request."""
            negative_gradients = get_thread_buffer("eta", 1, block.size)[0]
            fitted_values = request.fitted_values[block.pass_slice]
            sides = request.row_classes[block.pass_slice]
            spreads = self._row_scales_and_regressor_sum[0][block.pass_slice]
            gradient_sum = np.zeros((1, rows.coefficient_count))
            compute_linear_predictor(block.x, coefficients, block.segments, fitted_values)
            misclassified_count = classify_residual_signs(
                block.outcomes[0],
                fitted_values,
                block.weights,
                spreads,
                request.q,
                request.half_width,
                sides,
                negative_gradients,
            )
            accumulate_weighted_sum(block.x, negative_gradients, block.segments, gradient_sum)
            band_indices = (sides == 0).nonzero()[0]
            weights = block.weights[band_indices]
            values = block.values.take(band_indices, 1) * weights
            x = self.whitening_matrix @ values[:-1]
            return x, values[-1].copy(), spreads[band_indices] * weights, gradient_sum[0], misclassified_count

        def merge_contributions(request: _PassRequest, contributions: Sequence[_BlockContribution]) -> _ActiveSet:
            """Concatenate the blocks' contributions to one request."""
            *row_arrays, gradient_sums, misclassified_counts = zip(*contributions, strict=True)
            x, y, spreads = (np.concatenate(arrays, axis=-1) for arrays in row_arrays)
            return _ActiveSet(
                beta=request.beta,
                half_width=request.half_width,
                x=x,
                y=y,
                fitted_value_scales=spreads,
                inactive_negative_gradient=self.whitening_matrix @ sum(gradient_sums),
                misclassified_count=sum(misclassified_counts),
            )

        pairs = list(zip(requests, request_coefficients, strict=True))
        contributions_by_block = rows.map_blocks(lambda block: [classify_block(block, *pair) for pair in pairs])
        tasks = [
            partial(merge_contributions, request, contributions)
            for request, contributions in zip(requests, zip(*contributions_by_block, strict=True), strict=True)
        ]
        return list(parallel_map(call, tasks, self._step_cost))
