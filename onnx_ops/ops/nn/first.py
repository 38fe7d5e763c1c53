"""The layers that most models are made of."""

import math
from typing import Any

from onnx_ops.core import *  # noqa: F403


def per_axis(values: Any, rank: int) -> list[int]:
    return list(values) * (rank // len(values))


@lowers(aten.convolution)
def convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups):
    rank = weight.rank - 2
    if input.rank < weight.rank:
        batch = unsqueeze(input, [0])
        return squeeze(convolution(batch, weight, bias, stride, padding, dilation, transposed, output_padding, groups), [0])
    window = dict(strides=per_axis(stride, rank), pads=per_axis(padding, rank) * 2, dilations=per_axis(dilation, rank))
    operands = [input, weight] + ([] if bias is None else [bias])
    if transposed:
        return op.ConvTranspose(*operands, group=groups, output_padding=per_axis(output_padding, rank), **window)
    return op.Conv(*operands, group=groups, **window)


@lowers(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
def conv(input, weight, bias, stride, padding, dilation, groups):
    return convolution(input, weight, bias, stride, padding, dilation, False, [0], groups)


@lowers(aten.batch_norm)
def batch_norm(input, weight, bias, mean, variance, training, momentum, eps, cudnn):
    if training:
        raise Unsupported("training")
    return op.BatchNormalization(input, weight or full_like(mean, 1), bias or full_like(mean, 0), mean, variance, epsilon=eps)


@lowers(aten.layer_norm)
def layer_norm(input, shape, weight, bias, eps, cudnn):
    operands = [input, weight or full(shape, 1, input.dtype)] + ([] if bias is None else [bias])
    return op.LayerNormalization(*operands, axis=-len(shape), epsilon=eps)[0]


@lowers(aten.group_norm)
def group_norm(input, groups, weight, bias, eps, cudnn):
    ones, zeros = constant([1] * groups, input.dtype), constant([0] * groups, input.dtype)
    grouped = op.InstanceNormalization(op.Reshape(input, [0, groups, -1]), ones, zeros, epsilon=eps)
    result = op.Reshape(grouped, op.Shape(input)).shaped_like(input)
    axes = range(1, input.rank - 1)
    result = result if weight is None else result * unsqueeze(weight, axes)
    return result if bias is None else result + unsqueeze(bias, axes)


@lowers(aten.softmax.int)
def softmax(self, dim, dtype=None):
    return op.Softmax(self.to(dtype or self.dtype), axis=dim)


@lowers(aten.log_softmax.int)
def log_softmax(self, dim, dtype=None):
    return op.LogSoftmax(self.to(dtype or self.dtype), axis=dim)


@lowers(aten.max_pool2d)
def max_pool(self, kernel, stride, padding, dilation, ceil_mode):
    return op.MaxPool(self, kernel_shape=per_axis(kernel, 2), strides=per_axis(stride or kernel, 2), pads=per_axis(padding, 2) * 2, dilations=per_axis(dilation, 2), ceil_mode=int(ceil_mode))[0]


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d)
def adaptive_avg_pool(self, size):
    if any(n != 1 for n in size):
        raise Unsupported("windows")
    return op.ReduceMean(self, list(range(-len(size), 0)))


@lowers(aten.constant_pad_nd)
def constant_pad(self, pad, value):
    axes = [self.rank - 1 - index for index in range(len(pad) // 2)]
    return op.Pad(self, [*pad[::2], *pad[1::2]], constant(value, self.dtype), axes)


@lowers(aten.scaled_dot_product_attention, widen=True)
def attention(query, key, value, mask, dropout_p, is_causal, *, scale, enable_gqa):
    if enable_gqa and key.dims[-3] != query.dims[-3]:
        heads = arange(query.size(-3)) // (query.size(-3) // key.size(-3))
        key, value = op.Gather(key, heads, axis=-3), op.Gather(value, heads, axis=-3)
    scores = (query * (1 / math.sqrt(query.static_size(-1)) if scale is None else scale)) @ move_axis(key, -1, -2)
    blocked, zero = constant(-math.inf, query.dtype), constant(0, query.dtype)
    if is_causal:
        scores = scores + op.Where(positions(query, -2) >= arange(key.size(-2)), zero, blocked)
    if mask is None:
        return op.Softmax(scores, axis=-1) @ value
    bias = op.Where(mask, zero, blocked) if mask.dtype == BOOL else mask
    dead = op.Equal(op.ReduceMax(bias, [-1]), blocked)
    return (op.Softmax(scores + op.Where(dead, zero, bias), axis=-1) @ value) * (~dead).to(query.dtype)
