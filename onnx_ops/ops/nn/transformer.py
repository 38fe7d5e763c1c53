"""The fused layers that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode."""

from typing import Any

from onnx_ops.core import Value, aten, lowers, move_axis, op, permute, reshape
from onnx_ops.ops.elementwise.activations import gelu
from onnx_ops.ops.linalg.matmul import linear
from onnx_ops.ops.nn.normalization import layer_norm
from onnx_ops.ops.nn.softmax import masked_softmax


@lowers(aten._native_multi_head_attention)
def multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    embed_dim: int,
    num_head: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    mask: Value | None,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
) -> tuple[Value, Value | None]:
    def heads(tokens: Value, weight: Value, bias: Value) -> Value:
        projected = reshape(linear(tokens, weight, bias), [*tokens.sizes()[:2], num_head, embed_dim // num_head])
        return permute(projected, [0, 2, 1, 3])

    thirds = (op.Split(parameter, num_outputs=3) for parameter in (qkv_weight, qkv_bias))
    queries, keys, values = map(heads, (query, key, value), *thirds)
    scores = (queries * (embed_dim // num_head) ** -0.5) @ move_axis(keys, -1, -2)
    weights = op.Softmax(scores, axis=-1) if mask is None else masked_softmax(scores, mask, -1, mask_type)
    result = linear(reshape(permute(weights @ values, [0, 2, 1, 3]), query.sizes()), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    return result, op.ReduceMean(weights, [1], keepdims=0) if average_attn_weights else weights


@lowers(aten._transformer_encoder_layer_fwd)
def encoder_layer(
    src: Value,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    proj_weight: Value,
    proj_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *parameters: Any,
) -> Value:
    scale1, shift1, scale2, shift2, weight1, bias1, weight2, bias2, mask, mask_type = parameters

    def attend(x: Value) -> Value:
        projections = qkv_weight, qkv_bias, proj_weight, proj_bias
        return multi_head_attention(x, x, x, embed_dim, num_heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Value) -> Value:
        hidden = linear(x, weight1, bias1)
        return linear(gelu(hidden, approximate="none") if use_gelu else op.Relu(hidden), weight2, bias2)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        if norm_first:
            src = src + block(layer_norm(src, [embed_dim], scale, shift, eps))
        else:
            src = layer_norm(src + block(src), [embed_dim], scale, shift, eps)
    return src
