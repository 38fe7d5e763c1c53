"""Ops that pick one of their operands for each element."""

import math
from typing import Any

import torch

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    COMMON,
    DOUBLE,
    INT64,
    PARTWISE,
    Scalar,
    Tensor,
    Value,
    aten,
    cast,
    lowers,
    op,
    partwise,
    prims,
)
from onnx_ops.core.dtypes import to_torch
from onnx_ops.ops.elementwise.blocks import known_number, piecewise

_WHERE = aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther


@lowers(*_WHERE, promote=COMMON, operands=["self", "other"], complex=AS_WELL)
@lowers(prims.where, promote=COMMON, operands=["a", "b"], complex=AS_WELL)
def select(condition: Value, self: Tensor, other: Tensor) -> Any:
    return partwise(op.Where, condition.to(BOOL), self, other)


@lowers(aten.masked_fill, complex=AS_WELL)
def masked_fill(self: Tensor, mask: Value, value: Tensor | Scalar) -> Tensor:
    return select(mask, cast(value, self.dtype), self)


# ONNX Runtime's Max, Min and Clip compare the low halves of two int64 as if those were signed.
@lowers(aten.maximum, aten.max.other, aten.clamp_min, prims.maximum, promote=COMMON)
def maximum(self: Value, other: Scalar) -> Value:
    if self.dtype == INT64:
        return op.Where(self < other, other, self)
    return self | other if self.dtype == BOOL else op.Max(self, other)


@lowers(aten.minimum, aten.min.other, aten.clamp_max, prims.minimum, promote=COMMON)
def minimum(self: Value, other: Scalar) -> Value:
    if self.dtype == INT64:
        return op.Where(self > other, other, self)
    return self & other if self.dtype == BOOL else op.Min(self, other)


@lowers(aten.fmax, prims.fmax, promote=COMMON)
def fmax(self: Value, other: Value) -> Value:
    return op.Where((self < other) | ~op.Equal(self, self), other, self)


@lowers(aten.fmin, prims.fmin, promote=COMMON)
def fmin(self: Value, other: Value) -> Value:
    return op.Where((self > other) | ~op.Equal(self, self), other, self)


@lowers(aten.clamp, aten.clip, promote=COMMON)
def clamp(self: Value, low: Value | None, high: Value | None) -> Value:
    # Clip ignores a NaN bound and makes a missing one finite; ONNX Runtime fails to fuse a float64 one with Relu.
    bounds = [None if bound is None else known_number(bound) for bound in (low, high)]
    if self.dtype != DOUBLE and all(isinstance(bound, float) and not math.isnan(bound) for bound in bounds):
        return op.Clip(self, low, high)
    raised = self if low is None else maximum(self, low)
    return raised if high is None else minimum(raised, high)


@lowers(aten.nan_to_num, complex=PARTWISE)
def nan_to_num(self: Value, nan: float | None, posinf: float | None, neginf: float | None) -> Value:
    if not self.dtype.is_floating_point():
        return op.Identity(self)
    limit = torch.finfo(to_torch(self.dtype)).max
    return piecewise(
        (op.IsNaN(self), 0.0 if nan is None else nan),
        (self > limit, limit if posinf is None else posinf),
        (self < -limit, -limit if neginf is None else neginf),
        otherwise=self,
    )
