"""Versions of Python's functions on iterables that take a dynamic length, and dynamic items."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from exporter.capture.control_flow.arithmetic import Function, as_summand, number_in
from exporter.capture.control_flow.branches import choose, condition_of
from exporter.capture.control_flow.containers import item
from exporter.capture.control_flow.loops import as_tensor_list, for_loop
from exporter.capture.control_flow.sequences import UNDEFINED, DynamicSequence, TensorList, dynamic_sequence
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.symbolic import SYMBOLIC, expect, unwrapped
from exporter.capture.tracer import current_tracer
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import maximum, minimum

Count = int | torch.SymInt
_MOST_SORTED = 8  # dynamic items are sorted by comparing each pair


def _len(sized: Any) -> Count:
    if isinstance(tensor_of(sized), torch.Tensor) and sized.ndim:
        return sized.shape[0]
    return sized.length if isinstance(sized, DynamicSequence) else len(sized)


def _range(*args: object) -> range | DynamicSequence:
    numbers: list[Any] = list(map(number_in, args))
    if not any(isinstance(number, Expr) for number in numbers):
        return range(*numbers)
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if float in map(ex.kind_of, numbers):
        raise TypeError("'float' object cannot be interpreted as an integer")
    expect(ex.truth(step), "range() arg 3 must not be zero")
    wrapped = current_tracer().wrapped
    count = maximum(-((start - stop) // step), 0)
    return DynamicSequence(wrapped(count), lambda index: wrapped(start + unwrapped(index) * step))


def _enumerate(iterable: Iterable[object], start: int = 0) -> Iterable[object]:
    if (sequence := dynamic_sequence(iterable)) is None:
        return enumerate(iterable, start)
    return DynamicSequence(sequence.length, lambda index: (start + index, sequence.item(index)))


def _indexable(iterables: Iterable[Iterable[object]]) -> list[list[object]]:
    return [list(given) if (sequence := dynamic_sequence(given)) is None else sequence for given in iterables]


def _is_static(*iterables: object) -> bool:
    return all(dynamic_sequence(iterable) is None for iterable in iterables)


def _zip(*iterables: Iterable[object], strict: bool = False) -> Iterable[tuple[object, ...]]:
    if _is_static(*iterables):
        return zip(*iterables, strict=strict)
    whole = _indexable(iterables)
    length = functools.reduce(minimum, (unwrapped(_len(part)) for part in whole))
    return DynamicSequence(current_tracer().wrapped(length), lambda index: tuple(item(part, index) for part in whole))


def transposed(function: Function, rows: Iterable[object]) -> Iterable[object]:
    """`zip(*rows)`."""
    if function is not _zip or (sequence := dynamic_sequence(rows)) is None:
        return function(*rows)
    columns = as_tensor_list(sequence).columns
    return function(*rows) if columns is UNDEFINED else iter([column.frozen() for column in columns])


def _product(*iterables: Iterable[object], repeat: int = 1) -> Iterable[tuple[object, ...]]:
    if _is_static(*iterables):
        return itertools.product(*iterables, repeat=repeat)
    factors = _indexable(iterables) * repeat
    *strides, length = itertools.accumulate(map(_len, reversed(factors)), operator.mul, initial=1)
    places = list(zip(factors, reversed(strides), strict=True))
    return DynamicSequence(length, lambda index: tuple(item(part, index // by % _len(part)) for part, by in places))


def _pairwise(iterable: Iterable[object]) -> Iterable[object]:
    sequence = dynamic_sequence(iterable)
    return itertools.pairwise(iterable) if sequence is None else _zip(sequence, sequence[1:])


def _map(function: Function, *iterables: Iterable[object]) -> Iterable[object]:
    if _is_static(*iterables):
        return map(function, *iterables)
    results = TensorList()
    for_loop(None, _zip(*iterables), lambda args: results.append(function(*args)))
    return results


def _reversed(sequence: Any) -> Iterable[object]:
    dynamic = dynamic_sequence(sequence)
    return reversed(sequence if dynamic is None else dynamic)


def _collection(plain: type) -> Function:
    def version(*args: object) -> object:
        if not args or (sequence := dynamic_sequence(args[0])) is None:
            return plain(*args)
        return args[0].copy() if isinstance(args[0], TensorList) else sequence

    return version


def _reduce(function: Function, iterable: Any, *initial: object) -> Any:
    if not isinstance(iterable, (list, tuple)) and _is_static(iterable):
        return functools.reduce(function, iterable, *initial)
    (total,), rest = (initial, iterable) if initial else ([iterable[0]], iterable[1:])

    def step(member: object) -> None:
        nonlocal total
        total = function(total, member)

    for_loop(None, rest, step)
    return total


def _accumulate(iterable: Any, func: Function | None = None, *, initial: object = None) -> Iterable[object]:
    if _is_static(iterable):
        return itertools.accumulate(iterable, func, initial=initial)
    totals, function = TensorList(iterable[:1] if initial is None else [initial]), func or operator.add
    for_loop(None, iterable[1:] if initial is None else iterable, lambda new: totals.append(function(totals[-1], new)))
    return totals


def _sum(iterable: Any, start: Any = 0) -> object:
    if not isinstance(iterable, (list, tuple)) and _is_static(iterable):
        return sum(map(as_summand, iterable), start)  # type: ignore[arg-type]
    return _reduce(lambda total, member: total + as_summand(member), iterable, start)


def _quantifier(stops_at: bool) -> Function:
    def version(iterable: Iterable[object]) -> object:
        found: Any = False

        def look(member: object) -> None:
            nonlocal found
            condition = condition_of(member)
            settles = condition if stops_at else ex.negate(condition)
            found = current_tracer().wrapped(ex.either(unwrapped(found), settles))

        for_loop(None, iterable, look, lambda: [found is True])
        return found if stops_at else torch.sym_not(found)

    return version


def _has_dynamic(values: Iterable[object]) -> bool:
    return any(isinstance(value, (torch.Tensor, *SYMBOLIC)) for value in values)


def _extreme(plain: Function, symbolic: Function, beats: Function) -> Function:
    def by_key(values: Sequence[object], key: Function) -> object:
        def better(best: tuple[object, object], value: object) -> object:
            score = key(value)
            return choose(None, beats(score, best[0]), lambda: (score, value), lambda: best)

        return _reduce(better, values[1:], (key(values[0]), values[0]))[1]

    def version(*args: Any, **kwargs: Any) -> object:
        sequence = dynamic_sequence(args[0]) if len(args) == 1 else None
        if sequence is not None and not kwargs:
            items = as_tensor_list(sequence)
            extreme = (torch.amax if plain is max else torch.amin)(items.joined(0, stack=True), 0)
            return extreme if items.holds is torch.Tensor else extreme.item()
        values = sequence if sequence is not None else list(args[0] if len(args) == 1 else args)
        if kwargs.keys() == {"key"} and kwargs["key"] and (sequence is not None or values):
            return by_key(values, kwargs["key"])
        if kwargs or not _has_dynamic(values):
            return plain(values, **kwargs)
        if all(isinstance(value, torch.Tensor) for value in values):
            return functools.reduce(lambda best, value: torch.where(beats(value, best), value, best), values)
        numbers = list(map(number_in, values))
        if float in map(ex.kind_of, numbers):
            numbers = list(map(ex.to_float, numbers))
        return current_tracer().wrapped(functools.reduce(symbolic, numbers))

    return version


def _sorted(iterable: Iterable[object], *, key: Function | None = None, reverse: bool = False) -> list[object]:
    pairs = [(key(member) if key else member, member) for member in iterable]
    if len(pairs) > _MOST_SORTED or not _has_dynamic(score for score, _ in pairs):
        return [member for _, member in sorted(pairs, key=operator.itemgetter(0), reverse=reverse)]

    def in_order(first: Any, second: Any) -> Any:
        is_swapped = first[0] < second[0] if reverse else second[0] < first[0]
        return choose(None, is_swapped, lambda: (second, first), lambda: (first, second))

    for end in range(1, len(pairs)):
        for place in reversed(range(end)):
            pairs[place : place + 2] = in_order(*pairs[place : place + 2])
    return [member for _, member in pairs]


def _next(iterator: Iterator[object], *default: object) -> object:
    tracer = current_tracer()
    if tracer.states and iterator in tracer.states[-1]:
        tracer.give_up_block("it advances an iterator")
    return next(iterator, *default)


def unpacked(iterable: Iterable[object], before: int, after: int) -> tuple[object, ...]:
    """The values for a target with a star, which has this many plain targets on each side."""
    dynamic = dynamic_sequence(iterable)
    sequence = list(iterable) if dynamic is None else dynamic
    if dynamic is None and len(sequence) < before + after:
        raise ValueError(f"not enough values to unpack (expected at least {before + after})")
    part: Callable[[Any], object] = sequence.__getitem__
    return *map(part, range(before)), part(slice(before, -after or None)), *map(part, range(-after, 0))


ITERATION: dict[Function, Function] = {
    len: _len,
    range: _range,
    enumerate: _enumerate,
    zip: _zip,
    map: _map,
    reversed: _reversed,
    list: _collection(list),
    tuple: _collection(tuple),
    sum: _sum,
    any: _quantifier(True),
    all: _quantifier(False),
    max: _extreme(max, maximum, operator.gt),
    min: _extreme(min, minimum, operator.lt),
    sorted: _sorted,
    next: _next,
    functools.reduce: _reduce,
    itertools.accumulate: _accumulate,
    itertools.pairwise: _pairwise,
    itertools.product: _product,
}
