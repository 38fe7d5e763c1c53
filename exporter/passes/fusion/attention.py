"""Dropping the work that a lowered `scaled_dot_product_attention` does not need."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import dims_of, same
from exporter.graph.rewriting import rule
from exporter.passes.attention.heads import KEYS_LAST
from exporter.passes.attention.matching import LAST_OPS, attention_ending_at


@rule(*LAST_OPS)
def leaner_attention(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """Skip a mask that hides nothing, and stack the queries that share a key head instead of copying that head."""
    given = attention_ending_at(node)
    if given is None:
        return None
    lean = given.without_idle_mask()
    if lean.heads_share_bias:
        lean = lean.with_shared_heads()
    (heads, length, width), groups, dtype = lean.query.dims[1:], lean.key.dims[1], lean.dtype
    rows = None if lean.bias is None else dims_of(lean.bias)[-2]
    can_stack = rows is None or (lean.heads_share_bias and (rows == 1 or same(rows, length)))
    if lean == given or (groups < heads and not can_stack):
        return None
    query, bias = lean.query.arranged(build, dtype), lean.bias
    query = query if lean.scale == 1 else build("Mul", query, lean.scale)
    if groups < heads:
        query = build("Reshape", query, [0, groups, -1, width])
        if bias is not None and rows != 1:
            bias = build("Concat", *[bias] * (heads // groups), axis=-2)
    scores = build("MatMul", query, lean.key.arranged(build, dtype, KEYS_LAST))
    weights = build("Softmax", scores if bias is None else build("Add", scores, bias), axis=-1)
    result = build("MatMul", weights, lean.value.arranged(build, dtype))
    result = build("Reshape", result, [0, heads, -1, lean.dims[3]]) if groups < heads else result
    return build.cast(result if lean.sighted is None else build("Mul", result, lean.sighted), node.outputs[0].dtype)
