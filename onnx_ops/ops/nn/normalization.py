"""Layer, RMS, group and instance norms."""

from collections.abc import Sequence

import numpy as np

from onnx_ops.core import (
    DOUBLE,
    FLOAT,
    DType,
    Size,
    Unsupported,
    Value,
    aten,
    full,
    lowers,
    op,
    opset_version,
    reshape,
    volume,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.nn.windows import Sizes, along
from onnx_ops.ops.reductions.axes import reduce


def moments(value: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance, in the dtype that eager accumulates in. The axes stay."""
    value = value.to(widened(value.dtype))
    mean = reduce(op.ReduceMean, value, axes, keepdim=True)
    deviations = value - mean
    return mean, reduce(op.ReduceMean, deviations * deviations, axes, keepdim=True)


def inverse_deviation(variance: Value, eps: float) -> Value:
    return op.Reciprocal(op.Sqrt(variance + eps))


def scale_channels(value: Value, weight: Value | None, bias: Value | None) -> Value:
    scaled = value if weight is None else value * along(weight.to(value.dtype), 1, value)
    return scaled if bias is None else scaled + along(bias.to(value.dtype), 1, value)


def working_dtype(input: Value, *parameters: Value | None) -> DType:
    """A half input may come with float32 parameters, and is then normalized in float32."""
    mixed = any(parameter is not None and parameter.dtype != input.dtype for parameter in parameters)
    return widened(input.dtype) if mixed else input.dtype


def or_filled(parameter: Value | None, sizes: Sizes, fill: float, dtype: DType) -> Value:
    return full(sizes, fill, dtype) if parameter is None else parameter.to(dtype)


@lowers(aten.layer_norm)
def layer_norm(input: Value, shape: Sizes, weight: Value | None, bias: Value | None, eps: float, *cudnn: bool) -> Value:
    if 0 in input.dims:
        return input
    dtype = working_dtype(input, weight, bias)
    operands = input.to(dtype), or_filled(weight, shape, 1, dtype), bias and bias.to(dtype)
    return op.LayerNormalization(*operands, axis=-len(shape), epsilon=eps)[0].shaped_like(input).to(input.dtype)


@lowers(aten.native_layer_norm)
def native_layer_norm(
    input: Value, shape: Sizes, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    (mean, variance), dtype = moments(input, range(-len(shape), 0)), working_dtype(input, weight, bias)
    return layer_norm(input, shape, weight, bias, eps), mean.to(dtype), inverse_deviation(variance, eps).to(dtype)


@lowers(aten.rms_norm)
def rms_norm(input: Value, shape: Sizes, weight: Value | None, eps: float | None) -> Value:
    wide = input.to(widened(input.dtype))
    eps = float(np.finfo(wide.dtype.numpy()).eps) if eps is None else eps
    if opset_version() >= 23 and wide.dtype == FLOAT and 0 not in input.dims:
        dtype = working_dtype(input, weight)
        scale = or_filled(weight, shape, 1, dtype)
        return op.RMSNormalization(input.to(dtype), scale, axis=-len(shape), epsilon=eps).to(input.dtype)
    normalized = wide / op.Sqrt(op.ReduceMean(op.Pow(wide, full([], 2, wide.dtype)), list(range(-len(shape), 0))) + eps)
    return (normalized if weight is None else normalized * weight.to(wide.dtype)).to(input.dtype)


def _normalize_instances(input: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    if input.dtype == DOUBLE or opset_version() >= 22:  # where the CPU, or CUDA, has no kernel
        mean, variance = moments(input, range(2, input.rank))
        return scale_channels((input.to(mean.dtype) - mean) * inverse_deviation(variance, eps), weight, bias)
    dtype, channels = working_dtype(input, weight, bias), [input.size(1)]
    parameters = or_filled(weight, channels, 1, dtype), or_filled(bias, channels, 0, dtype)
    return op.InstanceNormalization(input.to(dtype), *parameters, epsilon=eps).shaped_like(input)


@lowers(aten.instance_norm)
def instance_norm(
    input: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if running_mean is None or running_var is None:
        return _normalize_instances(input, weight, bias, eps).to(input.dtype)
    if use_input_stats:
        raise Unsupported("it updates its running statistics")
    return normalize_channels(input, weight, bias, running_mean, running_var, eps)


def normalize_channels(
    input: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float
) -> Value:
    """With given statistics."""
    if 0 in input.dims:
        return input
    dtype, channels = working_dtype(input, weight, bias, mean, variance), mean.sizes()
    parameters = or_filled(weight, channels, 1, dtype), or_filled(bias, channels, 0, dtype)
    result = op.BatchNormalization(input.to(dtype), *parameters, mean.to(dtype), variance.to(dtype), epsilon=eps)
    return result.shaped_like(input).to(input.dtype)


def _in_groups(input: Value, groups: Size) -> Value:
    if isinstance(groups, int) and 0 not in input.dims and isinstance(input.dims[0], int):
        return reshape(input, [input.size(0), groups, -1])
    return reshape(input, [input.size(0), groups, volume(input.sizes()[1:]) // groups])


@lowers(aten.group_norm)
def group_norm(input: Value, groups: Size, weight: Value | None, bias: Value | None, eps: float, *cudnn: bool) -> Value:
    """GroupNormalization has no kernel; this is the form that ONNX Runtime's optimizers know."""
    normalized = _normalize_instances(_in_groups(input.to(widened(input.dtype)), groups), None, None, eps)
    return scale_channels(reshape(normalized, input.sizes()), weight, bias).to(input.dtype)


@lowers(aten.native_group_norm)
def native_group_norm(
    input: Value, weight: Value | None, bias: Value | None, n: Size, c: Size, area: Size, groups: int, eps: float
) -> list[Value]:
    (mean, variance), dtype = moments(_in_groups(input, groups), [2]), working_dtype(input, weight, bias)
    statistics = [op.Squeeze(column, [2]).to(dtype) for column in (mean, inverse_deviation(variance, eps))]
    return [group_norm(input, groups, weight, bias, eps), *statistics]
