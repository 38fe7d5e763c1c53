"""Bessel functions of orders 0 and 1, and Airy's: power series near 0, and Hankel's amplitude beyond."""

import functools
import math
from collections.abc import Callable

import numpy as np

from onnx_ops.core import INT_TO_FLOAT, Value, aten, lowers, op, prims
from onnx_ops.ops.elementwise.blocks import in_float64, piecewise
from onnx_ops.ops.special.series import fitted, integral_to_infinity, polynomial

_NEAR = 2  # where the power series end, but for that of I, which has no cancellation


@functools.cache
def _amplitude_fit(order: float, direction: complex, part: str) -> Callable[[Value], Value]:
    """A part of H(z) = K(z) exp(z) sqrt(2z / pi) along the ray z = x / direction, as a function of 1 / x."""

    def amplitude(reciprocal: float) -> float:
        rate = direction * reciprocal / 2
        integral = integral_to_infinity(lambda u: np.exp(-u) * (u * (1 + u * rate)) ** (order - 0.5))
        return getattr(integral, part) / math.gamma(order + 0.5)

    return fitted(amplitude, 0, 1 / _NEAR, degree=20)


def _decay(order: float, x: Value) -> Value:
    """K(x) exp(x) for a large x."""
    return _amplitude_fit(order, 1, "real")(op.Reciprocal(x)) * math.sqrt(math.pi / 2) / op.Sqrt(x)


def _wave(order: float, x: Value, phase: float) -> Value:
    """For a large x, J(x) at a phase of -(2 order + 1) pi / 4, and Y(x) a quarter turn later."""
    p, q = (_amplitude_fit(order, 1j, part)(op.Reciprocal(x)) for part in ("real", "imag"))
    # Adding the phase to a large x would round it away.
    p, q = p * math.cos(phase) - q * math.sin(phase), p * math.sin(phase) + q * math.cos(phase)
    return (p * op.Cos(x) - q * op.Sin(x)) * math.sqrt(2 / math.pi) / op.Sqrt(x)


def _series(order: int, x: Value, sign: int, terms: int = 13, weight: Callable[[int], float] = lambda k: 1) -> Value:
    """The power series of I for a sign of 1, and of J for -1."""
    # Scaled up, as ONNX Runtime drops the addition of a constant that is too small for float32.
    coefficients = [weight(k) * (16 * sign) ** k / math.factorial(k) / math.factorial(k + order) for k in range(terms)]
    total = polynomial(x * x / 64, coefficients)
    return total * x / 2 if order else total


def _singular_series(order: int, x: Value, sign: int) -> Value:
    """K near 0 for a sign of 1, and Y pi / 2 for -1, but for their overall signs."""

    def digamma_after(k: int) -> float:
        return sum(1 / n for n in range(1, k + 1)) - np.euler_gamma

    weighted = _series(order, x, sign, weight=lambda k: (digamma_after(k) + digamma_after(k + order)) / 2)
    total = (op.Log(x) - math.log(2)) * _series(order, x, sign) - weighted
    return op.Where(op.Equal(x, 0), 0, total) + sign / abs(x) if order else total


def bessel_j(order: int, x: Value) -> Value:
    far = _wave(order, abs(x), -(2 * order + 1) * math.pi / 4)
    return op.Where(abs(x) > _NEAR, far * op.Sign(x) if order else far, _series(order, x, -1))


def bessel_y(order: int, x: Value) -> Value:
    far = _wave(order, x, -(2 * order + 3) * math.pi / 4)
    return op.Where(x > _NEAR, far, _singular_series(order, x, -1) * (2 / math.pi))


def scaled_bessel_i(order: int, x: Value) -> Value:
    asymptotic = [1.0]
    for k in range(1, 16):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    size = abs(x)
    far = polynomial(op.Reciprocal(size), asymptotic) / math.sqrt(2 * math.pi) / op.Sqrt(size)
    return op.Where(size > 20, far * op.Sign(x) if order else far, _series(order, x, 1, terms=34) * op.Exp(-size))


def bessel_i(order: int, x: Value) -> Value:
    """The exponential is taken in the dtype of `x`, so that it overflows where eager's does."""
    return in_float64(scaled_bessel_i)(order, x) * op.Exp(abs(x))


def scaled_bessel_k(order: int, x: Value) -> Value:
    near = _singular_series(order, x, 1) * op.Exp(x)
    return op.Where(x > _NEAR, _decay(order, x), near if order else -near)


def bessel_k(order: int, x: Value) -> Value:
    return scaled_bessel_k(order, x) * op.Exp(-x)


for _function, _names in {
    bessel_j: ["aten.special_bessel_j{}", "prims.bessel_j{}"],
    bessel_y: ["aten.special_bessel_y{}"],
    scaled_bessel_i: ["aten.special_i{}e", "prims.bessel_i{}e"],
    bessel_k: ["aten.special_modified_bessel_k{}"],
    scaled_bessel_k: ["aten.special_scaled_modified_bessel_k{}"],
}.items():
    for _order in (0, 1):
        _register = lowers(*(name.format(_order) for name in _names), promote=INT_TO_FLOAT)
        _register(in_float64(functools.partial(_function, _order)))
for _order in (0, 1):
    _names = [f"aten.special_i{_order}", f"aten.special_modified_bessel_i{_order}", f"prims.bessel_i{_order}"]
    lowers(*_names, promote=INT_TO_FLOAT, widen=True)(functools.partial(bessel_i, _order))
lowers(aten.i0, promote=INT_TO_FLOAT, widen=True)(functools.partial(bessel_i, 0))


@lowers(aten.special_spherical_bessel_j0, prims.spherical_bessel_j0, promote=INT_TO_FLOAT)
def spherical_bessel_j0(x: Value) -> Value:
    return piecewise((op.IsInf(x), 0), (op.Equal(x, 0), 1), otherwise=op.Sin(x) / x)


@lowers(aten.special_airy_ai, promote=INT_TO_FLOAT)
@in_float64
def airy_ai(x: Value) -> Value:
    # Ai'' = x Ai ties each coefficient to the one three before it.
    series = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0]
    for n in range(3, 35):
        series.append(series[n - 3] / (n * (n - 1)))
    cube = x * x * x
    near = polynomial(cube, series[::3]) + x * polynomial(cube, series[1::3])
    root = op.Sqrt(abs(x) / 3)
    zeta = abs(x) * op.Sqrt(abs(x)) * (2 / 3)
    return piecewise(
        (zeta <= _NEAR, near),
        (x > 0, root / math.pi * _decay(1 / 3, zeta) * op.Exp(-zeta)),
        otherwise=root * _wave(1 / 3, zeta, -math.pi / 4),
    )
