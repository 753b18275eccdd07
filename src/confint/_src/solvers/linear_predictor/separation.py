"""Detection of separation: directions in which the loss decreases without attaining a minimum.

A direction b separates if it changes no row's eta against that row's recession direction, the one in which its loss
keeps decreasing, and changes some row's eta along it. Such directions are found by projection or linear programming
with constraint generation: passes over the data extend a working set of rows until no constraint is violated.
"""

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray, IntArray
from confint._src.blocks.block_source import BlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.columns import layout
from confint._src.kernels.leverage import compute_observation_dot_products
from confint._src.kernels.products import multiply_by_group_matrices
from confint._src.losses.base import LinearPredictorLoss

_MAX_CONSTRAINTS_PER_PASS = 200
_MIN_CONSTRAINTS_PER_PROJECTION = 20
_ITERATIONS_PER_CONSTRAINT = 30
_MIN_MARGIN = 1e-9
_SEPARATION_MARGIN_FACTOR = 100  # a change above this multiple of the margin is strictly positive
_PROJECTION_TOLERANCE = 1e-14
_FEASIBILITY_TOLERANCE = 1e-12
_MIN_PROJECTION_OBJECTIVE = 1e-4  # below this, the linear program decides
_MIN_DIVISOR = 1e-300


class SeparationDetector:
    """The cone of separating directions of one group's rows, in coordinates where the rows are well conditioned.

    Rows are scaled to unit norm, and directions lie within the unit cube.

    Attributes:
        design_matrix: The group's design matrix.
        loss: The loss, which gives each row's recession direction.
        whitening_matrix: The map from the blocks' p columns to the d coordinates of the cone, of shape (1, d, p).
        rounding_error: The rounding error in a row. A basis for nearly collinear columns magnifies it, and rows that no
            direction changes then appear to violate their constraints.
        eta_tolerance: A smaller change in a row's eta counts as zero.
        working_set: The normals of the working set of constraints, one per array row.
        active_set: The normals of the constraints that are active at the last projection.
        separating_direction: A direction that strictly separates every row detected so far, of shape (d,).
    """

    def __init__(
        self, rows: BlockSource, loss: LinearPredictorLoss, whitening_matrix: FloatArray, rounding_error: float
    ) -> None:
        """Start with an empty working set and a zero direction."""
        dimension = whitening_matrix.shape[1]
        self.design_matrix = rows
        self.loss = loss
        self.whitening_matrix = whitening_matrix
        self.rounding_error = rounding_error
        self.eta_tolerance = max(_MIN_MARGIN, 10 * rounding_error)
        self.working_set = np.zeros((0, dimension))
        self.active_set = self.working_set
        self.separating_direction = np.zeros(dimension)

    def _get_recession_signs(self, block: DesignBlock) -> FloatArray:
        """Get the sign of each row's recession direction, which is 0 if its eta must not change."""
        signs = self.loss.get_recession_direction(block.outcomes)
        assert signs is not None
        return signs

    def _compute_normals(self, regressors: FloatArray, signs: FloatArray) -> FloatArray:
        """Transform m rows to unit-norm constraint normals of shape (d, m), multiplied by `signs`."""
        normals = np.empty((len(self.separating_direction), len(signs)))
        multiply_by_group_matrices(self.whitening_matrix, regressors, layout.build_single_segment(len(signs)), normals)
        normals *= signs / np.maximum(np.sqrt(compute_observation_dot_products(normals, normals)), _MIN_DIVISOR)
        return normals

    def _project_onto_cone(self, objective: FloatArray) -> FloatArray | None:
        """Project `objective` onto the cone of the working set.

        With the normals as the rows of A, the projection is objective + Aᵀλ for the λ ≥ 0 that minimizes its norm
        (Moreau, 1962). Few constraints are active there, so each solve uses only those and the most violated ones.

        Returns:
            The projection, or None if it is not accurate to `eta_tolerance`.
        """
        from scipy.optimize import nnls

        projection = objective.copy()
        squared_norm = np.inf
        normals = self.active_set
        max_candidates = len(objective) // 4 + _MIN_CONSTRAINTS_PER_PROJECTION
        while True:
            if len(normals):
                try:
                    multipliers, _ = nnls(normals.T, -objective, maxiter=_ITERATIONS_PER_CONSTRAINT * len(normals))
                except RuntimeError:  # the iteration limit
                    return None
                # Large multipliers combine normals that differ only by rounding.
                if (
                    multipliers.sum() * max(self.rounding_error, EPSILON)
                    > _SEPARATION_MARGIN_FACTOR * self.eta_tolerance
                ):
                    return None
                projection = objective + multipliers @ normals
                self.active_set = normals[multipliers > 0]
            previous_squared_norm = squared_norm
            squared_norm = float(projection @ projection)
            margins = self.working_set @ projection
            violated = np.flatnonzero(margins < -max(_PROJECTION_TOLERANCE, self.rounding_error * squared_norm**0.5))
            if not squared_norm < previous_squared_norm or not len(violated):
                return projection
            candidates = self.working_set[violated[np.argsort(margins[violated])[:max_candidates]]]
            normals = np.concatenate([self.active_set, candidates])

    def _maximize_over_working_set(self, objective: FloatArray) -> FloatArray:
        """Find a direction with a large objective value that satisfies the working set, or zero if none exists.

        Projection is much faster than linear programming, so it is used whenever its result can be verified.
        """
        projection = self._project_onto_cone(objective)
        if projection is not None:
            if np.abs(projection).sum() <= self.eta_tolerance:
                return np.zeros_like(objective)
            projection /= np.abs(projection).max()
            tolerance = max(_FEASIBILITY_TOLERANCE, 10 * self.rounding_error)
            is_ascent = objective @ projection > _MIN_PROJECTION_OBJECTIVE
            if is_ascent and (self.working_set @ projection).min(initial=0) > -tolerance:
                return projection
        from scipy.optimize import linprog

        options = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10, "presolve": False}
        result = linprog(
            -objective,
            -self.working_set,
            np.full(len(self.working_set), self.rounding_error),
            bounds=(-1, 1),
            options=options,
        )
        # If the linear program is not solved, the group later fails to converge.
        return np.zeros_like(objective) if result.status != 0 else result.x

    def maximize_over_cone(self, objective: FloatArray) -> FloatArray:
        """Find a separating direction in the unit cube with a large objective value, or zero if none is positive."""

        def find_violated_constraints(block: DesignBlock) -> FloatArray:
            """Return the most violated normals only, as normalizing a row costs p times as much as testing it."""
            eta_changes = direction @ self.whitening_matrix[0] @ block.x
            recession_signs = self._get_recession_signs(block)
            signs = np.where(recession_signs == 0, -np.sign(eta_changes), recession_signs)
            indices = _select_most_violated(eta_changes * signs, 0.0)
            return self._compute_normals(block.x.take(indices, axis=1), signs[indices]).T

        objective = objective / max(float(np.abs(objective).max()), _MIN_DIVISOR)
        while True:
            direction = self._maximize_over_working_set(objective)
            if objective @ direction <= self.eta_tolerance:
                return np.zeros_like(direction)
            violated = np.concatenate([self.working_set[:0], *self.design_matrix.map_blocks(find_violated_constraints)])
            threshold = min((self.working_set @ direction).min(initial=0) - _FEASIBILITY_TOLERANCE, -self.eta_tolerance)
            violated = violated[_select_most_violated(violated @ direction, threshold)]
            if not len(violated):
                return direction
            self.working_set = np.concatenate([self.working_set, violated])

    def _classify_rows(self, block: DesignBlock) -> tuple[FloatArray, BoolArray]:
        """Return the normals, zero for rows whose eta must not change, and the mask of separated rows."""
        normals = self._compute_normals(block.x, self._get_recession_signs(block))
        return normals, self.separating_direction @ normals > _SEPARATION_MARGIN_FACTOR * self.eta_tolerance

    def find_separated_rows(self, block: DesignBlock) -> IntArray:
        """Return the table indices of the block's rows that `find_separating_direction` has separated."""
        return block.row_indices[self._classify_rows(block)[1]]

    def restrict_to_subspace(self, separated_rows: BlockSource, null_space: FloatArray) -> "SeparationDetector":
        """Express the same cone within the subspace that changes only `separated_rows`.

        Each row of `null_space` is a coefficient vector, and together they span that subspace.
        """
        is_unaliased = self.whitening_matrix[0].any(axis=1)
        if len(null_space) >= np.count_nonzero(is_unaliased):
            return self
        whitening = self.whitening_matrix[0][is_unaliased][:, is_unaliased]
        basis = np.zeros((len(is_unaliased), len(null_space)))
        basis[is_unaliased] = np.linalg.qr(np.linalg.solve(whitening.T, null_space.T[is_unaliased]))[0]
        restricted = SeparationDetector(separated_rows, self.loss, basis.T @ self.whitening_matrix, self.rounding_error)
        restricted.separating_direction = self.separating_direction @ basis
        return restricted

    def find_separating_direction(self) -> int:
        """Set `separating_direction` to one that separates every separable row, and count those rows."""

        def summarize_block(block: DesignBlock) -> tuple[int, FloatArray]:
            """Count the separated rows, and sum the normals of the others."""
            normals, is_separated = self._classify_rows(block)
            return int(np.count_nonzero(is_separated)), normals @ ~is_separated

        previous_count = -1
        while True:
            counts, normal_sums = zip(*self.design_matrix.map_blocks(summarize_block), strict=True)
            separated_count = sum(counts)
            if separated_count <= previous_count:
                return separated_count
            direction = self.maximize_over_cone(np.sum(normal_sums, axis=0))
            if not direction.any():
                return separated_count
            previous_count = separated_count
            self.separating_direction = self.separating_direction + direction

    def compute_limits(self, contrasts: FloatArray) -> FloatArray:
        """Compute the limit of each nonestimable contrast: +inf, -inf, or NaN if the data allow either sign.

        One direction often shows that many contrasts can diverge, so they are tested jointly while that makes
        progress, and individually afterwards.
        """
        objectives = np.array([contrasts, -contrasts]) / np.abs(contrasts).max(axis=1, keepdims=True)
        threshold = _SEPARATION_MARGIN_FACTOR * self.eta_tolerance
        can_diverge = objectives @ self.separating_direction > threshold
        has_progressed = True
        while has_progressed and np.count_nonzero(~can_diverge) > 2:
            is_selected = np.array([~can_diverge[0], can_diverge[0] & ~can_diverge[1]])
            diverges = objectives @ self.maximize_over_cone(objectives[is_selected].sum(axis=0)) > threshold
            has_progressed = bool((diverges & ~can_diverge).any())
            can_diverge = can_diverge | diverges
        for sign_index, contrast_index in np.argwhere(~can_diverge):
            if not can_diverge[sign_index, contrast_index]:
                can_diverge |= objectives @ self.maximize_over_cone(objectives[sign_index, contrast_index]) > threshold
        return np.where(can_diverge[0] == can_diverge[1], np.nan, np.where(can_diverge[0], np.inf, -np.inf))


def _select_most_violated(margins: FloatArray, threshold: float) -> IntArray:
    """Return the indices of the lowest distinct margins below `threshold`."""
    violated = np.flatnonzero(margins < threshold)
    return violated[np.unique(margins[violated], return_index=True)[1][:_MAX_CONSTRAINTS_PER_PASS]]
