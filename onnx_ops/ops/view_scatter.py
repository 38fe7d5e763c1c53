"""The `*_scatter` ops, which put the contents of a view back into the whole."""

from onnx_ops.core import PARTWISE, Size, Value, arange, aten, axis_of, flatten, lowers, narrow, op, reshape, unsqueeze
from onnx_ops.ops.slicing import diagonal, slice_


def element_numbers(like: Value) -> Value:
    """0, 1, 2, ... in the shape of a tensor. A view of these tells which elements that view holds."""
    return reshape(arange(like.numel()), like.sizes())


def put_elements(whole: Value, numbers: Value, part: Value) -> Value:
    """`whole`, with `part` in place of the elements that have these numbers."""
    updated = op.ScatterElements(flatten(whole), flatten(numbers), flatten(part.to(whole.dtype)))
    return reshape(updated, whole.sizes())


@lowers(aten.slice_scatter, complex=PARTWISE)
def slice_scatter(self: Value, src: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    src, length = src.to(self.dtype), self.dims[dim]
    if step == 1 and isinstance(length, int) and not isinstance(start, Value) and not isinstance(end, Value):
        replaced = range(length)[start:end]
        if not replaced:
            return self
        pieces = [narrow(self, dim, 0, replaced.start), src, narrow(self, dim, replaced.stop)]
        filled = [piece for piece in pieces if piece.dims[dim] != 0]
        return op.Concat(*filled, axis=dim) if len(filled) > 1 else src
    places = slice_(arange(self.size(dim)), 0, start, end, step)
    spread = op.Expand(unsqueeze(places, range(1, self.rank - axis_of(self, dim))), op.Shape(src))
    return op.ScatterElements(self, spread, src, axis=dim).shaped_like(self)


@lowers(aten.select_scatter, complex=PARTWISE)
def select_scatter(self: Value, src: Value, dim: int, index: Size) -> Value:
    start = index if isinstance(index, int) and index >= 0 else index % self.size(dim)
    return slice_scatter(self, op.Unsqueeze(src, [axis_of(self, dim)]), dim, start, start + 1, 1)


@lowers(aten.diagonal_scatter, complex=PARTWISE)
def diagonal_scatter(self: Value, src: Value, offset: int, dim1: int, dim2: int) -> Value:
    return put_elements(self, diagonal(element_numbers(self), offset, dim1, dim2), src)
