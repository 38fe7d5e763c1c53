"""The greatest and least elements, and where they are. In eager a NaN wins; ONNX Runtime's kernels skip it."""

import math
from collections.abc import Callable

from onnx_ops.core import BOOL, FLOAT, INT64, Value, aten, axis_of, constant, flatten, lowers, op, prims, reshape
from onnx_ops.ops.reductions.axes import Dims, reduce


def holds_nan(value: Value, dim: Dims, keepdim: bool) -> Value:
    """Magnitudes cannot cancel, so their sum is NaN only if one of them is."""
    return op.IsNaN(reduce(op.ReduceL1, value, dim, keepdim))


def _extreme(operation: Callable[..., Value], value: Value, dim: Dims, keepdim: bool) -> Value:
    result = reduce(operation, value, dim, keepdim)
    if not value.rank or not value.dtype.is_floating_point():
        return result
    return op.Where(holds_nan(value, dim, keepdim), math.nan, result).shaped_like(result)


def _place(operation: Callable[..., Value], value: Value, dim: int | None, keepdim: bool) -> Value:
    if not value.rank:
        return constant(0, INT64)
    if dim is None:
        return reshape(_place(operation, flatten(value), 0, False), [1] * value.rank if keepdim else [])
    along = {"axis": axis_of(value, dim), "keepdims": int(keepdim)}
    place = operation(value.to(FLOAT) if value.dtype == BOOL else value, **along)
    if not value.dtype.is_floating_point():
        return place
    return op.Where(holds_nan(value, dim, keepdim), op.ArgMax(op.IsNaN(value).to(FLOAT), **along), place)


@lowers(aten.amax, aten.max.default)
def amax(self: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(op.ReduceMax, self, dim, keepdim)


@lowers(aten.amin, aten.min.default)
def amin(self: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(op.ReduceMin, self, dim, keepdim)


@lowers(prims.amax)
def prims_amax(inp: Value, dims: Dims, *, output_dtype: None = None) -> Value:
    return amax(inp, dims)


@lowers(prims.amin)
def prims_amin(inp: Value, dims: Dims, *, output_dtype: None = None) -> Value:
    return amin(inp, dims)


@lowers(aten.aminmax)
def aminmax(self: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(self, dim, keepdim), amax(self, dim, keepdim)


@lowers(aten.argmax)
def argmax(self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place(op.ArgMax, self, dim, keepdim)


@lowers(aten.argmin)
def argmin(self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place(op.ArgMin, self, dim, keepdim)


@lowers(aten.max.dim)
def max_dim(self: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amax(self, dim, keepdim), argmax(self, dim, keepdim)


@lowers(aten.min.dim)
def min_dim(self: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amin(self, dim, keepdim), argmin(self, dim, keepdim)
