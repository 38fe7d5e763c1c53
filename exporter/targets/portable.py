"""Standard ops that are right on both of ONNX Runtime's providers, and that other runtimes load."""

from exporter.passes.cuda_workarounds.rules import cuda_workarounds
from exporter.passes.fusion.rules import STANDARD_FUSIONS
from exporter.passes.legalize.body_sizes import count_on_host, read_sizes_in_body
from exporter.passes.ort_workarounds.symbolic_inference import help_symbolic_inference
from exporter.passes.target import GraphPass, Target

PORTABLE = Target(
    name="portable",
    kernels=[("cpu", "cuda"), ("cpu",)],
    fusions=STANDARD_FUSIONS,
    optimizations=[GraphPass("symbolic inference", help_symbolic_inference)],
    workarounds=cuda_workarounds,
    late_rules=[read_sizes_in_body, count_on_host],
)
