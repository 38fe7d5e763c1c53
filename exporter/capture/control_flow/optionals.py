"""A variable that is None until a loop gives it a value, and that the code tests with `is None`."""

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
    if (is_set := decide(unwrapped(held.is_set))) is None:
        current_tracer().give_up(Site(*place), "a value is used where it may be None")
    return held.value if is_set else None
