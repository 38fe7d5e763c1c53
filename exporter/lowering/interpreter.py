"""Lowering a program's statements in order. It goes on after a failure, so that one error can list them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from exporter.errors import Problem
from exporter.graph.origin import Origin
from exporter.lowering import control_flow
from exporter.lowering.bindings import Bindings
from exporter.lowering.lists import Items
from exporter.lowering.memory.aliases import Alias
from exporter.lowering.requests import DroppedRequest, requests_in
from exporter.lowering.results import conform
from exporter.program import lists
from exporter.program.statements import Block, Guard, If, Loop, Op, Statement, operands_of, variables_in
from exporter.program.tensors import RAGGED, Variable
from onnx_ops.core import Unsupported, Value
from onnx_ops.core.arguments import bind, leaves, map_leaves
from onnx_ops.torch_internals import OpOverload


@dataclasses.dataclass(frozen=True)
class Call:
    """One op call of the program, and what became of it."""

    origin: Origin
    route: str  # "library", "decomposition", "custom" or "missing"
    dtypes: tuple[torch.dtype, ...]  # of its tensor arguments; of its results if it has none


class StatementLowerer:
    def __init__(self, bindings: Bindings) -> None:
        self.bindings, self.context = bindings, bindings.context
        self.problems: list[Problem] = []
        self.failed: list[Statement] = []
        self.first_failure: Exception | None = None
        self.calls: list[Call] = []
        self.dropped: list[DroppedRequest] = []

    def run(self, block: Block) -> None:
        context = self.context
        context.sizes.expect_tensors(block)
        for statement in block.statements:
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
                    self.bindings.fill_gap(result)
            if isinstance(statement, Op) and isinstance(statement.target, OpOverload):
                self._note(statement, statement.target)

    def _lower(self, statement: Statement) -> None:
        if isinstance(statement, If):
            control_flow.lower_if(self.bindings, statement, self.run)
        elif isinstance(statement, Loop):
            control_flow.lower_loop(self.bindings, statement, self.run)
        elif isinstance(statement, Guard):
            self.bindings.guard(statement.condition)
        elif isinstance(statement.target, OpOverload):
            nodes = self.context.recorder.nodes
            first_node = len(nodes)
            args, kwargs = map_leaves(self.bindings.resolved, [statement.args, statement.kwargs])
            results = self.context.lower(statement.target, args, kwargs, statement.results)
            _name_after(statement.origin.step, results, nodes[first_node:])
            for variable, alias in zip(leaves(statement.results), leaves(results), strict=False):
                if isinstance(variable, Variable) and variable not in self.bindings.values:
                    self.bindings.define(variable, alias)
        else:
            self.bindings.values[statement.results] = self._list_op(
                statement, *map(self.bindings.resolved, statement.args)
            )

    def _list_op(self, call: Op, items: Any = None, *args: Any) -> Alias | Items:
        context, result = self.context, call.results
        if call.target is lists.new_list:
            return Items(self.bindings.dtype_of(result))
        if result.dtype.is_complex:
            raise Unsupported("a list with a dynamic length cannot hold complex tensors")
        if call.target is lists.list_insert:
            item, index = self.bindings.contents(args[0], result), context.sizes.number(args[1])
            return items.inserted(item, index, is_uniform=RAGGED not in result.shape)
        if call.target is lists.list_erase:
            return items.without(context.sizes.number(args[0]))
        shape = list(map(context.symbols.label, result.shape))
        if call.target is lists.list_item:
            return self.bindings.holding(items.item(context.sizes.number(args[0])).shaped(shape), result)
        sizes = list(map(context.sizes.number, result.shape)) if items.sequence is None else []
        joined = items.joined(*args, sizes).shaped(shape)
        if heap := context.heap_of(call.args[0]):
            joined = heap.at(joined, result).read()
        self.bindings.define(result, Alias.fresh(conform(joined, result, context.sizes, context.symbols), result))
        return self.bindings.values[result]

    def _note(self, call: Op, target: OpOverload) -> None:
        origin, route = call.origin, self.context.route
        if route == "missing" or variables_in(call.results):
            tensors = variables_in(list(operands_of(call))) or variables_in(call.results)
            self.calls.append(Call(origin, route, tuple(dict.fromkeys(tensor.dtype for tensor in tensors))))
            requests = requests_in(target.overloadpacket.__name__, bind(target, call.args, call.kwargs))
            self.dropped += [DroppedRequest(origin.op, request, origin.source) for request in requests]


def _name_after(step: str, result: object, nodes: Sequence[ir.Node]) -> None:
    """So that a value in the file can be compared with the step of the program that it came from."""
    results = result if isinstance(result, list) else [result]
    made_here = set(nodes)
    for index, alias in enumerate(results):
        value = alias.read() if isinstance(alias, Alias) else None
        if isinstance(value, Value) and value.producer() in made_here:
            value.name = f"{step}.{index}" if isinstance(result, list) else step
