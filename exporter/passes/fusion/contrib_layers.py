"""Rotary embedding, GELU with its bias, and norms with the residual sum before them."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.cleanup import is_read
from exporter.graph.editing import Builder
from exporter.graph.matching import attribute, before_widening, dims_of, either_way, made_by, number, same, same_dims
from exporter.graph.patterns import Pattern, op
from exporter.graph.rewriting import rule
from exporter.passes.attention.heads import TOKENS_FIRST, Heads, split_heads
from exporter.passes.fusion.layers import EPSILON, RMS, Rotation, X, has_equal_halves, match_rms_norm
from onnx_ops.core.dtypes import HALVES

_DTYPES = (ir.DataType.FLOAT, *HALVES)
_WEIGHT = Pattern()
_RMS_NORM, _NARROWED_RMS_NORM = _WEIGHT * (X / RMS), _WEIGHT * op.Cast(X / RMS)


@rule("Add")
def rotary_embedding(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """The cosines and sines that the graph computes for this call's tokens serve as the op's tables."""
    rotation = Rotation.of(node.outputs[0])
    heads = None if rotation is None or rotation.x.dtype not in _DTYPES else Heads.of(rotation.x)
    if rotation is None or heads is None:
        return None
    (batch, count, length, width), x = heads.dims, rotation.x
    rows = (*[1] * (4 - len(dims_of(rotation.cos))), *dims_of(rotation.cos))
    fits = any(same_dims(rows, (first, 1, length, width)) for first in (1, batch))
    if not fits or not same_dims(dims_of(rotation.cos), dims_of(rotation.sin)):
        return None
    if not has_equal_halves(rotation.cos) or not has_equal_halves(rotation.sin):
        return None
    halves = [build("Slice", wave, [0], [rotation.half], [-1]) for wave in (rotation.cos, rotation.sin)]
    tables = [build("Reshape", half, [-1, rotation.half]) for half in halves]
    positions = build.vector([0])  # of the first token
    if rows[0] != 1:
        indices = build("Range", 0, build("Squeeze", build("Shape", tables[0], end=1), dims=()), 1)
        positions = build("Reshape", indices, [heads.size(build, 0), heads.size(build, 2)], allowzero=1)
    if heads.order != TOKENS_FIRST:
        return build("com.microsoft::RotaryEmbedding", x, positions, *tables)
    merged = heads.merged(build, x.dtype)
    rotated = build("com.microsoft::RotaryEmbedding", merged, positions, *tables, dims=[batch, length, count * width])
    return split_heads(build, rotated, heads.dims)


@rule("Gelu")
def biased_gelu(build: Builder, node: ir.Node, total: ir.Value) -> ir.Value | None:
    for x, bias in either_way(total, "Add"):
        if x.dtype in _DTYPES and _is_vector_along(bias, x) and len(total.uses()) == 1:
            is_tanh = attribute(node, "approximate") == "tanh"
            return build("com.microsoft::FastGelu" if is_tanh else "com.microsoft::BiasGelu", x, bias)
    return None


@rule("LayerNormalization")
def skip_layer_norm(build: Builder, node: ir.Node, *inputs: ir.Value | None) -> ir.Value | None:
    total, *parameters = (value for value in inputs if value is not None)
    if attribute(node, "axis", -1) not in (-1, 2) or any(map(is_read, node.outputs[1:])):
        return None
    return _after_residual(build, "SkipLayerNormalization", total, parameters, attribute(node, "epsilon", 1e-5))


@rule("Mul")
def skip_rms_norm(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """A norm without a sum before it stays in the form that ONNX Runtime fuses as it loads a file."""
    is_half = node.outputs[0].dtype in HALVES
    found = match_rms_norm(_NARROWED_RMS_NORM if is_half else _RMS_NORM, node.outputs[0])
    if found is None:
        return None
    total = before_widening(found[X]) if is_half else found[X]
    return _after_residual(build, "SkipSimplifiedLayerNormalization", total, [found[_WEIGHT]], number(found[EPSILON]))


def _after_residual(
    build: Builder, fused: str, total: ir.Value, parameters: list[ir.Value], epsilon: float
) -> ir.Value | None:
    """The fused node takes the place of the Add, and gives the sum too, for whatever else reads it."""
    add = made_by(total, "Add")
    if add is None or add.graph is not build.anchor.graph or total.dtype not in _DTYPES or len(dims_of(total)) != 3:
        return None
    if not all(same_dims(dims_of(term), dims_of(total)) for term in add.inputs) or 0 in dims_of(total):
        return None
    if not all(_is_vector_along(vector, total) and vector.producer() is None for vector in parameters):
        return None
    editor = build.editor
    outputs = [editor.value(total.dtype), ir.Value(name=""), ir.Value(name=""), editor.value(total.dtype)]
    inputs = [*add.inputs, *parameters]
    add.prepend(editor.node(build.anchor, f"com.microsoft::{fused}", inputs, outputs, epsilon=epsilon))
    editor.take_over(total, outputs[3])
    return outputs[0]


def _is_vector_along(vector: ir.Value, x: ir.Value) -> bool:
    is_vector = vector.dtype == x.dtype and len(dims_of(vector)) == 1
    return is_vector and bool(dims_of(x)) and same(dims_of(vector)[0], dims_of(x)[-1])
