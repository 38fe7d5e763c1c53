"""The fusions of each target."""

import functools

from exporter.graph.editing import Rules
from exporter.passes.fusion.attention import LAST_OPS
from exporter.passes.fusion.contrib_attention import fused_attention
from exporter.passes.fusion.contrib_layers import biased_gelu, rotary_embedding, skip_layer_norm, skip_rms_norm
from onnx_ops.kernels.registry import Provider


def _with_attention(provider: Provider, others: Rules) -> Rules:
    attention = functools.partial(fused_attention, provider=provider)
    return {**others, **{op: [attention, *others.get(op, ())] for op in LAST_OPS}}


FUSIONS: dict[str, Rules] = {
    "portable": {},
    # On the CPU, fusing GELU and the norms brings no steady gain over what ONNX Runtime does as it loads a file.
    "cpu": _with_attention("cpu", {"Add": [rotary_embedding]}),
    "cuda": _with_attention(
        "cuda",
        {
            "Add": [rotary_embedding],
            "Gelu": [biased_gelu],
            "LayerNormalization": [skip_layer_norm],
            "Mul": [skip_rms_norm],
        },
    ),
}
