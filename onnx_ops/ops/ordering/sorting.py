"""Sorting, and the elements of a given rank. ONNX's TopK is stable, and ONNX Runtime sorts NaN as the greatest."""

import functools
import math
from collections.abc import Callable
from typing import Any

from onnx_ops.core import (
    BOOL,
    DOUBLE,
    INT64,
    UINT8,
    Scalar,
    Size,
    Value,
    aten,
    axis_of,
    constant,
    expand,
    flatten,
    lowers,
    move_axis,
    op,
    positions,
    reshape,
    squeeze,
)
from onnx_ops.ops.indexing.gathering import at_least_1d, gather
from onnx_ops.ops.joining import cat
from onnx_ops.ops.reductions.axes import as_rows, restore_axes
from onnx_ops.ops.reductions.extremes import block_width, candidates
from onnx_ops.ops.reductions.scans import scan_tensor
from onnx_ops.ops.reductions.sums import sum_
from onnx_ops.torch_internals import RANKS_IN_DOUBLE

Found = tuple[Value, Value]  # values, and where they were


@lowers(aten.topk)
def topk(self: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> Found:
    if not self.rank:
        return self, constant(0, INT64)
    if largest and isinstance(k, int) and (width := block_width(self, dim, k)):
        elements, places = candidates(self, width, lambda peaks: sort(topk(peaks, k)[1])[0], greatest=True)
        values, chosen = topk(elements, k)
        return values, op.GatherElements(places, chosen, axis=-1).shaped_like(chosen)
    dims = [k if axis == axis_of(self, dim) else size for axis, size in enumerate(self.dims)]
    values, indices = op.TopK(self.to(UINT8) if self.dtype == BOOL else self, [k], axis=dim, largest=int(largest))
    return values.shaped(dims).to(self.dtype), indices.shaped(dims)


@lowers(aten.sort.default, aten.sort.stable)
def sort(self: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Found:
    return topk(self, at_least_1d(self).size(dim), dim, descending)


@lowers(aten.argsort)
def argsort(self: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Value:
    return sort(self, dim, descending)[1]


def _select(self: Value, dim: int | None, keepdim: bool, rank_in: Callable[[Value], Size]) -> Found:
    """From each sorted row, the element at the place that `rank_in(rows)` gives."""
    rows, origins = sort(as_rows(self, dim))
    place = expand(constant(rank_in(rows), INT64), [*rows.sizes()[:-1], 1])
    values, indices = (squeeze(gather(part, -1, place), [-1]) for part in (rows, origins))
    return restore_axes(values, self, dim, keepdim), restore_axes(indices, self, dim, keepdim)


def _count_numbers(rows: Value) -> Any:
    """How many elements of each row are not NaN."""
    return sum_(~op.IsNaN(rows), -1, keepdim=True) if rows.dtype.is_floating_point() else rows.size(-1)


@lowers(aten.kthvalue)
def kthvalue(self: Value, k: Size, dim: int, keepdim: bool) -> Found:
    return _select(self, dim, keepdim, lambda rows: k - 1)


def _middle(rows: Value) -> Size:
    """The lower of the two middle places, or that of the first NaN."""
    length, numbers = rows.size(-1), _count_numbers(rows)
    middle = (length - 1) // 2
    return op.Where(numbers < length, numbers, middle) if rows.dtype.is_floating_point() else middle


def _middle_of_numbers(rows: Value) -> Size:
    return op.Div(constant(_count_numbers(rows) - 1, INT64), 2)  # rounds toward 0, so a row of NaN gives 0


lowers(aten.median.dim)(functools.partial(_select, rank_in=_middle))
lowers(aten.nanmedian.dim)(functools.partial(_select, rank_in=_middle_of_numbers))


def _median_of_all(self: Value, rank_in: Callable[[Value], Size]) -> Value:
    row = sort(flatten(self))[0]
    padded = cat([row, constant([math.nan], self.dtype)])  # the median of nothing is NaN
    return reshape(op.Gather(padded, rank_in(row)), [])


lowers(aten.median.default)(functools.partial(_median_of_all, rank_in=_middle))
lowers(aten.nanmedian.default)(functools.partial(_median_of_all, rank_in=_middle_of_numbers))


@lowers(aten.mode)
def mode(self: Value, dim: int, keepdim: bool) -> Found:
    """The least of the most frequent values, and its last place."""

    def end_of_longest_run(rows: Value) -> Value:
        places = positions(rows, -1)
        previous = op.Gather(rows, op.Max(places - 1, 0), axis=-1)
        starts = op.Where(op.Equal(rows, previous), 0, places).to(DOUBLE).shaped_like(rows)
        return op.ArgMax(places.to(DOUBLE) - scan_tensor(starts, -1, op.Max), axis=-1, keepdims=1)

    return _select(self, dim, keepdim, end_of_longest_run)


def _quantile(self: Value, q: Scalar, dim: int | None, keepdim: bool, interpolation: str, *, skip_nan: bool) -> Value:
    rows = sort(as_rows(self, dim))[0]
    wide = DOUBLE if RANKS_IN_DOUBLE else self.dtype
    fractions, length, numbers = constant(q, self.dtype).to(wide), rows.size(-1), _count_numbers(rows)
    if skip_nan:
        ranks = at_least_1d(fractions) * op.Max((numbers - 1).to(wide), 0.0)
    else:  # a NaN, which sorts last, is the answer for its row
        last = constant(length - 1, wide)
        ranks = op.Where(numbers < length, last, at_least_1d(fractions) * last)
    ranks.shaped([*rows.dims[:-1], *at_least_1d(fractions).dims])

    def at(rounding: Callable[[Value], Value]) -> Value:
        return gather(rows, -1, rounding(ranks).to(INT64))

    if interpolation in ("linear", "midpoint"):
        below, above = at(op.Floor), at(op.Ceil)
        weight = (ranks - op.Floor(ranks)).to(self.dtype) if interpolation == "linear" else constant(0.5, self.dtype)
        result = op.Where(weight < 0.5, below + weight * (above - below), above - (above - below) * (1 - weight))
    else:
        result = at({"lower": op.Floor, "higher": op.Ceil, "nearest": op.Round}[interpolation])
    result = restore_axes(result, self, dim, keepdim)
    return move_axis(result, -1, 0) if fractions.rank else squeeze(result, [-1])


lowers(aten.quantile)(functools.partial(_quantile, skip_nan=False))
lowers(aten.nanquantile)(functools.partial(_quantile, skip_nan=True))
