"""Making a graph's constants its initializers, and every name in it unique."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from exporter.graph.cleanup import all_nodes, subgraphs_of


def register_constants(graph: ir.Graph) -> None:
    """The initializers become just the constants that are read, and the defaults of inputs."""
    nodes = list(all_nodes(graph))
    read = (value for node in nodes for value in node.inputs if value is not None)
    constants = {
        value: None for value in (*graph.inputs, *read) if value.producer() is None and value.const_value is not None
    }
    graph.initializers.clear()
    formals = (value for node in nodes for subgraph in subgraphs_of(node) for value in subgraph.inputs)
    results = (value for node in nodes for value in node.outputs)
    taken: set[str] = set()
    for value in dict.fromkeys([*graph.inputs, *graph.outputs, *constants, *formals, *results]):
        if value.name in taken or value.name is None:
            candidates = (f"{value.name or 'v'}_{number}" for number in itertools.count(len(taken)))
            value.name = next(name for name in candidates if name not in taken)
        if value.name:
            taken.add(value.name)
    for constant in constants:
        graph.initializers.add(constant)
    for number, node in enumerate(nodes):
        node.name = f"{node.op_type}_{number}"
