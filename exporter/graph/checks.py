"""Run-time checks: a Gather from a table of one element, whose index is out of range when a condition is false."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.constants import elements

CHECK_PREFIX = "requires "  # the node's name goes on with the condition, so ONNX Runtime's error quotes it


def is_check(node: ir.Node) -> bool:
    """A check whose condition is known to hold is an ordinary Gather."""
    if not (node.name or "").startswith(CHECK_PREFIX):
        return False
    index = elements(node.inputs[1]) if node.op_type == "Gather" else None
    return index is None or bool(((index < -1) | (index > 0)).any())
