"""What a model puts into the containers that it is given.

A patch is nested like the arguments. Its dicts have only the entries that changed, and its lists have every item.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from exporter.errors import InvalidInputError
from exporter.interface import caches, objects
from exporter.interface.metadata import Mark, Tree, children_of
from exporter.interface.pytree import PyTree


def patch_between(before: PyTree | None, after: PyTree) -> object:
    if before is not None and _is_same(before, after):
        return Mark.KEPT
    if after.members is None or isinstance(after.value, torch.Tensor) or caches.is_cache(after.value):
        return after.value
    is_alike = before is not None and before.members is not None and before.is_keyed == after.is_keyed
    old = (before.members or {}) if before is not None and is_alike else {}
    patches = {key: patch_between(old.get(key), member) for key, member in after.members.items()}
    if is_alike and old.keys() == patches.keys() and all(patch is Mark.KEPT for patch in patches.values()):
        return Mark.KEPT
    if not after.is_keyed:
        return (list if isinstance(after.value, list) else tuple)(patches.values())
    changed = {key: patch for key, patch in patches.items() if patch is not Mark.KEPT}
    return changed | {key: Mark.REMOVED for key in old if key not in patches}


def _is_same(before: PyTree, after: PyTree) -> bool:
    """A cache's new tensors are the model's to return. Other containers may have changed inside."""
    old, new = before.value, after.value
    if type(old) is type(new) and type(old) in (bool, int, float, str) and old == new:
        return True
    is_leaf = before.members is None and after.members is None
    return old is new and (is_leaf or isinstance(old, torch.Tensor) or caches.is_cache(old))


def patched(old: Any, patch: Tree, build: Callable[[Tree], object]) -> object:
    """What takes the place of `old`, which is `old` itself if that can be changed. `build` makes new parts."""
    if Mark.KEPT.value in patch:
        return old
    if not patch.keys() & {"dict", "list", "tuple"} or "layout" in patch:
        return build(patch)
    held = PyTree.of(old)
    is_alike = held.members is not None and held.is_keyed == ("dict" in patch) and not isinstance(old, torch.Tensor)
    members = {key: member.value for key, member in (held.members or {}).items()} if is_alike else {}
    children = children_of(patch)
    removed = [key for key, child in children.items() if Mark.REMOVED.value in child]
    new = {key: patched(members.get(key), child, build) for key, child in children.items() if key not in removed}
    if "dict" not in patch:
        if isinstance(old, list):
            old[:] = new.values()
            return old
        is_named = is_alike and len(new) == len(members)
        return held.build(list(new.values())) if is_named else (list if "list" in patch else tuple)(new.values())
    return _with_entries(old, new, [key for key in removed if key in members]) if is_alike else new


def _with_entries(holder: Any, entries: Mapping[Any, object], removed: list[Any]) -> object:
    if objects.is_subscripted(holder):
        for key, member in entries.items():
            if isinstance(member, dict) and hasattr(holder, "node_types"):  # a store of a heterogeneous graph
                holder[key].update(member)
            else:
                holder[key] = member
        for key in removed:
            del holder[key]
        return holder
    if isinstance(holder, Mapping):
        raise InvalidInputError(f"the model assigns to a mapping, so it cannot be a {type(holder).__name__}")
    is_frozen = dataclasses.is_dataclass(holder) and holder.__dataclass_params__.frozen  # type: ignore[union-attr]
    if is_frozen:
        return objects.with_attributes(holder, entries)
    for name, member in entries.items():
        setattr(holder, name, member)
    for name in removed:
        delattr(holder, name)
    return holder
