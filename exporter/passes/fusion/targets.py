"""The fusions of each target. Of two rules for one node, the earlier is tried first."""

from collections.abc import Sequence

from exporter.graph.rewriting import Rule
from exporter.passes.fusion.attention import leaner_attention
from exporter.passes.fusion.contrib_attention import fused_attention
from exporter.passes.fusion.contrib_layers import biased_gelu, rotary_embedding, skip_layer_norm, skip_rms_norm
from exporter.passes.fusion.layers import constant_reshape, divided_by_rms, rotation_with_signed_sine, tanh_gelu
from exporter.passes.fusion.positions import columns_of_every_row, shifted_range
from exporter.passes.ort_workarounds.slow_fusions import residual_as_sum

_IN_STANDARD_OPS = [
    leaner_attention,
    shifted_range,
    rotation_with_signed_sine,
    columns_of_every_row,
    tanh_gelu,
    divided_by_rms,
    constant_reshape,
]

FUSIONS: dict[str, Sequence[Rule]] = {
    "portable": _IN_STANDARD_OPS,
    # On the CPU, fusing GELU and the norms brings no steady gain over what ONNX Runtime does as it loads a file.
    "cpu": [fused_attention.given(provider="cpu"), rotary_embedding, residual_as_sum, *_IN_STANDARD_OPS],
    "cuda": [
        fused_attention.given(provider="cuda"),
        rotary_embedding,
        biased_gelu,
        skip_layer_norm,
        skip_rms_norm,
        *_IN_STANDARD_OPS,
    ],
}
