"""Sums, products, quotients and signs."""

import operator
from collections.abc import Callable
from typing import Any

from onnx_ops.core import AS_WELL, BOOL, COMMON, FLOAT, INT_TO_FLOAT, Scalar, Value, aten, cast, lowers, op, prims
from onnx_ops.core.dtypes import HALVES
from onnx_ops.ops.elementwise.blocks import is_unsigned, known_number
from onnx_ops.ops.elementwise.selection import select


def scaled(tensor: Any, factor: Scalar | complex) -> Any:
    """The product, with no node for a factor of 1."""
    return tensor if factor == 1 else tensor * factor


def _combined(combine: Callable[[Value, Value], Value], self: Value, other: Value, alpha: Scalar) -> Value:
    if alpha == 1 or self.dtype not in HALVES:
        return combine(self, scaled(other, alpha))
    # Eager rounds the factor, but not the product.
    return combine(self.to(FLOAT), other.to(FLOAT) * cast(alpha, self.dtype).to(FLOAT)).to(self.dtype)


@lowers(aten.add.Tensor, aten.add.Scalar, prims.add, promote=COMMON, complex=AS_WELL)
def add(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    if self.dtype == BOOL:
        return self | (other if alpha else other & False)
    return _combined(operator.add, self, other, alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar, prims.sub, promote=COMMON, complex=AS_WELL)
def sub(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    return _combined(operator.sub, self, other, alpha)


@lowers(aten.rsub, promote=COMMON, complex=AS_WELL)
def rsub(self: Value, other: Value, alpha: Scalar = 1) -> Value:
    return sub(other, self, alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul, promote=COMMON)
def mul(self: Value, other: Value) -> Value:
    return self & other if self.dtype == BOOL else self * other


lowers(
    aten.div.Tensor, aten.div.Scalar, aten.divide.Tensor, aten.divide.Scalar, aten.true_divide, promote=INT_TO_FLOAT
)(operator.truediv)
lowers(aten.reciprocal, prims.reciprocal, promote=INT_TO_FLOAT)(op.Reciprocal)


@lowers(aten.addcmul, promote=COMMON, widen=True, complex=AS_WELL)
def addcmul(self: Value, tensor1: Value, tensor2: Value, *, value: Scalar) -> Value:
    return self + scaled(tensor1, value) * tensor2


@lowers(aten.addcdiv, promote=COMMON, widen=True, complex=AS_WELL)
def addcdiv(self: Value, tensor1: Value, tensor2: Value, *, value: Scalar) -> Value:
    return self + scaled(tensor1, value) / tensor2


@lowers("prims.fma", promote=COMMON, widen=True)
def fma(a: Value, b: Value, c: Value) -> Value:
    return a * b + c


@lowers(aten.lerp, promote=COMMON, widen=True)
def lerp(self: Value, end: Value, weight: Value) -> Value:
    """Measured from the nearer end, so that both ends are exact."""
    if (known := known_number(weight)) is not None:
        return self + (end - self) * weight if abs(known) < 0.5 else end + (end - self) * (known - 1)
    near = abs(weight) < 0.5
    return select(near, self, end) + (end - self) * select(near, weight, weight - 1)


@lowers(aten.neg.default, prims.neg, complex=AS_WELL)
def neg(self: Value) -> Value:
    return 0 - self if isinstance(self, Value) and is_unsigned(self.dtype) else -self


lowers(aten.abs, prims.abs)(abs)


@lowers(aten.sign, aten.sgn, prims.sign)
def sign(self: Value) -> Value:
    """ONNX Runtime's Sign keeps NaN, where eager gives 0, and is wrong for an int64 with bit 31 set."""
    if is_unsigned(self.dtype):
        return self.to(BOOL).to(self.dtype)
    return (self > 0).to(self.dtype) - (self < 0).to(self.dtype)
