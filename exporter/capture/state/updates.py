"""Sorting the changes that a call makes to Python's state: unread ones, new tensors for old, caches, and the rest."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from exporter.capture.sources import describe
from exporter.capture.symbolic import SYMBOLIC, unwrapped
from exporter.capture.traced import Traced
from exporter.capture.tracer import Tracer
from exporter.isolation.holders import UNDEFINED, contents_of, fill
from exporter.isolation.python_state import Change, PythonState
from exporter.program.dependence import is_cache
from exporter.program.tensors import Variable


@dataclasses.dataclass(frozen=True)
class Update:
    """An attribute that the model reads and then gives another tensor, or other `.data`."""

    name: str
    old: Variable
    new: Variable
    source: str = ""  # the line that does it


@dataclasses.dataclass
class Leftovers:
    updates: list[Update] = dataclasses.field(default_factory=list)
    replacing: list[Change] = dataclasses.field(default_factory=list)  # those behind the updates and the caches
    others: list[Change] = dataclasses.field(default_factory=list)


def held_at(change: Change) -> Any:
    contents = contents_of(change.holder)
    if change.key is None:
        return contents
    return contents.get(change.key, UNDEFINED) if type(contents) is dict else contents[change.key]


def put(change: Change, value: object) -> None:
    contents = value if change.key is None else contents_of(change.holder)
    if change.key is not None:
        contents[change.key] = value  # type: ignore[index]
        if value is UNDEFINED and type(contents) is dict:
            del contents[change.key]
    fill(change.holder, contents)


def leftovers_of(tracer: Tracer) -> Leftovers:
    state, found = tracer.python, Leftovers()
    changes = list(state.entries())
    holders = state.holder_counts() if changes else collections.Counter[int]()
    replacements = {}
    for place, change in enumerate(changes):
        pairs = list(_differences(state.name_of(change.holder, change.key), change.before, change.after))
        if change.key is not None and all(_is_replacement(old, new, holders) for _, old, new in pairs):
            replacements[place] = [(name, old, tracer.variable(new)) for name, old, new in pairs]
    with_caches = set()
    for place, triples in replacements.items():
        read = [_update(tracer, *triple) for triple in triples if triple[1] in tracer.weights]
        if any(old not in tracer.weights and tuple(old.shape) != new.shape for _, old, new in triples):
            continue  # the code may have looked at its shape
        found.replacing.append(changes[place])
        for update in read:
            constants = tracer.weights.by_variable.keys() - {update.old}
            if is_cache(tracer.body, update.new, update.old, constants, tracer.symbols.example_axes.keys()):
                with_caches.add(state.name_of(changes[place].holder))
            elif update.new is not update.old:
                found.updates.append(update)
    for change in changes:
        if not any(change is other for other in found.replacing):
            is_size = (
                isinstance(change.after, SYMBOLIC)
                and unwrapped(change.after).symbols <= tracer.symbols.example_axes.keys()
            )
            (found.replacing if is_size and state.name_of(change.holder) in with_caches else found.others).append(
                change
            )
    for gradient, later in state.replaced_gradients():
        if gradient in tracer.weights:
            found.updates.append(_update(tracer, "grad", gradient, tracer.variable(later)))
    for old, new in tracer.weights.rebound.items():
        if (new.storage, new.type) != (old.storage, old.type):
            found.updates.append(Update(tracer.weights.by_variable[old].name, old, new))
    return found


def line_of(state: PythonState, name: str) -> str:
    """The model's line that stores it, or else the first that mentions it or one of its holders."""
    usages = sorted((usage for usage in state.usages if usage.is_models), key=lambda u: -u.home)
    for part in reversed(name.split(".")):
        for stores in (True, False):
            for usage in usages:
                if part in usage.names and (line := usage.line_with(part, stores=stores)):
                    return describe(usage.code.co_filename, line)
    return ""


def _update(tracer: Tracer, name: str, old: torch.Tensor, new: Variable) -> Update:
    weights, variable = tracer.weights.by_variable, tracer.weights.variable(old)
    if weights[variable].name not in tracer.attributes:
        weights[variable] = dataclasses.replace(weights[variable], name=name)
    return Update(weights[variable].name, variable, new, line_of(tracer.python, name))


def _is_replacement(old: object, new: object, holders: collections.Counter[int]) -> bool:
    """Not if the old tensor has another name too, under which it stays."""
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and not isinstance(old, Traced)
    return are_tensors and holders[id(old)] == 1


def _differences(name: str, before: Any, after: Any) -> Iterator[tuple[str, Any, Any]]:
    if before is after or (type(before) is type(after) and type(before) in (int, float, str) and before == after):
        return
    is_alike = type(before) is type(after) and (isinstance(before, tuple) or type(before) in (list, dict))
    if is_alike and (list(before) == list(after) if type(before) is dict else len(before) == len(after)):
        for key in before if type(before) is dict else range(len(before)):
            yield from _differences(f"{name}.{key}", before[key], after[key])
    else:
        yield name, before, after
