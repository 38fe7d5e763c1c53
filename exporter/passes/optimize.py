"""The order of the passes."""

from collections.abc import Sequence

import onnx_ir as ir

from exporter.graph.naming import register_constants
from exporter.graph.rewriting import Rule, apply_rules
from exporter.passes.fusion.batch_norm import fold_batch_norm
from exporter.passes.simplify.common_subexpressions import merge_repeat
from exporter.passes.simplify.constant_folding import fold_constants
from exporter.passes.simplify.peephole import PEEPHOLES

SIMPLIFICATIONS = [*PEEPHOLES, fold_constants, merge_repeat]


def optimize(model: ir.Model, fusions: Sequence[Rule]) -> None:
    apply_rules(model, SIMPLIFICATIONS)
    apply_rules(model, fusions)
    # With its repeats merged, a weight may now have one reader, and so can be folded.
    apply_rules(model, [fold_batch_norm, *SIMPLIFICATIONS])
    register_constants(model.graph)
