"""Rounding, and the divisions that round."""

from collections.abc import Callable

from onnx_ops.core import COMMON, INT_TO_FLOAT, Scalar, Value, aten, cast, loop, lowers, op, prims
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.elementwise.blocks import anywhere, is_unsigned, known_number


def _rounding(rule: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda self: rule(self) if self.dtype.is_floating_point() else op.Identity(self)


def trunc(self: Value) -> Value:
    return op.Where(self > 0, op.Floor(self), op.Ceil(self))


lowers(aten.floor, prims.floor)(_rounding(op.Floor))
lowers(aten.ceil, prims.ceil)(_rounding(op.Ceil))
lowers(aten.round.default, prims.round)(_rounding(op.Round))
lowers(aten.trunc, prims.trunc)(_rounding(trunc))


@lowers(aten.round.decimals, widen=True)
def round_to_decimals(self: Value, *, decimals: int) -> Value:
    if not self.dtype.is_floating_point():
        return op.Identity(self)
    scale = 10.0 ** abs(decimals)
    return op.Round(self * scale) / scale if decimals >= 0 else op.Round(self / scale) * scale


@lowers(aten.frac)
def frac(self: Value) -> Value:
    return self - trunc(self)


@lowers(aten.fmod, prims.fmod, promote=COMMON)
def fmod(self: Value, other: Value) -> Value:
    return op.Mod(self, other, fmod=1)


def _opposes(rest: Value, divisor: Value) -> Value:
    """Whether a truncating division left a remainder of the other sign, and so rounded up."""
    if known := known_number(divisor):
        return rest < 0 if known > 0 else rest > 0
    return op.Where(divisor < 0, -rest, rest) < 0


@lowers(aten.remainder, prims.remainder, promote=COMMON)
def remainder(self: Value, other: Value) -> Value:
    if not self.dtype.is_floating_point():
        return self % other
    rest = fmod(self, other)
    return op.Where(_opposes(rest, other), rest + other, rest)


def _floor_divide(self: Value, other: Value) -> Value:
    if is_unsigned(self.dtype):
        return op.Div(self, other)
    rest = fmod(self, other)
    excess = _opposes(rest, other).to(self.dtype)
    if not self.dtype.is_floating_point():
        return op.Div(self, other) - excess
    # Floor(self / other) would give 10 for 1 // 0.1, whose quotient is rounded up to a whole number.
    quotient = op.Round((self - rest) / other - excess)
    return quotient if known_number(other) else op.Where(op.Equal(other, 0), self / other, quotient)


@lowers(prims.div, promote=COMMON)
def quotient(self: Value, other: Value) -> Value:
    return self / other if self.dtype.is_floating_point() else op.Div(self, other)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, aten.floor_divide)
def divide(self: Value, other: Scalar, *, rounding_mode: str | None = "floor") -> Value:
    dtype = (COMMON if rounding_mode else INT_TO_FLOAT).dtype_for([self, other])
    # Eager divides half precision by a lone number in float32, but by a tensor in half precision.
    lone = not isinstance(other, Value) or all(dim == 1 for dim in other.dims)
    dividend, divisor = cast(cast(self, dtype), widened(dtype)), cast(other, widened(dtype))
    if rounding_mode == "floor":
        return _floor_divide(dividend, divisor).to(dtype)
    result = quotient(dividend, divisor)
    if rounding_mode and dtype.is_floating_point():
        result = trunc(result if lone else result.to(dtype))
    return result.to(dtype)


@lowers(aten.gcd, prims.gcd, promote=COMMON)
def gcd(self: Value, other: Value) -> Value:
    def euclid(_: Value, larger: Value, smaller: Value) -> list[Value]:
        done = op.Equal(smaller, 0)
        return [op.Where(done, larger, smaller), fmod(larger, op.Where(done, 1, smaller))]

    zeros = (self ^ other) * 0  # the state of a loop keeps one shape
    start = [abs(self) + zeros, abs(other) + zeros]
    return loop(None, start, euclid, proceed=lambda _, smaller: anywhere(~op.Equal(smaller, 0)))[0]
