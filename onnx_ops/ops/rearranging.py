"""Ops that move elements along axes."""

from collections.abc import Sequence

from onnx_ops.core import END, PARTWISE, Size, Value, aten, flatten, largest, lowers, narrow, op, prims, reshape
from onnx_ops.ops.joining import cat


@lowers(aten.flip, prims.rev, complex=PARTWISE)
def flip(self: Value, dims: Sequence[int]) -> Value:
    count = len(dims)
    if not count or not self.rank:
        return self
    return op.Slice(self, [-1] * count, [-END] * count, list(dims), [-1] * count).shaped_like(self)


@lowers(aten.roll, complex=PARTWISE)
def roll(self: Value, shifts: Sequence[Size], dims: Sequence[int]) -> Value:
    if not dims or not self.rank:
        return reshape(roll(flatten(self), shifts, [0]), self.sizes())
    result = self
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % largest(self.size(dim), 1)
        result = cat([narrow(result, dim, cut), narrow(result, dim, 0, cut)], dim).shaped_like(self)
    return result
