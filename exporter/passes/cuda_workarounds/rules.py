"""The rules of this package, in order."""

import onnx_ir as ir

from exporter.graph.rewriting import Rule
from exporter.passes.cuda_workarounds.attention import ATTENTION_WORKAROUNDS
from exporter.passes.cuda_workarounds.kernels import (
    checked_positions,
    float8_through_float32,
    padded_triangle,
    reduce_keeping_axes,
    wrapping_cast,
)
from exporter.passes.cuda_workarounds.ranks import rank_rules
from exporter.passes.cuda_workarounds.sorting import topk_by_keys


def cuda_workarounds(graph: ir.Graph) -> list[Rule]:
    return [
        *rank_rules(graph),
        *ATTENTION_WORKAROUNDS,
        topk_by_keys,
        reduce_keeping_axes,
        padded_triangle,
        float8_through_float32,
        wrapping_cast,
        checked_positions,
    ]
