"""Layers that are random while training. ONNX Runtime removes a Dropout node even then, so none is used."""

import math
from collections.abc import Callable, Sequence

import torch

from onnx_ops.core import BOOL, FLOAT, Scalar, Size, Value, aten, full_like, lowers, op
from onnx_ops.ops.elementwise.activations import SELU_ALPHA, SELU_SCALE, leaky_relu
from onnx_ops.ops.sampling import noise
from onnx_ops.ops.sampling.distributions import uniform


def _channels(self: Value) -> list[Size]:
    return [*self.sizes()[:2], *[1] * (self.rank - 2)]


def _kept(sizes: Sequence[Size], p: float) -> Value:
    return noise.uniform(sizes, FLOAT) >= p


def _thinned(self: Value, kept: Value, p: float) -> Value:
    return self * kept.to(self.dtype) * (1 / (1 - p) if p < 1 else 0.0)


def _saturated(self: Value, kept: Value, p: float) -> Value:
    """Dropped elements take SELU's lower limit; then the mean and the variance are restored."""
    depth = SELU_ALPHA * SELU_SCALE
    gain = 1 / math.sqrt((depth**2 * p + 1) * (1 - p)) if p < 1 else 0.0
    return (op.Where(kept, self, -depth) + depth * p) * gain


def _dropout(drop: Callable[..., Value], mask_sizes: Callable[[Value], list[Size]]) -> Callable[..., Value]:
    return lambda self, p, train: drop(self, _kept(mask_sizes(self), p), p) if train and p else self


lowers(aten.dropout)(_dropout(_thinned, Value.sizes))
lowers(aten.feature_dropout)(_dropout(_thinned, _channels))
lowers(aten.alpha_dropout)(_dropout(_saturated, Value.sizes))
lowers(aten.feature_alpha_dropout)(_dropout(_saturated, _channels))


@lowers(aten.native_dropout)
def native_dropout(self: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return op.Identity(self), full_like(self, True, BOOL)
    kept = _kept(self.sizes(), p)
    return _thinned(self, kept, p), kept


@lowers(aten.rrelu)
def rrelu(self: Value, lower: Scalar, upper: Scalar, training: bool, generator: torch.Generator | None) -> Value:
    return rrelu_with_noise(self, self, lower, upper, training, generator)[0]


@lowers(aten.rrelu_with_noise_functional)
def rrelu_with_noise(
    self: Value, slopes: Value, lower: Scalar, upper: Scalar, training: bool, generator: torch.Generator | None
) -> tuple[Value, Value]:
    if not training:
        return leaky_relu(self, (lower + upper) / 2), op.Identity(slopes)
    slopes = op.Where(self > 0, 1, uniform(self.sizes(), low=lower, high=upper, dtype=self.dtype))
    return self * slopes, slopes
