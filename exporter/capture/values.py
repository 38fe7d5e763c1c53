"""The values of tensors and numbers in a trace: known ones, and those that the example happens to give."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from exporter.capture.weights import Weights
from exporter.isolation.randomness import private_randomness
from exporter.program.expressions import Expr
from exporter.program.interpreter import Interpreter
from exporter.program.statements import Block, Guard, Op, Operand, Statement, blocks_of, variables_in, walk
from exporter.program.symbols import sample
from exporter.program.tensors import Storage, Variable
from exporter.torch_internals import storage_id, untraced
from onnx_ops.core.arguments import bind, leaves
from onnx_ops.torch_internals import OpOverload

aten = torch.ops.aten
_FILLED_LIKE = (aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full)


class KnownValues:
    """What follows from constants, and from weights that the model does not change."""

    def __init__(self, weights: Weights, mutable: set[int]) -> None:
        self.history: list[tuple[Op, Block]] = []
        self.shared: set[Storage] = set()  # these passed through an If, a Loop or a list, so they have other names
        self.trusted: set[Variable] = set()  # weights whose values the trace has used
        self.uses = 0  # how many values it has given
        self._weights, self._mutable = weights, mutable

    def of(self, variable: Variable, open_blocks: Sequence[Block]) -> torch.Tensor | None:
        found = self._slice(variable, open_blocks)
        if found is None:
            return None
        ops, leaves = found
        weights = [self._weights.by_variable.get(leaf) for leaf in leaves]
        written = {variable.storage for op in ops for variable in op.written}
        interpreter = Interpreter()
        with untraced():
            for weight in weights:
                if weight is None or weight.variable.storage in written or weight.tensor.is_meta:
                    return None
                if storage_id(weight.tensor) in self._mutable:
                    return None
                interpreter.bind(weight.variable, weight.tensor.detach())
            interpreter.run(ops)
        self.trusted |= leaves
        self.uses += 1
        return interpreter.value(variable)

    def when_made(self, variable: Variable) -> torch.Tensor | None:
        """Its value before any write. That of `zeros_like` is known, whatever it is like."""
        history = self.history
        place = next((at for at, (op, _) in enumerate(history) if op.results is variable), None)
        if place is None or not variable.type.is_static:
            return None
        op, block = history[place]
        if getattr(op.target, "overloadpacket", None) in _FILLED_LIKE and _is_repeatable(op):
            with untraced():
                like = torch.empty(list(map(sample, variable.shape)), dtype=variable.dtype, device=variable.type.device)
                return op.target(like, *op.args[1:], **op.kwargs)
        earlier = KnownValues(self._weights, set())
        earlier.history, earlier.shared = history[: place + 1], self.shared
        with untraced():
            value = earlier.of(variable, [block])
            return None if value is None else value.clone()

    def _slice(self, variable: Variable, open_blocks: Sequence[Block]) -> tuple[list[Op], set[Variable]] | None:
        """The ops that a variable's value comes from, and the variables that none of them makes."""
        wanted, storages, ops = {variable}, {variable.storage}, []
        for op, block in reversed(self.history):
            writes = any(written.storage in storages for written in op.written)
            made = wanted.intersection(variables_in(op.results)).difference(variables_in([op.args, op.kwargs]))
            if writes or made:
                if (writes and block not in open_blocks) or not _is_repeatable(op):
                    return None
                operands = variables_in([op.args, op.kwargs])
                wanted = wanted.difference(made).union(operands)
                storages.update(operand.storage for operand in operands)
                ops.append(op)
        return None if storages & self.shared else (ops[::-1], wanted)


def may_draw(target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """PyTorch marks dropout, attention and recurrent layers as random, whether or not their dropout is on."""
    if not isinstance(target, OpOverload) or torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    named = bind(target, args, kwargs)
    return not any(named.get(switch, True) in (0, False) for switch in ("train", "training", "dropout_p", "dropout"))


def _is_repeatable(op: Op) -> bool:
    if not hasattr(op.target, "tags") or torch.Tag.nondeterministic_seeded in op.target.tags:
        return False
    return not any(isinstance(leaf, Expr) for leaf in leaves([op.args, op.kwargs]))


class ExampleValues:
    """Runs the program so far on the example, but only if asked for a number that depends on data."""

    def __init__(self, weights: Weights, body: Block) -> None:
        self._weights, self._body = weights, body
        self._inputs: dict[Operand, object] = {}
        self._latest = Interpreter()
        self._statements_run = 0
        self._written: set[Storage] = set()  # the interpreter has its own copies of these

    def add_input(self, operand: Operand, example: object) -> None:
        self._inputs[operand] = example
        self._latest.bind(operand, example)
        self._statements_run = 0

    def given(self, operand: Operand) -> object:
        return self._inputs[operand]

    @property
    def numbers(self) -> dict[Expr, int | float]:
        return dict(self._latest.numbers)

    def is_input(self, variable: Variable) -> bool:
        return variable in self._inputs

    def of(self, operand: object, *, run: bool = True) -> Any:
        """None for what exists only inside a block."""
        if not self._has(operand) and run and self._statements_run < len(self._body.statements):
            self._run()
        return self._latest.value(operand) if self._has(operand) else None

    def block_that_fails(self) -> Block | None:
        """The one with a guard that turns the example itself away."""
        inner = (block for statement in walk(self._body) for block in blocks_of(statement))
        homes = {step: block for block in inner for step in block.statements if isinstance(step, Guard)}
        if not homes:
            return None
        weights = {variable: weight.tensor for variable, weight in self._weights.by_variable.items()}
        with untraced(), private_randomness():
            try:
                interpreter_over_copies(self._inputs | weights, self._body, _Guarded).run(self._body.statements)
            except _Failed as failure:
                return homes.get(failure.args[0])
            except (RuntimeError, IndexError, KeyError):  # which lowering or validation will explain
                return None
        return None

    def _has(self, operand: object) -> bool:
        if isinstance(operand, Expr):
            return operand.symbols <= self._latest.numbers.keys()
        return not isinstance(operand, Variable) or operand in self._latest.tensors

    def _run(self) -> None:
        weights = {variable: weight.tensor for variable, weight in self._weights.by_variable.items()}
        new = Block(self._body.scope, self._body.statements[self._statements_run :])
        written = _may_be_written(walk(new))
        known = {operand.storage for operand in self._inputs | weights if isinstance(operand, Variable)}
        with untraced(), private_randomness():
            if self._statements_run and written & known <= self._written:  # or a long path would take quadratic time
                for variable in weights.keys() - self._latest.tensors.keys():
                    self._latest.bind(variable, weights[variable].detach())
                self._latest.run(new.statements)
            else:
                interpreter = interpreter_over_copies(self._inputs | weights, self._body)
                interpreter.run(self._body.statements)
                self._latest, self._written = interpreter, _may_be_written(walk(self._body)) & known
        self._statements_run = len(self._body.statements)


class _Failed(Exception):
    pass


class _Guarded(Interpreter):
    def step(self, statement: Statement) -> None:
        if isinstance(statement, Guard) and not self.value(statement.condition):
            raise _Failed(statement)
        super().step(statement)


def interpreter_over_copies(
    given: Mapping[Any, Any], body: Block, kind: type[Interpreter] = Interpreter
) -> Interpreter:
    interpreter, at_risk = kind(), _may_be_written(walk(body))
    for operand, value in given.items():
        if isinstance(operand, Variable):
            value = value.detach().clone() if operand.storage in at_risk else value.detach()
        interpreter.bind(operand, value)
    return interpreter


def _may_be_written(statements: Iterable[Statement]) -> set[Storage]:
    variables: list[Variable] = []
    for statement in statements:
        if isinstance(statement, Op):
            variables += statement.written if hasattr(statement.target, "tags") else variables_in(statement.args)
        else:
            outputs = [block.outputs for block in blocks_of(statement)]
            variables += variables_in([getattr(statement, "initial", ()), outputs])
    return {variable.storage for variable in variables}
