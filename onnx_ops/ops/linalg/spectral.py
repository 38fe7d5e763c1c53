"""Singular values and Hermitian eigenvalues by Jacobi's rotations, and what stands on them.

The vectors are unique only up to a sign or phase, and may differ from eager's by one.
"""

from typing import Any

import torch

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    Scalar,
    Size,
    Tensor,
    Value,
    arange,
    aten,
    constant,
    largest,
    loop,
    lowers,
    narrow,
    op,
)
from onnx_ops.core.complex import partwise
from onnx_ops.core.dtypes import to_torch
from onnx_ops.ops.linalg.householder import qr
from onnx_ops.ops.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    as_vector,
    conj,
    from_parts,
    greatest,
    grid,
    hermitian_from,
    identity,
    in_float64,
    iterate,
    leading,
    lowers_in_float64,
    pick,
    real,
    shorter_side,
    squared_modulus,
    taxicab,
    to_parts,
    total,
    where,
    zeros,
)

_MOST_SWEEPS = 60  # convergence is quadratic, and takes about ten
_ORTHOGONAL = 1e-15  # the cosine below which two columns are left alone
_VANISHED = 1e-100  # the squared length of a column that is only rounding error, where the largest entry is 1


def _orthogonalize(matrix: Tensor) -> tuple[Any, Any]:
    """`matrix @ V`, whose columns are orthogonal, and the unitary V. The entries must be of order 1 at most."""
    count = matrix.size(-1)
    columns = arange(count)

    def rotate(turn: Size, work: Tensor, basis: Tensor, moved: Value) -> list[Any]:
        """Every column with one partner. In `count` turns all pairs meet."""
        partners = (turn - columns) % count

        def across(tensor: Tensor) -> Any:
            return partwise(op.Gather, tensor, partners, axis=-1)

        others, own = across(work), total(squared_modulus(work), -2)
        overlap = total(conj(work) * others, -2)
        overlap = (overlap + conj(across(overlap))) * 0.5  # partners must agree to the last bit
        its, square = across(own), squared_modulus(overlap)
        needed = (square > own * its * _ORTHOGONAL**2) & (op.Min(own, its) > _VANISHED) & ~op.Equal(partners, columns)
        gap = its - own
        slope = 2 / (abs(gap) + op.Sqrt(gap * gap + square * 4))
        leads = (gap > 0) | (op.Equal(gap, 0) & (columns < partners))
        tangent = conj(overlap) * where(needed, where(leads, slope, -slope), 0)
        cosine = 1 / op.Sqrt(squared_modulus(tangent) + 1)
        moved = moved | (op.ReduceSum(needed.to(DOUBLE), keepdims=0) > 0)
        return [(work - others * tangent) * cosine, (basis - across(basis) * tangent) * cosine, moved]

    def sweep(_: Value, *parts: Value) -> list[Value]:
        work, basis, _ = from_parts(parts, state)
        return to_parts(iterate(count, [work, basis, constant(False, BOOL)], rotate, unroll=False))

    state = [matrix, identity(matrix, rows=count), constant(True, BOOL)]
    work, basis, _ = from_parts(loop(_MOST_SWEEPS, to_parts(state), sweep, proceed=lambda *parts: parts[-1]), state)
    return work, basis


def _magnitude(matrix: Tensor) -> Value:
    """What to divide a matrix by, so that its squares neither overflow nor vanish."""
    peak = greatest(taxicab(matrix), -2, -1)
    return where(peak > 0, peak, 1)


def _sorted(values: Value, count: Size, *, descending: bool) -> tuple[Value, Value]:
    """The first values of each row (..., 1, n) as vectors, and their places as rows."""
    sizes = [*values.sizes()[:-1], count]
    ordered, places = op.TopK(values, [count], axis=-1, largest=descending)
    return op.Squeeze(ordered.shaped(sizes), [-2]), places.shaped(sizes)


@lowers_in_float64(aten._linalg_svd)
def svd(
    matrix: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None
) -> list[Any]:
    rows, columns = matrix.dims[-2:]
    if isinstance(rows, int) and isinstance(columns, int) and rows < columns:
        left, values, right = svd(adjoint(matrix), full_matrices, compute_uv)
        return [adjoint(right), values, adjoint(left)] if compute_uv else [left, values, right]
    scale, count = _magnitude(matrix), shorter_side(matrix)
    work, basis = _orthogonalize(matrix / scale)
    values, order = _sorted(op.Sqrt(total(squared_modulus(work), -2)) * scale, matrix.size(-1), descending=True)
    values = leading(values, -1, count)
    if not compute_uv:
        return [zeros([0], matrix.dtype), values, zeros([0], matrix.dtype)]
    # QR also gives left vectors where a singular value is 0.
    left, upper = qr(pick(work, order, -1), "complete" if full_matrices else "reduced")
    flipped = total(where(op.Equal(*grid(upper)), real(upper), 0), -1) < 0
    right = adjoint(pick(basis, order, -1))
    left = where(as_row(as_vector(flipped)), -left, left)
    return [left, values, right if full_matrices else leading(right, -2, count)]


@lowers_in_float64(aten._linalg_eigh)
def eigh(matrix: Tensor, uplo: str = "L", compute_v: bool = True) -> list[Any]:
    """Shifted until it is positive definite, a matrix has its eigenvectors for singular vectors."""
    matrix = hermitian_from(matrix, upper=uplo.upper() == "U")
    unit = matrix / _magnitude(matrix)
    _, basis = _orthogonalize(unit + identity(unit) * (op.Sqrt(total(squared_modulus(unit), -2, -1)) * 2))
    values, order = _sorted(total(real(conj(basis) * (matrix @ basis)), -2), matrix.size(-1), descending=False)
    return [values, pick(basis, order, -1) if compute_v else zeros([0], matrix.dtype)]


@lowers_in_float64("aten.linalg_matrix_sqrth")
def hermitian_square_root(matrix: Tensor) -> Any:
    values, vectors = eigh(matrix)
    return (vectors * as_row(op.Sqrt(where(values < 0, 0, values)))) @ adjoint(vectors)


@lowers_in_float64("aten.linalg_polar")
def polar(matrix: Tensor) -> list[Any]:
    left, values, right = svd(matrix)
    return [left @ right, adjoint(right) @ (right * as_column(values))]


@lowers(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float, complex=AS_WELL)
def pinv(matrix: Tensor, *, atol: Scalar | None, rtol: Scalar | None, hermitian: bool) -> Any:
    absolute = as_column(constant(0 if atol is None else atol, DOUBLE))
    if rtol is None:
        rounding = constant(largest(*matrix.sizes()[-2:]), DOUBLE) * torch.finfo(to_torch(matrix.dtype)).eps
        relative = where(absolute > 0, 0, rounding)
    else:
        relative = as_column(constant(rtol, DOUBLE))
    return _pseudoinverse(hermitian_from(matrix) if hermitian else matrix, absolute, relative)


@in_float64
def _pseudoinverse(matrix: Tensor, atol: Value, rtol: Value) -> Any:
    left, values, right = svd(matrix)
    kept = values > op.Max(narrow(values, -1, 0, 1) * rtol, atol)
    return (adjoint(right) * as_row(where(kept, 1 / values, 0))) @ adjoint(left)
