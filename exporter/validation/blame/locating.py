"""Find the first step of a program whose value in an ONNX graph is not eager's."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch

from exporter.graph.origin import Origin
from exporter.validation.blame.matching import Haystack, first_lost
from exporter.validation.blame.probing import Probe, tensor_names
from exporter.validation.blame.steps import Steps
from exporter.validation.report import Check
from exporter.validation.tolerance.comparison import Tolerance

_ABSENT = "its result is nowhere in the graph"


@dataclasses.dataclass(frozen=True)
class Divergence:
    origin: Origin
    problem: str
    value: str = ""  # a value of the graph that shows it
    expected: torch.Tensor | None = None
    allowed: float = 0.0
    earlier: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)  # right values, in order


class Locator:
    def __init__(self, steps: Steps, probe: Probe, tolerance: Tolerance, *, is_optimized: bool) -> None:
        self._steps, self._probe, self._tolerance, self._is_optimized = steps, probe, tolerance, is_optimized
        values = ir.convenience.create_value_mapping(probe.model.graph, include_subgraphs=False)
        named = {step: step for step in steps.by_name if step in values and self._is_result_of(step, values[step])}
        outputs = dict(zip(steps.outputs, (str(value.name) for value in probe.model.graph.outputs), strict=False))
        held = {step: value for step, value in outputs.items() if step in steps.by_name} | named
        self._holders = {step: held[step] for step in steps.by_name if step in held}
        self._outputs = [step for step in self._holders if self._holders[step] in outputs.values()]
        self._is_ours = any(Origin.of(node).step for node in probe.model.graph)

    def first_divergence(self) -> Divergence | None:
        if not self._is_ours:
            return self._by_value()
        return self.first_named_divergence() or self._unseen_cause("output", list(self._holders.values()))

    def first_named_divergence(self) -> Divergence | None:
        return self._among(list(self._holders))

    def first_fused_divergence(self) -> Divergence | None:
        """Asking for a value keeps ONNX Runtime from fusing across it, so ask for as many as leave the fault in."""
        if not self._is_ours:
            return None
        steps = list(self._holders)

        def hiding(count: int) -> Divergence | None:
            return self._among([step for at, step in enumerate(steps) if at >= count or step in self._outputs])

        return hiding(0) or hiding(bisect.bisect(range(len(steps)), False, key=lambda count: bool(hiding(count))))

    def _among(self, steps: Sequence[str]) -> Divergence | None:
        computed, error = self._probe.compute_until_error([self._holders[step] for step in steps])
        actual = {step: computed[self._holders[step]] for step in steps if self._holders[step] in computed}
        check = self._steps.first_divergence(actual, self._tolerance)
        if check is None and error:
            check = Check(steps[len(actual)], problem=error)
        if check is None:
            return None
        step = check.name
        earlier = {self._holders[name]: actual[name] for name in steps[: steps.index(step)]}
        expected = self._steps.values([step]).get(step)
        found = Divergence(
            self._steps.origin(step), check.problem, self._holders[step], expected, check.tolerance, earlier
        )
        cause = self._unseen_cause(step, [found.value])
        return dataclasses.replace(found, origin=cause.origin, problem=cause.problem) if cause else found

    def _unseen_cause(self, reader: str, targets: Sequence[str]) -> Divergence | None:
        """A fault behind a step that no named value shows: a write that a view misses, or an op left out."""
        writes = self._steps.writes_read_by(reader)
        unnamed = [] if self._is_optimized else self._steps.between(self._holders, reader)
        suspects = {step: step for step in unnamed if not self._steps.by_name[step].result.dtype.is_complex} | writes
        if not suspects:
            return None
        expected, graph = self._steps.values(suspects), self._probe.cut(targets, {})[0].graph
        sizes = {tensor.numel() for tensor in expected.values()}
        weights = [
            name
            for name, weight in graph.initializers.items()
            if weight.const_value and weight.const_value.size in sizes
        ]
        computed, _ = self._probe.compute_until_error(weights + tensor_names(graph))
        haystack = Haystack([*computed.values(), *self._probe.feeds.values()])
        for name, step in suspects.items():
            if name in expected and expected[name] not in haystack:
                return Divergence(self._steps.origin(step), "a view misses this write" if name in writes else _ABSENT)
        return None

    def _by_value(self) -> Divergence | None:
        computed, _ = self._probe.compute_until_error(tensor_names(self._probe.model.graph))
        haystack = Haystack([*computed.values(), *self._probe.feeds.values()])
        step = first_lost(self._steps, haystack)
        return Divergence(self._steps.origin(step), _ABSENT) if step else None

    def _is_result_of(self, step: str, value: ir.Value) -> bool:
        node, origin = value.producer(), self._steps.origin(step)
        return node is not None and Origin.of(node).step.partition(".")[0] == origin.step
