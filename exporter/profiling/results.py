"""What a profile measures."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

from exporter.interface.metadata import Assumption

Grouping = Literal["module", "source", "operator"]


@dataclasses.dataclass(frozen=True)
class Latency:
    """In seconds. Half of the runs lie between the quartiles."""

    median: float
    lower_quartile: float
    upper_quartile: float
    runs: int

    @classmethod
    def of(cls, timings: Sequence[float]) -> Latency:
        lower, median, upper = statistics.quantiles(timings, n=4, method="inclusive")
        return cls(median, lower, upper, len(timings))


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one run of the model."""

    seconds: float = 0
    flops: int = 0
    bytes: int = 0  # read and written

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.seconds + other.seconds, self.flops + other.flops, self.bytes + other.bytes)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A node of the graph that ONNX Runtime runs, after its own optimizations."""

    operator: str
    nodes: tuple[str, ...]  # those of the file that it computes; none if ONNX Runtime added it
    module: str | None  # "" is the model's own `forward`; None if the file does not say
    source: str | None
    cost: Cost  # of an If or a Loop, without its bodies
    calls: int  # in one run; none in a branch that was not taken
    inputs: tuple[str, ...]  # as in "float32[1, 128]", at its first call
    outputs: tuple[str, ...]
    provider: str | None  # where it ran
    on_cuda: str | None  # where `placement` expects it: "cuda", "cpu", "shapes" or "nowhere"
    guard: str | None  # the condition that it checks


@dataclasses.dataclass(frozen=True)
class FileProfile:
    file: str
    provider: str
    inputs: Mapping[str, str]
    latency: Latency
    weight_bytes: int
    working_bytes: int  # the most that a run holds at once, beside the weights
    kernels: Sequence[Kernel]
    guards: Sequence[Assumption]

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.working_bytes

    @property
    def total(self) -> Cost:
        """The sum of the parts. They are timed apart from the latency, and are not scaled to it."""
        return sum((kernel.cost for kernel in self.kernels), Cost())

    @property
    def attributed(self) -> float:
        """The share of the parts' time whose module is known."""
        known = sum(kernel.cost.seconds for kernel in self.kernels if kernel.module is not None)
        return known / (self.total.seconds or 1)

    def by(self, grouping: Grouping) -> dict[str | None, Cost]:
        """The slowest first. A module's cost leaves out the modules within it."""
        costs = collections.defaultdict[str | None, Cost](Cost)
        for kernel in self.kernels:
            if kernel.calls:
                costs[getattr(kernel, grouping)] += kernel.cost
        return dict(sorted(costs.items(), key=lambda entry: -entry[1].seconds))
