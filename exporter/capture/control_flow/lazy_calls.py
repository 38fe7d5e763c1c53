"""Iterators that call a function for each item of a dynamic sequence, in step with the loop that takes theirs."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator

from exporter.capture.control_flow.arithmetic import Function
from exporter.capture.control_flow.branches import Side, as_value, branch, condition_of
from exporter.capture.control_flow.comprehensions import Collector, comprehension
from exporter.capture.control_flow.containers import as_list, matches
from exporter.capture.control_flow.iterators import LazyCall, is_expression, is_lazy_call, lazily, spent
from exporter.capture.control_flow.loops import for_loop
from exporter.capture.control_flow.sequences import DynamicSequence, dynamic_sequence, is_dynamic, spend
from exporter.program import expressions as ex


def _lazy(source: Iterable[object], plain: Function, pushing: Function, *args: object) -> Iterator[object]:
    origin = (
        inspect.getgeneratorlocals(source)["source"]
        if inspect.isgenerator(source) and is_expression(source)
        else source
    )
    return (
        lazily(source, plain, LazyCall(pushing, *args)) if is_dynamic(origin) or is_lazy_call(source) else plain(source)
    )


def _when(test: object, then: Side) -> None:
    branch(None, test, then, lambda: None)


def _indexed(source: Iterable[object]) -> DynamicSequence | list[object]:
    sequence = dynamic_sequence(source)
    if sequence is None or sequence.runs_code:
        return as_list(source)
    spend(source)
    return sequence.ordered().as_kind(list)


def _length(items: list[object]) -> int:
    return items.length if isinstance(items, DynamicSequence) else len(items)


def _push_kept(keeps: Function | None, source: object, taker: Collector) -> None:
    for_loop(None, source, lambda item: _when(keeps(item) if keeps else item, lambda: taker.add(item)), taker.stops)


def _push_head(keeps: Function, source: object, taker: Collector) -> None:
    has_ended = False

    def look(item: object) -> None:
        nonlocal has_ended
        has_ended = as_value(ex.negate(condition_of(keeps(item))))
        branch(None, has_ended, lambda: None, lambda: taker.add(item))

    for_loop(None, source, look, lambda: [has_ended, *taker.stops()])


def _push_tail(drops: Function, source: object, taker: Collector) -> None:
    has_begun = False

    def look(item: object) -> None:
        def test() -> None:
            nonlocal has_begun
            has_begun = as_value(ex.negate(condition_of(drops(item))))

        branch(None, has_begun, lambda: None, test)
        _when(has_begun, lambda: taker.add(item))

    for_loop(None, source, look, taker.stops)


def _push_totals(function: Function, initial: object, source: Iterable[object], taker: Collector) -> None:
    def run() -> None:
        total, rest = (items[0], items[1:]) if initial is None else (initial, items)

        def step(item: object) -> None:
            nonlocal total
            taker.add(total := function(total, item))

        taker.add(total)
        has_enough = ex.either(*map(condition_of, taker.stops()))
        _when(ex.negate(has_enough), lambda: for_loop(None, rest, step, taker.stops))

    items = _indexed(source)
    _when(initial is not None or _length(items) > 0, run)


def _push_groups(key: Function | None, source: Iterable[object], taker: Collector) -> None:
    items, start = _indexed(source), 0
    keys = comprehension(lambda found: for_loop(None, items, lambda item: found.add(key(item)))) if key else items

    def give(end: int) -> None:
        nonlocal start
        members = DynamicSequence(end - start, functools.partial(_after, items, start), Iterator)
        taker.add((keys[start], members))
        members.item, start = spent, end

    def look(end: int) -> None:
        def compare() -> None:
            _when(ex.negate(matches(keys[start], keys[end])), lambda: give(end))

        branch(None, end < _length(items), compare, lambda: give(end))

    for_loop(None, DynamicSequence(_length(items), lambda place: place + 1), look, taker.stops)


def _after(items: list[object], start: int, place: int) -> object:
    return items[start + place]


def _selecting(plain: Function, pushing: Function) -> Callable[[Function, Iterable[object]], Iterator[object]]:
    return lambda test, source: _lazy(source, functools.partial(plain, test), pushing, test)


def _accumulate(
    iterable: Iterable[object], func: Function | None = None, *, initial: object = None
) -> Iterator[object]:
    plain = functools.partial(itertools.accumulate, func=func, initial=initial)
    return _lazy(iterable, plain, _push_totals, func or operator.add, initial)


def _groupby(iterable: Iterable[object], key: Function | None = None) -> Iterator[object]:
    return _lazy(iterable, functools.partial(itertools.groupby, key=key), _push_groups, key)


LAZY_CALLS: dict[Function, Function] = {
    filter: _selecting(filter, _push_kept),
    itertools.takewhile: _selecting(itertools.takewhile, _push_head),
    itertools.dropwhile: _selecting(itertools.dropwhile, _push_tail),
    itertools.accumulate: _accumulate,
    itertools.groupby: _groupby,
}
