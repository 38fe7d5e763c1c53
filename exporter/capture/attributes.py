"""The attributes that a forward pass assigns to: state, or caches that it fills."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from exporter.capture.symbolic import SYMBOLIC
from exporter.capture.tracer import Tracer
from exporter.program.dependence import is_cache
from exporter.program.tensors import Variable


@dataclasses.dataclass(frozen=True)
class Update:
    """An attribute that the model reads and then gives another tensor, or other `.data`."""

    name: str
    old: Variable
    new: Variable


def assignments(tracer: Tracer, now: Mapping[str, object]) -> tuple[list[Update], list[str]]:
    """The updates of state, and the names of the attributes for which the file behaves as on a first call."""
    updates, others = [], []
    for name, new in now.items():
        old = tracer.attributes.get(name)
        if new is old or not isinstance(new, (torch.Tensor, *SYMBOLIC)):
            continue
        if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
            others.append(name)
        elif old in tracer.weights:
            update = Update(name, tracer.weights.variable(old), tracer.variable(new))
            constants = tracer.weights.by_variable.keys() - {update.old}
            if is_cache(tracer.body, update.new, update.old, constants, tracer.symbols.example_axes.keys()):
                others.append(name)
            elif update.new is not update.old:
                updates.append(update)
    for old, new in tracer.weights.rebound.items():
        if (new.storage, new.type) != (old.storage, old.type):
            updates.append(Update(tracer.weights.by_variable[old].name, old, new))
    return updates, others
