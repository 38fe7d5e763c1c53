"""Removing what nothing reads."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_ops.core.signatures import signature_of


def subgraphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    return (attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH)


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph:
        yield node
        for subgraph in subgraphs_of(node):
            yield from all_nodes(subgraph)


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(map(is_read, node.outputs)):
            remove(node)
            continue
        for subgraph in subgraphs_of(node):
            remove_dead_nodes(subgraph)
        if len(node.outputs) > 1 and not node.domain and node.version:
            _drop_unread_optional_outputs(node, node.version)


def remove(node: ir.Node) -> None:
    for inner in [node, *(inner for subgraph in subgraphs_of(node) for inner in all_nodes(subgraph))]:
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)
    if node.graph is not None:
        node.graph.remove(node)


def _drop_unread_optional_outputs(node: ir.Node, opset: int) -> None:
    signature, count = signature_of(node.op_type, opset), len(node.outputs)
    if node.op_type != "BatchNormalization":  # in training it must have all three
        while count > 1 and signature.output_at(count - 1).optional and not is_read(node.outputs[count - 1]):
            count -= 1
        node.resize_outputs(count)
