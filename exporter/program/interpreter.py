"""Running a program on real tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from exporter.program import expressions as ex
from exporter.program.device_asserts import check_operands_on_gpu
from exporter.program.expressions import Expr
from exporter.program.statements import Block, If, Loop, Op, Statement
from exporter.program.tensors import ListVariable, Variable
from onnx_ops.core.arguments import leaves, map_leaves
from onnx_ops.torch_internals import OpOverload


class Interpreter:
    """Required conditions are not checked. Writes reach the tensors that it is given."""

    def __init__(self) -> None:
        self.tensors: dict[Variable, Any] = {}
        self.numbers: dict[Expr, Any] = {}  # the symbols

    def bind(self, defined: object, value: Any) -> None:
        """Give a value to a variable or a number, and so to the symbols that it is the first to hold."""
        if isinstance(defined, Variable):
            self.tensors[defined] = value
            if not isinstance(defined, ListVariable):
                for size, actual in zip(defined.type.shape, value.shape, strict=False):
                    self.bind(size, actual)
        elif isinstance(defined, Expr) and not defined.symbols <= self.numbers.keys():
            factor, rest, constant = ex.primitive(defined) if defined.op == "sum" else (1, defined, 0)
            if rest.op == "symbol":
                self.numbers[rest] = (value - constant) // factor if defined.op == "sum" else value

    def value(self, operand: object) -> Any:
        if isinstance(operand, Expr):
            return ex.evaluate(operand, {symbol: self.numbers[symbol] for symbol in operand.symbols})
        return self.tensors[operand] if isinstance(operand, Variable) else operand

    def run(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            self.step(statement)

    def step(self, statement: Statement) -> None:
        if isinstance(statement, Op):
            args, kwargs = map_leaves(self.value, [statement.args, statement.kwargs])
            if statement.written and torch.Tag.inplace_view in getattr(statement.target, "tags", ()):
                args[0] = args[0].detach()  # the variable that it was keeps its shape
            if isinstance(statement.target, OpOverload):
                check_operands_on_gpu(statement.target, args, kwargs)
            returned = statement.target(*args, **kwargs)
            values = [returned] if isinstance(statement.results, ListVariable) else leaves(returned)
            self._bind_all(leaves(statement.results), values)
        elif isinstance(statement, If):
            block = statement.then if self.value(statement.condition) else statement.otherwise
            self._bind_all(statement.results, self._outputs(block))
        elif isinstance(statement, Loop):
            proceed, *carried = map(self.value, [statement.condition, *statement.initial])
            for index in itertools.islice(itertools.count(), self.value(statement.count)):
                if not proceed:
                    break
                parameters = [statement.index, *statement.parameters]
                proceed, *carried = self._outputs(statement.body, parameters, [index, *carried])
            self._bind_all(statement.results, carried)

    def _outputs(self, block: Block, parameters: Sequence[object] = (), values: Sequence[object] = ()) -> list[object]:
        outer = dict(self.numbers)  # a block's symbols are new each time that it runs
        self._bind_all(parameters, values)
        self.run(block.statements)
        outputs, self.numbers = list(map(self.value, block.outputs)), outer
        return outputs

    def _bind_all(self, defined: Iterable[object], values: Iterable[object]) -> None:
        for operand, value in zip(defined, values, strict=False):
            self.bind(operand, value)
