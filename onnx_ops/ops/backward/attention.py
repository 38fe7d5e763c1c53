"""The gradients of scaled dot-product attention."""

from onnx_ops.core import Unsupported, Value, aten, largest, lowers, move_axis, op, reshape
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.linalg.matmul import matmul
from onnx_ops.ops.nn.attention import bias_of, grouped_product, scores_of


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: float | None,
) -> list[Value]:
    return attention_gradients(grad_out, query, key, value, attn_mask, dropout_p, is_causal, scale)[:3]


def attention_gradients(
    grad_out: Value,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> list[Value]:
    """For the query, the key, the value, and a bias with the shape of the scores.

    The weights are written as in the forward pass, so the optimizer keeps one copy of them.
    """
    if dropout_p:
        raise Unsupported("the forward pass does not keep its dropout mask")
    narrow, dtype = query.dtype, widened(query.dtype)
    grad, query, key, value = (tensor.to(dtype) for tensor in (grad_out, query, key, value))
    bias, sighted = bias_of(query, key, attn_mask, is_causal, dtype)
    weights = op.Softmax(scores_of(query, key, bias, scale, grouped=True), axis=-1)
    grad = grad if sighted is None else grad * sighted
    for_weights = grouped_product(grad, move_axis(value, -1, -2), grouped=True)
    for_bias = weights * (for_weights - op.ReduceSum(for_weights * weights, [3]))
    width = largest(query.size(-1), 1)
    factor = scale if scale is not None else width**-0.5 if isinstance(width, int) else 1 / op.Sqrt(width.to(dtype))
    for_scores = for_bias * factor

    def summed_over_queries(left: Value, right: Value) -> Value:
        """Also over the heads that share a key."""
        if query.dims[1] != key.dims[1]:
            rows = query.size(2) * (query.size(1) // key.size(1))
            left, right = (reshape(side, [side.size(0), key.size(1), rows, side.size(3)]) for side in (left, right))
        return matmul(move_axis(left, -1, -2), right)

    for_query = grouped_product(for_scores, key, grouped=True)
    found = for_query, summed_over_queries(for_scores, query), summed_over_queries(weights, grad), for_bias
    return [gradient.to(narrow) for gradient in found]
