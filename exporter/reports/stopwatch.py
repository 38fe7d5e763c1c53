"""How long each stage of some work took."""

from __future__ import annotations

import time
from collections.abc import Mapping


class Stopwatch:
    def __init__(self) -> None:
        self.stages: dict[str, float] = {}  # in seconds
        self._last = time.perf_counter()

    def finish(self, stage: str) -> None:
        """The time since the last call counts for this stage."""
        started, self._last = self._last, time.perf_counter()
        self.stages[stage] = self.stages.get(stage, 0) + self._last - started

    def include(self, stages: Mapping[str, float]) -> None:
        """Stages that were timed elsewhere since the last call."""
        for stage, seconds in stages.items():
            self.stages[stage] = self.stages.get(stage, 0) + seconds
            self._last += seconds


def describe_stages(stages: Mapping[str, float]) -> str:
    """As in "3.1 s: loading 2.0, validating 1.1"."""
    parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages.items() if seconds >= 0.05)
    return f"{sum(stages.values()):.1f} s" + (parts and f": {parts}")
