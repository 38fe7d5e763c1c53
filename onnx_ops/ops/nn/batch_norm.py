"""Batch norm, under its many names. Only the `functional` forms give the updated running statistics."""

from typing import Any

from onnx_ops.core import UINT8, Value, aten, constant, flatten, lowers
from onnx_ops.ops.nn.normalization import inverse_deviation, moments, normalize_channels, working_dtype
from onnx_ops.ops.reductions.axes import count_of

Optional = Value | None


def _other_axes(input: Value) -> list[int]:
    return [0, *range(2, input.rank)]


def _statistics(input: Value) -> tuple[Value, Value]:
    mean, variance = moments(input, _other_axes(input))
    return flatten(mean), flatten(variance)


@lowers(aten.batch_norm)
def batch_norm(
    input: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    mean, variance = _statistics(input) if training else (running_mean, running_var)
    return normalize_channels(input, weight, bias, mean, variance, eps)


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def native_batch_norm(
    input: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    dtype = working_dtype(input, weight, bias, running_mean, running_var)
    if not training:
        nothing = constant([], dtype)
        return [normalize_channels(input, weight, bias, running_mean, running_var, eps), nothing, nothing]
    mean, variance = _statistics(input)
    result = normalize_channels(input, weight, bias, mean, variance, eps)
    return [result, mean.to(dtype), inverse_deviation(variance, eps).to(dtype)]


@lowers(aten._native_batch_norm_legit.no_stats)
def without_statistics(input: Value, weight: Optional, bias: Optional, *mode: Any) -> list[Value]:
    return native_batch_norm(input, weight, bias, None, None, *mode)


@lowers(aten._native_batch_norm_legit_no_training)
def without_training(*arguments: Any) -> list[Value]:
    *tensors, momentum, eps = arguments
    return native_batch_norm(*tensors, False, momentum, eps)  # type: ignore[call-arg]


@lowers(aten._batch_norm_no_update)
def without_update(*arguments: Any) -> list[Value]:
    return [*without_training(*arguments), constant([], UINT8)]  # cuDNN's workspace


@lowers(aten._native_batch_norm_legit_functional)
def functional(
    input: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    def updated(running: Value, current: Value) -> Value:
        return (current * momentum + running.to(current.dtype) * (1 - momentum)).to(running.dtype)

    results = native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)
    if not training:
        return [*results, running_mean, running_var]
    (mean, variance), count = _statistics(input), count_of(input, _other_axes(input))
    return [*results, updated(running_mean, mean), updated(running_var, variance * count / (count - 1))]


@lowers(aten._batch_norm_with_update_functional)
def functional_with_update(*arguments: Any) -> list[Value]:
    *tensors, momentum, eps = arguments
    *results, mean, variance = functional(*tensors, True, momentum, eps)  # type: ignore[call-arg]
    return [*results, constant([], UINT8), mean, variance]
