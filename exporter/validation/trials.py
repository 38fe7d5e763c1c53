"""The inputs that a file is tried on, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from exporter.errors import ProviderError
from exporter.runtime.conditions import broken
from exporter.runtime.runner import Runner
from exporter.runtime.signature import listed
from exporter.validation.comparison import Tolerance
from exporter.validation.eager import Eager
from exporter.validation.inputs import Inputs
from exporter.validation.reference import Reference
from exporter.validation.report import Trial, ValidationReport
from exporter.validation.sizes import DynamicAxes, Sizes

_PAST_A_TABLE = "out of data bounds"  # in the error of ONNX Runtime's Gather
_CAVEATS = {
    "random": "random, so checked for shape and dtype alone",
    "uninitialised": "not checked where they hold uninitialised memory",
    "unstable": "checked loosely, since rounding or a tie moves them far in eager PyTorch too",
    "all NaN": "NaN throughout in eager PyTorch too, which proves little",
    "absent": "updated in place by the model, and not an output of the file",
}


class Trials:
    """The example, then other sizes, up to the first mismatch."""

    def __init__(self, eager: Eager, start: Callable[..., Runner], example: Inputs, tolerance: Tolerance) -> None:
        self.eager, self.runner, self.example, self._start = eager, start(), example, start
        self.runner.signature.checked(example.feeds())
        self.done: list[Trial] = []
        self._pattern = example  # what inputs of other sizes are made from
        self._refused: list[Sizes] = []
        self._limits: list[str] = []
        shapes = {name: tensor.shape for name, tensor in example.tensors.items()}
        self._axes = DynamicAxes(eager.interface, self.runner.signature, shapes)
        self.latest = Reference(eager, example, eager.run_example(example), tolerance)

    def run(self) -> ValidationReport:
        provider, first = self.runner.provider, self.latest
        if all(self._passes(*case) for case in self._cases()) and self._passes_unfused(first):
            return ValidationReport("passed", provider, tuple(self.done), len(self._refused), self._notes())
        return ValidationReport("failed", provider, tuple(self.done), len(self._refused))

    def _passes(self, sizes: Sizes, reference: Reference) -> bool:
        self.latest = reference
        unmet = broken(self.eager.interface.assumptions, sizes)
        breaks = tuple(" at ".join(filter(None, (one.condition, one.source))) for one in unmet)
        trial = Trial(sizes, tuple(reference.check(self.runner)), not self.done, breaks)
        if self.done and unmet and any(_PAST_A_TABLE in check.problem for check in trial.failures):
            # Eager grows a table of positions on demand. The file's has an end, and says so at that size.
            self._refused.append(sizes)
            self._limits += [one.condition for one in unmet]
            return True
        self.done.append(trial)
        return not trial.failures

    def _passes_unfused(self, example: Reference) -> bool:
        """A fusion can hide a fault, as when it ignores a wrong axis; another provider would then show it."""
        del self.runner  # so that one session holds the weights at a time
        try:
            self.runner = self._start(graph_optimizations=False)
        except ProviderError:  # it loads only once a node without a kernel is fused or folded
            return True
        trial = Trial(self._axes.example, tuple(example.check(self.runner)), is_example=True, graph_optimizations=False)
        if trial.failures:
            self.latest = example
            self.done.append(trial)
        return not trial.failures

    def _cases(self) -> Iterator[tuple[Sizes, Reference]]:
        yield self._axes.example, self.latest
        goals = self._axes.goals(self.latest.outcome.largest_result)
        if (randomized := self.example.randomized()) and (reference := self._accepted(randomized)):
            self._pattern = randomized
            yield self._axes.example, reference
        for goal in goals:
            yield from self._first_accepted(goal)
        for name in self._axes.example:
            if name in self._unvaried():
                yield from self._first_accepted(self._axes.alone(name))

    def _first_accepted(self, candidates: Sequence[Sizes]) -> Iterator[tuple[Sizes, Reference]]:
        for sizes in candidates:
            shapes = self._axes.shapes_at(sizes)
            if shapes is None or sizes == self._axes.example or sizes in self._refused:
                continue
            if any(trial.sizes == sizes for trial in self.done):
                return
            for cautious in (False, True):
                if reference := self._accepted(self._pattern.resized(shapes, cautious)):
                    yield sizes, reference
                    return
            self._refused.append(sizes)

    def _accepted(self, inputs: Inputs) -> Reference | None:
        try:
            return Reference(self.eager, inputs, self.eager.run(inputs), self.latest.tolerance)
        except Exception:  # whatever the model raises, these inputs are not valid for it
            return None

    def _unvaried(self) -> list[str]:
        example = self._axes.example
        return [name for name in example if all(trial.sizes[name] == example[name] for trial in self.done)]

    def _notes(self) -> tuple[str, ...]:
        checks = [check for trial in self.done for check in trial.checks]
        names = {basis: dict.fromkeys(check.name for check in checks if check.basis == basis) for basis in _CAVEATS}
        notes = [f"{listed(names[basis], 3)}: {caveat}" for basis, caveat in _CAVEATS.items() if names[basis]]
        if unvaried := self._unvaried():
            notes.append(f"found no other size of {listed(unvaried, 3)} that eager PyTorch accepts")
        if self._limits:
            notes.append(f"the file runs only while {listed(dict.fromkeys(self._limits), 3)}; eager PyTorch goes on")
        tried = [*self._refused, *(trial.sizes for trial in self.done)]
        tested = {one for sizes in tried for one in broken(self.eager.interface.assumptions, sizes)}
        if untested := [one.condition for one in self._axes.breakable() if one not in tested]:
            notes.append(f"the capture assumed {listed(untested, 3)}, and no size beyond that was tried")
        return tuple(notes)
