"""Finding an attention: one that `scaled_dot_product_attention` was lowered to, or one that the model spells out."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator

import onnx_ir as ir

from exporter.graph.matching import Dim, attribute, behind, dims_of, joined_pair, number, operands, same, same_dims
from exporter.graph.origin import Origin
from exporter.graph.patterns import Match, Pattern, op, variables
from exporter.passes.attention.heads import HEADS_FIRST, KEYS_LAST, Heads
from exporter.passes.attention.masks import conditions_of

LAST_OPS = ("Cast", "MatMul", "Mul", "Reshape")  # the ops that an attention's result can come from
_FROM_ATTENTION = Origin(op="aten.scaled_dot_product_attention.default").as_metadata()
_HIDING = -65504  # a bias this low, the lowest of float16, leaves a key no weight


@dataclasses.dataclass(frozen=True)
class Attention:
    """`softmax(scale * query @ key.mT + bias) @ value * sighted`, computed in `dtype`."""

    query: Heads
    key: Heads
    value: Heads
    scale: float
    bias: ir.Value | None
    mask: ir.Value | None  # the booleans that the bias was made from, if it only hides keys
    sighted: ir.Value | None  # 0 for a query that may see no key, else 1
    dtype: ir.DataType | None
    softcap: float  # unless 0, the scores are softcap * tanh(scores / softcap) before the bias

    @property
    def dims(self) -> tuple[Dim, int, Dim, int]:
        return *self.query.dims[:3], self.value.dims[3]

    @property
    def heads_share_bias(self) -> bool:
        return dims_of(self.bias)[-3:-2] in ((), (1,))

    def spans_scores(self, value: ir.Value) -> bool:
        """Whether it has a row for each query and a column for each key."""
        return same_dims(dims_of(value)[-2:], (self.query.dims[2], self.key.dims[2]))

    def without_idle_mask(self) -> Attention:
        is_idle = self.mask is not None and not any(True for _ in conditions_of(self.mask))
        return dataclasses.replace(self, bias=None, mask=None, sighted=None) if is_idle else self

    def with_shared_heads(self) -> Attention:
        key, value = self.key.unrepeated(), self.value.unrepeated()
        return dataclasses.replace(self, key=key, value=value) if key.dims[1] == value.dims[1] else self

    def cache_update(self, joined: Heads) -> tuple[ir.Value, Heads] | None:
        """The past and the new tokens, if these keys or values are the former followed by one for each query."""
        parts = joined_pair(joined.base, 2, -2) if joined.order == HEADS_FIRST else None
        new = Heads.of(parts[1]) if parts else None
        return (parts[0], new) if parts and new and same(new.dims[2], self.query.dims[2]) else None


def _is_from_attention(node: ir.Node) -> bool:
    return _FROM_ATTENTION.items() <= node.metadata_props.items()


# Calls may share nodes, so those of a lowered attention need not all be of the same call.
_own = functools.partial(Pattern, when=_is_from_attention)
_maybe = functools.partial(_own, optional=True)
_softmax = functools.partial(op.Softmax, when=lambda node: attribute(node, "axis", -1) in (-1, 3))
_QUERY, _KEY, _VALUE, _FACTOR, _BIAS, _SIGHTED, _LOGITS = variables(7)
_PRODUCT = _own("MatMul", _maybe("Reshape", _maybe("Mul", _QUERY, _FACTOR), Pattern()), _KEY)
_WEIGHTS = _softmax(_maybe("Add", _maybe("Reshape", _PRODUCT, Pattern()), _BIAS))
_MEAN = _own("MatMul", _maybe("Reshape", _WEIGHTS, Pattern()), _VALUE)
_LOWERED = _maybe("Cast", _maybe("Mul", _maybe("Reshape", _MEAN, Pattern()), _SIGHTED))


def attention_ending_at(last: ir.Node, *, spelled_out: bool = False) -> Attention | None:
    """With `spelled_out`, also a masked one that the model wrote itself. Only that kind may have a softcap."""
    return _lowered(last) or (_spelled_out(last.outputs[0]) if spelled_out else None)


def _lowered(last: ir.Node) -> Attention | None:
    result = last.outputs[0]
    if not _is_from_attention(last) or any(use.node.metadata_props == last.metadata_props for use in result.uses()):
        return None
    found = _LOWERED.match(result)
    if found is None or (_SIGHTED in found and _BIAS not in found):
        return None
    mask, shown, hidden = operands(found.get(_BIAS), "Where", 3)
    _, if_sighted, if_blind = operands(hidden, "Where", 3)
    hides = number(hidden) == -math.inf or (number(if_sighted) == -math.inf and number(if_blind) == 0)
    scale = number(found[_FACTOR]) if _FACTOR in found else 1.0
    return None if scale is None else _attention(found, result, scale, mask if hides and number(shown) == 0 else None)


def _spelled_out(result: ir.Value) -> Attention | None:
    """softmax(softcap * tanh(query @ key.mT * scale / softcap) + where(mask, 0, lowest)) @ value"""
    weights, value = operands(result, "MatMul", 2)
    if weights is None or (found := _softmax(_LOGITS).match(behind(weights, "Cast"))) is None:
        return None
    scores, bias = operands(behind(found[_LOGITS], "Cast"), "Add", 2)
    mask, shown, hidden = operands(bias, "Where", 3)
    if number(shown) != 0 or (lowest := number(hidden)) is None or lowest > _HIDING:
        return None
    (product, scale), softcap = _unscaled(scores), 0.0
    if (capped := operands(product, "Tanh", 1)[0]) is not None:
        softcap, (product, inner) = scale, _unscaled(capped)
        scale = softcap * inner
    if softcap < 0 or (found := (_QUERY @ _KEY).match(product)) is None:
        return None
    return _attention(found | {_VALUE: value, _BIAS: bias}, result, scale, mask, softcap)


def _unscaled(value: ir.Value, scale: float = 1.0) -> tuple[ir.Value, float]:
    """What a value is a constant multiple of, and that factor."""
    value = behind(value, "Cast")
    for op_type, scaled in (("Mul", operator.mul), ("Div", operator.truediv)):
        operand, factor = operands(value, op_type, 2)
        if number(factor):
            return _unscaled(operand, scaled(scale, number(factor)))
    return value, scale


def _attention(
    found: Match, result: ir.Value, scale: float, mask: ir.Value | None, softcap: float = 0.0
) -> Attention | None:
    """None if the operands broadcast in any way but that of heads in groups."""
    query, key, value = Heads.of(found[_QUERY]), Heads.of(found[_KEY], KEYS_LAST), Heads.of(found[_VALUE])
    bias = found.get(_BIAS)
    if query is None or key is None or value is None or (bias is not None and len(dims_of(bias)) < 2):
        return None
    attention = Attention(query, key, value, scale, bias, mask, found.get(_SIGHTED), found[_QUERY].dtype, softcap)
    fits = same_dims(key.dims[:3], value.dims[:3]) and same_dims(attention.dims, dims_of(result))
    return attention if fits and same(query.dims[0], key.dims[0]) and query.dims[1] % key.dims[1] == 0 else None
