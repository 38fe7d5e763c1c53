"""The nodes by which a file checks its conditions, as read from a finished graph."""

from __future__ import annotations

import re

import onnx_ir as ir

from exporter.graph.checks import CHECK_PREFIX
from exporter.interface import Assumption
from exporter.origin import Origin


def requirements_of(model: ir.Model) -> list[Assumption]:
    found: dict[str, str] = {}
    for node in model.graph.all_nodes():
        if node.name and node.name.startswith(CHECK_PREFIX):
            found.setdefault(node.name.removeprefix(CHECK_PREFIX), Origin.of(node).source)
    return [Assumption(*entry) for entry in found.items()]


def unmet_requirement(error: str) -> str:
    """The condition, if this is the message of a run that such a node stopped."""
    match = re.search(rf"Name:'{CHECK_PREFIX}(.*?)' Status", error)
    return match[1] if match else ""
