"""Ops on the sign, mantissa and exponent of floats, by exact arithmetic: ONNX cannot read their bits."""

import math

import torch

from onnx_ops.core import COMMON, DOUBLE, INT32, INT_TO_FLOAT, Value, aten, lowers, op, prims
from onnx_ops.core.dtypes import to_torch
from onnx_ops.ops.elementwise.blocks import in_float64, piecewise, signbit, with_sign_of
from onnx_ops.ops.elementwise.exponentials import exp2

lowers(aten.signbit, prims.signbit)(signbit)


@lowers(aten.copysign, promote=INT_TO_FLOAT)
def copysign(self: Value, other: Value) -> Value:
    return with_sign_of(other, abs(self))


@lowers(aten.frexp.Tensor, prims.frexp)
@in_float64
def frexp(self: Value) -> tuple[Value, Value]:
    ordinary = (abs(self) > 0) & (abs(self) < math.inf)
    nearest = op.Where(ordinary, op.Min(op.Round(op.Log(abs(self)) / math.log(2)), 1023), 0)
    scaled = self / exp2(nearest)
    too_large = ordinary & (abs(scaled) >= 1)
    return op.Where(too_large, scaled / 2, scaled), nearest.to(INT32) + too_large.to(INT32)


@lowers(aten.ldexp.Tensor)
def ldexp(self: Value, other: Value) -> Value:
    if not (self.dtype.is_floating_point() and other.dtype.is_integer()):
        dtype = INT_TO_FLOAT.dtype_for([self, other])
        return self.to(dtype) * exp2(other.to(dtype))
    # In three steps, since the power alone may overflow where the product does not.
    exponent = op.Max(op.Min(other.to(DOUBLE), 3000), -3000)
    third = op.Round(exponent / 3)
    return (self.to(DOUBLE) * exp2(third) * exp2(third) * exp2(exponent - 2 * third)).to(self.dtype)


@lowers(aten.nextafter, prims.nextafter, promote=COMMON)
def nextafter(self: Value, other: Value) -> Value:
    limits = torch.finfo(to_torch(self.dtype))
    least = limits.smallest_normal * limits.eps
    start, goal = self.to(DOUBLE), other.to(DOUBLE)
    mantissa, exponent = frexp(start)
    direction = op.Sign(goal - start)
    # Just below a power of two, floats lie twice as close.
    closer = op.Equal(mantissa * direction, -0.5).to(INT32)
    gap = op.Where(op.Equal(start, 0), least, op.Max(exp2((exponent - closer - 1).to(DOUBLE)) * limits.eps, least))
    moved = op.Where(op.IsInf(start), direction * -limits.max, start + direction * gap)
    return piecewise((op.Equal(start, goal), goal), otherwise=moved).to(self.dtype)
