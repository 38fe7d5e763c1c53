"""Addresses in flat memory. `as_strided` itself needs a storage, which only the exporter has."""

from collections.abc import Sequence

from onnx_ops.core import INT64, Size, Value, arange, constant, unsqueeze


def strided_addresses(sizes: Sequence[Size], strides: Sequence[Size], offset: Size) -> Value:
    """The place of each element, computed in the graph: a stored table would be as large as the tensor."""
    places = constant(offset, INT64)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = unsqueeze(arange(size) * stride, range(1, len(sizes) - axis)) + places
    return places
