"""A guard in a graph: a Gather from a table of one element, whose index is out of range when a condition is false."""

from __future__ import annotations

import re

import onnx_ir as ir

from exporter.graph.constants import elements
from exporter.graph.origin import Origin
from exporter.interface.metadata import Assumption

GUARD_PREFIX = "requires "  # the node's name goes on with the condition, so ONNX Runtime's error quotes it
TOKEN = "onnx_ops.token"  # marks a graph output that only carries the results of guards, which are zeros


def is_named_as_guard(node: ir.Node | None) -> bool:
    return node is not None and (node.name or "").startswith(GUARD_PREFIX)


def is_guard(node: ir.Node) -> bool:
    """A guard whose condition is known to hold is an ordinary Gather."""
    if not is_named_as_guard(node):
        return False
    index = elements(node.inputs[1]) if node.op_type == "Gather" else None
    return index is None or bool(((index < -1) | (index > 0)).any())


def guards_of(model: ir.Model) -> list[Assumption]:
    found: dict[str, str] = {}
    for node in model.graph.all_nodes():
        if node.name and node.name.startswith(GUARD_PREFIX):
            found.setdefault(node.name.removeprefix(GUARD_PREFIX), Origin.of(node).source)
    return [Assumption(*entry) for entry in found.items()]


def failed_guard(error: str) -> str:
    """The condition, if this is the message of a run that such a node stopped."""
    match = re.search(rf"Name:'{GUARD_PREFIX}(.*?)' Status", error)
    return match[1] if match else ""
