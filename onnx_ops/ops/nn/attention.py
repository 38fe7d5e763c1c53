"""Scaled dot-product attention.

Eager gives zeros for a query that may see no key, where a plain softmax gives NaN. The mask alone tells which queries
those are, so no node checks the scores: such a query is let see every key, and its result is multiplied by zero.
What is computed from the mask is the same in every layer, and the optimizer keeps one copy.
"""

import math

from onnx_ops.core import (
    BOOL,
    DOUBLE,
    DType,
    Value,
    arange,
    aten,
    constant,
    expand,
    largest,
    lowers,
    move_axis,
    op,
    opset_version,
    positions,
    reshape,
    unsqueeze,
)
from onnx_ops.core.dtypes import widened
from onnx_ops.ops.linalg.matmul import matmul
from onnx_ops.ops.reductions.sums import any_

Scale = float | Value | None


@lowers(aten.scaled_dot_product_attention)
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Scale = None,
    enable_gqa: bool = False,
) -> Value:
    # ONNX Runtime's kernel takes the lowest finite number in a mask for -inf, which eager does not.
    plain = not dropout_p and not isinstance(scale, Value) and (attn_mask is None or attn_mask.dtype == BOOL)
    native = plain and _fits_native(query, key, value, enable_gqa)
    dtype = query.dtype if native else widened(query.dtype)
    bias, sighted = bias_of(query, key, attn_mask, is_causal and not (native and attn_mask is None), dtype)
    if native:
        rows = bias and expand(bias, [*unsqueeze(bias, range(4 - bias.rank)).sizes()[:2], query.size(2), key.size(2)])
        result = op.Attention(query, key, value, rows, is_causal=int(is_causal and bias is None), scale=scale)[0]
    else:
        weights = op.Softmax(scores_of(query.to(dtype), key.to(dtype), bias, scale, enable_gqa), axis=-1)
        weights = op.Dropout(weights, dropout_p, True)[0] if dropout_p else weights
        result = grouped_product(weights, value.to(dtype), enable_gqa)
    return (result if sighted is None else result * sighted).to(query.dtype)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Value, key: Value, value: Value, dropout_p: float, is_causal: bool, *, attn_mask: Value | None, scale: Scale
) -> tuple[Value, Value]:
    """The result, and the log-sum-exp of each query's scores."""
    result = attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True)
    dtype = widened(query.dtype)
    bias, sighted = bias_of(query, key, attn_mask, is_causal, dtype)
    scores = scores_of(query.to(dtype), key.to(dtype), bias, scale, grouped=True)
    peak = op.ReduceMax(scores, [3])
    total = op.Log(op.ReduceSum(op.Exp(scores - peak), [3])) + peak
    return result, op.Squeeze(total if sighted is None else total * sighted, [3])


def _fits_native(query: Value, key: Value, value: Value, grouped: bool) -> bool:
    """ONNX's Attention neither broadcasts nor takes empty tensors."""
    if opset_version() < 23 or query.dtype == DOUBLE or any(t.rank != 4 or 0 in t.dims for t in (query, key, value)):
        return False
    same_heads = key.dims[1] == value.dims[1] and (grouped or query.dims[1] == key.dims[1])
    return same_heads and query.dims[0] == key.dims[0] == value.dims[0]


def bias_of(
    query: Value, key: Value, mask: Value | None, causal: bool, dtype: DType
) -> tuple[Value | None, Value | None]:
    """What to add to the scores, and for each query a 1, or a 0 if it may see nothing. Either may be None."""
    zero, hidden = constant(0, dtype), constant(-math.inf, dtype)
    if causal:
        past = positions(query, -2) >= arange(key.size(-2))
        if mask is None:
            return op.Where(past, zero, hidden), None  # every query sees the first key
        mask = mask & past if mask.dtype == BOOL else op.Where(past, mask, -math.inf)
    if mask is None:
        return None, None
    sighted = any_(mask if mask.dtype == BOOL else ~op.Equal(mask, -math.inf), -1, keepdim=True)
    if mask.dtype == BOOL:
        return op.Where(mask, zero, op.Where(sighted, hidden, zero)), sighted.to(dtype)
    return op.Where(sighted, mask.to(dtype), zero), sighted.to(dtype)


def scores_of(query: Value, key: Value, bias: Value | None, scale: Scale, grouped: bool) -> Value:
    if scale is None:
        width = largest(query.size(-1), 1)
        scale = width**-0.5 if isinstance(width, int) else op.Reciprocal(op.Sqrt(width.to(query.dtype)))
    scores = grouped_product(query if scale == 1 else query * scale, move_axis(key, -1, -2), grouped)
    return scores if bias is None else scores + bias


def grouped_product(rows: Value, shared: Value, grouped: bool) -> Value:
    """Where several heads share one of `shared`, their rows are stacked, so that it need not be copied."""
    if not grouped or rows.dims[-3] == shared.dims[-3]:
        return matmul(rows, shared)
    (*batch, heads, length, width), groups = rows.sizes(), shared.size(-3)
    product = matmul(reshape(rows, [*batch, groups, length * (heads // groups), width]), shared)
    if shared.dims[:-3] != rows.dims[:-3]:
        batch = product.sizes()[:-3]
    return reshape(product, [*batch, heads, length, shared.size(-1)])
