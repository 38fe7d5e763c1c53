"""A program: calls of ATen ops as the model made them, in blocks that read the variables around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from exporter.graph.origin import Origin
from exporter.program.expressions import Condition, Expr, Number, Size
from exporter.program.symbols import Scope, Symbols
from exporter.program.tensors import Variable
from onnx_ops.core.arguments import leaves

Operand: TypeAlias = Variable | Number


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """A result may be an argument, as in `x.add_(1)`. A symbol is defined by the first result that holds it."""

    target: Callable[..., Any]  # an ATen op, or a function of `lists`
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Any  # operands, nested as the op returns them
    written: Sequence[Variable]
    origin: Origin


@dataclasses.dataclass(eq=False)
class Block:
    scope: Scope
    statements: list[Statement] = dataclasses.field(default_factory=list)
    outputs: list[Operand] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class If:
    condition: Expr
    then: Block
    otherwise: Block
    results: list[Variable | Expr]
    origin: Origin


@dataclasses.dataclass(eq=False)
class Loop:
    """Runs at most `count` times, and while a condition holds. The body gives that condition, then the next values."""

    count: Size | None
    condition: Condition
    initial: list[Operand]
    index: Expr
    parameters: list[Variable | Expr]
    body: Block
    results: list[Variable | Expr]
    origin: Origin


@dataclasses.dataclass(eq=False)
class Guard:
    """What follows is right only if the condition holds."""

    condition: Expr
    origin: Origin


Statement: TypeAlias = Op | If | Loop | Guard


@dataclasses.dataclass(frozen=True)
class Weight:
    """A tensor that the model holds or makes from Python's numbers."""

    name: str
    tensor: torch.Tensor
    variable: Variable


@dataclasses.dataclass(frozen=True)
class Program:
    symbols: Symbols
    inputs: Sequence[Variable | Size]
    weights: Sequence[Weight]
    body: Block


def blocks_of(statement: Statement) -> Sequence[Block]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, Loop) else ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    for statement in block.statements:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)


def operands_of(statement: Statement) -> Iterator[Any]:
    """What a statement reads, apart from the statements inside it."""
    if isinstance(statement, Op):
        yield from leaves([statement.args, statement.kwargs])
        return
    yield statement.condition
    if isinstance(statement, Loop):
        yield from (statement.count, *statement.initial)
    for block in blocks_of(statement):
        yield from block.outputs


def variables_in(nested: object) -> list[Variable]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Variable)]
