"""The `quantized_decomposed` ops and fake quantization, as QuantizeLinear and DequantizeLinear."""

from typing import Any

import numpy as np

from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    FLOAT16,
    INT8,
    INT32,
    INT64,
    UINT8,
    DType,
    Scalar,
    Unsupported,
    Value,
    aten,
    cast,
    flatten,
    full_like,
    lowers,
    op,
    reshape,
    unsqueeze,
)
from onnx_ops.core.dtypes import widened

_NATIVE = (INT8, UINT8)


def _op(name: str) -> str:
    return f"quantized_decomposed.{name}"


def _parameter(given: Scalar, dtype: DType, axis: int | None) -> Value:
    return reshape(cast(given, dtype), [] if axis is None else [-1])


def _along(parameter: Value, like: Value, axis: int | None) -> Value:
    return parameter if axis is None else unsqueeze(parameter, range(1, like.rank - axis % like.rank))


def _quantize(
    x: Value, scale: Scalar, zero: Scalar, axis: int | None, low: Scalar, high: Scalar, dtype: DType, *, inverse: Value
) -> Value:
    """Eager multiplies by the scale's `inverse`. QuantizeLinear divides, so it would break some ties the other way."""
    steps = op.Round(x.to(inverse.dtype) * _along(inverse, x, axis)).to(FLOAT)
    if dtype not in _NATIVE or not isinstance(low, int) or not isinstance(high, int):
        codes = steps + _along(_parameter(zero, FLOAT, axis), x, axis)
        return op.Clip(codes, _parameter(low, FLOAT, None), _parameter(high, FLOAT, None)).to(dtype)
    step = _parameter(scale, FLOAT, axis)
    codes = op.QuantizeLinear(steps * _along(step, x, axis), step, _parameter(zero, dtype, axis), axis=axis)
    limits = np.iinfo(dtype.numpy())
    return codes if low <= limits.min and high >= limits.max else op.Clip(codes, low, high)


def _dequantize(codes: Value, scale: Scalar, zero: Scalar | None, axis: int | None, dtype: DType | None) -> Value:
    step = _parameter(scale, FLOAT, axis)
    if codes.dtype in _NATIVE:
        origin = None if zero is None else _parameter(zero, codes.dtype, axis)
        return op.DequantizeLinear(codes, step, origin, axis=axis).to(dtype or FLOAT)
    centred = codes.to(FLOAT) if zero is None else codes.to(FLOAT) - _along(_parameter(zero, FLOAT, axis), codes, axis)
    return (centred * _along(step, codes, axis)).to(dtype or FLOAT)


@lowers(_op("quantize_per_tensor"))
def quantize_per_tensor(
    input: Value, scale: Scalar, zero_point: Scalar, low: Scalar, high: Scalar, dtype: DType
) -> Value:
    inverse = (1 / _parameter(scale, DOUBLE, None)).to(FLOAT)
    return _quantize(input, scale, zero_point, None, low, high, dtype, inverse=inverse)


@lowers(_op("dequantize_per_tensor"))
def dequantize_per_tensor(
    input: Value, scale: Scalar, zero_point: Scalar, *_: object, out_dtype: DType | None
) -> Value:
    return _dequantize(input, scale, zero_point, None, out_dtype)


@lowers(_op("quantize_per_channel"))
def quantize_per_channel(
    input: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, dtype: DType
) -> Value:
    inverse = 1 / _parameter(scales, widened(scales.dtype), axis)
    return _quantize(input, scales, zero_points, axis, low, high, dtype, inverse=inverse)


@lowers(_op("dequantize_per_channel"))
def dequantize_per_channel(
    input: Value, scales: Value, zero_points: Value | None, axis: int, *_: object, out_dtype: DType | None
) -> Value:
    return _dequantize(input, scales, zero_points, axis, out_dtype)


def _in_groups(tensor: Value, scales: Value) -> Value:
    """One row for each scale."""
    return reshape(tensor, [scales.numel(), -1])


@lowers(_op("quantize_per_token"), _op("quantize_per_channel_group"))
def quantize_in_groups(
    input: Value, scales: Value, zeros: Value, low: int, high: int, dtype: DType, *_: object
) -> Value:
    """These round after adding the zero point, unlike QuantizeLinear."""
    wide = DOUBLE if scales.dtype == DOUBLE else FLOAT
    codes = _in_groups(input, scales).to(wide) * reshape(1 / scales.to(wide), [-1, 1]) + reshape(
        zeros.to(wide), [-1, 1]
    )
    return reshape(op.Clip(op.Round(codes), low, high).to(dtype), input.sizes())


@lowers(_op("dequantize_per_token"), _op("dequantize_per_channel_group"))
def dequantize_in_groups(input: Value, scales: Value, zeros: Value | None, *options: Any) -> Value:
    return reshape(_dequantize(_in_groups(input, scales), scales, zeros, 0, options[-1]), input.sizes())


def _range_with_zero(input: Value) -> tuple[Value, Value]:
    elements = flatten(input.to(FLOAT))
    return op.Min(op.ReduceMin(elements), 0.0), op.Max(op.ReduceMax(elements), 0.0)


@lowers(_op("choose_qparams"))
def choose_qparams(input: Value, low: int, high: int, eps: float, dtype: DType) -> tuple[Value, Value]:
    least, greatest = _range_with_zero(input)
    scale = op.Max((greatest - least) / (high - low), eps)
    return scale.to(DOUBLE), op.Clip(low - op.Round(least / scale), low, high).to(INT64)


@lowers(_op("choose_qparams_symmetric"))
def choose_qparams_symmetric(input: Value, low: int, high: int, eps: float, dtype: DType) -> tuple[Value, Value]:
    least, greatest = _range_with_zero(input)
    scale = op.Max(op.Max(-least, greatest) / ((high - low) / 2), eps)
    return scale.to(DOUBLE), full_like(scale, 128 if dtype == UINT8 else 0, INT64)


@lowers(_op("choose_qparams_per_token"))
def choose_qparams_per_token(input: Value, dtype: DType) -> tuple[Value, Value]:
    peak = op.ReduceMax(abs(input), [-1]).to(FLOAT if input.dtype == FLOAT16 else input.dtype)
    scales = op.Max(peak, 1e-5) / 127
    return scales, full_like(scales, 0)


@lowers(_op("choose_qparams_per_token_asymmetric"))
def choose_qparams_per_token_asymmetric(input: Value, dtype: DType) -> tuple[Value, Value]:
    """The zero point comes from whichever end of the range gives it with less rounding."""
    least, greatest = op.Min(op.ReduceMin(input, [-1]), 0.0), op.Max(op.ReduceMax(input, [-1]), 0.0)
    scales = op.Max((greatest - least) / 255, float(np.finfo(np.float32).eps))
    low, high = least / scales, greatest / scales
    zeros = op.Where((low - 128) + (high + 127) > 0, -128 - low, 127 - high)
    return scales.to(DOUBLE), op.Round(op.Clip(zeros, -128, 127)).to(INT64)


@lowers(_op("convert_element_type"))
def convert_element_type(input: Value, dtype: DType) -> Value:
    return op.Identity(input.to(dtype))


@lowers(aten.fake_quantize_per_channel_affine, _op("fake_quant_per_channel"))
def fake_quantize(self: Value, scale: Scalar, zero_point: Scalar, axis: int | None, low: int, high: int) -> Value:
    if isinstance(zero_point, Value) and zero_point.dtype.is_floating_point():
        raise Unsupported("QuantizeLinear needs an integer zero point")
    dtype = INT8 if low >= -128 and high <= 127 else UINT8 if low >= 0 and high <= 255 else INT32
    inverse = (1 / _parameter(scale, FLOAT, axis)).to(widened(self.dtype))
    codes = _quantize(self, scale, zero_point, axis, low, high, dtype, inverse=inverse)
    return _dequantize(codes, scale, zero_point, axis, self.dtype)


@lowers(aten.fake_quantize_per_tensor_affine)
def fake_quantize_per_tensor(self: Value, scale: Scalar, zero_point: Scalar, low: int, high: int) -> Value:
    return fake_quantize(self, scale, zero_point, None, low, high)
