"""Functions of complex numbers. The signs of zeros choose the side of a branch cut, as in C."""

import math
from collections.abc import Callable
from typing import Any

from onnx_ops.core import (
    AS_WELL,
    COMMON,
    INT_TO_FLOAT,
    ONLY,
    Complex,
    Tensor,
    Value,
    aten,
    cast,
    full_like,
    lowers,
    op,
    prims,
)
from onnx_ops.core.dtypes import PART_OF
from onnx_ops.ops.elementwise import exponentials, trigonometry
from onnx_ops.ops.elementwise.blocks import in_float64, known_number, piecewise, signbit, with_sign_of
from onnx_ops.ops.elementwise.comparisons import equal
from onnx_ops.ops.elementwise.exponentials import hypot, repeated_product
from onnx_ops.ops.elementwise.selection import select
from onnx_ops.ops.elementwise.trigonometry import atan2
from onnx_ops.torch_internals import MINUS_ZERO_HAS_AN_ANGLE


@lowers(aten.complex)
def from_parts(real: Value, imag: Value) -> Complex:
    if real.dims == imag.dims and all(isinstance(dim, int) or dim.value for dim in real.dims):
        return Complex(real, imag)
    return Complex(op.Expand(real, op.Shape(imag)), op.Expand(imag, op.Shape(real)))


@lowers(aten.polar)
def polar(length: Value, angle: Value) -> Complex:
    return Complex(length * op.Cos(angle), length * op.Sin(angle))


def _in_one_precision(*operands: Tensor | complex) -> list[Any]:
    """Promote, but keep a real operand real: that saves most of the work."""
    dtype = COMMON.dtype_for(operands)
    return [cast(item, dtype if isinstance(item, (Complex, complex)) else PART_OF[dtype]) for item in operands]


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul, complex=ONLY)
def mul(self: Tensor | complex, other: Tensor | complex) -> Complex:
    left, right = _in_one_precision(self, other)
    return left * right


@lowers(aten.div, aten.true_divide, prims.div, complex=ONLY)
def div(self: Tensor | complex, other: Tensor | complex, *, rounding_mode: None = None) -> Complex:
    dividend, divisor = _in_one_precision(self, other)
    if not isinstance(divisor, Complex):
        return dividend / divisor
    return select(equal(divisor, 0j), cast(dividend, divisor.dtype) / 0.0, dividend / divisor)


@lowers(aten.reciprocal, prims.reciprocal, complex=ONLY)
def reciprocal(z: Complex) -> Complex:
    return div(1, z)


@lowers(aten.abs, prims.abs, complex=ONLY)
def magnitude(z: Complex) -> Value:
    return hypot(z.real, z.imag)


@lowers(aten.angle, promote=INT_TO_FLOAT, complex=AS_WELL)
def angle(z: Tensor) -> Value:
    if isinstance(z, Complex):
        return atan2(z.imag, z.real)
    return piecewise((signbit(z) if MINUS_ZERO_HAS_AN_ANGLE else z < 0, math.pi), (z >= 0, 0), otherwise=z)


@lowers(aten.sgn, prims.sign, complex=ONLY)
def sgn(z: Complex) -> Complex:
    length = magnitude(z)
    return z / op.Where(op.Equal(length, 0), 1, length)


def _times(factor: Value, growth: Value) -> Value:
    """A product in which 0 outweighs an overflow, so that a real argument has a real result."""
    return factor * op.Where(op.Equal(factor, 0) & op.IsInf(growth), op.Sign(growth), growth)


@lowers(aten.exp, prims.exp, complex=ONLY)
def exp(z: Complex) -> Complex:
    length = op.Exp(z.real)
    return Complex(length * op.Cos(z.imag), _times(op.Sin(z.imag), length))


@lowers(aten.exp2, prims.exp2, complex=ONLY)
def exp2(z: Complex) -> Complex:
    return exp(z * math.log(2))


@lowers(aten.expm1, prims.expm1, complex=ONLY)
def expm1(z: Complex) -> Complex:
    half_sine = op.Sin(z.imag / 2)
    return Complex(exponentials.expm1(z.real) * op.Cos(z.imag) - 2 * half_sine * half_sine, exp(z).imag)


@lowers(aten.sigmoid, complex=ONLY)
@in_float64
def sigmoid(z: Complex) -> Complex:
    return (tanh(z / 2) + 1) / 2


@lowers(aten.silu, complex=ONLY)
def silu(z: Complex) -> Complex:
    return z * sigmoid(z)


@lowers(aten.log, prims.log, complex=ONLY)
@in_float64
def log(z: Complex) -> Complex:
    return Complex(op.Log(magnitude(z)), angle(z))


@lowers(aten.log2, prims.log2, complex=ONLY)
def log2(z: Complex) -> Complex:
    return log(z) / math.log(2)


@lowers(aten.log10, prims.log10, complex=ONLY)
def log10(z: Complex) -> Complex:
    return log(z) / math.log(10)


@lowers(aten.log1p, prims.log1p, complex=ONLY)
def log1p(z: Complex) -> Complex:
    shifted = Complex(z.real + 1, z.imag)
    near_zero = exponentials.log1p(z.real * (z.real + 2) + z.imag * z.imag) / 2
    return Complex(op.Where(abs(z.real) + abs(z.imag) < 0.5, near_zero, op.Log(magnitude(shifted))), angle(shifted))


@lowers(aten.sqrt, prims.sqrt, complex=ONLY)
@in_float64
def sqrt(z: Complex) -> Complex:
    larger = op.Sqrt(abs(z.real) / 2 + magnitude(z) / 2)
    smaller = piecewise((op.Equal(larger, 0), 0), (op.IsInf(z.imag), math.inf), otherwise=abs(z.imag) / larger / 2)
    left = z.real < 0
    return Complex(op.Where(left, smaller, larger), with_sign_of(z.imag, op.Where(left, larger, smaller)))


@lowers(aten.rsqrt, prims.rsqrt, complex=ONLY)
def rsqrt(z: Complex) -> Complex:
    return reciprocal(sqrt(z))


@lowers(aten.pow, prims.pow, promote=COMMON, complex=ONLY)
def power(z: Complex, exponent: Complex) -> Complex:
    known = known_number(exponent.real) if known_number(exponent.imag) == 0 else None
    if known == 0:
        return cast(full_like(z.real, 1), z.dtype)
    if known is not None and abs(known) in (0.5, 1, 2, 3):
        result = sqrt(z) if abs(known) == 0.5 else repeated_product(z, int(abs(known)))
        return result if known > 0 else reciprocal(result)
    # The exponent magnifies the logarithm's error, so that is rounded where eager's is.
    product = exponent * Complex(in_float64(op.Log)(magnitude(z)), in_float64(angle)(z))
    limit = op.Exp(product.real)  # at 0, where the angle is NaN: 0 or infinity
    return select(equal(z, 0j), Complex(limit, limit * 0), in_float64(exp)(product))


@lowers(aten.sinh, prims.sinh, complex=ONLY)
def sinh(z: Complex) -> Complex:
    return Complex(trigonometry.sinh(z.real) * op.Cos(z.imag), _times(op.Sin(z.imag), trigonometry.cosh(z.real)))


@lowers(aten.cosh, prims.cosh, complex=ONLY)
def cosh(z: Complex) -> Complex:
    return Complex(trigonometry.cosh(z.real) * op.Cos(z.imag), _times(op.Sin(z.imag), trigonometry.sinh(z.real)))


@lowers(aten.tanh, prims.tanh, complex=ONLY)
def tanh(z: Complex) -> Complex:
    level, slope, growth = op.Tanh(z.real), trigonometry.tan(z.imag), trigonometry.cosh(z.real)
    product = level * slope
    return Complex(level + product * slope, slope / growth / growth) / (product * product + 1)


def _roots_either_side(z: Complex) -> tuple[Complex, Complex]:
    """sqrt(1 - z) and sqrt(1 + z), from which Kahan's formulas get the inverse functions without cancellation."""
    return sqrt(Complex(1 - z.real, -z.imag)), sqrt(Complex(1 + z.real, z.imag))


@lowers(aten.asin, prims.asin, complex=ONLY)
@in_float64
def asin(z: Complex) -> Complex:
    below, above = _roots_either_side(z)
    return Complex(atan2(z.real, (below * above).real), trigonometry.asinh((below.conj() * above).imag))


@lowers(aten.acos, prims.acos, complex=ONLY)
@in_float64
def acos(z: Complex) -> Complex:
    below, above = _roots_either_side(z)
    return Complex(2 * atan2(below.real, above.real), trigonometry.asinh((above.conj() * below).imag))


@lowers(aten.acosh, prims.acosh, complex=ONLY)
def acosh(z: Complex) -> Complex:
    turned = acos(z)
    return Complex(abs(turned.imag), with_sign_of(z.imag, turned.real))


@lowers(aten.atanh, prims.atanh, complex=ONLY)
@in_float64
def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) / 2


def _mirrored(function: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """-i f(iz), which for an odd function is f with the two parts swapped before and after."""

    def mirror(z: Complex) -> Complex:
        result = function(Complex(z.imag, z.real))
        return Complex(result.imag, result.real)

    return mirror


lowers(aten.sin, prims.sin, complex=ONLY)(_mirrored(sinh))
lowers(aten.tan, prims.tan, complex=ONLY)(_mirrored(tanh))
lowers(aten.asinh, prims.asinh, complex=ONLY)(_mirrored(asin))
lowers(aten.atan, prims.atan, complex=ONLY)(_mirrored(atanh))


@lowers(aten.cos, prims.cos, complex=ONLY)
def cos(z: Complex) -> Complex:
    return cosh(Complex(-z.imag, z.real))
