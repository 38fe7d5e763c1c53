"""Versions of Python's functions on iterables that take a dynamic length, and dynamic items."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from exporter.capture.control_flow import lookalikes
from exporter.capture.control_flow.arithmetic import Function, as_summand, number_in
from exporter.capture.control_flow.branches import as_value, choose, condition_of, is_models_method, own_length
from exporter.capture.control_flow.containers import as_list, concatenate, ne, precedes
from exporter.capture.control_flow.iterators import (
    Endless,
    Until,
    can_push,
    check_ordered,
    is_expression,
    is_lazy_call,
    is_plain,
    lazily,
)
from exporter.capture.control_flow.list_methods import extreme_number, in_order
from exporter.capture.control_flow.lookups import item_at, new_dict, new_set
from exporter.capture.control_flow.loops import as_tensor_list, for_loop
from exporter.capture.control_flow.sequences import (
    NUMBERS,
    DynamicSequence,
    TensorList,
    dynamic_sequence,
    is_dynamic,
    spend,
    spent,
)
from exporter.capture.control_flow.sites import site_of
from exporter.capture.overrides.arrays import tensor_of
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.tracer import current_tracer
from exporter.isolation.holders import UNDEFINED, contents_of
from exporter.program import expressions as ex
from exporter.program.expressions import Expr
from exporter.program.symbols import maximum, minimum

Count = int | torch.SymInt
_ENDLESS = 2**62
_MOST_SORTED = 8  # dynamic items are sorted by comparing each pair


def _len(sized: Any) -> Count:
    if isinstance(tensor_of(sized), torch.Tensor) and sized.ndim:
        return sized.shape[0]
    if isinstance(sized, DynamicSequence):
        return sized.length
    return own_length(sized) if is_models_method(sized, "__len__") else len(sized)


def _range(*args: object) -> range | DynamicSequence:
    numbers: list[Any] = list(map(number_in, args))
    if not any(isinstance(number, Expr) for number in numbers):
        return range(*numbers)
    start, stop, step = (0, numbers[0], 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if float in map(ex.kind_of, numbers):
        raise TypeError("'float' object cannot be interpreted as an integer")
    if not current_tracer().conditions.passes(ex.truth(step)):
        raise ValueError("range() arg 3 must not be zero")
    wrapped = current_tracer().wrapped
    count = maximum(-((start - stop) // step), 0)
    return DynamicSequence(wrapped(count), lambda index: wrapped(start + unwrapped(index) * step), range)


def _iterator(
    length: Any, item: Function, sources: Iterable[object], remade: Function | None = None
) -> DynamicSequence:
    iterator = DynamicSequence(length, item, Iterator)
    lists = [source for source in sources if isinstance(source, DynamicSequence)]
    iterator.sources = tuple(part for source in lists for part in (source, *source.sources) if part.kind is list)
    holders = [*map(vars, iterator.sources), *(source for source in sources if type(source) is list)]
    iterator.as_made = tuple((holder, contents_of(holder)) for holder in holders)
    iterator.runs_code = any(source.runs_code for source in lists)
    iterator.remade = None if any(source.kind is Iterator and source.sources for source in lists) else remade
    return iterator


def _enumerate(iterable: Iterable[object], start: Any = 0) -> Iterable[object]:
    if can_push(iterable):
        return lazily(iterable, lambda items: enumerate(items, start), functools.partial(_push_counted, start))
    if isinstance(iterable, Endless):
        return Endless(lambda index: (start + index, next(iterable)))
    if (sequence := dynamic_sequence(iterable)) is None:
        return zip(_count(start), iterable, strict=False) if isinstance(start, SYMBOLIC) else enumerate(iterable, start)
    item = sequence.ordered().item
    return _iterator(
        sequence.length, lambda at: (start + at, item(at)), [iterable], lambda: _enumerate(iterable, start)
    )


def _push_counted(count: Any, generator: object, taker: Any) -> None:
    def take(item: object) -> None:
        nonlocal count
        count += 1
        taker.add((count - 1, item))

    for_loop(None, generator, take, taker.stops)


def _indexable(iterable: Iterable[object]) -> Any:
    if (sequence := dynamic_sequence(iterable)) is not None:
        return sequence.ordered()
    if isinstance(iterable, Endless):
        item, start = iterable.item, iterable.position
        iterable.item = spent
        return DynamicSequence(_ENDLESS, lambda index: item(start + index))
    if _is_iterator(iterable) and not is_plain(iterable):
        raise Refusal("an iterator that may not end is zipped with a dynamic sequence.", "Index it, or make it a list.")
    return list(iterable)


def _is_static(*iterables: object) -> bool:
    return not any(map(is_dynamic, iterables))


def _zip(*iterables: Iterable[object], strict: bool = False) -> Iterable[tuple[object, ...]]:
    if _is_static(*iterables):
        return zip(*iterables, strict=strict)
    iterables = tuple(as_list(iterable) if is_expression(iterable) else iterable for iterable in iterables)
    tracer = current_tracer()
    whole = [part if type(part) in (list, collections.deque) else _indexable(part) for part in iterables]
    for place, iterable in enumerate(iterables):  # one iterator in several places deals its items out
        places = [at for at, other in enumerate(iterables) if other is iterable]
        if len(places) > 1 and _is_iterator(iterable):
            items = dynamic_sequence(iterable)
            whole[place] = spent(None) if items is None else items[places.index(place) :: len(places)]
    lengths = [unwrapped(length) for length in map(_len, whole) if length is not _ENDLESS]
    if strict and not tracer.conditions.follow(ex.both(*(ex.equal(lengths[0], length) for length in lengths)), True):
        raise Refusal("a strict zip() of dynamic lengths fails at the example.", "Compare the lengths first.")

    def item(index: object) -> tuple[object, ...]:
        return tuple(item_at(part, index) for part in whole)

    return _iterator(tracer.wrapped(functools.reduce(minimum, lengths)), item, iterables, lambda: _zip(*iterables))


def _zip_longest(*iterables: Iterable[object], fillvalue: object = None) -> Iterable[tuple[object, ...]]:
    if _is_static(*iterables) or any(map(_is_iterator, iterables)):
        return itertools.zip_longest(*iterables, fillvalue=fillvalue)
    whole = list(map(_indexable, iterables))

    def member(part: object, index: Count) -> object:
        return choose(None, index < _len(part), lambda: item_at(part, index), lambda: fillvalue)

    longest = current_tracer().wrapped(functools.reduce(maximum, (unwrapped(_len(part)) for part in whole)))
    return _iterator(longest, lambda index: tuple(member(part, index) for part in whole), iterables)


def _chain(*iterables: Any) -> Iterable[object]:
    if _is_static(*iterables) or any(map(_is_iterator, iterables)):
        return itertools.chain(*iterables)
    joined = concatenate(*iterables)
    assert isinstance(joined, DynamicSequence)
    return _iterator(joined.length, joined.frozen().item, iterables)


def _count(start: Any = 0, step: Any = 1) -> Iterator[object]:
    are_ints = all(isinstance(number, (int, torch.SymInt)) for number in (start, step))
    return Endless(lambda index: start + index * step) if are_ints else itertools.count(start, step)


def _is_iterator(value: object) -> bool:
    return value.kind is Iterator if isinstance(value, DynamicSequence) else isinstance(value, Iterator)


def _cycle(iterable: Iterable[object]) -> Iterator[object]:
    if _is_iterator(iterable):
        return itertools.cycle(iterable)
    items = _indexable(iterable)
    return Endless(lambda index: item_at(items, index % _len(items))) if items else iter(())


def _repeat(value: object, times: Any = None) -> Iterable[object]:
    if isinstance(times, torch.SymInt):
        return _iterator(torch.sym_max(times, 0), lambda _: value, ())
    return Endless(lambda _: value) if times is None else itertools.repeat(value, times)


def _iter(*args: Any) -> Any:
    check_ordered(args[0])
    if len(args) == 2:
        return Until(lambda: ((item := args[0]()) is not args[1] and as_value(condition_of(ne(item, args[1]))), item))
    if len(args) != 1 or (sequence := dynamic_sequence(args[0])) is None:
        return iter(*args)
    return args[0] if sequence.kind is Iterator else _iterator(sequence.length, sequence.ordered().item, args)


def _islice(iterable: Any, *bounds: Any) -> Iterable[object]:
    if _is_static(iterable) and not (isinstance(iterable, Endless) and _has_dynamic(bounds)):
        return itertools.islice(iterable, *bounds)
    whole = _indexable(iterable)
    part = whole[slice(*bounds)]
    return _iterator(part.length, part.item, [iterable])


def transposed(function: Function, rows: Iterable[object]) -> Iterable[object]:
    """`zip(*rows)`."""
    if function is not ITERATION[zip] or (sequence := dynamic_sequence(rows)) is None:
        return function(*rows)
    columns = as_tensor_list(sequence).columns
    return function(*rows) if columns is UNDEFINED else iter([column.frozen() for column in columns])


def _product(*iterables: Iterable[object], repeat: int = 1) -> Iterable[tuple[object, ...]]:
    if _is_static(*iterables):
        return itertools.product(*iterables, repeat=repeat)
    factors = list(map(_indexable, iterables)) * repeat
    *strides, length = itertools.accumulate(map(_len, reversed(factors)), operator.mul, initial=1)
    places = list(zip(factors, reversed(strides), strict=True))
    return _iterator(length, lambda at: tuple(item_at(part, at // by % _len(part)) for part, by in places), ())


def _pairwise(iterable: Iterable[object]) -> Iterable[object]:
    sequence = dynamic_sequence(iterable)
    if sequence is None:
        return itertools.pairwise(iterable)
    item = (as_tensor_list(sequence) if sequence.runs_code else sequence).ordered().item
    return _iterator(torch.sym_max(sequence.length - 1, 0), lambda at: (item(at), item(at + 1)), [iterable])


def _map(function: Function, *iterables: Iterable[object]) -> Iterable[object]:
    if _is_static(*iterables):
        return map(function, *iterables)
    rows: Any = _zip(*iterables)
    item = rows.item
    results = _iterator(
        rows.length, lambda index: function(*item(index)), iterables, lambda: _map(function, *iterables)
    )
    results.runs_code = True
    return results


def _reversed(sequence: Any) -> Iterable[object]:
    if (dynamic := dynamic_sequence(sequence)) is None:
        return reversed(sequence)
    return _iterator(dynamic.length, dynamic.__reversed__().item, [sequence])


def _collection(plain: type) -> Function:
    def version(*args: Any) -> object:
        given: Any = as_list(args[0]) if len(args) == 1 and can_push(args[0]) else args[0] if len(args) == 1 else None
        if (sequence := dynamic_sequence(given)) is None:
            return plain(*args) if given is None else plain(given)
        if sequence.kind is Iterator:
            given.length = 0
        if sequence.runs_code:
            return as_tensor_list(sequence).as_kind(plain)
        return (given if isinstance(given, TensorList) else sequence.ordered()).as_kind(plain)

    return version


def _reduce(function: Function, iterable: Any, *initial: object) -> Any:
    is_one_by_one = initial and is_expression(iterable) and not is_lazy_call(iterable)
    iterable = as_list(iterable) if can_push(iterable) and not is_one_by_one else iterable
    if not isinstance(iterable, (list, tuple)) and _is_static(iterable) and not can_push(iterable):
        return functools.reduce(function, iterable, *initial)
    if not (initial or is_dynamic(iterable) or iterable):
        return functools.reduce(function, iterable)
    (total,), rest = (initial, iterable) if initial else ([iterable[0]], iterable[1:])

    def step(member: object) -> None:
        nonlocal total
        total = function(total, member)

    for_loop(None, rest, step)
    return total


def _sum(iterable: Any, start: Any = 0) -> object:
    if not isinstance(iterable, (list, tuple)) and _is_static(iterable) and not can_push(iterable):
        return sum(map(as_summand, iterable), start)  # type: ignore[arg-type]
    iterable = iterable.as_kind(list) if getattr(iterable, "kind", None) is set else iterable
    return _reduce(lambda total, member: total + as_summand(member), iterable, start)


def _quantifier(stops_at: bool) -> Function:
    def version(iterable: Iterable[object]) -> object:
        found: Any = False

        def look(member: object) -> None:
            nonlocal found
            condition = condition_of(member)
            settles = condition if stops_at else ex.negate(condition)
            found = current_tracer().wrapped(ex.either(unwrapped(found), settles))

        for_loop(None, iterable, look, lambda: [found if _is_iterator(iterable) else found is True])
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

    def of_dynamic(sequence: DynamicSequence, key: Function | None) -> object:
        sequence = as_tensor_list(sequence) if sequence.runs_code else sequence.as_kind(list)
        if key is None and sequence.tensor is not None and sequence.tensor.ndim == 1:
            return extreme_number(sequence.tensor, plain is max).item()
        if key or (items := as_tensor_list(sequence)).columns is not UNDEFINED:
            return by_key(sequence, key or (lambda same: same))
        extreme = extreme_number(items.joined(0, stack=True), plain is max)
        return extreme if items.holds is torch.Tensor else extreme.item()

    def version(*args: Any, key: Function | None = None, **default: object) -> object:
        given = (as_list(args[0]) if can_push(args[0]) else args[0]) if len(args) == 1 else args
        if (sequence := dynamic_sequence(given)) is not None:
            if default:
                return choose(None, sequence.length, lambda: of_dynamic(sequence, key), lambda: default["default"])
            if not current_tracer().conditions.passes(unwrapped(sequence.length > 0)):
                raise ValueError(f"{plain.__name__}() arg is an empty sequence")
            return of_dynamic(sequence, key)
        values = list(given)
        if key and values:
            return by_key(values, key)
        if not _has_dynamic(values):
            return plain(values, **default)
        if not all(isinstance(value, NUMBERS) for value in values):
            return functools.reduce(better_tensor, values)
        numbers = list(map(number_in, values))
        if float in map(ex.kind_of, numbers):
            numbers = list(map(ex.to_float, numbers))
        result = current_tracer().wrapped(functools.reduce(symbolic, numbers))
        if (site := site_of(None)) in current_tracer().plan.graph_breaks:
            return by_key(values, lambda same: same)
        lookalikes.of(current_tracer()).add_merged(site, result, values if isinstance(result, SYMBOLIC) else ())
        return result

    def better_tensor(best: Any, value: Any) -> object:
        """One of the two, so that its gradient, its dtype and its memory stay."""
        tensors = [member for member in (best, value) if isinstance(member, torch.Tensor)]
        if current_tracer().plan.differentiates and any(tensor.requires_grad for tensor in tensors):
            return torch.where(beats(value, best), value, best)
        return choose(None, beats(value, best), lambda: value, lambda: best)

    return version


def _sorted(iterable: Iterable[object], *, key: Function | None = None, reverse: bool = False) -> list[object]:
    iterable = as_list(iterable) if can_push(iterable) else iterable
    if (sequence := dynamic_sequence(iterable)) is not None:
        return in_order(as_tensor_list(sequence) if sequence.runs_code else sequence, key, reverse)
    pairs = [(key(member) if key else member, member) for member in iterable]
    parts = [part for score, _ in pairs for part in (score if type(score) is tuple else [score])]
    if len(pairs) > _MOST_SORTED or not _has_dynamic(parts):
        return [member for _, member in sorted(pairs, key=operator.itemgetter(0), reverse=reverse)]

    def ordered(first: Any, second: Any) -> Any:
        is_swapped = precedes(first[0], second[0]) if reverse else precedes(second[0], first[0])
        return choose(None, is_swapped, lambda: (second, first), lambda: (first, second))

    for score in parts:  # with a NaN, the order depends on which pairs are compared
        if isinstance(score, torch.SymFloat) or (isinstance(score, torch.Tensor) and score.is_floating_point()):
            current_tracer().conditions.require(condition_of(score == score) if len(pairs) > 2 else True)
    for end in range(1, len(pairs)):
        for place in reversed(range(end)):
            pairs[place : place + 2] = ordered(*pairs[place : place + 2])
    return [member for _, member in pairs]


def _prod(iterable: Iterable[object], *, start: object = 1) -> object:
    return _reduce(operator.mul, iterable, start) if is_dynamic(iterable) else math.prod(iterable, start=start)  # type: ignore[call-overload]


def exactly(iterable: Iterable[object], count: int) -> Iterable[object]:
    """The values for this many targets."""
    if (sequence := dynamic_sequence(iterable)) is None:
        return iterable
    if not current_tracer().conditions.passes(unwrapped(sequence.length == count), stands_in=True):
        raise ValueError(f"too many or not enough values to unpack (expected {count})")
    spend(iterable)
    return tuple(map(sequence.ordered().item, range(count)))


def unpacked(iterable: Iterable[object], before: int, after: int) -> tuple[object, ...]:
    """The values for a target with a star, which has this many plain targets on each side."""
    dynamic = dynamic_sequence(iterable)
    sequence = list(iterable) if dynamic is None else dynamic.ordered().as_kind(list)
    if not (
        len(sequence) >= before + after
        if dynamic is None
        else current_tracer().conditions.passes(unwrapped(dynamic.length >= before + after))
    ):
        raise ValueError(f"not enough values to unpack (expected at least {before + after})")
    spend(iterable)
    part: Callable[[Any], object] = sequence.__getitem__
    return *map(part, range(before)), part(slice(before, -after or None)), *map(part, range(-after, 0))


def _spending(plain: Function, version: Function) -> Function:
    takes_lists = version in (_zip, _map, _chain, _islice, _pairwise, _product, _prod, new_set, new_dict)

    def call(*args: Iterable[object], **kwargs: object) -> object:
        if plain in (sum, any, all, max, min, sorted, set):
            args = tuple(list(arg) if type(arg) is set else arg for arg in args)
        for arg in args:
            check_ordered(arg)
        args = tuple(_iter(as_list(arg)) if takes_lists and is_lazy_call(arg) else arg for arg in args)
        result = version(*args, **kwargs)
        spend(*args)
        return result

    return call


_TAKING_ITEMS: dict[Function, Function] = {
    enumerate: _enumerate,
    zip: _zip,
    map: _map,
    reversed: _reversed,
    list: _collection(list),
    tuple: _collection(tuple),
    sum: _sum,
    any: _quantifier(True),
    all: _quantifier(False),
    max: _extreme(max, maximum, lambda first, second: precedes(second, first)),
    min: _extreme(min, minimum, precedes),
    sorted: _sorted,
    set: new_set,
    dict: new_dict,
    math.prod: _prod,
    itertools.chain: _chain,
    itertools.count: _count,
    itertools.cycle: _cycle,
    itertools.islice: _islice,
    itertools.repeat: _repeat,
    functools.reduce: _reduce,
    itertools.pairwise: _pairwise,
    itertools.product: _product,
    itertools.starmap: lambda function, rows: _map(lambda row: function(*row), rows),
    itertools.zip_longest: _zip_longest,
}
ITERATION: dict[Function, Function] = {len: _len, range: _range, iter: _iter}
ITERATION |= {plain: _spending(plain, new) for plain, new in _TAKING_ITEMS.items()}
