"""A program as text, for a bug report or a test."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from exporter.program.expressions import Expr
from exporter.program.statements import Block, Guard, If, Loop, Op, Program, Statement
from exporter.program.tensors import RAGGED, ListVariable, Storage, Variable

_INDENT = "    "


def listing(program: Program, input_names: Sequence[str]) -> str:
    return "\n".join(_Listing(program).lines(input_names))


class _Listing:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._names: dict[Variable, str] = {}
        self._taken: set[str] = set()
        self._owners: dict[Storage, str] = {}  # the first variable in each memory

    def lines(self, input_names: Sequence[str]) -> Iterator[str]:
        for name, operand in zip(input_names, self._program.inputs, strict=True):
            yield f"input {self._defined(operand, name)}"
        for weight in self._program.weights:
            yield f"weight {self._defined(weight.variable, weight.name)}"
        yield from self._block(self._program.body, "return")

    def _block(self, block: Block, ending: str) -> Iterator[str]:
        for statement in block.statements:
            first, *rest = self._statement(statement)
            where = statement.origin.source.partition(": ")[0]
            yield f"{first}  # {where}" if where else first
            yield from rest
        yield f"{ending} {self._listed(block.outputs)}".rstrip()

    def _inner(self, block: Block) -> list[str]:
        return [_INDENT + line for line in self._block(block, "yield")]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Guard():
                return [f"guard {self._text(statement.condition)}"]
            case Op():
                keywords = (f"{name}={self._text(value)}" for name, value in statement.kwargs.items())
                head, body = f"{statement.origin.op}({', '.join([*map(self._text, statement.args), *keywords])})", []
            case If():
                head = f"if {self._text(statement.condition)}:"
                body = [*self._inner(statement.then), "else:", *self._inner(statement.otherwise)]
            case Loop():
                carried = self._defined(statement.parameters, f"{statement.origin.step}_in")
                count = "" if statement.count is None else f" < {self._text(statement.count)}"
                head = f"loop {self._text(statement.index)}{count} while {self._text(statement.condition)}"
                head += f" with {carried} = {self._listed(statement.initial)}:"
                body = self._inner(statement.body)
        results = self._defined(statement.results, statement.origin.step)
        return [f"{results} = {head}" if results else head, *body]

    def _defined(self, result: object, name: str) -> str:
        """With its type, and the variable whose memory it is a view of."""
        if isinstance(result, (list, tuple)):
            return ", ".join(self._defined(part, name) for part in result)
        if not isinstance(result, Variable) or result in self._names:
            return "" if result is None else self._text(result)
        name = self._names[result] = f"{name}.{len(self._names)}" if name in self._taken else name
        self._taken.add(name)
        sizes = ", ".join("?" if size is RAGGED else self._text(size) for size in result.shape)
        kind = f"{str(result.dtype).removeprefix('torch.')}[{sizes}]"
        owner = self._owners.setdefault(result.storage, name)
        declared = f"{name}: list of {kind}" if isinstance(result, ListVariable) else f"{name}: {kind}"
        return declared if owner == name else f"{declared} in {owner}"

    def _listed(self, operands: Sequence[object]) -> str:
        return ", ".join(map(self._text, operands))

    def _text(self, operand: object) -> str:
        if isinstance(operand, (list, tuple)):
            return f"[{self._listed(operand)}]"
        if isinstance(operand, Variable):
            return self._names.get(operand, "?")
        return self._program.symbols.printer.text(operand) if isinstance(operand, Expr) else repr(operand)
