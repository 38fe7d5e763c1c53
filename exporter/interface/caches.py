"""The cache objects of transformers, as containers of named tensors. Never imports transformers."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

PAST, PRESENT = "past_key_values.", "present."

_MODULE = "transformers.cache_utils"
_NAMES = {"keys": "key", "values": "value"}
_SIDES = {"self_attention_cache": "decoder", "cross_attention_cache": "encoder"}
_SETTINGS = {"_sliding_window_tensor"}  # tensors that no step changes

Path = tuple[Any, ...]  # the keys that lead to a member


class CacheKey(str):
    """The name of a member of a cache, such as "0.key". Its input is `PAST + key` and its output `PRESENT + key`."""


def is_cache(value: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, module.Cache)


def members_of(cache: object) -> dict[CacheKey, Any]:
    """The tensors of a cache, and the counters that some layers keep as Python numbers."""
    members: dict[CacheKey, object] = {}
    _copy(cache, (), lambda path, member: members.setdefault(_key(path), member))
    return members


def with_members(cache: object, members: Iterable[object]) -> object:
    """A cache like this one that holds other members, given in the order of `members_of`."""
    remaining = iter(members)
    return _copy(cache, (), lambda *_: next(remaining))


def as_past(outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The cache among the outputs of one step, as inputs of the next."""
    return {
        PAST + name.removeprefix(PRESENT): tensor.contiguous()
        for name, tensor in outputs.items()
        if name.startswith(PRESENT)
    }


def _copy(node: Any, path: Path, replace: Callable[[Path, object], Any]) -> object:
    if isinstance(node, torch.Tensor):
        return node if path[-1] in _SETTINGS else replace(path, node)
    if type(node) in (list, tuple):
        return type(node)(_copy(member, (*path, index), replace) for index, member in enumerate(node))
    if not isinstance(node, dict) and all(base.__module__ != _MODULE for base in type(node).__mro__):
        return node
    twin = copy.copy(node)
    fields = twin if isinstance(twin, dict) else vars(twin)
    fields.update({name: _copy(member, (*path, name), replace) for name, member in fields.items()})
    if isinstance(keys := fields.get("keys"), torch.Tensor):
        fields["device"] = keys.device
        if isinstance(fields.get("cumulative_length"), int | torch.SymInt) and keys.ndim > 1:
            # A sliding window counts the tokens that it has seen. That count must follow a dynamic length.
            dropped = replace((*path, "dropped"), node.cumulative_length - node.keys.shape[-2])
            fields["cumulative_length"] = keys.shape[-2] + dropped
        if "cumulative_length_int" in fields:
            fields["cumulative_length_int"] = replace((*path, "seen"), node.cumulative_length_int)
    return twin


def _key(path: Path) -> CacheKey:
    parts = [_NAMES.get(part, str(part)) for part in path if part != "layers"]
    if parts[0] in _SIDES:
        parts[:2] = parts[1], _SIDES[parts[0]]
    return CacheKey(".".join(parts))
