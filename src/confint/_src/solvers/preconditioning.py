"""The solvers' preconditioning: columns centered on a typical value and, where needed, expressed in another basis.

Shapes use K for the number of groups and p for the number of coefficients.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from confint._src.base.arrays import EPSILON, BoolArray, FloatArray, IntArray
from confint._src.base.errors import BadValueError, format_value
from confint._src.blocks.block_source import BlockSource
from confint._src.kernels.factorizations import solve_newton_systems
from confint._src.kernels.jit import jit_fastmath, jit_strict

MAX_VARIANCE_INFLATION = 1e5  # the variance inflation up to which normal equations keep ten digits
_ESTIMABILITY_TOLERANCE = 1e-8  # relative to the centered regressors
_CENTERING_TOLERANCE = 1e-13  # relative to the centers
_MAX_SUM_OF_SQUARES = 1e300
_MIN_SUM_OF_SQUARES = 1e-280


class NewtonStep(NamedTuple):
    """The Newton step for each group's Hessian H and gradient g.

    Attributes:
        whitening_matrix: The lower triangular R with R H R' = I, of shape (K, p, p).
        step: -H^-1 g, of shape (K, p).
        max_variance_inflation: The largest variance inflation factor, of shape (K,).
        decrement: The Newton decrement g' H^-1 g, of shape (K,).
    """

    whitening_matrix: FloatArray
    step: FloatArray
    max_variance_inflation: FloatArray
    decrement: FloatArray


def compute_newton_step(
    hessians: FloatArray, gradients: FloatArray, is_unaliased: BoolArray, pivot_tolerance: float = EPSILON
) -> NewtonStep:
    """Compute each group's Newton step over its unaliased columns.

    A column whose Cholesky pivot is at most `pivot_tolerance` times its diagonal element is omitted, and the variance
    inflation is then infinite.
    """
    whitening = np.zeros(hessians.shape)
    steps = np.zeros(gradients.shape)
    diagnostics = np.zeros((2, len(is_unaliased)))
    hessians = np.ascontiguousarray(hessians)
    gradients = np.ascontiguousarray(gradients)
    solve_newton_systems(hessians, gradients, is_unaliased, pivot_tolerance, whitening, steps, diagnostics)
    return NewtonStep(
        whitening_matrix=whitening, step=steps, max_variance_inflation=diagnostics[0], decrement=diagnostics[1]
    )


@jit_fastmath
def _undo_centering(directions: FloatArray, centers: FloatArray, out: FloatArray) -> None:
    """Write each group's transposed `directions` to `out`, and subtract centers'direction from the intercept."""
    for group in range(len(out)):
        for direction in range(out.shape[2] if out.shape[1] else 0):
            shift = 0.0
            for term in range(out.shape[1]):
                out[group, term, direction] = directions[group, direction, term]
                shift += centers[group, term] * directions[group, direction, term]
            out[group, 0, direction] -= shift


@dataclass(frozen=True, eq=False)
class Preconditioner:
    """The map from the user's columns x to the columns that blocks hold, bases @ (x - origins).

    Attributes:
        centers: The center of each column, of shape (K, p).
        response_centers: The center of the outcome, of shape (K,).
        is_unaliased: Whether each column is unaliased, of shape (K, p).
        bases: The change of basis, of shape (K, p, p); None for the identity.
        aliases: For each aliased column j, row j is the linear combination of centered columns that is zero.
        column_tolerances: An error in each column's norm that its values do not show, of shape (K, p).
    """

    centers: FloatArray
    response_centers: FloatArray
    is_unaliased: BoolArray
    bases: FloatArray | None = None
    aliases: FloatArray | None = None
    column_tolerances: FloatArray | None = None

    @staticmethod
    def from_design_matrix(rows: BlockSource) -> "Preconditioner":
        """Build the initial preconditioner, with the centers of `rows`, no basis and no aliased columns."""
        centers = np.zeros((rows.group_count, rows.coefficient_count)) if rows.centers is None else rows.centers
        return Preconditioner(
            centers=centers[:, : rows.coefficient_count].copy(),
            response_centers=centers[:, -1]
            if centers.shape[1] > rows.coefficient_count
            else np.zeros(rows.group_count),
            is_unaliased=np.ones((rows.group_count, rows.coefficient_count), bool),
            column_tolerances=rows.column_tolerances,
        )

    def select_groups(self, groups: int | IntArray) -> "Preconditioner":
        """Select one or several groups."""
        index = groups if isinstance(groups, np.ndarray) else slice(groups, groups + 1)
        return replace(self, **{name: value[index] for name, value in self.__dict__.items() if value is not None})

    def compute_term_contrasts(self, directions: FloatArray) -> FloatArray:
        """Map d `directions`, of shape (K, d, p), to each term's change along them, of shape (K, p, d)."""
        directions = np.ascontiguousarray(directions if self.bases is None else directions @ self.bases)
        changes = np.empty((len(directions), *directions.shape[:0:-1]))
        _undo_centering(directions, self.centers, changes)
        return changes

    def compute_term_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Convert coefficients in the blocks' coordinates to those of the user's terms."""
        estimates = self.compute_term_contrasts(coefficients[:, None])[:, :, 0]
        estimates[:, 0] += self.response_centers
        return estimates

    def find_nonestimable_rows(self, centered: FloatArray, group: int) -> BoolArray:
        """Test whether eta depends on an aliased coefficient, for m points with `centered` regressors (p, m)."""
        if self.aliases is None:
            return np.zeros(centered.shape[1], bool)
        aliases = self.aliases[group, ~self.is_unaliased[group]]
        centering_error = _CENTERING_TOLERANCE * np.abs(self.centers[group, :, None])
        tolerance = np.abs(aliases) @ (_ESTIMABILITY_TOLERANCE * np.abs(centered) + centering_error)
        return np.asarray((np.abs(aliases @ centered) > tolerance).any(axis=0))

    def estimate_basis_error(self, group: int) -> float:
        """Estimate the relative rounding error that the change of basis adds to the values in blocks."""
        if self.bases is None:
            return 0.0
        basis = self.bases[group][np.ix_(self.is_unaliased[group], self.is_unaliased[group])]
        column_norms = np.linalg.norm(np.linalg.inv(basis), axis=1)
        return 8 * EPSILON * float((np.abs(basis) @ column_norms).max(initial=0))

    def find_nonestimable_terms(self, group: int, was_unaliased: BoolArray) -> BoolArray:
        """Find the terms made nonestimable by the columns that are aliased now but true in `was_unaliased`."""
        terms = np.eye(len(was_unaliased))
        terms[:, 0] -= self.centers[group]
        return replace(self, is_unaliased=self.is_unaliased | ~was_unaliased).find_nonestimable_rows(terms, group)


@jit_strict
def _find_out_of_range_column(hessians: FloatArray, column_count: int) -> int:
    """Return the first column whose sum of squares is near overflow or underflow, or -1."""
    for column in range(column_count):
        largest = 0.0
        for group in range(len(hessians)):
            if not hessians[group, column, column] < _MAX_SUM_OF_SQUARES:
                return column
            largest = max(largest, hessians[group, column, column])
        if 0 < largest <= _MIN_SUM_OF_SQUARES:
            return column
    return -1


def check_column_range(rows: BlockSource, hessians: FloatArray) -> None:
    """Raise BadValueError for an interaction or transform whose squares are outside the range of float64."""
    column = _find_out_of_range_column(hessians, rows.coefficient_count)
    if column >= 0:
        name = rows.design.names[column]
        raise BadValueError(
            f"{format_value(name)} is too large or too small to square in float64. Change the units of its columns."
        )
