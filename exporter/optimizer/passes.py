"""The order of the passes."""

import onnx_ir as ir

from exporter.optimizer.batch_norm import fold_batch_norms
from exporter.optimizer.cleanup import remove_dead_nodes
from exporter.optimizer.naming import register_constants
from exporter.optimizer.simplification import simplify


def optimize(model: ir.Model) -> None:
    graph = model.graph
    simplify(graph)
    remove_dead_nodes(graph)
    simplify(graph)  # with its repeats merged, a weight may now have one reader, and so can be folded
    fold_batch_norms(graph)
    remove_dead_nodes(graph)
    register_constants(graph)
