"""Window functions. ONNX's own run only on the CPU, and its Hamming window has other coefficients."""

import math
from collections.abc import Callable

from onnx_ops.core import DOUBLE, DType, Size, Value, arange, aten, constant, largest, lowers, op
from onnx_ops.core.dtypes import default_float
from onnx_ops.ops.special.bessel import scaled_bessel_i


def _window(profile: Callable[..., Value]) -> Callable[..., Value]:
    """Sample a profile over [-1, 1]. A periodic window leaves the last point out; one of length 1 is a lone 1."""

    def sample(
        length: Size, periodic: bool = True, *parameters: float, dtype: DType | None, **placement: object
    ) -> Value:
        span = constant(largest(length if periodic else length - 1, 1), DOUBLE)
        samples = profile(arange(length).to(DOUBLE) * 2 / span - 1, *parameters)
        return op.Where(op.Equal(constant(length, DOUBLE), 1), 1, samples).to(dtype or default_float())

    return sample


@lowers(aten.hamming_window)
@_window
def hamming(x: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return alpha + beta * op.Cos(x * math.pi)


@lowers(aten.hann_window)
@_window
def hann(x: Value) -> Value:
    return 0.5 + 0.5 * op.Cos(x * math.pi)


@lowers(aten.blackman_window)
@_window
def blackman(x: Value) -> Value:
    return 0.42 + 0.5 * op.Cos(x * math.pi) + 0.08 * op.Cos(x * math.tau)


@lowers(aten.bartlett_window)
@_window
def bartlett(x: Value) -> Value:
    return 1 - abs(x)


@lowers(aten.kaiser_window)
@_window
def kaiser(x: Value, beta: float = 12.0) -> Value:
    peak = constant(abs(beta), DOUBLE)
    height = peak * op.Sqrt(1 - x * x)
    return scaled_bessel_i(0, height) / scaled_bessel_i(0, peak) * op.Exp(height - peak)
