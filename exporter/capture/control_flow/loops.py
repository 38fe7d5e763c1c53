"""Tracing a loop's body until the types of the values that it carries stop changing."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from exporter.capture.control_flow.branches import branch, choose, condition_of, site_of
from exporter.capture.control_flow.merging import Merger, has_layout, with_saved_state
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import DynamicSequence, TensorList
from exporter.capture.control_flow.state import Changes, PythonState, Unmergeable, cells_of, unbind
from exporter.capture.failures import summary_of
from exporter.capture.signals import Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer, current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Size
from exporter.program.statements import Block, Loop, Op, Operand, walk
from exporter.program.symbols import SIZE, decide, same, sample
from exporter.program.tensors import RAGGED, ListVariable, Variable

Stop = Callable[[], Iterable[Any]]  # the flags of `break` and `return`
_MOST_PASSES = 8
_PEELED, _UNROLLED = 1, 2  # the ways after one graph_break and after two


def dynamic_sequence(iterable: Any) -> DynamicSequence | None:
    if isinstance(iterable, Traced) and iterable.ndim and isinstance(iterable.shape[0], torch.SymInt):
        return DynamicSequence(iterable.shape[0], lambda index: iterable[index])
    is_dynamic = isinstance(iterable, DynamicSequence) and isinstance(iterable.length, torch.SymInt)
    return iterable.frozen() if is_dynamic else None


def as_tensor_list(sequence: DynamicSequence) -> TensorList:
    if isinstance(sequence, TensorList):
        return sequence
    items = TensorList()
    for_loop(None, sequence, lambda item: items.append(item))
    return items


def for_loop(
    place: Any, iterable: Any, body: Callable[[Any], Any], stop: Stop = tuple, dead: tuple[str, ...] = ()
) -> None:
    if (sequence := dynamic_sequence(iterable)) is None:
        return _static_loop(place, iterable, body, stop, dead)
    tracer, site = current_tracer(), site_of(place)
    way = tracer.plan.graph_breaks[site].count if site in tracer.plan.graph_breaks else 0
    if way >= _UNROLLED:
        count = tracer.conditions.value_at(site, unwrapped(sequence.length))
        return _static_loop(place, map(sequence.item, range(count)), body, stop, dead)
    if way == _PEELED:  # as where a state starts as None
        if not tracer.conditions.follow_at(site, unwrapped(sequence.length) > 0, True):
            return None
        body(sequence.item(0))
        sequence = sequence[1:]
    return _Loop(tracer, site, sequence, body, None, stop, dead).run(True)


def _static_loop(place: Any, iterable: Any, body: Callable[[Any], Any], stop: Stop, dead: tuple[str, ...]) -> None:
    if isinstance(iterable, itertools.count) and type(first := next(iterable)) is int:
        iterable = range(first, sys.maxsize // 2, next(iterable) - first)
    goes_on: Condition = True
    for done, item in enumerate(iterable):
        if goes_on is True:
            body(item)
        elif isinstance(iterable, range) and site_of(place) not in current_tracer().plan.graph_breaks:
            rest = iterable[done:]
            sequence = DynamicSequence(len(rest), lambda index, rest=rest: rest.start + index * rest.step)  # type: ignore[misc]
            return _Loop(current_tracer(), site_of(place), sequence, body, None, stop, dead).run(True)
        else:
            unbind(cells_of(body), dead)
            branch(
                site_of(place)._replace(column=-2), goes_on, functools.partial(_round, body, item, dead), lambda: None
            )
        if (goes_on := _goes_on(stop)) is False:
            break
    return None


def _round(body: Callable[[Any], Any], item: Any, dead: tuple[str, ...]) -> None:
    body(item)
    unbind(cells_of(body), dead)


def while_loop(
    place: Any, test: Callable[[], Any], body: Callable[[], Any], stop: Stop = tuple, dead: tuple[str, ...] = ()
) -> None:
    has_peeled = False
    while (condition := _next_round(place, test, stop)) is not False:
        if isinstance(condition, Expr):
            tracer, site = current_tracer(), site_of(place)
            way = tracer.plan.graph_breaks[site].count if site in tracer.plan.graph_breaks else 0
            if way == 0 or (way == _PEELED and has_peeled):
                return _Loop(tracer, site, None, lambda _: body(), test, stop, dead, body).run(condition)
            if not tracer.conditions.follow_at(site, condition, True if way == _PEELED else None):
                break
            has_peeled = True
        body()
    return None


def _goes_on(stop: Stop) -> Condition:
    return ex.both(*(ex.negate(condition_of(flag)) for flag in stop()))


def _next_round(place: Any, test: Callable[[], Any], stop: Stop) -> Condition:
    goes_on = _goes_on(stop)
    if not isinstance(goes_on, Expr):
        return goes_on and condition_of(test())
    wrapped = current_tracer().wrapped
    return condition_of(
        choose(site_of(place)._replace(column=-3), goes_on, lambda: wrapped(condition_of(test())), bool)
    )


class _Loop(Merger):
    def __init__(
        self,
        tracer: Tracer,
        site: Site,
        sequence: DynamicSequence | None,
        body: Callable[[Any], Any],
        test: Callable[[], Any] | None,
        stop: Stop,
        dead: tuple[str, ...],
        *roots: Callable[..., Any],
    ) -> None:
        super().__init__(tracer, site)
        self._sequence, self._body, self._test, self._stop, self._dead = sequence, body, test, stop, dead
        self._roots = [root for root in (body, test, stop, *roots) if root is not None]
        self._count: Size | None = None if sequence is None else tracer.operand(sequence.length)

    def run(self, condition: Condition) -> None:
        self._condition = ex.both(condition, _goes_on(self._stop))
        if self._condition is not False:
            with_saved_state(self.tracer, self.site, self._roots, self._trace)

    def _trace(self, _: PythonState) -> None:
        tracer, cells, origin = self.tracer, cells_of(*self._roots), self.tracer.origin("loop")
        self._initial: dict[Variable | Expr, Operand] = {}  # of each parameter
        self._handles: dict[Variable | Expr, Any] = {}  # the parameters as the model holds them
        self._own_sizes: set[Size] = set()
        unbind(cells, self._dead)
        for passes in range(1, _MOST_PASSES + 1):
            state, block = PythonState(*self._roots), tracer.new_block(self.site)
            index, again = self._trace_body(block)
            unbind(cells, self._dead)
            changes = self._without_abandoned(state.changes())
            state.restore()
            self._next: dict[Variable | Expr, Operand] = {}
            self._is_stable = passes > 1 or not any(isinstance(one, Op) and one.written for one in walk(block))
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
        finals = [self._closed_form(p) if is_counted else None for p in parameters]
        handles = (
            self._handle(result if final is None else final) for result, final in zip(results, finals, strict=True)
        )
        PythonState(*self._roots).replace(
            {id(self._handles[p]): handle for p, handle in zip(parameters, handles, strict=True)}
        )

    def _without_abandoned(self, changes: Changes) -> Changes:
        """An object that a round changes and then lets go of is changed in the first round only."""
        reached, lost = PythonState(*self._roots).saved, OneSided(self.tracer, self.site)
        return {
            key: dict.fromkeys(contents, lost) if isinstance(contents, dict) and key not in reached else contents
            for key, contents in changes.items()
        }

    def _closed_form(self, parameter: Variable | Expr) -> Any:
        """The last value of a counter, such as the length of a list that each round appends to."""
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
                self._body(None if self._sequence is None else self._sequence.item(tracer.wrapped(index)))
                return index, _next_round(self.site, self._test or (lambda: True), self._stop)
            except Exception as error:
                tracer.conditions.convert_after(error)
                tracer.give_up(self.site, f"its body raises {summary_of(error)}")

    def tensors(self, first: Variable, second: Variable, original: Any) -> Any:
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

    def numbers(self, first: Any, second: Any, original: Any) -> Any:
        held = unwrapped(original)
        with self.tracer.symbols.within(self._blocks[1].scope):
            kind, value = ex.kind_of(first), sample(second)
            stays_a_size = kind is int and decide(second >= 0) is True
            if (
                not self._is_parameter(held)
                and self.is_outer(first)
                and (first == second or (kind is int and same(first, second)))
            ):
                return original
        is_size = kind is int and decide(first >= 0) is True
        if held is first and self._is_free(first) and (stays_a_size or not is_size):
            self._next[first] = second
            return original
        bounds = [SIZE] if is_size and stays_a_size else []
        parameter = self.tracer.symbols.new(
            "carried", kind, max(value, 2) if kind is int else kind(value and kind is float), *bounds
        )
        return self._add_parameter(parameter, held)

    def _is_parameter(self, operand: Any) -> bool:
        return isinstance(operand, (Variable, Expr)) and operand in self._initial

    def _is_free(self, operand: Any) -> bool:
        return self._is_parameter(operand) and operand not in self._next

    def _keeps(self, size: Size, following: Size) -> bool:
        if size in self._own_sizes or size == RAGGED:
            return True
        return following != RAGGED and self.is_outer(size) and same(size, following)

    def _own_size(self, value: int) -> Expr:
        self._own_sizes.add(size := self.tracer.symbols.new("size", int, value, SIZE))
        return size

    def _add_parameter(self, parameter: Variable | Expr, before: Any) -> Any:
        initial = self._initial[before] if self._is_parameter(before) else before
        if self._is_free(before):
            del self._initial[before]
        if isinstance(parameter, Expr) and parameter.kind is not ex.kind_of(initial):  # type: ignore[arg-type]
            initial = ex.to_float(initial) if parameter.kind is float else ex.add(initial, 0)
        self._initial[parameter], self._handles[parameter], self._is_stable = initial, self._handle(parameter), False
        return self._handles[parameter]

    def _handle(self, operand: Variable | Expr) -> Any:
        return operand if isinstance(operand, ListVariable) else self.tracer.wrapped(operand)

    def _result_for(self, parameter: Variable | Expr) -> Variable | Expr:
        symbols = self.tracer.symbols
        if isinstance(parameter, Expr):
            return symbols.new("loop", parameter.kind, sample(parameter), symbols.scope.facts.declared[parameter])
        shape = [symbols.new("size", int, sample(n), SIZE) if n in self._own_sizes else n for n in parameter.shape]
        return self.merged_variable(parameter, parameter, shape)
