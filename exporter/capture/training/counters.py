"""Python numbers that a training step changes. A file would keep one value of each for good."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import FrameType

import torch

from exporter.capture.names import trained_outside
from exporter.capture.sources import describe
from exporter.errors import CaptureError
from exporter.isolation.line_tracing import lines_traced
from exporter.isolation.snapshot import Snapshot
from exporter.isolation.variables import Variables, changed_numbers, is_library

_REMEDY = (
    "A file cannot change a Python number. Keep a count in a buffer. For a schedule, give the optimizer "
    "lr=torch.tensor(...), and either update that tensor in the step or set it in the file's state between calls."
)


class Counters:
    def __init__(self, function: Callable[..., object], root: torch.nn.Module) -> None:
        self._snapshot, self._variables = Snapshot(root, trained_outside(root)), Variables(function, root)
        self._line = ""

    def changed(self) -> list[str]:
        """A module's mode is a setting. A new integer may have been counted up from a default."""
        assignments = [made for made in self._snapshot.assignments() if made.name.rpartition(".")[2] != "training"]
        new = [f"{name!r} to {after}" for name, before, after in assignments if before is None and type(after) is int]
        return [*changed_numbers(assignments), *new, *self._variables.changed_numbers()]

    def refusal(self) -> CaptureError:
        where = f"\n    at {self._line}" if self._line else ""
        return CaptureError(f"the training step changes {self.changed()[0]} in Python{where}\n{_REMEDY}")

    def finding_line(self) -> contextlib.AbstractContextManager[None]:
        """Looks after each line of the user's code, which slows the block."""
        running: dict[FrameType, int] = {}

        def follows(frame: FrameType) -> bool:
            module = frame.f_globals.get("__name__", "")
            is_skipped = is_library(module) or module.partition(".")[0] in ("onnx_ops", "sympy", "transformers")
            return not (is_skipped or self._line or self.changed())

        def look(frame: FrameType, _: str) -> None:
            if frame in running and not self._line and self.changed():
                self._line = describe(frame.f_code.co_filename, running[frame])
            running[frame] = frame.f_lineno

        return lines_traced(follows, look)
