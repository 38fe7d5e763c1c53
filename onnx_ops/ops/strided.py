"""Addresses in flat memory. `as_strided` itself needs a storage, which only the exporter has."""

from collections.abc import Sequence

from onnx_ops.core import INT64, Size, Value, arange, aten, constant, lowers, unsqueeze
from onnx_ops.ops.view_scatter import put_elements


def strided_addresses(sizes: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """The place of each element, computed in the graph: a stored table would be as large as the tensor."""
    places = constant(offset, INT64)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = unsqueeze(arange(size) * stride, range(1, len(sizes) - axis)) + places
    return places


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    self: Value, src: Value, size: Sequence[Size], stride: Sequence[Size], storage_offset: Size | None
) -> Value:
    """Only for a tensor that is all of its storage, in order, which the caller has to see to."""
    return put_elements(self, strided_addresses(size, stride, 0 if storage_offset is None else storage_offset), src)
