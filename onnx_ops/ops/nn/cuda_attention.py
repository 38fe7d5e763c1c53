"""The three attention kernels of PyTorch on CUDA, and their gradients.

Each gives the result, the log-sum-exp of each query's scores, and the state of its dropout, which no file uses.
"""

import math
from collections.abc import Sequence

from onnx_ops.core import INT64, DType, Size, Unsupported, Value, aten, constant, lowers, narrow, unsqueeze
from onnx_ops.ops.backward.attention import attention_gradients
from onnx_ops.ops.nn.attention import flash_attention
from onnx_ops.ops.nn.padding import pad_last

_QUERIES_PER_BLOCK = 32  # the efficient kernel pads its log-sum-exp to whole blocks

Results = list[Value | Size | None]


@lowers(aten._scaled_dot_product_efficient_attention)
def efficient(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    has_logsumexp: bool,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> Results:
    result, totals = flash_attention(query, key, value, dropout_p, is_causal, attn_mask=bias, scale=scale)
    length = query.size(2)
    padding = (length + _QUERIES_PER_BLOCK - 1) // _QUERIES_PER_BLOCK * _QUERIES_PER_BLOCK - length
    totals = (
        pad_last(totals, [0], [padding], fill=constant(math.inf, totals.dtype))
        if has_logsumexp
        else narrow(totals, 2, 0, 0)
    )
    return [result, totals, constant(0, INT64), constant(0, INT64)]


@lowers(aten._scaled_dot_product_flash_attention.default)
def flash(
    query: Value, key: Value, value: Value, dropout_p: float, is_causal: bool, debugs: bool, *, scale: float | None
) -> Results:
    _check_flash(query, key, is_causal, debugs)
    result, totals = flash_attention(query, key, value, dropout_p, is_causal, attn_mask=None, scale=scale)
    dropout_state = constant([0, 0], DType.UINT64), constant(0, DType.UINT64)
    return [result, totals, None, None, query.size(2), key.size(2), *dropout_state, constant([], query.dtype)]


@lowers(aten._scaled_dot_product_cudnn_attention)
def cudnn(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    has_logsumexp: bool,
    dropout_p: float,
    is_causal: bool,
    debugs: bool,
    *,
    scale: float | None,
) -> Results:
    result, totals = flash_attention(query, key, value, dropout_p, is_causal, attn_mask=bias, scale=scale)
    dropout_state = constant(0, INT64), constant(0, INT64)
    return [result, unsqueeze(totals, [3]), None, None, query.size(2), key.size(2), *dropout_state, None]


@lowers(aten._scaled_dot_product_efficient_attention_backward)
def efficient_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    result: Value,
    logsumexp: Value,
    seed: Value,
    offset: Value,
    dropout_p: float,
    wanted: Sequence[bool],
    is_causal: bool,
    *,
    scale: float | None,
) -> Results:
    *gradients, for_bias = attention_gradients(grad, query, key, value, bias, dropout_p, is_causal, scale)
    return [*gradients, for_bias if bias is not None and wanted[3] else None]


@lowers(aten._scaled_dot_product_flash_attention_backward)
def flash_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logsumexp: Value,
    query_starts: Value | None,
    key_starts: Value | None,
    longest_query: Size,
    longest_key: Size,
    dropout_p: float,
    is_causal: bool,
    *dropout_state: Value,
    scale: float | None,
) -> list[Value]:
    _check_flash(query, key, is_causal, debugs=False)
    return attention_gradients(grad, query, key, value, None, dropout_p, is_causal, scale)[:3]


@lowers(aten._scaled_dot_product_cudnn_attention_backward)
def cudnn_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logsumexp: Value,
    seed: Value,
    offset: Value,
    bias: Value | None,
    query_starts: Value | None,
    key_starts: Value | None,
    longest_query: Size,
    longest_key: Size,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
) -> list[Value]:
    return attention_gradients(grad, query, key, value, bias, dropout_p, is_causal, scale)[:3]


def _check_flash(query: Value, key: Value, is_causal: bool, debugs: bool) -> None:
    if debugs:
        raise Unsupported("its debug mask is in a layout of the kernel's own")
    if is_causal and query.dims[2] != key.dims[2]:
        raise Unsupported(
            "with fewer queries than keys, its causal mask starts at the last key; pass that mask instead"
        )
