"""Bring the inside of an If or a Loop out into the main graph, where its values can be asked for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.origin import Origin
from exporter.validation.blame.probing import Probe


def with_taken_sides(probe: Probe) -> tuple[Probe, dict[str, bool]]:
    """Each of the model's own Ifs replaced by the side that it takes, and which side that is, by step."""
    probe, sides = dataclasses.replace(probe, model=probe.model.clone()), {}
    graph = probe.model.graph
    while branches := _statements(graph, "If", "cond"):
        names = [str(node.inputs[0] and node.inputs[0].name) for node in branches]
        conditions, _ = probe.compute_until_error(names)
        known = [
            (node, bool(conditions[name])) for node, name in zip(branches, names, strict=True) if name in conditions
        ]
        if not known:
            break
        for node, side in known:
            sides[Origin.of(node).step] = side
            results = _splice(graph, node, node.attributes["then_branch" if side else "else_branch"].as_graph(), [])
            copies = [ir.node("Identity", [result]) for result in results]
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], copies, node.outputs, [copy.outputs[0] for copy in copies]
            )
    return probe, sides


def loops_of(probe: Probe) -> list[str]:
    """The steps of the model's own Loops in the main graph."""
    return [Origin.of(node).step for node in _statements(probe.model.graph, "Loop", "loop")]


def up_to_iteration(probe: Probe, step: str, index: int) -> Probe:
    """A graph that ends with one iteration of a Loop. The earlier iterations stay inside the Loop."""
    model = probe.model.clone()
    graph, nodes = model.graph, list(model.graph)
    loop = next(node for node in _statements(graph, "Loop", "loop") if Origin.of(node).step == step)
    graph.outputs.clear()
    for later in reversed(nodes[nodes.index(loop) + 1 :]):
        graph.remove(later)
    body = loop.attributes["body"].as_graph()
    last_iteration = body.clone(allow_outer_scope_values=True)
    for value in ir.convenience.create_value_mapping(body).values():
        if value.graph is not graph:
            value.name = f"{value.name} before iteration {index}"
    count, proceed = (
        ir.node("Constant", [], {"value": ir.tensor(number)}, outputs=[ir.Value(name=f"{step} {name}")])
        for name, number in (("iteration", index), ("proceeds", True))
    )
    graph.insert_before(loop, [count, proceed])
    loop.replace_input_with(0, count.outputs[0])
    _splice(graph, None, last_iteration, [*count.outputs, *proceed.outputs, *loop.outputs])
    return dataclasses.replace(probe, model=model)


def _statements(graph: ir.Graph, op_type: str, op: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type == op_type and Origin.of(node).op == op]


def _splice(graph: ir.Graph, before: ir.Node | None, body: ir.Graph, operands: Sequence[ir.Value]) -> list[ir.Value]:
    """Move a subgraph's nodes into the graph, and return its results."""
    results, nodes, weights = list(body.outputs), list(body), list(body.initializers.values())
    body.outputs.clear()
    body.initializers.clear()
    for formal, operand in zip(body.inputs, operands, strict=False):
        formal.replace_all_uses_with(operand)
    for weight in weights:
        graph.register_initializer(weight)
    body.remove(nodes)
    if before is None:
        graph.extend(nodes)
    else:
        graph.insert_before(before, nodes)
    return results
