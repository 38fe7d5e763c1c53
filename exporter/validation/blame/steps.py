"""What eager PyTorch computes at each step of a captured program."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.capturing import Captured
from exporter.graph.origin import Origin
from exporter.interface.metadata import Interface, Port
from exporter.interface.pytree import PyTree
from exporter.program.expressions import Expr
from exporter.program.interpreter import Interpreter
from exporter.program.statements import Block, If, Loop, Op, Statement, blocks_of, operands_of, variables_in, walk
from exporter.program.tensors import ListVariable, Variable
from exporter.validation.eager.ops import Arithmetic, as_written
from exporter.validation.eager.running import Eager, Outcome
from exporter.validation.inputs.call import Inputs
from exporter.validation.report import Check
from exporter.validation.tolerance.comparison import Comparison, Tolerance
from exporter.validation.tolerance.error_analysis import Experiment, Values, explain, rerun

OUTPUT = "output"
_ITERATIONS = " iterations"
_BYTES_OF_SUSPECTS = 1 << 25  # of the differing steps that share one search for innocent causes

Iterations = tuple[tuple[Expr, int], ...]  # the index of each enclosing Loop, and its value


@dataclasses.dataclass(frozen=True)
class Step:
    """One tensor that a statement gives, under the name that lowering gives its value."""

    statement: Statement
    result: Variable
    reads: Mapping[Variable, str | None]  # each operand, with the step that made it
    after: frozenset[str]  # the steps whose results or writes it needs

    @property
    def is_write(self) -> bool:
        return isinstance(self.statement, Op) and bool(self.statement.written)


class Steps:
    """`entered` has the side taken at some Ifs and an iteration of some Loops, whose statements are steps too."""

    def __init__(self, captured: Captured, inputs: Inputs, entered: Mapping[str, int] | None = None) -> None:
        self._captured, self._inputs, self._entered = captured, inputs, entered or {}
        self._makers: dict[Variable, str] = {}
        self._writers: dict[object, str] = {}  # the latest, by storage
        self.by_name: dict[str, Step] = {}
        self.iterations: dict[Statement, Iterations] = {}  # in which each statement counts
        self._add(captured.program.body, ())
        self._output = self._reading(variables_in(captured.program.body.outputs))

    @property
    def outputs(self) -> list[str | None]:
        """For each of the model's outputs, the step whose result it is."""
        results = self._captured.program.body.outputs[: len(self._captured.output_names)]
        written = self.writes_read_by(OUTPUT)
        makers = (self._makers.get(result) if isinstance(result, Variable) else None for result in results)
        return [None if f"{OUTPUT}:{maker}" in written else maker for maker in makers]

    @functools.cached_property
    def fed_by_inputs(self) -> set[str]:
        """The steps that depend on the elements of an input."""
        inputs, fed = set(variables_in(list(self._captured.program.inputs))), set[str]()
        for name, step in self.by_name.items():
            if not inputs.isdisjoint(step.reads) or not fed.isdisjoint(step.after):
                fed.add(name)
        return fed

    @functools.cached_property
    def used(self) -> set[str]:
        return set(self._output[1]).union(*(step.after for step in self.by_name.values()))

    def origin(self, step: str) -> Origin:
        return self.by_name[step].statement.origin

    def values(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        """The result of each named step. "step:operand" names an operand as that step finds it."""
        return {name: value for (call, name), value in self._run(names).values.items() if call == 1}

    def first_divergence(self, actual: Mapping[str, torch.Tensor], tolerance: Tolerance) -> Check | None:
        """The first of these steps whose value in the file is not eager's, by more than rounding explains."""
        expected = self._run([name for name in self.by_name if name in actual])
        differing = list(_differing(actual, expected, tolerance))
        while differing:
            totals = itertools.accumulate(expected.values[key].nbytes for key, _ in differing)
            count = max(1, sum(total <= _BYTES_OF_SUSPECTS for total in totals))
            suspects, differing = differing[:count], differing[count:]
            evidence = functools.cache(functools.partial(self._evidence, [key[1] for key, _ in suspects], tolerance))
            for key, comparison in suspects:
                explain({key: comparison}, evidence, expected)
                if comparison.wrong_elements:
                    return comparison.check(key[1])
        return None

    def iterations_of(self, loop: str) -> int:
        return int(self.values([loop + _ITERATIONS]).get(loop + _ITERATIONS, 0))

    def is_before(self, first: str, second: Origin) -> bool:
        """Whether the statement of the first step does not come after the second."""
        order = [statement.origin.step for statement in self.iterations]
        return first in order and (second.step not in order or order.index(first) <= order.index(second.step))

    def writes_read_by(self, reader: str) -> dict[str, str]:
        """For each operand of a step that was written to after it was made: the step that last wrote to it."""
        names = list(self.by_name)
        earlier = names if reader == OUTPUT else names[: names.index(reader)]
        return {
            f"{reader}:{maker}": writer
            for operand, maker in self._reads_of(reader).items()
            for writer in earlier[earlier.index(maker) + 1 if maker in earlier else 0 :]
            if self.by_name[writer].is_write and self.by_name[writer].result.storage is operand.storage
        }

    def between(self, checked: Collection[str], step: str) -> list[str]:
        """The steps that lead from the checked ones to this one, in order."""
        found = set(self._reads_of(step).values())
        for name in reversed(self.by_name):
            if name in found and name not in checked:
                found.update(self.by_name[name].reads.values())
        return [name for name in self.by_name if name in found and name not in checked]

    def _evidence(self, names: Collection[str], tolerance: Tolerance, experiment: Experiment) -> Values:
        is_needless = experiment == "repeated"  # a program has no state in Python
        return {} if is_needless else rerun(functools.partial(self._run, names), tolerance, experiment)

    def _reads_of(self, step: str) -> Mapping[Variable, str | None]:
        return self._output[0] if step == OUTPUT else self.by_name[step].reads

    def _reading(self, operands: list[Variable]) -> tuple[dict[Variable, str | None], frozenset[str]]:
        reads = {operand: self._makers.get(operand) for operand in operands}
        after = [*reads.values(), *(self._writers.get(operand.storage) for operand in operands)]
        return reads, frozenset(name for name in after if name)

    def _add(self, block: Block, iterations: Iterations) -> None:
        for statement in block.statements:
            self.iterations[statement] = iterations
            inner = [nested for block in blocks_of(statement) for nested in walk(block)]
            if isinstance(statement, If) and statement.origin.step in self._entered:
                self._add(statement.then if self._entered[statement.origin.step] else statement.otherwise, iterations)
            if isinstance(statement, Loop) and statement.origin.step in self._entered:
                self._add(statement.body, (*iterations, (statement.index, self._entered[statement.origin.step])))
            reading = self._reading(variables_in([list(operands_of(nested)) for nested in (statement, *inner)]))
            results = getattr(statement, "results", ())
            is_lone = not isinstance(results, (list, tuple))
            for index, result in enumerate([results] if is_lone else results):
                if isinstance(result, Variable) and not isinstance(result, ListVariable):
                    name = statement.origin.step if is_lone else f"{statement.origin.step}.{index}"
                    self.by_name[name] = step = Step(statement, result, *reading)
                    self._makers[result] = name if step.is_write else self._makers.get(result, name)
                    if step.is_write:
                        self._writers[result.storage] = name

    def _run(
        self, names: Collection[str], arithmetic: Arithmetic = as_written, *, seed: int = 0, filler: int = 0
    ) -> Outcome:
        captured, unreached = self._captured, set[str]()  # eager may take another side than the file

        def replay(*args: object, **kwargs: object) -> list[object]:
            given, recording = dict(PyTree.of((args, kwargs)).leaves()), _Recording(self, names)
            for graph_input, operand in zip(captured.inputs, captured.program.inputs, strict=True):
                recording.bind(operand, given[graph_input.path])
            for weight in captured.program.weights:
                recording.bind(weight.variable, weight.tensor)
            recording.run(captured.program.body.statements)
            recording.record_operands(OUTPUT)
            unreached.update(name for name in names if recording.recorded[name] is None)
            return [0 if name in unreached else recording.recorded[name] for name in names]

        outcome = Eager(replay, Interface((), tuple(map(Port, names)))).run(
            self._inputs, arithmetic, seed=seed, filler=filler
        )
        outcome.values = {key: value for key, value in outcome.values.items() if key[1] not in unreached}
        return outcome


class _Recording(Interpreter):
    def __init__(self, steps: Steps, names: Collection[str]) -> None:
        super().__init__()
        self._steps = steps
        self.recorded: dict[str, object] = dict.fromkeys(names)
        self._loops = {loop.body: loop for loop in steps.iterations if isinstance(loop, Loop)}
        self._names: dict[Statement, list[str]] = {}
        for name, step in steps.by_name.items():
            self._names.setdefault(step.statement, []).append(name)

    def step(self, statement: Statement) -> None:
        names = self._names.get(statement, ()) if self._counts(statement) else ()
        for name in names:
            self.record_operands(name)
        super().step(statement)
        for name in names:
            self._record(name, self._steps.by_name[name].result)

    def _outputs(self, block: Block, parameters: Sequence[Any] = (), values: Sequence[Any] = ()) -> list[Any]:
        loop = self._loops.get(block)
        if loop and self._counts(loop) and (name := loop.origin.step + _ITERATIONS) in self.recorded:
            self.recorded[name] = values[0] + 1
        return super()._outputs(block, parameters, values)

    def _counts(self, statement: Statement) -> bool:
        return all(self.numbers.get(index) == wanted for index, wanted in self._steps.iterations.get(statement, ()))

    def record_operands(self, reader: str) -> None:
        for operand, maker in self._steps._reads_of(reader).items():
            self._record(f"{reader}:{maker}", operand)

    def _record(self, name: str, variable: Variable) -> None:
        if name in self.recorded and variable in self.tensors:
            self.recorded[name] = self.tensors[variable].clone()


def _differing(
    actual: Mapping[str, torch.Tensor], expected: Outcome, tolerance: Tolerance
) -> Iterator[tuple[tuple[int, str], Comparison]]:
    for (call, name), wanted in expected.values.items():
        if call == 1 and name in actual:
            # Inside a graph, a value may be held in a wider type than eager's, for want of a kernel.
            comparison = Comparison(actual[name].to(wanted.dtype), wanted, tolerance, (call, name) in expected.random)
            if comparison.wrong_elements:
                yield (call, name), comparison
