"""One matrix product for an attention's query, key and value, and one for the two halves of a gated layer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.constants import elements, has_one_reader
from exporter.graph.derived import Joined
from exporter.graph.editing import Builder, Editor
from exporter.graph.matching import dims_of, last_axis_slice, made_by, operands
from exporter.graph.rewriting import rule
from exporter.passes.serving.per_token import variable_inputs

_LONGEST_PATH = 24  # nodes between a projection and its attention: a norm, or a rotary embedding


@dataclasses.dataclass(frozen=True)
class _Projection:
    """result = x @ weight + bias"""

    result: ir.Value
    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None

    @classmethod
    def of(cls, result: ir.Value) -> _Projection | None:
        product, bias = operands(result, "Add", 2)
        x, weight = operands(result if product is None else product, "MatMul", 2)
        if elements(weight) is None or len(dims_of(weight)) != 2 or not has_one_reader(weight):
            return None
        is_bias = product is None or (elements(bias) is not None and dims_of(bias) == dims_of(weight)[1:])
        return cls(result, x, weight, bias) if is_bias else None

    @classmethod
    def before(cls, value: ir.Value | None) -> _Projection | None:
        """The nearest one, following each node's first operand."""
        for _ in range(_LONGEST_PATH):
            if value is None or (node := value.producer()) is None:
                return None
            if (found := cls.of(value)) is not None:
                return found
            value = next(iter(variable_inputs(node)), None)
        return None


@rule("com.microsoft::GroupQueryAttention", "com.microsoft::MultiHeadAttention")
def joined_projections(build: Builder, attention: ir.Node, *_: ir.Value | None) -> None:
    """One product and a Split. It gives nothing up, so it also serves graphs that keep their masks."""
    _join(build.editor, attention, attention.inputs[:3])


@rule("Mul")
def joined_gate(build: Builder, gate: ir.Node, *halves: ir.Value) -> None:
    """On the CPU, a Split costs less than handing one more product to the threads."""
    _join(build.editor, gate, halves)


@rule("com.microsoft::GroupQueryAttention")
def packed_projections(build: Builder, attention: ir.Node, *_: ir.Value | None) -> None:
    """Where nothing is computed between the product and the attention, it takes the three as one input."""
    if (whole := _packed(attention.inputs[:3])) is not None:
        for at, value in enumerate((whole, None, None)):
            build.editor.rewire(attention, at, value)


def _packed(three: Sequence[ir.Value | None]) -> ir.Value | None:
    """The tensor that they are the consecutive columns of, in a model that has one projection already."""
    if (split := made_by(three[0], "Split")) is not None:
        is_last = split.attributes.get_int("axis") in (-1, 2)
        return split.inputs[0] if is_last and tuple(split.outputs) == tuple(three) else None
    sources, ranges = zip(*map(last_axis_slice, three), strict=True)
    columns = [column for piece in ranges for column in piece]
    is_whole = columns == list(range(len(columns))) and dims_of(sources[0])[-1:] == (len(columns),)
    return sources[0] if len(set(sources)) == 1 and is_whole else None


def _join(editor: Editor, node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    parts = [part for value in inputs if (part := _Projection.before(value)) is not None]
    if len({part.weight for part in parts}) != len(inputs) or len({(part.x, part.bias is None) for part in parts}) != 1:
        return
    products = {reader for part in parts for reader, _ in part.weight.uses()}
    if any(product.graph is not node.graph for product in products):
        return
    build = Builder(editor, next(earlier for earlier in node.graph or () if earlier in products))
    widths, leading = [build.size(part.weight, 1) for part in parts], dims_of(parts[0].x)[:-1]
    weight = _side_by_side([part.weight for part in parts])
    whole = build("MatMul", parts[0].x, weight, dims=[*leading, dims_of(weight)[1]] if leading else None)
    if biases := [part.bias for part in parts if part.bias is not None]:
        whole = build("Add", whole, _side_by_side(biases), dims=whole.shape)
    results = [editor.value(whole.dtype) for _ in parts]
    build.add("Split", [whole, build.vector(widths)], results, axis=-1)
    for part, result in zip(parts, results, strict=True):
        editor.take_over(part.result, result)


def _side_by_side(constants: Sequence[ir.Value]) -> ir.Value:
    first = constants[0]
    assert first.dtype is not None
    tensor = Joined([part.const_value.numpy() for part in constants if part.const_value is not None], first.dtype)
    return ir.Value(name=f"{first.name}.joined", type=first.type, shape=tensor.shape, const_value=tensor)
