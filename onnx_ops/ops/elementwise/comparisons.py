"""Comparisons, and tests for special values."""

import functools
import math
from collections.abc import Callable
from typing import Any

from onnx_ops.core import AS_WELL, BOOL, Complex, Tensor, Value, aten, cast, full_like, lowers, op, prims
from onnx_ops.core.promotion import common_dtype


def _comparing(relation: Callable[[Value, Value], Value]) -> Callable[[Tensor | complex, Tensor | complex], Value]:
    """Unlike arithmetic, a comparison rounds a number to the tensor's dtype even if that makes it 0 or infinite."""

    def compare(self: Tensor | complex, other: Tensor | complex) -> Value:
        dtype = common_dtype([self, other])
        return relation(cast(self, dtype), cast(other, dtype))

    return compare


def equal(self: Tensor, other: Any) -> Value:
    if isinstance(self, Complex):
        return op.Equal(self.real, other.real) & op.Equal(self.imag, other.imag)
    return op.Equal(self, other)


lowers(aten.eq, prims.eq, complex=AS_WELL)(_comparing(equal))
lowers(aten.ne, prims.ne, complex=AS_WELL)(_comparing(lambda self, other: ~equal(self, other)))
lowers(aten.lt, prims.lt)(_comparing(op.Less))
lowers(aten.le, prims.le)(_comparing(op.LessOrEqual))
lowers(aten.gt, prims.gt)(_comparing(op.Greater))
lowers(aten.ge, prims.ge)(_comparing(op.GreaterOrEqual))


def _in_any_part(self: Tensor, test: Callable[[Value], Value]) -> Value:
    if isinstance(self, Complex):
        return test(self.real) | test(self.imag)
    return test(self) if self.dtype.is_floating_point() else full_like(self, False, BOOL)


lowers(aten.isnan, complex=AS_WELL)(functools.partial(_in_any_part, test=op.IsNaN))
lowers(aten.isinf, complex=AS_WELL)(functools.partial(_in_any_part, test=op.IsInf))
lowers(aten.isposinf)(functools.partial(_in_any_part, test=lambda part: op.IsInf(part, detect_negative=0)))
lowers(aten.isneginf)(functools.partial(_in_any_part, test=lambda part: op.IsInf(part, detect_positive=0)))


@lowers(aten.isfinite, prims.isfinite, complex=AS_WELL)
def isfinite(self: Tensor) -> Value:
    if isinstance(self, Complex):
        return isfinite(self.real) & isfinite(self.imag)
    return abs(self) < math.inf if self.dtype.is_floating_point() else full_like(self, True, BOOL)
