"""Tracing a loop's body until the types of the values that it carries stop changing."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.branches import Side, as_value, branch, choose, condition_of
from exporter.capture.control_flow.iterators import Endless, Until, by_protocol, can_push, check_ordered, is_plain, push
from exporter.capture.control_flow.merging import Merger, Unmergeable, has_layout, with_saved_state
from exporter.capture.control_flow.one_sided import OneSided
from exporter.capture.control_flow.sequences import (
    NUMBERS,
    DynamicSequence,
    TensorList,
    dynamic_sequence,
    is_dynamic,
    spent,
)
from exporter.capture.control_flow.sites import Implied, site_of
from exporter.capture.control_flow.variables import Cells, Names, cells_of, unbind
from exporter.capture.failures import summary_of
from exporter.capture.signals import GraphBreak, Place, Refusal, Site, is_failure
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.code_usage import Usage
from exporter.isolation.holders import differ
from exporter.isolation.python_state import Changes, PythonState
from exporter.isolation.reach import Followed
from exporter.program import expressions as ex
from exporter.program.expressions import Condition, Expr, Size
from exporter.program.statements import Block, Loop, Op, Operand, walk
from exporter.program.symbols import SIZE, decide, same, sample
from exporter.program.tensors import RAGGED, ListVariable, TensorType, Variable

Body = Callable[..., object]  # that of a `for` takes the item
Stop = Callable[[], Iterable[object]]  # the flags of `break` and `return`
_END = object()
_MOST_PASSES = 8
_MOST_ROUNDS = 20_000  # that are run one by one on a path that eager may never take
_ENTRIES_BEFORE_HINTS = 6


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
    for_loop(None, sequence.as_kind(list), lambda item: items.append(item))
    return items


def for_loop(
    place: Place | None, iterable: Any, body: Body, stop: Stop = tuple, dead: Names = (), is_new: bool = True
) -> None:
    """`is_new` says that nothing else holds the iterable, so that it does not matter where an iterator is left."""
    if active.get() is None:
        for item in iterable:
            body(item)
            if any(stop()):
                break
        return
    loop = _Statement(site_of(place), body, stop, dead, cells_of(body, stop))
    check_ordered(iterable)
    if (own := by_protocol(iterable)) is not iterable:
        iterable, is_new = own, True
    if isinstance(iterable, Endless):
        loop.while_true(lambda: True, lambda: body(next(iterable)))
    elif isinstance(iterable, Until):
        loop.until(iterable)
    elif can_push(iterable) and (is_new or not stop()):
        push(iterable, lambda item: loop.takes(item))
    elif (sequence := dynamic_sequence(iterable)) is not None and isinstance(iterable, DynamicSequence):
        loop.over_list(iterable, sequence)
    elif sequence is not None:
        loop.over(sequence)
    elif isinstance(iterable, TensorList) or type(iterable) is list:
        loop.over_static_list(iterable)
    else:
        loop.over_static(iterable, is_new)


def while_loop(place: Place | None, test: Side, body: Body, stop: Stop = tuple, dead: Names = ()) -> None:
    if active.get() is None:
        while not any(stop()) and test():
            body()
    else:
        _Statement(site_of(place), body, stop, dead, cells_of(body, test, stop)).while_true(test, body)


@dataclasses.dataclass
class _Statement(Followed):
    """A loop of the model's. Its rounds run one by one for as long as their number is known."""

    site: Site
    body: Body
    stop: Stop
    dead: Names
    cells: Cells

    def over(self, sequence: DynamicSequence, sources: Iterable[DynamicSequence] = ()) -> None:
        conditions = current_tracer().conditions
        if (fallback := _fallback_at(self.site)) is _Fallback.UNROLL:
            count = conditions.value_at(self.site, unwrapped(sequence.length))
            return self.over_static(_Items(map(sequence.item, range(count))), True, sources)
        if fallback is _Fallback.PEEL:
            if not conditions.follow_at(self.site, unwrapped(sequence.length) > 0, True):
                return None
            self.over_static([sequence.item(0)], True, sources)
            sequence = sequence[1:]
        return _Loop(self, sequence, self.body, sources).run(True)

    def over_list(self, items: DynamicSequence, now: DynamicSequence) -> None:
        if self.site not in current_tracer().plan.live_loops:
            self.over(now.ordered(), [items, *items.sources])
        elif items.remade or not items.sources:
            self._by_position(items.remade or (lambda: items.frozen()), 0)
        else:
            raise Refusal("a list changes while a loop goes over it backwards or in pairs.", "Loop over a copy.")
        if items.kind is Iterator:
            items.length = 0
            if self.stop():
                items.length, items.item = now.length, spent

    def over_static_list(self, items: list[object]) -> None:
        """Python reads it as it goes, and a round may make it dynamic."""
        successors, done = lookalikes.of(current_tracer()).successors, 0

        def live() -> list[object]:
            return successors.get(id(items), (None, items))[1]

        def members() -> Iterator[object]:
            nonlocal done
            while not is_dynamic(live()) and done < len(live()):
                done += 1
                yield live()[done - 1]

        self.over_static(_Items(members()), True)
        if is_dynamic(rest := live()) and _goes_on(self.stop) is not False:
            assert isinstance(rest, DynamicSequence)
            self._by_position(rest.frozen, done)

    def over_static(self, iterable: Any, is_new: bool, sources: Iterable[DynamicSequence] = ()) -> None:
        tracer, iterator = current_tracer(), iter(iterable)
        iterators, before = lookalikes.of(tracer).iterators, [(source, dict(vars(source))) for source in sources]
        iterators.append(iterator)
        goes_on: Condition = True
        for done in itertools.count():
            _check_rounds(done)
            if isinstance(goes_on, Expr):
                if isinstance(iterable, range) and _fallback_at(self.site) is _Fallback.NONE:
                    if rest := iterable[done:]:
                        _Loop(self, DynamicSequence(len(rest), lambda at: rest.start + at * rest.step), self.body).run(
                            True
                        )
                    break
                if not (type(iterable) is _Items or ((is_new or iterator is not iterable) and is_plain(iterator))):
                    goes_on = self._asked(goes_on, "it takes its items from an iterator that does more than read them")
            if goes_on is False or (item := next(iterator, _END)) is _END:
                break
            self._round(item, goes_on)
            goes_on = _goes_on(self.stop)
        iterators[:] = [other for other in iterators if other is not iterator]
        if any(differ(vars(source), contents) for source, contents in before):
            tracer.plan.live_loops.add(self.site)
            tracer.retrace()

    def takes(self, item: object) -> object:
        """One round, for a generator that runs the loop. It is told whether to stop."""
        self._round(item, True)
        return as_value(ex.negate(_goes_on(self.stop)))

    def until(self, items: Until) -> None:
        def step() -> None:
            items.goes_on, item = items.fetch()
            branch(self._site_of(Implied.ITERATION), items.goes_on, lambda: self.body(item), lambda: None)

        self.while_true(lambda: items.goes_on, step)

    def while_true(self, test: Side, body: Side) -> None:
        tracer, has_peeled = current_tracer(), False
        for done in itertools.count():
            _check_rounds(done)
            if (condition := _iterates_again(self.site, test, self.stop)) is False:
                break
            if isinstance(condition, Expr):
                fallback = _fallback_at(self.site)
                if fallback is _Fallback.NONE or (fallback is _Fallback.PEEL and has_peeled):
                    return _Loop(self, test, body).run(condition)
                if not tracer.conditions.follow_at(self.site, condition, True if fallback is _Fallback.PEEL else None):
                    break
                has_peeled = True
            tracer.forks.part(self._site_of(Implied.ROUND), body, self.dead, self.cells)
        return None

    def _by_position(self, now: Callable[[], DynamicSequence], position: Any) -> None:
        def step() -> None:
            nonlocal position
            position += 1
            self.body(now().item(position - 1))

        self.while_true(lambda: position < now().length, step)

    def _round(self, item: object, goes_on: Condition) -> None:
        def run() -> None:
            self.body(item)
            unbind(self.cells, () if goes_on is True else self.dead)

        if goes_on is True:
            current_tracer().forks.part(self._site_of(Implied.ROUND), run, self.dead, self.cells)
        else:
            unbind(self.cells, self.dead)
            branch(self._site_of(Implied.ITERATION), goes_on, run, lambda: None)

    def _asked(self, goes_on: Expr, reason: str) -> bool:
        tracer, site = current_tracer(), self._site_of(Implied.NEXT_ITEM)
        tracer.plan.graph_breaks.setdefault(site, GraphBreak(reason))
        return tracer.conditions.follow_at(site, goes_on)

    def _site_of(self, what: Implied) -> Site:
        return self.site._replace(column=what)


class _Items:
    """Marks an iterator of our own, which only reads."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[object]:
        return self._items


def _check_rounds(done: int) -> None:
    if done > _MOST_ROUNDS and not current_tracer().is_at_top:
        raise Refusal("a loop does not come to an end")


def _goes_on(stop: Stop) -> Condition:
    return ex.both(*(ex.negate(condition_of(flag)) for flag in stop()))


def _iterates_again(place: Place | None, test: Side, stop: Stop) -> Condition:
    goes_on = _goes_on(stop)
    if not isinstance(goes_on, Expr):
        return goes_on and condition_of(test())
    site, wrapped = site_of(place)._replace(column=Implied.LOOP_TEST), current_tracer().wrapped
    return condition_of(choose(site, goes_on, lambda: wrapped(condition_of(test())), bool))


@dataclasses.dataclass
class _Hints:
    """What a loop carried when it was last traced. From there, an inner loop needs one pass, not two or three."""

    entries: int = 0
    usages: Mapping[Usage, dict[str, object]] = dataclasses.field(default_factory=dict)
    parameters: dict[str, Variable | Expr] = dataclasses.field(default_factory=dict)  # by the name that held each
    own_sizes: set[Size] = dataclasses.field(default_factory=set)


class _Loop(Merger):
    def __init__(
        self, loop: _Statement, head: DynamicSequence | Side, body: Body, sources: Iterable[DynamicSequence] = ()
    ) -> None:
        """`head` is the sequence of a `for`, or the test of a `while`. `sources` are the lists that it is read from."""
        super().__init__(loop.site)
        self._sequence = head if isinstance(head, DynamicSequence) else None
        self._test = None if isinstance(head, DynamicSequence) else head
        self._body, self._stop, self._dead, self._cells = body, loop.stop, loop.dead, loop.cells
        self._sources = list(sources)
        self._roots = [body, head, loop.stop, *self._sources]
        self._count: Size | None = None if self._sequence is None else self.tracer.operand(self._sequence.length)

    def run(self, condition: Condition) -> None:
        self._condition = ex.both(condition, _goes_on(self._stop))
        if self._condition is not False:
            with_saved_state(self.tracer, self.site, self._roots, self._trace)

    def _trace(self, state: PythonState) -> None:
        tracer, origin = self.tracer, self.tracer.origin("loop")
        self._initial: dict[Variable | Expr, Operand] = {}  # of each parameter
        self._handles: dict[Variable | Expr, object] = {}  # the parameters as the model holds them
        self._own_sizes: set[Size] = set()
        self._next: dict[Variable | Expr, Operand] = {}
        unbind(self._cells, self._dead)
        hints = tracer.notes.setdefault((_Hints, self.site), _Hints())
        hints.entries += 1
        if is_hinted := hints.entries > _ENTRIES_BEFORE_HINTS:
            state.include(hints.usages)
            self._take_hints(state.again(), hints)
        for passes in range(1, _MOST_PASSES + 1):
            state, block, uses = state.again(), tracer.new_block(self.site), tracer.known.uses
            with state.watched():
                index, again = self._trace_body(block)
            unbind(self._cells, self._dead)
            reached = state.again()
            changes = self._without_abandoned(self.taken_back(state), reached)
            if any(id(vars(source)) in changes for source in self._sources):
                tracer.plan.live_loops.add(self.site)
                tracer.retrace()
            marks = lookalikes.of(tracer)
            if changes.keys() & marks.items.keys():
                raise Unmergeable("it changes a container that a list with a dynamic length holds")
            self._next = {}
            writes = any(isinstance(step, Op) and step.written for step in walk(block))
            self._is_stable = passes > 1 or not writes or (is_hinted and uses == tracer.known.uses)
            state.write(self.merged(state, ({}, changes), (tracer.block, block)))
            listed = (twin for twin, originals in self._copies.values() if marks.items.keys() & map(id, originals))
            marks.items |= {id(twin): twin for twin in listed}
            if self._is_stable:
                break
        else:
            raise Unmergeable("the types of its values keep changing")
        state = state.again()
        self._leave_hints(state, hints)
        parameters = list(self._initial)
        block.outputs = [again, *(self._next.get(parameter, parameter) for parameter in parameters)]
        results = [self._result_for(parameter) for parameter in parameters]
        initial = list(self._initial.values())
        tracer.block.statements.append(
            Loop(self._count, self._condition, initial, index, parameters, block, results, origin)
        )
        replacements = {}
        for parameter, result in zip(parameters, results, strict=True):
            final = self._closed_form(parameter, again)
            replacements[id(self._handles[parameter])] = handle = self._handle(result if final is None else final)
            lookalikes.of(tracer).inherit(handle, self._handles[parameter])
        state.replace(replacements)
        self.watch_copies()

    def _leave_hints(self, state: PythonState, hints: _Hints) -> None:
        parameters = {id(self._handles[parameter]): parameter for parameter in self._initial}
        hints.usages, hints.own_sizes, hints.parameters = state.usages, self._own_sizes, {}
        for holder, contents in list(state.saved.values()):
            for key, member in contents.items() if type(contents) is dict else enumerate(contents):
                if id(member) in parameters:
                    hints.parameters[state.name_of(holder, key)] = parameters[id(member)]

    def _take_hints(self, state: PythonState, hints: _Hints) -> None:
        changes: Changes = {}
        for key, (holder, contents) in list(state.saved.items()):
            for name, member in contents.items() if type(contents) is dict else enumerate(contents):
                parameter = hints.parameters.get(state.name_of(holder, name))
                if parameter is not None and (other := self._another(member, parameter, hints)) is not None:
                    changes.setdefault(key, contents.copy())[name] = other
        state.write(self.merged(state, ({}, changes), (self.tracer.block, self.tracer.block)))

    def _another(self, value: object, parameter: Variable | Expr, hints: _Hints) -> object:
        """A value that differs from this one as the next round's did, if it is of that kind."""
        symbols = self.tracer.symbols
        if isinstance(parameter, Expr):
            bounds = symbols.scope.facts.declared[parameter]
            is_number = isinstance(value, NUMBERS)
            return self._handle(symbols.new("hint", parameter.kind, sample(parameter), bounds)) if is_number else None
        if isinstance(value, NUMBERS) and not parameter.rank and type(parameter) is Variable:
            return self._handle(Variable(parameter.type))
        now = self.tracer.operand(value)
        if type(now) is not type(parameter) or (now.rank, now.dtype) != (parameter.rank, parameter.dtype):
            return None
        sizes = zip(now.shape, parameter.shape, strict=True)
        shape = [self._own_size(2) if old in hints.own_sizes else RAGGED if old == RAGGED else n for n, old in sizes]
        if isinstance(now, ListVariable):
            return ListVariable(now.type._replace(shape=tuple(shape)))
        other = Variable(TensorType.dense(shape, now.dtype, now.type.device, now.type.memory_order()))
        other.storage.is_layout_known = parameter.storage.is_layout_known
        return self._handle(other)

    def _without_abandoned(self, changes: Changes, state: PythonState) -> Changes:
        """An object that an iteration changes and then lets go of is changed in the first only."""
        reached, lost = state.saved, OneSided(self.tracer, self.site)
        return {
            key: dict.fromkeys(contents, lost) if isinstance(contents, dict) and key not in reached else contents
            for key, contents in changes.items()
        }

    def _closed_form(self, parameter: Variable | Expr, again: Condition) -> ex.Number | None:
        """The last value of a flag that each iteration sets, or of a counter, such as the length of a list."""
        if not isinstance(parameter, Expr):
            return None
        if parameter.kind is bool and self._next.get(parameter) is True and self._initial[parameter] is False:
            return ex.both(self._condition, self._count is None or self._count > 0)
        if parameter.kind is not int or self._count is None or self._condition is not True or again is not True:
            return None
        step = ex.subtract(self._next.get(parameter, parameter), parameter)
        return ex.add(self._initial[parameter], step * self._count) if self.is_outer(step) else None

    def _trace_body(self, block: Block) -> tuple[Expr, Condition]:
        tracer, body, sequence, test, stop = self.tracer, self._body, self._sequence, self._test, self._stop
        with tracer.inside(block):
            index = tracer.symbols.new("index", int, 2, SIZE)
            tracer.symbols.assume(ex.both(self._count is None or index < self._count, _goes_on(self._stop)))
            again: object = True

            def run() -> None:
                nonlocal again
                body(*([] if sequence is None else [sequence.item(tracer.wrapped(index))]))
                again = as_value(_iterates_again(self.site, test or (lambda: True), stop))

            tracer.loops += 1
            try:
                tracer.forks.part(self.site, run, self._dead, self._cells, is_block=True)
            except BaseException as error:
                if not is_failure(error):
                    raise
                tracer.conditions.convert_after(error)
                tracer.give_up(self.site, f"its body raises {summary_of(error)}")
            finally:
                tracer.loops -= 1
            return index, condition_of(again)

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

    def _handle(self, operand: Operand) -> object:
        return operand if isinstance(operand, ListVariable) else self.tracer.wrapped(operand)

    def _result_for(self, parameter: Variable | Expr) -> Variable | Expr:
        symbols = self.tracer.symbols
        if isinstance(parameter, Expr):
            return symbols.new("loop", parameter.kind, sample(parameter), symbols.scope.facts.declared[parameter])
        shape = [symbols.new("size", int, sample(n), SIZE) if n in self._own_sizes else n for n in parameter.shape]
        return self.merged_variable(parameter, parameter, shape)
