"""Activation functions, as the ONNX ops that runtimes fuse. Most of those have no float64 kernel."""

import math

from onnx_ops.core import (
    DOUBLE,
    INT_TO_FLOAT,
    Scalar,
    Value,
    aten,
    cast,
    lowers,
    op,
    opset_version,
    reshape,
    static,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.elementwise.blocks import unless_float64
from onnx_ops.ops.elementwise.exponentials import expm1, log1p
from onnx_ops.ops.elementwise.selection import clamp, maximum
from onnx_ops.ops.special.error_functions import erf
from onnx_ops.ops.special.series import polynomial

_TWICE_ATANH = [
    2.00000001,
    0.66666317,
    0.40024839,
    0.27961494,
    0.28174741,
]  # 2 atanh(s) / s by powers of s^2, fitted to 1e-8 up to s = 1/3
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@lowers(aten.relu)
def relu(self: Value) -> Value:
    return op.Relu(self) if self.dtype.is_floating_point() else maximum(self, 0)


@lowers(aten.hardtanh)
def hardtanh(self: Value, min_val: Scalar, max_val: Scalar) -> Value:
    return clamp(self, cast(min_val, self.dtype), cast(max_val, self.dtype))


@lowers(aten.relu6)
def relu6(self: Value) -> Value:
    return hardtanh(self, 0, 6)


@lowers(aten.leaky_relu)
def leaky_relu(self: Value, negative_slope: Scalar) -> Value:
    if self.dtype == DOUBLE or isinstance(negative_slope, Value):
        return op.Where(self > 0, self, self * negative_slope)
    return op.LeakyRelu(self, alpha=float(negative_slope))


@lowers(aten._prelu_kernel)
def prelu_broadcast(self: Value, weight: Value) -> Value:
    return op.Where(self > 0, self, self * weight) if self.dtype == DOUBLE else op.PRelu(self, weight)


@lowers(aten.prelu)
def prelu(self: Value, weight: Value) -> Value:
    return prelu_broadcast(self, reshape(weight, [weight.numel(), *[1] * (self.rank - 2)] if self.rank else []))


@lowers(aten.threshold, widen=True)
def threshold(self: Value, limit: Scalar, value: Scalar) -> Value:
    return op.Where(self <= cast(limit, self.dtype), cast(value, self.dtype), self)


@lowers(aten.elu)
def elu(self: Value, alpha: Scalar, scale: Scalar = 1, input_scale: Scalar = 1) -> Value:
    alpha, scale = static(alpha, "alpha"), static(scale, "the scale")
    if self.dtype == DOUBLE or input_scale != 1:
        return op.Where(self > 0, self, expm1(self * input_scale) * alpha) * scale
    return op.Elu(self, alpha=float(alpha)) if scale == 1 else op.Selu(self, alpha=float(alpha), gamma=float(scale))


@lowers(aten.selu)
def selu(self: Value) -> Value:
    return elu(self, SELU_ALPHA, SELU_SCALE)


@lowers(aten.celu, widen=True)
def celu(self: Value, alpha: Scalar) -> Value:
    return elu(self, alpha, 1, 1 / alpha)


@lowers(aten.sigmoid, promote=INT_TO_FLOAT)
@unless_float64(op.Sigmoid)  # there is a kernel, but it rounds small results to 0
def sigmoid(self: Value) -> Value:
    return op.Reciprocal(op.Exp(-self) + 1)


@lowers(aten.silu)
def silu(self: Value) -> Value:
    return self * sigmoid(self)


@lowers(aten.glu)
def glu(self: Value, dim: int) -> Value:
    signal, gate = op.Split(self, axis=dim, num_outputs=2)
    return signal * sigmoid(gate)


@lowers(aten.hardsigmoid)
@unless_float64(lambda x: op.HardSigmoid(x, alpha=1 / 6, beta=0.5))
def hardsigmoid(self: Value) -> Value:
    return relu6(self + 3) / 6


@lowers(aten.hardswish)
@unless_float64(op.HardSwish)
def hardswish(self: Value) -> Value:
    return self * hardsigmoid(self)


@lowers(aten.gelu)
def gelu(self: Value, *, approximate: str) -> Value:
    if opset_version() >= 20 and self.dtype != DOUBLE:
        return op.Gelu(self, approximate=approximate)
    if approximate == "tanh":
        return self * 0.5 * (op.Tanh((self + op.Pow(self, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return self * 0.5 * (erf(self / math.sqrt(2)) + 1)


@unless_float64(op.Softplus)
def _log1p_exp(x: Value) -> Value:
    return op.Relu(x) + log1p(op.Exp(-abs(x)))


@lowers(aten.softplus)
def softplus(self: Value, beta: Scalar, threshold: Scalar) -> Value:
    # From 17 on, float32 cannot tell the curve from the line.
    if self.dtype != DOUBLE and beta == 1 and static(threshold, "the threshold") >= 17:
        return op.Softplus(self)
    x = self.to(widened(self.dtype))
    steep = x * beta
    return op.Where(steep > threshold, x, _log1p_exp(steep) / beta).to(self.dtype)


@lowers(aten.log_sigmoid, widen=True)
def log_sigmoid(self: Value) -> Value:
    """By the series of atanh, as the CPU's Softplus takes five times as long, and its Log twice."""
    if self.dtype == DOUBLE:
        return -_log1p_exp(-self)
    tail = op.Exp(-abs(self))
    ratio = tail / (tail + 2)
    return op.Min(self, 0) - ratio * polynomial(ratio * ratio, _TWICE_ATANH)


@lowers(aten.mish)
@unless_float64(op.Mish)
def mish(self: Value) -> Value:
    return self * op.Tanh(_log1p_exp(self))


@lowers(aten.hardshrink)
def hardshrink(self: Value, lambd: Scalar) -> Value:
    return op.Where(abs(self) <= lambd, 0, self)


@lowers(aten.softshrink)
def softshrink(self: Value, lambd: Scalar) -> Value:
    return self - hardtanh(self, -lambd, lambd)
