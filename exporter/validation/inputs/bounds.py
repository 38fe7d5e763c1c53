"""How large an integer input may be: the shortest axis that the graph indexes with it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from exporter.graph.matching import attribute, dims_of

# These give the elements of their first input, or some of them.
_MOVING = {
    "Cast",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
_INDEXING = {"Gather", "GatherElements", "ScatterElements"}


def index_bounds(graph: ir.Graph) -> dict[str, int]:
    """The greatest valid value of each input that is an index into an axis of fixed size."""
    lengths = {str(value.name): min(_indexed_lengths(value), default=0) for value in graph.inputs}
    return {name: length - 1 for name, length in lengths.items() if length}


def _indexed_lengths(indices: ir.Value) -> Iterator[int]:
    for node, position in indices.uses():
        if position == 1 and node.op_type in _INDEXING:
            dims = dims_of(node.inputs[0])
            if dims and isinstance(length := dims[attribute(node, "axis", 0)], int):
                yield length
        elif node.op_type == "Concat" or (position == 0 and node.op_type in _MOVING):
            for moved in node.outputs:
                yield from _indexed_lengths(moved)
