"""Distinct values. Built on sorting, as ONNX Runtime's Unique merges everything with a NaN and has no CUDA kernel."""

from collections.abc import Sequence

from onnx_ops.core import (
    BOOL,
    INT64,
    Value,
    arange,
    aten,
    axis_of,
    constant,
    flatten,
    loop,
    lowers,
    narrow,
    op,
    reshape,
)
from onnx_ops.ops.indexing.gathering import take_slices
from onnx_ops.ops.indexing.masks import true_places
from onnx_ops.ops.indexing.scattering import scatter_elements
from onnx_ops.ops.joining import cat
from onnx_ops.ops.ordering.sorting import argsort
from onnx_ops.ops.reductions.axes import as_rows
from onnx_ops.ops.reductions.scans import cumsum
from onnx_ops.ops.reductions.sums import all_

Distinct = tuple[Value, Value, Value]  # the values, which of them each element is, and how often each occurs


def _runs(value: Value, axis: int) -> Distinct:
    """Merge equal neighbours among the slices along an axis."""
    length, others = value.size(axis), [other for other in range(value.rank) if other != axis]
    repeats = all_(op.Equal(narrow(value, axis, 1), narrow(value, axis, 0, -1)), others)
    is_start = narrow(cat([constant([True], BOOL), ~repeats]), 0, 0, length).shaped([length])
    starts = true_places(is_start)
    ends = narrow(cat([starts, constant([length], INT64)]), 0, 1)
    return take_slices(value, axis, starts), cumsum(is_start, 0) - 1, ends - starts


def _sorted_runs(value: Value, axis: int, order: Value) -> Distinct:
    values, inverse, counts = _runs(take_slices(value, axis, order), axis)
    return values, scatter_elements(order, 0, order, inverse), counts


def _as_asked(found: Distinct, like: Value, return_inverse: bool, return_counts: bool) -> Distinct:
    values, inverse, counts = found
    nothing = constant([], INT64)
    return values, reshape(inverse, like.sizes()) if return_inverse else nothing, counts if return_counts else nothing


def _dictionary_order(value: Value, axis: int) -> Value:
    """The order of the slices along an axis: a stable sort by each of their elements, from the last to the first."""
    if value.rank == 1:
        return argsort(value)
    rows = as_rows(value, [other for other in range(value.rank) if other != axis])

    def refine(turn: Value, order: Value) -> Sequence[Value]:
        keys = take_slices(take_slices(rows, 1, -1 - turn), 0, order)
        return [take_slices(order, 0, argsort(keys))]

    return loop(rows.size(1), [arange(rows.size(0))], refine)[0]


@lowers(aten._unique2)
def unique2(self: Value, sorted: bool, return_inverse: bool, return_counts: bool) -> Distinct:
    flat = flatten(self)
    return _as_asked(_sorted_runs(flat, 0, argsort(flat)), self, return_inverse, return_counts)


@lowers(aten._unique)
def unique(self: Value, sorted: bool, return_inverse: bool) -> Sequence[Value]:
    return unique2(self, sorted, return_inverse, return_counts=False)[:2]


@lowers(aten.unique_dim)
def unique_dim(self: Value, dim: int, *wanted: bool) -> Distinct:
    """Along a dim, eager returns all three results whichever are asked for."""
    axis = axis_of(self, dim)
    return _sorted_runs(self, axis, _dictionary_order(self, axis))


@lowers(aten.unique_dim_consecutive)
def unique_dim_consecutive(self: Value, dim: int, *wanted: bool) -> Distinct:
    return _runs(self, axis_of(self, dim))


@lowers(aten.unique_consecutive)
def unique_consecutive(self: Value, return_inverse: bool, return_counts: bool, dim: int | None) -> Distinct:
    if dim is None or not self.rank:
        return _as_asked(_runs(flatten(self), 0), self, return_inverse, return_counts)
    return unique_dim_consecutive(self, dim)
