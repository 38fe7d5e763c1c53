"""Taking the user's source lines and file names out of a finished model."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from exporter.graph.origin import Origin
from exporter.interface.metadata import Assumption, Interface


def remove_source_metadata(model: ir.Model) -> None:
    """The names of ops, modules and weights stay, and with them what placement and blame need."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    for node in (node for graph in graphs for node in graph.all_nodes()):
        origin = dataclasses.replace(Origin.of(node), source="")
        node.metadata_props.clear()  # onnxscript notes the source of a custom translation under keys of its own
        node.metadata_props.update(origin.as_metadata())
        node.doc_string = None
    interface = Interface.of(model)
    assumptions = tuple(Assumption(assumption.condition) for assumption in interface.assumptions)
    dataclasses.replace(interface, assumptions=assumptions).store_in(model)
