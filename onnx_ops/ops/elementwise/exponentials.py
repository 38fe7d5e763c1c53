"""Exponentials, logarithms, powers and roots."""

import functools
import math

from onnx_ops.core import (
    BOOL,
    COMMON,
    DOUBLE,
    INT_TO_FLOAT,
    SameKind,
    Value,
    aten,
    constant,
    full_like,
    loop,
    lowers,
    op,
    prims,
)
from onnx_ops.ops.elementwise.blocks import anywhere, in_float64, known_number, piecewise, with_sign_of
from onnx_ops.ops.elementwise.selection import clamp

lowers(aten.exp, prims.exp, promote=INT_TO_FLOAT)(op.Exp)
lowers(aten.log, prims.log, promote=INT_TO_FLOAT)(op.Log)
lowers(aten.sqrt, prims.sqrt, promote=INT_TO_FLOAT)(op.Sqrt)


@lowers(aten.exp2, prims.exp2, promote=INT_TO_FLOAT)
def exp2(self: Value) -> Value:
    return op.Pow(constant(2, self.dtype), self)


@lowers(aten.expm1, prims.expm1, promote=INT_TO_FLOAT, widen=True)
def expm1(self: Value) -> Value:
    """An identity with no subtraction, so that nothing cancels near 0."""
    return op.Tanh(self * 0.5) * (op.Exp(self) + 1)


@lowers(aten.log1p, prims.log1p, promote=INT_TO_FLOAT, widen=True)
def log1p(self: Value) -> Value:
    """The logarithm of the rounded sum, plus what that sum lost of `self`. Away from 0 the loss does not matter."""
    near = clamp(self, constant(-0.5, self.dtype), constant(1, self.dtype))
    return op.Log(self + 1) + (near - (near + 1 - 1))


def _logarithm(self: Value, base: int) -> Value:
    """Exact at the powers of the base, as people floor these to count bits and digits."""
    estimate = op.Log(self) / math.log(base)
    whole = op.Round(estimate)
    return op.Where(op.Equal(op.Pow(constant(base, DOUBLE), whole), self), whole, estimate)


lowers(aten.log2, prims.log2, promote=INT_TO_FLOAT)(in_float64(functools.partial(_logarithm, base=2)))
lowers(aten.log10, prims.log10, promote=INT_TO_FLOAT)(in_float64(functools.partial(_logarithm, base=10)))


@lowers(aten.logaddexp, promote=COMMON, widen=True)
def logaddexp(self: Value, other: Value) -> Value:
    gap = op.Where(op.Equal(self, other), 0, abs(self - other))  # equal infinities have no difference
    return op.Max(self, other) + log1p(op.Exp(-gap))


@lowers(aten.logit, promote=INT_TO_FLOAT, widen=True)
def logit(self: Value, eps: float | None) -> Value:
    if eps is not None and eps >= 0:
        self = piecewise((self < eps, eps), (self > 1 - eps, 1 - eps), otherwise=self)
    return op.Log(self / (1 - self))


@lowers(aten.rsqrt, prims.rsqrt, promote=INT_TO_FLOAT)
def rsqrt(self: Value) -> Value:
    return op.Reciprocal(op.Sqrt(self))


@lowers(prims.cbrt)
@in_float64
def cbrt(self: Value) -> Value:
    return with_sign_of(self, op.Pow(abs(self), 1 / 3))


@lowers(aten.hypot, prims.hypot, promote=INT_TO_FLOAT)
def hypot(self: Value, other: Value) -> Value:
    def length(x: Value, y: Value) -> Value:
        return op.Sqrt(x * x + y * y)

    if self.dtype == DOUBLE:  # no wider type holds the squares, so scale by a power of two
        larger = op.Max(abs(self), abs(other))
        scale = piecewise((larger > 1e150, 2.0**-600), (larger < 1e-150, 2.0**600), otherwise=constant(1, DOUBLE))
        result = length(self * scale, other * scale) / scale
    else:
        result = in_float64(length)(self, other)
    return op.Where(op.IsInf(self) | op.IsInf(other), math.inf, result)


@lowers(aten.pow, prims.pow, promote=COMMON)
def power(self: Value, exponent: Value) -> Value:
    known = known_number(exponent)
    if self.dtype == BOOL:
        return self | ~exponent
    if self.dtype.is_floating_point():
        shortcut = {0.5: op.Sqrt, -0.5: rsqrt, -1: op.Reciprocal}.get(known)
        return shortcut(self) if shortcut else op.Pow(self, exponent)
    # ONNX Runtime's integer Pow goes through float64, which is inexact from 2**53 on.
    if known is None or known < 0:
        return _integer_power(self, exponent)
    return repeated_product(self, known) if known else full_like(self, 1)


@lowers(aten.square)
def square(self: Value) -> Value:
    self = self.to(COMMON.dtype_for([self, 2]))
    return power(self, constant(2, self.dtype))


def repeated_product(base: SameKind, count: int) -> SameKind:
    if count == 1:
        return base
    even = repeated_product(base * base, count // 2)
    return even * base if count % 2 else even


def _integer_power(base: Value, exponent: Value) -> Value:
    def square_and_multiply(_: Value, product: Value, factor: Value, bits: Value) -> list[Value]:
        return [op.Where(op.Equal(bits & 1, 1), product * factor, product), factor * factor, op.Div(bits, 2)]

    # A negative exponent gives 0 unless the base is 1 or -1, and then only its parity counts.
    negative = exponent < 0
    first = (~negative | op.Equal(abs(base), 1)).to(base.dtype)
    state = [first, base, op.Where(negative, exponent & 1, exponent)]
    return loop(None, state, square_and_multiply, proceed=lambda *state: anywhere(state[2] > 0))[0]
