"""Variances and standard deviations."""

from typing import Any

from onnx_ops.core import AS_WELL, Scalar, Tensor, Value, aten, largest, lowers, op, prims
from onnx_ops.ops.linalg.matrices import squared_modulus
from onnx_ops.ops.reductions.axes import Dims, count_of
from onnx_ops.ops.reductions.sums import mean, sum_


@lowers(aten.var.correction, prims.var, widen=True, complex=AS_WELL)
def var(self: Tensor, dim: Dims, correction: Scalar | None, *, keepdim: bool = False, **unused: object) -> Value:
    squares = squared_modulus(self - mean(self, dim, keepdim=True))
    if correction == 0:
        return mean(squares, dim, keepdim)
    freedom: Any = count_of(self, dim) - (1 if correction is None else correction)
    return sum_(squares, dim, keepdim) / largest(freedom, 0)


@lowers(aten.std.correction, widen=True, complex=AS_WELL)
def std(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool = False) -> Value:
    return op.Sqrt(var(self, dim, correction=correction, keepdim=keepdim))


@lowers(aten.var_mean.correction, widen=True, complex=AS_WELL)
def var_mean(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Tensor]:
    return var(self, dim, correction=correction, keepdim=keepdim), mean(self, dim, keepdim)


@lowers(aten.std_mean.correction, widen=True, complex=AS_WELL)
def std_mean(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Tensor]:
    return std(self, dim, correction=correction, keepdim=keepdim), mean(self, dim, keepdim)
