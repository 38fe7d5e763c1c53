"""Python's iterators, in loops whose number of rounds is dynamic."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any, NoReturn

from exporter.capture.control_flow.sites import Implied, site_of
from exporter.capture.signals import Refusal
from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.syntax.nodes import EMIT
from exporter.capture.tracer import current_tracer
from exporter.isolation.code_usage import Home, home_of, is_native
from exporter.isolation.holders import UNDEFINED
from exporter.isolation.reach import Followed
from onnx_ops.core.arguments import leaves

Consumer = Callable[[object], object]  # takes an item, and says whether it has had enough
_DOING_MORE = (map, filter, itertools.count, itertools.cycle, itertools.repeat, itertools.takewhile, itertools.starmap)

_consumer: contextvars.ContextVar[_Pushing | None] = contextvars.ContextVar("consumer", default=None)


class Endless(Followed):
    """`count` or `cycle`, with a position that a loop can carry."""

    def __init__(self, item: Callable[[Any], object]) -> None:
        self.item, self.position = item, 0

    def __iter__(self) -> Endless:
        return self

    def __next__(self) -> object:
        self.position += 1
        return self.item(self.position - 1)


class Until(Followed):
    """An iterator that finds its end by trying: `fetch` gives whether there is another item, and that item."""

    def __init__(self, fetch: Callable[[], tuple[object, object]]) -> None:
        self.fetch = fetch
        self.goes_on: object = True

    def __iter__(self) -> Until:
        return self

    def __next__(self) -> object:
        self.goes_on, item = self.fetch() if self.goes_on else (False, None)
        if not self.goes_on:
            raise StopIteration
        return item


def by_protocol(iterable: Any) -> object:
    """In place of an object of the user's, what Python would take its items from."""
    if _has_own(iterable, "__iter__"):
        iterable = type(iterable).__iter__(iterable)
    if _has_own(iterable, "__next__"):
        return _until_error(lambda: type(iterable).__next__(iterable), (StopIteration,))
    if hasattr(iterable, "__iter__") or not _has_own(iterable, "__getitem__"):
        return iterable
    places = Endless(lambda place: place)
    return _until_error(lambda: iterable[next(places)], (IndexError, StopIteration))


def _has_own(value: object, name: str) -> bool:
    code = getattr(getattr(type(value), name, None), "__code__", None)
    return code is not None and home_of(code.co_filename) is Home.USER


def _until_error(take: Callable[[], object], errors: tuple[type[Exception], ...]) -> Until:
    def fetch() -> tuple[object, object]:
        found: tuple[object, object] = False, UNDEFINED

        def attempt() -> None:
            nonlocal found
            with contextlib.suppress(*errors):
                found = True, take()

        current_tracer().forks.part(site_of(None)._replace(column=Implied.NEXT_ITEM), attempt)
        return found

    return Until(fetch)


def is_plain(iterator: Any) -> bool:
    """Whether it ends, and taking its items changes nothing that the model could see, apart from itself."""
    if type(iterator) is GeneratorType:  # such as that of `Module.children`
        return home_of(iterator.gi_code.co_filename) is Home.FRAMEWORK
    if not is_native(type(iterator)) or isinstance(iterator, _DOING_MORE) or "callable" in type(iterator).__name__:
        return False
    return all(is_plain(inner) and holders <= _ONE_HOLDER for inner, holders in _iterators_in(iterator))


def _iterators_in(iterator: object) -> list[tuple[object, int]]:
    """Each with a count of the references to it."""
    parts = [inner for part in gc.get_referents(iterator) for inner in (part if type(part) is tuple else [part])]
    return [(part, sys.getrefcount(part)) for part in parts if isinstance(part, Iterator)]


_ONE_HOLDER = _iterators_in(enumerate([0]))[0][1]


def can_push(iterable: Any) -> bool:
    """Whether it is a converted generator that has not started."""
    is_unstarted = type(iterable) is GeneratorType and inspect.getgeneratorstate(iterable) == inspect.GEN_CREATED
    return is_unstarted and (EMIT in iterable.gi_code.co_cellvars or iterable.gi_code is lazily.__code__)


def is_expression(iterable: Any) -> bool:
    """Whether it is a generator expression that has not started, over something that is no iterator."""
    if not (can_push(iterable) and iterable.gi_code is lazily.__code__):
        return False
    return type(inspect.getgeneratorlocals(iterable)["source"]) is not GeneratorType


class LazyCall(functools.partial[None]):
    """How one of `lazy_calls` gives its items to a taker."""


def is_lazy_call(iterable: object) -> bool:
    return (
        inspect.isgenerator(iterable)
        and can_push(iterable)
        and type(inspect.getgeneratorlocals(iterable).get("pushing")) is LazyCall
    )


def push(generator: Iterator[object], taker: Consumer) -> None:
    """Has it run to its end, with a call in place of each `yield`. So its loops and branches hold the consumer's."""
    _consumer.set(_Pushing(taker))
    next(generator, None)


class _Ending:
    """Not followed, so that it holds for every path."""

    may_be_early = False


class _Pushing(Followed):
    def __init__(self, taker: Consumer) -> None:
        self._taker, self._ending = taker, _Ending()

    def __call__(self, item: object) -> object:
        has_enough = self._taker(item)
        self._ending.may_be_early |= has_enough is not False
        return has_enough

    def rest(self) -> Iterator[None]:
        """What the generator does then. In eager it may have items left."""
        if self._ending.may_be_early:
            yield None
            spent(None)


def check_ordered(iterable: object) -> None:
    if type(iterable) is set and len(iterable) > 1 and any(isinstance(leaf, SYMBOLIC) for leaf in leaves([*iterable])):
        raise Refusal("the order of a set of dynamic numbers is used.", "Take them in order, with `sorted`.")


def spent(_: object) -> NoReturn:
    raise Refusal("an iterator is used again after a dynamic number of its items was taken.", "Index a list instead.")


def consumer() -> _Pushing | None:
    """What a converted generator asks first."""
    taker = _consumer.get()
    _consumer.set(None)
    return taker


def lazily(
    source: object, pulling: Callable[[Any], Iterator[object]], pushing: Callable[[object, Any], object]
) -> Iterator[object]:
    """A generator expression over `source`. `pushing` gives each item to a `Collector`."""
    if (taker := consumer()) is None:
        yield from pulling(source)
    else:
        pushing(source, _Taking(taker))
        yield from taker.rest()


class _Taking(Followed):
    def __init__(self, taker: Consumer) -> None:
        self.taker = taker
        self.has_enough: object = False

    def add(self, item: object) -> None:
        self.has_enough = self.taker(item)

    def stops(self) -> list[object]:
        return [self.has_enough]
