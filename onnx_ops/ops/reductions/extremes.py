"""The greatest and least elements, and where they are. In eager a NaN wins; ONNX Runtime's kernels skip it."""

import functools
import math
from collections.abc import Callable

from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    INT64,
    Value,
    arange,
    aten,
    axis_of,
    constant,
    flatten,
    lowers,
    op,
    positions,
    prims,
    reshape,
    squeeze,
    unsqueeze,
)
from onnx_ops.ops.reductions.axes import Dims, as_rows, axes_of, reduce, restore_axes

_BLOCK_WIDTHS = range(32, 257)
_FEWEST_BLOCKS = 16  # for each element that is wanted


def _holds_nan(value: Value, dim: Dims, keepdim: bool) -> Value:
    """Magnitudes cannot cancel, so their sum is NaN only if one of them is. ReduceL1 is quick only over all axes."""
    if len(axes_of(value, dim)) == value.rank:
        return op.IsNaN(reduce(op.ReduceL1, value, dim, keepdim))
    return op.IsNaN(reduce(op.ReduceSum, abs(value), dim, keepdim))


def block_width(value: Value, dim: int, count: int) -> int | None:
    """For `candidates`, if they would save time. A width that divides the axis saves padding it."""
    length = value.dims[dim]
    if not value.dtype.is_floating_point() or axis_of(value, dim) != value.rank - 1 or not isinstance(length, int):
        return None
    widths = [width for width in _BLOCK_WIDTHS if 0 < width * count * _FEWEST_BLOCKS <= length]
    return min(widths, key=lambda width: (length % width > 0, abs(width * width * count - length)), default=None)


def candidates(rows: Value, width: int, choose: Callable[[Value], Value], *, greatest: bool) -> tuple[Value, Value]:
    """The elements of some blocks of each row, and their places. `choose` picks blocks by their extremes.

    The n first elements of a row, by value and then by place, lie in its n first blocks by the same order. Finding a
    block's extreme is vectorized, as a search for a place is not.
    """
    leading, length = rows.sizes()[:-1], rows.static_size(-1)
    if missing := -length % width:
        padded = op.Pad(rows, [*[0] * (2 * rows.rank - 1), missing], -math.inf if greatest else math.inf)
        rows = padded.shaped([*rows.dims[:-1], length + missing])
    blocks = reshape(rows, [*leading, (length + missing) // width, width])
    chosen = choose(_extreme(blocks, -1, False, greatest=greatest))
    places = reshape(unsqueeze(chosen * width, [-1]) + arange(width), [*leading, chosen.size(-1) * width])
    return op.GatherElements(rows, places, axis=-1).shaped_like(places), places


def _extreme(value: Value, dim: Dims, keepdim: bool, *, greatest: bool) -> Value:
    if not value.rank:
        return value
    if value.dtype == INT64:  # ONNX Runtime's ReduceMax and ReduceMin misorder those that differ in bit 31
        best, _ = op.TopK(as_rows(value, dim), [1], axis=-1, largest=int(greatest))
        return restore_axes(squeeze(best, [-1]), value, dim, keepdim)
    result = reduce(op.ReduceMax if greatest else op.ReduceMin, value, dim, keepdim)
    if not value.dtype.is_floating_point():
        return result
    return op.Where(_holds_nan(value, dim, keepdim), math.nan, result).shaped_like(result)


def _place(value: Value, dim: int | None, keepdim: bool, *, greatest: bool) -> Value:
    if not value.rank:
        return constant(0, INT64)
    if dim is None:
        return restore_axes(_place(flatten(value), 0, False, greatest=greatest), value, dim, keepdim)
    if value.dtype == INT64:  # CUDA has no ArgMax for it
        _, place = op.TopK(value, [1], axis=dim, largest=int(greatest))
        return place if keepdim else squeeze(place, [dim])
    if width := block_width(value, dim, 1):
        first = functools.partial(_place, dim=-1, keepdim=True, greatest=greatest)
        elements, places = candidates(value, width, first, greatest=greatest)
        place = op.GatherElements(places, first(elements), axis=-1)
        return place if keepdim else squeeze(place, [-1])
    along = {"axis": axis_of(value, dim), "keepdims": int(keepdim)}
    place = (op.ArgMax if greatest else op.ArgMin)(value, **along)
    if not value.dtype.is_floating_point():
        return place
    length = value.size(dim)
    exact = FLOAT if isinstance(length, int) and length <= 2**24 else DOUBLE
    countdown = (length - positions(value, dim)).to(exact)
    first_nan = reduce(op.ReduceMax, op.IsNaN(value).to(exact) * countdown, dim, keepdim)  # counted from the end
    return op.Where(first_nan > 0, length - first_nan.to(INT64), place).shaped_like(first_nan)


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
