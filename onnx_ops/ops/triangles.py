"""Triangles and diagonals of matrices."""

from onnx_ops.core import PARTWISE, Size, Value, aten, lowers, op


@lowers(aten.tril, complex=PARTWISE)
def tril(self: Value, diagonal: Size = 0) -> Value:
    return op.Trilu(self, diagonal, upper=0).shaped_like(self)


@lowers(aten.triu, complex=PARTWISE)
def triu(self: Value, diagonal: Size = 0) -> Value:
    return op.Trilu(self, diagonal, upper=1).shaped_like(self)
