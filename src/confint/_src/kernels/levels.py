"""Sums over the levels of absorbed factors (fixed effects).

`codes` has shape (factor count, n), and holds each row's level in each factor. A block's observations are the rows
order[start:] of a layout, or the rows from `start` on if `order` is empty. A level table has a row for each level,
padded to a whole number of SIMD vectors.

An entry is a set of rows that have the same level in every factor, and its weight is their sum. Entries are sorted by
their level in the first factor: `entry_stops` holds the index after each such level's last entry, and `entry_codes`, of
shape (entry count, factor count − 1), holds the levels in the other factors.
"""

from typing import Any

import numpy as np

from confint._src.base.arrays import FloatArray, IntArray
from confint._src.kernels.jit import jit_fastmath, jit_internal, jit_strict, to_unsigned
from confint._src.kernels.simd import (
    REGISTER_TILE_WIDTH,
    SIMD_WIDTH,
    add_simd_vectors,
    broadcast_scalar,
    load_register_tile,
    load_vector,
    make_zero_register_tile,
    multiply_add_vectors,
    multiply_simd_vectors,
    prefetch_element,
    store_register_tile,
    store_vector,
    subtract_simd_vectors,
    transpose_vectors,
)
from confint._src.kernels.threads import align_to_cache_line

ELIMINATION_COLUMN_COUNT = REGISTER_TILE_WIDTH  # number of columns that `eliminate_first_factor` processes at once
_PREFETCH_DISTANCE = 32  # rows
_TILE_SIZE = 32  # rows


def _compute_padded_width(column_count: int) -> int:
    """Round `column_count` up to a multiple of the SIMD width."""
    return -(-column_count // SIMD_WIDTH) * SIMD_WIDTH


def allocate_level_table(level_count: int, column_count: int) -> FloatArray:
    """Allocate a level table of zeros that starts on a cache line."""
    width = _compute_padded_width(column_count)
    return align_to_cache_line(np.zeros(level_count * width + 8))[: level_count * width].reshape(level_count, width)


@jit_strict
def _compute_level_offsets(codes: IntArray, order: IntArray, start: int, count: int, width: int) -> IntArray:
    """Compute the flat offset of each observation's levels in a level table, followed by zeros for prefetching."""
    offsets = np.empty((len(codes), count + _PREFETCH_DISTANCE), np.int64)
    first_row = to_unsigned(start)
    for factor in range(len(codes)):
        for row in range(to_unsigned(count if len(order) else 0)):
            offsets[factor, row] = codes[factor, to_unsigned(order[first_row + row])] * width
        for row in range(to_unsigned(0 if len(order) else count)):
            offsets[factor, row] = codes[factor, first_row + row] * width
        for row in range(count, count + _PREFETCH_DISTANCE):
            offsets[factor, row] = 0
    return offsets


@jit_strict
def accumulate_level_sums(
    x: FloatArray, weights: FloatArray, codes: IntArray, order: IntArray, start: int, sums: FloatArray
) -> None:
    """Add each observation's weight·x to sums[level] for each of its levels, and its weight to the padding columns."""
    p, row_count = x.shape
    width = sums.shape[1]
    vectorized_count = row_count - row_count % SIMD_WIDTH
    weighted_rows = np.empty((SIMD_WIDTH, width))
    offsets = _compute_level_offsets(codes, order, start, row_count, width)
    for row in range(0, vectorized_count, SIMD_WIDTH):
        weight = load_vector(weights, row)
        for j in range(0, width, SIMD_WIDTH):
            vectors = transpose_vectors(
                (
                    multiply_simd_vectors(weight, load_vector(x, j * row_count + row)) if j < p else weight,
                    multiply_simd_vectors(weight, load_vector(x, (j + 1) * row_count + row)) if j + 1 < p else weight,
                    multiply_simd_vectors(weight, load_vector(x, (j + 2) * row_count + row)) if j + 2 < p else weight,
                    multiply_simd_vectors(weight, load_vector(x, (j + 3) * row_count + row)) if j + 3 < p else weight,
                )
            )
            for k in range(SIMD_WIDTH):
                store_vector(weighted_rows, k * width + j, vectors[k])
        for factor in range(len(codes)):
            for k in range(SIMD_WIDTH):
                offset = offsets[factor, to_unsigned(row + k)]
                prefetch_offset = offsets[factor, to_unsigned(row + k + _PREFETCH_DISTANCE)]
                for j in range(0, width, SIMD_WIDTH):
                    prefetch_element(sums, prefetch_offset + j)
                    store_vector(
                        sums,
                        offset + j,
                        add_simd_vectors(load_vector(sums, offset + j), load_vector(weighted_rows, k * width + j)),
                    )
    for row in range(vectorized_count, row_count):
        for factor in range(len(codes)):
            for j in range(width):
                sums[offsets[factor, row] // width, j] += weights[row] * (x[j, row] if j < p else 1.0)


@jit_fastmath
def accumulate_weighted_squares(x: FloatArray, weights: FloatArray, segments: IntArray, out: FloatArray) -> None:
    """Add Σ weight·x² over each segment to out[group index]."""
    for j in range(len(x)):
        for segment in range(len(segments)):
            sum_of_squares = 0.0
            for row in range(to_unsigned(segments[segment, 0]), to_unsigned(segments[segment, 1])):
                sum_of_squares += weights[row] * x[j, row] * x[j, row]
            out[segments[segment, 2], j] += sum_of_squares


@jit_strict
def subtract_level_effects(x: FloatArray, effects: FloatArray, codes: IntArray, order: IntArray, start: int) -> None:
    """Subtract the effects of each observation's levels from the block `x`, in place. `effects` is a level table."""
    p, row_count = x.shape
    width = effects.shape[1]
    vectorized_count = row_count - row_count % SIMD_WIDTH
    offsets = _compute_level_offsets(codes, order, start, row_count, width)
    zero = broadcast_scalar(0.0)
    for tile_start in range(0, vectorized_count, _TILE_SIZE):
        for j in range(0, p, SIMD_WIDTH):
            for row in range(tile_start, min(tile_start + _TILE_SIZE, vectorized_count), SIMD_WIDTH):
                sum0 = sum1 = sum2 = sum3 = zero
                for factor in range(to_unsigned(len(codes))):
                    first_row = to_unsigned(row)
                    for k in range(SIMD_WIDTH):
                        prefetch_element(effects, offsets[factor, first_row + to_unsigned(k + _PREFETCH_DISTANCE)] + j)
                    sum0 = add_simd_vectors(sum0, load_vector(effects, offsets[factor, first_row] + j))
                    sum1 = add_simd_vectors(sum1, load_vector(effects, offsets[factor, to_unsigned(row + 1)] + j))
                    sum2 = add_simd_vectors(sum2, load_vector(effects, offsets[factor, to_unsigned(row + 2)] + j))
                    sum3 = add_simd_vectors(sum3, load_vector(effects, offsets[factor, to_unsigned(row + 3)] + j))
                vectors = transpose_vectors((sum0, sum1, sum2, sum3))
                for k in range(SIMD_WIDTH):
                    if j + k < p:
                        offset = (j + k) * row_count + row
                        store_vector(x, offset, subtract_simd_vectors(load_vector(x, offset), vectors[k]))
    for row in range(vectorized_count, row_count):
        for j in range(p):
            effect = 0.0
            for factor in range(len(codes)):
                effect += effects[offsets[factor, row] // width, j]
            x[j, row] -= effect


@jit_strict
def merge_duplicate_level_rows(
    order: IntArray,
    level_sizes: IntArray,
    codes: IntArray,
    weights: FloatArray,
    latest_entries: IntArray,
    entry_stops: IntArray,
    entry_codes: IntArray,
    entry_weights: FloatArray,
) -> None:
    """Merge the rows of each level of the first factor into entries.

    A row joins the latest entry that has its level of the second factor, if they agree in every factor.

    Args:
        order: The row indices, sorted by the first factor.
        level_sizes: The row count of each level of the first factor.
        codes: The levels of each row.
        weights: The weight of each row, or empty for unit weights.
        latest_entries: Workspace for each level of the other factors, filled with −1.
        entry_stops: Output, as the module's docstring describes.
        entry_codes: Output, numbered from the first level of the second factor.
        entry_weights: Output.
    """
    entry_count = 0
    level_start = 0
    for level in range(len(level_sizes)):
        first_entry = entry_count
        for position in range(level_start, level_start + level_sizes[level]):
            row = to_unsigned(order[position])
            if position + _PREFETCH_DISTANCE < len(order):
                for factor in range(1, len(codes)):
                    prefetch_element(codes, factor * codes.shape[1] + order[position + _PREFETCH_DISTANCE])
                prefetch_element(weights, order[position + _PREFETCH_DISTANCE] if len(weights) else 0)
            code = codes[1, row] - len(level_sizes)
            entry = latest_entries[code]
            is_duplicate = entry >= first_entry
            for factor in range(2, len(codes)):
                is_duplicate = is_duplicate and entry_codes[entry, factor - 1] == codes[factor, row] - len(level_sizes)
            if not is_duplicate:
                entry = entry_count
                latest_entries[code] = entry
                entry_count += 1
                entry_weights[entry] = 0.0
                for factor in range(1, len(codes)):
                    entry_codes[entry, factor - 1] = codes[factor, row] - len(level_sizes)
            entry_weights[entry] += weights[row] if len(weights) else 1.0
        level_start = level_start + level_sizes[level]
        entry_stops[level] = entry_count


@jit_internal
def _load_level(level_table: FloatArray, level: int, template: Any) -> Any:
    """Load a row of a level table as a register tile with the same type as `template`."""
    return load_register_tile(level_table, np.int64(level) * SIMD_WIDTH * len(template), template)


@jit_internal
def _store_level(level_table: FloatArray, level: int, tile: Any) -> None:
    """Store a register tile as a row of a level table."""
    store_register_tile(level_table, np.int64(level) * SIMD_WIDTH * len(tile), tile)


@jit_strict
def eliminate_first_factor(
    entry_stops: IntArray,
    entry_codes: IntArray,
    weights: FloatArray,
    other_effects: FloatArray,
    first_sums: FloatArray,
    column_start: int,
    column_stop: int,
    store_effects: bool,
    level_range: tuple[int, int],
    registers: tuple[int, ...],
    factors: tuple[int, ...],
    out: FloatArray,
) -> None:
    """Fit the first factor's effects given the other factors', and add the weighted fitted values to out[level].

    Args:
        entry_stops: As the module's docstring describes.
        entry_codes: As the module's docstring describes.
        weights: The weight of each entry.
        other_effects: The level table of the other factors' effects.
        first_sums: The first factor's weighted sums, in columns column_start to column_stop.
        column_start: The first such column.
        column_stop: The column after the last. If the range is empty, the sums are zero.
        store_effects: Whether to overwrite `first_sums` with the effects, and add nothing to `out`.
        level_range: The start and stop of the first factor's levels to process.
        registers: A tuple with an entry for each SIMD vector in a row of `other_effects`.
        factors: A tuple with an entry for each other factor. The loops are compiled for the lengths of both tuples.
        out: A level table of the same shape as `other_effects`.
    """
    has_sums = column_stop > column_start
    zeros = make_zero_register_tile(registers)
    one = broadcast_scalar(1.0)
    buffer = np.zeros((1, ELIMINATION_COLUMN_COUNT))
    for level in range(level_range[0], level_range[1]):
        start = to_unsigned(entry_stops[level - 1] if level else 0)
        stop = to_unsigned(entry_stops[level])
        level_weight = 0.0
        if stop == start + to_unsigned(1) and not has_sums:  # a single entry's effect cancels the other effects
            continue
        for j in range(to_unsigned(column_stop - column_start)):
            buffer[0, j] = first_sums[level, to_unsigned(column_start) + j]
        sums = _load_level(buffer, 0, zeros)
        for entry in range(start, stop):
            level_weight += weights[entry]
            for factor in range(len(factors)):
                other_effect = _load_level(other_effects, entry_codes[entry, to_unsigned(factor)], zeros)
                sums = multiply_add_vectors(sums, other_effect, broadcast_scalar(-weights[entry]))
        effect = multiply_add_vectors(zeros, sums, broadcast_scalar(1 / level_weight))
        if store_effects:
            _store_level(buffer, 0, effect)
            for j in range(to_unsigned(column_stop - column_start)):
                first_sums[level, to_unsigned(column_start) + j] = buffer[0, j]
            continue
        for entry in range(start, stop):
            fitted = effect
            for factor in range(len(factors)):
                other_effect = _load_level(other_effects, entry_codes[entry, to_unsigned(factor)], zeros)
                fitted = multiply_add_vectors(fitted, other_effect, one)
            for factor in range(len(factors)):
                other_level = entry_codes[entry, to_unsigned(factor)]
                updated_sums = multiply_add_vectors(
                    _load_level(out, other_level, zeros), fitted, broadcast_scalar(weights[entry])
                )
                _store_level(out, other_level, updated_sums)


@jit_strict
def accumulate_schur_diagonal(
    entry_stops: IntArray, entry_codes: IntArray, weights: FloatArray, out: FloatArray
) -> None:
    """Add each entry's weight w to out[0, level], and w·(1 − w / W) to out[1, level], for each of its other levels.

    W is the total weight of the entry's level in the first factor, so the second term is what remains of the weight
    after that factor is eliminated.
    """
    for level in range(len(entry_stops)):
        start = to_unsigned(entry_stops[level - 1] if level else 0)
        stop = to_unsigned(entry_stops[level])
        level_weight = 0.0
        for entry in range(start, stop):
            level_weight += weights[entry]
        for entry in range(start, stop):
            for factor in range(entry_codes.shape[1]):
                out[0, to_unsigned(entry_codes[entry, factor])] += weights[entry]
                out[1, to_unsigned(entry_codes[entry, factor])] += weights[entry] * (1 - weights[entry] / level_weight)


@jit_strict
def assemble_schur_complement(
    entry_stops: IntArray,
    entry_codes: IntArray,
    weights: FloatArray,
    code_order: IntArray,
    level_sizes: IntArray,
    row_offsets: IntArray,
    column_indices: IntArray,
    values: FloatArray,
) -> None:
    """Build the Schur complement that `eliminate_first_factor` multiplies by, in compressed sparse row format.

    `code_order` holds the flat indices into `entry_codes` sorted by level, and `level_sizes` their count for each
    level. The outputs are `row_offsets`, `column_indices` and `values`. If `values` is empty, only `row_offsets` is
    computed.
    """
    first_levels = np.empty(len(weights), np.int32)
    level_weights = np.zeros(len(entry_stops))
    factor_count = entry_codes.shape[1]
    for level in range(len(entry_stops)):
        for entry in range(entry_stops[level - 1] if level else 0, entry_stops[level]):
            first_levels[entry] = level
            level_weights[level] += weights[entry]
    latest_positions = np.full(len(level_sizes), -1)  # of each column in `values`
    nonzero_count = 0
    order_start = 0
    for matrix_row in range(len(level_sizes)):
        latest_positions[matrix_row] = nonzero_count  # the diagonal comes first, even if it is zero
        nonzero_count += 1
        if len(values):
            column_indices[row_offsets[matrix_row]] = matrix_row
        for flat_index in code_order[order_start : order_start + level_sizes[matrix_row]]:
            row_entry = flat_index // factor_count if factor_count > 1 else flat_index
            level = first_levels[row_entry]
            start = entry_stops[level - 1] if level else 0
            weight_fraction = weights[row_entry] / level_weights[level]
            for entry in range(start, entry_stops[level] if entry_stops[level] > start + 1 else start):
                for factor in range(factor_count):
                    column = entry_codes[entry, factor]
                    if latest_positions[column] < row_offsets[matrix_row]:
                        latest_positions[column] = nonzero_count
                        nonzero_count += 1
                    if len(values):
                        column_indices[latest_positions[column]] = column
                        values[latest_positions[column]] += weights[entry] * ((entry == row_entry) - weight_fraction)
        row_offsets[matrix_row + 1] = nonzero_count
        order_start = order_start + level_sizes[matrix_row]


@jit_strict
def merge_connected_levels(first_codes: IntArray, second_codes: IntArray, roots: IntArray) -> None:
    """Label each level with the smallest level in its connected component, by union-find.

    Each row connects its levels in `first_codes` and `second_codes`. `roots` must be 0, 1, 2, ... on entry.
    With SciPy's `connected_components` instead, a fit with two large factors takes 1.1 to 1.45 times as long.
    """
    component_count = len(roots)
    for row in range(len(first_codes)):
        i = roots[first_codes[row]]
        j = roots[second_codes[row]]
        if i == j:
            continue
        while roots[i] != i:
            roots[i] = roots[roots[i]]
            i = roots[i]
        while roots[j] != j:
            roots[j] = roots[roots[j]]
            j = roots[j]
        roots[i] = roots[j] = roots[first_codes[row]] = roots[second_codes[row]] = min(i, j)
        component_count = component_count - (i != j)
        if component_count == 1:
            break
    for level in range(len(roots)):
        roots[level] = roots[roots[level]]
