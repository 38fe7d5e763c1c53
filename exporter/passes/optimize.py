"""The order of the passes."""

import onnx_ir as ir

from exporter.graph.cleanup import remove_dead_nodes
from exporter.graph.editing import Rules, apply_rules
from exporter.graph.naming import register_constants
from exporter.passes.fusion import attention, layers, positions
from exporter.passes.fusion.batch_norm import fold_batch_norms
from exporter.passes.simplify.simplification import simplify

_RULES: Rules = {
    "Add": [positions.shifted_range, layers.rotation_with_signed_sine],
    "Cast": [attention.leaner_attention],
    "GatherND": [positions.columns_of_every_row],
    "MatMul": [attention.leaner_attention],
    "Mul": [attention.leaner_attention, layers.tanh_gelu, layers.divided_by_rms],
    "Reshape": [attention.leaner_attention, layers.constant_reshape],
}


def optimize(model: ir.Model, fusions: Rules | None = None) -> None:
    """`fusions` are a target's own rules, which come before the portable ones."""
    fusions = fusions or {}
    graph = model.graph
    simplify(graph)
    remove_dead_nodes(graph)
    apply_rules(model, {op: [*fusions.get(op, ()), *_RULES.get(op, ())] for op in {*fusions, *_RULES}})
    remove_dead_nodes(graph)
    simplify(graph)  # with its repeats merged, a weight may now have one reader, and so can be folded
    fold_batch_norms(graph)
    remove_dead_nodes(graph)
    register_constants(graph)
