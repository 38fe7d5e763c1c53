"""Sums, means, products and counts."""

import math
from collections.abc import Callable
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    INT32,
    INT64,
    UINT8,
    Complex,
    DType,
    Tensor,
    Value,
    aten,
    cast,
    lowers,
    op,
    prims,
)
from onnx_ops.core.dtypes import is_inexact, widened
from onnx_ops.ops.reductions.axes import Dims, add_up, axes_of, count_of, reduce

_MOST_TERMS_LOG2 = 31  # for a dynamic axis


def accumulator(tensor: Tensor, dtype: DType | None) -> DType:
    """The dtype of a sum or a product: integers and booleans grow to int64 unless told otherwise."""
    return dtype or (tensor.dtype if is_inexact(tensor.dtype) else INT64)


@lowers(aten.sum, complex=AS_WELL)
def sum_(self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    terms = cast(self, accumulator(self, dtype))
    if isinstance(terms, Complex):
        return terms.map(lambda part: add_up(op.ReduceSum, part, dim, keepdim))
    if terms.dtype.is_floating_point():
        return add_up(op.ReduceSum, terms, dim, keepdim)
    bits = min(self.dtype.bitwidth, terms.dtype.bitwidth)
    return _integer_sum(terms.to(INT64), bits, dim, keepdim).to(terms.dtype)


def _integer_sum(terms: Value, bits: int, dim: Dims, keepdim: bool) -> Value:
    """ONNX Runtime adds integers as doubles, which hold only 53 bits: wider ones are added in parts."""
    sizes = [terms.dims[axis] for axis in axes_of(terms, dim)]
    fixed = [size for size in sizes if isinstance(size, int)]
    room = 53 - (max(math.prod(fixed) - 1, 0).bit_length() if len(fixed) == len(sizes) else _MOST_TERMS_LOG2)
    if bits <= room:
        return reduce(op.ReduceSum, terms, dim, keepdim)
    room -= 1  # the quotient is rounded, so what it leaves may be a little larger
    high = op.Floor(terms.to(DOUBLE) * 2.0**-room).shaped_like(terms)
    low = (terms - high.to(INT64) * 2**room).shaped_like(terms)
    if bits - room <= room:
        upper = reduce(op.ReduceSum, high, dim, keepdim).to(INT64)
    else:
        upper = _integer_sum(high.to(INT64), bits - room, dim, keepdim)
    return upper * 2**room + reduce(op.ReduceSum, low.to(DOUBLE), dim, keepdim).to(INT64)


@lowers(prims.sum, complex=AS_WELL)
def prims_sum(inp: Tensor, dims: Dims, *, output_dtype: DType | None = None) -> Tensor:
    return sum_(inp, dims, dtype=output_dtype or inp.dtype)


@lowers(aten.mean, complex=AS_WELL)
def mean(self: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Any:
    terms = cast(self, dtype or self.dtype)
    if isinstance(terms, Complex):
        return terms.map(lambda part: mean(part, dim, keepdim))
    if all(isinstance(terms.dims[axis], int) and terms.dims[axis] for axis in axes_of(terms, dim)):
        return add_up(op.ReduceMean, terms, dim, keepdim)
    # ReduceMean gives 0 for no elements, where eager gives NaN.
    total = add_up(op.ReduceSum, terms.to(widened(terms.dtype)), dim, keepdim)
    return (total / count_of(terms, dim)).to(terms.dtype)


@lowers(aten.nansum)
def nansum(self: Value, dim: Dims, keepdim: bool, *, dtype: DType | None = None) -> Value:
    numbers = op.Where(op.IsNaN(self), 0.0, self) if self.dtype.is_floating_point() else self
    return sum_(numbers, dim, keepdim, dtype=dtype)


@lowers(aten.count_nonzero, complex=AS_WELL)
def count_nonzero(self: Tensor, dim: Dims = None) -> Tensor:
    return sum_(cast(self, BOOL), dim)


@lowers(aten.any, complex=AS_WELL)
def any_(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth(op.ReduceMax, self, dim, keepdim)


@lowers(aten.all, complex=AS_WELL)
def all_(self: Tensor, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth(op.ReduceMin, self, dim, keepdim)


def _truth(operation: Callable[..., Value], tensor: Tensor, dim: Dims, keepdim: bool) -> Value:
    flags = cast(tensor, BOOL)
    if tensor.rank and dim not in ([], ()):  # here an empty list of dims reduces nothing
        flags = reduce(operation, flags.to(INT32), dim, keepdim) > 0  # the kernels for bool refuse empty axes
    return flags.to(UINT8 if tensor.dtype == UINT8 else BOOL)
