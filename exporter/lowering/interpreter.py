"""Lowering a program's statements in order. It goes on after a failure, so that one error can list them all."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.errors import Problem
from exporter.graph.origin import Origin
from exporter.lowering import control_flow
from exporter.lowering.checks import check
from exporter.lowering.context import LoweringContext
from exporter.lowering.lists import Items
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.requests import DroppedRequest, requests_in
from exporter.lowering.results import conform
from exporter.lowering.sizes import dtype_of_number
from exporter.program import lists
from exporter.program.expressions import Expr
from exporter.program.statements import Block, Guard, If, Loop, Op, Statement, operands_of, variables_in
from exporter.program.tensors import RAGGED, ListVariable, Variable
from onnx_ops.core import FLOAT, INT64, Complex, Tensor, Unsupported, Value
from onnx_ops.core.arguments import bind, leaves, map_leaves
from onnx_ops.core.dtypes import PART_OF, DType, from_torch
from onnx_ops.torch_internals import OpOverload


@dataclasses.dataclass(frozen=True)
class Call:
    """One op call of the program, and what became of it."""

    origin: Origin
    route: str  # "library", "decomposition", "custom" or "missing"
    dtypes: tuple[torch.dtype, ...]  # of its tensor arguments; of its results if it has none


class StatementLowerer:
    def __init__(self, context: LoweringContext, *, guards: bool) -> None:
        self.context = context
        self.values: dict[Variable, Alias | Items] = {}
        self.checks: list[Value] = []  # the results of those in the current graph
        self.required: dict[Expr, str] = {}  # outside any If or Loop, each with its source line
        self.problems: list[Problem] = []
        self.failed: list[Statement] = []
        self.first_failure: Exception | None = None
        self.calls: list[Call] = []
        self.dropped: list[DroppedRequest] = []
        self._guards, self._depth = guards, 0
        context.require = self._require

    def run(self, statements: Iterable[Statement]) -> None:
        context = self.context
        for statement in statements:
            origin = statement.origin
            context.recorder.metadata, context.source, context.route = origin.as_metadata(), origin.source, "library"
            try:
                self._lower(statement)
            except Exception as error:
                cause = str(error) if isinstance(error, Unsupported) else f"a fault in onnx-ops ({error!r:.300})"
                self.problems.append(Problem(origin.op, cause, origin.source))
                self.failed.append(statement)
                self.first_failure, context.route = self.first_failure or error, "missing"
                for result in leaves(getattr(statement, "results", ())):
                    self.fill_gap(result)
            if isinstance(statement, Op) and isinstance(statement.target, OpOverload):
                self._note(statement, statement.target)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[list[Value]]:
        """Gives the results of the block's checks."""
        outer, self.checks = self.checks, []
        self._depth += 1
        try:
            with self.context.symbols.within(block.scope.child()), self.context.sizes.scope():
                yield self.checks
        finally:
            self.checks = outer
            self._depth -= 1

    def resolved(self, operand: Any) -> Any:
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

    def fill_gap(self, result: Any) -> None:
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

    def _lower(self, statement: Statement) -> None:
        if isinstance(statement, If):
            control_flow.lower_if(self, statement)
        elif isinstance(statement, Loop):
            control_flow.lower_loop(self, statement)
        elif isinstance(statement, Guard):
            self._require(statement.condition)
        elif isinstance(statement.target, OpOverload):
            nodes = self.context.recorder.nodes
            first_node = len(nodes)
            args, kwargs = map_leaves(self.resolved, [statement.args, statement.kwargs])
            results = self.context.lower(statement.target, args, kwargs, statement.results)
            _name_after(statement.origin.step, results, nodes[first_node:])
            for variable, alias in zip(leaves(statement.results), leaves(results), strict=False):
                if isinstance(variable, Variable) and variable not in self.values:
                    self.define(variable, alias)
        else:
            self.values[statement.results] = self._list_op(statement, *map(self.resolved, statement.args))

    def _list_op(self, call: Op, items: Any = None, *args: Any) -> Alias | Items:
        context, result = self.context, call.results
        if call.target is lists.new_list:
            return Items(self.dtype_of(result))
        if result.dtype.is_complex:
            raise Unsupported("a list with a dynamic length cannot hold complex tensors")
        if call.target is lists.list_insert:
            item, index = self.contents(args[0], result), context.sizes.number(args[1])
            return items.inserted(item, index, is_uniform=RAGGED not in result.shape)
        if call.target is lists.list_erase:
            return items.without(context.sizes.number(args[0]))
        shape = list(map(context.symbols.label, result.shape))
        if call.target is lists.list_item:
            return self.holding(items.item(context.sizes.number(args[0])).shaped(shape), result)
        sizes = list(map(context.sizes.number, result.shape)) if items.sequence is None else []
        joined = items.joined(*args, sizes).shaped(shape)
        if heap := context.heap_of(call.args[0]):
            joined = heap.at(joined, result).read()
        self.define(result, Alias.fresh(conform(joined, result, context.sizes, context.symbols), result))
        return self.values[result]

    def _require(self, condition: Expr) -> None:
        context = self.context
        if not self._depth:
            self.required.setdefault(condition, context.source)
        if self._guards:
            is_on_values = not condition.symbols <= context.symbols.example_axes.keys()
            text = context.symbols.printer.text(condition)
            self.checks.append(check(context.sizes.number(condition), text, is_on_values=is_on_values))

    def _note(self, call: Op, target: OpOverload) -> None:
        origin, route = call.origin, self.context.route
        if route == "missing" or variables_in(call.results):
            tensors = variables_in(list(operands_of(call))) or variables_in(call.results)
            self.calls.append(Call(origin, route, tuple(dict.fromkeys(tensor.dtype for tensor in tensors))))
            requests = requests_in(target.overloadpacket.__name__, bind(target, call.args, call.kwargs))
            self.dropped += [DroppedRequest(origin.op, request, origin.source) for request in requests]


def _name_after(step: str, result: Any, nodes: Sequence[ir.Node]) -> None:
    """So that a value in the file can be compared with the step of the program that it came from."""
    results = result if isinstance(result, list) else [result]
    made_here = set(nodes)
    for index, alias in enumerate(results):
        value = alias.read() if isinstance(alias, Alias) else None
        if isinstance(value, Value) and value.producer() in made_here:
            value.name = f"{step}.{index}" if isinstance(result, list) else step
