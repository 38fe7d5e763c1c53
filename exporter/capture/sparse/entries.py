"""The stored entries of a sparse tensor, and what can be computed from them with dense ops."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from exporter.capture.weights import NotDense


@dataclasses.dataclass(frozen=True, eq=False)
class Entries:
    """Entries with one index add up."""

    indices: Tensor  # a row for each sparse axis
    values: Tensor  # a row for each entry
    shape: tuple[Any, ...]
    is_merged: bool = False  # sorted, and each index once

    @classmethod
    def from_dense(cls, dense: Tensor, sparse_axes: int) -> Entries:
        rows = dense.flatten(0, sparse_axes - 1)
        places = ((rows != 0).flatten(1).any(1) if rows.ndim > 1 else rows != 0).nonzero().squeeze(1)
        indices = _unravelled(places, dense.shape[:sparse_axes])
        return cls(indices, rows.index_select(0, places), tuple(dense.shape), True)

    @classmethod
    def from_compressed(cls, starts: Tensor, columns: Tensor, values: Tensor, shape: Sequence[Any]) -> Entries:
        return cls(torch.stack([rows_from(starts, columns.shape[0]), columns.long()]), values, tuple(shape), True)

    @property
    def sparse_axes(self) -> int:
        return self.indices.shape[0]

    def row_starts(self) -> Tensor:
        return starts_of(self.indices.select(0, 0), self.shape[0])

    def merged(self) -> Entries:
        if self.is_merged:
            return self
        places, groups = torch.unique(self._places(), return_inverse=True)
        values = _added(self.values, groups, places.shape[0])
        return Entries(_unravelled(places, self.shape[: self.sparse_axes]), values, self.shape, True)

    def dense(self) -> Tensor:
        return _added(self.values, self._places(), _volume(self.shape[: self.sparse_axes])).view(self.shape)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Entries:
        return dataclasses.replace(self, values=function(self.values))

    def transposed(self, first: int, second: int) -> Entries:
        order = list(range(len(self.shape)))
        order[first], order[second] = order[second], order[first]
        if order[self.sparse_axes :] != list(range(self.sparse_axes, len(order))):
            raise NotDense("a dense axis of a sparse tensor cannot be transposed")
        indices = torch.stack([self.indices.select(0, axis) for axis in order[: self.sparse_axes]])
        return Entries(indices, self.values, tuple(self.shape[axis] for axis in order))

    def joined(self, other: Entries) -> Entries:
        """Their sum."""
        return Entries(torch.cat([self.indices, other.indices], 1), torch.cat([self.values, other.values]), self.shape)

    def picked_from(self, dense: Tensor) -> Tensor:
        """The elements at the stored indices, of a tensor that broadcasts to this shape."""
        dense = dense.reshape((1,) * (len(self.shape) - dense.ndim) + tuple(dense.shape))
        sizes = dense.shape[: self.sparse_axes]
        torch.broadcast_to(dense, self.shape)  # which requires that it fits
        rows = [self.indices.select(0, axis).clamp(max=size - 1) for axis, size in enumerate(sizes)]
        return dense.flatten(0, self.sparse_axes - 1).index_select(0, _ravelled(rows, sizes))

    def product(self, dense: Tensor) -> Tensor:
        """With a dense matrix or vector on the right."""
        if len(self.shape) != 2 or self.sparse_axes != 2 or dense.ndim not in (1, 2):
            raise NotDense("a sparse product must be of a matrix with a dense matrix or vector")
        rows, columns = self.indices.unbind()
        terms = dense.index_select(0, columns) * (self.values.unsqueeze(1) if dense.ndim == 2 else self.values)
        return _added(terms, rows, self.shape[0])

    def summed(self, axes: Sequence[int]) -> Entries | Tensor:
        """Dense if no sparse axis is left."""
        axes = [axis % len(self.shape) for axis in axes]
        inner = [axis - self.sparse_axes + 1 for axis in axes if axis >= self.sparse_axes]
        values = self.values.sum(inner) if inner else self.values
        kept = [self.indices.select(0, axis) for axis in range(self.sparse_axes) if axis not in axes]
        shape = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        return Entries(torch.stack(kept), values, shape) if kept else values.sum(0)

    def softmax(self, axis: int) -> Entries:
        """Over the stored entries alone."""
        whole, axis = self.merged(), axis % len(self.shape)
        if axis >= self.sparse_axes:
            return whole.mapped(lambda values: values.softmax(axis - self.sparse_axes + 1))
        others = [other for other in range(self.sparse_axes) if other != axis]
        rows = [whole.indices.select(0, other) for other in others] or [torch.zeros_like(whole.indices.select(0, 0))]
        places, groups = torch.unique(_ravelled(rows, [self.shape[other] for other in others]), return_inverse=True)
        values = whole.values
        spread = groups.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        lowest = values.new_full((places.shape[0], *values.shape[1:]), -torch.inf)
        powers = (values - lowest.scatter_reduce(0, spread, values, "amax").index_select(0, groups)).exp()
        return whole.mapped(lambda _: powers / _added(powers, groups, places.shape[0]).index_select(0, groups))

    def _places(self) -> Tensor:
        return _ravelled(self.indices.unbind(), self.shape)


def rows_from(starts: Tensor, count: Any) -> Tensor:
    """The row of each of so many entries, from where each row starts."""
    return _running_count(starts.long(), count).narrow(0, 0, count) - 1


def starts_of(rows: Tensor, count: Any) -> Tensor:
    return _running_count(rows.long() + 1, count)


def _volume(sizes: Sequence[Any]) -> Any:
    return sizes[0] * _volume(sizes[1:]) if sizes else 1


def _ravelled(rows: Sequence[Tensor], sizes: Sequence[Any]) -> Tensor:
    places = rows[0]
    for row, size in zip(rows[1:], sizes[1:], strict=False):
        places = places * size + row
    return places


def _unravelled(places: Tensor, sizes: Sequence[Any]) -> Tensor:
    rows = []
    for size in reversed(sizes[1:]):
        rows.append(places % size)
        places = places // size
    return torch.stack([places, *reversed(rows)])


def _added(rows: Tensor, groups: Tensor, count: Any) -> Tensor:
    return rows.new_zeros((count, *rows.shape[1:])).index_add(0, groups, rows)


def _running_count(numbers: Tensor, highest: Any) -> Tensor:
    """How many of the numbers are at most 0, at most 1, and so on."""
    return _added(torch.ones_like(numbers), numbers, highest + 1).cumsum(0)
