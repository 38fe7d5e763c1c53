"""Sums, products and quotients."""

from typing import Any

from onnx_ops.core import AS_WELL, BOOL, COMMON, INT_TO_FLOAT, Scalar, Value, aten, lowers, op, prims


def scaled(tensor: Any, factor: Scalar | complex) -> Any:
    return tensor if factor == 1 else tensor * factor


@lowers(aten.add.Tensor, aten.add.Scalar, prims.add, promote=COMMON, complex=AS_WELL)
def add(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    if self.dtype == BOOL:
        return self | other if alpha else self | (other & False)
    return self + scaled(other, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar, aten.subtract, prims.sub, promote=COMMON, complex=AS_WELL)
def sub(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    return self - scaled(other, alpha)


@lowers(aten.rsub, promote=COMMON, complex=AS_WELL)
def rsub(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    return sub(other, self, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, aten.multiply, prims.mul, promote=COMMON, complex=AS_WELL)
def mul(self: Value, other: Value) -> Value:
    return self & other if self.dtype == BOOL else self * other


@lowers(aten.div.Tensor, aten.div.Scalar, aten.true_divide, promote=INT_TO_FLOAT, complex=AS_WELL)
def div(self: Value, other: Value) -> Value:
    return self / other


@lowers(aten.reciprocal, prims.reciprocal, promote=INT_TO_FLOAT)
def reciprocal(self: Value) -> Value:
    return op.Reciprocal(self)


@lowers(aten.neg.default, aten.negative, prims.neg, complex=AS_WELL)
def neg(self: Value) -> Value:
    return 0 - self if self.dtype.name.startswith("UINT") else -self


@lowers(aten.abs, aten.absolute, prims.abs)
def abs_(self: Value) -> Value:
    return abs(self)
