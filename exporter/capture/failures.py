"""A failed trace as a short message, with the user's line and the usual remedy."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable

from exporter.capture.signals import Refusal
from exporter.capture.sources import source_of
from exporter.errors import CaptureError

_LONGEST_CAUSE = 400
_KNOWN = {
    r"\.numpy\(\)|data pointer|data_ptr": (
        "A tensor's memory is handed to code outside PyTorch, which cannot be traced.",
        "Use torch's own ops here, or wrap the code with torch.library.custom_op and give it a translation.",
    ),
    r"shape or strides of an input": ("", "Use the form of the op without the underscore."),
    r"PackedParams": (
        "Its quantized modules keep their weights in opaque objects.",
        "Quantize it with torchao instead.",
    ),
    r"no fake impl|UnsupportedOperatorException": (
        "",
        "Tell PyTorch the shapes of this op's results with torch.library.register_fake.",
    ),
}


def explain(error: BaseException, graph_breaks: Iterable[str]) -> CaptureError:
    text = f"{type(error).__name__}: {error}"
    cause, remedy = next((known for pattern, known in _KNOWN.items() if re.search(pattern, text)), ("", ""))
    if isinstance(error, Refusal):
        cause, remedy = str(error), error.remedy or remedy
    remedy = remedy or "Check that the model runs on the example inputs, then try with fewer dynamic axes."
    lines = [f"cannot capture the model: {cause or _first_paragraph(error)}"]
    lines += [f"    at {source}"] if (source := _failing_source(error)) else []
    return CaptureError("\n".join([*lines, *graph_breaks, remedy]))


def summary_of(error: BaseException) -> str:
    source = _failing_source(error)
    return _first_paragraph(error) + (f" (at {source})" if source else "")


def _first_paragraph(error: BaseException) -> str:
    kind = "" if isinstance(error, Refusal) else f"{type(error).__name__}: "
    return " ".join(f"{kind}{error}".strip().split("\n\n")[0].split())[:_LONGEST_CAUSE]


def _failing_source(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return source_of(reversed(frames))
