"""Attention as MultiHeadAttention, or as GroupQueryAttention, which can also update a cache in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.editing import Builder, Operand
from exporter.graph.matching import before_widening, dims_of, operands, same
from exporter.graph.rewriting import rule
from exporter.passes.attention.heads import TOKENS_FIRST, Heads, split_heads
from exporter.passes.attention.masks import causal_key_count, conditions_of
from exporter.passes.attention.matching import LAST_OPS, Attention, attention_ending_at
from onnx_ops.core.dtypes import HALVES
from onnx_ops.kernels.registry import Provider

T = ir.DataType
_LOWEST_BIAS: dict[T | None, float] = {T.FLOAT16: -65504.0, T.BFLOAT16: -1e30, T.FLOAT: -1e30}


@dataclasses.dataclass(frozen=True)
class _AttentionCall:
    """An attention, and what is proved of its mask."""

    attention: Attention
    provider: Provider
    dtype: T | None
    narrowed: bool  # whether a later pass will make it half precision
    causal_keys: ir.Value | None  # the number of keys, if no query sees a later one
    only_causal: bool


@rule(*LAST_OPS)
def fused_attention(
    build: Builder, node: ir.Node, *_: ir.Value, provider: Provider, narrowed: bool = False
) -> ir.Value | None:
    given = attention_ending_at(node)
    if given is None or given.dtype != T.FLOAT or not given.scale > 0:  # to these ops, a scale of 0 means the default
        return None
    attention = given.without_idle_mask()
    call = _AttentionCall(attention, provider, _dtype_for(attention, provider), narrowed, *_causality(attention))
    fused = _grouped_query(build, call) or _multi_head(build, call)
    if fused is None:
        return None
    merged, sighted = fused
    if sighted is not None and attention.heads_share_bias:
        rows = build("Squeeze", _with_four_axes(build, sighted, attention), [1])
        merged, sighted = build("Mul", merged, build.cast(rows, call.dtype), dims=dims_of(merged)), None
    result = split_heads(build, build.cast(merged, node.outputs[0].dtype), attention.dims)
    return result if sighted is None else build("Mul", result, build.cast(sighted, result.dtype))


def _dtype_for(attention: Attention, provider: Provider) -> T | None:
    """On CUDA, the half-precision type of the operands, if they all have it."""
    sources = [heads.base for heads in (attention.query, attention.key, attention.value)]
    if attention.bias is not None and attention.mask is None:
        sources.append(before_widening(operands(attention.bias, "Where", 2)[1] or attention.bias))
    dtypes = {source.dtype for source in sources}
    return dtypes.pop() if provider == "cuda" and len(dtypes) == 1 and dtypes <= HALVES else T.FLOAT


def _causality(attention: Attention) -> tuple[ir.Value | None, bool]:
    conditions = [] if attention.mask is None else list(conditions_of(attention.mask))
    for condition in conditions:
        if attention.spans_scores(condition) and (count := causal_key_count(condition)) is not None:
            return count, len(conditions) == 1
    return None, False


def _grouped_query(build: Builder, call: _AttentionCall) -> tuple[ir.Value, ir.Value | None] | None:
    attention, dtype = call.attention.with_shared_heads(), call.dtype
    (batch, heads, length, width), groups = attention.query.dims, attention.key.dims[1]
    if (
        width % 8
        or width != attention.dims[3]
        or (call.provider == "cuda" and dtype not in HALVES and not call.narrowed)
    ):
        return None
    caches = map(attention.cache_update, (attention.key, attention.value))
    updates = [(past, new) for past, new in filter(None, caches) if past.dtype == dtype]
    if len(updates) == 2 and call.causal_keys is not None:
        (past_key, key), (past_value, value) = updates
    elif groups < heads and same(length, attention.key.dims[2]):
        past_key, key, past_value, value = None, attention.key, None, attention.value
    else:
        return None

    def count(size: int | ir.Value, less: int = 0) -> ir.Value:
        scalar = build("Reshape", build.vector([size]) if isinstance(size, int) else size, [], dims=())
        return build.cast(build("Sub", scalar, less, dims=()), T.INT32)

    rows, new = [attention.query.size(build, 0)], attention.query.size(build, 2)
    total = new if past_key is None or call.causal_keys is None else call.causal_keys
    inputs: list[Operand] = [operand.merged(build, dtype) for operand in (attention.query, key, value)]
    if call.provider == "cuda":
        # Seeing a MatMul here, it would move the rotary embedding into this op, which reads the tables differently.
        inputs[2] = build("Reshape", inputs[2], [0, 0, groups * width])
    inputs += [past_key, past_value, build("Expand", count(total, 1), rows), count(total), None, None, None]
    inputs.append(None if call.only_causal else _bias(build, call))
    # Without the count of new tokens, it refuses several for each of several rows after a cache.
    if past_key is not None and 1 not in (batch, length):
        inputs += [None, None, None, None, None, build("Expand", count(new), rows)]
    causal = 0 if call.causal_keys is None else None
    merged = add_grouped_query_attention(build, attention, inputs, dtype, causal=causal)
    return merged, None if call.only_causal else attention.sighted


def add_grouped_query_attention(
    build: Builder, attention: Attention, inputs: Sequence[Operand], dtype: T | None, **settings: float | None
) -> ir.Value:
    """Its result, with the heads merged. Given a cache, it also makes the keys and values that the graph returns."""
    batch, heads, length, width = attention.query.dims
    merged = build.editor.value(dtype, ir.Shape([batch, length, heads * width]))
    presents = [build.editor.value(dtype) for _ in range(2)]
    settings |= {"scale": attention.scale, "num_heads": heads, "kv_num_heads": attention.key.dims[1]}
    build.add("com.microsoft::GroupQueryAttention", inputs, [merged, *presents], **settings)
    if inputs[3] is not None:
        for joined, present in zip((attention.key, attention.value), presents, strict=True):
            build.editor.take_over_output(joined.base, present)
    return merged


def _multi_head(build: Builder, call: _AttentionCall) -> tuple[ir.Value, ir.Value | None] | None:
    attention, dtype = call.attention, call.dtype
    (batch, heads, length, _), key, value = attention.query.dims, attention.key, attention.value
    if key.dims[1] != heads:
        return None
    is_square = same(length, key.dims[2])
    layout = Heads.merged if is_square or key.order == value.order == TOKENS_FIRST else Heads.arranged
    pair = [layout(operand, build, dtype) for operand in (key, value)]
    is_causal = call.only_causal and is_square
    inputs = [attention.query.merged(build, dtype), *pair, None, None, None if is_causal else _bias(build, call)]
    settings = {"num_heads": heads, "scale": attention.scale, "unidirectional": int(is_causal)}
    merged = build(
        "com.microsoft::MultiHeadAttention", *inputs, dims=[batch, length, heads * value.dims[3]], **settings
    )
    return merged, None if is_causal else attention.sighted


def _bias(build: Builder, call: _AttentionCall) -> ir.Value | None:
    """As the fused ops take it: [batch or 1, heads or 1, queries, keys]."""
    attention, bias = call.attention, call.attention.bias
    if bias is None:
        return None
    is_full_size = attention.spans_scores(bias)
    if call.provider == "cuda":  # its tiled kernels make NaN of a tile in which every score is -inf
        bias = build.cast(build("Max", bias, _LOWEST_BIAS[call.dtype]), call.dtype)
    bias = _with_four_axes(build, bias, attention)
    if is_full_size:
        return bias
    return build("Expand", bias, [attention.query.size(build, 2), attention.key.size(build, 2)])


def _with_four_axes(build: Builder, like_bias: ir.Value, attention: Attention) -> ir.Value:
    missing = 4 - len(dims_of(attention.bias))
    return build("Unsqueeze", like_bias, list(range(missing))) if missing else like_bias
