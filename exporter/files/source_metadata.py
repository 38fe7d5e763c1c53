"""Keeping the user's text out of a file: source lines, comments, folders and string arguments.

The source lines move to `meta`, which is never saved, so the export's own reports still quote them.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from exporter.graph.origin import PREFIX, SOURCE, Origin
from exporter.interface.digests import without_texts
from exporter.interface.metadata import SOURCE_LINES, Assumption, Interface

_LOCATION = re.compile(r"([^/\\]+?:\d+)(?::|$)")


def remove_source_metadata(model: ir.Model, *, keep_locations: bool) -> None:
    """The names of ops, modules and weights stay, and with them what placement and blame need."""

    def cut(source: str) -> str:
        found = _LOCATION.search(source) if keep_locations else None
        return found[1] if found else ""

    for function in model.functions.values():
        _remove_foreign_notes(function)
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            _remove_foreign_notes(graph)
            for node in graph:
                _remove_foreign_notes(node)
                node.meta[SOURCE] = source = Origin.of(node).source
                node.metadata_props.pop(SOURCE, None)
                node.metadata_props.update(Origin(source=cut(source)).as_metadata())
    interface = Interface.of(model)
    model.graph.meta[SOURCE_LINES] = {assumed.condition: assumed.source for assumed in interface.assumptions}
    assumptions = tuple(Assumption(assumed.condition, cut(assumed.source)) for assumed in interface.assumptions)
    dataclasses.replace(without_texts(interface), assumptions=assumptions).store_in(model)


@dataclasses.dataclass(frozen=True)
class SourceText:
    """What a model in memory knows and its file does not."""

    of_nodes: Sequence[str | None]
    of_assumptions: Mapping[str, str]

    @classmethod
    def of(cls, model: ir.Model) -> SourceText:
        return cls([node.meta.get(SOURCE) for node in model.graph.all_nodes()], model.graph.meta.get(SOURCE_LINES, {}))

    def restore(self, model: ir.Model) -> None:
        """To the same model, as read from its file."""
        model.graph.meta[SOURCE_LINES] = self.of_assumptions
        for node, source in zip(model.graph.all_nodes(), self.of_nodes, strict=True):
            if source:
                node.meta[SOURCE] = source


def _remove_foreign_notes(holder: ir.Node | ir.Graph | ir.Function) -> None:
    """onnxscript keeps the source and the docstring of a custom translation there."""
    holder.doc_string = None
    for key in [key for key in holder.metadata_props if not key.startswith(PREFIX)]:
        del holder.metadata_props[key]
