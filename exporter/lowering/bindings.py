"""What stands for each variable of the program in the graph that is being recorded, and that graph's guards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from exporter.lowering.context import LoweringContext
from exporter.lowering.guards import guard
from exporter.lowering.lists import Items
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.sizes import dtype_of_number
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.statements import Block
from exporter.program.tensors import ListVariable, Variable
from onnx_ops.core import FLOAT, INT64, Complex, Tensor, Unsupported, Value
from onnx_ops.core.dtypes import PART_OF, DType, from_torch

OVERFLOW_GUARD = "ints within 64 bits"


class Bindings:
    def __init__(self, context: LoweringContext, *, guards: bool) -> None:
        self.context = context
        self.values: dict[Variable, Alias | Items] = {}
        self.tokens: list[Value] = []  # the results of the guards in the current graph
        self.outer_guards: dict[Expr, str] = {}  # outside any If or Loop, each with its source line
        self._guards, self._depth = guards, 0
        context.guard, context.sizes.guard_overflow = self.guard, self._guard_overflow

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[list[Value]]:
        """Gives the results of the block's guards."""
        outer, self.tokens = self.tokens, []
        self._depth += 1
        try:
            with self.context.symbols.within(block.scope.child()), self.context.sizes.scope():
                yield self.tokens
        finally:
            self.tokens = outer
            self._depth -= 1

    def resolved(self, operand: object) -> Any:
        return self.values[operand] if isinstance(operand, Variable) else operand

    def dtype_of(self, variable: Variable) -> DType:
        """That of what stands for it in a subgraph's inputs and outputs, or in a list."""
        return INT64 if self.context.heap_of(variable) else from_torch(variable.dtype)

    def contents(self, alias: Alias, destination: Variable) -> Tensor:
        heap = self.context.heap_of(destination)
        return heap.positions_of(alias) if heap else alias.read()

    def holding(self, contents: Any, variable: Variable) -> Alias:
        """The inverse of `contents`."""
        self.context.sizes.learn_shape(contents, variable)
        heap = self.context.heap_of(variable)
        return heap.at(contents, variable) if heap else Alias.fresh(contents, variable)

    def define(self, variable: Variable, alias: Alias) -> None:
        heap = self.context.heap_of(variable)
        is_elsewhere = heap is not None and alias.storage is not heap.root.storage
        self.values[variable] = heap.allocate(alias.read(), variable) if heap and is_elsewhere else alias

    def fill_gap(self, result: object) -> None:
        """A stand-in for the result of a failed call."""
        recorder, sizes = self.context.recorder, self.context.sizes
        if isinstance(result, Expr):
            sizes.learn_number(recorder.new_value(dtype_of_number(result)).as_number(), result)
        if not isinstance(result, Variable) or result in self.values:
            return
        try:
            dtype = from_torch(result.dtype)
        except Unsupported:
            dtype = FLOAT
        if isinstance(result, ListVariable):
            self.values[result] = Items(dtype)
            return
        part = recorder.new_value(PART_OF.get(dtype, dtype)).shaped(map(self.context.symbols.label, result.shape))
        sizes.learn_shape(part, result)
        self.values[result] = Alias.fresh(Complex(part, part) if dtype in PART_OF else part, result)

    def guard(self, condition: Expr) -> None:
        context = self.context
        if not self._depth:
            self.outer_guards.setdefault(condition, context.source)
        if self._guards:
            self._check(condition, context.sizes.number(condition), context.symbols.printer.text(condition))

    def _guard_overflow(self, fits: Expr) -> None:
        axes = self.context.symbols.example_axes
        if not self._depth and fits.symbols <= axes.keys() and not ex.evaluate(fits, dict(axes)):
            raise Unsupported("it computes with an int beyond 64 bits")
        if self._guards:
            self._check(fits, self.context.sizes.unchecked(fits), OVERFLOW_GUARD)

    def _check(self, condition: Expr, holds: Value, text: str) -> None:
        is_on_values = not condition.symbols <= self.context.symbols.example_axes.keys()
        self.tokens.append(guard(holds, text, is_on_values=is_on_values))
