"""Value numbering: two operands get one number if the same ops compute them from the same leaves."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence

from exporter.capture.values import may_draw
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.statements import Guard, If, Loop, Op, Statement, variables_in
from exporter.program.symbols import simplified
from exporter.program.tensors import ListVariable, Storage, Variable
from onnx_ops.core.arguments import leaves

Table = dict[Hashable, int]  # shared by the numberings that are compared


class Numbering:
    def __init__(self, table: Table, given: Mapping[Variable | Expr, Hashable], draws: Hashable = None) -> None:
        """`draws` tells this run's random numbers from those of another."""
        self.values, self.draws = dict(given), draws
        self.expressions: dict[Expr, int] = {}  # those whose numbers are settled, whatever their symbols'
        self.versions: dict[Storage | None, int] = {}  # after the latest write; None for memory with other names
        self._table, self._merged = table, set[Storage]()

    def of(self, operand: object) -> int:
        if isinstance(operand, Variable):
            versions = self.versions.get(operand.storage), self.versions.get(None)
            return self._number(self.values.get(operand, operand), *versions)
        if isinstance(operand := simplified(operand), Expr):
            numbers = dict(self.expressions)
            return ex.fold(operand, lambda part: self._of_expression(part, numbers), numbers)
        if isinstance(operand, (list, tuple)):
            return self._number("list", *map(self.of, operand))
        return self._number(type(operand), repr(operand) if type(operand) is float else operand)

    def run(self, statements: Iterable[Statement]) -> frozenset[int]:
        """Gives the guards."""
        guards: set[int] = set()
        for statement in statements:
            if isinstance(statement, Guard):
                guards.add(self.of(statement.condition))
            elif isinstance(statement, Op):
                self._op(statement)
            else:
                guards |= self._if(statement) if isinstance(statement, If) else self._loop(statement)
        return frozenset(guards)

    def _number(self, *key: object) -> int:
        return self._table.setdefault(key, len(self._table))

    def _of_expression(self, part: Expr, numbers: Mapping[Expr, int]) -> int:
        if part.op == "symbol":
            return self._number(self.values.get(part, part))
        if part.op == "sum":
            return self._number(frozenset((c, *sorted(numbers[atom] for atom in term)) for term, c in part.args))
        return self._number(part.op, *(numbers[arg] if isinstance(arg, Expr) else self.of(arg) for arg in part.args))

    def _define(self, results: Iterable[object], numbers: Iterable[Hashable]) -> None:
        for result, number in zip(results, numbers, strict=False):
            sizes = result.shape if isinstance(result, Variable) else [result]
            for place, symbol in enumerate(ex.by_age(ex.symbols_in(sizes) - self.values.keys())):
                self.values[symbol] = number, place
            if isinstance(result, Variable):
                self.values.setdefault(result, number)

    def _op(self, op: Op) -> None:
        is_random = may_draw(op.target, op.args, op.kwargs)
        number = self._number(op.target, self.of([op.args, [*op.kwargs.items()]]), self.draws if is_random else None)
        results = list(leaves(op.results))
        self._define(results, ((number, place) for place in range(len(results))))
        if any(isinstance(operand, ListVariable) for operand in variables_in(op.args)):
            self._merged.update(result.storage for result in variables_in(results))
        for variable in op.written:
            self.versions[None if variable.storage in self._merged else variable.storage] = number

    def _if(self, statement: If) -> frozenset[int]:
        condition, before, sides = self.of(statement.condition), self.versions, []
        for block in (statement.then, statement.otherwise):
            self.versions = dict(before)
            guards = self.run(block.statements)
            sides.append((guards, list(map(self.of, block.outputs)), self.versions))
        (guards, outputs, versions), (other_guards, other_outputs, other_versions) = sides

        def either(first: int | None, second: int | None) -> int:
            return first if first is not None and first == second else self._number(condition, first, second)

        self.versions = {key: either(versions.get(key), other_versions.get(key)) for key in versions | other_versions}
        self._meet(statement.results, map(either, outputs, other_outputs))
        return guards if guards == other_guards else frozenset([self._number(condition, guards, other_guards)])

    def _loop(self, loop: Loop) -> frozenset[int]:
        start, before = self.of([loop.count, loop.condition, loop.initial]), dict(self.versions)
        formals = [loop.index, *loop.parameters]
        self._meet(formals, ((start, place) for place in range(len(formals))))
        guards = self.run(loop.body.statements)
        written = {key: version for key, version in self.versions.items() if before.get(key) != version}
        whole = self._number(start, self.of(loop.body.outputs), frozenset(written.values()))
        self.versions |= {key: self._number(whole, version) for key, version in written.items()}
        self._meet(loop.results, ((whole, place) for place in range(len(loop.results))))
        return frozenset([self._number(whole, guards)]) if guards else guards

    def _meet(self, results: Sequence[Variable | Expr], numbers: Iterable[Hashable]) -> None:
        self._define(results, numbers)
        self._merged.update(result.storage for result in variables_in(list(results)))
