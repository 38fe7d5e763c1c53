"""The LU factorization, with LAPACK's pivots, and what stands on it: solving, inverting and determinants."""

from typing import Any

from onnx_ops.core import INT32, INT64, Complex, Size, Tensor, Value, arange, aten, cast, expand, op, reshape, volume
from onnx_ops.core.complex import partwise
from onnx_ops.ops.linalg.matrices import (
    adjoint,
    as_column,
    as_vector,
    broadcast_batch,
    column,
    diagonal,
    first_true,
    grid,
    identity,
    is_zero,
    iterate,
    leading,
    lowers_in_float64,
    modulus,
    nonzero,
    pick,
    real,
    row,
    shorter_side,
    swapped,
    taxicab,
    total,
    transpose,
    triangle,
    where,
    zeros,
)
from onnx_ops.ops.linalg.triangular import solve_triangular


def factorize(matrix: Tensor, pivot: bool = True) -> tuple[Any, Value, Value]:
    """L and U in one matrix, and two columns: the row that each step swapped in, and the final order of the rows."""
    rows, columns = grid(matrix)

    def eliminate(k: Size, work: Tensor, pivots: Value, order: Value) -> list[Any]:
        if pivot:
            best = op.ArgMax(where(rows < k, -1, taxicab(column(work, k))), axis=matrix.rank - 2)
            exchange = swapped(rows, k, best)
            work, order, pivots = (
                pick(work, exchange, -2),
                pick(order, exchange, -2),
                where(op.Equal(rows, k), best, pivots),
            )
        lead = column(work, k)
        ratios = lead / nonzero(row(lead, k))
        updated = where(op.Equal(columns, k), ratios, work - ratios * row(work, k))
        return [where((rows > k) & (columns >= k), updated, work), pivots, order]

    unmoved, count = expand(rows, [*matrix.sizes()[:-1], 1]), shorter_side(matrix)
    packed, pivots, order = iterate(count, [matrix, unmoved, unmoved], eliminate)
    return packed, leading(pivots, -2, count), order


def _lapack_pivots(pivots: Value) -> Value:
    return (as_vector(pivots) + 1).to(INT32)


def _info(packed: Tensor) -> Value:
    return first_true(is_zero(diagonal(packed)))


def _order_from(lapack_pivots: Value, count: Size) -> Value:
    rows, pivots = as_column(arange(count)), as_column(lapack_pivots.to(INT64) - 1)
    unmoved = expand(rows, [*lapack_pivots.sizes()[:-1], count, 1])
    return iterate(pivots.size(-2), [unmoved], lambda k, order: [pick(order, swapped(rows, k, row(pivots, k)), -2)])[0]


def permutation_matrix(order: Value, like: Tensor) -> Any:
    """The matrix that puts rows taken in this order back in their places."""
    return op.Equal(grid(order)[0], transpose(order)).to(real(like).dtype)


@lowers_in_float64(aten.linalg_lu_factor_ex, aten._lu_with_info)
def lu_factor_ex(matrix: Tensor, pivot: bool, check_errors: bool = False) -> list[Any]:
    packed, pivots, _ = factorize(matrix, pivot)
    return [packed, _lapack_pivots(pivots), _info(packed)]


@lowers_in_float64(aten.linalg_lu_factor)
def lu_factor(matrix: Tensor, *, pivot: bool) -> list[Any]:
    return lu_factor_ex(matrix, pivot=pivot)[:2]


@lowers_in_float64(aten.linalg_lu)
def lu(matrix: Tensor, *, pivot: bool) -> list[Any]:
    packed, _, order = factorize(matrix, pivot)
    return _unpack(packed, order if pivot else None)


@lowers_in_float64(aten.lu_unpack)
def lu_unpack(packed: Tensor, pivots: Value, unpack_data: bool, unpack_pivots: bool) -> list[Any]:
    permutation, *factors = _unpack(packed, _order_from(pivots, packed.size(-2)) if unpack_pivots else None)
    return [permutation, *(factor if unpack_data else zeros([0], packed.dtype) for factor in factors)]


def _unpack(packed: Tensor, order: Value | None) -> list[Any]:
    tall, wide = (leading(packed, axis, shorter_side(packed)) for axis in (-1, -2))
    permutation = zeros([0], packed.dtype) if order is None else cast(permutation_matrix(order, packed), packed.dtype)
    return [permutation, triangle(tall, upper=False, offset=-1) + identity(tall), triangle(wide, upper=True)]


def _solve_factored(packed: Tensor, order: Value, rhs: Tensor) -> Any:
    halfway = solve_triangular(packed, pick(broadcast_batch(rhs, packed), order, -2), upper=False, unitriangular=True)
    return solve_triangular(packed, halfway, upper=True)


@lowers_in_float64(aten.linalg_lu_solve)
def lu_solve(packed: Tensor, pivots: Value, rhs: Tensor, *, left: bool, **options: bool) -> Any:
    if not left:
        return adjoint(lu_solve(packed, pivots, adjoint(rhs), left=True, adjoint=not options["adjoint"]))
    order = _order_from(pivots, packed.size(-2))
    if not options["adjoint"]:
        return _solve_factored(packed, order, rhs)
    flipped = adjoint(packed)
    halfway = solve_triangular(flipped, rhs, upper=False)
    return permutation_matrix(order, packed) @ solve_triangular(flipped, halfway, upper=True, unitriangular=True)


@lowers_in_float64(aten._linalg_solve_ex)
def solve_with_factors(matrix: Tensor, rhs: Tensor, *, left: bool = True, check_errors: bool = False) -> list[Any]:
    packed, pivots, order = factorize(matrix)
    if _holds_vectors(rhs, matrix):
        solution = as_vector(_solve_factored(packed, order, as_column(rhs)))
    elif left:
        solution = _solve_factored(packed, order, rhs)
    else:
        solution = lu_solve(packed, _lapack_pivots(pivots), rhs, left=False, adjoint=False)
    return [solution, packed, _lapack_pivots(pivots), _info(packed)]


def _holds_vectors(rhs: Tensor, matrix: Tensor) -> bool:
    """Whether a right-hand side is one vector for each matrix."""
    return rhs.rank == 1 or rhs.dims == matrix.dims[:-1]


@lowers_in_float64(aten.linalg_solve)
def solve(matrix: Tensor, rhs: Tensor, **options: bool) -> Any:
    return solve_with_factors(matrix, rhs, **options)[0]


@lowers_in_float64(aten.linalg_inv_ex)
def inverse_ex(matrix: Tensor, *, check_errors: bool = False) -> list[Any]:
    packed, _, order = factorize(matrix)
    return [_solve_factored(packed, order, identity(matrix)), _info(packed)]


@lowers_in_float64(aten.linalg_inv, aten.inverse)
def inverse(matrix: Tensor) -> Any:
    return inverse_ex(matrix)[0]


@lowers_in_float64(aten.linalg_tensorinv)
def tensorinv(tensor: Tensor, ind: int) -> Any:
    sizes = tensor.sizes()
    square = partwise(reshape, tensor, [volume(sizes[:ind]), volume(sizes[ind:])])
    return partwise(reshape, inverse(square), [*sizes[ind:], *sizes[:ind]])


def _signed_diagonal(packed: Tensor, pivots: Value) -> Any:
    """U's diagonal, negated at each swap, so that its product is the determinant."""
    entries = diagonal(packed)
    return where(op.Equal(as_vector(pivots), arange(pivots.size(-2))), entries, -entries)


def _product(factors: Tensor) -> Any:
    if not isinstance(factors, Complex):
        return op.ReduceProd(factors, [factors.rank - 1], keepdims=0)
    ones = zeros(factors.sizes()[:-1], factors.dtype) + 1
    return iterate(factors.size(-1), [ones], lambda k, product: [product * partwise(op.Gather, factors, k, axis=-1)])[0]


@lowers_in_float64(aten._linalg_det)
def det_with_factors(matrix: Tensor) -> list[Any]:
    packed, pivots, _ = factorize(matrix)
    return [_product(_signed_diagonal(packed, pivots)), packed, _lapack_pivots(pivots)]


@lowers_in_float64(aten._linalg_slogdet)
def slogdet_with_factors(matrix: Tensor) -> list[Any]:
    packed, pivots, _ = factorize(matrix)
    entries = _signed_diagonal(packed, pivots)
    sizes = modulus(entries)
    logarithm = total(op.Log(sizes), -1, keepdims=False)
    return [_product(entries / nonzero(sizes)), logarithm, packed, _lapack_pivots(pivots)]
