"""Ops that build a tensor out of others, or out of copies of one."""

from collections.abc import Sequence

from onnx_ops.core import COMMON, PARTWISE, Size, Value, aten, lowers, op, prims, unsqueeze


@lowers(aten.cat, aten.concat, aten.concatenate, prims.cat, promote=COMMON, complex=PARTWISE)
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    """A tensor of shape [0] may join tensors of any rank."""
    rank = max(tensor.rank for tensor in tensors)
    pieces = [tensor for tensor in tensors if tensor.rank == rank]
    if rank == 1 and all(piece.dims == (0,) for piece in pieces):
        return pieces[0]
    pieces = [piece for piece in pieces if piece.dims[dim] != 0] or pieces[:1]
    return op.Concat(*pieces, axis=dim) if len(pieces) > 1 else pieces[0]


@lowers(aten.stack, promote=COMMON, complex=PARTWISE)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat([op.Unsqueeze(tensor, [dim]) for tensor in tensors], dim)


@lowers(aten.repeat, complex=PARTWISE)
def repeat(self: Value, repeats: Sequence[Size]) -> Value:
    source = unsqueeze(self, range(len(repeats) - self.rank))
    return source if all(count == 1 for count in repeats) else op.Tile(source, repeats)


@lowers(aten.tile, complex=PARTWISE)
def tile(self: Value, dims: Sequence[Size]) -> Value:
    return repeat(self, [*[1] * (self.rank - len(dims)), *dims])
