"""Products of the elements along axes."""

import operator
from collections.abc import Callable

from onnx_ops.core import (
    AS_WELL,
    INT64,
    Complex,
    DType,
    Tensor,
    Value,
    aten,
    cast,
    full,
    full_like,
    lowers,
    op,
    partwise,
    prims,
    squeeze,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.joining import cat
from onnx_ops.ops.reductions.axes import Dims, as_rows, reduce, restore_axes
from onnx_ops.ops.reductions.scans import scan_tensor
from onnx_ops.ops.reductions.sums import accumulator


def _fold(tensor: Tensor, dim: Dims, keepdim: bool, combine: Callable[..., Tensor], neutral: int) -> Tensor:
    """Reduce with an operation that ONNX has no Reduce op for, as the last of its running results."""
    rows = partwise(lambda part: as_rows(part, dim), tensor)
    start = cast(full([*rows.sizes()[:-1], 1], neutral, INT64), tensor.dtype)
    running = scan_tensor(partwise(lambda *pieces: cat(pieces, -1), start, rows), -1, combine)
    return partwise(lambda part: restore_axes(op.Gather(part, -1, axis=-1), tensor, dim, keepdim), running)


@lowers(aten.prod, complex=AS_WELL)
def prod(self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    factors = cast(self, accumulator(self, dtype))
    if isinstance(factors, Complex):
        return _fold(factors, dim, keepdim, operator.mul, 1)
    if factors.dtype.is_floating_point():
        return reduce(op.ReduceProd, factors.to(widened(factors.dtype)), dim, keepdim).to(factors.dtype)
    # ReduceProd takes integers through doubles, so it rounds and saturates.
    rows = as_rows(factors.to(INT64), dim)
    ones = full([*rows.sizes()[:-1], 1], 1, INT64)
    product = op.ScatterElements(ones, full_like(rows, 0), rows, axis=-1, reduction="mul").shaped_like(ones)
    return restore_axes(squeeze(product, [-1]), self, dim, keepdim).to(factors.dtype)


@lowers(prims.prod, complex=AS_WELL)
def prims_prod(inp: Tensor, dims: Dims, *, output_dtype: DType | None = None) -> Tensor:
    return prod(inp, dims, dtype=output_dtype or inp.dtype)


@lowers(prims.xor_sum)
def xor_sum(inp: Value, dims: Dims, *, output_dtype: DType | None = None) -> Tensor:
    return _fold(inp.to(output_dtype or inp.dtype), dims, False, operator.xor, 0)
