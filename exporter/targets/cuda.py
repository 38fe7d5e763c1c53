"""ONNX Runtime's CUDA provider, with its own ops. A node without a kernel there falls back to the CPU."""

import onnx_ir as ir

from exporter.passes.cuda_workarounds.kernels import unfused_attention_bias
from exporter.passes.cuda_workarounds.rules import cuda_workarounds
from exporter.passes.fusion.contrib_attention import fused_attention
from exporter.passes.fusion.contrib_layers import biased_gelu, rotary_embedding, skip_layer_norm, skip_rms_norm
from exporter.passes.fusion.rules import STANDARD_FUSIONS
from exporter.passes.legalize.body_sizes import count_on_host, read_sizes_in_body
from exporter.passes.legalize.cuda_decompositions import CUDA_DECOMPOSITIONS
from exporter.passes.legalize.device_sizes import make_sizes_on_device
from exporter.passes.target import ONNX_RUNTIME_DOMAIN, GraphPass, Target

CUDA = Target(
    name="cuda",
    kernels=[("cuda",), ("cpu",)],
    provider="cuda",
    domains=frozenset({"", ONNX_RUNTIME_DOMAIN}),
    later_opset=22,  # it has bfloat16 convolutions and more, but loses MaxPool and others
    fusions=[
        fused_attention.given(provider="cuda"),
        rotary_embedding,
        biased_gelu,
        skip_layer_norm,
        skip_rms_norm,
        *STANDARD_FUSIONS,
    ],
    fusions_before_narrowing=[fused_attention.given(provider="cuda", narrowed=True)],
    # A portable file keeps the Add of its attention's bias, which other runtimes look for.
    workarounds=lambda graph: [*cuda_workarounds(graph), unfused_attention_bias],
    decompositions=CUDA_DECOMPOSITIONS,
    late_rules=[read_sizes_in_body, count_on_host],
    final_passes=[GraphPass("sizes on the device", make_sizes_on_device)],
    serving_dtypes=[ir.DataType.FLOAT16, ir.DataType.BFLOAT16],
    has_integer_products=False,
)
