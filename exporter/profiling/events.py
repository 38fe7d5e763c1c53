"""Reading what ONNX Runtime's profiler wrote: for each run, the tree of its calls."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_KERNEL, _GRAPH, _RUN = "_kernel_time", "SequentialExecutor::Execute", "model_run"


@dataclasses.dataclass(frozen=True, slots=True)
class Call:
    node: str
    seconds: float  # without its bodies
    details: dict[str, Any]
    bodies: list[list[Call]]  # one for each branch or iteration that it ran

    def within(self) -> Iterator[Call]:
        """In the order in which they ended."""
        for body in self.bodies:
            for call in body:
                yield from call.within()
        yield self


def read_runs(path: Path) -> Iterator[list[Call]]:
    """The calls of the main graph, for each run that the profiler had room for.

    An event is written as it ends, so those within it come before it.
    """
    calls: list[tuple[int, Call]] = []  # with when they started
    graphs: list[tuple[int, int, list[Call]]] = []  # likewise, and with how long they took
    for event in _events(path):
        name, start, duration = event["name"], event["ts"], event["dur"]
        if name.endswith(_KERNEL):
            bodies = []
            while graphs and graphs[-1][0] >= start:
                _, inner, body = graphs.pop()
                bodies.append(body)
                duration -= inner
            call = Call(name.removesuffix(_KERNEL), max(duration, 0) / 1e6, event["args"], bodies[::-1])
            calls.append((start, call))
        elif name == _GRAPH:
            body = []
            while calls and calls[-1][0] >= start:
                body.append(calls.pop()[1])
            graphs.append((start, duration, body[::-1]))
        elif name == _RUN:
            yield graphs.pop()[-1] if graphs else []


def _events(path: Path) -> Iterator[dict[str, Any]]:
    """The file is a JSON list with an event on each line, and may be far larger than what is kept of it."""
    with path.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if line.startswith("{"):
                yield json.loads(line.rstrip().rstrip(","))


def working_bytes(first_run: list[Call]) -> int:
    """The most that the run held at once, by its allocators' counts. Later runs reserve one block for everything."""
    starts: dict[str, tuple[int, int]] = {}
    peaks: dict[str, int] = {}
    for details in (inner.details for call in first_run for inner in call.within()):
        if "mem_bytes_in_use" in details:
            provider, in_use, peak = (
                details["provider"],
                *map(int, (details["mem_bytes_in_use"], details["mem_in_use_peak"])),
            )
            at_start, earlier_peak = starts.setdefault(provider, (in_use - int(details["mem_in_use_delta"]), peak))
            held = (peak if peak > earlier_peak else in_use) - at_start  # the peak may be one of loading
            peaks[provider] = max(held, peaks.get(provider, 0))
    return sum(peaks.values())
