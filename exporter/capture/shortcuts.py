"""Tests in libraries that a file does without: those that pick a quicker way to the same values, and some checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from exporter.capture.symbolic import unwrapped
from exporter.program.expressions import Expr
from exporter.program.symbols import same, simplified


def _many_queries(condition: Expr, variables: Mapping[str, Any]) -> bool | None:
    """With one query the causal mask is skipped. It would hide keys only if there were more of those."""
    queries, keys = (simplified(unwrapped(variables[name].shape[2])) for name in ("query", "key"))
    is_moot = variables["attention_mask"] is not None or variables["is_causal"] is False
    return True if simplified(condition) is (queries > 1) and (is_moot or same(queries, keys)) else None


_ANSWERS: dict[tuple[str, str], Callable[[Expr, Mapping[str, Any]], bool | None]] = {
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): lambda *_: False,
    ("torchvision.ops.boxes", "batched_nms"): lambda *_: False,
    ("transformers.cache_utils", "get_seq_length"): lambda condition, _: False if condition.op == "zero" else None,
    ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"): _many_queries,
}


def shortcut_answer(condition: Expr, frame: FrameType) -> bool | None:
    answer = _ANSWERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
    return answer(condition, frame.f_locals) if answer else None


# Checks of a library's own that would cost a copy from the device.
_UNCHECKED = {("transformers.utils.import_utils", "torch_compilable_check")}


def is_unchecked(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__", ""), frame.f_code.co_name) in _UNCHECKED
