"""The program's If and Loop as ONNX's. What their blocks write to outer storages becomes more results."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from exporter.lowering.checks import no_checks
from exporter.lowering.lists import Items, sequence_type
from exporter.lowering.memory.aliases import Alias, Memory, next_version
from exporter.lowering.sizes import dtype_of_number
from exporter.program import lists
from exporter.program.expressions import Expr
from exporter.program.statements import Block, If, Loop, Op, blocks_of, operands_of, variables_in, walk
from exporter.program.tensors import RAGGED, ListVariable, Variable
from onnx_ops.core import BOOL, INT64, Complex, Value, constant, emit, op, reshape
from onnx_ops.core.dtypes import PART_OF

if TYPE_CHECKING:
    from exporter.lowering.interpreter import StatementLowerer


class _Crossing:
    """Takes values into and out of a statement's subgraphs, which pass only real tensors and sequences."""

    def __init__(self, interpreter: StatementLowerer, statement: If | Loop) -> None:
        self.interpreter, self.context = interpreter, interpreter.context
        self.recorder = interpreter.context.recorder
        inner = [statement, *(one for block in blocks_of(statement) for one in walk(block))]
        bound = interpreter.values
        used = variables_in([[*operands_of(one), getattr(one, "results", ())] for one in inner])
        for variable in used:  # a view that was brought up to date in a subgraph could not be used outside it
            if isinstance(alias := bound.get(variable), Alias):
                alias.read()
        written = [variable for one in inner if isinstance(one, Op) for variable in one.written]
        outer = {one.storage: alias for one in used if isinstance(alias := bound.get(one), Alias)}
        storages = [outer[variable.storage].storage for variable in written if variable.storage in outer]
        heaps = [heap.root.storage for variable in used if (heap := self.context.heap_of(variable))]
        self.storages: list[Memory] = list(dict.fromkeys([*storages, *heaps]))
        self.before = [storage.value for storage in self.storages]
        self._heaps = set(heaps)

    def set_storages(self, values: Iterable[Any]) -> None:
        for storage, value in zip(self.storages, values, strict=True):
            storage.value, storage.version = value, next_version()

    def storage_parts(self) -> list[Value]:
        return _parts(storage.value for storage in self.storages)

    def take_storages(self, parts: Iterator[Value]) -> None:
        def like(old: Value, storage: Memory) -> Value:
            value = next(parts)
            value.type = old.type
            return value.shaped([None] if storage in self._heaps else old.dims)

        self.set_storages(
            [
                Complex(like(old.real, storage), like(old.imag, storage))
                if isinstance(old, Complex)
                else like(old, storage)
                for old, storage in zip(self.before, self.storages, strict=True)
            ]
        )

    def parts_of(self, operands: Iterable[Any], likes: Iterable[Variable | Expr]) -> list[Value]:
        return _parts(map(self._value_of, operands, likes))

    def _value_of(self, operand: Any, like: Variable | Expr) -> Any:
        if isinstance(like, Expr):
            return constant(self.context.sizes.number(operand), dtype_of_number(like))
        held = self.interpreter.resolved(operand)
        return held.as_sequence() if isinstance(held, Items) else self.interpreter.contents(held, like)

    def bind(self, defined: Iterable[Variable | Expr], parts: Iterator[Value]) -> None:
        """Give the next of the parts their types, and make them the values of these variables and symbols."""
        context = self.context
        for one in defined:
            if isinstance(one, Expr):
                value = next(parts)
                value.type = ir.TensorType(dtype_of_number(one))
                context.sizes.learn_number(op.Identity(value.shaped([])).as_number(), one)
                continue
            dtype = self.interpreter.dtype_of(one)
            values = [next(parts) for _ in range(2 if dtype in PART_OF else 1)]
            if isinstance(one, ListVariable):
                values[0].type = sequence_type(dtype)
                self.interpreter.values[one] = Items(dtype, values[0])
                continue
            for value in values:
                value.type = ir.TensorType(PART_OF.get(dtype, dtype))
                value.shaped(map(context.symbols.label, one.shape))
            self.interpreter.values[one] = self.interpreter.holding(
                Complex(*values) if len(values) > 1 else values[0], one
            )

    def subgraph(
        self, block: Block, formals: Sequence[Value], body: Callable[[], Sequence[Value]]
    ) -> tuple[ir.Graph, bool]:
        """With a last output for the checks in it, if there are any."""
        interpreter, tokens = self.interpreter, list[Value]()

        def run(*_: Value) -> Sequence[Value]:
            with interpreter.inside(block) as checks:
                outputs = body()
                tokens.extend(checks)
                return [*outputs, sum(checks[1:], checks[0]) if checks else no_checks()]

        metadata = self.recorder.metadata
        graph = self.recorder.subgraph(formals, run)
        self.recorder.metadata = metadata
        return graph, bool(tokens)


def _parts(tensors: Iterable[Any]) -> list[Value]:
    return [part for one in tensors for part in ((one.real, one.imag) if isinstance(one, Complex) else (one,))]


def lower_if(interpreter: StatementLowerer, statement: If) -> None:
    crossing = _Crossing(interpreter, statement)
    condition = interpreter.context.sizes.number(statement.condition)

    def side(block: Block) -> tuple[ir.Graph, bool]:
        def body() -> list[Value]:
            crossing.set_storages(crossing.before)
            interpreter.run(block.statements)
            return [*crossing.parts_of(block.outputs, statement.results), *crossing.storage_parts()]

        return crossing.subgraph(block, [], body)

    (then, then_checks), (otherwise, other_checks) = side(statement.then), side(statement.otherwise)
    *results, token = emit("If", condition, then_branch=then, else_branch=otherwise)
    _finish(crossing, statement.results, results, token if then_checks or other_checks else None)
    token.type, token.shape = ir.TensorType(INT64), ir.Shape([1])


def _finish(crossing: _Crossing, defined: Sequence[Any], results: Sequence[Value], token: Value | None) -> None:
    count = len(results) - len(_parts(crossing.before))
    crossing.take_storages(iter(results[count:]))
    crossing.bind(defined, iter(results[:count]))
    if token is not None:
        crossing.interpreter.checks.append(token)


def lower_loop(interpreter: StatementLowerer, loop: Loop) -> None:
    crossing, context = _Crossing(interpreter, loop), interpreter.context
    recorder, number = context.recorder, context.sizes.number
    gathered = _gathered(interpreter, loop)
    places = [place for place in range(len(loop.parameters)) if place not in gathered]
    parameters, results = ([whole[place] for place in places] for whole in (loop.parameters, loop.results))
    initial = [*crossing.parts_of([loop.initial[place] for place in places], parameters), *crossing.storage_parts()]
    index, proceed = (recorder.new_value(dtype, ir.Shape(())) for dtype in (INT64, BOOL))
    formals, earlier_checks = [recorder.new_value(None) for _ in initial], recorder.new_value(INT64, ir.Shape([1]))
    rows: list[Value] = []

    def body() -> list[Value]:
        context.sizes.learn_number(op.Identity(index).as_number(), loop.index)
        _finish(crossing, parameters, formals, None)
        for place in gathered:
            interpreter.values[loop.parameters[place]] = Items(interpreter.dtype_of(loop.parameters[place]))  # type: ignore[index, arg-type]
        interpreter.run(loop.body.statements)
        again, *following = loop.body.outputs
        for place in gathered:
            (row,) = interpreter.resolved(following[place]).runs
            rows.append(op.Squeeze(row, [0]))
        carried = crossing.parts_of([following[place] for place in places], parameters)
        if interpreter.checks:
            interpreter.checks.append(earlier_checks)
        return [constant(number(again), BOOL), *carried, *crossing.storage_parts(), *rows]

    graph, has_checks = crossing.subgraph(loop.body, [index, proceed, *formals, earlier_checks], body)
    graph.outputs.insert(1 + len(initial), graph.outputs.pop())  # what is carried comes before what is gathered
    count = None if loop.count is None else constant(number(loop.count), INT64)
    outputs = emit("Loop", count, constant(number(loop.condition), BOOL), *initial, no_checks(), body=graph)
    token = outputs[len(initial)]
    token.type, token.shape = ir.TensorType(INT64), ir.Shape([1])
    _finish(crossing, results, outputs[: len(initial)], token if has_checks else None)
    for place, run in zip(gathered, outputs[len(initial) + 1 :], strict=True):
        before, result = interpreter.resolved(loop.initial[place]), loop.results[place]
        run.type = ir.TensorType(before.dtype)
        sizes = [number(size) for size in result.shape]  # type: ignore[union-attr]
        # After no round at all, ONNX Runtime makes up the sizes of the rows.
        run = reshape(run, [run.shaped([None] * (1 + len(sizes))).size(0), *sizes])
        interpreter.values[result] = before.extended(run)  # type: ignore[index]


def _gathered(interpreter: StatementLowerer, loop: Loop) -> list[int]:
    """The lists to which each round appends just one tensor, of a fixed shape, and that it does not read."""
    statements = [loop, *walk(loop.body)]
    reads = collections.Counter(variables_in([list(operands_of(one)) for one in statements]))
    ops = (one for one in loop.body.statements if isinstance(one, Op) and one.target is lists.list_insert)
    appends = {one.results: one.args[0] for one in ops if one.args[2] is None}
    return [
        place
        for place, (parameter, following) in enumerate(zip(loop.parameters, loop.body.outputs[1:], strict=True))
        if isinstance(parameter, ListVariable)
        and RAGGED not in parameter.shape
        and appends.get(following) is parameter
        and reads[parameter] == reads[following] == 1  # type: ignore[index]
        and interpreter.resolved(loop.initial[place]).sequence is None
    ]
