"""The pass that skips padding, wherever no output depends on it."""

from __future__ import annotations

import onnx_ir as ir

from exporter.graph.rewriting import apply_rules
from exporter.passes.skipping.axes import name_merged_axis
from exporter.passes.skipping.broadcasts import unrepeated
from exporter.passes.skipping.packing import pack_tokens
from exporter.passes.skipping.plan import Plan
from exporter.passes.skipping.tokens import Encoder, TokenDemands

SEQUENCES_SINCE = 13  # the opset in which a Loop can carry a sequence
FEWEST_WEIGHTS = 1 << 18  # for a smaller model, finding the padding costs too large a share of a short call


def tidy_axes(model: ir.Model) -> None:
    """Before pruning, which would hide that a mask is the same for every query."""
    if _has_softmax(model.graph):
        apply_rules(model, [unrepeated, name_merged_axis])


def _has_softmax(graph: ir.Graph) -> bool:
    return any(node.op_type == "Softmax" for node in graph)


def skip_padding(model: ir.Model) -> list[str]:
    """Returns a note for each output that stands in the way."""
    graph, notes = model.graph, []
    if not _has_softmax(graph):
        return []
    for rows, length in (encoder := Encoder(graph)).batches():
        tokens = TokenDemands(encoder, rows, length)
        notes += _outputs_in_the_way(tokens)
        if tokens.weight_count >= FEWEST_WEIGHTS and (plan := Plan.of(tokens)) is not None:
            pack_tokens(model, plan)
            encoder = Encoder(graph)
    return notes


def _outputs_in_the_way(tokens: TokenDemands) -> list[str]:
    encoder = tokens.encoder
    outputs = [value for value in encoder.graph.outputs if value in encoder.late and any(tokens.layouts_of(value))]
    if not outputs:
        return []
    without = TokenDemands(encoder, tokens.rows, tokens.length, outputs)
    if without.weight_count < max(FEWEST_WEIGHTS, 2 * tokens.weight_count) or Plan.of(without) is None:
        return []
    names = ", ".join(repr(value.name) for value in outputs)
    return [
        f"padding is computed, since it shows in {names}: to skip it, name only the other outputs in outputs=[...] "
        "(--outputs), or take zeros there with serving=True (--serving)"
    ]
