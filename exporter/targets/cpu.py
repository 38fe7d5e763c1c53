"""ONNX Runtime's CPU provider, with its own ops."""

import onnx_ir as ir

from exporter.passes.fusion.biases import bias_as_sum
from exporter.passes.fusion.contrib_attention import fused_attention
from exporter.passes.fusion.contrib_layers import rotary_embedding
from exporter.passes.fusion.rules import STANDARD_FUSIONS
from exporter.passes.ort_workarounds.slow_fusions import residual_as_sum
from exporter.passes.ort_workarounds.special_values import branch_on_special_values, topk_without_nan
from exporter.passes.target import ONNX_RUNTIME_DOMAIN, Target

CPU = Target(
    name="cpu",
    kernels=[("cpu",)],
    provider="cpu",
    domains=frozenset({"", ONNX_RUNTIME_DOMAIN}),
    # Fusing GELU and the norms brings no steady gain over what ONNX Runtime does as it loads a file.
    fusions=[fused_attention.given(provider="cpu"), rotary_embedding, residual_as_sum, bias_as_sum, *STANDARD_FUSIONS],
    workarounds=lambda _: [branch_on_special_values, topk_without_nan],
    serving_dtypes=[ir.DataType.FLOAT, ir.DataType.FLOAT16],
    skips_padding=True,
    has_symmetric_ranges=False,
)
