"""The greatest and least elements, and where they are. In eager a NaN wins; ONNX Runtime's kernels skip it."""

import math

from onnx_ops.core import FLOAT, INT64, Value, aten, axis_of, constant, flatten, lowers, op, prims, squeeze
from onnx_ops.ops.reductions.axes import Dims, as_rows, reduce, restore_axes


def holds_nan(value: Value, dim: Dims, keepdim: bool) -> Value:
    """Magnitudes cannot cancel, so their sum is NaN only if one of them is."""
    return op.IsNaN(reduce(op.ReduceL1, value, dim, keepdim))


def _extreme(value: Value, dim: Dims, keepdim: bool, *, greatest: bool) -> Value:
    if not value.rank:
        return value
    if value.dtype == INT64:  # ONNX Runtime's ReduceMax and ReduceMin misorder those that differ in bit 31
        best, _ = op.TopK(as_rows(value, dim), [1], axis=-1, largest=int(greatest))
        return restore_axes(squeeze(best, [-1]), value, dim, keepdim)
    result = reduce(op.ReduceMax if greatest else op.ReduceMin, value, dim, keepdim)
    if not value.dtype.is_floating_point():
        return result
    return op.Where(holds_nan(value, dim, keepdim), math.nan, result).shaped_like(result)


def _place(value: Value, dim: int | None, keepdim: bool, *, greatest: bool) -> Value:
    if not value.rank:
        return constant(0, INT64)
    if dim is None:
        return restore_axes(_place(flatten(value), 0, False, greatest=greatest), value, dim, keepdim)
    if value.dtype == INT64:  # CUDA has no ArgMax for it
        _, place = op.TopK(value, [1], axis=dim, largest=int(greatest))
        return place if keepdim else squeeze(place, [dim])
    along = {"axis": axis_of(value, dim), "keepdims": int(keepdim)}
    place = (op.ArgMax if greatest else op.ArgMin)(value, **along)
    if not value.dtype.is_floating_point():
        return place
    return op.Where(holds_nan(value, dim, keepdim), op.ArgMax(op.IsNaN(value).to(FLOAT), **along), place)


@lowers(aten.amax, aten.max.default, prims.amax)
def amax(self: Value, dim: Dims = None, keepdim: bool = False, *, output_dtype: None = None) -> Value:
    return _extreme(self, dim, keepdim, greatest=True)


@lowers(aten.amin, aten.min.default, prims.amin)
def amin(self: Value, dim: Dims = None, keepdim: bool = False, *, output_dtype: None = None) -> Value:
    return _extreme(self, dim, keepdim, greatest=False)


@lowers(aten.aminmax)
def aminmax(self: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(self, dim, keepdim), amax(self, dim, keepdim)


@lowers(aten.argmax)
def argmax(self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place(self, dim, keepdim, greatest=True)


@lowers(aten.argmin)
def argmin(self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _place(self, dim, keepdim, greatest=False)


@lowers(aten.max.dim)
def max_dim(self: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amax(self, dim, keepdim), argmax(self, dim, keepdim)


@lowers(aten.min.dim)
def min_dim(self: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return amin(self, dim, keepdim), argmin(self, dim, keepdim)
