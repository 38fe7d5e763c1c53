"""Removing what nothing reads.

onnx_ir's pass would drop a guard, and keeps the unread results of an If or a Loop.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence, Sequence

import onnx_ir as ir

from exporter.graph.guards import is_guard
from onnx_ops.kernels.signatures import signature_of

_WITH_BODIES = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def subgraphs_of(node: ir.Node) -> Sequence[ir.Graph]:
    if node.op_type not in _WITH_BODIES and not node.domain:
        return ()
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def nodes_within(node: ir.Node) -> Iterator[ir.Node]:
    """A node, and those of its bodies."""
    yield node
    for body in subgraphs_of(node):
        yield from body.all_nodes()


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not all(map(is_read, node.outputs)) and not any(map(is_guard, nodes_within(node))):
            if not any(map(is_read, node.outputs)):
                remove(node)
                continue
            node = _without_unread_outputs(node)
        for body in subgraphs_of(node):
            remove_dead_nodes(body)


def remove(node: ir.Node) -> None:
    for inner in nodes_within(node):
        inner.resize_inputs(0)
    if node.graph is not None:
        node.graph.remove(node)


def _without_unread_outputs(node: ir.Node) -> ir.Node:
    if node.domain:
        return node
    if node.op_type == "If":
        kept = [index for index, output in enumerate(node.outputs) if is_read(output)]
        for branch in subgraphs_of(node):
            _keep(branch.outputs, kept)
        return _rebuilt(node, node.inputs, kept)
    if node.op_type == "Loop":
        return _without_unread_state(node)
    if node.version and node.op_type != "BatchNormalization":  # in training it must have all three
        signature, count = signature_of(node.op_type, node.version), len(node.outputs)
        while count > 1 and signature.output_at(count - 1).optional and not is_read(node.outputs[count - 1]):
            count -= 1
        node.resize_outputs(count)
    return node


def _without_unread_state(loop: ir.Node) -> ir.Node:
    """A carried value stays if it is read after the loop, or if the condition or a result that stays needs it."""
    (body,) = subgraphs_of(loop)
    condition, *results = body.outputs
    next_value = dict(zip(body.inputs[2:], results, strict=False))
    pending = [condition, *(result for result, output in zip(results, loop.outputs, strict=True) if is_read(output))]
    needed: set[ir.Value] = set()
    while pending:
        if (value := pending.pop()) in needed:
            continue
        needed.add(value)
        if value in next_value:
            pending.append(next_value[value])
        elif (producer := value.producer()) is not None and producer.graph is body:
            pending += [operand for node in nodes_within(producer) for operand in node.inputs if operand is not None]
    carried = [index for index, formal in enumerate(next_value) if formal in needed or is_read(loop.outputs[index])]
    stacked = [index for index in range(len(next_value), len(results)) if is_read(loop.outputs[index])]
    if len(carried) + len(stacked) == len(results):
        return loop
    inputs = [0, 1, *(index + 2 for index in carried)]
    _keep(body.inputs, inputs)
    _keep(body.outputs, [0, *(index + 1 for index in carried + stacked)])
    return _rebuilt(loop, [loop.inputs[index] for index in inputs], carried + stacked)


def _keep(values: MutableSequence[ir.Value], indices: Sequence[int]) -> None:
    for index in reversed(range(len(values))):
        if index not in indices:
            values.pop(index)


def _rebuilt(node: ir.Node, inputs: Sequence[ir.Value | None], kept: Sequence[int]) -> ir.Node:
    """The same node with fewer outputs, since onnx_ir can only drop the last ones."""
    olds = [node.outputs[index] for index in kept]
    news = [ir.Value(name=old.name, type=old.type, shape=old.shape, metadata_props=old.metadata_props) for old in olds]
    twin = ir.Node("", node.op_type, inputs, node.attributes, outputs=news, version=node.version, name=node.name)
    twin.metadata_props.update(node.metadata_props)
    node.append(twin)
    for old, new in zip(olds, news, strict=True):
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    node.attributes.clear()
    remove(node)
    return twin
