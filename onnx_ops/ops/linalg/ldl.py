"""The LDL factorization of symmetric and Hermitian matrices: Bunch and Kaufman's pivoting, in LAPACK's layout."""

import math
from typing import Any

from onnx_ops.core import BOOL, INT32, INT64, Complex, Size, Tensor, Value, aten, expand, op, smallest
from onnx_ops.ops.linalg.lu import permutation_matrix, solve
from onnx_ops.ops.linalg.matrices import (
    adjoint,
    as_column,
    as_vector,
    broadcast_batch,
    column,
    diagonal,
    first_true,
    greatest,
    grid,
    hermitian_from,
    identity,
    is_zero,
    iterate,
    lowers_in_float64,
    nonzero,
    pick,
    row,
    swapped,
    taxicab,
    transpose,
    triangle,
    where,
    zeros,
)

_THRESHOLD = (1 + math.sqrt(17)) / 8  # makes entries grow least


@lowers_in_float64(aten.linalg_ldl_factor_ex)
def ldl_factor_ex(matrix: Tensor, *, hermitian: bool, check_errors: bool) -> list[Any]:
    (rows, columns), count = grid(matrix), matrix.size(-1)
    mirror = adjoint if hermitian else transpose

    def eliminate(k: Size, before: Tensor, pivots: Value, done: Value) -> list[Any]:
        """One column, or two at once. `done` marks the matrices whose last step took this column too."""
        best, is_pair = _choose_pivot(before, k)
        last = k + is_pair.to(INT64)
        exchange = swapped(rows, last, best)
        work = pick(where(columns < k, before, pick(before, exchange, -2)), transpose(exchange), -1)
        # The pivot block is [[a, b'], [b, c]]; a single pivot is padded to one with the identity.
        following = smallest(k + 1, count - 1)
        x, y = column(work, k), where(is_pair, column(work, following), 0)
        a, b, c = row(x, k), where(is_pair, row(x, following), 0), where(is_pair, row(y, following), 1)
        determinant = nonzero(a * c - b * mirror(b))
        first, second = (x * c - y * b) / determinant, (y * a - x * mirror(b)) / determinant
        rest = work - first * mirror(x) - second * mirror(y)
        updated = where(op.Equal(columns, k), first, where(op.Equal(columns, last), second, rest))
        work = where((rows > last) & (columns >= k), updated, work)
        recorded = where((rows >= k) & (rows <= last) & ~done, where(is_pair, -1 - best, best + 1), pivots)
        return [where(done, before, work), recorded, is_pair & ~done]

    batch = matrix.sizes()[:-2]
    state = [_filled(matrix, hermitian), zeros([*batch, count, 1]), zeros([*batch, 1, 1], BOOL)]
    packed, pivots, _ = iterate(count, state, eliminate, unroll=False)
    pivots = as_vector(pivots)
    return [triangle(packed, upper=False), pivots.to(INT32), first_true(is_zero(diagonal(packed)) & (pivots > 0))]


@lowers_in_float64(aten.linalg_ldl_factor)
def ldl_factor(matrix: Tensor, *, hermitian: bool) -> list[Any]:
    return ldl_factor_ex(matrix, hermitian=hermitian, check_errors=False)[:2]


def _choose_pivot(matrix: Tensor, k: Size) -> tuple[Value, Value]:
    """The row to swap in, and whether it makes a 2 x 2 block with row k."""
    rows, sizes = grid(matrix)[0], taxicab(matrix)
    lead = column(sizes, k)
    own, below = row(lead, k), where(rows > k, lead, 0)
    rival, column_peak = op.ArgMax(below, axis=matrix.rank - 2), greatest(below, -2)
    rivals = pick(sizes, rival, -1)
    row_peak = greatest(where((rows < k) | op.Equal(rows, rival), 0, rivals), -2)
    moves = (own < column_peak * _THRESHOLD) & (own < column_peak * _THRESHOLD * (column_peak / row_peak))
    return where(moves, rival, k), moves & (pick(rivals, rival, -2) < row_peak * _THRESHOLD)


def _filled(lower: Tensor, hermitian: bool) -> Any:
    return lower.map(hermitian_from) if isinstance(lower, Complex) and not hermitian else hermitian_from(lower)


@lowers_in_float64(aten.linalg_ldl_solve)
def ldl_solve(packed: Tensor, lapack_pivots: Value, rhs: Tensor, *, hermitian: bool) -> Any:
    rows, columns = grid(packed)
    pivots = as_column(lapack_pivots.to(INT64))
    paired = pivots < 0
    closes_pair = paired & op.Equal(op.CumSum(paired.to(INT64), -2) % 2, 0)
    block_start, partners = rows - closes_pair.to(INT64), where(paired & ~closes_pair, rows, abs(pivots) - 1)
    blocks = _filled(where(columns >= block_start, packed, 0), hermitian)

    # LAPACK leaves each swap out of the columns that came before it.
    def catch_up(k: Size, lower: Tensor, order: Value) -> list[Any]:
        exchange = swapped(rows, k, row(partners, k))
        return [where(columns < row(block_start, k), pick(lower, exchange, -2), lower), pick(order, exchange, -2)]

    state = [where(columns < block_start, packed, identity(packed)), expand(rows, pivots.sizes())]
    lower, order = iterate(packed.size(-1), state, catch_up, unroll=False)
    factor = permutation_matrix(order, packed) @ lower
    return solve(factor @ blocks @ (adjoint if hermitian else transpose)(factor), broadcast_batch(rhs, packed))
