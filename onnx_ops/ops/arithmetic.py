"""Elementwise arithmetic."""

from onnx_ops.core import AS_WELL, COMMON, Scalar, Value, aten, lowers, prims


@lowers(aten.add.Tensor, aten.add.Scalar, prims.add, promote=COMMON, complex=AS_WELL)
def add(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    return self + other * alpha


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul, promote=COMMON, complex=AS_WELL)
def mul(self: Value, other: Value) -> Value:
    return self * other
