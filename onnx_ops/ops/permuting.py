"""Views that reorder or repeat axes, and their `*_copy` twins."""

from collections.abc import Sequence

from onnx_ops.core import PARTWISE, Size, Value, aten, expand, lowers, permute, prims, unsqueeze

lowers(aten.permute, aten.permute_copy, prims.transpose, complex=PARTWISE)(permute)


@lowers(aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy, complex=PARTWISE)
def transpose(self: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(self.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(self, order)


@lowers(aten.expand, aten.expand_copy, complex=PARTWISE)
def expand_to(self: Value, size: Sequence[Size], *, implicit: bool = False) -> Value:
    return expand(self, [self.size(axis) if n == -1 else n for axis, n in enumerate(size, start=-len(size))])


@lowers(prims.broadcast_in_dim, complex=PARTWISE)
def broadcast_in_dim(self: Value, shape: Sequence[Size], broadcast_dimensions: Sequence[int]) -> Value:
    return expand(unsqueeze(self, [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]), shape)
