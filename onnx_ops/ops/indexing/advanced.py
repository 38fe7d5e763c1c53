"""Indexing with tensors, `x[i, :, mask]`, for reading and for writing."""

from collections.abc import Sequence
from typing import TypeAlias

from onnx_ops.core import (
    BOOL,
    INT64,
    PARTWISE,
    UINT8,
    Value,
    arange,
    aten,
    expand,
    flatten,
    lowers,
    op,
    permute,
    reshape,
    squeeze,
    unsqueeze,
    volume,
)
from onnx_ops.ops.indexing.gathering import broadcast_sizes, take_slices
from onnx_ops.ops.indexing.masks import nonzero_columns
from onnx_ops.ops.indexing.scattering import last_writes, scatter_slices
from onnx_ops.ops.joining import stack

Indices: TypeAlias = Sequence[Value | None]


def _is_mask(index: Value) -> bool:
    return index.dtype in (BOOL, UINT8)


def _by_axis(indices: Indices) -> dict[int, Value]:
    """The integer index for each axis that has one. A mask stands for the coordinates of its true elements."""
    columns: list[Value | None] = []
    for index in indices:
        columns += nonzero_columns(index) if index is not None and _is_mask(index) else [index]
    return {axis: column for axis, column in enumerate(columns) if column is not None}


def _coordinates(by_axis: dict[int, Value]) -> Value:
    """The indices, broadcast and stacked along a last axis."""
    sizes = broadcast_sizes(*by_axis.values())
    return stack([expand(index.to(INT64), sizes) for index in by_axis.values()], -1).shaped([*sizes, len(by_axis)])


def _landing(axes: Sequence[int]) -> int:
    """Where the indices' axes stand in the result: in place if the indexed axes are neighbours, else first."""
    return axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _to_front(axes: Sequence[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, complex=PARTWISE)
def index(self: Value, indices: Indices) -> Value:
    by_axis = _by_axis(indices)
    axes = list(by_axis)
    if len(axes) == 1:
        return take_slices(self, axes[0], by_axis[axes[0]])
    source, coordinates = permute(self, _to_front(axes, self.rank)), _coordinates(by_axis)
    taken = op.GatherND(source, coordinates).shaped([*coordinates.dims[:-1], *source.dims[len(axes) :]])
    at = _landing(axes)
    return permute(taken, _inverse(_to_front(range(at, at + coordinates.rank - 1), taken.rank)))


@lowers(aten.index_put, aten._unsafe_index_put, aten._index_put_impl, complex=PARTWISE)
def index_put(self: Value, indices: Indices, values: Value, accumulate: bool = False, *unsafe: object) -> Value:
    values = values.to(self.dtype)
    (first, mask), *others = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    after = self.rank - first - mask.rank
    if _is_mask(mask) and not others and not accumulate and values.rank <= after:  # the same values at every place
        mask = unsqueeze(mask.to(BOOL), range(mask.rank, mask.rank + after))
        return op.Where(mask, values, self).shaped_like(self)

    by_axis = _by_axis(indices)
    axes, block = list(by_axis), broadcast_sizes(*by_axis.values())
    at, rest = _landing(axes), [self.size(axis) for axis in range(self.rank) if axis not in by_axis]
    surplus = range(values.rank - len(rest) - len(block))  # leading axes of size 1
    by_masks = not others and _is_mask(mask)
    may_race = not accumulate and not by_masks and any(dim != 1 for dim in values.dims)
    values = expand(squeeze(values, surplus), [*rest[:at], *block, *rest[at:]])
    count = volume(block)
    reduction = "add" if accumulate else "none"
    if len(axes) == 1:
        places, rows = flatten(by_axis[at]), reshape(values, [*rest[:at], count, *rest[at:]])
        rows = last_writes(places, rows, at, [self.size(at)]) if may_race else rows
        return scatter_slices(self, at, places, rows, reduction)

    order = _to_front(axes, self.rank)
    whole, values = permute(self, order), permute(values, _to_front(range(at, at + len(block)), values.rank))
    if accumulate or may_race:
        indexed = whole.sizes()[: len(axes)]
        total = volume(indexed)
        places = flatten(op.GatherND(reshape(arange(total), indexed), _coordinates(by_axis)))
        rows = reshape(values, [count, *rest])
        rows = last_writes(places, rows, 0, [total]) if may_race else rows
        updated = reshape(scatter_slices(reshape(whole, [total, *rest]), 0, places, rows, reduction), whole.sizes())
    else:
        updated = op.ScatterND(whole, _coordinates(by_axis), values).shaped_like(whole)
    return permute(updated, _inverse(order))
