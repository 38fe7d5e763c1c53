"""Watching the lines of Python that this thread runs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import TraceFunction


@contextlib.contextmanager
def lines_traced(follows: Callable[[FrameType], bool], on_event: Callable[[FrameType, str], None]) -> Iterator[None]:
    """Reports each "line", "return" and "exception" of the calls that `follows` picks as they start.

    It slows the block, and a debugger or a coverage tool sees none of the block's calls.
    """

    def trace(frame: FrameType, event: str, _: object) -> TraceFunction | None:
        if event == "call":
            return trace if follows(frame) else None
        on_event(frame, event)
        return trace

    outer = sys.gettrace()
    try:
        sys.settrace(trace)
        yield
    finally:
        sys.settrace(outer)
