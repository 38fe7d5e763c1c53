"""Finding a decoder's attentions: those of `scaled_dot_product_attention`, and those that the model spells out."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.matching import attribute, dims_of, made_by, number, operands, same_dims
from exporter.passes.fusion.attention import KEYS_LAST, Attention, Heads, attention_ending_at

_HIDING = -65504  # a bias this low, the lowest of float16, leaves a key no weight


@dataclasses.dataclass(frozen=True)
class MaskedAttention:
    attention: Attention
    mask: ir.Value | None  # None for a bias that does more than hide keys
    softcap: float = 0.0


def masked_attention_ending_at(node: ir.Node) -> MaskedAttention | None:
    if (attention := attention_ending_at(node)) is not None:
        return MaskedAttention(attention, attention.mask)
    return _spelled_out(node.outputs[0])


def _spelled_out(result: ir.Value) -> MaskedAttention | None:
    """softmax(softcap * tanh(query @ key.mT * scale / softcap) + where(mask, 0, lowest)) @ value"""
    weights, value = operands(result, "MatMul", 2)
    softmax = made_by(_uncast(weights), "Softmax")
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    scores, bias = operands(_uncast(softmax.inputs[0]), "Add", 2)
    mask, shown, hidden = operands(bias, "Where", 3)
    if number(shown) != 0 or number(hidden) is None or number(hidden) > _HIDING:
        return None
    product, scale = _unscaled(scores)
    softcap = 0.0
    if (capped := operands(product, "Tanh", 1)[0]) is not None:
        softcap, (product, inner) = scale, _unscaled(capped)
        scale = softcap * inner
    query, key = operands(product, "MatMul", 2)
    if query is None or softcap < 0:
        return None
    queries, keys, values = Heads.of(query), Heads.of(key, KEYS_LAST), Heads.of(value)
    if queries is None or keys is None or values is None:
        return None
    attention = Attention(queries, keys, values, scale, bias, None, query.dtype)
    is_plain = same_dims(keys.dims[:3], values.dims[:3]) and same_dims(attention.dims, dims_of(result))
    return MaskedAttention(attention, mask, softcap) if is_plain else None


def _uncast(value: ir.Value | None) -> ir.Value | None:
    while (node := made_by(value, "Cast")) is not None:
        value = node.inputs[0]
    return value


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """What a value is a constant multiple of, and that factor."""
    scale = 1.0
    while (node := made_by(_uncast(value), "Div", "Mul")) is not None and (factor := number(node.inputs[1])):
        value, scale = node.inputs[0], scale * factor if node.op_type == "Mul" else scale / factor
    return _uncast(value), scale
