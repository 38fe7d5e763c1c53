"""The places where a mask holds. How many there are depends on the data."""

from collections.abc import Sequence

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    INT64,
    PARTWISE,
    Size,
    Tensor,
    Value,
    aten,
    cast,
    constant,
    expand,
    flatten,
    full,
    lowers,
    narrow,
    op,
    permute,
    reshape,
)
from onnx_ops.ops.indexing.gathering import at_least_1d, broadcast_sizes, take_slices
from onnx_ops.ops.joining import cat


@lowers(aten.nonzero_numpy, aten.where.default, complex=AS_WELL)
def nonzero_columns(self: Tensor) -> Sequence[Value]:
    """One tensor of coordinates for each axis."""
    mask = at_least_1d(cast(self, BOOL))
    coordinates = op.NonZero(mask).shaped([mask.rank, None])
    return [take_slices(coordinates, 0, constant(axis, INT64)) for axis in range(mask.rank)]


def true_places(mask: Value) -> Value:
    """The numbers of the true elements, counted through all axes."""
    return nonzero_columns(flatten(mask))[0]


@lowers(aten.nonzero, aten.argwhere, complex=AS_WELL)
def nonzero(self: Tensor) -> Value:
    mask = at_least_1d(cast(self, BOOL))
    return narrow(permute(op.NonZero(mask).shaped([mask.rank, None]), [1, 0]), 1, 0, self.rank)


@lowers(aten.nonzero_static, complex=AS_WELL)
def nonzero_static(self: Tensor, *, size: Size, fill_value: int) -> Value:
    return narrow(cat([nonzero(self), full([size, self.rank], fill_value, INT64)]), 0, 0, size)


@lowers(aten.masked_select, complex=PARTWISE)
def masked_select(self: Value, mask: Value) -> Value:
    sizes = broadcast_sizes(self, mask)
    return take_slices(flatten(expand(self, sizes)), 0, true_places(expand(mask, sizes)))  # CUDA's Compress can crash


@lowers(aten.masked_scatter, complex=PARTWISE)
def masked_scatter(self: Value, mask: Value, source: Value) -> Value:
    sizes = broadcast_sizes(self, mask)
    places = true_places(expand(mask, sizes))
    whole = flatten(expand(self, sizes))
    filled = op.ScatterElements(whole, places, narrow(flatten(source), 0, 0, places.size(0)))
    return reshape(filled.shaped_like(whole), sizes)
