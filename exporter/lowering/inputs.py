"""The graph's inputs: tensors, numbers, sequences, and those that a call may leave out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import onnx_ir as ir

from exporter.capture.inputs.examples import FORM, Input
from exporter.lowering.bindings import Bindings
from exporter.lowering.guards import guard
from exporter.lowering.lists import Items, sequence_type
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.tensors import port
from exporter.program.expressions import Expr, Size
from exporter.program.statements import Operand
from exporter.program.symbols import simplified
from exporter.program.tensors import RAGGED, ListVariable, Variable
from onnx_ops.core import BOOL, INT64, Unsupported, Value, branch, constant, full, op
from onnx_ops.core.dtypes import from_torch
from onnx_ops.core.recorder import active


class GraphInputs:
    def __init__(self, bindings: Bindings, *, has_guards: bool) -> None:
        self.values: dict[str, Value] = {}
        self._bindings, self._sizes, self._has_guards = bindings, bindings.context.sizes, has_guards
        self._label = bindings.context.symbols.label
        self._sequences: dict[object, Value] = {}  # by path
        self._is_given: list[tuple[Input, Value]] = []
        self._told_in: dict[Expr, frozenset[int]] = {}  # of an axis that only optional inputs have, their forms

    @staticmethod
    def order(input: Input) -> tuple[bool, bool, int]:
        """An input comes after those that it takes sizes from."""
        return input.is_derived, input.forms is not None, -len(input.forms or ())

    def add(self, input: Input, operand: Operand) -> None:
        if input.is_derived:
            assert isinstance(operand, Expr)
            self._sizes.learn_number(self._derived(input).as_number(), operand)
        elif isinstance(operand, ListVariable):
            self._sequence(input, operand)
        elif isinstance(operand, Variable):
            self._tensor(input, operand)
        else:
            value = self.values[input.name] = Value(INT64, name=input.name).as_number()
            if input.forms is not None:
                value = self._or_else(input, value, [], input.example).as_number()
            if isinstance(operand, Expr) and not self._sizes.is_known(operand):
                self._sizes.learn_number(value, operand)

    def _tensor(self, input: Input, variable: Variable) -> None:
        value, tensor = port(input.name, from_torch(variable.dtype), list(map(self._label, variable.shape)))
        self.values[input.name] = value
        if input.forms is not None:
            if variable.dtype.is_complex:
                raise Unsupported("an input that may be left out cannot be complex")
            sizes = [self._absent_size(input, axis, size) for axis, size in enumerate(variable.shape)]
            tensor = self._or_else(input, value, sizes, 0)
        self._sizes.learn_shape(tensor, variable)
        if not self._has_guards:  # which would be vacuous if computed by way of what they state
            self._sizes.learn_shape(tensor, variable.new(map(simplified, variable.shape)))
        self._bindings.define(variable, Alias.fresh(tensor, variable))

    def _absent_size(self, input: Input, axis: int, size: Size) -> Value | int:
        """Of the zeros that stand in for an input that is left out. The graph may read sizes from them."""
        forms = input.forms or frozenset()
        for symbol in size.symbols if isinstance(size, Expr) else ():
            if not self._sizes.is_known(symbol):
                self._told_in.setdefault(symbol, forms)
            if not forms <= self._told_in.get(symbol, forms):
                raise Unsupported(f"its axis {axis} has the name of one that a call may lack; give it another name")
        return self._sizes.number(size) if isinstance(size, Expr) and self._sizes.is_known(size) else input.size(axis)

    def _or_else(self, input: Input, optional: Value, sizes: Sequence[Value | int], filler: int) -> Value:
        dtype, shape = optional.dtype, list(optional.dims) if sizes else []
        optional.type, optional.shape = ir.OptionalType(ir.TensorType(dtype)), ir.Shape(shape)
        is_given = _node("OptionalHasElement", optional, BOOL).shaped([])
        self._is_given.append((input, is_given))
        (value,) = branch(
            is_given,
            lambda: [_node("OptionalGetElement", optional, dtype).shaped(shape)],
            lambda: [op.Identity(full(sizes, filler, dtype)).shaped(shape)],
        )
        return value.shaped(shape)

    def _sequence(self, input: Input, variable: ListVariable) -> None:
        dtype = from_torch(variable.dtype)
        value = Value(
            dtype, ir.Shape([None if size == RAGGED else self._label(size) for size in variable.shape]), name=input.name
        )
        value.type = sequence_type(dtype)
        self.values[input.name] = self._sequences[input.path] = value
        if variable.storage in self._bindings.context.captured.aliasing.written:
            raise Unsupported("the model writes to an item of this list of varying length; let it write to a clone")
        self._bindings.values[variable] = Items(dtype, value)

    def _derived(self, input: Input) -> Value:
        if input.path != FORM:
            return _node("SequenceLength", self._sequences[input.path], INT64).shaped([])
        count = len(self._bindings.context.captured.forms)
        flags = [
            [is_given if form in (given.forms or ()) else ~is_given for given, is_given in self._is_given]
            for form in range(count)
        ]
        matches = [functools.reduce(operator.and_, row, constant(True, BOOL)) for row in flags]
        if count < 2 ** len(self._is_given):
            holds = functools.reduce(operator.or_, matches)
            self._bindings.tokens.append(guard(holds, "the inputs of one of the examples", is_on_values=True))
        return functools.reduce(operator.add, (match.to(INT64) * form for form, match in enumerate(matches)))


def _node(op_type: str, operand: Value, dtype: ir.DataType) -> Value:
    return active().emit_foreign("", op_type, [operand], {}, [dtype])[0]
