"""Polynomials: the power series and fits that special functions are evaluated with."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import chebyshev

from onnx_ops.core import Value


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Value], Value]:
    """The polynomial that meets a smooth function at the Chebyshev points of an interval. Fitted on first use."""
    middle, radius = (high + low) / 2, (high - low) / 2

    @functools.cache
    def coefficients() -> list[float]:
        series = chebyshev.chebinterpolate(np.vectorize(lambda point: function(middle + radius * point)), degree)
        return chebyshev.cheb2poly(series).tolist()

    return lambda x: polynomial((x - middle) / radius, coefficients())


def integral_to_infinity(integrand: Callable[[np.ndarray], np.ndarray]) -> complex:
    """From 0, of a function that decays like exp(-u). In log u, the trapezoid rule is exact to rounding."""
    step = 0.125
    points = np.exp(np.arange(-80, 4.5, step))
    return complex(step * (integrand(points) * points).sum())
