"""The rules of this package, in order."""

import onnx_ir as ir

from exporter.graph.rewriting import Rule
from exporter.passes.cuda_workarounds import kernels
from exporter.passes.cuda_workarounds.attention import ATTENTION_WORKAROUNDS
from exporter.passes.cuda_workarounds.ranks import rank_rules
from exporter.passes.cuda_workarounds.sorting import topk_by_keys


def cuda_workarounds(graph: ir.Graph) -> list[Rule]:
    return [
        *rank_rules(graph),
        *ATTENTION_WORKAROUNDS,
        topk_by_keys,
        kernels.reduce_keeping_axes,
        kernels.padded_triangle,
        kernels.batch_norm_of_rows,
        kernels.float8_through_float32,
        kernels.wrapping_cast,
        kernels.checked_positions,
    ]
