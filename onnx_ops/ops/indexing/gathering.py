"""Reading along one axis."""

import functools

from onnx_ops.core import PARTWISE, Size, Value, aten, axis_of, expand, flatten, full_like, largest, lowers, op, reshape


def at_least_1d(value: Value) -> Value:
    return value if value.rank else reshape(value, [1])


def broadcast_sizes(*values: Value) -> list[Size]:
    """The sizes that these tensors broadcast to."""
    sizes: list[Size] = []
    for axis in range(-max(value.rank for value in values), 0):
        rivals = [value.size(axis) for value in values if value.rank >= -axis and value.dims[axis] != 1]
        fixed = [size for size in rivals if isinstance(size, int)]
        sizes.append(functools.reduce(_unless_one, dict.fromkeys(fixed or rivals or [1])))
    return sizes


def _unless_one(size: Size, other: Size) -> Size:
    return op.Where(op.Equal(size, 1), other, size).as_number()


def take_slices(value: Value, axis: int, index: Value) -> Value:
    """The index's axes take the place of this one."""
    axis = axis_of(value, axis)
    return op.Gather(value, index, axis=axis).shaped([*value.dims[:axis], *index.dims, *value.dims[axis + 1 :]])


@lowers(aten.index_select, complex=PARTWISE)
def index_select(self: Value, dim: int, index: Value) -> Value:
    return take_slices(self, dim, at_least_1d(index)) if self.rank else self


@lowers(aten.gather, complex=PARTWISE)
def gather(self: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.dims:  # an empty index may have any rank
        return full_like(index, 0, self.dtype)
    places = at_least_1d(index)
    taken = op.GatherElements(at_least_1d(self), places, axis=axis_of(self, dim)).shaped_like(places)
    return taken if index.rank else reshape(taken, [])


@lowers(aten.take, complex=PARTWISE)
def take(self: Value, index: Value) -> Value:
    return take_slices(flatten(self), 0, index)


@lowers(aten.take_along_dim, complex=PARTWISE)
def take_along_dim(self: Value, indices: Value, dim: int | None) -> Value:
    if dim is None or not self.rank:
        return take(self, flatten(indices) if dim is None else indices)
    axis = axis_of(self, dim)
    sizes = broadcast_sizes(self, indices)  # but for the axis itself
    source, places = (expand(part, [*sizes[:axis], part.size(axis), *sizes[axis + 1 :]]) for part in (self, indices))
    return gather(source, axis, places % largest(self.size(axis), 1))  # eager wraps an index that is out of range
