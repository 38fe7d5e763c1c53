"""Vector norms, and the logarithm of a sum of exponentials."""

import math

from onnx_ops.core import (
    AS_WELL,
    BOOL,
    INT_TO_FLOAT,
    Complex,
    DType,
    Tensor,
    Value,
    aten,
    cast,
    constant,
    lowers,
    op,
    squeeze,
    static,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.elementwise.complex_functions import magnitude
from onnx_ops.ops.reductions.axes import Dims, add_up, axes_of, reduce
from onnx_ops.ops.reductions.extremes import amax, amin


@lowers(aten.linalg_vector_norm, aten.norm, complex=AS_WELL)
def vector_norm(
    self: Tensor, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Value:
    elements = cast(self, dtype or self.dtype)
    if isinstance(elements, Complex):
        elements = magnitude(elements)
    order = 2 if ord is None else static(ord, "the order of the norm")
    return _norm(elements.to(widened(elements.dtype)), order, dim, keepdim).to(elements.dtype)


def _norm(value: Value, order: float, dim: Dims, keepdim: bool) -> Value:
    if order == 0:
        return add_up(op.ReduceSum, value.to(BOOL).to(value.dtype), dim, keepdim)
    if all(value.dims[axis] == 1 for axis in axes_of(value, dim)):  # a power of a lone element could overflow
        return reduce(op.ReduceSum, abs(value), dim, keepdim)
    if order in (1, 2):
        # Eager drifts in these as ONNX Runtime does.
        return reduce(op.ReduceL1 if order == 1 else op.ReduceL2, value, dim, keepdim)
    if math.isinf(order):
        return (amax if order > 0 else amin)(abs(value), dim, keepdim)
    return _power(add_up(op.ReduceSum, _power(abs(value), order), dim, keepdim), 1 / order)


def _power(value: Value, exponent: float) -> Value:
    return op.Pow(value, constant(exponent, value.dtype))


@lowers(aten.logsumexp, aten.special_logsumexp, promote=INT_TO_FLOAT, widen=True)
def logsumexp(self: Value, dim: Dims, keepdim: bool = False) -> Value:
    """Spelled out, as ONNX Runtime's ReduceLogSumExp underflows in a row that starts with -inf."""
    peak = reduce(op.ReduceMax, self, dim, keepdim=True)
    shift = op.Where(abs(peak) < math.inf, peak, 0.0)
    result = op.Log(add_up(op.ReduceSum, op.Exp(self - shift), dim, keepdim=True)) + shift
    return result if keepdim else squeeze(result, axes_of(self, dim))
