"""Ops that turn a tensor into a Python number."""

from onnx_ops.core import BOOL, Value, aten, lowers, prims, reshape


@lowers(aten.item, aten._local_scalar_dense, prims.item)
def item(self: Value) -> Value:
    return reshape(self, [])


@lowers(aten.is_nonzero)
def is_nonzero(self: Value) -> Value:
    return item(self).to(BOOL)
