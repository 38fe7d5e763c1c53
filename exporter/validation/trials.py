"""The inputs that a file is tried on, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir
import torch

from exporter.errors import InvalidInputError, ProviderError, UnsupportedError
from exporter.graph.guards import failed_guard
from exporter.interface.metadata import UPDATED, Assumption, Interface
from exporter.isolation import interrupts
from exporter.isolation.cuda_state import release_reserved_memory
from exporter.runtime.conditions import broken
from exporter.runtime.devices import OutOfGpuMemoryError
from exporter.runtime.runner import Runner
from exporter.runtime.session import Source
from exporter.runtime.signature import listed
from exporter.validation import branches, notes
from exporter.validation.cases import Cases
from exporter.validation.eager import draws
from exporter.validation.eager.python_state import lines_that_draw
from exporter.validation.eager.running import Eager
from exporter.validation.forcing import Forcing, described
from exporter.validation.inputs.call import Inputs
from exporter.validation.inputs.sizes import LARGE_INPUT, Budget, DynamicAxes, Sizes
from exporter.validation.reference import Reference
from exporter.validation.report import THE_RUN, Trial, ValidationReport
from exporter.validation.tolerance.comparison import Tolerance
from exporter.validation.tolerance.floors import SAMPLE

_PAST_A_TABLE = "out of data bounds"  # in the error of ONNX Runtime's Gather
_OUT_OF_RANGE = re.compile(r"out of (data bounds|range)", re.IGNORECASE)
_MOST_STATE = 1 << 24  # elements
_NO_KERNEL = "Could not find an implementation"
_MOST_PROBES, _MOST_PROBES_IF_COSTLY = 200, 8  # runs of the file in search of a branch
_MOST_FORCED, _MOST_FORCED_IF_COSTLY = 13, 3  # runs with forced values, each of which needs a graph of its own


class Mismatch(Exception):
    """Ends the trials."""


@dataclasses.dataclass(frozen=True)
class File:
    """What is validated, and how it is run."""

    model: ir.Model
    source: Source  # where ONNX Runtime loads it from
    provider: str
    settled: Sequence[Assumption]  # conditions that no trial need break: the file checks them, or the user vouches


def _large_state(model: ir.Model, interface: Interface) -> set[str]:
    """The outputs to sample, if every experiment would otherwise keep gigabytes of state."""
    defaults = {port.name: model.graph.initializers[port.name] for port in interface.state if port.kind != "complex"}
    sizes = {name: default.const_value.size for name, default in defaults.items() if default.const_value is not None}
    is_large = sum(sizes.values()) > _MOST_STATE
    return {name + UPDATED for name, size in sizes.items() if is_large and size > SAMPLE}


def _elements(inputs: Inputs) -> int:
    return sum(tensor.numel() for tensor in inputs.tensors.values())


class Trials:
    """The example, the user's other inputs, then inputs of our own making, up to the first mismatch."""

    def __init__(self, eager: Eager, file: File, example: Inputs, tolerance: Tolerance) -> None:
        self.eager, self.example, self._file, self._tolerance = eager, example, file, tolerance
        input_elements = _elements(example)
        eager.sampled = _large_state(file.model, eager.interface)
        # Or eager's memory comes on top of what a session holds.
        self._arena = input_elements <= LARGE_INPUT and not eager.sampled
        release_reserved_memory()
        self.runner = Runner(file.source, file.provider, arena=self._arena)
        self.runner.signature.checked(example.feeds())
        self.done: list[Trial] = []
        self._passed_inputs: list[Inputs] = []
        self._changing_inputs: list[Inputs] = []  # those of them on which the model changes itself
        self._notes: list[str] = []
        self._limits: list[str] = []  # conditions beyond which the file raises, where eager goes on
        self._fast_path = ""
        self.can_be_blamed = True  # not if the trial that failed was more than one plain call
        self.latest = self._first = self._for_unfused = self._reference_at_example()
        self._budget = Budget(self._first.outcome.work, input_elements)
        self._axes = DynamicAxes(eager.interface, self.runner.signature, example.shapes, file.settled)
        self._cases = Cases(eager, example, self._axes, tolerance, file.model, self._budget.work)

    def run(self, more_inputs: Sequence[Inputs] = (), forcing: Forcing | None = None) -> ValidationReport:
        provider, refused = self.runner.provider, self._cases.refused
        try:
            self._try_given(more_inputs)
            self.eager.most_ops = 100 * self._first.outcome.work.ops + 20_000
            self._while_memory_lasts(self._try_invented, "other values and sizes")
            self._while_memory_lasts(lambda: self._try_other_branches(forcing), "other branches")
            self._while_memory_lasts(self._try_after_larger, "a call after a larger one")
            self._while_memory_lasts(self._try_unfused, "the graph without ONNX Runtime's optimizations")
        except Mismatch:
            return ValidationReport("failed", provider, tuple(self.done), len(refused), self._causes())
        return ValidationReport("passed", provider, tuple(self.done), len(refused), self._caveats())

    def start(self, source: Source, *, graph_optimizations: bool) -> Runner:
        """A session of this file, or of another model in its place, that draws as eager now does."""
        if self.eager.draws == "paired":
            source = draws.with_paired_draws(source if isinstance(source, ir.Model) else self._file.model)
        return Runner(source, self._file.provider, graph_optimizations=graph_optimizations, arena=self._arena)

    def _while_memory_lasts(self, stage: Callable[[], None], what: str) -> None:
        """The trials that have passed still stand."""
        try:
            stage()
        except (OutOfGpuMemoryError, torch.OutOfMemoryError):
            self._notes.append(f"the GPU's memory ran out while trying {what}")

    def _reference_at_example(self) -> Reference:
        eager = self.eager
        eager.draws = "free" if draws.has_random_ops(self._file.model) else "repeated"
        outcome = eager.run_example(self.example)
        changed = [] if eager.interface.results else outcome.changed_numbers  # our own files keep what matters
        lines = self._lines_that_draw(self.example) if outcome.may_have_drawn_in_python else []
        self._notes += notes.on_python_state(changed, lines)
        if self._notes and outcome.calls == 1:
            eager.calls_twice = True
            outcome = eager.run_example(self.example)
        return Reference(eager, self.example, outcome, self._tolerance)

    def _lines_that_draw(self, inputs: Inputs) -> list[str]:
        with lines_that_draw() as lines, contextlib.suppress(Exception):
            self.eager.run(inputs)
        return lines

    def _try_given(self, more_inputs: Sequence[Inputs]) -> None:
        sizes = self._axes.example
        self._conclude(self._trial(sizes, self._first, is_example=True), self._first)
        if self._can_pair_draws():
            self.eager.draws = "paired"
            del self.runner, self.done[-1]
            self.runner = self.start(self._file.source, graph_optimizations=True)
            self._first = self._for_unfused = self._given(self.example, "these arguments")
            self._conclude(self._trial(sizes, self._first, is_example=True), self._first)
        for place, inputs in enumerate(more_inputs):
            name = f"more_inputs[{place}]"
            try:
                self.runner.signature.checked(inputs.feeds())
            except InvalidInputError as error:
                raise InvalidInputError(f"{name} does not fit the file: {error}") from None
            reference = self._given(inputs, name)
            self._conclude(self._trial(self._axes.sizes_of(inputs.shapes), reference, name=name), reference)

    def _can_pair_draws(self) -> bool:
        outcome, is_ours = self._first.outcome, self.eager.interface.results is not None
        is_known = self.eager.draws == "free" and (is_ours or not outcome.any_draw_is_derived)
        return is_known and draws.can_be_paired(self._file.model, outcome.draws)

    def _given(self, inputs: Inputs, name: str) -> Reference:
        return Reference(self.eager, inputs, self.eager.run_example(inputs, name), self._tolerance)

    def _try_invented(self) -> None:
        if reference := self._cases.without_filler():
            self.latest = self._for_unfused = self._first = reference  # which frees the example's results
            if not self._try_first([(self._axes.example, reference)]):
                self._cases.pattern = self.example
                self.latest = self._for_unfused = self._first = self._given(self.example, "these arguments")
        del reference
        for goal in self._axes.goals(self._budget):
            self._try_sizes(goal)
        for name in self._axes.example:
            if name in self._unvaried():
                self._try_sizes(self._axes.alone(name, self._budget))

    def _try_sizes(self, candidates: Sequence[Sizes]) -> None:
        self._try_first(self._cases.at(candidates, [dict(trial.sizes) for trial in self.done]))

    def _try_first(self, cases: Iterable[tuple[Sizes, Reference]], name: str = "") -> bool:
        """Conclude the first case that the file does not turn away, and say whether there was one."""
        for sizes, reference in cases:
            trial = self._trial(sizes, reference, name=name)
            if limits := self._limits_met_by(trial):
                self._limits += limits
                self._cases.refused += [sizes] * (sizes != self._axes.example)
            else:
                self._conclude(trial, reference)
                return True
        return False

    def _limits_met_by(self, trial: Trial) -> list[str]:
        """Why the file raised, if it had every right to: inputs of our own making may be ones that nobody meant."""
        error = next((check.problem for check in trial.failures if check.name == THE_RUN), "")
        unmet = [assumption.condition for assumption in broken(self.eager.interface.assumptions, trial.sizes)]
        if condition := failed_guard(error):
            return [condition]
        if unmet and _PAST_A_TABLE in error:  # eager grows a table of positions on demand, and the file's has an end
            return unmet
        if trial.sizes == self._axes.example and _OUT_OF_RANGE.search(error):  # some of eager's ops wrap an index
            return ["indices are in range"]
        return self._axes.broken_relations(trial.sizes) if error else []

    def _try_other_branches(self, forcing: Forcing | None) -> None:
        unrun = self._hunt_for_sides() if branches.has_branches(self._file.model) else []
        forced = self._force_sides(forcing) if forcing and self.eager.draws == "repeated" else set()
        if unrun := [side for side in unrun if (side.where, side.truth) not in forced]:
            self._notes.append(f"never ran, so pass more_inputs that take it: {notes.some_of(map(str, unrun))}")

    def _force_sides(self, forcing: Forcing) -> set[tuple[str, bool]]:
        """Returns the sides that were compared, each as its source line and its truth."""
        compared: set[tuple[str, bool]] = set()
        most = 0 if self._budget.is_heavy else _MOST_FORCED_IF_COSTLY if self._budget.is_tight else _MOST_FORCED
        for forced in itertools.islice(forcing, most):
            with forcing.in_eager(forced) as exits:
                reference = self._cases.accepted(self.example)
            if not (reference and forcing.follows(forced, exits, reference.outcome.calls) and forced):
                continue
            with forcing.in_eager(forced), contextlib.suppress(ProviderError, UnsupportedError):
                checks = reference.check(self.start(forcing.model(forced), graph_optimizations=True))
                trial = Trial(self._axes.example, tuple(checks), name=described(forced))
                if all(check.name != THE_RUN for check in trial.failures):  # it may raise on a path that cannot be
                    self.done.append(trial)
                    compared |= forcing.sides_taken
            if self.done[-1].failures:
                self.can_be_blamed = False
                raise Mismatch
        return compared

    def _hunt_for_sides(self) -> list[branches.Side]:
        """Returns those that no input of our making takes."""
        counter = branches.BranchCounter(self._file.model, self._file.provider)

        def taken(inputs: Inputs) -> set[branches.Side]:
            interrupts.checkpoint()
            try:
                return counter.taken(self.runner.signature.checked(inputs.feeds()))
            except (ProviderError, InvalidInputError):
                return set()

        unrun = set(counter.sides).difference(*map(taken, self._passed_inputs))
        bases = [self._cases.pattern]  # it grows: a branch within a branch needs one change on top of another
        thresholds = branches.thresholds_of(side for side in counter.sides if side in unrun)
        candidates = (inputs for base in bases for inputs in self._variations(base, thresholds))
        for inputs in itertools.islice(candidates, _MOST_PROBES_IF_COSTLY if self._budget.is_tight else _MOST_PROBES):
            if not unrun:
                break
            if (found := taken(inputs) & unrun) and (reference := self._cases.accepted(inputs)):
                name = f"inputs made to take {min(found, key=lambda side: side.place)}"
                if self._try_first([(self._axes.sizes_of(inputs.shapes), reference)], name):
                    unrun -= found
                    bases.append(inputs)
        return [side for side in counter.sides if side in unrun]

    def _variations(self, base: Inputs, thresholds: list[float]) -> Iterator[Inputs]:
        shapes = filter(None, map(self._axes.shapes_at, self._axes.near(thresholds, self._budget)))
        resized = (base.resized(variation, cautious=False) for variation in shapes)
        pairs = itertools.zip_longest(branches.other_values(base, thresholds), resized)
        return filter(None, itertools.chain.from_iterable(pairs))

    def _try_after_larger(self) -> None:
        """The file computes a cache anew in each call, so eager must not show what a larger call has left in it."""
        eager, changing = self.eager, self._changing_inputs
        if not changing or eager.interface.state or eager.draws != "repeated":
            return
        larger = max(changing, key=_elements)
        smaller = [inputs for inputs in self._passed_inputs if _elements(inputs) < _elements(larger)]
        if smaller and (reference := self._cases.accepted(max(smaller, key=_elements), after=larger)):
            sizes = self._axes.sizes_of(reference.inputs.shapes)
            trial = self._trial(sizes, reference, name="a call that follows a larger one")
            if trial.failures:
                self.can_be_blamed = False
                self._notes.append("the model keeps something in Python that makes a result depend on earlier sizes")
            self._conclude(trial, reference)

    def _try_unfused(self) -> None:
        """A fusion can hide a fault, as when it ignores a wrong axis; another provider would then show it."""
        self.latest = reference = self._for_unfused
        del self.runner  # so that one session holds the weights at a time
        try:
            self.runner = self.start(self._file.source, graph_optimizations=False)
        except ProviderError as error:
            if _NO_KERNEL not in str(error):
                raise
            self._notes.append("not run without ONNX Runtime's optimizations, which remove a node that has no kernel")
            return
        sizes, is_example = self._axes.sizes_of(reference.inputs.shapes), reference.inputs is self.example
        trial = Trial(sizes, tuple(reference.check(self.runner)), is_example, graph_optimizations=False)
        if trial.failures:
            self._conclude(trial, reference)

    def _trial(self, sizes: Sizes, reference: Reference, *, is_example: bool = False, name: str = "") -> Trial:
        unmet = broken(self.eager.interface.assumptions, sizes)
        breaks = tuple(" at ".join(filter(None, (assumption.condition, assumption.source))) for assumption in unmet)
        return Trial(sizes, tuple(reference.check(self.runner)), is_example, breaks, name=name)

    def _conclude(self, trial: Trial, reference: Reference) -> None:
        self.latest = reference
        self.done.append(trial)
        if trial.failures:
            raise Mismatch
        self._passed_inputs.append(reference.inputs)
        if reference.outcome.calls > 1:
            self._changing_inputs.append(reference.inputs)
        if reference.outcome.saw_attention_layer and not self._fast_path:
            self._fast_path = notes.on_fast_path(self.eager, reference)
        if self._budget.is_heavy and reference.inputs.is_fewer_rows_of(self._for_unfused.inputs):
            self._for_unfused = reference

    def _unvaried(self) -> list[str]:
        example = self._axes.example
        return [name for name in example if all(trial.sizes.get(name) == example[name] for trial in self.done)]

    def _causes(self) -> tuple[str, ...]:
        """What is known about the model that would explain a mismatch."""
        causes, latest = list(self._notes), self.latest
        if not causes and not latest.is_repeatable():
            causes = notes.on_python_state([], self._lines_that_draw(latest.inputs))
            causes = causes or ["eager PyTorch gives other results on each call, from something in Python"]
        if self.eager.draws == "repeated" and latest.outcome.draws:
            causes.append("the model draws random numbers, and the file has no random op")
        return tuple(causes)

    def _caveats(self) -> tuple[str, ...]:
        found = [*notes.on_checks(self.done), *self._notes, *filter(None, [self._fast_path])]
        if sampled := self.eager.sampled:
            found.append(f"{len(sampled)} large tensors of state were compared at {SAMPLE} values each")
        if objects := self._first.outcome.objects:
            found.append(f"not compared, and not in the file: the model's result of type {listed(objects, 3)}")
        if unvaried := self._unvaried():
            within = " and that is small enough to try" if self._budget.is_heavy else ""
            found.append(f"found no other size of {listed(unvaried, 3)} that eager PyTorch accepts{within}")
        if self._limits:
            found.append(f"the file runs only while {listed(dict.fromkeys(self._limits), 3)}; eager PyTorch goes on")
        tried = [*self._cases.refused, *(trial.sizes for trial in self.done)]
        tested = {assumption for sizes in tried for assumption in broken(self.eager.interface.assumptions, sizes)}
        if untested := [assumption.condition for assumption in self._axes.breakable() if assumption not in tested]:
            found.append(f"the capture assumed {listed(untested, 3)}, and no size beyond that was tried")
        return tuple(found)
