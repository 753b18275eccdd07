"""Least-squares coefficients of the levels of several factors, for many columns, without forming dummy variables.

The largest factor is eliminated exactly. The Schur complement system of the other factors is solved by preconditioned
conjugate gradients. The preconditioner is the system's inverse if it is small, its diagonal if the levels are well
connected, and a sparse factorization otherwise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from operator import call, iadd
from typing import Any, NamedTuple

import numpy as np

from confint._src.base.arrays import EPSILON, FloatArray, IntArray
from confint._src.base.errors import ConvergenceError
from confint._src.base.strategies import select_strategy
from confint._src.blocks.block_source import RandomAccessBlockSource
from confint._src.blocks.design_block import DesignBlock
from confint._src.blocks.levels import FixedEffectLevels
from confint._src.columns import layout
from confint._src.columns.groups import compute_total_weights, select_indexed_rows
from confint._src.kernels.levels import (
    ELIMINATION_COLUMN_COUNT,
    accumulate_level_sums,
    accumulate_schur_diagonal,
    accumulate_weighted_squares,
    allocate_level_table,
    assemble_schur_complement,
    eliminate_first_factor,
    merge_duplicate_level_rows,
)
from confint._src.kernels.simd import SIMD_WIDTH
from confint._src.kernels.threads import parallel_map, parallel_map_slices, serial_blas

MAX_ITERATIONS = 20_000
_ITERATIONS_BEFORE_REFACTORING = 25  # iterations before a sparse factorization is tried
_MAX_DENSE_LEVELS = 2_000  # the largest level count for a dense factorization
_MIN_ENTRIES_PER_TASK = 50_000  # the smallest entry count that justifies a parallel task
_MAX_PRODUCT_TASKS = 4
_MIN_ENTRIES_PER_LEVEL = 30  # for a parallel task, which allocates its own output for all levels
_LEVELS_PER_SLICE = 2**14

# Tolerances on the fitted values, for columns of unit norm.
_SINGLE_FACTOR_TOLERANCE = 1e-14
_DIRECT_TOLERANCE = 1e-13
_ITERATIVE_TOLERANCE = 1e-11
_LARGE_SYSTEM_TOLERANCE = 1e-9
_LARGE_SYSTEM_ENTRY_COUNT = 100_000

# Budgets, in operations.
_MIN_DIRECT_BUDGET = 3e7
_DIRECT_BUDGET_PER_ENTRY = 30
_EXACT_RANK_BUDGET = 5e9
_SPARSE_ASSEMBLY_BUDGET = 2e8
_SPARSE_FACTORIZATION_BUDGET = 3e10

_PIVOT_TOLERANCE = 1e-11
_MIN_FIRST_PIVOT = 1e-5  # on the diagonal of the Cholesky factor; the rank is 0 below it
_RELATIVE_RIDGE = 1e-8
_ISOLATED_LEVEL_DIAGONAL = 1e300  # fixes the level's coefficient at zero

CgPreconditioner = Callable[[FloatArray], FloatArray]


class LevelCoefficients(NamedTuple):
    """The level coefficients. A column minus the coefficients of each row's levels is the demeaned column.

    Attributes:
        values: The coefficients, with one row per level and padding after the columns.
        weights: The total weight of each level.
        column_tolerances: The error in the norm of the demeaned column, for each group and column.
    """

    values: FloatArray
    weights: FloatArray
    column_tolerances: FloatArray


def fit_level_coefficients(
    rows: RandomAccessBlockSource, levels: FixedEffectLevels, column_count: int
) -> LevelCoefficients:
    """Fit the level coefficients of the blocks' first `column_count` columns.

    The columns are centered on each group's first row during the computation, to avoid cancellation.
    """
    level_count = int(levels.factor_offsets[-1])
    first_rows = np.zeros(rows.group_count, np.int64)
    if rows.group_codes is not None:
        first_rows[rows.group_codes[::-1]] = np.arange(len(rows.group_codes))[::-1]
    centers = np.hstack(
        list(rows.select_rows(first_rows).map_blocks(lambda block: block.values[:column_count].copy()))
    ).T.copy()

    def accumulate_partition(partition: RandomAccessBlockSource) -> tuple[FloatArray, FloatArray]:
        """Compute the sums by level, with the weights in the last column, and the sums of squares by group."""
        sums = allocate_level_table(level_count, column_count + 1)
        squares = np.zeros(centers.shape)

        def accumulate_block(block: DesignBlock) -> None:
            """Add one block to `sums` and `squares`."""
            accumulate_level_sums(
                block.values[:column_count], block.weights, levels.codes, block.order, block.start, sums
            )
            accumulate_weighted_squares(block.values[:column_count], block.weights, block.segments, squares)

        list(replace(partition, centers=centers).map_blocks(accumulate_block))
        return sums, squares

    def build_system() -> FixedEffectSystem | None:
        """Build the Schur complement system, which a single factor does not need."""
        if len(levels.factors) == 1:
            return None
        return FixedEffectSystem.from_levels(
            levels, rows.row_indices, compute_total_weights(rows.builder.weights, rows.builder.counts, None)
        )

    partitions = rows.partition_blocks(level_count * column_count)
    tasks: list[Callable[[], Any]] = [build_system]
    tasks += [partial(accumulate_partition, partition) for partition in partitions]
    system, (sums, squares), *other_results = parallel_map(call, tasks, rows.group_sizes.sum() * (column_count + 8))
    for partition_sums, partition_squares in other_results:
        sums += partition_sums
        squares += partition_squares
    level_weights = sums[:, column_count].copy()
    first_factor_size = len(levels.keys[0])
    column_norms = np.sqrt(squares)
    values = sums[:, :column_count]
    level_groups = levels.group_indices

    def apply_by_group(operation: np.ufunc, operands: FloatArray, stop: int) -> None:
        """Apply `operation` in place to the values of the first `stop` levels and their groups' `operands`."""

        def apply_to_slice(span: slice) -> None:
            """Apply the operation to the levels in `span`."""
            operation(values[span], operands[level_groups[span] if rows.group_count > 1 else 0], out=values[span])

        parallel_map_slices(apply_to_slice, stop, _LEVELS_PER_SLICE, 3 * column_count)

    if system is None:
        sums /= level_weights[:, None]
        tolerance = _SINGLE_FACTOR_TOLERANCE
    else:
        # Scale each column of each group to unit norm, so that all are solved to the same relative precision.
        scales = np.where(column_norms > 0, column_norms, 1.0)
        apply_by_group(np.divide, scales, level_count)
        tolerance = system.solve_in_place(sums, column_count)
        apply_by_group(np.multiply, scales, level_count)
    apply_by_group(np.add, centers, first_factor_size)
    group_weights = np.bincount(level_groups[:first_factor_size], level_weights[:first_factor_size], rows.group_count)
    norm_errors = 100 * tolerance * column_norms + 16 * EPSILON * np.abs(centers) * np.sqrt(group_weights[:, None])
    return LevelCoefficients(values=sums, weights=level_weights, column_tolerances=norm_errors)


@dataclass(frozen=True, eq=False)
class FixedEffectSystem:
    """The normal equations of the other factors after eliminating the first: its Schur complement.

    An entry represents the rows that have the same level in every factor. Entries are sorted by the first factor.

    Attributes:
        end_offsets: The end offset of the entries of each level of the first factor.
        other_levels: Each entry's levels in the other factors, of shape (entries, factors - 1).
        weights: Each entry's total weight.
        size: The number of levels of the other factors.
    """

    end_offsets: IntArray
    other_levels: IntArray
    weights: FloatArray
    size: int

    @staticmethod
    def from_levels(
        levels: FixedEffectLevels, index: IntArray | None, weights: FloatArray | None
    ) -> "FixedEffectSystem":
        """Build the system by merging the rows at `index` into entries."""
        codes = levels.codes
        first_factor_size = len(levels.keys[0])
        order, level_sizes = layout.sort_rows_by_key(index, select_indexed_rows(codes[0], index), first_factor_size)
        last_entries = np.full(levels.factor_offsets[-1] - first_factor_size, -1)
        offsets = np.empty(first_factor_size, np.int64)
        entry_levels = np.empty((len(order), len(codes) - 1), np.int32)
        entry_weights = np.empty(len(order))
        row_weights = np.zeros(0) if weights is None else weights
        merge_duplicate_level_rows(
            order, level_sizes, codes, row_weights, last_entries, offsets, entry_levels, entry_weights
        )
        entry_count = offsets[-1]
        return FixedEffectSystem(
            end_offsets=offsets,
            other_levels=entry_levels[:entry_count],
            weights=entry_weights[:entry_count],
            size=len(last_entries),
        )

    def multiply_vectors(
        self,
        vectors: FloatArray,
        level_sums: FloatArray | None = None,
        columns: slice = slice(0, 0),
        store: bool = False,
    ) -> FloatArray:
        """Multiply the system's matrix by `vectors`, which has at most `ELIMINATION_COLUMN_COUNT` columns.

        `level_sums`, `columns` and `store` are passed to `eliminate_first_factor`. It includes those columns of the
        first factor's sums in the elimination and, if `store`, replaces them by that factor's coefficients.
        """
        padded = allocate_level_table(self.size, vectors.shape[1])
        padded[:, : vectors.shape[1]] = vectors
        # The lengths of these tuples are compile-time constants of the kernel.
        static_lengths = (0,) * (padded.shape[1] // SIMD_WIDTH), (0,) * self.other_levels.shape[1]

        def multiply_range(level_range: tuple[int, int]) -> FloatArray:
            """Compute the contribution of a range of the first factor's levels."""
            out = allocate_level_table(*padded.shape)
            sums = out if level_sums is None else level_sums
            entries = (self.end_offsets, self.other_levels, self.weights)
            eliminate_first_factor(
                *entries, padded, sums, columns.start, columns.stop, store, level_range, *static_lengths, out
            )
            return out

        entry_count = len(self.weights)
        min_task_size = max(_MIN_ENTRIES_PER_TASK, _MIN_ENTRIES_PER_LEVEL * self.size)
        task_count = min(entry_count // min_task_size, _MAX_PRODUCT_TASKS) // 2 * 2 or 1
        task_count = select_strategy("level_product_task_count", task_count)
        boundaries = np.searchsorted(self.end_offsets, np.arange(1, task_count) * (entry_count // task_count)).tolist()
        level_ranges = list(pairwise([0, *boundaries, len(self.end_offsets)]))
        return reduce(iadd, parallel_map(multiply_range, level_ranges))[:, : vectors.shape[1]]

    def _compute_diagonals(self) -> FloatArray:
        """Compute the diagonal before and after eliminating the first factor, of shape (2, size)."""
        out = np.zeros((2, self.size))
        accumulate_schur_diagonal(self.end_offsets, self.other_levels, self.weights, out)
        return out

    def can_factor_densely(self, budget: float) -> bool:
        """Test whether the dense matrix can be formed and factored within `budget` operations."""
        is_small = self.size <= _MAX_DENSE_LEVELS and self.size * (len(self.weights) + self.size**2 / 4) <= budget
        return select_strategy("level_system", "dense" if is_small else "iterative") == "dense"

    def compute_cholesky(self) -> tuple[IntArray, FloatArray]:
        """Compute a pivoted Cholesky factorization, and return the non-redundant levels and their lower factor."""
        from scipy.linalg.lapack import dpstrf

        scales = np.sqrt(self._compute_diagonals()[0])
        matrix = np.hstack(
            [
                self.multiply_vectors(np.eye(self.size, stop - start, -start) / scales[start:stop])
                for start, stop in _split_columns(self.size)
            ]
        )
        lower, pivots, rank, _ = dpstrf(matrix / scales[:, None], _PIVOT_TOLERANCE, lower=True)
        if not lower[0, 0] > _MIN_FIRST_PIVOT:
            rank = 0
        independent_levels = pivots[:rank] - 1
        return independent_levels, np.tril(lower[:rank, :rank]) * scales[independent_levels, None]

    def _build_inverse_preconditioner(self) -> CgPreconditioner:
        """Build the preconditioner that applies a generalized inverse of the system."""
        independent_levels, lower = self.compute_cholesky()
        inverse_factor = np.zeros((len(independent_levels), self.size))
        inverse_factor[:, independent_levels] = np.linalg.inv(lower)
        return lambda residuals: inverse_factor.T @ (inverse_factor @ residuals)

    def _build_diagonal_preconditioner(self) -> CgPreconditioner:
        """Build the Jacobi preconditioner."""
        diagonal = self._compute_diagonals()[1, :, None]
        inverse = np.where(diagonal > 0, 1 / diagonal, 0.0)
        return lambda residuals: residuals * inverse

    def _build_sparse_preconditioner(self) -> CgPreconditioner | None:
        """Build a sparse LU preconditioner, or return None if fill-in is high, as it is for well-connected levels."""
        from scipy import sparse
        from scipy.sparse.linalg import splu

        entry_counts = np.diff(self.end_offsets, prepend=0)
        factor_count = self.other_levels.shape[1]
        if (entry_counts.astype(float) ** 2).sum() * factor_count**2 > _SPARSE_ASSEMBLY_BUDGET:
            return None
        offsets = np.zeros(self.size + 1, np.int64)
        sorted_entries = layout.sort_rows_by_key(None, self.other_levels.ravel(), self.size)
        assemble_matrix = partial(
            assemble_schur_complement, self.end_offsets, self.other_levels, self.weights, *sorted_entries, offsets
        )
        assemble_matrix(np.zeros(0, np.int32), np.zeros(0))  # with empty outputs, this only computes the offsets
        indices = np.empty(offsets[-1], np.int32)
        values = np.zeros(offsets[-1])
        assemble_matrix(indices, values)
        # Only the levels of the first factor that have several entries connect other levels.
        connecting_weights = np.bincount(
            self.other_levels.ravel(),
            (self.weights * (entry_counts > 1).repeat(entry_counts)).repeat(factor_count),
            self.size,
        )
        ridge = np.where(connecting_weights > 0, _RELATIVE_RIDGE * connecting_weights, _ISOLATED_LEVEL_DIAGONAL)
        values[offsets[:-1]] += ridge
        matrix = sparse.csc_array((values, indices, offsets.astype(np.int32)), (self.size, self.size))
        if _estimate_factorization_cost(matrix) > _SPARSE_FACTORIZATION_BUDGET:
            return None
        factorization = splu(matrix, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        return lambda residuals: np.ascontiguousarray(factorization.solve(residuals))

    def solve_in_place(self, sums: FloatArray, column_count: int) -> float:
        """Replace the level sums of unit-norm columns by the level coefficients, and return their tolerance.

        Raises:
            ConvergenceError: If conjugate gradients do not converge in `MAX_ITERATIONS` iterations.
        """
        first_factor_size = len(self.end_offsets)
        entry_count = len(self.weights)
        is_direct = self.can_factor_densely(max(_MIN_DIRECT_BUDGET, _DIRECT_BUDGET_PER_ENTRY * entry_count))
        if is_direct:
            tolerance = _DIRECT_TOLERANCE
        elif entry_count < _LARGE_SYSTEM_ENTRY_COUNT:
            tolerance = _ITERATIVE_TOLERANCE
        else:
            tolerance = _LARGE_SYSTEM_TOLERANCE
        column_batches = [slice(*bounds) for bounds in _split_columns(column_count)]

        def initialize_batch(columns: slice) -> _ConjugateGradientState:
            """Start conjugate gradients at zero for a batch of columns."""
            start = np.zeros((self.size, columns.stop - columns.start))
            residuals = sums[first_factor_size:, columns] - self.multiply_vectors(start, sums, columns)
            return _ConjugateGradientState(system=self, solution=start, residuals=residuals, tolerance=tolerance**2)

        def store_batch(batch: tuple[slice, _ConjugateGradientState]) -> None:
            """Back-substitute for the first factor, and write all the batch's coefficients to `sums`."""
            columns, state = batch
            self.multiply_vectors(state.solution, sums, columns, store=True)
            sums[first_factor_size:, columns] = state.solution

        with serial_blas(), np.errstate(all="ignore"):
            tasks: list[Callable[[], Any]] = [
                self._build_inverse_preconditioner if is_direct else self._build_diagonal_preconditioner
            ]
            tasks += [partial(initialize_batch, columns) for columns in column_batches]
            preconditioner, *states = parallel_map(call, tasks)
            iteration_limit = select_strategy("iterations_before_sparse_factorization", _ITERATIONS_BEFORE_REFACTORING)
            converged = list(
                parallel_map(
                    lambda state: state.run_iterations(preconditioner, iteration_limit, stop_if_slow=True), states
                )
            )
            if not all(converged):
                fallback = self._build_sparse_preconditioner() or preconditioner
                converged = list(parallel_map(lambda state: state.run_iterations(fallback, MAX_ITERATIONS), states))
            if not all(converged):
                raise ConvergenceError(
                    f"The absorbed effects did not converge in {MAX_ITERATIONS:,} iterations: too few rows connect "
                    "their levels. Keep the best-connected subset of the data, or absorb fewer factors."
                )
            list(parallel_map(store_batch, list(zip(column_batches, states, strict=True))))
        return tolerance


def _split_columns(column_count: int) -> list[tuple[int, int]]:
    """Split the columns into nearly equal (start, stop) ranges of at most `ELIMINATION_COLUMN_COUNT` columns."""
    batch_count = -(-column_count // ELIMINATION_COLUMN_COUNT)
    return list(pairwise(np.linspace(0, column_count, batch_count + 1).astype(int).tolist()))


def _estimate_factorization_cost(matrix: Any) -> float:
    """Bound the multiplications in a sparse factorization by the envelope in reverse Cuthill-McKee order."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    positions = np.argsort(reverse_cuthill_mckee(matrix, symmetric_mode=True))
    bandwidths = positions - np.minimum.reduceat(positions[matrix.indices], matrix.indptr[:-1])
    return float((bandwidths.astype(float) ** 2).sum())


@dataclass
class _ConjugateGradientState:
    """The state of preconditioned conjugate gradients, which run independently for each column.

    Attributes:
        system: The equations to solve.
        solution: The current iterate, of shape (levels, columns).
        residuals: The residuals of the equations at `solution`.
        tolerance: The tolerance on the squared norm of the error in the fitted values.
    """

    system: FixedEffectSystem
    solution: FloatArray
    residuals: FloatArray
    tolerance: float

    def run_iterations(self, precondition: CgPreconditioner, max_iterations: int, stop_if_slow: bool = False) -> bool:
        """Iterate, and return whether every column has converged.

        If `stop_if_slow`, stop once the latest convergence rate implies more than 3 * `max_iterations` iterations.
        """
        with np.errstate(all="ignore"):
            direction = precondition(self.residuals)
            squared_error = np.einsum("lc,lc->c", direction, self.residuals)
            for iteration in range(max_iterations):
                is_active = squared_error > self.tolerance
                if not is_active.any():
                    return True
                product = self.system.multiply_vectors(direction)
                curvature = np.einsum("lc,lc->c", direction, product)
                step_size = np.where(is_active & (curvature > 0), squared_error / curvature, 0.0)
                self.solution += step_size * direction
                self.residuals -= step_size * product
                preconditioned = precondition(self.residuals)
                previous_squared_error = squared_error
                squared_error = np.einsum("lc,lc->c", preconditioned, self.residuals) * (step_size > 0)
                rate = squared_error / previous_squared_error
                if (
                    stop_if_slow
                    and iteration > 2
                    and (squared_error * rate ** (3 * max_iterations) > self.tolerance).any()
                ):
                    return False
                direction = preconditioned + np.where(step_size > 0, rate, 0.0) * direction
        return not (squared_error > self.tolerance).any()


def compute_fixed_effect_rank(
    levels: FixedEffectLevels, index: IntArray | None, group_count: int, first_two_components: IntArray | None = None
) -> tuple[FloatArray, bool]:
    """Compute the rank of the dummy variables in each group.

    Args:
        levels: The level codes of the factors.
        index: The rows to use, or None for all.
        group_count: The number of groups.
        first_two_components: The connected components of the first two factors' levels, if already computed.

    Returns:
        The ranks, and whether they are exact. If not, they are upper bounds.
    """
    level_groups = levels.group_indices
    starts = levels.factor_offsets
    if len(levels.factors) > 2:
        system = FixedEffectSystem.from_levels(levels, index, None)
        if system.can_factor_densely(_EXACT_RANK_BUDGET):
            independent_levels = np.r_[: starts[1], starts[1] + system.compute_cholesky()[0]]
            return np.bincount(level_groups[independent_levels], minlength=group_count).astype(np.float64), True
    rank = np.bincount(level_groups, minlength=group_count).astype(np.float64)
    for factor in range(1, len(levels.factors)):
        factor_levels = slice(starts[factor], starts[factor + 1])
        if factor == 1 and first_two_components is not None:
            pairwise_components = [first_two_components]
        else:
            pairwise_components = [levels.find_components(earlier, factor, index) for earlier in range(factor)]
        component_counts = [
            np.bincount(level_groups[np.unique(components[factor_levels])], minlength=group_count)
            for components in pairwise_components
        ]
        rank -= np.max(component_counts, axis=0)
    return rank, len(levels.factors) <= 2
