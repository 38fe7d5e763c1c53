"""Triangular systems, and the Cholesky factorization."""

from typing import Any

from onnx_ops.core import Size, Tensor, Value, aten, lowers, op
from onnx_ops.ops.linalg.matrices import (
    adjoint,
    broadcast_batch,
    column,
    diagonal,
    first_true,
    grid,
    identity,
    iterate,
    lowers_in_float64,
    real,
    row,
    transpose,
    triangle,
    where,
)


@lowers_in_float64(aten.linalg_solve_triangular)
def solve_triangular(
    matrix: Tensor, rhs: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    """By substitution. The other triangle may hold anything."""
    if not left:
        return transpose(
            solve_triangular(transpose(matrix), transpose(rhs), upper=not upper, unitriangular=unitriangular)
        )
    rows, count = grid(matrix)[0], matrix.size(-1)

    def substitute(step: Size, unknowns: Tensor) -> list[Any]:
        k = count - 1 - step if upper else step
        weights, solved = column(matrix, k), row(unknowns, k)
        if not unitriangular:
            solved = solved / row(weights, k)
            unknowns = where(op.Equal(rows, k), solved, unknowns)
        return [where(rows < k if upper else rows > k, unknowns - weights * solved, unknowns)]

    return iterate(count, [broadcast_batch(rhs, matrix)], substitute)[0]


@lowers_in_float64(aten.triangular_solve)
def triangular_solve(rhs: Tensor, matrix: Tensor, upper: bool, transposed: bool, unitriangular: bool) -> list[Any]:
    used = transpose(matrix) if transposed else matrix
    return [
        solve_triangular(used, rhs, upper=upper != transposed, unitriangular=unitriangular),
        broadcast_batch(matrix, rhs),
    ]


@lowers_in_float64(aten.linalg_cholesky, "aten.cholesky")
def cholesky(matrix: Tensor, upper: bool = False) -> Any:
    """A matrix that is not positive definite gives NaN from the first bad pivot on."""
    if upper:
        return adjoint(cholesky(adjoint(matrix)))
    rows, columns = grid(matrix)

    def eliminate(k: Size, work: Tensor) -> list[Any]:
        lead = column(work, k)
        root = op.Sqrt(real(row(lead, k)))
        lead = where(op.Equal(rows, k), root, lead / root)
        return [where(columns > k, work - lead * adjoint(lead), where(op.Equal(columns, k), lead, work))]

    return triangle(iterate(matrix.size(-1), [matrix], eliminate)[0], upper=False)


@lowers_in_float64(aten.linalg_cholesky_ex)
def cholesky_ex(matrix: Tensor, *, upper: bool, check_errors: bool) -> list[Any]:
    factor = cholesky(matrix, upper=upper)
    return [factor, first_true(~(real(diagonal(factor)) > 0))]


@lowers_in_float64(aten.cholesky_solve, aten._cholesky_solve_helper)
def cholesky_solve(rhs: Tensor, factor: Tensor, upper: bool) -> Any:
    first, second = (adjoint(factor), factor) if upper else (factor, adjoint(factor))
    return solve_triangular(second, solve_triangular(first, rhs, upper=False), upper=True)


@lowers_in_float64(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool) -> Any:
    inverse = solve_triangular(factor, identity(factor), upper=upper)
    return inverse @ adjoint(inverse) if upper else adjoint(inverse) @ inverse


@lowers(aten._linalg_check_errors)
def check_errors(info: Value, api_name: str, *, is_matrix: bool) -> None:
    """An ONNX graph cannot raise. Where eager would, the results hold infinities or NaN."""
