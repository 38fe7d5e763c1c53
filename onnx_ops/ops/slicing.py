"""Views of a part of a tensor, and their `*_copy` twins."""

from collections.abc import Sequence

from onnx_ops.core import (
    END,
    PARTWISE,
    Size,
    Value,
    arange,
    aten,
    axis_of,
    largest,
    lowers,
    move_axis,
    narrow,
    op,
    permute,
    reshape,
    smallest,
    static,
)


@lowers(aten.slice.Tensor, aten.slice_copy, complex=PARTWISE)
def slice_(self: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return narrow(self, dim, 0 if start is None else start, END if end is None else end, step)


@lowers(aten.narrow, aten.narrow_copy, complex=PARTWISE)
def narrow_(self: Value, dim: int, start: Size, length: Size) -> Value:
    if isinstance(start, Value):
        return narrow(narrow(self, dim, start), dim, 0, length)
    start = start if start >= 0 else self.size(dim) + start
    return narrow(self, dim, start, start + length)


@lowers(aten.select.int, aten.select_copy, complex=PARTWISE)
def select(self: Value, dim: int, index: Size) -> Value:
    return op.Gather(self, index, axis=dim)


@lowers(aten.split.Tensor, aten.split_copy, aten.unsafe_split, complex=PARTWISE)
def split(self: Value, split_size: Size, dim: int) -> Sequence[Value]:
    length, piece = self.static_size(dim), static(split_size, "the size of the pieces")
    return split_with_sizes(self, [min(piece, length - at) for at in range(0, length, piece)] if length else [0], dim)


@lowers(aten.split_with_sizes, aten.split_with_sizes_copy, aten.split.sizes, complex=PARTWISE)
@lowers(aten.unsafe_split_with_sizes, complex=PARTWISE)
def split_with_sizes(self: Value, split_sizes: Sequence[Size], dim: int) -> Sequence[Value]:
    return op.Split(self, split_sizes, axis=dim) if len(split_sizes) > 1 else [self] * len(split_sizes)


@lowers(aten.unbind.int, aten.unbind_copy, complex=PARTWISE)
def unbind(self: Value, dim: int) -> Sequence[Value]:
    return [select(self, dim, index) for index in range(self.static_size(dim))]


@lowers(aten.unfold, aten.unfold_copy, complex=PARTWISE)
def unfold(self: Value, dimension: int, size: int, step: int) -> Value:
    if not self.rank:
        return narrow(reshape(self, [1]), 0, 0, size)
    axis = axis_of(self, dimension)
    starts = arange((self.size(axis) - size) // step + 1) * step
    return move_axis(op.Gather(self, op.Unsqueeze(starts, [1]) + arange(size), axis=axis), axis + 1, -1)


@lowers(aten.diagonal.default, aten.diagonal_copy, complex=PARTWISE)
def diagonal(self: Value, offset: int, dim1: int, dim2: int) -> Value:
    pair = [axis_of(self, dim1), axis_of(self, dim2)]
    matrices = permute(self, [axis for axis in range(self.rank) if axis not in pair] + pair)
    *batch, rows, columns = matrices.sizes()
    row, column = max(-offset, 0), max(offset, 0)
    length = largest(smallest(rows - row, columns - column), 0)
    places = arange(length) * (columns + 1) + (row * columns + column)
    return op.Gather(reshape(matrices, [*batch, rows * columns]), places, axis=-1)
