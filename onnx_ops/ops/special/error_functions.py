"""The error function, its relatives and their inverses."""

import math
from statistics import NormalDist

import numpy as np

from onnx_ops.core import INT_TO_FLOAT, Value, aten, lowers, op, prims
from onnx_ops.ops.elementwise.blocks import in_float64, unless_float64
from onnx_ops.ops.elementwise.exponentials import log1p
from onnx_ops.ops.special.series import fitted, integral_to_infinity, polynomial

_SLOPE = 2 / math.sqrt(math.pi)  # of erf at 0


def _erfcx_over(t: float) -> float:
    """erfcx(x) / t at t = 1 / (x + 3), which is smooth all the way to infinity."""
    x = 1 / t - 3
    return _SLOPE * integral_to_infinity(lambda u: np.exp(-u * t * (u * t + 2 * x))).real


def _erfinv_over(t: float) -> float:
    """erfinv(x) t / x at t = 1 / sqrt(6 - log(1 - x^2)), which is smooth all the way to x = 1."""
    depth = t**-2 - 6
    x = math.sqrt(-math.expm1(-depth))
    return -NormalDist().inv_cdf(math.exp(-depth) / (2 + 2 * x)) / math.sqrt(2) * t / x


_ERFCX_FIT = fitted(_erfcx_over, 0, 1 / 3, degree=22)
_ERFINV_FIT = fitted(_erfinv_over, 720**-0.5, 6**-0.5, degree=38)


def _erfcx_of_magnitude(x: Value) -> Value:
    t = op.Reciprocal(abs(x) + 3)
    return _ERFCX_FIT(t) * t


@lowers(aten.special_erfcx, prims.erfcx, promote=INT_TO_FLOAT)
@in_float64
def erfcx(self: Value) -> Value:
    tail = _erfcx_of_magnitude(self)
    return op.Where(self < 0, 2 * op.Exp(self * self) - tail, tail)


@lowers(aten.erfc, prims.erfc, promote=INT_TO_FLOAT)
@in_float64
def erfc(self: Value) -> Value:
    tail = op.Exp(-self * self) * _erfcx_of_magnitude(self)
    return op.Where(self < 0, 2 - tail, tail)


@lowers(aten.erf, prims.erf, promote=INT_TO_FLOAT)
@unless_float64(op.Erf)
def erf(self: Value) -> Value:
    series = [_SLOPE * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12)]
    return op.Where(abs(self) > 0.5, 1 - erfc(self), self * polynomial(self * self, series))


@lowers(aten.special_log_ndtr, promote=INT_TO_FLOAT)
@in_float64
def log_ndtr(self: Value) -> Value:
    exponent, half = self * self / -2, _erfcx_of_magnitude(self / math.sqrt(2)) / 2
    return op.Where(self < 0, op.Log(half) + exponent, log1p(-half * op.Exp(exponent)))


def _inverse(x: Value, complement: Value) -> Value:
    """erfinv(x), given 1 - x^2 as well, which keeps the digits that x loses near 1."""
    root = op.Sqrt(6 - op.Log(complement))
    return x * root * _ERFINV_FIT(op.Reciprocal(root))


@lowers(aten.erfinv, prims.erf_inv, promote=INT_TO_FLOAT)
@in_float64
def erfinv(self: Value) -> Value:
    return _inverse(self, (1 - self) * (1 + self))


@lowers(aten.special_ndtri, prims.ndtri, promote=INT_TO_FLOAT)
@in_float64
def ndtri(self: Value) -> Value:
    return _inverse(2 * self - 1, 4 * self * (1 - self)) * math.sqrt(2)
