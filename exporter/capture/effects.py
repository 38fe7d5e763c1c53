"""Stopping a side that eager may not take before it does what cannot be undone, such as writing a file."""

from __future__ import annotations

from types import FrameType

from exporter.capture.tracer import Tracer
from exporter.isolation.code_usage import is_models
from exporter.isolation.outside import acts_outside, native_acts_outside
from exporter.isolation.running_code import Watcher

_RELAYS = ("pathlib", "os", "numpy")  # they act for their caller, where `logging` acts for itself


class Effects(Watcher):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def ran(self, frame: FrameType) -> None:
        if acts_outside(frame):
            self._stop(frame.f_code.co_name, frame.f_back)

    def called(self, owner: object, method: str, caller: FrameType) -> None:
        if native_acts_outside(owner, method):
            self._stop(method, caller)

    def _stop(self, name: str, caller: FrameType | None) -> None:
        tracer = self._tracer
        while caller is not None and str(caller.f_globals.get("__name__")).partition(".")[0] in _RELAYS:
            caller = caller.f_back
        if caller is None or not is_models(caller.f_code):
            return
        if tracer.is_lost:
            tracer.retrace()
        is_in_a_side = len(tracer.open_blocks) - 1 > tracer.loops
        if is_in_a_side:
            tracer.give_up_block(f"it calls `{name}`, which cannot be undone")
