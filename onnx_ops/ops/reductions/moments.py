"""Variances and standard deviations."""

from typing import Any

from onnx_ops.core import AS_WELL, Complex, DType, Scalar, Tensor, Value, aten, largest, lowers, op, prims
from onnx_ops.ops.reductions.axes import Dims, count_of
from onnx_ops.ops.reductions.sums import mean, sum_


@lowers(aten.var.correction, widen=True, complex=AS_WELL)
def var(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool = False) -> Value:
    deviation: Any = self - mean(self, dim, keepdim=True)
    if isinstance(deviation, Complex):
        squares = deviation.real * deviation.real + deviation.imag * deviation.imag
    else:
        squares = deviation * deviation
    if correction == 0:
        return mean(squares, dim, keepdim)
    freedom: Any = count_of(self, dim) - (1 if correction is None else correction)
    return sum_(squares, dim, keepdim) / largest(freedom, 0)


@lowers(prims.var, widen=True, complex=AS_WELL)
def prims_var(inp: Tensor, dims: Dims, correction: float | None, *, output_dtype: DType | None = None) -> Value:
    return var(inp, dims, correction=correction)


@lowers(aten.std.correction, widen=True, complex=AS_WELL)
def std(self: Tensor, dim: Dims, **options: Any) -> Value:
    return op.Sqrt(var(self, dim, **options))


@lowers(aten.var_mean.correction, widen=True, complex=AS_WELL)
def var_mean(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Tensor]:
    return var(self, dim, correction=correction, keepdim=keepdim), mean(self, dim, keepdim)


@lowers(aten.std_mean.correction, widen=True, complex=AS_WELL)
def std_mean(self: Tensor, dim: Dims, *, correction: Scalar | None, keepdim: bool) -> tuple[Value, Tensor]:
    return std(self, dim, correction=correction, keepdim=keepdim), mean(self, dim, keepdim)
