"""Circular and hyperbolic functions, and their inverses."""

import math

from onnx_ops.core import DOUBLE, FLOAT, INT_TO_FLOAT, Value, aten, lowers, op, prims
from onnx_ops.ops.elementwise.blocks import signbit, unless_float64, with_sign_of
from onnx_ops.ops.elementwise.exponentials import log1p

lowers(aten.sin, prims.sin, promote=INT_TO_FLOAT)(op.Sin)
lowers(aten.cos, prims.cos, promote=INT_TO_FLOAT)(op.Cos)
lowers(aten.tanh, prims.tanh, promote=INT_TO_FLOAT)(op.Tanh)

_HUGE = 1e9  # from here on, adding 1 to the square changes nothing in float64


@lowers(aten.tan, prims.tan, promote=INT_TO_FLOAT)
@unless_float64(op.Tan)
def tan(self: Value) -> Value:
    return op.Sin(self) / op.Cos(self)


@lowers(aten.atan, prims.atan, promote=INT_TO_FLOAT)
@unless_float64(op.Atan)
def atan(self: Value) -> Value:
    """The float32 result plus the angle that it misses by, which is so small that it equals its tangent."""
    slope = op.Max(op.Min(self, 1e300), -1e300)
    rough = op.Atan(slope.to(FLOAT)).to(DOUBLE)
    sine, cosine = op.Sin(rough), op.Cos(rough)
    return rough - (sine - slope * cosine) / (cosine + slope * sine)


@lowers(aten.asin, prims.asin, promote=INT_TO_FLOAT)
@unless_float64(op.Asin)
def asin(self: Value) -> Value:
    return atan(self / op.Sqrt((1 - self) * (1 + self)))


@lowers(aten.acos, prims.acos, promote=INT_TO_FLOAT)
@unless_float64(op.Acos)
def acos(self: Value) -> Value:
    return 2 * atan(op.Sqrt((1 - self) / (1 + self)))


@lowers(aten.atan2, prims.atan2, promote=INT_TO_FLOAT, widen=True)
def atan2(y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    angle = atan(op.Where(op.Equal(rise, run), (rise > 0).to(y.dtype), rise / run))  # 0 / 0 counts as 0, inf / inf as 1
    return with_sign_of(y, op.Where(signbit(x), math.pi - angle, angle))


@lowers(aten.cosh, prims.cosh, promote=INT_TO_FLOAT)
@unless_float64(op.Cosh)
def cosh(self: Value) -> Value:
    root = op.Exp(abs(self) / 2)  # the exponential overflows before the result does
    return root / 2 * root + 0.5 / (root * root)


@lowers(aten.sinh, prims.sinh, promote=INT_TO_FLOAT)
@unless_float64(op.Sinh)
def sinh(self: Value) -> Value:
    return op.Tanh(self) * cosh(self)


@lowers(aten.asinh, prims.asinh, promote=INT_TO_FLOAT)
@unless_float64(op.Asinh)
def asinh(self: Value) -> Value:
    x, square = abs(self), self * self
    moderate = log1p(x + square / (1 + op.Sqrt(1 + square)))
    return with_sign_of(self, op.Where(x > _HUGE, op.Log(x) + math.log(2), moderate))


@lowers(aten.acosh, prims.acosh, promote=INT_TO_FLOAT)
@unless_float64(op.Acosh)
def acosh(self: Value) -> Value:
    excess = self - 1
    return op.Where(self > _HUGE, op.Log(self) + math.log(2), log1p(excess + op.Sqrt(excess) * op.Sqrt(self + 1)))


@lowers(aten.atanh, prims.atanh, promote=INT_TO_FLOAT)
@unless_float64(op.Atanh)
def atanh(self: Value) -> Value:
    return (log1p(self) - log1p(-self)) / 2
