"""Tracing a loop's body until the types of the values that it carries stop changing."""

from __future__ import annotations

import enum
import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from exporter.capture.control_flow.branches import Names, Side, branch, choose, condition_of
from exporter.capture.control_flow.merging import Merger, has_layout, with_saved_state
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList, dynamic_sequence
from exporter.capture.control_flow.sites import Implied, site_of
from exporter.capture.control_flow.state import Changes, PythonState, Unmergeable, cells_of, unbind
from exporter.capture.failures import summary_of
from exporter.capture.signals import Place, Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Size
from exporter.program.statements import Block, Loop, Op, Operand, walk
from exporter.program.symbols import SIZE, decide, same, sample
from exporter.program.tensors import RAGGED, ListVariable, Variable

Body = Callable[..., object]  # that of a `for` takes the item
Stop = Callable[[], Iterable[object]]  # the flags of `break` and `return`
_MOST_PASSES = 8


class _Fallback(enum.Enum):
    """How a loop is traced, by the number of its graph breaks."""

    NONE = 0
    PEEL = 1  # the first iteration runs before the Loop, as where a state starts as None
    UNROLL = 2


def _fallback_at(site: Site) -> _Fallback:
    graph_break = current_tracer().plan.graph_breaks.get(site)
    return _Fallback(min(graph_break.count, _Fallback.UNROLL.value) if graph_break else 0)


def as_tensor_list(sequence: DynamicSequence) -> TensorList:
    if isinstance(sequence, TensorList):
        return sequence
    items = TensorList()
    for_loop(None, sequence, lambda item: items.append(item))
    return items


def for_loop(place: Place | None, iterable: Iterable[object], body: Body, stop: Stop = tuple, dead: Names = ()) -> None:
    if (sequence := dynamic_sequence(iterable)) is None:
        return _static_loop(place, iterable, body, stop, dead)
    conditions, site = current_tracer().conditions, site_of(place)
    if (fallback := _fallback_at(site)) is _Fallback.UNROLL:
        count = conditions.value_at(site, unwrapped(sequence.length))
        return _static_loop(place, map(sequence.item, range(count)), body, stop, dead)
    if fallback is _Fallback.PEEL:
        if not conditions.follow_at(site, unwrapped(sequence.length) > 0, True):
            return None
        body(sequence.item(0))
        sequence = sequence[1:]
    return _Loop(site, sequence, body, stop, dead).run(True)


def _static_loop(place: Place | None, iterable: Iterable[object], body: Body, stop: Stop, dead: Names) -> None:
    if isinstance(iterable, itertools.count) and type(first := next(iterable)) is int:
        iterable = range(first, sys.maxsize // 2, next(iterable) - first)
    goes_on: Condition = True
    for done, item in enumerate(iterable):
        if goes_on is True:
            body(item)
        elif isinstance(iterable, range) and _fallback_at(site_of(place)) is _Fallback.NONE:
            return _Loop(site_of(place), _as_sequence(iterable[done:]), body, stop, dead).run(True)
        else:
            unbind(cells_of(body), dead)
            site = site_of(place)._replace(column=Implied.ITERATION)
            branch(site, goes_on, functools.partial(_iterate, body, item, dead), lambda: None)
        if (goes_on := _goes_on(stop)) is False:
            break
    return None


def _as_sequence(numbers: range) -> DynamicSequence:
    return DynamicSequence(len(numbers), lambda index: numbers.start + index * numbers.step)


def _iterate(body: Body, item: object, dead: Names) -> None:
    body(item)
    unbind(cells_of(body), dead)


def while_loop(place: Place | None, test: Side, body: Body, stop: Stop = tuple, dead: Names = ()) -> None:
    has_peeled = False
    while (condition := _iterates_again(place, test, stop)) is not False:
        if isinstance(condition, Expr):
            fallback = _fallback_at(site := site_of(place))
            if fallback is _Fallback.NONE or (fallback is _Fallback.PEEL and has_peeled):
                return _Loop(site, test, body, stop, dead).run(condition)
            if not current_tracer().conditions.follow_at(site, condition, True if fallback is _Fallback.PEEL else None):
                break
            has_peeled = True
        body()
    return None


def _goes_on(stop: Stop) -> Condition:
    return ex.both(*(ex.negate(condition_of(flag)) for flag in stop()))


def _iterates_again(place: Place | None, test: Side, stop: Stop) -> Condition:
    goes_on = _goes_on(stop)
    if not isinstance(goes_on, Expr):
        return goes_on and condition_of(test())
    site, wrapped = site_of(place)._replace(column=Implied.LOOP_TEST), current_tracer().wrapped
    return condition_of(choose(site, goes_on, lambda: wrapped(condition_of(test())), bool))


class _Loop(Merger):
    def __init__(self, site: Site, head: DynamicSequence | Side, body: Body, stop: Stop, dead: Names) -> None:
        """`head` is the sequence of a `for`, or the test of a `while`."""
        super().__init__(site)
        self._sequence = head if isinstance(head, DynamicSequence) else None
        self._test = None if isinstance(head, DynamicSequence) else head
        self._body, self._stop, self._dead = body, stop, dead
        self._roots = [root for root in (body, self._test, stop) if root is not None]
        self._count: Size | None = None if self._sequence is None else self.tracer.operand(self._sequence.length)

    def run(self, condition: Condition) -> None:
        self._condition = ex.both(condition, _goes_on(self._stop))
        if self._condition is not False:
            with_saved_state(self.tracer, self.site, self._roots, self._trace)

    def _trace(self, _: PythonState) -> None:
        tracer, cells, origin = self.tracer, cells_of(*self._roots), self.tracer.origin("loop")
        self._initial: dict[Variable | Expr, Operand] = {}  # of each parameter
        self._handles: dict[Variable | Expr, object] = {}  # the parameters as the model holds them
        self._own_sizes: set[Size] = set()
        unbind(cells, self._dead)
        for passes in range(1, _MOST_PASSES + 1):
            state, block = PythonState(*self._roots), tracer.new_block(self.site)
            index, again = self._trace_body(block)
            unbind(cells, self._dead)
            changes = self._without_abandoned(state.changes())
            state.restore()
            self._next: dict[Variable | Expr, Operand] = {}
            self._is_stable = passes > 1 or not any(isinstance(step, Op) and step.written for step in walk(block))
            state.write(self.merged(state, ({}, changes), (tracer.block, block)))
            if self._is_stable:
                break
        else:
            raise Unmergeable("the types of its values keep changing")
        parameters = list(self._initial)
        block.outputs = [again, *(self._next.get(parameter, parameter) for parameter in parameters)]
        results = [self._result_for(parameter) for parameter in parameters]
        initial = list(self._initial.values())
        tracer.block.statements.append(
            Loop(self._count, self._condition, initial, index, parameters, block, results, origin)
        )
        is_counted = self._count is not None and self._condition is True and again is True
        replacements = {}
        for parameter, result in zip(parameters, results, strict=True):
            final = self._closed_form(parameter) if is_counted else None
            replacements[id(self._handles[parameter])] = self._handle(result if final is None else final)
        PythonState(*self._roots).replace(replacements)

    def _without_abandoned(self, changes: Changes) -> Changes:
        """An object that an iteration changes and then lets go of is changed in the first only."""
        reached, lost = PythonState(*self._roots).saved, OneSided(self.tracer, self.site)
        return {
            key: dict.fromkeys(contents, lost) if isinstance(contents, dict) and key not in reached else contents
            for key, contents in changes.items()
        }

    def _closed_form(self, parameter: Variable | Expr) -> Variable | Expr | None:
        """The last value of a counter, such as the length of a list that each iteration appends to."""
        if not isinstance(parameter, Expr) or parameter.kind is not int:
            return None
        step = ex.subtract(self._next.get(parameter, parameter), parameter)
        return ex.add(self._initial[parameter], step * self._count) if self.is_outer(step) else None

    def _trace_body(self, block: Block) -> tuple[Expr, Condition]:
        tracer = self.tracer
        with tracer.inside(block):
            index = tracer.symbols.new("index", int, 2, SIZE)
            tracer.symbols.assume(ex.both(self._count is None or index < self._count, _goes_on(self._stop)))
            try:
                self._body(*([] if self._sequence is None else [self._sequence.item(tracer.wrapped(index))]))
                return index, _iterates_again(self.site, self._test or (lambda: True), self._stop)
            except Exception as error:
                tracer.conditions.convert_after(error)
                tracer.give_up(self.site, f"its body raises {summary_of(error)}")

    def tensors(self, first: Variable, second: Variable, original: object) -> object:
        with self.tracer.symbols.within(self._blocks[1].scope):
            kept = [self._keeps(*pair) for pair in zip(first.shape, second.shape, strict=True)]
            samples = [max(sample(size), 2) for size in second.shape]
            is_list = isinstance(first, ListVariable)
            keeps_layout = is_list or not first.storage.is_layout_known or has_layout(second, first.type.memory_order())
            if self._is_free(first) and all(kept) and keeps_layout:
                self.tracer.known.shared.add(second.storage)
                self._next[first] = second
                return original
        shape = [
            size if keeps and size not in self._own_sizes else RAGGED if is_list else self._own_size(value)
            for size, keeps, value in zip(first.shape, kept, samples, strict=True)
        ]
        with self.tracer.symbols.within(self._blocks[1].scope):
            at_sample = Variable(second.type.mapped(sample), second.storage)
        parameter = self.merged_variable(first, at_sample, shape)
        if not keeps_layout:
            parameter.storage.is_layout_known = False
        return self._add_parameter(parameter, first)

    def numbers(self, first: Any, second: Any, original: object) -> object:
        held = unwrapped(original)
        with self.tracer.symbols.within(self._blocks[1].scope):
            kind, value = ex.kind_of(first), sample(second)
            stays_a_size = kind is int and decide(second >= 0) is True
            is_invariant = not self._is_parameter(held) and self.is_outer(first)
            if is_invariant and (first == second or (kind is int and same(first, second))):
                return original
        is_size = kind is int and decide(first >= 0) is True
        if held is first and self._is_free(first) and (stays_a_size or not is_size):
            self._next[first] = second
            return original
        bounds = [SIZE] if is_size and stays_a_size else []
        value = max(value, 2) if kind is int else kind(value and kind is float)
        return self._add_parameter(self.tracer.symbols.new("carried", kind, value, *bounds), held)

    def _is_parameter(self, operand: object) -> bool:
        return isinstance(operand, (Variable, Expr)) and operand in self._initial

    def _is_free(self, operand: object) -> bool:
        return self._is_parameter(operand) and operand not in self._next

    def _keeps(self, size: Size, following: Size) -> bool:
        if size in self._own_sizes or size == RAGGED:
            return True
        return following != RAGGED and self.is_outer(size) and same(size, following)

    def _own_size(self, value: int) -> Expr:
        self._own_sizes.add(size := self.tracer.symbols.new("size", int, value, SIZE))
        return size

    def _add_parameter(self, parameter: Variable | Expr, before: Any) -> object:
        initial: Any = self._initial[before] if self._is_parameter(before) else before
        if self._is_free(before):
            del self._initial[before]
        if isinstance(parameter, Expr) and parameter.kind is not ex.kind_of(initial):
            initial = ex.to_float(initial) if parameter.kind is float else ex.add(initial, 0)
        self._initial[parameter], self._handles[parameter], self._is_stable = initial, self._handle(parameter), False
        return self._handles[parameter]

    def _handle(self, operand: Variable | Expr) -> object:
        return operand if isinstance(operand, ListVariable) else self.tracer.wrapped(operand)

    def _result_for(self, parameter: Variable | Expr) -> Variable | Expr:
        symbols = self.tracer.symbols
        if isinstance(parameter, Expr):
            return symbols.new("loop", parameter.kind, sample(parameter), symbols.scope.facts.declared[parameter])
        shape = [symbols.new("size", int, sample(n), SIZE) if n in self._own_sizes else n for n in parameter.shape]
        return self.merged_variable(parameter, parameter, shape)
