"""Making a graph's constants its initializers, and every name in it unique."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import onnx_ir as ir

from exporter.graph.cleanup import subgraphs_of
from exporter.graph.guards import GUARD_PREFIX


def register_constants(graph: ir.Graph) -> None:
    """The initializers become just the constants that are read, and the defaults of inputs."""
    nodes = list(graph.all_nodes())
    bodies = [body for node in nodes for body in subgraphs_of(node)]
    read = dict.fromkeys([*graph.inputs, *(value for node in nodes for value in node.inputs), *graph.outputs])
    sources = (value for value in read if value is not None and value.producer() is None)
    constants = [value for value in sources if value.const_value is not None]
    for owner in (graph, *bodies):
        owner.initializers.clear()
    formals = (value for body in bodies for value in body.inputs)
    results = (value for node in nodes for value in node.outputs)
    _name_values(dict.fromkeys([*graph.inputs, *graph.outputs, *constants, *formals, *results]))
    _name_nodes(nodes)
    for constant in constants:
        graph.initializers.add(constant)


def _name_values(values: Iterable[ir.Value]) -> None:
    """Of two with one name, the first keeps it. An empty name marks an output that is left out."""
    taken: set[str] = set()
    for value in values:
        name = value.name
        if name in taken or name is None:
            candidates = (f"{value.name or 'v'}_{number}" for number in itertools.count(len(taken)))
            value.name = name = next(candidate for candidate in candidates if candidate not in taken)
        if name:
            taken.add(name)


def _name_nodes(nodes: Iterable[ir.Node]) -> None:
    """A guard keeps its name, but ONNX Runtime refuses a graph in which two nodes have the same."""
    guards: set[tuple[ir.Graph | None, str]] = set()
    for number, node in enumerate(nodes):
        if not (name := node.name or "").startswith(GUARD_PREFIX):
            node.name = f"{node.op_type}_{number}"
        elif (node.graph, name) in guards:
            node.name = f"{name} ({number})"
        else:
            guards.add((node.graph, name))
