"""The program's If and Loop as ONNX's. What their blocks write to outer storages becomes more results."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from exporter.lowering.bindings import Bindings
from exporter.lowering.guards import no_guards
from exporter.lowering.lists import Items, sequence_type
from exporter.lowering.memory.aliases import Alias, Memory, next_version
from exporter.lowering.sizes import dtype_of_number
from exporter.program import lists
from exporter.program.counters import note_counters
from exporter.program.expressions import Expr
from exporter.program.intervals import Range, hull
from exporter.program.statements import Block, If, Loop, Op, Operand, blocks_of, operands_of, variables_in, walk
from exporter.program.tensors import RAGGED, ListVariable, Variable
from onnx_ops.core import BOOL, INT64, Complex, Tensor, Value, constant, emit, op, reshape, to_parts
from onnx_ops.core.dtypes import PART_OF

Run = Callable[[Block], None]  # lowers the statements of a block


class _Crossing:
    """Takes values into and out of a statement's subgraphs, which pass only real tensors and sequences."""

    def __init__(self, bindings: Bindings, statement: If | Loop) -> None:
        self.bindings, self.context = bindings, bindings.context
        self.recorder = bindings.context.recorder
        inner = [statement, *(step for block in blocks_of(statement) for step in walk(block))]
        bound = bindings.values
        used = variables_in([[*operands_of(step), getattr(step, "results", ())] for step in inner])
        for variable in used:  # a view that was brought up to date in a subgraph could not be used outside it
            if isinstance(alias := bound.get(variable), Alias):
                alias.read()
        written = [variable for step in inner if isinstance(step, Op) for variable in step.written]
        outer = {variable.storage: alias for variable in used if isinstance(alias := bound.get(variable), Alias)}
        storages = [outer[variable.storage].storage for variable in written if variable.storage in outer]
        heaps = [heap.root.storage for variable in used if (heap := self.context.heap_of(variable))]
        self.storages: list[Memory] = list(dict.fromkeys([*storages, *heaps]))
        self.before = [storage.value for storage in self.storages]
        self._heaps = set(heaps)

    def set_storages(self, values: Iterable[Tensor]) -> None:
        for storage, value in zip(self.storages, values, strict=True):
            storage.value, storage.version = value, next_version()

    def storage_parts(self) -> list[Value]:
        return to_parts(storage.value for storage in self.storages)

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

    def parts_of(self, operands: Iterable[Operand], likes: Iterable[Variable | Expr]) -> list[Value]:
        return to_parts(map(self._value_of, operands, likes))

    def _value_of(self, operand: Operand, like: Variable | Expr) -> Tensor:
        if isinstance(like, Expr):
            return constant(self.context.sizes.number(operand), dtype_of_number(like))
        held = self.bindings.resolved(operand)
        return held.as_sequence() if isinstance(held, Items) else self.bindings.contents(held, like)

    def bind(self, defined: Iterable[Variable | Expr], parts: Iterator[Value]) -> None:
        """Give the next of the parts their types, and make them the values of these variables and symbols."""
        context = self.context
        for target in defined:
            if isinstance(target, Expr):
                value = next(parts)
                value.type = ir.TensorType(dtype_of_number(target))
                context.sizes.learn_number(op.Identity(value.shaped([])).as_number(), target)
                continue
            dtype = self.bindings.dtype_of(target)
            values = [next(parts) for _ in range(2 if dtype in PART_OF else 1)]
            if isinstance(target, ListVariable):
                values[0].type = sequence_type(dtype)
                self.bindings.values[target] = Items(dtype, values[0])
                continue
            for value in values:
                value.type = ir.TensorType(PART_OF.get(dtype, dtype))
                value.shaped(map(context.symbols.label, target.shape))
            contents = Complex(*values) if len(values) > 1 else values[0]
            self.bindings.values[target] = self.bindings.holding(contents, target)

    def subgraph(
        self, block: Block, formals: Sequence[Value], body: Callable[[], Sequence[Value]]
    ) -> tuple[ir.Graph, bool]:
        """With a last output for the guards in it, if there are any."""
        bindings, tokens = self.bindings, list[Value]()

        def record(*_: Value) -> Sequence[Value]:
            with bindings.inside(block) as inner:
                outputs = body()
                tokens.extend(inner)
                return [*outputs, sum(inner[1:], inner[0]) if inner else no_guards()]

        metadata = self.recorder.metadata
        graph = self.recorder.subgraph(formals, record)
        self.recorder.metadata = metadata
        return graph, bool(tokens)


def lower_if(bindings: Bindings, statement: If, run: Run) -> None:
    crossing = _Crossing(bindings, statement)
    condition = bindings.context.sizes.number(statement.condition)
    ranges: dict[Expr, list[Range]] = collections.defaultdict(list)

    def side(block: Block) -> tuple[ir.Graph, bool]:
        def body() -> list[Value]:
            crossing.set_storages(crossing.before)
            run(block)
            for result, output in zip(statement.results, block.outputs, strict=True):
                if isinstance(result, Expr) and not isinstance(output, Variable):
                    ranges[result].append(bindings.context.sizes.overflow.range_of(output))
            return [*crossing.parts_of(block.outputs, statement.results), *crossing.storage_parts()]

        return crossing.subgraph(block, [], body)

    (then, then_guards), (otherwise, other_guards) = side(statement.then), side(statement.otherwise)
    for result, sides in ranges.items():
        bindings.context.sizes.overflow.note_range(result, hull(sides))
    *results, token = emit("If", condition, then_branch=then, else_branch=otherwise)
    _finish(crossing, statement.results, results, token if then_guards or other_guards else None)
    token.type, token.shape = ir.TensorType(INT64), ir.Shape([1])


def _finish(
    crossing: _Crossing, defined: Sequence[Variable | Expr], results: Sequence[Value], token: Value | None
) -> None:
    count = len(results) - len(to_parts(crossing.before))
    crossing.take_storages(iter(results[count:]))
    crossing.bind(defined, iter(results[:count]))
    if token is not None:
        crossing.bindings.tokens.append(token)


def lower_loop(bindings: Bindings, loop: Loop, run: Run) -> None:
    crossing, context = _Crossing(bindings, loop), bindings.context
    recorder, number = context.recorder, context.sizes.number
    gathered = _gathered(bindings, loop)
    places = [place for place in range(len(loop.parameters)) if place not in gathered]
    parameters, results = ([whole[place] for place in places] for whole in (loop.parameters, loop.results))
    initial = [*crossing.parts_of([loop.initial[place] for place in places], parameters), *crossing.storage_parts()]
    index, proceed = (recorder.new_value(dtype, ir.Shape(())) for dtype in (INT64, BOOL))
    formals, earlier_guards = [recorder.new_value(None) for _ in initial], recorder.new_value(INT64, ir.Shape([1]))
    rows: list[Value] = []
    note_counters(context.sizes.overflow, loop)

    def body() -> list[Value]:
        context.sizes.learn_number(op.Identity(index).as_number(), loop.index)
        _finish(crossing, parameters, formals, None)
        for parameter, _ in gathered.values():
            bindings.values[parameter] = Items(bindings.dtype_of(parameter))
        run(loop.body)
        again, *following = loop.body.outputs
        for place in gathered:
            (row,) = bindings.resolved(following[place]).runs
            rows.append(op.Squeeze(row, [0]))
        carried = crossing.parts_of([following[place] for place in places], parameters)
        goes_on = constant(number(again), BOOL)
        if bindings.tokens:
            bindings.tokens.append(earlier_guards)
        return [goes_on, *carried, *crossing.storage_parts(), *rows]

    graph, has_guards = crossing.subgraph(loop.body, [index, proceed, *formals, earlier_guards], body)
    graph.outputs.insert(1 + len(initial), graph.outputs.pop())  # what is carried comes before what is gathered
    count = None if loop.count is None else constant(number(loop.count), INT64)
    outputs = emit("Loop", count, constant(number(loop.condition), BOOL), *initial, no_guards(), body=graph)
    token = outputs[len(initial)]
    token.type, token.shape = ir.TensorType(INT64), ir.Shape([1])
    _finish(crossing, results, outputs[: len(initial)], token if has_guards else None)
    for (place, (_, result)), stack in zip(gathered.items(), outputs[len(initial) + 1 :], strict=True):
        before = bindings.resolved(loop.initial[place])
        stack.type = ir.TensorType(before.dtype)
        sizes = [number(size) for size in result.shape]
        # After no iteration at all, ONNX Runtime makes up the sizes of the rows.
        stack = reshape(stack, [stack.shaped([None] * (1 + len(sizes))).size(0), *sizes])
        bindings.values[result] = before.extended(stack)


def _gathered(bindings: Bindings, loop: Loop) -> dict[int, tuple[Variable, Variable]]:
    """The lists to which each iteration appends just one tensor, of a fixed shape, and that it does not read.

    Gives the parameter and the result of each, by its place.
    """
    statements = [loop, *walk(loop.body)]
    reads = collections.Counter[Operand](variables_in([list(operands_of(statement)) for statement in statements]))
    ops = (call for call in loop.body.statements if isinstance(call, Op) and call.target is lists.list_insert)
    appends = {call.results: call.args[0] for call in ops if call.args[2] is None}
    carried = zip(loop.parameters, loop.body.outputs[1:], loop.results, strict=True)
    return {
        place: (parameter, result)
        for place, (parameter, following, result) in enumerate(carried)
        if isinstance(parameter, ListVariable)
        and isinstance(result, Variable)
        and RAGGED not in parameter.shape
        and appends.get(following) is parameter
        and reads[parameter] == reads[following] == 1
        and bindings.resolved(loop.initial[place]).sequence is None
    }
