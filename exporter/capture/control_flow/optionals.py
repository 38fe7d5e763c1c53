"""Variables with a value on some paths only: one that is None until a loop sets it, and one that may be unbound."""

from __future__ import annotations

from typing import NamedTuple

import torch

from exporter.capture.signals import Place, Site
from exporter.capture.symbolic import unwrapped
from exporter.capture.tracer import active, current_tracer
from exporter.isolation.holders import UNDEFINED
from exporter.program.symbols import decide


class Maybe(NamedTuple):
    """Only such a variable holds one: each read of it goes through `present` or `is_none`."""

    is_set: bool | torch.SymBool
    value: object


class Partial(NamedTuple):
    """Each read of a variable that may hold one goes through `bound`."""

    is_bound: bool | torch.SymBool
    value: object


def as_partial(value: object) -> Partial:
    return value if isinstance(value, Partial) else Partial(value is not UNDEFINED, value)


def unbound() -> Partial:
    return as_partial(UNDEFINED)


def bound(held: object, name: str) -> object:
    if type(held) is not Partial:
        return held
    is_bound = unwrapped(held.is_bound)
    if is_bound is not True and (is_bound is False or not current_tracer().conditions.passes(is_bound, stands_in=True)):
        raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")
    return held.value


def as_maybe(value: object) -> Maybe:
    if isinstance(value, Maybe):
        return value
    return Maybe(False, UNDEFINED) if value is None or value is UNDEFINED else Maybe(True, value)


def nothing(place: Place) -> Maybe | None:
    tracer = active.get()
    return None if tracer is None or Site(*place) in tracer.plan.graph_breaks else as_maybe(None)


def is_none(held: object) -> bool | torch.SymBool:
    return torch.sym_not(held.is_set) if isinstance(held, Maybe) else held is None


def present(place: Place, held: object) -> object:
    if not isinstance(held, Maybe):
        return held
    condition = unwrapped(held.is_set)
    if (is_set := decide(condition)) is None and (is_set := current_tracer().conditions.forked(condition)) is None:
        current_tracer().give_up(Site(*place), "a value is used where it may be None")
    return held.value if is_set else None
