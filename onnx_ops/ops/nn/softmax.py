"""Softmax and its logarithm."""

import math
from collections.abc import Callable

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    DOUBLE,
    FLOAT,
    DType,
    Tensor,
    Value,
    aten,
    cast,
    constant,
    lowers,
    op,
    reshape,
    unsqueeze,
)
from onnx_ops.ops.reductions.sums import any_


def _along_axis(function: Callable[..., Value], logits: Value, dim: int) -> Value:
    if not logits.rank:
        return reshape(function(reshape(logits, [1]), axis=-1), [])
    return function(logits, axis=-1 if dim == logits.rank - 1 else dim).shaped_like(logits)


@lowers(aten.softmax.int, aten.special_softmax, complex=AS_WELL)
def softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Value:
    return _along_axis(op.Softmax, cast(self, dtype or self.dtype), dim)


@lowers(aten.log_softmax.int, aten.special_log_softmax, complex=AS_WELL)
def log_softmax(self: Tensor, dim: int, dtype: DType | None = None) -> Value:
    logits = cast(self, dtype or self.dtype)
    return _along_axis(_log_softmax_of_doubles if logits.dtype == DOUBLE else op.LogSoftmax, logits, dim)


def _log_softmax_of_doubles(logits: Value, axis: int) -> Value:
    """ONNX Runtime's kernel takes the logarithm in float32."""
    axes = [axis % logits.rank]
    shifted = logits - op.ReduceMax(logits, axes)
    return shifted - op.Log(op.ReduceSum(op.Exp(shifted), axes))


@lowers(aten._softmax)
def internal_softmax(self: Value, dim: int, half_to_float: bool) -> Value:
    return softmax(self, dim, FLOAT if half_to_float else None)


@lowers(aten._log_softmax)
def internal_log_softmax(self: Value, dim: int, half_to_float: bool) -> Value:
    return log_softmax(self, dim, FLOAT if half_to_float else None)


@lowers(aten._safe_softmax)
def safe_softmax(self: Value, dim: int, dtype: DType | None) -> Value:
    """Zeros where every logit is -inf."""
    weights = softmax(self, dim, dtype)
    if not self.dtype.is_floating_point():
        return weights
    return op.Where(any_(~op.Equal(self, -math.inf), dim, keepdim=True), weights, 0)


@lowers(aten._masked_softmax)
def masked_softmax(self: Value, mask: Value, dim: int | None, mask_type: int | None) -> Value:
    """A true element of the mask hides its logit. Type 1 is a mask of keys, [batch, keys]."""
    hidden = unsqueeze(mask, [1, 2]) if mask_type == 1 and (mask.rank, self.rank) == (2, 4) else mask
    return softmax(op.Where(hidden.to(BOOL), constant(-math.inf, self.dtype), self), -1 if dim is None else dim)
