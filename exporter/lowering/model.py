"""Lowering a whole program: its inputs, its weights and state, its outputs, and the interface that tells them apart."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import onnx_ir as ir
import torch

from exporter.capture.capturing import Captured
from exporter.capture.inputs.axes import from_dynamic_axes
from exporter.capture.inputs.examples import Input
from exporter.capture.inputs.symbols import FixedAxis
from exporter.capture.weights import type_of
from exporter.errors import Problem, UnsupportedError
from exporter.graph.guards import TOKEN
from exporter.interface.metadata import UPDATED, Assumption, Interface, Port
from exporter.isolation.turns import ONE_AT_A_TIME
from exporter.lowering import effects, geometry
from exporter.lowering.assembly import assemble
from exporter.lowering.bindings import Bindings
from exporter.lowering.context import LoweringContext
from exporter.lowering.custom import Table, read_table
from exporter.lowering.inputs import GraphInputs
from exporter.lowering.interpreter import Call, StatementLowerer
from exporter.lowering.lists import sequence_type
from exporter.lowering.requests import DroppedRequest
from exporter.lowering.sizes import dtype_of_number
from exporter.lowering.tensors import as_real
from exporter.lowering.weights import LoweredWeights, store_default
from exporter.program.expressions import Expr
from exporter.program.facts import Facts
from exporter.program.statements import Guard, Operand, Weight, operands_of, variables_in, walk
from exporter.program.tensors import RAGGED, ListVariable, Storage, Variable
from exporter.torch_internals import storage_id
from onnx_ops.core import Unsupported, Value, constant, op
from onnx_ops.core.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class Lowered:
    model: ir.Model  # not runnable if there are problems, nor before `tie_guards`
    problems: Sequence[Problem]
    calls: Sequence[Call]
    dropped: Sequence[DroppedRequest]
    first_failure: Exception | None
    better_fixed: Sequence[FixedAxis]  # those that Dim.AUTO leaves to us, and that stand in the way

    def check(self) -> None:
        if self.problems:
            raise UnsupportedError(self.problems) from self.first_failure


def lower(
    captured: Captured, opset: int, custom_translation_table: Mapping[Any, object] | None = None, *, guards: bool = True
) -> Lowered:
    table, whole = read_table(custom_translation_table), frozenset[Storage]()
    with ONE_AT_A_TIME:
        while True:
            attempt = _ModelLowering(captured, opset, table, whole, guards)
            with attempt.recorder.recording(), captured.program.symbols.within(captured.program.body.scope.child()):
                attempt.run()
                if (found := attempt.weights.needed_whole()) == whole:
                    return attempt.finish()
            whole = found


class _ModelLowering:
    def __init__(self, captured: Captured, opset: int, table: Table, whole: frozenset[Storage], guards: bool) -> None:
        self.captured, self.program, self.recorder = captured, captured.program, Recorder(opset)
        self.context = LoweringContext(captured, self.recorder, table, effects.handler_for)
        self.bindings = Bindings(self.context, guards=guards)
        self.interpreter = StatementLowerer(self.bindings)
        self.problems = self.interpreter.problems
        replaced = {update.old for update in captured.updates}
        self.weights = LoweredWeights(self.program.weights, captured.aliasing.written, replaced, whole)
        has_guards = any(isinstance(statement, Guard) for statement in walk(self.program.body))
        self.inputs = GraphInputs(self.bindings, has_guards=has_guards)

    def run(self) -> None:
        pairs = zip(self.captured.inputs, self.program.inputs, strict=True)
        for input, operand in sorted(pairs, key=lambda pair: GraphInputs.order(pair[0])):
            with self._noting_refusal(f"input {input.name!r}", operand):
                self.inputs.add(input, operand)
        for weight in self.program.weights:
            with self._noting_refusal(f"weight {weight.name!r}", weight.variable):
                self._weight(weight)
        self.interpreter.run(self.program.body)

    def finish(self) -> Lowered:
        captured, interpreter, bindings = self.captured, self.interpreter, self.bindings
        self.recorder.metadata = {}
        inputs = [pair for pair in zip(captured.inputs, self.program.inputs, strict=True) if not pair[0].is_derived]
        operands = iter(self.program.body.outputs)
        named = [(name, next(operands)) for name in captured.output_names]
        assigned = [(name, next(operands)) for name in captured.assigned_names]
        mutated = [(input, operand) for input, operand in inputs if self._is_written(operand)]
        updates = [(input.name, operand) for input, operand in mutated] + self._state_updates()
        results = named + assigned + [(name + UPDATED, operand) for name, operand in updates]
        outputs: list[ir.Value] = []
        for name, operand in results:
            with self._noting_refusal(f"output {name!r}", operand):
                outputs.append(self._output(name, operand))
        self._check_separate([input for input, _ in mutated])
        if not outputs:
            self.problems.append(Problem("the model", "it returns no tensor and updates none"))
        stated = {**captured.conditions, **bindings.outer_guards}
        better_fixed = self._check_still_dynamic(stated)
        for state in self.weights.state:
            store_default(state)
        for number, token in enumerate(bindings.tokens):
            token.metadata_props[TOKEN] = str(number)
        outputs += bindings.tokens
        if self.problems:  # keeps what fed a failed call, for the coverage report
            unread = (value for node in self.recorder.nodes for value in node.outputs if not value.uses())
            outputs = list(dict.fromkeys([*outputs, *unread]))
        values = [self.inputs.values[input.name] for input, _ in inputs if input.name in self.inputs.values]
        values += [state.value for state in self.weights.state]
        model = assemble(self.recorder, values, outputs)
        Interface(
            inputs=tuple(Port(input.name, _kind(operand)) for input, operand in inputs),
            outputs=tuple(Port(name, _kind(operand)) for name, operand in named),
            mutated_inputs=tuple(input.name for input, _ in mutated),
            state=tuple(Port(state.name, _kind(state.variable)) for state in self.weights.state),
            arguments=captured.forms[0],
            results=captured.results,
            axes=tuple(captured.input_symbols.axes),
            assumptions=self._assumptions(stated),
            other_arguments=tuple(captured.forms[1:]),
            patch=captured.patch,
            assigned=tuple(Port(name, _kind(operand)) for name, operand in assigned),
        ).store_in(model)
        dropped = list(dict.fromkeys(interpreter.dropped))
        return Lowered(model, self.problems, interpreter.calls, dropped, interpreter.first_failure, better_fixed)

    def _weight(self, weight: Weight) -> None:
        taken = [input.name for input in self.captured.inputs] + self.captured.output_names
        state_name = f"state.{weight.name}" if weight.name in taken else weight.name
        self.bindings.define(weight.variable, self.weights.alias_of(weight, state_name))

    def _output(self, name: str, operand: Operand) -> Value:
        if isinstance(operand, ListVariable):
            return self._sequence_output(name, operand)
        result = self.context.operand(self.bindings.resolved(operand))
        value = as_real(result) if isinstance(operand, Variable) else constant(result, dtype_of_number(operand))
        shape = list(value.dims)
        axes = {axis.name for axis in self.captured.input_symbols.axes}
        for axis, label in from_dynamic_axes(name, self.captured.output_axes.get(name, ()), len(shape)).items():
            # An input's name for another size would be a false shape.
            shape[axis] = shape[axis] if isinstance(shape[axis], int) or label in axes else ir.SymbolicDim(label)
        output = op.Identity(value).shaped(shape)
        output.name = name
        if (producer := value.producer()) is not None:
            output.producer().metadata_props.update(producer.metadata_props)
        return output

    def _sequence_output(self, name: str, variable: ListVariable) -> Value:
        if self.context.heap_of(variable):
            raise Unsupported("the model writes to a tensor after putting it in this list; put a clone there")
        items = self.bindings.resolved(variable)
        (output,) = self.recorder.emit_foreign("", "Identity", [items.as_sequence()], {}, [None])
        output.name, output.type = name, sequence_type(items.dtype)
        output.shape = ir.Shape([size if isinstance(size, int) and size != RAGGED else None for size in variable.shape])
        return output

    def _is_written(self, operand: Operand) -> bool:
        if not isinstance(operand, Variable) or isinstance(operand, ListVariable):
            return False
        with self._noting_refusal("an input", operand):  # refused if a write reaches it only at some sizes
            self.bindings.resolved(operand).read()
        return operand.storage in self.captured.aliasing.written

    def _state_updates(self) -> list[tuple[str, Variable]]:
        updates = {state.variable: (state.name, state.variable) for state in self.weights.state}
        for update in self.captured.updates:
            old, new = update.old, update.new
            if old not in updates or new.dtype != old.dtype or not geometry.same_shape(old.type, new.type):
                cause = "forward gives it a tensor of another shape or dtype; pass such state in and return it instead"
                self.problems.append(Problem(f"attribute {update.name!r}", cause, update.source))
            else:
                updates[old] = updates[old][0], new
        return list(updates.values())

    def _check_separate(self, mutated: Sequence[Input]) -> None:
        """A file's inputs never share memory, so it cannot follow a write from one example input to another."""
        inputs = self.captured.inputs
        tensors = {input.name: input.example for input in inputs if isinstance(input.example, torch.Tensor)}
        for input in mutated:
            if input.name + UPDATED in self.captured.assigned_names:
                cause = (
                    "the model updates it in place, and also puts another tensor in its place; let it do one of them"
                )
                self.problems.append(Problem(f"input {input.name!r}", cause))
            for name, other in tensors.items():
                if name != input.name and _meet(input.example, other):
                    cause = f"the model updates it in place, and its example shares memory with {name!r}; pass a clone"
                    self.problems.append(Problem(f"input {input.name!r}", cause))

    def _check_still_dynamic(self, stated: Mapping[Expr, str]) -> list[FixedAxis]:
        """Returns the axes that could be given up to end the problems."""
        axes = self.captured.input_symbols
        fixed = axes.fixed_axes(stated)
        for axis in fixed:
            cause = f"lowering an op fixes this dynamic axis to {axis.input.size(axis.index)}"
            self.problems.append(Problem(str(axis), cause, axis.source))
        operands = [operand for statement in self.interpreter.failed for operand in operands_of(statement)]
        numbers = operands + [size for variable in variables_in(operands) for size in variable.shape]
        return [axis for axis in fixed if axis.input.axes[axis.index].may_be_fixed] or axes.optional_axes_in(numbers)

    def _assumptions(self, stated: Mapping[Expr, str]) -> tuple[Assumption, ...]:
        """The conditions on the inputs' axes, but for eager's own need of an axis that is not empty."""
        symbols = self.program.symbols
        not_empty = Facts(symbols.scope.facts.declared)
        for axis in symbols.example_axes:
            not_empty.assume(axis >= 1)
        return tuple(
            Assumption(symbols.printer.text(condition), source)
            for condition, source in stated.items()
            if condition.symbols <= symbols.example_axes.keys()
            and (condition in self.bindings.outer_guards or not not_empty.decide(condition))
        )

    @contextlib.contextmanager
    def _noting_refusal(self, what: str, operand: Operand) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.problems.append(Problem(what, str(error)))
            self.bindings.fill_gap(operand)


def _meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    if storage_id(first) != storage_id(second):
        return False
    (start, stop), (other_start, other_stop) = geometry.extent(type_of(first)), geometry.extent(type_of(second))
    return max(start, other_start) < min(stop, other_stop)


def _kind(operand: Operand) -> Literal["tensor", "complex", "number"]:
    return "number" if not isinstance(operand, Variable) else "complex" if operand.dtype.is_complex else "tensor"
