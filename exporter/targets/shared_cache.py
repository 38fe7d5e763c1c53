"""Finding the caches that a graph can update in place."""

from __future__ import annotations

import onnx_ir as ir

_PAST_INPUTS = {3: 1, 4: 2}  # of GroupQueryAttention, each with the output that extends it


def caches_updated_in_place(model: ir.Model) -> dict[str, str]:
    """For each input that GroupQueryAttention alone reads as its past, the output that may share its buffer.

    Nothing reads such an input's length, so the buffer may be longer than the tokens in it.
    """
    pairs = {}
    for past in model.graph.inputs:
        if len(past.uses()) != 1 or past.is_graph_output():
            continue
        ((node, index),) = past.uses()
        if node.op_type == "GroupQueryAttention" and _PAST_INPUTS.get(index, len(node.outputs)) < len(node.outputs):
            present = node.outputs[_PAST_INPUTS[index]]
            if present.is_graph_output() and not present.uses() and node.graph is model.graph:
                pairs[str(past.name)] = str(present.name)
    return pairs
