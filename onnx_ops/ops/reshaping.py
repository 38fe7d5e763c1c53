"""Views that keep the order of the elements, and their `*_copy` twins."""

from collections.abc import Sequence

from onnx_ops.core import PARTWISE, Size, Value, aten, axis_of, lowers, op, prims, reshape, squeeze, volume


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.reshape, prims.reshape, complex=PARTWISE)
@lowers(aten._reshape_copy, aten._reshape_alias, aten._reshape_alias_copy, complex=PARTWISE)
def view(self: Value, size: Sequence[Size], stride: Sequence[Size] = ()) -> Value:
    return reshape(self, size)


@lowers(aten.flatten.using_ints, prims.collapse, prims.collapse_view, complex=PARTWISE)
def flatten(self: Value, start_dim: int, end_dim: int) -> Value:
    first, last, sizes = axis_of(self, start_dim), axis_of(self, end_dim), self.sizes()
    return reshape(self, [*sizes[:first], volume(sizes[first : last + 1]), *sizes[last + 1 :]])


@lowers(aten.unflatten.int, complex=PARTWISE)
def unflatten(self: Value, dim: int, sizes: Sequence[Size]) -> Value:
    axis, outer = axis_of(self, dim), self.sizes()
    if -1 in sizes:  # worked out here, as other axes may be empty
        rest = outer[axis] // volume(size for size in sizes if size != -1)
        sizes = [rest if size == -1 else size for size in sizes]
    return reshape(self, [*outer[:axis], *sizes, *outer[axis + 1 :]])


@lowers(prims.split_dim, complex=PARTWISE)
def split_dim(self: Value, dim: int, outer_length: Size) -> Value:
    return unflatten(self, dim, [outer_length, -1])


@lowers(aten.squeeze, aten.squeeze_copy, complex=PARTWISE)
def squeeze_ones(self: Value, dim: int | Sequence[int] | None = None) -> Value:
    """A dynamic axis stays, as the captured program's ranks are fixed."""
    dims = range(self.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return squeeze(self, [axis for axis in dims if self.rank and self.dims[axis] == 1])


lowers(prims.squeeze, complex=PARTWISE)(squeeze)


@lowers(aten.unsqueeze, aten.unsqueeze_copy, complex=PARTWISE)
def unsqueeze(self: Value, dim: int) -> Value:
    return op.Unsqueeze(self, [dim % (self.rank + 1)])
