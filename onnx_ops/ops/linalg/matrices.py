"""What the matrix algorithms are written with. Everything takes real and complex tensors alike, in batches.

A row is shaped (..., 1, n), a column (..., m, 1) and an entry (..., 1, 1), so that they broadcast against a matrix.
Whether a result is real or complex follows from its operands in ways that a type cannot say, so results are `Any`.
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
    Scalar,
    Size,
    Tensor,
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


def iterate(count: Size, state: Sequence[Tensor], step: Function, *, unroll: bool = True) -> Sequence[Any]:
    """Run `state = step(k, *state)` for each k below `count`. The state keeps its shapes."""
    if isinstance(count, int) and count <= (_MOST_UNROLLED_STEPS if unroll else 0):
        return functools.reduce(lambda current, k: _shaped_like(step(k, *current), state), range(count), state)
    return from_parts(
        loop(count, to_parts(state), lambda k, *parts: to_parts(step(k, *from_parts(parts, state)))), state
    )


def from_parts(parts: Sequence[Value], like: Sequence[Tensor]) -> list[Any]:
    rest = iter(parts)
    return [Complex(next(rest), next(rest)) if isinstance(tensor, Complex) else next(rest) for tensor in like]


def _shaped_like(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Sequence[Any]:
    for part, model in zip(to_parts(tensors), to_parts(like), strict=True):
        part.shaped(model.dims)
    return tensors


def where(condition: Value, chosen: Tensor | Scalar, other: Tensor | Scalar) -> Any:
    if isinstance(chosen, Complex) or isinstance(other, Complex):
        return Complex(where(condition, real(chosen), real(other)), where(condition, imag(chosen), imag(other)))
    return op.Where(condition, chosen, other)


def real(tensor: Any) -> Value:
    return tensor.real if isinstance(tensor, Complex) else tensor


def imag(tensor: Tensor | Scalar) -> Value | int:
    return tensor.imag if isinstance(tensor, Complex) else 0


def conj(tensor: Tensor) -> Any:
    return tensor.conj() if isinstance(tensor, Complex) else tensor


def squared_modulus(tensor: Tensor) -> Value:
    return tensor.real * tensor.real + tensor.imag * tensor.imag if isinstance(tensor, Complex) else tensor * tensor


def modulus(tensor: Tensor) -> Value:
    if not isinstance(tensor, Complex):
        return abs(tensor)
    scale = nonzero(taxicab(tensor))
    return op.Sqrt(squared_modulus(tensor / scale)) * scale


def taxicab(tensor: Tensor) -> Value:
    """|re| + |im|, by which LAPACK compares pivots."""
    return abs(tensor.real) + abs(tensor.imag) if isinstance(tensor, Complex) else abs(tensor)


def is_zero(tensor: Tensor) -> Value:
    return op.Equal(taxicab(tensor) if isinstance(tensor, Complex) else tensor, 0)


def nonzero(divisor: Tensor) -> Any:
    """1 in place of each 0."""
    return where(is_zero(divisor), 1, divisor)


def total(tensor: Tensor, *axes: int, keepdims: bool = True) -> Any:
    return partwise(op.ReduceSum, tensor, [axis % tensor.rank for axis in axes], keepdims=keepdims)


def greatest(tensor: Value, *axes: int) -> Value:
    return op.ReduceMax(tensor, [axis % tensor.rank for axis in axes])


def first_true(flags: Value) -> Value:
    """The position, counted from 1, of the first true flag on the last axis, or 0: LAPACK's `info`."""
    padded = op.Concat(full([*flags.sizes()[:-1], 1], False, BOOL), flags, axis=-1)
    return op.ArgMax(padded.to(INT32), axis=flags.rank - 1, keepdims=0).to(INT32)


def transpose(matrix: Tensor) -> Any:
    return partwise(permute, matrix, [*range(matrix.rank - 2), -1, -2])


def adjoint(matrix: Tensor) -> Any:
    return conj(transpose(matrix))


def row(matrix: Tensor, k: Size) -> Any:
    return partwise(op.Gather, matrix, [k], axis=-2)


def column(matrix: Tensor, k: Size) -> Any:
    return partwise(op.Gather, matrix, [k], axis=-1)


def as_row(vector: Tensor) -> Any:
    return partwise(unsqueeze, vector, [-2])


def as_column(vector: Tensor) -> Any:
    return partwise(unsqueeze, vector, [-1])


def as_vector(one_column: Tensor) -> Any:
    return partwise(squeeze, one_column, [-1])


def leading(tensor: Tensor, axis: int, count: Size) -> Any:
    sizes = [count if at == axis % tensor.rank else dim for at, dim in enumerate(tensor.dims)]
    return partwise(lambda part: narrow(part, axis, 0, count).shaped(sizes), tensor)


def pick(matrix: Tensor, indices: Value, axis: int) -> Any:
    """Rows (axis -2) by a column of indices, or columns (axis -1) by a row of them; each matrix has its own."""
    sizes = matrix.sizes()
    sizes[axis] = indices.size(axis)
    spread = expand(indices, sizes)
    return partwise(lambda part: op.GatherElements(part, spread, axis=axis).shaped(sizes), matrix)


def swapped(indices: Value, place: Size, other: Size) -> Value:
    """Positions with two of them exchanged."""
    return op.Where(op.Equal(indices, place), other, op.Where(op.Equal(indices, other), place, indices))


def grid(matrix: Tensor) -> tuple[Value, Value]:
    """The row number and the column number of each entry."""
    return as_column(arange(matrix.size(-2))), arange(matrix.size(-1))


def shorter_side(matrix: Tensor) -> Size:
    rows, columns = matrix.sizes()[-2:]
    return rows if rows is columns else smallest(rows, columns)


def diagonal(matrix: Tensor) -> Any:
    *batch, rows, columns = matrix.sizes()
    places = arange(shorter_side(matrix)) * (columns + 1)
    return partwise(lambda part: op.Gather(reshape(part, [*batch, rows * columns]), places, axis=-1), matrix)


def triangle(matrix: Tensor, *, upper: bool, offset: int = 0) -> Any:
    return partwise(op.Trilu, matrix, offset or None, upper=upper)


def hermitian_from(matrix: Tensor, *, upper: bool = False) -> Any:
    """The Hermitian matrix that one triangle stands for."""
    rows, columns = grid(matrix)
    mirrored = where(rows < columns if upper else rows > columns, matrix, adjoint(matrix))
    return where(op.Equal(rows, columns), real(matrix), mirrored) if isinstance(matrix, Complex) else mirrored


def identity(like: Tensor, rows: Size | None = None, columns: Size | None = None) -> Any:
    """An identity for each matrix of a batch, by default of the same size."""
    *batch, height, width = like.sizes()
    rows, columns = height if rows is None else rows, width if columns is None else columns
    ones = op.Equal(as_column(arange(rows)), arange(columns)).to(real(like).dtype)
    return cast(expand(ones, [*batch, rows, columns]), like.dtype)


def zeros(sizes: Sequence[Size], dtype: DType = INT64) -> Any:
    return cast(full(sizes, 0, DOUBLE), dtype) if dtype == COMPLEX128 else full(sizes, 0, dtype)


def broadcast_batch(matrix: Tensor, other: Tensor) -> Any:
    """A matrix with its batch broadcast against another's."""
    if other.rank == 2 or (matrix.dims[:-2] == other.dims[:-2] and all(isinstance(n, int) for n in other.dims[:-2])):
        return matrix
    return partwise(op.Expand, matrix, [*other.sizes()[:-2], 1, 1])
