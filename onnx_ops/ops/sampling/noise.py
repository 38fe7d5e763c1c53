"""Uniform and normal noise, of which every other distribution is made."""

import math
from collections.abc import Sequence

import torch

from onnx_ops.core import DOUBLE, FLOAT, INT64, DType, Size, Value, constant, full, op, opset_version, reshape, volume
from onnx_ops.core.dtypes import to_torch, widened

# From this opset on, ONNX Runtime's CPU provider has no random op but Dropout.
_DROPOUT_ONLY = 22


def uniform(sizes: Sequence[Size], dtype: DType) -> Value:
    """In [0, 1)."""
    bits = 1 - int(math.log2(torch.finfo(to_torch(dtype)).eps))
    if opset_version() >= _DROPOUT_ONLY:
        _, coins = op.Dropout(full([volume(sizes), bits], 1, FLOAT), 0.5, True)
        weights = constant([0.5**place for place in range(1, bits + 1)], widened(dtype))
        return reshape(op.ReduceSum(coins.to(weights.dtype) * weights, [1], keepdims=0), sizes).to(dtype)
    noise = op.RandomUniformLike(full(sizes, 0, widened(dtype))).shaped(sizes)
    # Rounding to nearest would reach 1.
    return noise if noise.dtype == dtype else (op.Floor(noise * 2.0**bits) / 2.0**bits).to(dtype)


def exponential(sizes: Sequence[Size]) -> Value:
    return -op.Log(1 - uniform(sizes, DOUBLE))


def normal(sizes: Sequence[Size], dtype: DType) -> Value:
    if opset_version() >= _DROPOUT_ONLY:  # by Box and Muller's transform
        return (op.Sqrt(2 * exponential(sizes)) * op.Cos(uniform(sizes, DOUBLE) * math.tau)).to(dtype)
    return op.RandomNormalLike(full(sizes, 0, widened(dtype))).shaped(sizes).to(dtype)


def integers(sizes: Sequence[Size], low: Size, high: Size) -> Value:
    """In [low, high), as int64."""

    def below(limit: Size) -> Value:
        return op.Floor(uniform(sizes, DOUBLE) * constant(limit, DOUBLE)).to(INT64)

    span = high - low
    if isinstance(span, Value) or span <= 2**32:
        return below(span) + low
    # One float64 is too coarse for so many. The sums wrap around as those of unsigned integers would.
    bits = (below(2**32) * 2**32 + below(2**32)).to(DType.UINT64)
    return (bits if span == 2**64 else bits % constant(span, DType.UINT64)).to(INT64) + low
