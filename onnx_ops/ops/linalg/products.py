"""Products of vectors, and the grouped and low-precision matrix products."""

from typing import Any

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    COMMON,
    FLOAT,
    INT8,
    INT32,
    INT64,
    DType,
    Scalar,
    Size,
    Tensor,
    Unsupported,
    Value,
    aten,
    cast,
    flatten,
    full,
    loop,
    lowers,
    narrow,
    op,
)
from onnx_ops.core.complex import partwise
from onnx_ops.core.dtypes import HALVES
from onnx_ops.ops.linalg.matmul import linear, matmul, scaled_sum
from onnx_ops.ops.linalg.matrices import as_column, conj, iterate, total, transpose


@lowers(aten.vdot, complex=AS_WELL)
def vdot(self: Tensor, other: Tensor) -> Any:
    return conj(self) @ other


@lowers(aten.outer, aten.ger, promote=COMMON, complex=AS_WELL)
def outer(self: Tensor, other: Tensor) -> Any:
    return as_column(self) & other if self.dtype == BOOL else as_column(self) * other


@lowers(aten.addbmm, complex=AS_WELL)
def addbmm(self: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Scalar, alpha: Scalar) -> Any:
    if self.dtype not in HALVES:
        return scaled_sum(self, total(matmul(batch1, batch2), 0, keepdims=False), beta, alpha)
    products = cast(batch1, FLOAT) @ cast(batch2, FLOAT)

    def accumulate(index: Size, running: Value) -> list[Value]:
        """Eager rounds after each product, which shows where they cancel."""
        return [(running + op.Gather(products, index) * alpha).to(self.dtype).to(FLOAT)]

    start = scaled_sum(cast(self, FLOAT), full(products.sizes()[1:], 0, FLOAT), beta, 1)
    return iterate(products.size(0), [start], accumulate)[0].to(self.dtype)


@lowers(aten.linalg_cross, widen=True, complex=AS_WELL)
def cross(self: Tensor, other: Tensor, *, dim: int) -> Any:
    def turned(vectors: Tensor, by: int) -> Any:
        return partwise(op.Gather, vectors, [(index + by) % 3 for index in range(3)], axis=dim)

    return turned(self, 1) * turned(other, 2) - turned(self, 2) * turned(other, 1)


@lowers(aten._int_mm)
def int_mm(self: Value, other: Value) -> Value:
    # With mixed signedness, MatMulInteger saturates on some processors.
    return op.MatMulInteger(self, other) if self.dtype == other.dtype == INT8 else self.to(INT32) @ other.to(INT32)


@lowers(aten._weight_int8pack_mm, widen=True)
def weight_int8pack_mm(self: Value, weight: Value, scales: Value) -> Value:
    return linear(self, weight.to(self.dtype), None) * scales


@lowers(aten._scaled_mm)
def scaled_mm(
    self: Value,
    other: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None,
    scale_result: Value | None,
    out_dtype: DType | None,
    use_fast_accum: bool,
) -> Value:
    if any(dim != 1 for dim in (*scale_a.dims[-1:], *scale_b.dims[:-1])):
        raise Unsupported("scales must be for a whole tensor or for each row, not for blocks")
    product = (self.to(FLOAT) @ other.to(FLOAT)) * scale_a * scale_b
    product = product if bias is None else product + bias.to(FLOAT)
    return (product if scale_result is None else product / scale_result).to(out_dtype or self.dtype)


@lowers("aten._grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(
    self: Value, other: Value, offs: Value | None, bias: Value | None = None, out_dtype: DType | None = None
) -> Value:
    """One product for each group. `offs` tells where the groups end along the axis that they share in a 2-d operand."""
    if bias is not None:
        raise Unsupported("a grouped product takes no bias")
    if out_dtype is not None:
        self, other = self.to(out_dtype), other.to(out_dtype)
    if offs is None:
        return self @ other
    if self.rank == 3:
        return transpose(grouped_mm(transpose(other), transpose(self), offs))
    ends = offs.to(INT64)
    starts = narrow(op.Concat([0], ends, axis=0), 0, 0, -1)

    def rows_of(matrix: Value, group: Value) -> Value:
        return narrow(matrix, 0, op.Gather(starts, group), op.Gather(ends, group))

    if other.rank == 2:
        columns = transpose(self)
        return loop(offs.size(0), [], lambda group: [transpose(rows_of(columns, group)) @ rows_of(other, group)])[0]
    # Idle experts are skipped, so that their weights are never read.
    busy, width = flatten(op.NonZero(ends > starts)), other.size(-1)

    def append(index: Value, done: Value) -> list[Value]:
        group = op.Gather(busy, index)
        return [op.Concat(done, rows_of(self, group) @ op.Gather(other, group), axis=0)]

    (done,) = loop(op.Size(busy), [full([0, width], 0, self.dtype)], append, fixed_shapes=False)
    unused = full([self.size(0) - done.size(0), width], 0, self.dtype)
    return op.Concat(done, unused, axis=0).shaped([self.size(0), width])


@lowers("transformers.grouped_mm_fallback_backward")
def grouped_mm_backward(input: Value, weight: Value, offs: Value, grad_output: Value) -> list[Value]:
    return [grouped_mm(grad_output, transpose(weight), offs), grouped_mm(transpose(input), grad_output, offs)]
