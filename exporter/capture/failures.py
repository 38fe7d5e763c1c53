"""A failed trace as a short message, with the user's line and the usual remedy."""

from __future__ import annotations

import re
import traceback

from exporter.capture.sources import source_in_stack_trace, source_of
from exporter.errors import CaptureError

_LONGEST_CAUSE = 400
_ON_DATA = (
    "Python code depends on the values in a tensor, which a graph cannot follow.",
    "Use torch.where or torch.cond in place of the `if`, or state a bound on the value with torch._check.",
)
_KNOWN = {
    r"GuardOnDataDependent|DataDependentOutput|data-dependent": _ON_DATA,
    r"\.numpy\(\)|data pointer|data_ptr": (
        "A tensor's memory is handed to code outside PyTorch, which cannot be traced.",
        "Use torch's own ops here, or wrap the code with torch.library.custom_op and give it a translation.",
    ),
    r"shape or strides of an input": ("", "Use the form of the op without the underscore."),
    r"fake tensor in the exported program constant": (
        "A tensor is made where the trace cannot see it, as one that autograd saves inside an op can be.",
        "For a derivative, use torch.func.grad.",
    ),
    r"PackedParams": (
        "Its quantized modules keep their weights in opaque objects.",
        "Quantize it with torchao instead.",
    ),
    r"no fake impl|UnsupportedOperatorException": (
        "",
        "Tell PyTorch the shapes of this op's results with torch.library.register_fake.",
    ),
}


def explain(error: Exception) -> CaptureError:
    text = f"{type(error).__name__}: {error}"
    cause, remedy = next((known for pattern, known in _KNOWN.items() if re.search(pattern, text)), ("", ""))
    cause = cause or " ".join(text.strip().split("\n\n")[0].split())[:_LONGEST_CAUSE]
    remedy = remedy or "Check that the model runs on the example inputs, then try with fewer dynamic axes."
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    source = source_in_stack_trace(str(error).partition("from user code")[2]) or source_of(reversed(frames))
    return CaptureError(f"cannot capture the model: {cause}" + (f"\n    at {source}" if source else "") + f"\n{remedy}")
