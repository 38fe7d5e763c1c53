"""Views that cut an axis into a given number of pieces, whatever its length."""

from collections.abc import Sequence

from onnx_ops.core import PARTWISE, Size, Value, aten, lowers, narrow, static
from onnx_ops.ops.slicing import split, split_with_sizes


@lowers(aten.chunk, aten.unsafe_chunk, complex=PARTWISE)
def chunk(self: Value, chunks: int, dim: int) -> Sequence[Value]:
    length = self.dims[dim]
    if length == 0:
        return [self] * chunks
    if isinstance(length, int):
        return split(self, -(-length // chunks), dim)
    piece = (self.size(dim) + (chunks - 1)) // chunks
    return [narrow(self, dim, piece * at, piece * (at + 1)) for at in range(chunks)]


@lowers(aten.tensor_split.sections, complex=PARTWISE)
def tensor_split(self: Value, sections: Size, dim: int) -> Sequence[Value]:
    count = static(sections, "the number of sections")
    return split_with_sizes(self, [(self.size(dim) + (count - 1 - at)) // count for at in range(count)], dim)
