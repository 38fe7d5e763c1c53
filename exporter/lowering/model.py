"""Lowering a whole program: its inputs, its weights and state, its outputs, and the interface that tells them apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import onnx_ir as ir
import torch

from exporter.capture.axes import from_dynamic_axes
from exporter.capture.capturing import ONE_AT_A_TIME, Captured, Weight
from exporter.capture.examples import Input
from exporter.capture.sources import current_source
from exporter.capture.torch_hooks import guards_located_by
from exporter.capture.tracing import quiet
from exporter.errors import Problem, UnsupportedError
from exporter.interface import UPDATED, Interface, Port
from exporter.lowering import autocast, geometry
from exporter.lowering.assembly import assemble
from exporter.lowering.context import Calls
from exporter.lowering.custom import Table, read_table
from exporter.lowering.interpreter import Call, Walk
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.requests import DroppedRequest
from exporter.lowering.sizes import dtype_of_number
from exporter.lowering.tensors import as_real, port
from exporter.lowering.weights import Uses, Weights, store_default
from exporter.torch_internals import storage_id
from onnx_ops.core import INT64, Unsupported, Value, constant, op
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import Recorder

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Lowered:
    model: ir.Model  # not runnable if there are problems
    problems: Sequence[Problem]
    calls: Sequence[Call]
    dropped: Sequence[DroppedRequest]
    first_failure: Exception | None

    def check(self) -> None:
        if self.problems:
            raise UnsupportedError(self.problems) from self.first_failure


def lower(captured: Captured, opset: int, custom_translation_table: Mapping[Any, Any] | None = None) -> Lowered:
    table, uses = read_table(custom_translation_table), Uses()
    with ONE_AT_A_TIME, quiet():
        while True:
            attempt = _Attempt(captured, opset, table, uses)
            with attempt.recorder.recording(), guards_located_by(attempt.source):
                results = attempt.walk_program()
                if (found := attempt.uses(results)) == uses:
                    return attempt.finish(results)
            uses = found


class _Attempt:
    def __init__(self, captured: Captured, opset: int, table: Table, uses: Uses) -> None:
        self.captured, self.recorder = captured, Recorder(opset)
        self.calls = Calls(captured, self.recorder, table)
        self.calls.autocast = autocast.active()
        self.walk = Walk(self.calls)
        self.weights = Weights([source for source in captured.sources if isinstance(source, Weight)], uses)
        self.inputs: list[tuple[Input, Value, Any]] = []

    def source(self) -> str:
        return self.calls.source or current_source()

    def walk_program(self) -> list[Any]:
        module = self.captured.program.graph_module
        placeholders = zip(module.graph.find_nodes(op="placeholder"), self.captured.sources, strict=True)
        return self.walk.run(module, [self._placeholder(node, source) for node, source in placeholders])

    def uses(self, results: list[Any]) -> Uses:
        return self.weights.uses([old for _, old, _ in self._replacements(results)])

    def finish(self, results: list[Any]) -> Lowered:
        captured = self.captured
        self.recorder.metadata = {}
        named = list(zip(captured.output_names, results, strict=False))
        mutated = [
            (one, alias) for one, _, alias in self.inputs if isinstance(alias, Alias) and self._is_written(alias)
        ]
        updates = [(one.name, alias) for one, alias in mutated] + self._state_updates(results)
        outputs = [self._output(name, result) for name, result in named + [(n + UPDATED, a) for n, a in updates]]
        self._check_separate([one for one, _ in mutated])
        if not outputs:
            self.walk.problems.append(Problem("the model", "it returns no tensor and updates none"))
        for axis, size, source in captured.symbols.fixed_axes():
            self.walk.problems.append(Problem(axis, f"lowering an op fixes this dynamic axis to {size}", source))
        for state in self.weights.state:
            store_default(state)
        inputs = [value for _, value, _ in self.inputs] + [state.value for state in self.weights.state]
        if self.walk.problems:  # keeps what fed a failed call, for the coverage report
            unread: Any = (value for node in self.recorder.nodes for value in node.outputs if not value.uses())
            outputs = list(dict.fromkeys([*outputs, *unread]))
        model = assemble(self.recorder, inputs, [output for output in outputs if output is not None])
        Interface(
            inputs=tuple(Port(one.name, _kind(alias)) for one, _, alias in self.inputs),
            outputs=tuple(Port(name, _kind(result)) for name, result in named),
            mutated_inputs=tuple(one.name for one, _ in mutated),
            state=tuple(Port(state.name, _kind(state.alias)) for state in self.weights.state),
            arguments=captured.arguments,
            results=captured.results,
            axes=captured.symbols.axes(),
            assumptions=captured.symbols.assumptions(),
        ).store_in(model)
        walk = self.walk
        return Lowered(model, walk.problems, walk.records, list(dict.fromkeys(walk.dropped)), walk.first_failure)

    def _placeholder(self, node: torch.fx.Node, source: Input | Weight) -> Any:
        fake = node.meta["val"]
        if isinstance(source, Input):
            return self._guarded(f"input {source.name!r}", lambda: self._input(source, fake), fake)
        if not node.users and not isinstance(source.tensor, torch.Tensor):
            return None
        taken = [one.name for one in self.captured.inputs] + self.captured.output_names
        name = f"state.{source.name}" if source.name in taken else source.name
        return self._guarded(f"weight {source.name!r}", lambda: self.weights.alias_of(source, fake, name), fake)

    def _input(self, one: Input, fake: Any) -> Any:
        shape = self.captured.symbols.input_shape(one, fake)
        if isinstance(fake, torch.Tensor):
            value, tensor = port(one.name, from_torch(fake.dtype), shape)
            self.calls.sizes.learn_shape(tensor, fake)
            result: Any = Alias.fresh(tensor, fake)
        else:
            value, result = Value(INT64, name=one.name).as_number(), fake
            self.calls.sizes.learn_number(value, fake)
        self.inputs.append((one, value, result))
        return result

    def _output(self, name: str, result: Any) -> Value | None:
        def make() -> Value:
            operand = self.calls.operand(result)
            value = as_real(operand) if isinstance(result, Alias) else constant(operand, dtype_of_number(result))
            shape = list(value.dims)
            for axis, label in from_dynamic_axes(name, self.captured.output_axes.get(name, ()), len(shape)).items():
                shape[axis] = shape[axis] if isinstance(shape[axis], int) else ir.SymbolicDim(label)
            output = op.Identity(value).shaped(shape)
            output.name = name
            if (producer := value.producer()) is not None:
                output.producer().metadata_props.update(producer.metadata_props)
            return output

        return self._guarded(f"output {name!r}", make, None)

    def _is_written(self, alias: Alias) -> bool:
        self._guarded("an input", alias.read, None)  # refused if a write reaches it only at some sizes
        return alias.storage.version > 0

    def _replacements(self, results: list[Any]) -> list[tuple[str, Alias, Alias]]:
        """The attributes that the program both reads and gives another tensor."""
        start = len(self.captured.output_names)
        old_nodes = self.captured.program.graph.output_node().args[0][start::2]  # type: ignore[index]
        triples = zip(self.captured.reassigned, results[start::2], results[start + 1 :: 2], strict=True)
        return [triple for triple, node in zip(triples, old_nodes, strict=True) if len(node.users) > 1]

    def _state_updates(self, results: list[Any]) -> list[tuple[str, Alias]]:
        updates = {state.alias: (state.name, state.alias) for state in self.weights.state}
        for name, old, new in self._replacements(results):
            owner = old if old in updates else old.parent
            if owner not in updates or new.fake.dtype != old.fake.dtype or not geometry.same_shape(old.fake, new.fake):
                cause = "forward gives it a tensor of another shape or dtype; pass such state in and return it instead"
                self.walk.problems.append(Problem(f"attribute {name!r}", cause))
            else:
                updates[owner] = updates[owner][0], new
        return list(updates.values())

    def _check_separate(self, mutated: Sequence[Input]) -> None:
        """A file's inputs never share memory, so it cannot follow a write from one example input to another."""
        tensors = {one.name: one.example for one in self.captured.inputs if isinstance(one.example, torch.Tensor)}
        for one in mutated:
            for name, other in tensors.items():
                if name != one.name and storage_id(other) == storage_id(one.example) and _meet(one.example, other):
                    cause = f"the model updates it in place, and its example shares memory with {name!r}; pass a clone"
                    self.walk.problems.append(Problem(f"input {one.name!r}", cause))

    def _guarded(self, what: str, make: Callable[[], Result], fake: Any) -> Result | Any:
        try:
            return make()
        except Unsupported as error:
            self.walk.problems.append(Problem(what, str(error)))
            return self.walk.placeholder(fake)


def _meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    (start, stop), (other_start, other_stop) = geometry.extent(first), geometry.extent(second)
    return max(start, other_start) < min(stop, other_stop)


def _kind(result: Any) -> Literal["tensor", "complex", "number"]:
    return "number" if not isinstance(result, Alias) else "complex" if result.fake.is_complex() else "tensor"
