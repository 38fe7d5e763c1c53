"""Merging a node with an earlier one that computes the same."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from exporter.graph.cleanup import subgraphs_of
from exporter.graph.editing import Builder
from exporter.graph.rewriting import rule

_RANDOM = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_COMPARED_UP_TO = 16  # elements; constants this small are told apart by their elements


@rule()
def merge_repeat(build: Builder, node: ir.Node, *inputs: ir.Value | None) -> Sequence[ir.Value] | None:
    if node.domain or node.op_type in _RANDOM or subgraphs_of(node):
        return None
    attributes = tuple(map(_attribute_key, node.attributes.values())) if node.attributes else ()
    key = node.op_type, tuple(map(_value_key, inputs)), attributes, len(node.outputs)
    earlier = build.editor.in_scope.setdefault(key, node.outputs)
    return None if earlier is node.outputs else earlier


def _value_key(value: ir.Value | None) -> Hashable:
    if value is None or (tensor := value.const_value) is None or value.is_graph_input():
        return value
    array = tensor.numpy() if tensor.size <= _COMPARED_UP_TO else None
    return value if array is None else (tensor.dtype, array.shape, array.tobytes())


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.name, attribute.value.dtype, tuple(attribute.value.shape), attribute.value.tobytes()
    return attribute.name, repr(attribute.value)  # tells 0.0 from -0.0
