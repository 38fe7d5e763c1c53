"""Lowering a whole program: its inputs, its weights and state, its outputs, and the interface that tells them apart."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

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
from exporter.lowering import geometry
from exporter.lowering.assembly import assemble
from exporter.lowering.context import LoweringContext
from exporter.lowering.custom import Table, read_table
from exporter.lowering.interpreter import Call, StatementLowerer
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.requests import DroppedRequest
from exporter.lowering.sizes import dtype_of_number
from exporter.lowering.tensors import as_real, port
from exporter.lowering.weights import LoweredWeights, store_default
from exporter.program.expressions import Expr
from exporter.program.facts import Facts
from exporter.program.statements import Guard, Operand, Weight, operands_of, variables_in, walk
from exporter.program.symbols import simplified
from exporter.program.tensors import Storage, Variable
from exporter.torch_internals import storage_id
from onnx_ops.core import INT64, Unsupported, Value, constant, op
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import Recorder

Result = TypeVar("Result")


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
    captured: Captured, opset: int, custom_translation_table: Mapping[Any, Any] | None = None, *, guards: bool = True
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
        self.context = LoweringContext(captured, self.recorder, table)
        self.interpreter = StatementLowerer(self.context, guards=guards)
        self.problems = self.interpreter.problems
        replaced = {update.old for update in captured.updates}
        self.weights = LoweredWeights(self.program.weights, captured.aliasing.written, replaced, whole)
        self._has_requirements = any(isinstance(one, Guard) for one in walk(self.program.body))
        self.input_values: list[Value] = []

    def run(self) -> None:
        for one, operand in zip(self.captured.inputs, self.program.inputs, strict=True):
            self._guarded(f"input {one.name!r}", self._input, one, operand)
        for weight in self.program.weights:
            self._guarded(f"weight {weight.name!r}", self._weight, weight, weight.variable)
        self.interpreter.run(self.program.body.statements)

    def finish(self) -> Lowered:
        captured, interpreter = self.captured, self.interpreter
        self.recorder.metadata = {}
        inputs = list(zip(captured.inputs, self.program.inputs, strict=True))
        named = list(zip(captured.output_names, self.program.body.outputs, strict=False))
        mutated = [(one, operand) for one, operand in inputs if self._is_written(operand)]
        updates = [(one.name, operand) for one, operand in mutated] + self._state_updates()
        results = named + [(name + UPDATED, operand) for name, operand in updates]
        outputs = [self._guarded(f"output {name!r}", self._output, name, operand) for name, operand in results]
        self._check_separate([one for one, _ in mutated])
        if not outputs:
            self.problems.append(Problem("the model", "it returns no tensor and updates none"))
        stated = {**captured.conditions, **interpreter.required}
        better_fixed = self._check_still_dynamic(stated)
        for state in self.weights.state:
            store_default(state)
        for number, token in enumerate(interpreter.checks):
            token.metadata_props[TOKEN] = str(number)
        outputs += interpreter.checks
        if self.problems:  # keeps what fed a failed call, for the coverage report
            unread: Any = (value for node in self.recorder.nodes for value in node.outputs if not value.uses())
            outputs = list(dict.fromkeys([*outputs, *unread]))
        values = self.input_values + [state.value for state in self.weights.state]
        model = assemble(self.recorder, values, [output for output in outputs if output is not None])
        Interface(
            inputs=tuple(Port(one.name, _kind(operand)) for one, operand in inputs),
            outputs=tuple(Port(name, _kind(operand)) for name, operand in named),
            mutated_inputs=tuple(one.name for one, _ in mutated),
            state=tuple(Port(state.name, _kind(state.variable)) for state in self.weights.state),
            arguments=captured.arguments,
            results=captured.results,
            axes=tuple(captured.input_symbols.axes),
            assumptions=self._assumptions(stated),
        ).store_in(model)
        dropped = list(dict.fromkeys(interpreter.dropped))
        return Lowered(model, self.problems, interpreter.calls, dropped, interpreter.first_failure, better_fixed)

    def _input(self, one: Input, operand: Operand) -> None:
        sizes, label = self.context.sizes, self.program.symbols.label
        if isinstance(operand, Variable):
            value, tensor = port(one.name, from_torch(operand.dtype), list(map(label, operand.shape)))
            sizes.learn_shape(tensor, operand)
            if not self._has_requirements:  # which would be vacuous if computed by way of what they state
                sizes.learn_shape(tensor, operand.new(map(simplified, operand.shape)))
            self.interpreter.define(operand, Alias.fresh(tensor, operand))
        else:
            value = Value(INT64, name=one.name).as_number()
            if isinstance(operand, Expr):
                sizes.learn_number(value, operand)
        self.input_values.append(value)

    def _weight(self, weight: Weight, variable: Variable) -> None:
        taken = [one.name for one in self.captured.inputs] + self.captured.output_names
        state_name = f"state.{weight.name}" if weight.name in taken else weight.name
        self.interpreter.define(variable, self.weights.alias_of(weight, state_name))

    def _output(self, name: str, operand: Operand) -> Value:
        result = self.context.operand(self.interpreter.resolved(operand))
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

    def _is_written(self, operand: Operand) -> bool:
        if not isinstance(operand, Variable):
            return False
        # Refused if a write reaches it only at some sizes.
        self._guarded("an input", lambda _, alias: alias.read(), None, self.interpreter.resolved(operand))
        return operand.storage in self.captured.aliasing.written

    def _state_updates(self) -> list[tuple[str, Variable]]:
        updates = {state.variable: (state.name, state.variable) for state in self.weights.state}
        for update in self.captured.updates:
            old, new = update.old, update.new
            if old not in updates or new.dtype != old.dtype or not geometry.same_shape(old.type, new.type):
                cause = "forward gives it a tensor of another shape or dtype; pass such state in and return it instead"
                self.problems.append(Problem(f"attribute {update.name!r}", cause))
            else:
                updates[old] = updates[old][0], new
        return list(updates.values())

    def _check_separate(self, mutated: Sequence[Input]) -> None:
        """A file's inputs never share memory, so it cannot follow a write from one example input to another."""
        tensors = {one.name: one.example for one in self.captured.inputs if isinstance(one.example, torch.Tensor)}
        for one in mutated:
            for name, other in tensors.items():
                if name != one.name and storage_id(other) == storage_id(one.example) and _meet(one.example, other):
                    cause = f"the model updates it in place, and its example shares memory with {name!r}; pass a clone"
                    self.problems.append(Problem(f"input {one.name!r}", cause))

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
            and (condition in self.interpreter.required or not not_empty.decide(condition))
        )

    def _guarded(self, what: str, make: Callable[[Any, Any], Result], first: Any, operand: Any) -> Result | None:
        try:
            return make(first, operand)
        except Unsupported as error:
            self.problems.append(Problem(what, str(error)))
            self.interpreter.fill_gap(operand)
            return None


def _meet(first: torch.Tensor, second: torch.Tensor) -> bool:
    (start, stop), (other_start, other_stop) = geometry.extent(type_of(first)), geometry.extent(type_of(second))
    return max(start, other_start) < min(stop, other_stop)


def _kind(operand: Operand) -> Literal["tensor", "complex", "number"]:
    return "number" if not isinstance(operand, Variable) else "complex" if operand.dtype.is_complex else "tensor"
