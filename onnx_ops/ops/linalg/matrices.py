"""What the matrix algorithms are written with. Everything takes real and complex tensors alike, in batches.

A row is shaped (..., 1, n), a column (..., m, 1) and an entry (..., 1, 1), so that they broadcast against a matrix.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    INT32,
    INT64,
    Complex,
    DType,
    Size,
    Value,
    arange,
    cast,
    expand,
    full,
    loop,
    lowers,
    narrow,
    op,
    permute,
    reshape,
    smallest,
    squeeze,
    to_parts,
    unsqueeze,
)
from onnx_ops.core.complex import partwise
from onnx_ops.core.dtypes import COMPLEX128
from onnx_ops.ops.elementwise.blocks import in_float64
from onnx_ops.torch_internals import OpOverload, OpOverloadPacket

Matrix: TypeAlias = Any  # a Value or a Complex; the two mix freely in arithmetic
Function: TypeAlias = Callable[..., Any]

# The matrices of geometry (4 x 4 at most) need no Loop, so their graphs fold and stay on the device.
_MOST_UNROLLED_STEPS = 4


def lowers_in_float64(*targets: OpOverload | OpOverloadPacket | str) -> Callable[[Function], Function]:
    """Register a function for real and complex calls, in float64 so that a long chain of steps adds no error.

    Other lowerings call it as it is, being in float64 already.
    """

    def register(function: Function) -> Function:
        lowers(*targets, complex=AS_WELL)(in_float64(function))
        return function

    return register


def iterate(count: Size, state: Sequence[Matrix], step: Function, *, unroll: bool = True) -> Sequence[Matrix]:
    """Run `state = step(k, *state)` for each k below `count`. The state keeps its shapes."""
    if isinstance(count, int) and count <= (_MOST_UNROLLED_STEPS if unroll else 0):
        return functools.reduce(lambda current, k: _shaped_like(step(k, *current), state), range(count), state)
    return from_parts(
        loop(count, to_parts(state), lambda k, *parts: to_parts(step(k, *from_parts(parts, state)))), state
    )


def from_parts(parts: Sequence[Value], like: Sequence[Matrix]) -> list[Matrix]:
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if isinstance(tensor, Complex) else next(rest) for tensor in like]


def _shaped_like(tensors: Sequence[Matrix], like: Sequence[Matrix]) -> Sequence[Matrix]:
    for part, model in zip(to_parts(tensors), to_parts(like), strict=True):
        part.shaped(model.dims)
    return tensors


def where(condition: Value, chosen: Matrix, other: Matrix) -> Matrix:
    if isinstance(chosen, Complex) or isinstance(other, Complex):
        return Complex(where(condition, real(chosen), real(other)), where(condition, imag(chosen), imag(other)))
    return op.Where(condition, chosen, other)


def real(tensor: Matrix) -> Value:
    return tensor.real if isinstance(tensor, Complex) else tensor


def imag(tensor: Matrix) -> Value | int:
    return tensor.imag if isinstance(tensor, Complex) else 0


def conj(tensor: Matrix) -> Matrix:
    return tensor.conj() if isinstance(tensor, Complex) else tensor


def squared_modulus(tensor: Matrix) -> Value:
    return tensor.real * tensor.real + tensor.imag * tensor.imag if isinstance(tensor, Complex) else tensor * tensor


def modulus(tensor: Matrix) -> Value:
    if not isinstance(tensor, Complex):
        return abs(tensor)
    scale = nonzero(taxicab(tensor))
    return op.Sqrt(squared_modulus(tensor / scale)) * scale


def taxicab(tensor: Matrix) -> Value:
    """|re| + |im|, by which LAPACK compares pivots."""
    return abs(tensor.real) + abs(tensor.imag) if isinstance(tensor, Complex) else abs(tensor)


def is_zero(tensor: Matrix) -> Value:
    return op.Equal(taxicab(tensor) if isinstance(tensor, Complex) else tensor, 0)


def nonzero(divisor: Matrix) -> Matrix:
    """1 in place of each 0."""
    return where(is_zero(divisor), 1, divisor)


def total(tensor: Matrix, *axes: int, keepdims: bool = True) -> Matrix:
    return partwise(op.ReduceSum, tensor, [axis % tensor.rank for axis in axes], keepdims=keepdims)


def greatest(tensor: Value, *axes: int) -> Value:
    return op.ReduceMax(tensor, [axis % tensor.rank for axis in axes])


def first_true(flags: Value) -> Value:
    """The position, counted from 1, of the first true flag on the last axis, or 0: LAPACK's `info`."""
    padded = op.Concat(full([*flags.sizes()[:-1], 1], False, BOOL), flags, axis=-1)
    return op.ArgMax(padded.to(INT32), axis=flags.rank - 1, keepdims=0).to(INT32)


def transpose(matrix: Matrix) -> Matrix:
    return partwise(permute, matrix, [*range(matrix.rank - 2), -1, -2])


def adjoint(matrix: Matrix) -> Matrix:
    return conj(transpose(matrix))


def row(matrix: Matrix, k: Size) -> Matrix:
    return partwise(op.Gather, matrix, [k], axis=-2)


def column(matrix: Matrix, k: Size) -> Matrix:
    return partwise(op.Gather, matrix, [k], axis=-1)


def as_row(vector: Matrix) -> Matrix:
    return partwise(unsqueeze, vector, [-2])


def as_column(vector: Matrix) -> Matrix:
    return partwise(unsqueeze, vector, [-1])


def as_vector(one_column: Matrix) -> Matrix:
    return partwise(squeeze, one_column, [-1])


def leading(tensor: Matrix, axis: int, count: Size) -> Matrix:
    sizes = list(tensor.dims)
    sizes[axis] = count
    return partwise(lambda part: narrow(part, axis, 0, count).shaped(sizes), tensor)


def pick(matrix: Matrix, indices: Value, axis: int) -> Matrix:
    """Rows (axis -2) by a column of indices, or columns (axis -1) by a row of them; each matrix has its own."""
    sizes = matrix.sizes()
    sizes[axis] = indices.size(axis)
    spread = expand(indices, sizes)
    return partwise(lambda part: op.GatherElements(part, spread, axis=axis).shaped(sizes), matrix)


def swapped(indices: Value, place: Size, other: Size) -> Value:
    """Positions with two of them exchanged."""
    return op.Where(op.Equal(indices, place), other, op.Where(op.Equal(indices, other), place, indices))


def grid(matrix: Matrix) -> tuple[Value, Value]:
    """The row number and the column number of each entry."""
    return as_column(arange(matrix.size(-2))), arange(matrix.size(-1))


def shorter_side(matrix: Matrix) -> Size:
    rows, columns = matrix.sizes()[-2:]
    return rows if rows is columns else smallest(rows, columns)


def diagonal(matrix: Matrix) -> Matrix:
    *batch, rows, columns = matrix.sizes()
    places = arange(shorter_side(matrix)) * (columns + 1)
    return partwise(lambda part: op.Gather(reshape(part, [*batch, rows * columns]), places, axis=-1), matrix)


def triangle(matrix: Matrix, *, upper: bool, offset: int = 0) -> Matrix:
    return partwise(op.Trilu, matrix, offset or None, upper=upper)


def hermitian_from(matrix: Matrix, *, upper: bool = False) -> Matrix:
    """The Hermitian matrix that one triangle stands for."""
    rows, columns = grid(matrix)
    mirrored = where(rows < columns if upper else rows > columns, matrix, adjoint(matrix))
    return where(op.Equal(rows, columns), real(matrix), mirrored) if isinstance(matrix, Complex) else mirrored


def identity(like: Matrix, rows: Size | None = None, columns: Size | None = None) -> Matrix:
    """An identity for each matrix of a batch, by default of the same size."""
    *batch, height, width = like.sizes()
    rows, columns = height if rows is None else rows, width if columns is None else columns
    ones = op.Equal(as_column(arange(rows)), arange(columns)).to(real(like).dtype)
    return cast(expand(ones, [*batch, rows, columns]), like.dtype)


def zeros(sizes: Sequence[Size], dtype: DType = INT64) -> Matrix:
    return cast(full(sizes, 0, DOUBLE), dtype) if dtype == COMPLEX128 else full(sizes, 0, dtype)


def broadcast_batch(matrix: Matrix, other: Matrix) -> Matrix:
    """A matrix with its batch broadcast against another's."""
    if other.rank == 2 or (matrix.dims[:-2] == other.dims[:-2] and all(isinstance(n, int) for n in other.dims[:-2])):
        return matrix
    return partwise(op.Expand, matrix, [*other.sizes()[:-2], 1, 1])
