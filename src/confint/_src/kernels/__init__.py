"""Numba-compiled loops, and the thread pool that executes them.

A block is a C-ordered array of shape (variables, observations), so every loop over observations reads contiguous
memory. Its `segments` table, of shape (segment count, 4), partitions the observations into consecutive ranges:

    0: start        1: stop        2: group index        3: output index

The group index selects the parameters that apply to the segment, and the output index selects the entry that receives
its sums. Kernels that accumulate add to their outputs. In the loops, `row` is an observation (a row of the data), and
`i`, `j` and `k` are matrix subscripts.
"""
