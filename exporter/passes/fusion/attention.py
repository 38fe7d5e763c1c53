"""Finding the operands of a lowered `scaled_dot_product_attention`, and dropping the work that it does not need."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from exporter.graph.editing import Builder
from exporter.graph.matching import (
    Dim,
    attribute,
    before_widening,
    dims_of,
    integers,
    is_minus_infinity,
    made_by,
    number,
    operands,
    same,
    same_dims,
)
from exporter.graph.origin import Origin
from exporter.graph.rewriting import rule
from exporter.passes.fusion.positions import conditions_of

LAST_OPS = ("Cast", "MatMul", "Mul", "Reshape")  # the ops that an attention's result can come from
HEADS_FIRST, TOKENS_FIRST, KEYS_LAST = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)
_FROM_ATTENTION = Origin(op="aten.scaled_dot_product_attention.default").as_metadata()


@dataclasses.dataclass(frozen=True)
class Heads:
    """A [batch, heads, length, width] tensor: `base`, permuted by `order` and perhaps widened."""

    base: ir.Value
    order: tuple[int, ...]

    @classmethod
    def of(cls, value: ir.Value, order: Sequence[int] = HEADS_FIRST) -> Heads | None:
        while len(dims_of(value)) == 4:
            node = made_by(value, "Transpose")
            if node is not None and "perm" in node.attributes:
                value, order = node.inputs[0], [attribute(node, "perm")[axis] for axis in order]  # type: ignore[assignment]
            elif before_widening(value) is not value:
                value = before_widening(value)
            else:
                heads = cls(value, tuple(order))
                is_usable = isinstance(heads.dims[1], int) and isinstance(heads.dims[3], int) and 0 not in heads.dims
                return heads if is_usable else None
        return None

    @property
    def dims(self) -> tuple[Any, ...]:
        return tuple(dims_of(self.base)[axis] for axis in self.order)

    def size(self, build: Builder, axis: int) -> int | ir.Value:
        return build.size(self.base, self.order[axis])

    def arranged(self, build: Builder, dtype: ir.DataType | None, axes: Sequence[int] = HEADS_FIRST) -> ir.Value:
        order, value = tuple(self.order[axis] for axis in axes), build.cast(self.base, dtype)
        dims = [self.dims[axis] for axis in axes]
        return value if order == HEADS_FIRST else build("Transpose", value, perm=order, dims=dims)

    def merged(self, build: Builder, dtype: ir.DataType | None) -> ir.Value:
        """As [batch, length, heads * width]. Where the heads were split from such a tensor, the two steps cancel."""
        batch, heads, length, width = self.dims
        tokens = self.arranged(build, self.base.dtype, TOKENS_FIRST)
        return build.cast(build("Reshape", tokens, [0, 0, heads * width], dims=[batch, length, heads * width]), dtype)

    def unrepeated(self) -> Heads:
        """Without the copies that give each of several query heads a key or value head of its own."""
        (expanded,) = operands(self.base, "Reshape", 1)
        source, axes = operands(operands(expanded, "Expand", 1)[0], "Unsqueeze", 2)
        shared = Heads.of(source) if self.order == HEADS_FIRST and integers(axes) == [2] else None
        if shared is None:
            return self
        batch, heads, *rest = self.dims
        groups = shared.dims[1]
        is_repeat = same_dims(dims_of(expanded), (batch, groups, heads // groups, *rest))
        return shared if is_repeat and same_dims(shared.dims, (batch, groups, *rest)) else self


def split_heads(build: Builder, merged: ir.Value, dims: Sequence[Dim]) -> ir.Value:
    """The reverse of `Heads.merged`."""
    batch, heads, length, width = dims
    tokens = build("Reshape", merged, [0, 0, heads, width], dims=[batch, length, heads, width])
    return build("Transpose", tokens, perm=TOKENS_FIRST, dims=dims)


@dataclasses.dataclass(frozen=True)
class Attention:
    """`softmax(scale * query @ key.mT + bias) @ value * sighted`, computed in `dtype`."""

    query: Heads
    key: Heads
    value: Heads
    scale: float
    bias: ir.Value | None
    sighted: ir.Value | None  # 0 for a query that may see no key, else 1
    dtype: ir.DataType | None

    @property
    def dims(self) -> tuple[Any, ...]:
        return *self.query.dims[:3], self.value.dims[3]

    @property
    def mask(self) -> ir.Value | None:
        """The booleans that the bias was made from."""
        mask, shown, hidden = operands(self.bias, "Where", 3)
        _, if_sighted, if_blind = operands(hidden, "Where", 3)
        hides = is_minus_infinity(hidden) or (is_minus_infinity(if_sighted) and number(if_blind) == 0)
        return mask if hides and number(shown) == 0 else None

    def without_idle_mask(self) -> Attention:
        is_idle = self.mask is not None and not any(True for _ in conditions_of(self.mask))
        return dataclasses.replace(self, bias=None, sighted=None) if is_idle else self

    def with_shared_heads(self) -> Attention:
        key, value = self.key.unrepeated(), self.value.unrepeated()
        return dataclasses.replace(self, key=key, value=value) if key.dims[1] == value.dims[1] else self


def _is_from_attention(node: ir.Node | None) -> bool:
    return node is not None and _FROM_ATTENTION.items() <= node.metadata_props.items()


def _inside(value: ir.Value | None, op_type: str) -> tuple[Any, ...]:
    """The operands of a node that an attention made, or else the value itself and None. Calls may share nodes."""
    return operands(value, op_type, 2) if _is_from_attention(made_by(value, op_type)) else (value, None)


def attention_ending_at(last: ir.Node) -> Attention | None:
    if not _is_from_attention(last) or any(Origin.of(use.node) == Origin.of(last) for use in last.outputs[0].uses()):
        return None
    product, sighted = _inside(_inside(last.outputs[0], "Cast")[0], "Mul")
    weights, value = _inside(_inside(product, "Reshape")[0], "MatMul")
    softmax = made_by(_inside(weights, "Reshape")[0], "Softmax")
    if value is None or softmax is None or attribute(softmax, "axis", -1) != -1:
        return None
    scores, bias = _inside(softmax.inputs[0], "Add")
    scaled, key = _inside(_inside(scores, "Reshape")[0], "MatMul")
    query, factor = _inside(_inside(scaled, "Reshape")[0], "Mul")
    scale = 1.0 if factor is None else number(factor)
    if (
        key is None
        or scale is None
        or (sighted is not None and bias is None)
        or (bias is not None and len(dims_of(bias)) < 2)
    ):
        return None
    queries, keys, values = Heads.of(query), Heads.of(key, KEYS_LAST), Heads.of(value)
    if queries is None or keys is None or values is None or not same_dims(keys.dims[:3], values.dims[:3]):
        return None
    found = Attention(queries, keys, values, scale, bias, sighted, query.dtype)
    is_plain = same(queries.dims[0], keys.dims[0]) and same_dims(found.dims, dims_of(last.outputs[0]))
    return found if is_plain and queries.dims[1] % keys.dims[1] == 0 else None


@rule(*LAST_OPS)
def leaner_attention(build: Builder, node: ir.Node, *_: ir.Value) -> ir.Value | None:
    """Skip a mask that hides nothing, and stack the queries that share a key head instead of copying that head."""
    given = attention_ending_at(node)
    if given is None:
        return None
    lean = given.without_idle_mask()
    if lean.bias is None or dims_of(lean.bias)[-3:-2] in ((), (1,)):
        lean = lean.with_shared_heads()
    (_, heads, length, width), groups, dtype = lean.query.dims, lean.key.dims[1], lean.dtype
    rows = None if lean.bias is None else dims_of(lean.bias)[-2]
    can_stack = rows is None or (dims_of(lean.bias)[-3:-2] in ((), (1,)) and (rows == 1 or same(rows, length)))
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
